#include "dcp_stacks.h"

#include <stdlib.h>
#include <string.h>

static bool is_among_layers(const qd_tensor *tensor) {
    return tensor->alias && qd_is_stacked(tensor->alias, tensor->n_dims + 1);
}

void qd_place_in_stack(const qd_tensor *tensor, uint64_t *place) {
    if (is_among_layers(tensor)) *place++ = tensor->identity.layer;
    if (qd_is_in_stack(tensor)) *place = tensor->identity.expert;
}

static int compare_members(const void *left, const void *right) {
    const qd_tensor *a = *(qd_tensor *const *)left, *b = *(qd_tensor *const *)right;
    int order = strcmp(qd_entry_name(a), qd_entry_name(b));
    return order ? order : qd_compare_identities(a->identity, b->identity);
}

static qd_status check_members(qd_stack *stack) {
    const qd_tensor *first = stack->members[0];
    stack->n_axes = (size_t)is_among_layers(first) + qd_is_in_stack(first);
    for (size_t i = 0; i < stack->n_members; i++) {
        const qd_tensor *member = stack->members[i];
        if (member->parts->dtype != first->parts->dtype)
            return qd_fail_usage("'%s' and '%s' are stored as one tensor, so they cannot be %s and %s; give "
                                 "every layer and expert the same --rule",
                                 first->name, member->name, qd_dtype_name(first->parts->dtype),
                                 qd_dtype_name(member->parts->dtype));
        if (member->n_dims != first->n_dims ||
            memcmp(member->shape, first->shape, first->n_dims * sizeof *first->shape) != 0)
            return qd_fail("'%s' and '%s' are stored as one tensor, and their shapes differ", first->name,
                           member->name);
        uint64_t place[QD_MAX_STACK_AXES] = {0};
        qd_place_in_stack(member, place);
        for (size_t axis = 0; axis < stack->n_axes; axis++)
            if (place[axis] >= stack->counts[axis]) stack->counts[axis] = place[axis] + 1;
    }
    if (qd_shape_elements(stack->counts, stack->n_axes) == stack->n_members) return QD_OK;
    return qd_fail("tensor '%s': some of its layers or experts are missing; give the whole model",
                   qd_entry_name(first));
}

qd_status qd_find_stacks(qd_model *model, qd_arena *arena, const qd_stack ***stacks) {
    size_t count = model->tensors.count;
    qd_tensor **sorted;
    QD_NEW(arena, sorted, count);
    QD_NEW(arena, *stacks, count);
    for (size_t i = 0; i < count; i++) sorted[i] = &model->tensors.items[i];
    if (count) qsort(sorted, count, sizeof *sorted, compare_members);
    for (size_t next = 0; next < count;) {
        qd_stack *stack;
        QD_NEW(arena, stack, 1);
        stack->members = sorted + next;
        for (; next < count && strcmp(qd_entry_name(sorted[next]), qd_entry_name(*stack->members)) == 0;
             next++) {
            (*stacks)[sorted[next] - model->tensors.items] = stack;
            stack->n_members++;
        }
        QD_TRY(check_members(stack));
    }
    return QD_OK;
}
