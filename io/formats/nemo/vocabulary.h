/* The padding of the vocabulary for another number of tensor ranks. */
#ifndef QD_VOCABULARY_H
#define QD_VOCABULARY_H

#include "model_config.h"

typedef struct {
    uint64_t n_rows;  /* 0 if they stay as they are */
    uint64_t divisor; /* make_vocab_size_divisible_by, or 0 */
} qd_padding;

/* `config` describes the padding that the whole model has. */
qd_status qd_choose_padding(const qd_model *model, const qd_model_config *config, uint64_t n_tensor_ranks,
                            qd_padding *padding);

#endif
