/* The tests that tell another model's imatrix where the shapes do not, and the experts that one never saw. */
#ifndef QD_IMATRIX_CHECK_H
#define QD_IMATRIX_CHECK_H

#include "dictionary.h"
#include "model.h"
#include "reader.h"
#include "text.h"

#define QD_FOREIGN_IMATRIX "it belongs to another model, so make one for this model with qdist calibrate"

/* Gives what the sums of a tensor's importance must be divided by to be mean squares, or 0 if unknown. */
typedef qd_status (*qd_token_counter)(void *context, const qd_tensor *tensor, double *n_tokens);

/* The model's tensors have their importance. */
qd_status qd_check_norms(const qd_model *model, qd_token_counter count_tokens, void *context);

/* Layers that predict further tokens come last, and either side may be without them. */
typedef struct {
    uint64_t n_layers, first_predicting;
} qd_layer_count;

/* Starts as zeros. */
typedef struct {
    qd_layer_count measured, own;
    size_t n_lacking; /* matrices without an entry, in the layers that were measured */
} qd_imatrix_depth;

void qd_count_layer(qd_layer_count *count, const char *gguf_name);

/* For a tensor without an entry, once all entries are counted. */
void qd_count_lacking(qd_imatrix_depth *depth, const qd_tensor *tensor, qd_identity identity);

qd_status qd_check_depth(const qd_imatrix_depth *depth, size_t n_entries);

/* Gives the value that all the sums of an entry's set have, or -1. */
qd_status qd_find_common_sum(qd_reader *reader, qd_range sums, uint64_t set, uint64_t n_cols, float *common);

/* Starts as zeros. */
typedef struct {
    qd_dictionary listed_layers;
    qd_text text;
    size_t count;
} qd_unseen_experts;

/* `sums` is an entry with a set for each expert. */
qd_status qd_list_unseen(qd_unseen_experts *unseen, qd_reader *reader, uint32_t layer, qd_range sums,
                         uint64_t n_cols);
qd_status qd_note_unseen(qd_unseen_experts *unseen, qd_model *model);
void qd_unseen_free(qd_unseen_experts *unseen);

#endif
