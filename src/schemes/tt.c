/* `tt`: a tensor train. src/tt has its layout and decoder, and src/fit the decomposition. */
#include "tt.h"

#include "arithmetic.h"
#include "options.h"
#include "rows.h"
#include "values.h"

#include <inttypes.h>

enum { DEFAULT_CORES = 3, DEFAULT_RANK = 32 };
#define MAX_STORED_BYTES ((uint64_t)1 << 44)

_Static_assert((int)QD_SPEC_MAX_CORES == QD_TT_MAX_CORES, "a spec must hold any train");

static const char *const core_words[] = {"f32", "f16", "int8", NULL};
static const qd_dtype core_dtypes[] = {QD_F32, QD_F16, QD_I8};

static qd_status read_shape(qd_options *options, qd_tt_shape *shape) {
    size_t n_p = 0, n_q = 0, n_ranks = 0;
    QD_TRY(qd_option_list(options, "p", QD_TT_MAX_ROWS, QD_TT_MAX_CORES, shape->p, &n_p));
    QD_TRY(qd_option_list(options, "q", QD_TT_MAX_COLS, QD_TT_MAX_CORES, shape->q, &n_q));
    QD_TRY(qd_option_list(options, "rank", QD_TT_MAX_RANK, QD_TT_MAX_CORES - 1, shape->r + 1, &n_ranks));
    size_t counts[] = {n_p, n_q, n_ranks > 1 ? n_ranks + 1 : 0};
    shape->n_cores = qd_max(qd_max(n_p, n_q), counts[2]);
    for (size_t i = 0; i < QD_COUNT(counts); i++)
        if (counts[i] && (counts[i] != shape->n_cores || counts[i] < QD_TT_MIN_CORES))
            return qd_fail_usage(
                "p and q of tt need as many factors as there are cores, from 2 to 4, and rank "
                "one number or one fewer; for example tt:p=200x200x250:q=4x4x4:rank=32x16");
    for (size_t k = 2; n_ranks == 1 && k < QD_TT_MAX_CORES; k++) shape->r[k] = shape->r[1];
    return QD_OK;
}

static qd_status read_options(qd_options *options, qd_tt_request *request) {
    qd_tt_layout *layout = &request->layout;
    size_t core_word = 0, n_patch_sizes = 0;
    uint64_t patch_sizes[2] = {0};
    QD_TRY(read_shape(options, &layout->shape));
    QD_TRY(qd_option_real(options, "ratio", 1, 1e9, &request->ratio));
    QD_TRY(qd_option_real(options, "error", 1e-4, 1, &request->error));
    QD_TRY(qd_option_word(options, "cores", core_words, &core_word));
    QD_TRY(qd_option_flag(options, "reorder", &layout->is_reordered));
    QD_TRY(qd_option_flag(options, "sample", &request->is_sampled));
    QD_TRY(qd_option_list(options, "patches", INT32_MAX, 2, patch_sizes, &n_patch_sizes));
    layout->core_dtype = core_dtypes[core_word];
    layout->n_patch_slots = patch_sizes[0];
    layout->n_patch_lines = patch_sizes[1];
    if ((layout->shape.r[1] > 0) + (request->ratio > 0) + (request->error > 0) > 1)
        return qd_fail_usage(
            "tt takes only one of rank, ratio and error; to bound the error of a given size, "
            "add --max-error");
    if (n_patch_sizes && (n_patch_sizes != 2 || layout->is_reordered || core_word || !layout->shape.r[1]))
        return qd_fail_usage("patches of tt describes an imported FBTT cache; drop it");
    return QD_OK;
}

static bool is_open(const qd_tt_request *request) {
    return request->ratio > 0 || request->error > 0;
}

static void complete_shape(qd_tt_layout *layout) {
    qd_tt_shape *shape = &layout->shape;
    bool has_ranks = shape->r[1] > 0;
    if (shape->n_cores == 0) shape->n_cores = DEFAULT_CORES;
    qd_tt_suggest_shape(shape, layout->view);
    for (size_t k = 0; k <= QD_TT_MAX_CORES; k++)
        shape->r[k] = k == 0 || k >= shape->n_cores ? 1 : has_ranks ? shape->r[k] : DEFAULT_RANK;
    if (!has_ranks) qd_tt_limit_ranks(shape);
}

static bool is_within(const uint64_t *values, size_t n_values, uint64_t most) {
    for (size_t i = 0; i < n_values; i++)
        if (values[i] > most) return false;
    return true;
}

qd_status qd_tt_spec(const qd_tt_request *request, qd_spec *spec) {
    const qd_tt_layout *layout = &request->layout;
    const qd_tt_shape *shape = &layout->shape;
    size_t n_cores = shape->n_cores, n_ranks = (n_cores ? n_cores : QD_TT_MAX_CORES) - 1;
    if (!is_within(shape->p, n_cores, QD_TT_MAX_ROWS) || !is_within(shape->q, n_cores, QD_TT_MAX_COLS) ||
        !is_within(shape->r + 1, n_ranks, QD_TT_MAX_RANK))
        return qd_fail_usage("tt takes p up to 2^40, q up to 2^20 and ranks up to %d", QD_TT_MAX_RANK);
    if (layout->n_patch_slots &&
        (layout->n_patch_lines == 0 || qd_max(layout->n_patch_slots, layout->n_patch_lines) > INT32_MAX))
        return qd_fail_usage("tt takes a cache of 1 to %d rows", INT32_MAX);
    *spec = qd_spec_tt;
    spec->train.ratio = request->ratio;
    spec->train.error = request->error;
    spec->train.n_cores = (uint8_t)n_cores;
    for (size_t k = 0; k < n_cores; k++) {
        spec->train.p[k] = shape->p[k];
        spec->train.q[k] = (uint32_t)shape->q[k];
    }
    for (size_t k = 0; k < n_ranks; k++) spec->train.ranks[k] = (uint32_t)shape->r[k + 1];
    for (size_t i = 0; i < QD_COUNT(core_dtypes); i++)
        if (layout->core_dtype == core_dtypes[i]) spec->train.core_type = (uint8_t)i;
    spec->train.is_reordered = layout->is_reordered;
    spec->train.is_sampled = request->is_sampled;
    spec->train.n_patch_slots = (uint32_t)layout->n_patch_slots;
    spec->train.n_patch_lines = layout->n_patch_slots ? (uint32_t)layout->n_patch_lines : 0;
    return QD_OK;
}

static qd_tt_request request_in(const qd_spec *spec) {
    qd_tt_request request = {.layout = {.shape.n_cores = spec->train.n_cores,
                                        .core_dtype = core_dtypes[spec->train.core_type],
                                        .is_reordered = spec->train.is_reordered,
                                        .n_patch_slots = spec->train.n_patch_slots,
                                        .n_patch_lines = spec->train.n_patch_lines},
                             .ratio = spec->train.ratio,
                             .error = spec->train.error,
                             .is_sampled = spec->train.is_sampled};
    qd_tt_shape *shape = &request.layout.shape;
    for (size_t k = 0; k < QD_TT_MAX_CORES; k++) {
        shape->p[k] = spec->train.p[k];
        shape->q[k] = spec->train.q[k];
        if (k > 0) shape->r[k] = spec->train.ranks[k - 1];
    }
    return request;
}

qd_tt_request qd_tt_request_of(const qd_codec *codec) {
    qd_tt_request request = request_in(&codec->spec);
    request.layout.view = codec->matrix.view;
    if (!is_open(&request)) complete_shape(&request.layout);
    return request;
}

static qd_status parse(qd_options *options, qd_spec *spec) {
    qd_tt_request request = {0};
    QD_TRY(read_options(options, &request));
    return qd_tt_spec(&request, spec);
}

static void print(const qd_spec *spec, qd_scheme_text *text) {
    qd_tt_request request = request_in(spec);
    const qd_tt_layout *layout = &request.layout;
    const qd_tt_shape *shape = &layout->shape;
    if (shape->p[0]) qd_print_option(text, ":p=%s", qd_tt_list(shape->p, shape->n_cores).text);
    if (shape->q[0]) qd_print_option(text, ":q=%s", qd_tt_list(shape->q, shape->n_cores).text);
    if (shape->r[1])
        qd_print_option(text, ":rank=%s", qd_tt_list(shape->r + 1, qd_max(shape->n_cores, 2) - 1).text);
    if (request.ratio > 0) qd_print_option(text, ":ratio=%.12g", request.ratio);
    if (request.error > 0) qd_print_option(text, ":error=%.12g", request.error);
    if (spec->train.core_type) qd_print_option(text, ":cores=%s", core_words[spec->train.core_type]);
    if (layout->is_reordered) qd_print_option(text, ":reorder");
    if (request.is_sampled) qd_print_option(text, ":sample");
    if (layout->n_patch_slots)
        qd_print_option(text, ":patches=%" PRIu64 "x%" PRIu64, layout->n_patch_slots, layout->n_patch_lines);
}

static qd_status check_factors(const qd_tt_layout *layout) {
    qd_tt_shape shape = layout->shape;
    if (shape.n_cores == 0) return QD_OK;
    qd_tt_suggest_shape(&shape, layout->view);
    return qd_tt_check_factors(&shape, layout->view);
}

static qd_status add_parts(qd_codec *codec, const qd_tt_layout *layout) {
    if (qd_tt_stored_bytes(layout) > MAX_STORED_BYTES)
        return qd_fail("the cores would pass the limit of 16 TiB; lower the rank");
    for (qd_tt_role role = 0; role < QD_TT_N_ROLES; role++) {
        qd_tt_part part = qd_tt_part_of(layout, role);
        if (part.name)
            codec->parts[codec->n_parts++] =
                (qd_part_layout){.name = part.name, .dtype = part.dtype, .extent = part.extent};
    }
    codec->state_bytes = qd_tt_state_bytes(layout);
    codec->scratch_bytes = qd_tt_scratch_bytes(layout);
    return QD_OK;
}

static qd_status configure(qd_codec *codec) {
    qd_matrix matrix = codec->matrix;
    if (matrix.view.n_rows > QD_TT_MAX_ROWS || matrix.view.n_cols > QD_TT_MAX_COLS)
        return qd_fail("tt takes at most 2^40 rows and 2^20 columns");
    if (qd_area(qd_whole(matrix.view)) == 0) return qd_fail("it is empty, so tt has nothing to decompose");
    qd_tt_request request = qd_tt_request_of(codec);
    QD_TRY(check_factors(&request.layout));
    QD_TRY(qd_require_floats(codec));
    QD_TRY(qd_tt_spec(&request, &codec->spec));
    codec->cell = (qd_extent){1, matrix.view.n_cols};
    if (!is_open(&request)) return add_parts(codec, &request.layout);
    double source_bytes = (double)qd_dtype_bytes(matrix.dtype, qd_area(qd_whole(matrix.view)));
    qd_leave_open(codec, (uint64_t)(source_bytes / (request.ratio > 0 ? request.ratio : 1)), request.error);
    return QD_OK;
}

static qd_status prepare(const qd_codec *codec, const void *const parts[], void *state) {
    qd_tt_request request = qd_tt_request_of(codec);
    return qd_tt_prepare(&request.layout, parts, state);
}

const qd_scheme qd_scheme_tt = {
    .name = "tt",
    .options_help =
        "[:rank=R[xR]|:ratio=X|:error=E][:p=AxBxC][:q=AxBxC][:cores=f32|f16|int8][:reorder][:sample]",
    .summary = "a tensor train of 2 to 4 cores, for embedding tables",
    .family = QD_TRAIN_SCHEMES,
    .parse = parse,
    .print = print,
    .configure = configure,
    .prepare = prepare,
    .decode_rows = qd_tt_decode_rows,
    .widen = qd_tt_widen_core,
};
