/* A restored tokenizer as transformers' files. They are written as text, since a tree of a vocabulary takes
 * ten times the memory. */
#include "restore.h"

#include <string.h>

#define BYTE_LEVEL "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"trim_offsets\":true,\"use_regex\":"
#define REPLACE(kind, pattern, content)                                                                      \
    "{\"type\":\"Replace\",\"pattern\":{\"" kind "\":\"" pattern "\"},\"content\":\"" content "\"}"

static const char *truth(bool value) {
    return value ? "true" : "false";
}

/* A comma, unless a list or an object has just begun. */
static void separate(qd_text *out) {
    if (!out->failed && !strchr("[{", out->data[out->length - 1])) qd_text_add(out, ",");
}

static void add_item(qd_text *out, const char *json) {
    separate(out);
    qd_text_add(out, json);
}

static void add_string_item(qd_text *out, const char *string) {
    separate(out);
    qd_json_add_string(out, string);
}

/* RoBERTa's mask stands for a word with its space, which GGUF does not record. */
static void write_added_tokens(const qd_restored_tokenizer *r, qd_text *out) {
    const qd_tokenizer *t = &r->tokenizer;
    qd_text_add(out, ",\n\"added_tokens\":[");
    for (size_t id = 0; id < t->n_used; id++) {
        const qd_token *token = &t->tokens[id];
        if (!qd_is_added(token)) continue;
        separate(out);
        qd_text_format(out, "\n{\"id\":%zu", id);
        qd_json_add_member(out, "content", token->text);
        qd_text_format(
            out, ",\"single_word\":false,\"lstrip\":%s,\"rstrip\":%s,\"normalized\":false,\"special\":%s}",
            truth(r->doubles_separator && strcmp(token->text, "<mask>") == 0), truth(token->strips_right),
            truth(token->type != QD_PIECE_USER));
    }
    qd_text_add(out, "]");
}

static void write_byte_level_steps(const qd_splitting_rule *rule, qd_text *out) {
    static const char *const steps[] = {
        [QD_SPLIT] = "{\"type\":\"Split\",\"behavior\":\"Isolated\",\"invert\":false,\"pattern\":{\"Regex\":",
        [QD_BYTES] = BYTE_LEVEL "false}",
        [QD_GPT2_BYTES] = BYTE_LEVEL "true}",
        [QD_EACH_DIGIT] = "{\"type\":\"Digits\",\"individual_digits\":true}",
        [QD_DIGIT_RUNS] = "{\"type\":\"Digits\",\"individual_digits\":false}",
        [QD_PUNCTUATION_RUNS] = "{\"type\":\"Punctuation\",\"behavior\":\"Contiguous\"}",
    };
    if (rule->has_nfc) qd_text_add(out, ",\n\"normalizer\":{\"type\":\"NFC\"}");
    qd_text_add(out, ",\n\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[");
    for (const qd_splitting_step *step = rule->steps; step->kind != QD_NO_STEP; step++) {
        add_item(out, steps[step->kind]);
        if (step->kind != QD_SPLIT) continue;
        qd_json_add_string(out, step->pattern);
        qd_text_add(out, "}}");
    }
    qd_text_add(out, "]},\n\"decoder\":" BYTE_LEVEL "true}");
}

static void write_word_piece_steps(const qd_restored_tokenizer *r, qd_text *out) {
    qd_text_format(out,
                   ",\n\"normalizer\":{\"type\":\"BertNormalizer\",\"clean_text\":true,"
                   "\"handle_chinese_chars\":true,\"strip_accents\":%s,\"lowercase\":%s},\n"
                   "\"pre_tokenizer\":{\"type\":\"BertPreTokenizer\"},\n"
                   "\"decoder\":{\"type\":\"WordPiece\",\"prefix\":\"" QD_CONTINUATION "\",\"cleanup\":true}",
                   truth(r->strips_accents), truth(r->lowers_case));
}

static void write_piece_steps(const qd_text_rules *rules, qd_text *out) {
    bool has_metaspace = rules->adds_space_prefix && rules->prepend_scheme;
    qd_text_add(out, ",\n\"normalizer\":{\"type\":\"Sequence\",\"normalizers\":[");
    if (rules->charsmap.length) {
        qd_text_add(out, "{\"type\":\"Precompiled\",\"precompiled_charsmap\":\"");
        qd_encode_base64(&rules->charsmap, out);
        qd_text_add(out, "\"}");
    }
    if (rules->removes_extra_spaces) {
        add_item(out, "{\"type\":\"Strip\",\"strip_left\":true,\"strip_right\":true}");
        add_item(out, REPLACE("Regex", " {2,}", " "));
    }
    if (rules->adds_space_prefix && !has_metaspace)
        add_item(out, "{\"type\":\"Prepend\",\"prepend\":\"" QD_METASPACE "\"}");
    if (!has_metaspace) add_item(out, REPLACE("String", " ", QD_METASPACE));
    qd_text_add(out, "]}");
    if (has_metaspace)
        qd_text_format(out,
                       ",\n\"pre_tokenizer\":{\"type\":\"Metaspace\",\"replacement\":\"" QD_METASPACE
                       "\",\"prepend_scheme\":\"%s\",\"split\":false}",
                       rules->prepend_scheme);
    qd_text_add(out, ",\n\"decoder\":{\"type\":\"Sequence\",\"decoders\":[");
    add_item(out, REPLACE("String", QD_METASPACE, " "));
    add_item(out, "{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"}");
    if (rules->adds_space_prefix)
        add_item(out, "{\"type\":\"Strip\",\"content\":\" \",\"start\":1,\"stop\":0}");
    qd_text_add(out, "]}");
}

static void add_template_token(const qd_tokenizer *t, uint64_t id, int segment, qd_text *out) {
    if (id == QD_NO_TOKEN) return;
    separate(out);
    qd_text_format(out, "{\"SpecialToken\":{\"type_id\":%d", segment);
    qd_json_add_member(out, "id", t->tokens[id].text);
    qd_text_add(out, "}}");
}

static void add_template_text(const qd_restored_tokenizer *r, uint64_t before, char name, int segment,
                              qd_text *out) {
    add_template_token(&r->tokenizer, before, segment, out);
    separate(out);
    qd_text_format(out, "{\"Sequence\":{\"id\":\"%c\",\"type_id\":%d}}", name, segment);
    add_template_token(&r->tokenizer, r->after, segment, out);
}

static void add_meaning(const qd_tokenizer *t, uint64_t id, qd_text *out) {
    if (id == QD_NO_TOKEN) return;
    add_string_item(out, t->tokens[id].text);
    qd_text_format(out, ":{\"ids\":[%zu]", (size_t)id);
    qd_json_add_member(out, "id", t->tokens[id].text);
    qd_text_add(out, ",\"tokens\":[");
    add_string_item(out, t->tokens[id].text);
    qd_text_add(out, "]}");
}

static void write_post_processor(const qd_restored_tokenizer *r, qd_text *out) {
    qd_text_add(out, ",\n\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[");
    add_template_text(r, r->before, 'A', 0, out);
    qd_text_add(out, "],\"pair\":[");
    add_template_text(r, r->before, 'A', 0, out);
    uint64_t between = r->after == QD_NO_TOKEN ? r->before : r->doubles_separator ? r->after : QD_NO_TOKEN;
    add_template_text(r, between, 'B', r->tokenizer.kind == QD_WORD_PIECE, out);
    qd_text_add(out, "],\"special_tokens\":{");
    add_meaning(&r->tokenizer, r->before, out);
    if (r->after != r->before) add_meaning(&r->tokenizer, r->after, out);
    qd_text_add(out, "}}");
}

static bool has_byte_pieces(const qd_tokenizer *t) {
    return qd_find_token(t, "<0x80>") != QD_NO_TOKEN;
}

/* The lowest score sets the cost of an unknown character, so the added tokens must not have it. */
static void write_unigram(const qd_restored_tokenizer *r, qd_text *out) {
    const qd_tokenizer *t = &r->tokenizer;
    qd_text_format(out, "\"type\":\"Unigram\",\"byte_fallback\":%s", truth(has_byte_pieces(t)));
    if (r->ids[QD_UNKNOWN] != QD_NO_TOKEN) qd_text_format(out, ",\"unk_id\":%zu", (size_t)r->ids[QD_UNKNOWN]);
    qd_text_add(out, ",\"vocab\":[");
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_used; token++) {
        add_item(out, "\n[");
        add_string_item(out, token->text);
        qd_text_format(out, ",%.17g]", qd_is_added(token) ? 0.0 : (double)token->score);
    }
    qd_text_add(out, "]");
}

/* It lists the added tokens too, which fixes their ids. */
static void write_vocabulary(const qd_restored_tokenizer *r, qd_text *out) {
    const qd_tokenizer *t = &r->tokenizer;
    if (t->kind != QD_BYTE_LEVEL_BPE && r->ids[QD_UNKNOWN] != QD_NO_TOKEN)
        qd_json_add_member(out, "unk_token", t->tokens[r->ids[QD_UNKNOWN]].text);
    qd_text_add(out, ",\"vocab\":{");
    for (size_t id = 0; id < t->n_used; id++) {
        add_item(out, "\n");
        qd_json_add_string(out, t->tokens[id].text);
        qd_text_format(out, ":%zu", id);
    }
    qd_text_add(out, "}");
}

static void write_bpe(const qd_restored_tokenizer *r, qd_text *out) {
    qd_text_format(out, "\"type\":\"BPE\",\"fuse_unk\":%s,\"byte_fallback\":%s,\"ignore_merges\":%s",
                   truth(!r->rule), truth(!r->rule), truth(r->rule && r->rule->ignores_merges));
    write_vocabulary(r, out);
    qd_text_add(out, ",\"merges\":[");
    for (size_t rank = 0; rank < r->merges.count; rank++) {
        add_item(out, "\n[");
        add_string_item(out, r->merges.items[rank].left);
        add_string_item(out, r->merges.items[rank].right);
        qd_text_add(out, "]");
    }
    qd_text_add(out, "]");
}

static void write_word_pieces(const qd_restored_tokenizer *r, qd_text *out) {
    qd_text_add(out, "\"type\":\"WordPiece\",\"continuing_subword_prefix\":\"" QD_CONTINUATION
                     "\",\"max_input_chars_per_word\":100");
    write_vocabulary(r, out);
}

void qd_write_tokenizer_json(const qd_restored_tokenizer *r, qd_text *out) {
    qd_tokenizer_kind kind = r->tokenizer.kind;
    qd_text_add(out, "{\"version\":\"1.0\"");
    write_added_tokens(r, out);
    if (kind == QD_BYTE_LEVEL_BPE)
        write_byte_level_steps(r->rule, out);
    else if (kind == QD_WORD_PIECE)
        write_word_piece_steps(r, out);
    else
        write_piece_steps(&r->tokenizer.rules, out);
    write_post_processor(r, out);
    qd_text_add(out, ",\n\"model\":{");
    if (kind == QD_UNIGRAM)
        write_unigram(r, out);
    else if (kind == QD_WORD_PIECE)
        write_word_pieces(r, out);
    else
        write_bpe(r, out);
    qd_text_add(out, "}}\n");
}

/* Naming an ordinary token would have transformers cut it out of texts. */
static void add_name(const qd_tokenizer *t, const char *key, uint64_t id, qd_text *out) {
    if (id == QD_NO_TOKEN || !qd_is_added(&t->tokens[id])) return;
    qd_text_format(out, ",\n  \"%s\": ", key);
    qd_json_add_string(out, t->tokens[id].text);
}

void qd_write_tokenizer_config(const qd_restored_tokenizer *r, qd_text *out) {
    static const char *const keys[] = {
        [QD_BOS] = "bos_token",       [QD_EOS] = "eos_token",     [QD_UNKNOWN] = "unk_token",
        [QD_SEPARATOR] = "sep_token", [QD_PADDING] = "pad_token", [QD_MASK] = "mask_token"};
    const qd_tokenizer *t = &r->tokenizer;
    qd_text_format(out,
                   "{\n  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n"
                   "  \"model_input_names\": [\"input_ids\", %s\"attention_mask\"]",
                   t->kind == QD_WORD_PIECE ? "\"token_type_ids\", " : "");
    for (size_t role = 0; role < QD_N_TOKEN_ROLES; role++) add_name(t, keys[role], r->ids[role], out);
    if (r->after != QD_NO_TOKEN) add_name(t, "cls_token", r->before, out);
    if (r->max_length) qd_text_format(out, ",\n  \"model_max_length\": %zu", (size_t)r->max_length);
    qd_text_add(out, "\n}\n");
}
