/* Entries have GGUF's names, and so has a tensor that comes from GGUF or goes there. For any other:
 *
 *  1. Its name and shape give its row in its family's Hugging Face dialect, and so its roles and its layer.
 *  2. Each row of the GGUF dialect that holds one of those roles names an entry. Weights are fused only if
 *     they have the same inputs, so the first of these that the imatrix has will do.
 *  3. The two rows' forms tell whether the entry runs along the tensor's columns, and in which order.
 *
 * A model of no known family goes by Llama's names. */
#include "imatrix_places.h"

#include "arithmetic.h"
#include "forms.h"
#include "guess.h"
#include "llama_cpp.h"
#include "rename.h"

#include <stdio.h>
#include <string.h>

/* llama.cpp's older files have the expansion whole. Its newer halves see other inputs than transformers'. */
static const qd_tensor_row whole_expansion = {.pattern = QD_GGUF_LAYER "attn_kv_b",
                                              .role = QD_ROLE_LATENT_KV};

/* What runtimes call the matrices that they cut from stacks of experts. No family's table need have these. */
static const qd_tensor_row cut_experts[] = {
    {.pattern = ".gate_proj.weight", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = ".up_proj.weight", .role = QD_ROLE_EXPERT_UP},
    {.pattern = ".gate_up_proj.weight", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP}},
    {.pattern = ".down_proj.weight", .role = QD_ROLE_EXPERT_DOWN},
    {.pattern = ".w1.weight", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = ".w3.weight", .role = QD_ROLE_EXPERT_UP},
    {.pattern = ".w2.weight", .role = QD_ROLE_EXPERT_DOWN},
};

qd_status qd_imatrix_map_open(qd_imatrix_map *map, const qd_model *model, const qd_recipe *recipe,
                              const qd_dictionary *entries) {
    map->model = model;
    map->entries = entries;
    unsigned long n_failures = qd_count_system_failures();
    if (qd_llm_read(&map->llm, model) != QD_OK) return qd_unless_system_failed(n_failures, QD_OK);
    QD_TRY(qd_list_layers(&map->renamed.arena, &map->llm.settings, &map->layers));
    if (recipe->renames.count == 0 || model->is_renamed) return QD_OK;
    for (size_t i = 0; i < model->tensors.count; i++)
        QD_APPEND(map->renamed.tensors, model->tensors.items[i]);
    /* A bad --rename is the plan's to refuse. */
    if (qd_rename_tensors(recipe, &map->renamed) != QD_OK) map->renamed.tensors.count = 0;
    return qd_unless_system_failed(n_failures, QD_OK);
}

void qd_imatrix_map_free(qd_imatrix_map *map) {
    json_object_put(map->llm.config);
    qd_model_free(&map->renamed);
}

/* Its settings are NULL unless the model has the row's weights there. */
static qd_use use_of(const qd_imatrix_map *map, const qd_tensor_row *row, qd_identity identity) {
    uint64_t n_layers = qd_count_of(&map->llm.settings, QD_N_LAYERS);
    qd_use use = {.row = row, .parameter = QD_PARAMETER_WEIGHT};
    if (identity.parameter != QD_PARAMETER_WEIGHT || identity.layer >= n_layers) return use;
    const qd_settings *settings = &map->layers[identity.has_layer ? identity.layer : n_layers];
    for (size_t i = 0; i < qd_count_roles(row); i++)
        if (!qd_weight_for(settings, qd_role_in(row, i))) return use;
    if (qd_holds(settings, row->when)) use.settings = settings;
    return use;
}

static bool is_matrix_of(qd_use use, const qd_tensor *tensor) {
    qd_shape shape = qd_shape_in_dialect(use);
    size_t first = use.row->is_stacked;
    return shape.n_dims == 2 && tensor->n_dims == first + 2 && tensor->view.n_cols == shape.axes[1] &&
           memcmp(tensor->shape + first, shape.axes, 2 * sizeof *shape.axes) == 0;
}

/* As in lifting, the shape chooses among one dialect's rows for a name. */
static bool find_row(const qd_imatrix_map *map, const qd_tensor *tensor, const char *name, qd_use *use,
                     qd_identity *identity) {
    const qd_dialect *owner = NULL;
    qd_match match = {.dialect = map->llm.settings.family->hf, .name = name};
    while (qd_next_match(&match) && (!owner || owner == match.dialect)) {
        *use = use_of(map, match.row, match.identity);
        *identity = match.identity;
        if (!use->settings) continue;
        if (is_matrix_of(*use, tensor)) return true;
        owner = match.dialect;
    }
    return false;
}

/* The stack's own name gives the layer. */
static bool find_cut_expert(const qd_imatrix_map *map, const qd_tensor *tensor, const char *name, qd_use *use,
                            qd_identity *identity) {
    qd_name_number number = qd_expert_number(name);
    if (!number.start) return false;
    char stack[QD_MAX_NAME_BYTES + 32];
    snprintf(stack, sizeof stack, "%.*sdown_proj", (int)(number.start - name), name);
    *identity = qd_parse_name(map->llm.settings.family->hf, stack);
    identity->has_expert = true;
    identity->expert = number.value;
    for (size_t i = 0; identity->role == QD_ROLE_EXPERT_DOWN && i < QD_COUNT(cut_experts); i++) {
        if (strcmp(number.end, cut_experts[i].pattern) != 0) continue;
        identity->role = (qd_role)cut_experts[i].role;
        *use = use_of(map, &cut_experts[i], *identity);
        return use->settings && is_matrix_of(*use, tensor);
    }
    return false;
}

static bool share_role(const qd_tensor_row *a, const qd_tensor_row *b) {
    for (size_t i = 0; i < qd_count_roles(a); i++)
        for (size_t j = 0; j < qd_count_roles(b); j++)
            if (qd_role_in(a, i) == qd_role_in(b, j)) return true;
    return false;
}

/* A dialect may have given a name of its base to another weight. */
static bool keeps_its_name(const qd_dialect *dialect, const qd_settings *layer, const qd_tensor_row *row,
                           const char *name) {
    qd_match match = {.dialect = dialect, .name = name};
    while (qd_next_match(&match))
        if (qd_holds(layer, match.row->when)) return match.row == row;
    return false;
}

/* The place keeps the first name that is tried, unless a later one has an entry. */
static void try_name(const qd_imatrix_map *map, const qd_tensor_row *row, qd_spelling name,
                     qd_imatrix_place *place) {
    place->has_entry = qd_dictionary_find(map->entries, name.text, &place->entry);
    if (!place->has_entry && *place->room.text) return;
    place->room = name;
    place->columns = row->form ? row->form->columns : NULL;
}

static void find_entry(const qd_imatrix_map *map, qd_use use, qd_imatrix_place *place) {
    const qd_form *form = use.row->form;
    place->name = place->room.text;
    place->settings = use.settings;
    place->is_inputs_first = form && form->transposes;
    if (form && form->columns) return;
    if (use.row->role == QD_ROLE_LATENT_KV) {
        try_name(map, &whole_expansion, qd_spell_row(&whole_expansion, place->identity), place);
        return;
    }
    const qd_dialect *top = map->llm.architecture->dialect;
    for (const qd_dialect *dialect = top; dialect; dialect = dialect->base) {
        for (const qd_tensor_row *row = dialect->tensors; row && row->pattern && !place->has_entry; row++) {
            if (!share_role(row, use.row) || (row->form && row->form->transposes)) continue;
            qd_spelling name = qd_spell_row(row, place->identity);
            if (keeps_its_name(top, use.settings, row, name.text)) try_name(map, row, name, place);
        }
    }
}

/* --rename may lead to the family's names or away from them, and may have been applied or not. */
static bool find_by_family(const qd_imatrix_map *map, size_t index, qd_imatrix_place *place) {
    const qd_tensor *tensor = &map->model->tensors.items[index];
    const char *names[] = {tensor->name, map->model->is_renamed ? tensor->former_name : NULL,
                           map->renamed.tensors.count ? map->renamed.tensors.items[index].name : NULL};
    for (size_t i = 0; i < QD_COUNT(names); i++) {
        qd_use use;
        if (names[i] && (find_row(map, tensor, names[i], &use, &place->identity) ||
                         find_cut_expert(map, tensor, names[i], &use, &place->identity))) {
            find_entry(map, use, place);
            return true;
        }
    }
    return false;
}

void qd_find_imatrix_place(const qd_imatrix_map *map, size_t tensor_index, qd_imatrix_place *place) {
    const qd_tensor *tensor = &map->model->tensors.items[tensor_index];
    bool has_family = map->layers && !tensor->alias;
    *place = (qd_imatrix_place){0};
    if (has_family && find_by_family(map, tensor_index, place)) return;
    place->identity = qd_standard_identity(tensor);
    place->name = has_family ? tensor->name : qd_gguf_name_of(tensor, &place->room);
    place->has_entry = qd_dictionary_find(map->entries, place->name, &place->entry);
    /* Without a family, only the shape tells which way a stack of experts lies. */
    place->is_inputs_first = !tensor->alias && strcmp(place->name, tensor->name) != 0 &&
                             tensor->n_dims == 3 && tensor->shape[1] == tensor->shape[2];
}
