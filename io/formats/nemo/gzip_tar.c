/* Each jump within a gzip file inflates from an access point, and opening a checkpoint jumps to every member
 * of the tar and of the zips in it. So the pass that checks the file also lists the tar, and keeps what rank
 * 0 will ask for: small members, and the bytes around whatever looks like a zip's record. A torch file gives
 * a member's size only after its data, so those records are found by their signatures. A false one costs a
 * little memory.
 *
 * Both kinds have a budget. What is not kept is inflated again when it is read. */
#include "gzip_tar.h"

#include "arithmetic.h"
#include "gzip.h"
#include "zip.h"
#include "zip_records.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_KEPT_MEMBER_BYTES = 1 << 20,
    MEMBERS_BUDGET_BYTES = 32 << 20,
    RECORDS_BUDGET_BYTES = 16 << 20,
    RECORD_BYTES = 384, /* with a name, and the pickle of a lone tensor */
};
_Static_assert(QD_ZIP_SHORT_TAIL_BYTES + sizeof(uint32_t) <= QD_GZIP_HISTORY_BYTES,
               "a zip's tail can be kept");

/* The bytes that are still to be kept, some of which may lie in later pieces. */
typedef struct {
    uint64_t first, end, n_left_bytes;
} keeper;

typedef struct {
    qd_gzip_scan *scan;
    qd_excerpt piece;
    keeper members, records;
    qd_status inflating;
} opener;

static qd_status flush(opener *o, keeper *k) {
    uint64_t end = qd_min(k->end, o->piece.offset_bytes + o->piece.size_bytes);
    if (k->first >= end) return QD_OK;
    uint64_t n_bytes = qd_min(end - k->first, k->n_left_bytes);
    if (n_bytes > 0) QD_TRY(qd_gzip_scan_keep(o->scan, k->first, n_bytes));
    k->n_left_bytes -= n_bytes;
    k->first = end;
    return QD_OK;
}

static qd_status keep(opener *o, keeper *k, uint64_t first, uint64_t end) {
    if (first > k->end) {
        QD_TRY(flush(o, k));
        k->first = first;
    }
    k->first = qd_min(k->first, first);
    k->end = qd_max(k->end, end);
    return QD_OK;
}

/* A signature may start in the piece before. */
static qd_status keep_zip_records(opener *o) {
    uint32_t signature;
    if (o->piece.offset_bytes + o->piece.size_bytes < sizeof signature) return QD_OK;
    uint64_t n_before = qd_min(o->piece.offset_bytes, sizeof signature - 1);
    const char *start = o->piece.bytes - n_before;
    const char *end = o->piece.bytes + o->piece.size_bytes - (sizeof signature - 1);
    for (const char *next = start; (next = memchr(next, 'P', (size_t)(end - next))); next++) {
        memcpy(&signature, next, sizeof signature);
        if (signature != QD_ZIP_LOCAL && signature != QD_ZIP_ENTRY && signature != QD_ZIP_END) continue;
        uint64_t at = o->piece.offset_bytes - n_before + (uint64_t)(next - start);
        uint64_t n_tail_bytes = signature == QD_ZIP_END ? qd_min(at, QD_ZIP_SHORT_TAIL_BYTES) : 0;
        QD_TRY(keep(o, &o->records, at - n_tail_bytes, at + RECORD_BYTES));
    }
    return QD_OK;
}

static qd_status take_piece(opener *o) {
    QD_TRY(flush(o, &o->members));
    QD_TRY(flush(o, &o->records));
    QD_TRY(qd_gzip_scan_next(o->scan, &o->piece));
    return o->records.n_left_bytes > 0 ? keep_zip_records(o) : QD_OK;
}

static qd_status next_bytes(void *context, const void **bytes, size_t *n_bytes) {
    opener *o = context;
    if (o->inflating == QD_OK) o->inflating = take_piece(o);
    *bytes = o->piece.bytes;
    *n_bytes = o->piece.size_bytes;
    return o->inflating;
}

static qd_status meet_member(void *context, const qd_member *member) {
    opener *o = context;
    QD_TRY(flush(o, &o->members));
    bool is_at_hand = member->offset_bytes >= o->piece.offset_bytes;
    if (is_at_hand && member->size_bytes <= qd_min(MAX_KEPT_MEMBER_BYTES, o->members.n_left_bytes))
        return keep(o, &o->members, member->offset_bytes, member->offset_bytes + member->size_bytes);
    qd_gzip_scan_expect_reads(o->scan);
    return QD_OK;
}

/* Damage to the gzip data is what usually spoils a listing, so the rest is checked before that is reported.
 */
static qd_status list_and_check(opener *o, qd_arena *arena, const char *label, qd_members *members) {
    qd_tar_stream stream = {.next = next_bytes, .meet = meet_member, .context = o};
    qd_status listing = qd_tar_list_stream(stream, arena, members);
    while (o->inflating == QD_OK && o->piece.size_bytes > 0) o->inflating = take_piece(o);
    QD_TRY(o->inflating);
    if (listing == QD_FAILED) qd_prefix_message("%s", label);
    return listing;
}

qd_status qd_tree_open_gzip_tar(qd_model *model, qd_reader *reader, qd_range compressed, qd_range *content,
                                qd_tree *tree) {
    opener o = {.members = {.n_left_bytes = MEMBERS_BUDGET_BYTES},
                .records = {.n_left_bytes = RECORDS_BUDGET_BYTES}};
    qd_members members = {0};
    qd_status status = qd_gzip_scan_open(model, reader, compressed, &o.scan);
    if (status == QD_OK) status = list_and_check(&o, &model->arena, compressed.store->label, &members);
    if (status == QD_OK) status = qd_gzip_scan_finish(o.scan, content);
    if (status == QD_OK) status = qd_tree_open_listed(model, reader, *content, &members, tree);
    qd_gzip_scan_close(o.scan);
    free(members.items);
    return status;
}
