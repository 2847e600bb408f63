#include "gguf.h"

#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "gguf_method.h"
#include "method.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { QUANTIZATION_VERSION = 2, FILE_TYPE_UNKNOWN = 1024 };

/* One tensor of the file: one of the model's, or experts that lie one after another. */
typedef struct {
    qd_tensor **members;
    size_t n_members;
    uint64_t n_bytes; /* with its padding */
} stack;

typedef struct {
    qd_sink *sink;
    qd_model *model;
    QD_LIST(stack) stacks;
    QD_LIST(size_t) first_stacks; /* of each file, and then the count */
    qd_text form, entries, header;
    uint64_t n_entries;
} gguf_writer;

static const char *name_of(const qd_tensor *tensor) {
    return tensor->alias ? tensor->alias : tensor->name;
}

/* Layer by layer, so that a runtime which maps the file reads it in order. */
static int compare_places(const void *left, const void *right) {
    const qd_tensor *a = *(qd_tensor *const *)left, *b = *(qd_tensor *const *)right;
    int64_t order = a->identity.has_layer - b->identity.has_layer;
    if (order == 0) order = (int64_t)a->identity.layer - b->identity.layer;
    if (order == 0) order = strcmp(name_of(a), name_of(b));
    if (order == 0) order = (int64_t)a->identity.expert - b->identity.expert;
    return (order > 0) - (order < 0);
}

static bool continues_stack(const qd_tensor *tensor) {
    return qd_is_in_stack(tensor) && tensor->identity.expert > 0;
}

static qd_status check_tensor(const qd_tensor *tensor) {
    if (!qd_gguf_type_of(tensor))
        return qd_fail("GGUF has no type for %s; --exclude it", qd_dtype_name(tensor->dtype));
    if (strlen(name_of(tensor)) > QD_GGUF_MAX_NAME_BYTES)
        return qd_fail("GGUF's names have at most %d bytes; --rename it", QD_GGUF_MAX_NAME_BYTES);
    if (tensor->n_dims > QD_GGUF_MAX_DIMS)
        return qd_fail("GGUF's tensors have at most %d axes; --exclude it", QD_GGUF_MAX_DIMS);
    return QD_OK;
}

static qd_status gather_stacks(gguf_writer *w) {
    size_t n_tensors = w->model->tensors.count;
    qd_tensor **tensors;
    QD_NEW(&w->model->arena, tensors, n_tensors);
    for (size_t i = 0; i < n_tensors; i++) tensors[i] = &w->model->tensors.items[i];
    if (!qd_is_from_gguf(w->model)) qsort(tensors, n_tensors, sizeof *tensors, compare_places);
    for (size_t first = 0, n; first < n_tensors; first += n) {
        const qd_tensor *tensor = tensors[first];
        QD_TRY_IN(check_tensor(tensor), "tensor '%s'", tensor->name);
        for (n = 1; first + n < n_tensors && continues_stack(tensors[first + n]); n++)
            if (qd_gguf_type_of(tensors[first + n]) != qd_gguf_type_of(tensor))
                return qd_fail_usage("tensor '%s': its experts have different types, and GGUF stores them as "
                                     "one; give them one with "
                                     "--rule '%s=SCHEME' before the other rules",
                                     tensor->alias, tensor->alias);
        QD_APPEND(w->stacks, (stack){.members = tensors + first,
                                     .n_members = n,
                                     .n_bytes = qd_round_up(n * qd_tensor_bytes(tensor), QD_GGUF_ALIGNMENT)});
    }
    return QD_OK;
}

static qd_status cut_into_files(gguf_writer *w) {
    QD_APPEND(w->first_stacks, 0);
    for (uint64_t i = 0, filled = 0; w->sink->shard_bytes && i < w->stacks.count;
         filled += w->stacks.items[i++].n_bytes) {
        if (filled == 0 || filled + w->stacks.items[i].n_bytes <= w->sink->shard_bytes) continue;
        QD_APPEND(w->first_stacks, i);
        filled = 0;
    }
    if (w->first_stacks.count > UINT16_MAX)
        return qd_fail_usage("GGUF allows %d splits; raise --shard-size", UINT16_MAX);
    QD_APPEND(w->first_stacks, w->stacks.count);
    return QD_OK;
}

static qd_status update_entries(gguf_writer *w) {
    QD_TRY(qd_side_file_load(qd_model_find_file(w->model, QD_GGUF_ENTRIES_FILE), &w->form));
    bool has_file_type = false, needs_version = qd_gguf_has_blocks(w->model);
    for (qd_gguf_cursor cursor = {.at = w->form.data, .end = w->form.data + w->form.length};
         cursor.at < cursor.end;) {
        qd_gguf_entry entry = qd_gguf_take_entry(&cursor);
        if (!qd_gguf_is_sound(&cursor))
            return qd_fail(QD_GGUF_ENTRIES_FILE ": an entry is invalid; " QD_DAMAGED);
        if (qd_gguf_equals(entry.key, QD_GGUF_COMPENSATED)) continue;
        w->n_entries++;
        needs_version &= !qd_gguf_equals(entry.key, "general.quantization_version");
        bool is_file_type = qd_gguf_equals(entry.key, "general.file_type");
        has_file_type |= is_file_type;
        if (is_file_type)
            qd_gguf_put_count(&w->entries, "general.file_type",
                              qd_gguf_file_type(w->model, (uint32_t)qd_gguf_number_of(entry)));
        else
            qd_text_append(&w->entries, entry.whole.data, entry.whole.length);
    }
    bool needs_file_type = !has_file_type && (needs_version || !qd_is_from_gguf(w->model));
    if (needs_version) qd_gguf_put_count(&w->entries, "general.quantization_version", QUANTIZATION_VERSION);
    if (needs_file_type)
        qd_gguf_put_count(&w->entries, "general.file_type", qd_gguf_file_type(w->model, FILE_TYPE_UNKNOWN));
    w->n_entries += (uint64_t)needs_version + needs_file_type;
    return qd_text_status(&w->entries);
}

static qd_status add_method(gguf_writer *w) {
    if (qd_method_of(w->model) != QD_COMPENSATED || !qd_gguf_has_blocks(w->model)) return QD_OK;
    qd_gguf_put(&w->entries, QD_GGUF_COMPENSATED, QD_GGUF_BOOL, &(uint8_t){1});
    w->n_entries++;
    return qd_text_status(&w->entries);
}

static void add_record(qd_text *header, const stack *s, uint64_t offset_bytes) {
    const qd_tensor *tensor = s->members[0];
    qd_gguf_add_string(header, name_of(tensor), strlen(name_of(tensor)));
    qd_text_append(header, &(uint32_t){tensor->n_dims + qd_is_in_stack(tensor)}, sizeof(uint32_t));
    for (size_t i = tensor->n_dims; i-- > 0;) qd_text_append(header, &tensor->shape[i], sizeof(uint64_t));
    if (qd_is_in_stack(tensor)) qd_text_append(header, &(uint64_t){s->n_members}, sizeof(uint64_t));
    qd_text_append(header, &qd_gguf_type_of(tensor)->id, sizeof(uint32_t));
    qd_text_append(header, &offset_bytes, sizeof offset_bytes);
}

static void start_header(gguf_writer *w, uint16_t number, uint16_t n_files, uint64_t n_stacks) {
    qd_text *header = &w->header;
    uint64_t counts[] = {n_stacks, (number == 0 ? w->n_entries : 0) + (n_files > 1 ? 3 : 0)};
    header->length = 0;
    qd_text_add(header, QD_GGUF_MAGIC);
    qd_text_append(header, &(uint32_t){QD_GGUF_VERSION}, sizeof(uint32_t));
    qd_text_append(header, counts, sizeof counts);
    if (number == 0 && w->n_entries) qd_text_append(header, w->entries.data, w->entries.length);
    if (n_files == 1) return;
    qd_gguf_put(header, "split.no", QD_GGUF_U16, &number);
    qd_gguf_put(header, "split.count", QD_GGUF_U16, &n_files);
    qd_gguf_put(header, "split.tensors.count", QD_GGUF_I32, &(int32_t){(int32_t)w->stacks.count});
}

static qd_status write_file(gguf_writer *w, unsigned number, unsigned n_files) {
    const char *name = w->sink->shard_bytes ? qd_output_base_name(w->sink->output) : NULL;
    if (n_files > 1)
        QD_NEED(name = qd_arena_format(&w->model->arena, "%.*s" QD_GGUF_SPLIT_ENDING,
                                       (int)qd_gguf_stem_length(name), name, number + 1, n_files));
    qd_output_file *file;
    QD_TRY(qd_output_create(w->sink->output, name, QD_STORE_FILE, &file));
    size_t first = w->first_stacks.items[number], end = w->first_stacks.items[number + 1];
    start_header(w, (uint16_t)number, (uint16_t)n_files, end - first);
    for (uint64_t i = first, at = 0; i < end; at += w->stacks.items[i++].n_bytes)
        add_record(&w->header, &w->stacks.items[i], at);
    QD_TRY(qd_text_status(&w->header));
    QD_TRY(qd_output_write(file, w->header.data, w->header.length, 0));
    uint64_t at = qd_round_up(w->header.length, QD_GGUF_ALIGNMENT);
    for (size_t i = first; i < end; at += w->stacks.items[i++].n_bytes) {
        for (size_t j = 0; j < w->stacks.items[i].n_members; j++) {
            qd_tensor *tensor = w->stacks.items[i].members[j];
            tensor->parts->store = &file->store;
            tensor->parts->offset_bytes = at + j * qd_tensor_bytes(tensor);
        }
    }
    if (n_files > 1 && number == 0)
        QD_TRY(qd_model_note(w->model, "it is cut into %u files; load the first, %s", n_files,
                             file->store.label));
    return qd_output_seal(file, at);
}

static qd_status write_files(gguf_writer *w) {
    QD_TRY(gather_stacks(w));
    QD_TRY(cut_into_files(w));
    QD_TRY(update_entries(w));
    QD_TRY(add_method(w));
    /* The one that runtimes open arrives last. */
    unsigned n_files = (unsigned)w->first_stacks.count - 1;
    for (unsigned i = n_files; i-- > 0;) QD_TRY(write_file(w, i, n_files));
    return QD_OK;
}

qd_status qd_gguf_lay_out(qd_sink *sink) {
    gguf_writer w = {.sink = sink, .model = sink->model};
    qd_status status = write_files(&w);
    free(w.stacks.items);
    free(w.first_stacks.items);
    qd_text_free(&w.form);
    qd_text_free(&w.entries);
    qd_text_free(&w.header);
    return status;
}
