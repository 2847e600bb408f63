/* Which class AutoTokenizer takes in transformers 5. The plain one obeys tokenizer.json, and the others do
 * not. */
#include "text_encoder.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define END_OF_TEXT "<|endoftext|>"
#define LLAMA_DEFAULTS "unk_token", "<unk>", "bos_token", "<s>", "eos_token", "</s>"
#define QWEN_DEFAULTS LIST("unk_token", END_OF_TEXT, "eos_token", END_OF_TEXT, "pad_token", END_OF_TEXT)

static const qd_rebuilding_class classes[] = {
    {.name = "LlamaTokenizer", .defaults = LIST(LLAMA_DEFAULTS), .has_metaspace = true},
    {.name = "CodeLlamaTokenizer",
     .defaults =
         LIST(LLAMA_DEFAULTS, "prefix_token", QD_METASPACE "<PRE>", "middle_token", QD_METASPACE "<MID>",
              "suffix_token", QD_METASPACE "<SUF>", "eot_token", QD_METASPACE "<EOT>"),
     .has_metaspace = true,
     .has_unknown = true},
    {.name = "GemmaTokenizer",
     .model_types = LIST("gemma", "gemma2", "gemma3*"),
     .defaults = LIST("unk_token", "<unk>", "bos_token", "<bos>", "eos_token", "<eos>", "pad_token", "<pad>",
                      "mask_token", "<mask>"),
     .has_unknown = true},
    {.name = "GPT2Tokenizer",
     .model_types = LIST("gpt2", "starcoder2"),
     .defaults = LIST("unk_token", END_OF_TEXT, "bos_token", END_OF_TEXT, "eos_token", END_OF_TEXT),
     .is_byte_level = true},
    {.name = "GPTNeoXTokenizer",
     .model_types = LIST("gpt_neox", "olmoe", "mamba", "mamba2", "falcon_mamba"),
     .defaults = LIST("unk_token", END_OF_TEXT, "bos_token", END_OF_TEXT, "eos_token", END_OF_TEXT,
                      "pad_token", "<|padding|>"),
     .is_byte_level = true,
     .has_nfc = true},
    {.name = "CohereTokenizer",
     .model_types = LIST("cohere", "cohere2"),
     .defaults =
         LIST("unk_token", "<UNK>", "bos_token", "<BOS_TOKEN>", "eos_token", "<|END_OF_TURN_TOKEN|>",
              "pad_token", "<PAD>", "cls_token", "<CLS>", "sep_token", "<SEP>", "mask_token", "<MASK_TOKEN>"),
     .is_byte_level = true,
     .has_nfc = true,
     .splits_digits = true},
    {.name = "Qwen3_5Tokenizer",
     .model_types = LIST("qwen3_5*"),
     .defaults = QWEN_DEFAULTS,
     .is_byte_level = true,
     .has_nfc = true,
     .splitting_rule = "qwen35"},
    {.name = "Qwen2Tokenizer",
     .model_types = LIST("qwen2", "qwen3", "qwen[23]_moe", "qwen3_next", "qwen*_vl", "qwen3_vl_moe"),
     .defaults = QWEN_DEFAULTS,
     .is_byte_level = true,
     .has_nfc = true,
     .splitting_rule = "qwen2"},
};

/* For these, the class that a config names is ignored. */
static const char *const plain_types[] = {
    "glm4",    "glm4_moe", "glm4_moe_lite", "granite*", "kimi_k25",   "kimi_linear", "ministral*",
    "mistral", "mistral3", "mixtral",       "olmo[23]", "minimax_m2", "phi3",        NULL};
static const char *const fixed_types[] = {"qwen2", "qwen3_5", "qwen3_5_moe*", NULL};

static const char *const plain_classes[] = {"PreTrainedTokenizer*", "TokenizersBackend", "BloomTokenizer*",
                                            NULL};

static const qd_rebuilding_class *find_by_type(const char *type) {
    for (const qd_rebuilding_class *c = classes; c < classes + QD_COUNT(classes); c++)
        if (c->model_types && qd_matches_any(type, c->model_types)) return c;
    return NULL;
}

static const qd_rebuilding_class *find_by_name(const char *name) {
    for (const qd_rebuilding_class *c = classes; c < classes + QD_COUNT(classes); c++)
        if (qd_starts_with(name, c->name) &&
            (!name[strlen(c->name)] || strcmp(name + strlen(c->name), "Fast") == 0))
            return c;
    return NULL;
}

static bool has_own_code(const qd_tokenizer *t) {
    json_object *map = json_object_object_get(t->settings, "auto_map");
    return qd_json_length(map) || qd_json_get(map, "AutoTokenizer", json_type_array);
}

static qd_status find_class(const qd_tokenizer *t, const qd_rebuilding_class **class) {
    const char *name = qd_json_get_string(t->settings, "tokenizer_class"), *type = qd_model_type(t);
    if (!name) name = qd_json_get_string(t->config, "tokenizer_class");
    if (t->class) return qd_fail("it is an encoder's tokenizer, which qdist cannot apply");
    if (!name ||
        (!has_own_code(t) && (qd_matches_any(type, plain_types) || qd_matches_any(type, fixed_types)))) {
        *class = find_by_type(type);
        return QD_OK;
    }
    *class = find_by_name(name);
    /* A folder's own code is never run. tokenizer.json, or ranks with their pattern, say all that it does. */
    if (*class || qd_matches_any(name, plain_classes) || (has_own_code(t) && (t->json || t->pattern)))
        return QD_OK;
    return qd_fail("qdist does not know what its tokenizer_class %s does to a text", name);
}

qd_status qd_find_rebuilding_class(const qd_tokenizer *t, const qd_rebuilding_class **class) {
    QD_TRY(find_class(t, class));
    /* A class for another kind of vocabulary would lose the text, as Llama's does with DeepSeek's. */
    if (*class &&
        (t->pattern || t->kind == QD_UNIGRAM || (*class)->is_byte_level != (t->kind == QD_BYTE_LEVEL_BPE)))
        *class = NULL;
    return QD_OK;
}
