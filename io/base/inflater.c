/* Random access to deflated data. Deflate can only be decoded forward, since a block may start at any bit and
 * copy from the 32 KiB before it. So a gzip file is inflated once when it is opened, and at block boundaries
 * about evenly apart an access point is kept: the compressed position to the bit, and that window.
 *
 * A read goes on from where the inflater stands if that is nearer than the last point before it. Otherwise it
 * starts a raw stream at the point, primed with the odd bits and the window. Either way, what comes before
 * the wanted offset is inflated and discarded. A zip's member has no points, so a step back starts it anew.
 */
#include "inflater.h"

#include "arithmetic.h"
#include "file.h"
#include "stop.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum {
    INPUT_BYTES = 1 << 17,
    OUTPUT_BYTES = 1 << 18,
    RAW = -MAX_WBITS,
    GZIP = MAX_WBITS + 16,
    GZIP_TRAILER_BYTES = 8
};

/* The points of any file take at most 16 MiB: when they run out, every other one is dropped. */
enum { MAX_POINTS = 512, MIN_POINT_SPACING_BYTES = 1 << 20 };

struct qd_inflater {
    z_stream stream;
    bool is_placed, is_raw;
    uint64_t n_fetched_bytes, offset_bytes;
    unsigned char input[INPUT_BYTES], discarded[OUTPUT_BYTES];
};

qd_status qd_inflater_new(qd_inflater **inflater) {
    QD_NEED(*inflater = malloc(sizeof **inflater));
    memset(*inflater, 0, offsetof(qd_inflater, input));
    if (inflateInit2(&(*inflater)->stream, RAW) == Z_OK) return QD_OK;
    free(*inflater);
    *inflater = NULL;
    return qd_fail_memory();
}

void qd_inflater_free(qd_inflater *inflater) {
    if (inflater) inflateEnd(&inflater->stream);
    free(inflater);
}

static uint64_t consumed_bytes(const qd_inflater *inflater) {
    return inflater->n_fetched_bytes - inflater->stream.avail_in;
}

static void restart(qd_inflater *inflater, int window_bits, uint64_t compressed_bytes) {
    inflateReset2(&inflater->stream, window_bits);
    inflater->is_raw = window_bits == RAW;
    inflater->n_fetched_bytes = compressed_bytes;
    inflater->stream.avail_in = 0;
}

/* One call of inflate. */
static qd_status advance(qd_inflater *inflater, qd_reader *reader, qd_range compressed, int flush,
                         void *bytes, uint64_t capacity, bool *has_ended) {
    z_stream *stream = &inflater->stream;
    if (stream->avail_in == 0 && inflater->n_fetched_bytes < compressed.size_bytes) {
        uint64_t n = qd_min(INPUT_BYTES, compressed.size_bytes - inflater->n_fetched_bytes);
        QD_TRY(qd_range_read(reader, compressed, inflater->n_fetched_bytes, n, inflater->input));
        inflater->n_fetched_bytes += n;
        stream->next_in = inflater->input;
        stream->avail_in = (uInt)n;
    }
    stream->next_out = bytes;
    stream->avail_out = (uInt)qd_min(capacity, 1 << 30);
    int result = inflate(stream, flush);
    inflater->offset_bytes += (uint64_t)(stream->next_out - (unsigned char *)bytes);
    *has_ended = result == Z_STREAM_END;
    if (result == Z_OK || result == Z_STREAM_END) return QD_OK;
    if (result == Z_MEM_ERROR) return qd_fail_memory();
    if (result == Z_BUF_ERROR)
        return qd_fail("%s: its compressed data is truncated; copy or download it again",
                       compressed.store->label);
    bool is_crc = stream->msg && strstr(stream->msg, "data check");
    return qd_fail("%s: cannot inflate it (%s); " QD_DAMAGED, compressed.store->label,
                   is_crc        ? "wrong CRC"
                   : stream->msg ? stream->msg
                                 : "bad data");
}

uint64_t qd_inflater_distance(const qd_inflater *inflater, uint64_t offset_bytes) {
    return inflater->is_placed && inflater->offset_bytes <= offset_bytes
               ? offset_bytes - inflater->offset_bytes
               : UINT64_MAX;
}

static qd_status place_before(qd_inflater *inflater, qd_reader *reader, const qd_store *store,
                              uint64_t offset_bytes) {
    const qd_access_point *point = NULL;
    for (uint64_t i = 0; i < store->n_points && store->points[i].offset_bytes <= offset_bytes; i++)
        point = &store->points[i];
    if (qd_inflater_distance(inflater, offset_bytes) <= offset_bytes - (point ? point->offset_bytes : 0))
        return QD_OK;
    restart(inflater, RAW, point ? point->compressed_bytes : 0);
    inflater->offset_bytes = point ? point->offset_bytes : 0;
    if (!point) return QD_OK;
    if (point->n_bits) {
        unsigned char shared;
        QD_TRY(qd_range_read(reader, store->compressed, point->compressed_bytes - 1, 1, &shared));
        inflatePrime(&inflater->stream, (int)point->n_bits, shared >> (8 - point->n_bits));
    }
    return inflateSetDictionary(&inflater->stream, point->window, QD_WINDOW_BYTES) == Z_OK ? QD_OK
                                                                                           : qd_fail_memory();
}

static qd_status inflate_range(qd_inflater *inflater, qd_reader *reader, const qd_store *store,
                               uint64_t offset_bytes, uint64_t n_bytes, char *bytes) {
    QD_TRY(place_before(inflater, reader, store, offset_bytes));
    for (uint64_t end = offset_bytes + n_bytes, at; (at = inflater->offset_bytes) < end;) {
        bool skips = at < offset_bytes, has_ended;
        QD_TRY(advance(inflater, reader, store->compressed, Z_NO_FLUSH,
                       skips ? (char *)inflater->discarded : bytes + (at - offset_bytes),
                       skips ? qd_min(OUTPUT_BYTES, offset_bytes - at) : end - at, &has_ended));
        if (has_ended && store->n_points > 0) {
            /* A gzip file may have several members, as those of bgzip and of `cat` do. */
            restart(inflater, GZIP, consumed_bytes(inflater) + (inflater->is_raw ? GZIP_TRAILER_BYTES : 0));
        } else if (has_ended && inflater->offset_bytes < end) {
            return qd_fail("%s: a compressed member is shorter than its header says; " QD_DAMAGED,
                           store->label);
        }
    }
    return QD_OK;
}

qd_status qd_inflater_read(qd_inflater *inflater, qd_reader *reader, const qd_store *store,
                           uint64_t offset_bytes, uint64_t n_bytes, void *bytes) {
    qd_status status = inflate_range(inflater, reader, store, offset_bytes, n_bytes, bytes);
    inflater->is_placed = status == QD_OK;
    return status;
}

static qd_status add_store(qd_model *model, qd_store store, qd_range *range) {
    qd_store *added;
    store.kind = QD_STORE_DEFLATE;
    store.path = store.compressed.store->path;
    store.label = store.compressed.store->label;
    QD_TRY(qd_model_add_store(model, store, &added));
    *range = (qd_range){.store = added, .offset_bytes = 0, .size_bytes = store.size_bytes};
    return QD_OK;
}

qd_status qd_add_deflate_range(qd_model *model, qd_range compressed, uint64_t size_bytes, qd_range *range) {
    if (size_bytes / 1032 > compressed.size_bytes)
        return qd_fail("a member claims more bytes than deflate can pack into it; " QD_DAMAGED);
    return add_store(model, (qd_store){.size_bytes = size_bytes, .compressed = compressed}, range);
}

typedef struct {
    qd_access_point *points;
    uint64_t n_points, spacing_bytes;
} point_list;

static void note_point(point_list *list, qd_inflater *inflater) {
    /* Bit 7 of data_type: between two blocks. Bit 6: after the last. */
    if ((inflater->stream.data_type & 0xC0) != 0x80) return;
    if (list->n_points > 0 &&
        inflater->offset_bytes - list->points[list->n_points - 1].offset_bytes < list->spacing_bytes)
        return;
    if (list->n_points == MAX_POINTS) {
        for (size_t i = 1; i < MAX_POINTS / 2; i++) list->points[i] = list->points[2 * i];
        list->n_points = MAX_POINTS / 2;
        list->spacing_bytes *= 2;
    }
    qd_access_point *point = &list->points[list->n_points++];
    point->compressed_bytes = consumed_bytes(inflater);
    point->offset_bytes = inflater->offset_bytes;
    point->n_bits = (uint64_t)inflater->stream.data_type & 7;
    uInt n_known = 0;
    inflateGetDictionary(&inflater->stream, NULL, &n_known);
    inflateGetDictionary(&inflater->stream, point->window + QD_WINDOW_BYTES - n_known, &n_known);
}

static qd_status index_members(qd_inflater *inflater, qd_reader *reader, qd_range compressed,
                               point_list *list) {
    restart(inflater, GZIP, 0);
    for (;;) {
        bool has_ended;
        QD_TRY(qd_check_stop());
        QD_TRY(advance(inflater, reader, compressed, Z_BLOCK, inflater->discarded, OUTPUT_BYTES, &has_ended));
        if (!has_ended) {
            note_point(list, inflater);
            continue;
        }
        /* As gzip does, it ignores what follows the last member: tape drives and dd pad with zeros. */
        unsigned char magic[2] = {0};
        uint64_t at = consumed_bytes(inflater);
        QD_TRY(
            qd_range_read(reader, compressed, at, qd_min(sizeof magic, compressed.size_bytes - at), magic));
        if (magic[0] != 0x1F || magic[1] != 0x8B) return QD_OK;
        inflateReset(&inflater->stream);
    }
}

qd_status qd_add_gzip_range(qd_model *model, qd_reader *reader, qd_range compressed, qd_range *range) {
    point_list list = {.spacing_bytes =
                           qd_max(MIN_POINT_SPACING_BYTES, compressed.size_bytes / MAX_POINTS * 3 / 2)};
    QD_NEW(&model->arena, list.points, MAX_POINTS);
    qd_inflater *inflater;
    QD_TRY(qd_inflater_new(&inflater));
    qd_status status = index_members(inflater, reader, compressed, &list);
    qd_store store = {.size_bytes = inflater->offset_bytes,
                      .compressed = compressed,
                      .points = list.points,
                      .n_points = list.n_points};
    qd_inflater_free(inflater);
    return status == QD_OK ? add_store(model, store, range) : status;
}

size_t qd_gzip_peek(const void *compressed, size_t n_compressed, void *bytes, size_t capacity) {
    z_stream stream = {.next_in = (Bytef *)compressed,
                       .avail_in = (uInt)n_compressed,
                       .next_out = bytes,
                       .avail_out = (uInt)capacity};
    if (inflateInit2(&stream, GZIP) != Z_OK) return 0;
    inflate(&stream, Z_SYNC_FLUSH);
    inflateEnd(&stream);
    return capacity - stream.avail_out;
}
