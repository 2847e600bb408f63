/* Each rank takes a run of the sequences through a layer of every model in turn. After the last, it scores
 * them against the reference's, and the ranks join their scores, which rank 0 sums up in the text's order. */
#include "evaluation.h"

#include "arithmetic.h"
#include "checksum.h"
#include "decoder.h"
#include "walk.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
    const qd_evaluation *asked;
    const qd_world *world;
    qd_evaluation_result result;
    size_t n_models;
    qd_shared_network *models;
    qd_sequences *sequences; /* for each model */
    qd_passages passages;
    qd_share own;
    uint64_t first_scored, n_scored, batch_rows; /* the first two within a sequence */
    qd_score *scores;                            /* for each model, sequence and token */
    qd_quality *qualities;
    qd_sensitivities costs;
    qd_probes probes;
    qd_walk walk;
    qd_output_file *file;
    qd_workspace workspace;
    qd_text ids, sent_costs;
} evaluator;

/* Of one model's sequences, only the rows that are scored. */
static qd_status find_ending(evaluator *e, const qd_sequences *sequences, size_t first, qd_rows like,
                             qd_ending *ending) {
    uint32_t stage = qd_last_stage(sequences->network);
    const qd_batch *batch = &ending->batch;
    qd_rows all;
    ending->batch = qd_batch_at(sequences, first, stage, &e->workspace);
    QD_TRY(qd_new_rows(batch, like, qd_head_of(batch->network)->view.n_cols, &ending->hidden));
    size_t mark = qd_mark_stack(batch);
    QD_TRY(qd_run_stage(batch, stage, qd_states_of(sequences, first, like.n_sequences), &all));
    for (uint64_t row = 0; row < qd_count_rows(like); row++)
        memcpy(qd_row(ending->hidden, row),
               qd_row(all, all.starts[row / e->n_scored] + e->first_scored + row % e->n_scored),
               all.n_cols * sizeof(float));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

static qd_status score_batch(evaluator *e, size_t first, size_t n) {
    qd_batch scratch = {.workspace = &e->workspace};
    uint64_t n_rows = n * e->n_scored, *starts;
    uint32_t *targets;
    qd_ending *endings;
    qd_score *scores;
    QD_SCRATCH(&scratch, starts, n + 1);
    QD_SCRATCH(&scratch, targets, n_rows);
    QD_SCRATCH(&scratch, endings, e->n_models);
    QD_SCRATCH(&scratch, scores, e->n_models * n_rows);
    for (size_t i = 0; i < n; i++) {
        starts[i + 1] = starts[i] + e->n_scored;
        memcpy(targets + starts[i],
               e->sequences->ids + (first + i) * e->passages.length + e->first_scored + 1,
               e->n_scored * sizeof *targets);
    }
    for (size_t m = 0; m < e->n_models; m++)
        QD_TRY(find_ending(e, &e->sequences[m], first, (qd_rows){.starts = starts, .n_sequences = n},
                           &endings[m]));
    QD_TRY(qd_score_endings(endings, e->n_models, targets, scores));
    for (size_t m = 0; m < e->n_models; m++)
        memcpy(e->scores + (m * e->passages.count + e->own.first + first) * e->n_scored, scores + m * n_rows,
               n_rows * sizeof *scores);
    qd_unwind_stack(&scratch, 0);
    return QD_OK;
}

static qd_status run_batches(evaluator *e, uint32_t stage) {
    size_t n_all = e->sequences->count, n_most = qd_max(e->batch_rows / e->passages.length, 1);
    bool is_last = stage == qd_last_stage(&e->models->network);
    for (size_t first = 0; first < n_all; first += n_most) {
        size_t n = qd_min(n_most, n_all - first);
        if (is_last) QD_TRY(score_batch(e, first, n));
        for (size_t m = 0; m < e->n_models && !is_last; m++) {
            qd_batch batch = qd_batch_at(&e->sequences[m], first, stage, &e->workspace);
            QD_TRY(qd_run_stage(&batch, stage, qd_states_of(&e->sequences[m], first, n), NULL));
        }
    }
    return e->probes.count ? qd_probes_run(&e->probes, stage, &e->workspace, e->batch_rows) : QD_OK;
}

static qd_status run_stage(void *context, uint32_t stage) {
    evaluator *e = context;
    for (size_t m = 0; m < e->n_models; m++) QD_TRY(qd_fetch_stage(&e->models[m], stage));
    return qd_agree(e->world, run_batches(e, stage));
}

/* A probe takes one role's weights from the first candidate. */
static qd_status borrow_weights(void *context, qd_sensitivity *sensitivity, const qd_operand *operand,
                                uint64_t first_row, uint64_t n_rows, float *values) {
    const evaluator *e = context;
    const qd_network *candidate = &e->models[1].network;
    const qd_operand *twin =
        qd_find_operand(operand->identity.has_layer ? candidate->inner : candidate->outer, operand->identity);
    (void)sensitivity;
    if (!twin && operand->identity.role == QD_ROLE_HEAD) twin = qd_head_of(candidate);
    if (!twin || memcmp(&twin->view, &operand->view, sizeof twin->view) != 0) return QD_OK;
    qd_weight_source source = qd_weights_of(&e->models[1]);
    return source.read(source.context, twin, first_row, n_rows, values);
}

static qd_status check_candidate(const evaluator *e, const qd_shared_network *candidate) {
    const qd_network *own = &candidate->network, *reference = &e->models->network;
    qd_extent head = qd_head_of(own)->view, wanted = qd_head_of(reference)->view;
    if (head.n_rows != wanted.n_rows || head.n_cols != wanted.n_cols || own->n_layers != reference->n_layers)
        return qd_fail("%s: it has %" PRIu32 " layers of width %" PRIu64 " and %" PRIu64
                       " tokens, and %s has %" PRIu32 " of %" PRIu64 " and %" PRIu64
                       "; give --against the checkpoint that it was made from",
                       candidate->job.source.path, own->n_layers, head.n_cols, head.n_rows,
                       e->asked->reference, reference->n_layers, wanted.n_cols, wanted.n_rows);
    return qd_check_length(candidate, e->passages.length);
}

/* On rank 0, which has the most sequences. */
static qd_status plan(evaluator *e) {
    const qd_shared_network *reference = e->models;
    const qd_operand *head = qd_head_of(&reference->network);
    if (e->asked->finds_costs)
        QD_TRY(qd_list_sensitivities(&reference->network, &reference->rehearsal, &e->costs));
    qd_text_append(&e->sent_costs, e->costs.items, e->costs.count * sizeof *e->costs.items);

    uint64_t length = e->passages.length, n_tokens = e->own.end * length;
    uint64_t n_probing = qd_ceil_div(e->costs.count, (uint64_t)e->world->size) * qd_probe_tokens(e->passages);
    uint64_t n_cols =
        qd_max(reference->rehearsal.most_cols, qd_scoring_cols(head) + (e->n_models + 1) * head->view.n_cols);
    qd_forward_figures *figures = &e->result.figures;
    *figures = (qd_forward_figures){
        .length = length, .n_sequences = e->passages.count, .n_stages = e->walk.n_stages};
    QD_TRY(qd_fit_batch(reference, 0, n_cols, qd_max(n_tokens, n_probing), false, figures));
    e->batch_rows = figures->batch_rows;
    figures->token_bytes +=
        (e->n_models * n_tokens + n_probing) * qd_state_width(&reference->network) * sizeof(float) +
        e->n_models * e->result.n_scored * sizeof *e->scores;
    if (!e->asked->is_dry_run) return QD_OK;
    double n_head = (double)qd_area(qd_whole(head->view)), n_layers = reference->rehearsal.n_products;
    double n_products =
        (double)e->n_models * (n_layers * (double)n_tokens + n_head * (double)(e->own.end * e->n_scored));
    return qd_project_seconds(
        reference, n_products + (n_layers / 2 + n_head) * (double)n_probing,
        qd_ceil_div(e->n_models * n_tokens + n_probing / 2, qd_max(e->batch_rows, length)),
        &figures->seconds);
}

static qd_status prepare(evaluator *e) {
    qd_privacy privacy = {0};
    for (size_t m = 0; m < e->n_models; m++) {
        QD_TRY(check_candidate(e, &e->models[m]));
        QD_TRY(qd_privacy_add_model(&privacy, &e->models[m].job.source));
    }
    QD_TRY(plan(e));
    qd_watch_close();
    if (!e->asked->open_output || e->asked->is_dry_run) return QD_OK;
    return e->asked->open_output(e->asked->context, privacy, &e->models->job.output);
}

static qd_status begin_output(evaluator *e) {
    qd_output *output = e->models->job.output;
    QD_TRY(qd_walk_find_checkpoint(&e->walk, e->asked->force));
    QD_TRY(qd_output_begin(output, QD_CREATE));
    return qd_output_create(output, NULL, QD_STORE_FILE, &e->file);
}

static qd_status allocate(evaluator *e) {
    QD_NEED(e->scores = calloc(e->n_models * e->result.n_scored, sizeof *e->scores));
    for (size_t m = 0; m < e->n_models; m++) {
        QD_TRY(qd_start_sequences(&e->models[m], e->passages, e->own, e->passages.length, &e->sequences[m]));
        QD_TRY(qd_walk_keep_sequences(&e->walk, &e->sequences[m], e->own.first, e->passages.count));
    }
    if (e->asked->finds_costs) {
        e->probes = (qd_probes){.disturb = borrow_weights, .context = e};
        QD_TRY(qd_start_probes(e->models, e->passages, &e->sent_costs, &e->probes));
        QD_TRY(qd_walk_keep_probes(&e->walk, &e->probes));
    }
    return e->models->job.output ? begin_output(e) : QD_OK;
}

static qd_status sum_up(evaluator *e) {
    QD_NEED(e->qualities = calloc(e->n_models, sizeof *e->qualities));
    for (size_t m = 0; m < e->n_models; m++) {
        qd_quality quality = e->qualities[m] =
            qd_sum_up(e->scores + m * e->result.n_scored, e->scores, e->passages.count, e->n_scored);
        if (!isfinite(quality.divergence.mean) || isnan(quality.perplexity.mean))
            return qd_fail("%s: its logits overflow or are NaN, so it is damaged; make it anew",
                           e->models[m].job.source.path);
    }
    e->result.qualities = e->qualities;
    e->result.costs = e->probes.all;
    e->result.n_costs = e->probes.n_all;
    e->result.figures.n_resumed = e->walk.n_resumed;
    return QD_OK;
}

static qd_status measure(evaluator *e) {
    uint64_t words[] = {e->result.text_checksum, e->passages.length, e->asked->finds_costs,
                        qd_checksum_of(QDIST_VERSION, sizeof QDIST_VERSION)};
    e->walk.fingerprint = qd_checksum_of(words, sizeof words);
    for (size_t m = 0; m < e->n_models; m++) {
        QD_TRY(qd_check_weights(&e->models[m]));
        e->walk.fingerprint = qd_scramble(e->walk.fingerprint) + e->models[m].fingerprint;
    }
    e->batch_rows = qd_largest(e->world, e->batch_rows);
    QD_TRY(qd_broadcast(e->world, &e->sent_costs));
    QD_TRY(qd_agree(e->world, allocate(e)));
    QD_TRY(qd_walk_run(&e->walk));
    qd_gather_probes(e->world, &e->probes);
    qd_combine(e->world, e->scores, e->n_models * e->result.n_scored * sizeof *e->scores, MPI_BYTE, MPI_BOR);
    QD_TRY(qd_confirm_inputs(e->models, e->n_models));
    return qd_agree(e->world, e->world->rank == 0 ? sum_up(e) : QD_OK);
}

static qd_status run(void *context) {
    evaluator *e = context;
    const qd_evaluation *asked = e->asked;
    bool is_root = e->world->rank == 0;
    for (size_t m = 0; m < e->n_models; m++)
        QD_TRY(qd_open_shared_network(&e->models[m], asked->inputs,
                                      m ? asked->candidates[m - 1] : asked->reference, m == 0));
    QD_TRY(qd_share_text(e->models, asked->inputs, &e->ids, &e->passages));
    e->own = qd_own_passages(e->world, e->passages);
    e->first_scored = asked->scores_all_tokens ? 0 : e->passages.length / 2;
    e->n_scored = e->passages.length - 1 - e->first_scored;
    e->walk.n_stages = qd_last_stage(&e->models->network) + 1;
    e->result = (qd_evaluation_result){.n_scored = e->n_scored * e->passages.count,
                                       .models = e->models,
                                       .n_models = e->n_models,
                                       .text_checksum = qd_checksum_of(e->ids.data, e->ids.length)};
    QD_TRY(qd_agree(e->world, is_root ? prepare(e) : QD_OK));
    if (!asked->is_dry_run) QD_TRY(measure(e));
    return qd_agree(e->world, is_root && asked->present
                                  ? asked->present(asked->context, &e->result, e->models->job.output, e->file)
                                  : QD_OK);
}

qd_status qd_job_evaluate(const qd_job *job, const qd_evaluation *evaluation) {
    evaluator e = {.asked = evaluation, .world = job->world, .n_models = 1 + evaluation->n_candidates};
    e.models = calloc(e.n_models, sizeof *e.models);
    e.sequences = calloc(e.n_models, sizeof *e.sequences);
    qd_status status = qd_agree(job->world, e.models && e.sequences ? QD_OK : qd_fail_memory());
    if (status == QD_OK && e.models && e.sequences) {
        for (size_t m = 0; m < e.n_models; m++) e.models[m].job = *job;
        e.walk =
            (qd_walk){.job = &e.models->job, .activity = "evaluating", .run_stage = run_stage, .context = &e};
        status = qd_walk_attempt(&e.walk, run, &e);
        qd_walk_free(&e.walk);
        for (size_t m = 0; m < e.n_models; m++) {
            qd_sequences_free(&e.sequences[m]);
            qd_shared_network_free(&e.models[m]);
        }
    }
    qd_probes_free(&e.probes);
    qd_workspace_free(&e.workspace);
    void *arrays[] = {e.models, e.sequences, e.scores, e.qualities, e.costs.items};
    for (size_t i = 0; i < QD_COUNT(arrays); i++) free(arrays[i]);
    qd_text_free(&e.ids);
    qd_text_free(&e.sent_costs);
    return status;
}
