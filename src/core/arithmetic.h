/* Arithmetic on 64-bit sizes and offsets. */
#ifndef QD_ARITHMETIC_H
#define QD_ARITHMETIC_H

#include <stdbool.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "qdist copies little-endian file contents straight into integers and floats"
#endif

#define QD_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define QD_MIB ((uint64_t)1 << 20)

static inline uint64_t qd_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t qd_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t qd_ceil_div(uint64_t a, uint64_t b) {
    return a / b + (a % b != 0);
}

static inline uint64_t qd_round_up(uint64_t a, uint64_t multiple) {
    return qd_ceil_div(a, multiple) * multiple;
}

/* SplitMix64's finalizer: a random-looking value for each number. */
static inline uint64_t qd_scramble(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
    return x ^ (x >> 31);
}

/* These two return false on overflow. */
static inline bool qd_add(uint64_t a, uint64_t b, uint64_t *sum) {
    return !__builtin_add_overflow(a, b, sum);
}

static inline bool qd_multiply(uint64_t a, uint64_t b, uint64_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

/* Whether [offset, offset + length) lies within [0, size). */
static inline bool qd_within(uint64_t offset, uint64_t length, uint64_t size) {
    return offset <= size && length <= size - offset;
}

#endif
