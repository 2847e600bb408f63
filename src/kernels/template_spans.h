/* The kernel search_spans. It transposes as many spans as there are lanes, and hands them to the search for
 * their kind of levels. spans.h has the terms. */
#include "template_codebook.h"
#include "template_float4.h"
#include "template_linear.h"
#include "template_nonlinear.h"

static void search_spans(const qd_span_search *search, const void *values, qd_dtype dtype,
                         const float *importance, size_t n_spans, qd_span_codes *codes) {
    static void (*const searches[])(const qd_span_search *, const lane_spans *) = {
        [QD_LINEAR_LEVELS] = search_linear,
        [QD_NONLINEAR_LEVELS] = search_nonlinear,
        [QD_CODEBOOK_LEVELS] = search_codebook,
        [QD_FLOAT4_LEVELS] = search_float4,
    };
    for (size_t first = 0; first < n_spans; first += LANES) {
        lane_spans spans;
        spans.importance = importance ? importance + first * QD_SPAN : NULL;
        spans.n_trials = importance ? search->n_trials_with_importance : search->n_trials;
        spans.codes = codes;
        spans.first_span = first;
        FOR_DTYPE(dtype, load_columns, (const uint8_t *)values + first * QD_SPAN * qd_float_size(dtype), 0,
                  QD_SPAN, spans.x);
        searches[search->kind](search, &spans);
    }
}
