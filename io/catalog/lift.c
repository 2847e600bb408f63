/* From what a source holds to a model with Hugging Face's names and config, from which every runtime that
 * goes by families starts. A source in a runtime's dialect is translated by that runtime. In any other
 * training state the model only has to be found. Either is then held to its config, which --like may give. */
#include "catalog.h"

#include "adapters.h"
#include "file.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "json_text.h"
#include "peers.h"
#include "rename.h"
#include "side_files.h"
#include "training.h"
#include "wrappers.h"

#include <string.h>

#define NAME_LIKE "add --like with the Hugging Face folder of the model, which needs no weights"
#define KEEP_NAMES "write a .safetensors or .qd file, which keeps the trainer's names"

typedef struct {
    qd_model *model, *like;
    const qd_format *target;
    qd_template template;
    const qd_runtime *dialect; /* that it was lifted from, or NULL */
    const qd_source_options *options;
    qd_adapter held; /* among the model's own tensors, if `tensors` is set */
} lifter;

static qd_status open_without_weights(lifter *l, const char *path) {
    QD_NEED(l->template.no_weights = qd_arena_string(&l->model->arena, qd_message()));
    QD_TRY(qd_model_add_input(l->model, &l->like));
    QD_NEED(l->like->path = qd_arena_string(&l->like->arena, path));
    QD_TRY(qd_add_folder_side_files(l->like, path));
    return qd_model_share_stores(l->model, l->like);
}

/* A download that skipped the weights may have left their index, or placeholders. */
static qd_status open_like(lifter *l, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0) return qd_fail_errno("--like %s: cannot examine it", path);
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_source_open_beside(l->model, path, &l->like);
    if (status == QD_OK) status = qd_source_unpack(l->like, (qd_wishes){.all = QD_JOIN});
    QD_TRY(qd_unless_stopped(qd_unless_system_failed(n_failures, QD_OK)));
    if (status != QD_OK && S_ISDIR(info.st_mode)) status = open_without_weights(l, path);
    if (status != QD_OK || !qd_model_find_file(l->like, QD_HF_CONFIG))
        return qd_fail("--like %s: it has no " QD_HF_CONFIG "; give the model's Hugging Face folder", path);
    l->template.like = l->like;
    return qd_names_index(l->like, &l->template.names);
}

static qd_status find_in_dialect(lifter *l, const qd_dialect *dialect) {
    QD_TRY(qd_refuse_unmerged_adapter(l->model));
    return qd_find_model(&(qd_template){.dialect = dialect, .recipe = l->template.recipe}, l->model);
}

static qd_status lift_dialect(lifter *l) {
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime && !l->dialect; runtime++) {
        if (!(*runtime)->lift || !(*runtime)->is_in_dialect(l->model)) continue;
        if ((*runtime)->format == l->target && !l->like) return QD_OK;
        if ((*runtime)->is_trainer && l->template.recipe->renames.count && !l->like) return QD_OK;
        QD_TRY(qd_source_unpack(l->model, (qd_wishes){.all = QD_JOIN}));
        if ((*runtime)->nested_names)
            QD_TRY_IN(find_in_dialect(l, (*runtime)->nested_names), "%s", l->model->path);
        QD_TRY_IN((*runtime)->lift(l->model, l->like), "%s", l->model->path);
        l->dialect = *runtime;
    }
    return QD_OK;
}

/* Whoever renames tensors without --like has taken the names in hand. */
static bool is_from_trainer(const lifter *l) {
    const qd_model *model = l->model;
    const qd_format *format = qd_format_named(model->source_format);
    if (l->like || l->dialect) return l->like || l->dialect->is_trainer;
    if (l->template.recipe->renames.count || !format || format->origin == QD_FROM_ANYWHERE) return false;
    if (format->origin == QD_FROM_TRAINER || qd_holds_training_state(model, l->template.recipe)) return true;
    return format->origin == QD_FROM_PARALLEL_RANKS && qd_holds_layers(model) &&
           !qd_model_find_file(model, QD_HF_CONFIG);
}

static qd_status read_template(lifter *l) {
    qd_template *template = &l->template;
    const qd_model *owner = l->like ? l->like : l->model;
    QD_TRY_IN(qd_load_json_file(owner, QD_HF_CONFIG, &template->config), "%s", owner->path);
    template->family = qd_family_of(template->config);
    template->dialect = template->family ? template->family->hf : NULL;
    return QD_OK;
}

/* Loaders convert the weights to the config's type. */
static qd_status record_dtype(qd_model *model) {
    const qd_tensor *largest = NULL;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (!largest || qd_tensor_elements(t) > qd_tensor_elements(largest)) largest = t;
    return largest && qd_dtype_is_wide_float(largest->dtype) ? qd_set_config_dtype(model, largest->dtype)
                                                             : QD_OK;
}

/* No shape shows that training has changed the rope or the window. */
static qd_status check_like(const lifter *l) {
    json_object *own = NULL, *like = NULL;
    qd_status status = qd_load_json_file(l->model, QD_HF_CONFIG, &own);
    if (status == QD_OK) status = qd_load_json_file(l->like, QD_HF_CONFIG, &like);
    if (status == QD_OK && own && qd_compare_with_like(own, like) != QD_OK)
        status = qd_fail("--like %s: %s as in the checkpoint's own " QD_HF_CONFIG
                         "; leave --like out, or move that file away if it is the wrong one",
                         l->like->path, qd_message());
    json_object_put(own);
    json_object_put(like);
    return status;
}

/* Zeros if it has none. verl has a folder for it. */
static qd_side_file adapter_config_of(const qd_model *model) {
    const qd_side_file *file = qd_model_find_file(model, QD_HF_ADAPTER_CONFIG);
    if (!file) file = qd_model_find_file(model, "lora_adapter/" QD_HF_ADAPTER_CONFIG);
    return file ? *file : (qd_side_file){0};
}

static qd_status find_model(lifter *l) {
    qd_model *model = l->model;
    QD_TRY(qd_rename_source(l->template.recipe, model));
    if (!qd_holds_adapter(model)) {
        QD_TRY(qd_refuse_unmerged_adapter(model));
        return qd_find_model(&l->template, model);
    }
    if (l->options->adapters.count)
        return qd_fail(
            "it holds an adapter already, which --lora might repeat; convert it without that first");
    if (!l->held.config.name && l->like) l->held.config = adapter_config_of(l->like);
    if (!l->held.config.name)
        return qd_fail("it holds a PEFT adapter beside its base, and no tensor tells the adapter's scale; "
                       "copy its " QD_HF_ADAPTER_CONFIG
                       " into the checkpoint's folder, or into that of --like");
    QD_TRY(qd_unwrap_base(model));
    QD_TRY(qd_find_model(&l->template, model));
    return qd_part_adapter(l->template.recipe, model, &l->held.tensors);
}

static qd_status serve(lifter *l) {
    qd_model *model = l->model;
    const qd_template *template = &l->template;
    if (!template->config)
        return qd_fail("it is a trainer's checkpoint, with no " QD_HF_CONFIG "; " NAME_LIKE
                       ", or " KEEP_NAMES);
    if (!template->family && template->names.count == 0)
        return qd_fail("its names cannot be checked, since `qdist families` does not list the model_type in "
                       "config.json; give --like a folder that has the model's weights too, or " KEEP_NAMES
                       "%s%s",
                       template->no_weights ? ". " : "", template->no_weights ? template->no_weights : "");
    if (!l->dialect && l->like) QD_TRY(check_like(l));
    if (!l->dialect) QD_TRY(find_model(l));
    model->has_masters |= !qd_is_from_hf_folder(model) && (!l->dialect || l->dialect->is_trainer);
    QD_TRY(qd_take_served_files(model, l->like));
    QD_TRY(record_dtype(model));
    model->source_format = qd_format_hf.name;
    return qd_conform(template, model);
}

/* A folder whose weights were saved through torch.compile or the like needs only their names mended. */
static qd_status unwrap_folder(lifter *l) {
    if (!qd_is_from_hf_folder(l->model) || l->template.recipe->renames.count ||
        !qd_has_wrappers(l->model, l->template.recipe))
        return QD_OK;
    QD_TRY(read_template(l));
    bool has_own_names = qd_json_get(l->template.config, "auto_map", json_type_object) ||
                         qd_model_find_file(l->model, QD_HF_ADAPTER_CONFIG);
    if (!l->template.family || has_own_names) return QD_OK;
    QD_TRY_IN(qd_refuse_unmerged_adapter(l->model), "%s", l->model->path);
    QD_TRY_IN(qd_find_model(&l->template, l->model), "%s", l->model->path);
    return QD_OK;
}

static qd_status lift(lifter *l, const char *like) {
    if (like) QD_TRY(open_like(l, like));
    QD_TRY(lift_dialect(l));
    if (!is_from_trainer(l)) return unwrap_folder(l);
    QD_TRY(qd_source_unpack(l->model, (qd_wishes){.all = QD_JOIN}));
    QD_TRY(read_template(l));
    QD_TRY_IN(serve(l), "%s", l->model->path);
    return QD_OK;
}

qd_status qd_source_lift(qd_model *model, const qd_format *target, const qd_source_options *options,
                         const qd_recipe *recipe) {
    const qd_format *format = qd_format_named(model->source_format);
    model->has_masters = format && format->origin == QD_FROM_TRAINER;
    qd_adapter held = {.path = model->path, .config = adapter_config_of(model)};
    qd_adapters adapters;
    QD_TRY(qd_list_adapters(model, options, &adapters));
    bool takes_families = target && qd_runtime_of(target)->takes_families;
    if (!takes_families && !options->like && adapters.count == 0) return QD_OK;
    /* An adapter goes by Hugging Face's names, even between two files of another dialect. */
    if (!takes_families || (adapters.count && strcmp(model->source_format, target->name) == 0))
        target = &qd_format_hf;
    lifter l = {.model = model,
                .target = target,
                .options = options,
                .held = held,
                .template = {.recipe = recipe, .needs_towers = !qd_runtime_of(target)->takes_text_only}};
    qd_status status = lift(&l, options->like);
    json_object_put(l.template.config);
    qd_names_free(&l.template.names);
    QD_TRY(status);
    /* What the trainer saved beside such a state is the same adapter again. */
    if (l.held.tensors) adapters = (qd_adapters){.items = &l.held, .count = 1};
    return qd_merge_adapters(model, adapters, recipe);
}
