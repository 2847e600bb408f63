/* The tokens that have a role. llama.cpp can put only its BOS before a text and its EOS after it, so the
 * tokens that the tokenizer puts there get those roles, whatever the configs call them. */
#include "entries.h"
#include "file.h"
#include "tokenizer_parts.h"

#include <inttypes.h>

typedef struct {
    uint64_t id;
    size_t count;
} affix;

typedef struct {
    affix before, after;
} wrapping;

/* QD_NO_TOKEN unless it is an id. */
static uint64_t id_in(const json_object *list, size_t index) {
    json_object *id = index < qd_json_length(list) ? json_object_array_get_idx(list, index) : NULL;
    return json_object_is_type(id, json_type_int) ? (uint64_t)json_object_get_int64(id) : QD_NO_TOKEN;
}

static void extend(affix *side, uint64_t id, size_t count) {
    if (count) side->id = id;
    side->count += count;
}

static qd_status read_template(const json_object *processor, const json_object *items, wrapping *w) {
    json_object *meanings = qd_json_get(processor, "special_tokens", json_type_object);
    size_t n_texts = 0;
    for (size_t i = 0; i < qd_json_length(items); i++) {
        json_object *item = json_object_array_get_idx(items, i);
        const char *name = qd_json_get_string(qd_json_get(item, "SpecialToken", json_type_object), "id");
        n_texts += !name;
        if (!name) continue;
        json_object *ids = qd_json_get(qd_json_get(meanings, name, json_type_object), "ids", json_type_array);
        if (!ids) return qd_fail("its post_processor gives no id for '%s'; " QD_DAMAGED, name);
        extend(n_texts ? &w->after : &w->before, id_in(ids, 0), qd_json_length(ids));
    }
    if (n_texts == 1) return QD_OK;
    return qd_fail("its post_processor has the text %zu times, and llama.cpp has it once; " QD_NOT_IN_GGUF,
                   n_texts);
}

static qd_status read_processor(const json_object *processor, wrapping *w) {
    json_object *sequence = qd_json_get(processor, "processors", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        QD_TRY(read_processor(json_object_array_get_idx(sequence, i), w));
    /* BERT's and RoBERTa's processors give each as a text and an id. */
    json_object *first = qd_json_get(processor, "cls", json_type_array),
                *last = qd_json_get(processor, "sep", json_type_array);
    extend(&w->before, id_in(first, 1), first != NULL);
    extend(&w->after, id_in(last, 1), last != NULL);
    json_object *items = qd_json_get(processor, "single", json_type_array);
    return items ? read_template(processor, items, w) : QD_OK;
}

static qd_status check_affix(const qd_tokenizer *t, affix side, const char *where) {
    if (side.count > 1)
        return qd_fail(
            "its post_processor puts %zu tokens %s a text, and llama.cpp can put only one; " QD_NOT_IN_GGUF,
            side.count, where);
    if (side.count && side.id >= t->n_tokens)
        return qd_fail(
            "its post_processor puts a token %s a text that is beyond the model's vocab_size of %" PRIu64
            "; use the tokenizer that was saved with these weights",
            where, t->n_tokens);
    return QD_OK;
}

/* Beside a tokenizer.json, transformers ignores add_bos_token and add_eos_token. */
static qd_status read_json_wrapping(const qd_tokenizer *t, wrapping *w) {
    QD_TRY(read_processor(qd_json_get(t->json, "post_processor", json_type_object), w));
    QD_TRY(check_affix(t, w->before, "before"));
    QD_TRY(check_affix(t, w->after, "after"));
    bool adds_bos = w->before.count, adds_eos = w->after.count;
    if (qd_json_get_flag(t->settings, "add_bos_token", adds_bos) == adds_bos &&
        qd_json_get_flag(t->settings, "add_eos_token", adds_eos) == adds_eos)
        return QD_OK;
    return qd_model_note(t->model, QD_TOKENIZER_CONFIG
                         "'s add_bos_token or add_eos_token contradicts " QD_TOKENIZER_JSON
                         "; the GGUF follows the latter, as transformers 5 does");
}

static uint64_t find_named(const qd_tokenizer *t, const char *key, const char *piece) {
    const char *text = qd_named_token(t, key);
    return qd_find_token(t, text ? text : piece);
}

static uint64_t or_configured(const qd_tokenizer *t, uint64_t id, const char *key) {
    if (id == QD_NO_TOKEN) qd_json_get_count(t->config, key, &id);
    return id < t->n_tokens ? id : QD_NO_TOKEN;
}

/* The one that the tokenizer's model itself gives for a character without a piece. */
static uint64_t find_unknown(const qd_tokenizer *t) {
    for (uint64_t id = 0; id < t->n_tokens; id++)
        if (t->tokens[id].type == QD_PIECE_UNKNOWN) return id;
    uint64_t id = or_configured(t, find_named(t, "unk_token", NULL), "unk_token_id");
    /* llama.cpp's Unigram would take the token 2 for it, and shorten each run of that to one. */
    return id == QD_NO_TOKEN && t->kind == QD_UNIGRAM ? qd_find_spare_token(t) : id;
}

static void put_id(qd_text *entries, const char *key, uint64_t id) {
    if (id != QD_NO_TOKEN) qd_gguf_put_count(entries, key, (uint32_t)id);
}

qd_status qd_describe_special_tokens(qd_tokenizer *t, qd_text *entries) {
    t->bos_id = or_configured(t, find_named(t, "bos_token", t->bos_piece), "bos_token_id");
    t->eos_id = find_named(t, "eos_token", t->eos_piece);
    wrapping w = {0};
    if (t->json) {
        QD_TRY_IN(read_json_wrapping(t, &w), QD_TOKENIZER_JSON);
    } else {
        bool has_bos = find_named(t, "bos_token", t->bos_piece) != QD_NO_TOKEN;
        extend(&w.before, t->bos_id, has_bos && qd_json_get_flag(t->settings, "add_bos_token", true));
        extend(&w.after, t->eos_id,
               t->eos_id != QD_NO_TOKEN && qd_json_get_flag(t->settings, "add_eos_token", false));
    }
    if (w.before.count) t->bos_id = w.before.id;
    if (w.after.count) t->eos_id = w.after.id;
    QD_TRY(qd_describe_stop_tokens(t, entries));
    put_id(entries, "tokenizer.ggml.bos_token_id", t->bos_id);
    put_id(entries, "tokenizer.ggml.unknown_token_id", find_unknown(t));
    put_id(entries, "tokenizer.ggml.padding_token_id",
           or_configured(t, find_named(t, "pad_token", NULL), "pad_token_id"));
    qd_gguf_put(entries, "tokenizer.ggml.add_bos_token", QD_GGUF_BOOL, &(bool){w.before.count});
    qd_gguf_put(entries, "tokenizer.ggml.add_eos_token", QD_GGUF_BOOL, &(bool){w.after.count});
    return QD_OK;
}
