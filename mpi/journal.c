/* The journal is a log of records that only grows:
 *
 *     JOB            comes first, with the job's fingerprint. Marks under another fingerprint are refused.
 *     LAYOUT         says that the output's files were laid out and synced. Earlier marks of pass 0 are void.
 *     SLICES         marks consecutive slices of a pass as done and synced, with their results.
 *     FITTED_SLICES  does the same for a fit, and adds what the fit found.
 *     PAUSE          ends the journal of a run that was stopped. The next record replaces it.
 *     IDLE_PAUSE     does the same for a run that added no marks.
 *
 * Each record ends in a checksum. Opening reads up to the first that is short or wrong, and cuts the file
 * there, so a kill at any instant costs at most the records being written. A mark that is lost only means
 * that its slices are done again. Records are structs as they lie in memory, since only the same version
 * of qdist reads them. */
#include "journal.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "stop.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { JOB, LAYOUT, SLICES, FITTED_SLICES, PAUSE, IDLE_PAUSE };

/* Followed by the results, by a finding if they are fitted, and by a checksum of all that. */
typedef struct {
    uint64_t kind, value; /* a fingerprint, or a pass */
    uint64_t first, n_slices, task;
} record;

static uint64_t body_bytes(const record *r) {
    return sizeof *r + r->n_slices * sizeof(qd_slice_result) +
           (r->kind == FITTED_SLICES ? sizeof(qd_finding) : 0);
}

/* Steps past a record, or returns NULL where no whole one starts. */
static const record *take_record(const qd_text *text, size_t *at) {
    uint64_t n_left = text->length - *at, checksum;
    if (n_left < sizeof(record)) return NULL;
    const record *r = (const void *)(text->data + *at);
    if (r->n_slices > n_left || !qd_within(body_bytes(r), sizeof checksum, n_left)) return NULL;
    memcpy(&checksum, (const char *)r + body_bytes(r), sizeof checksum);
    if (checksum != qd_checksum_of(r, body_bytes(r))) return NULL;
    *at += body_bytes(r) + sizeof checksum;
    return r;
}

static void add_record(qd_journal *journal, record r, const qd_slice_result *results,
                       const qd_finding *finding) {
    qd_text *pending = &journal->pending;
    size_t start = pending->length;
    qd_text_append(pending, &r, sizeof r);
    if (results) qd_text_append(pending, results, r.n_slices * sizeof *results);
    if (finding) qd_text_append(pending, finding, sizeof *finding);
    if (pending->failed) return;
    qd_text_append(pending, &(uint64_t){qd_checksum_of(pending->data + start, body_bytes(&r))},
                   sizeof(uint64_t));
}

static qd_status read_earlier(qd_journal *journal) {
    struct stat info;
    if (fstat(journal->fd, &info) != 0) return qd_fail_errno("%s: cannot examine it", journal->path);
    qd_text_repeat(&journal->earlier, '\0', (size_t)info.st_size);
    QD_TRY(qd_text_status(&journal->earlier));
    QD_TRY(qd_read_at(journal->fd, journal->earlier.data, journal->earlier.length, 0, journal->path));
    size_t at = 0;
    for (const record *r; (r = take_record(&journal->earlier, &at));) {
        journal->has_marks |= r->n_slices > 0;
        if (r->kind == PAUSE || r->kind == IDLE_PAUSE) {
            journal->was_idle = r->kind == IDLE_PAUSE;
            journal->pause = r->value;
            at = (size_t)((const char *)r - journal->earlier.data);
            break;
        }
        if (r->kind != LAYOUT) continue;
        journal->layout = r->value;
        journal->layout_at = at;
    }
    journal->earlier.length = at;
    return QD_OK;
}

qd_status qd_journal_open(qd_journal *journal, const char *path, uint64_t fingerprint, bool *is_foreign) {
    journal->fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (journal->fd < 0) return qd_fail_errno("%s: cannot open it", path);
    journal->path = path;
    QD_TRY(read_earlier(journal));
    const record *first = take_record(&journal->earlier, &(size_t){0});
    if (!first || first->kind != JOB || first->value != fingerprint) {
        *is_foreign = journal->has_marks;
        if (*is_foreign) return QD_FAILED;
        journal->earlier.length = journal->pause = journal->layout = journal->layout_at = 0;
        add_record(journal, (record){.kind = JOB, .value = fingerprint}, NULL, NULL);
    }
    journal->size_bytes = journal->earlier.length;
    uint64_t pause_bytes = journal->pause ? sizeof(record) + sizeof(uint64_t) : 0;
    if (ftruncate(journal->fd, (off_t)(journal->size_bytes + pause_bytes)) != 0)
        return qd_fail_errno("%s: cannot write it", path);
    return QD_OK;
}

void qd_journal_close(qd_journal *journal) {
    if (journal->path) close(journal->fd);
    qd_text_free(&journal->earlier);
    qd_text_free(&journal->pending);
    *journal = (qd_journal){0};
}

bool qd_journal_next(const qd_journal *journal, uint64_t pass, size_t *at, qd_mark *mark) {
    if (pass == 0) *at = qd_max(*at, journal->layout_at);
    for (const record *r; (r = take_record(&journal->earlier, at));) {
        if (r->n_slices == 0 || r->value != pass) continue;
        const qd_slice_result *results = (const void *)(r + 1);
        *mark = (qd_mark){.pass = pass,
                          .first = r->first,
                          .n_slices = r->n_slices,
                          .task = r->task,
                          .results = results,
                          .finding = r->kind == FITTED_SLICES ? (const void *)(results + r->n_slices) : NULL};
        return true;
    }
    return false;
}

qd_status qd_journal_set_layout(qd_journal *journal, uint64_t layout) {
    if (journal->layout == layout) return QD_OK;
    journal->layout = layout;
    journal->layout_at = journal->earlier.length;
    add_record(journal, (record){.kind = LAYOUT, .value = layout}, NULL, NULL);
    return qd_journal_flush(journal, true);
}

qd_status qd_journal_pause(qd_journal *journal, uint64_t stamp) {
    if (stamp == 0) return QD_OK;
    add_record(journal, (record){.kind = journal->has_new_marks ? PAUSE : IDLE_PAUSE, .value = stamp}, NULL,
               NULL);
    QD_TRY(qd_journal_flush(journal, true));
    if (journal->is_rechecked && !journal->was_idle) qd_note_progress();
    return QD_OK;
}

void qd_journal_add(qd_journal *journal, qd_mark mark) {
    record r = {.kind = mark.finding ? FITTED_SLICES : SLICES,
                .value = mark.pass,
                .first = mark.first,
                .n_slices = mark.n_slices,
                .task = mark.task};
    add_record(journal, r, mark.results, mark.finding);
}

qd_status qd_journal_flush(qd_journal *journal, bool syncs) {
    qd_text *pending = &journal->pending;
    QD_TRY(qd_text_status(pending));
    QD_TRY(qd_write_at(journal->fd, pending->data, pending->length, journal->size_bytes, journal->path));
    journal->size_bytes += pending->length;
    pending->length = 0;
    return syncs && fdatasync(journal->fd) != 0 ? qd_fail_errno("%s: cannot sync it", journal->path) : QD_OK;
}
