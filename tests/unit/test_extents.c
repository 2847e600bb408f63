/* A wrong forecast changes no byte, so only this test would notice one. */
#include "arithmetic.h"
#include "extents.h"
#include "harness.h"

enum { N_ROWS = 512, N_COLS = 1024, N_ELEMENTS = N_ROWS * N_COLS, HEAD_ROWS = 64, WIDTH = 2 };

static const qd_store file = {.kind = QD_STORE_FILE, .size_bytes = (uint64_t)N_ELEMENTS * WIDTH};
static const qd_array matrix = {
    .dtype = QD_BF16, .n_dims = 2, .shape = (const uint64_t[]){N_ROWS, N_COLS}, .store = &file};

typedef struct {
    bool *is_told; /* of each byte */
    uint64_t n_bytes;
} forecast;

static qd_status note(void *context, qd_range bytes) {
    forecast *f = context;
    if (!CHECK(qd_within(bytes.offset_bytes, bytes.size_bytes, file.size_bytes))) return QD_OK;
    for (uint64_t i = 0; i < bytes.size_bytes; i++) f->is_told[bytes.offset_bytes + i] = true;
    f->n_bytes += bytes.size_bytes;
    return QD_OK;
}

/* Built by hand, since qd_expr_view would make boxes of some. */
static forecast forecast_view(const qd_view *view, qd_dtype dtype, qd_run run) {
    uint64_t numbers[2 * QD_MAX_DIMS], n_elements = qd_shape_elements(view->counts, view->n_axes);
    for (size_t i = 0; i < view->n_axes; i++) {
        numbers[i] = view->counts[i];
        numbers[view->n_axes + i] = view->strides[i];
    }
    qd_expr expr = {.op = QD_VIEW,
                    .n_inputs = 1,
                    .inputs = &matrix,
                    .numbers = numbers,
                    .n_numbers = 2 * view->n_axes,
                    .offset = view->offset};
    qd_array array = {.dtype = dtype, .n_dims = 1, .shape = &n_elements, .store = &file, .expr = &expr};
    forecast f = {.is_told = unit_allocate(file.size_bytes)};
    CHECK_OK(qd_each_extent(&array, run, note, &f));
    return f;
}

static void check_view(qd_view view, qd_dtype dtype) {
    uint64_t n_elements = qd_shape_elements(view.counts, view.n_axes), width = qd_dtype_bytes(dtype, 1);
    qd_run runs[] = {{0, n_elements}, {n_elements / 4, n_elements / 2}, {3000, 9000}, {5, 6000}};
    for (size_t r = 0; r < QD_COUNT(runs); r++) {
        unit_context("%zu axes, run %zu", view.n_axes, r);
        forecast f = forecast_view(&view, dtype, runs[r]);
        bool is_covered = true;
        for (uint64_t at = runs[r].first; at < runs[r].end; at++) {
            uint64_t place = view.offset;
            for (uint64_t i = view.n_axes, rest = at; i-- > 0; rest /= view.counts[i])
                place += rest % view.counts[i] * view.strides[i];
            is_covered &= f.is_told[place * width] && f.is_told[(place + 1) * width - 1];
        }
        CHECK(is_covered);
        CHECK(f.n_bytes <= 2 * (runs[r].end - runs[r].first) * width);
    }
}

static void reordered_rows_are_forecast(void) {
    const uint64_t head = (uint64_t)HEAD_ROWS * N_COLS;
    check_view((qd_view){.n_axes = 4,
                         .counts = {N_ROWS / HEAD_ROWS, HEAD_ROWS / 2, 2, N_COLS},
                         .strides = {head, N_COLS, head / 2, 1}},
               QD_BF16);
    check_view((qd_view){.offset = head, .n_axes = 2, .counts = {2, head}, .strides = {4 * head, 1}},
               QD_BF16);
}

static void other_dtypes_are_forecast(void) {
    check_view(qd_run_view(7, N_ELEMENTS), QD_U8);
    check_view(qd_run_view(7, N_ELEMENTS / 4), QD_F32);
}

static void scattered_elements_are_left_out(void) {
    qd_view transposed = {.n_axes = 2, .counts = {N_COLS, N_ROWS}, .strides = {1, N_COLS}};
    qd_view columns = {.n_axes = 2, .counts = {N_ROWS / 8, N_COLS}, .strides = {(uint64_t)8 * N_COLS, 1}};
    CHECK(forecast_view(&transposed, QD_BF16, (qd_run){0, 9000}).n_bytes == 0);
    CHECK(forecast_view(&columns, QD_BF16, (qd_run){0, 9000}).n_bytes == 0);
}

const unit_case unit_cases[] = {
    UNIT_CASE(reordered_rows_are_forecast),
    UNIT_CASE(other_dtypes_are_forecast),
    UNIT_CASE(scattered_elements_are_left_out),
    {0},
};
