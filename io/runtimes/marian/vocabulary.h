/* Marian's vocabularies. As in Marian, the suffix tells the kind. */
#ifndef QD_VOCABULARY_H
#define QD_VOCABULARY_H

#include "dictionary.h"
#include "model.h"

/* Starts as zeros. */
typedef struct {
    qd_dictionary ids;
    uint64_t size, unknown_id;
    bool has_blank_line, has_id_one;
} qd_vocabulary;

/* The file becomes one of the stores of `inputs`. Free `ids` after a failure too. */
qd_status qd_vocabulary_read(qd_vocabulary *vocabulary, const char *path, qd_model *inputs);

#endif
