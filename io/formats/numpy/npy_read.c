#include "npy.h"

#include "arithmetic.h"
#include "boxes.h"
#include "crc.h"
#include "file.h"

#include <inttypes.h>
#include <string.h>

enum { VERSION_END = 8, MAX_HEADER_BYTES = 1 << 20 };

static qd_status load_more(qd_reader *reader, qd_range content, uint64_t n_bytes, qd_text *bytes) {
    if (!qd_within(bytes->length, n_bytes, content.size_bytes))
        return qd_fail("truncated in its npy header; copy or download it again");
    return qd_range_load(reader, qd_subrange(content, bytes->length, n_bytes), bytes);
}

static qd_status read_header(qd_reader *reader, qd_range content, qd_text *bytes, qd_npy_header *header) {
    QD_TRY(load_more(reader, content, VERSION_END, bytes));
    if (!qd_starts_with(bytes->data, QD_NPY_MAGIC)) return qd_fail("it is not an npy array; " QD_DAMAGED);
    unsigned version = (unsigned char)bytes->data[strlen(QD_NPY_MAGIC)];
    if (version < 1 || version > 3)
        return qd_fail("its npy version is %u, and qdist knows 1 to 3; save it with numpy.save", version);
    uint32_t n_text_bytes = 0;
    size_t width = version == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
    QD_TRY(load_more(reader, content, width, bytes));
    memcpy(&n_text_bytes, bytes->data + VERSION_END, width);
    if (n_text_bytes > MAX_HEADER_BYTES)
        return qd_fail("its npy header passes the limit of 1 MiB; the file is probably damaged");
    QD_TRY(load_more(reader, content, n_text_bytes, bytes));
    header->size_bytes = bytes->length;
    return qd_npy_parse(bytes->data + VERSION_END + width, header);
}

static qd_status place(qd_npy_source *source, qd_tensor *tensor, const qd_npy_header *header, qd_box box) {
    qd_array *array = &tensor->parts[0];
    uint64_t n_bytes = qd_array_bytes(array), strides[QD_MAX_DIMS];
    if (n_bytes > box.bytes.size_bytes)
        return qd_fail("truncated: its shape needs %" PRIu64 " bytes, and there are %" PRIu64
                       "; copy or download it again",
                       n_bytes, box.bytes.size_bytes);
    if (n_bytes < box.bytes.size_bytes)
        qd_mention_add(&source->overlong, *tensor->name ? tensor->name : "the array");
    if (box.crc && box.bytes.size_bytes == 0 && box.crc->value != 0) return qd_fail("wrong CRC; " QD_DAMAGED);
    for (size_t i = 0; i < array->n_dims; i++) strides[i] = i ? strides[i - 1] * array->shape[i - 1] : 1;
    box.strides = header->is_fortran ? strides : NULL;
    box.flags = header->is_big_endian && qd_dtype_bits(array->dtype) > 8 ? QD_BOX_BIG_ENDIAN : 0;
    array->store = box.bytes.store;
    return qd_array_set_boxes(&source->model->arena, array, &box, 1);
}

qd_status qd_npy_read(qd_npy_source *source, const char *name, qd_range content, qd_crc *crc,
                      bool *is_tensor) {
    qd_npy_header header = {0};
    qd_text bytes = {0};
    qd_status status = read_header(source->reader, content, &bytes, &header);
    uint32_t header_crc = qd_crc_of(bytes.data, bytes.length);
    qd_text_free(&bytes);
    QD_TRY_IN(status, "tensor '%s'", name);
    if (!(*is_tensor = header.is_tensor)) return QD_OK;

    qd_tensor *tensor;
    QD_TRY(qd_model_add_tensor(source->model, name, header.dtype, header.shape, header.n_dims, &tensor));
    if (header.is_guessed)
        qd_mention_add(header.dtype == QD_BF16 ? &source->guessed_bf16 : &source->guessed_u8,
                       *name ? name : "the array");
    qd_range data = qd_subrange(content, header.size_bytes, content.size_bytes - header.size_bytes);
    /* Without the header's share, the CRC is one that the ranks can check as they read. */
    if (crc) *crc = (qd_crc){data, crc->value ^ qd_crc_share(header_crc, data.size_bytes)};
    QD_TRY_IN(place(source, tensor, &header, (qd_box){data, .crc = crc}), "tensor '%s'", name);
    return QD_OK;
}

qd_status qd_npy_add_notes(const qd_npy_source *source) {
    QD_TRY(qd_mention_note(&source->guessed_bf16, source->model,
                           "read as BF16, which NumPy saves as two opaque bytes (V2) without naming it"));
    QD_TRY(qd_mention_note(&source->guessed_u8, source->model,
                           "read as U8, because one opaque byte (V1) may be any 8-bit float"));
    return qd_mention_note(&source->overlong, source->model,
                           "left out the bytes, perhaps further arrays, that follow the data of");
}
