#include "h5_range.h"

#include "arithmetic.h"
#include "file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if H5_VERSION_GE(1, 13, 0)
#include <H5FDdevelop.h>
#endif

typedef struct {
    H5FD_t base;
    qd_h5_range source;
    haddr_t end_of_addresses;
} range_file;

static H5FD_t *open_file(const char *name, unsigned flags, hid_t access, haddr_t max_address) {
    (void)name, (void)flags, (void)max_address;
    const qd_h5_range *source = H5Pget_driver_info(access);
    range_file *file = source ? calloc(1, sizeof *file) : NULL;
    if (file) file->source = *source;
    return (H5FD_t *)file;
}

static herr_t close_file(H5FD_t *file) {
    free(file);
    return 0;
}

static haddr_t get_end_of_addresses(const H5FD_t *file, H5FD_mem_t type) {
    (void)type;
    return ((const range_file *)file)->end_of_addresses;
}

static herr_t set_end_of_addresses(H5FD_t *file, H5FD_mem_t type, haddr_t address) {
    (void)type;
    ((range_file *)file)->end_of_addresses = address;
    return 0;
}

static haddr_t get_size(const H5FD_t *file, H5FD_mem_t type) {
    (void)type;
    return ((const range_file *)file)->source.size_bytes;
}

/* HDF5 reads ahead, and expects zeros past the end. */
static herr_t read_bytes(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t at, size_t n_bytes,
                         void *bytes) {
    (void)type, (void)transfer;
    qd_h5_range source = ((range_file *)file)->source;
    uint64_t start = qd_min(at, source.size_bytes), n_present = qd_min(n_bytes, source.size_bytes - start);
    memset((char *)bytes + n_present, 0, n_bytes - n_present);
    return qd_read_at(source.fd, bytes, n_present, source.offset_bytes + start, "HDF5") == QD_OK ? 0 : -1;
}

static herr_t refuse_write(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t at, size_t n_bytes,
                           const void *bytes) {
    (void)file, (void)type, (void)transfer, (void)at, (void)n_bytes, (void)bytes;
    return -1;
}

static const H5FD_class_t range_driver = {
#ifdef H5FD_CLASS_VERSION
    .version = H5FD_CLASS_VERSION,
    .value = H5_VFD_RESERVED,
#endif
    .name = "qdist_range",
    .maxaddr = INT64_MAX,
    .fc_degree = H5F_CLOSE_STRONG,
    .fapl_size = sizeof(qd_h5_range),
    .open = open_file,
    .close = close_file,
    .get_eoa = get_end_of_addresses,
    .set_eoa = set_end_of_addresses,
    .get_eof = get_size,
    .read = read_bytes,
    .write = refuse_write,
    .fl_map = H5FD_FLMAP_DICHOTOMY,
};

hid_t qd_h5_open_range(qd_h5_scope *scope, qd_h5_range range) {
    static hid_t driver;
    if (driver <= 0) driver = H5FDregister(&range_driver);
    hid_t access = qd_h5_access_list(scope);
    H5Pset_driver(access, driver, &range);
    return qd_h5_keep(scope, H5Fopen(range_driver.name, H5F_ACC_RDONLY, access));
}

hid_t qd_h5_open_whole(qd_h5_scope *scope, int fd) {
    off_t size_bytes = lseek(fd, 0, SEEK_END);
    return qd_h5_open_range(scope,
                            (qd_h5_range){.fd = fd, .size_bytes = size_bytes > 0 ? (uint64_t)size_bytes : 0});
}
