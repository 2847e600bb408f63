/* A rank writes a few *streams* at once, such as codes and scales, each in order. A stream collects in a
 * buffer, which is written when it is full, or when the rank has begun too many other streams since.
 *
 * At first only small writes are collected, and the rank does all writing itself: a copy would cost more than
 * a call that does not wait. Once many writes in a row have slept, a thread takes over, and large writes are
 * collected too, in large buffers. At most half of the buffers of a size collect, so the rest keep it busy.
 *
 * Only the buffers' states and the first failure are shared with the thread. */
#include "write_behind.h"

#include "arithmetic.h"
#include "h5.h"
#include "threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N_SMALL = 16, N_LARGE = 4, N_BUFFERS = N_SMALL + N_LARGE };
enum { MAX_SMALL_BYTES = 1 << 18, SMALL_PER_MEMORY = 128, WRITES_PER_SMALL = 4, SLEEPS_FOR_A_THREAD = 8 };
enum { MAX_ELEMENT_BYTES = 8 }; /* HDF5 writes whole elements */

typedef struct {
    enum { FREE, COLLECTING, QUEUED } state;
    qd_open_file *file;
    uint64_t dataset, offset_bytes, n_bytes, capacity;
    uint64_t turn; /* when it was last added to, or queued */
    char *bytes;
} buffer;

struct qd_write_behind {
    buffer buffers[N_BUFFERS];
    uint64_t n_turns, n_sleeping_writes;
    bool has_thread, is_closing;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_changed;
    struct {
        bool has_come, blames_system;
        char message[QD_MESSAGE_BYTES];
    } failure;
};

qd_status qd_write_behind_open(qd_write_behind **behind, uint64_t memory_bytes, uint64_t thread_bytes) {
    QD_NEED(*behind = malloc(sizeof **behind));
    **behind = (qd_write_behind){.lock = PTHREAD_MUTEX_INITIALIZER, .has_changed = PTHREAD_COND_INITIALIZER};
    for (size_t i = 0; i < N_BUFFERS; i++) {
        uint64_t n_bytes =
            i < N_SMALL ? qd_min(memory_bytes / SMALL_PER_MEMORY, MAX_SMALL_BYTES) : thread_bytes / N_LARGE;
        (*behind)->buffers[i].capacity = n_bytes - n_bytes % MAX_ELEMENT_BYTES;
    }
    return QD_OK;
}

void qd_write_behind_close(qd_write_behind *behind) {
    if (!behind) return;
    pthread_mutex_lock(&behind->lock);
    behind->is_closing = true;
    pthread_cond_signal(&behind->has_changed);
    pthread_mutex_unlock(&behind->lock);
    if (behind->has_thread) pthread_join(behind->thread, NULL);
    for (size_t i = 0; i < N_BUFFERS; i++) free(behind->buffers[i].bytes);
    free(behind);
}

/* Under the lock, which it lets go meanwhile. Messages belong to their thread, so a failure's is kept. */
static void write_out(qd_write_behind *behind, buffer *b) {
    unsigned long n_failures = qd_count_system_failures();
    bool had_failed = behind->failure.has_come;
    pthread_mutex_unlock(&behind->lock);
    qd_status status =
        had_failed ? QD_OK : qd_open_file_write(b->file, b->dataset, b->offset_bytes, b->n_bytes, b->bytes);
    pthread_mutex_lock(&behind->lock);
    b->state = FREE;
    if (status == QD_OK) return;
    behind->failure.has_come = true;
    behind->failure.blames_system = qd_count_system_failures() > n_failures;
    snprintf(behind->failure.message, sizeof behind->failure.message, "%s", qd_message());
}

static buffer *find_oldest(buffer *first, size_t n_buffers, unsigned state) {
    buffer *oldest = NULL;
    for (buffer *b = first; b < first + n_buffers; b++)
        if (b->state == state && (!oldest || b->turn < oldest->turn)) oldest = b;
    return oldest;
}

static void *write_until_closed(void *context) {
    qd_write_behind *behind = context;
    qd_h5_start_thread();
    pthread_mutex_lock(&behind->lock);
    while (!behind->is_closing) {
        buffer *next = find_oldest(behind->buffers, N_BUFFERS, QUEUED);
        if (next) {
            write_out(behind, next);
            pthread_cond_signal(&behind->has_changed);
        } else {
            pthread_cond_wait(&behind->has_changed, &behind->lock);
        }
    }
    pthread_mutex_unlock(&behind->lock);
    return NULL;
}

static void count_write(qd_write_behind *behind, long n_earlier_sleeps) {
    if (behind->buffers[N_SMALL].capacity <= behind->buffers[0].capacity) return;
    behind->n_sleeping_writes = qd_count_sleeps() > n_earlier_sleeps ? behind->n_sleeping_writes + 1 : 0;
}

/* All that follows runs on the rank's own thread, and the static functions under the lock. */
static void submit(qd_write_behind *behind, buffer *b) {
    b->state = QUEUED;
    b->turn = behind->n_turns++;
    if (behind->has_thread) {
        pthread_cond_signal(&behind->has_changed);
        return;
    }
    long n_sleeps = qd_count_sleeps();
    write_out(behind, b);
    count_write(behind, n_sleeps);
}

static buffer *find_stream(qd_write_behind *behind, const qd_open_file *file, uint64_t dataset,
                           uint64_t offset_bytes) {
    for (buffer *b = behind->buffers; b < behind->buffers + N_BUFFERS; b++)
        if (b->state == COLLECTING && b->file == file && b->offset_bytes + b->n_bytes == offset_bytes &&
            b->dataset == dataset)
            return b;
    return NULL;
}

static buffer *await_free(qd_write_behind *behind, bool is_large) {
    buffer *first = behind->buffers + (is_large ? N_SMALL : 0);
    size_t n_buffers = is_large ? N_LARGE : N_SMALL, n_collecting = 0;
    for (size_t i = 0; i < n_buffers; i++) n_collecting += first[i].state == COLLECTING;
    if (n_collecting >= n_buffers / 2) submit(behind, find_oldest(first, n_buffers, COLLECTING));
    for (;; pthread_cond_wait(&behind->has_changed, &behind->lock))
        for (size_t i = 0; i < n_buffers; i++)
            if (first[i].state == FREE) return &first[i];
}

static qd_status begin_stream(buffer *b, qd_open_file *file, uint64_t dataset, uint64_t offset_bytes) {
    if (!b->bytes) QD_NEED(b->bytes = malloc(b->capacity));
    b->dataset = dataset;
    b->state = COLLECTING;
    b->file = file;
    b->offset_bytes = offset_bytes;
    b->n_bytes = 0;
    return QD_OK;
}

static qd_status collect(qd_write_behind *behind, qd_open_file *file, uint64_t dataset, uint64_t offset_bytes,
                         uint64_t n_bytes, const char *bytes, bool is_large) {
    for (uint64_t done = 0, n; done < n_bytes; done += n) {
        buffer *b = find_stream(behind, file, dataset, offset_bytes + done);
        if (!b) {
            b = await_free(behind, behind->has_thread && (is_large || done > 0));
            QD_TRY(begin_stream(b, file, dataset, offset_bytes + done));
        }
        n = qd_min(n_bytes - done, b->capacity - b->n_bytes);
        pthread_mutex_unlock(&behind->lock);
        memcpy(b->bytes + b->n_bytes, bytes + done, n);
        pthread_mutex_lock(&behind->lock);
        b->n_bytes += n;
        b->turn = behind->n_turns++;
        if (b->n_bytes == b->capacity) submit(behind, b);
    }
    return QD_OK;
}

static qd_status unlock_with_outcome(qd_write_behind *behind, qd_status status) {
    if (behind->failure.has_come) status = qd_fail("%s", behind->failure.message);
    if (behind->failure.blames_system) qd_blame_system();
    pthread_mutex_unlock(&behind->lock);
    return status;
}

qd_status qd_write_behind_add(qd_write_behind *behind, qd_open_file *file, uint64_t dataset,
                              uint64_t offset_bytes, uint64_t n_bytes, const void *bytes) {
    if (!behind->has_thread && behind->n_sleeping_writes >= SLEEPS_FOR_A_THREAD)
        behind->has_thread = qd_start_thread(&behind->thread, write_until_closed, behind);
    bool is_large = n_bytes > behind->buffers[0].capacity / WRITES_PER_SMALL;
    if (is_large && !behind->has_thread) {
        long n_sleeps = qd_count_sleeps();
        QD_TRY(qd_open_file_write(file, dataset, offset_bytes, n_bytes, bytes));
        count_write(behind, n_sleeps);
        return QD_OK;
    }
    pthread_mutex_lock(&behind->lock);
    return unlock_with_outcome(behind,
                               collect(behind, file, dataset, offset_bytes, n_bytes, bytes, is_large));
}

qd_status qd_write_behind_flush(qd_write_behind *behind) {
    pthread_mutex_lock(&behind->lock);
    for (buffer *b; (b = find_oldest(behind->buffers, N_BUFFERS, COLLECTING));) submit(behind, b);
    while (find_oldest(behind->buffers, N_BUFFERS, QUEUED))
        pthread_cond_wait(&behind->has_changed, &behind->lock);
    return unlock_with_outcome(behind, QD_OK);
}
