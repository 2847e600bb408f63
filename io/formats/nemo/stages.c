#include "stages.h"

#include "arithmetic.h"
#include "split_rules.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CHUNK_DIGITS = 2, MAX_LAYER_DIGITS = 9 };

typedef struct {
    bool has_chunk;
    const char *path; /* after the chunk */
    const char *rest; /* after the layer's number; NULL outside a layer */
    size_t stack_length;
    uint64_t layer;
} name_parts;

static size_t number_length(const char *text, size_t max_digits) {
    size_t n_digits = strspn(text, "0123456789");
    return n_digits <= max_digits && text[n_digits] == '.' ? n_digits : 0;
}

int qd_chunk_of(const char *name) {
    if (!qd_starts_with(name, "model")) return -1;
    name += strlen("model");
    return number_length(name, MAX_CHUNK_DIGITS) ? (int)strtol(name, NULL, 10) : -1;
}

static name_parts take_apart(const char *name) {
    name_parts parts = {qd_chunk_of(name) >= 0, name};
    if (parts.has_chunk) parts.path = strchr(name, '.');
    for (const char *at = parts.path; !parts.rest && (at = strstr(at, ".layers."));) {
        at += strlen(".layers.");
        size_t n_digits = number_length(at, MAX_LAYER_DIGITS);
        if (n_digits == 0) continue;
        parts.stack_length = (size_t)(at - parts.path);
        parts.layer = strtoull(at, NULL, 10);
        parts.rest = at + n_digits;
    }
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
    if (i == stages->n_stacks) *stack = (struct qd_layer_stack){parts.path, parts.stack_length};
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
        uint64_t n_layers = qd_config_count(config, qd_config_section_of(stack->name), "num_layers");
        if (stack->n_stages > 1 && n_layers && n_layers != stack->n_earlier)
            return qd_fail("the stages hold %" PRIu64 " of '%.*s', but num_layers in %s is %" PRIu64,
                           stack->n_earlier, (int)stack->length - 1, stack->name, config->label, n_layers);
    }
    return QD_OK;
}
