/* What the commands that run a forward pass share. */
#ifndef QD_FORWARD_PASS_H
#define QD_FORWARD_PASS_H

#include "command.h"
#include "print.h"
#include "shared_network.h"

/* Where more text adds little but time and memory, so many tokens are taken by default. */
enum { QD_USUAL_TOKENS = 32768 };

typedef struct {
    const qd_arguments *arguments; /* whose source options are for the reference */
    const char *path;
    uint64_t length, usual_length; /* the second if the first is 0, unless the model's context is shorter */
    uint64_t n_tokens;             /* 0 for the whole text */
    bool mentions_cut;
} qd_text_request;

/* As --context and --tokens say, with that default for the second. */
qd_text_request qd_request_text(const qd_arguments *arguments, const char *path, uint64_t n_tokens);
qd_forward_inputs qd_inputs_for(const qd_text_request *request);

qd_job qd_forward_job(const qd_arguments *arguments, const qd_world *world, qd_meter *meter);

/* The members of a JSON object, each after a comma. */
void qd_add_figures_json(qd_text *out, const qd_forward_figures *figures, bool is_dry_run);

/* The lines of a dry run: tokens, time and memory. */
void qd_add_projection(qd_text *out, const qd_forward_figures *figures, const qd_world *world);

/* The lines after a real one. */
void qd_add_effort(qd_text *out, const qd_forward_figures *figures, const qd_world *world, double seconds);

#endif
