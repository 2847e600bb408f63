#include "factors.h"

#include "arithmetic.h"
#include "fp4.h"
#include "names.h"
#include "tensors.h"

#include <math.h>
#include <string.h>

#define WEIGHT "weight"

enum { ATTENTION = 1, FFN = 2, EXPERTS = 4, SHARED = 8, RECURRENT = 16 };

static const struct {
    unsigned kind;
    const char *globs[5];
} modules[] = {
    {ATTENTION, {"*.attn_[qkv].weight", "*.attn_qkv.weight", "*.attn_output.weight", "output.weight"}},
    {FFN, {"*.ffn_gate.weight", "*.ffn_up.weight", "*.ffn_down.weight"}},
    {EXPERTS, {"*.ffn_gate_exps.weight", "*.ffn_up_exps.weight", "*.ffn_down_exps.weight"}},
    {SHARED, {"*.ffn_gate_shexp.weight", "*.ffn_up_shexp.weight", "*.ffn_down_shexp.weight"}},
    {RECURRENT, {"*.attn_gate.weight", "*.ssm_in.weight", "*.ssm_out.weight"}},
};

/* llama.cpp loads the tensor for any architecture. Build 9222 then ignores it but for these. */
static const struct {
    unsigned kinds;
    const char *names[24];
} architectures[] = {
    {ATTENTION | FFN | EXPERTS, {"llama", "qwen3", "qwen3moe"}},
    {ATTENTION | FFN, {"gemma4"}},
    {ATTENTION | FFN | EXPERTS | SHARED | RECURRENT, {"qwen35", "qwen35moe", "nemotron_h", "nemotron_h_moe"}},
    {ATTENTION,
     {"qwen2", "qwen2moe", "qwen2vl", "qwen3vl", "qwen3vlmoe", "gemma", "gemma2", "gemma3", "phi3", "granite",
      "granitemoe", "cohere2", "smollm3", "glm4", "glm4moe", "starcoder2", "mistral3", "gpt-oss"}},
};

static unsigned kind_of(const char *name) {
    for (size_t i = 0; i < QD_COUNT(modules); i++)
        if (qd_matches_any(name, modules[i].globs)) return modules[i].kind;
    return 0;
}

/* Outside attention, that build would scale a bias as well. */
static unsigned applied_kinds(const qd_model *model, const char *architecture) {
    static const char *const biases[] = {"*.ffn_gate.bias", "*.ffn_up.bias", "*.ffn_down.bias",
                                         "*_exps.bias",     "*_shexp.bias",  NULL};
    unsigned kinds = 0;
    for (size_t i = 0; i < QD_COUNT(architectures); i++)
        if (qd_matches_any(architecture, architectures[i].names)) kinds = architectures[i].kinds;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->alias && qd_ends_with(t->alias, ".bias") && qd_matches_any(t->alias, biases))
            kinds &= ~(unsigned)(FFN | EXPERTS | SHARED);
    return kinds;
}

/* A dialect may have joined the rows of weights that have different factors. */
static bool has_one_origin(const qd_array *array) {
    return array->expr ? array->expr->n_inputs == 1 && has_one_origin(array->expr->inputs)
                       : array->n_boxes <= 1;
}

static const char *name_beside(qd_arena *arena, const char *weight) {
    size_t length = strlen(weight) - (qd_ends_with(weight, WEIGHT) ? strlen(WEIGHT) : 0);
    return qd_arena_format(arena, "%.*sscale", (int)length, weight);
}

/* One value for each matrix, and a bare one for an expert, which the file stacks with the others. */
static qd_status add_factor_tensor(qd_model *model, size_t index) {
    const qd_tensor *weight = &model->tensors.items[index];
    uint64_t n_matrices = qd_shape_elements(weight->shape, weight->n_dims - 2);
    qd_view firsts = {.n_axes = 1, .counts = {n_matrices}, .strides = {weight->shape[weight->n_dims - 2]}};
    qd_array values = {.dtype = QD_F32, .n_dims = !qd_is_in_stack(weight), .shape = &n_matrices};
    QD_TRY(qd_expr_view(&model->arena, &weight->parts[weight->n_parts - 1], &firsts, values, &values));
    qd_tensor factor = {.dtype = QD_F32,
                        .n_dims = values.n_dims,
                        .shape = values.shape,
                        .view = {1, n_matrices},
                        .scheme = &qd_spec_none,
                        .n_parts = 1,
                        .mean_row_error = NAN,
                        .tied_to = QD_UNTIED,
                        .identity = weight->identity,
                        .is_spare = true};
    factor.identity.parameter = QD_PARAMETER_SCALE;
    QD_NEED(factor.parts = qd_arena_copy(&model->arena, &values, sizeof values));
    QD_NEED(factor.name = name_beside(&model->arena, weight->name));
    if (weight->alias) QD_NEED(factor.alias = name_beside(&model->arena, weight->alias));
    model->tensors.items[index].factor_tensor = (uint32_t)model->tensors.count;
    model->n_elements += n_matrices;
    QD_APPEND(model->tensors, factor);
    return QD_OK;
}

static bool has_factor(const qd_tensor *tensor) {
    return qd_without_factors(tensor->scheme) && qd_tensor_elements(tensor) > 0;
}

qd_status qd_add_factor_tensors(qd_model *model, const char *architecture) {
    unsigned kinds = architecture ? applied_kinds(model, architecture) : 0;
    for (size_t i = 0, n_weights = model->tensors.count; i < n_weights; i++) {
        const qd_tensor *weight = &model->tensors.items[i];
        if (!has_factor(weight)) continue;
        bool is_applied = weight->alias && kind_of(weight->alias) & kinds &&
                          has_one_origin(&weight->parts[weight->n_parts - 1]);
        if (is_applied || !architecture) QD_TRY(add_factor_tensor(model, i));
    }
    return QD_OK;
}

qd_tensor qd_without_its_factor(const qd_tensor *weight) {
    qd_tensor bare = *weight;
    bare.scheme = qd_without_factors(weight->scheme);
    bare.n_parts--;
    return bare;
}

qd_status qd_choose_factor_tensors(const qd_proposal *proposal) {
    qd_mention decoded = {0};
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *weight = &proposal->source->tensors.items[i];
        qd_choice *choice = &proposal->choices[i];
        if (!weight->factor_tensor) {
            if (choice->is_kept && has_factor(weight) && !choice->has_rule)
                qd_mention_add(&decoded, choice->name);
            continue;
        }
        proposal->choices[weight->factor_tensor].is_kept = choice->keeps_codes;
        if (!choice->keeps_codes) continue;
        qd_tensor bare = qd_without_its_factor(weight);
        QD_NEED(choice->edited = qd_arena_copy(&proposal->target->arena, &bare, sizeof bare));
    }
    return qd_mention_note(&decoded, proposal->target,
                           "decoded from NVFP4, since not every llama.cpp would apply their global scale");
}
