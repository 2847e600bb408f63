#include "gguf.h"

#include "arithmetic.h"
#include "family.h"
#include "roles.h"
#include "stored.h"

enum { SMALLEST_BLOCK = 32 };

static const qd_gguf_type types[] = {
    {.id = 0, .scheme = &qd_spec_none, .dtype = QD_F32, .file_type = 0, .mixed_file_type = 0},
    {.id = 1, .scheme = &qd_spec_none, .dtype = QD_F16, .file_type = 1, .mixed_file_type = 1},
    {.id = 30, .scheme = &qd_spec_none, .dtype = QD_BF16, .file_type = 32, .mixed_file_type = 32},
    {.id = 2, .scheme = &qd_spec_q4_0, .dtype = QD_F32, .file_type = 2, .mixed_file_type = 2},
    {.id = 3, .scheme = &qd_spec_q4_1, .dtype = QD_F32, .file_type = 3, .mixed_file_type = 3},
    {.id = 6, .scheme = &qd_spec_q5_0, .dtype = QD_F32, .file_type = 8, .mixed_file_type = 8},
    {.id = 7, .scheme = &qd_spec_q5_1, .dtype = QD_F32, .file_type = 9, .mixed_file_type = 9},
    {.id = 8, .scheme = &qd_spec_q8_0, .dtype = QD_F32, .file_type = 7, .mixed_file_type = 7},
    {.id = 14, .scheme = &qd_spec_q6_k, .dtype = QD_F32, .file_type = 18, .mixed_file_type = 18},
    {.id = 13, .scheme = &qd_spec_q5_k, .dtype = QD_F32, .file_type = 16, .mixed_file_type = 17},
    {.id = 12, .scheme = &qd_spec_q4_k, .dtype = QD_F32, .file_type = 14, .mixed_file_type = 15},
    {.id = 39, .scheme = &qd_spec_mxfp4, .dtype = QD_F32, .file_type = 38, .mixed_file_type = 38},
    {.id = 40, .scheme = &qd_spec_nvfp4, .dtype = QD_F32, .file_type = 39, .mixed_file_type = 39},
    {.id = 24, .scheme = &qd_spec_none, .dtype = QD_I8},
    {.id = 25, .scheme = &qd_spec_none, .dtype = QD_I16},
    {.id = 26, .scheme = &qd_spec_none, .dtype = QD_I32},
    {.id = 27, .scheme = &qd_spec_none, .dtype = QD_I64},
    {.id = 28, .scheme = &qd_spec_none, .dtype = QD_F64},
};

const qd_gguf_type *qd_gguf_type_with_id(uint32_t id) {
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (types[i].id == id) return &types[i];
    return NULL;
}

const qd_gguf_type *qd_gguf_type_of(const qd_tensor *tensor) {
    qd_codec codec;
    if (qd_tensor_codec(tensor, &codec) != QD_OK) return NULL;
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (codec.scheme->is_plain ? qd_is_none(types[i].scheme) && types[i].dtype == tensor->parts->dtype
                                   : qd_same_spec(types[i].scheme, &codec.spec))
            return &types[i];
    return NULL;
}

static bool falls_back_on(const qd_gguf_type *type, const qd_gguf_type *other) {
    qd_codec codec;
    return qd_codec_open(&codec, type->scheme, (qd_matrix){QD_F32, {1, SMALLEST_BLOCK}}) == QD_OK &&
           codec.is_fallback && qd_same_spec(&codec.spec, other->scheme);
}

const char *qd_gguf_reason_for_floats(const qd_tensor *tensor) {
    qd_identity identity = qd_standard_identity(tensor);
    const char *reason = qd_reason_for_floats(identity);
    if (reason) return reason;
    bool is_matrix = tensor->n_dims >= 2 && qd_tensor_elements(tensor) > tensor->shape[tensor->n_dims - 1];
    if (!is_matrix) return "not a matrix";
    bool is_multiplied = identity.parameter == QD_PARAMETER_WEIGHT && identity.role != QD_ROLE_UNMULTIPLIED;
    return is_multiplied ? NULL : "not a product's matrix";
}

uint32_t qd_gguf_file_type(const qd_model *model, uint32_t earlier) {
    /* In a small model the embeddings, which often have a wider type, would outweigh the layers. */
    uint64_t weights[QD_COUNT(types)] = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        const qd_gguf_type *type = qd_gguf_type_of(tensor);
        if (type && !qd_gguf_reason_for_floats(tensor))
            weights[type - types] += qd_standard_identity(tensor).has_layer ? qd_tensor_elements(tensor) : 1;
    }
    size_t main = 0;
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (weights[i] > weights[main]) main = i;
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (weights[i] && falls_back_on(&types[i], &types[main])) main = i;
    bool is_mixed = false;
    for (size_t i = 0; i < QD_COUNT(types); i++) {
        bool is_base = i == main || falls_back_on(&types[i], &types[main]);
        if (is_base && (earlier == types[i].file_type || earlier == types[i].mixed_file_type)) return earlier;
        is_mixed |= weights[i] && (types[i].scheme == &qd_spec_q6_k || types[i].scheme == &qd_spec_q8_0);
    }
    return is_mixed ? types[main].mixed_file_type : types[main].file_type;
}
