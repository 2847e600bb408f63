/* Reading the bytes of stores: files, deflate streams inside other stores, and memory. */
#ifndef QD_READER_H
#define QD_READER_H

#include "model.h"
#include "text.h"

/* Supplies the first *n_fetched of a file's bytes that are wanted, perhaps none, in place of a read. */
typedef qd_status qd_fetcher(void *context, qd_range wanted, void *bytes, uint64_t *n_fetched);

/* Keeps files open and streams where they were left, so that reading on is cheap. It starts as zeros. */
typedef struct {
    struct qd_reader_state *state;
    qd_fetcher *fetch; /* or NULL */
    void *fetch_context;
} qd_reader;

void qd_reader_close(qd_reader *reader);

/* Lets later readers of a gzip file's content start where this one stopped. */
void qd_reader_bookmark(const qd_reader *reader, const qd_store *store);

/* `at` counts from the range's start. Reading past its end fails as truncation. Messages name the store. */
qd_status qd_range_read(qd_reader *reader, qd_range range, uint64_t at, uint64_t n_bytes, void *bytes);

/* The same, for a few bytes that more small reads will follow, which then take no call to the storage. */
qd_status qd_range_read_header(qd_reader *reader, qd_range range, uint64_t at, uint64_t n_bytes, void *bytes);

/* Appends the whole range. The caller has checked its size against a limit. */
qd_status qd_range_load(qd_reader *reader, qd_range range, qd_text *content);

/* Adds a file to the model's stores, and gives the whole of it. */
qd_status qd_add_file_range(qd_model *model, const char *path, qd_range *range);

/* Likewise for bytes in memory, which must outlive the model. */
qd_status qd_add_memory_range(qd_model *model, const char *label, const void *bytes, uint64_t n_bytes,
                              qd_range *range);

/* The caller has checked that the part lies within the range. */
static inline qd_range qd_subrange(qd_range range, uint64_t at, uint64_t n_bytes) {
    return (qd_range){range.store, range.offset_bytes + at, n_bytes};
}

#endif
