#include "reader.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "inflater.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Several streams, because the chunks of one tensor may lie far apart in one gzip file. */
enum { MAX_FILES = 64, MAX_STREAMS = 16, NEAR_BYTES = 1 << 20 };

typedef struct {
    char *path;
    int fd;
    uint64_t last_use;
} open_file;

typedef struct {
    qd_inflater *inflater;
    uint64_t identity, last_use;
    bool is_busy; /* it is reading a stream that holds another */
} open_stream;

struct qd_reader_state {
    open_file files[MAX_FILES];
    open_stream streams[MAX_STREAMS];
    open_file *latest;
    uint64_t clock;
};

static void close_file(open_file *file) {
    if (file->path) close(file->fd);
    free(file->path);
    *file = (open_file){0};
}

void qd_reader_close(qd_reader *reader) {
    for (size_t i = 0; reader->state && i < MAX_FILES; i++) close_file(&reader->state->files[i]);
    for (size_t i = 0; reader->state && i < MAX_STREAMS; i++)
        qd_inflater_free(reader->state->streams[i].inflater);
    free(reader->state);
    reader->state = NULL;
}

static bool is_file(const open_file *file, const qd_store *store) {
    return file && file->path && strcmp(file->path, store->path) == 0;
}

static qd_status find_file(struct qd_reader_state *state, const qd_store *store) {
    if (is_file(state->latest, store)) return QD_OK;
    open_file *oldest = state->files;
    for (state->latest = state->files; state->latest < state->files + MAX_FILES; state->latest++) {
        if (is_file(state->latest, store)) return QD_OK;
        if (state->latest->last_use < oldest->last_use) oldest = state->latest;
    }
    close_file(state->latest = oldest);
    uint64_t size_bytes;
    QD_TRY(qd_open_input(store->path, &oldest->fd, &size_bytes));
    if ((oldest->path = strdup(store->path))) return QD_OK;
    close(oldest->fd);
    return qd_fail_memory();
}

/* A store reaches a worker anew with each assignment, so it is known by where it lies and not by its address.
 */
static uint64_t identity_of(const qd_store *store) {
    if (store->kind == QD_STORE_MEMORY) return (uintptr_t)store->bytes;
    if (store->kind != QD_STORE_DEFLATE) return qd_checksum_of(store->path, strlen(store->path));
    return qd_scramble(identity_of(store->compressed.store) + store->compressed.offset_bytes);
}

/* Reads on with the stream that is just before the offset. Otherwise it takes a fresh one, unless that would
 * have to inflate from further back. */
static qd_status find_stream(struct qd_reader_state *state, const qd_store *store, uint64_t offset_bytes,
                             open_stream **found) {
    uint64_t identity = identity_of(store), least = UINT64_MAX;
    open_stream *nearest = NULL, *oldest = NULL;
    for (open_stream *stream = state->streams; stream < state->streams + MAX_STREAMS; stream++) {
        if (stream->is_busy) continue;
        if (!oldest || stream->last_use < oldest->last_use) oldest = stream;
        if (!stream->inflater || stream->identity != identity) continue;
        uint64_t distance = qd_inflater_distance(stream->inflater, offset_bytes);
        if (distance >= least) continue;
        least = distance;
        nearest = stream;
    }
    *found = nearest;
    if (nearest && (store->n_points == 0 || least <= qd_max(NEAR_BYTES, store->size_bytes / store->n_points)))
        return QD_OK;
    if (!oldest) return qd_fail("%s: its compression is nested too deeply; unpack it", store->label);
    qd_inflater_free(oldest->inflater);
    *(*found = oldest) = (open_stream){.identity = identity};
    return qd_inflater_new(&oldest->inflater);
}

qd_status qd_range_read(qd_reader *reader, qd_range range, uint64_t at, uint64_t n_bytes, void *bytes) {
    const qd_store *store = range.store;
    if (!qd_within(at, n_bytes, range.size_bytes) ||
        !qd_within(range.offset_bytes, range.size_bytes, store->size_bytes))
        return qd_fail("%s: truncated, or its headers are damaged; copy or download it again", store->label);
    if (n_bytes == 0) return QD_OK;
    at += range.offset_bytes;
    if (store->kind == QD_STORE_MEMORY) {
        memcpy(bytes, (const char *)store->bytes + at, n_bytes);
        return QD_OK;
    }
    if (!reader->state) QD_NEED(reader->state = calloc(1, sizeof *reader->state));
    struct qd_reader_state *state = reader->state;
    if (store->kind != QD_STORE_DEFLATE) {
        uint64_t n_fetched = 0;
        qd_range wanted = {.store = store, .offset_bytes = at, .size_bytes = n_bytes};
        if (reader->fetch) QD_TRY(reader->fetch(reader->fetch_context, wanted, bytes, &n_fetched));
        if (n_fetched == n_bytes) return QD_OK;
        QD_TRY(find_file(state, store));
        state->latest->last_use = ++state->clock;
        return qd_read_at(state->latest->fd, (char *)bytes + n_fetched, n_bytes - n_fetched, at + n_fetched,
                          store->label);
    }
    open_stream *stream;
    QD_TRY(find_stream(state, store, at, &stream));
    stream->last_use = ++state->clock;
    stream->is_busy = true;
    qd_status status = qd_inflater_read(stream->inflater, reader, store, at, n_bytes, bytes);
    stream->is_busy = false;
    return status;
}

qd_status qd_range_load(qd_reader *reader, qd_range range, qd_text *content) {
    size_t start = content->length;
    qd_text_repeat(content, '\0', range.size_bytes);
    QD_TRY(qd_text_status(content));
    return qd_range_read(reader, range, 0, range.size_bytes, content->data + start);
}

qd_status qd_add_file_range(qd_model *model, const char *path, qd_range *range) {
    qd_store *store;
    QD_TRY(qd_add_file_store(model, path, QD_STORE_FILE, &store));
    *range = (qd_range){.store = store, .offset_bytes = 0, .size_bytes = store->size_bytes};
    return QD_OK;
}

qd_status qd_add_memory_range(qd_model *model, const char *label, const void *bytes, uint64_t n_bytes,
                              qd_range *range) {
    qd_store *store;
    QD_TRY(
        qd_model_add_store(model, (qd_store){QD_STORE_MEMORY, "", label, n_bytes, .bytes = bytes}, &store));
    *range = (qd_range){.store = store, .offset_bytes = 0, .size_bytes = n_bytes};
    return QD_OK;
}
