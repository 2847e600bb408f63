/* What llama.cpp calls a Hugging Face tensor, and what its name tells. */
#ifndef QD_GGUF_TENSOR_NAMES_H
#define QD_GGUF_TENSOR_NAMES_H

#include "gguf.h"

/* The sets of tensors that an architecture may have. */
enum {
    QD_HAS_BASICS = 1 << 0,
    QD_HAS_HEAD = 1 << 1,
    QD_HAS_DENSE_FFN = 1 << 2,
    QD_HAS_EXPERTS = 1 << 3,
    QD_HAS_SHARED_EXPERT = 1 << 4,
    QD_HAS_QK_NORMS = 1 << 5,
    QD_HAS_QKV_BIASES = 1 << 6,
    QD_HAS_OUTPUT_BIAS = 1 << 7,
    QD_HAS_FFN_BIASES = 1 << 8,
};

typedef enum {
    QD_NO_AXIS,
    QD_ONE,
    QD_HIDDEN,
    QD_VOCABULARY,
    QD_HEAD,
    QD_QUERIES,
    QD_KEYS,
    QD_FFN,
    QD_EXPERTS,
    QD_EXPERT_FFN,
    QD_SHARED_FFN,
    QD_N_SIZES
} qd_model_size;

typedef struct {
    const char *gguf;  /* after "blk.N.", if it is in a layer */
    const char *hf[3]; /* after "model.layers.N."; a # is the expert's number */
    unsigned set;
    qd_model_size shape[2];
    bool is_rotated; /* its rows are rotated by position, in pairs */
} qd_tensor_kind;

/* Those outside the layers come first. It ends with zeros. */
extern const qd_tensor_kind qd_tensor_kinds[];
enum { QD_N_OUTER_KINDS = 3 };

typedef struct {
    const qd_tensor_kind *kind; /* NULL if Hugging Face has no such name */
    uint32_t layer;
    uint32_t expert;                       /* from 1, or 0 */
    char text[QD_GGUF_MAX_NAME_BYTES + 1]; /* without a kind, the name as it was given */
} qd_gguf_name;

qd_gguf_name qd_gguf_name_for(const char *name);
qd_gguf_name qd_gguf_name_of_kind(const qd_tensor_kind *kind, uint32_t layer);

/* Why llama.cpp needs the tensor of this GGUF name in floats, or NULL. */
const char *qd_gguf_reason_for_floats(const char *name, const qd_tensor *tensor);

#endif
