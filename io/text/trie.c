/* An edge is a pair of a node and a byte. The root is the node 0. */
#include "trie.h"

enum { VALUE_EDGE = 256 };

qd_status qd_trie_add(qd_trie *trie, qd_chars string, uint32_t value) {
    if (!string.length) return QD_OK;
    trie->starts[(uint8_t)string.data[0]] = true;
    uint32_t node = 0;
    for (size_t i = 0; i < string.length; i++) {
        uint32_t child = qd_pair_map_get(&trie->edges, node, (uint8_t)string.data[i]);
        if (child == QD_NO_ID) {
            child = ++trie->last_node;
            QD_TRY(qd_pair_map_set(&trie->edges, node, (uint8_t)string.data[i], child));
        }
        node = child;
    }
    return qd_pair_map_set(&trie->edges, node, VALUE_EDGE, value);
}

bool qd_trie_extend(const qd_trie *trie, qd_chars text, qd_trie_match *match) {
    qd_trie_match longer = *match;
    while (longer.end < text.length) {
        longer.node = qd_pair_map_get(&trie->edges, longer.node, (uint8_t)text.data[longer.end++]);
        if (longer.node == QD_NO_ID) break;
        longer.value = qd_pair_map_get(&trie->edges, longer.node, VALUE_EDGE);
        if (longer.value == QD_NO_ID) continue;
        *match = longer;
        return true;
    }
    return false;
}

bool qd_trie_find(const qd_trie *trie, qd_chars text, size_t at, qd_trie_match *match) {
    for (; trie->last_node && at < text.length; at++) {
        if (!trie->starts[(uint8_t)text.data[at]]) continue;
        *match = (qd_trie_match){.start = at, .end = at};
        while (qd_trie_extend(trie, text, match)) continue;
        if (match->end > at) return true;
    }
    return false;
}

void qd_trie_free(qd_trie *trie) {
    qd_pair_map_free(&trie->edges);
}
