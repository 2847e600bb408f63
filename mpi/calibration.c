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
#include "calibration.h"

#include "arithmetic.h"
#include "checksum.h"
#include "column_sums.h"
#include "decoder.h"
#include "hessians.h"
#include "rounding.h"
#include "stop.h"
#include "walk.h"

#include <stdlib.h>

enum { FORCED_TOKENS = 128 };

typedef struct {
    const qd_calibration *calibration;
    qd_calibration_result *result;
    const qd_world *world;
    qd_shared_network model;
    qd_passages passages;
    qd_imatrix_layout layout;
    qd_walk walk;
    qd_sequences sequences, forced;
    qd_probes probes;
    qd_sensitivities sensitivities;
    qd_hessians hessians;
    qd_workspace workspace;
    uint64_t batch_rows, widest_block;
    qd_text ids, file, sent_sensitivities, stage_sites;
    qd_statistics_file imatrix; /* its checksum is of this rank's part in the stage at hand */
    uint64_t finished_checksum; /* of all that the earlier stages wrote */

    /* Of the stage at hand. A site's words and sums start at the same index. */
    const qd_site *sites;
    size_t n_sites, next_site, first_site; /* the last on rank 0, among all stages' */
    uint64_t *starts, *words, *spare_words;
    float *sums;
    bool *is_unseen;
    bool has_agreed; /* on a failure */
} calibrator;

static qd_status add_squares(const calibrator *c, size_t index, qd_rows rows) {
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
    calibrator *c = context;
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
    const calibrator *c = context;
    for (size_t i = 0; i < c->n_sites && input->expert != QD_NO_EXPERT; i++)
        if (c->sites[i].expert == input->expert && c->sites[i].roles[0] == input->roles[0])
            QD_TRY(add_squares(c, i, input->rows));
    return QD_OK;
}

static qd_status run_batches(calibrator *c, uint32_t stage) {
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

static uint64_t tokens_at(const calibrator *c, size_t index) {
    return c->words[c->starts[index + 1] - 1];
}

static qd_status serve_unseen_experts(calibrator *c, uint32_t stage) {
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

static qd_status write_sums(calibrator *c, uint32_t stage) {
    QD_TRY(serve_unseen_experts(c, stage));
    for (size_t i = 0; i < c->n_sites; i++) {
        float *sums = c->sums + c->starts[i];
        uint64_t n_tokens = qd_read_sums(c->words + c->starts[i], c->sites[i].n_cols, sums);
        QD_TRY(qd_write_sums(&c->imatrix, &c->sites[i], sums, (float)n_tokens));
    }
    return QD_OK;
}

/* On rank 0. A checkpoint vouches only for its own bytes. */
static qd_status check_earlier_stages(const calibrator *c, uint32_t n_stages) {
    qd_statistics_file file = c->imatrix;
    for (size_t i = 0; i < c->layout.n_sites && c->layout.sites[i].stage < n_stages; i++) {
        QD_TRY(qd_check_stop());
        QD_TRY(qd_reread_site(&file, &c->layout.sites[i]));
    }
    return file.checksum == c->finished_checksum ? QD_OK : qd_walk_refuse_damaged(&c->walk);
}

/* A matrix's sensitivity is the divergence that this type causes, over its relative squared error. */
static qd_status round_weights(void *context, qd_sensitivity *sensitivity, const qd_operand *operand,
                               uint64_t first_row, uint64_t n_rows, float *values) {
    const calibrator *c = context;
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

static qd_status fetch_sites(calibrator *c, uint32_t stage) {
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

static qd_status run_stage(void *context, uint32_t stage) {
    calibrator *c = context;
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

static qd_status write_sensitivities(calibrator *c) {
    for (size_t i = 0; i < c->layout.places.count; i++) {
        const qd_sensitivity_place *place = &c->layout.places.items[i];
        float total = 0;
        for (const qd_sensitivity *s = c->probes.all; s < c->probes.all + c->probes.n_all; s++) {
            if (place->stage < s->first_stage || place->stage >= s->end_stage || !(s->error > 0)) continue;
            for (size_t j = 0; j < QD_MAX_FUSED_ROLES; j++)
                if (place->roles[j] == s->role && s->divergence > 0)
                    total += (float)(place->share * s->divergence * s->n_values / s->error / s->n_stages);
        }
        QD_TRY(qd_write_sensitivity(&c->imatrix, place->offset, total));
    }
    return qd_access_sync(c->walk.access);
}

/* On rank 0, which has the most sequences. */
static qd_status plan(calibrator *c) {
    const qd_rehearsal *rehearsal = &c->model.rehearsal;
    const qd_calibration *asked = c->calibration;
    double n_products = rehearsal->n_products;
    for (const qd_site *s = rehearsal->sites.items; s < rehearsal->sites.items + rehearsal->sites.count;
         s++) {
        if (!asked->makes_hessians || !s->has_hessian) continue;
        const double *values = qd_network_settings(&c->model.network)->values;
        c->widest_block = qd_max(c->widest_block, qd_widest_hessian_block(qd_set_cols(s)));
        n_products += (double)(s->n_sets * qd_hessian_values(qd_set_cols(s))) *
                      (s->expert == QD_NO_EXPERT ? 1 : values[QD_N_USED_EXPERTS] / values[QD_N_EXPERTS]);
    }
    if (asked->makes_sensitivities)
        QD_TRY(qd_list_sensitivities(&c->model.network, rehearsal, &c->sensitivities));

    qd_text_append(&c->sent_sensitivities, c->sensitivities.items,
                   c->sensitivities.count * sizeof(qd_sensitivity));

    uint64_t length = c->passages.length, n_tokens = qd_own_passages(c->world, c->passages).end * length;
    uint64_t n_probing =
        qd_ceil_div(c->sensitivities.count, (uint64_t)c->world->size) * qd_probe_tokens(c->passages);
    uint64_t fixed_bytes = qd_hessians_bytes(c->widest_block) +
                           rehearsal->most_site_cols * 2 * (sizeof *c->words + sizeof *c->sums);
    qd_forward_figures *figures = &c->result->figures;
    *figures = (qd_forward_figures){
        .length = length, .n_sequences = c->passages.count, .n_stages = c->walk.n_stages};
    QD_TRY(qd_fit_batch(&c->model, fixed_bytes, rehearsal->most_cols,
                        asked->makes_hessians ? n_tokens : qd_max(n_tokens, n_probing), asked->makes_hessians,
                        figures));
    c->batch_rows = figures->batch_rows;
    figures->token_bytes += (n_tokens + 2 * n_probing) * qd_state_width(&c->model.network) * sizeof(float);
    if (!asked->is_dry_run) return QD_OK;
    double n_head = (double)qd_area(qd_whole(qd_head_of(&c->model.network)->view));
    return qd_project_seconds(
        &c->model, n_products * (double)n_tokens + (rehearsal->n_products / 2 + n_head) * (double)n_probing,
        asked->makes_hessians + qd_ceil_div((asked->makes_hessians ? 0 : n_tokens) + n_probing / 2,
                                            qd_max(c->batch_rows, length)),
        &figures->seconds);
}

/* The text's name is in the header, so its length moves every tensor. */
static uint64_t fingerprint_of(const calibrator *c) {
    const qd_calibration *asked = c->calibration;
    uint64_t words[] = {c->model.fingerprint,
                        qd_checksum_of(c->ids.data, c->ids.length),
                        c->passages.length,
                        asked->makes_hessians,
                        asked->makes_sensitivities,
                        qd_checksum_of(QDIST_VERSION, sizeof QDIST_VERSION),
                        qd_checksum_of(asked->text_name, strlen(asked->text_name))};
    return qd_checksum_of(words, sizeof words);
}

static qd_status open_output(calibrator *c) {
    const qd_calibration *asked = c->calibration;
    qd_job *job = &c->model.job;
    QD_TRY(plan(c));
    qd_watch_close();
    return qd_output_open(&job->output, (qd_output_request){.path = asked->output,
                                                            .force = asked->force,
                                                            .resumes = asked->resumes,
                                                            .keeps_work = true,
                                                            .is_dry_run = asked->is_dry_run,
                                                            .input = &job->source});
}

static qd_status lay_out(calibrator *c) {
    const qd_calibration *asked = c->calibration;
    qd_output *output = c->model.job.output;
    c->result->fingerprint = c->walk.fingerprint;
    if (!asked->is_dry_run && asked->resumes && qd_output_exists(output)) {
        uint64_t found = 0;
        QD_TRY(asked->read_fingerprint(asked->output, &found));
        c->result->was_complete = found == c->walk.fingerprint;
        if (!c->result->was_complete && !asked->force)
            return qd_fail(
                "%s: it exists, and is of another model, text or options; use the same as then, or "
                "add --force to replace it",
                asked->output);
    }
    bool is_rehearsal = asked->is_dry_run || c->result->was_complete;
    if (!is_rehearsal) QD_TRY(qd_walk_find_checkpoint(&c->walk, asked->force));
    qd_output_mode mode = is_rehearsal ? QD_REHEARSE : c->walk.last.next_stage ? QD_CONTINUE : QD_CREATE;
    QD_TRY(qd_output_begin(output, mode));
    c->layout = (qd_imatrix_layout){.network = &c->model.network,
                                    .sites = c->model.rehearsal.sites.items,
                                    .n_sites = c->model.rehearsal.sites.count,
                                    .passages = c->passages,
                                    .text_name = asked->text_name,
                                    .fingerprint = c->walk.fingerprint,
                                    .has_hessians = asked->makes_hessians,
                                    .has_sensitivities = asked->makes_sensitivities,
                                    .is_rehearsal = is_rehearsal};
    QD_TRY(asked->lay_out(&c->layout, output));
    c->result->output_bytes = qd_output_bytes(output);
    QD_TRY(qd_output_reserve(output));
    if (mode == QD_CONTINUE) QD_TRY(qd_output_mend(output, &c->layout.model));
    qd_wire_store(&(qd_wire){.out = &c->file}, &qd_output_file_at(output, 0)->store);
    return QD_OK;
}

static qd_status allocate(calibrator *c) {
    const qd_network *network = &c->model.network;
    c->imatrix = (qd_statistics_file){.access = &c->walk.access,
                                      .store = qd_wire_store(&(qd_wire){.in = c->file.data}, NULL)};
    QD_TRY(qd_walk_keep(&c->walk, &c->finished_checksum, sizeof c->finished_checksum));
    qd_share own = qd_own_passages(c->world, c->passages);
    QD_TRY(qd_start_sequences(&c->model, c->passages, own, c->passages.length, &c->sequences));
    QD_TRY(qd_walk_keep_sequences(&c->walk, &c->sequences, own.first, c->passages.count));

    uint64_t n_experts = c->result->n_experts = qd_count_of(qd_network_settings(network), QD_N_EXPERTS);
    QD_NEED(c->result->expert_tokens = calloc(network->n_layers * n_experts + 1, sizeof(uint64_t)));
    QD_TRY(
        qd_walk_keep(&c->walk, c->result->expert_tokens, network->n_layers * n_experts * sizeof(uint64_t)));
    QD_NEED(c->is_unseen = calloc(n_experts + 1, sizeof *c->is_unseen));
    if (n_experts && c->world->rank == 0)
        QD_TRY(qd_start_sequences(&c->model, c->passages, (qd_share){0, 1},
                                  qd_min(FORCED_TOKENS, c->passages.length), &c->forced));

    /* Each site has a column at least. Pages that are never touched cost nothing. */
    uint64_t n_cols = c->model.rehearsal.most_site_cols;
    QD_NEED(c->starts = calloc(n_cols + 1, sizeof *c->starts));
    QD_NEED(c->words = calloc(3 * n_cols, sizeof *c->words));
    QD_NEED(c->spare_words = calloc(3 * n_cols, sizeof *c->spare_words));
    QD_NEED(c->sums = calloc(3 * n_cols, sizeof *c->sums));
    c->hessians = (qd_hessians){.world = c->world, .file = &c->imatrix};
    if (c->widest_block) QD_TRY(qd_hessians_open(&c->hessians, c->widest_block, n_cols));
    if (!c->calibration->makes_sensitivities) return QD_OK;

    c->probes = (qd_probes){.disturb = round_weights, .context = c};
    QD_TRY(qd_start_probes(&c->model, c->passages, &c->sent_sensitivities, &c->probes));
    return qd_walk_keep_probes(&c->walk, &c->probes);
}

static qd_status run(void *context) {
    calibrator *c = context;
    const qd_calibration *asked = c->calibration;
    const qd_world *world = c->world;
    bool is_root = world->rank == 0;
    QD_TRY(qd_open_shared_network(&c->model, asked->inputs, asked->model, true));
    QD_TRY(qd_share_text(&c->model, asked->inputs, &c->ids, &c->passages));
    c->walk.n_stages = qd_last_stage(&c->model.network) + 1;
    QD_TRY(qd_agree(world, is_root ? open_output(c) : QD_OK));
    if (!asked->is_dry_run) QD_TRY(qd_check_weights(&c->model));
    c->walk.fingerprint = fingerprint_of(c);
    QD_TRY(qd_agree(world, is_root ? lay_out(c) : QD_OK));
    if (asked->is_dry_run || qd_largest(world, c->result->was_complete)) return QD_OK;

    c->batch_rows = qd_largest(world, c->batch_rows);
    c->widest_block = qd_largest(world, c->widest_block);
    QD_TRY(qd_broadcast(world, &c->file));
    QD_TRY(qd_broadcast(world, &c->sent_sensitivities));
    QD_TRY(qd_agree(world, allocate(c)));
    QD_TRY(qd_walk_run(&c->walk));
    c->result->figures.n_resumed = c->walk.n_resumed;
    qd_gather_probes(world, &c->probes);
    QD_TRY(qd_agree(world, is_root ? write_sensitivities(c) : QD_OK));
    QD_TRY(qd_confirm_inputs(&c->model, 1));
    return qd_agree(world, is_root ? qd_output_commit(c->model.job.output) : QD_OK);
}

qd_status qd_job_calibrate(const qd_job *job, const qd_calibration *calibration,
                           qd_calibration_result *result) {
    calibrator c = {
        .calibration = calibration, .result = result, .world = job->world, .model = {.job = *job}};
    c.walk = (qd_walk){.job = &c.model.job, .activity = "calibrating", .run_stage = run_stage, .context = &c};
    qd_status status = qd_walk_attempt(&c.walk, run, &c);
    qd_walk_free(&c.walk);
    qd_probes_free(&c.probes);
    qd_sequences_free(&c.sequences);
    qd_sequences_free(&c.forced);
    qd_hessians_free(&c.hessians);
    qd_workspace_free(&c.workspace);
    qd_model_free(&c.layout.model);
    qd_shared_network_free(&c.model);
    void *arrays[] = {
        c.layout.places.items, c.sensitivities.items, c.starts, c.words, c.spare_words, c.sums, c.is_unseen};
    for (size_t i = 0; i < QD_COUNT(arrays); i++) free(arrays[i]);
    qd_text *texts[] = {&c.ids, &c.file, &c.sent_sensitivities, &c.stage_sites};
    for (size_t i = 0; i < QD_COUNT(texts); i++) qd_text_free(texts[i]);
    return status;
}
