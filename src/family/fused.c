#include "fused.h"

#include "arithmetic.h"
#include "tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define OTHER_SHAPE "its shape is not that of these experts; use the config that was saved with these weights"
#define EXPERTS ".experts."
#define EXPERT_FIELD "{E}."
#define FUSED_BLOCK ".mlp."

static const struct {
    const char *name;
    qd_role roles[2]; /* of equal runs of an expert's outputs */
    uint64_t n_roles;
} layouts[QD_N_FUSIONS] = {
    [QD_FUSED_GATE_AND_UP] = {.name = "gate_up_proj",
                              .roles = {QD_ROLE_EXPERT_GATE, QD_ROLE_EXPERT_UP},
                              .n_roles = 2},
    [QD_FUSED_DOWN] = {.name = "down_proj", .roles = {QD_ROLE_EXPERT_DOWN}, .n_roles = 1},
};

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

static const qd_tensor *find_stack(const qd_names *names, const char *name, int prefix_length,
                                   qd_fusion fusion) {
    char wanted[QD_MAX_NAME_BYTES + 32];
    snprintf(wanted, sizeof wanted, "%.*s%s", prefix_length, name, layouts[fusion].name);
    const qd_tensor *tensor = qd_names_find(names, wanted);
    return tensor && tensor->n_dims == 3 && qd_tensor_elements(tensor) > 0 ? tensor : NULL;
}

qd_fusion qd_find_fusion(const qd_names *names, const qd_tensor *tensor, bool is_transposed) {
    static const char *const endings[] = {"", "_scale", "_scale_inv", NULL};
    const char *rest = strstr(tensor->name, EXPERTS);
    if (!rest || tensor->n_dims != 3) return QD_NOT_FUSED;
    rest += strlen(EXPERTS);
    const qd_tensor *up = find_stack(names, tensor->name, (int)(rest - tensor->name), QD_FUSED_GATE_AND_UP);
    const qd_tensor *down = find_stack(names, tensor->name, (int)(rest - tensor->name), QD_FUSED_DOWN);
    size_t outputs = is_transposed ? 2 : 1, inputs = is_transposed ? 1 : 2;
    if (!up || !down || up->shape[outputs] != 2 * down->shape[inputs] ||
        up->shape[inputs] != down->shape[outputs])
        return QD_NOT_FUSED;
    for (qd_fusion fusion = QD_NOT_FUSED + 1; fusion < QD_N_FUSIONS; fusion++)
        if (qd_starts_with(rest, layouts[fusion].name) &&
            qd_matches_any(rest + strlen(layouts[fusion].name), endings))
            return fusion;
    return QD_NOT_FUSED;
}

static qd_status split(const qd_dialect *dialect, qd_tensor stack, qd_fusion fusion, bool is_transposed,
                       qd_model *model) {
    const char *rest = strstr(stack.name, EXPERTS) + strlen(EXPERTS);
    uint64_t n_roles = layouts[fusion].n_roles;
    if (stack.shape[0] > (QD_MAX_TENSORS - model->tensors.count) / n_roles)
        return qd_fail("its experts pass the limit of %d tensors; convert it in parts", QD_MAX_TENSORS);
    for (uint64_t i = 0; i < stack.shape[0] * n_roles; i++) {
        qd_tensor matrix;
        QD_TRY(is_transposed ? cut_transposed(model, &stack, i, n_roles, &matrix)
                             : qd_cut_matrix(&model->arena, &stack, i, n_roles, &matrix));
        const char *pattern = qd_own_row_for(dialect, layouts[fusion].roles[i % n_roles])->pattern;
        const char *module = strstr(pattern, EXPERT_FIELD) + strlen(EXPERT_FIELD);
        QD_NEED(matrix.name =
                    qd_arena_format(&model->arena, "%.*s%" PRIu64 ".%s.weight%s", (int)(rest - stack.name),
                                    stack.name, i / n_roles, module, rest + strlen(layouts[fusion].name)));
        matrix.identity = (qd_identity){0};
        QD_APPEND(model->tensors, matrix);
    }
    return QD_OK;
}

/* The block that holds the router and the experts may have another name on disk. */
static qd_status rename_blocks(const qd_dialect *dialect, qd_model *model) {
    const char *block = strchr(qd_own_row_for(dialect, QD_ROLE_ROUTER)->pattern, '}') + 1;
    if (qd_starts_with(block, FUSED_BLOCK)) return QD_OK;
    int length = (int)(strrchr(block, '.') + 1 - block);
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        const char *name = t->name, *at = strstr(name, FUSED_BLOCK);
        if (at)
            QD_NEED(t->name = qd_arena_format(&model->arena, "%.*s%.*s%s", (int)(at - name), name, length,
                                              block, at + strlen(FUSED_BLOCK)));
    }
    return QD_OK;
}

qd_status qd_unfuse(const qd_dialect *dialect, const qd_fusion *fusions, bool is_transposed,
                    qd_model *model) {
    size_t n_before = model->tensors.count;
    for (size_t i = 0; i < n_before; i++)
        if (fusions[i] != QD_NOT_FUSED)
            QD_TRY_IN(split(dialect, model->tensors.items[i], fusions[i], is_transposed, model),
                      "tensor '%s'", model->tensors.items[i].name);
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t i = 0; i < n_before; i++) is_replaced[i] = fusions[i] != QD_NOT_FUSED;
    QD_TRY(qd_model_replace(model, is_replaced));
    QD_TRY(rename_blocks(dialect, model));
    return qd_names_check_unique(model);
}
