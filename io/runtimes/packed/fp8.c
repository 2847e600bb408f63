/* FP8 weights with a tensor of scales, under any of the names in scale_tensors.c. The count of the scales
 * tells what each stands for: a block, a row, a column or a whole matrix. Edge blocks are partial, so the
 * size of a block comes from the config. Where the scheme fp8 has no such groups, a view repeats the scales
 * for each row.
 */
#include "packed.h"

#include "arithmetic.h"
#include "expr.h"
#include "hf_config.h"
#include "json_text.h"
#include "scale_tensors.h"

#include <string.h>

enum { USUAL_BLOCK = 128, MX_GROUP = 32, LARGEST_SQUARE = 1024 };

/* A weight as matrices that follow one another. */
typedef struct {
    uint64_t count;
    qd_extent matrix;
    uint64_t n_scales, n_across; /* the second along the scales' last axis */
} stack;

static bool claims(const qd_unpacker *unpacker, const qd_tensor *codes) {
    bool is_declared = unpacker->quantization || qd_model_find_file(unpacker->model, QD_MODELOPT_CONFIG);
    return qd_find_scales(&unpacker->names, codes) ||
           (is_declared && codes->tied_to == QD_UNTIED && !strstr(codes->name, "scale"));
}

static bool fits(stack s, qd_extent block) {
    return s.n_across == qd_ceil_div(s.matrix.n_cols, block.n_cols) &&
           s.n_scales == s.count * qd_ceil_div(s.matrix.n_rows, block.n_rows) * s.n_across;
}

/* Each of compressed-tensors' groups may have its own blocks. *block stays as it is unless one fits. */
static qd_status find_configured_block(const qd_unpacker *unpacker, stack s, qd_extent *block) {
    json_object *groups = qd_json_get(unpacker->quantization, "config_groups", json_type_object);
    if (!groups) return QD_OK;
    bool is_found = false;
    json_object_object_foreach(groups, name, group) {
        const json_object *weights = qd_json_get(group, "weights", json_type_object);
        uint64_t length = 0;
        (void)name;
        qd_json_get_count(weights, "group_size", &length);
        qd_extent own = {length != 0, length};
        qd_read_block(weights, "block_structure", &own);
        if (!own.n_rows || !fits(s, own)) continue;
        if (is_found && ((s.n_scales > s.count * s.n_across && own.n_rows != block->n_rows) ||
                         (s.n_across > 1 && own.n_cols != block->n_cols)))
            return qd_fail("its scales fit two of the block sizes in " QD_HF_CONFIG
                           "; start from the float model");
        *block = own;
        is_found = true;
    }
    return QD_OK;
}

static bool is_exponents(const qd_tensor *scales) {
    return scales->dtype == QD_F8_E8M0 || scales->dtype == QD_U8;
}

/* What one scale stands for, within a matrix. */
static qd_status find_block(const qd_unpacker *unpacker, const qd_tensor *codes, const qd_tensor *scales,
                            stack s, qd_extent *block) {
    *block = (qd_extent){USUAL_BLOCK, USUAL_BLOCK};
    qd_read_block(unpacker->quantization, "weight_block_size", block);
    QD_TRY(find_configured_block(unpacker, s, block));
    qd_extent row = {1, QD_MAX_ELEMENTS}, all = {s.matrix.n_rows, QD_MAX_ELEMENTS},
              column = {s.matrix.n_rows, 1}, mx = {1, MX_GROUP};
    bool is_stack = codes->n_dims > 2;
    /* Llama 4's experts are inputs by outputs, whatever shape FBGEMM gives the scales of the outputs. */
    bool is_by_columns =
        is_stack && (strcmp(unpacker->method, "fbgemm_fp8") == 0
                         ? s.n_scales == s.count * s.matrix.n_cols
                         : scales->n_dims == codes->n_dims && fits(s, column) && !fits(s, *block));
    if (is_by_columns)
        *block = column;
    else if (fits(s, *block))
        return QD_OK;
    else if (s.n_scales == s.count * s.matrix.n_rows &&
             (s.n_across == 1 || scales->n_dims == codes->n_dims - 1))
        *block = row;
    else if (s.n_scales == 1 || (s.n_scales == s.count && scales->shape[0] == codes->shape[0]))
        *block = all;
    else if (is_exponents(scales) && fits(s, mx))
        *block = mx;
    else
        return qd_fail("the shape of its scales '%s' fits neither its rows nor blocks of config.json's "
                       "weight_block_size (128 by default)",
                       scales->name);
    return QD_OK;
}

/* Gives each row the scales of its blocks. */
static qd_status repeat_for_rows(qd_arena *arena, stack s, qd_extent block, qd_array *scales) {
    uint64_t n_repeats = qd_min(block.n_rows, s.matrix.n_rows),
             n_down = qd_ceil_div(s.matrix.n_rows, n_repeats),
             n_across = qd_ceil_div(s.matrix.n_cols, block.n_cols);
    uint64_t shape[] = {s.count, n_down * n_repeats, n_across};
    qd_view view = {
        .n_axes = 3, .counts = {s.count * n_down, n_repeats, n_across}, .strides = {n_across, 0, 1}};
    QD_TRY(qd_expr_view(arena, scales, &view, (qd_array){.dtype = scales->dtype, .n_dims = 3, .shape = shape},
                        scales));
    return qd_expr_slice(arena, scales, 1, 0, s.matrix.n_rows, scales);
}

/* BF16 holds every power of two that E8M0 does. */
static qd_status widen_exponents(qd_arena *arena, qd_array *scales) {
    qd_array form = {.dtype = QD_F8_E8M0, .n_dims = scales->n_dims, .shape = scales->shape};
    QD_TRY(qd_expr_spread(arena, scales, form, scales));
    return qd_expr_map(arena, scales, (qd_map){.scale = 1}, QD_BF16, scales);
}

/* ModelOpt gives a matrix's blocks the scales [down, 1, across, 1]. */
static uint64_t count_across(const qd_tensor *codes, const qd_tensor *scales) {
    const uint64_t *shape = scales->shape;
    if (codes->n_dims == 2 && scales->n_dims == 4 && shape[1] == 1 && shape[3] == 1) return shape[2];
    return scales->n_dims ? shape[scales->n_dims - 1] : 1;
}

static qd_status join(qd_unpacker *unpacker, const qd_tensor *codes, qd_tensor *weight) {
    const qd_tensor *scales = qd_find_scales(&unpacker->names, codes);
    if (!scales)
        return qd_fail("it is FP8 and has no scales, such as '%s_scale_inv', though the config says that it "
                       "does; give the whole model",
                       codes->name);
    const qd_tensor *smoothing = qd_find_part(unpacker, weight->name, "weight", "pre_quant_scale");
    if (smoothing)
        return qd_fail("it is quantized with '%s', which qdist cannot decode; start from the float model",
                       smoothing->name);
    qd_take(unpacker, scales);
    qd_take_input_scales(unpacker, weight->name);
    qd_dtype dtype = is_exponents(scales) ? QD_BF16 : scales->dtype;
    if (codes->dtype != QD_F8_E4M3 || !qd_dtype_is_wide_float(dtype) || dtype == QD_F64 ||
        !qd_is_none(codes->scheme))
        return qd_fail("qdist cannot apply the %s scales '%s' to %s weights", qd_dtype_name(scales->dtype),
                       scales->name, qd_dtype_name(codes->dtype));
    size_t n_dims = codes->n_dims;
    stack s = {.count = qd_shape_elements(codes->shape, n_dims - 2),
               .matrix = {codes->shape[n_dims - 2], codes->shape[n_dims - 1]},
               .n_scales = qd_tensor_elements(scales),
               .n_across = count_across(codes, scales)};
    if (qd_tensor_elements(codes) == 0)
        return qd_shape_weight(unpacker, dtype, codes->shape, n_dims, &qd_spec_none, weight);
    qd_extent block;
    QD_TRY(find_block(unpacker, codes, scales, s, &block));
    bool is_square = block.n_rows == block.n_cols && block.n_rows <= LARGEST_SQUARE &&
                     (s.count == 1 || s.matrix.n_rows % block.n_rows == 0);
    qd_spec spec = qd_spec_fp8;
    if (is_square) spec.block = (uint32_t)block.n_rows;
    if (!is_square && block.n_cols < s.matrix.n_cols) spec.group = block.n_cols;
    QD_TRY(qd_shape_weight(unpacker, dtype, codes->shape, n_dims, &spec, weight));

    qd_arena *arena = &unpacker->model->arena;
    qd_array values = scales->parts[0];
    if (is_exponents(scales)) QD_TRY(widen_exponents(arena, &values));
    if (!is_square && block.n_rows > 1 && s.n_scales > 1) QD_TRY(repeat_for_rows(arena, s, block, &values));
    /* compressed-tensors can describe these again. */
    weight->has_joined_scales = !unpacker->is_whole || n_dims != 2 || is_exponents(scales);
    QD_TRY(qd_expr_spread(arena, codes->parts, weight->parts[0], &weight->parts[0]));
    return qd_expr_spread(arena, &values, weight->parts[1], &weight->parts[1]);
}

const qd_layout qd_layout_fp8 = {
    .key_ending = "", .weight_ending = "", .may_be_key = qd_is_fp8_weight, .claims = claims, .join = join};
