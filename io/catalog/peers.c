/* Peers keep their own names where they have one dialect. Otherwise each is lifted to Hugging Face's. */
#include "peers.h"

#include "gguf.h"
#include "guess.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "identify.h"
#include "nemo.h"
#include "tie.h"

#include <string.h>

static const qd_runtime *dialect_of(const qd_model *model) {
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        if ((*runtime)->lift && (*runtime)->is_in_dialect(model)) return *runtime;
    return NULL;
}

bool qd_is_from_hf_folder(const qd_model *model) {
    return strcmp(model->source_format, qd_format_hf.name) == 0 ||
           strcmp(model->source_format, qd_format_hf_bin.name) == 0;
}

static bool is_served(const qd_model *model) {
    return qd_is_from_gguf(model) || (qd_is_from_hf_folder(model) && qd_model_find_file(model, QD_HF_CONFIG));
}

/* Only an output needs the side files of --like, so without one a model that has its own is not held to it.
 */
static qd_status lift(qd_model *model, bool is_mixed, const qd_format *target, qd_source_options options,
                      const qd_recipe *recipe) {
    const qd_runtime *dialect = dialect_of(model);
    if (!target && is_served(model)) options.like = NULL;
    bool is_for_families = target && qd_runtime_of(target)->takes_families;
    bool must_leave_dialect = is_mixed && dialect && (!is_for_families || dialect->format == target);
    if (must_leave_dialect || (options.like && !target)) target = &qd_format_hf;
    options.merges_adapter_beside = true;
    QD_TRY(qd_source_lift(model, target, &options, recipe));
    /* So that nothing takes it for a GGUF again. */
    if (qd_is_from_gguf(model) && qd_model_find_file(model, QD_HF_CONFIG))
        model->source_format = qd_format_hf.name;
    return QD_OK;
}

/* A trainer's names also depend on its parallel sizes, and on what it wraps the model in. */
static qd_status compare_spellings(const qd_model *first, const qd_model *other, bool *is_mixed) {
    const qd_runtime *dialect = dialect_of(first);
    *is_mixed = dialect != dialect_of(other);
    if (*is_mixed || !dialect || !dialect->is_trainer) return QD_OK;
    qd_names names = {0};
    qd_status status = qd_names_index(first, &names);
    bool shares_name = false, is_cut_otherwise = qd_count_rank_files(first) != qd_count_rank_files(other);
    bool is_cut = qd_has_rank_files(first);
    for (size_t i = 0; status == QD_OK && i < other->tensors.count; i++) {
        const qd_tensor *theirs = &other->tensors.items[i], *ours = qd_names_find(&names, theirs->name);
        shares_name |= ours != NULL;
        is_cut_otherwise |= is_cut && ours && theirs->n_dims >= 2 && !qd_is_shaped_like(ours, theirs);
    }
    qd_names_free(&names);
    *is_mixed = !shares_name || is_cut_otherwise;
    return status;
}

qd_status qd_align_peers(qd_model *const *models, size_t n_models, const qd_format *target,
                         const qd_source_options *options, const qd_recipe *recipe, qd_wish wish) {
    bool is_mixed = options->like || options->adapters.count;
    for (size_t i = 1; !is_mixed && i < n_models; i++)
        QD_TRY(compare_spellings(models[0], models[i], &is_mixed));
    for (size_t i = 0; i < n_models; i++) {
        qd_source_options own = *options;
        if (i > 0) own.adapters.count = 0;
        QD_TRY(qd_check_stop());
        QD_TRY(lift(models[i], is_mixed, target, own, recipe));
        QD_TRY(qd_source_unpack(models[i], (qd_wishes){.all = wish}));
    }
    /* Where any has its experts one by one, the others' stacks are cut up, as for `verify`. */
    const qd_runtime *folders = qd_runtime_of(&qd_format_hf);
    for (size_t i = 1; i < n_models; i++)
        QD_TRY_IN(folders->align(models[i], models[0]), "%s", models[0]->path);
    for (size_t i = 1; i < n_models; i++)
        QD_TRY_IN(folders->align(models[0], models[i]), "%s", models[i]->path);
    return QD_OK;
}

typedef struct {
    qd_model *model;
    const qd_model *peer;
    qd_names names;
    const qd_tensor **held; /* for each of the peer's owners, the model's tensor under any of its names */
} tier;

/* By the family's names, or else by a guess. */
static const qd_tensor *find_weight(const qd_model *model, const qd_family *family, qd_role role) {
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (t->n_dims != 2 || qd_list_index(t->name).start) continue;
        if (family ? qd_is_weight_of(qd_parse_name(family->hf, t->name), role)
                   : qd_is_weight_of(qd_identity_of(t), role) ||
                         (role == QD_ROLE_EMBEDDING && qd_ends_with(t->name, "embed_tokens.weight")))
            return t;
    }
    return NULL;
}

/* A config that ties the head and the embedding may come with either one. */
static qd_status hold_by_config(tier *t) {
    static const qd_role roles[] = {QD_ROLE_HEAD, QD_ROLE_EMBEDDING};
    const qd_family *family;
    bool is_tied;
    QD_TRY(qd_read_tie(t->model, &family, &is_tied));
    for (size_t i = 0; is_tied && i < 2; i++) {
        const qd_tensor *theirs = find_weight(t->peer, family, roles[i]);
        const qd_tensor *ours = find_weight(t->model, family, roles[1 - i]);
        if (theirs && ours && !qd_names_find(&t->names, theirs->name))
            t->held[qd_owner_index(t->peer, theirs)] = ours;
    }
    return QD_OK;
}

static qd_status add_tied_names(tier *t) {
    qd_model *model = t->model;
    const qd_tensor *theirs = t->peer->tensors.items;
    size_t n_theirs = t->peer->tensors.count, *owners; /* of the names to add, plus one */
    QD_TRY(qd_names_index(model, &t->names));
    QD_NEW(&model->arena, t->held, n_theirs);
    QD_NEW(&model->arena, owners, n_theirs);
    for (size_t i = 0; i < n_theirs; i++) {
        const qd_tensor **held = &t->held[qd_owner_index(t->peer, &theirs[i])];
        if (!*held) *held = qd_names_find(&t->names, theirs[i].name);
    }
    QD_TRY(hold_by_config(t));
    for (size_t i = 0; i < n_theirs; i++) {
        const qd_tensor *held = t->held[qd_owner_index(t->peer, &theirs[i])];
        if (held && !qd_names_find(&t->names, theirs[i].name)) owners[i] = qd_owner_index(model, held) + 1;
    }
    for (size_t i = 0; i < n_theirs; i++)
        if (owners[i]) QD_TRY(qd_model_add_tied_name(model, theirs[i].name, owners[i] - 1));
    return QD_OK;
}

qd_status qd_add_tied_names(qd_model *model, const qd_model *peer) {
    tier t = {.model = model, .peer = peer};
    qd_status status = add_tied_names(&t);
    qd_names_free(&t.names);
    return status;
}
