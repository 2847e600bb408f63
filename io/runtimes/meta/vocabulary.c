/* Meta and Mistral ship a bare vocabulary, of SentencePiece or tiktoken, and keep the rest in their code. It
 * becomes a tokenizer.json by way of GGUF's entries, which qdist can make of each kind and write back. */
#include "params.h"

#include "arithmetic.h"
#include "file.h"
#include "tokenizer.h"

#include <inttypes.h>
#include <string.h>

#define VOCABULARY "tokenizer.model"

enum { N_SPECIAL_TOKENS = 256 };

/* Llama 3's follow the ranks, and those without a name are numbered in turn. 3.1 named three more. */
static const struct {
    const char *name;
    bool is_new;
} special_tokens[] = {
    [0] = {"begin_of_text"},   [1] = {"end_of_text"},       [4] = {"finetune_right_pad_id", true},
    [6] = {"start_header_id"}, [7] = {"end_header_id"},     [8] = {"eom_id", true},
    [9] = {"eot_id"},          [10] = {"python_tag", true},
};

typedef struct {
    qd_model *model, bare;
    const json_object *config;
    uint64_t n_tokens;
    qd_text text, entries;
} maker;

static qd_status add_special_tokens(maker *m) {
    bool is_new = json_object_object_get(m->config, "rope_scaling") != NULL;
    m->text.length = 0;
    qd_text_add(&m->text, "{\"bos_token\": \"<|begin_of_text|>\", \"eos_token\": \"<|end_of_text|>\", "
                          "\"added_tokens_decoder\": {");
    for (size_t i = 0, n_reserved = 0; i < N_SPECIAL_TOKENS; i++) {
        qd_text_format(&m->text, "%s\"%" PRIu64 "\": {\"special\": true, \"content\": \"<|", i ? ", " : "",
                       m->n_tokens - N_SPECIAL_TOKENS + i);
        if (i < QD_COUNT(special_tokens) && special_tokens[i].name && (is_new || !special_tokens[i].is_new))
            qd_text_add(&m->text, special_tokens[i].name);
        else
            qd_text_format(&m->text, "reserved_special_token_%zu", n_reserved++);
        qd_text_add(&m->text, "|>\"}");
    }
    qd_text_add(&m->text, "}}");
    return qd_add_side_text(&m->bare, "tokenizer_config.json", &m->text);
}

/* Only tiktoken's file starts with a line of base64 and the rank 0. */
static qd_status complete_vocabulary(maker *m, const qd_side_file *file) {
    QD_TRY(qd_side_file_load(file, &m->text));
    size_t length = strcspn(m->text.data, " \n");
    if (length == 0 || !qd_starts_with(m->text.data + length, " 0")) return QD_OK;
    uint64_t n_ranks = 0;
    for (const char *at = m->text.data; (at = strchr(at, ' ')); at++) n_ranks++;
    if (n_ranks + N_SPECIAL_TOKENS == m->n_tokens) return add_special_tokens(m);
    return qd_fail("its special tokens are not Llama 3's");
}

/* Mistral puts a version after the name. */
static const qd_side_file *find_vocabulary(const qd_model *model) {
    const qd_side_file *found = qd_model_find_file(model, "tekken.json");
    for (size_t i = 0; !found && i < model->files.count; i++)
        if (qd_matches_any(model->files.items[i].name, QD_WORDS(VOCABULARY, VOCABULARY ".v[0-9]*")))
            found = &model->files.items[i];
    return found;
}

static qd_status describe(maker *m) {
    const qd_side_file *found = find_vocabulary(m->model);
    if (!found) return qd_fail("the folder has no " VOCABULARY " or tekken.json");
    qd_side_file file = *found;
    if (qd_starts_with(file.name, VOCABULARY)) {
        file.name = VOCABULARY;
        QD_TRY(complete_vocabulary(m, &file));
    }
    QD_TRY(qd_model_add_file(&m->bare, file));
    return qd_describe_tokenizer(&m->bare, m->config, m->n_tokens, NULL, &m->entries);
}

static qd_status make(maker *m) {
    unsigned long n_failures = qd_count_system_failures();
    if (describe(m) == QD_OK) return qd_restore_tokenizer(m->model, &m->entries);
    QD_TRY(qd_unless_system_failed(n_failures, QD_OK));
    return qd_model_note(m->model, "it gets no tokenizer.json, since %.*s; --like supplies one",
                         (int)strcspn(qd_message(), ";"), qd_message());
}

qd_status qd_add_meta_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens) {
    if (qd_model_find_file(model, "tokenizer.json") || qd_model_find_file(model, "tokenizer_config.json"))
        return QD_OK;
    maker m = {.model = model, .bare = {.path = model->path}, .config = config, .n_tokens = n_tokens};
    qd_status status = make(&m);
    qd_model_free(&m.bare);
    qd_text_free(&m.text);
    qd_text_free(&m.entries);
    return status;
}
