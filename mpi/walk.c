/* The checkpoints take the place of the output's journal:
 *
 *   0     a qd_checkpoint
 *   4096  two slots, each with all ranks' kept bytes at offsets that do not depend on the ranks
 *
 * The ranks fill and sync the slot that the header does not name, and only then does rank 0 rewrite the
 * header. So a kill at any moment leaves one whole checkpoint. */
#include "walk.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "inputs.h"
#include "stop.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MAGIC 0x6b6c61772d647100U
enum { HEADER_BYTES = 4096, WORK_PER_CHECKPOINT = 20 /* times what the last one took */ };

static qd_status keep(qd_walk *walk, void *bytes, uint64_t n_bytes, uint64_t offset_bytes, bool is_own) {
    QD_APPEND(walk->kept, (qd_kept_bytes){.bytes = bytes,
                                          .n_bytes = n_bytes,
                                          .offset_bytes = walk->slot_bytes + offset_bytes,
                                          .is_own = is_own});
    return QD_OK;
}

qd_status qd_walk_keep(qd_walk *walk, void *bytes, uint64_t n_bytes) {
    QD_TRY(keep(walk, bytes, n_bytes, 0, walk->job->world->rank == 0));
    walk->slot_bytes += n_bytes;
    return QD_OK;
}

qd_status qd_walk_keep_sequences(qd_walk *walk, const qd_sequences *sequences, uint64_t first,
                                 uint64_t n_all) {
    uint64_t n_bytes = qd_state_bytes(sequences);
    for (size_t i = 0; i < sequences->count; i++)
        QD_TRY(keep(walk, qd_states_of(sequences, i, 1).values, n_bytes, (first + i) * n_bytes, true));
    walk->slot_bytes += n_all * n_bytes;
    return QD_OK;
}

qd_status qd_walk_keep_probes(qd_walk *walk, const qd_probes *probes) {
    uint64_t n_bytes = probes->n_each * qd_state_bytes(&probes->sequences),
             pitch = n_bytes + sizeof *probes->all;
    QD_TRY(qd_walk_keep(walk, probes->sequences.states, n_bytes));
    for (size_t i = 0, index = probes->first; i < probes->count; i++, index += probes->stride) {
        float *states = qd_states_of(&probes->sequences, (1 + i) * probes->n_each, 1).values;
        QD_TRY(keep(walk, states, n_bytes, index * pitch, true));
        QD_TRY(keep(walk, &probes->all[index], sizeof *probes->all, index * pitch + n_bytes, true));
    }
    walk->slot_bytes += probes->n_all * pitch;
    return QD_OK;
}

void qd_gather_probes(const qd_world *world, const qd_probes *probes) {
    for (size_t i = 0; i < probes->n_all; i++)
        if (i % probes->stride != probes->first) memset(&probes->all[i], 0, sizeof *probes->all);
    qd_combine(world, probes->all, probes->n_all * sizeof *probes->all, MPI_BYTE, MPI_BOR);
}

static qd_status refuse_checkpoint(const qd_walk *walk, const char *cause) {
    const qd_output *output = walk->job->output;
    return qd_fail("%s: cannot resume the work in %s: %s", qd_output_path(output), qd_output_staging(output),
                   cause);
}

qd_status qd_walk_refuse_damaged(const qd_walk *walk) {
    return refuse_checkpoint(walk, "it is damaged; remove that folder");
}

qd_status qd_walk_find_checkpoint(qd_walk *walk, bool force) {
    qd_output *output = walk->job->output;
    const char *path = qd_output_journal(output), *label = qd_output_staging(output);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0) return qd_fail_errno("%s: cannot write there", label);
    qd_checkpoint found = {0};
    qd_status status =
        pread(fd, &found, sizeof found, 0) < 0 ? qd_fail_errno("%s: cannot read it", label) : QD_OK;
    bool is_ours = found.magic == MAGIC && found.fingerprint == walk->fingerprint && found.slot < 2 &&
                   found.next_stage < walk->n_stages && qd_output_was_begun(output);
    if (status == QD_OK && found.magic && !is_ours && !force)
        status =
            refuse_checkpoint(walk, "it is of another model, text or options; use the same as then, or add "
                                    "--force to drop that work and start afresh");
    if (status == QD_OK && !is_ours && ftruncate(fd, 0) != 0)
        status = qd_fail_errno("%s: cannot write there", label);
    QD_TRY(qd_sync_and_close(fd, status, label));
    if (is_ours) walk->last = found;
    walk->n_resumed = (uint32_t)walk->last.next_stage;
    qd_output_keep(output, is_ours);
    return QD_OK;
}

/* Collective. Saves or loads a slot, and gives the checksum of all ranks' bytes. */
static qd_status move_slot(const qd_walk *walk, const qd_store *store, uint64_t slot, bool saves,
                           uint64_t *sum) {
    qd_array array = {.dtype = QD_U8, .store = store, .offset_bytes = HEADER_BYTES + slot * walk->slot_bytes};
    qd_status status = QD_OK;
    *sum = 0;
    for (const qd_kept_bytes *k = walk->kept.items;
         status == QD_OK && k < walk->kept.items + walk->kept.count; k++) {
        if (!saves) status = qd_access_read_back(walk->access, &array, k->offset_bytes, k->n_bytes, k->bytes);
        if (!k->is_own) continue;
        if (saves) status = qd_access_write(walk->access, &array, k->offset_bytes, k->n_bytes, k->bytes);
        *sum += qd_scramble(qd_checksum_of(k->bytes, k->n_bytes) + k->offset_bytes);
    }
    qd_combine(walk->job->world, sum, 1, MPI_UINT64_T, MPI_SUM);
    return qd_agree(walk->job->world, status == QD_OK ? qd_access_sync(walk->access) : status);
}

static qd_status write_header(qd_walk *walk, const qd_store *store) {
    QD_TRY(qd_access_write(walk->access, &(qd_array){.dtype = QD_U8, .store = store}, 0, sizeof walk->last,
                           &walk->last));
    qd_output_keep(walk->job->output, true);
    qd_note_progress();
    return qd_access_sync(walk->access);
}

static qd_status save(qd_walk *walk, const qd_store *store, uint32_t next_stage) {
    qd_checkpoint next = {
        .magic = MAGIC, .fingerprint = walk->fingerprint, .next_stage = next_stage, .slot = !walk->last.slot};
    QD_TRY(move_slot(walk, store, next.slot, true, &next.checksum));
    walk->last = next;
    return qd_agree(walk->job->world, walk->job->output ? write_header(walk, store) : QD_OK);
}

static qd_status load(qd_walk *walk, const qd_store *store) {
    uint64_t checksum;
    QD_TRY(move_slot(walk, store, walk->last.slot, false, &checksum));
    bool is_damaged = walk->job->output && checksum != walk->last.checksum;
    return qd_agree(walk->job->world, is_damaged ? qd_walk_refuse_damaged(walk) : QD_OK);
}

/* `store` is NULL if there are no checkpoints. */
static qd_status run_stages(qd_walk *walk, const qd_store *store) {
    const qd_world *world = walk->job->world;
    qd_progress progress = walk->job->progress;
    uint32_t first = walk->n_resumed;
    uint64_t total_bytes = walk->job->plan.input_bytes / walk->n_stages * (walk->n_stages - first);
    double due_seconds = 0;
    progress.announce(progress.context, walk->activity);
    if (world->rank == 0) progress.update(progress.context, 0, total_bytes);
    for (uint32_t stage = first; stage < walk->n_stages; stage++) {
        QD_TRY(walk->run_stage(walk->context, stage));
        if (world->rank == 0)
            progress.update(progress.context, (double)(stage + 1 - first) / (walk->n_stages - first),
                            total_bytes);
        double now = qd_now_seconds();
        bool is_between_layers = store && stage > 0 && stage + 1 < walk->n_stages;
        if (!is_between_layers || !qd_largest(world, now >= due_seconds || qd_check_stop() != QD_OK))
            continue;
        QD_TRY(save(walk, store, stage + 1));
        due_seconds = now + (qd_now_seconds() - now) * WORK_PER_CHECKPOINT;
        /* A rank without sequences reads no weights, so only here does it heed a stop. */
        QD_TRY(qd_agree(world, qd_check_stop()));
    }
    return qd_agree(world, qd_access_sync(walk->access));
}

static qd_status run(qd_walk *walk, qd_text *paths, int *writers_fd) {
    const qd_job *job = walk->job;
    QD_TRY(
        qd_agree(job->world, qd_access_open(&walk->access, job->memory_bytes, false, job->world->size == 1)));
    if (job->output)
        qd_wire_store(&(qd_wire){.out = paths}, &(qd_store){.path = qd_output_journal(job->output),
                                                            .label = qd_output_staging(job->output)});
    QD_TRY(qd_broadcast(job->world, paths));
    if (paths->length == 0) return run_stages(walk, NULL);

    const qd_store *store = qd_wire_store(&(qd_wire){.in = paths->data}, NULL);
    *writers_fd = qd_output_join_writers(store->label);
    qd_broadcast_bytes(job->world, &walk->last, sizeof walk->last, 0);
    walk->n_resumed = (uint32_t)walk->last.next_stage;
    if (walk->n_resumed) QD_TRY(load(walk, store));
    return run_stages(walk, store);
}

qd_status qd_walk_run(qd_walk *walk) {
    qd_text paths = {0};
    int writers_fd = -1;
    qd_status status = run(walk, &paths, &writers_fd);
    if (writers_fd >= 0) close(writers_fd);
    qd_text_free(&paths);
    return status;
}

void qd_walk_free(qd_walk *walk) {
    qd_access_close(walk->access);
    free(walk->kept.items);
}

qd_status qd_walk_attempt(qd_walk *walk, qd_status (*attempt)(void *context), void *context) {
    qd_job *job = walk->job;
    unsigned long n_failures = qd_count_system_failures();
    qd_watch_start();
    qd_status status = attempt(context);
    bool blames_system =
        status == QD_FAILED && qd_largest(job->world, qd_count_system_failures() > n_failures);
    if (status == QD_FAILED) qd_blame_changed_inputs(job);
    qd_watch_stop();
    if (!job->output) return status;

    /* A fault in the input would come again. An earlier run's work is never this one's to throw away. */
    bool is_useless =
        status == QD_FAILED && !blames_system && walk->last.next_stage > 0 && walk->n_resumed == 0;
    if (status == QD_OK || is_useless || (job->input_change && walk->last.next_stage > walk->n_resumed))
        qd_output_keep(job->output, false);
    if (qd_output_is_kept(job->output) && (status == QD_STOPPED || blames_system))
        qd_set_message(
            "%s. The finished layers are kept in %s: run the same command with --resume to continue, or "
            "remove that folder",
            qd_message(), qd_output_staging(job->output));
    else if (status == QD_STOPPED)
        qd_set_message("%s, before a layer was finished; run the same command again, with more time or ranks",
                       qd_message());
    return status;
}
