/* `evaluate`: one forward pass of a reference and its candidates, side by side. */
#ifndef QD_EVALUATION_H
#define QD_EVALUATION_H

#include "output.h"
#include "probes.h"
#include "quality.h"
#include "shared_network.h"

/* Model 0 is the reference. */
typedef struct {
    qd_forward_figures figures;
    uint64_t n_scored;      /* tokens */
    uint64_t text_checksum; /* of the ids that were taken */
    const qd_shared_network *models;
    const qd_quality *qualities; /* NULL after a dry run */
    size_t n_models;
    const qd_sensitivity *costs; /* what each role of model 1 costs, in the reference; or NULL */
    size_t n_costs;
} qd_evaluation_result;

typedef struct {
    qd_forward_inputs inputs;
    const char *reference;
    const char *const *candidates;
    size_t n_candidates;
    bool scores_all_tokens; /* and not only each sequence's second half, as llama-perplexity does */
    bool finds_costs, force, is_dry_run;
    /* These run on rank 0. Either may be NULL. Checkpoints lie beside the first's file, which the second
     * fills. */
    qd_status (*open_output)(void *context, qd_privacy privacy, qd_output **output);
    qd_status (*present)(void *context, const qd_evaluation_result *result, qd_output *output,
                         qd_output_file *file);
    void *context;
} qd_evaluation;

/* Collective. Only the first four fields of `job` count. */
qd_status qd_job_evaluate(const qd_job *job, const qd_evaluation *evaluation);

#endif
