/* The encoder of the scaled schemes. It cuts a region into batches of groups of one shape, for
 * scaled_batch.c. Groups down a column are first copied into rows, a strip of columns at a time. */
#include "scaled.h"

#include "arithmetic.h"
#include "floats.h"
#include "scaled_batch.h"
#include "scaled_singles.h"
#include "values.h"

/* A batch of long groups ends early, so that it stays in the first cache from one stage to the next. */
enum { BATCH_COLS = 8192 };

/* A region's values and parts. Places count from its corner. */
typedef struct {
    qd_quantizer quantizer;
    const qd_codec *codec;
    qd_region region;
    qd_extent group;
    size_t n_across; /* groups */
    const uint8_t *values;
    uint8_t *codes, *scales, *zeros;
} held_region;

/* Quantizes the batch, and stores its steps. */
static bool encode_batch(const held_region *in, qd_group_batch *of, qd_error_sums *sums) {
    if (!qd_quantize_batch(&in->quantizer, of, sums)) return false;
    uint8_t *scales = in->scales, *zeros = in->zeros;
    qd_dtype dtype = in->quantizer.scale_dtype;
    size_t n_groups = of->n_groups;
    for (size_t g = 0; g < n_groups; g++) qd_store_float(scales, dtype, of->indexes[g], of->steps.scales[g]);
    for (size_t g = 0; zeros && g < n_groups; g++) zeros[of->indexes[g]] = (uint8_t)of->steps.zeros[g];
    return true;
}

/* NULL if all columns have the same, as those of an expert that the calibration never reached do. */
static const float *importance_of(const held_region *in, uint64_t row) {
    const qd_codec *codec = in->codec;
    qd_region region = in->region;
    if (!codec->importance.values || !qd_can_be_guided(codec)) return NULL;
    uint64_t set_rows = codec->importance.set_rows,
             set = (region.row + row) / set_rows - region.row / set_rows;
    const float *columns = codec->importance.values + set * region.n_cols;
    return memcmp(columns, columns + 1, (region.n_cols - 1) * sizeof *columns) != 0 ? columns : NULL;
}

/* Adds groups that follow one another in a row. */
static void add_groups(const held_region *in, size_t row, size_t col, size_t n_groups,
                       const float *importance, qd_group_batch *restrict to) {
    const qd_quantizer *with = &in->quantizer;
    const uint8_t *values = in->values + row * with->values_row_bytes + col * with->value_bytes;
    uint8_t *codes = in->codes + row * with->codes_row_bytes + qd_code_bytes(with->code, col);
    size_t index = row / in->group.n_rows * in->n_across + col / in->group.n_cols;
    for (size_t i = 0, g = to->n_groups; i < n_groups; i++, g++) {
        to->values[g] = values + i * to->n_cols * with->value_bytes;
        to->importance[g] = importance ? importance + col + i * to->n_cols : NULL;
        to->codes[g] = codes + i * qd_code_bytes(with->code, to->n_cols);
        to->indexes[g] = index + i;
    }
    to->n_groups += n_groups;
}

/* All groups within `part` have one shape. */
static bool encode_alike(const held_region *in, qd_region part, qd_error_sums *sums) {
    qd_group_batch batch = {.n_rows = qd_min(in->group.n_rows, part.n_rows),
                            .n_cols = qd_min(in->group.n_cols, part.n_cols)};
    size_t n_across = part.n_cols / batch.n_cols,
           capacity = qd_min(QD_BATCH_RUNS, qd_ceil_div(BATCH_COLS, batch.n_cols));
    for (size_t row = part.row; row < part.row + part.n_rows; row += batch.n_rows) {
        const float *importance = importance_of(in, row);
        for (size_t done = 0, n; done < n_across; done += n) {
            n = qd_min(n_across - done, capacity - batch.n_groups);
            add_groups(in, row, part.col + done * batch.n_cols, n, importance, &batch);
            if (batch.n_groups < capacity) continue;
            if (!encode_batch(in, &batch, sums)) return false;
            batch.n_groups = 0;
        }
    }
    return batch.n_groups == 0 || encode_batch(in, &batch, sums);
}

/* The last group of each row and column may be cut short, which gives up to four shapes. */
static bool encode_groups(const held_region *in, qd_error_sums *sums) {
    size_t n_rows = in->region.n_rows, n_cols = in->region.n_cols;
    size_t rows[] = {0, n_rows - n_rows % in->group.n_rows, n_rows};
    size_t cols[] = {0, n_cols - n_cols % in->group.n_cols, n_cols};
    for (size_t r = 0; r < 2; r++) {
        for (size_t c = 0; c < 2; c++) {
            qd_region part = {.row = rows[r],
                              .col = cols[c],
                              .n_rows = rows[r + 1] - rows[r],
                              .n_cols = cols[c + 1] - cols[c]};
            if (qd_area(part) > 0 && !encode_alike(in, part, sums)) return false;
        }
    }
    return true;
}

/* Neighbouring columns, each laid out as a row. They move together, so that a cache line is fetched once. */
enum { STRIP_VALUES = 2 * QD_MAX_COLUMN_GROUP };
typedef struct {
    size_t row, col, n_rows, n_cols;
    uint8_t values[STRIP_VALUES * sizeof(double)], codes[STRIP_VALUES];
} strip;

static inline void gather_values_of_size(const held_region *in, strip *into, size_t size) {
    size_t n_rows = into->n_rows, n_cols = into->n_cols;
    const uint8_t *row = in->values + into->row * in->quantizer.values_row_bytes + into->col * size;
    for (size_t r = 0; r < n_rows; r++, row += in->quantizer.values_row_bytes)
        for (size_t c = 0; c < n_cols; c++)
            memcpy(into->values + (c * n_rows + r) * size, row + c * size, size);
}

/* The constant sizes turn the copies into moves. */
static void gather_values(const held_region *in, strip *into) {
    if (in->quantizer.value_bytes == 2)
        gather_values_of_size(in, into, 2);
    else if (in->quantizer.value_bytes == 4)
        gather_values_of_size(in, into, 4);
    else
        gather_values_of_size(in, into, in->quantizer.value_bytes);
}

static void scatter_codes(const held_region *in, const strip *from) {
    size_t n_rows = from->n_rows, n_cols = from->n_cols;
    uint8_t *row =
        in->codes + from->row * in->quantizer.codes_row_bytes + qd_code_bytes(in->quantizer.code, from->col);
    for (size_t r = 0; r < n_rows; r++, row += in->quantizer.codes_row_bytes) {
        if (in->quantizer.code != QD_CODE_INT4) {
            for (size_t c = 0; c < n_cols; c++) row[c] = from->codes[c * n_rows + r];
            continue;
        }
        const uint8_t *pairs = from->codes + r / 2;
        unsigned shift = r % 2 * 4;
        for (size_t c = 0; c < n_cols; c += 2) {
            unsigned odd = c + 1 < n_cols ? pairs[(c + 1) * n_rows] >> shift : 0;
            row[c / 2] = (uint8_t)((pairs[c * n_rows] >> shift & 15) | odd << 4);
        }
    }
}

static bool encode_strip(const held_region *in, strip *columns, qd_group_batch *batch, qd_error_sums *sums) {
    size_t first = columns->row / in->group.n_rows * in->n_across + columns->col;
    batch->n_groups = columns->n_cols;
    batch->n_cols = columns->n_rows;
    for (size_t c = 0; c < columns->n_cols; c++) {
        batch->values[c] = columns->values + c * columns->n_rows * in->quantizer.value_bytes;
        batch->codes[c] = columns->codes + c * columns->n_rows;
        batch->indexes[c] = first + c;
    }
    gather_values(in, columns);
    if (!encode_batch(in, batch, sums)) return false;
    scatter_codes(in, columns);
    return true;
}

/* Of a row in which every value is a group. Returns how far it got. */
static size_t encode_singles(const held_region *in, size_t row, size_t col, qd_error_sums *sums) {
    const qd_quantizer *with = &in->quantizer;
    size_t first_scale = row / in->group.n_rows * in->n_across;
    qd_singles singles = {.values = in->values + row * with->values_row_bytes,
                          .dtype = with->dtype,
                          .scale_dtype = with->scale_dtype,
                          .n_values = in->region.n_cols,
                          .codes = in->codes + row * with->codes_row_bytes,
                          .scales = in->scales + first_scale * qd_float_size(with->scale_dtype)};
    return qd_encode_int8_singles(&singles, col, sums);
}

static bool encode_columns(const held_region *in, qd_error_sums *sums) {
    qd_group_batch batch = {.n_rows = 1};
    strip columns;
    for (columns.row = 0; columns.row < in->region.n_rows; columns.row += columns.n_rows) {
        columns.n_rows = qd_min(in->group.n_rows, in->region.n_rows - columns.row);
        /* An even number, for whole bytes of 4-bit codes. */
        size_t strip_cols = qd_min(QD_BATCH_RUNS, STRIP_VALUES / columns.n_rows / 2 * 2);
        for (columns.col = 0; columns.col < in->region.n_cols; columns.col += columns.n_cols) {
            if (columns.n_rows == 1 && in->quantizer.code == QD_CODE_INT8)
                columns.col = encode_singles(in, columns.row, columns.col, sums);
            if (columns.col == in->region.n_cols) break;
            columns.n_cols = qd_min(strip_cols, in->region.n_cols - columns.col);
            if (!encode_strip(in, &columns, &batch, sums)) return false;
        }
    }
    return true;
}

qd_status qd_scaled_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums) {
    if (qd_area(region) == 0) return QD_OK;
    qd_extent group = codec->parts[QD_SCALES].per;
    qd_code code = qd_scaled_code(codec);
    held_region in = {
        .quantizer = {.kernels = qd_kernels(),
                      .code = code,
                      .has_zero_points = qd_has_zero_points(codec),
                      .dtype = dtype,
                      .scale_dtype = codec->parts[QD_SCALES].dtype,
                      .value_bytes = qd_value_bytes(dtype),
                      .values_row_bytes = region.n_cols * qd_value_bytes(dtype),
                      .codes_row_bytes = qd_code_bytes(code, region.n_cols)},
        .codec = codec,
        .region = region,
        .group = group,
        .n_across = qd_ceil_div(region.n_cols, group.n_cols),
        .values = values,
        .codes = parts[QD_CODES],
        .scales = parts[QD_SCALES],
        .zeros = qd_has_zero_points(codec) ? parts[QD_ZERO_POINTS] : NULL,
    };
    if (group.n_cols == 1 ? encode_columns(&in, sums) : encode_groups(&in, sums)) return QD_OK;
    return qd_refuse_value(values, dtype, region, qd_find_worst(values, dtype, qd_area(region)),
                           in.quantizer.scale_dtype);
}
