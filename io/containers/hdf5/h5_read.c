#include "h5_read.h"

#include "arena.h"
#include "arithmetic.h"
#include "file.h"
#include "h5_child.h"
#include "h5_datasets.h"
#include "h5_range.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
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

/* HDF5 believes a header's chunk shape, and reads past the end of a chunk that holds less. This fails unless
 * the dataset's first stored chunk has `chunk_bytes`. It passes filters whose sizes it cannot know. */
static qd_status check_chunk_size(hid_t dataset, uint64_t chunk_bytes) {
    qd_h5_scope scope = {0};
    hid_t space = qd_h5_keep(&scope, H5Dget_space(dataset)),
          creation = qd_h5_keep(&scope, H5Dget_create_plist(dataset));
    return qd_h5_leave(&scope, check_first_chunk(dataset, space, creation, chunk_bytes));
}

enum { MAP_BYTES_PER_CHUNK = 8192 };

/* The child keeps an input open between calls, with the bytes that it last fetched from it. */
typedef struct {
    struct stat identity;
    int fd;
    qd_h5_datasets file;
    char *window;
    uint64_t window_offset_bytes, n_window_bytes;
} open_input;

static void close_input(open_input *input) {
    if (!input->file.n_slots) return;
    qd_h5_datasets_close(&input->file);
    close(input->fd);
    free(input->window);
    *input = (open_input){0};
}

static qd_status find_input(int fd, uint64_t chunk_cache_bytes, open_input **found) {
    static open_input inputs[2]; /* `verify` alternates between two */
    static size_t n_opened;
    struct stat info;
    if (fstat(fd, &info) != 0) return qd_fail_errno("cannot examine it");
    for (size_t i = 0; i < QD_COUNT(inputs); i++) {
        *found = &inputs[i];
        const struct stat *known = &inputs[i].identity;
        if (inputs[i].file.id > 0 && known->st_dev == info.st_dev && known->st_ino == info.st_ino) {
            inputs[i].file.chunk_cache_bytes = chunk_cache_bytes;
            return QD_OK;
        }
    }
    open_input *input = *found = &inputs[n_opened++ % QD_COUNT(inputs)];
    close_input(input);
    int kept_fd = dup(fd);
    if (kept_fd < 0) return qd_fail_errno("cannot open it");
    qd_h5_child_allow((uint64_t)info.st_size, 0);
    qd_h5_scope scope = {0};
    hid_t id = qd_h5_open_whole(&scope, kept_fd);
    H5Iinc_ref(id);
    *input = (open_input){.identity = info,
                          .fd = kept_fd,
                          .file = {.id = id, .chunk_cache_bytes = chunk_cache_bytes, .n_slots = 1}};
    return qd_h5_leave(&scope, QD_OK);
}

static bool holds(const open_input *input, const qd_array *array, qd_h5_reading reading) {
    const char *path = input->file.datasets->path;
    return path && strcmp(path, array->dataset) == 0 && reading.offset_bytes >= input->window_offset_bytes &&
           qd_within(reading.offset_bytes - input->window_offset_bytes, reading.n_bytes,
                     input->n_window_bytes);
}

/* Roughly: those that the bytes fill, and the rest of a row of chunks. */
static uint64_t count_chunks_met(const qd_array *array, uint64_t n_bytes) {
    qd_chunking chunk = array->chunk;
    uint64_t n_across = chunk.n_cols ? qd_min(array->shape[array->n_dims - 1], n_bytes) / chunk.n_cols : 0;
    return n_bytes / chunk.n_bytes + 2 * n_across;
}

static qd_status fetch(open_input *input, const qd_array *array, qd_h5_reading reading) {
    uint64_t n_bytes = qd_max(reading.n_bytes, reading.n_ahead_bytes);
    /* A filter doubles its buffer until a chunk fits, and HDF5 maps every chunk that a read meets. */
    uint64_t chunk_bytes = array->chunk.n_bytes,
             n_chunks = chunk_bytes ? count_chunks_met(array, n_bytes) : 0;
    qd_h5_child_allow((uint64_t)input->identity.st_size, 2 * n_bytes + reading.chunk_cache_bytes +
                                                             4 * chunk_bytes +
                                                             n_chunks * MAP_BYTES_PER_CHUNK);
    input->n_window_bytes = 0;
    char *window = realloc(input->window, n_bytes + 1);
    QD_NEED(window);
    input->window = window;
    QD_TRY(qd_h5_datasets_read(&input->file, array, reading.offset_bytes, n_bytes, window));
    /* Once for all ranks. */
    if (reading.offset_bytes == 0 && array->chunk.n_bytes)
        QD_TRY(check_chunk_size(input->file.datasets->id, array->chunk.n_bytes));
    input->window_offset_bytes = reading.offset_bytes;
    input->n_window_bytes = n_bytes;
    return QD_OK;
}

static qd_status read_in_child(qd_h5_call *call) {
    qd_h5_reading reading;
    qd_array array;
    uint64_t shape[QD_MAX_DIMS];
    qd_parcel_take(&call->request, &reading, sizeof reading);
    qd_parcel_take(&call->request, &array, sizeof array);
    qd_parcel_take(&call->request, shape, array.n_dims * sizeof *shape);
    array.shape = shape;
    array.dataset = qd_parcel_take_string(&call->request);
    open_input *input;
    QD_TRY(find_input(call->fds[0], reading.chunk_cache_bytes, &input));
    if (!holds(input, &array, reading)) QD_TRY(fetch(input, &array, reading));
    call->data = input->window + (reading.offset_bytes - input->window_offset_bytes);
    return QD_OK;
}

qd_status qd_h5_read(int fd, const qd_array *array, qd_h5_reading reading, void *bytes) {
    qd_h5_call call = {.fds = {fd}, .n_fds = 1, .data = bytes, .n_data_bytes = reading.n_bytes};
    qd_parcel_put(&call.request, &reading, sizeof reading);
    qd_parcel_put(&call.request, array, sizeof *array);
    qd_parcel_put(&call.request, array->shape, array->n_dims * sizeof *array->shape);
    qd_parcel_put_string(&call.request, array->dataset);
    qd_status status = qd_h5_child_run(read_in_child, &call);
    qd_h5_call_free(&call);
    return status;
}
