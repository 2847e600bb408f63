/* GPTQ and AWQ. For a weight [N, K] with codes of b bits in G groups, a module has these, of which all but
 * the scales are I32:
 *
 *              GPTQ                        AWQ's GEMM                 AWQ's GEMV
 *   qweight    [K b / 32, N], down K       [K, N / 8], along N        [N, K / 8], along K
 *   qzeros     [G, N b / 32], along N      [G, N / 8], along N        [N, G / 8 or more], along G
 *   scales     [G, N]                      [G, N]                     [N, G or more]
 *   g_idx      [K], if at all
 *
 *   weight[n][k] = (code[n][k] - zero[n][g]) * scale[n][g], where g is g_idx[k], or k / group
 *
 * GEMM interleaves the nibbles of a word, and GPTQ's first version stores each zero less 1. Where the groups
 * are runs, the codes become the parts of int4 or int8, so that they can be repacked. Otherwise the weight is
 * its values. Workers check what the config says of zeros and g_idx, so planning reads neither. */
#include "arithmetic.h"
#include "gptq_settings.h"
#include "groups.h"
#include "scaled.h"

#include <inttypes.h>

#define KEY ".qweight"

enum { WORD_BITS = 32 };

typedef struct {
    qd_unpacker *unpacker;
    qd_arena *arena;
    const qd_gptq_settings *settings;
    const qd_tensor *qweight, *qzeros, *scales, *g_idx;
    uint64_t n_rows, n_cols, n_groups, group, bits;
} module;

static qd_status require_matrix(const qd_tensor *part, const char *label) {
    if (!part) return qd_fail("it lacks its %s; " QD_DOWNLOAD_AGAIN, label);
    if (part->n_dims == 2 && qd_tensor_elements(part) > 0) return QD_OK;
    return qd_fail("its %s tensor is no matrix; " QD_DOWNLOAD_AGAIN, label);
}

static qd_status find_extent(module *m) {
    const qd_gptq_settings *settings = m->settings;
    const uint64_t *words = m->qweight->shape;
    bool is_awq = settings->layout >= QD_AWQ_GEMM, is_gemv = settings->layout == QD_AWQ_GEMV;
    if (m->qweight->dtype != QD_I32)
        return qd_fail("its codes are packed in %s, and qdist reads only I32; start from the float model",
                       qd_dtype_name(m->qweight->dtype));
    m->n_rows = is_gemv ? words[0] : m->scales->shape[1];
    m->bits = settings->bits ? settings->bits : is_gemv ? 4 : m->qzeros->shape[1] * WORD_BITS / m->n_rows;
    if (m->bits != 4 && (is_awq || (m->bits != 2 && m->bits != 3 && m->bits != 8)))
        return qd_fail("its codes have %" PRIu64 " bits, and qdist reads %s; start from the float model",
                       m->bits, is_awq ? "AWQ in 4" : "GPTQ in 2, 3, 4 or 8");
    m->n_cols = is_gemv ? words[1] * 8 : is_awq ? words[0] : words[0] * WORD_BITS / m->bits;
    if (m->n_cols % 2 == 0 && (is_awq || words[0] * WORD_BITS % m->bits == 0)) return QD_OK;
    return qd_fail("its qweight does not hold whole rows of codes; " QD_DOWNLOAD_AGAIN);
}

static void find_groups(module *m) {
    const qd_gptq_settings *settings = m->settings;
    m->group = qd_min(settings->group ? settings->group : UINT64_MAX, m->n_cols);
    uint64_t n_stored = m->scales->shape[0];
    bool is_open = settings->layout != QD_AWQ_GEMV && (settings->groups_differ || !settings->group);
    if (is_open && qd_ceil_div(m->n_cols, m->group) != n_stored && m->n_cols % n_stored == 0)
        m->group = m->n_cols / n_stored;
    m->n_groups = qd_ceil_div(m->n_cols, m->group);
}

static qd_status check_shapes(const module *m) {
    uint64_t n_words = qd_ceil_div(m->n_rows * m->bits, WORD_BITS);
    if (m->g_idx || (m->settings->needs_g_idx && m->n_groups > 1))
        QD_TRY(qd_require_part(m->g_idx, "g_idx", QD_I32, &m->n_cols, 1));
    if (m->settings->layout == QD_AWQ_GEMV) {
        /* Its kernels want the words of zeros in twos or fours, if the groups are small. */
        n_words = qd_round_up(qd_ceil_div(m->n_groups, 8), m->group == 32 ? 4 : m->group == 64 ? 2 : 1);
        QD_TRY(qd_require_part(m->scales, "scales", QD_F32, (uint64_t[]){m->n_rows, 8 * n_words}, 2));
        return qd_require_part(m->qzeros, "qzeros", QD_I32, (uint64_t[]){m->n_rows, n_words}, 2);
    }
    uint64_t words[] = {m->qweight->shape[0], m->settings->layout == QD_AWQ_GEMM ? n_words : m->n_rows};
    QD_TRY(qd_require_part(m->qweight, "qweight", QD_I32, words, 2));
    QD_TRY(qd_require_part(m->scales, "scales", QD_F32, (uint64_t[]){m->n_groups, m->n_rows}, 2));
    return qd_require_part(m->qzeros, "qzeros", QD_I32, (uint64_t[]){m->n_groups, n_words}, 2);
}

/* With the weight's rows, or the words that hold them, as its first axis. */
static qd_status orient(const module *m, const qd_tensor *part, qd_array *array) {
    *array = part->parts[0];
    if (m->settings->layout == QD_AWQ_GEMV) return QD_OK;
    QD_TRY(qd_expr_transpose(m->arena, array, array));
    return qd_expr_banded(m->arena, array, part != m->qweight, array);
}

/* Narrower codes and their zeros are moved up, so that their middle is int4's. */
static qd_fields fields_of(const module *m, bool is_down) {
    return (qd_fields){.bits = (uint8_t)m->bits,
                       .is_down = is_down,
                       .is_interleaved = m->settings->layout == QD_AWQ_GEMM,
                       .addend = m->bits < 4 ? (uint8_t)(8 - (1 << (m->bits - 1))) : 0};
}

static qd_status describe_codes(const module *m, qd_array *codes) {
    qd_fields fields = fields_of(m, m->settings->layout == QD_AWQ_GEMM);
    fields.is_paired = m->bits <= 4;
    QD_TRY(orient(m, m->qweight, codes));
    if (fields.is_down || m->bits < 4)
        return qd_expr_fields(m->arena, codes, fields, (qd_extent){m->n_rows, m->n_cols}, QD_U8, codes);
    qd_array bytes = {
        .dtype = fields.is_paired ? QD_U8 : QD_I8,
        .n_dims = 2,
        .shape = (uint64_t[]){m->n_rows, m->n_cols >> fields.is_paired},
        .arrangement = {.flipped_bits = fields.is_paired ? 0 : 0x80, .pads_rows = !fields.is_paired}};
    return qd_expr_spread(m->arena, codes, bytes, codes);
}

static qd_status describe_zeros(const module *m, qd_array *zeros) {
    qd_fields fields = fields_of(m, m->settings->layout != QD_AWQ_GEMV);
    /* GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next. */
    if (m->settings->layout == QD_GPTQ_V1 && m->bits == 3)
        fields.wrapped_addend = 1;
    else if (m->settings->layout == QD_GPTQ_V1)
        fields.word_addend = UINT32_MAX / ((1U << m->bits) - 1);
    QD_TRY(orient(m, m->qzeros, zeros));
    return qd_expr_fields(m->arena, zeros, fields, (qd_extent){m->n_rows, m->n_groups}, QD_U8, zeros);
}

/* Once one module is out of order, the others are taken to be so too, which is never wrong. */
static qd_status find_order(const module *m, bool *is_in_order) {
    bool must_look = m->g_idx && m->settings->may_be_ordered && m->n_groups > 1;
    *is_in_order = !must_look;
    if (!must_look || m->unpacker->has_unordered_groups) return QD_OK;
    QD_TRY(qd_is_in_order(m->g_idx, m->group, false, is_in_order));
    m->unpacker->has_unordered_groups = !*is_in_order;
    return QD_OK;
}

static qd_status keep_codes(const module *m, const qd_grouped *grouped, qd_tensor *weight) {
    qd_spec spec = m->bits == 8 ? qd_spec_int8 : qd_spec_int4;
    spec.group = m->bits == 8 && m->n_groups == 1 ? 0 : m->group;
    spec.is_asymmetric = !m->settings->is_symmetric;
    QD_TRY(
        qd_shape_weight(m->unpacker, m->scales->dtype, (uint64_t[]){m->n_rows, m->n_cols}, 2, &spec, weight));
    qd_grouped promised = *grouped;
    if (spec.is_asymmetric) {
        weight->parts[QD_ZERO_POINTS] = *grouped->zeros;
        promised.zeros = NULL;
    }
    weight->parts[QD_CODES] = grouped->codes;
    return qd_expr_guarded(m->arena, &promised, m->bits == 8 ? 128 : QD_MIDDLE_ZERO,
                           &weight->parts[QD_SCALES]);
}

static qd_status describe(const module *m, qd_tensor *weight) {
    qd_array zeros;
    qd_grouped grouped = {.extent = {m->n_rows, m->n_cols},
                          .zeros = &zeros,
                          .g_idx = m->g_idx ? m->g_idx->parts : NULL,
                          .group = m->group};
    bool is_in_order;
    QD_TRY(find_order(m, &is_in_order));
    QD_TRY(describe_codes(m, &grouped.codes));
    QD_TRY(describe_zeros(m, &zeros));
    QD_TRY(orient(m, m->scales, &grouped.scales));
    QD_TRY(qd_expr_slice(m->arena, &grouped.scales, 1, 0, m->n_groups, &grouped.scales));
    bool has_scheme = is_in_order && (m->bits < 8 || m->settings->is_symmetric) && m->group % 2 == 0 &&
                      m->group <= QD_MAX_GROUP;
    const char *packing = !is_in_order                         ? QD_UNORDERED_GROUPS
                          : m->settings->layout >= QD_AWQ_GEMM ? "awq"
                                                               : "gptq";
    QD_TRY(has_scheme ? keep_codes(m, &grouped, weight)
                      : qd_decode_groups(m->unpacker, &grouped, packing, weight));
    weight->packing = packing;
    return qd_restore_conv1d(m->unpacker, weight);
}

static qd_status find_settings(qd_unpacker *unpacker) {
    qd_gptq_settings settings;
    if (unpacker->gptq) return QD_OK;
    QD_TRY(qd_read_gptq_settings(unpacker->model, unpacker->quantization, &settings));
    QD_NEED(unpacker->gptq = qd_arena_copy(&unpacker->model->arena, &settings, sizeof settings));
    return QD_OK;
}

static bool claims(const qd_unpacker *unpacker, const qd_tensor *key) {
    (void)key;
    return qd_is_gptq_or_awq(unpacker->model, unpacker->method);
}

static qd_status join(qd_unpacker *unpacker, const qd_tensor *key, qd_tensor *weight) {
    QD_TRY(find_settings(unpacker));
    module m = {.unpacker = unpacker,
                .arena = &unpacker->model->arena,
                .settings = unpacker->gptq,
                .qweight = key,
                .qzeros = qd_take_part(unpacker, key->name, KEY, ".qzeros"),
                .scales = qd_take_part(unpacker, key->name, KEY, ".scales"),
                .g_idx = qd_take_part(unpacker, key->name, KEY, ".g_idx")};
    QD_TRY(require_matrix(m.qweight, "qweight"));
    QD_TRY(require_matrix(m.qzeros, "qzeros"));
    QD_TRY(require_matrix(m.scales, "scales"));
    QD_TRY(find_extent(&m));
    find_groups(&m);
    QD_TRY(check_shapes(&m));
    QD_TRY(describe(&m, weight));
    return qd_take_idle_bias(unpacker, weight->name);
}

const qd_layout qd_layout_gptq = {
    .key_ending = KEY, .weight_ending = ".weight", .claims = claims, .join = join};
