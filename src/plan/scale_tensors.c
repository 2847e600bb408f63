#include "scale_tensors.h"

#include "arithmetic.h"
#include "names.h"
#include "stored.h"

#include <stdio.h>
#include <string.h>

enum { USUAL_BLOCK = 128 };

static bool is_fp8_weight(const qd_tensor *tensor) {
    return tensor->dtype >= QD_F8_E4M3 && tensor->dtype <= QD_F8_E5M2FNUZ && tensor->n_dims >= 2;
}

const qd_tensor *qd_find_scales(const qd_names *names, const qd_tensor *tensor) {
    if (!is_fp8_weight(tensor)) return NULL;
    const char *weight = tensor->name;
    static const char *const suffixes[] = {"_scale_inv", "_scale"};
    static const char *const siblings[] = {"scale", "scale_weight"};
    char name[QD_MAX_NAME_BYTES + 16];
    const qd_tensor *found = NULL;
    for (size_t i = 0; !found && i < QD_COUNT(suffixes); i++) {
        snprintf(name, sizeof name, "%s%s", weight, suffixes[i]);
        found = qd_names_find(names, name);
    }
    for (size_t i = 0; !found && qd_ends_with(weight, "weight") && i < QD_COUNT(siblings); i++) {
        snprintf(name, sizeof name, "%.*s%s", (int)(strlen(weight) - strlen("weight")), weight, siblings[i]);
        found = qd_names_find(names, name);
    }
    return found;
}

qd_status qd_pair_scale_tensors(const qd_model *model, qd_choice *choices) {
    qd_names names = {0};
    qd_status status = QD_OK;
    for (size_t i = 0; status == QD_OK && i < model->tensors.count; i++) {
        if (!is_fp8_weight(&model->tensors.items[i])) continue;
        if (!names.sorted) status = qd_names_index(model, &names);
        if (status == QD_OK) choices[i].scales = qd_find_scales(&names, &model->tensors.items[i]);
        if (choices[i].scales) choices[choices[i].scales - model->tensors.items].is_scales = true;
    }
    qd_names_free(&names);
    return status;
}

qd_status qd_require_scales(const qd_model *model) {
    if (!model->declares_scales) return QD_OK;
    qd_names names = {0};
    qd_status status = qd_names_index(model, &names);
    for (size_t i = 0; status == QD_OK && i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (is_fp8_weight(tensor) && !strstr(tensor->name, "scale") && !qd_find_scales(&names, tensor))
            status =
                qd_fail("%s: tensor '%s': it is FP8 and has no scales, such as '%s_scale_inv', though the "
                        "config says that it does; give the whole model",
                        model->path, tensor->name, tensor->name);
    }
    qd_names_free(&names);
    return status;
}

/* Edge blocks are partial, so a block's size cannot be told from the shapes. */
static bool name_scheme(const qd_tensor *weight, qd_dtype codes, const qd_tensor *scales, qd_extent block,
                        char *text) {
    uint64_t n_rows = weight->view.n_rows, n_cols = weight->view.n_cols,
             n_scales = qd_tensor_elements(scales);
    uint64_t matrix_rows = weight->shape[weight->n_dims - 2],
             n_across = scales->n_dims ? scales->shape[scales->n_dims - 1] : 1;
    if (block.n_rows == 0) block = (qd_extent){USUAL_BLOCK, USUAL_BLOCK};
    bool is_by_blocks = n_across == qd_ceil_div(n_cols, block.n_cols) &&
                        n_scales == n_across * qd_ceil_div(n_rows, block.n_rows) &&
                        (matrix_rows == n_rows || matrix_rows % block.n_rows == 0);
    bool is_by_rows = n_scales == n_rows && (n_across == 1 || scales->n_dims == weight->n_dims - 1);
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++) {
        if (!(*scheme)->name_codes) continue;
        if (is_by_blocks && (*scheme)->name_codes(codes, block, text)) return true;
        if ((is_by_rows || n_scales == 1) && (*scheme)->name_codes(codes, (qd_extent){1, 0}, text))
            return true;
    }
    return false;
}

qd_status qd_join_scales(qd_model *owner, const qd_tensor *weight, const qd_tensor *scales, qd_extent block,
                         const qd_tensor **joined) {
    /* BF16 holds every power of two that E8M0 does. */
    qd_dtype dtype = scales->dtype == QD_F8_E8M0 ? QD_BF16 : scales->dtype;
    if (weight->dtype != QD_F8_E4M3 || !qd_dtype_is_wide_float(dtype) || dtype == QD_F64 ||
        strcmp(weight->scheme, qd_scheme_none.name) != 0 || strcmp(scales->scheme, qd_scheme_none.name) != 0)
        return qd_fail("qdist cannot apply the %s scales '%s' to %s weights", qd_dtype_name(scales->dtype),
                       scales->name, qd_dtype_name(weight->dtype));
    qd_tensor *tensor = qd_arena_copy(&owner->arena, weight, sizeof *weight);
    QD_NEED(tensor);
    *joined = tensor;
    tensor->dtype = dtype;
    tensor->checksums = NULL;
    tensor->view.n_cols = weight->shape[weight->n_dims - 1];
    tensor->view.n_rows = qd_shape_elements(weight->shape, weight->n_dims - 1);
    char text[QD_SCHEME_TEXT_BYTES];
    qd_codec codec;
    if (!name_scheme(tensor, weight->dtype, scales, block, text) ||
        qd_codec_open(&codec, text, (qd_matrix){.dtype = dtype, .view = tensor->view}) != QD_OK ||
        strcmp(codec.text, text) != 0)
        return qd_fail("the shape of its scales '%s' fits neither its rows nor blocks of config.json's "
                       "weight_block_size "
                       "(128 by default)",
                       scales->name);
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &owner->arena));
    tensor->parts[0] = weight->parts[0];
    tensor->parts[1] =
        dtype == scales->dtype ? scales->parts[0] : qd_array_within(tensor->parts[1], scales->parts, 0);
    tensor->parts[1].repeats = qd_tensor_elements(scales) == 1;
    return QD_OK;
}
