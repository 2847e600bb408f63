/* The one pass over a gzip file, which checks it and makes it a store that can be read anywhere. */
#ifndef QD_GZIP_H
#define QD_GZIP_H

#include "inflating.h"

typedef struct qd_gzip_scan qd_gzip_scan;

/* What it keeps lives in the model. It must be closed even after a failure. */
qd_status qd_gzip_scan_open(qd_model *model, qd_reader *reader, qd_range compressed, qd_gzip_scan **scan);
void qd_gzip_scan_close(qd_gzip_scan *scan);

enum { QD_GZIP_HISTORY_BYTES = 4096 };

/* Gives the content's next piece, which is empty at the end and valid until the next call. Up to
 * QD_GZIP_HISTORY_BYTES of the content before it lie before it in memory too. It heeds a request to stop. */
qd_status qd_gzip_scan_next(qd_gzip_scan *scan, qd_excerpt *piece);

/* Copies a part of the present piece or of its history into the store's excerpts. */
qd_status qd_gzip_scan_keep(qd_gzip_scan *scan, uint64_t offset_bytes, uint64_t n_bytes);

/* Says that reads will start in the present piece. Where that goes on, there are more access points. */
void qd_gzip_scan_expect_reads(qd_gzip_scan *scan);

/* After the empty piece, adds the store to the model. */
qd_status qd_gzip_scan_finish(qd_gzip_scan *scan, qd_range *content);

/* Inflates what it can of a gzip file's first bytes. Returns how many bytes came out. */
size_t qd_gzip_peek(const void *compressed, size_t n_compressed, void *bytes, size_t capacity);

#endif
