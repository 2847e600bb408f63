#include "experts.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "json_text.h"
#include "names.h"
#include "scale_tensors.h"
#include "tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define OTHER_SHAPE "its shape is not that of these experts; use the config that was saved with these weights"
#define EXPERTS ".experts."

typedef struct {
    const char *name, *pieces[2], *mixtral_pieces[2];
    uint64_t n_pieces;
} fusion;

static const fusion fusions[] = {{"gate_up_proj", {"gate_proj", "up_proj"}, {"w1", "w3"}, 2},
                                 {"down_proj", {"down_proj"}, {"w2"}, 1}};

qd_status qd_cut_matrix(qd_arena *arena, const qd_tensor *stack, uint64_t index, uint64_t n_pieces,
                        qd_tensor *matrix) {
    if (stack->n_dims != 3 || index >= stack->shape[0] * n_pieces || stack->shape[1] % n_pieces != 0)
        return qd_fail(OTHER_SHAPE);
    uint64_t shape[] = {stack->shape[1] / n_pieces, stack->shape[2]};
    qd_view rows = qd_run_view(index * shape[0], shape[0]);
    return qd_tensor_pick_rows(arena, stack, &rows, shape, QD_COUNT(shape), matrix);
}

/* As qd_cut_matrix, of the stack with its last two axes swapped. */
static qd_status cut_transposed(qd_model *model, const qd_tensor *stack, uint64_t index, uint64_t n_pieces,
                                qd_tensor *matrix) {
    uint64_t n_inputs = stack->shape[1], n_outputs = stack->shape[2];
    if (n_outputs % n_pieces != 0) return qd_fail(OTHER_SHAPE);
    uint64_t shape[] = {n_outputs / n_pieces, n_inputs};
    qd_view view = {.offset = index / n_pieces * n_inputs * n_outputs + index % n_pieces * shape[0],
                    .n_axes = 2,
                    .counts = {shape[0], shape[1]},
                    .strides = {1, n_outputs}};
    qd_array values;
    QD_TRY(qd_expr_values(&model->arena, stack, &values));
    QD_TRY(qd_expr_view(&model->arena, &values, &view,
                        (qd_array){.dtype = values.dtype, .n_dims = 2, .shape = shape}, &values));
    return qd_tensor_of_values(&model->arena, stack, &values, matrix);
}

static const qd_tensor *find_fused(const qd_names *names, const char *name, int prefix_length,
                                   const fusion *f) {
    char wanted[QD_MAX_NAME_BYTES + 32];
    snprintf(wanted, sizeof wanted, "%.*s%s", prefix_length, name, f->name);
    const qd_tensor *tensor = qd_names_find(names, wanted);
    return tensor && tensor->n_dims == 3 && qd_tensor_elements(tensor) > 0 ? tensor : NULL;
}

/* NULL unless the tensor is to be split. */
static const fusion *find_fusion(const qd_names *names, const qd_tensor *tensor, bool is_transposed) {
    const char *rest = strstr(tensor->name, EXPERTS);
    if (!rest || tensor->n_dims != 3) return NULL;
    rest += strlen(EXPERTS);
    const qd_tensor *up = find_fused(names, tensor->name, (int)(rest - tensor->name), &fusions[0]);
    const qd_tensor *down = find_fused(names, tensor->name, (int)(rest - tensor->name), &fusions[1]);
    size_t outputs = is_transposed ? 2 : 1, inputs = is_transposed ? 1 : 2;
    if (!up || !down || up->shape[outputs] != 2 * down->shape[inputs] ||
        up->shape[inputs] != down->shape[outputs])
        return NULL;
    for (const fusion *f = fusions; f < fusions + QD_COUNT(fusions); f++)
        if (qd_starts_with(rest, f->name) &&
            qd_matches_any(rest + strlen(f->name), (const char *const[]){"", "_scale", "_scale_inv", NULL}))
            return f;
    return NULL;
}

static qd_status split(qd_model *model, qd_tensor stack, const fusion *f, bool is_mixtral,
                       bool is_transposed) {
    const char *rest = strstr(stack.name, EXPERTS) + strlen(EXPERTS);
    if (stack.shape[0] > (QD_MAX_TENSORS - model->tensors.count) / f->n_pieces)
        return qd_fail("its experts pass the limit of %d tensors; convert it in parts", QD_MAX_TENSORS);
    for (uint64_t i = 0; i < stack.shape[0] * f->n_pieces; i++) {
        qd_tensor matrix;
        QD_TRY(is_transposed ? cut_transposed(model, &stack, i, f->n_pieces, &matrix)
                             : qd_cut_matrix(&model->arena, &stack, i, f->n_pieces, &matrix));
        QD_NEED(matrix.name = qd_arena_format(&model->arena, "%.*s%" PRIu64 ".%s.weight%s",
                                              (int)(rest - stack.name), stack.name, i / f->n_pieces,
                                              (is_mixtral ? f->mixtral_pieces : f->pieces)[i % f->n_pieces],
                                              rest + strlen(f->name)));
        QD_APPEND(model->tensors, matrix);
    }
    return QD_OK;
}

static qd_status rename_mixtral_blocks(qd_model *model) {
    for (qd_tensor *tensor = model->tensors.items; tensor < model->tensors.items + model->tensors.count;
         tensor++) {
        const char *name = tensor->name, *block = strstr(name, ".mlp.");
        if (block)
            QD_NEED(tensor->name = qd_arena_format(&model->arena, "%.*s.block_sparse_moe%s",
                                                   (int)(block - name), name, block + strlen(".mlp")));
    }
    return QD_OK;
}

static qd_status split_all(qd_model *model, const fusion *const *found, bool is_transposed) {
    size_t n_before = model->tensors.count;
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    const char *type = qd_json_get_string(config, "model_type");
    bool is_mixtral = type && strcmp(type, "mixtral") == 0, *is_replaced;
    json_object_put(config);
    for (size_t i = 0; i < n_before; i++)
        if (found[i])
            QD_TRY_IN(split(model, model->tensors.items[i], found[i], is_mixtral, is_transposed),
                      "tensor '%s'", model->tensors.items[i].name);
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t i = 0; i < n_before; i++) is_replaced[i] = found[i] != NULL;
    QD_TRY(qd_model_replace(model, is_replaced));
    if (is_mixtral) QD_TRY(rename_mixtral_blocks(model));
    return qd_names_check_unique(model);
}

/* Codes and scales are cut apart, which is right only where no scale serves both the gate and the rest. */
static qd_status check_scales(const qd_model *model, const qd_names *names, const qd_tensor *stack,
                              bool is_transposed) {
    const qd_tensor *scales = qd_find_scales(names, stack);
    size_t axis = is_transposed ? 2 : 1;
    uint64_t block = is_transposed ? qd_scale_block_of(model).n_cols : qd_scale_block_of(model).n_rows;
    if (!scales || (scales->n_dims == 3 &&
                    (scales->shape[axis] == stack->shape[axis] || stack->shape[axis] / 2 % block == 0)))
        return QD_OK;
    return qd_fail(
        "tensor '%s': its scales '%s' cannot be split between its gate and up projections; convert it "
        "with --to hf --scheme bf16 first",
        stack->name, scales->name);
}

static qd_status split_experts(qd_model *model, bool is_transposed) {
    size_t n_before = model->tensors.count;
    const fusion **found;
    QD_NEW(&model->arena, found, n_before);
    qd_names names = {0};
    qd_status status = qd_names_index(model, &names);
    for (size_t i = 0; status == QD_OK && i < n_before; i++) {
        found[i] = find_fusion(&names, &model->tensors.items[i], is_transposed);
        if (found[i] && found[i]->n_pieces > 1)
            status = check_scales(model, &names, &model->tensors.items[i], is_transposed);
    }
    qd_names_free(&names);
    QD_TRY(status);
    for (size_t i = 0; i < n_before; i++)
        if (found[i]) return split_all(model, found, is_transposed);
    return QD_OK;
}

qd_status qd_split_fused_experts(qd_model *model) {
    return split_experts(model, false);
}

qd_status qd_split_transposed_experts(qd_model *model) {
    return split_experts(model, true);
}
