#include "archive_index.h"

#include "arithmetic.h"
#include "checksum.h"
#include "manifest.h"
#include "names.h"
#include "stop.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MANIFEST = 1, CHECKSUMS, FIRST_FILE };
enum { FRAME_BUFFER_BYTES = 1 << 16, MAX_HOLES_IN_TURN = 16 };

typedef struct {
    const qd_store *store;
    qd_member checksums;
    qd_checksums_tail tail;
} archive_state;

bool qd_is_archive(const unsigned char *head, size_t n_bytes) {
    size_t ustar = QD_USER_BLOCK_BYTES - QD_TAR_BLOCK_BYTES;
    if (n_bytes < 2 * QD_TAR_BLOCK_BYTES) return false;
    bool is_tar = qd_is_tar(head, n_bytes);
    bool has_comment = memmem(head + QD_TAR_BLOCK_BYTES, 64, " comment=qdist archive", 22) != NULL;
    bool has_weights = n_bytes >= QD_USER_BLOCK_BYTES &&
                       memcmp(head + ustar, QD_WEIGHTS_MEMBER, sizeof QD_WEIGHTS_MEMBER) == 0;
    /* Damage to one sign is then reported as damage, and one alone may be another format's data. */
    return is_tar + has_comment + has_weights >= 2;
}

uint64_t qd_archive_checksums_bytes(const qd_model *model) {
    uint64_t n_slices = 0;
    for (size_t i = 0; i < model->tensors.count; i++)
        if (model->tensors.items[i].tied_to == QD_UNTIED)
            n_slices += qd_tensor_slices(&model->tensors.items[i]);
    return n_slices * sizeof(qd_slice_checksums) + model->files.count * sizeof(uint64_t) +
           sizeof(qd_checksums_tail);
}

static qd_status check_members(const qd_members *members, const qd_store *store, qd_status listed) {
    static const char *const names[] = {QD_WEIGHTS_MEMBER, QD_MANIFEST_MEMBER, QD_CHECKSUMS_MEMBER};
    for (size_t i = 0; i < members->count; i++) {
        qd_member member = members->items[i];
        if (!qd_within(member.offset_bytes, member.size_bytes, store->size_bytes))
            return qd_fail("truncated inside '%s'; copy it again or make it anew", member.name);
    }
    if (members->count == MANIFEST)
        return qd_fail("its manifest is missing. Unless it was truncated or damaged, it is of format version "
                       "1 and was opened with h5py's \"r+\", which cuts that off; make it anew");
    if (listed != QD_OK) return qd_fail_as_damaged();
    for (size_t i = 0; i < QD_COUNT(names); i++)
        if (i >= members->count || strcmp(members->items[i].name, names[i]) != 0)
            return qd_fail("its member %s is missing; " QD_DAMAGED, names[i]);
    return QD_OK;
}

/* A later version may lay out the rest differently, so its number is read before anything else is trusted. */
static qd_status check_version(int fd, const qd_store *store, qd_member manifest) {
    size_t n_bytes = qd_min(manifest.size_bytes, FRAME_BUFFER_BYTES);
    char head[FRAME_BUFFER_BYTES];
    QD_TRY(qd_read_at(fd, head, n_bytes, manifest.offset_bytes, store->label));
    QD_TRY_IN(qd_manifest_check_version(head, n_bytes), "%s", store->label);
    return QD_OK;
}

static qd_status read_checksums(qd_model *model, int fd, archive_state *state, uint64_t **words) {
    uint64_t n_bytes = state->checksums.size_bytes;
    const char *label = state->store->label;
    if (n_bytes < sizeof state->tail || n_bytes % sizeof **words != 0)
        return qd_fail("%s: its checksums have the wrong size; " QD_DAMAGED, label);
    QD_NEW(&model->arena, *words, n_bytes / sizeof **words);
    QD_TRY(qd_read_at(fd, *words, n_bytes, state->checksums.offset_bytes, label));
    memcpy(&state->tail, (char *)*words + n_bytes - sizeof state->tail, sizeof state->tail);
    if (qd_checksum_of(*words, n_bytes - sizeof state->tail.self) != state->tail.self)
        return qd_fail("%s: " QD_CHECKSUMS_MEMBER ": wrong checksum; " QD_DAMAGED, label);
    return QD_OK;
}

static qd_status read_manifest(qd_model *model, const archive_state *state, qd_member member) {
    qd_side_file file = {.name = QD_MANIFEST_MEMBER,
                         .size_bytes = member.size_bytes,
                         .bytes = NULL,
                         .store = state->store,
                         .offset_bytes = member.offset_bytes,
                         .checksum = &state->tail.manifest};
    /* Checked first, so that damage is never reported as an unknown scheme or a wrong field. */
    QD_TRY(qd_side_file_stream(&file, NULL, NULL));
    qd_manifest_reader reader = {.model = model, .store = state->store};
    QD_TRY_IN(qd_manifest_finish(&reader, qd_side_file_stream(&file, qd_manifest_read, &reader)), "%s",
              state->store->label);
    return QD_OK;
}

static qd_status attach_checksums(qd_model *model, const qd_members *members, uint64_t *words) {
    if (members->items[CHECKSUMS].size_bytes != qd_archive_checksums_bytes(model))
        return qd_fail("its checksums do not match its manifest; " QD_DAMAGED);
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        bool is_owner = tensor->tied_to == QD_UNTIED;
        tensor->checksums =
            is_owner ? (qd_slice_checksums *)words : model->tensors.items[tensor->tied_to].checksums;
        if (is_owner) words += 2 * qd_tensor_slices(tensor);
    }
    for (size_t i = 0; i < model->files.count; i++) {
        qd_side_file *file = &model->files.items[i];
        if (FIRST_FILE + i >= members->count || members->items[FIRST_FILE + i].size_bytes != file->size_bytes)
            return qd_fail("its side file '%s' is missing; " QD_DAMAGED, file->name);
        file->offset_bytes = members->items[FIRST_FILE + i].offset_bytes;
        file->checksum = words++;
    }
    return qd_names_check_unique(model);
}

static qd_status read_index(qd_model *model, int fd, archive_state *state, qd_members *members) {
    const char *label = state->store->label;
    qd_reader reader = {0};
    qd_status listed = qd_tar_list_sparse(
        &reader, (qd_range){.store = state->store, .offset_bytes = 0, .size_bytes = state->store->size_bytes},
        &model->arena, members);
    qd_reader_close(&reader);
    if (listed == QD_STOPPED) return listed;
    QD_TRY_IN(check_members(members, state->store, listed), "%s", label);
    QD_TRY(check_version(fd, state->store, members->items[MANIFEST]));
    state->checksums = members->items[CHECKSUMS];
    uint64_t *words;
    QD_TRY(read_checksums(model, fd, state, &words));
    QD_TRY(read_manifest(model, state, members->items[MANIFEST]));
    QD_TRY_IN(attach_checksums(model, members, words), "%s", label);
    return QD_OK;
}

qd_status qd_archive_open(const char *path, qd_model *model) {
    archive_state *state;
    qd_store *store;
    QD_NEW(&model->arena, state, 1);
    QD_TRY(qd_add_file_store(model, path, QD_STORE_FILE, &store));
    state->store = store;
    model->format_state = state;
    int fd;
    QD_TRY(qd_open_input(path, &fd, &store->size_bytes));
    qd_members members = {0};
    qd_status status = read_index(model, fd, state, &members);
    free(members.items);
    close(fd);
    return status;
}

uint64_t qd_archive_fingerprint(const qd_model *model) {
    return ((const archive_state *)model->format_state)->tail.self;
}

static int compare_offsets(const void *a, const void *b) {
    uint64_t x = ((const qd_member *)a)->offset_bytes, y = ((const qd_member *)b)->offset_bytes;
    return (x > y) - (x < y);
}

/* The parts of a stack follow each other, while a few stacks take turns. */
static qd_status add_hole(qd_members *holes, const qd_array *part) {
    for (size_t i = holes->count; i > 0 && holes->count - i < MAX_HOLES_IN_TURN; i--) {
        qd_member *hole = &holes->items[i - 1];
        if (hole->offset_bytes + hole->size_bytes != part->offset_bytes) continue;
        hole->size_bytes += qd_array_bytes(part);
        return QD_OK;
    }
    QD_APPEND(*holes, (qd_member){.offset_bytes = part->offset_bytes, .size_bytes = qd_array_bytes(part)});
    return QD_OK;
}

static qd_status checksum_gaps(const qd_model *model, int fd, const qd_store *store, qd_members *holes,
                               uint64_t *value) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        for (size_t j = 0; tensor->tied_to == QD_UNTIED && j < tensor->n_parts; j++)
            QD_TRY(add_hole(holes, &tensor->parts[j]));
    }
    QD_APPEND(*holes, (qd_member){.name = NULL, .offset_bytes = store->size_bytes, .size_bytes = 0});
    qsort(holes->items, holes->count, sizeof *holes->items, compare_offsets);
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    char buffer[FRAME_BUFFER_BYTES];
    uint64_t at = 0;
    for (size_t i = 0; i < holes->count; i++) {
        qd_member hole = holes->items[i];
        for (uint64_t n; at < hole.offset_bytes; at += n) {
            QD_TRY(qd_check_stop());
            n = qd_min(sizeof buffer, hole.offset_bytes - at);
            QD_TRY(qd_read_at(fd, buffer, n, at, store->label));
            qd_checksum_add(&checksum, buffer, n);
        }
        at = qd_max(at, hole.offset_bytes + hole.size_bytes);
    }
    *value = qd_checksum_value(&checksum);
    return QD_OK;
}

qd_status qd_archive_frame_checksum(const qd_model *model, int fd, const qd_store *store, qd_member checksums,
                                    uint64_t *checksum) {
    qd_members holes = {0};
    QD_APPEND(holes, checksums);
    qd_status status = checksum_gaps(model, fd, store, &holes, checksum);
    free(holes.items);
    return status;
}

qd_status qd_archive_check_frame(const qd_model *model) {
    const archive_state *state = model->format_state;
    for (size_t i = 0; i < model->files.count; i++)
        QD_TRY(qd_side_file_stream(&model->files.items[i], NULL, NULL));
    int fd;
    uint64_t size_bytes, checksum = 0;
    QD_TRY(qd_open_input(state->store->path, &fd, &size_bytes));
    qd_status status = qd_archive_frame_checksum(model, fd, state->store, state->checksums, &checksum);
    close(fd);
    if (status == QD_OK && checksum != state->tail.frame)
        return qd_fail("%s: its tar headers or HDF5 metadata have a wrong checksum; the file is damaged or "
                       "was edited, but "
                       "`qdist convert` can copy its tensors into a new archive",
                       state->store->label);
    return status;
}
