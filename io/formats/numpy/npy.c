/* The header's text, which is a Python literal, and the array that it describes. */
#include "npy.h"

#include "arithmetic.h"
#include "boxes.h"
#include "crc.h"
#include "file.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { ALIGNMENT_BYTES = 64, WORD_BYTES = 32 };

static const char *const type_codes[QD_N_DTYPES] = {
    [QD_BOOL] = "b1", [QD_U8] = "u1",  [QD_I8] = "i1",  [QD_U16] = "u2", [QD_I16] = "i2",
    [QD_U32] = "u4",  [QD_I32] = "i4", [QD_U64] = "u8", [QD_I64] = "i8", [QD_F16] = "f2",
    [QD_F32] = "f4",  [QD_F64] = "f8", [QD_C64] = "c8"};

static bool accept(const char **at, const char *token) {
    *at += strspn(*at, " \t\r\n");
    if (!qd_starts_with(*at, token)) return false;
    *at += strlen(token);
    return true;
}

/* A string that is too long is cut short, and then equals none that matters. */
static bool parse_string(const char **at, char word[WORD_BYTES]) {
    accept(at, "u");
    const char *end = **at == '\'' || **at == '"' ? strchr(*at + 1, **at) : NULL;
    if (!end) return false;
    snprintf(word, WORD_BYTES, "%.*s", (int)(end - *at - 1), *at + 1);
    *at = end + 1;
    return true;
}

/* It counts the axes past the limit too. */
static bool parse_shape(const char **at, qd_npy_header *header) {
    if (!accept(at, "(")) return false;
    for (header->n_dims = 0; !accept(at, ")"); header->n_dims++) {
        const char *start = *at;
        uint64_t extent = 0;
        for (; **at >= '0' && **at <= '9'; ++*at)
            if (!qd_multiply(extent, 10, &extent) || !qd_add(extent, (uint64_t)(**at - '0'), &extent))
                return false;
        if (*at == start) return false;
        if (header->n_dims < QD_MAX_DIMS) header->shape[header->n_dims] = extent;
        accept(at, "L"); /* Python 2 */
        if (!accept(at, ",") && **at != ')') return false;
    }
    return true;
}

static void interpret_opaque(const char *comment, unsigned n_bits, qd_npy_header *header) {
    char name[WORD_BYTES];
    qd_dtype named;
    header->is_guessed = sscanf(comment, " # %31s", name) != 1 || !qd_dtype_from_name(name, &named) ||
                         qd_dtype_bits(named) != n_bits;
    header->dtype = !header->is_guessed ? named : n_bits == 16 ? QD_BF16 : QD_U8;
}

static bool interpret(const char *descr, const char *comment, qd_npy_header *header) {
    header->is_big_endian = *descr == '>';
    const char *code = descr + (*descr && strchr("<>|=", *descr));
    if (strcmp(code, "V1") == 0 || strcmp(code, "V2") == 0) {
        interpret_opaque(comment, code[1] == '1' ? 8 : 16, header);
        return true;
    }
    /* Of the types in ml_dtypes, this one alone is not saved as opaque bytes. */
    if (strcmp(code, "f1") == 0) {
        header->dtype = QD_F8_E5M2;
        return true;
    }
    for (int i = 0; i < QD_N_DTYPES; i++)
        if (type_codes[i] && strcmp(code, type_codes[i]) == 0) {
            header->dtype = (qd_dtype)i;
            return true;
        }
    return false;
}

static bool parse_dictionary(const char *at, qd_npy_header *header) {
    char key[WORD_BYTES], descr[WORD_BYTES] = "";
    bool has_order = false, has_shape = false;
    if (!accept(&at, "{")) return false;
    while (!accept(&at, "}")) {
        if (!parse_string(&at, key) || !accept(&at, ":")) return false;
        bool is_parsed = false;
        if (strcmp(key, "descr") == 0) {
            if (accept(&at, "[") || accept(&at, "(")) return true; /* records */
            is_parsed = parse_string(&at, descr);
        } else if (strcmp(key, "fortran_order") == 0) {
            header->is_fortran = accept(&at, "True");
            is_parsed = has_order = header->is_fortran || accept(&at, "False");
        } else if (strcmp(key, "shape") == 0) {
            is_parsed = has_shape = parse_shape(&at, header);
        }
        if (!is_parsed || (!accept(&at, ",") && *at != '}')) return false;
    }
    header->is_tensor = interpret(descr, at, header);
    return *descr && has_order && has_shape;
}

qd_status qd_npy_parse(const char *text, qd_npy_header *header) {
    return parse_dictionary(text, header) ? QD_OK : qd_fail("its npy header is malformed; " QD_DAMAGED);
}

qd_status qd_npy_add_header(qd_text *out, const qd_tensor *tensor, qd_mention *opaque) {
    const qd_array *array = &tensor->parts[0];
    unsigned n_bits = qd_dtype_bits(array->dtype);
    if (n_bits < 8)
        return qd_fail("tensor '%s': NumPy cannot hold %s; drop it with --exclude, or write safetensors",
                       tensor->name, qd_dtype_name(array->dtype));
    const char *code = type_codes[array->dtype];
    size_t start = out->length;
    qd_text_append(out, QD_NPY_MAGIC "\1\0\0\0", 10);
    if (code)
        qd_text_format(out, "{'descr': '%c%s'", n_bits == 8 ? '|' : '<', code);
    else
        qd_text_format(out, "{'descr': '|V%u'", n_bits / 8);
    qd_text_add(out, ", 'fortran_order': False, 'shape': (");
    for (size_t i = 0; i < array->n_dims; i++)
        qd_text_format(out, "%s%" PRIu64, i ? ", " : "", array->shape[i]);
    qd_text_add(out, array->n_dims == 1 ? ",), }" : "), }");
    if (!code) {
        qd_text_format(out, " # %s", qd_dtype_name(array->dtype));
        qd_mention_add(opaque, tensor->name);
    }
    size_t n_bytes = qd_round_up(out->length - start + 1, ALIGNMENT_BYTES);
    qd_text_repeat(out, ' ', start + n_bytes - 1 - out->length);
    qd_text_add(out, "\n");
    QD_TRY(qd_text_status(out));
    memcpy(out->data + start + 8, &(uint16_t){(uint16_t)(n_bytes - 10)}, sizeof(uint16_t));
    return QD_OK;
}

qd_status qd_npy_note_opaque(const qd_mention *opaque, qd_model *model) {
    return qd_mention_note(opaque, model,
                           "NumPy lacks their dtype and loads them as opaque bytes, so view them as in "
                           "array.view(ml_dtypes.bfloat16), or convert with --rule '*=f32'");
}

enum { VERSION_END = 8, MAX_HEADER_BYTES = 1 << 20 };

static qd_status load_more(qd_reader *reader, qd_range content, uint64_t n_bytes, qd_text *bytes) {
    if (!qd_within(bytes->length, n_bytes, content.size_bytes))
        return qd_fail("truncated in its npy header; copy or download it again");
    return qd_range_load(reader, qd_subrange(content, bytes->length, n_bytes), bytes);
}

qd_status qd_npy_read_header(qd_reader *reader, qd_range content, qd_text *bytes, qd_npy_header *header) {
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
    qd_status status = qd_npy_read_header(source->reader, content, &bytes, &header);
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
    if (crc) *crc = (qd_crc){.bytes = data, .value = crc->value ^ qd_crc_share(header_crc, data.size_bytes)};
    QD_TRY_IN(place(source, tensor, &header, (qd_box){.bytes = data, .crc = crc}), "tensor '%s'", name);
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
