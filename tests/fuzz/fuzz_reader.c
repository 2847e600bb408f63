/* Opens an archive with libqdist, and reads what is small enough in every way. The ways must agree. */
#include "bundle.h"

#include "arithmetic.h"
#include "qdist.h"
#include "values.h"

#include <math.h>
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

/* Forged cores can hold NaNs, and which of two a sum keeps depends on the kernel's tile. */
static bool are_same(const char *a, const char *b, qd_dtype dtype, uint64_t n_values) {
    if (memcmp(a, b, qd_dtype_bytes(dtype, n_values)) == 0) return true;
    if (!qd_dtype_is_wide_float(dtype) && !qd_dtype_is_f8(dtype)) return false;
    for (size_t i = 0; i < n_values; i++) {
        double x = qd_value_at(a, dtype, i), y = qd_value_at(b, dtype, i);
        if (x != y && !(isnan(x) && isnan(y))) return false;
    }
    return true;
}

static void read_rows(qdist_reader *reader, const qdist_tensor_info *info, qd_dtype dtype, const char *all) {
    size_t row_bytes = qd_dtype_bytes(dtype, info->row_values);
    int64_t n = (int64_t)info->n_rows, ids[N_IDS] = {n - 1, 0, n / 2, n / 3, 0, n - 1};
    char *rows = allocate(N_IDS * row_bytes), *row = allocate(row_bytes);
    /* The second round meets the cache. */
    for (int round = 0; round < 2 && works(qdist_read_rows(reader, ids, N_IDS, rows, N_IDS * row_bytes));
         round++) {
        for (size_t i = 0; i < N_IDS; i++) {
            fuzz_require(works(qdist_read_range(reader, (uint64_t)ids[i], 1, row, row_bytes)) &&
                             are_same(row, rows + i * row_bytes, dtype, info->row_values),
                         "a list and a range give the same row");
            fuzz_require(!all || are_same(row, all + (size_t)ids[i] * row_bytes, dtype, info->row_values),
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
    qd_dtype dtype = QD_F32;
    if (flags || !info.is_float) fuzz_require(qd_dtype_from_name(info.dtype, &dtype), "its dtype is known");
    bool is_small = info.n_rows * info.row_values <= MAX_VALUES;
    size_t n_bytes = is_small ? qd_dtype_bytes(dtype, info.n_rows * info.row_values) : 0;
    char *all = allocate(n_bytes);
    bool has_all = is_small && works(qdist_read_all(reader, all, n_bytes));
    read_rows(reader, &info, dtype, has_all ? all : NULL);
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
