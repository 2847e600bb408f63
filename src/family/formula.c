/* From a layer's settings to its formula. */
#include "formula.h"

#include "arithmetic.h"

#include <math.h>
#include <string.h>

const qd_setting_row qd_attention_biases[] = {QD_ATTENTION_BIAS_ROWS, {0}};

const qd_decoder qd_plain_decoder = {0};
const qd_decoder qd_biased_decoder = {.settings = qd_attention_biases};
const qd_decoder qd_mixture_decoder = {.formula = {.experts = {.normalizes = true}}};

static const struct {
    const char *const *names;
    qd_activation activation;
} activations[] = {
    {.names = qd_silu, .activation = QD_SILU},
    {.names = qd_tanh_gelu, .activation = QD_TANH_GELU},
    {.names = QD_WORDS("gelu_accurate"), .activation = QD_TANH_GELU},
    {.names = QD_WORDS("gelu", "gelu_python"), .activation = QD_GELU},
    {.names = QD_WORDS("quick_gelu"), .activation = QD_QUICK_GELU},
    {.names = QD_WORDS("relu"), .activation = QD_RELU},
    {.names = QD_WORDS("relu2"), .activation = QD_SQUARED_RELU},
};

static qd_status read_activation(const qd_settings *settings, qd_activation *activation) {
    const char *key = settings->family->activation_key ? settings->family->activation_key : "hidden_act";
    json_object *given = json_object_object_get(settings->config, key);
    if (!given) return QD_OK;
    const char *name = json_object_get_string(given);
    QD_NEED(name);
    for (size_t i = 0; i < QD_COUNT(activations); i++) {
        if (!qd_matches_any(name, activations[i].names)) continue;
        *activation = activations[i].activation;
        return QD_OK;
    }
    return qd_fail("%s is '%s', and qdist computes only SiLU, GELU, ReLU and its square; convert this model "
                   "without calibration",
                   key, name);
}

static qd_status read_attention(const qd_settings *layer, qd_attention_formula *attention) {
    bool slides = qd_has(layer, QD_SLIDES) && !attention->never_slides;
    qd_setting_id divisor = qd_has(layer, QD_SCORE_DIVISOR) ? QD_SCORE_DIVISOR : QD_HEAD_DIM;
    attention->score_scale = 1 / sqrt(layer->values[divisor]);
    attention->latent_epsilon = layer->values[QD_NORM_EPSILON];
    attention->rotary.n_turned = qd_count_of(layer, QD_ROTARY);
    attention->rotary.rope = layer->rope;
    if (slides && qd_has(layer, QD_HAS_TWO_ROPES))
        attention->rotary.rope = qd_unscaled_rope(layer->values[QD_SLIDING_THETA]);
    double window = 0;
    if (slides && json_object_object_get(layer->config, "sliding_window"))
        QD_TRY(qd_read_count(layer->config, "sliding_window", &window));
    attention->window = (uint64_t)window;
    return QD_OK;
}

static qd_status check_sizes(const qd_settings *layer, const qd_formula *formula) {
    const qd_attention_formula *attention = &formula->attention;
    if (attention->kind == QD_GROUPED_ATTENTION &&
        qd_count_of(layer, QD_N_HEADS) % qd_count_of(layer, QD_N_KEY_HEADS) != 0)
        return qd_fail("num_key_value_heads does not divide num_attention_heads; mend it");
    if (attention->rotary.n_turned % 2 != 0) return qd_fail("head_dim must be even; mend it");
    if (attention->indexer.n_chosen && attention->indexer.head_dim < attention->rotary.n_turned)
        return qd_fail("index_head_dim is less than the rope turns; mend it");
    if (layer->values[QD_N_USED_EXPERTS] > layer->values[QD_N_EXPERTS])
        return qd_fail("num_experts_per_tok is more than there are experts; mend it");
    return QD_OK;
}

static qd_status make_formula(qd_settings layer, uint32_t index, qd_formula *formula) {
    const qd_decoder *decoder = layer.family->decoder;
    QD_TRY(qd_read_decoder_settings(&layer));
    *formula = decoder->formula;
    formula->embedding_scale = formula->residual_scale = formula->logit_scale = 1;
    formula->experts.normalizes |= qd_has(&layer, QD_NORMALIZES_EXPERTS);
    QD_TRY(read_activation(&layer, &formula->activation));
    QD_TRY(read_attention(&layer, &formula->attention));
    if (decoder->adapt) QD_TRY(decoder->adapt(&layer, index, formula));
    return check_sizes(&layer, formula);
}

/* A state is the residual streams, and then the slots. */
static qd_status lay_out_state(const qd_settings *settings, qd_formula *formulas, uint32_t n_layers) {
    uint64_t width = qd_count_of(settings, QD_HIDDEN) * qd_max(formulas[n_layers].streams.count, 1);
    qd_handover written[QD_N_SLOTS] = {0};
    for (uint32_t i = 0; i < n_layers; i++) {
        qd_handover *own = &formulas[i].handover, *slot = &written[own->slot];
        if (own->n_cols == 0) continue;
        if (slot->n_cols == 0 && own->is_read)
            return qd_fail("layer %u shares what no layer of its type has computed before it; mend "
                           "num_kv_shared_layers or indexer_types",
                           i);
        if (slot->n_cols == 0) {
            *slot = (qd_handover){.n_cols = own->n_cols, .first_col = width};
            width += own->n_cols;
        }
        own->first_col = slot->first_col;
    }
    formulas[n_layers].state_width = width;
    return QD_OK;
}

qd_status qd_read_decoder_settings(qd_settings *settings) {
    const qd_decoder *decoder = settings->family->decoder;
    return decoder ? qd_read_setting_rows(settings, decoder->settings) : QD_OK;
}

qd_status qd_list_formulas(qd_arena *arena, const qd_settings *layers, uint32_t n_layers,
                           const qd_formula **formulas) {
    qd_formula *list;
    QD_TRY(qd_check_computable(&layers[n_layers]));
    QD_NEW(arena, list, n_layers + 1);
    for (uint32_t i = 0; i <= n_layers; i++) QD_TRY(make_formula(layers[i], i, &list[i]));
    QD_TRY(lay_out_state(&layers[n_layers], list, n_layers));
    *formulas = list;
    return QD_OK;
}
