#include "compressed_experts.h"

#include "arithmetic.h"
#include "compressed.h"
#include "dictionary.h"
#include "names.h"
#include "stop.h"
#include "tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK_IN_MEMORY ".mlp."

/* How the names of a layer's two stacks end. */
static const struct {
    const char *up, *down;
    uint64_t n_matrices; /* that `up` has for each expert */
} spellings[] = {
    {.up = "experts.gate_up_proj", .down = "experts.down_proj", .n_matrices = 2},
    {.up = "input_linear.weight", .down = "output_linear.weight", .n_matrices = 2},
    {.up = "experts.up_proj", .down = "experts.down_proj", .n_matrices = 1},
};

typedef struct {
    size_t up, down; /* among the model's tensors */
    int n_common;    /* bytes that their names start with */
    bool is_gated, is_transposed;
} stack_pair;

typedef struct {
    qd_model *model;
    const qd_expert_layout *layout;
    qd_names names;
    QD_LIST(stack_pair) pairs;
    qd_dictionary blocks; /* the pairs' common starts */
} splitter;

static bool is_stack(const qd_tensor *tensor) {
    return tensor && tensor->n_dims == 3 && qd_tensor_elements(tensor) > 0;
}

static bool shapes_fit(const qd_tensor *up, const qd_tensor *down, uint64_t n_matrices, bool is_transposed) {
    size_t outputs = is_transposed ? 2 : 1, inputs = is_transposed ? 1 : 2;
    return up->shape[0] == down->shape[0] && up->shape[outputs] == n_matrices * down->shape[inputs] &&
           up->shape[inputs] == down->shape[outputs];
}

static qd_status find_pair(splitter *s, const qd_tensor *up) {
    const qd_tensor *tensors = s->model->tensors.items;
    for (size_t i = 0; is_stack(up) && i < QD_COUNT(spellings); i++) {
        if (!qd_ends_with(up->name, spellings[i].up)) continue;
        int n_common = (int)(strlen(up->name) - strlen(spellings[i].up));
        char name[QD_MAX_NAME_BYTES + 32];
        snprintf(name, sizeof name, "%.*s%s", n_common, up->name, spellings[i].down);
        const qd_tensor *down = qd_names_find(&s->names, name);
        if (!is_stack(down)) continue;
        bool is_transposed = !shapes_fit(up, down, spellings[i].n_matrices, false);
        if (is_transposed &&
            !(s->layout->may_be_transposed && shapes_fit(up, down, spellings[i].n_matrices, true)))
            continue;
        QD_APPEND(s->pairs, (stack_pair){.up = (size_t)(up - tensors),
                                         .down = (size_t)(down - tensors),
                                         .n_common = n_common,
                                         .is_gated = spellings[i].n_matrices == 2 && s->layout->gate,
                                         .is_transposed = is_transposed});
        name[n_common] = '\0';
        uint64_t unused;
        if (!qd_dictionary_find(&s->blocks, name, &unused)) QD_TRY(qd_dictionary_add(&s->blocks, name, 0));
    }
    return QD_OK;
}

/* Cuts each expert's outputs into equal runs, one for each module. */
static qd_status split(qd_model *model, stack_pair pair, size_t index, const char *const *modules,
                       uint64_t n_modules) {
    qd_tensor stack = model->tensors.items[index];
    if (stack.shape[0] > (QD_MAX_TENSORS - model->tensors.count) / n_modules)
        return qd_fail("its experts pass the limit of %d tensors; convert it in parts", QD_MAX_TENSORS);
    QD_TRY(qd_check_stop());
    if (pair.is_transposed) QD_TRY(qd_tensor_transpose(&model->arena, &stack, &stack));
    uint64_t shape[] = {stack.shape[1] / n_modules, stack.shape[2]};
    for (uint64_t i = 0; i < stack.shape[0] * n_modules; i++) {
        qd_tensor matrix;
        qd_view rows = qd_run_view(i * shape[0], shape[0]);
        QD_TRY(qd_tensor_pick_rows(&model->arena, &stack, &rows, shape, QD_COUNT(shape), &matrix));
        QD_NEED(matrix.name =
                    qd_arena_format(&model->arena, "%.*sexperts.%" PRIu64 ".%s" QD_WEIGHT, pair.n_common,
                                    stack.name, i / n_modules, modules[i % n_modules]));
        matrix.identity = (qd_identity){0};
        QD_APPEND(model->tensors, matrix);
    }
    return QD_OK;
}

static qd_status split_pair(const splitter *s, stack_pair pair) {
    qd_model *model = s->model;
    const char *inward[] = {s->layout->gate, s->layout->up};
    QD_TRY_IN(split(model, pair, pair.up, inward + !pair.is_gated, 1 + pair.is_gated), "tensor '%s'",
              model->tensors.items[pair.up].name);
    QD_TRY_IN(split(model, pair, pair.down, &s->layout->down, 1), "tensor '%s'",
              model->tensors.items[pair.down].name);
    return QD_OK;
}

/* The router and the shared experts move with the routed ones. A dense layer's `mlp` stays. */
static qd_status rename_block(const splitter *s, qd_tensor *tensor) {
    const char *name = tensor->name, *at = strstr(name, BLOCK_IN_MEMORY);
    if (!at) return QD_OK;
    const char *rest = at + strlen(BLOCK_IN_MEMORY);
    char block[QD_MAX_NAME_BYTES + 32];
    uint64_t unused;
    snprintf(block, sizeof block, "%.*s", (int)(rest - name), name);
    if (!qd_dictionary_find(&s->blocks, block, &unused)) return QD_OK;
    QD_NEED(tensor->name = qd_arena_format(&s->model->arena, "%.*s.%s.%s", (int)(at - name), name,
                                           s->layout->block, rest));
    return QD_OK;
}

static qd_status split_stacks(splitter *s) {
    qd_model *model = s->model;
    QD_TRY(qd_names_index(model, &s->names));
    for (size_t i = 0; i < model->tensors.count; i++) QD_TRY(find_pair(s, &model->tensors.items[i]));
    if (s->pairs.count == 0) return QD_OK;
    for (size_t i = 0; i < s->pairs.count; i++) QD_TRY(split_pair(s, s->pairs.items[i]));
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t i = 0; i < s->pairs.count; i++)
        is_replaced[s->pairs.items[i].up] = is_replaced[s->pairs.items[i].down] = true;
    QD_TRY(qd_model_replace(model, is_replaced));
    for (size_t i = 0; s->layout->block && i < model->tensors.count; i++)
        QD_TRY(rename_block(s, &model->tensors.items[i]));
    return qd_names_check_unique(model);
}

qd_status qd_split_expert_stacks(qd_model *model, const qd_expert_layout *layout) {
    splitter s = {.model = model, .layout = layout};
    qd_status status = split_stacks(&s);
    qd_names_free(&s.names);
    qd_dictionary_free(&s.blocks);
    free(s.pairs.items);
    return status;
}

bool qd_has_single_experts(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_expert_number(model->tensors.items[i].name).start) return true;
    return false;
}
