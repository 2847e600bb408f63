#include "experts.h"

#include "tensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 6 };

static qd_expert_digits number_at(const char *start, char follower) {
    size_t n_digits = strspn(start, "0123456789");
    if (n_digits == 0 || n_digits > MAX_DIGITS || start[n_digits] != follower) return (qd_expert_digits){0};
    return (qd_expert_digits){.start = start, .end = start + n_digits, .value = strtoull(start, NULL, 10)};
}

qd_expert_digits qd_expert_of(const char *name) {
    const char *module = strstr(name, QD_SEQUENTIAL_EXPERTS);
    if (module) return number_at(module + strlen(QD_SEQUENTIAL_EXPERTS), '.');
    if (!strstr(name, QD_GROUPED_EXPERTS)) return (qd_expert_digits){0};
    const char *leaf = strrchr(name, '.');
    return number_at(leaf + strcspn(leaf, "0123456789"), '\0');
}

qd_status qd_renumber_expert(qd_text *name, uint64_t number) {
    qd_expert_digits old = qd_expert_of(name->data);
    qd_text renumbered = {0};
    qd_text_format(&renumbered, "%.*s%" PRIu64 "%s", (int)(old.start - name->data), name->data, number,
                   old.end);
    qd_text_free(name);
    *name = renumbered;
    return qd_text_status(name);
}

bool qd_is_legacy_buffer(const char *name) {
    return qd_ends_with(name, ".experts.weight1") || qd_ends_with(name, ".experts.weight2");
}

qd_status qd_add_renamed(qd_model *model, const char *name, const qd_tensor *tensor) {
    qd_tensor *added, renamed = *tensor;
    QD_TRY(qd_model_add_tensor(model, name, tensor->dtype, tensor->shape, tensor->n_dims, &added));
    renamed.name = added->name;
    renamed.tied_to = QD_UNTIED;
    renamed.alias = renamed.former_name = NULL;
    renamed.identity = added->identity;
    *added = renamed;
    return QD_OK;
}

/* Whatever its shape says, a buffer is read as [experts, inputs, outputs]. */
qd_status qd_add_legacy_experts(qd_model *model, const qd_tensor *buffer, uint64_t n_experts,
                                uint64_t hidden) {
    bool is_first = qd_ends_with(buffer->name, "1");
    if (buffer->n_dims != 2 || hidden == 0 || buffer->shape[!is_first] != hidden || n_experts == 0 ||
        buffer->shape[is_first] == 0 || buffer->shape[is_first] % n_experts)
        return qd_fail("its shape does not follow from hidden_size and %" PRIu64 " experts for each rank",
                       n_experts);
    uint64_t width = buffer->shape[is_first] / n_experts;
    uint64_t shape[] = {is_first ? width : hidden, is_first ? hidden : width};
    qd_array all, values;
    QD_TRY(qd_expr_values(&model->arena, buffer, &all));
    for (uint64_t i = 0; i < n_experts; i++) {
        qd_view view = {.offset = i * width * hidden,
                        .n_axes = 2,
                        .counts = {shape[0], shape[1]},
                        .strides = {1, shape[0]}};
        qd_array form = {.dtype = all.dtype, .n_dims = 2, .shape = shape};
        qd_tensor expert;
        QD_TRY(qd_expr_view(&model->arena, &all, &view, form, &values));
        QD_TRY(qd_tensor_of_values(&model->arena, buffer, &values, &expert));
        const char *name = qd_arena_format(&model->arena, "%.*slinear_fc%d.weight%" PRIu64,
                                           (int)(strlen(buffer->name) - strlen("weight1")), buffer->name,
                                           is_first ? 1 : 2, i);
        QD_NEED(name);
        QD_TRY(qd_add_renamed(model, name, &expert));
    }
    return QD_OK;
}
