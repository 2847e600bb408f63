/* Moving ranges of an open file's datasets, by hyperslab. */
#ifndef QD_H5_DATASETS_H
#define QD_H5_DATASETS_H

#include "h5.h"
#include "model.h"

typedef struct {
    bool is_open;
    char *path; /* a reader knows it by this, and a writer by its address */
    uint64_t address;
    hid_t id, type, space;
    uint64_t last_use;
} qd_h5_dataset;

enum { QD_H5_MAX_OPEN_DATASETS = 16 };

/* Starts as zeros, but for the first three fields. */
typedef struct {
    hid_t id; /* of the file */
    uint64_t chunk_cache_bytes;
    size_t n_slots; /* a writer alternates between parts; a reader keeps one chunk cache */
    qd_h5_dataset datasets[QD_H5_MAX_OPEN_DATASETS];
    uint64_t clock;
} qd_h5_datasets;

/* The range is of the dataset's elements in C order. */
qd_status qd_h5_datasets_read(qd_h5_datasets *file, const qd_array *array, uint64_t offset_bytes,
                              uint64_t n_bytes, void *bytes);

/* The range is of the file, and lies within the contiguous dataset whose header has that address. A path
 * would cost several reads more. */
qd_status qd_h5_datasets_write(qd_h5_datasets *file, uint64_t address, uint64_t offset_bytes,
                               uint64_t n_bytes, const void *bytes);

/* Closes the file too. */
qd_status qd_h5_datasets_close(qd_h5_datasets *file);

#endif
