/* Joins each module's codes, scales and zero points into one tensor. Their shapes tell the scheme. */
#include "compressed.h"

#include "arithmetic.h"
#include "expr.h"
#include "hf_config.h"
#include "identify.h"
#include "json_text.h"
#include "names.h"
#include "prequantized.h"
#include "scale_tensors.h"
#include "scaled.h"
#include "small_tensor.h"
#include "stored.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_model *model;
    json_object *config, *groups;
    bool is_ambiguous;
    qd_names names;
    qd_text shape;
    bool *is_used;
    QD_LIST(qd_tensor) joined;
} joiner;

static const qd_tensor *use(joiner *j, const char *weight, const char *suffix) {
    char name[QD_MAX_NAME_BYTES + 32];
    snprintf(name, sizeof name, "%s%s", weight, suffix);
    const qd_tensor *tensor = qd_names_find(&j->names, name);
    if (tensor) j->is_used[tensor - j->model->tensors.items] = true;
    return tensor;
}

static qd_status refuse_layout(void) {
    return qd_fail("qdist decodes int4, symmetric int8 and FP8, with whole groups in their natural order");
}

static qd_status read_shape(joiner *j, const qd_tensor *stored, uint64_t shape[2]) {
    if (!stored || qd_tensor_elements(stored) != 2 || (stored->dtype != QD_I64 && stored->dtype != QD_I32))
        return refuse_layout();
    j->shape.length = 0;
    QD_TRY(qd_load_small_tensor(stored, &j->shape));
    for (size_t i = 0, n = j->shape.length / 2; i < 2; i++) memcpy(&shape[i], j->shape.data + i * n, n);
    return QD_OK;
}

static qd_status find_codec(const qd_tensor *codes, const qd_tensor *scales, bool has_zero_points,
                            qd_extent view, qd_codec *codec) {
    uint64_t n_scales = qd_tensor_elements(scales), n_groups = qd_max(1, n_scales / view.n_rows);
    bool is_int4 = codes->dtype == QD_I32 && codes->shape[1] == qd_ceil_div(view.n_cols, 8);
    if (view.n_cols % n_groups != 0 || !qd_kernels_take(scales->dtype)) return refuse_layout();
    qd_spec spec = is_int4 ? qd_spec_int4 : qd_spec_int8;
    if (is_int4 || n_groups > 1)
        spec.group = n_groups > 1 ? view.n_cols / n_groups : qd_round_up(view.n_cols, 2);
    spec.is_asymmetric = is_int4 && has_zero_points;
    return qd_codec_open(codec, &spec, (qd_matrix){.dtype = scales->dtype, .view = view}) == QD_OK &&
                   qd_has_zero_points(codec) == has_zero_points
               ? QD_OK
               : refuse_layout();
}

static qd_status join_integers(joiner *j, const qd_tensor *codes, const char *weight, qd_tensor *tensor) {
    bool is_packed = codes->dtype == QD_I32;
    uint64_t shape[2] = {is_packed ? 0 : codes->shape[0], is_packed ? 0 : codes->shape[1]};
    const qd_tensor *stored[] = {codes, use(j, weight, "_scale"), use(j, weight, "_zero_point")};
    if (is_packed) QD_TRY(read_shape(j, use(j, weight, "_shape"), shape));
    if (!stored[QD_SCALES] || use(j, weight, "_g_idx") || (!is_packed && codes->dtype != QD_I8) ||
        shape[0] != codes->shape[0] || shape[0] == 0 || shape[1] == 0 || shape[1] > 8 * codes->shape[1])
        return refuse_layout();
    qd_codec codec;
    QD_TRY(find_codec(codes, stored[QD_SCALES], stored[QD_ZERO_POINTS] != NULL,
                      (qd_extent){.n_rows = shape[0], .n_cols = shape[1]}, &codec));
    *tensor = (qd_tensor){.name = weight,
                          .dtype = codec.matrix.dtype,
                          .n_dims = 2,
                          .shape = qd_arena_copy(&j->model->arena, shape, sizeof shape),
                          .view = codec.matrix.view,
                          .scheme = &qd_spec_none,
                          .shard = codes->shard,
                          .mean_row_error = codes->mean_row_error,
                          .tied_to = QD_UNTIED};
    QD_NEED(tensor->shape);
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &j->model->arena));
    qd_compression how = qd_compression_of(&codec, is_packed ? NULL : codec.scheme->name);
    for (size_t i = 0; i < tensor->n_parts && i < QD_COUNT(stored) && stored[i]; i++) {
        qd_array *part = &tensor->parts[i];
        part->arrangement = qd_compressed_arrangement(how, i);
        if (!qd_is_none(stored[i]->scheme) || (qd_is_arranged(part) && stored[i]->dtype != QD_I32) ||
            qd_expr_spread(&j->model->arena, stored[i]->parts, *part, part) != QD_OK)
            return refuse_layout();
    }
    return QD_OK;
}

/* A model that was saved before it was compressed has its values, beside the scales that would round them. */
static void drop_calibration(joiner *j, const char *weight) {
    static const char *const suffixes[] = {"_scale", "_zero_point", "_global_scale", "_g_idx"};
    for (size_t i = 0; i < QD_COUNT(suffixes); i++) use(j, weight, suffixes[i]);
}

/* Each of the config's groups may have its own blocks, and the count of a module's scales tells which. */
static qd_status find_block(joiner *j, const qd_tensor *codes, const qd_tensor *scales, qd_extent *block) {
    *block = qd_scale_block_of(j->model);
    if (!j->groups || scales->n_dims != 2) return QD_OK;
    bool is_found = false;
    json_object_object_foreach(j->groups, name, group) {
        qd_extent own = {0};
        (void)name;
        qd_read_block(qd_json_get(group, "weights", json_type_object), "block_structure", &own);
        if (!own.n_rows || scales->shape[0] != qd_ceil_div(codes->shape[0], own.n_rows) ||
            scales->shape[1] != qd_ceil_div(codes->shape[1], own.n_cols))
            continue;
        j->is_ambiguous = is_found && ((scales->shape[0] > 1 && own.n_rows != block->n_rows) ||
                                       (scales->shape[1] > 1 && own.n_cols != block->n_cols));
        if (j->is_ambiguous)
            return qd_fail("tensor '%s': its scales fit two of the block sizes in " QD_HF_CONFIG
                           "; start from the float model",
                           codes->name);
        *block = own;
        is_found = true;
    }
    return QD_OK;
}

static qd_status join_module(joiner *j, const qd_tensor *codes) {
    bool is_packed = qd_ends_with(codes->name, QD_WEIGHT "_packed");
    if (codes->n_dims != 2 || !(is_packed || qd_is_module_weight(codes))) return QD_OK;
    const qd_tensor *fp8_scales = qd_find_scales(&j->names, codes), *fp8;
    if (!fp8_scales && !qd_dtype_is_integer(codes->dtype)) {
        if (qd_dtype_is_wide_float(codes->dtype)) drop_calibration(j, codes->name);
        return QD_OK;
    }
    const char *weight = qd_arena_copy(&j->model->arena, codes->name,
                                       strlen(codes->name) - (is_packed ? strlen("_packed") : 0));
    QD_NEED(weight);
    qd_tensor tensor;
    if (fp8_scales) {
        qd_extent block;
        QD_TRY(find_block(j, codes, fp8_scales, &block));
        QD_TRY(qd_join_scales(j->model, codes, fp8_scales, block, &fp8));
        tensor = *fp8;
        j->is_used[fp8_scales - j->model->tensors.items] = true;
    } else {
        QD_TRY(join_integers(j, codes, weight, &tensor));
    }
    use(j, codes->name, "");
    QD_APPEND(j->joined, tensor);
    return QD_OK;
}

static const char *dynamic_activations(json_object *groups) {
    if (!groups) return NULL;
    json_object_object_foreach(groups, name, group) {
        json_object *inputs = qd_json_get(group, "input_activations", json_type_object);
        const char *type = qd_json_get_string(inputs, "type");
        json_object *targets = qd_json_get(group, "targets", json_type_array);
        const char *target =
            qd_json_length(targets) == 1 ? qd_json_as_string(json_object_array_get_idx(targets, 0)) : NULL;
        (void)name;
        /* FP8 experts always have them, which says nothing of the other modules. */
        if (target && strcmp(target, QD_EXPERTS_TARGET) == 0 && type && strcmp(type, "float") == 0 &&
            !qd_json_get(inputs, "group_size", json_type_int))
            continue;
        if (type && qd_json_get_number(inputs, "num_bits", 0) == 8)
            return strcmp(type, "int") == 0 ? "int8" : "fp8";
    }
    return NULL;
}

static qd_status replace_parts(joiner *j) {
    qd_model *model = j->model;
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count + j->joined.count);
    for (size_t i = 0; i < model->tensors.count; i++)
        is_replaced[i] = j->is_used[i] || qd_identity_of(&model->tensors.items[i]).is_static_scale;
    for (size_t i = 0; i < j->joined.count; i++) QD_APPEND(model->tensors, j->joined.items[i]);
    QD_TRY(qd_model_replace(model, is_replaced));
    QD_TRY(qd_names_check_unique(model));
    return qd_set_quantization_config(model, NULL, NULL);
}

static qd_status join(joiner *j) {
    qd_model *model = j->model;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &j->config));
    json_object *config = qd_quantization_config(j->config);
    const char *method = qd_json_get_string(config, "quant_method");
    if (!method || strcmp(method, "compressed-tensors") != 0) return QD_OK;
    if (qd_check_quantization_method(config) != QD_OK)
        return qd_model_note(model, "the packed tensors stay as they are: %s", qd_message());
    QD_TRY(qd_names_index(model, &j->names));
    QD_NEW(&model->arena, j->is_used, model->tensors.count);
    j->groups = qd_json_get(config, "config_groups", json_type_object);
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_status status = join_module(j, &model->tensors.items[i]);
        if (j->is_ambiguous) return status;
        if (status != QD_OK)
            return qd_model_note(model, "the packed tensors stay as they are: '%s': %s",
                                 model->tensors.items[i].name, qd_message());
    }
    model->activations = dynamic_activations(j->groups);
    return replace_parts(j);
}

qd_status qd_compressed_unpack(qd_model *model) {
    QD_TRY(qd_read_scale_block(model));
    if (!qd_has_bare_codes(model)) return QD_OK;
    joiner j = {.model = model};
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_unless_system_failed(n_failures, join(&j));
    json_object_put(j.config);
    qd_names_free(&j.names);
    qd_text_free(&j.shape);
    free(j.joined.items);
    return status;
}
