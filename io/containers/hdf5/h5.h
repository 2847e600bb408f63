/* Calling HDF5. Its first error sticks, so code makes a series of calls and then asks qd_h5_status. A call
 * that is handed the identifier of a failed one just fails too. */
#ifndef QD_H5_H
#define QD_H5_H

#include "status.h"

#include <stddef.h>
#include <stdint.h>

#include <hdf5.h>

#ifndef H5_HAVE_PARALLEL
#error "qdist needs HDF5 built with MPI; on Debian or Ubuntu, install libhdf5-openmpi-dev"
#endif

void qd_h5_start(void);

/* For a further thread. Only one at a time may call HDF5. */
void qd_h5_start_thread(void);

/* Fails if a call has failed since it was last asked. */
qd_status qd_h5_status(void);

/* Fails if a dataset's bytes are in other files or need a missing filter. Call it first: even asking for a
 * virtual dataset's shape may open its files. */
qd_status qd_h5_check_storage(hid_t dataset);

/* Identifiers that are closed together. It starts as zeros. */
typedef struct {
    hid_t ids[12];
    size_t count;
} qd_h5_scope;

hid_t qd_h5_keep(qd_h5_scope *scope, hid_t id);

/* Closes them in reverse order. Returns `status` if that is a failure, or else qd_h5_status(). */
qd_status qd_h5_leave(qd_h5_scope *scope, qd_status status);

/* A creation property list that records no times, since those would change the output's bytes. */
hid_t qd_h5_timeless(qd_h5_scope *scope, hid_t list_class);

/* What a new file will hold, so that HDF5 can keep its small things together and move them in few calls. It
 * may be zeros. */
typedef struct {
    uint64_t n_objects;
    uint64_t small_data_bytes; /* of the datasets below QD_H5_ALIGNED_BYTES */
} qd_h5_contents;

enum { QD_H5_ALIGNED_BYTES = 64 << 10 }; /* from which a dataset starts on a page */

/* Serial access to the file that `fd` has open, which may be a scratch file. */
hid_t qd_h5_create_on(qd_h5_scope *scope, int fd, uint64_t user_block_bytes, qd_h5_contents contents);

/* Goes on with a file that qd_h5_create_on made, and aligns what is added of that size or more. */
hid_t qd_h5_extend_on(qd_h5_scope *scope, int fd, uint64_t alignment_bytes, qd_h5_contents contents);

/* Extends a closed file by bytes that HDF5 counts as its own, but never uses. Whatever else lies past its end
 * is cut off when a program closes it after opening it for writing. */
qd_status qd_h5_claim_tail(int fd, uint64_t n_bytes);

/* A file access list with no locking and a small, fixed metadata cache. */
hid_t qd_h5_access_list(qd_h5_scope *scope);

typedef struct {
    char text[32];
} qd_fd_path;

/* A path that MPI-IO cannot misread: ROMIO takes a ':' for a file-system prefix, and OMPIO limits the length.
 */
qd_fd_path qd_path_of_fd(int fd);

void qd_h5_write_string(hid_t object, const char *name, const char *value);
void qd_h5_write_counts(hid_t object, const char *name, const uint64_t *counts, size_t n_counts);

/* These give an empty string, or -1, if the attribute is missing, of another type or too large. */
void qd_h5_read_string(hid_t object, const char *name, char *value, size_t capacity);
int qd_h5_read_counts(hid_t object, const char *name, uint64_t *counts, size_t capacity);

#endif
