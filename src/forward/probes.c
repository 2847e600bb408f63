#include "probes.h"

#include "arithmetic.h"
#include "divergence.h"

#include <stdlib.h>

/* A probe runs through all later layers, so their number must not grow with the depth. All probes see the
 * same tokens, so few suffice to rank them. They take this share of a text, and so about as long as the text
 * itself. */
enum { MOST_GROUPS = 24, TEXT_SHARE = 64, PROBE_LENGTH = 64, LEAST_SEQUENCES = 2, MOST_SEQUENCES = 4 };

struct qd_disturbance {
    const qd_probes *probes;
    qd_sensitivity *sensitivity;
};

static qd_status add_role(qd_sensitivities *list, unsigned role, uint32_t first_stage, uint32_t end_stage) {
    if (role == QD_ROLE_ROUTER || role == QD_ROLE_SHARED_ROUTER || role == QD_ROLE_HEAD) return QD_OK;
    for (size_t i = list->count; i-- > 0 && list->items[i].first_stage == first_stage;) {
        qd_sensitivity *known = &list->items[i];
        if (known->role != role) continue;
        known->n_stages++;
        return QD_OK;
    }
    QD_APPEND(*list, (qd_sensitivity){
                         .role = role, .first_stage = first_stage, .end_stage = end_stage, .n_stages = 1});
    return QD_OK;
}

qd_status qd_list_sensitivities(const qd_network *network, const qd_rehearsal *rehearsal,
                                qd_sensitivities *list) {
    uint32_t last = qd_last_stage(network), group = (uint32_t)qd_ceil_div(network->n_layers, MOST_GROUPS);
    uint32_t seen_at[QD_N_ROLES] = {0};
    QD_APPEND(*list, (qd_sensitivity){.role = QD_ROLE_EMBEDDING, .end_stage = 1, .n_stages = 1});
    for (size_t i = 0; i < rehearsal->sites.count; i++) {
        const qd_site *site = &rehearsal->sites.items[i];
        if (site->stage == 0 || site->stage == last) continue;
        uint32_t first = 1 + (site->stage - 1) / group * group;
        for (const unsigned *role = site->roles; role < site->roles + QD_MAX_READERS && *role; role++) {
            if (seen_at[*role] != site->stage)
                QD_TRY(add_role(list, *role, first, (uint32_t)qd_min(first + group, last)));
            seen_at[*role] = site->stage;
        }
    }
    if (qd_head_of(network)->identity.role == QD_ROLE_HEAD)
        QD_APPEND(*list,
                  (qd_sensitivity){
                      .role = QD_ROLE_HEAD, .first_stage = last, .end_stage = last + 1, .n_stages = 1});
    return QD_OK;
}

static uint64_t count_sequences(qd_passages passages) {
    uint64_t n_wanted = passages.count * passages.length / TEXT_SHARE / PROBE_LENGTH;
    return qd_min(qd_min(qd_max(n_wanted, LEAST_SEQUENCES), MOST_SEQUENCES), passages.count);
}

uint64_t qd_probe_tokens(qd_passages passages) {
    uint64_t n = count_sequences(passages), length = passages.count * passages.length / TEXT_SHARE / n;
    return n * qd_min(qd_min(qd_max(length, PROBE_LENGTH), 2 * (uint64_t)PROBE_LENGTH), passages.length);
}

qd_status qd_probes_open(qd_probes *probes, qd_passages passages) {
    probes->count =
        probes->first < probes->n_all ? qd_ceil_div(probes->n_all - probes->first, probes->stride) : 0;
    probes->n_each = count_sequences(passages);
    qd_sequences *sequences = &probes->sequences;
    QD_TRY(qd_sequences_open(sequences, qd_probe_tokens(passages) / probes->n_each,
                             (1 + probes->count) * probes->n_each));
    sequences->n_joined = probes->n_each;
    for (size_t i = 0; i < sequences->count; i++) {
        uint64_t passage = (2 * (i % probes->n_each) + 1) * passages.count / (2 * probes->n_each);
        memcpy(sequences->ids + i * sequences->length, passages.ids + passage * passages.length,
               sequences->length * sizeof *sequences->ids);
    }
    QD_NEED(probes->disturbances = calloc(probes->count + 1, sizeof *probes->disturbances));
    for (size_t i = 0; i < probes->count; i++)
        probes->disturbances[i] = (struct qd_disturbance){
            .probes = probes, .sensitivity = &probes->all[probes->first + i * probes->stride]};
    return QD_OK;
}

void qd_probes_free(qd_probes *probes) {
    qd_sequences_free(&probes->sequences);
    free(probes->disturbances);
}

static qd_status read_disturbed(void *context, const qd_operand *operand, uint64_t first_row, uint64_t n_rows,
                                float *values) {
    const struct qd_disturbance *d = context;
    qd_weight_source plain = d->probes->sequences.weights;
    QD_TRY(plain.read(plain.context, operand, first_row, n_rows, values));
    if (!qd_is_weight_of(operand->identity, (qd_role)d->sensitivity->role)) return QD_OK;
    return d->probes->disturb(d->probes->context, d->sensitivity, operand, first_row, n_rows, values);
}

static qd_weight_source disturbed_weights(const qd_probes *probes, size_t index) {
    return (qd_weight_source){.read = read_disturbed, .context = &probes->disturbances[index]};
}

static qd_status score(const qd_probes *probes, qd_workspace *workspace) {
    const qd_sequences *sequences = &probes->sequences;
    uint32_t stage = qd_last_stage(sequences->network);
    uint64_t n_rows = probes->n_each * sequences->length;
    qd_batch batch = qd_batch_at(sequences, 0, stage, workspace);
    qd_rows hidden;
    qd_ending *endings;
    qd_score *scores;
    QD_SCRATCH(&batch, endings, 1 + probes->count);
    QD_SCRATCH(&batch, scores, (1 + probes->count) * n_rows);
    QD_TRY(qd_run_stage(&batch, stage, qd_states_of(sequences, 0, sequences->count), &hidden));
    hidden.n_sequences = probes->n_each;
    for (size_t i = 0; i <= probes->count; i++, hidden.values = qd_row(hidden, n_rows)) {
        endings[i] = (qd_ending){.batch = batch, .hidden = hidden};
        if (i > 0 &&
            probes->disturbances[i - 1].sensitivity->role == qd_head_of(batch.network)->identity.role)
            endings[i].batch.weights = disturbed_weights(probes, i - 1);
    }
    QD_TRY(qd_score_endings(endings, 1 + probes->count, NULL, scores));
    for (uint64_t i = 0; i < probes->count * n_rows; i++)
        probes->disturbances[i / n_rows].sensitivity->divergence +=
            scores[n_rows + i].divergence / (double)n_rows;
    return QD_OK;
}

qd_status qd_probes_run(const qd_probes *probes, uint32_t stage, qd_workspace *workspace,
                        uint64_t batch_rows) {
    const qd_sequences *sequences = &probes->sequences;
    size_t n_each = probes->n_each, n_plain = n_each;
    bool is_last = stage == qd_last_stage(sequences->network);
    for (size_t i = 0; i < probes->count; i++) {
        const qd_sensitivity *sensitivity = probes->disturbances[i].sensitivity;
        qd_rows states = qd_states_of(sequences, (1 + i) * n_each, n_each);
        if (sensitivity->first_stage == stage)
            memcpy(states.values, sequences->states, n_each * qd_state_bytes(sequences));
        if (sensitivity->end_stage <= stage) n_plain += n_each;
        if (is_last || stage < sensitivity->first_stage || stage >= sensitivity->end_stage) continue;
        qd_batch batch = qd_batch_at(sequences, (1 + i) * n_each, stage, workspace);
        batch.weights = disturbed_weights(probes, i);
        QD_TRY(qd_run_stage(&batch, stage, states, NULL));
    }
    for (size_t first = 0, n; !is_last && first < n_plain; first += n) {
        n = qd_min(qd_max(batch_rows / sequences->length / n_each, 1) * n_each, n_plain - first);
        qd_batch batch = qd_batch_at(sequences, first, stage, workspace);
        QD_TRY(qd_run_stage(&batch, stage, qd_states_of(sequences, first, n), NULL));
    }
    if (!is_last || probes->count == 0) return QD_OK;
    qd_batch batch = {.workspace = workspace};
    size_t mark = qd_mark_stack(&batch);
    qd_status status = score(probes, workspace);
    qd_unwind_stack(&batch, mark);
    return status;
}
