/* Rotary position embedding: what a config means to transformers. */
#ifndef QD_ROPE_H
#define QD_ROPE_H

#include "json_text.h"

typedef enum {
    QD_ROPE_DEFAULT,
    QD_ROPE_DYNAMIC,
    QD_ROPE_LINEAR,
    QD_ROPE_YARN,
    QD_ROPE_LLAMA3,
    QD_ROPE_LONGROPE,
    QD_ROPE_PROPORTIONAL,
    QD_N_ROPE_TYPES
} qd_rope_type;

extern const char *const qd_rope_names[QD_N_ROPE_TYPES];

typedef struct {
    qd_rope_type type;
    double theta, factor, attention_factor, original_context;
    /* A pair of rows that turns less often in the original context is slowed by the whole factor, and one
     * that turns more often is left alone. */
    double low_turns, high_turns;
    double mscale_all_dim; /* latent attention multiplies its scores by the square of this one's YaRN scale */
    bool truncates;
    const json_object *sections; /* mrope_section, or NULL */
    /* Longrope's lists of divisors, for a text within the original context and for a longer one. */
    const json_object *short_factors, *long_factors;
    double moving_share; /* of a proportional rope's pairs; the slower ones stand still */
    double share;        /* of a head's rows that partial_rotary_factor has it turn */
    bool hides_theta;    /* rope_scaling has displaced the rope_parameters that held another theta */
} qd_rope;

enum { QD_USUAL_BETA_SLOW = 1, QD_USUAL_BETA_FAST = 32 };

static inline qd_rope qd_unscaled_rope(double theta) {
    return (qd_rope){.theta = theta, .attention_factor = 1, .share = 1};
}

qd_status qd_rope_read(qd_rope *rope, const json_object *config, uint64_t context);

/* For a family with a rope for each type of layer: leaves in the config only that of the layers that do not
 * slide. It fails if the others' is scaled. */
qd_status qd_keep_full_layers_rope(json_object *config);

/* Fails unless each of longrope's lists has a divisor for every pair. */
qd_status qd_rope_check_lists(const qd_rope *rope, uint64_t n_pairs);

/* The setting that gives it another ramp than YaRN's usual one, or NULL. */
const char *qd_rope_unusual_ramp(const qd_rope *rope);

/* What divides the speed of each pair of rows, if it has a ramp or lists. Only longrope heeds `is_long`. */
void qd_rope_divisors(const qd_rope *rope, uint64_t n_pairs, bool is_long, float *divisors);

/* YaRN's attention factor. The usual one has an mscale of 1. */
double qd_yarn_scale(double factor, double mscale);

#endif
