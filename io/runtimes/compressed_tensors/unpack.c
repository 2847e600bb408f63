/* The layouts of compressed-tensors' integers, whose shapes tell the scheme. Its floats are among those in
 * io/runtimes/packed. */
#include "compressed.h"

#include "arithmetic.h"
#include "arranged.h"
#include "expr.h"
#include "groups.h"
#include "hf_config.h"
#include "json_text.h"
#include "packed.h"
#include "scaled.h"
#include "small_tensor.h"

#include <inttypes.h>
#include <string.h>

#define METHOD "compressed-tensors"

static qd_status refuse_layout(void) {
    return qd_fail(
        "it is quantized in a way that qdist cannot decode: it takes int4 and symmetric int8, with whole "
        "groups; start from the float model");
}

static qd_status read_shape(const qd_tensor *stored, uint64_t shape[2]) {
    if (!stored || qd_tensor_elements(stored) != 2 || (stored->dtype != QD_I64 && stored->dtype != QD_I32))
        return refuse_layout();
    qd_text bytes = {0};
    qd_status status = qd_load_small_tensor(stored, &bytes);
    for (size_t i = 0, n = bytes.length / 2; status == QD_OK && i < 2; i++)
        memcpy(&shape[i], bytes.data + i * n, n);
    qd_text_free(&bytes);
    return status;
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

static bool describes(const json_object *weights, const qd_codec *codec) {
    uint64_t n_groups = codec->parts[QD_SCALES].extent.n_cols, n_cols = codec->matrix.view.n_cols, group = 0;
    if (!qd_json_get_count(weights, "group_size", &group) || group == 0) group = n_cols;
    return qd_json_get_number(weights, "num_bits", 8) == qd_compression_of(codec, NULL).bits &&
           n_groups == qd_ceil_div(n_cols, group) &&
           (qd_has_zero_points(codec) || qd_json_get_flag(weights, "symmetric", true));
}

/* Scales that were cut short, or zero points that were lost, would pass for another scheme. */
static qd_status check_declared(const qd_unpacker *unpacker, const qd_codec *codec) {
    json_object *groups = qd_json_get(unpacker->quantization, "config_groups", json_type_object);
    bool declares_any = false;
    if (!groups) return QD_OK;
    json_object_object_foreach(groups, name, group) {
        const json_object *weights = qd_json_get(group, "weights", json_type_object);
        (void)name;
        if (weights && describes(weights, codec)) return QD_OK;
        declares_any |= weights != NULL;
    }
    if (!declares_any) return QD_OK;
    return qd_fail("it has %s with %" PRIu64 " scales a row and %s zero points, and " QD_HF_CONFIG
                   " has no such group; " QD_DOWNLOAD_AGAIN,
                   codec->scheme->name, codec->parts[QD_SCALES].extent.n_cols,
                   qd_has_zero_points(codec) ? "its" : "no");
}

/* Their sizes are known to fit. */
static qd_status check_parts(const qd_unpacker *unpacker, const qd_codec *codec, const qd_tensor *scales,
                             const qd_tensor *zeros) {
    qd_extent extent = codec->parts[QD_SCALES].extent;
    if (qd_tensor_elements(scales) > 1 && scales->shape[0] != extent.n_rows)
        return qd_require_part(scales, "weight_scale", QD_F32, (uint64_t[]){extent.n_rows, extent.n_cols}, 2);
    if (zeros && zeros->n_dims == 2)
        QD_TRY(qd_require_part(zeros, "weight_zero_point", QD_I32,
                               (uint64_t[]){qd_ceil_div(extent.n_rows, QD_PACKED_ROWS), extent.n_cols}, 2));
    return check_declared(unpacker, codec);
}

static qd_status note_damage(qd_unpacker *unpacker, qd_status status) {
    unpacker->is_damaged |= status != QD_OK;
    return status;
}

/* Its earlier releases could group the columns by their activations. */
static qd_status heed_order(qd_unpacker *unpacker, const qd_codec *codec, qd_tensor *weight) {
    const qd_tensor *g_idx = qd_take_part(unpacker, weight->name, "", "_g_idx");
    if (!g_idx) return QD_OK;
    qd_grouped grouped = {.extent = weight->view,
                          .codes = weight->parts[QD_CODES],
                          .scales = weight->parts[QD_SCALES],
                          .zeros = qd_has_zero_points(codec) ? &weight->parts[QD_ZERO_POINTS] : NULL,
                          .g_idx = g_idx->parts,
                          .group = codec->parts[QD_SCALES].per.n_cols};
    bool is_in_order;
    QD_TRY(qd_require_part(g_idx, "weight_g_idx", QD_I32, &weight->view.n_cols, 1));
    QD_TRY(qd_is_in_order(g_idx, grouped.group, true, &is_in_order));
    return is_in_order ? QD_OK : qd_decode_groups(unpacker, &grouped, QD_UNORDERED_GROUPS, weight);
}

static qd_status join_integers(qd_unpacker *unpacker, const qd_tensor *codes, qd_tensor *weight) {
    const char *name = weight->name;
    bool is_packed = codes->dtype == QD_I32;
    uint64_t shape[2] = {is_packed ? 0 : codes->shape[0], is_packed ? 0 : codes->shape[1]};
    const qd_tensor *scales = qd_take_part(unpacker, name, "", "_scale");
    const qd_tensor *stored[] = {codes, scales, qd_take_part(unpacker, name, "", "_zero_point")};
    if (is_packed && !scales)
        return note_damage(unpacker, qd_fail("it lacks its weight_scale; " QD_DOWNLOAD_AGAIN));
    if (is_packed) QD_TRY(read_shape(qd_take_part(unpacker, name, "", "_shape"), shape));
    if (!scales || (!is_packed && codes->dtype != QD_I8) || shape[0] != codes->shape[0] || shape[0] == 0 ||
        shape[1] == 0 || shape[1] > 8 * codes->shape[1])
        return refuse_layout();
    qd_codec codec;
    QD_TRY(find_codec(codes, scales, stored[QD_ZERO_POINTS] != NULL,
                      (qd_extent){.n_rows = shape[0], .n_cols = shape[1]}, &codec));
    QD_TRY(qd_shape_weight(unpacker, codec.matrix.dtype, shape, 2, &codec.spec, weight));
    weight->has_joined_scales = false;
    qd_compression how = qd_compression_of(&codec, is_packed ? NULL : codec.scheme->name);
    for (size_t i = 0; i < weight->n_parts && i < QD_COUNT(stored) && stored[i]; i++) {
        qd_array *part = &weight->parts[i];
        part->arrangement = qd_compressed_arrangement(how, i);
        if (!qd_is_none(stored[i]->scheme) || (qd_is_arranged(part) && stored[i]->dtype != QD_I32) ||
            qd_expr_spread(&unpacker->model->arena, stored[i]->parts, *part, part) != QD_OK)
            return refuse_layout();
    }
    QD_TRY(note_damage(unpacker, check_parts(unpacker, &codec, scales, stored[QD_ZERO_POINTS])));
    return heed_order(unpacker, &codec, weight);
}

static bool is_integer_matrix(const qd_tensor *tensor) {
    return tensor->n_dims == 2 && qd_dtype_is_integer(tensor->dtype);
}

static bool claims(const qd_unpacker *unpacker, const qd_tensor *codes) {
    (void)codes;
    return strcmp(unpacker->method, METHOD) == 0;
}

const qd_layout qd_layout_compressed_words = {.key_ending = QD_WEIGHT "_packed",
                                              .weight_ending = QD_WEIGHT,
                                              .may_be_key = is_integer_matrix,
                                              .claims = claims,
                                              .join = join_integers,
                                              .may_stay = true};

const qd_layout qd_layout_compressed_bytes = {.key_ending = QD_WEIGHT,
                                              .weight_ending = QD_WEIGHT,
                                              .may_be_key = is_integer_matrix,
                                              .claims = claims,
                                              .join = join_integers,
                                              .may_stay = true};

const qd_layout qd_layout_compressed_gpt_oss_up = {.key_ending = "." QD_GPT_OSS_UP_CODES,
                                                   .weight_ending = ".gate_up_proj" QD_WEIGHT,
                                                   .may_be_key = is_integer_matrix,
                                                   .claims = claims,
                                                   .join = join_integers};

const qd_layout qd_layout_compressed_gpt_oss_down = {.key_ending = "." QD_GPT_OSS_DOWN_CODES,
                                                     .weight_ending = ".down_proj" QD_WEIGHT,
                                                     .may_be_key = is_integer_matrix,
                                                     .claims = claims,
                                                     .join = join_integers};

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

/* A model that was saved before it was compressed has its values, beside the scales that would round them. */
static qd_status finish(qd_unpacker *unpacker) {
    static const char *const suffixes[] = {"_scale", "_zero_point", "_global_scale", "_g_idx"};
    qd_model *model = unpacker->model;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        for (size_t i = 0;
             qd_dtype_is_wide_float(t->dtype) && qd_is_module_weight(t) && i < QD_COUNT(suffixes); i++)
            qd_take_part(unpacker, t->name, "", suffixes[i]);
    model->activations =
        dynamic_activations(qd_json_get(unpacker->quantization, "config_groups", json_type_object));
    return qd_set_quantization_config(model, NULL, NULL);
}

const qd_layout qd_layout_compressed_tensors = {
    .key_ending = QD_WEIGHT "_scale", .whole_method = METHOD, .finish = finish};
