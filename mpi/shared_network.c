#include "shared_network.h"

#include "arithmetic.h"
#include "at_tensor.h"
#include "checksum.h"
#include "decoder.h"
#include "inputs.h"
#include "values.h"
#include "visibility.h"

#include <inttypes.h>
#include <stdlib.h>

enum { PIECE_BYTES = 1 << 17 }; /* of weights, which are widened while they are in cache */

/* Beside the products: attention, norms and activations; and reading and widening a weight, in products. */
#define OTHER_WORK 1.15
#define PRODUCTS_A_READ 40.0

static qd_status open_model(qd_shared_network *shared, qd_forward_inputs inputs, const char *path,
                            bool is_reference) {
    qd_model *model = &shared->job.source;
    QD_TRY(inputs.open(inputs.context, path, is_reference, model, &shared->config));
    QD_TRY_IN(qd_network_open(&shared->network, shared->config.data, shared->config.length), "%s", path);
    QD_TRY(qd_check_length(shared, 1));
    QD_TRY_IN(qd_list_operands(model, shared->network.n_layers, &shared->lists), "%s", path);
    shared->network.outer = shared->lists[shared->network.n_layers];
    return qd_rehearse(&shared->network, shared->lists, &shared->rehearsal);
}

qd_status qd_open_shared_network(qd_shared_network *shared, qd_forward_inputs inputs, const char *path,
                                 bool is_reference) {
    const qd_world *world = shared->job.world;
    bool is_root = world->rank == 0;
    QD_TRY(qd_agree(world, is_root ? open_model(shared, inputs, path, is_reference) : QD_OK));
    QD_TRY(qd_broadcast(world, &shared->config));
    qd_rehearsal totals = shared->rehearsal;
    qd_broadcast_bytes(world, &totals, sizeof totals, 0);
    totals.sites = shared->rehearsal.sites;
    shared->rehearsal = totals;
    return qd_agree(world,
                    is_root ? QD_OK
                            : qd_network_open(&shared->network, shared->config.data, shared->config.length));
}

qd_status qd_check_length(const qd_shared_network *shared, uint64_t length) {
    if (shared->job.world->rank == 0)
        QD_TRY_IN(qd_check_decoder(&shared->network, length), "%s", shared->job.source.path);
    return QD_OK;
}

static qd_status read_text(qd_shared_network *shared, qd_forward_inputs inputs, qd_text *room,
                           qd_passages *passages) {
    QD_TRY(inputs.read_text(inputs.context, &shared->job.source, qd_network_settings(&shared->network),
                            passages));
    qd_text_append(room, passages->ids, passages->count * passages->length * sizeof *passages->ids);
    return qd_check_length(shared, passages->length);
}

qd_status qd_share_text(qd_shared_network *shared, qd_forward_inputs inputs, qd_text *room,
                        qd_passages *passages) {
    const qd_world *world = shared->job.world;
    QD_TRY(qd_agree(world, world->rank == 0 ? read_text(shared, inputs, room, passages) : QD_OK));
    QD_TRY(qd_broadcast(world, room));
    qd_broadcast_bytes(world, passages, sizeof *passages, 0);
    passages->ids = (const uint32_t *)room->data;
    return QD_OK;
}

static qd_status plan_checks(qd_job *job) {
    qd_model *model = &job->source;
    for (qd_tensor *tensor = model->tensors.items; tensor < model->tensors.items + model->tensors.count;
         tensor++) {
        if (!tensor->identity.is_known) continue;
        if (!tensor->checksums) QD_TRY(qd_choose_own_slice(tensor));
        QD_TRY(
            qd_plan_add_task(&job->plan, (qd_task){.action = QD_CHECK, .source = tensor}, job->memory_bytes));
    }
    QD_TRY(qd_plan_check_replaced(&job->plan, model, job->memory_bytes));
    QD_TRY(qd_plan_pooled_crcs(&job->plan, job->memory_bytes));
    return qd_plan_check_memory(&job->plan, job->memory_bytes);
}

static uint64_t fingerprint_of(const qd_shared_network *shared) {
    const qd_pass *pass = &shared->job.pass;
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    qd_checksum_add(&checksum, shared->config.data, shared->config.length);
    for (uint64_t i = 0; i < pass->n_slices; i++)
        qd_checksum_add(&checksum, &pass->results[i].fingerprint, sizeof pass->results[i].fingerprint);
    return qd_checksum_value(&checksum);
}

static qd_status share_operands(qd_shared_network *shared, uint32_t index, qd_text *bytes,
                                qd_operands *operands) {
    bool is_root = shared->job.world->rank == 0;
    bytes->length = 0;
    if (is_root) *operands = shared->lists[index];
    if (shared->job.world->size == 1) return QD_OK;
    if (is_root) qd_wire_operands(&(qd_wire){.out = bytes}, *operands);
    QD_TRY(qd_broadcast(shared->job.world, bytes));
    if (!is_root)
        *operands =
            qd_wire_operands(&(qd_wire){.in = bytes->data, .indexed = shared->indexed}, (qd_operands){0});
    return QD_OK;
}

static qd_status take_stores(qd_shared_network *shared) {
    const qd_text *stores = &shared->stores;
    for (qd_wire wire = {.in = stores->data, .carries_points = true};
         stores->length && wire.in < stores->data + stores->length;)
        QD_APPEND(shared->indexed, qd_wire_store(&wire, NULL));
    /* Reading ahead and bands share --memory with the activations. */
    return qd_access_open(&shared->access, shared->job.memory_bytes / 4, false, true);
}

static void announce_checking(void *context, const char *activity) {
    const qd_stage *stage = context;
    (void)activity;
    stage->whole.announce(stage->whole.context, "checking");
}

static qd_status read_all_weights(qd_shared_network *shared, uint64_t *fingerprint) {
    qd_job *job = &shared->job;
    qd_stage stage = {.whole = job->progress, .length = 1, .total_bytes = job->plan.input_bytes};
    job->progress =
        (qd_progress){.update = qd_stage_update, .context = &stage, .announce = announce_checking};
    qd_status status = qd_job_stream(job, &job->plan, 0, NULL);
    job->progress = stage.whole;
    QD_TRY(status);
    *fingerprint = qd_largest(job->world, job->world->rank == 0 ? fingerprint_of(shared) : 0);
    return QD_OK;
}

qd_status qd_confirm_inputs(qd_shared_network *models, size_t n_models) {
    qd_job *job = &models->job;
    qd_status status = qd_check_inputs(job);
    if (job->input_change == QD_UNCHANGED || job->input_change == QD_CHANGED) return status;
    for (qd_shared_network *model = models; model < models + n_models; model++) {
        uint64_t fingerprint;
        QD_TRY(read_all_weights(model, &fingerprint));
        if (fingerprint == model->fingerprint) continue;
        return qd_agree(job->world,
                        job->world->rank
                            ? QD_OK
                            : qd_fail("%s: it was rewritten during the run, so what was read is a mix of two "
                                      "checkpoints; run again once nothing writes to it",
                                      model->job.source.path));
    }
    job->input_change = QD_UNCHANGED;
    return QD_OK;
}

qd_status qd_check_weights(qd_shared_network *shared) {
    qd_job *job = &shared->job;
    const qd_world *world = job->world;
    QD_TRY(qd_agree(world, plan_checks(job)));
    QD_TRY(qd_check_same_files(job));
    QD_TRY(read_all_weights(shared, &shared->fingerprint));
    QD_TRY(qd_agree(world, qd_pass_record(&job->pass)));

    for (size_t i = 0; i < job->source.stores.count; i++)
        if (job->source.stores.items[i]->n_points)
            qd_wire_store(&(qd_wire){.out = &shared->stores, .carries_points = true},
                          job->source.stores.items[i]);
    QD_TRY(qd_broadcast(world, &shared->stores));
    QD_TRY(qd_agree(world, take_stores(shared)));
    return share_operands(shared, shared->network.n_layers, &shared->outer, &shared->network.outer);
}

qd_status qd_fetch_stage(qd_shared_network *shared, uint32_t stage) {
    shared->network.inner = (qd_operands){0};
    if (stage == 0 || stage == qd_last_stage(&shared->network)) return QD_OK;
    return share_operands(shared, stage - 1, &shared->inner, &shared->network.inner);
}

static qd_status read_weights(void *context, const qd_operand *operand, uint64_t first_row, uint64_t n_rows,
                              float *values) {
    const qd_shared_network *shared = context;
    const qd_array *array = &operand->values;
    uint64_t width = qd_value_bytes(array->dtype), first = first_row * operand->view.n_cols;
    uint64_t n_values = n_rows * operand->view.n_cols;
    qd_access_expect(shared->access, array, (first + n_values) * width);
    for (uint64_t done = 0, n; done < n_values; done += n) {
        char piece[PIECE_BYTES];
        bool is_direct = array->dtype == QD_F32;
        n = is_direct ? n_values : qd_min(n_values - done, sizeof piece / width);
        qd_status status = qd_access_read(shared->access, array, (first + done) * width, n * width,
                                          is_direct ? (void *)values : piece, NULL);
        QD_TRY(qd_at_tensor(status, operand->name));
        if (!is_direct) qd_widen_values(piece, array->dtype, n, values + done);
    }
    return QD_OK;
}

qd_weight_source qd_weights_of(qd_shared_network *shared) {
    return (qd_weight_source){.read = read_weights, .context = shared};
}

void qd_shared_network_free(qd_shared_network *shared) {
    qd_access_close(shared->access);
    qd_network_free(&shared->network);
    qd_job_free(&shared->job);
    free(shared->rehearsal.sites.items);
    free(shared->indexed.items);
    qd_text *texts[] = {&shared->config, &shared->stores, &shared->outer, &shared->inner};
    for (size_t i = 0; i < QD_COUNT(texts); i++) qd_text_free(texts[i]);
}

qd_share qd_own_passages(const qd_world *world, qd_passages passages) {
    return qd_team_share(&(qd_team){.index = (uint64_t)world->rank, .size = (uint64_t)world->size},
                         passages.count);
}

qd_status qd_start_sequences(qd_shared_network *shared, qd_passages passages, qd_share some, uint64_t length,
                             qd_sequences *sequences) {
    *sequences = (qd_sequences){.network = &shared->network, .weights = qd_weights_of(shared)};
    QD_TRY(qd_sequences_open(sequences, length, some.end - some.first));
    for (uint64_t i = some.first; i < some.end; i++)
        memcpy(sequences->ids + (i - some.first) * length, passages.ids + i * passages.length,
               length * sizeof *passages.ids);
    return QD_OK;
}

qd_status qd_start_probes(qd_shared_network *shared, qd_passages passages, const qd_text *all,
                          qd_probes *probes) {
    probes->all = (qd_sensitivity *)all->data;
    probes->n_all = all->length / sizeof *probes->all;
    probes->first = (size_t)shared->job.world->rank;
    probes->stride = (size_t)shared->job.world->size;
    probes->sequences = (qd_sequences){.network = &shared->network, .weights = qd_weights_of(shared)};
    return qd_probes_open(probes, passages);
}

qd_status qd_fit_batch(const qd_shared_network *shared, uint64_t fixed_bytes, uint64_t n_cols,
                       uint64_t n_rows, bool takes_all, qd_forward_figures *figures) {
    uint64_t memory_bytes = shared->job.memory_bytes, row_bytes = n_cols * sizeof(float);
    fixed_bytes += shared->rehearsal.most_panel_values * sizeof(float);
    if (fixed_bytes > memory_bytes)
        return qd_fail("%s: its forward pass needs more than --memory allows; use --memory %" PRIu64
                       "MiB or more",
                       shared->job.source.path, qd_ceil_div(fixed_bytes, QD_MIB));
    figures->batch_rows = qd_min(n_rows, (memory_bytes - fixed_bytes) / row_bytes);
    figures->buffer_bytes = fixed_bytes + figures->batch_rows * row_bytes;
    uint64_t n_held = takes_all ? n_rows : qd_max(figures->batch_rows, figures->length);
    figures->token_bytes = (n_held - figures->batch_rows) * row_bytes;
    return QD_OK;
}

qd_status qd_project_seconds(const qd_shared_network *shared, double n_products, uint64_t n_batches,
                             double *seconds) {
    double rate;
    QD_TRY(qd_measure_products(&rate));
    *seconds +=
        (n_products * OTHER_WORK + (double)(n_batches * shared->rehearsal.n_weights) * PRODUCTS_A_READ) /
        rate;
    return QD_OK;
}
