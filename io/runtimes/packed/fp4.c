/* MXFP4 and NVFP4. In every layout a byte holds the codes of two neighbouring inputs, and K counts those:
 *
 *                        codes                          scales                    factor
 *   compressed-tensors   weight_packed [.., K / 2]      weight_scale              1 / weight_global_scale
 *   ModelOpt, Quark      weight [.., K / 2]             weight_scale              weight_scale_2
 *   ModelOpt's Llama 4   X [experts, K / 2, outputs]    X_weight_scale            X_weight_scale_2
 *   DeepSeek-V4          weight [.., K / 2]             scale, weight_scale_inv
 *   gpt-oss              X_blocks [.., K / 32, 16]      X_scales
 *   GGUF                 weight, in blocks of nvfp4                               scale
 *
 * The type of the scales tells the two apart: E8M0 or U8 [.., K / 32], or E4M3 [.., K / 16]. */
#include "packed.h"

#include "arithmetic.h"
#include "fp4.h"
#include "tensors.h"

#include <inttypes.h>
#include <string.h>

#define WAY_OUT "; download the checkpoint again, or copy it as it is"

static bool is_bytes(const qd_tensor *tensor) {
    return tensor->n_dims >= 2 &&
           (tensor->dtype == QD_U8 || tensor->dtype == QD_I8 || tensor->dtype == QD_F4);
}

static bool is_exponents(const qd_tensor *scales) {
    return scales->dtype == QD_U8 || scales->dtype == QD_F8_E8M0;
}

/* `shape` is the weight's. */
static qd_status check_scales(const qd_tensor *scales, const uint64_t *shape, size_t n_dims, uint64_t group) {
    uint64_t n_cols = shape[n_dims - 1];
    if (scales->n_dims == n_dims && memcmp(scales->shape, shape, (n_dims - 1) * sizeof *shape) == 0 &&
        n_cols % group == 0 && scales->shape[n_dims - 1] == n_cols / group)
        return QD_OK;
    return qd_fail("its scales '%s' are not one for each %" PRIu64 " of the %" PRIu64
                   " FP4 values in a row" WAY_OUT,
                   scales->name, group, n_cols);
}

/* The weight's last part, from one factor or from one for each matrix of a stack. */
static qd_status spread_factors(qd_arena *arena, const qd_tensor *factors, bool divides, qd_tensor *weight) {
    uint64_t n_factors = qd_tensor_elements(factors),
             n_matrices = qd_shape_elements(weight->shape, weight->n_dims - 2);
    if (!qd_dtype_is_wide_float(factors->dtype) || (n_factors != 1 && n_factors != n_matrices))
        return qd_fail("its global scale '%s' is not one float for each matrix" WAY_OUT, factors->name);
    qd_array values = factors->parts[0], *part = &weight->parts[weight->n_parts - 1];
    if (divides || values.dtype != QD_F32)
        QD_TRY(qd_expr_map(arena, &values,
                           (qd_map){.function = divides ? QD_RECIPROCAL : QD_IDENTITY, .scale = 1}, QD_F32,
                           &values));
    qd_view view = {
        .n_axes = 2, .counts = {n_factors, weight->view.n_rows / qd_max(n_factors, 1)}, .strides = {1, 0}};
    return qd_expr_view(arena, &values, &view, *part, part);
}

static bool has_groups_down_columns(const qd_tensor *codes, const qd_tensor *scales) {
    return codes->n_dims == 3 && scales->n_dims == 3 && codes->dtype != QD_F4 && !is_exponents(scales) &&
           scales->shape[0] == codes->shape[0] && scales->shape[2] == codes->shape[2] &&
           codes->shape[1] % (QD_NVFP4_GROUP / 2) == 0 &&
           scales->shape[1] == codes->shape[1] / (QD_NVFP4_GROUP / 2);
}

static const qd_tensor *find_scales(const qd_unpacker *unpacker, const char *weight) {
    const qd_tensor *scales = qd_find_part(unpacker, weight, "", "_scale");
    if (!scales) scales = qd_find_part(unpacker, weight, "", "_scale_inv");
    if (!scales) scales = qd_find_part(unpacker, weight, "", "_weight_scale");
    return scales ? scales : qd_find_part(unpacker, weight, ".weight", ".scale");
}

static qd_status join_rows(qd_unpacker *unpacker, const qd_tensor *codes, qd_tensor *weight) {
    const char *name = weight->name;
    const qd_tensor *scales = find_scales(unpacker, name);
    if (!scales) return qd_fail("its codes have no scales, such as '%s_scale'; give the whole model", name);
    const qd_tensor *divisor = qd_take_part(unpacker, name, "", "_global_scale"),
                    *factors = divisor ? divisor : qd_take_part(unpacker, scales->name, "", "_2"),
                    *other = qd_find_part(unpacker, name, "weight", "pre_quant_scale");
    if (!other) other = qd_find_part(unpacker, name, "", "_zero_point");
    if (!other && is_exponents(scales)) other = factors;
    if (other)
        return qd_fail("it is quantized with '%s', which qdist cannot decode; start from the float model",
                       other->name);
    if (!is_exponents(scales) && scales->dtype != QD_F8_E4M3)
        return qd_fail("its scales '%s' are %s, where FP4 has E8M0 or E4M3; start from the float model",
                       scales->name, qd_dtype_name(scales->dtype));
    bool is_mx = is_exponents(scales);
    if (!is_mx && !factors)
        return qd_fail("it is NVFP4 and has no global scale, such as '%s%s'; give the whole model", name,
                       qd_ends_with(codes->name, "_packed") ? "_global_scale" : "_scale_2");
    qd_take(unpacker, scales);
    qd_take_input_scales(unpacker, name);
    uint64_t shape[QD_MAX_DIMS];
    memcpy(shape, codes->shape, codes->n_dims * sizeof *shape);
    const qd_spec *spec = is_mx ? &qd_spec_mxfp4_pairs : &qd_spec_nvfp4_pairs_scaled;
    if (has_groups_down_columns(codes, scales)) {
        shape[1] *= 2;
        spec = &qd_spec_nvfp4_columns;
    } else {
        if (codes->dtype != QD_F4) shape[codes->n_dims - 1] *= 2;
        QD_TRY(check_scales(scales, shape, codes->n_dims, is_mx ? QD_MXFP4_GROUP : QD_NVFP4_GROUP));
    }
    /* BF16 holds every value of MXFP4, and few of NVFP4. */
    QD_TRY(qd_shape_weight(unpacker, is_mx ? QD_BF16 : QD_F32, shape, codes->n_dims, spec, weight));
    qd_arena *arena = &unpacker->model->arena;
    QD_TRY(qd_expr_spread(arena, codes->parts, weight->parts[0], &weight->parts[0]));
    QD_TRY(qd_expr_spread(arena, scales->parts, weight->parts[1], &weight->parts[1]));
    return is_mx ? QD_OK : spread_factors(arena, factors, divisor != NULL, weight);
}

const qd_layout qd_layout_fp4_packed = {
    .key_ending = ".weight_packed", .weight_ending = ".weight", .may_be_key = is_bytes, .join = join_rows};

/* Bytes under float scales are int8. */
static bool has_fp4_scales(const qd_unpacker *unpacker, const qd_tensor *codes) {
    const qd_tensor *scales = find_scales(unpacker, codes->name);
    if (scales) return is_exponents(scales) || scales->dtype == QD_F8_E4M3;
    return qd_find_part(unpacker, codes->name, "", "_scale_2") != NULL;
}

const qd_layout qd_layout_fp4 = {.key_ending = "",
                                 .weight_ending = "",
                                 .may_be_key = is_bytes,
                                 .claims = has_fp4_scales,
                                 .join = join_rows};

/* gpt-oss packs its experts as outputs by inputs, though its float checkpoints hold them the other way round.
 */
static qd_status join_blocks(qd_unpacker *unpacker, const qd_tensor *blocks, qd_tensor *weight) {
    const qd_tensor *scales = qd_take_part(unpacker, blocks->name, "_blocks", "_scales");
    if (!scales) return qd_fail("its blocks have no '%s_scales'; give the whole model", weight->name);
    if (blocks->dtype != QD_U8 || blocks->n_dims != 4 || blocks->shape[3] != QD_MXFP4_GROUP / 2 ||
        !is_exponents(scales))
        return qd_fail("'%s' and its scales are not U8 [experts, outputs, groups, 16] and U8" WAY_OUT,
                       blocks->name);
    uint64_t n_outputs = blocks->shape[1], n_inputs = blocks->shape[2] * QD_MXFP4_GROUP;
    QD_TRY(check_scales(scales, (uint64_t[]){blocks->shape[0], n_outputs, n_inputs}, 3, QD_MXFP4_GROUP));
    QD_TRY(qd_shape_weight(unpacker, QD_BF16, (uint64_t[]){blocks->shape[0], n_inputs, n_outputs}, 3,
                           &qd_spec_mxfp4_columns, weight));
    qd_arena *arena = &unpacker->model->arena;
    QD_TRY(qd_transpose_stack(arena, blocks->parts, QD_U8, (qd_extent){n_outputs, n_inputs / 2},
                              &weight->parts[0]));
    return qd_transpose_stack(arena, scales->parts, QD_U8, (qd_extent){n_outputs, blocks->shape[2]},
                              &weight->parts[1]);
}

const qd_layout qd_layout_gpt_oss = {
    .key_ending = "_proj_blocks", .weight_ending = "_proj", .may_be_key = is_bytes, .join = join_blocks};

static bool is_nvfp4(const qd_tensor *tensor) {
    return tensor->n_dims >= 2 && qd_same_spec(tensor->scheme, &qd_spec_nvfp4);
}

static bool has_factors(const qd_unpacker *unpacker, const qd_tensor *blocks) {
    return qd_find_part(unpacker, blocks->name, ".weight", ".scale") != NULL;
}

static qd_status join_factors(qd_unpacker *unpacker, const qd_tensor *blocks, qd_tensor *weight) {
    const qd_tensor *factors = qd_take_part(unpacker, blocks->name, ".weight", ".scale");
    qd_take_input_scales(unpacker, weight->name);
    QD_TRY(qd_shape_weight(unpacker, blocks->dtype, blocks->shape, blocks->n_dims, &qd_spec_nvfp4_scaled,
                           weight));
    /* Like GGUF's other types, it decodes to F32. */
    weight->has_joined_scales = false;
    qd_arena *arena = &unpacker->model->arena;
    QD_TRY(qd_expr_spread(arena, blocks->parts, weight->parts[0], &weight->parts[0]));
    return spread_factors(arena, factors, false, weight);
}

const qd_layout qd_layout_gguf_nvfp4 = {.key_ending = ".weight",
                                        .weight_ending = ".weight",
                                        .may_be_key = is_nvfp4,
                                        .claims = has_factors,
                                        .join = join_factors};
