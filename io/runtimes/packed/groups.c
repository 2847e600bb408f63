#include "groups.h"

#include "arithmetic.h"
#include "json_text.h"
#include "kernels.h"
#include "small_tensor.h"
#include "tensors.h"

#include <string.h>

qd_status qd_require_part(const qd_tensor *part, const char *label, qd_dtype dtype, const uint64_t *shape,
                          size_t n_dims) {
    if (!part) return qd_fail("it lacks its %s; " QD_DOWNLOAD_AGAIN, label);
    bool has_type = dtype == QD_F32 ? qd_kernels_take(part->dtype) : part->dtype == dtype;
    if (has_type && part->n_dims == n_dims && memcmp(part->shape, shape, n_dims * sizeof *shape) == 0)
        return QD_OK;
    qd_text text = {0};
    qd_text_format(&text, "its %s tensor is %s ", label, qd_dtype_name(part->dtype));
    qd_text_add_shape(&text, part->shape, part->n_dims);
    qd_text_format(&text, ", and its other parts and settings call for %s ",
                   dtype == QD_F32 ? "floats" : qd_dtype_name(dtype));
    qd_text_add_shape(&text, shape, n_dims);
    if (qd_text_status(&text) == QD_OK) qd_set_message("%s; " QD_DOWNLOAD_AGAIN, text.data);
    qd_text_free(&text);
    return QD_FAILED;
}

qd_status qd_is_in_order(const qd_tensor *g_idx, uint64_t group, bool may_be_unset, bool *is_in_order) {
    *is_in_order = false;
    if (qd_tensor_bytes(g_idx) > QD_MIB) return QD_OK;
    qd_text bytes = {0};
    qd_status status = qd_load_small_tensor(g_idx, &bytes);
    uint64_t n_cols = bytes.length / sizeof(uint32_t), n_in_order = 0, n_unset = 0;
    for (uint64_t col = 0; col < n_cols; col++) {
        uint32_t index;
        memcpy(&index, bytes.data + col * sizeof index, sizeof index);
        n_in_order += col - index * group < group;
        n_unset += index == UINT32_MAX;
    }
    *is_in_order = n_in_order == n_cols || (may_be_unset && n_unset == n_cols);
    qd_text_free(&bytes);
    return status;
}

qd_status qd_compute_weight(qd_unpacker *unpacker, const qd_array *values, qd_dtype dtype,
                            const char *packing, qd_tensor *weight) {
    QD_TRY(qd_shape_weight(unpacker, dtype, values->shape, values->n_dims, &qd_spec_f32, weight));
    weight->parts[0] = *values;
    weight->packing = packing;
    return QD_OK;
}

qd_status qd_decode_groups(qd_unpacker *unpacker, const qd_grouped *grouped, const char *packing,
                           qd_tensor *weight) {
    if (grouped->scales.shape[1] > QD_MAX_ROW_GROUPS)
        return qd_fail("its rows pass the limit of %d groups; start from the float model", QD_MAX_ROW_GROUPS);
    qd_array values;
    QD_TRY(qd_expr_grouped(&unpacker->model->arena, grouped, &values));
    return qd_compute_weight(unpacker, &values, grouped->scales.dtype, packing, weight);
}

qd_status qd_restore_conv1d(qd_unpacker *unpacker, qd_tensor *weight) {
    static const char *const types[] = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", NULL};
    static const char *const modules[] = {"*.c_attn.weight", "*.q_attn.weight", "*.c_proj.weight",
                                          "*.c_fc.weight", NULL};
    const char *type = qd_json_get_string(unpacker->config, "model_type");
    if (!type || !qd_matches_any(type, types) || !qd_matches_any(weight->name, modules) ||
        weight->n_dims != 2)
        return QD_OK;
    qd_arena *arena = &unpacker->model->arena;
    qd_array values;
    QD_TRY(qd_expr_values(arena, weight, &values));
    QD_TRY(qd_expr_transpose(arena, &values, &values));
    return qd_compute_weight(unpacker, &values, weight->dtype, weight->packing, weight);
}
