/* The files of torch.save, wherever they lie: alone, as shards, in a .nemo, or as the chunks of a DCP.
 * Messages give the tensor and the cause; the caller adds the file. */
#ifndef QD_TORCH_H
#define QD_TORCH_H

#include "format.h"
#include "output.h"
#include "pickle.h"

/* A torch file's `form` is a name under QD_FORM_PREFIX, such as ".qdist/nemo/mp_rank_00", that no other torch
 * file of the model has. Its form files are named by these endings. */
#define QD_TORCH_FORM QD_FORM_PREFIX "torch" /* of a model with one torch file */
#define QD_TORCH_PLAIN_ENDING ".plain.pkl"   /* the pickle, if it holds only tensors and their containers */
#define QD_TORCH_TREE_ENDING ".tree.pkl"     /* the pickle otherwise; a sink that leaves it unused says so */
#define QD_TORCH_STORAGE_ENDING                                                                              \
    ".storage-" /* and a key: data that the pickle needs and no named tensor has */

/* Adds the tensors of a zip or legacy file. `prefix`, such as "" or "mp_rank_00.", goes before each name.
 * With a NULL `form`, no form files are kept. */
qd_status qd_torch_read(qd_reader *reader, qd_model *model, qd_range range, const char *prefix,
                        const char *form);

/* Likewise for a file of its own, which the messages name. */
qd_status qd_torch_read_file(qd_model *model, const char *path, const char *form);

typedef struct {
    qd_dtype dtype;
    size_t n_dims;
    uint64_t shape[QD_MAX_DIMS], strides[QD_MAX_DIMS];
    qd_box box; /* its extent and strides point at the arrays above, and its origin is NULL */
} qd_torch_bare;

/* Describes a file that holds one tensor and nothing else. The model gains no tensor. */
qd_status qd_torch_read_bare(qd_reader *reader, qd_model *model, qd_range range, qd_torch_bare *bare);

/* A zip that has been laid out. It lives in the model's arena. Its sink sets `needs_crcs`. */
typedef struct qd_torch_zip qd_torch_zip;

typedef struct {
    const qd_output_file *file;
    uint64_t offset_bytes; /* a multiple of 64, if the zip is to be mapped in place */
} qd_torch_place;

/* Places some of the model's tensors, whose names start with `prefix`, and names them without it. They go
 * into the object tree of `form`, or into a flat state dict if that is NULL, has no form files, or does not
 * fit the names (which it notes). Takes those form files out of the model. Writes nothing. Tied names share a
 * storage, so the sink may set `holds_tied_names`. */
qd_status qd_torch_lay_out(qd_model *model, qd_torch_place place, qd_tensor *first, size_t n_tensors,
                           const char *prefix, const char *form, qd_torch_zip **zip);

/* Likewise for a chosen list of the model's tensors. */
qd_status qd_torch_lay_out_list(qd_model *model, qd_torch_place place, qd_tensor *const *tensors,
                                size_t n_tensors, const char *form, qd_torch_zip **zip);

/* Likewise for one bare tensor, which is not a tied name. */
qd_status qd_torch_lay_out_bare(qd_model *model, qd_torch_place place, qd_tensor *tensor, qd_torch_zip **zip);

uint64_t qd_torch_zip_bytes(const qd_torch_zip *zip);

/* During `finish`, with the file open: writes all but the tensors. */
qd_status qd_torch_write(const qd_torch_zip *zip);

/* A zip that is a file of its own. */
typedef struct {
    qd_output_file *file;
    qd_torch_zip *zip;
} qd_torch_file;

/* Creates the file `name` in the output, and lays out the tensors in it. */
qd_status qd_torch_create_file(qd_model *model, qd_output *output, const char *name,
                               qd_tensor *const *tensors, size_t n_tensors, const char *form,
                               qd_torch_file *created);
qd_status qd_torch_finish_file(const qd_torch_file *created);

/* From a global such as "torch.bfloat16". The failure names the dtype. */
qd_status qd_torch_dtype(const char *global, qd_dtype *dtype);

/* The name within the module `torch`, such as "bfloat16". Fails if torch has no such dtype. */
qd_status qd_torch_dtype_name(qd_dtype dtype, const char **name);

extern const qd_format qd_format_torch;

#endif
