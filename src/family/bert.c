/* BERT is an encoder that norms after each residual. RoBERTa differs in starting its positions after the
 * padding token's id, and in its classifier.
 *
 * llama.cpp gives every token the first token type. BERT's classifiers tell the two texts of a pair by that
 * type, so they are refused. RoBERTa's have only one. */
#include "gpt_like.h"

enum { TOKEN_TYPES = QD_GPT_LIKE_OWN_ROLE, EMBEDDING_NORM, CLASSIFIER_DENSE, CLASSIFIER_OUTPUT };
enum { N_TOKEN_TYPES = QD_OWN_COUNT, N_POSITIONS, PADDING_ID };
enum { SKIPS_POSITIONS = QD_OWN_FLAG };
enum { USUAL_LABELS = 2, USUAL_SKIPPED = 2 };

#define LAYER "encoder.layer.{L}."
#define CLASSIFIER "ForSequenceClassification"

// clang-format off
static const qd_weight weights[] = {
    {.role = QD_ROLE_POSITIONS, .shape = {N_POSITIONS, QD_HIDDEN}, .is_outside_layers = true},
    {.role = TOKEN_TYPES, .shape = {N_TOKEN_TYPES, QD_HIDDEN}, .is_outside_layers = true},
    {.role = EMBEDDING_NORM, .shape = {QD_HIDDEN}, .bias = QD_ONE, .is_outside_layers = true},
    {.role = CLASSIFIER_DENSE, .shape = {QD_HIDDEN, QD_HIDDEN}, .when = QD_N_LABELS, .bias = QD_ONE,
     .is_outside_layers = true},
    {.role = CLASSIFIER_OUTPUT, .shape = {QD_N_LABELS, QD_HIDDEN}, .bias = QD_ONE, .is_outside_layers = true},
    {.role = QD_ROLE_FINAL_NORM},
    {.role = QD_ROLE_HEAD},
    {.role = QD_ROLE_GATE},
    {0},
};
// clang-format on

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "embeddings.word_embeddings", .role = QD_ROLE_EMBEDDING},
    {.pattern = "embeddings.position_embeddings", .role = QD_ROLE_POSITIONS},
    {.pattern = "embeddings.token_type_embeddings", .role = TOKEN_TYPES},
    {.pattern = "embeddings.LayerNorm", .role = EMBEDDING_NORM},
    {.pattern = LAYER "attention.self.query", .role = QD_ROLE_Q},
    {.pattern = LAYER "attention.self.key", .role = QD_ROLE_K},
    {.pattern = LAYER "attention.self.value", .role = QD_ROLE_V},
    {.pattern = LAYER "attention.output.dense", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = LAYER "attention.output.LayerNorm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = LAYER "intermediate.dense", .role = QD_ROLE_UP},
    {.pattern = LAYER "output.dense", .role = QD_ROLE_DOWN},
    {.pattern = LAYER "output.LayerNorm", .role = QD_ROLE_FFN_NORM},
    {.pattern = "classifier.dense", .role = CLASSIFIER_DENSE},
    {.pattern = "classifier.out_proj", .role = CLASSIFIER_OUTPUT},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.setting = QD_CONTEXT},
    {.key = "max_position_embeddings", .setting = N_POSITIONS},
    {.key = "type_vocab_size", .setting = N_TOKEN_TYPES},
    {.key = "pad_token_id", .setting = PADDING_ID, .when = SKIPS_POSITIONS, .is_optional = true},
    {0},
};

static uint64_t skip_positions(const qd_settings *settings, uint64_t i) {
    return i + qd_count_of(settings, N_POSITIONS) - qd_count_of(settings, QD_CONTEXT);
}

static const qd_form used_positions = {.rows = skip_positions, .drops_rows = true};

// clang-format off
static const qd_tensor_row gguf_tensors[] = {
    {.pattern = "position_embd", .role = QD_ROLE_POSITIONS, .when = SKIPS_POSITIONS, .form = &used_positions,
     .shape = {QD_CONTEXT, QD_HIDDEN}},
    {.pattern = "token_types", .role = TOKEN_TYPES},
    {.pattern = "token_embd_norm", .role = EMBEDDING_NORM},
    {.pattern = QD_GGUF_LAYER "attn_output_norm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = QD_GGUF_LAYER "layer_output_norm", .role = QD_ROLE_FFN_NORM},
    {.pattern = "cls", .role = CLASSIFIER_DENSE},
    {.pattern = "cls.output", .role = CLASSIFIER_OUTPUT},
    {0},
};
// clang-format on

static const qd_dialect hf = {.base = &qd_gpt_like_hf,
                              .prefixes = QD_WORDS("bert.", "roberta."),
                              .tensors = hf_tensors,
                              .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_gpt_like_gguf, .tensors = gguf_tensors};

static qd_status derive(qd_settings *settings) {
    double *values = settings->values;
    values[QD_CONTEXT] =
        values[N_POSITIONS] - (qd_has(settings, SKIPS_POSITIONS) ? values[PADDING_ID] + 1 : 0);
    if (values[QD_CONTEXT] < 1)
        return qd_fail("pad_token_id leaves none of max_position_embeddings; mend it");
    const char *name = qd_class_of(settings);
    if (name && qd_ends_with(name, CLASSIFIER)) {
        json_object *labels = qd_json_get(settings->config, "id2label", json_type_object);
        values[QD_N_LABELS] = labels ? json_object_object_length(labels) : USUAL_LABELS;
        QD_TRY(qd_read_count(settings->config, "num_labels", &values[QD_N_LABELS]));
    }
    return qd_derive_gpt_like(settings);
}

/* A RoBERTa with another padding id then fails the check, and comes back as a BERT that computes the same. */
static qd_status recall(qd_settings *settings, const json_object *entries) {
    (void)entries;
    settings->values[N_POSITIONS] =
        settings->values[QD_CONTEXT] + USUAL_SKIPPED * settings->values[SKIPS_POSITIONS];
    return QD_OK;
}

static const char *find_misfit(const qd_settings *settings) {
    if (qd_has(settings, QD_N_LABELS) && settings->values[N_TOKEN_TYPES] > 1)
        return "a classifier with a type_vocab_size above 1, since it gives both texts of a pair the same "
               "type";
    return NULL;
}

static const qd_architecture bert = {
    .name = "bert",
    .dialect = &gguf,
    .activations = qd_any_gelu,
    .logits_from = QD_NO_LOGITS,
    .find_misfit = find_misfit,
};

// clang-format off
#define ENCODER(skips_positions)                                                                               \
    .other_classes = QD_WORDS("*ForMaskedLM", "*ForPreTraining", "*" CLASSIFIER),                              \
    .weights = {weights},                                                                                      \
    .left_out = QD_WORDS("*pooler.dense.*", "cls.predictions.*", "cls.seq_relationship.*", "lm_head.*",        \
                         "*embeddings.token_type_ids"),                                                        \
    .has_encoder = true,                                                                                     \
    .values = {[QD_HAS_NO_ROPE] = true, [QD_HAS_NORM_BIASES] = true, [QD_HAS_QKV_BIASES] = true,               \
               [QD_HAS_OUTPUT_BIAS] = true, [QD_HAS_FFN_BIASES] = true, [SKIPS_POSITIONS] = (skips_positions)}, \
    .hf = &hf,                                                                                                 \
    .derive = derive,                                                                                          \
    .recall = recall,                                                                                          \
    .gguf = &bert,                                                                                             \
    .defaults = QD_JSON({"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,        \
                         "pad_token_id": 1}),                                                                  \
    .demands = QD_JSON({"position_embedding_type": "absolute", "is_decoder": false})

#define ROBERTA_LIMITS "embeddings, classifiers and rerankers; " QD_GELU_LIMIT

const qd_family qd_family_bert = {
    .model_type = "bert", .model_class = "BertModel", ENCODER(false),
    .limits = "embeddings only: llama.cpp has no second token type for classifiers; its build 9222 keeps "
              "combining marks, as in Hindi, that WordPiece strips; " QD_GELU_LIMIT};

const qd_family qd_family_roberta = {
    .model_type = "roberta", .model_class = "RobertaModel", ENCODER(true), .limits = ROBERTA_LIMITS};

const qd_family qd_family_xlm_roberta = {
    .model_type = "xlm-roberta", .model_class = "XLMRobertaModel", ENCODER(true), .limits = ROBERTA_LIMITS};
// clang-format on
