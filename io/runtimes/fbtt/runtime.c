/* FBTT-Embedding as a runtime. Its users save its cores in any format, without the sizes that make them
 * tables. */
#include "runtime.h"

#include "fbtt.h"
#include "names.h"

#include <stdlib.h>

static qd_status apply_values(qd_model *model, const char *const *values, size_t n_values,
                              qd_fbtt_size_list *list) {
    for (size_t i = 0; i < n_values; i++) QD_TRY(qd_fbtt_parse_option(model, values[i], list));
    if (model->format_version)
        return qd_fail_usage("%s: --fbtt does not apply to an archive; use it when the archive is made",
                             model->path);
    QD_TRY_IN(qd_fbtt_join_keys(model, list), "%s", model->path);
    model->source_format = QD_FBTT_FORMAT;
    return QD_OK;
}

/* Applies the values of --fbtt, if any, and notes the modules that are left as they are. */
static qd_status interpret(qd_model *model, const qd_source_options *options) {
    const char *const *values = options->fbtt_values.items;
    size_t n_values = options->fbtt_values.count;
    qd_fbtt_size_list list = {0};
    qd_status status = n_values ? apply_values(model, values, n_values, &list) : QD_OK;
    free(list.items);
    QD_TRY(status);
    qd_mention left = {0};
    for (size_t i = 0; i < model->tensors.count && !model->format_version; i++)
        if (qd_fbtt_module_length(model->tensors.items[i].name, qd_fbtt_core_keys[0]) != SIZE_MAX)
            qd_mention_add(&left, model->tensors.items[i].name);
    return qd_mention_note(
        &left, model,
        "FBTT's cores are read as plain tensors; for their tables, add --fbtt rows=N:q=AxBxC "
        "or give the folder that has " QD_FBTT_ARGUMENTS_FILE);
}

const qd_runtime qd_runtime_fbtt = {.format = &qd_format_fbtt, .interpret = interpret};
