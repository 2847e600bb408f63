#include "reader.h"

#include "arithmetic.h"
#include "file.h"
#include "inflating.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_FILES = 64, WINDOW_BYTES = 1024 };

typedef struct {
    char *path;
    int fd;
    uint64_t last_use;
} open_file;

struct qd_reader_state {
    open_file files[MAX_FILES];
    qd_streams *streams;
    open_file *latest;
    uint64_t clock;
    struct {
        const open_file *file; /* or NULL */
        uint64_t offset_bytes, n_bytes;
        char bytes[WINDOW_BYTES];
    } window;
};

static void close_file(open_file *file) {
    if (file->path) close(file->fd);
    free(file->path);
    *file = (open_file){0};
}

void qd_reader_close(qd_reader *reader) {
    for (size_t i = 0; reader->state && i < MAX_FILES; i++) close_file(&reader->state->files[i]);
    if (reader->state && reader->state->streams) qd_streams_free(reader->state->streams);
    free(reader->state);
    reader->state = NULL;
}

void qd_reader_bookmark(const qd_reader *reader, const qd_store *store) {
    if (reader->state && reader->state->streams) qd_streams_bookmark(reader->state->streams, store);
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
    if (state->window.file == oldest) state->window.file = NULL;
    close_file(state->latest = oldest);
    uint64_t size_bytes;
    QD_TRY(qd_open_input(store->path, &oldest->fd, &size_bytes));
    if ((oldest->path = strdup(store->path))) return QD_OK;
    close(oldest->fd);
    return qd_fail_memory();
}

static bool is_in_window(const struct qd_reader_state *state, uint64_t at, uint64_t n_bytes) {
    return state->window.file == state->latest && at >= state->window.offset_bytes &&
           qd_within(at - state->window.offset_bytes, n_bytes, state->window.n_bytes);
}

static qd_status read_file(struct qd_reader_state *state, qd_range wanted, bool is_header, void *bytes) {
    const qd_store *store = wanted.store;
    uint64_t at = wanted.offset_bytes, n_bytes = wanted.size_bytes;
    QD_TRY(find_file(state, store));
    state->latest->last_use = ++state->clock;
    if (!is_in_window(state, at, n_bytes)) {
        if (!is_header || n_bytes > WINDOW_BYTES)
            return qd_read_at(state->latest->fd, bytes, n_bytes, at, store->label);
        state->window.file = NULL;
        state->window.offset_bytes = at;
        state->window.n_bytes = qd_min(WINDOW_BYTES, store->size_bytes - at);
        QD_TRY(qd_read_at(state->latest->fd, state->window.bytes, state->window.n_bytes, at, store->label));
        state->window.file = state->latest;
    }
    memcpy(bytes, state->window.bytes + (at - state->window.offset_bytes), n_bytes);
    return QD_OK;
}

static qd_status read_range(qd_reader *reader, qd_range range, uint64_t at, uint64_t n_bytes, bool is_header,
                            void *bytes) {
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
    if (store->kind == QD_STORE_DEFLATE)
        return qd_streams_read(&state->streams, reader,
                               (qd_range){.store = store, .offset_bytes = at, .size_bytes = n_bytes}, bytes);
    uint64_t n_fetched = 0;
    qd_range wanted = {.store = store, .offset_bytes = at, .size_bytes = n_bytes};
    if (reader->fetch) QD_TRY(reader->fetch(reader->fetch_context, wanted, bytes, &n_fetched));
    if (n_fetched == n_bytes) return QD_OK;
    return read_file(state, qd_subrange(wanted, n_fetched, n_bytes - n_fetched), is_header,
                     (char *)bytes + n_fetched);
}

qd_status qd_range_read(qd_reader *reader, qd_range range, uint64_t at, uint64_t n_bytes, void *bytes) {
    return read_range(reader, range, at, n_bytes, false, bytes);
}

qd_status qd_range_read_header(qd_reader *reader, qd_range range, uint64_t at, uint64_t n_bytes,
                               void *bytes) {
    return read_range(reader, range, at, n_bytes, true, bytes);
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
