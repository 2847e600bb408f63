/* --types-from: each tensor gets the type that it has in another GGUF file, or in a list of lines NAME=TYPE,
 * as if a rule had named it. --size hands over its choice as such a list. */
#include "llama_cpp.h"

#include "arithmetic.h"
#include "dictionary.h"
#include "entries.h"
#include "file.h"
#include "gguf.h"
#include "lines.h"
#include "scheme.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define OF_ANOTHER_MODEL "give --types-from a file of this model, or of the one that it was tuned from"

typedef struct {
    const char *name;
    const qd_spec *spec;
    uint64_t n_cols; /* 0 if it is not known */
    bool is_used;
} given_type;

typedef struct {
    QD_LIST(given_type) types;
    qd_dictionary indices;
    qd_model template;
} given_types;

static qd_status add_type(given_types *given, given_type type) {
    if (qd_dictionary_find(&given->indices, type.name, &(uint64_t){0}))
        return qd_fail("it has '%s' twice; keep one", type.name);
    if (given->types.count == QD_MAX_TENSORS)
        return qd_fail("it passes the limit of %d tensors", QD_MAX_TENSORS);
    QD_TRY(qd_dictionary_add(&given->indices, type.name, given->types.count));
    QD_APPEND(given->types, type);
    return QD_OK;
}

static qd_status read_line(void *context, char *line) {
    given_types *given = context;
    char *equals = strchr(line, '='), *fields[2];
    if (line[strspn(line, " \t")] == '#' || !line[strspn(line, " \t")]) return QD_OK;
    if (equals) *equals = ' ';
    if (!equals || qd_split_fields(line, fields, 2) != 2)
        return qd_fail("not NAME=TYPE; give --types-from a GGUF file, or a list that --save-types wrote");
    for (char *c = fields[1]; *c; c++) *c = (char)tolower((unsigned char)*c);
    qd_spec spec;
    QD_TRY(qd_spec_parse(fields[1], &spec));
    const char *name = qd_arena_string(&given->template.arena, fields[0]);
    QD_NEED(name);
    return add_type(given, (given_type){.name = name, .spec = qd_bare_spec(&spec)});
}

static qd_status read_list(given_types *given, const qd_text *list) {
    char *rest = qd_arena_copy(&given->template.arena, list->data, list->length);
    QD_NEED(rest);
    for (char *line; (line = strsep(&rest, "\n"));) QD_TRY(read_line(given, line));
    return QD_OK;
}

static const qd_spec *spec_of(const qd_tensor *tensor) {
    if (!qd_is_none(tensor->scheme)) return qd_bare_spec(tensor->scheme);
    return tensor->dtype == QD_F16 ? &qd_spec_f16 : tensor->dtype == QD_BF16 ? &qd_spec_bf16 : &qd_spec_f32;
}

static qd_status read_gguf(given_types *given, const char *path, qd_model *target) {
    QD_TRY(qd_gguf_open(path, &given->template));
    for (size_t i = 0; i < given->template.tensors.count; i++) {
        const qd_tensor *t = &given->template.tensors.items[i];
        QD_TRY(add_type(
            given,
            (given_type){.name = t->name, .spec = spec_of(t), .n_cols = t->view.n_cols, .is_used = true}));
    }
    const qd_side_file *file = qd_model_find_file(&given->template, QD_GGUF_ENTRIES_FILE);
    qd_text entries = {0};
    qd_status status = file ? qd_side_file_load(file, &entries) : QD_OK;
    double file_type = file && status == QD_OK ? qd_gguf_find_number(&entries, "general.file_type", -1) : -1;
    if (file_type >= 0 && file_type <= UINT32_MAX) status = qd_ask_for_file_type(target, (uint32_t)file_type);
    qd_text_free(&entries);
    return status;
}

static qd_status read_file(given_types *given, const char *path, qd_model *target) {
    char head[64] = "";
    uint64_t size_bytes;
    int fd;
    QD_TRY(qd_open_input(path, &fd, &size_bytes));
    qd_status status = qd_read_at(fd, head, qd_min(size_bytes, sizeof head - 1), 0, path);
    close(fd);
    QD_TRY(status);
    QD_TRY(qd_check_not_placeholder(head, sizeof head, path));
    return qd_starts_with(head, QD_GGUF_MAGIC) ? read_gguf(given, path, target)
                                               : qd_each_line(path, read_line, given);
}

/* The rows may differ, since a fine-tune may add tokens. */
static qd_status copy_type(const qd_proposal *proposal, const char *name, const given_type *type,
                           const qd_tensor *tensor, qd_choice *choice) {
    if (!type && proposal->scheme) return QD_OK;
    if (!type)
        return qd_fail("it has no '%s'; add a --scheme for the tensors that it lacks, or " OF_ANOTHER_MODEL,
                       name);
    if (type->n_cols && type->n_cols != tensor->view.n_cols)
        return qd_fail("its '%s' has %" PRIu64 " columns, and the model's %" PRIu64 "; " OF_ANOTHER_MODEL,
                       name, type->n_cols, tensor->view.n_cols);
    qd_choose(choice, type->spec, NULL);
    choice->has_rule = true;
    return QD_OK;
}

static qd_status check_all_used(const given_types *given) {
    for (const given_type *t = given->types.items; t && t < given->types.items + given->types.count; t++)
        if (!t->is_used)
            return qd_fail("the model has no '%s'; mend that line, or " OF_ANOTHER_MODEL, t->name);
    return QD_OK;
}

static qd_status copy_types(const qd_proposal *proposal, const given_types *given) {
    size_t n_copied = 0;
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *tensor = &proposal->source->tensors.items[i];
        qd_choice *choice = &proposal->choices[i];
        qd_spelling room;
        const char *name = qd_gguf_name_of(tensor, &room);
        uint64_t index;
        bool is_given = qd_dictionary_find(&given->indices, name, &index);
        given_type *type = is_given ? &given->types.items[index] : NULL;
        if (type) type->is_used = true;
        if (!choice->is_kept || qd_gguf_reason_for_floats(tensor) || !qd_dtype_is_wide_float(tensor->dtype))
            continue;
        n_copied += type != NULL;
        if (!choice->has_rule) QD_TRY(copy_type(proposal, name, type, tensor, choice));
    }
    if (n_copied == 0 && !proposal->options->types)
        return qd_fail("it has none of the model's matrices; " OF_ANOTHER_MODEL);
    return check_all_used(given);
}

qd_status qd_copy_types(const qd_proposal *proposal) {
    const char *path = proposal->options->types_from;
    given_types given = {0};
    qd_status status =
        path ? read_file(&given, path, proposal->target) : read_list(&given, proposal->options->types);
    if (status != QD_OK) {
        qd_prefix_message("--types-from");
    } else {
        status = copy_types(proposal, &given);
        if (status != QD_OK && path) qd_prefix_message("--types-from %s", path);
    }
    free(given.types.items);
    qd_dictionary_free(&given.indices);
    qd_model_free(&given.template);
    return status;
}
