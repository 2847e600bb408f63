/* Guessing what a tensor is from its name. */
#include "arithmetic.h"
#include "guess.h"
#include "harness.h"
#include "identify.h"

enum { NONE = -1 };

static qd_identity guess(const char *name) {
    unit_context("%s", name);
    return qd_guess_identity(name, 2);
}

static void each_framework_gives_roles_layers_and_experts(void) {
    static const struct {
        const char *name;
        qd_role role;
        qd_parameter parameter;
        int64_t layer, expert;
    } cases[] = {
        {"model.layers.12.input_layernorm.weight", QD_ROLE_SOME_NORM, QD_PARAMETER_WEIGHT, 12, NONE},
        {"model.layers.3.mlp.gate.weight", QD_ROLE_ROUTER, QD_PARAMETER_WEIGHT, 3, NONE},
        {"model.layers.3.mlp.gate_proj.weight", QD_ROLE_UNKNOWN, QD_PARAMETER_WEIGHT, 3, NONE},
        {"model.layers.3.mlp.experts.17.w2.weight_scale_inv", QD_ROLE_UNKNOWN, QD_PARAMETER_SCALE, 3, 17},
        {"model.layers.3.mlp.experts.down_proj", QD_ROLE_UNKNOWN, QD_PARAMETER_OTHER, 3, NONE},
        {"lm_head.weight", QD_ROLE_HEAD, QD_PARAMETER_WEIGHT, NONE, NONE},
        {"transformer.wte.weight", QD_ROLE_EMBEDDING, QD_PARAMETER_WEIGHT, NONE, NONE},
        {"h.11.ln_1.bias", QD_ROLE_SOME_NORM, QD_PARAMETER_BIAS, 11, NONE},
        {"layer1.0.bn2.running_var", QD_ROLE_SOME_NORM, QD_PARAMETER_OTHER, 0, NONE},
        {"blocks.2.norm1.weight", QD_ROLE_SOME_NORM, QD_PARAMETER_WEIGHT, 2, NONE},
        {"blocks.2.norm1.linear.weight", QD_ROLE_UNKNOWN, QD_PARAMETER_WEIGHT, 2, NONE},
        {"normal.weight", QD_ROLE_UNKNOWN, QD_PARAMETER_WEIGHT, NONE, NONE},
        {"dense_2/kernel", QD_ROLE_UNKNOWN, QD_PARAMETER_WEIGHT, 2, NONE},
        {"batch_normalization_4/gamma", QD_ROLE_SOME_NORM, QD_PARAMETER_OTHER, 4, NONE},
        {"params/Block_7/LayerNorm_0/scale", QD_ROLE_SOME_NORM, QD_PARAMETER_OTHER, 7, NONE},
        {"decoder.layers.5.mlp.linear_fc1._extra_state", QD_ROLE_UNKNOWN, QD_PARAMETER_BUFFER, 5, NONE},
        {"encoder_l6_ffn_W1", QD_ROLE_UNKNOWN, QD_PARAMETER_OTHER, 6, NONE},
        {"blk.9.ffn_gate_inp.weight", QD_ROLE_ROUTER, QD_PARAMETER_WEIGHT, 9, NONE},
        {"tables.12345678901.weight", QD_ROLE_UNKNOWN, QD_PARAMETER_WEIGHT, NONE, NONE},
        {"", QD_ROLE_UNKNOWN, QD_PARAMETER_OTHER, NONE, NONE},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_identity found = guess(cases[i].name);
        CHECK(!found.is_known && found.role == cases[i].role && found.parameter == cases[i].parameter);
        CHECK((found.has_layer ? (int64_t)found.layer : NONE) == cases[i].layer);
        CHECK((found.has_expert ? (int64_t)found.expert : NONE) == cases[i].expert);
    }
}

static void earlier_words_tell_where_a_module_lies(void) {
    CHECK(guess("vision_tower.blocks.0.qkv.weight").is_in_side_network);
    CHECK(!guess("model.layers.0.projector.weight").is_in_side_network);
    CHECK(guess("encoder.block.0.q.weight").is_in_encoder);
    CHECK(!guess("text_decoder.encoder.layer.0.q.weight").is_in_encoder);
    CHECK(guess("layers.0.mlp.router.layer.weight").submodule == QD_IN_ROUTER);
    CHECK(guess("layers.0.attn.indexer.wk.weight").submodule == QD_IN_INDEXER);
    CHECK(guess("embedder.layers.0.fc.weight").submodule == QD_IN_NO_SUBMODULE);
    CHECK(!guess("layers.0.mlp.shared_experts.up_proj.weight").is_in_experts);
    CHECK(guess("decoder.layers.mlp.linear_fc1.weight").stacks_layers);
    CHECK(qd_guess_identity("layers.0.mlp.experts.down_proj", 3).stacks_experts);
}

static void what_is_no_parameter_is_told_apart(void) {
    CHECK(guess("Optimizer/vars/3").is_optimizer_state);
    CHECK(guess("state.0.exp_avg_sq").is_optimizer_state);
    CHECK(guess("state.0.sum").is_optimizer_state);
    CHECK(!guess("opt.sum.weight").is_optimizer_state);
    CHECK(guess("layers.0.attn.k_scale").is_static_scale);
    CHECK(!guess("layers.0.attn.k_proj.weight_scale").is_static_scale);
    CHECK(guess("embeddings.position_ids").is_recomputed);
    CHECK(qd_guess_identity("h.0.attn.bias", 4).is_recomputed);
    CHECK(!qd_guess_identity("h.0.attn.bias", 1).is_recomputed);
    CHECK(guess("mask_head.weight").values == QD_VALUES_FACTORS);
    CHECK(guess("observer/min").values == QD_VALUES_MASK_OR_BOUND);
    CHECK(guess("final_logits_bias").values == QD_VALUES_SCORES);
    CHECK(guess("attn.q_proj.bias").values == QD_VALUES_UNKNOWN);
}

static void the_shape_of_the_attention_tells_conv1d(void) {
    for (int is_conv1d = 0; is_conv1d <= 1; is_conv1d++) {
        static const char *const names[] = {"wte.weight", "h.0.mlp.c_fc.weight", "h.0.attn.c_attn.weight"};
        uint64_t shape[] = {is_conv1d ? 4 : 12, is_conv1d ? 12 : 4};
        qd_model model = {0};
        qd_tensor *added;
        for (size_t i = 0; i < QD_COUNT(names); i++)
            CHECK_OK(qd_model_add_tensor(&model, names[i], QD_F32, shape, 2, &added));
        qd_identify_tensors(NULL, &model);
        for (size_t i = 0; i < model.tensors.count; i++) {
            CHECK(model.tensors.items[i].identity.has_touchy_columns == (is_conv1d && i == 0));
            CHECK(model.tensors.items[i].identity.is_inputs_first == (is_conv1d && i > 0));
        }
        qd_model_free(&model);
    }
}

const unit_case unit_cases[] = {
    UNIT_CASE(each_framework_gives_roles_layers_and_experts),
    UNIT_CASE(earlier_words_tell_where_a_module_lies),
    UNIT_CASE(what_is_no_parameter_is_told_apart),
    UNIT_CASE(the_shape_of_the_attention_tells_conv1d),
    {0},
};
