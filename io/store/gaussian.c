#include "gaussian.h"

#include "arithmetic.h"

#include <math.h>
#include <string.h>

enum { N_QUANTILES = 1 << 16 };
#define WEIGHT_DEVIATION 0.02

static double bf16_value(uint32_t bits) {
    float value;
    bits <<= 16;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The BF16 value nearest to each of 65,536 evenly spaced quantiles, which reach 4.3 deviations. */
static const uint16_t *quantiles(void) {
    static uint16_t table[N_QUANTILES];
    if (table[0]) return table;
    size_t n_done = 0;
    for (uint32_t bits = 0; n_done < N_QUANTILES / 2; bits++) {
        double edge = (bf16_value(bits) + bf16_value(bits + 1)) / 2;
        double n_below = erf(edge / WEIGHT_DEVIATION / M_SQRT2) * N_QUANTILES / 2;
        for (; n_done < N_QUANTILES / 2 && (double)n_done + 0.5 <= n_below; n_done++) {
            table[2 * n_done] = (uint16_t)bits;
            table[2 * n_done + 1] = (uint16_t)(bits | 0x8000);
        }
    }
    return table;
}

void qd_gaussian_read(const qd_store *store, uint64_t offset_bytes, uint64_t n_bytes, void *bytes) {
    const uint16_t *table = quantiles();
    uint64_t key = qd_scramble(store->seed + 1);
    for (char *out = bytes, *end = out + n_bytes; out < end;) {
        uint64_t r = qd_scramble(key + offset_bytes / 8 * 0x9E3779B97F4A7C15u);
        uint64_t word = table[r & 0xFFFF] | (uint64_t)table[r >> 16 & 0xFFFF] << 16 |
                        (uint64_t)table[r >> 32 & 0xFFFF] << 32 | (uint64_t)table[r >> 48] << 48;
        size_t n = qd_min(8 - offset_bytes % 8, (uint64_t)(end - out));
        if (n == 8)
            memcpy(out, &word, 8);
        else
            memcpy(out, (char *)&word + offset_bytes % 8, n);
        out += n;
        offset_bytes += n;
    }
}
