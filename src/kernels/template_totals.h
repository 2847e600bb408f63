/* The totals of many vectors at once, for the kernels that take a batch of runs. Adding up one vector is a
 * chain of shuffles in which ever more lanes are idle. Here each step folds two vectors into one, so none is.
 */
#ifndef QD_TEMPLATE_TOTALS_H
#define QD_TEMPLATE_TOTALS_H

INLINE void store_lanes(float to[], size_t first, floats values) {
    memcpy(to + first, &values, sizeof values);
}

/* Lane i gets the total of vectors[i]. Floats are added in the order of sum_lanes. */
INLINE words total_each(bool are_floats, const words vectors[LANES]) {
    words folded[LANES];
    for (size_t i = 0; i < LANES; i++) folded[i] = vectors[i];
#pragma GCC unroll 4
    for (size_t width = LANES / 2; width > 0; width /= 2) {
#pragma GCC unroll 8
        for (size_t i = 0; i < width; i++) {
            words a = folded[i], b = folded[i + width];
            trade_lanes(&a, &b, width);
            if (are_floats)
                folded[i] = bits_of(from_bits(a) + from_bits(b));
            else
                folded[i] = a + b;
        }
    }
    return folded[0];
}

#endif
