/* A calibration as a job. Rank 0 plans it from a rehearsal and lays the imatrix out, all ranks walk through
 * the stages (calibration_stage.c), and rank 0 adds the sensitivities and commits. */
#include "calibration.h"

#include "arithmetic.h"
#include "calibration_stage.h"
#include "checksum.h"
#include "decoder.h"

#include <stdlib.h>

enum { FORCED_TOKENS = 128 }; /* that an expert is sent if none chose it */

static qd_status write_sensitivities(qd_calibrator *c) {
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
static qd_status plan(qd_calibrator *c) {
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
static uint64_t fingerprint_of(const qd_calibrator *c) {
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

static qd_status open_output(qd_calibrator *c) {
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

static qd_status lay_out(qd_calibrator *c) {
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

static qd_status allocate(qd_calibrator *c) {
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

    c->probes = (qd_probes){.disturb = qd_round_probed_weights, .context = c};
    QD_TRY(qd_start_probes(&c->model, c->passages, &c->sent_sensitivities, &c->probes));
    return qd_walk_keep_probes(&c->walk, &c->probes);
}

static qd_status run(void *context) {
    qd_calibrator *c = context;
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
    qd_calibrator c = {
        .calibration = calibration, .result = result, .world = job->world, .model = {.job = *job}};
    c.walk = (qd_walk){
        .job = &c.model.job, .activity = "calibrating", .run_stage = qd_calibrate_stage, .context = &c};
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
