/* The steps that transformers gives a tokenizer: those of its class, of tokenizer.json, or of a file that
 * stands in for that. All are spelled as tokenizer.json would have them. */
#include "text_encoder.h"

#include "splitting_rules.h"

#include <stdio.h>

#define REPLACE(kind, pattern, content)                                                                      \
    "{\"type\":\"Replace\",\"pattern\":{\"" kind "\":\"" pattern "\"},\"content\":\"" content "\"}"
#define ESCAPE_SPACES REPLACE("String", " ", QD_METASPACE)

enum { MAX_STEP_BYTES = 128 };

static qd_status add(qd_text_encoder *e, qd_status (*add_step)(qd_text_encoder *, const json_object *),
                     const char *json) {
    json_object *step;
    QD_TRY(qd_json_parse(json, strlen(json), &step));
    qd_status status = add_step(e, step);
    json_object_put(step);
    return status;
}

static qd_status add_metaspace(qd_text_encoder *e, const char *scheme) {
    char json[MAX_STEP_BYTES];
    snprintf(json, sizeof json,
             "{\"type\":\"Metaspace\",\"replacement\":\"" QD_METASPACE
             "\",\"prepend_scheme\":\"%s\",\"split\":false}",
             scheme);
    return add(e, qd_add_splitter, json);
}

/* Without a pattern, it splits as GPT-2 does. */
static qd_status add_byte_level(qd_text_encoder *e, const char *pattern, bool adds_space) {
    if (pattern) QD_TRY(qd_add_pattern_splitter(e, pattern));
    char json[MAX_STEP_BYTES];
    snprintf(json, sizeof json, "{\"type\":\"ByteLevel\",\"add_prefix_space\":%s,\"use_regex\":%s}",
             adds_space ? "true" : "false", pattern ? "false" : "true");
    return add(e, qd_add_splitter, json);
}

static const char *pattern_of(const char *rule) {
    return rule ? qd_find_splitting_rule(rule)->steps[0].pattern : NULL;
}

static qd_status read_byte_level_class(qd_text_encoder *e) {
    if (e->class->has_nfc) QD_TRY(add(e, qd_add_normalizer, "{\"type\":\"NFC\"}"));
    if (e->class->splits_digits)
        QD_TRY(add(e, qd_add_splitter, "{\"type\":\"Digits\",\"individual_digits\":true}"));
    return add_byte_level(e, pattern_of(e->class->splitting_rule),
                          qd_json_get_flag(e->files.settings, "add_prefix_space", false));
}

static qd_status read_piece_class(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    const char *unknown = qd_named_token(t, "unk_token");
    if (e->class->has_unknown) e->unknown_id = qd_find_own_token(e, unknown ? unknown : "<unk>");
    e->falls_back_to_bytes = e->fuses_unknown = true;
    if (!e->class->has_metaspace) return add(e, qd_add_normalizer, ESCAPE_SPACES);
    if (!qd_json_get_flag(t->settings, "add_prefix_space", true)) return add_metaspace(e, "never");
    bool is_legacy =
        qd_starts_with(e->class->name, "Llama") && qd_json_get_flag(t->settings, "legacy", false);
    return add_metaspace(e, is_legacy ? "always" : "first");
}

static uint32_t find_by_type(const qd_text_encoder *e, int type) {
    const uint8_t *found = memchr(e->own_types, type, e->files.n_tokens);
    return found ? (uint32_t)(found - e->own_types) : QD_NO_ID;
}

/* A legacy tokenizer puts a space after each added token, and not only at a text's start. */
static qd_status add_space_prefix(qd_text_encoder *e) {
    const json_object *settings = e->files.settings;
    if (!qd_json_get_flag(settings, "legacy", !json_object_object_get_ex(settings, "legacy", NULL)))
        return add_metaspace(e, "first");
    QD_TRY(add(e, qd_add_normalizer, REPLACE("Regex", "\\\\A" QD_METASPACE, QD_METASPACE QD_METASPACE)));
    return add_metaspace(e, "always");
}

static qd_status read_sentencepiece(qd_text_encoder *e) {
    const qd_text_rules *rules = &e->files.rules;
    e->unknown_id = find_by_type(e, QD_PIECE_UNKNOWN);
    e->falls_back_to_bytes = find_by_type(e, QD_PIECE_BYTE) != QD_NO_ID;
    e->ignores_merges = find_by_type(e, QD_PIECE_USER) != QD_NO_ID;
    e->fuses_unknown = true;
    QD_TRY(qd_add_charsmap(e, &rules->charsmap));
    if (rules->removes_extra_spaces) {
        QD_TRY(add(e, qd_add_normalizer, REPLACE("Regex", " {2,}", " ")));
        QD_TRY(add(e, qd_add_normalizer, REPLACE("Regex", "\\\\A | \\\\z", "")));
    }
    if (rules->escapes_spaces) QD_TRY(add(e, qd_add_normalizer, ESCAPE_SPACES));
    if (rules->adds_space_prefix) QD_TRY(add_space_prefix(e));
    return qd_add_user_piece_splitter(e);
}

static qd_status read_ranks(qd_text_encoder *e) {
    if (!*e->files.pattern) return qd_fail("nothing says how a text is split for it; " QD_SAVE_AS_JSON);
    e->ignores_merges = true;
    QD_TRY(qd_recover_merges(&e->files));
    return add_byte_level(e, e->files.pattern, false);
}

static qd_status read_json_model(qd_text_encoder *e) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const json_object *model = qd_json_model(&e->files);
    for (size_t i = 0; i < QD_COUNT(affixes); i++) {
        const char *affix = qd_json_get_string(model, affixes[i]);
        if (affix && *affix)
            return qd_fail("its model has the %s '%s', which qdist cannot apply", affixes[i], affix);
    }
    if (qd_json_get_number(model, "dropout", 0) > 0)
        return qd_fail("its model has a dropout, so its ids are random");
    e->unknown_id = qd_find_own_token(e, qd_json_get_string(model, "unk_token"));
    if (e->files.kind == QD_UNIGRAM) e->unknown_id = find_by_type(e, QD_PIECE_UNKNOWN);
    e->falls_back_to_bytes = qd_json_get_flag(model, "byte_fallback", false);
    e->fuses_unknown = qd_json_get_flag(model, "fuse_unk", false);
    e->ignores_merges = e->files.ignores_merges;
    return QD_OK;
}

/* Some of Mistral's files have Llama's pattern by mistake, and their config asks for tekken's. */
static bool fixes_mistral_pattern(const qd_tokenizer *t) {
    static const char *const types[] = {"mistral", "mistral3", "ministral", NULL};
    return t->kind == QD_BYTE_LEVEL_BPE && qd_matches_any(qd_model_type(t), types) &&
           qd_json_get_flag(t->settings, "fix_mistral_regex", false);
}

static qd_status read_json(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    QD_TRY(read_json_model(e));
    QD_TRY(qd_add_normalizer(e, json_object_object_get(t->json, "normalizer")));
    if (fixes_mistral_pattern(t)) return add_byte_level(e, pattern_of("tekken"), false);
    return qd_add_splitter(e, json_object_object_get(t->json, "pre_tokenizer"));
}

qd_status qd_read_pipeline(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    if (t->kind == QD_WORD_PIECE || (t->json && t->kind != QD_UNIGRAM && !t->merges))
        return qd_fail("its model is neither BPE nor Unigram");
    QD_TRY(qd_find_rebuilding_class(t, &e->class));
    e->unknown_id = QD_NO_ID;
    if (e->class) return e->class->is_byte_level ? read_byte_level_class(e) : read_piece_class(e);
    return t->json ? read_json(e) : t->pattern ? read_ranks(e) : read_sentencepiece(e);
}
