/* The first Gemma is a Llama with GELU, whose norms multiply by 1 + their weight. llama.cpp scales the
 * embedding itself. */
#include "gemma.h"
#include "megatron.h"

#include <string.h>

/* The releases say "gelu" and mean its approximation, which is how transformers reads them. */
static const qd_architecture gemma = {
    .name = "gemma",
    .dialect = &qd_gemma_norms_gguf,
    .activations = QD_WORDS("gelu_pytorch_tanh", "gelu", "gelu_python_tanh", "gelu_new", "gelu_fast"),
    .logits_from = QD_EMBEDDING_ONLY,
};

static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    const char *activation = qd_json_get_string(layer->config, "hidden_act");
    if (activation && strcmp(activation, "gelu") == 0) formula->activation = QD_TANH_GELU;
    return qd_gemma_decoder.adapt(layer, index, formula);
}

static const qd_decoder decoder = {
    .formula = {.activation = QD_TANH_GELU}, .settings = qd_attention_biases, .adapt = adapt};

// clang-format off
const qd_family qd_family_gemma = {
    .model_type = "gemma",
    .model_class = "GemmaForCausalLM",
    .base_class = "GemmaModel",
    .values = {[QD_CENTERS_NORMS] = true},
    .hf = &qd_standard_hf,
    .megatron = &qd_standard_megatron,
    .decoder = &decoder,
    .gguf = &gemma,
    .defaults = QD_JSON({"max_position_embeddings": 8192, "num_key_value_heads": 16, "head_dim": 256,
                         "tie_word_embeddings": true}),
    .fixed = QD_JSON({"use_sliding_window": false, "layer_types": null}),
    .demands = QD_JSON({"use_bidirectional_attention": false, "attention_bias": false}),
};
// clang-format on
