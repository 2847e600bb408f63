#include "tokenizer.h"

#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "hf_config.h"
#include "tokenizer_parts.h"

#include <stdlib.h>
#include <string.h>

#define NUL_ESCAPE "\\u0000"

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

static qd_status describe_absence(qd_model *model, qd_text *entries) {
    if (qd_model_find_file(model, "vocab.json") || qd_model_find_file(model, "tekken.json"))
        return qd_fail("it has neither " QD_TOKENIZER_JSON " nor " QD_TOKENIZER_MODEL
                       "; write the first with "
                       "transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)");
    qd_gguf_put_text(entries, "tokenizer.ggml.model", "no_vocab");
    return qd_model_note(model, "it has no " QD_TOKENIZER_JSON " or " QD_TOKENIZER_MODEL
                                ", so the GGUF takes token ids but no text");
}

static qd_status describe_vocabulary(qd_tokenizer *t, qd_text *entries) {
    static const char *const models[] = {
        [QD_BYTE_LEVEL_BPE] = "gpt2", [QD_PIECE_BPE] = "llama", [QD_UNIGRAM] = "t5"};
    if (t->kind == QD_BYTE_LEVEL_BPE) {
        QD_TRY(qd_choose_pre_tokenizer(t));
        QD_TRY(qd_describe_merges(t, entries));
        qd_hide_false_stops(t);
    } else {
        QD_TRY(qd_fit_pieces(t));
        qd_describe_text_rules(t, entries);
    }
    qd_gguf_put_text(entries, "tokenizer.ggml.model", models[t->kind]);
    qd_gguf_put_text(entries, "tokenizer.ggml.pre", t->pre_tokenizer ? t->pre_tokenizer : "default");
    return qd_describe_tokens(t, entries);
}

static qd_status describe(qd_tokenizer *t, qd_text *entries) {
    const qd_side_file *pieces = qd_model_find_file(t->model, QD_TOKENIZER_MODEL);
    QD_TRY(load(t, QD_TOKENIZER_JSON, &t->json));
    if (!t->json && !pieces) return describe_absence(t->model, entries);
    QD_TRY(load(t, QD_TOKENIZER_CONFIG, &t->settings));
    QD_TRY(load(t, "special_tokens_map.json", &t->special_map));
    QD_TRY(load(t, "added_tokens.json", &t->added));
    QD_TRY(load(t, "chat_template.json", &t->legacy_template));
    QD_TRY(qd_load_json_file(t->model, QD_GENERATION_CONFIG, &t->generation));
    QD_NEED(t->tokens = calloc(t->n_tokens, sizeof *t->tokens));
    /* As in transformers. Extending a vocabulary changes tokenizer.json alone. */
    if (t->json)
        QD_TRY_IN(qd_read_tokenizer_json(t), QD_TOKENIZER_JSON);
    else
        QD_TRY(qd_read_tokenizer_model(t, pieces));
    QD_TRY(qd_read_added_tokens(t));
    QD_TRY_IN(describe_vocabulary(t, entries), "%s", qd_tokenizer_file(t));
    QD_TRY(qd_describe_special_tokens(t, entries));
    return qd_describe_chat_templates(t, entries);
}

qd_status qd_describe_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens,
                                const char *pre_tokenizer, qd_text *entries) {
    qd_tokenizer t = {.model = model, .config = config, .pre_tokenizer = pre_tokenizer, .n_tokens = n_tokens};
    qd_status status = describe(&t, entries);
    json_object *files[] = {t.json,       t.settings,        t.special_map, t.added,
                            t.generation, t.legacy_template, t.named};
    for (size_t i = 0; i < QD_COUNT(files); i++) json_object_put(files[i]);
    qd_text_free(&t.rules.charsmap);
    qd_dictionary_free(&t.ids);
    qd_arena_free(&t.arena);
    free(t.tokens);
    return status;
}
