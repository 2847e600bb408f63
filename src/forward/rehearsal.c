#include "rehearsal.h"

#include "arithmetic.h"
#include "sequences.h"
#include "stop.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    qd_rehearsal *rehearsal;
    uint32_t stage;
    uint64_t n_site_cols;
    bool is_shared[QD_N_ROLES]; /* whether a role's experts take their Hessian from the layer's whole input */
} recorder;

bool qd_site_has_role(const qd_site *site, unsigned role) {
    for (size_t i = 0; i < QD_MAX_READERS && site->roles[i]; i++)
        if (site->roles[i] == role) return true;
    return false;
}

static qd_status record(void *context, const qd_input *input) {
    recorder *r = context;
    qd_site site = {.stage = r->stage,
                    .expert = input->expert,
                    .part = input->part,
                    .n_cols = input->rows.n_cols,
                    .n_sets = qd_max(input->n_sets, 1)};
    memcpy(site.roles, input->roles, sizeof site.roles);
    for (size_t i = 0; i < QD_MAX_READERS && site.roles[i]; i++) {
        bool borrows = site.expert != QD_NO_EXPERT && r->is_shared[site.roles[i]];
        site.has_hessian |= site.roles[i] != QD_ROLE_ROUTER && !borrows;
        r->is_shared[site.roles[i]] |= site.expert == QD_NO_EXPERT;
    }
    r->n_site_cols += site.n_cols;
    QD_APPEND(r->rehearsal->sites, site);
    return QD_OK;
}

static qd_status read_zeros(void *context, const qd_operand *operand, uint64_t first_row, uint64_t n_rows,
                            float *values) {
    (void)context, (void)first_row;
    memset(values, 0, n_rows * operand->view.n_cols * sizeof *values);
    return QD_OK;
}

static void count_weights(qd_operands operands, qd_rehearsal *rehearsal) {
    for (const qd_operand *o = operands.items; o < operands.items + operands.count; o++) {
        rehearsal->n_weights += qd_area(qd_whole(o->view));
        rehearsal->most_panel_values =
            qd_max(rehearsal->most_panel_values, qd_panel_rows(o) * o->view.n_cols);
    }
}

static qd_status rehearse(qd_network *network, const qd_operands *lists, qd_sequences *none,
                          qd_workspace *workspace, qd_rehearsal *rehearsal) {
    QD_TRY(qd_sequences_open(none, 1, 0));
    count_weights(network->outer, rehearsal);
    for (uint32_t stage = 0; stage <= qd_last_stage(network); stage++) {
        recorder r = {.rehearsal = rehearsal, .stage = stage};
        qd_batch batch = qd_batch_at(none, 0, stage, workspace);
        batch.observer = (qd_observer){.observe = record, .context = &r};
        network->inner = batch.has_layer ? lists[batch.layer] : (qd_operands){0};
        count_weights(network->inner, rehearsal);
        QD_TRY(qd_run_stage(&batch, stage, qd_states_of(none, 0, 0), &(qd_rows){0}));
        rehearsal->most_site_cols = qd_max(rehearsal->most_site_cols, r.n_site_cols);
    }
    rehearsal->n_products = workspace->n_products;
    rehearsal->most_cols = workspace->most_cols;
    return QD_OK;
}

qd_status qd_rehearse(const qd_network *network, const qd_operands *lists, qd_rehearsal *rehearsal) {
    qd_network copy = *network;
    copy.outer = lists[network->n_layers];
    qd_sequences none = {.network = &copy, .weights = {.read = read_zeros}};
    qd_workspace workspace = {0};
    qd_status status = rehearse(&copy, lists, &none, &workspace, rehearsal);
    qd_workspace_free(&workspace);
    qd_sequences_free(&none);
    return status;
}

qd_status qd_measure_products(double *rate) {
    enum { SIDE = 640, AREA = SIDE * SIDE, N_TRIALS = 4 };
    float *values = malloc(sizeof *values * 2 * AREA);
    QD_NEED(values);
    for (size_t i = 0; i < AREA; i++) values[i] = 1;
    qd_rows input = {
        .values = values, .n_cols = SIDE, .pitch = SIDE, .starts = (uint64_t[]){0, SIDE}, .n_sequences = 1};
    qd_rows output = input;
    output.values += AREA;
    *rate = 0;
    for (int i = 0; i < N_TRIALS; i++) {
        double start = qd_now_seconds();
        qd_multiply_panel(input, values, output);
        *rate = fmax(*rate, (double)AREA * SIDE / fmax(qd_now_seconds() - start, 1e-6));
    }
    free(values);
    return QD_OK;
}
