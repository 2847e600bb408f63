/* The fitter of the scheme `tt`. */
#include "fitter.h"

#include "arena.h"
#include "tt.h"
#include "tt_store.h"
#include "tt_sweep.h"

#include <stdlib.h>

/* F32 cores are made in their parts. */
static uint64_t spare_core_floats(const qd_tt_layout *layout) {
    uint64_t n_floats = 0;
    for (size_t k = 0; layout->core_dtype != QD_F32 && k < layout->shape.n_cores; k++)
        n_floats += qd_tt_core_elements(&layout->shape, k);
    return n_floats;
}

static qd_status check(const qd_codec *codec, qd_fit_needs *needs) {
    qd_tt_request request = qd_tt_request_of(codec);
    const qd_tt_layout *layout = &request.layout;
    if (codec->is_open || layout->is_reordered) return qd_fail("tt cannot search or reorder");
    if (layout->n_patch_slots)
        return qd_fail_usage("patches of tt describes an imported FBTT cache; drop it");
    qd_tt_shape shape = layout->shape;
    size_t n_cores = shape.n_cores;
    if (!qd_tt_limit_ranks(&shape))
        return qd_fail("rank=%s is more than p=%s and q=%s can use; rank=%s would do",
                       qd_tt_list(layout->shape.r + 1, n_cores - 1).text, qd_tt_list(shape.p, n_cores).text,
                       qd_tt_list(shape.q, n_cores).text, qd_tt_list(shape.r + 1, n_cores - 1).text);
    uint64_t sweep_bytes = qd_tt_sweep_bytes(&shape);
    if (sweep_bytes == UINT64_MAX)
        return qd_fail("%s needs a Gram matrix too large to solve; use more even factors, or tt:ratio=X",
                       codec->text);
    *needs =
        (qd_fit_needs){sweep_bytes + spare_core_floats(layout) * sizeof(float), qd_tt_sweep_passes(&shape)};
    return QD_OK;
}

static qd_status fit(qd_fitting fitting, const qd_codec *codec, void *const parts[]) {
    qd_tt_request request = qd_tt_request_of(codec);
    const qd_tt_layout *layout = &request.layout;
    uint64_t n_spare = spare_core_floats(layout);
    float *spare = calloc(n_spare + 1, sizeof *spare), *cores[QD_TT_MAX_CORES];
    qd_status status = qd_team_agree(fitting.team, spare ? QD_OK : qd_fail_memory());
    for (size_t k = 0, at = 0; status == QD_OK && k < layout->shape.n_cores; k++) {
        cores[k] = n_spare ? spare + at : parts[k];
        at += qd_tt_core_elements(&layout->shape, k);
    }
    fitting.memory_bytes -= n_spare * sizeof *spare;
    if (status == QD_OK) status = qd_tt_sweep(fitting, &layout->shape, request.is_sampled, cores);
    if (status == QD_OK) status = qd_team_agree(fitting.team, qd_tt_store_cores(layout, cores, parts));
    free(spare);
    return status;
}

const qd_fitter qd_fitter_tt = {.scheme = &qd_scheme_tt, .check = check, .fit = fit};
