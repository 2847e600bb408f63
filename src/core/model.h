/* A checkpoint's metadata: its tensors, where their bytes lie, and its other files.
 * A source describes what it found with one, and a plan describes what a sink is to write with another. */
#ifndef QD_MODEL_H
#define QD_MODEL_H

#include "arena.h"
#include "dtype.h"
#include "grid.h"
#include "identity.h"
#include "spec.h"

enum {
    QD_MAX_DIMS = 32,
    QD_MAX_NAME_BYTES = 4096,
    QD_MAX_TENSORS = 10 * 1000 * 1000,
    QD_MAX_SIDE_FILES = 10 * 1000,
};
#define QD_MAX_ELEMENTS ((uint64_t)1 << 48)

typedef enum {
    QD_STORE_FILE,     /* bytes of a file */
    QD_STORE_DEFLATE,  /* what a compressed range of another store holds */
    QD_STORE_MEMORY,   /* travels with the work, so it holds only small tensors */
    QD_STORE_HDF5,     /* datasets of an HDF5 file, reached by hyperslab */
    QD_STORE_GAUSSIAN, /* an endless seeded stream of BF16 weights */
} qd_store_kind;

typedef struct qd_store qd_store;

typedef struct {
    const qd_store *store;
    uint64_t offset_bytes, size_bytes;
} qd_range;

/* The places in compressed data at which a rank can go on reading. */
enum { QD_MAX_STREAMS = 16 };

struct qd_store {
    qd_store_kind kind;
    const char *path;  /* of the file that it is, or lies in */
    const char *label; /* the path by which the user knows it */
    uint64_t size_bytes;
    uint64_t seed;
    const void *bytes;                 /* in memory */
    qd_range compressed;               /* raw deflate data; or, if there is an index, a gzip file */
    const struct qd_gzip_index *index; /* see inflating.h */
    uint64_t n_points;
    bool is_incidental; /* a side file such as a model card, whose permissions bind only its own copy */
};

/* Whether it is the file at its path, rather than something inside one or made up. */
static inline bool qd_is_whole_file(const qd_store *store) {
    return store->kind == QD_STORE_FILE || store->kind == QD_STORE_HDF5;
}

/* A CRC-32 that the source recorded for some of its bytes. */
typedef struct {
    qd_range bytes;
    uint32_t value;
    bool is_planned; /* some task checks it */
} qd_crc;

enum { QD_BOX_BIG_ENDIAN = 1, QD_BOX_NEGATED = 2, QD_BOX_CONJUGATED = 4 };

/* A block of an array's elements. The one at origin + i lies sum(i * strides) elements into `bytes`. */
typedef struct {
    qd_range bytes;
    const uint64_t *origin, *extent, *strides;
    unsigned flags;
    qd_crc *crc; /* of the storage that it lies in, which boxes may share; or NULL */
} qd_box;

/* Of a chunked HDF5 dataset. */
typedef struct {
    uint32_t n_bytes;
    uint32_t n_cols : 31; /* 0 unless the last axis is cut */
    bool is_compressed : 1;
} qd_chunking;

/* How a file departs from C order along an array's first axis. Zeros mean that it does not. */
typedef struct {
    uint8_t flipped_bits; /* of every byte */
    bool pads_rows;       /* with zeros, to whole 32-bit words */
    bool packs_rows;      /* bytes below 16: a 32-bit word holds a column of QD_PACKED_ROWS rows */
} qd_arrangement;

enum { QD_PACKED_ROWS = 8 };

/* Its elements are in `boxes`, if it has any (see boxes.h), or come from `expr` (see expr.h), and are
 * otherwise little-endian in `store`. A sink may instead cut it along its first axis into `pieces`, which it
 * places one by one. They are equal but for the last, and long enough that no slice meets more than two. */
typedef struct qd_array {
    qd_dtype dtype;
    uint8_t n_dims;
    qd_arrangement arrangement;
    const uint64_t *shape;
    const qd_store *store;
    const char *dataset; /* that only HDF5 can read */
    uint64_t offset_bytes;
    const qd_box *boxes;
    union {
        const uint64_t *box_reach; /* if it has boxes: the largest extent of one on each axis, or NULL */
        struct qd_array *pieces;   /* if n_pieces is not 0, which it is only in an output */
    };
    const struct qd_expr *expr; /* `store` is then that of its first leaf */
    union {
        qd_chunking chunk;        /* of that dataset */
        uint64_t dataset_address; /* in an HDF5 output: of the header of the dataset that it lies in */
    };
    uint32_t n_boxes, n_pieces;
    uint32_t crc;             /* of a part or piece that has been written, if its sink asked for one */
    bool has_scattered_boxes; /* reading a little of it means many short reads */
} qd_array;

typedef struct {
    uint64_t stored; /* of the bytes that hold the slice */
    uint64_t source; /* of the values that they were made from */
} qd_slice_checksums;

/* What an imatrix says of a matrix's inputs. Each array has a set for each equal share of the matrix's rows,
 * or one for all. In a dry run before a calibration they have no store. */
typedef struct {
    qd_array sums;          /* F32 [sets, columns] */
    qd_array order, factor; /* see hessian.h */
    bool has_hessian;
} qd_importance;

#define QD_UNTIED SIZE_MAX

/* The packing of a weight whose groups are no runs of columns. */
#define QD_UNORDERED_GROUPS "g_idx"

typedef struct {
    const char *name;
    qd_dtype dtype; /* of the original values, however they are stored */
    uint32_t n_dims;
    const uint64_t *shape;
    qd_extent view;
    const qd_spec *scheme;
    uint32_t n_parts;
    uint32_t shard; /* which of the original's files held it */
    qd_array *parts;
    qd_extent slice;
    qd_slice_checksums *checksums; /* one a slice, or NULL */
    double rel_error;              /* NaN until it is measured */
    double mean_row_error;         /* what storing only the mean row would give, or NaN */
    const char *reason;            /* why the recipe's scheme left it alone, or NULL */
    size_t tied_to;                /* an earlier tensor of which this is another name, or QD_UNTIED */

    qd_identity identity;
    const qd_importance *importance; /* or NULL */
    const char *alias;               /* what the output's format calls it, or NULL; globs match this too */
    const char *former_name;         /* if the source was renamed, the name that globs match too; or NULL */
    const char *packing;             /* of another library's integer codes, such as "nf4", or NULL */
    float sensitivity;               /* see imatrix_names.h */
    uint32_t factor_tensor;          /* the index of the one in which GGUF keeps its global scale, or 0 */
    uint32_t least_rows;             /* that the output takes at once, or 0 */
    bool has_sensitivity;
    bool is_compensated : 1; /* in a plan: errors pass from column to column */
    bool is_spare : 1;       /* the output can do without it */
    bool
        has_joined_scales : 1; /* from tensors that no output describes, so `none` decodes it: see packed.h */
    bool is_scales : 1;        /* it was one of those tensors */
} qd_tensor;

/* Side files under this prefix are not the user's: they let a sink rebuild the original's form. */
#define QD_FORM_PREFIX ".qdist/"

typedef struct {
    const char *name; /* a relative path */
    uint64_t size_bytes;
    const void *bytes; /* if it is in memory; otherwise it lies in `store` */
    const qd_store *store;
    uint64_t offset_bytes;
    const uint64_t *checksum; /* or NULL */
} qd_side_file;

/* Starts as zeros. Everything that it points to lives in its arena or in that of the model it derives from.
 */
typedef struct qd_model {
    const char *path;
    const char *format;
    const char *source_format; /* the original's, which differs from `format` in an archive */
    unsigned format_version;   /* of an archive */
    const char *recipe_json;   /* that made an archive, or NULL */
    void *format_state;        /* private to the format that opened it */
    QD_LIST(qd_tensor) tensors;
    QD_LIST(qd_tensor) replaced; /* others now stand for their bytes, but their checksums still apply */
    QD_LIST(const char *) dropped_names; /* which a glob may still match */
    QD_LIST(qd_side_file) files;
    const char *folder;                /* that the side files were found in, or NULL */
    QD_LIST(const char *) spare_files; /* in it, and unopened: see side_files.h */
    QD_LIST(qd_store *) stores;
    QD_LIST(const char *) notes; /* what the user should know */
    const char *warning;         /* the one of them to tell before the work; or NULL */
    uint64_t n_elements;
    bool is_renamed;      /* its tensors have the names that --rename gives already */
    bool has_masters;     /* its F32 tensors are a trainer's, so a cast is meant for the small ones too */
    size_t n_left_packed; /* weights whose codes and scales stay apart, as the recipe gives them no scheme */
    const char *activations;      /* the type to which its config has a runtime round them, or NULL */
    uint64_t importance_checksum; /* 0 if no tensor has an importance */
    struct qd_model *next_input;  /* see qd_model_add_input */
    qd_arena arena;
} qd_model;

void qd_model_free(qd_model *model);

/* An empty model for a further input, such as an adapter. It is freed with `model`, which may therefore use
 * its tensors and files. */
qd_status qd_model_add_input(qd_model *model, qd_model **input);

/* Once that input is open: every rank must see its files too, and no output may replace them. */
qd_status qd_model_share_stores(qd_model *model, const qd_model *input);

qd_status qd_model_add_store(qd_model *model, qd_store store, qd_store **added);

/* Adds a tensor of scheme `none` and checks it against the limits. It copies the name and shape. The caller
 * says where parts[0] lies. *added is valid until the next tensor is added. */
qd_status qd_model_add_tensor(qd_model *model, const char *name, qd_dtype dtype, const uint64_t *shape,
                              size_t n_dims, qd_tensor **added);

qd_status qd_model_add_tied_name(qd_model *model, const char *name, size_t owner);

/* Moves the tensors that `is_replaced` marks to `replaced`. */
qd_status qd_model_replace(qd_model *model, const bool *is_replaced);

/* Takes out the tensors that `is_dropped` marks, so that their bytes are not read at all. */
qd_status qd_model_drop(qd_model *model, const bool *is_dropped);

/* Puts a tensor that is made from one of the model's in its place. The checksums of that one still apply. */
qd_status qd_model_substitute(qd_model *model, qd_tensor *tensor, qd_tensor edited);

/* Copies the name, and refuses one that could leave an output folder. */
qd_status qd_model_add_file(qd_model *model, qd_side_file file);

const qd_side_file *qd_model_find_file(const qd_model *model, const char *name);

QD_PRINTF(2) qd_status qd_model_note(qd_model *model, const char *format, ...);

/* Makes the last note the warning. */
static inline void qd_model_stress_note(qd_model *model) {
    model->warning = model->notes.items[model->notes.count - 1];
}

/* Against the limits. */
qd_status qd_check_name(const char *name);

/* Not empty, not absolute, and without empty, "." or ".." components. */
bool qd_is_inner_path(const char *path);

/* Whether a member of this name could be unpacked outside the folder, here or on Windows. */
bool qd_may_escape(const char *name);

bool qd_is_form_file(const qd_side_file *file);

/* Megatron stacks the layers of a tensor, and then leaves the layer's number out of its name. */
bool qd_is_stacked(const char *name, size_t n_dims);

/* The matrix that schemes see. */
qd_extent qd_default_view(const char *name, qd_dtype dtype, const uint64_t *shape, size_t n_dims);

uint64_t qd_shape_elements(const uint64_t *shape, size_t n_dims);
uint64_t qd_array_bytes(const qd_array *array);

bool qd_is_arranged(const qd_array *array);

/* What the array takes in its file, with its arrangement. */
uint64_t qd_arranged_bytes(const qd_array *array);

/* As stored: 0 for a tied name. */
uint64_t qd_tensor_bytes(const qd_tensor *tensor);

static inline uint64_t qd_tensor_elements(const qd_tensor *tensor) {
    return tensor->view.n_rows * tensor->view.n_cols;
}

/* Whether the output stores it together with its layer's other experts, under their one alias. */
static inline bool qd_is_in_stack(const qd_tensor *tensor) {
    return tensor->alias && tensor->identity.has_expert;
}

static inline uint64_t qd_tensor_slices(const qd_tensor *tensor) {
    return qd_grid_count(qd_whole(tensor->view), tensor->slice);
}

#endif
