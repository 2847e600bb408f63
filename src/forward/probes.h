/* How much each matrix matters to a model's predictions, measured by disturbing it alone. Local.
 *
 * A few short sequences go through the model as a baseline. At its first stage a probe copies their states,
 * runs with its role's weights disturbed, and from then on travels in the baseline's batch. Its divergence
 * from the baseline at the end is what the disturbance cost. */
#ifndef QD_PROBES_H
#define QD_PROBES_H

#include "rehearsal.h"
#include "sequences.h"

/* A role, in one layer or, in a deep model, in a few neighbours. */
typedef struct {
    unsigned role;
    uint32_t first_stage, end_stage, n_stages; /* the last counts those that have the role */
    double divergence;
    double error, n_values; /* for whoever disturbs the weights to add to */
} qd_sensitivity;

typedef QD_LIST(qd_sensitivity) qd_sensitivities;

/* In the order of their stages. */
qd_status qd_list_sensitivities(const qd_network *network, const qd_rehearsal *rehearsal,
                                qd_sensitivities *list);

/* The caller sets the fields up to `context`, and those of `sequences`. The rest start as zeros. */
typedef struct {
    qd_sensitivity *all;
    size_t n_all, first, stride; /* this rank runs `first`, and every so many after it */
    qd_status (*disturb)(void *context, qd_sensitivity *sensitivity, const qd_operand *operand,
                         uint64_t first_row, uint64_t n_rows, float *values);
    void *context;

    qd_sequences sequences; /* the baseline's, and then each probe's */
    size_t count, n_each;
    struct qd_disturbance *disturbances;
} qd_probes;

/* How many tokens each probe takes of these. */
uint64_t qd_probe_tokens(qd_passages passages);

/* Free it after a failure too. */
qd_status qd_probes_open(qd_probes *probes, qd_passages passages);
void qd_probes_free(qd_probes *probes);

/* The last stage sets the divergence of this rank's sensitivities. */
qd_status qd_probes_run(const qd_probes *probes, uint32_t stage, qd_workspace *workspace,
                        uint64_t batch_rows);

#endif
