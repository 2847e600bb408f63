#include "write_keys.h"

#include "arithmetic.h"
#include "dcp_stacks.h"
#include "family.h"
#include "megatron.h"
#include "megatron_names.h"
#include "stop.h"

#include <inttypes.h>
#include <string.h>

#define LOCAL_EXPERTS "local_experts."

static const struct {
    const char *engines, *local;
    bool is_latent;
} norms[] = {
    {"pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight", false},
    {"mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight", true},
    {"linear_q_up_proj.layer_norm_weight", "q_layernorm.weight", true},
    {"linear_kv_up_proj.layer_norm_weight", "kv_layernorm.weight", true},
};

qd_status qd_add_local_norms(qd_model *model) {
    size_t n_tensors = model->tensors.count;
    bool is_latent = false;
    for (size_t i = 0; i < n_tensors; i++)
        is_latent |= qd_ends_with(model->tensors.items[i].name, ".linear_kv_up_proj.weight");
    for (size_t i = 0; i < n_tensors; i++) {
        for (size_t j = 0; j < QD_COUNT(norms); j++) {
            qd_tensor twin = model->tensors.items[i];
            if (norms[j].is_latent != is_latent || !twin.identity.is_known ||
                !qd_ends_with(twin.name, norms[j].engines))
                continue;
            int length = (int)(strlen(twin.name) - strlen(norms[j].engines));
            QD_TRY(qd_respell(model, &twin, "%.*s%s", length, twin.name, norms[j].local));
            twin.is_spare = true;
            model->n_elements += qd_tensor_elements(&twin);
            QD_APPEND(model->tensors, twin);
        }
    }
    return QD_OK;
}

qd_status qd_give_saved_keys(qd_model *model, const char *prefix, bool stacks_layers) {
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!t->identity.is_known) continue;
        qd_identity place = {0};
        size_t n_skipped = stacks_layers ? qd_match_pattern(QD_MEGATRON_LAYER, t->name, &place) : 0;
        const char *layers = n_skipped ? "decoder.layers." : "", *rest = t->name + n_skipped;
        const char *expert = strstr(rest, LOCAL_EXPERTS);
        if (expert)
            QD_NEED(t->alias = qd_arena_format(&model->arena, "%s%s%.*sexperts%s", prefix, layers,
                                               (int)(expert - rest), rest,
                                               strchr(expert + strlen(LOCAL_EXPERTS), '.')));
        else if (n_skipped)
            QD_NEED(t->alias = qd_arena_format(&model->arena, "%s%s%s", prefix, layers, rest));
        if (*prefix) QD_TRY(qd_respell(model, t, "%s%s", prefix, t->name));
    }
    return QD_OK;
}

static void add_numbers(qd_text *out, const uint64_t *numbers, size_t count) {
    for (size_t i = 0; i < count; i++) qd_text_format(out, "%c%" PRIu64, i ? '.' : '_', numbers[i]);
}

/* An object is named after its place in the stack and the stack's shape, as in shard_3.7_24.8. */
static void add_state(qd_text *names, const qd_tensor *tensor, const qd_stack *stack, const char *ending,
                      const char *replacement) {
    const char *key = qd_entry_name(tensor);
    if (!qd_ends_with(key, ending)) return;
    uint64_t place[QD_MAX_STACK_AXES] = {0}, one = 1;
    qd_place_in_stack(tensor, place);
    qd_text_format(names, "%.*s%s._extra_state/shard", (int)(strlen(key) - strlen(ending)), key, replacement);
    add_numbers(names, place, qd_max(stack->n_axes, 1));
    add_numbers(names, stack->n_axes ? stack->counts : &one, qd_max(stack->n_axes, 1));
    qd_text_add(names, "\n");
}

/* Every product has one. In Transformer Engine, so have the norms that are modules, and attention itself. */
qd_status qd_list_extra_states(qd_model *model, qd_text *names) {
    const char *const *stateless =
        QD_WORDS("*word_embeddings.weight", "*output_layer.weight", "*.router.weight");
    const qd_stack **stacks;
    QD_TRY(qd_find_stacks(model, &model->arena, &stacks));
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        QD_TRY(qd_check_stop());
        if (tensor->is_spare || qd_matches_any(tensor->name, stateless)) continue;
        add_state(names, tensor, stacks[i], ".weight", "");
        add_state(names, tensor, stacks[i], "linear_proj.weight", "core_attention");
    }
    return qd_text_status(names);
}
