/* The two containers of torch.save. Each holds a pickle, and the storages that its persistent ids name:
 *
 *   zip     FOLDER/data.pkl, FOLDER/data/KEY for each storage, and perhaps FOLDER/byteorder
 *   legacy  five pickles: a magic number, a version, facts about the host, the object, a list of keys;
 *           then for each key an i64 count of elements, and the elements in little-endian order
 */
#ifndef QD_TORCH_CONTAINER_H
#define QD_TORCH_CONTAINER_H

#include "dtype.h"
#include "pickle.h"
#include "status.h"

typedef struct {
    const char *dtype_name;
    unsigned n_bytes;
    unsigned n_number_bytes; /* what byte order applies to: half of a complex element */
} qd_torch_element;

/* From a global such as "torch.FloatStorage". It knows those of dtypes that qdist does not read, too. */
qd_status qd_torch_storage_element(const char *global, qd_torch_element *element);

/* "FloatStorage", or NULL for a dtype that needs an untyped storage. */
const char *qd_torch_storage_class(qd_dtype dtype);

/* A persistent id is a tuple of these. Only the legacy format has the last. */
enum { QD_ID_TAG, QD_ID_CLASS, QD_ID_KEY, QD_ID_DEVICE, QD_ID_COUNT, QD_ID_VIEW };

typedef struct {
    const char *key;
    qd_torch_element element;
    qd_range bytes; /* without a store if the file lacks it */
    qd_crc *crc;
    qd_py *saved_id; /* the caller's */
} qd_torch_storage;

/* Starts as zeros. */
typedef struct {
    qd_py *root;
    QD_LIST(qd_torch_storage) storages; /* sorted by key */
    bool is_big_endian, is_torchscript;
    qd_arena arena; /* holds the pickle's values */
} qd_torch_container;

bool qd_torch_is_zip(const void *head, size_t n_bytes);
bool qd_torch_is_legacy(const void *head, size_t n_bytes);

/* Close it after a failure too. Stores and CRCs go to the model. */
qd_status qd_torch_container_open(qd_reader *reader, qd_model *model, qd_range range,
                                  qd_torch_container *container);
void qd_torch_container_close(qd_torch_container *container);

/* Finds the storage of a persistent value, and the part of it that the value stands for. */
qd_status qd_torch_container_find(const qd_torch_container *container, const qd_py *persistent,
                                  qd_torch_storage **found, qd_range *bytes);

/* For data that no task will read. Accepts NULL. */
qd_status qd_torch_check_crc(qd_reader *reader, const qd_crc *crc);

qd_py *qd_torch_new_id(qd_arena *arena, qd_py *storage_class, const char *key, uint64_t n_elements);

#endif
