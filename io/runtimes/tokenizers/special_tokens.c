/* The tokens that have a role. llama.cpp can put only its BOS before a text and its EOS after it, so the
 * tokens that the tokenizer puts there get those roles, whatever the configs call them. */
#include "entries.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "tokenizer_parts.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    uint64_t id;
    size_t count;
} affix;

typedef struct {
    affix before, after;
    bool doubles_separator; /* between two texts, as RoBERTa does */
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

static size_t count_separators(const json_object *pair) {
    size_t n_texts = 0, count = 0;
    for (size_t i = 0; i < qd_json_length(pair); i++) {
        bool is_text = qd_json_get(json_object_array_get_idx(pair, i), "Sequence", json_type_object);
        n_texts += is_text;
        count += !is_text && n_texts == 1;
    }
    return count;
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
    const char *type = qd_json_get_string(processor, "type");
    w->doubles_separator |= (type && strcmp(type, "RobertaProcessing") == 0) ||
                            count_separators(qd_json_get(processor, "pair", json_type_array)) == 2;
    json_object *items = qd_json_get(processor, "single", json_type_array);
    return items ? read_template(processor, items, w) : QD_OK;
}

bool qd_json_adds_bos(const qd_tokenizer *t) {
    wrapping w = {0};
    return read_processor(qd_json_get(t->json, "post_processor", json_type_object), &w) == QD_OK &&
           w.before.count;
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

static void extend_by_name(const qd_tokenizer *t, affix *side, const char *key) {
    uint64_t id = key ? find_named(t, key, NULL) : QD_NO_TOKEN;
    extend(side, id, id != QD_NO_TOKEN);
}

/* llama.cpp joins a query and a document with the EOS, and then with the separator if it is to add one. */
static qd_status describe_encoder_tokens(const qd_tokenizer *t, const wrapping *w, qd_text *entries) {
    bool is_enclosed = w->before.count && w->after.count;
    if (t->kind == QD_WORD_PIECE && (!is_enclosed || find_unknown(t) == QD_NO_TOKEN))
        return qd_fail(
            "its WordPiece tokenizer lacks an unknown token, or one such as [CLS] before a text or "
            "[SEP] after it, and llama.cpp always uses all three; " QD_NOT_IN_GGUF);
    put_id(entries, "tokenizer.ggml.mask_token_id", find_named(t, "mask_token", NULL));
    if (!is_enclosed) return QD_OK;
    put_id(entries, "tokenizer.ggml.seperator_token_id", w->after.id);
    qd_gguf_put(entries, "tokenizer.ggml.add_sep_token", QD_GGUF_BOOL, &w->doubles_separator);
    return QD_OK;
}

static void read_file_wrapping(const qd_tokenizer *t, wrapping *w) {
    if (t->class && t->file == &t->class->file) {
        extend_by_name(t, &w->before, t->class->before);
        extend_by_name(t, &w->after, t->class->after);
        w->doubles_separator = t->class->doubles_separator;
        return;
    }
    bool has_bos = find_named(t, "bos_token", t->bos_piece) != QD_NO_TOKEN;
    extend(&w->before, t->bos_id, has_bos && qd_json_get_flag(t->settings, "add_bos_token", t->adds_bos));
    extend(&w->after, t->eos_id,
           t->eos_id != QD_NO_TOKEN && qd_json_get_flag(t->settings, "add_eos_token", false));
}

static void find_named_ends(qd_tokenizer *t) {
    t->bos_id = or_configured(t, find_named(t, "bos_token", t->bos_piece), "bos_token_id");
    t->eos_id = find_named(t, "eos_token", t->eos_piece);
}

qd_status qd_find_text_ends(qd_tokenizer *t, bool *adds_bos) {
    find_named_ends(t);
    wrapping w = {0};
    if (t->json)
        QD_TRY(read_processor(qd_json_get(t->json, "post_processor", json_type_object), &w));
    else
        read_file_wrapping(t, &w);
    /* GLM puts two tokens there, and llama.cpp leaves both to the chat template. */
    *adds_bos = w.before.count == 1;
    if (*adds_bos) {
        QD_TRY(check_affix(t, w.before, "before"));
        t->bos_id = w.before.id;
    }
    if (w.after.count == 1) t->eos_id = w.after.id;
    if (t->eos_id == QD_NO_TOKEN) t->eos_id = id_in(json_object_object_get(t->config, "eos_token_id"), 0);
    t->eos_id = or_configured(t, t->eos_id, "eos_token_id");
    return QD_OK;
}

qd_status qd_describe_special_tokens(qd_tokenizer *t, qd_text *entries) {
    find_named_ends(t);
    wrapping w = {0};
    if (t->json)
        QD_TRY_IN(read_json_wrapping(t, &w), QD_TOKENIZER_JSON);
    else
        read_file_wrapping(t, &w);
    if (w.before.count) t->bos_id = w.before.id;
    if (w.after.count) t->eos_id = w.after.id;
    QD_TRY(qd_describe_stop_tokens(t, entries));
    put_id(entries, "tokenizer.ggml.bos_token_id", t->bos_id);
    put_id(entries, "tokenizer.ggml.unknown_token_id", find_unknown(t));
    put_id(entries, "tokenizer.ggml.padding_token_id",
           or_configured(t, find_named(t, "pad_token", NULL), "pad_token_id"));
    qd_gguf_put(entries, "tokenizer.ggml.add_bos_token", QD_GGUF_BOOL, &(bool){w.before.count});
    qd_gguf_put(entries, "tokenizer.ggml.add_eos_token", QD_GGUF_BOOL, &(bool){w.after.count});
    return describe_encoder_tokens(t, &w, entries);
}

/* Where generation stops. llama.cpp reads no list: it stops at the tokens under six keys, and at those with
 * certain texts. Ollama's own engine stops at the EOS and at the list eos_token_ids. */

/* Those with the fewest other uses come first. The last two are also parts of a prompt for infilling. */
static const char *const keys[] = {"tokenizer.ggml.eos_token_id",     "tokenizer.ggml.eom_token_id",
                                   "tokenizer.ggml.eot_token_id",     "tokenizer.ggml.fim_pad_token_id",
                                   "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"};
enum { N_INFILL_KEYS = 2, MAX_STOPS = 32 };

static const char *const known_texts[] = {"<|eot_id|>",      "<|eom_id|>",    "<|im_end|>", "<|endoftext|>",
                                          "<|end_of_text|>", "<end_of_turn>", "<EOT>",      "<eos>",
                                          "<|return|>",      "<|call|>"};

typedef struct {
    const qd_tokenizer *tokenizer;
    int32_t ids[MAX_STOPS];
    size_t count;
    int32_t keyed[QD_COUNT(keys)];
    size_t n_keyed, n_keys;
} stop_list;

_Static_assert(QD_COUNT(keys) + QD_COUNT(known_texts) <= MAX_STOPS, "each stop has a key or a known text");

static bool is_known(const qd_token *token) {
    for (size_t i = 0; token->text && i < QD_COUNT(known_texts); i++)
        if (strcmp(token->text, known_texts[i]) == 0) return true;
    return false;
}

/* llama.cpp takes a token with such a text for a stop, whatever its type, and cuts it out of prompts. Qwen
 * has an ordinary "</s>". Every splitting rule cuts through these texts, so a filler can stand in. */
void qd_hide_false_stops(qd_tokenizer *t) {
    static const char *const more_texts[] = {"</s>", "<|end|>", NULL};
    for (qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++)
        if (token->type == QD_PIECE_NORMAL && (is_known(token) || qd_matches_any(token->text, more_texts)))
            *token = (qd_token){0};
}

static bool can_infill(const qd_tokenizer *t) {
    for (const qd_token *token = t->tokens; token < t->tokens + t->n_tokens; token++)
        if (token->text && token->type != QD_PIECE_NORMAL && strstr(token->text, "fim")) return true;
    return false;
}

/* False if there is no room for it. The model cannot produce an id beyond its own. */
static bool add_stop(stop_list *s, uint64_t id) {
    if (id >= s->tokenizer->n_tokens) return true;
    for (size_t i = 0; i < s->count; i++)
        if ((uint64_t)s->ids[i] == id) return true;
    if (s->count == 0 || !is_known(&s->tokenizer->tokens[id])) {
        if (s->n_keyed == s->n_keys) return false;
        s->keyed[s->n_keyed++] = (int32_t)id;
    }
    s->ids[s->count++] = (int32_t)id;
    return true;
}

/* transformers takes one value or a list wherever these are used. */
static size_t n_items(const json_object *value) {
    return json_object_is_type(value, json_type_array) ? qd_json_length(value) : value != NULL;
}

static json_object *item_at(json_object *value, size_t index) {
    return json_object_is_type(value, json_type_array) ? json_object_array_get_idx(value, index) : value;
}

static qd_status add_needed_stop(stop_list *s, uint64_t id) {
    if (add_stop(s, id)) return QD_OK;
    return qd_fail("llama.cpp can be given only %zu stop tokens, and would run on past the token %" PRIu64
                   "; list only those that the model needs",
                   s->n_keys, id);
}

static qd_status add_ids(stop_list *s, json_object *ids) {
    for (size_t i = 0; i < n_items(ids); i++) {
        json_object *id = item_at(ids, i);
        bool is_whole = json_object_is_type(id, json_type_double) &&
                        json_object_get_double(id) == floor(json_object_get_double(id));
        if (!is_whole && !json_object_is_type(id, json_type_int))
            return qd_fail(
                "its eos_token_id is not a whole number or a list of them; write the ids without quotes");
        QD_TRY(add_needed_stop(s, (uint64_t)json_object_get_int64(id)));
    }
    return QD_OK;
}

static bool is_added(const qd_tokenizer *t, uint64_t id) {
    return id < t->n_tokens &&
           (t->tokens[id].type == QD_PIECE_CONTROL || t->tokens[id].type == QD_PIECE_USER);
}

static qd_status add_strings(stop_list *s, json_object *strings) {
    for (size_t i = 0; i < n_items(strings); i++) {
        uint64_t id = qd_find_token(s->tokenizer, qd_json_as_string(item_at(strings, i)));
        if (is_added(s->tokenizer, id)) QD_TRY(add_needed_stop(s, id));
    }
    return QD_OK;
}

static bool holds_stop(const stop_list *s, const char *text) {
    for (size_t i = 0; i < s->count; i++)
        if (is_added(s->tokenizer, (uint64_t)s->ids[i]) && strstr(text, s->tokenizer->tokens[s->ids[i]].text))
            return true;
    return false;
}

/* Generation cannot get past a string that has a stop token in it. */
static qd_status check_strings(const stop_list *s, json_object *strings) {
    for (size_t i = 0; i < n_items(strings); i++) {
        const char *text = qd_json_as_string(item_at(strings, i));
        if (text && *text && !holds_stop(s, text))
            return qd_fail(
                "GGUF can stop only at a token, so llama.cpp would run on past '%s'; take it out of "
                "stop_strings, and give it to llama.cpp as --reverse-prompt or a request's stop",
                text);
    }
    return QD_OK;
}

/* transformers reads config.json's only if generation_config.json has none. Otherwise they may be stale, so
 * they count only if they are no ordinary text and there is room. */
static qd_status collect(stop_list *s) {
    const qd_tokenizer *t = s->tokenizer;
    json_object *generated = json_object_object_get(t->generation, "eos_token_id"),
                *configured = json_object_object_get(t->config, "eos_token_id"),
                *strings = json_object_object_get(t->generation, "stop_strings");
    add_stop(s, t->eos_id);
    QD_TRY_IN(add_ids(s, generated ? generated : configured), "%s",
              generated ? QD_GENERATION_CONFIG : QD_HF_CONFIG);
    QD_TRY_IN(add_strings(s, strings), QD_GENERATION_CONFIG);
    add_stop(s, qd_find_token(t, qd_named_token(t, "eos_token")));
    for (size_t i = 0; i < n_items(configured); i++) {
        json_object *id = item_at(configured, i);
        if (json_object_is_type(id, json_type_int) && is_added(t, (uint64_t)json_object_get_int64(id)))
            add_stop(s, (uint64_t)json_object_get_int64(id));
    }
    QD_TRY_IN(check_strings(s, strings), QD_GENERATION_CONFIG);
    /* Without the key, llama.cpp would stop at a fixed id, which is a comma in many vocabularies. */
    if (!s->count) add_stop(s, qd_find_spare_token(t));
    if (s->count) return QD_OK;
    return qd_fail("it has no special token, so llama.cpp would stop at an ordinary one; set eos_token_id "
                   "in " QD_HF_CONFIG);
}

qd_status qd_describe_stop_tokens(qd_tokenizer *t, qd_text *entries) {
    stop_list s = {.tokenizer = t, .n_keys = QD_COUNT(keys) - (can_infill(t) ? N_INFILL_KEYS : 0)};
    QD_TRY(collect(&s));
    t->eos_id = (uint64_t)s.ids[0];
    for (size_t i = 0; i < s.n_keyed; i++) qd_gguf_put_count(entries, keys[i], (uint32_t)s.keyed[i]);
    if (s.count == 1) return QD_OK;
    qd_gguf_put_array(entries, "tokenizer.ggml.eos_token_ids", QD_GGUF_I32, s.count);
    qd_text_append(entries, s.ids, s.count * sizeof *s.ids);
    return QD_OK;
}
