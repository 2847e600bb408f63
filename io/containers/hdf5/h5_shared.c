#include "h5_shared.h"

#include "h5_datasets.h"
#include "nfs.h"

#include <errno.h>
#include <stdlib.h>

struct qd_h5_shared {
    qd_h5_datasets datasets;
    int fd;
    bool is_on_nfs;
};

qd_status qd_h5_shared_new(qd_h5_shared **file, int fd) {
    QD_NEED(*file = malloc(sizeof **file));
    **file = (qd_h5_shared){
        .datasets = {.id = -1, .n_slots = QD_H5_MAX_OPEN_DATASETS}, .fd = fd, .is_on_nfs = qd_is_on_nfs(fd)};
    return QD_OK;
}

qd_status qd_h5_shared_open(qd_h5_shared *file, MPI_Comm comm, MPI_Info hints) {
    qd_h5_scope scope = {0};
    hid_t access = qd_h5_access_list(&scope);
    H5Pset_fapl_mpio(access, comm, hints);
    errno = 0;
    file->datasets.id = H5Fopen(qd_path_of_fd(file->fd).text, H5F_ACC_RDWR, access);
    return qd_h5_leave(&scope, QD_OK);
}

qd_status qd_h5_shared_close(qd_h5_shared *file) {
    /* HDF5 may rewrite its superblock, whose page can hold other ranks' weights by now. */
    qd_nfs_drop_cache(file->fd);
    return qd_h5_datasets_close(&file->datasets);
}

/* ROMIO would lock the range itself, but OMPIO tells NFS by the path, which is one under /proc. */
qd_status qd_h5_shared_write(qd_h5_shared *file, uint64_t dataset, uint64_t offset_bytes, uint64_t n_bytes,
                             const void *bytes) {
    if (file->is_on_nfs) QD_TRY(qd_nfs_lock(file->fd, offset_bytes, n_bytes));
    qd_status status = qd_h5_datasets_write(&file->datasets, dataset, offset_bytes, n_bytes, bytes);
    return file->is_on_nfs ? qd_nfs_unlock(file->fd, status) : status;
}
