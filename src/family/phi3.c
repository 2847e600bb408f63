/* Phi-3 and Phi-4 have one matrix for queries, keys and values, and one for the gate and up projections, as
 * GGUF does. */
#include "formula.h"

#include <math.h>

static const qd_weight weights[] = {
    {.role = QD_ROLE_Q},
    {.role = QD_ROLE_K},
    {.role = QD_ROLE_V},
    {.role = QD_ROLE_QKV, .shape = {QD_QKV, QD_HIDDEN}},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "self_attn.qkv_proj", .role = QD_ROLE_QKV},
    {.pattern = QD_HF_LAYER "mlp.gate_up_proj", .role = QD_ROLE_UP},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW, .is_optional = true},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_qkv", .role = QD_ROLE_QKV},
    {0},
};

/* llama.cpp reads the window, and has switched it off. */
static const qd_setting_row gguf_settings[] = {
    {.key = "attention.sliding_window", .setting = QD_WINDOW, .keeps_zero = true},
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {
    .base = &qd_standard_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

/* transformers takes the long factors for a text that outgrows the original context, and llama.cpp for every
 * text once its context could hold such a one. */
static const char *find_shorter_context(const qd_settings *settings, double *context) {
    const qd_rope *rope = &settings->rope;
    if (rope->type != QD_ROPE_LONGROPE || rope->original_context >= *context ||
        json_object_equal((json_object *)rope->short_factors, (json_object *)rope->long_factors))
        return NULL;
    *context = fmax(1, floor(rope->original_context));
    return "choice of longrope's factors by the text's length";
}

/* The usual attention factor tells how long the context was before it was cut. */
static void recall_context(qd_settings *settings, const json_object *entries) {
    double original = qd_json_get_number(entries, "rope.scaling.original_context_length", 0);
    double scale = qd_json_get_number(entries, "rope.scaling.attn_factor", 1);
    double growth = pow(original, scale * scale - 1), context = original * round(growth);
    if (settings->values[QD_CONTEXT] == original && fabs(growth - round(growth)) < 1e-3 &&
        context > original && context <= INT32_MAX)
        settings->values[QD_CONTEXT] = context;
}

/* To transformers, a window of 0 is one that shows nothing. */
static qd_status recall(qd_settings *settings, const json_object *entries) {
    recall_context(settings, entries);
    return qd_has(settings, QD_WINDOW) ? QD_OK : qd_suggest(settings, "sliding_window", "null");
}

static const qd_architecture phi3 = {
    .name = "phi3",
    .dialect = &gguf,
    .activations = qd_silu,
    .takes_longrope = true,
    .needs_square_queries = true,
    .find_shorter_context = find_shorter_context,
};

// clang-format off
const qd_family qd_family_phi3 = {
    .model_type = "phi3",
    .model_class = "Phi3ForCausalLM",
    .base_class = "Phi3Model",
    .is_released_with_code = true,
    .weights = {weights, qd_joint_gate_weights},
    .values = {[QD_TURNS_PART] = true},
    .hf = &hf,
    .decoder = &qd_plain_decoder,
    .gguf = &phi3,
    .recall = recall,
    .defaults = QD_JSON({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                         "rms_norm_eps": 1e-5, "sliding_window": null}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0, "layer_types": null}),
    .limits = "the context ends at the sliding window, and at longrope's original context; "
              "--set phi3.context_length=N lifts the latter, and short texts then get the long factors too",
};
// clang-format on
