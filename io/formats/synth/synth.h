/* A checkpoint that exists only as a seed: Llama's shapes, filled with Gaussian BF16 weights. */
#ifndef QD_SYNTH_H
#define QD_SYNTH_H

#include "model.h"

#define QD_SYNTH_MIN_PARAMETERS ((uint64_t)100 * 1000)
#define QD_SYNTH_MAX_PARAMETERS ((uint64_t)10 * 1000 * 1000 * 1000 * 1000)

qd_status qd_synth_open(qd_model *model, uint64_t n_parameters, uint64_t seed);

#endif
