/* T5 has an encoder and a decoder. Layer i here is the i-th of both, as in llama.cpp, and the decoder has the
 * standard roles. The first layer of each holds a table of biases by distance, which the others use too.
 *
 * Version 1.0 divides the decoder's output by the root of its size. llama.cpp does not, so the file's last
 * norm does. */
#include "gpt_like.h"

#include <math.h>
#include <string.h>

// clang-format off
enum { DISTANCES = QD_OWN_ROLE, CROSS_NORM, CROSS_Q, CROSS_K, CROSS_V, CROSS_OUTPUT,
       ENCODER_DISTANCES, ENCODER_NORM, ENCODER_Q, ENCODER_K, ENCODER_V, ENCODER_OUTPUT,
       ENCODER_FFN_NORM, ENCODER_GATE, ENCODER_UP, ENCODER_DOWN, ENCODER_FINAL_NORM };
enum { N_DECODER_LAYERS = QD_OWN_COUNT, N_BUCKETS, START_TOKEN };
enum { OUTPUT_SCALE = QD_OWN_REAL };
enum { IS_GATED = QD_OWN_FLAG, SCALES_OUTPUT, ONLY_ENCODES };

#define ATTENTION(norm, q, k, v, output, flag)                           \
    {.role = (norm), .shape = {QD_HIDDEN}, .when = (flag)},              \
    {.role = (q), .shape = {QD_QUERIES, QD_HIDDEN}, .when = (flag)},     \
    {.role = (k), .shape = {QD_QUERIES, QD_HIDDEN}, .when = (flag)},     \
    {.role = (v), .shape = {QD_QUERIES, QD_HIDDEN}, .when = (flag)},     \
    {.role = (output), .shape = {QD_HIDDEN, QD_QUERIES}, .when = (flag)}

static const qd_weight weights[] = {
    ATTENTION(ENCODER_NORM, ENCODER_Q, ENCODER_K, ENCODER_V, ENCODER_OUTPUT, QD_ONE),
    {.role = ENCODER_DISTANCES, .shape = {N_BUCKETS, QD_N_HEADS}},
    {.role = ENCODER_FFN_NORM, .shape = {QD_HIDDEN}},
    {.role = ENCODER_GATE, .shape = {QD_FFN, QD_HIDDEN}, .when = IS_GATED},
    {.role = ENCODER_UP, .shape = {QD_FFN, QD_HIDDEN}},
    {.role = ENCODER_DOWN, .shape = {QD_HIDDEN, QD_FFN}},
    {.role = ENCODER_FINAL_NORM, .shape = {QD_HIDDEN}, .is_outside_layers = true},

    ATTENTION(CROSS_NORM, CROSS_Q, CROSS_K, CROSS_V, CROSS_OUTPUT, QD_ATTENDS),
    {.role = DISTANCES, .shape = {N_BUCKETS, QD_N_HEADS}, .when = QD_ATTENDS},
    {.role = QD_ROLE_ATTENTION_NORM, .shape = {QD_HIDDEN}, .when = QD_ATTENDS},
    {.role = QD_ROLE_ATTENTION_NORM},
    {.role = QD_ROLE_FFN_NORM, .shape = {QD_HIDDEN}, .when = QD_ATTENDS},
    {.role = QD_ROLE_FFN_NORM},
    {.role = QD_ROLE_GATE, .when = ONLY_ENCODES},
    {.role = QD_ROLE_GATE, .shape = {QD_FFN, QD_HIDDEN}, .when = IS_GATED},
    {.role = QD_ROLE_GATE},
    {.role = QD_ROLE_FINAL_NORM, .shape = {QD_HIDDEN}, .when = N_DECODER_LAYERS, .is_outside_layers = true},
    {.role = QD_ROLE_FINAL_NORM},
    {0},
};

#define HF_ATTENTION(block, module, norm, q, k, v, output) \
    {.pattern = block "layer_norm", .role = (norm)},       \
    {.pattern = block module ".q", .role = (q)},           \
    {.pattern = block module ".k", .role = (k)},           \
    {.pattern = block module ".v", .role = (v)},           \
    {.pattern = block module ".o", .role = (output)}
#define HF_FFN(block, norm, gate, up, down)                                   \
    {.pattern = block "layer_norm", .role = (norm)},                          \
    {.pattern = block "DenseReluDense.wi_0", .role = (gate)},                 \
    {.pattern = block "DenseReluDense.wi_1", .role = (up), .when = IS_GATED}, \
    {.pattern = block "DenseReluDense.wi", .role = (up)},                     \
    {.pattern = block "DenseReluDense.wo", .role = (down)}
#define HF_ENCODER "encoder.block.{L}.layer."
#define HF_DECODER "decoder.block.{L}.layer."

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "shared", .role = QD_ROLE_EMBEDDING},
    {.pattern = "encoder.embed_tokens", .role = QD_ROLE_EMBEDDING},
    {.pattern = "decoder.embed_tokens", .role = QD_ROLE_EMBEDDING},
    {.pattern = "lm_head", .role = QD_ROLE_HEAD},
    HF_ATTENTION(HF_ENCODER "0.", "SelfAttention", ENCODER_NORM, ENCODER_Q, ENCODER_K, ENCODER_V, ENCODER_OUTPUT),
    {.pattern = HF_ENCODER "0.SelfAttention.relative_attention_bias", .role = ENCODER_DISTANCES},
    HF_FFN(HF_ENCODER "1.", ENCODER_FFN_NORM, ENCODER_GATE, ENCODER_UP, ENCODER_DOWN),
    {.pattern = "encoder.final_layer_norm", .role = ENCODER_FINAL_NORM},
    HF_ATTENTION(HF_DECODER "0.", "SelfAttention", QD_ROLE_ATTENTION_NORM, QD_ROLE_Q, QD_ROLE_K, QD_ROLE_V,
                 QD_ROLE_ATTENTION_OUTPUT),
    {.pattern = HF_DECODER "0.SelfAttention.relative_attention_bias", .role = DISTANCES},
    HF_ATTENTION(HF_DECODER "1.", "EncDecAttention", CROSS_NORM, CROSS_Q, CROSS_K, CROSS_V, CROSS_OUTPUT),
    HF_FFN(HF_DECODER "2.", QD_ROLE_FFN_NORM, QD_ROLE_GATE, QD_ROLE_UP, QD_ROLE_DOWN),
    {.pattern = "decoder.final_layer_norm", .role = QD_ROLE_FINAL_NORM},
    {0},
};

#define GGUF_ATTENTION(block, norm, q, k, v, output) \
    {.pattern = block "attn_norm", .role = (norm)},  \
    {.pattern = block "attn_q", .role = (q)},        \
    {.pattern = block "attn_k", .role = (k)},        \
    {.pattern = block "attn_v", .role = (v)},        \
    {.pattern = block "attn_o", .role = (output)}
#define GGUF_FFN(block, norm, gate, up, down)      \
    {.pattern = block "ffn_norm", .role = (norm)}, \
    {.pattern = block "ffn_gate", .role = (gate)}, \
    {.pattern = block "ffn_up", .role = (up)},     \
    {.pattern = block "ffn_down", .role = (down)}
#define GGUF_ENCODER "enc." QD_GGUF_LAYER
#define GGUF_DECODER "dec." QD_GGUF_LAYER

static const qd_form scaled_output = {.factor = OUTPUT_SCALE};

static const qd_tensor_row gguf_tensors[] = {
    GGUF_ATTENTION(GGUF_ENCODER, ENCODER_NORM, ENCODER_Q, ENCODER_K, ENCODER_V, ENCODER_OUTPUT),
    {.pattern = GGUF_ENCODER "attn_rel_b", .role = ENCODER_DISTANCES},
    GGUF_FFN(GGUF_ENCODER, ENCODER_FFN_NORM, ENCODER_GATE, ENCODER_UP, ENCODER_DOWN),
    {.pattern = "enc.output_norm", .role = ENCODER_FINAL_NORM},
    GGUF_ATTENTION(GGUF_DECODER, QD_ROLE_ATTENTION_NORM, QD_ROLE_Q, QD_ROLE_K, QD_ROLE_V, QD_ROLE_ATTENTION_OUTPUT),
    {.pattern = GGUF_DECODER "attn_rel_b", .role = DISTANCES},
    GGUF_ATTENTION(GGUF_DECODER "cross_", CROSS_NORM, CROSS_Q, CROSS_K, CROSS_V, CROSS_OUTPUT),
    GGUF_FFN(GGUF_DECODER, QD_ROLE_FFN_NORM, QD_ROLE_GATE, QD_ROLE_UP, QD_ROLE_DOWN),
    {.pattern = "dec.output_norm", .role = QD_ROLE_FINAL_NORM, .form = &scaled_output},
    {0},
};
// clang-format on

/* Before transformers 5, tying meant scaling too. */
static const qd_setting_row hf_settings[] = {
    {.key = "num_layers", .setting = QD_N_LAYERS},
    {.key = "num_heads", .setting = QD_N_HEADS},
    {.key = "n_positions", .setting = QD_CONTEXT},
    {.key = "d_model", .setting = QD_HIDDEN},
    {.key = "vocab_size", .setting = QD_VOCABULARY},
    {.key = "d_ff", .setting = QD_FFN},
    {.key = "d_kv", .setting = QD_HEAD_DIM},
    {.key = "num_decoder_layers", .setting = N_DECODER_LAYERS, .is_optional = true},
    {.key = "relative_attention_num_buckets", .setting = N_BUCKETS},
    {.key = "decoder_start_token_id", .setting = START_TOKEN, .is_optional = true},
    {.key = "layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {.key = "tie_word_embeddings", .setting = QD_IS_TIED},
    {.key = "is_gated_act", .setting = IS_GATED},
    {.key = "tie_word_embeddings", .setting = SCALES_OUTPUT},
    {.key = "scale_decoder_outputs", .setting = SCALES_OUTPUT},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "decoder_block_count", .setting = N_DECODER_LAYERS},
    {.key = "attention.relative_buckets_count", .setting = N_BUCKETS},
    {.key = "decoder_start_token_id", .setting = START_TOKEN, .when = N_DECODER_LAYERS, .keeps_zero = true},
    {0},
};

static const qd_dialect hf = {.tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {
    .base = &qd_standard_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

#define GATED "gated-"

static const char *ffn_kind(const qd_settings *settings) {
    const char *kind = qd_json_get_string(settings->config, "feed_forward_proj");
    return kind ? kind : "";
}

static qd_status derive(qd_settings *settings) {
    double *values = settings->values;
    if (values[N_DECODER_LAYERS] == 0) values[N_DECODER_LAYERS] = values[QD_N_LAYERS];
    if (qd_is_base_model(settings)) values[N_DECODER_LAYERS] = values[QD_HAS_HEAD] = 0;
    values[QD_N_KEY_HEADS] = values[QD_N_HEADS];
    values[IS_GATED] =
        qd_json_get_flag(settings->config, "is_gated_act", qd_starts_with(ffn_kind(settings), GATED));
    values[OUTPUT_SCALE] = qd_has(settings, SCALES_OUTPUT) ? 1 / sqrt(values[QD_HIDDEN]) : 0;
    if (values[START_TOKEN] < values[QD_VOCABULARY]) return QD_OK;
    return qd_fail("decoder_start_token_id is not in the vocabulary; mend it");
}

static void describe_layer(qd_settings *layer, uint32_t index) {
    layer->values[QD_ATTENDS] = layer->values[QD_IS_DENSE] = index < layer->values[N_DECODER_LAYERS];
    layer->values[ONLY_ENCODES] = !qd_has(layer, QD_ATTENDS);
    if (index > 0) layer->values[N_BUCKETS] = 0;
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    settings->values[SCALES_OUTPUT] = settings->values[QD_IS_TIED];
    return qd_suggest(settings, "feed_forward_proj",
                      qd_has(settings, IS_GATED) ? "\"gated-gelu\"" : "\"relu\"");
}

/* llama.cpp sizes its cache by the encoder. It takes GELU where there is a gate, and ReLU elsewhere. */
static const char *find_common_misfit(const qd_settings *settings) {
    if (settings->values[N_DECODER_LAYERS] > settings->values[QD_N_LAYERS])
        return "a num_decoder_layers above num_layers";
    const char *kind = ffn_kind(settings), *activation = qd_json_get_string(settings->config, "dense_act_fn");
    if (!activation) activation = qd_starts_with(kind, GATED) ? kind + strlen(GATED) : kind;
    if (qd_has(settings, IS_GATED) ? qd_matches_any(activation, qd_any_gelu)
                                   : strcmp(activation, "relu") == 0)
        return NULL;
    return "a feed_forward_proj, with its dense_act_fn, other than relu or gated-gelu";
}

static const char *find_misfit(const qd_settings *settings) {
    return qd_has(settings, N_DECODER_LAYERS) ? find_common_misfit(settings) : "a model without a decoder";
}

static const qd_architecture t5 = {.name = "t5", .dialect = &gguf, .find_misfit = find_misfit};
static const qd_architecture t5encoder = {
    .name = "t5encoder", .dialect = &gguf, .logits_from = QD_NO_LOGITS, .find_misfit = find_common_misfit};

// clang-format off
#define ENCODER_DECODER                                                                                    \
    .repeats_embedding = true,                                                                             \
    .weights = {weights},                                                                                  \
    .left_out = QD_WORDS("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),        \
    .has_encoder = true,                                                                                   \
    .values = {[QD_HAS_NO_ROPE] = true, [QD_IS_TIED] = true, [SCALES_OUTPUT] = true, [QD_CONTEXT] = 512,   \
               [QD_HEAD_DIM] = 64, [N_BUCKETS] = 32, [QD_NORM_EPSILON] = 1e-6F},                           \
    .hf = &hf,                                                                                             \
    .derive = derive,                                                                                      \
    .describe_layer = describe_layer,                                                                      \
    .recall = recall,                                                                                      \
    .gguf = &t5,                                                                                           \
    .gguf_fallback = &t5encoder,                                                                           \
    .demands = QD_JSON({"relative_attention_max_distance": 128}),                                          \
    .limits = "relu or gated-gelu, and no more layers in the decoder than in the encoder"

const qd_family qd_family_t5 = {
    .model_type = "t5",
    .model_class = "T5ForConditionalGeneration",
    .base_class = "T5EncoderModel",
    .other_classes = QD_WORDS("T5WithLMHeadModel"),
    ENCODER_DECODER,
    .defaults = QD_JSON({"feed_forward_proj": "relu"}),
};

const qd_family qd_family_mt5 = {
    .model_type = "mt5",
    .model_class = "MT5ForConditionalGeneration",
    .base_class = "MT5EncoderModel",
    .other_classes = QD_WORDS("T5ForConditionalGeneration"),
    ENCODER_DECODER,
    .defaults = QD_JSON({"feed_forward_proj": "gated-gelu"}),
    .fixed = QD_JSON({"scale_decoder_outputs": false}),
};
// clang-format on
