#include "gguf.h"

#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "gguf_method.h"
#include "method.h"
#include "reader.h"
#include "stored.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_HEADER_BYTES (256 * QD_MIB)
#define TRUNCATED "the file is truncated or damaged, so copy or download it again"

typedef struct {
    uint64_t number, n_files, n_tensors;
} split;

typedef struct {
    qd_model *model;
    qd_reader reader;
    qd_text header, entries;
    qd_range file;
    uint64_t n_tensors, n_entries, alignment, header_bytes;
    qd_gguf_cursor cursor;
    split split;
    bool is_compensated;
} gguf_reader;

typedef struct {
    qd_gguf_bytes name;
    uint64_t n_dims, shape[QD_GGUF_MAX_DIMS], type, offset_bytes;
} tensor_record;

static tensor_record take_tensor(qd_gguf_cursor *cursor) {
    tensor_record record = {.name = qd_gguf_take_string(cursor)};
    record.n_dims = qd_gguf_take_number(cursor, sizeof(uint32_t));
    cursor->is_invalid |=
        record.n_dims > QD_GGUF_MAX_DIMS || memchr(record.name.data, '\0', record.name.length);
    for (uint64_t i = record.n_dims; qd_gguf_is_sound(cursor) && i-- > 0;)
        record.shape[i] = qd_gguf_take_number(cursor, sizeof(uint64_t));
    record.type = qd_gguf_take_number(cursor, sizeof(uint32_t));
    record.offset_bytes = qd_gguf_take_number(cursor, sizeof(uint64_t));
    return record;
}

/* Leaves the cursor at the first entry. *is_whole says whether what is loaded holds all of the header. */
static qd_status skim(gguf_reader *r, bool *is_whole) {
    qd_gguf_cursor cursor = {.at = r->header.data, .end = r->header.data + r->header.length};
    if (!qd_starts_with(r->header.data, QD_GGUF_MAGIC))
        return qd_fail("not a GGUF file; copy or download it again");
    cursor.at += strlen(QD_GGUF_MAGIC);
    uint64_t version = qd_gguf_take_number(&cursor, sizeof(uint32_t));
    if (version > UINT16_MAX)
        return qd_fail("it is big-endian, or damaged; swap it with llama.cpp's gguf-convert-endian");
    if (qd_gguf_is_sound(&cursor) && (version < 2 || version > QD_GGUF_VERSION))
        return qd_fail("it has GGUF version %" PRIu64 ", and qdist reads 2 and 3; convert the model anew",
                       version);
    r->n_tensors = qd_gguf_take_number(&cursor, sizeof(uint64_t));
    r->n_entries = qd_gguf_take_number(&cursor, sizeof(uint64_t));
    r->cursor = cursor;
    for (uint64_t i = 0; i < r->n_entries && qd_gguf_is_sound(&cursor); i++) qd_gguf_take_entry(&cursor);
    for (uint64_t i = 0; i < r->n_tensors && qd_gguf_is_sound(&cursor); i++) take_tensor(&cursor);
    r->header_bytes = (uint64_t)(cursor.at - r->header.data);
    *is_whole = !cursor.has_run_out;
    return cursor.is_invalid
               ? qd_fail("its header is invalid before byte %" PRIu64 "; " QD_DAMAGED, r->header_bytes)
               : QD_OK;
}

/* No field gives the header's length. */
static qd_status load_header(gguf_reader *r) {
    r->header.length = 0;
    for (uint64_t wanted = QD_MIB / 16; wanted <= MAX_HEADER_BYTES; wanted *= 4) {
        uint64_t end = qd_min(wanted, r->file.size_bytes);
        QD_TRY(qd_range_load(&r->reader, qd_subrange(r->file, r->header.length, end - r->header.length),
                             &r->header));
        bool is_whole = false;
        QD_TRY_IN(skim(r, &is_whole), "%s", r->file.store->label);
        if (is_whole) return QD_OK;
        if (end == r->file.size_bytes)
            return qd_fail("%s: it ends within its header; " TRUNCATED, r->file.store->label);
    }
    return qd_fail("%s: its header passes the limit of 256 MiB; " QD_DAMAGED, r->file.store->label);
}

static qd_status read_entries(gguf_reader *r) {
    r->alignment = QD_GGUF_ALIGNMENT;
    r->split = (split){.n_files = 1, .n_tensors = r->n_tensors};
    const struct {
        const char *key;
        uint64_t *value;
    } framing[] = {{.key = "general.alignment", .value = &r->alignment},
                   {.key = "split.no", .value = &r->split.number},
                   {.key = "split.count", .value = &r->split.n_files},
                   {.key = "split.tensors.count", .value = &r->split.n_tensors}};
    for (uint64_t i = 0; i < r->n_entries; i++) {
        qd_gguf_entry entry = qd_gguf_take_entry(&r->cursor);
        size_t j = 0;
        while (j < QD_COUNT(framing) && !qd_gguf_equals(entry.key, framing[j].key)) j++;
        if (j < QD_COUNT(framing))
            *framing[j].value = qd_gguf_number_of(entry);
        else if (!qd_model_find_file(r->model, QD_GGUF_ENTRIES_FILE))
            qd_text_append(&r->entries, entry.whole.data, entry.whole.length);
    }
    if (r->alignment == 0 || r->alignment > UINT32_MAX || r->split.n_files > UINT16_MAX)
        return qd_fail("its alignment or its count of splits is impossible; " QD_DAMAGED);
    return QD_OK;
}

static qd_status place_tensor(gguf_reader *r, const tensor_record *record, const qd_gguf_type *type,
                              qd_tensor *tensor) {
    if (tensor->n_dims)
        tensor->view = (qd_extent){qd_shape_elements(tensor->shape, tensor->n_dims - 1),
                                   tensor->shape[tensor->n_dims - 1]};
    qd_codec codec;
    QD_TRY(qd_codec_open(&codec, type->scheme, (qd_matrix){tensor->dtype, tensor->view}));
    if (codec.is_fallback)
        return qd_fail("its rows are not whole blocks of %s; " QD_DAMAGED, qd_spec_text(type->scheme).text);
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &r->model->arena));
    qd_array *part = tensor->parts;
    part->store = r->file.store;
    if (!qd_add(qd_round_up(r->header_bytes, r->alignment), record->offset_bytes, &part->offset_bytes) ||
        !qd_within(part->offset_bytes, qd_array_bytes(part), r->file.size_bytes))
        return qd_fail("its data ends past the file's end; " TRUNCATED);
    return QD_OK;
}

static qd_status read_tensor(gguf_reader *r) {
    tensor_record record = take_tensor(&r->cursor);
    const char *name = qd_arena_copy(&r->model->arena, record.name.data, record.name.length);
    QD_NEED(name);
    const qd_gguf_type *type = qd_gguf_type_with_id((uint32_t)record.type);
    if (!type)
        return qd_fail("tensor '%s': qdist does not read GGUF's type %" PRIu64
                       "; start from a float model, or from `llama-quantize --allow-requantize IN OUT F16`",
                       name, record.type);
    qd_tensor *tensor;
    QD_TRY(qd_model_add_tensor(r->model, name, type->dtype, record.shape, record.n_dims, &tensor));
    QD_TRY_IN(place_tensor(r, &record, type, tensor), "tensor '%s'", name);
    return QD_OK;
}

static qd_status start_file(gguf_reader *r, const char *path) {
    QD_TRY(qd_add_file_range(r->model, path, &r->file));
    QD_TRY(load_header(r));
    r->entries.length = 0;
    qd_text_add(&r->entries, "");
    QD_TRY_IN(read_entries(r), "%s", path);
    return QD_OK;
}

static qd_status finish_file(gguf_reader *r) {
    r->is_compensated |= qd_gguf_find_number(&r->entries, QD_GGUF_COMPENSATED, 0) != 0;
    if (!qd_model_find_file(r->model, QD_GGUF_ENTRIES_FILE))
        QD_TRY(qd_add_side_text(r->model, QD_GGUF_ENTRIES_FILE, &r->entries));
    for (uint64_t i = 0; i < r->n_tensors; i++) QD_TRY_IN(read_tensor(r), "%s", r->file.store->label);
    return QD_OK;
}

/* Any of them stands for all. */
static qd_status read_splits(gguf_reader *r, const char *path) {
    split given = r->split;
    unsigned n_files = (unsigned)given.n_files;
    if (fnmatch("*" QD_GGUF_SPLIT_GLOB, path, 0) != 0)
        return qd_fail(
            "%s: it is one of %u splits, but its name does not say so; name them STEM" QD_GGUF_SPLIT_ENDING
            " and so on",
            path, n_files, 1U, n_files);
    int stem_length = (int)(strlen(path) - strlen("-00001-of-00003" QD_GGUF_SUFFIX));
    for (unsigned i = 0; i < n_files; i++) {
        const char *next =
            qd_arena_format(&r->model->arena, "%.*s" QD_GGUF_SPLIT_ENDING, stem_length, path, i + 1, n_files);
        QD_NEED(next);
        if (access(next, F_OK) != 0 && errno == ENOENT)
            return qd_fail("%s: this split is missing; copy or download it", next);
        QD_TRY(start_file(r, next));
        if (r->split.number != i || r->split.n_files != n_files || r->split.n_tensors != given.n_tensors)
            return qd_fail(
                "%s: it is another split than its name says, or of another model; copy or download it again",
                next);
        QD_TRY(finish_file(r));
    }
    if (r->model->tensors.count == given.n_tensors) return QD_OK;
    return qd_fail("%s: the splits hold %zu tensors of %" PRIu64 "; copy or download them again", path,
                   r->model->tensors.count, given.n_tensors);
}

qd_status qd_gguf_open(const char *path, qd_model *model) {
    gguf_reader r = {.model = model};
    qd_status status = start_file(&r, path);
    if (status == QD_OK) status = r.split.n_files > 1 ? read_splits(&r, path) : finish_file(&r);
    if (status == QD_OK && qd_gguf_has_blocks(model))
        qd_set_method(model, r.is_compensated ? QD_COMPENSATED : QD_POSSIBLY_GUIDED);
    qd_reader_close(&r.reader);
    qd_text_free(&r.header);
    qd_text_free(&r.entries);
    return status;
}
