#include "tokenizer.h"

#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "hf_config.h"
#include "tokenizer_parts.h"

#include <stdlib.h>
#include <string.h>

#define NUL_ESCAPE "\\u0000"

const char *const qd_tokenizer_models[] = {[QD_BYTE_LEVEL_BPE] = "gpt2",
                                           [QD_PIECE_BPE] = "llama",
                                           [QD_GEMMA4_BPE] = "gemma4",
                                           [QD_UNIGRAM] = "t5",
                                           [QD_WORD_PIECE] = "bert"};

/* json-c cuts a key short at a NUL too, so this looks at the text. The NUL alone is a piece of some real
 * vocabularies, and is taken for an empty token. */
static qd_status refuse_nul(const char *json) {
    const char *quote = json;
    for (const char *at = json; (at = strpbrk(at, "\"\\")) && at[1]; at += *at == '"' ? 1 : 2) {
        if (*at == '"') quote = at;
        if (qd_starts_with(at, NUL_ESCAPE) && !qd_starts_with(quote, "\"" NUL_ESCAPE "\""))
            return qd_fail("the token or chat template that starts %.*s " QD_NUL_CAUSE
                           "; remove the " NUL_ESCAPE " at byte %td",
                           (int)qd_min((uint64_t)(at - quote) + strlen(NUL_ESCAPE), 40), quote, at - json);
    }
    return QD_OK;
}

static qd_status load(const qd_tokenizer *t, const char *name, json_object **object) {
    QD_TRY(qd_load_json_file(t->model, name, object));
    if (!*object) return QD_OK;
    qd_text text = {0};
    qd_status status = qd_side_file_load(qd_model_find_file(t->model, name), &text);
    if (status == QD_OK && refuse_nul(text.data) != QD_OK) status = qd_fail("%s: %s", name, qd_message());
    qd_text_free(&text);
    return status;
}

/* Llama 3 and 4 give tiktoken's ranks the name of SentencePiece's file. */
static qd_status read_either(qd_tokenizer *t, const qd_text *content) {
    return qd_is_tiktoken(content) ? qd_read_tiktoken(t, content) : qd_read_sentencepiece(t, content);
}

static const qd_vocabulary_file *find_vocabulary_file(const qd_tokenizer *t) {
    static const qd_vocabulary_file files[] = {
        {.name = QD_TOKENIZER_MODEL, .read = read_either},
        {.name = "tiktoken.model", .read = qd_read_tiktoken},
        {.name = "tekken.json", .read = qd_read_tekken},
    };
    if (t->class && t->class->file.name && qd_model_find_file(t->model, t->class->file.name))
        return &t->class->file;
    for (size_t i = 0; i < QD_COUNT(files); i++)
        if (qd_model_find_file(t->model, files[i].name)) return &files[i];
    return NULL;
}

static qd_status read_vocabulary_file(qd_tokenizer *t) {
    const char *name = t->file->name;
    qd_text content = {0};
    qd_status status = qd_side_file_load(qd_model_find_file(t->model, name), &content);
    if (status == QD_OK) status = qd_check_not_placeholder(content.data, content.length, name);
    if (status == QD_OK && t->file->read(t, &content) != QD_OK)
        status = qd_fail("%s: %s", name, qd_message());
    qd_text_free(&content);
    return status;
}

static qd_status describe_absence(qd_tokenizer *t, qd_text *entries) {
    if (qd_model_find_file(t->model, "vocab.json"))
        return qd_fail("it has neither " QD_TOKENIZER_JSON " nor " QD_TOKENIZER_MODEL "; " QD_SAVE_AS_JSON);
    qd_gguf_put_text(entries, "tokenizer.ggml.model", "no_vocab");
    return qd_model_note(t->model, "it has no " QD_TOKENIZER_JSON " or " QD_TOKENIZER_MODEL
                                   ", so the GGUF takes token ids but no text");
}

static qd_status describe_vocabulary(qd_tokenizer *t, qd_text *entries) {
    if (t->kind == QD_BYTE_LEVEL_BPE) {
        if (t->pattern) QD_TRY(qd_recover_merges(t));
        QD_TRY(qd_choose_pre_tokenizer(t));
        qd_hide_false_stops(t);
    } else if (t->kind == QD_WORD_PIECE) {
        QD_TRY(qd_fit_word_pieces(t));
    } else {
        QD_TRY(qd_fit_pieces(t));
        qd_describe_text_rules(t, entries);
    }
    if (t->kind == QD_BYTE_LEVEL_BPE || t->kind == QD_GEMMA4_BPE) QD_TRY(qd_describe_merges(t, entries));
    qd_gguf_put_text(entries, "tokenizer.ggml.model", qd_tokenizer_models[t->kind]);
    qd_gguf_put_text(entries, "tokenizer.ggml.pre", t->pre_tokenizer ? t->pre_tokenizer : "default");
    return qd_describe_tokens(t, entries);
}

/* BERT's embedding of segments has these rows, and llama.cpp asks the tokenizer for their number. */
static void describe_segments(const qd_tokenizer *t, qd_text *entries) {
    static const char *const berts[] = {"bert", "roberta", "xlm-roberta", NULL};
    uint64_t count = 2;
    if (qd_json_get_count(t->config, "type_vocab_size", &count) || qd_matches_any(qd_model_type(t), berts))
        qd_gguf_put_count(entries, "tokenizer.ggml.token_type_count", (uint32_t)count);
}

qd_status qd_open_tokenizer(qd_tokenizer *t) {
    QD_TRY(load(t, QD_TOKENIZER_JSON, &t->json));
    QD_TRY(load(t, QD_TOKENIZER_CONFIG, &t->settings));
    t->class = qd_find_tokenizer_class(t);
    /* As in transformers. Extending a vocabulary changes tokenizer.json alone. */
    if (!t->json) t->file = find_vocabulary_file(t);
    if (!t->json && !t->file) return QD_OK;
    QD_TRY(load(t, "special_tokens_map.json", &t->special_map));
    QD_TRY(load(t, "added_tokens.json", &t->added));
    QD_TRY(load(t, "chat_template.json", &t->legacy_template));
    QD_TRY(qd_load_json_file(t->model, QD_GENERATION_CONFIG, &t->generation));
    QD_NEED(t->tokens = calloc(t->n_tokens, sizeof *t->tokens));
    return t->file ? read_vocabulary_file(t) : QD_OK;
}

void qd_close_tokenizer(qd_tokenizer *t) {
    json_object *files[] = {t->json,       t->settings,        t->special_map, t->added,
                            t->generation, t->legacy_template, t->named,       t->merges};
    for (size_t i = 0; i < QD_COUNT(files); i++) json_object_put(files[i]);
    qd_text_free(&t->rules.charsmap);
    qd_dictionary_free(&t->ids);
    qd_arena_free(&t->arena);
    free(t->tokens);
}

static qd_status describe(qd_tokenizer *t, qd_text *entries) {
    describe_segments(t, entries);
    QD_TRY(qd_open_tokenizer(t));
    if (!t->json && !t->file) return describe_absence(t, entries);
    if (t->json) QD_TRY_IN(qd_read_tokenizer_json(t), QD_TOKENIZER_JSON);
    QD_TRY(qd_read_added_tokens(t));
    QD_TRY(qd_describe_edge_rules(t, entries));
    QD_TRY_IN(describe_vocabulary(t, entries), "%s", t->file ? t->file->name : QD_TOKENIZER_JSON);
    QD_TRY(qd_describe_special_tokens(t, entries));
    return qd_describe_chat_templates(t, entries);
}

qd_status qd_describe_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens,
                                const char *pre_tokenizer, qd_text *entries) {
    qd_tokenizer t = {.model = model, .config = config, .pre_tokenizer = pre_tokenizer, .n_tokens = n_tokens};
    qd_status status = describe(&t, entries);
    qd_close_tokenizer(&t);
    return status;
}
