/* From texts to numbers, by json-c's hash table. */
#ifndef QD_DICTIONARY_H
#define QD_DICTIONARY_H

#include "arena.h"

#include <stdint.h>

/* Starts as zeros. */
typedef struct {
    struct lh_table *table;
    qd_arena keys;
} qd_dictionary;

/* Copies the key, which is not there yet. */
qd_status qd_dictionary_add(qd_dictionary *dictionary, const char *key, uint64_t value);

/* Leaves *value alone if the key is absent. */
bool qd_dictionary_find(const qd_dictionary *dictionary, const char *key, uint64_t *value);

void qd_dictionary_free(qd_dictionary *dictionary);

#endif
