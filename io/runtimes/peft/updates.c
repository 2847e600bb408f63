/* What an adapter's factors do to a weight W, with s = alpha / r, or alpha / sqrt(r) for rsLoRA:
 *
 *   linear, convolution   W + s B A
 *   Conv1D, embedding     W + s A' B', since these store their inputs first
 *   stack of E experts    the same for each; expert e has rows e r + j of A, and columns j E + e of B,
 *                         or e r + j as Unsloth may save them
 *   DoRA                  then the weights of each output are scaled to its magnitude
 */
#include "merger.h"

#include "arithmetic.h"
#include "tensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A and B as stacks: of [rank, inputs], and of [outputs, rank]. */
typedef struct {
    qd_array a, b;
    uint64_t n_experts, rank, n_inputs, n_outputs;
    float scale;
    bool is_transposed, is_b_by_expert;
} update;

/* Rows of the fused matrices of some experts. */
typedef struct {
    uint64_t expert, n_experts, row, n_rows;
} piece;

qd_status qd_refuse_shape(const qd_tensor *tensor, const qd_tensor *base) {
    qd_text text = {0};
    qd_text_add_shape(&text, tensor->shape, tensor->n_dims);
    qd_text_format(&text, ", which does not fit '%s', of ", base->name);
    qd_text_add_shape(&text, base->shape, base->n_dims);
    qd_set_message("tensor '%s': its shape is %s; " QD_OWN_BASE, tensor->name, text.data ? text.data : "");
    qd_text_free(&text);
    return QD_FAILED;
}

static qd_status refuse_homeless(const qd_factors *f) {
    return qd_fail("tensor '%s': the model has no weight for it; " QD_OWN_BASE, f->a->name);
}

static qd_status read_update(const qd_merger *m, const qd_factors *f, const char *target, uint64_t n_experts,
                             update *u) {
    const qd_tensor *a = f->a, *b = f->b;
    double rank = qd_value_for(&m->lora.rank, target);
    if (a->n_dims < 2 || b->n_dims != a->n_dims || !qd_tensor_elements(a) || !qd_tensor_elements(b) ||
        b->shape[1] != a->shape[0] || qd_tensor_elements(b) != b->shape[0] * b->shape[1])
        return qd_fail("tensor '%s': it cannot be multiplied by '%s'; the adapter is damaged", b->name,
                       a->name);
    if ((double)a->shape[0] != rank * (double)n_experts || a->shape[0] % n_experts)
        return qd_fail("tensor '%s': it has %" PRIu64 " rows, and adapter_config.json gives it %g; use the "
                       "config that was saved with it, and " QD_OWN_BASE,
                       a->name, a->shape[0], rank * (double)n_experts);
    *u = (update){
        .n_experts = n_experts,
        .rank = a->shape[0] / n_experts,
        .n_inputs = qd_tensor_elements(a) / a->shape[0],
        .n_outputs = b->shape[0],
        .scale = (float)(qd_value_for(&m->lora.alpha, target) / (m->lora.uses_rslora ? sqrt(rank) : rank))};
    if (n_experts > 1 && u->rank > 1)
        QD_TRY_IN(qd_read_expert_order(&m->lora, strrchr(target, '.') + 1, &u->is_b_by_expert), "tensor '%s'",
                  b->name);
    QD_TRY(qd_expr_values(&m->model->arena, a, &u->a));
    return qd_expr_values(&m->model->arena, b, &u->b);
}

static bool fits(const update *u, bool is_transposed, qd_extent matrix) {
    return matrix.n_rows == (is_transposed ? u->n_inputs : u->n_outputs) &&
           matrix.n_cols == (is_transposed ? u->n_outputs : u->n_inputs);
}

/* One side of the product, as a stack of [outer, rank] for the left, or [rank, outer] for the right. */
static qd_status view_factor(qd_arena *arena, const update *u, piece p, bool is_left, qd_array *factor) {
    bool is_a = is_left == u->is_transposed;
    uint64_t expert_stride = is_a ? u->rank * u->n_inputs : u->is_b_by_expert ? u->rank : 1;
    uint64_t rank_stride = is_a ? u->n_inputs : u->is_b_by_expert ? 1 : u->n_experts;
    uint64_t outer_stride = is_a ? 1 : u->rank * u->n_experts;
    size_t outer = is_left ? 1 : 2, inner = 3 - outer;
    qd_view view = {.offset = p.expert * expert_stride + (is_left ? p.row * outer_stride : 0),
                    .n_axes = 3,
                    .counts = {p.n_experts},
                    .strides = {expert_stride}};
    view.counts[outer] = is_left ? p.n_rows : is_a ? u->n_inputs : u->n_outputs;
    view.strides[outer] = outer_stride;
    view.counts[inner] = u->rank;
    view.strides[inner] = rank_stride;
    const qd_array *input = is_a ? &u->a : &u->b;
    return qd_expr_view(arena, input, &view,
                        (qd_array){.dtype = input->dtype, .n_dims = 3, .shape = view.counts}, factor);
}

static qd_status add_update(qd_arena *arena, const update *u, piece p, const qd_tensor *magnitudes,
                            qd_tensor *weight) {
    qd_array values, left, right, lengths;
    QD_TRY(qd_expr_values(arena, weight, &values));
    QD_TRY(view_factor(arena, u, p, true, &left));
    QD_TRY(view_factor(arena, u, p, false, &right));
    QD_TRY(qd_expr_add_product(arena, &values, &left, &right, u->scale, &values));
    if (magnitudes) {
        QD_TRY(qd_expr_values(arena, magnitudes, &lengths));
        QD_TRY(qd_expr_rescale(arena, &values, &lengths, u->is_transposed, &values));
    }
    return qd_tensor_of_values(arena, weight, &values, weight);
}

static qd_status edit(qd_merger *m, const update *u, piece p, const qd_tensor *magnitudes, size_t index) {
    qd_tensor *weight = &m->edited.tensors.items[index];
    QD_TRY_IN(add_update(&m->model->arena, u, p, magnitudes, weight), "tensor '%s'", weight->name);
    qd_mark_own_edit(m, index);
    return QD_OK;
}

static qd_status add_bias(qd_merger *m, const qd_factors *f, float scale) {
    size_t index = qd_place_of(m, "%s.bias", f->module);
    if (index == QD_NOWHERE)
        return qd_fail(
            "tensor '%s': the model's layer has no bias to take it; serve the adapter beside its base",
            f->bias->name);
    qd_tensor *bias = &m->edited.tensors.items[index];
    qd_arena *arena = &m->model->arena;
    if (f->bias->n_dims != 1 || bias->n_dims != 1 || f->bias->shape[0] != bias->shape[0])
        return qd_refuse_shape(f->bias, bias);
    qd_array terms[2];
    QD_TRY(qd_expr_values(arena, bias, &terms[0]));
    QD_TRY(qd_expr_values(arena, f->bias, &terms[1]));
    QD_TRY_IN(qd_expr_sum(arena, terms, (const float[]){1, scale}, 2, terms), "tensor '%s'", f->bias->name);
    return qd_tensor_of_values(arena, bias, terms, bias);
}

/* PEFT goes by a layer's class, and corrects fan_in_fan_out where that is wrong. So the flag counts only for
 * a square weight of a model that we do not know. */
static bool stores_inputs_first(const qd_merger *m, const qd_factors *f, const update *u,
                                const qd_tensor *weight) {
    if (f->is_embedding || weight->identity.is_inputs_first) return true;
    if (m->family || weight->n_dims != 2 || !qd_json_get_flag(m->lora.json, "fan_in_fan_out", false))
        return false;
    return weight->shape[0] == u->n_inputs;
}

static qd_status update_weight(qd_merger *m, const qd_factors *f, const char *target, size_t index) {
    const qd_tensor *weight = &m->edited.tensors.items[index];
    update u;
    QD_TRY(read_update(m, f, target, 1, &u));
    if (weight->n_dims != f->a->n_dims) return qd_refuse_shape(f->a, weight);
    qd_extent matrix = {weight->shape[0], qd_shape_elements(weight->shape + 1, weight->n_dims - 1)};
    u.is_transposed = stores_inputs_first(m, f, &u, weight);
    if (!fits(&u, u.is_transposed, matrix))
        return qd_refuse_shape(u.n_inputs == (u.is_transposed ? matrix.n_rows : matrix.n_cols) ? f->b : f->a,
                               weight);
    if (f->magnitudes && qd_tensor_elements(f->magnitudes) != u.n_outputs)
        return qd_refuse_shape(f->magnitudes, weight);
    QD_TRY(edit(m, &u, (piece){.n_experts = 1, .n_rows = matrix.n_rows}, f->magnitudes, index));
    return f->bias ? add_bias(m, f, u.scale) : QD_OK;
}

/* Whether the adapter's PEFT orders a stack's axes as today's does. Up to 0.18 it took every stack for one
 * with its inputs first, and 0.19.0 had the two kinds the wrong way round. */
static bool has_todays_order(const qd_merger *m, bool is_inputs_first) {
    const char *version = qd_json_get_string(m->lora.json, "peft_version");
    if (!version) return is_inputs_first;
    if (qd_matches_any(version, QD_WORDS("0.18.2*", "0.19.0*", "0.19.1.dev*"))) return false;
    return is_inputs_first || strverscmp(version, "0.19.1") >= 0;
}

static qd_status orient_stack(const qd_merger *m, const qd_factors *f, const qd_tensor *weight,
                              qd_extent matrix, update *u) {
    u->is_transposed = fits(u, true, matrix);
    if (!u->is_transposed) return fits(u, false, matrix) ? QD_OK : qd_refuse_shape(f->a, weight);
    if (matrix.n_rows != matrix.n_cols) return QD_OK;
    /* Their experts have `is_transposed` in transformers. */
    const char *type = qd_json_get_string(m->config, "model_type");
    u->is_transposed =
        type && qd_matches_any(type, QD_WORDS("gpt_oss", "aria*", "ergo*", "openai_privacy_filter"));
    if (type && has_todays_order(m, u->is_transposed)) return QD_OK;
    return qd_fail(
        "tensor '%s': its experts are square, and only a config.json and a peft_version from 0.19.1 "
        "on tell their inputs from their outputs; merge it with the PEFT that trained it",
        f->a->name);
}

static qd_status update_stack(qd_merger *m, const qd_factors *f, const char *target, size_t index) {
    const qd_tensor *stack = &m->edited.tensors.items[index];
    if (stack->shape[0] == 0 || f->a->n_dims != 2) return qd_refuse_shape(f->a, stack);
    update u;
    QD_TRY(read_update(m, f, target, stack->shape[0], &u));
    QD_TRY(orient_stack(m, f, stack, (qd_extent){stack->shape[1], stack->shape[2]}, &u));
    return edit(m, &u, (piece){.n_experts = u.n_experts, .n_rows = stack->shape[1]}, NULL, index);
}

#define FUSED "gate_up_proj"

/* Where a stack in memory is saved as a matrix for each expert, or two. */
static size_t place_of_expert(qd_merger *m, const char *module, const char *parameter, uint64_t expert,
                              size_t half) {
    if (strcmp(parameter, FUSED) == 0) parameter = half ? "up_proj" : "gate_proj";
    return qd_place_of(m, "%s.%" PRIu64 ".%s.weight", module, expert, parameter);
}

static qd_status update_experts(qd_merger *m, const qd_factors *f, const char *target,
                                const char *parameter) {
    uint64_t n_experts = 1, n_halves = strcmp(parameter, FUSED) == 0 ? 2 : 1;
    while (place_of_expert(m, f->module, parameter, n_experts, 0) != QD_NOWHERE) n_experts++;
    update u;
    QD_TRY(read_update(m, f, target, n_experts, &u));
    for (uint64_t i = 0; i < n_experts * n_halves; i++) {
        size_t index = place_of_expert(m, f->module, parameter, i / n_halves, i % n_halves);
        if (index == QD_NOWHERE) return refuse_homeless(f);
        const qd_tensor *weight = &m->edited.tensors.items[index];
        if (weight->n_dims != 2) return qd_refuse_shape(f->a, weight);
        uint64_t n_rows = weight->shape[0];
        QD_TRY(orient_stack(m, f, weight, (qd_extent){n_rows * n_halves, weight->shape[1]}, &u));
        piece p = {.expert = i / n_halves, .n_experts = 1, .row = i % n_halves * n_rows, .n_rows = n_rows};
        QD_TRY(edit(m, &u, p, NULL, index));
    }
    return QD_OK;
}

enum { MAX_PARAMETERS = 2 };

/* Those of the module's parameters that target_parameters names, with the outermost wrapper's first. That is
 * the module's last, and experts declare their way down after their way up. */
static qd_status list_parameters(qd_merger *m, const qd_factors *f, const char **found, size_t *n_found) {
    json_object *targets = qd_json_get(m->lora.json, "target_parameters", json_type_array);
    for (size_t i = 0; i < qd_json_length(targets); i++) {
        const char *target = qd_json_as_string(json_object_array_get_idx(targets, i));
        if (!target) continue;
        const char *parameter = strrchr(target, '.') ? strrchr(target, '.') + 1 : target;
        char name[2 * QD_MAX_NAME_BYTES];
        snprintf(name, sizeof name, "%s.%s", f->module, parameter);
        bool is_listed = false;
        for (size_t j = 0; j < *n_found; j++) is_listed |= strcmp(found[j], parameter) == 0;
        if (is_listed || !qd_is_end_of(name, target) ||
            (qd_place_of(m, "%s", name) == QD_NOWHERE &&
             place_of_expert(m, f->module, parameter, 0, 0) == QD_NOWHERE))
            continue;
        bool is_down = strcmp(parameter, "down_proj") == 0;
        if (*n_found == MAX_PARAMETERS || (*n_found && !is_down && strcmp(found[0], "down_proj") != 0))
            return qd_fail(
                "tensor '%s': qdist cannot tell which of the module's target_parameters it is for; "
                "merge the adapter with PEFT",
                f->a->name);
        found[*n_found] = *n_found && is_down ? found[0] : parameter;
        if (is_down) found[0] = parameter;
        ++*n_found;
    }
    return QD_OK;
}

static qd_status check_complete(const qd_merger *m, const qd_factors *f) {
    const char *lacking = !f->a                                 ? "lora_A"
                          : !f->b                               ? "lora_B"
                          : m->lora.uses_dora && !f->magnitudes ? "lora_magnitude_vector"
                                                                : NULL;
    if (lacking) return qd_fail("module '%s': its %s is missing; save the adapter again", f->module, lacking);
    bool has_biases = qd_json_get_flag(m->lora.json, "lora_bias", false);
    const qd_tensor *spare = !m->lora.uses_dora && f->magnitudes ? f->magnitudes
                             : has_biases                        ? NULL
                                                                 : f->bias;
    if (!spare) return QD_OK;
    return qd_fail("tensor '%s': adapter_config.json does not set %s; use the config that was saved with it",
                   spare->name, spare == f->bias ? "lora_bias" : "use_dora");
}

qd_status qd_apply_factors(qd_merger *m, const qd_factors *f) {
    QD_TRY(check_complete(m, f));
    const char *parameters[MAX_PARAMETERS];
    size_t n_parameters = 0;
    QD_TRY(list_parameters(m, f, parameters, &n_parameters));
    if (n_parameters == 0) {
        size_t index = qd_place_of(m, "%s.weight", f->module);
        return index == QD_NOWHERE || f->depth ? refuse_homeless(f) : update_weight(m, f, f->module, index);
    }
    if (f->depth >= n_parameters || f->magnitudes || f->bias) return refuse_homeless(f);
    const char *target = qd_arena_format(&m->edited.arena, "%s.%s", f->module, parameters[f->depth]);
    QD_NEED(target);
    size_t index = qd_place_of(m, "%s", target);
    if (index == QD_NOWHERE) return update_experts(m, f, target, parameters[f->depth]);
    return m->edited.tensors.items[index].n_dims == 3 ? update_stack(m, f, target, index)
                                                      : update_weight(m, f, target, index);
}

typedef struct {
    uint64_t token, row;
} token_row;

static int compare_tokens(const void *left, const void *right) {
    const token_row *a = left, *b = right;
    return (a->token > b->token) - (a->token < b->token);
}

static json_object *find_tokens(const qd_merger *m, const char *module) {
    json_object *tokens = json_object_object_get(m->lora.json, "trainable_token_indices");
    if (!json_object_is_type(tokens, json_type_object)) return tokens;
    json_object_object_foreach(tokens, key, list) {
        if (qd_ends_with(module, key)) return list;
    }
    return NULL;
}

static qd_status sort_tokens(json_object *list, uint64_t n_rows, token_row *tokens) {
    size_t n_tokens = qd_json_length(list);
    for (size_t i = 0; i < n_tokens; i++) {
        json_object *token = json_object_array_get_idx(list, i);
        tokens[i] = (token_row){.token = (uint64_t)json_object_get_int64(token), .row = i};
        if (!json_object_is_type(token, json_type_int) || tokens[i].token >= n_rows)
            return qd_fail("trainable_token_indices has %s, and the model has %" PRIu64
                           " tokens; " QD_OWN_BASE,
                           json_object_to_json_string(token), n_rows);
    }
    qsort(tokens, n_tokens, sizeof *tokens, compare_tokens);
    for (size_t i = 1; i < n_tokens; i++)
        if (tokens[i].token == tokens[i - 1].token)
            return qd_fail("trainable_token_indices has %" PRIu64 " twice; mend it", tokens[i].token);
    return QD_OK;
}

/* Runs of the weight's rows and of the adapter's, in turn. */
static qd_status splice_rows(qd_arena *arena, const token_row *tokens, const qd_tensor *rows,
                             qd_array *pieces, qd_tensor *weight) {
    qd_array old, trained;
    QD_TRY(qd_expr_values(arena, weight, &old));
    QD_TRY(qd_expr_values(arena, rows, &trained));
    QD_TRY(qd_expr_map(arena, &trained, (qd_map){.scale = 1}, old.dtype, &trained));
    size_t n_pieces = 0;
    for (uint64_t row = 0, i = 0, count; row < old.shape[0]; row += count) {
        uint64_t next = i < rows->shape[0] ? tokens[i].token : old.shape[0];
        if (row < next) {
            count = next - row;
            QD_TRY(qd_expr_slice(arena, &old, 0, row, count, &pieces[n_pieces++]));
            continue;
        }
        for (count = 1; i + count < rows->shape[0]; count++)
            if (tokens[i + count].token != row + count || tokens[i + count].row != tokens[i].row + count)
                break;
        QD_TRY(qd_expr_slice(arena, &trained, 0, tokens[i].row, count, &pieces[n_pieces++]));
        i += count;
    }
    QD_TRY(qd_expr_concat(arena, pieces, n_pieces, 0, &old));
    return qd_tensor_of_values(arena, weight, &old, weight);
}

/* Despite their name, trainable_tokens_delta are the rows themselves. */
qd_status qd_replace_token_rows(qd_merger *m, size_t index, const char *module, const qd_tensor *rows) {
    qd_tensor *weight = &m->edited.tensors.items[index];
    json_object *list = find_tokens(m, module);
    size_t n_tokens = qd_json_length(list);
    if (rows->n_dims != 2 || weight->n_dims != 2 || rows->shape[1] != weight->shape[1])
        return qd_refuse_shape(rows, weight);
    if (n_tokens == 0 || n_tokens != rows->shape[0])
        return qd_fail("tensor '%s': trainable_token_indices does not have a token for each of its rows; use "
                       "the config that was saved with it",
                       rows->name);
    token_row *tokens;
    qd_array *pieces;
    QD_NEW(&m->edited.arena, tokens, n_tokens);
    QD_NEW(&m->edited.arena, pieces, 2 * n_tokens + 1);
    QD_TRY(sort_tokens(list, weight->shape[0], tokens));
    QD_TRY_IN(splice_rows(&m->model->arena, tokens, rows, pieces, weight), "tensor '%s'", rows->name);
    return QD_OK;
}
