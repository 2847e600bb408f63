/* bitsandbytes. In 4 bits (NF4 and FP4), a weight's values in C order are cut into blocks, with no regard to
 * rows:
 *
 *   weight                     a column of two codes a byte, the first in the high half; FSDP may have viewed
 * them as floats weight.quant_map           F32 [16]: what each code stands for weight.absmax F32, the scale
 * of each block; or U8, if those are quantized in the same way, by weight.nested_quant_map    F32 [256], and
 * weight.nested_absmax       F32, and then less an offset weight.quant_state.bitsandbytes__nf4 (or
 * __fp4)    JSON as U8: shape, dtype, both block sizes, the offset
 *
 * In 8 bits (LLM.int8), `weight` is I8 [N, K], and `SCB` has what 127 stands for in each row. */
#include "arithmetic.h"
#include "groups.h"
#include "json_text.h"
#include "small_tensor.h"

#include <math.h>
#include <string.h>

enum { NIBBLES = 16, BYTES = 256 };

typedef struct {
    qd_dtype dtype;
    size_t n_dims;
    uint64_t shape[QD_MAX_DIMS], n_elements, block, nested_block;
    float offset;
} quant_state;

static bool find_dtype(const char *name, qd_dtype *dtype) {
    static const char *const names[] = {[QD_F16] = "float16", [QD_BF16] = "bfloat16", [QD_F32] = "float32"};
    for (qd_dtype each = QD_F16; name && each <= QD_F32; each++) {
        if (strcmp(names[each], name) != 0) continue;
        *dtype = each;
        return true;
    }
    return false;
}

static bool parse_state(const json_object *json, quant_state *state) {
    bool is_sound = find_dtype(qd_json_get_string(json, "dtype"), &state->dtype) &&
                    qd_json_get_counts(json, "shape", state->shape, QD_MAX_DIMS, &state->n_dims) &&
                    state->n_dims > 0 && qd_json_get_count(json, "blocksize", &state->block);
    state->n_elements = 1;
    for (size_t i = 0; is_sound && i < state->n_dims; i++)
        is_sound = qd_multiply(state->n_elements, state->shape[i], &state->n_elements);
    if (qd_json_get_count(json, "nested_blocksize", &state->nested_block)) {
        state->offset = (float)qd_json_get_number(json, "nested_offset", NAN);
        is_sound &= state->nested_block > 0 && isfinite(state->offset);
    }
    return is_sound && state->n_elements > 0 && state->block > 0 &&
           qd_max(state->block, state->nested_block) <= QD_MAX_ELEMENTS;
}

static qd_status read_state(const qd_tensor *stored, quant_state *state) {
    if (!stored) return qd_fail("it lacks the quant_state of bitsandbytes; " QD_DOWNLOAD_AGAIN);
    qd_text text = {0};
    json_object *json = NULL;
    qd_status status = qd_load_small_tensor(stored, &text);
    if (status == QD_OK &&
        (qd_json_parse(text.data, text.length, &json) != QD_OK || !parse_state(json, state)))
        status =
            qd_fail("its quant_state does not give a shape, a dtype and a block size; " QD_DOWNLOAD_AGAIN);
    json_object_put(json);
    qd_text_free(&text);
    return status;
}

static qd_status describe_scales(qd_unpacker *unpacker, const qd_tensor *key, const quant_state *state,
                                 qd_array *scales) {
    const qd_tensor *absmax = qd_take_part(unpacker, key->name, "", ".absmax");
    uint64_t n_blocks = qd_ceil_div(state->n_elements, state->block);
    QD_TRY(qd_require_part(absmax, "absmax", state->nested_block ? QD_U8 : QD_F32, &n_blocks, 1));
    *scales = absmax->parts[0];
    if (!state->nested_block) return QD_OK;
    const qd_tensor *table = qd_take_part(unpacker, key->name, "", ".nested_quant_map"),
                    *peaks = qd_take_part(unpacker, key->name, "", ".nested_absmax");
    QD_TRY(qd_require_part(table, "nested_quant_map", QD_F32, &(uint64_t){BYTES}, 1));
    QD_TRY(qd_require_part(peaks, "nested_absmax", QD_F32,
                           &(uint64_t){qd_ceil_div(n_blocks, state->nested_block)}, 1));
    qd_arena *arena = &unpacker->model->arena;
    QD_TRY(qd_expr_codebook(arena, scales, table->parts, peaks->parts, state->nested_block, *scales, scales));
    return qd_expr_map(arena, scales, (qd_map){.scale = 1, .shift = state->offset}, QD_F32, scales);
}

static qd_status join_4_bits(qd_unpacker *unpacker, const qd_tensor *key, qd_tensor *weight) {
    const qd_tensor *table = qd_take_part(unpacker, key->name, "", ".quant_map"),
                    *nf4 = qd_take_part(unpacker, key->name, "", ".quant_state.bitsandbytes__nf4"),
                    *fp4 = qd_take_part(unpacker, key->name, "", ".quant_state.bitsandbytes__fp4");
    quant_state state = {0};
    QD_TRY(read_state(nf4 ? nf4 : fp4, &state));
    QD_TRY(qd_require_part(table, "quant_map", QD_F32, &(uint64_t){NIBBLES}, 1));
    uint64_t n_bytes = qd_ceil_div(state.n_elements, 2);
    if (qd_array_bytes(key->parts) != n_bytes)
        return qd_fail("its codes do not fill the shape in its quant_state; " QD_DOWNLOAD_AGAIN);
    qd_arena *arena = &unpacker->model->arena;
    qd_array values, scales;
    QD_TRY(describe_scales(unpacker, key, &state, &scales));
    QD_TRY(qd_expr_spread(arena, key->parts, (qd_array){.dtype = QD_U8, .n_dims = 1, .shape = &n_bytes},
                          &values));
    QD_TRY(qd_expr_codebook(arena, &values, table->parts, &scales, state.block,
                            (qd_array){.n_dims = (uint32_t)state.n_dims, .shape = state.shape}, &values));
    const char *packing = nf4 ? "nf4" : "fp4";
    QD_TRY(qd_compute_weight(unpacker, &values, state.dtype, packing, weight));
    return qd_restore_conv1d(unpacker, weight);
}

static bool is_column(const qd_tensor *tensor) {
    return tensor->n_dims == 2 && tensor->shape[1] == 1;
}

static bool has_absmax(const qd_unpacker *unpacker, const qd_tensor *key) {
    return qd_find_part(unpacker, key->name, "", ".absmax") != NULL;
}

const qd_layout qd_layout_bitsandbytes_4 = {.key_ending = "",
                                            .weight_ending = "",
                                            .may_be_key = is_column,
                                            .claims = has_absmax,
                                            .join = join_4_bits};

/* Early releases could save the codes in the tiles of one kind of GPU. */
static qd_status require_rows(const qd_tensor *format) {
    qd_text bytes = {0};
    qd_status status = format ? qd_load_small_tensor(format, &bytes) : QD_OK;
    if (status == QD_OK && bytes.length > 0 && bytes.data[0] != 0)
        status = qd_fail("its weight_format is a GPU's tiles; load it with bitsandbytes and save it again");
    qd_text_free(&bytes);
    return status;
}

static qd_status join_8_bits(qd_unpacker *unpacker, const qd_tensor *codes, qd_tensor *weight) {
    const qd_tensor *peaks = qd_take_part(unpacker, codes->name, ".weight", ".SCB");
    QD_TRY(require_rows(qd_take_part(unpacker, codes->name, "", "_format")));
    QD_TRY(qd_require_part(peaks, "SCB", QD_F32, codes->shape, 1));
    qd_arena *arena = &unpacker->model->arena;
    qd_grouped grouped = {
        .extent = {codes->shape[0], codes->shape[1]}, .codes = codes->parts[0], .group = codes->shape[1]};
    qd_array column = {.dtype = peaks->parts->dtype, .n_dims = 2, .shape = (uint64_t[]){codes->shape[0], 1}},
             values;
    QD_TRY(qd_expr_spread(arena, peaks->parts, column, &column));
    QD_TRY(qd_expr_map(arena, &column, (qd_map){.scale = 1.0F / INT8_MAX}, QD_F32, &grouped.scales));
    QD_TRY(qd_expr_grouped(arena, &grouped, &values));
    qd_dtype dtype = QD_F16;
    if (!find_dtype(qd_json_get_string(unpacker->config, "dtype"), &dtype))
        find_dtype(qd_json_get_string(unpacker->config, "torch_dtype"), &dtype);
    QD_TRY(qd_compute_weight(unpacker, &values, dtype, "llm.int8", weight));
    return qd_restore_conv1d(unpacker, weight);
}

static bool is_byte_matrix(const qd_tensor *tensor) {
    return tensor->dtype == QD_I8 && tensor->n_dims == 2 && qd_tensor_elements(tensor) > 0;
}

static bool has_scb(const qd_unpacker *unpacker, const qd_tensor *key) {
    return qd_find_part(unpacker, key->name, ".weight", ".SCB") != NULL;
}

const qd_layout qd_layout_bitsandbytes_8 = {.key_ending = ".weight",
                                            .weight_ending = ".weight",
                                            .may_be_key = is_byte_matrix,
                                            .claims = has_scb,
                                            .join = join_8_bits};
