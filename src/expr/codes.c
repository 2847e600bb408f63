#include "codes.h"

#include "arithmetic.h"
#include "node.h"
#include "values.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

enum { CHUNK = QD_MAX_ROW_GROUPS, WORD_BITS = 32, NIBBLES = 16, BYTES = 256 };

/* The inputs of GROUPED and GUARDED. One that is absent has no elements. */
enum { SCALES, ZEROS, G_IDX, CODES };

typedef struct {
    uint32_t words[2][CHUNK + 2];
    uint8_t fields[CHUNK];
} field_scratch;

typedef struct {
    double stored[CHUNK];
    float scales[CHUNK], values[CHUNK], table[BYTES];
    uint32_t groups[CHUNK];
    uint8_t codes[CHUNK + 1], zeros[CHUNK];
} value_scratch;

static qd_status read_elements(const qd_node *n, size_t input, uint64_t first, uint64_t count, void *into) {
    uint64_t width = qd_value_bytes(n->expr->inputs[input].dtype);
    return qd_node_read(n, input, first * width, count * width, into);
}

static qd_status read_floats(const qd_node *n, size_t input, uint64_t first, uint64_t count, value_scratch *s,
                             float *values) {
    QD_TRY(read_elements(n, input, first, count, s->stored));
    qd_convert_values(s->stored, n->expr->inputs[input].dtype, values, QD_F32, count);
    return QD_OK;
}

static qd_status read_scales(const qd_node *n, size_t input, uint64_t first, uint64_t count,
                             value_scratch *s) {
    QD_TRY(read_floats(n, input, first, count, s, s->scales));
    if (qd_find_outside(s->scales, QD_F32, count, -DBL_MAX, DBL_MAX) == count) return QD_OK;
    return qd_fail("%s: " QD_BAD_SCALE, n->expr->inputs[input].store->label);
}

qd_status qd_expr_fields(qd_arena *arena, const qd_array *words, qd_fields fields, qd_extent extent,
                         qd_dtype dtype, qd_array *result) {
    uint64_t shape[] = {extent.n_rows, extent.n_cols >> fields.is_paired};
    return qd_expr_node(arena, (qd_array){.dtype = dtype, .n_dims = 2, .shape = shape, .store = words->store},
                        (qd_expr){.op = QD_FIELDS, .n_inputs = 1, .inputs = words, .fields = fields}, result);
}

static qd_status read_fields_along(const qd_node *n, uint64_t row, uint64_t col, size_t count,
                                   field_scratch *s) {
    uint64_t bits = n->expr->fields.bits, first = col * bits / WORD_BITS;
    QD_TRY(read_elements(n, 0, row * n->expr->inputs->shape[1] + first,
                         qd_ceil_div((col + count) * bits, WORD_BITS) - first, s->words[0]));
    for (uint64_t i = 0, at = col * bits % WORD_BITS; i < count; i++, at += bits) {
        uint16_t pair;
        memcpy(&pair, (const char *)s->words[0] + at / 8, sizeof pair);
        s->fields[i] = (uint8_t)(pair >> at % 8);
    }
    return QD_OK;
}

static qd_status read_fields_down(const qd_node *n, uint64_t row, uint64_t col, size_t count,
                                  field_scratch *s) {
    qd_fields how = n->expr->fields;
    if (how.is_interleaved) row = row - row % 8 + row % 8 / 2 + row % 2 * 4;
    uint64_t n_cols = n->expr->inputs->shape[1], first = row * how.bits / WORD_BITS * n_cols + col;
    unsigned shift = row * how.bits % WORD_BITS;
    QD_TRY(read_elements(n, 0, first, count, s->words[0]));
    for (size_t i = 0; i < count; i++) s->fields[i] = (uint8_t)((s->words[0][i] + how.word_addend) >> shift);
    if (shift + how.bits <= WORD_BITS) return QD_OK;
    QD_TRY(read_elements(n, 0, first + n_cols, count, s->words[1]));
    for (size_t i = 0; i < count; i++) s->fields[i] |= (uint8_t)(s->words[1][i] << (WORD_BITS - shift));
    return QD_OK;
}

static void store_fields(qd_fields how, uint8_t *restrict fields, size_t n_bytes, uint8_t *restrict into) {
    uint8_t mask = (uint8_t)((1U << how.bits) - 1);
    for (size_t i = 0; i < n_bytes << how.is_paired; i++)
        fields[i] = (uint8_t)(((fields[i] + how.wrapped_addend) & mask) + how.addend);
    if (!how.is_paired) memcpy(into, fields, n_bytes);
    for (size_t i = 0; how.is_paired && i < n_bytes; i++)
        into[i] = (uint8_t)(fields[2 * i] | fields[2 * i + 1] << 4);
}

qd_status qd_read_fields(const qd_node *n, qd_region region, char *into) {
    qd_fields how = n->expr->fields;
    field_scratch *s;
    QD_TRY(qd_node_reserve(n, sizeof *s, &s));
    qd_extent step = {1, CHUNK / 2};
    for (uint64_t i = 0, n_runs = qd_grid_count(region, step); i < n_runs; i++) {
        qd_region run = qd_grid_at(region, step, i);
        QD_TRY((how.is_down ? read_fields_down : read_fields_along)(n, run.row, run.col << how.is_paired,
                                                                    run.n_cols << how.is_paired, s));
        store_fields(how, s->fields, run.n_cols, (uint8_t *)into);
        into += run.n_cols;
    }
    return QD_OK;
}

static qd_status build_grouped(qd_arena *arena, qd_op op, const qd_grouped *from, uint8_t middle,
                               qd_array form, qd_array *result) {
    qd_array absent = {.dtype = QD_U8, .n_dims = 1, .shape = &(uint64_t){0}, .store = form.store};
    QD_TRY(qd_expr_node(arena, absent, (qd_expr){.op = QD_FILL}, &absent));
    qd_array inputs[] = {[SCALES] = from->scales,
                         [ZEROS] = from->zeros ? *from->zeros : absent,
                         [G_IDX] = from->g_idx ? *from->g_idx : absent,
                         [CODES] = from->codes};
    qd_expr expr = {.op = op,
                    .n_inputs = op == QD_GROUPED ? CODES + 1 : CODES,
                    .inputs = inputs,
                    .groups = {.length = from->group, .middle = middle}};
    return qd_expr_node(arena, form, expr, result);
}

static bool has_input(const qd_node *n, size_t input) {
    return n->expr->inputs[input].shape[0] > 0;
}

qd_status qd_expr_grouped(qd_arena *arena, const qd_grouped *grouped, qd_array *result) {
    uint64_t shape[] = {grouped->extent.n_rows, grouped->extent.n_cols};
    qd_array form = {.dtype = QD_F32, .n_dims = 2, .shape = shape, .store = grouped->codes.store};
    return build_grouped(arena, QD_GROUPED, grouped, grouped->codes.dtype == QD_I8 ? 128 : 8, form, result);
}

static qd_status find_groups(const qd_node *n, uint64_t col, size_t count, uint32_t *groups) {
    uint64_t n_groups = n->expr->inputs[SCALES].shape[1];
    if (!has_input(n, G_IDX)) {
        for (size_t i = 0; i < count; i++) groups[i] = (uint32_t)((col + i) / n->expr->groups.length);
        return QD_OK;
    }
    QD_TRY(read_elements(n, G_IDX, col, count, groups));
    for (size_t i = 0; i < count; i++)
        if (groups[i] >= n_groups)
            return qd_fail("%s: g_idx puts column %" PRIu64 " in group %" PRId32 ", and there are %" PRIu64
                           " groups; the file is damaged, so download it again",
                           n->expr->inputs[G_IDX].store->label, col + i, (int32_t)groups[i], n_groups);
    return QD_OK;
}

static qd_status decode_grouped_run(const qd_node *n, qd_region run, value_scratch *s) {
    const qd_array *codes = &n->expr->inputs[CODES];
    uint64_t n_groups = n->expr->inputs[SCALES].shape[1], is_paired = codes->dtype == QD_U8;
    uint64_t first = run.col >> is_paired, end = ((run.col + run.n_cols - 1) >> is_paired) + 1;
    QD_TRY(read_scales(n, SCALES, run.row * n_groups, n_groups, s));
    if (has_input(n, ZEROS))
        QD_TRY(read_elements(n, ZEROS, run.row * n_groups, n_groups, s->zeros));
    else
        memset(s->zeros, n->expr->groups.middle, n_groups);
    QD_TRY(read_elements(n, CODES, run.row * codes->shape[1] + first, end - first, s->codes));
    for (size_t i = 0, at = run.col % 2; i < run.n_cols; i++, at++) {
        int code = is_paired ? s->codes[at / 2] >> at % 2 * 4 & 15 : s->codes[i] ^ 128;
        s->values[i] = (float)(code - s->zeros[s->groups[i]]) * s->scales[s->groups[i]];
    }
    return QD_OK;
}

qd_status qd_read_grouped(const qd_node *n, qd_region region, char *into) {
    value_scratch *s;
    QD_TRY(qd_node_reserve(n, sizeof *s, &s));
    for (uint64_t done = 0, count; done < region.n_cols; done += count) {
        count = qd_min(region.n_cols - done, CHUNK);
        QD_TRY(find_groups(n, region.col + done, count, s->groups));
        for (uint64_t row = 0; row < region.n_rows; row++) {
            QD_TRY(decode_grouped_run(n, (qd_region){region.row + row, region.col + done, 1, count}, s));
            memcpy(into + (row * region.n_cols + done) * sizeof(float), s->values, count * sizeof(float));
        }
    }
    return QD_OK;
}

qd_status qd_expr_guarded(qd_arena *arena, const qd_grouped *grouped, uint8_t middle, qd_array *result) {
    return build_grouped(arena, QD_GUARDED, grouped, middle, grouped->scales, result);
}

static qd_status check_zeros(const qd_node *n, uint64_t first, uint64_t n_elements, value_scratch *s) {
    for (uint64_t done = 0, count; done < n_elements; done += count) {
        count = qd_min(n_elements - done, CHUNK);
        QD_TRY(read_elements(n, ZEROS, first + done, count, s->zeros));
        for (size_t i = 0; i < count; i++)
            if (s->zeros[i] != n->expr->groups.middle)
                return qd_fail(
                    "%s: it has a zero point of %d, and its config says that all are %d; correct the "
                    "config's sym or checkpoint_format, or download it again",
                    n->expr->inputs[ZEROS].store->label, s->zeros[i], n->expr->groups.middle);
    }
    return QD_OK;
}

static qd_status check_order(const qd_node *n, value_scratch *s) {
    const qd_array *g_idx = &n->expr->inputs[G_IDX];
    for (uint64_t col = 0, count; col < g_idx->shape[0]; col += count) {
        count = qd_min(g_idx->shape[0] - col, CHUNK);
        QD_TRY(find_groups(n, col, count, s->groups));
        for (size_t i = 0; i < count; i++)
            if (col + i - s->groups[i] * n->expr->groups.length >= n->expr->groups.length)
                return qd_fail("%s: g_idx is out of order at column %" PRIu64
                               ", and its config says that it is "
                               "not; set desc_act to true there, or download it again",
                               g_idx->store->label, col + i);
    }
    return QD_OK;
}

qd_status qd_read_guarded(const qd_node *n, uint64_t first, uint64_t n_elements, char *into) {
    value_scratch *s;
    QD_TRY(qd_node_reserve(n, sizeof *s, &s));
    if (has_input(n, ZEROS)) QD_TRY(check_zeros(n, first, n_elements, s));
    QD_TRY(check_order(n, s));
    return read_elements(n, SCALES, first, n_elements, into);
}

enum { BOOK_CODES, BOOK_TABLE, BOOK_SCALES };

qd_status qd_expr_codebook(qd_arena *arena, const qd_array *codes, const qd_array *table,
                           const qd_array *scales, uint64_t block, qd_array form, qd_array *result) {
    qd_array inputs[] = {[BOOK_CODES] = *codes, [BOOK_TABLE] = *table, [BOOK_SCALES] = *scales};
    qd_expr expr = {
        .op = QD_CODEBOOK, .n_inputs = QD_COUNT(inputs), .inputs = inputs, .groups.length = block};
    form.dtype = QD_F32;
    form.store = codes->store;
    return qd_expr_node(arena, form, expr, result);
}

qd_status qd_read_codebook(const qd_node *n, uint64_t first, uint64_t n_elements, char *into) {
    value_scratch *s;
    QD_TRY(qd_node_reserve(n, sizeof *s, &s));
    uint64_t n_entries = n->expr->inputs[BOOK_TABLE].shape[0], is_paired = n_entries == NIBBLES;
    uint64_t block = n->expr->groups.length;
    QD_TRY(read_floats(n, BOOK_TABLE, 0, n_entries, s, s->table));
    for (uint64_t start = first, end; start < first + n_elements; start = end) {
        end = qd_min(first + n_elements, start + CHUNK);
        uint64_t first_byte = start >> is_paired, first_block = start / block;
        QD_TRY(read_elements(n, BOOK_CODES, first_byte, ((end - 1) >> is_paired) + 1 - first_byte, s->codes));
        QD_TRY(read_scales(n, BOOK_SCALES, first_block, (end - 1) / block + 1 - first_block, s));
        for (uint64_t at = start; at < end;) {
            float scale = s->scales[at / block - first_block];
            for (uint64_t block_end = qd_min(end, at - at % block + block); at < block_end; at++) {
                uint8_t byte = s->codes[(at >> is_paired) - first_byte];
                float value = s->table[!is_paired ? byte : at % 2 ? byte & 15 : byte >> 4] * scale;
                memcpy(into + (at - first) * sizeof value, &value, sizeof value);
            }
        }
    }
    return QD_OK;
}
