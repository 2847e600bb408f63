/* Mamba, Falcon Mamba and Mamba-2. A layer is a norm and a state-space mixer, with no attention and no FFN.
 */
#include "recurrent.h"

#include <math.h>

enum { STEP_RANK = QD_OWN_COUNT, SELECTION, EXPANSION };
enum { SELECTION_SCALE = QD_OWN_REAL };
enum { NORMS_SELECTION = QD_OWN_FLAG };
enum { SELECT = QD_OWN_ROLE, STEP }; /* the first gives the step's low-rank form, B and C */

/* The context has no end, and llama.cpp's converter writes this one. */
enum { CONTEXT = 1 << 20 };

// clang-format off
static const qd_tensor_row backbone_tensors[] = {
    {.pattern = "backbone.embeddings", .role = QD_ROLE_EMBEDDING},
    {.pattern = "backbone.embedding", .role = QD_ROLE_EMBEDDING},
    {.pattern = "backbone.norm_f", .role = QD_ROLE_FINAL_NORM},
    {.pattern = "lm_head", .role = QD_ROLE_HEAD},
    {.pattern = QD_BACKBONE_LAYER "norm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = QD_BACKBONE_LAYER "mixer.in_proj", .role = QD_ROLE_SSM_IN},
    {.pattern = QD_BACKBONE_LAYER "mixer.conv1d", .role = QD_ROLE_SSM_CONV},
    {.pattern = QD_BACKBONE_LAYER "mixer.dt_bias", .role = QD_ROLE_SSM_STEP_BIAS, .is_bare = true},
    {.pattern = QD_BACKBONE_LAYER "mixer.A_log", .role = QD_ROLE_SSM_DECAY, .is_bare = true},
    {.pattern = QD_BACKBONE_LAYER "mixer.D", .role = QD_ROLE_SSM_SKIP, .is_bare = true},
    {.pattern = QD_BACKBONE_LAYER "mixer.norm", .role = QD_ROLE_SSM_NORM},
    {.pattern = QD_BACKBONE_LAYER "mixer.out_proj", .role = QD_ROLE_SSM_OUT},
    {0},
};

static const qd_setting_row backbone_settings[] = {
    {.key = "num_hidden_layers", .setting = QD_N_LAYERS},
    {.key = "hidden_size", .setting = QD_HIDDEN},
    {.key = "vocab_size", .setting = QD_VOCABULARY},
    {.key = "conv_kernel", .setting = QD_CONV_KERNEL},
    {.key = "state_size", .setting = QD_SSM_STATE},
    {.key = "layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {.key = "tie_word_embeddings", .setting = QD_IS_TIED},
    {0},
};

const qd_dialect qd_backbone_hf = {
    .prefixes = QD_WORDS("model.backbone.", "backbone.", "model."),
    .tensors = backbone_tensors,
    .settings = backbone_settings,
};

static const qd_weight mamba_weights[] = {
    {.role = QD_ROLE_FFN_NORM},
    {.role = QD_ROLE_SSM_IN, .shape = {QD_SSM_INPUTS, QD_HIDDEN}},
    {.role = QD_ROLE_SSM_CONV, .shape = {QD_SSM_CHANNELS, QD_ONE, QD_CONV_KERNEL}, .bias = QD_ONE},
    {.role = SELECT, .shape = {SELECTION, QD_SSM_INNER}},
    {.role = STEP, .shape = {QD_SSM_INNER, STEP_RANK}, .bias = QD_ONE},
    {.role = QD_ROLE_SSM_DECAY, .shape = {QD_SSM_INNER, QD_SSM_STATE}},
    {.role = QD_ROLE_SSM_SKIP, .shape = {QD_SSM_INNER}},
    {.role = QD_ROLE_SSM_OUT, .shape = {QD_HIDDEN, QD_SSM_INNER}},
    {0},
};

static const qd_dialect mamba_hf = {
    .base = &qd_backbone_hf,
    .tensors = (const qd_tensor_row[]){
        {.pattern = QD_BACKBONE_LAYER "mixer.x_proj", .role = SELECT},
        {.pattern = QD_BACKBONE_LAYER "mixer.dt_proj", .role = STEP},
        {0}},
    .settings = (const qd_setting_row[]){
        {.key = "intermediate_size", .setting = QD_SSM_INNER, .is_optional = true},
        {.key = "expand", .setting = EXPANSION, .is_optional = true},
        {.key = "time_step_rank", .setting = STEP_RANK, .is_optional = true},
        {0}},
};

static const qd_form scaled_selection = {.factor = SELECTION_SCALE};

static const qd_dialect mamba_gguf = {
    .base = &qd_recurrent_gguf,
    .tensors = (const qd_tensor_row[]){
        {.pattern = QD_GGUF_LAYER "ssm_x", .role = SELECT, .form = &scaled_selection, .when = SELECTION_SCALE},
        {.pattern = QD_GGUF_LAYER "ssm_x", .role = SELECT},
        {.pattern = QD_GGUF_LAYER "ssm_dt", .role = STEP},
        {0}},
    .settings = (const qd_setting_row[]){
        {.key = "feed_forward_length", .setting = QD_FFN, .keeps_zero = true},
        {.key = "attention.head_count", .setting = QD_N_HEADS, .keeps_zero = true},
        {.key = "ssm.time_step_rank", .setting = STEP_RANK},
        {.key = "ssm.dt_b_c_rms", .setting = NORMS_SELECTION},
        {0}},
};

const qd_weight qd_mamba2_weights[] = {
    {.role = QD_ROLE_FFN_NORM},
    {.role = QD_ROLE_SSM_IN, .shape = {QD_SSM_INPUTS, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_CONV, .shape = {QD_SSM_CHANNELS, QD_ONE, QD_CONV_KERNEL}, .when = QD_IS_RECURRENT,
     .bias = QD_ONE},
    {.role = QD_ROLE_SSM_STEP_BIAS, .shape = {QD_SSM_HEADS}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_DECAY, .shape = {QD_SSM_HEADS}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_SKIP, .shape = {QD_SSM_HEADS}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_NORM, .shape = {QD_SSM_INNER}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_OUT, .shape = {QD_HIDDEN, QD_SSM_INNER}, .when = QD_IS_RECURRENT},
    {0},
};

static const qd_dialect mamba2_hf = {
    .base = &qd_backbone_hf,
    .settings = (const qd_setting_row[]){
        {.key = "n_groups", .setting = QD_SSM_GROUPS},
        {.key = "num_heads", .setting = QD_SSM_HEADS},
        {.key = "head_dim", .setting = QD_SSM_HEAD_DIM},
        {0}},
};

const qd_dialect qd_mamba2_gguf = {
    .base = &qd_recurrent_gguf,
    .tensors = (const qd_tensor_row[]){
        {.pattern = QD_GGUF_LAYER "ssm_a", .role = QD_ROLE_SSM_DECAY, .form = &qd_negated_exp,
         .shape = {QD_SSM_HEADS, QD_ONE}, .is_bare = true},
        {.pattern = QD_GGUF_LAYER "ssm_d", .role = QD_ROLE_SSM_SKIP, .shape = {QD_SSM_HEADS, QD_ONE},
         .is_bare = true},
        {.pattern = QD_GGUF_LAYER "ssm_norm", .role = QD_ROLE_SSM_NORM, .shape = {QD_SSM_GROUPS, QD_SSM_GROUP_ROWS}},
        {0}},
};

/* llama.cpp's converter writes 0 heads, but some builds size the mixer's tensors by that entry. */
static const qd_dialect mamba2_gguf = {
    .base = &qd_mamba2_gguf,
    .settings = (const qd_setting_row[]){
        {.key = "feed_forward_length", .setting = QD_FFN, .keeps_zero = true},
        {.key = "attention.head_count", .setting = QD_SSM_HEADS},
        {0}},
};
// clang-format on

/* Falcon Mamba's config has an `expand` of 16, which its intermediate_size overrides. */
static qd_status derive_mamba(qd_settings *settings) {
    double *values = settings->values;
    if (values[QD_SSM_INNER] == 0) values[QD_SSM_INNER] = values[EXPANSION] * values[QD_HIDDEN];
    if (values[STEP_RANK] == 0) values[STEP_RANK] = ceil(values[QD_HIDDEN] / 16);
    values[QD_SSM_CHANNELS] = values[QD_SSM_INNER];
    values[QD_SSM_INPUTS] = 2 * values[QD_SSM_INNER];
    values[SELECTION] = values[STEP_RANK] + 2 * values[QD_SSM_STATE];
    return QD_OK;
}

/* llama.cpp norms the selection with the layers' epsilon. A norm with s * s times the epsilon gives the same
 * for s times the input. */
static qd_status derive_falcon(qd_settings *settings) {
    double epsilon = 1e-6;
    QD_TRY(qd_read_positive(settings->config, "mixer_rms_eps", &epsilon));
    double scale = sqrt(settings->values[QD_NORM_EPSILON] / epsilon);
    if ((float)scale != 1) settings->values[SELECTION_SCALE] = scale;
    return derive_mamba(settings);
}

/* The first projection gives the gate, the convolution's channels and each head's step. */
qd_status qd_derive_mamba2(qd_settings *settings) {
    double *values = settings->values;
    QD_TRY(qd_count_channels(settings));
    values[QD_SSM_INPUTS] = values[QD_SSM_INNER] + values[QD_SSM_CHANNELS] + values[QD_SSM_HEADS];
    values[QD_SSM_GROUP_ROWS] = values[QD_SSM_INNER] / values[QD_SSM_GROUPS];
    return QD_OK;
}

void qd_recall_mamba2(qd_settings *settings) {
    double *values = settings->values;
    values[QD_SSM_HEAD_DIM] = floor(values[QD_SSM_INNER] / fmax(1, values[QD_SSM_HEADS]));
}

/* A head count of 0, as llama.cpp's converter writes it, means the same as the true one. */
static qd_status recall_mamba2(qd_settings *settings, const json_object *entries) {
    json_object *n_heads = json_object_object_get(entries, "attention.head_count");
    if (json_object_get_double(n_heads) == 0) json_object_set_double(n_heads, settings->values[QD_SSM_HEADS]);
    qd_recall_mamba2(settings);
    return QD_OK;
}

static qd_status recall_falcon(qd_settings *settings, const json_object *entries) {
    (void)entries;
    return qd_suggest(settings, "mixer_rms_eps", "%s",
                      qd_float_figure(settings->values[QD_NORM_EPSILON]).text);
}

static void describe_layer(qd_settings *layer, uint32_t index) {
    (void)index;
    layer->values[QD_ATTENDS] = layer->values[QD_IS_DENSE] = false;
    layer->values[QD_IS_RECURRENT] = true;
}

/* transformers 5 saves an infinity as an object. */
static bool limits_steps(const qd_settings *settings, const char *key) {
    json_object *range = qd_json_get(settings->config, key, json_type_array);
    if (!range) return false;
    json_object *most = json_object_array_get_idx(range, 1);
    if (json_object_is_type(most, json_type_object)) most = json_object_object_get(most, "__float__");
    return json_object_get_double(json_object_array_get_idx(range, 0)) > 0 ||
           (most && json_object_get_double(most) < 1e9);
}

const char *qd_find_mamba2_misfit(const qd_settings *settings) {
    if (limits_steps(settings, "time_step_limit") || limits_steps(settings, "mamba_dt_limit"))
        return "a time_step_limit other than 0 to infinity";
    bool is_whole = qd_count_of(settings, QD_SSM_INNER) % qd_count_of(settings, QD_SSM_STATE) == 0;
    return is_whole ? NULL : "a state size that does not divide the rows of the mixer's heads";
}

static const char *find_misfit(const qd_settings *settings) {
    const double *values = settings->values;
    if (values[QD_SSM_INNER] != 2 * values[QD_HIDDEN]) return "an expand other than 2";
    if (qd_has(settings, SELECTION_SCALE) && fabs(log10(values[SELECTION_SCALE])) > 2.5)
        return "a mixer_rms_eps far from layer_norm_epsilon";
    return qd_has(settings, QD_SSM_HEADS) ? qd_find_mamba2_misfit(settings) : NULL;
}

static const qd_architecture mamba = {
    .name = "mamba",
    .dialect = &mamba_gguf,
    .activations = qd_silu,
    .find_misfit = find_misfit,
};

static const qd_architecture mamba2 = {
    .name = "mamba2",
    .dialect = &mamba2_gguf,
    .activations = qd_silu,
    .find_misfit = find_misfit,
};

// clang-format off
static const char mamba_defaults[] = QD_JSON({
    "vocab_size": 50280, "state_size": 16, "conv_kernel": 4, "expand": 2, "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": true});
static const char demands[] = QD_JSON({"use_bias": false, "use_conv_bias": true});

const qd_family qd_family_mamba = {
    .model_type = "mamba",
    .model_class = "MambaForCausalLM",
    .base_class = "MambaModel",
    .weights = {mamba_weights},
    .values = {[QD_HAS_NO_ROPE] = true, [QD_CONTEXT] = CONTEXT},
    .hf = &mamba_hf,
    .defaults = mamba_defaults,
    .derive = derive_mamba,
    .describe_layer = describe_layer,
    .gguf = &mamba,
    .demands = demands,
    .limits = "expand must be 2",
};

const qd_family qd_family_falcon_mamba = {
    .model_type = "falcon_mamba",
    .model_class = "FalconMambaForCausalLM",
    .base_class = "FalconMambaModel",
    .weights = {mamba_weights},
    .values = {[QD_HAS_NO_ROPE] = true, [QD_CONTEXT] = CONTEXT, [NORMS_SELECTION] = true},
    .hf = &mamba_hf,
    .defaults = mamba_defaults,
    .derive = derive_falcon,
    .describe_layer = describe_layer,
    .gguf = &mamba,
    .recall = recall_falcon,
    .demands = demands,
    .limits = "intermediate_size must be twice hidden_size",
};

const qd_family qd_family_mamba2 = {
    .model_type = "mamba2",
    .model_class = "Mamba2ForCausalLM",
    .base_class = "Mamba2Model",
    .weights = {qd_mamba2_weights},
    .values = {[QD_HAS_NO_ROPE] = true, [QD_CONTEXT] = CONTEXT},
    .hf = &mamba2_hf,
    .defaults = QD_JSON({"vocab_size": 32768, "num_heads": 128, "head_dim": 64, "n_groups": 8, "state_size": 128,
                         "conv_kernel": 4, "layer_norm_epsilon": 1e-5}),
    .derive = qd_derive_mamba2,
    .describe_layer = describe_layer,
    .gguf = &mamba2,
    .recall = recall_mamba2,
    .demands = demands,
    .limits = "expand must be 2; no time_step_limit",
};
// clang-format on
