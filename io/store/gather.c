/* A box is a rectangular part of an array that lies in a file with strides of its own: a torch view, a chunk
 * of a distributed checkpoint, a rank's share. The wanted run of elements is not rectangular, so:
 *
 *   1. It is cut into blocks that are: the rest of a row, then whole rows, then whole planes, and down again.
 *   2. Each box that the run meets is intersected with each block, while its file is open. The boxes tile the
 *      array, so each element is found once.
 *   3. An overlap is a count and two strides for each axis, which qd_strided_copy reads in long runs.
 *
 * As bytes arrive, their share of the storage's CRC is taken. Only then are they swapped, negated or
 * conjugated, as the box's flags say. */
#include "gather.h"

#include "arithmetic.h"
#include "boxes.h"
#include "crc.h"

#include <string.h>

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

static qd_status read_elements(const void *context, uint64_t first, uint64_t n_elements, char *into) {
    const box_reader *r = context;
    QD_TRY(qd_range_read(r->gatherer->reader, r->box->bytes, first * r->width, n_elements * r->width, into));
    if (r->gatherer->crc && r->box->crc) {
        qd_range covered = r->box->crc->bytes;
        uint64_t end_bytes = r->box->bytes.offset_bytes + (first + n_elements) * r->width;
        *r->gatherer->crc ^= qd_crc_share(qd_crc_of(into, n_elements * r->width),
                                          covered.offset_bytes + covered.size_bytes - end_bytes);
    }
    apply_flags(r, (unsigned char *)into, n_elements);
    return QD_OK;
}

static qd_status copy_overlap(const box_reader *r, const uint64_t *start, const uint64_t *count, char *into,
                              uint64_t *n_copied) {
    const qd_box *box = r->box;
    qd_axis axes[QD_MAX_DIMS];
    size_t n_axes = 0;
    uint64_t first = 0, to_stride = 1, n_elements = 1;
    for (size_t i = r->array->n_dims; i-- > 0; to_stride *= count[i]) {
        uint64_t low = qd_max(start[i], box->origin[i]),
                 high = qd_min(start[i] + count[i], box->origin[i] + box->extent[i]);
        if (low >= high) return QD_OK;
        n_elements *= high - low;
        first += (low - box->origin[i]) * box->strides[i];
        into += (low - start[i]) * to_stride * r->width;
        if (high - low > 1)
            axes[n_axes++] = (qd_axis){.count = high - low, .from = box->strides[i], .to = to_stride};
    }
    *n_copied += n_elements;
    qd_strided_source source = {.read = read_elements,
                                .context = r,
                                .width = r->width,
                                .staging = r->gatherer->staging,
                                .is_exact = r->gatherer->crc != NULL};
    return qd_strided_copy(&source, axes, n_axes, first, into);
}

qd_status qd_gather(const qd_gatherer *gatherer, const qd_array *array, uint64_t first, uint64_t n_elements,
                    void *elements) {
    box_reader r = {
        .gatherer = gatherer, .array = array, .box = NULL, .width = qd_dtype_bytes(array->dtype, 1)};
    qd_box_search search = qd_search_run(array, first, first + n_elements);
    uint64_t n_copied = 0;
    while ((r.box = qd_next_box(&search))) {
        for (uint64_t done = 0, n; done < n_elements; done += n) {
            uint64_t start[QD_MAX_DIMS], count[QD_MAX_DIMS];
            n = qd_leading_block(array->shape, array->n_dims, first + done, n_elements - done, start, count);
            QD_TRY(copy_overlap(&r, start, count, (char *)elements + done * r.width, &n_copied));
        }
    }
    /* A worker is sent only some of the boxes. */
    if (n_copied == n_elements) return QD_OK;
    return qd_fail("%s: this rank was not told of a chunk that it needs", array->store->label);
}
