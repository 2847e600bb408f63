#include "vector_math.h"

#include "floats.h"

#include <math.h>
#include <string.h>

enum { N_LANES = 16 };

/* A NaN passes through. */
static inline float clamp(float x, float low, float high) {
    float below = x > high ? high : x;
    return below < low ? low : below;
}

/* e^x = 2^n e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r. It errs by about an ulp. Below e^-64 it
 * gives 0, since subnormal products would slow BLAS down. */
static inline float exponential(float x) {
    const float rounder = 0x1.8p23F, ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F;
    float within = clamp(x, -64, 64);
    float shifted = within * (float)M_LOG2E + rounder, n = shifted - rounder;
    float r = within - n * ln2_high - n * ln2_low;
    float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
    float power = qd_float_from_bits((qd_float_bits(shifted) + 127) << 23);
    return series * (x < -64 ? 0 : power);
}

static inline float sigmoid(float x) {
    return 1 / (1 + exponential(-x));
}

/* Near 0 the exponential's form would cancel. */
static inline float hyperbolic_tangent(float x) {
    float s = x * x;
    float near = x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835))));
    float far = 1 - 2 * sigmoid(-2 * x);
    return s < 0.0625F ? near : far;
}

/* By formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7. */
static inline float normal_distribution(float x) {
    float t = 1 / (1 + 0.3275911F * (float)M_SQRT1_2 * fabsf(x));
    float series = t * (0.254829592F +
                        t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    float tail = 0.5F * series * exponential(-0.5F * x * x);
    return x < 0 ? tail : 1 - tail;
}

static inline float tanh_gelu(float x) {
    return x * sigmoid((float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715F * x * x * x));
}

static float add_lanes(const float *lanes) {
    float sum = 0;
    for (size_t j = 0; j < N_LANES; j++) sum += lanes[j];
    return sum;
}

float qd_sum_floats(const float *values, size_t count) {
    float lanes[N_LANES] = {0};
    for (; count >= N_LANES; count -= N_LANES, values += N_LANES)
        for (size_t j = 0; j < N_LANES; j++) lanes[j] += values[j];
    for (size_t j = 0; j < count; j++) lanes[j] += values[j];
    return add_lanes(lanes);
}

float qd_sum_squares_around(const float *values, size_t count, float center) {
    float lanes[N_LANES] = {0};
    for (; count >= N_LANES; count -= N_LANES, values += N_LANES)
        for (size_t j = 0; j < N_LANES; j++) lanes[j] += (values[j] - center) * (values[j] - center);
    for (size_t j = 0; j < count; j++) lanes[j] += (values[j] - center) * (values[j] - center);
    return add_lanes(lanes);
}

void qd_scale_floats(float *values, size_t count, float factor) {
    for (size_t i = 0; i < count; i++) values[i] *= factor;
}

void qd_multiply_floats(float *values, const float *factors, size_t count) {
    for (size_t i = 0; i < count; i++) values[i] *= factors[i];
}

void qd_add_floats(float *sums, const float *terms, size_t count, float factor) {
    for (size_t i = 0; i < count; i++) sums[i] += factor * terms[i];
}

void qd_clamp_floats(float *values, size_t count, float low, float high) {
    for (size_t i = 0; i < count; i++) values[i] = clamp(values[i], low, high);
}

void qd_cap_floats(float *values, size_t count, float cap) {
    float inverse = 1 / cap;
    for (size_t i = 0; i < count; i++) values[i] = cap * hyperbolic_tangent(values[i] * inverse);
}

void qd_sigmoid(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) values[i] = sigmoid(values[i]);
}

void qd_activate(float *values, size_t count, qd_activation activation) {
    if (activation == QD_SILU || activation == QD_QUICK_GELU) {
        float slope = activation == QD_SILU ? 1 : 1.702F;
        for (size_t i = 0; i < count; i++) values[i] *= sigmoid(slope * values[i]);
    } else if (activation == QD_GELU) {
        for (size_t i = 0; i < count; i++) values[i] *= normal_distribution(values[i]);
    } else if (activation == QD_TANH_GELU) {
        for (size_t i = 0; i < count; i++) values[i] = tanh_gelu(values[i]);
    } else {
        qd_clamp_floats(values, count, 0, INFINITY);
        if (activation == QD_SQUARED_RELU) qd_multiply_floats(values, values, count);
    }
}

/* An integer in the order of the floats, whose comparisons a compiler may regroup. It is its own inverse. */
static inline int32_t rank_of_bits(uint32_t bits) {
    return (int32_t)(bits ^ (bits >> 31 ? INT32_MAX : 0));
}

static inline int32_t rank_of(float value) {
    return rank_of_bits(qd_float_bits(value + 0.0F)); /* which makes -0 equal to 0 */
}

float qd_find_highest(const float *values, size_t count, float least) {
    int32_t highest = rank_of(least);
    for (size_t i = 0; i < count; i++) highest = rank_of(values[i]) > highest ? rank_of(values[i]) : highest;
    return qd_float_from_bits((uint32_t)rank_of_bits((uint32_t)highest));
}

void qd_exponentiate(const float *values, size_t count, float shift, float *powers) {
    for (size_t i = 0; i < count; i++) powers[i] = exponential(values[i] - shift);
}

void qd_softmax(float *scores, size_t count, float sink) {
    float highest = qd_find_highest(scores, count, sink);
    qd_exponentiate(scores, count, highest, scores);
    qd_scale_floats(scores, count, 1 / (qd_sum_floats(scores, count) + exponential(sink - highest)));
}

static uint32_t count_above(const float *scores, size_t count, int32_t rank) {
    uint32_t n_above = 0;
    for (size_t i = 0; i < count; i++) n_above += rank_of(scores[i]) > rank;
    return n_above;
}

/* Bisection finds the lowest score that is chosen, in linear time and without memory. */
void qd_choose_highest(const float *scores, size_t count, size_t n_chosen, uint32_t *chosen) {
    int64_t low = INT32_MIN, high = INT32_MAX;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (count_above(scores, count, (int32_t)middle) < n_chosen)
            high = middle;
        else
            low = middle + 1;
    }
    size_t n_ties = n_chosen - count_above(scores, count, (int32_t)low);
    for (size_t i = 0; i < count; i++) {
        bool wins_tie = n_ties > 0 && rank_of(scores[i]) == low;
        if (wins_tie || rank_of(scores[i]) > low) *chosen++ = (uint32_t)i;
        n_ties -= wins_tie;
    }
}
