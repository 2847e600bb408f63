/* The tables of formats and runtimes, and opening a source through them. */
#include "catalog.h"

#include "arithmetic.h"
#include "names.h"
#include "rename.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#define FORMAT(name) extern const qd_format qd_format_##name;
#include "format_table.h"
#undef FORMAT

const qd_format *const qd_formats[] = {
#define FORMAT(name) &qd_format_##name,
#include "format_table.h"
    NULL};

#define RUNTIME(name) extern const qd_runtime qd_runtime_##name;
#include "runtime_table.h"
#undef RUNTIME

const qd_runtime *const qd_runtimes[] = {
#define RUNTIME(name) &qd_runtime_##name,
#include "runtime_table.h"
    NULL};

#define LAYOUT(name) extern const qd_layout qd_layout_##name;
#include "layout_table.h"
#undef LAYOUT

static const qd_layout *const layouts[] = {
#define LAYOUT(name) &qd_layout_##name,
#include "layout_table.h"
    NULL};

const qd_runtime qd_no_demands = {0};

const qd_format *qd_format_named(const char *name) {
    for (const qd_format *const *format = qd_formats; *format; format++)
        if (strcmp((*format)->name, name) == 0) return *format;
    char suffix[16];
    snprintf(suffix, sizeof suffix, ".%s", name);
    return strchr(name, '.') ? NULL : qd_format_for_suffix(suffix);
}

const qd_format *qd_format_for_suffix(const char *path) {
    const char *suffix = strrchr(path, '.');
    for (const qd_format *const *format = qd_formats; suffix && *format; format++)
        for (size_t i = 0; i < QD_COUNT((*format)->suffixes) && (*format)->suffixes[i]; i++)
            if (strcasecmp(suffix, (*format)->suffixes[i]) == 0) return *format;
    return NULL;
}

const qd_runtime *qd_runtime_of(const qd_format *format) {
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        if ((*runtime)->format == format) return *runtime;
    return &qd_no_demands;
}

const qd_runtime *qd_runtime_for(const qd_format *format, const qd_model *source, const qd_recipe *recipe) {
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        if ((*runtime)->format == format && (!(*runtime)->is_wanted || (*runtime)->is_wanted(source, recipe)))
            return *runtime;
    return &qd_no_demands;
}

const qd_preset *qd_preset_named(const char *name) {
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        for (const qd_preset *preset = (*runtime)->presets; preset && preset->name; preset++)
            if (strcasecmp(preset->name, name) == 0) return preset;
    return NULL;
}

qd_status qd_format_detect(const char *path, const qd_format **format) {
    QD_TRY(qd_take_bids(path, qd_formats, format));
    if (*format) return QD_OK;
    qd_set_message("%s: not a checkpoint in a format that qdist reads, or truncated or damaged at its start; "
                   "`qdist --help` lists the formats",
                   path);
    return QD_FAILED;
}

static qd_status detect_and_open(const char *path, qd_model *model) {
    const qd_format *format;
    QD_TRY(qd_format_detect(path, &format));
    QD_NEED(model->path = qd_arena_string(&model->arena, path));
    model->format = model->source_format = format->name;
    QD_TRY(format->open(path, model));
    QD_TRY_IN(qd_names_check_unique(model), "%s", path);
    return QD_OK;
}

/* A failed read must not pass for another format, nor a failed `stat` for a file that is absent. */
qd_status qd_source_open(const char *path, qd_model *model) {
    unsigned long n_failures = qd_count_system_failures();
    return qd_unless_system_failed(n_failures, detect_and_open(path, model));
}

qd_status qd_source_open_beside(qd_model *model, const char *path, qd_model **input) {
    QD_TRY(qd_model_add_input(model, input));
    QD_TRY(qd_source_open(path, *input));
    return qd_model_share_stores(model, *input);
}

qd_status qd_source_merge_ranks(qd_model *model) {
    unsigned long n_failures = qd_count_system_failures();
    const qd_format *format = qd_format_named(model->source_format);
    if (format && format->merge_ranks) return qd_unless_system_failed(n_failures, format->merge_ranks(model));
    return qd_model_note(model, "--merge-ranks changes nothing, since the %s format has no rank folders",
                         model->source_format);
}

qd_status qd_source_interpret(qd_model *model, const qd_source_options *options) {
    if (options->merges_ranks) QD_TRY(qd_source_merge_ranks(model));
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        if ((*runtime)->interpret) QD_TRY((*runtime)->interpret(model, options));
    return QD_OK;
}

qd_status qd_source_unpack(qd_model *model, qd_wishes wishes) {
    QD_TRY_IN(qd_unpack(model, layouts, wishes), "%s", model->path);
    return QD_OK;
}

qd_status qd_rename_for_lowering(qd_model *model, const qd_recipe *recipe, const qd_runtime *runtime,
                                 const char *format) {
    bool is_foreign = strcmp(model->source_format, format) != 0;
    return runtime->lowers_new_names && is_foreign ? qd_rename_source(recipe, model) : QD_OK;
}

qd_status qd_require_archive(const qd_model *model) {
    if (qd_format_named(model->format)->holds_checksums) return QD_OK;
    return qd_fail(
        "%s: not a .qd archive, but in the %s format; `qdist convert` and `qdist inspect` read that",
        model->path, model->format);
}
