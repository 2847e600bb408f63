/* GGUF has keys for a linear rope and for YaRN's usual ramp. Any other ramp becomes a tensor of divisors, and
 * longrope two, between which llama.cpp chooses by the context that it is run with. */
#include "architecture.h"

#include "hf_config.h"
#include "reader.h"

#include <math.h>

static bool has_beta_entries(const qd_llm *llm) {
    return llm->architecture->takes_yarn_betas ||
           (llm->is_run_with_betas && !llm->architecture->takes_rope_factors);
}

static bool has_own_betas(const qd_rope *rope) {
    return rope->type == QD_ROPE_YARN &&
           (rope->low_turns != QD_USUAL_BETA_SLOW || rope->high_turns != QD_USUAL_BETA_FAST);
}

qd_status qd_llm_check_betas(const qd_llm *llm) {
    const qd_rope *rope = &llm->settings.rope;
    if (!has_own_betas(rope) || has_beta_entries(llm) || llm->architecture->takes_rope_factors) return QD_OK;
    return qd_fail(
        "llama.cpp's %s takes YaRN's beta_fast and beta_slow only from its command line, so no file is "
        "right by itself; if you will always run it with --yarn-beta-fast %g --yarn-beta-slow %g, add "
        "--set %s.rope.scaling.yarn_beta_fast=%g, or else " QD_SERVE_AS_HF,
        llm->architecture->name, rope->high_turns, rope->low_turns, llm->architecture->name,
        rope->high_turns);
}

static qd_status describe_betas(const qd_llm *llm, qd_model *model, qd_text *entries) {
    const qd_rope *rope = &llm->settings.rope;
    const qd_architecture *architecture = llm->architecture;
    if (!architecture->takes_yarn_betas && !has_own_betas(rope)) return QD_OK;
    qd_gguf_put_float(entries, qd_key_for(architecture->name, "rope.scaling.yarn_beta_fast").text,
                      (float)rope->high_turns);
    qd_gguf_put_float(entries, qd_key_for(architecture->name, "rope.scaling.yarn_beta_slow").text,
                      (float)rope->low_turns);
    if (architecture->takes_yarn_betas) return QD_OK;
    return qd_model_note(model, "run llama.cpp with --yarn-beta-fast %g --yarn-beta-slow %g",
                         rope->high_turns, rope->low_turns);
}

/* The setting that gives it a ramp that the architecture's keys cannot describe, or NULL. */
static const char *find_ramp_without_keys(const qd_llm *llm) {
    qd_rope rope = llm->settings.rope;
    if (has_beta_entries(llm)) {
        rope.low_turns = QD_USUAL_BETA_SLOW;
        rope.high_turns = QD_USUAL_BETA_FAST;
    }
    rope.truncates |= llm->architecture->rounds_yarn_ramp;
    return qd_rope_unusual_ramp(&rope);
}

const char *qd_llm_find_rope_misfit(const qd_llm *llm) {
    if (llm->settings.rope.type == QD_ROPE_LONGROPE && !llm->architecture->takes_longrope)
        return "the rope type longrope";
    return llm->architecture->takes_rope_factors ? NULL : find_ramp_without_keys(llm);
}

static qd_status add_divisors(const qd_llm *llm, qd_role role, qd_model *model) {
    uint64_t n_pairs = qd_count_of(&llm->settings, QD_ROTARY) / 2;
    float *divisors;
    QD_NEW(&model->arena, divisors, n_pairs);
    qd_rope_divisors(&llm->settings.rope, n_pairs, role == QD_ROLE_LONG_ROPE_FACTORS, divisors);
    qd_identity identity = {.role = role, .parameter = QD_PARAMETER_WEIGHT, .is_known = true};
    qd_range range;
    qd_tensor *tensor;
    QD_TRY(qd_add_memory_range(model, QD_HF_CONFIG, divisors, n_pairs * sizeof *divisors, &range));
    QD_TRY(qd_model_add_tensor(model, qd_spell(llm->architecture->dialect, identity).text, QD_F32, &n_pairs,
                               1, &tensor));
    tensor->parts->store = range.store;
    tensor->identity = identity;
    tensor->alias = tensor->name;
    return QD_OK;
}

qd_status qd_llm_add_rope_factors(const qd_llm *llm, qd_model *model) {
    if (qd_llm_find_rope_misfit(llm)) return QD_OK;
    if (find_ramp_without_keys(llm)) return add_divisors(llm, QD_ROLE_ROPE_FACTORS, model);
    if (llm->settings.rope.type != QD_ROPE_LONGROPE) return QD_OK;
    QD_TRY(add_divisors(llm, QD_ROLE_LONG_ROPE_FACTORS, model));
    return add_divisors(llm, QD_ROLE_SHORT_ROPE_FACTORS, model);
}

/* DeepSeek multiplies the turned rows by the attention factor, and the scores by the square of the YaRN scale
 * of mscale_all_dim. llama.cpp multiplies the scores by the square of: its factor for the turned rows, times
 * the YaRN scale of yarn_log_multiplier's mscale, times the usual scale if the rope is linear. This solves
 * for that mscale, which for the released models is mscale_all_dim. */
static double find_score_mscale(const qd_llm *llm) {
    const qd_rope *rope = &llm->settings.rope;
    if (!llm->architecture->log_multiplier || rope->factor <= 1) return 0;
    if (llm->architecture->log_multiplier == QD_IS_MSCALE_ALL_DIM)
        return rope->type == QD_ROPE_YARN ? rope->mscale_all_dim : 0;
    double given = rope->type == QD_ROPE_YARN ? rope->attention_factor : qd_yarn_scale(rope->factor, 1);
    double mscale = 10 * (qd_yarn_scale(rope->factor, rope->mscale_all_dim) / given - 1) / log(rope->factor);
    /* Two scales that cancel may have been rounded apart, as in a config that came back from GGUF. */
    return fabs(mscale) < 1e-4 ? 0 : mscale;
}

/* What llama.cpp multiplies a YaRN rope's attn_factor by. */
static double find_built_in_scale(const qd_llm *llm, double score_mscale) {
    double factor = llm->settings.rope.factor;
    if (llm->architecture->lacks_yarn_scale) return 1;
    if (score_mscale != 0 && llm->architecture->log_multiplier == QD_REPLACES_YARN_SCALE) return 1;
    return qd_yarn_scale(factor, 1) / qd_yarn_scale(factor, score_mscale);
}

qd_status qd_llm_describe_rope(const qd_llm *llm, qd_model *model, qd_text *entries) {
    const qd_rope *rope = &llm->settings.rope;
    const char *architecture = llm->architecture->name;
    bool is_yarn = rope->type == QD_ROPE_YARN && !find_ramp_without_keys(llm);
    qd_gguf_put_float(entries, qd_key_for(architecture, "rope.freq_base").text, (float)rope->theta);
    if (is_yarn || rope->type == QD_ROPE_LINEAR) {
        qd_gguf_put_text(entries, qd_key_for(architecture, "rope.scaling.type").text,
                         qd_rope_names[rope->type]);
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.factor").text, (float)rope->factor);
    }
    double score_mscale = find_score_mscale(llm);
    double unit = llm->architecture->log_multiplier == QD_IS_MSCALE_ALL_DIM ? 1 : 10;
    if (score_mscale != 0)
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.yarn_log_multiplier").text,
                          (float)(score_mscale / unit));
    /* Ollama reads these instead, and leaves out YaRN's scale if it finds both. */
    if (is_yarn && llm->architecture->log_multiplier == QD_IS_MSCALE_ALL_DIM && rope->attention_factor == 1) {
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.mscale").text, 1);
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.mscale_all_dim").text, 1);
    }
    double extra = rope->attention_factor / (is_yarn ? find_built_in_scale(llm, score_mscale) : 1);
    if ((float)extra != 1)
        qd_gguf_put_float(entries, qd_key_for(architecture, "rope.scaling.attn_factor").text, (float)extra);
    if (is_yarn) QD_TRY(describe_betas(llm, model, entries));
    if (is_yarn || rope->type == QD_ROPE_LONGROPE)
        qd_gguf_put_count(entries, qd_key_for(architecture, "rope.scaling.original_context_length").text,
                          (uint32_t)fmin(rope->original_context, INT32_MAX));
    if (is_yarn && !rope->truncates) {
        qd_gguf_put(entries, qd_key_for(architecture, "rope.scaling.yarn_truncate").text, QD_GGUF_BOOL,
                    &rope->truncates);
        QD_TRY(qd_model_note(model,
                             "llama.cpp rounds the ends of YaRN's ramp though truncate is false, so its "
                             "logits differ a little from transformers', as with every GGUF of this model"));
    }
    if (!rope->hides_theta) return QD_OK;
    return qd_model_note(
        model,
        "rope_scaling replaces rope_parameters, as in transformers, so rope_theta is %g; to keep "
        "the other, move the scaling into rope_parameters",
        rope->theta);
}
