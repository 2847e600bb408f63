/* The axes are sorted into the source's order, so that it is read forwards. Long runs go straight to their
 * place. Shorter ones are staged, as many as fit with one read that spans small gaps, and scattered from
 * there. */
#include "strided.h"

#include "arithmetic.h"

/* Reading through a gap this small costs less than another system call. */
enum { MAX_GAP_BYTES = 2048, MIN_DIRECT_BYTES = 1 << 15 };

static uint64_t largest_gap(const qd_strided_source *source) {
    return source->is_exact ? 0 : MAX_GAP_BYTES / source->width;
}

/* How many elements the axes span in the source, or UINT64_MAX if that has large gaps or is too long to
 * stage. */
static uint64_t staged_span(const qd_strided_source *source, const qd_axis *axes, size_t n_axes) {
    uint64_t span = 1;
    for (size_t i = n_axes; i-- > 0;) {
        if (axes[i].from > span + largest_gap(source)) return UINT64_MAX;
        span += (axes[i].count - 1) * axes[i].from;
        if (span > QD_STAGING_BYTES / source->width) return UINT64_MAX;
    }
    return span;
}

static bool is_one_run(const qd_axis *axes, size_t n_axes) {
    return n_axes == 0 || (n_axes == 1 && axes->from == 1 && axes->to == 1);
}

/* Stages as many steps of the outer axis as fit, with one read for all of them if they lie close together. */
static qd_status copy_staged(const qd_strided_source *source, qd_axis *axes, size_t n_axes, uint64_t inner,
                             uint64_t first, char *into) {
    qd_axis outer = axes[0];
    bool is_close = outer.from <= inner + largest_gap(source);
    uint64_t pitch = is_close ? outer.from : inner;
    uint64_t n_at_once = pitch ? (QD_STAGING_BYTES / source->width - inner) / pitch + 1 : outer.count;
    char *staging = source->staging;
    for (uint64_t done = 0, n; done < outer.count; done += n) {
        n = qd_min(n_at_once, outer.count - done);
        for (uint64_t i = 0; i < (is_close ? 1 : n); i++)
            QD_TRY(source->read(source->context, first + (done + i) * outer.from,
                                is_close ? (n - 1) * pitch + inner : inner,
                                staging + i * pitch * source->width));
        axes[0] = (qd_axis){n, pitch, outer.to};
        qd_scatter(staging, into + done * outer.to * source->width, axes, n_axes, source->width);
        axes[0] = outer;
    }
    return QD_OK;
}

static qd_status copy_axes(const qd_strided_source *source, qd_axis *axes, size_t n_axes, uint64_t first,
                           char *into) {
    if (is_one_run(axes, n_axes)) return source->read(source->context, first, n_axes ? axes->count : 1, into);
    uint64_t inner = staged_span(source, axes + 1, n_axes - 1);
    bool has_long_runs =
        n_axes == 2 && is_one_run(axes + 1, 1) && axes[1].count * source->width >= MIN_DIRECT_BYTES;
    if (inner != UINT64_MAX && !has_long_runs) return copy_staged(source, axes, n_axes, inner, first, into);
    for (uint64_t i = 0; i < axes->count; i++)
        QD_TRY(copy_axes(source, axes + 1, n_axes - 1, first + i * axes->from,
                         into + i * axes->to * source->width));
    return QD_OK;
}

static size_t order_and_merge(qd_axis *axes, size_t n_axes) {
    for (size_t i = 1; i < n_axes; i++) {
        for (size_t j = i; j > 0 && axes[j - 1].from < axes[j].from; j--) {
            qd_axis later = axes[j - 1];
            axes[j - 1] = axes[j];
            axes[j] = later;
        }
    }
    size_t n_kept = 0;
    for (size_t i = 0; i < n_axes; i++) {
        qd_axis axis = axes[i], *outer = n_kept ? &axes[n_kept - 1] : NULL;
        if (outer && outer->from == axis.count * axis.from && outer->to == axis.count * axis.to)
            *outer = (qd_axis){outer->count * axis.count, axis.from, axis.to};
        else
            axes[n_kept++] = axis;
    }
    return n_kept;
}

qd_status qd_strided_copy(const qd_strided_source *source, qd_axis *axes, size_t n_axes, uint64_t first,
                          char *into) {
    return copy_axes(source, axes, order_and_merge(axes, n_axes), first, into);
}
