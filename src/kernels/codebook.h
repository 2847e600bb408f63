/* The codebooks of GGUF's IQ1, IQ2 and IQ3 types. An entry is a point of 8 ternary or 4 octal digits, and its
 * key is the number that they spell, with the first digit lowest. */
#ifndef QD_CODEBOOK_H
#define QD_CODEBOOK_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
    QD_IQ1_POINTS,
    QD_IQ2_XXS_POINTS,
    QD_IQ2_XS_POINTS,
    QD_IQ2_S_POINTS,
    QD_IQ3_XXS_POINTS,
    QD_IQ3_S_POINTS,
    QD_N_CODEBOOKS
} qd_codebook_id;

enum { QD_MAX_POINTS = 2048, QD_MAX_DIGITS = 8, QD_N_KEYS = 6561, QD_KEY_BITS = 13 };

typedef struct {
    size_t n_points, n_digits; /* the second is a power of two, as is the first */
    unsigned radix;
    const uint16_t *keys;
} qd_point_list;

extern const qd_point_list qd_point_lists[QD_N_CODEBOOKS];

typedef struct {
    uint8_t digits[QD_MAX_POINTS][QD_MAX_DIGITS];
    uint16_t index_of_key[QD_N_KEYS];
} qd_codebook;

/* A point is four quarters, of 9 or 8 values each. Its first half is a column, and its second a row. */
enum { QD_QUARTER_VALUES = 9, QD_HALF_VALUES = 81, QD_MAX_SLOTS = 160 };

/* The sums and minima that find the cheapest point, where a point costs the sum of its quarters. The first
 * slots hold each column's cost, and each later one the lesser of two earlier ones. A row lists the slots
 * that cover exactly the columns with which it makes a point. */
typedef struct {
    size_t n_merges;
    uint8_t merges[QD_MAX_SLOTS][2];
    uint8_t row_lengths[QD_HALF_VALUES];
    uint8_t row_slots[QD_MAX_POINTS];
} qd_trellis;

/* Each is built at its first use, by whichever thread comes first. */
const qd_codebook *qd_codebook_of(qd_codebook_id id);
const qd_trellis *qd_trellis_of(qd_codebook_id id);

#endif
