/* Each rank takes a run of the sequences through every layer, and reads all of a layer's weights, a panel at
 * a time. Meanwhile it sums the squares of each input's columns. At the layer's end the ranks add their sums,
 * and rank 0 writes them.
 *
 * Hessians need each input's sums at once, and so all of a rank's sequences in one batch. The ranks then meet
 * at every input. Each meeting opens with an agreement, which a rank that has failed joins from the layer's
 * end.
 *
 * An expert that no token chose would be left without sums. So rank 0 runs the layer again for the start of
 * its first sequence, and sends those tokens to every such expert. */
#include "calibration_stage.h"

#include "arithmetic.h"
#include "column_sums.h"
#include "rounding.h"
#include "stop.h"

static qd_status add_squares(const qd_calibrator *c, size_t index, qd_rows rows) {
    if (qd_add_squares(rows, c->words + c->starts[index])) return QD_OK;
    qd_identity identity = {.role = (qd_role)c->sites[index].roles[0],
                            .parameter = QD_PARAMETER_WEIGHT,
                            .has_layer = true,
                            .layer = c->sites[index].stage - 1,
                            .expert = c->sites[index].expert == QD_NO_EXPERT ? 0 : c->sites[index].expert};
    const qd_operand *reader = qd_find_operand(c->model.network.inner, identity);
    return qd_fail(
        "%s: tensor '%s': its inputs overflow or are NaN; a weight before it is damaged, so calibrate "
        "an earlier checkpoint",
        c->calibration->model, (reader ? reader : qd_head_of(&c->model.network))->name);
}

static qd_status observe(void *context, const qd_input *input) {
    qd_calibrator *c = context;
    size_t index = c->next_site++;
    const qd_site *site = &c->sites[index];
    QD_TRY(add_squares(c, index, input->rows));
    if (!site->factor_offset) return QD_OK;

    qd_status status = qd_agree(c->world, QD_OK);
    c->has_agreed = status != QD_OK;
    QD_TRY(status);
    float *sums = c->sums + c->starts[index];
    memcpy(c->spare_words, c->words + c->starts[index], qd_sum_words(site->n_cols) * sizeof *c->words);
    qd_combine(c->world, c->spare_words, qd_sum_words(site->n_cols), MPI_UINT64_T, MPI_SUM);
    return qd_make_hessian(&c->hessians, site, input->rows, sums,
                           qd_read_sums(c->spare_words, site->n_cols, sums));
}

static qd_status observe_forced(void *context, const qd_input *input) {
    const qd_calibrator *c = context;
    for (size_t i = 0; i < c->n_sites && input->expert != QD_NO_EXPERT; i++)
        if (c->sites[i].expert == input->expert && c->sites[i].roles[0] == input->roles[0])
            QD_TRY(add_squares(c, i, input->rows));
    return QD_OK;
}

static qd_status run_batches(qd_calibrator *c, uint32_t stage) {
    size_t first = 0, n_all = c->sequences.count;
    size_t n_most = c->calibration->makes_hessians ? n_all : qd_max(c->batch_rows / c->passages.length, 1);
    /* A rank without sequences still meets the others. */
    do {
        size_t n = qd_min(n_most, n_all - first);
        qd_batch batch = qd_batch_at(&c->sequences, first, stage, &c->workspace);
        batch.observer = (qd_observer){.observe = observe, .context = c};
        c->next_site = 0;
        QD_TRY(qd_run_stage(&batch, stage, qd_states_of(&c->sequences, first, n), &(qd_rows){0}));
        qd_unwind_stack(&batch, 0);
        first += n;
    } while (first < n_all);
    return qd_finish_hessians(&c->hessians);
}

static uint64_t tokens_at(const qd_calibrator *c, size_t index) {
    return c->words[c->starts[index + 1] - 1];
}

static qd_status serve_unseen_experts(qd_calibrator *c, uint32_t stage) {
    bool has_unseen = false;
    for (size_t i = 0; i < c->n_sites; i++) {
        uint32_t expert = c->sites[i].expert;
        if (expert == QD_NO_EXPERT) continue;
        c->result->expert_tokens[(stage - 1) * c->result->n_experts + expert] = tokens_at(c, i);
        has_unseen |= c->is_unseen[expert] = tokens_at(c, i) == 0;
    }
    if (!has_unseen) return QD_OK;
    qd_batch batch = qd_batch_at(&c->forced, 0, stage, &c->workspace);
    batch.observer = (qd_observer){.observe = observe_forced, .context = c};
    batch.forced_experts = c->is_unseen;
    return qd_run_stage(&batch, stage, qd_states_of(&c->forced, 0, 1), NULL);
}

static qd_status write_sums(qd_calibrator *c, uint32_t stage) {
    QD_TRY(serve_unseen_experts(c, stage));
    for (size_t i = 0; i < c->n_sites; i++) {
        float *sums = c->sums + c->starts[i];
        uint64_t n_tokens = qd_read_sums(c->words + c->starts[i], c->sites[i].n_cols, sums);
        QD_TRY(qd_write_sums(&c->imatrix, &c->sites[i], sums, (float)n_tokens));
    }
    return QD_OK;
}

/* On rank 0. A checkpoint vouches only for its own bytes. */
static qd_status check_earlier_stages(const qd_calibrator *c, uint32_t n_stages) {
    qd_statistics_file file = c->imatrix;
    for (size_t i = 0; i < c->layout.n_sites && c->layout.sites[i].stage < n_stages; i++) {
        QD_TRY(qd_check_stop());
        QD_TRY(qd_reread_site(&file, &c->layout.sites[i]));
    }
    return file.checksum == c->finished_checksum ? QD_OK : qd_walk_refuse_damaged(&c->walk);
}

/* A matrix's sensitivity is the divergence that this type causes, over its relative squared error. */
qd_status qd_round_probed_weights(void *context, qd_sensitivity *sensitivity, const qd_operand *operand,
                                  uint64_t first_row, uint64_t n_rows, float *values) {
    const qd_calibrator *c = context;
    qd_identity identity = operand->identity;
    unsigned role = identity.has_layer ? identity.role : QD_ROLE_HEAD;
    const float *sums = NULL;
    (void)first_row;
    for (size_t i = 0; i < c->n_sites; i++)
        if (c->sites[i].expert == (identity.has_expert ? identity.expert : QD_NO_EXPERT) &&
            !c->sites[i].part && c->sites[i].n_cols == operand->view.n_cols &&
            qd_site_has_role(&c->sites[i], role))
            sums = c->sums + c->starts[i];
    qd_extent extent = {n_rows, operand->view.n_cols};
    qd_error_sums error = {0};
    QD_TRY_IN(qd_round_rows(&qd_spec_q3_k, extent, sums, values, &error), "%s: tensor '%s'",
              c->calibration->model, operand->name);
    if (error.source > 0)
        sensitivity->error += error.difference / error.source * (double)qd_area(qd_whole(extent));
    sensitivity->n_values += (double)qd_area(qd_whole(extent));
    return QD_OK;
}

static qd_status fetch_sites(qd_calibrator *c, uint32_t stage) {
    const qd_site *all = c->layout.sites;
    c->stage_sites.length = 0;
    for (; c->first_site < c->layout.n_sites && all[c->first_site].stage <= stage; c->first_site++)
        if (all[c->first_site].stage == stage)
            qd_text_append(&c->stage_sites, &all[c->first_site], sizeof *all);
    QD_TRY(qd_broadcast(c->world, &c->stage_sites));
    c->sites = (const qd_site *)c->stage_sites.data;
    c->n_sites = c->stage_sites.length / sizeof *all;
    for (size_t i = 0; i < c->n_sites; i++)
        c->starts[i + 1] = c->starts[i] + qd_sum_words(c->sites[i].n_cols);
    memset(c->words, 0, c->starts[c->n_sites] * sizeof *c->words);
    return QD_OK;
}

qd_status qd_calibrate_stage(void *context, uint32_t stage) {
    qd_calibrator *c = context;
    bool is_root = c->world->rank == 0;
    if (stage == c->walk.n_resumed)
        QD_TRY(qd_agree(c->world, is_root ? check_earlier_stages(c, stage) : QD_OK));
    QD_TRY(qd_fetch_stage(&c->model, stage));
    QD_TRY(fetch_sites(c, stage));
    if (c->forced.count) memcpy(c->forced.states, c->sequences.states, qd_state_bytes(&c->forced));
    qd_status status = run_batches(c, stage);
    QD_TRY(c->has_agreed ? status : qd_agree(c->world, status));

    qd_combine(c->world, c->words, c->starts[c->n_sites], MPI_UINT64_T, MPI_SUM);
    for (size_t i = 0; i < c->n_sites; i++)
        qd_read_sums(c->words + c->starts[i], c->sites[i].n_cols, c->sums + c->starts[i]);
    /* Before the unseen experts have sums, which rank 0 alone would know. */
    if (c->probes.count) status = qd_probes_run(&c->probes, stage, &c->workspace, c->batch_rows);
    QD_TRY(qd_agree(c->world, status == QD_OK && is_root ? write_sums(c, stage) : status));
    qd_combine(c->world, &c->imatrix.checksum, 1, MPI_UINT64_T, MPI_SUM);
    c->finished_checksum += c->imatrix.checksum;
    c->imatrix.checksum = 0;
    return QD_OK;
}
