#include "format.h"

#include "arithmetic.h"
#include "file.h"
#include "names.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT(name) extern const qd_format qd_format_##name;
#include "format_table.h"
#undef FORMAT

const qd_format *const qd_formats[] = {
#define FORMAT(name) &qd_format_##name,
#include "format_table.h"
    NULL};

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

const qd_preset *qd_preset_named(const char *name) {
    for (const qd_format *const *format = qd_formats; *format; format++)
        for (const qd_preset *preset = (*format)->presets; preset && preset->name; preset++)
            if (strcasecmp(preset->name, name) == 0) return preset;
    return NULL;
}

static qd_status check_not_packed(const qd_probe *probe) {
    static const struct {
        const char *magic, *program;
    } packers[] = {{"\3757zXZ", "xz"}, {"BZh", "bzip2"}, {"\x28\xB5\x2F\xFD", "zstd"}, {"7z\xBC\xAF", "7z"}};
    for (size_t i = 0; i < QD_COUNT(packers); i++)
        if (strncmp((const char *)probe->head, packers[i].magic, strlen(packers[i].magic)) == 0)
            return qd_fail("%s: it is compressed with %s; unpack it first", probe->path, packers[i].program);
    return QD_OK;
}

static bool is_hub_cache(const char *folder) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/snapshots/", folder) < PATH_MAX && access(path, F_OK) == 0;
}

static qd_status explain_unknown(const qd_probe *probe) {
    const char *path = probe->path;
    if (probe->is_folder && is_hub_cache(path))
        return qd_fail("%s: no checkpoint in this folder; in a Hugging Face cache, give a folder under "
                       "snapshots/",
                       path);
    if (probe->is_folder)
        return qd_fail(
            "%s: no checkpoint in this folder; give the folder that holds the weights, or their file", path);
    if (probe->size_bytes == 0) return qd_fail("%s: the file is empty; copy or download it again", path);
    QD_TRY(qd_check_not_placeholder(probe->head, probe->n_head_bytes, path));
    QD_TRY(check_not_packed(probe));
    if (qd_ends_with(path, ".json"))
        return qd_fail("%s: not a checkpoint; give the folder that holds it", path);
    return qd_fail("%s: not a checkpoint in a format that qdist reads, or truncated or damaged at its start; "
                   "`qdist --help` lists the formats",
                   path);
}

qd_status qd_format_detect(const char *path, const qd_format **format) {
    struct stat info;
    if (stat(path, &info) != 0) return qd_fail_errno("%s: cannot open it", path);
    qd_probe probe = {.path = path, .is_folder = S_ISDIR(info.st_mode), .fd = -1};
    qd_status status = QD_OK;
    if (!probe.is_folder) {
        QD_TRY(qd_open_input(path, &probe.fd, &probe.size_bytes));
        probe.n_head_bytes = qd_min(probe.size_bytes, sizeof probe.head);
        status = qd_read_at(probe.fd, probe.head, probe.n_head_bytes, 0, path);
    }
    int best = 0;
    *format = NULL;
    for (const qd_format *const *bidder = qd_formats; status == QD_OK && *bidder; bidder++) {
        int bid = (*bidder)->bid ? (*bidder)->bid(&probe) : 0;
        if (bid <= best) continue;
        best = bid;
        *format = *bidder;
    }
    if (probe.fd >= 0) close(probe.fd);
    if (status == QD_OK && !*format) return explain_unknown(&probe), QD_FAILED;
    return status;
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

qd_status qd_source_merge_ranks(qd_model *model) {
    unsigned long n_failures = qd_count_system_failures();
    const qd_format *format = qd_format_named(model->format);
    if (format->merge_ranks) return qd_unless_system_failed(n_failures, format->merge_ranks(model));
    if (format->holds_checksums)
        return qd_fail_usage(
            "%s: --merge-ranks does not apply to an archive; use it when the archive is made", model->path);
    return qd_model_note(model, "--merge-ranks changes nothing, since the %s format has no rank folders",
                         format->name);
}

qd_status qd_source_interpret(qd_model *model, const qd_source_options *options) {
    if (options->merges_ranks) QD_TRY(qd_source_merge_ranks(model));
    for (const qd_format *const *format = qd_formats; *format; format++)
        if ((*format)->interpret) QD_TRY((*format)->interpret(model, options));
    return QD_OK;
}

qd_status qd_source_join_parts(qd_model *model) {
    for (const qd_format *const *format = qd_formats; *format; format++)
        if ((*format)->join_parts) QD_TRY_IN((*format)->join_parts(model), "%s", model->path);
    return QD_OK;
}

static bool has_form_of(const qd_model *model, const qd_format *format) {
    for (size_t i = 0; format->form_files && i < model->files.count; i++)
        if (fnmatch(format->form_files, model->files.items[i].name, 0) == 0) return true;
    return false;
}

qd_status qd_sink_lay_out(const qd_format *format, qd_sink *sink) {
    unsigned long n_failures = qd_count_system_failures();
    QD_TRY(qd_unless_system_failed(n_failures, format->lay_out(sink)));
    qd_model *model = sink->model;
    qd_mention left_out = {0};
    for (const qd_format *const *other = qd_formats; *other && !format->holds_any_form; other++)
        if (*other != format && has_form_of(model, *other)) qd_mention_add(&left_out, (*other)->form_summary);
    for (size_t i = 0; i < model->files.count && !format->holds_side_files; i++)
        if (!qd_is_form_file(&model->files.items[i])) qd_mention_add(&left_out, model->files.items[i].name);
    if (!format->holds_side_files) model->files.count = 0;
    return qd_mention_note(&left_out, model, "left out, because the output's format has no place for them");
}
