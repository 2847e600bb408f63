/* Finding any of many strings in a text. */
#ifndef QD_TRIE_H
#define QD_TRIE_H

#include "characters.h"
#include "pair_map.h"

/* Starts as zeros. */
typedef struct {
    qd_pair_map edges;
    uint32_t last_node;
    bool starts[256]; /* whether some string does with that byte */
} qd_trie;

/* Replaces the string's earlier value. An empty string is never found. */
qd_status qd_trie_add(qd_trie *trie, qd_chars string, uint32_t value);

typedef struct {
    size_t start, end;
    uint32_t node, value;
} qd_trie_match;

/* Goes on to the next longer string at match->start, if there is one. At first `end` is `start`, and the rest
 * 0. */
bool qd_trie_extend(const qd_trie *trie, qd_chars text, qd_trie_match *match);

/* The longest of the leftmost strings from `at` on. */
bool qd_trie_find(const qd_trie *trie, qd_chars text, size_t at, qd_trie_match *match);

void qd_trie_free(qd_trie *trie);

#endif
