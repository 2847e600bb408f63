/* Files that exist against those that a job would write: a complete output, or the work of an earlier run.
 * The ranks see to the tensors. The rest, the frame, is written to the staging folder as usual, with holes
 * for the tensors, and compared or copied from there. */
#include "output_internal.h"

#include "arithmetic.h"
#include "file.h"
#include "stop.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 15 };

void qd_output_aim(qd_output *output, bool at_existing) {
    for (size_t i = 0; i < output->files.count; i++) {
        qd_output_file *file = output->files.items[i];
        file->store.path = at_existing ? file->store.label : file->staged_path;
    }
}

/* Compares the staged file's bytes with the existing one's, or copies the existing ones into it. */
static qd_status compare_or_fetch_range(qd_output_file *file, int existing, uint64_t at, uint64_t end,
                                        bool copies) {
    char ours[BUFFER_BYTES], theirs[BUFFER_BYTES];
    for (uint64_t n; at < end; at += n) {
        QD_TRY(qd_check_stop());
        n = qd_min(end - at, BUFFER_BYTES);
        QD_TRY(qd_read_at(existing, theirs, n, at, file->store.label));
        QD_TRY(copies ? qd_output_write(file, theirs, n, at)
                      : qd_read_at(file->fd, ours, n, at, file->staged_path));
        if (!copies && memcmp(ours, theirs, n) != 0)
            return qd_fail("%s differs outside its tensors", file->store.label);
    }
    return QD_OK;
}

static qd_status compare_or_fetch(qd_output_file *file, const qd_range *holes, size_t n_holes,
                                  bool copies_holes) {
    int existing;
    uint64_t size_bytes, at = 0;
    QD_TRY(qd_open_input(file->store.label, &existing, &size_bytes));
    qd_status status = qd_output_reopen(file);
    for (size_t i = 0; status == QD_OK && i < n_holes; i++) {
        uint64_t start = holes[i].offset_bytes, end = start + holes[i].size_bytes;
        status = copies_holes ? compare_or_fetch_range(file, existing, start, end, true)
                              : compare_or_fetch_range(file, existing, at, start, false);
        at = qd_max(at, end);
    }
    if (status == QD_OK && !copies_holes)
        status = compare_or_fetch_range(file, existing, at, size_bytes, false);
    close(existing);
    return status == QD_OK ? qd_output_seal(file, file->store.size_bytes) : status;
}

static qd_range range_of(const qd_array *array) {
    return (qd_range){
        .store = array->store, .offset_bytes = array->offset_bytes, .size_bytes = qd_arranged_bytes(array)};
}

qd_status qd_output_fetch_part(const qd_array *part) {
    qd_range range = range_of(part);
    return compare_or_fetch((qd_output_file *)part->store, &range, 1, true);
}

typedef QD_LIST(qd_range) range_list;

static int compare_ranges(const void *a, const void *b) {
    const qd_range *x = a, *y = b;
    if (x->store != y->store) return (uintptr_t)x->store < (uintptr_t)y->store ? -1 : 1;
    return (x->offset_bytes > y->offset_bytes) - (x->offset_bytes < y->offset_bytes);
}

/* The holes are in order, and one of them is an empty one at 0. */
typedef qd_status (*frame_visitor)(qd_output *output, qd_output_file *file, const qd_range *holes,
                                   size_t n_holes);

static qd_status visit_frames(qd_output *output, const qd_model *model, frame_visitor visit,
                              range_list *holes) {
    for (size_t i = 0; i < output->files.count; i++)
        QD_APPEND(*holes, (qd_range){.store = &output->files.items[i]->store});
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        for (size_t j = 0; tensor->tied_to == QD_UNTIED && j < tensor->n_parts; j++) {
            const qd_array *part = &tensor->parts[j], *pieces = part->n_pieces ? part->pieces : part;
            for (size_t k = 0; qd_array_bytes(part) > 0 && k < (part->n_pieces ? part->n_pieces : 1); k++)
                QD_APPEND(*holes, range_of(&pieces[k]));
        }
    }
    if (holes->count == 0) return QD_OK;
    qsort(holes->items, holes->count, sizeof *holes->items, compare_ranges);
    for (size_t first = 0, end = 0; first < holes->count; first = end) {
        while (end < holes->count && holes->items[end].store == holes->items[first].store) end++;
        QD_TRY(visit(output, (qd_output_file *)holes->items[first].store, holes->items + first, end - first));
    }
    return QD_OK;
}

static qd_status each_frame(qd_output *output, const qd_model *model, frame_visitor visit) {
    range_list holes = {0};
    qd_status status = visit_frames(output, model, visit, &holes);
    free(holes.items);
    return status;
}

static qd_status compare_frame(qd_output *output, qd_output_file *file, const qd_range *holes,
                               size_t n_holes) {
    (void)output;
    return compare_or_fetch(file, holes, n_holes, false);
}

qd_status qd_output_compare_frames(qd_output *output, const qd_model *model) {
    return each_frame(output, model, compare_frame);
}

static qd_status mend_range(const qd_output_file *frame, int kept, uint64_t at, uint64_t end) {
    char bytes[BUFFER_BYTES];
    for (uint64_t n; at < end; at += n) {
        n = qd_min(end - at, BUFFER_BYTES);
        QD_TRY(qd_check_stop());
        QD_TRY(qd_read_at(frame->fd, bytes, n, at, frame->staged_path));
        QD_TRY(qd_write_at(kept, bytes, n, at, frame->store.label));
    }
    return QD_OK;
}

static qd_status copy_frame(qd_output_file *frame, int kept, const qd_range *holes, size_t n_holes) {
    struct stat info;
    QD_TRY(qd_output_reopen(frame));
    /* An unfinished HDF5 file is shorter than it will be in the end. */
    if (fstat(frame->fd, &info) != 0 || ftruncate(kept, info.st_size) != 0)
        return qd_fail_errno("%s: cannot write it", frame->store.label);
    uint64_t at = 0;
    for (size_t i = 0; i < n_holes; i++) {
        QD_TRY(mend_range(frame, kept, at, holes[i].offset_bytes));
        at = qd_max(at, holes[i].offset_bytes + holes[i].size_bytes);
    }
    QD_TRY(mend_range(frame, kept, at, (uint64_t)info.st_size));
    return qd_output_seal(frame, frame->store.size_bytes);
}

/* A file that is lost, or that has no tensors to keep, is replaced by its frame. */
static qd_status mend_file(qd_output *output, qd_output_file *file, const qd_range *holes, size_t n_holes) {
    const char *path = output->new_path, *label = file->store.label;
    if (file->name) {
        QD_NEED(path = qd_arena_format(&output->arena, "%s/%s", output->new_path, file->name));
        QD_TRY(qd_output_make_parents(output, output->new_path, file->name));
    }
    bool has_tensors = n_holes > 1;
    int kept = has_tensors ? open(path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW) : -1;
    if (kept >= 0)
        QD_TRY(qd_sync_and_close(kept, copy_frame(file, kept, holes, n_holes), label));
    else if ((has_tensors && errno != ENOENT) || rename(file->staged_path, path) != 0)
        return qd_fail_errno("%s: cannot write it", label);
    file->store.path = file->staged_path = path;
    return QD_OK;
}

qd_status qd_output_mend(qd_output *output, const qd_model *model) {
    QD_TRY(each_frame(output, model, mend_file));
    return qd_staging_remove_frames(output);
}
