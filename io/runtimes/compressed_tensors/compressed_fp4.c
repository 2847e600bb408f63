/* vLLM multiplies a fused module under one global scale, and only warns if its members brought several.
 *
 * Which modules it fuses differs among families and releases, but they always have one parent and one input.
 * So new codes share the scale among all siblings of equal width, which costs only some of the scales' range.
 * A source's codes come with their scale, and there the known sets must agree. */
#include "compressed_fp4.h"

#include "arithmetic.h"
#include "dictionary.h"
#include "expr.h"
#include "hf_config.h"
#include "json_text.h"
#include "scaled.h"
#include "small_tensor.h"
#include "stop.h"
#include "stored.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEVER_FUSED "o_proj|out_proj|down_proj"

/* Kimi's delta attention has this module around one that vLLM fuses with q, k and v. */
#define INNER_PARENT "forget_gate."

/* Sets that vLLM has in some families, beyond those that a config must name. */
static const char *const wider_sets[] = {"q_proj|k_proj|v_proj|b_proj|f_a_proj",
                                         "q_a_proj|kv_a_proj_with_mqa|kv_proj", "wq_a|wkv_a_with_mqa|wkv"};

enum { GLOBAL_SCALE = QD_SCALES + 1 };

typedef struct {
    const qd_proposal *proposal;
    qd_dictionary siblings, fused; /* each gives the first of a set */
    float *divisors;               /* of each tensor whose codes are kept, and otherwise 0 */
} settler;

const qd_spec *qd_packed_scheme(const qd_spec *asked) {
    if (qd_same_spec(asked, &qd_spec_mxfp4)) return &qd_spec_mxfp4_packed;
    return qd_same_spec(asked, &qd_spec_nvfp4) ? &qd_spec_nvfp4_packed : asked;
}

static qd_status read_first_float(qd_arena *arena, const qd_tensor *owner, const qd_array *array,
                                  float *value) {
    qd_view first = qd_run_view(0, 1);
    qd_array one = {.dtype = array->dtype, .n_dims = 1, .shape = first.counts};
    QD_TRY(qd_expr_view(arena, array, &first, one, &one));
    qd_text bytes = {0};
    qd_status status = qd_load_small_tensor(
        &(qd_tensor){.name = owner->name, .scheme = &qd_spec_none, .parts = &one}, &bytes);
    if (status == QD_OK) *value = (float)qd_value_at(bytes.data, one.dtype, 0);
    qd_text_free(&bytes);
    return status;
}

/* The stored divisor that the factors are computed from, or NULL. Two reciprocals could change its last bit.
 */
static const qd_array *find_divisor(const qd_array *factors) {
    const qd_expr *expr = factors->expr;
    while (expr && expr->op == QD_VIEW) expr = expr->inputs->expr;
    bool divides = expr && expr->op == QD_MAP && expr->map.function == QD_RECIPROCAL;
    return divides && qd_shape_elements(expr->inputs->shape, expr->inputs->n_dims) == 1 ? expr->inputs : NULL;
}

/* It is left alone unless the tensor has NVFP4's codes under a global scale. */
static qd_status read_divisor(qd_arena *arena, const qd_tensor *tensor, float *divisor) {
    if (!qd_without_factors(tensor->scheme)) return QD_OK;
    const qd_array *factors = &tensor->parts[tensor->n_parts - 1], *stored = find_divisor(factors);
    QD_TRY(read_first_float(arena, tensor, stored ? stored : factors, divisor));
    if (!stored) *divisor = 1 / *divisor;
    if (*divisor > 0 && isfinite(*divisor) && isfinite(1 / *divisor)) return QD_OK;
    return qd_fail("tensor '%s': its global scale is NaN, infinite or not positive; download the checkpoint "
                   "again, or start from the float model",
                   tensor->name);
}

/* Gives codes in pairs the output's scheme, so that they are copied. GGUF's blocks are repacked instead. */
static qd_status keep_pairs(qd_arena *arena, const qd_tensor *tensor, float divisor, qd_choice *choice) {
    const qd_spec *pairs = divisor != 0 ? &qd_spec_nvfp4_pairs_scaled : &qd_spec_mxfp4_pairs;
    if (!qd_same_spec(tensor->scheme, pairs)) return QD_OK;
    qd_tensor *kept = qd_arena_copy(arena, tensor, sizeof *tensor);
    QD_NEED(choice->edited = kept);
    qd_codec codec;
    kept->dtype = QD_BF16;
    kept->scheme = choice->scheme;
    QD_TRY(qd_tensor_codec(kept, &codec));
    QD_TRY(qd_tensor_set_codec(kept, &codec, arena));
    for (size_t i = QD_CODES; i <= QD_SCALES; i++)
        QD_TRY(qd_expr_spread(arena, &tensor->parts[i], kept->parts[i], &kept->parts[i]));
    if (divisor == 0) return QD_OK;
    qd_array *global = &kept->parts[GLOBAL_SCALE];
    global->store = tensor->parts[GLOBAL_SCALE].store;
    return qd_expr_fill(arena, *global, divisor, global);
}

/* Replaces *index with that of the first module which has the same parent and key. */
static qd_status find_first(qd_dictionary *sets, const qd_module_name *module, const char *key,
                            uint64_t *index) {
    char name[QD_MAX_NAME_BYTES + 64];
    size_t n_common = (size_t)(module->leaf - module->name), n_inner = strlen(INNER_PARENT);
    if (n_common > n_inner && qd_starts_with(module->leaf - n_inner, INNER_PARENT)) n_common -= n_inner;
    snprintf(name, sizeof name, "%.*s%s", (int)n_common, module->name, key);
    return qd_dictionary_find(sets, name, index) ? QD_OK : qd_dictionary_add(sets, name, *index);
}

static const char *find_members(const qd_module_name *module) {
    for (size_t i = 0; i < QD_COUNT(wider_sets); i++)
        if (qd_has_leaf(module, wider_sets[i])) return wider_sets[i];
    const qd_fused_set *set = qd_find_fused_set(module);
    return set ? set->members : NULL;
}

static qd_status require_agreement(settler *s, const qd_module *modules, size_t i) {
    const char *members = find_members(&modules[i].name);
    uint64_t first = i;
    if (members) QD_TRY(find_first(&s->fused, &modules[i].name, members, &first));
    if (s->divisors[i] == s->divisors[first]) return QD_OK;
    return qd_fail_usage(
        "tensor '%s': vLLM fuses it with '%s' under one global scale, and the source does not give "
        "them the same, so their codes cannot be kept; to round them a second time, decode the "
        "model with --scheme bf16 first",
        modules[i].tensor->name, modules[first].tensor->name);
}

static qd_status share_peak(settler *s, const qd_module *module, size_t i) {
    if (qd_has_leaf(&module->name, NEVER_FUSED)) return QD_OK;
    char width[32];
    uint64_t first = i;
    snprintf(width, sizeof width, "%" PRIu64, module->tensor->view.n_cols);
    QD_TRY(find_first(&s->siblings, &module->name, width, &first));
    s->proposal->choices[i].peak_set = (uint32_t)first + 1;
    return QD_OK;
}

static qd_status settle(settler *s, const qd_module *modules, size_t i) {
    const qd_module *module = &modules[i];
    qd_arena *arena = &s->proposal->target->arena;
    QD_TRY(qd_check_stop());
    if (qd_has_global_scale(module->how)) {
        QD_TRY(read_divisor(arena, module->tensor, &s->divisors[i]));
        QD_TRY(require_agreement(s, modules, i));
        if (s->divisors[i] == 0) return share_peak(s, module, i);
    }
    return keep_pairs(arena, module->tensor, s->divisors[i], &s->proposal->choices[i]);
}

qd_status qd_settle_fp4(const qd_proposal *proposal, const qd_module *modules) {
    size_t n_tensors = proposal->source->tensors.count;
    settler s = {.proposal = proposal, .divisors = calloc(n_tensors + 1, sizeof *s.divisors)};
    QD_NEED(s.divisors);
    qd_status status = QD_OK;
    for (size_t i = 0; status == QD_OK && i < n_tensors; i++)
        if (qd_is_fp4(modules[i].how)) status = settle(&s, modules, i);
    qd_dictionary_free(&s.siblings);
    qd_dictionary_free(&s.fused);
    free(s.divisors);
    return status;
}

qd_status qd_declare_bf16(qd_model *model) {
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    const char *type = qd_json_get_string(config, "dtype");
    if (!type) type = qd_json_get_string(config, "torch_dtype");
    bool had_other = type && strcmp(type, "bfloat16") != 0;
    json_object_put(config);
    if (had_other)
        QD_TRY(qd_model_note(model,
                             QD_HF_CONFIG " now names bfloat16, the only type in which transformers runs "
                                          "FP4 beside another scheme"));
    return qd_set_config_dtype(model, QD_BF16);
}
