/* A read of a deflate store takes what it can from the excerpts. For the rest it goes on with the open stream
 * that is just before the offset, unless an access point is nearer. A zip's member has no points, so a step
 * back starts it anew. */
#include "deflate_range.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "inflater.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DEFLATE_RATIO = 1032 };

typedef struct {
    qd_inflater *inflater;
    uint64_t identity, last_use;
    bool is_placed;
    bool is_busy; /* it is reading a stream that holds another */
} open_stream;

/* Several, because the chunks of one tensor may lie far apart in one gzip file. */
struct qd_streams {
    open_stream items[QD_MAX_STREAMS];
    uint64_t clock;
};

void qd_streams_free(qd_streams *streams) {
    for (size_t i = 0; i < QD_MAX_STREAMS; i++) free(streams->items[i].inflater);
    free(streams);
}

/* A store reaches a worker anew with each assignment, so it is known by where it lies and not by its address.
 */
static uint64_t identity_of(const qd_store *store) {
    if (store->kind == QD_STORE_MEMORY) return (uintptr_t)store->bytes;
    if (store->kind != QD_STORE_DEFLATE) return qd_checksum_of(store->path, strlen(store->path));
    return qd_scramble(identity_of(store->compressed.store) + store->compressed.offset_bytes);
}

/* NULL stands for the store's start. */
static const qd_access_point *point_before(const qd_store *store, uint64_t offset_bytes) {
    if (!store->index) return NULL;
    const qd_access_point *points = store->index->points, *point = NULL, *bookmark = store->index->bookmark;
    for (size_t i = 0; i < store->n_points && points[i].offset_bytes <= offset_bytes; i++) point = &points[i];
    bool is_nearer = bookmark && bookmark->offset_bytes <= offset_bytes &&
                     bookmark->offset_bytes > (point ? point->offset_bytes : 0);
    return is_nearer ? bookmark : point;
}

static qd_status find_stream(qd_streams *streams, qd_range range, open_stream **found) {
    uint64_t identity = identity_of(range.store), least = UINT64_MAX;
    open_stream *oldest = NULL;
    *found = NULL;
    for (open_stream *stream = streams->items; stream < streams->items + QD_MAX_STREAMS; stream++) {
        if (stream->is_busy) continue;
        if (!oldest || stream->last_use < oldest->last_use) oldest = stream;
        if (!stream->is_placed || stream->identity != identity) continue;
        uint64_t distance = qd_inflater_distance(stream->inflater, range.offset_bytes);
        if (distance >= least) continue;
        least = distance;
        *found = stream;
    }
    const qd_access_point *point = least > 0 ? point_before(range.store, range.offset_bytes) : NULL;
    if (*found && least <= range.offset_bytes - (point ? point->offset_bytes : 0)) return QD_OK;
    if (!oldest) return qd_fail("%s: its compression is nested too deeply; unpack it", range.store->label);
    if (!oldest->inflater) QD_TRY(qd_inflater_new(&oldest->inflater));
    qd_inflater_place(oldest->inflater, range.store, point);
    oldest->identity = identity;
    *found = oldest;
    return QD_OK;
}

/* Returns how many of the range's first bytes they hold. */
static uint64_t copy_excerpts(const qd_gzip_index *index, qd_range range, char *bytes) {
    size_t low = 0, high = index->n_excerpts;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (index->excerpts[middle].offset_bytes + index->excerpts[middle].size_bytes <= range.offset_bytes)
            low = middle + 1;
        else
            high = middle;
    }
    uint64_t done = 0;
    for (size_t i = low; i < index->n_excerpts && done < range.size_bytes; i++) {
        const qd_excerpt *excerpt = &index->excerpts[i];
        if (excerpt->offset_bytes > range.offset_bytes + done) break;
        uint64_t at = range.offset_bytes + done - excerpt->offset_bytes;
        uint64_t n = qd_min(excerpt->size_bytes - at, range.size_bytes - done);
        memcpy(bytes + done, excerpt->bytes + at, n);
        done += n;
    }
    return done;
}

qd_status qd_streams_read(qd_streams **streams, qd_reader *reader, qd_range range, void *bytes) {
    uint64_t done = range.store->index ? copy_excerpts(range.store->index, range, bytes) : 0;
    if (done == range.size_bytes) return QD_OK;
    range = qd_subrange(range, done, range.size_bytes - done);
    if (!*streams) QD_NEED(*streams = calloc(1, sizeof **streams));
    open_stream *stream;
    QD_TRY(find_stream(*streams, range, &stream));
    stream->last_use = ++(*streams)->clock;
    stream->is_busy = true;
    qd_status status = qd_inflater_read(stream->inflater, reader, range, (char *)bytes + done);
    stream->is_busy = false;
    stream->is_placed = status == QD_OK;
    return status;
}

void qd_streams_bookmark(const qd_streams *streams, const qd_store *store) {
    if (!store->index || !store->index->bookmark) return;
    uint64_t identity = identity_of(store);
    for (const open_stream *stream = streams->items; stream < streams->items + QD_MAX_STREAMS; stream++)
        if (stream->is_placed && stream->identity == identity && stream->last_use == streams->clock)
            qd_inflater_save(stream->inflater, store->index->bookmark);
}

qd_status qd_add_deflate_store(qd_model *model, qd_store store, qd_range *range) {
    if (store.size_bytes / MAX_DEFLATE_RATIO > store.compressed.size_bytes)
        return qd_fail("a member claims more bytes than deflate can pack into it; " QD_DAMAGED);
    qd_store *added;
    store.kind = QD_STORE_DEFLATE;
    store.path = store.compressed.store->path;
    store.label = store.compressed.store->label;
    QD_TRY(qd_model_add_store(model, store, &added));
    *range = (qd_range){.store = added, .offset_bytes = 0, .size_bytes = store.size_bytes};
    return QD_OK;
}
