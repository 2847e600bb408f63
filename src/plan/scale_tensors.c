#include "scale_tensors.h"

#include "arithmetic.h"
#include "expr.h"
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

/* Most models have no FP8, and are spared the sorting. */
static qd_status index_if_fp8(const qd_model *model, qd_names *names) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (is_fp8_weight(&model->tensors.items[i])) return qd_names_index(model, names);
    return QD_OK;
}

qd_status qd_keep_scales_with_weights(const qd_recipe *recipe, const qd_model *model, qd_choice *choices,
                                      size_t *n_kept) {
    qd_names names = {0};
    qd_status status = index_if_fp8(model, &names);
    for (size_t i = 0; status == QD_OK && i < model->tensors.count; i++) {
        const qd_tensor *scales = qd_find_scales(&names, &model->tensors.items[i]);
        if (!scales) continue;
        qd_choice *choice = &choices[scales - model->tensors.items];
        if (recipe->includes.count > 0 || !choices[i].is_kept) choice->is_kept = choices[i].is_kept;
        if (qd_recipe_names_scheme(recipe, scales)) qd_choose(choice, &qd_spec_none, "scale");
        *n_kept += choices[i].is_kept;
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

qd_extent qd_scale_block_of(const qd_model *model) {
    return model->scale_block.n_rows ? model->scale_block
                                     : (qd_extent){.n_rows = USUAL_BLOCK, .n_cols = USUAL_BLOCK};
}

/* Edge blocks are partial, so a block's size cannot be told from the shapes. */
static bool name_scheme(const qd_tensor *weight, qd_dtype codes, const qd_tensor *scales, qd_extent block,
                        qd_spec *spec) {
    uint64_t n_rows = weight->view.n_rows, n_cols = weight->view.n_cols,
             n_scales = qd_tensor_elements(scales);
    uint64_t matrix_rows = weight->shape[weight->n_dims - 2],
             n_across = scales->n_dims ? scales->shape[scales->n_dims - 1] : 1;
    bool is_by_blocks = n_across == qd_ceil_div(n_cols, block.n_cols) &&
                        n_scales == n_across * qd_ceil_div(n_rows, block.n_rows) &&
                        (matrix_rows == n_rows || matrix_rows % block.n_rows == 0);
    bool is_by_rows = n_scales == n_rows && (n_across == 1 || scales->n_dims == weight->n_dims - 1);
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++) {
        if (!(*scheme)->name_codes) continue;
        if (is_by_blocks && (*scheme)->name_codes(codes, block, spec)) return true;
        if ((is_by_rows || n_scales == 1) && (*scheme)->name_codes(codes, (qd_extent){.n_rows = 1}, spec))
            return true;
    }
    return false;
}

qd_status qd_join_scales(qd_model *owner, const qd_tensor *weight, const qd_tensor *scales, qd_extent block,
                         const qd_tensor **joined) {
    /* BF16 holds every power of two that E8M0 does. */
    qd_dtype dtype = scales->dtype == QD_F8_E8M0 ? QD_BF16 : scales->dtype;
    if (weight->dtype != QD_F8_E4M3 || !qd_dtype_is_wide_float(dtype) || dtype == QD_F64 ||
        !qd_is_none(weight->scheme) || !qd_is_none(scales->scheme))
        return qd_fail("qdist cannot apply the %s scales '%s' to %s weights", qd_dtype_name(scales->dtype),
                       scales->name, qd_dtype_name(weight->dtype));
    qd_tensor *tensor = qd_arena_copy(&owner->arena, weight, sizeof *weight);
    QD_NEED(tensor);
    *joined = tensor;
    tensor->dtype = dtype;
    tensor->checksums = NULL;
    tensor->view.n_cols = weight->shape[weight->n_dims - 1];
    tensor->view.n_rows = qd_shape_elements(weight->shape, weight->n_dims - 1);
    qd_spec spec;
    qd_codec codec;
    if (!name_scheme(tensor, weight->dtype, scales, block, &spec) ||
        qd_codec_open(&codec, &spec, (qd_matrix){.dtype = dtype, .view = tensor->view}) != QD_OK ||
        !qd_same_spec(&codec.spec, &spec))
        return qd_fail("the shape of its scales '%s' fits neither its rows nor blocks of config.json's "
                       "weight_block_size "
                       "(128 by default)",
                       scales->name);
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &owner->arena));
    qd_array values = scales->parts[0];
    if (dtype != scales->dtype)
        QD_TRY(qd_expr_map(&owner->arena, &values, (qd_map){.scale = 1}, dtype, &values));
    QD_TRY(qd_expr_spread(&owner->arena, weight->parts, tensor->parts[0], &tensor->parts[0]));
    return qd_expr_spread(&owner->arena, &values, tensor->parts[1], &tensor->parts[1]);
}

static qd_status join_weight(qd_model *model, qd_tensor *weight, const qd_tensor *scales) {
    const qd_tensor *joined;
    QD_TRY(qd_join_scales(model, weight, scales, qd_scale_block_of(model), &joined));
    QD_TRY(qd_model_substitute(model, weight, *joined));
    weight->has_joined_scales = true;
    return QD_OK;
}

static const qd_tensor *owner_of(const qd_model *model, const qd_tensor *tensor) {
    return tensor && tensor->tied_to != QD_UNTIED ? &model->tensors.items[tensor->tied_to] : tensor;
}

/* A tied name without scales takes its owner's. With other scales it has other values, and is tied no more.
 */
static qd_status join_weights(qd_model *model, const qd_names *names, const qd_recipe *recipe) {
    bool *is_scales;
    const qd_tensor **applied;
    QD_NEW(&model->arena, is_scales, model->tensors.count);
    QD_NEW(&model->arena, applied, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *t = &model->tensors.items[i];
        const qd_tensor *scales = qd_find_scales(names, t);
        const qd_tensor *inherited = t->tied_to == QD_UNTIED ? NULL : applied[t->tied_to];
        if (!scales)
            scales = inherited;
        else if (recipe && !(qd_recipe_keeps(recipe, t) && qd_recipe_names_scheme(recipe, t)))
            scales = NULL;
        if (owner_of(model, scales) != owner_of(model, inherited)) t->tied_to = QD_UNTIED;
        applied[i] = scales;
        if (!scales) continue;
        size_t index = (size_t)(scales - model->tensors.items);
        is_scales[index] = model->tensors.items[index].is_scales = true;
        qd_status status = join_weight(model, t, scales);
        if (status == QD_FAILED && recipe) qd_recipe_suggest_sparing(recipe, t->name);
        QD_TRY_IN(status, "tensor '%s'", t->name);
    }
    return qd_model_replace(model, is_scales);
}

qd_status qd_unpack_fp8(qd_model *model, const qd_recipe *recipe) {
    qd_names names = {0};
    qd_status status = index_if_fp8(model, &names);
    if (status == QD_OK && names.count) status = join_weights(model, &names, recipe);
    qd_names_free(&names);
    return status;
}
