/* Rotary position embedding: what a config means to transformers, and how llama.cpp is told the same. */
#ifndef QD_GGUF_ROPE_H
#define QD_GGUF_ROPE_H

#include "json_text.h"
#include "model.h"

typedef enum { QD_ROPE_DEFAULT, QD_ROPE_DYNAMIC, QD_ROPE_LINEAR, QD_ROPE_YARN, QD_ROPE_LLAMA3 } qd_rope_type;

typedef struct {
    qd_rope_type type;
    double theta, factor, attention_factor, original_context;
    /* A pair of rows that turns less often in the original context is slowed by the whole factor, and one
     * that turns more often is left alone. */
    double low_turns, high_turns;
    bool truncates;
    bool hides_theta; /* rope_scaling has displaced the rope_parameters that held another theta */
} qd_rope;

qd_status qd_rope_read(qd_rope *rope, const json_object *config, uint64_t context);

/* The setting that llama.cpp can follow only by a tensor with a factor for each pair, or NULL. */
const char *qd_rope_reason_for_factors(const qd_rope *rope);
qd_status qd_rope_add_factors(const qd_rope *rope, uint64_t head_dim, qd_model *model);

/* Appends the entries, under the architecture's name. */
qd_status qd_rope_describe(const qd_rope *rope, const char *architecture, qd_model *model, qd_text *entries);

#endif
