/* Finding the word that the user probably meant. */
#ifndef QD_SPELLING_H
#define QD_SPELLING_H

#include <stddef.h>

/* Starts with `typed` alone. `best` stays NULL until a word that is close enough has been offered. */
typedef struct {
    const char *typed, *best;
    size_t distance;
} qd_nearest_word;

/* Case and punctuation do not count. Of words that are equally close, the first stays. */
void qd_offer_word(qd_nearest_word *nearest, const char *word);

#endif
