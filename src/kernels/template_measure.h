/* Sums of squares, added in the same order at every vector width. */
#ifndef QD_TEMPLATE_MEASURE_H
#define QD_TEMPLATE_MEASURE_H

typedef struct {
    floats difference[SUM_VECTORS], source[SUM_VECTORS];
} lane_squares;

INLINE void clear_squares(lane_squares *squares) {
    for (size_t i = 0; i < SUM_VECTORS; i++) squares->difference[i] = squares->source[i] = splat(0);
}

INLINE void add_squares(lane_squares *squares, size_t sum_index, floats source, floats decoded) {
    floats difference = decoded - source;
    squares->difference[sum_index] += difference * difference;
    squares->source[sum_index] += source * source;
}

INLINE floats fold_sums(floats sums[]) {
    for (size_t half = SUM_VECTORS / 2; half > 0; half /= 2)
        for (size_t i = 0; i < half; i++) sums[i] += sums[half + i];
    return sums[0];
}

INLINE float sum_by_halves(floats sums[]) {
    return sum_lanes(fold_sums(sums));
}

INLINE qd_squares total_squares(lane_squares *squares) {
    return (qd_squares){.difference = sum_by_halves(squares->difference),
                        .source = sum_by_halves(squares->source)};
}

INLINE void measure_block(qd_dtype source_dtype, qd_dtype decoded_dtype, const uint8_t *source,
                          const uint8_t *decoded, lane_squares *squares) {
    for (size_t first = 0; first < BLOCK; first += SUM_LANES)
        for (size_t i = 0; i < SUM_VECTORS; i++)
            add_squares(squares, i, load_values(source, source_dtype, first + i * LANES),
                        load_values(decoded, decoded_dtype, first + i * LANES));
}

INLINE qd_squares measure_between(qd_dtype source_dtype, qd_dtype decoded_dtype, const uint8_t *source,
                                  const uint8_t *decoded, size_t n_values) {
    size_t source_bytes = qd_float_size(source_dtype), decoded_bytes = qd_float_size(decoded_dtype);
    lane_squares squares;
    clear_squares(&squares);
    for (; n_values >= BLOCK;
         n_values -= BLOCK, source += BLOCK * source_bytes, decoded += BLOCK * decoded_bytes)
        measure_block(source_dtype, decoded_dtype, source, decoded, &squares);
    if (n_values > 0) {
        spare_block source_tail, decoded_tail;
        measure_block(source_dtype, decoded_dtype,
                      pad_with_zeros(&source_tail, source, n_values * source_bytes),
                      pad_with_zeros(&decoded_tail, decoded, n_values * decoded_bytes), &squares);
    }
    return total_squares(&squares);
}

INLINE qd_squares measure_against(qd_dtype decoded_dtype, qd_dtype source_dtype, const void *source,
                                  const void *decoded, size_t n_values) {
    return FOR_DTYPE(source_dtype, measure_between, decoded_dtype, source, decoded, n_values);
}

static qd_squares measure(const void *source, qd_dtype source_dtype, const void *decoded,
                          qd_dtype decoded_dtype, size_t n_values) {
    return FOR_DTYPE(decoded_dtype, measure_against, source_dtype, source, decoded, n_values);
}

#endif
