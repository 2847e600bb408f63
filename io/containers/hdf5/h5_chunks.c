#include "h5_chunks.h"

#include "arena.h"
#include "file.h"

#include <stdlib.h>
#include <zlib.h>

enum { FLETCHER_BYTES = 4 };

static qd_status measure_inflated(hid_t dataset, const hsize_t *origin, uint64_t *n_bytes) {
    unsigned char *stored = malloc(*n_bytes), discarded[1 << 16];
    QD_NEED(stored);
    z_stream stream = {.next_in = stored, .avail_in = (uInt)*n_bytes};
    int result = H5Dread_chunk(dataset, H5P_DEFAULT, origin, &(uint32_t){0}, stored) < 0
                     ? Z_ERRNO
                     : inflateInit(&stream);
    while (result == Z_OK) {
        stream.next_out = discarded;
        stream.avail_out = sizeof discarded;
        result = inflate(&stream, Z_NO_FLUSH);
    }
    *n_bytes = stream.total_out;
    inflateEnd(&stream);
    free(stored);
    return result == Z_MEM_ERROR ? qd_fail_memory() : qd_h5_status();
}

static qd_status check_first_chunk(hid_t dataset, hid_t space, hid_t creation, uint64_t chunk_bytes) {
    hsize_t origin[H5S_MAX_RANK], n_stored_bytes = 0;
    unsigned skipped_filters = 0;
    if (H5Dget_storage_size(dataset) == 0) return QD_OK;
    H5Dget_chunk_info(dataset, space, 0, origin, &skipped_filters, &(haddr_t){0}, &n_stored_bytes);
    QD_TRY(qd_h5_status());
    unsigned n_deflates = 0;
    for (int i = 0; i < H5Pget_nfilters(creation); i++) {
        H5Z_filter_t filter = H5Pget_filter2(creation, (unsigned)i, NULL, NULL, NULL, 0, NULL, NULL);
        if (skipped_filters >> i & 1) continue;
        if (filter == H5Z_FILTER_DEFLATE)
            n_deflates++;
        else if (filter == H5Z_FILTER_FLETCHER32)
            chunk_bytes += n_deflates ? 0 : FLETCHER_BYTES;
        else if (filter != H5Z_FILTER_SHUFFLE || n_deflates)
            return QD_OK;
    }
    unsigned options = 0; /* chunks at the edge may be stored without their filters */
    H5Pget_chunk_opts(creation, &options);
    if (n_deflates > 1 || options) return QD_OK;
    uint64_t n_bytes = n_stored_bytes;
    if (n_deflates) QD_TRY(measure_inflated(dataset, origin, &n_bytes));
    return n_bytes == chunk_bytes ? QD_OK
                                  : qd_fail("a chunk does not have the size of its shape; " QD_DAMAGED);
}

qd_status qd_h5_check_chunk_size(hid_t dataset, uint64_t chunk_bytes) {
    qd_h5_scope scope = {0};
    hid_t space = qd_h5_keep(&scope, H5Dget_space(dataset)),
          creation = qd_h5_keep(&scope, H5Dget_create_plist(dataset));
    return qd_h5_leave(&scope, check_first_chunk(dataset, space, creation, chunk_bytes));
}
