/* What a kernel level is made of. A level_*.c includes this, defines the following, and includes
 * template_table.h, which stamps out the kernels. level_scalar.c says what each operation means.
 *
 *   LANES, LEVEL_TABLE
 *   floats, words    LANES floats and uint32_t, with C's operators
 *   shorts           SHORT_LANES int16_t
 *   operations on them: loads of one vector, stores of one block, and what C has no operator for
 *
 * Not every CPU can fuse a multiplication with an addition, and emulating that is slow. So kernels fuse only
 * where both ways give the same bits. */
#ifndef QD_LEVEL_H
#define QD_LEVEL_H

#include "floats.h"
#include "kernels.h"

/* Kernels advance a block at a time. Value i adds to float sum i % SUM_LANES, whatever the vectors' width. */
enum { BLOCK = 32, SUM_LANES = 16 };

#define BLOCK_VECTORS (BLOCK / LANES)
#define SUM_VECTORS (SUM_LANES / LANES)

/* Forced, so that constant dtypes and codes select their branches at compile time. */
#define INLINE static inline __attribute__((always_inline))

/* Evaluates function(DTYPE, ...) with `dtype` turned into a constant. */
#define FOR_DTYPE(dtype, function, ...)                                                                      \
    ((dtype) == QD_BF16  ? function(QD_BF16, __VA_ARGS__)                                                    \
     : (dtype) == QD_F16 ? function(QD_F16, __VA_ARGS__)                                                     \
                         : function(QD_F32, __VA_ARGS__))

/* The same for function(DTYPE, CODE, ...). */
#define FOR_DTYPE_AND_CODE(dtype, code, function, ...)                                                       \
    ((code) == QD_CODE_INT4   ? FOR_DTYPE(dtype, function, QD_CODE_INT4, __VA_ARGS__)                        \
     : (code) == QD_CODE_INT8 ? FOR_DTYPE(dtype, function, QD_CODE_INT8, __VA_ARGS__)                        \
                              : FOR_DTYPE(dtype, function, QD_CODE_FP8, __VA_ARGS__))

/* A ragged tail goes through the same code as a whole block, by way of one of these. */
typedef struct {
    uint8_t bytes[BLOCK * sizeof(float)];
} spare_block;

INLINE const uint8_t *pad_with_zeros(spare_block *spare, const uint8_t *bytes, size_t n_bytes) {
    memset(spare, 0, sizeof *spare);
    return memcpy(spare->bytes, bytes, n_bytes);
}

/* The greatest encodings of some values, read as signed and as unsigned integers and moved to the top of a
 * word. The first is the highest positive value's, the second the lowest negative one's, if there are any. */
typedef struct {
    int32_t as_signed;
    uint32_t as_unsigned;
} greatest_encodings;

#endif
