#include "synth.h"

#include "arithmetic.h"
#include "expr.h"
#include "file.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { HEAD_WIDTH = 64, FULL_VOCABULARY = 32000 };

typedef struct {
    uint64_t hidden, key_value, feed_forward, vocabulary, n_layers;
} llama_shape;

static uint64_t nearest_multiple(double value, uint64_t step) {
    return qd_max(1, (uint64_t)(value / (double)step + 0.5)) * step;
}

/* Scaled from the well-known 1.1B shape: width 2048, 22 layers. */
static llama_shape choose_shape(uint64_t n_parameters) {
    double n = (double)n_parameters, width = 2048 * cbrt(n / 1.1e9);
    llama_shape shape = {.hidden = nearest_multiple(width, width < 256 ? HEAD_WIDTH : 256)};
    uint64_t n_heads = shape.hidden / HEAD_WIDTH;
    shape.key_value = HEAD_WIDTH * (n_heads % 8 == 0 ? n_heads / 8 : n_heads % 4 == 0 ? n_heads / 4 : 1);
    shape.feed_forward = nearest_multiple(2.75 * (double)shape.hidden, shape.hidden < 256 ? 32 : 256);
    shape.vocabulary = qd_min(FULL_VOCABULARY, nearest_multiple(n / 8 / (double)shape.hidden, 64));
    double layer =
        (double)(shape.hidden * (2 * shape.hidden + 2 * shape.key_value + 3 * shape.feed_forward + 2));
    shape.n_layers = nearest_multiple((n - (double)(2 * shape.vocabulary * shape.hidden)) / layer, 1);
    /* In a small model whole layers are too coarse a step, so the vocabulary makes up the difference. */
    if (shape.vocabulary < FULL_VOCABULARY)
        shape.vocabulary =
            nearest_multiple(fmax(0, n - (double)shape.n_layers * layer) / 2 / (double)shape.hidden, 16);
    return shape;
}

typedef struct {
    qd_model *model;
    qd_store *weights;
} builder;

/* A norm has no columns. */
static qd_status add(builder *b, const char *prefix, const char *module, uint64_t n_rows, uint64_t n_cols) {
    char name[128];
    snprintf(name, sizeof name, "%s%s.weight", prefix, module);
    uint64_t offset_bytes = qd_dtype_bytes(QD_BF16, b->model->n_elements);
    qd_tensor *tensor;
    QD_TRY(
        qd_model_add_tensor(b->model, name, QD_BF16, (uint64_t[]){n_rows, n_cols}, n_cols ? 2 : 1, &tensor));
    tensor->parts[0].store = b->weights;
    tensor->parts[0].offset_bytes = offset_bytes;
    return n_cols ? QD_OK : qd_expr_fill(&b->model->arena, tensor->parts[0], 1, tensor->parts);
}

static qd_status add_tensors(builder *b, llama_shape shape) {
    QD_TRY(add(b, "model.", "embed_tokens", shape.vocabulary, shape.hidden));
    for (uint64_t layer = 0; layer < shape.n_layers; layer++) {
        char prefix[48];
        snprintf(prefix, sizeof prefix, "model.layers.%" PRIu64 ".", layer);
        QD_TRY(add(b, prefix, "self_attn.q_proj", shape.hidden, shape.hidden));
        QD_TRY(add(b, prefix, "self_attn.k_proj", shape.key_value, shape.hidden));
        QD_TRY(add(b, prefix, "self_attn.v_proj", shape.key_value, shape.hidden));
        QD_TRY(add(b, prefix, "self_attn.o_proj", shape.hidden, shape.hidden));
        QD_TRY(add(b, prefix, "mlp.gate_proj", shape.feed_forward, shape.hidden));
        QD_TRY(add(b, prefix, "mlp.up_proj", shape.feed_forward, shape.hidden));
        QD_TRY(add(b, prefix, "mlp.down_proj", shape.hidden, shape.feed_forward));
        QD_TRY(add(b, prefix, "input_layernorm", shape.hidden, 0));
        QD_TRY(add(b, prefix, "post_attention_layernorm", shape.hidden, 0));
    }
    QD_TRY(add(b, "model.", "norm", shape.hidden, 0));
    return add(b, "", "lm_head", shape.vocabulary, shape.hidden);
}

static qd_status add_config(qd_model *model, llama_shape shape) {
    const struct {
        const char *key;
        uint64_t value;
    } sizes[] = {
        {"hidden_size", shape.hidden},         {"intermediate_size", shape.feed_forward},
        {"max_position_embeddings", 2048},     {"num_attention_heads", shape.hidden / HEAD_WIDTH},
        {"num_hidden_layers", shape.n_layers}, {"num_key_value_heads", shape.key_value / HEAD_WIDTH},
        {"vocab_size", shape.vocabulary},
    };
    qd_text config = {0};
    qd_text_add(&config, "{\n  \"architectures\": [\"LlamaForCausalLM\"],\n  \"model_type\": \"llama\",\n");
    for (size_t i = 0; i < QD_COUNT(sizes); i++)
        qd_text_format(&config, "  \"%s\": %" PRIu64 ",\n", sizes[i].key, sizes[i].value);
    qd_text_add(&config,
                "  \"hidden_act\": \"silu\",\n  \"rms_norm_eps\": 1e-05,\n  \"rope_theta\": 10000.0,\n"
                "  \"tie_word_embeddings\": false,\n  \"torch_dtype\": \"bfloat16\"\n}\n");
    qd_status status = qd_add_side_text(model, "config.json", &config);
    qd_text_free(&config);
    return status;
}

qd_status qd_synth_open(qd_model *model, uint64_t n_parameters, uint64_t seed) {
    model->format = model->source_format = "hf";
    builder b = {.model = model};
    QD_TRY(qd_model_add_store(model, (qd_store){QD_STORE_GAUSSIAN, "", "synth", .seed = seed}, &b.weights));
    llama_shape shape = choose_shape(n_parameters);
    QD_TRY(add_tensors(&b, shape));
    return add_config(model, shape);
}
