/* Opens an archive with libqdist, and reads what is small enough in every way. The ways must agree. */
#include "bundle.h"

#include "arithmetic.h"
#include "qdist.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TENSORS = 8, MAX_ROW_VALUES = 1 << 12, MAX_VALUES = 1 << 16, N_IDS = 6, CACHE_BYTES = 1 << 16 };

static bool works(qdist_status status) {
    fuzz_require(status == QDIST_OK || *qdist_message(), "a failure has a message");
    qd_set_message("%s", "");
    return status == QDIST_OK;
}

/* Of the exact size, so that ASan sees a byte too many. */
static char *allocate(size_t n_bytes) {
    char *bytes = calloc(1, qd_max(n_bytes, 1));
    fuzz_require(bytes, "there is memory");
    return bytes;
}

static void read_rows(qdist_reader *reader, const qdist_tensor_info *info, size_t row_bytes,
                      const char *all) {
    int64_t n = (int64_t)info->n_rows, ids[N_IDS] = {n - 1, 0, n / 2, n / 3, 0, n - 1};
    char *rows = allocate(N_IDS * row_bytes), *row = allocate(row_bytes);
    /* The second round meets the cache. */
    for (int round = 0; round < 2 && works(qdist_read_rows(reader, ids, N_IDS, rows, N_IDS * row_bytes));
         round++) {
        for (size_t i = 0; i < N_IDS; i++) {
            fuzz_require(works(qdist_read_range(reader, (uint64_t)ids[i], 1, row, row_bytes)) &&
                             memcmp(row, rows + i * row_bytes, row_bytes) == 0,
                         "a list and a range give the same row");
            fuzz_require(!all || memcmp(row, all + (size_t)ids[i] * row_bytes, row_bytes) == 0,
                         "a row is a part of the whole tensor");
        }
    }
    qdist_bags bags = {sizeof bags, ids, N_IDS, (int64_t[N_IDS]){0, 0, 1, 4, 4, 5}, N_IDS, NULL, QDIST_MEAN};
    works(qdist_pool(reader, &bags, (float *)rows, N_IDS * row_bytes));
    fuzz_require(qdist_read_rows(reader, &n, 1, row, row_bytes) == QDIST_OUT_OF_RANGE,
                 "the last row is last");
    free(row);
    free(rows);
}

static void read_tensor(qdist_archive *archive, size_t index, uint64_t flags) {
    qdist_tensor_info info = {sizeof info};
    qdist_reader *reader;
    fuzz_require(works(qdist_describe_tensor(archive, index, &info)), "a listed tensor can be described");
    qdist_reader_options options = {sizeof options, flags, CACHE_BYTES};
    if (info.row_values > MAX_ROW_VALUES || !works(qdist_reader_open(archive, index, &options, &reader)))
        return;
    uint64_t row_bits = info.row_values * (info.is_float && !flags ? 32 : info.dtype_bits);
    bool is_small = info.n_rows * info.row_values <= MAX_VALUES;
    size_t n_bytes = is_small ? info.n_rows * row_bits / 8 : 0;
    char *all = allocate(n_bytes);
    bool has_all = is_small && works(qdist_read_all(reader, all, n_bytes));
    read_rows(reader, &info, row_bits / 8, has_all ? all : NULL);
    free(all);
    qdist_reader_close(reader);
}

static void read_file(const qdist_archive *archive, size_t index) {
    qdist_file_info info = {sizeof info};
    fuzz_require(works(qdist_describe_file(archive, index, &info)), "a listed file can be described");
    char *bytes = allocate(info.n_bytes);
    works(qdist_read_file(archive, index, bytes, info.n_bytes));
    free(bytes);
}

void fuzz_reader(fuzz_bytes input) {
    if (fuzz_write_input(input) != QD_OK) return;
    /* Without checksums, changed weights reach the decoders. */
    for (uint64_t flags = 0; flags <= QDIST_VERIFY; flags++) {
        qdist_archive *archive;
        if (!works(
                qdist_open(FUZZ_INPUT, &(qdist_open_options){sizeof(qdist_open_options), flags}, &archive)))
            return;
        for (size_t i = 0; i < qd_min(qdist_tensor_count(archive), MAX_TENSORS); i++) {
            read_tensor(archive, i, 0);
            read_tensor(archive, i, QDIST_OWN_DTYPE);
        }
        for (size_t i = 0; i < qdist_file_count(archive); i++) read_file(archive, i);
        qdist_close(archive);
    }
}
