#include "tokenizer.h"

#include "arithmetic.h"
#include "dictionary.h"
#include "entries.h"
#include "file.h"
#include "hf_config.h"
#include "names.h"
#include "sentencepiece.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAST_FILE "tokenizer.json"
#define PIECES_FILE "tokenizer.model"
#define NEVER_MERGED (-1e9F)

typedef struct {
    qd_model *model;
    const json_object *config;
    qd_text *entries;
    json_object *fast, *settings, *special, *added; /* the files, or NULL */
    json_object *bpe;                               /* the model in `fast`, if it is one */
    qd_text pieces_file, merge;
    qd_piece *tokens; /* an id that nothing has gets no text */
    uint64_t n_tokens, n_pieces;
    qd_mention beyond;
    qd_dictionary ids;
} tokenizer;

static qd_status refuse_id(const tokenizer *t) {
    return qd_fail("it has more tokens than the model's vocab_size of %" PRIu64
                   "; use the tokenizer that was saved with these weights",
                   t->n_tokens);
}

static qd_status add_piece(void *context, const qd_piece *piece) {
    tokenizer *t = context;
    if (t->n_pieces == t->n_tokens) return refuse_id(t);
    t->tokens[t->n_pieces++] = *piece;
    return QD_OK;
}

static qd_status read_vocabulary(tokenizer *t, bool has_byte_tokens) {
    json_object *vocabulary = qd_json_get(t->bpe, "vocab", json_type_object);
    const char *unknown = qd_json_get_string(t->bpe, "unk_token");
    if (!vocabulary) return qd_fail("its model has no vocab; " QD_DAMAGED);
    json_object_object_foreach(vocabulary, text, value) {
        uint64_t id = (uint64_t)json_object_get_int64(value);
        if (id >= t->n_tokens) return refuse_id(t);
        t->tokens[id] = (qd_piece){text, strlen(text), NEVER_MERGED, QD_PIECE_NORMAL};
        if (has_byte_tokens && fnmatch("<0x[0-9A-F][0-9A-F]>", text, 0) == 0)
            t->tokens[id].type = QD_PIECE_BYTE;
        if (has_byte_tokens && unknown && strcmp(text, unknown) == 0) t->tokens[id].type = QD_PIECE_UNKNOWN;
    }
    return QD_OK;
}

/* Leaves "LEFT RIGHT" in t->merge, whether the file has that or a pair. */
static qd_status read_merge(tokenizer *t, json_object *merge) {
    bool is_pair = qd_json_length(merge) == 2;
    const char *left = qd_json_as_string(is_pair ? json_object_array_get_idx(merge, 0) : merge);
    const char *right = is_pair ? qd_json_as_string(json_object_array_get_idx(merge, 1)) : "";
    if (!left || !right || (!is_pair && !strchr(left, ' ')))
        return qd_fail("a merge is not two tokens; " QD_DAMAGED);
    t->merge.length = 0;
    qd_text_add(&t->merge, left);
    qd_text_add(&t->merge, is_pair ? " " : "");
    qd_text_add(&t->merge, right);
    return qd_text_status(&t->merge);
}

static qd_status describe_merges(tokenizer *t) {
    json_object *merges = qd_json_get(t->bpe, "merges", json_type_array);
    qd_gguf_put_array(t->entries, "tokenizer.ggml.merges", QD_GGUF_STRING, qd_json_length(merges));
    for (size_t i = 0; i < qd_json_length(merges); i++) {
        QD_TRY(read_merge(t, json_object_array_get_idx(merges, i)));
        qd_gguf_add_string(t->entries, t->merge.data, t->merge.length);
    }
    return QD_OK;
}

/* llama.cpp first joins the pair whose result scores highest. */
static qd_status score_by_merges(tokenizer *t) {
    json_object *merges = qd_json_get(t->bpe, "merges", json_type_array),
                *vocabulary = qd_json_get(t->bpe, "vocab", json_type_object);
    for (size_t i = qd_json_length(merges); i-- > 0;) {
        QD_TRY(read_merge(t, json_object_array_get_idx(merges, i)));
        char *space = strchr(t->merge.data, ' ');
        memmove(space, space + 1, strlen(space));
        uint64_t id;
        if (qd_json_get_count(vocabulary, t->merge.data, &id)) t->tokens[id].score = -(float)i;
    }
    return QD_OK;
}

static void add_token(tokenizer *t, const char *text, uint64_t id, bool is_special) {
    if (!text) return;
    if (id >= t->n_tokens) qd_mention_add(&t->beyond, text);
    if (id >= t->n_tokens) return;
    qd_piece *token = &t->tokens[id];
    if (token->text && (token->type == QD_PIECE_UNKNOWN || token->type == QD_PIECE_BYTE)) return;
    bool is_control =
        is_special || fnmatch("<|*|>", text, 0) == 0 || (token->text && token->type == QD_PIECE_CONTROL);
    *token = (qd_piece){text, strlen(text), token->score, is_control ? QD_PIECE_CONTROL : QD_PIECE_USER};
}

static void add_described_token(tokenizer *t, const json_object *token, uint64_t id) {
    add_token(t, qd_json_get_string(token, "content"), id, qd_json_get_flag(token, "special", false));
}

/* Three files may list them, of which the later know more. */
static void read_added_tokens(tokenizer *t) {
    if (t->added) {
        json_object_object_foreach(t->added, text, id)
            add_token(t, text, (uint64_t)json_object_get_int64(id), false);
    }
    json_object *listed = qd_json_get(t->fast, "added_tokens", json_type_array);
    for (size_t i = 0; i < qd_json_length(listed); i++) {
        json_object *token = json_object_array_get_idx(listed, i);
        uint64_t id;
        if (qd_json_get_count(token, "id", &id)) add_described_token(t, token, id);
    }
    json_object *by_id = qd_json_get(t->settings, "added_tokens_decoder", json_type_object);
    if (by_id) {
        json_object_object_foreach(by_id, id, token) add_described_token(t, token, strtoull(id, NULL, 10));
    }
}

/* llama.cpp aborts on a repeat. */
static qd_status check_distinct(tokenizer *t) {
    for (uint64_t id = 0, first; id < t->n_tokens; id++) {
        const qd_piece *token = &t->tokens[id];
        if (!token->text || memchr(token->text, '\0', token->length)) continue;
        const char *text = qd_arena_copy(&t->ids.keys, token->text, token->length);
        QD_NEED(text);
        if (qd_dictionary_find(&t->ids, text, &first))
            return qd_fail("its tokenizer has '%s' at the ids %" PRIu64 " and %" PRIu64
                           ", which llama.cpp cannot load; rename one of them",
                           text, first, id);
        QD_TRY(qd_dictionary_add(&t->ids, text, id));
    }
    return QD_OK;
}

static void describe_tokens(tokenizer *t, bool has_scores) {
    qd_gguf_put_array(t->entries, "tokenizer.ggml.tokens", QD_GGUF_STRING, t->n_tokens);
    for (uint64_t id = 0; id < t->n_tokens; id++) {
        const qd_piece *token = &t->tokens[id];
        char filler[32];
        size_t length =
            token->text ? token->length : (size_t)snprintf(filler, sizeof filler, "[PAD%" PRIu64 "]", id);
        qd_gguf_add_string(t->entries, token->text ? token->text : filler, length);
    }
    qd_gguf_put_array(t->entries, "tokenizer.ggml.token_type", QD_GGUF_I32, t->n_tokens);
    for (const qd_piece *token = t->tokens; token < t->tokens + t->n_tokens; token++)
        qd_text_append(t->entries, &(int32_t){token->text ? (int32_t)token->type : QD_PIECE_UNUSED},
                       sizeof(int32_t));
    if (has_scores) qd_gguf_put_array(t->entries, "tokenizer.ggml.scores", QD_GGUF_F32, t->n_tokens);
    for (const qd_piece *token = t->tokens; has_scores && token < t->tokens + t->n_tokens; token++)
        qd_text_append(t->entries, &(float){token->text ? token->score : NEVER_MERGED}, sizeof(float));
}

static const char *special_text(const json_object *file, const char *key) {
    const char *text = qd_json_get_string(file, key);
    return text ? text : qd_json_get_string(qd_json_get(file, key, json_type_object), "content");
}

/* UINT64_MAX if there is none. */
static uint64_t find_special_id(const tokenizer *t, const char *text_key, const char *id_key) {
    const char *text = special_text(t->settings, text_key);
    if (!text) text = special_text(t->special, text_key);
    for (uint64_t id = t->n_tokens; text && id-- > 0;)
        if (t->tokens[id].text &&
            qd_gguf_equals((qd_gguf_bytes){t->tokens[id].text, t->tokens[id].length}, text))
            return id;
    uint64_t ids[QD_MAX_DIMS] = {UINT64_MAX};
    if (!qd_json_get_count(t->config, id_key, ids))
        qd_json_get_counts(t->config, id_key, ids, QD_COUNT(ids), &(size_t){0});
    return ids[0];
}

/* Whether tokenizer.json puts a special token at that end of a text. */
static bool wraps_text(const json_object *processor, bool at_start) {
    json_object *sequence = qd_json_get(processor, "processors", json_type_array),
                *single = qd_json_get(processor, "single", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        if (wraps_text(json_object_array_get_idx(sequence, i), at_start)) return true;
    size_t n = qd_json_length(single);
    return n > 1 && qd_json_get(json_object_array_get_idx(single, at_start ? 0 : n - 1), "SpecialToken",
                                json_type_object);
}

static qd_status describe_special_tokens(tokenizer *t, bool has_scores) {
    static const char *const keys[][3] = {{"bos_token", "bos_token_id", "tokenizer.ggml.bos_token_id"},
                                          {"eos_token", "eos_token_id", "tokenizer.ggml.eos_token_id"},
                                          {"unk_token", "unk_token_id", "tokenizer.ggml.unknown_token_id"},
                                          {"pad_token", "pad_token_id", "tokenizer.ggml.padding_token_id"}};
    for (size_t i = 0; i < QD_COUNT(keys); i++) {
        uint64_t id = find_special_id(t, keys[i][0], keys[i][1]);
        if (id < t->n_tokens) qd_gguf_put_count(t->entries, keys[i][2], (uint32_t)id);
    }
    json_object *processor = qd_json_get(t->fast, "post_processor", json_type_object);
    bool adds_bos = qd_json_get_flag(t->settings, "add_bos_token", !t->fast || wraps_text(processor, true));
    bool adds_eos = qd_json_get_flag(t->settings, "add_eos_token", wraps_text(processor, false));
    qd_gguf_put(t->entries, "tokenizer.ggml.add_bos_token", QD_GGUF_BOOL, &adds_bos);
    qd_gguf_put(t->entries, "tokenizer.ggml.add_eos_token", QD_GGUF_BOOL, &adds_eos);
    const char *prepends =
        qd_json_get_string(qd_json_get(t->fast, "pre_tokenizer", json_type_object), "prepend_scheme");
    bool adds_space =
        qd_json_get_flag(t->settings, "add_prefix_space", !prepends || strcmp(prepends, "never") != 0);
    if (has_scores) qd_gguf_put(t->entries, "tokenizer.ggml.add_space_prefix", QD_GGUF_BOOL, &adds_space);
    if (!t->fast || (adds_bos == wraps_text(processor, true) && adds_eos == wraps_text(processor, false)))
        return QD_OK;
    return qd_model_note(t->model,
                         "tokenizer_config.json's add_bos_token or add_eos_token contradicts " FAST_FILE
                         "; the GGUF follows the former, and transformers may follow the latter");
}

static qd_status read_byte_level(tokenizer *t, const char **pre_tokenizer) {
    if (*pre_tokenizer && !qd_is_known_pre_tokenizer(*pre_tokenizer))
        QD_TRY(qd_model_note(
            t->model, "qdist does not know the pre-tokenizer '%s'; llama.cpp loads the file only if it does",
            *pre_tokenizer));
    if (!*pre_tokenizer) QD_TRY(qd_name_pre_tokenizer(t->fast, pre_tokenizer));
    QD_TRY(read_vocabulary(t, false));
    return describe_merges(t);
}

static qd_status read_with_byte_tokens(tokenizer *t) {
    if (!t->bpe) return qd_fail("its model is not BPE; add the " PIECES_FILE " that it was made from");
    QD_TRY(read_vocabulary(t, true));
    return score_by_merges(t);
}

static qd_status read_pieces(tokenizer *t, const qd_side_file *file) {
    QD_TRY(qd_side_file_load(file, &t->pieces_file));
    QD_TRY(qd_check_not_placeholder(t->pieces_file.data, t->pieces_file.length, PIECES_FILE));
    QD_TRY_IN(qd_each_piece(&t->pieces_file, add_piece, t), PIECES_FILE);
    return QD_OK;
}

static qd_status describe_absence(tokenizer *t) {
    if (qd_model_find_file(t->model, "vocab.json") || qd_model_find_file(t->model, "tekken.json"))
        return qd_fail("it has neither " FAST_FILE " nor " PIECES_FILE "; write the first with "
                       "transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)");
    qd_gguf_put_text(t->entries, "tokenizer.ggml.model", "no_vocab");
    return qd_model_note(t->model, "it has no " FAST_FILE " or " PIECES_FILE
                                   ", so the GGUF takes token ids but no text");
}

static qd_status describe(tokenizer *t, const char *pre_tokenizer) {
    QD_TRY(qd_load_json_file(t->model, FAST_FILE, &t->fast));
    QD_TRY(qd_load_json_file(t->model, "tokenizer_config.json", &t->settings));
    QD_TRY(qd_load_json_file(t->model, "special_tokens_map.json", &t->special));
    QD_TRY(qd_load_json_file(t->model, "added_tokens.json", &t->added));
    const qd_side_file *pieces = qd_model_find_file(t->model, PIECES_FILE);
    if (!t->fast && !pieces) return describe_absence(t);
    QD_NEED(t->tokens = calloc(t->n_tokens, sizeof *t->tokens));
    t->bpe = qd_json_get(t->fast, "model", json_type_object);
    if (!qd_json_get(t->bpe, "merges", json_type_array)) t->bpe = NULL;
    bool is_byte_level = t->bpe && !qd_json_get_flag(t->bpe, "byte_fallback", false);
    if (!is_byte_level && pieces)
        QD_TRY(read_pieces(t, pieces));
    else
        QD_TRY_IN(is_byte_level ? read_byte_level(t, &pre_tokenizer) : read_with_byte_tokens(t), FAST_FILE);
    read_added_tokens(t);
    QD_TRY(check_distinct(t));
    qd_gguf_put_text(t->entries, "tokenizer.ggml.model", is_byte_level ? "gpt2" : "llama");
    qd_gguf_put_text(t->entries, "tokenizer.ggml.pre", pre_tokenizer ? pre_tokenizer : "default");
    describe_tokens(t, !is_byte_level);
    QD_TRY(describe_special_tokens(t, !is_byte_level));
    QD_TRY(qd_mention_note(&t->beyond, t->model, "left out, as added tokens beyond the model's vocab_size"));
    return qd_describe_chat_templates(t->model, t->settings, t->entries);
}

qd_status qd_describe_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens,
                                const char *pre_tokenizer, qd_text *entries) {
    tokenizer t = {model, config, entries, .n_tokens = n_tokens};
    qd_status status = describe(&t, pre_tokenizer);
    json_object *files[] = {t.fast, t.settings, t.special, t.added};
    for (size_t i = 0; i < QD_COUNT(files); i++) json_object_put(files[i]);
    qd_text_free(&t.pieces_file);
    qd_text_free(&t.merge);
    qd_dictionary_free(&t.ids);
    free(t.tokens);
    return status;
}
