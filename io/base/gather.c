#include "gather.h"

#include "arithmetic.h"
#include "crc.h"
#include "scatter.h"

#include <string.h>

/* Reading through a gap this small costs less than another system call. */
enum { MAX_GAP_BYTES = 2048, MIN_DIRECT_BYTES = 1 << 15 };

typedef struct {
    const qd_gatherer *gatherer;
    const qd_array *array;
    const qd_box *box;
    uint64_t width; /* of an element, in bytes */
} box_reader;

static void negate_integer(unsigned char *element, size_t width) {
    uint64_t value = 0;
    memcpy(&value, element, width);
    value = 0 - value;
    memcpy(element, &value, width);
}

static void apply_flags(const box_reader *r, unsigned char *bytes, uint64_t n_elements) {
    unsigned flags = r->box->flags;
    qd_dtype dtype = r->array->dtype;
    size_t n_components = dtype == QD_C64 ? 2 : 1, width = r->width / n_components;
    if (flags & QD_BOX_BIG_ENDIAN) qd_swap_bytes(bytes, n_elements * n_components, width);
    for (uint64_t i = 0; (flags & (QD_BOX_NEGATED | QD_BOX_CONJUGATED)) && i < n_elements * n_components;
         i++) {
        bool is_conjugated = (flags & QD_BOX_CONJUGATED) && i % n_components == 1;
        if (((flags & QD_BOX_NEGATED) != 0) == is_conjugated) continue;
        if (qd_dtype_is_integer(dtype))
            negate_integer(bytes + i * width, width);
        else
            bytes[(i + 1) * width - 1] ^= 0x80;
    }
}

static qd_status read_elements(const box_reader *r, uint64_t first, uint64_t n_elements, char *into) {
    QD_TRY(qd_range_read(r->gatherer->reader, r->box->bytes, first * r->width, n_elements * r->width, into));
    if (r->gatherer->crc && r->box->crc) {
        uint64_t n_after = qd_shape_elements(r->box->extent, r->array->n_dims) - first - n_elements;
        *r->gatherer->crc ^= qd_crc_share(qd_crc_of(into, n_elements * r->width), n_after * r->width);
    }
    apply_flags(r, (unsigned char *)into, n_elements);
    return QD_OK;
}

/* How many elements the axes span in the source, or UINT64_MAX if that has large gaps or is too long to
 * stage. */
static uint64_t staged_span(const box_reader *r, const qd_axis *axes, size_t n_axes) {
    uint64_t span = 1;
    for (size_t i = n_axes; i-- > 0;) {
        if (axes[i].from > span + MAX_GAP_BYTES / r->width) return UINT64_MAX;
        span += (axes[i].count - 1) * axes[i].from;
        if (span > QD_STAGING_BYTES / r->width) return UINT64_MAX;
    }
    return span;
}

static bool is_one_run(const qd_axis *axes, size_t n_axes) {
    return n_axes == 0 || (n_axes == 1 && axes->from == 1 && axes->to == 1);
}

/* Stages as many steps of the outer axis as fit, with one read for all of them if they lie close together. */
static qd_status copy_staged(const box_reader *r, qd_axis *axes, size_t n_axes, uint64_t inner,
                             uint64_t first, char *into) {
    qd_axis outer = axes[0];
    bool is_close = outer.from <= inner + MAX_GAP_BYTES / r->width;
    uint64_t pitch = is_close ? outer.from : inner;
    uint64_t n_at_once = pitch ? (QD_STAGING_BYTES / r->width - inner) / pitch + 1 : outer.count;
    char *staging = r->gatherer->staging;
    for (uint64_t done = 0, n; done < outer.count; done += n) {
        n = qd_min(n_at_once, outer.count - done);
        for (uint64_t i = 0; i < (is_close ? 1 : n); i++)
            QD_TRY(read_elements(r, first + (done + i) * outer.from,
                                 is_close ? (n - 1) * pitch + inner : inner, staging + i * pitch * r->width));
        axes[0] = (qd_axis){n, pitch, outer.to};
        qd_scatter(staging, into + done * outer.to * r->width, axes, n_axes, r->width);
        axes[0] = outer;
    }
    return QD_OK;
}

/* The axes are in the source's order, so that it is read forwards. */
static qd_status copy_axes(const box_reader *r, qd_axis *axes, size_t n_axes, uint64_t first, char *into) {
    if (is_one_run(axes, n_axes)) return read_elements(r, first, n_axes ? axes->count : 1, into);
    uint64_t inner = staged_span(r, axes + 1, n_axes - 1);
    bool has_long_runs =
        n_axes == 2 && is_one_run(axes + 1, 1) && axes[1].count * r->width >= MIN_DIRECT_BYTES;
    if (inner != UINT64_MAX && !has_long_runs) return copy_staged(r, axes, n_axes, inner, first, into);
    for (uint64_t i = 0; i < axes->count; i++)
        QD_TRY(copy_axes(r, axes + 1, n_axes - 1, first + i * axes->from, into + i * axes->to * r->width));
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

static qd_status copy_overlap(const box_reader *r, const uint64_t *start, const uint64_t *count, char *into) {
    const qd_box *box = r->box;
    qd_axis axes[QD_MAX_DIMS];
    size_t n_axes = 0;
    uint64_t first = 0, to_stride = 1;
    for (size_t i = r->array->n_dims; i-- > 0; to_stride *= count[i]) {
        uint64_t low = qd_max(start[i], box->origin[i]),
                 high = qd_min(start[i] + count[i], box->origin[i] + box->extent[i]);
        if (low >= high) return QD_OK;
        first += (low - box->origin[i]) * box->strides[i];
        into += (low - start[i]) * to_stride * r->width;
        if (high - low > 1) axes[n_axes++] = (qd_axis){high - low, box->strides[i], to_stride};
    }
    return copy_axes(r, axes, order_and_merge(axes, n_axes), first, into);
}

qd_status qd_gather(const qd_gatherer *gatherer, const qd_array *array, uint64_t first, uint64_t n_elements,
                    void *elements) {
    box_reader r = {gatherer, array, NULL, qd_dtype_bytes(array->dtype, 1)};
    for (uint64_t done = 0, n; done < n_elements; done += n) {
        uint64_t start[QD_MAX_DIMS], count[QD_MAX_DIMS];
        n = qd_leading_block(array->shape, array->n_dims, first + done, n_elements - done, start, count);
        for (r.box = array->boxes; r.box < array->boxes + array->n_boxes; r.box++)
            QD_TRY(copy_overlap(&r, start, count, (char *)elements + done * r.width));
    }
    return QD_OK;
}
