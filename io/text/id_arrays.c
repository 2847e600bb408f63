/* A .npy of token ids. The rows of a matrix follow one another. */
#include "corpus_files.h"

#include "npy.h"

#include <inttypes.h>

enum { IDS_PER_CHECK = 1 << 20 };

bool qd_is_id_array(const qd_text *content) {
    return qd_starts_with(content->data, QD_NPY_MAGIC);
}

static qd_status read_header(const qd_text *content, qd_npy_header *header) {
    qd_model model = {0};
    qd_reader reader = {0};
    qd_text bytes = {0};
    qd_range range;
    qd_status status = qd_add_memory_range(&model, "the array", content->data, content->length, &range);
    if (status == QD_OK) status = qd_npy_read_header(&reader, range, &bytes, header);
    qd_text_free(&bytes);
    qd_reader_close(&reader);
    qd_model_free(&model);
    return status;
}

static qd_status check_header(const qd_npy_header *header) {
    if (!header->is_tensor || header->is_guessed)
        return qd_fail("it holds objects or text, and not ids; join rows of unequal lengths with "
                       "numpy.concatenate, and save that");
    if (!qd_dtype_is_integer(header->dtype) || header->dtype == QD_BOOL)
        return qd_fail("it holds %s, and ids are integers; save array.astype('int32')",
                       qd_dtype_name(header->dtype));
    if (header->n_dims != 1 && header->n_dims != 2)
        return qd_fail("it has %zu dimensions, and ids have 1 or 2; save array.reshape(-1)", header->n_dims);
    return QD_OK;
}

static qd_status read_id(const qd_npy_header *header, const uint8_t *bytes, uint64_t n_vocabulary,
                         uint32_t *id) {
    unsigned n_bits = qd_dtype_bits(header->dtype), width = n_bits / 8;
    uint64_t value = 0;
    for (unsigned i = 0; i < width; i++)
        value = value << 8 | bytes[header->is_big_endian ? i : width - 1 - i];
    if (*qd_dtype_name(header->dtype) == 'I' && bytes[header->is_big_endian ? 0 : width - 1] & 0x80)
        return qd_fail("the id is negative; save the input_ids, without padding or masked labels");
    if (value >= n_vocabulary)
        return qd_fail("the id %" PRIu64 " is beyond the model's vocab_size of %" PRIu64
                       "; tokenize the text with this model's tokenizer",
                       value, n_vocabulary);
    *id = (uint32_t)value;
    return QD_OK;
}

qd_status qd_read_id_array(const qd_text *content, uint64_t n_vocabulary, qd_corpus *corpus) {
    qd_npy_header header = {0};
    QD_TRY(read_header(content, &header));
    QD_TRY(check_header(&header));
    uint64_t n_rows = header.n_dims == 2 ? header.shape[0] : 1, n_cols = header.shape[header.n_dims - 1];
    uint64_t width = qd_dtype_bytes(header.dtype, 1);
    if (!n_rows || !n_cols) return QD_OK;
    if (n_cols > (content->length - header.size_bytes) / width / n_rows)
        return qd_fail("truncated: it has fewer ids than its shape says; copy or download it again");
    QD_TRY(qd_reserve(&corpus->ids.items, &corpus->ids.capacity, n_rows * n_cols, sizeof *corpus->ids.items));
    const uint8_t *elements = (const uint8_t *)content->data + header.size_bytes;
    for (uint64_t i = 0; i < n_rows * n_cols; i++) {
        if (i % IDS_PER_CHECK == 0) QD_TRY(qd_check_stop());
        uint64_t place = header.is_fortran ? i % n_cols * n_rows + i / n_cols : i;
        QD_TRY_IN(read_id(&header, elements + place * width, n_vocabulary, &corpus->ids.items[i]),
                  "element %" PRIu64, i);
    }
    corpus->ids.count = n_rows * n_cols;
    return QD_OK;
}
