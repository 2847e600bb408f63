/* Finding the model inside a trainer's state. Each trainer nests it under keys of its own, such as
 * `state_dict.model.`, so no list of them would do. Instead, every prefix under which the model's embedding
 * or head is found is a candidate, and the one under which most names are the model's wins. Of two equals,
 * the one wins that loses no head or tower, and then the one that leaves the names as the model's class has
 * them. */
#include "training.h"

#include "guess.h"
#include "stop.h"
#include "tie.h"
#include "wrappers.h"

#include <string.h>

enum { MAX_ROOTS = 64, N_ANCHORS = 2 };

typedef struct {
    const qd_tensor *anchor;
    size_t length, n_names; /* of the prefix, which starts the anchor's name; and of the names under it */
    size_t n_exact;         /* of those, the ones that the dialect would write so */
    size_t n_others;        /* under it, but for the trainer's own */
} root;

typedef struct {
    const qd_template *template;
    qd_model *model;
    root roots[MAX_ROOTS];
    size_t n_roots;
} finder;

bool qd_is_trainers_tensor(const qd_tensor *tensor) {
    static const char *const globs[] = {"*rng*",  "*scheduler*",   "*dataloader*", "train_state.*",
                                        "step",   "*_step",        "epoch",        "loops.*",
                                        "*_loss", "*_extra_state", "callbacks.*",  NULL};
    return qd_guess_identity(tensor->name, tensor->n_dims).is_optimizer_state ||
           qd_matches_any(tensor->name, globs);
}

bool qd_holds_training_state(const qd_model *model, const qd_recipe *recipe) {
    static const char *const roots[] = {"state_dict.*", "model_state_dict.*", "model.model.layers.*", NULL};
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (qd_recipe_keeps(recipe, t) &&
            (qd_matches_any(t->name, roots) || qd_guess_identity(t->name, t->n_dims).is_optimizer_state))
            return true;
    return false;
}

bool qd_holds_layers(const qd_model *model) {
    bool has_embedding = false, has_layer = false;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        qd_identity guess = qd_guess_identity(t->name, t->n_dims);
        has_embedding |= guess.role == QD_ROLE_EMBEDDING || guess.role == QD_ROLE_SOME_EMBEDDING;
        has_layer |= guess.has_layer && strstr(t->name, "att");
    }
    return has_embedding && has_layer;
}

static bool is_models(const qd_template *template, const char *name) {
    return template->dialect ? qd_parse_name(template->dialect, name).is_known
                             : qd_names_find(&template->names, name) != NULL;
}

static bool is_anchor(const qd_template *template, const char *name) {
    if (!template->dialect) {
        for (size_t i = 0; i < N_ANCHORS && i < template->names.count; i++)
            if (strcmp(name, template->names.sorted[i ? template->names.count - 1 : 0]->name) == 0)
                return true;
        return false;
    }
    qd_identity identity = qd_parse_name(template->dialect, name);
    return qd_is_weight_of(identity, QD_ROLE_EMBEDDING) || qd_is_weight_of(identity, QD_ROLE_HEAD);
}

static bool is_under(root r, const qd_tensor *tensor) {
    return r.length == 0 || strncmp(tensor->name, r.anchor->name, r.length) == 0;
}

static bool counts_for(const finder *f, root r, const qd_tensor *tensor) {
    return is_under(r, tensor) && qd_recipe_keeps(f->template->recipe, tensor) &&
           is_models(f->template, tensor->name + r.length);
}

static bool is_base_class(const qd_template *template) {
    return template->family &&
           qd_is_base_model(&(qd_settings){.family = template->family, .config = template->config});
}

static bool is_exact(const qd_template *template, const char *name) {
    qd_match match = {.dialect = template->dialect, .name = name};
    return template->dialect && qd_next_match(&match) &&
           strcmp(qd_spell_row(match.row, match.identity).text, name) == 0;
}

static bool is_better(const finder *f, root a, root b) {
    if (a.n_names != b.n_names) return a.n_names > b.n_names;
    if (a.n_others != b.n_others) return a.n_others > b.n_others;
    if (is_base_class(f->template)) return a.length > b.length;
    return a.n_exact != b.n_exact ? a.n_exact > b.n_exact : a.length < b.length;
}

static qd_status add_root(finder *f, root r) {
    for (size_t i = 0; i < f->n_roots; i++)
        if (f->roots[i].length == r.length && is_under(f->roots[i], r.anchor)) return QD_OK;
    if (f->n_roots == MAX_ROOTS) return QD_OK;
    for (size_t i = 0; i < f->model->tensors.count; i++) {
        const qd_tensor *tensor = &f->model->tensors.items[i];
        QD_TRY(qd_check_stop());
        if (counts_for(f, r, tensor)) {
            r.n_names++;
            r.n_exact += is_exact(f->template, tensor->name + r.length);
        } else if (is_under(r, tensor) && qd_recipe_keeps(f->template->recipe, tensor)) {
            r.n_others += !qd_is_trainers_tensor(tensor);
        }
    }
    f->roots[f->n_roots++] = r;
    return QD_OK;
}

static qd_status list_roots(finder *f) {
    const qd_model *model = f->model;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!qd_recipe_keeps(f->template->recipe, t) ||
            qd_guess_identity(t->name, t->n_dims).is_optimizer_state)
            continue;
        QD_TRY(qd_check_stop());
        for (const char *at = t->name; *at; at++)
            if ((at == t->name || at[-1] == '.') && is_anchor(f->template, at))
                QD_TRY(add_root(f, (root){.anchor = t, .length = (size_t)(at - t->name)}));
    }
    return QD_OK;
}

/* Such as an average of the weights, or a frozen reference. A second name for the same tensors is none. */
static bool is_rival(const finder *f, root best, root other) {
    const qd_tensor *tensors = f->model->tensors.items, *anchor = other.anchor;
    bool is_alias = anchor->tied_to != QD_UNTIED ? counts_for(f, best, &tensors[anchor->tied_to])
                                                 : best.anchor->tied_to == (size_t)(anchor - tensors);
    return other.n_names + N_ANCHORS >= best.n_names && !counts_for(f, best, anchor) && !is_alias;
}

static qd_status choose_root(finder *f, root *best) {
    QD_TRY(list_roots(f));
    *best = (root){0};
    for (const root *r = f->roots; r < f->roots + f->n_roots; r++)
        if (is_better(f, *r, *best)) *best = *r;
    for (const root *r = f->roots; best->anchor && r < f->roots + f->n_roots; r++)
        if (is_rival(f, *best, *r))
            return qd_fail("it holds two such models, with '%s' and with '%s'; choose one with --include or "
                           "--exclude, such as --exclude '%.*s*'",
                           best->anchor->name, r->anchor->name, (int)(r->length ? r : best)->length,
                           (r->length ? r : best)->anchor->name);
    return QD_OK;
}

/* NULL if the model has a head of its own. */
static const qd_tensor *find_lone_embedding(const finder *f, root r) {
    const qd_tensor *embedding = NULL, *tensors = f->model->tensors.items;
    for (const qd_tensor *t = tensors; f->template->dialect && t < tensors + f->model->tensors.count; t++) {
        if (!counts_for(f, r, t)) continue;
        qd_identity identity = qd_parse_name(f->template->dialect, t->name + r.length);
        if (qd_is_weight_of(identity, QD_ROLE_HEAD)) return NULL;
        if (qd_is_weight_of(identity, QD_ROLE_EMBEDDING)) embedding = t;
    }
    return embedding && embedding->n_dims == 2 && !is_base_class(f->template) ? embedding : NULL;
}

/* Without these, the model would load and give other logits than it was trained to. */
static qd_status check_left_out(const qd_tensor *tensor, const qd_tensor *embedding, const qd_model *model) {
    if (qd_is_trainers_tensor(tensor)) return QD_OK;
    if (strstr(tensor->name, "prompt_encoder."))
        return qd_fail("tensor '%s': it is of a prompt that PEFT has trained, and without that the model is "
                       "the untrained one; serve the adapter beside its base",
                       tensor->name);
    if (!embedding || tensor->n_dims != 2 ||
        memcmp(tensor->shape, embedding->shape, 2 * sizeof *tensor->shape) != 0 ||
        qd_owner_of(model, tensor) == qd_owner_of(model, embedding))
        return QD_OK;
    return qd_fail(
        "tensor '%s': it lies outside a model that has no head, and has the shape of one; --rename it "
        "to the model's head, or --exclude it",
        tensor->name);
}

qd_status qd_find_model(const qd_template *template, qd_model *model) {
    QD_TRY(qd_remove_wrappers(model, false));
    finder f = {.template = template, .model = model};
    root best;
    QD_TRY(choose_root(&f, &best));
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention others = {0};
    const qd_tensor *embedding = find_lone_embedding(&f, best);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        is_dropped[i] = !is_under(best, tensor);
        if (!is_dropped[i] || !qd_recipe_keeps(template->recipe, tensor)) continue;
        QD_TRY(check_left_out(tensor, embedding, model));
        qd_mention_add(&others, tensor->name);
    }
    QD_TRY(qd_model_drop(model, is_dropped));
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!t->former_name) t->former_name = t->name;
        t->name += best.length;
    }
    QD_TRY(qd_names_check_unique(model));
    return qd_mention_note(&others, model, "left out, as they lie outside the model");
}
