#include "stages.h"

#include "arithmetic.h"
#include "tensor_parallel.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define STACK ".layers."

enum { MAX_CHUNK_DIGITS = 2 };

typedef struct {
    bool has_chunk;
    const char *path; /* after the chunk */
    const char *rest; /* after the layer's number; NULL outside a layer */
    size_t stack_length;
    uint64_t layer;
} name_parts;

int qd_chunk_of(const char *name) {
    if (!qd_starts_with(name, "model")) return -1;
    name += strlen("model");
    size_t n_digits = strspn(name, "0123456789");
    return n_digits > 0 && n_digits <= MAX_CHUNK_DIGITS && name[n_digits] == '.' ? (int)strtol(name, NULL, 10)
                                                                                 : -1;
}

/* Megatron shares out only the lists called `layers` among the stages. */
static bool counts_shared_layers(const char *path, qd_name_number number) {
    return number.is_between_dots && number.value != QD_HUGE_NUMBER &&
           (size_t)(number.start - path) >= strlen(STACK) &&
           qd_starts_with(number.start - strlen(STACK), STACK);
}

qd_name_number qd_layer_of(const char *name) {
    qd_name_number number = qd_next_number(name, NULL);
    while (number.start && !counts_shared_layers(name, number)) number = qd_next_number(name, number.end);
    return number;
}

static name_parts take_apart(const char *name) {
    name_parts parts = {.has_chunk = qd_chunk_of(name) >= 0, .path = name};
    if (parts.has_chunk) parts.path = strchr(name, '.');
    qd_name_number number = qd_layer_of(parts.path);
    if (!number.start) return parts;
    parts.stack_length = (size_t)(number.start - parts.path);
    parts.layer = number.value;
    parts.rest = number.end;
    return parts;
}

static size_t find_stack(const qd_stages *stages, name_parts parts) {
    size_t i = 0;
    while (i < stages->n_stacks && (stages->stacks[i].length != parts.stack_length ||
                                    memcmp(stages->stacks[i].name, parts.path, parts.stack_length) != 0))
        i++;
    return i;
}

qd_status qd_stages_see(qd_stages *stages, const char *name) {
    name_parts parts = take_apart(name);
    if (!parts.rest) return QD_OK;
    size_t i = find_stack(stages, parts);
    if (i == QD_MAX_LAYER_STACKS)
        return qd_fail("the model passes the limit of %d stacks of layers", QD_MAX_LAYER_STACKS);
    struct qd_layer_stack *stack = &stages->stacks[i];
    if (i == stages->n_stacks)
        *stack = (struct qd_layer_stack){.name = parts.path, .length = parts.stack_length};
    stages->n_stacks += i == stages->n_stacks;
    stack->first = stack->end ? qd_min(stack->first, parts.layer) : parts.layer;
    stack->end = qd_max(stack->end, parts.layer + 1);
    return QD_OK;
}

/* Some writers number the layers throughout, and then a stage starts where the last one ended. */
static uint64_t shift_of(const struct qd_layer_stack *stack) {
    return stack->first == 0 ? stack->n_earlier : 0;
}

qd_status qd_stages_rename(const qd_stages *stages, const char *name, qd_text *unsplit) {
    name_parts parts = take_apart(name);
    size_t i = parts.rest ? find_stack(stages, parts) : stages->n_stacks;
    unsplit->length = 0;
    qd_text_add(unsplit, parts.has_chunk ? "model" : "");
    if (i == stages->n_stacks)
        qd_text_add(unsplit, parts.path);
    else
        qd_text_format(unsplit, "%.*s%" PRIu64 "%s", (int)parts.stack_length, parts.path,
                       parts.layer + shift_of(&stages->stacks[i]), parts.rest);
    return qd_text_status(unsplit);
}

qd_status qd_stages_end_stage(qd_stages *stages) {
    for (struct qd_layer_stack *stack = stages->stacks; stack < stages->stacks + stages->n_stacks; stack++) {
        if (stack->end == 0) continue;
        if (stack->n_stages++ > 0 && stack->first != 0 && stack->first != stack->n_earlier)
            return qd_fail("its '%.*s' start at %" PRIu64 ", after %" PRIu64
                           " layers in earlier stages, so their order is in doubt",
                           (int)stack->length - 1, stack->name, stack->first, stack->n_earlier);
        stack->n_earlier = stack->end + shift_of(stack);
        stack->first = stack->end = 0;
    }
    return QD_OK;
}

qd_status qd_stages_check(const qd_stages *stages, const qd_model_config *config) {
    for (size_t i = 0; i < stages->n_stacks; i++) {
        const struct qd_layer_stack *stack = &stages->stacks[i];
        const char *key =
            memmem(stack->name, stack->length, "mtp.", strlen("mtp.")) ? "mtp_num_layers" : "num_layers";
        uint64_t n_layers = qd_config_count(config, qd_config_section_of(stack->name), key);
        if (stack->n_stages > 1 && n_layers && n_layers != stack->n_earlier)
            return qd_fail("the stages hold %" PRIu64 " of '%.*s', but %s in %s is %" PRIu64,
                           stack->n_earlier, (int)stack->length - 1, stack->name, key, config->label,
                           n_layers);
    }
    return QD_OK;
}
