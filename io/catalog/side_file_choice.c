/* Which side files an output takes. A lossless archive and its restore take all but credentials, tools'
 * folders and proven copies of the weights. Any other lossless output also leaves other weights and hidden
 * folders, and a quantized, cast or averaged one the trainer's files too.
 *
 * The members of a .nemo or a .keras are all the model's own, so any output takes what an archive does. */
#include "side_file_choice.h"

#include "file.h"
#include "file_roles.h"
#include "names.h"
#include "nemo.h"
#include "side_files.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    qd_model *model;
    const qd_format *format;
    qd_file_role last_taken;
    bool takes_leftovers;
    qd_iteration iteration;
    qd_mention left_out[QD_N_FILE_ROLES];
} chooser;

static bool is_from_folder(const qd_model *source) {
    const qd_format *original = qd_format_named(source->source_format);
    return (original && original->classify_entry) || qd_model_find_file(source, QD_MEGATRON_TRACKER);
}

static qd_file_role last_taken(const qd_model *source, const qd_conversion *conversion,
                               const qd_destination *destination) {
    const qd_recipe *recipe = conversion->recipe;
    const qd_format *format = destination->format, *original = qd_format_named(source->source_format);
    if (qd_recipe_may_round(recipe) || destination->runtime->packs_schemes || conversion->average.n_paths)
        return QD_FILE_PLAIN;
    /* Other weights would still hold the tensors that a filter drops. */
    if (recipe->includes.count || recipe->excludes.count) return QD_FILE_TRAINING;
    bool restores = source->format_version && format == original && !conversion->shard_bytes;
    return format->holds_any_form || restores ? QD_FILE_HIDDEN : QD_FILE_TRAINING;
}

/* An archive may be written into its source's folder, and then be written again. */
static qd_status forget_output(qd_model *model, const char *output) {
    struct stat info;
    if (!qd_is_found(stat(output, &info), output)) return QD_OK;
    size_t n_kept = 0;
    for (size_t i = 0; i < model->spare_files.count; i++) {
        const char *name = model->spare_files.items[i];
        const char *path = qd_arena_format(&model->arena, "%s/%s", model->folder, name);
        QD_NEED(path);
        if (!qd_is_same_file(path, &info)) model->spare_files.items[n_kept++] = name;
    }
    model->spare_files.count = n_kept;
    return QD_OK;
}

static bool is_in_output(const chooser *c, const char *name, const struct stat *output) {
    char path[PATH_MAX];
    if (!S_ISDIR(output->st_mode)) {
        snprintf(path, sizeof path, "%s/%s", c->model->folder, name);
        return qd_format_for_suffix(name) == c->format && qd_is_same_file(path, output);
    }
    for (const char *slash = name; (slash = strchr(slash + 1, '/'));) {
        snprintf(path, sizeof path, "%s/%.*s", c->model->folder, (int)(slash - name), name);
        if (qd_is_same_file(path, output)) return true;
    }
    return false;
}

/* So may any other output. The files that loaders read stay inputs, and so are never replaced. */
static void forget_output_files(const chooser *c, const char *output) {
    qd_model *model = c->model;
    struct stat info;
    if (!model->folder || !qd_is_found(stat(output, &info), output)) return;
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++) {
        qd_side_file file = model->files.items[i];
        if (!file.store || !file.store->is_incidental || !is_in_output(c, file.name, &info))
            model->files.items[n_kept++] = file;
    }
    model->files.count = n_kept;
}

static qd_status settle_spares(chooser *c) {
    qd_model *model = c->model;
    if (c->last_taken >= QD_FILE_HIDDEN) {
        QD_TRY(qd_drop_copies(model));
        return qd_add_spare_files(model);
    }
    for (size_t i = 0; i < model->spare_files.count; i++) {
        const char *name = model->spare_files.items[i];
        bool is_weights = qd_file_role_of(name, &c->iteration) == QD_FILE_OTHER_WEIGHTS;
        qd_mention_add(&c->left_out[is_weights ? QD_FILE_OTHER_WEIGHTS : QD_FILE_HIDDEN], name);
    }
    return QD_OK;
}

static bool takes(chooser *c, const qd_side_file *file) {
    if (qd_starts_with(file->name, QD_LEFTOVER_FORM) && !c->takes_leftovers) {
        qd_mention_add(&c->left_out[QD_FILE_OTHER_WEIGHTS], file->name + strlen(QD_LEFTOVER_FORM));
        return false;
    }
    if (qd_is_form_file(file)) return true;
    qd_file_role role = qd_file_role_of(file->name, &c->iteration);
    /* A sink without side files reads only small ones, and a resumable job reads all that it is left with. */
    bool is_in_vain = !c->format->holds_side_files && file->size_bytes > QD_MAX_LOADED_BYTES;
    if (role <= c->last_taken && !is_in_vain) return true;
    qd_mention_add(&c->left_out[role <= c->last_taken ? QD_FILE_PLAIN : role], file->name);
    return false;
}

/* A file that is left out is no input any more: a log may go on growing. */
static qd_status filter_files(chooser *c) {
    qd_model *model = c->model;
    size_t n_stores = 0, n_files = 0;
    for (size_t i = 0; i < model->stores.count; i++)
        if (!model->stores.items[i]->is_incidental) model->stores.items[n_stores++] = model->stores.items[i];
    model->stores.count = n_stores;
    for (size_t i = 0; i < model->files.count; i++) {
        qd_side_file file = model->files.items[i];
        if (!takes(c, &file)) continue;
        model->files.items[n_files++] = file;
        if (!file.store || !file.store->is_incidental) continue;
        qd_store *store = (qd_store *)file.store;
        /* One file that holds them all is as private as each. */
        store->is_incidental = !c->format->holds_side_files || c->format->classify_entry;
        QD_APPEND(model->stores, store);
    }
    model->files.count = n_files;
    return QD_OK;
}

static qd_status choose(chooser *c, const char *output) {
    qd_model *model = c->model;
    QD_TRY(qd_find_iteration(model, &c->iteration));
    QD_TRY(forget_output(model, output));
    QD_TRY(settle_spares(c));
    forget_output_files(c, output);
    QD_TRY(filter_files(c));
    for (qd_file_role role = 0; role < QD_N_FILE_ROLES; role++)
        QD_TRY(qd_mention_note(&c->left_out[role], model, qd_why_left_out(role)));
    if (!model->format_version || c->left_out[QD_FILE_SECRET].count == 0) return QD_OK;
    return qd_model_note(model, "the archive still holds those, under files/; `tar -xf` takes them out");
}

qd_status qd_choose_side_files(qd_model *source, const qd_conversion *conversion,
                               const qd_destination *destination) {
    qd_file_role last = last_taken(source, conversion, destination);
    chooser c = {.model = source,
                 .format = destination->format,
                 .last_taken = is_from_folder(source) ? last : QD_FILE_HIDDEN,
                 .takes_leftovers = last >= QD_FILE_OTHER_WEIGHTS};
    unsigned long n_failures = qd_count_system_failures();
    return qd_unless_system_failed(n_failures, choose(&c, conversion->output));
}
