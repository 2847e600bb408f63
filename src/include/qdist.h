/* libqdist reads tensors, or only some of their rows, straight from a .qd archive.
 *
 *     qdist_archive *archive = NULL;
 *     qdist_reader *reader = NULL;
 *     size_t index;
 *     int64_t ids[] = {7, 50256, 7};
 *     float rows[3][768];
 *     if (qdist_open("gpt2.qd", NULL, &archive) || qdist_find_tensor(archive, "wte.weight", &index) ||
 *         qdist_reader_open(archive, index, NULL, &reader) ||
 *         qdist_read_rows(reader, ids, 3, rows, sizeof rows))
 *         fprintf(stderr, "%s\n", qdist_message());
 *     qdist_reader_close(reader);
 *     qdist_close(archive);
 *
 * Rows      A row is one index of a tensor's first axis, as in NumPy, whichever way the archive folds the
 *           tensor into a matrix. A scalar has one row of one value.
 * Threads   Any function may be called from many threads at once, on the same handles too, except that
 *           nothing may use a handle once it is being closed. The library starts no threads and takes
 *           no locks, so handles also work in the child of a fork.
 * Errors    Nothing prints or exits. After a failure, a new handle is NULL and a buffer's content is
 *           undefined; existing handles stay usable.
 * Structs   The caller sets `struct_bytes` to the struct's size, and zeroes the options that it does not set.
 *           Later versions only add fields at the end, so a program and a library of different ages work
 *           together: fields that the library does not know come back as zeros, and an option that it does
 *           not know is refused unless it is zero.
 * Strings   They are UTF-8 and belong to the archive, as do shapes.
 * The file  It is mapped. It may be deleted or replaced by renaming while it is open, as `qdist convert
 *           --force` does, but not truncated or overwritten in place. */
#ifndef QDIST_H
#define QDIST_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add failures. */
typedef enum {
    QDIST_OK = 0,
    QDIST_FAILED = 1,       /* the file is unreadable, damaged, too new or no archive; or memory ran out */
    QDIST_INVALID = 2,      /* an argument is wrong */
    QDIST_NOT_FOUND = 3,    /* no tensor or side file has that name */
    QDIST_OUT_OF_RANGE = 4, /* no row, tensor or side file has that index */
} qdist_status;

/* Of the library, as "MAJOR.MINOR.PATCH". */
const char *qdist_version(void);

/* Why the calling thread's last call failed; valid until its next call. Names and paths in it are not
 * escaped. */
const char *qdist_message(void);

/* ---- Archives ---- */

typedef struct qdist_archive qdist_archive;

enum {
    /* Checks each slice of a tensor (about 2M values) against its checksum the first time that it is read.
     * Without this flag, damaged weights decode to wrong values. The list of tensors and the side files are
     * always checked. */
    QDIST_VERIFY = 1,
};

typedef struct {
    size_t struct_bytes;
    uint64_t flags;
} qdist_open_options;

/* Reads the list of tensors and none of their values. `options` may be NULL. */
qdist_status qdist_open(const char *path, const qdist_open_options *options, qdist_archive **archive);

/* Accepts NULL. Readers that are still open keep working, and the last one unmaps the file. */
void qdist_close(qdist_archive *archive);

/* A hash of the checksums that the archive holds: equal for copies, and different if anything in it is. */
uint64_t qdist_fingerprint(const qdist_archive *archive);

/* ---- Tensors ---- */

typedef struct {
    size_t struct_bytes;
    const char *name;
    const char *dtype;  /* the original's, spelt as in safetensors: "F32", "BF16", "I64" */
    const char *scheme; /* with its options: "none", "int4:group=64" */
    size_t n_dims;
    const uint64_t *shape;
    uint64_t n_rows, row_values;   /* the first axis, and the product of the others */
    uint64_t view_rows, view_cols; /* the matrix that the scheme saw */
    uint64_t stored_bytes;         /* 0 for a tied name */
    double rel_error;              /* the Frobenius norm of (decoded - original) over the original's */
    size_t owner;        /* its own index; for a tied name, that of the earlier tensor whose values it has */
    uint32_t dtype_bits; /* of one value of `dtype` */
    uint32_t is_float;   /* 1 if it can be read as F32: F16, BF16, F32, F64, F8_E4M3 and the like */
} qdist_tensor_info;

/* Tensors are numbered from 0 in the archive's order. Each tied name counts as one. */
size_t qdist_tensor_count(const qdist_archive *archive);

/* Also finds a head that only config.json ties to the embedding, or the reverse, and gives the index of the
 * one that is stored. */
qdist_status qdist_find_tensor(const qdist_archive *archive, const char *name, size_t *index);
qdist_status qdist_describe_tensor(const qdist_archive *archive, size_t index, qdist_tensor_info *info);

/* ---- Side files: config.json, the tokenizer and so on ---- */

typedef struct {
    size_t struct_bytes;
    const char *name; /* a relative path */
    uint64_t n_bytes;
} qdist_file_info;

size_t qdist_file_count(const qdist_archive *archive);
qdist_status qdist_find_file(const qdist_archive *archive, const char *name, size_t *index);
qdist_status qdist_describe_file(const qdist_archive *archive, size_t index, qdist_file_info *info);
qdist_status qdist_read_file(const qdist_archive *archive, size_t index, void *buffer, size_t buffer_bytes);

/* ---- Reading values ---- */

/* One tensor, ready to be decoded into one dtype. Opening one can cost as much as reading the tensor's stored
 * bytes once, so keep it for as long as rows are wanted. */
typedef struct qdist_reader qdist_reader;

enum {
    /* Gives the tensor's own dtype, exactly as `qdist restore` writes it. Without this flag a tensor that
     * `is_float` is given as F32, and any other as it is. */
    QDIST_OWN_DTYPE = 1,
};

typedef struct {
    size_t struct_bytes;
    uint64_t flags;
    /* The most memory for keeping frequent rows decoded, bookkeeping included. With 0, or too little for a
     * few rows, there is no cache. It serves qdist_read_rows and qdist_pool, and never changes a value. */
    uint64_t cache_bytes;
} qdist_reader_options;

/* `options` may be NULL. */
qdist_status qdist_reader_open(qdist_archive *archive, size_t index, const qdist_reader_options *options,
                               qdist_reader **reader);

/* Accepts NULL. */
void qdist_reader_close(qdist_reader *reader);

/* These three write rows one after another, in C order, and fail if `buffer_bytes` is too few. The buffer is
 * aligned as its dtype requires. F4 and F6 values stay packed, so their rows can be read singly only if each
 * is a whole number of bytes. */
qdist_status qdist_read_all(qdist_reader *reader, void *buffer, size_t buffer_bytes);
qdist_status qdist_read_range(qdist_reader *reader, uint64_t first_row, uint64_t n_rows, void *buffer,
                              size_t buffer_bytes);

/* Ids may repeat and come in any order; a negative one is out of range. Long lists are faster, row for row.
 */
qdist_status qdist_read_rows(qdist_reader *reader, const int64_t *ids, size_t n_ids, void *buffer,
                             size_t buffer_bytes);

enum { QDIST_SUM = 0, QDIST_MEAN = 1 };

/* Bag b holds ids[offsets[b]] up to, but without, ids[offsets[b + 1]]. The last bag ends at n_ids. */
typedef struct {
    size_t struct_bytes;
    const int64_t *ids;
    size_t n_ids;
    const int64_t *offsets; /* one for each bag; they start at 0 and never fall or pass n_ids */
    size_t n_bags;
    const float *weights; /* one for each id, or NULL */
    uint64_t mode;        /* QDIST_SUM, or QDIST_MEAN, which divides that sum by the bag's number of ids */
} qdist_bags;

/* Writes one row for each bag: the sum of its rows times their weights, added in order in F32. An empty bag
 * gives zeros. The reader must give F32. */
qdist_status qdist_pool(qdist_reader *reader, const qdist_bags *bags, float *buffer, size_t buffer_bytes);

/* The hit rate is n_hits / (n_hits + n_misses). All are 0 if the reader has no cache. */
typedef struct {
    size_t struct_bytes;
    uint64_t n_hits, n_misses; /* in rows, since the reader was opened */
    uint64_t n_rows, max_rows; /* that it holds, and can hold */
    uint64_t n_bytes;          /* that it takes when full: at most `cache_bytes` */
} qdist_cache_info;

qdist_status qdist_describe_cache(const qdist_reader *reader, qdist_cache_info *info);

#ifdef __cplusplus
}
#endif

#endif
