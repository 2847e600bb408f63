/* tiktoken's vocabularies, which give each token's bytes in base64, in the order in which BPE prefers to make
 * them. They hold neither merges, which merges.c recovers, nor a splitting rule. */
#include "file.h"
#include "splitting_rules.h"
#include "tokenizer_parts.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define PATTERN_NAME "pat_str"

/* GPT-2's alphabet: a byte that prints in Latin-1 is that character, and the others count up from U+0100. */
void qd_add_byte_character(qd_text *text, unsigned byte) {
    unsigned code = byte <= 0x20                   ? 0x100 + byte
                    : byte >= 0x7F && byte <= 0xA0 ? 0x121 + byte - 0x7F
                    : byte == 0xAD                 ? 0x143
                                                   : byte;
    if (code < 0x80)
        qd_text_append(text, &(uint8_t){(uint8_t)code}, 1);
    else
        qd_text_append(text, (uint8_t[]){(uint8_t)(0xC0 | code >> 6), (uint8_t)(0x80 | (code & 0x3F))}, 2);
}

/* Moves `encoded` past the token. */
static qd_status add_token(qd_tokenizer *t, uint64_t id, const char **encoded) {
    if (id >= t->n_tokens) return qd_refuse_excess_tokens(t);
    if (t->tokens[id].text) return qd_fail("two tokens have the rank %" PRIu64 "; " QD_DAMAGED, id);
    qd_text bytes = {0}, text = {0};
    *encoded = qd_decode_base64(*encoded, &bytes);
    for (size_t i = 0; i < bytes.length; i++) qd_add_byte_character(&text, (uint8_t)bytes.data[i]);
    const char *copy =
        bytes.failed || text.failed ? NULL : qd_arena_string(&t->arena, text.data ? text.data : "");
    qd_text_free(&bytes);
    qd_text_free(&text);
    QD_NEED(copy);
    t->tokens[id] = (qd_token){.text = copy, .type = QD_PIECE_NORMAL};
    t->n_used = qd_max(t->n_used, id + 1);
    return QD_OK;
}

/* The rule is in the folder's Python code, which is only read: pat_str is a raw string, or a list of them
 * that is joined with "|". */
static void read_assignment(const char *at, qd_text *pattern) {
    at += strspn(at, " =");
    if (qd_starts_with(at, "\"|\".join(")) at += strlen("\"|\".join(");
    for (at += strspn(at, " \t\r\n["); qd_starts_with(at, "r\""); at += strspn(at, " \t\r\n,")) {
        const char *quote = qd_starts_with(at, "r\"\"\"") ? "\"\"\"" : "\"";
        const char *start = at + 1 + strlen(quote), *end = strstr(start, quote);
        if (!end) return;
        if (pattern->length) qd_text_add(pattern, "|");
        qd_text_append(pattern, start, (size_t)(end - start));
        at = end + strlen(quote);
    }
}

static qd_status read_code(qd_tokenizer *t, const qd_side_file *file) {
    qd_text code = {0}, pattern = {0};
    qd_text_add(&pattern, "");
    qd_status status = qd_side_file_load(file, &code);
    for (const char *at = code.data; status == QD_OK && !pattern.length && (at = strstr(at, PATTERN_NAME));) {
        at += strlen(PATTERN_NAME);
        read_assignment(at, &pattern);
    }
    if (status == QD_OK) status = qd_text_status(&pattern);
    if (status == QD_OK && !(t->pattern = qd_arena_string(&t->arena, pattern.data)))
        status = qd_fail_memory();
    qd_text_free(&code);
    qd_text_free(&pattern);
    return status;
}

/* Meta keeps Llama's rules in a package of its own, which also puts a BOS before each text. */
static qd_status read_pattern(qd_tokenizer *t) {
    const qd_model *model = t->model;
    for (const qd_side_file *file = model->files.items; file < model->files.items + model->files.count;
         file++)
        if (fnmatch("tokenization_*.py", file->name, FNM_PATHNAME) == 0 && !(t->pattern && *t->pattern))
            QD_TRY(read_code(t, file));
    if (t->pattern) return QD_OK;
    const char *type = qd_model_type(t);
    const char *name = strcmp(type, "llama") == 0       ? "llama-bpe"
                       : qd_starts_with(type, "llama4") ? "llama4"
                       : qd_starts_with(type, "kimi")   ? "kimi-k2"
                                                        : NULL;
    t->pattern = name ? qd_find_splitting_rule(name)->steps[0].pattern : "";
    t->adds_bos = qd_starts_with(type, "llama");
    return QD_OK;
}

bool qd_is_tiktoken(const qd_text *content) {
    size_t length = strcspn(content->data, " \n");
    return length && qd_starts_with(content->data + length, " 0");
}

/* Each line is a token, a space and its rank. */
qd_status qd_read_tiktoken(qd_tokenizer *t, const qd_text *content) {
    t->kind = QD_BYTE_LEVEL_BPE;
    t->ignores_merges = true;
    const char *at = content->data, *end = at + content->length;
    while ((at += strspn(at, "\r\n")) < end) {
        const char *space = at + strcspn(at, " \n"), *line = at;
        size_t n_digits = *space == ' ' ? strspn(space + 1, "0123456789") : 0;
        if (n_digits) QD_TRY(add_token(t, strtoull(space + 1, NULL, 10), &at));
        if (!n_digits || at != space || !strchr("\r\n", space[1 + n_digits]))
            return qd_fail("the line at byte %td is not a token in base64 and its rank; " QD_DAMAGED,
                           line - content->data);
        at = space + 1 + n_digits;
    }
    return read_pattern(t);
}

/* Mistral's tekken.json puts special tokens before the ranks. The first files do not list them. */
static const char *const first_specials[] = {"<unk>",
                                             "<s>",
                                             "</s>",
                                             "[INST]",
                                             "[/INST]",
                                             "[AVAILABLE_TOOLS]",
                                             "[/AVAILABLE_TOOLS]",
                                             "[TOOL_RESULTS]",
                                             "[/TOOL_RESULTS]",
                                             "[TOOL_CALLS]",
                                             "[IMG]",
                                             "<pad>",
                                             "[IMG_BREAK]",
                                             "[IMG_END]",
                                             "[PREFIX]",
                                             "[MIDDLE]",
                                             "[SUFFIX]",
                                             "[SYSTEM_PROMPT]",
                                             "[/SYSTEM_PROMPT]",
                                             "[TOOL_CONTENT]"};

static qd_status read_specials(qd_tokenizer *t, const json_object *listed, uint64_t count) {
    for (size_t id = 0; id < count; id++) {
        const char *text = !listed && id < QD_COUNT(first_specials) ? first_specials[id] : NULL;
        if (id < qd_json_length(listed))
            text = qd_json_get_string(json_object_array_get_idx(listed, id), "token_str");
        text = text ? qd_arena_string(&t->arena, text) : qd_arena_format(&t->arena, "<SPECIAL_%zu>", id);
        QD_NEED(text);
        t->tokens[t->n_used++] = (qd_token){.text = text, .type = QD_PIECE_CONTROL};
    }
    return QD_OK;
}

static qd_status read_tekken(qd_tokenizer *t, const json_object *file) {
    json_object *config = qd_json_get(file, "config", json_type_object),
                *ranks = qd_json_get(file, "vocab", json_type_array);
    const char *pattern = qd_json_get_string(config, "pattern");
    uint64_t n_specials, size;
    if (!pattern || !qd_json_get_count(config, "default_num_special_tokens", &n_specials) ||
        !qd_json_get_count(config, "default_vocab_size", &size) || n_specials > size)
        return qd_fail("its config lacks the pattern or the numbers of tokens; " QD_DAMAGED);
    if (size > t->n_tokens) return qd_refuse_excess_tokens(t);
    QD_NEED(t->pattern = qd_arena_string(&t->arena, pattern));
    QD_TRY(read_specials(t, qd_json_get(file, "special_tokens", json_type_array), n_specials));
    for (size_t rank = 0; rank < qd_min(qd_json_length(ranks), size - n_specials); rank++) {
        const char *encoded = qd_json_get_string(json_object_array_get_idx(ranks, rank), "token_bytes");
        if (encoded) QD_TRY(add_token(t, n_specials + rank, &encoded));
        if (!encoded || *encoded) return qd_fail("the token %zu is not in base64; " QD_DAMAGED, rank);
    }
    return QD_OK;
}

qd_status qd_read_tekken(qd_tokenizer *t, const qd_text *content) {
    t->kind = QD_BYTE_LEVEL_BPE;
    t->ignores_merges = t->adds_bos = true;
    t->bos_piece = "<s>";
    t->eos_piece = "</s>";
    json_object *file = NULL;
    qd_status status = qd_json_parse(content->data, content->length, &file);
    if (status == QD_OK) status = read_tekken(t, file);
    json_object_put(file);
    return status;
}
