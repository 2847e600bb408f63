/* The fitter of the scheme `tt`. */
#include "fitter.h"

#include "tt_fit.h"
#include "tt_search.h"

#include <inttypes.h>

static qd_status check_ratio(const qd_codec *codec, const qd_tt_request *request) {
    uint64_t max_bytes = qd_codec_bytes(codec), least_bytes = qd_tt_smallest_train_bytes(request, max_bytes);
    if (least_bytes <= max_bytes) return QD_OK;
    uint64_t source_bytes = qd_dtype_bytes(codec->matrix.dtype, qd_area(qd_whole(codec->matrix.view)));
    /* Another ratio has other candidates. */
    for (uint64_t ratio; (ratio = source_bytes / least_bytes) > 0;) {
        least_bytes = qd_tt_smallest_train_bytes(request, source_bytes / ratio);
        if (least_bytes <= source_bytes / ratio)
            return qd_fail("ratio=%.12g leaves %" PRIu64 " bytes, and its smallest train takes %" PRIu64
                           "; ratio=%" PRIu64 " would do",
                           request->ratio, max_bytes, least_bytes, ratio);
    }
    return qd_fail("its smallest train takes %" PRIu64 " bytes, which is more than it does", least_bytes);
}

static qd_status check_ranks(const qd_tt_shape *given) {
    qd_tt_shape shape = *given;
    size_t n_cores = shape.n_cores;
    if (qd_tt_limit_ranks(&shape)) return QD_OK;
    return qd_fail("rank=%s is more than p=%s and q=%s can use; rank=%s would do",
                   qd_tt_list(given->r + 1, n_cores - 1).text, qd_tt_list(shape.p, n_cores).text,
                   qd_tt_list(shape.q, n_cores).text, qd_tt_list(shape.r + 1, n_cores - 1).text);
}

static qd_status check(const qd_codec *codec, qd_fit_needs *needs) {
    qd_tt_request request = qd_tt_request_of(codec);
    const qd_tt_layout *layout = &request.layout;
    if (layout->n_patch_slots)
        return qd_fail_usage("patches of tt describes an imported FBTT cache; drop it");
    if (layout->is_reordered && layout->view.n_rows > UINT32_MAX)
        return qd_fail("reorder takes fewer than 2^32 rows; drop it");
    if (request.ratio > 0) QD_TRY(check_ratio(codec, &request));
    if (!codec->is_open) QD_TRY(check_ranks(&layout->shape));
    *needs = codec->is_open ? qd_tt_search_needs(&request, qd_codec_bytes(codec)) : qd_tt_fit_needs(layout);
    if (needs->memory_bytes == UINT64_MAX)
        return qd_fail(
            "%s needs a Gram matrix too large to solve; use more even factors, or tt:ratio=X alone",
            qd_spec_text(&codec->spec).text);
    return QD_OK;
}

static qd_status search(qd_fitting fitting, const qd_codec *codec, double error, qd_spec *spec) {
    qd_tt_request request = qd_tt_request_of(codec);
    qd_tt_goal goal = {
        .max_bytes = qd_codec_bytes(codec), .memory_bytes = fitting.memory_bytes, .error = error};
    qd_tt_estimate best;
    *spec = qd_spec_none;
    QD_TRY(qd_tt_search(fitting, &request, &goal, &best));
    if (!best.n_bytes && request.ratio > 0)
        return qd_fail("no shape for %s fits in memory; raise --memory", qd_spec_text(&codec->spec).text);
    if (best.n_bytes && (error == 0 || best.error <= error))
        return qd_tt_spec(&(qd_tt_request){.layout = best.layout, .is_sampled = request.is_sampled}, spec);
    return QD_OK;
}

static qd_status fit(qd_fitting fitting, const qd_codec *codec, void *const parts[]) {
    qd_tt_request request = qd_tt_request_of(codec);
    return qd_tt_fit(fitting, &request, parts);
}

const qd_fitter qd_fitter_tt = {
    .scheme = &qd_scheme_tt,
    .poor_fit_note = "barely better than storing the mean row alone; try reorder, a lower ratio or int4",
    .check = check,
    .search = search,
    .fit = fit,
};
