/* A node reads runs of its inputs, a bounded piece at a time, through scratch memory that belongs to its
 * depth. Nodes that move bytes read straight into the result where the runs are long. Nodes that compute work
 * in F32 and give each element the same operations in the same order whatever run it is read in, so the bytes
 * do not depend on the ranks or on --memory. */
#include "evaluate.h"

#include "arithmetic.h"
#include "node.h"
#include "stored.h"
#include "strided.h"
#include "values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    CHUNK_VALUES = 1 << 14,
    LONG_RUN_BYTES = 1 << 12,
};

/* What nodes that compute keep in their scratch. */
typedef struct {
    float result[CHUNK_VALUES];
    double stored[CHUNK_VALUES];
} float_scratch;

qd_status qd_node_reserve(const qd_node *n, uint64_t n_bytes, void *pointer) {
    char **bytes = &n->evaluator->scratch[n->expr->depth].bytes;
    uint64_t *capacity = &n->evaluator->scratch[n->expr->depth].capacity;
    if (*capacity < n_bytes) {
        free(*bytes);
        *capacity = 0;
        QD_NEED(*bytes = malloc(n_bytes));
        *capacity = n_bytes;
    }
    memcpy(pointer, bytes, sizeof *bytes);
    return QD_OK;
}

qd_status qd_node_hold(const qd_node *n, uint64_t n_bytes, uint64_t n_cleared, void *pointer) {
    qd_kept *held = &n->evaluator->held[n->expr->depth];
    if (held->serial != n->expr->held.serial || held->n_bytes != n_bytes) {
        if (held->capacity < n_bytes) {
            free(held->bytes);
            held->capacity = held->serial = 0;
            QD_NEED(held->bytes = malloc(n_bytes));
            held->capacity = n_bytes;
        }
        memset(held->bytes, 0, n_cleared);
        held->serial = n->expr->held.serial;
        held->n_bytes = n_bytes;
    }
    memcpy(pointer, &held->bytes, sizeof held->bytes);
    return QD_OK;
}

/* Under another dtype, a run may start or end inside one of the input's elements. */
static qd_status read_viewed(const void *context, uint64_t first, uint64_t n_elements, char *into) {
    const qd_node *n = context;
    uint64_t width = qd_max(1, qd_value_bytes(n->expr->inputs->dtype)), start = first * n->width;
    for (uint64_t at = start, end = start + n_elements * n->width, n_bytes; at < end; at += n_bytes) {
        char element[sizeof(uint64_t)];
        bool is_partial = at % width != 0 || end - at < width;
        n_bytes = is_partial ? qd_min(end - at, width - at % width) : (end - at) / width * width;
        QD_TRY(is_partial ? qd_node_read(n, 0, at - at % width, width, element)
                          : qd_node_read(n, 0, at, n_bytes, into + (at - start)));
        if (is_partial) memcpy(into + (at - start), element + at % width, n_bytes);
    }
    return QD_OK;
}

static qd_status read_view(const qd_node *n, uint64_t first, uint64_t n_elements, char *into) {
    size_t n_dims = n->expr->n_numbers / 2;
    const uint64_t *counts = n->expr->numbers, *strides = counts + n_dims;
    qd_strided_source source = {
        .read = read_viewed, .context = n, .width = n->width, .is_exact = n->crc != NULL};
    QD_TRY(qd_node_reserve(n, QD_STAGING_BYTES, &source.staging));
    for (uint64_t done = 0, n_block; done < n_elements; done += n_block) {
        uint64_t start[QD_MAX_DIMS], count[QD_MAX_DIMS], from = n->expr->offset;
        n_block = qd_leading_block(counts, n_dims, first + done, n_elements - done, start, count);
        qd_axis axes[QD_MAX_DIMS];
        size_t n_axes = 0;
        for (uint64_t i = n_dims, to = 1; i-- > 0; to *= count[i]) {
            from += start[i] * strides[i];
            if (count[i] > 1) axes[n_axes++] = (qd_axis){count[i], strides[i], to};
        }
        QD_TRY(qd_strided_copy(&source, axes, n_axes, from, into + done * n->width));
    }
    return QD_OK;
}

/* The first rectangle of a run of a matrix's elements. */
static qd_region leading_region(qd_extent matrix, uint64_t first, uint64_t n_elements) {
    uint64_t shape[] = {matrix.n_rows, matrix.n_cols}, start[2], count[2];
    qd_leading_block(shape, 2, first, n_elements, start, count);
    return (qd_region){start[0], start[1], count[0], count[1]};
}

/* An array as a matrix whose rows are the entries of the axes before `axis`. */
static qd_extent fold_at(const qd_array *array, size_t axis) {
    return (qd_extent){qd_shape_elements(array->shape, axis),
                       qd_shape_elements(array->shape + axis, array->n_dims - axis)};
}

/* Reads a region of an input that has `n_cols` columns, into rows that are `pitch` elements apart. */
static qd_status read_rows(const qd_node *n, size_t index, uint64_t n_cols, qd_region region, char *into,
                           uint64_t pitch) {
    uint64_t width = n->width, row_bytes = region.n_cols * width;
    bool is_staged = region.n_cols == n_cols && row_bytes < QD_STAGING_BYTES / 2 && region.n_rows > 1;
    char *staging = NULL;
    if (is_staged) QD_TRY(qd_node_reserve(n, QD_STAGING_BYTES, &staging));
    for (uint64_t row = 0, n_rows; row < region.n_rows; row += n_rows) {
        n_rows = is_staged ? qd_min(region.n_rows - row, QD_STAGING_BYTES / row_bytes) : 1;
        QD_TRY(qd_node_read(n, index, ((region.row + row) * n_cols + region.col) * width, n_rows * row_bytes,
                            is_staged ? staging : into + row * pitch * width));
        for (uint64_t i = 0; is_staged && i < n_rows; i++)
            memcpy(into + (row + i) * pitch * width, staging + i * row_bytes, row_bytes);
    }
    return QD_OK;
}

static qd_status read_concat(const qd_node *n, qd_region region, char *into) {
    const uint64_t *starts = n->expr->numbers;
    uint64_t inner = fold_at(n->array, n->expr->axis + 1).n_cols, end = region.col + region.n_cols;
    size_t i = 0;
    for (size_t above = n->expr->n_inputs; above - i > 1;) {
        size_t middle = i + (above - i) / 2;
        *(starts[middle] * inner <= region.col ? &i : &above) = middle;
    }
    for (; i < n->expr->n_inputs && starts[i] * inner < end; i++) {
        uint64_t low = qd_max(region.col, starts[i] * inner), high = qd_min(end, starts[i + 1] * inner);
        qd_region held = {region.row, low - starts[i] * inner, region.n_rows, high - low};
        if (low < high)
            QD_TRY(read_rows(n, i, (starts[i + 1] - starts[i]) * inner, held,
                             into + (low - region.col) * n->width, region.n_cols));
    }
    return QD_OK;
}

/* From the input's row if that is staged, and otherwise with a read for each run of consecutive indices. */
static qd_status gather_row(const qd_node *n, qd_region row, const char *staged, char *into) {
    const uint64_t *indices = n->expr->numbers;
    uint64_t inner = fold_at(n->array, n->expr->axis + 1).n_cols, end = row.col + row.n_cols;
    uint64_t row_start = row.row * fold_at(n->expr->inputs, n->expr->axis).n_cols;
    for (uint64_t col = row.col, next; col < end; col = next) {
        uint64_t entry = col / inner, after = entry + 1, from = indices[entry] * inner + col % inner;
        while (after * inner < end && indices[after] == indices[after - 1] + 1) after++;
        next = qd_min(end, after * inner);
        char *to = into + (col - row.col) * n->width;
        if (staged)
            memcpy(to, staged + from * n->width, (next - col) * n->width);
        else
            QD_TRY(qd_node_read(n, 0, (row_start + from) * n->width, (next - col) * n->width, to));
    }
    return QD_OK;
}

static qd_status read_gather(const qd_node *n, qd_region region, char *into) {
    uint64_t row_bytes = fold_at(n->expr->inputs, n->expr->axis).n_cols * n->width;
    bool is_staged = row_bytes <= QD_STAGING_BYTES &&
                     fold_at(n->array, n->expr->axis + 1).n_cols * n->width < LONG_RUN_BYTES;
    char *staging = NULL;
    if (is_staged) QD_TRY(qd_node_reserve(n, QD_STAGING_BYTES, &staging));
    for (uint64_t row = 0, n_rows; row < region.n_rows; row += n_rows) {
        n_rows = is_staged ? qd_min(region.n_rows - row, QD_STAGING_BYTES / row_bytes) : 1;
        if (is_staged)
            QD_TRY(qd_node_read(n, 0, (region.row + row) * row_bytes, n_rows * row_bytes, staging));
        for (uint64_t i = 0; i < n_rows; i++)
            QD_TRY(gather_row(n, (qd_region){region.row + row + i, region.col, 1, region.n_cols},
                              is_staged ? staging + i * row_bytes : NULL,
                              into + (row + i) * region.n_cols * n->width));
    }
    return QD_OK;
}

/* Reads a region of an input that has `n_cols` columns, densely and as it is stored. */
static qd_status read_region(const qd_node *n, size_t index, uint64_t n_cols, qd_region region, void *into) {
    qd_dtype dtype = n->expr->inputs[index].dtype;
    bool is_one_run = region.n_cols == n_cols;
    uint64_t n_bytes = qd_dtype_bytes(dtype, is_one_run ? qd_area(region) : region.n_cols);
    for (uint64_t i = 0; n_bytes && i < (is_one_run ? 1 : region.n_rows); i++)
        QD_TRY(qd_node_read(n, index, qd_dtype_bytes(dtype, (region.row + i) * n_cols + region.col), n_bytes,
                            (char *)into + i * n_bytes));
    return QD_OK;
}

static qd_status read_floats(const qd_node *n, size_t index, uint64_t n_cols, qd_region region,
                             float_scratch *s, float *values) {
    QD_TRY(read_region(n, index, n_cols, region, s->stored));
    qd_convert_values(s->stored, n->expr->inputs[index].dtype, values, QD_F32, qd_area(region));
    return QD_OK;
}

static void apply_map(qd_map map, float *values, uint64_t n_values) {
    /* In F64, so that the C libraries of unlike hosts round to the same float. */
    for (uint64_t i = 0; map.function == QD_EXP && i < n_values; i++)
        values[i] = (float)exp((double)values[i]);
    for (uint64_t i = 0; map.function == QD_LOG && i < n_values; i++)
        values[i] = (float)log((double)values[i]);
    for (uint64_t i = 0; map.function == QD_RECIPROCAL && i < n_values; i++) values[i] = 1 / values[i];
    for (uint64_t i = 0; i < n_values; i++) values[i] *= map.scale;
    /* Adding 0 would lose the sign of a zero. */
    for (uint64_t i = 0; map.shift != 0 && i < n_values; i++) values[i] += map.shift;
}

static qd_status read_mapped(const qd_node *n, uint64_t first, uint64_t n_elements, char *into) {
    float_scratch *s;
    QD_TRY(qd_node_reserve(n, sizeof *s, &s));
    for (uint64_t done = 0, n_values; done < n_elements; done += n_values) {
        n_values = qd_min(n_elements - done, CHUNK_VALUES);
        qd_region run = {0, first + done, 1, n_values};
        QD_TRY(read_floats(n, 0, UINT64_MAX, run, s, s->result));
        apply_map(n->expr->map, s->result, n_values);
        qd_convert_values(s->result, QD_F32, into + done * n->width, n->array->dtype, n_values);
    }
    return QD_OK;
}

static void place_tile(const float *values, qd_region tile, qd_region region, char *into) {
    into += ((tile.row - region.row) * region.n_cols + tile.col - region.col) * sizeof *values;
    for (uint64_t row = 0; row < tile.n_rows; row++)
        memcpy(into + row * region.n_cols * sizeof *values, values + row * tile.n_cols,
               tile.n_cols * sizeof *values);
}

static qd_status load_whole(const qd_node *n, const qd_codec *codec) {
    qd_loaded *loaded = &n->evaluator->loaded;
    const qd_tensor *coded = n->expr->coded;
    if (qd_loaded_holds(loaded, n->array->store, coded->name)) return QD_OK;
    QD_TRY(qd_loaded_allocate(loaded, codec));
    for (size_t i = 0; i < codec->n_parts; i++)
        QD_TRY(qd_node_read(n, i, 0, qd_array_bytes(&n->expr->inputs[i]), loaded->parts[i]));
    return qd_loaded_prepare_read(loaded, n->array->store, coded->name);
}

static qd_status decode_tile(const qd_node *n, const qd_codec *codec, qd_region tile, float **values) {
    uint64_t ends[QD_MAX_PARTS + 1] = {qd_round_up(qd_area(tile) * sizeof(float), QD_BUFFER_ALIGNMENT)};
    for (size_t i = 0; i < qd_streamed_parts(codec); i++)
        ends[i + 1] = ends[i] + qd_round_up(qd_part_bytes(&codec->parts[i], tile), QD_BUFFER_ALIGNMENT);
    QD_TRY(qd_node_reserve(n, ends[qd_streamed_parts(codec)], values));
    if (qd_is_whole(codec)) {
        qd_loaded_decode(&n->evaluator->loaded, tile, *values, QD_F32);
        return QD_OK;
    }
    const void *parts[QD_MAX_PARTS];
    for (size_t i = 0; i < codec->n_parts; i++) {
        const qd_part_layout *part = &codec->parts[i];
        parts[i] = (char *)*values + ends[i];
        QD_TRY(read_region(n, i, part->extent.n_cols, qd_part_region(part, tile), (char *)*values + ends[i]));
    }
    codec->scheme->decode(codec, tile, parts, *values, QD_F32);
    return QD_OK;
}

static qd_status read_decoded(const qd_node *n, qd_region region, char *into) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(n->expr->coded, &codec));
    if (qd_is_whole(&codec)) QD_TRY(load_whole(n, &codec));
    /* Codes that are stored by columns come as many rows at once, however few are wanted. */
    uint64_t band_rows = qd_max(1, codec.parts[0].per.n_rows);
    qd_extent step = qd_grid_step((qd_extent){qd_max(region.n_rows, band_rows), region.n_cols},
                                  (qd_extent){1, 1}, QD_STAGING_BYTES / sizeof(float));
    if (band_rows > 1) step = (qd_extent){band_rows, qd_max(1, QD_STAGING_BYTES / band_rows)};
    for (uint64_t i = 0, n_tiles = qd_grid_count(region, step); i < n_tiles; i++) {
        qd_region tile = qd_grid_at(region, step, i);
        float *values;
        QD_TRY(decode_tile(n, &codec, tile, &values));
        place_tile(values, tile, region, into);
    }
    return QD_OK;
}

static qd_status read_by_regions(const qd_node *n, qd_extent matrix, uint64_t first, uint64_t n_elements,
                                 char *into, qd_status (*read)(const qd_node *, qd_region, char *)) {
    for (uint64_t done = 0; done < n_elements;) {
        qd_region region = leading_region(matrix, first + done, n_elements - done);
        QD_TRY(read(n, region, into + done * n->width));
        done += qd_area(region);
    }
    return QD_OK;
}

qd_status qd_evaluate(qd_evaluator *evaluator, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                      void *bytes, uint32_t *crc) {
    const qd_expr *expr = array->expr;
    qd_node n = {.evaluator = evaluator, .array = array, .expr = expr, .width = qd_value_bytes(array->dtype)};
    n.crc = crc;
    uint64_t first = offset_bytes / n.width, count = n_bytes / n.width;
    switch (expr->op) {
    case QD_VIEW:
        return read_view(&n, first, count, bytes);
    case QD_CONCAT:
        return read_by_regions(&n, fold_at(array, expr->axis), first, count, bytes, read_concat);
    case QD_GATHER:
        return read_by_regions(&n, fold_at(array, expr->axis), first, count, bytes, read_gather);
    case QD_MAP:
        return read_mapped(&n, first, count, bytes);
    case QD_SUM:
        return qd_read_sum(&n, first, count, bytes);
    case QD_AGREED:
        return qd_read_agreed(&n, offset_bytes, n_bytes, bytes);
    case QD_PRODUCT:
        return read_by_regions(&n, qd_product_matrix(expr), first, count, bytes, qd_read_product);
    case QD_RESCALE:
        return read_by_regions(&n, qd_rescaled_matrix(array), first, count, bytes, qd_read_rescaled);
    case QD_DECODE:
        return read_by_regions(&n, expr->coded->view, first, count, bytes, read_decoded);
    case QD_BANDED:
        return qd_read_banded(&n, offset_bytes, n_bytes, bytes);
    case QD_FIELDS:
        return read_by_regions(&n, fold_at(array, 1), first, count, bytes, qd_read_fields);
    case QD_GROUPED:
        return read_by_regions(&n, fold_at(array, 1), first, count, bytes, qd_read_grouped);
    case QD_GUARDED:
        return qd_read_guarded(&n, first, count, bytes);
    case QD_CODEBOOK:
        return qd_read_codebook(&n, first, count, bytes);
    case QD_STRIPED:
        return qd_read_striped(&n, first, count, bytes);
    case QD_FILL:
        for (uint64_t i = 0; i < count; i++) memcpy((char *)bytes + i * n.width, expr->filler, n.width);
    }
    return QD_OK;
}

void qd_evaluator_free(qd_evaluator *evaluator) {
    for (size_t i = 0; i < QD_MAX_EXPR_DEPTH; i++) free(evaluator->scratch[i].bytes);
    for (size_t i = 0; i < QD_MAX_EXPR_DEPTH; i++) free(evaluator->held[i].bytes);
    for (size_t i = 0; i < QD_BANDS; i++) free(evaluator->bands[i].bytes);
    qd_loaded_free(&evaluator->loaded);
}
