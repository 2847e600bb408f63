/* Whether an output that exists is the one that a job would write. The ranks compare the tensors, and the
 * rest is written to the staging folder as usual and compared from there. */
#include "output_internal.h"

#include "arithmetic.h"
#include "file.h"
#include "stop.h"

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
static qd_status mirror_range(qd_output_file *file, int existing, uint64_t at, uint64_t end, bool copies) {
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

static qd_status mirror_file(qd_output_file *file, const qd_range *holes, size_t n_holes, bool copies_holes) {
    int existing;
    uint64_t size_bytes, at = 0;
    QD_TRY(qd_open_input(file->store.label, &existing, &size_bytes));
    qd_status status = qd_output_reopen(file);
    for (size_t i = 0; status == QD_OK && i < n_holes; i++) {
        uint64_t start = holes[i].offset_bytes, end = start + holes[i].size_bytes;
        status = copies_holes ? mirror_range(file, existing, start, end, true)
                              : mirror_range(file, existing, at, start, false);
        at = qd_max(at, end);
    }
    if (status == QD_OK && !copies_holes) status = mirror_range(file, existing, at, size_bytes, false);
    close(existing);
    return status == QD_OK ? qd_output_seal(file, file->store.size_bytes) : status;
}

static qd_range range_of(const qd_array *array) {
    return (qd_range){array->store, array->offset_bytes, qd_arranged_bytes(array)};
}

qd_status qd_output_mirror_part(const qd_array *part) {
    qd_range range = range_of(part);
    return mirror_file((qd_output_file *)part->store, &range, 1, true);
}

typedef QD_LIST(qd_range) range_list;

static int compare_ranges(const void *a, const void *b) {
    const qd_range *x = a, *y = b;
    if (x->store != y->store) return (uintptr_t)x->store < (uintptr_t)y->store ? -1 : 1;
    return (x->offset_bytes > y->offset_bytes) - (x->offset_bytes < y->offset_bytes);
}

static qd_status compare_frames(qd_output *output, const qd_model *model, range_list *holes) {
    for (size_t i = 0; i < output->files.count; i++)
        QD_APPEND(*holes, (qd_range){&output->files.items[i]->store});
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        for (size_t j = 0; tensor->tied_to == QD_UNTIED && j < tensor->n_parts; j++) {
            const qd_array *part = &tensor->parts[j], *pieces = part->pieces ? part->pieces : part;
            for (size_t k = 0; qd_array_bytes(part) > 0 && k < (part->pieces ? part->n_pieces : 1); k++)
                QD_APPEND(*holes, range_of(&pieces[k]));
        }
    }
    if (holes->count == 0) return QD_OK;
    qsort(holes->items, holes->count, sizeof *holes->items, compare_ranges);
    for (size_t first = 0, end = 0; first < holes->count; first = end) {
        while (end < holes->count && holes->items[end].store == holes->items[first].store) end++;
        QD_TRY(mirror_file((qd_output_file *)holes->items[first].store, holes->items + first, end - first,
                           false));
    }
    return QD_OK;
}

qd_status qd_output_compare_frames(qd_output *output, const qd_model *model) {
    range_list holes = {0};
    qd_status status = compare_frames(output, model, &holes);
    free(holes.items);
    return status;
}
