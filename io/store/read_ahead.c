/* The forecast is a queue of *chunks*: ranges of a file that fit a buffer. Neighbouring extents are joined,
 * so many small tensors take one call. The first chunks of the queue have the buffers, and threads fill those
 * in order. A read is copied from a buffer if one has its bytes or soon will, and is otherwise left to the
 * caller. A buffer is free again once the rank is past the last step that needed it, or, in a step with more
 * chunks than there are buffers, once the rank asks for one of those that wait.
 *
 * Only the buffers' states are shared with the threads. They set no message, and leave errno in the buffer.
 */
#include "read_ahead.h"

#include "arithmetic.h"
#include "far_files.h"
#include "threads.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    N_BUFFERS = 8,
    N_THREADS = 3,      /* so that one call's latency hides behind the others' transfers */
    BLOCK_BYTES = 4096, /* on which direct I/O must start and end */
    MAX_GAP_BYTES = 1 << 15,
    BUFFERS_PER_EVICTION = 128
};

typedef struct {
    qd_far_file *file;
    uint64_t start, end, last_step;
} chunk;

typedef struct {
    enum { FREE, WAITING, READING, READY } state;
    chunk held; /* on whole blocks */
    uint64_t turn, n_read;
    uint64_t used_step; /* in which it was last copied from */
    int error;
    char *bytes;
} buffer;

struct qd_read_ahead {
    qd_far_files known;
    QD_LIST(chunk) queue;
    size_t n_started; /* of the queue */
    uint64_t chunk_bytes, step, n_turns, n_cached_bytes;
    buffer buffers[N_BUFFERS];
    pthread_t threads[N_THREADS];
    size_t n_threads;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_read;
    bool is_closing;
};

qd_status qd_read_ahead_open(qd_read_ahead **ahead, uint64_t buffer_bytes, bool spares_cache) {
    QD_NEED(*ahead = malloc(sizeof **ahead));
    **ahead = (qd_read_ahead){.known = {.spares_cache = spares_cache},
                              .chunk_bytes = buffer_bytes / N_BUFFERS / BLOCK_BYTES * BLOCK_BYTES,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .has_work = PTHREAD_COND_INITIALIZER,
                              .has_read = PTHREAD_COND_INITIALIZER};
    return QD_OK;
}

void qd_read_ahead_close(qd_read_ahead *ahead) {
    if (!ahead) return;
    pthread_mutex_lock(&ahead->lock);
    ahead->is_closing = true;
    pthread_cond_broadcast(&ahead->has_work);
    pthread_mutex_unlock(&ahead->lock);
    for (size_t i = 0; i < ahead->n_threads; i++) pthread_join(ahead->threads[i], NULL);
    for (size_t i = 0; i < N_BUFFERS; i++) free(ahead->buffers[i].bytes);
    qd_far_files_close(&ahead->known);
    free(ahead->queue.items);
    free(ahead);
}

/* One call. Whatever it leaves unread, as at the file's end, the caller reads itself. */
static void fill(buffer *b) {
    const chunk *c = &b->held;
    bool is_direct = c->file->direct_fd >= 0;
    ssize_t n = is_direct ? pread(c->file->direct_fd, b->bytes, c->end - c->start, (off_t)c->start) : -1;
    /* A file system may open a file for direct I/O, and still refuse it. */
    if (!is_direct || (n < 0 && errno == EINVAL))
        n = pread(c->file->fd, b->bytes, c->end - c->start, (off_t)c->start);
    b->n_read = n > 0 ? (uint64_t)n : 0;
    b->error = n < 0 && errno != EINTR ? errno : 0;
}

static void *fill_until_closed(void *context) {
    qd_read_ahead *ahead = context;
    pthread_mutex_lock(&ahead->lock);
    while (!ahead->is_closing) {
        buffer *next = NULL;
        for (buffer *b = ahead->buffers; b < ahead->buffers + N_BUFFERS; b++)
            if (b->state == WAITING && (!next || b->turn < next->turn)) next = b;
        if (!next) {
            pthread_cond_wait(&ahead->has_work, &ahead->lock);
            continue;
        }
        next->state = READING;
        pthread_mutex_unlock(&ahead->lock);
        fill(next);
        pthread_mutex_lock(&ahead->lock);
        next->state = READY;
        pthread_cond_signal(&ahead->has_read);
    }
    pthread_mutex_unlock(&ahead->lock);
    return NULL;
}

qd_status qd_read_ahead_is_far(qd_read_ahead *ahead, const qd_store *store, bool *is_far) {
    qd_far_file *file;
    QD_TRY(qd_find_far_file(&ahead->known, store, &file));
    *is_far = file != NULL;
    return QD_OK;
}

/* A tensor's parts, or its shards, take turns, so the chunk to extend may be any of the last few. */
static chunk *find_extensible(const qd_read_ahead *ahead, const qd_far_file *file, uint64_t at) {
    for (size_t i = ahead->queue.count; i > ahead->n_started && ahead->queue.count - i < N_BUFFERS; i--) {
        chunk *c = &ahead->queue.items[i - 1];
        if (c->file == file && at >= c->start && at <= c->end + MAX_GAP_BYTES &&
            at < c->start + ahead->chunk_bytes)
            return c;
    }
    return NULL;
}

qd_status qd_read_ahead_expect(qd_read_ahead *ahead, uint64_t step, qd_range bytes) {
    qd_far_file *file;
    QD_TRY(qd_find_far_file(&ahead->known, bytes.store, &file));
    if (!file || ahead->chunk_bytes <= MAX_GAP_BYTES) return QD_OK;
    for (uint64_t at = bytes.offset_bytes, end = at + bytes.size_bytes; at < end;) {
        chunk *c = find_extensible(ahead, file, at);
        if (!c) {
            QD_APPEND(ahead->queue, (chunk){.file = file, .start = at, .end = at});
            c = &ahead->queue.items[ahead->queue.count - 1];
            file->n_users++;
        }
        at = qd_min(end, c->start + ahead->chunk_bytes);
        c->end = qd_max(c->end, at);
        c->last_step = step;
    }
    return QD_OK;
}

/* The next chunk that is still needed, or NULL. */
static const chunk *take_chunk(qd_read_ahead *ahead) {
    while (ahead->n_started < ahead->queue.count) {
        const chunk *c = &ahead->queue.items[ahead->n_started++];
        if (c->last_step >= ahead->step) return c;
        c->file->n_users--;
    }
    return NULL;
}

/* Under the lock. */
static qd_status renew(qd_read_ahead *ahead, buffer *b, bool is_crowded) {
    bool is_spent = b->held.last_step < ahead->step ||
                    (is_crowded && b->held.last_step == ahead->step && b->used_step == ahead->step);
    if (b->state != FREE && b->state != READING && is_spent) {
        b->held.file->n_users--;
        b->state = FREE;
    }
    if (b->state != FREE || ahead->n_started == ahead->queue.count) return QD_OK;
    if (!b->bytes) QD_NEED(b->bytes = aligned_alloc(BLOCK_BYTES, ahead->chunk_bytes + BLOCK_BYTES));
    const chunk *c = take_chunk(ahead);
    if (!c) return QD_OK;
    b->held = *c;
    b->held.start -= c->start % BLOCK_BYTES;
    b->held.end = qd_round_up(c->end, BLOCK_BYTES);
    b->turn = ahead->n_turns++;
    b->used_step = 0;
    b->state = WAITING;
    pthread_cond_signal(&ahead->has_work);
    return QD_OK;
}

static qd_status renew_all(qd_read_ahead *ahead, bool is_crowded) {
    qd_status status = QD_OK;
    pthread_mutex_lock(&ahead->lock);
    for (size_t i = 0; status == QD_OK && i < N_BUFFERS; i++)
        status = renew(ahead, &ahead->buffers[i], is_crowded);
    pthread_mutex_unlock(&ahead->lock);
    return status;
}

qd_status qd_read_ahead_reach(qd_read_ahead *ahead, uint64_t step) {
    ahead->step = step;
    while (ahead->queue.count > 0 && ahead->n_threads < N_THREADS &&
           qd_start_thread(&ahead->threads[ahead->n_threads], fill_until_closed, ahead))
        ahead->n_threads++;
    qd_status status = renew_all(ahead, false);
    if (ahead->n_started > ahead->queue.count / 2) {
        ahead->queue.count -= ahead->n_started;
        memmove(ahead->queue.items, ahead->queue.items + ahead->n_started,
                ahead->queue.count * sizeof(chunk));
        ahead->n_started = 0;
    }
    return status;
}

/* Of two that share a block, the earlier is ready first. */
static buffer *await_buffer(qd_read_ahead *ahead, const qd_far_file *file, uint64_t at) {
    buffer *found = NULL;
    pthread_mutex_lock(&ahead->lock);
    for (buffer *b = ahead->buffers; ahead->n_threads > 0 && b < ahead->buffers + N_BUFFERS; b++) {
        bool holds = b->state != FREE && b->held.file == file && at >= b->held.start && at < b->held.end;
        if (holds && (!found || b->turn < found->turn)) found = b;
    }
    while (found && found->state != READY) pthread_cond_wait(&ahead->has_read, &ahead->lock);
    pthread_mutex_unlock(&ahead->lock);
    return found;
}

static bool is_next_in_queue(const qd_read_ahead *ahead, const qd_far_file *file, uint64_t at) {
    for (size_t i = ahead->n_started; i < qd_min(ahead->queue.count, ahead->n_started + N_BUFFERS); i++) {
        const chunk *c = &ahead->queue.items[i];
        if (c->file == file && at >= c->start && at < c->end) return true;
    }
    return false;
}

static void count_cached(qd_read_ahead *ahead, uint64_t n_bytes) {
    ahead->n_cached_bytes += n_bytes;
    if (ahead->n_cached_bytes < BUFFERS_PER_EVICTION * qd_max(ahead->chunk_bytes, MAX_GAP_BYTES)) return;
    ahead->n_cached_bytes = 0;
    qd_far_files_evict(&ahead->known);
}

qd_status qd_read_ahead_fetch(void *context, qd_range wanted, void *bytes, uint64_t *n_fetched) {
    qd_read_ahead *ahead = context;
    qd_far_file *file;
    *n_fetched = 0;
    QD_TRY(qd_find_far_file(&ahead->known, wanted.store, &file));
    if (!file) return QD_OK;
    while (*n_fetched < wanted.size_bytes) {
        uint64_t at = wanted.offset_bytes + *n_fetched;
        buffer *b = await_buffer(ahead, file, at);
        if (!b && is_next_in_queue(ahead, file, at)) {
            QD_TRY(renew_all(ahead, true));
            b = await_buffer(ahead, file, at);
        }
        if (b && (errno = b->error) != 0) return qd_fail_errno("%s: cannot read it", wanted.store->label);
        if (!b || at >= b->held.start + b->n_read) break;
        uint64_t n = qd_min(wanted.size_bytes - *n_fetched, b->held.start + b->n_read - at);
        memcpy((char *)bytes + *n_fetched, b->bytes + (at - b->held.start), n);
        *n_fetched += n;
        b->used_step = ahead->step;
    }
    count_cached(ahead, wanted.size_bytes - (file->direct_fd >= 0 ? *n_fetched : 0));
    return QD_OK;
}
