/* Holding a model to its config, before the work. Loaders start a weight that they miss at random, so nothing
 * may be missing, misshapen or without a place. A family's tables say what belongs; for any other model, the
 * weights of --like do.
 *
 * Only whole side networks are ever taken from --like. A missing weight of the language model is refused,
 * since an untrained one in its place would go unnoticed. */
#include "training.h"

#include "guess.h"
#include "json_text.h"
#include "stop.h"
#include "tensors.h"
#include "translate.h"

#include <string.h>

#define WITH_WEIGHTS "give --like a folder that has the model's weights too"

enum { MAX_NETWORKS = 16 };

/* A tower or a projector, by the word for it in its tensors' names; or the prediction layers. */
typedef struct {
    const char *word;
    size_t length, n_held, n_liked;
} network;

typedef struct {
    const qd_template *template;
    qd_model *model;
    qd_settings settings; /* zeros without a family */
    qd_model lifted;
    qd_names names;
    network networks[MAX_NETWORKS];
    size_t n_networks;
} conformer;

static const char PREDICTION[] = "prediction";

static bool predicts(const conformer *c, const qd_tensor *tensor) {
    qd_identity guess = qd_guess_identity(tensor->name, tensor->n_dims);
    uint64_t n_layers = qd_count_of(&c->settings, QD_N_LAYERS);
    return guess.is_in_prediction_layer ||
           (guess.has_layer && !guess.is_in_side_network && guess.layer >= n_layers &&
            guess.layer - n_layers < qd_count_of(&c->settings, QD_N_PREDICTION_LAYERS));
}

static network *find_network(conformer *c, const char *word, size_t length) {
    network *n = c->networks;
    while (n < c->networks + c->n_networks && (n->length != length || memcmp(n->word, word, length) != 0))
        n++;
    if (n == c->networks + MAX_NETWORKS) return NULL;
    if (n == c->networks + c->n_networks) c->networks[c->n_networks++] = (network){word, length, 0, 0};
    return n;
}

/* NULL for a tensor of the language model. */
static network *network_of(conformer *c, const qd_tensor *tensor) {
    if (predicts(c, tensor)) return find_network(c, PREDICTION, strlen(PREDICTION));
    for (const char *word = tensor->name; *word; word += *word == '.') {
        size_t length = strcspn(word, ".");
        if (qd_is_listed_word(word, length, QD_SIDE_NETWORK_WORDS "|embed_vision|embed_audio"))
            return find_network(c, word, length);
        word += length;
    }
    return NULL;
}

static bool is_recomputed(const qd_tensor *tensor) {
    return qd_guess_identity(tensor->name, tensor->n_dims).is_recomputed;
}

static bool has_towers(const conformer *c) {
    for (const network *n = c->networks; n < c->networks + c->n_networks; n++)
        if (n->n_held && n->word != PREDICTION) return true;
    return false;
}

static bool has_own_head(const conformer *c) {
    const char *name = qd_class_of(&c->settings);
    return name && strstr(name, "For") && !strstr(name, "ForCausalLM") && !strstr(name, "Generation");
}

/* For a tensor that no row of the family's names. */
static bool has_place(conformer *c, const qd_tensor *tensor) {
    const qd_family *family = c->template->family;
    if (qd_names_find(&c->template->names, tensor->name) || is_recomputed(tensor)) return true;
    if (!family) return false;
    if (family->left_out && qd_matches_any(tensor->name, family->left_out)) return true;
    const network *n = network_of(c, tensor);
    if (n) return n->word == PREDICTION || qd_is_wrapper(c->template->config);
    return has_own_head(c) && !qd_guess_identity(tensor->name, tensor->n_dims).has_layer;
}

static qd_status drop_trainers_tensors(conformer *c) {
    qd_model *model = c->model;
    const qd_family *family = c->template->family;
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention dropped = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *t = &model->tensors.items[i];
        is_dropped[i] = !(family && qd_parse_name(family->hf, t->name).is_known) &&
                        !qd_names_find(&c->template->names, t->name) && qd_is_trainers_tensor(t);
        if (is_dropped[i] && qd_recipe_keeps(c->template->recipe, t)) qd_mention_add(&dropped, t->name);
    }
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&dropped, model, "left out, since only training uses them");
}

static qd_status check_places(conformer *c, const qd_model *model) {
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        bool is_known = c->template->family && t->identity.is_known;
        if (is_known || !qd_recipe_keeps(c->template->recipe, t)) continue;
        if (!has_place(c, t))
            return qd_fail("tensor '%s': a model of this config.json has no place for it; use the config of "
                           "the model that was trained, or --exclude the tensor",
                           t->name);
        const qd_tensor *liked = qd_names_find(&c->template->names, t->name);
        if (liked &&
            (liked->n_dims != t->n_dims || memcmp(liked->shape, t->shape, t->n_dims * sizeof *t->shape) != 0))
            return qd_fail("tensor '%s': it has another shape in %s; give --like the model that was trained",
                           t->name, c->template->like->path);
    }
    return QD_OK;
}

static qd_status check_head(const conformer *c) {
    const qd_settings *settings = &c->settings;
    if (!qd_weight_for(settings, QD_ROLE_HEAD) || qd_has(settings, QD_IS_TIED) || qd_is_base_model(settings))
        return QD_OK;
    for (size_t i = 0; i < c->lifted.tensors.count; i++) {
        qd_identity identity = c->lifted.tensors.items[i].identity;
        if (identity.is_known && qd_is_weight_of(identity, QD_ROLE_HEAD)) return QD_OK;
    }
    return qd_fail("it has no head, and config.json does not set tie_word_embeddings; use the config of the "
                   "model that was trained");
}

static qd_status check_labels(const conformer *c, const qd_tensor *tensor) {
    const json_object *config = c->settings.config,
                      *labels = qd_json_get(config, "id2label", json_type_object);
    double n_labels =
        qd_json_get_number(config, "num_labels", labels ? json_object_object_length(labels) : 2);
    if (tensor->n_dims != 2 || (double)tensor->shape[0] == n_labels ||
        !qd_matches_any(tensor->name,
                        QD_WORDS("score.weight", "classifier.weight", "classifier.out_proj.weight")))
        return QD_OK;
    return qd_fail(
        "tensor '%s': it has %zu rows, and config.json gives %.0f labels; use the config of the model "
        "that was trained",
        tensor->name, (size_t)tensor->shape[0], n_labels);
}

/* The families list no task's head, but there must be one. */
static qd_status check_own_head(conformer *c) {
    bool has_one = false;
    for (size_t i = 0; i < c->lifted.tensors.count; i++) {
        const qd_tensor *t = &c->lifted.tensors.items[i];
        if (t->identity.is_known || is_recomputed(t) || network_of(c, t) || strstr(t->name, "pooler."))
            continue;
        has_one = true;
        QD_TRY(check_labels(c, t));
    }
    if (has_one) return QD_OK;
    return qd_fail("it lacks the head of a %s; use the config of the model that was trained",
                   qd_class_of(&c->settings));
}

/* In memory, transformers fuses experts and renames some modules. Other loaders know only the hub's names. */
static bool has_names_of_memory(const conformer *c) {
    const qd_family *family = c->settings.family;
    if (qd_is_wrapper(c->template->config) || qd_is_base_model(&c->settings) || family->repeats_embedding)
        return false;
    bool has_own_code = qd_json_get(c->template->config, "auto_map", json_type_object) != NULL;
    for (size_t i = 0; i < c->model->tensors.count; i++) {
        qd_match match = {.dialect = family->hf, .name = c->model->tensors.items[i].name};
        if (qd_names_find(&c->template->names, match.name) || !qd_next_match(&match)) continue;
        const qd_tensor_row *written = qd_row_for(family->hf, NULL, match.row->role);
        if (strcmp(written->pattern, match.row->pattern) != 0 && !written->when &&
            (match.row->is_stacked || !has_own_code))
            return true;
    }
    return false;
}

/* All names of T5's embedding but the first. */
static qd_status hide_repeats(conformer *c) {
    bool *is_repeat, has_one = false;
    QD_NEW(&c->lifted.arena, is_repeat, c->lifted.tensors.count);
    for (size_t i = 0; i < c->lifted.tensors.count; i++) {
        qd_identity identity = qd_parse_name(c->settings.family->hf, c->lifted.tensors.items[i].name);
        if (!qd_is_weight_of(identity, QD_ROLE_EMBEDDING)) continue;
        is_repeat[i] = has_one;
        has_one = true;
    }
    return qd_model_drop(&c->lifted, is_repeat);
}

static qd_status check_by_family(conformer *c) {
    const qd_dialect *hf = c->settings.family->hf;
    for (size_t i = 0; i < c->model->tensors.count; i++)
        QD_APPEND(c->lifted.tensors, c->model->tensors.items[i]);
    if (c->settings.family->repeats_embedding) QD_TRY(hide_repeats(c));
    /* A family knows only the classifier that llama.cpp can run. */
    c->settings.values[QD_N_LABELS] = 0;
    QD_TRY(qd_lift(&c->settings, hf, &c->lifted));
    QD_TRY(check_places(c, &c->lifted));
    QD_TRY(has_own_head(c) ? check_own_head(c) : check_head(c));
    QD_TRY(qd_untie_own_head(&c->settings, &c->lifted, c->model));
    QD_TRY(qd_check_stop());
    if (!has_names_of_memory(c)) return QD_OK;
    QD_TRY(qd_lift(&c->settings, hf, c->model));
    QD_TRY(qd_lower(&c->settings, hf, c->model));
    return qd_take_aliases(hf, c->model);
}

static qd_status check_by_like(conformer *c) {
    const qd_model *like = c->template->like;
    QD_TRY(check_places(c, c->model));
    QD_TRY(qd_names_index(c->model, &c->names));
    for (const qd_tensor *t = like->tensors.items; t < like->tensors.items + like->tensors.count; t++)
        if (!qd_names_find(&c->names, t->name) && !is_recomputed(t) && !network_of(c, t) &&
            t->tied_to == QD_UNTIED)
            return qd_fail("it lacks the tensor '%s', which %s has; give the whole model, and --like the one "
                           "that was trained",
                           t->name, like->path);
    return QD_OK;
}

/* A language model that was trained alone moves to where it lies beside the towers. */
static qd_status move_beside_towers(conformer *c) {
    static const char *const prefixes[] = {"model.language_model.", "language_model.model.",
                                           "language_model."};
    qd_model *model = c->model;
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        const char *rest = t->name + (qd_starts_with(t->name, "model.") ? strlen("model.") : 0);
        for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
            const char *name = qd_arena_format(&c->lifted.arena, "%s%s", prefixes[i], rest);
            QD_NEED(name);
            const qd_tensor *liked = qd_names_find(&c->template->names, name);
            if (!liked) continue;
            if (!t->former_name) t->former_name = t->name;
            t->name = liked->name;
        }
    }
    return QD_OK;
}

/* Its codes are decoded, since the config no longer describes them. */
static qd_status take_tensor(qd_model *model, qd_tensor tensor) {
    if (tensor.tied_to == QD_UNTIED && !qd_is_none(tensor.scheme)) QD_APPEND(model->replaced, tensor);
    if (!qd_is_none(tensor.scheme)) {
        qd_array values;
        QD_TRY(qd_expr_values(&model->arena, &tensor, &values));
        QD_TRY(qd_tensor_of_values(&model->arena, &tensor, &values, &tensor));
    }
    tensor.tied_to = QD_UNTIED;
    tensor.shard = 0;
    model->n_elements += qd_tensor_elements(&tensor);
    QD_APPEND(model->tensors, tensor);
    return QD_OK;
}

static qd_status take_networks(conformer *c) {
    const qd_model *like = c->template->like;
    if (!like) return QD_OK;
    qd_mention taken = {0};
    for (size_t i = 0; i < like->tensors.count; i++) {
        const qd_tensor *tensor = &like->tensors.items[i];
        network *n = network_of(c, tensor);
        QD_TRY(qd_check_stop());
        if (!n) continue;
        n->n_liked += !is_recomputed(tensor);
        if (n->n_held || !c->template->needs_towers) continue;
        qd_mention_add(&taken, tensor->name);
        QD_TRY(take_tensor(c->model, *tensor));
    }
    for (const network *n = c->networks; n < c->networks + c->n_networks; n++)
        if (n->n_held && n->n_held < n->n_liked && n->word != PREDICTION)
            return qd_fail("it has %zu tensors of %.*s, where %s has %zu; give the whole model", n->n_held,
                           (int)n->length, n->word, like->path, n->n_liked);
    return qd_mention_note(&taken, c->model, "taken from --like, since training did not hold them");
}

static qd_status complete(conformer *c) {
    const qd_template *template = c->template;
    for (size_t i = 0; i < c->model->tensors.count; i++) {
        network *n = network_of(c, &c->model->tensors.items[i]);
        QD_TRY(qd_check_stop());
        if (n) n->n_held++;
    }
    if (template->needs_towers && qd_is_wrapper(template->config) && !has_towers(c)) {
        if (template->names.count == 0)
            return qd_fail(
                "config.json is that of a multimodal model, whose towers it lacks; " WITH_WEIGHTS "%s%s",
                template->no_weights ? ". " : "", template->no_weights ? template->no_weights : "");
        QD_TRY(move_beside_towers(c));
    }
    QD_TRY(take_networks(c));
    const network *layers = find_network(c, PREDICTION, strlen(PREDICTION));
    bool lacks_layers = layers && layers->n_held + layers->n_liked == 0;
    if (!template->needs_towers || !lacks_layers || !qd_has(&c->settings, QD_N_PREDICTION_LAYERS))
        return QD_OK;
    return qd_model_note(c->model, "it has no prediction layers; for speculative decoding, " WITH_WEIGHTS);
}

static qd_status conform(conformer *c) {
    const qd_template *template = c->template;
    if (template->family)
        QD_TRY_IN(qd_read_settings(&c->settings, template->family, template->config), "config.json");
    QD_TRY(qd_check_stop());
    QD_TRY(drop_trainers_tensors(c));
    QD_TRY(template->family ? check_by_family(c) : check_by_like(c));
    QD_TRY(qd_check_stop());
    return complete(c);
}

qd_status qd_conform(const qd_template *template, qd_model *model) {
    conformer c = {.template = template, .model = model};
    qd_status status = conform(&c);
    qd_model_free(&c.lifted);
    qd_names_free(&c.names);
    return status;
}
