/* The content is inflated in pieces of one size, and the start of any piece can become an access point. Its
 * size is known only at the end, so a list of points takes every n-th piece that it is offered, and when it
 * is full drops every other point and doubles n. One list is offered all pieces. A second is offered only
 * those that follow one in which reads will start, so that thousands of members beside large weights get
 * points too. */
#include "gzip.h"

#include "arithmetic.h"
#include "deflate_range.h"
#include "inflater.h"
#include "stop.h"

#include <stdlib.h>
#include <string.h>

/* A point takes about 54 kB on every rank. */
enum { PIECE_BYTES = 1 << 18, MAX_EVEN_POINTS = 320, MAX_EXTRA_POINTS = 64 };

typedef struct {
    qd_access_point *points; /* those past the count keep their states' memory */
    uint64_t count, capacity, n_offers, stride;
} point_list;

struct qd_gzip_scan {
    qd_model *model;
    qd_reader *reader;
    qd_store store;
    qd_gzip_index *index;
    qd_inflater *inflater;
    point_list even, extra;
    QD_LIST(qd_excerpt) excerpts;
    bool expects_reads;
    qd_excerpt piece;
    char buffer[QD_GZIP_HISTORY_BYTES + PIECE_BYTES];
};

qd_status qd_gzip_scan_open(qd_model *model, qd_reader *reader, qd_range compressed, qd_gzip_scan **scan) {
    qd_gzip_scan *s = *scan = calloc(1, sizeof *s);
    QD_NEED(s);
    qd_access_point *points;
    QD_NEW(&model->arena, points, MAX_EVEN_POINTS + MAX_EXTRA_POINTS);
    QD_NEW(&model->arena, s->index, 1);
    QD_NEW(&model->arena, s->index->bookmark, 1);
    QD_TRY(qd_access_point_reserve(&model->arena, s->index->bookmark));
    QD_TRY(qd_inflater_new(&s->inflater));
    s->model = model;
    s->reader = reader;
    s->store = (qd_store){.compressed = compressed, .index = s->index};
    /* Weights shrink by less than a third, so this list seldom has to drop points. */
    uint64_t stride = 1 + compressed.size_bytes / MAX_EVEN_POINTS * 3 / 2 / PIECE_BYTES;
    s->even = (point_list){.points = points, .capacity = MAX_EVEN_POINTS, .stride = stride};
    s->extra = (point_list){.points = points + MAX_EVEN_POINTS, .capacity = MAX_EXTRA_POINTS, .stride = 1};
    s->piece.bytes = s->buffer + QD_GZIP_HISTORY_BYTES;
    qd_inflater_place(s->inflater, &s->store, NULL);
    return QD_OK;
}

void qd_gzip_scan_close(qd_gzip_scan *scan) {
    if (!scan) return;
    free(scan->inflater);
    free(scan->excerpts.items);
    free(scan);
}

static void thin_out(point_list *list) {
    list->count /= 2;
    list->stride *= 2;
    for (size_t i = 1; i < list->count; i++) {
        qd_access_point dropped = list->points[i];
        list->points[i] = list->points[2 * i];
        list->points[2 * i] = dropped;
    }
}

static qd_status offer_point(qd_gzip_scan *scan, point_list *list, bool *is_taken) {
    *is_taken = list->n_offers++ % list->stride == 0;
    if (!*is_taken) return QD_OK;
    if (list->count == list->capacity) thin_out(list);
    qd_access_point *point = &list->points[list->count++];
    QD_TRY(qd_access_point_reserve(&scan->model->arena, point));
    qd_inflater_save(scan->inflater, point);
    return QD_OK;
}

static qd_status offer_points(qd_gzip_scan *scan) {
    bool is_taken;
    QD_TRY(offer_point(scan, &scan->even, &is_taken));
    if (scan->expects_reads && !is_taken) QD_TRY(offer_point(scan, &scan->extra, &is_taken));
    scan->expects_reads = false;
    return QD_OK;
}

qd_status qd_gzip_scan_next(qd_gzip_scan *scan, qd_excerpt *piece) {
    qd_excerpt *own = &scan->piece;
    memmove(scan->buffer, scan->buffer + own->size_bytes, QD_GZIP_HISTORY_BYTES);
    own->offset_bytes += own->size_bytes;
    own->size_bytes = 0;
    if (!qd_inflater_has_ended(scan->inflater)) QD_TRY(offer_points(scan));
    while (own->size_bytes < PIECE_BYTES && !qd_inflater_has_ended(scan->inflater)) {
        uint64_t n_bytes;
        QD_TRY(qd_check_stop());
        QD_TRY(qd_inflater_advance(scan->inflater, scan->reader, scan->store.compressed,
                                   scan->buffer + QD_GZIP_HISTORY_BYTES + own->size_bytes,
                                   PIECE_BYTES - own->size_bytes, &n_bytes));
        own->size_bytes += n_bytes;
    }
    *piece = *own;
    return QD_OK;
}

qd_status qd_gzip_scan_keep(qd_gzip_scan *scan, uint64_t offset_bytes, uint64_t n_bytes) {
    const char *bytes = scan->buffer + (QD_GZIP_HISTORY_BYTES + offset_bytes - scan->piece.offset_bytes);
    qd_excerpt excerpt = {.offset_bytes = offset_bytes,
                          .size_bytes = n_bytes,
                          .bytes = qd_arena_copy(&scan->model->arena, bytes, n_bytes)};
    QD_NEED(excerpt.bytes);
    QD_APPEND(scan->excerpts, excerpt);
    return QD_OK;
}

void qd_gzip_scan_expect_reads(qd_gzip_scan *scan) {
    scan->expects_reads = true;
}

static int compare_points(const void *left, const void *right) {
    const qd_access_point *a = left, *b = right;
    return (a->offset_bytes > b->offset_bytes) - (a->offset_bytes < b->offset_bytes);
}

static int compare_excerpts(const void *left, const void *right) {
    const qd_excerpt *a = left, *b = right;
    return (a->offset_bytes > b->offset_bytes) - (a->offset_bytes < b->offset_bytes);
}

/* Each is cut to what those before it do not hold. */
static qd_status index_excerpts(qd_gzip_scan *scan) {
    qd_excerpt *kept = scan->excerpts.items, *listed;
    if (!kept) return QD_OK;
    qsort(kept, scan->excerpts.count, sizeof *kept, compare_excerpts);
    QD_NEW(&scan->model->arena, listed, scan->excerpts.count);
    scan->index->excerpts = listed;
    for (uint64_t i = 0, end = 0; i < scan->excerpts.count; i++) {
        uint64_t first = qd_max(end, kept[i].offset_bytes);
        end = qd_max(end, kept[i].offset_bytes + kept[i].size_bytes);
        if (first < end)
            listed[scan->index->n_excerpts++] =
                (qd_excerpt){.offset_bytes = first,
                             .size_bytes = end - first,
                             .bytes = kept[i].bytes + (first - kept[i].offset_bytes)};
    }
    return QD_OK;
}

qd_status qd_gzip_scan_finish(qd_gzip_scan *scan, qd_range *content) {
    qd_access_point *points = scan->even.points;
    memmove(points + scan->even.count, scan->extra.points, scan->extra.count * sizeof *points);
    scan->store.n_points = scan->even.count + scan->extra.count;
    scan->store.size_bytes = scan->piece.offset_bytes;
    qsort(points, scan->store.n_points, sizeof *points, compare_points);
    scan->index->points = points;
    QD_TRY(index_excerpts(scan));
    return qd_add_deflate_store(scan->model, scan->store, content);
}
