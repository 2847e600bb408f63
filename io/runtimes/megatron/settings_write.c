/* From a config.json to Megatron's settings, and from those to each trainer's file. */
#include "computation.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "nemo.h"
#include "settings_dialects.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MODELS "megatron.bridge.models."
#define FUNCTION "{\"_target_\": \"%s\", \"_call_\": false}"

static int gemma_generation(const qd_computation *c) {
    if (c->facts[QD_FACT_SLIDING_THETA] != 0) return 3;
    return c->facts[QD_FACT_POST_NORMS] != 0 ? 2 : c->facts[QD_FACT_EMBEDDING_SCALE] != 1;
}

static const char *provider_of(const qd_computation *c) {
    static const char *const providers[] = {MODELS "gpt_provider.GPTModelProvider",
                                            MODELS "gemma.gemma_provider.GemmaModelProvider",
                                            MODELS "gemma.gemma2_provider.Gemma2ModelProvider",
                                            MODELS "gemma.gemma3_provider.Gemma3ModelProvider"};
    return c->facts[QD_FACT_KV_RANK] != 0 ? MODELS "mla_provider.MLAModelProvider"
                                          : providers[gemma_generation(c)];
}

static void add_fact(qd_text *members, const char *key, const qd_computation *c, qd_fact fact) {
    qd_add_member(members, key, "%s", qd_fact_figure(c, fact).text);
}

static void write_latent_rope(const qd_computation *c, qd_text *members) {
    bool is_yarn = c->facts[QD_FACT_ROPE_TYPE] == QD_ROPE_YARN;
    double mscale, mscale_all_dim;
    qd_find_mscales(c, &mscale, &mscale_all_dim);
    qd_add_member(members, "multi_latent_attention", "true");
    add_fact(members, "qk_pos_emb_head_dim", c, QD_FACT_ROTARY);
    qd_add_member(members, "rope_type", is_yarn ? "\"yarn\"" : "\"rope\"");
    add_fact(members, "rotary_scaling_factor", c, QD_FACT_ROPE_FACTOR);
    qd_add_member(members, "mscale", "%s", qd_real_figure(mscale).text);
    qd_add_member(members, "mscale_all_dim", "%s", qd_real_figure(mscale_all_dim).text);
    if (!is_yarn) return;
    add_fact(members, "original_max_position_embeddings", c, QD_FACT_ORIGINAL_CONTEXT);
    add_fact(members, "beta_slow", c, QD_FACT_LOW_TURNS);
    add_fact(members, "beta_fast", c, QD_FACT_HIGH_TURNS);
}

static void write_yarn(const qd_computation *c, qd_text *members) {
    double mscale, mscale_all_dim;
    qd_find_mscales(c, &mscale, &mscale_all_dim);
    add_fact(members, "yarn_rotary_scaling_factor", c, QD_FACT_ROPE_FACTOR);
    add_fact(members, "yarn_original_max_position_embeddings", c, QD_FACT_ORIGINAL_CONTEXT);
    add_fact(members, "yarn_beta_slow", c, QD_FACT_LOW_TURNS);
    add_fact(members, "yarn_beta_fast", c, QD_FACT_HIGH_TURNS);
    add_fact(members, "yarn_correction_range_round_to_int", c, QD_FACT_TRUNCATES);
    qd_add_member(members, "yarn_mscale", "%s", qd_real_figure(mscale).text);
    qd_add_member(members, "yarn_mscale_all_dim", "%s", qd_real_figure(mscale_all_dim).text);
}

static void write_llama3(const qd_computation *c, qd_text *members) {
    qd_add_member(members, "rope_scaling", "true");
    add_fact(members, "rope_scaling_factor", c, QD_FACT_ROPE_FACTOR);
    add_fact(members, "old_context_len", c, QD_FACT_ORIGINAL_CONTEXT);
    add_fact(members, "low_freq_factor", c, QD_FACT_LOW_TURNS);
    add_fact(members, "high_freq_factor", c, QD_FACT_HIGH_TURNS);
}

static void write_rope(const qd_computation *c, qd_text *members) {
    const double *facts = c->facts;
    qd_rope_type type = (qd_rope_type)facts[QD_FACT_ROPE_TYPE];
    bool is_latent = facts[QD_FACT_KV_RANK] != 0;
    qd_add_member(members, "position_embedding_type",
                  type == QD_ROPE_YARN && !is_latent ? "\"yarn\"" : "\"rope\"");
    qd_add_member(members, "rotary_interleaved", "false");
    /* Megatron rounds the rows down, so the share must not fall short by its last digit. */
    double share = is_latent ? 1 : ceil(1e12 * facts[QD_FACT_ROTARY] / facts[QD_FACT_HEAD_DIM]) / 1e12;
    if (floor(share * facts[QD_FACT_HEAD_DIM]) < facts[QD_FACT_ROTARY]) share += 1e-12;
    qd_add_member(members, "rotary_percent", "%s", qd_real_figure(share).text);
    if (gemma_generation(c) == 3) {
        qd_add_member(members, "rotary_base", "[%.15g, %.15g]", facts[QD_FACT_SLIDING_THETA],
                      facts[QD_FACT_THETA]);
        add_fact(members, "rope_scaling_factor", c, QD_FACT_ROPE_FACTOR);
        return;
    }
    qd_add_member(members, "rotary_base", "%.15g", facts[QD_FACT_THETA]);
    if (is_latent)
        write_latent_rope(c, members);
    else if (type == QD_ROPE_YARN)
        write_yarn(c, members);
    else if (type == QD_ROPE_LLAMA3)
        write_llama3(c, members);
    else if (type == QD_ROPE_LINEAR)
        add_fact(members, "seq_len_interpolation_factor", c, QD_FACT_ROPE_FACTOR);
}

static void write_attention(const qd_computation *c, qd_text *members) {
    const double *facts = c->facts;
    int gemma = gemma_generation(c);
    if (facts[QD_FACT_SINKS] != 0) qd_add_member(members, "softmax_type", "\"learnable\"");
    if (gemma == 2) {
        qd_add_member(members, "query_pre_attn_scalar", "%.9g", pow(facts[QD_FACT_SCORE_SCALE], -2));
        add_fact(members, "attn_logit_softcapping", c, QD_FACT_SCORE_CAP);
        add_fact(members, "final_logit_softcapping", c, QD_FACT_LOGIT_CAP);
    }
    if (gemma == 3) {
        add_fact(members, "softmax_scale", c, QD_FACT_SCORE_SCALE);
        add_fact(members, "window_size", c, QD_FACT_WINDOW);
        qd_add_layer_list(members, "interleaved_attn_pattern", c, c->slides, "\"sliding_attention\"",
                          "\"full_attention\"");
    } else if (facts[QD_FACT_WINDOW] == 0) {
        qd_add_member(members, "window_size", "null");
    } else {
        qd_add_member(members, "window_size", "[%.0f, 0]", facts[QD_FACT_WINDOW] - 1);
        if (gemma != 2 && qd_count_flagged(c, c->slides) < qd_count_layers(c))
            qd_add_layer_list(members, "window_attn_skip_freq", c, c->slides, "1", "0");
    }
}

/* A list for moe_layer_freq makes Megatron save each layer apart, so it is only for layers of two kinds. */
static void write_mixture(const qd_computation *c, qd_text *members) {
    bool is_sigmoid = c->facts[QD_FACT_GATING] == QD_SIGMOID;
    add_fact(members, "moe_router_score_function", c, QD_FACT_GATING);
    qd_add_member(members, "moe_router_pre_softmax",
                  !is_sigmoid && c->facts[QD_FACT_NORMALIZES] == 0 ? "true" : "false");
    if (qd_count_flagged(c, c->is_routed) == qd_count_layers(c)) {
        qd_add_member(members, "moe_layer_freq", "1");
        return;
    }
    qd_add_layer_list(members, "moe_layer_freq", c, c->is_routed, "1", "0");
    qd_add_member(members, "transformer_layer_spec",
                  "{\"_target_\": \"megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec\", "
                  "\"_partial_\": true, \"use_transformer_engine\": true}");
}

void qd_write_settings(const qd_computation *c, qd_text *members) {
    qd_add_member(members, "_target_", "\"%s\"", provider_of(c));
    for (qd_fact fact = 0; fact < QD_N_FACTS; fact++) {
        if (!qd_facts[fact].is_megatrons || !qd_is_in_scope(c, fact)) continue;
        bool is_idle = fact == QD_FACT_EXPERT_SCALE && c->facts[fact] == 1;
        if (!is_idle) add_fact(members, qd_facts[fact].megatron, c, fact);
    }
    qd_add_member(members, "normalization", "\"RMSNorm\"");
    qd_add_member(members, "layernorm_zero_centered_gamma", gemma_generation(c) ? "true" : "false");
    qd_add_member(members, "gated_linear_unit", "true");
    qd_add_member(members, "activation_func", FUNCTION,
                  qd_activations[(int)c->facts[QD_FACT_ACTIVATION]].megatron);
    qd_add_member(members, "hidden_dropout", "0.0");
    qd_add_member(members, "attention_dropout", "0.0");
    write_rope(c, members);
    write_attention(c, members);
    if (c->facts[QD_FACT_EXPERTS] != 0) write_mixture(c, members);
}

/* Megatron pads the vocabulary to a multiple of this times the tensor ranks. */
static uint64_t find_multiple(uint64_t n_tokens, uint64_t n_rows, uint64_t n_ranks) {
    for (uint64_t multiple = 128; multiple; multiple /= 2)
        if (qd_round_up(n_tokens, multiple * n_ranks) == n_rows) return multiple;
    return qd_max(n_rows / n_ranks, 1);
}

static void write_layout(qd_megatron_layout layout, uint64_t n_tokens, qd_text *members) {
    uint64_t n_rows = qd_max(layout.n_embedding_rows, n_tokens), n_ranks = qd_max(layout.n_tensor_ranks, 1);
    bool is_bf16 = layout.dtype == QD_BF16, is_f16 = layout.dtype == QD_F16;
    const char *dtype = is_bf16 ? "torch.bfloat16" : is_f16 ? "torch.float16" : "torch.float32";
    qd_add_member(members, "padded_vocab_size", "%" PRIu64, n_rows);
    qd_add_member(members, "should_pad_vocab", n_rows > n_tokens ? "true" : "false");
    qd_add_member(members, "make_vocab_size_divisible_by", "%" PRIu64,
                  find_multiple(n_tokens, n_rows, n_ranks));
    qd_add_member(members, "bf16", is_bf16 ? "true" : "false");
    qd_add_member(members, "fp16", is_f16 ? "true" : "false");
    qd_add_member(members, "params_dtype", FUNCTION, dtype);
    qd_add_member(members, "autocast_dtype", FUNCTION, dtype);
    qd_add_member(members, "tensor_model_parallel_size", "%" PRIu64, n_ranks);
    qd_add_member(members, "pipeline_model_parallel_size", "%" PRIu64, qd_max(layout.n_pipeline_ranks, 1));
    qd_add_member(members, "expert_model_parallel_size", "%" PRIu64, qd_max(layout.n_expert_ranks, 1));
}

/* Fails with the cause alone. */
static qd_status check_against(const qd_computation *wanted, const json_object *values,
                               qd_megatron_trainer trainer) {
    qd_computation computed;
    qd_difference difference;
    if (qd_computation_of_settings(values, trainer, &computed) != QD_OK)
        return trainer == QD_NEMO_1 ? qd_fail("it has no settings for its kind of layers")
                                    : qd_fail("%.*s", (int)strcspn(qd_message(), ",;"), qd_message());
    if (!qd_find_difference(&computed, wanted, &difference)) return QD_OK;
    return qd_fail("the config has %s, and the nearest settings give %s", difference.hf, difference.megatron);
}

/* A config may count prediction layers that the checkpoint lacks. Every dialect has this name in them. */
static double count_prediction_layers(const qd_model *model) {
    size_t count = 0;
    for (size_t i = 0; i < model->tensors.count; i++)
        count += qd_ends_with(model->tensors.items[i].name, ".eh_proj.weight");
    return (double)count;
}

qd_status qd_megatron_settings_of_config(const qd_model *model, qd_megatron_layout layout,
                                         qd_megatron_settings *settings) {
    *settings = (qd_megatron_settings){.trainer = QD_BRIDGE, .label = QD_HF_CONFIG};
    json_object *config;
    qd_computation c;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    qd_status status = qd_computation_of_config(config, &c);
    json_object_put(config);
    QD_TRY_IN(status, QD_HF_CONFIG);
    c.facts[QD_FACT_PREDICTION_LAYERS] =
        fmin(c.facts[QD_FACT_PREDICTION_LAYERS], count_prediction_layers(model));
    qd_text members = {0};
    qd_write_settings(&c, &members);
    write_layout(layout, (uint64_t)c.facts[QD_FACT_VOCABULARY], &members);
    QD_TRY(qd_parse_members(&members, &settings->values));
    qd_summarize_settings(settings);
    if (check_against(&c, settings->values, QD_BRIDGE) == QD_OK) return QD_OK;
    return qd_fail(QD_HF_CONFIG
                   ": Megatron cannot compute this model: %s; train it from a Hugging Face folder",
                   qd_message());
}

/* *fits tells whether the trainer computes the same with them; if not, the message has the cause. */
static qd_status spell(const qd_megatron_settings *settings, qd_megatron_trainer trainer,
                       json_object **spelled, bool *fits) {
    qd_computation wanted;
    QD_TRY(qd_computation_of_settings(settings->values, settings->trainer, &wanted));
    QD_TRY(qd_copy_settings(settings->values, spelled));
    QD_TRY(qd_spell_settings(*spelled, trainer));
    json_object *adopted = NULL;
    qd_status status = qd_copy_settings(*spelled, &adopted);
    if (status == QD_OK) status = qd_adopt_settings(adopted, trainer);
    if (status == QD_OK) *fits = check_against(&wanted, adopted, trainer) == QD_OK;
    json_object_put(adopted);
    return status;
}

/* JSON's values are YAML's too. */
static void add_yaml_members(qd_text *text, json_object *values, const char *indent) {
    json_object_object_foreach(values, key, value) {
        const char *json = json_object_to_json_string_ext(value, JSON_C_TO_STRING_SPACED);
        if (!json) text->failed = true;
        qd_text_format(text, "%s%s: %s\n", indent, key, json ? json : "");
    }
}

static qd_status put_file(qd_model *model, const char *name, qd_text *text) {
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (strcmp(model->files.items[i].name, name) != 0)
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
    qd_status status = qd_add_side_text(model, name, text);
    qd_text_free(text);
    return status;
}

static qd_status add_yaml(const qd_megatron_settings *settings, qd_megatron_trainer trainer, qd_model *model,
                          const char *more) {
    json_object *spelled = NULL;
    bool fits = false, is_bridge = trainer == QD_BRIDGE;
    qd_text text = {0};
    qd_status status = spell(settings, trainer, &spelled, &fits);
    if (status == QD_OK && fits) {
        qd_text_add(&text, is_bridge ? "model:\n" : "");
        add_yaml_members(&text, spelled, is_bridge ? "  " : "");
        qd_text_add(&text, more);
    }
    json_object_put(spelled);
    QD_TRY(status);
    if (fits) return put_file(model, is_bridge ? QD_BRIDGE_CONFIG : QD_NEMO_CONFIG, &text);
    return qd_fail(QD_HF_CONFIG ": %s cannot compute this model: %s; try --to %s",
                   is_bridge ? "Megatron-Bridge" : "NeMo 1", qd_message(), is_bridge ? "nemo" : "megatron");
}

qd_status qd_megatron_add_run_config(const qd_megatron_settings *settings, qd_model *model) {
    return add_yaml(settings, QD_BRIDGE, model, "");
}

/* NeMo finds a SentencePiece model among its files, but takes another tokenizer only by a path or a name. */
qd_status qd_megatron_add_nemo_config(const qd_megatron_settings *settings, qd_model *model) {
    return add_yaml(
        settings, QD_NEMO_1, model,
        qd_model_find_file(model, "tokenizer.model")
            ? "tokenizer:\n  library: sentencepiece\n  type: null\n  model: nemo:tokenizer.model\n"
            : "tokenizer:\n  library: huggingface\n  type: null\n  use_fast: true\n");
}

static qd_py *new_scalar(qd_arena *arena, json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_boolean:
        return qd_py_new_bool(arena, json_object_get_boolean(value));
    case json_type_int:
        return qd_py_new_int(arena, json_object_get_int64(value));
    case json_type_string:
        return qd_py_new_string(arena, json_object_get_string(value));
    case json_type_object:
        return qd_py_new_global(arena, "torch", qd_target_of(value) + strlen("torch."));
    case json_type_double: {
        qd_py *real = qd_py_new(arena, QD_PY_FLOAT);
        if (real) real->real = json_object_get_double(value);
        return real;
    }
    default:
        return qd_py_new(arena, QD_PY_NONE);
    }
}

static qd_status new_namespace(qd_arena *arena, json_object *values, qd_py **arguments) {
    qd_py *state = qd_py_new(arena, QD_PY_DICT);
    json_object_object_foreach(values, key, value) {
        bool is_list = json_object_is_type(value, json_type_array);
        qd_py *made = is_list ? qd_py_new(arena, QD_PY_LIST) : new_scalar(arena, value);
        for (size_t i = 0; i < qd_json_length(value); i++)
            QD_TRY(qd_py_append(arena, made, new_scalar(arena, json_object_array_get_idx(value, i))));
        if (made && is_list && strcmp(key, "window_size") == 0) made->kind = QD_PY_TUPLE;
        QD_TRY(qd_py_put(arena, state, qd_py_new_string(arena, key), made));
    }
    QD_NEED(*arguments = qd_py_new_instance(arena, qd_py_new_global(arena, "argparse", "Namespace"), state));
    return QD_OK;
}

qd_status qd_megatron_arguments(const qd_megatron_settings *settings, qd_arena *arena, qd_py **arguments) {
    json_object *spelled = NULL;
    bool fits = false;
    *arguments = NULL;
    qd_status status = spell(settings, QD_MEGATRON_LM, &spelled, &fits);
    if (status == QD_OK && fits) status = new_namespace(arena, spelled, arguments);
    json_object_put(spelled);
    return status;
}
