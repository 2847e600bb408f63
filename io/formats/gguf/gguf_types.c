#include "gguf.h"

#include "arithmetic.h"
#include "family.h"
#include "roles.h"
#include "stored.h"

enum { SMALLEST_BLOCK = 32, LEAST_BASE_SHARE = 5 /* a fifth */ };

static const qd_gguf_type types[] = {
    {.id = 0, .scheme = &qd_spec_none, .dtype = QD_F32, .file_types = {0}},
    {.id = 1, .scheme = &qd_spec_none, .dtype = QD_F16, .file_types = {1}},
    {.id = 30, .scheme = &qd_spec_none, .dtype = QD_BF16, .file_types = {32}},
    {.id = 2, .scheme = &qd_spec_q4_0, .dtype = QD_F32, .file_types = {2}},
    {.id = 3, .scheme = &qd_spec_q4_1, .dtype = QD_F32, .file_types = {3}},
    {.id = 6, .scheme = &qd_spec_q5_0, .dtype = QD_F32, .file_types = {8}},
    {.id = 7, .scheme = &qd_spec_q5_1, .dtype = QD_F32, .file_types = {9}},
    {.id = 8, .scheme = &qd_spec_q8_0, .dtype = QD_F32, .file_types = {7}},
    {.id = 14, .scheme = &qd_spec_q6_k, .dtype = QD_F32, .file_types = {18}},
    {.id = 13, .scheme = &qd_spec_q5_k, .dtype = QD_F32, .file_types = {16, 17}},
    {.id = 12, .scheme = &qd_spec_q4_k, .dtype = QD_F32, .file_types = {14, 15}},
    {.id = 10, .scheme = &qd_spec_q2_k, .dtype = QD_F32, .file_types = {10, 10, 21}},
    {.id = 11, .scheme = &qd_spec_q3_k, .dtype = QD_F32, .file_types = {11, 12, 13}},
    {.id = 20, .scheme = &qd_spec_iq4_nl, .dtype = QD_F32, .file_types = {25}},
    {.id = 23, .scheme = &qd_spec_iq4_xs, .dtype = QD_F32, .file_types = {30}},
    {.id = 21, .scheme = &qd_spec_iq3_s, .dtype = QD_F32, .file_types = {26, 26, 27, 22}},
    {.id = 18, .scheme = &qd_spec_iq3_xxs, .dtype = QD_F32, .file_types = {23}},
    {.id = 22, .scheme = &qd_spec_iq2_s, .dtype = QD_F32, .file_types = {29}},
    {.id = 17, .scheme = &qd_spec_iq2_xs, .dtype = QD_F32, .file_types = {20, 20, 28}},
    {.id = 16, .scheme = &qd_spec_iq2_xxs, .dtype = QD_F32, .file_types = {19}},
    {.id = 29, .scheme = &qd_spec_iq1_m, .dtype = QD_F32, .file_types = {31}},
    {.id = 19, .scheme = &qd_spec_iq1_s, .dtype = QD_F32, .file_types = {24}},
    {.id = 34, .scheme = &qd_spec_tq1_0, .dtype = QD_F32, .file_types = {36}},
    {.id = 35, .scheme = &qd_spec_tq2_0, .dtype = QD_F32, .file_types = {37}},
    {.id = 39, .scheme = &qd_spec_mxfp4, .dtype = QD_F32, .file_types = {38}},
    {.id = 40, .scheme = &qd_spec_nvfp4, .dtype = QD_F32, .file_types = {39}},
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

static bool is_base_of(const qd_gguf_type *type, uint32_t file_type) {
    for (size_t i = 0; i < QD_COUNT(type->file_types); i++)
        if (type->file_types[i] == file_type && (i == 0 || file_type != 0)) return true;
    return false;
}

/* A mix widens many tensors, so its base need not be the commonest type. */
static bool describes(uint32_t file_type, const uint64_t weights[], size_t main) {
    uint64_t all = 0, of_base = 0;
    const qd_gguf_type *base = types;
    while (base < types + QD_COUNT(types) && !is_base_of(base, file_type)) base++;
    if (base == types + QD_COUNT(types)) return false;
    if (base == &types[main]) return true;
    for (size_t i = 0; i < QD_COUNT(types); i++) {
        all += weights[i];
        if (base == &types[i] || falls_back_on(base, &types[i])) of_base += weights[i];
    }
    return !qd_is_none(base->scheme) && of_base > all / LEAST_BASE_SHARE;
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
    const uint32_t *asked = model->format_state;
    if (asked && describes(*asked, weights, main)) return *asked;
    if (describes(earlier, weights, main)) return earlier;
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (weights[i] && falls_back_on(&types[i], &types[main])) main = i;
    bool is_mixed = false;
    for (size_t i = 0; i < QD_COUNT(types); i++)
        is_mixed |= weights[i] && (types[i].scheme == &qd_spec_q6_k || types[i].scheme == &qd_spec_q8_0);
    return types[main].file_types[is_mixed && types[main].file_types[1]];
}
