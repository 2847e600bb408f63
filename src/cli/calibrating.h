/* A calibration as the arguments ask for it, for `calibrate` and for `convert --calibrate`. */
#ifndef QD_CALIBRATING_H
#define QD_CALIBRATING_H

#include "calibration.h"
#include "forward_pass.h"

/* Collective. The model is the first operand, and the arguments' `forward` says what to make. */
qd_status qd_calibrate(const qd_arguments *arguments, const qd_world *world, const char *text,
                       const char *output, qd_calibration_result *result);

/* A line for each routed layer, with every expert's share if it `is_verbose`. */
void qd_add_expert_shares(qd_text *out, const qd_calibration_result *result, bool is_verbose);

/* The members of a JSON object, each after a comma. */
void qd_add_calibration_json(qd_text *out, const qd_calibration_result *result, bool is_dry_run);

/* Collective. A conversion with --calibrate, --size or --bits, or any other. */
qd_status qd_run_guided_conversion(const qd_arguments *arguments, const qd_world *world,
                                   qd_conversion conversion);

#endif
