/* SentencePiece's compiled normalization rules: a u32 size, a double-array trie of that many bytes over the
 * texts to replace, and their replacements, each ended by a NUL. An empty map replaces nothing. */
#ifndef QD_GGUF_CHARSMAP_H
#define QD_GGUF_CHARSMAP_H

#include "text.h"

/* `encoded` may be NULL. */
qd_status qd_charsmap_from_base64(const char *encoded, qd_text *map);

qd_status qd_charsmap_check(const qd_text *map);

/* What a checked map puts for the longest start of `text` that it has a rule for, or NULL. */
const char *qd_charsmap_replacement(const qd_text *map, const char *text);

#endif
