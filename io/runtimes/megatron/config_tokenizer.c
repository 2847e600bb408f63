#include "config_tokenizer.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "nemo.h"
#include "sentencepiece.h"
#include "settings.h"

#include <stdio.h>
#include <string.h>

#define TOKENIZER "tokenizer.json"
#define TOKENIZER_CONFIG "tokenizer_config.json"
#define PIECES "tokenizer.model"
#define VOCABULARY "vocab.json"
#define MERGES "merges.txt"

/* In the order of preference, within the iteration's folder if a tracker names one. */
static const char *const folders[] = {"",  "huggingface/", "hf/", "tokenizer/", "context/nemo_tokenizer/",
                                      NULL};

static const char *const tokenizer_files[] = {TOKENIZER,
                                              TOKENIZER_CONFIG,
                                              PIECES,
                                              VOCABULARY,
                                              MERGES,
                                              "special_tokens_map.json",
                                              "added_tokens.json",
                                              "chat_template.*",
                                              "additional_chat_templates/*",
                                              NULL};

/* NeMo's settings name these files, which it saves under other names. */
static const struct {
    const char *key, *folder, *name;
} artifacts[] = {
    {"model", "", PIECES},
    {"model_path", "context/", PIECES},
    {"vocab_file", "", VOCABULARY},
    {"merge_file", "", MERGES},
};

static bool has_file(const qd_model *model, const char *folder, const char *name) {
    char path[128];
    snprintf(path, sizeof path, "%s%s", folder, name);
    return qd_model_find_file(model, path) != NULL;
}

static bool has_tokenizer_in(const qd_model *model, const char *folder) {
    return has_file(model, folder, TOKENIZER) || has_file(model, folder, PIECES) ||
           (has_file(model, folder, VOCABULARY) && has_file(model, folder, MERGES));
}

bool qd_has_hf_tokenizer(const qd_model *model) {
    return has_tokenizer_in(model, "");
}

static void drop_files(qd_model *model, const char *const *globs, const char *const *kept) {
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++) {
        qd_side_file file = model->files.items[i];
        if (!qd_matches_any(file.name, globs) || qd_matches_any(file.name, kept))
            model->files.items[n_kept++] = file;
    }
    model->files.count = n_kept;
}

/* They replace those of their kind that lie at the top. */
static void bring_up(qd_model *model, const char *folder, const char *const *globs) {
    if (!*folder) return;
    drop_files(model, globs, QD_WORDS(NULL));
    for (qd_side_file *file = model->files.items; file < model->files.items + model->files.count; file++)
        if (qd_starts_with(file->name, folder) && qd_matches_any(file->name + strlen(folder), globs))
            file->name += strlen(folder);
}

static void bring_up_folders(qd_model *model, const char *iteration, bool *has_config, bool *has_tokenizer) {
    for (const char *const *name = folders; *name; name++) {
        char folder[96];
        snprintf(folder, sizeof folder, "%s%s", iteration, *name);
        if (!*has_config && (*has_config = has_file(model, folder, QD_HF_CONFIG)))
            bring_up(model, folder, QD_WORDS(QD_HF_CONFIG, QD_GENERATION_CONFIG));
        if (!*has_tokenizer && (*has_tokenizer = has_tokenizer_in(model, folder)))
            bring_up(model, folder, tokenizer_files);
    }
}

static void bring_up_artifacts(qd_model *model, const json_object *tokenizer) {
    const char *library = qd_json_get_string(tokenizer, "library");
    if (library && !qd_matches_any(library, QD_WORDS("sentencepiece", "megatron", "huggingface"))) return;
    for (size_t i = 0; i < QD_COUNT(artifacts); i++) {
        const char *saved = qd_json_get_string(tokenizer, artifacts[i].key);
        if (!saved || qd_model_find_file(model, artifacts[i].name)) continue;
        const char *slash = strrchr(saved, '/');
        saved = slash ? slash + 1 : saved + (qd_starts_with(saved, "nemo:") ? strlen("nemo:") : 0);
        char path[QD_MAX_NAME_BYTES];
        snprintf(path, sizeof path, "%s%s", artifacts[i].folder, saved);
        const qd_side_file *file = qd_model_find_file(model, path);
        if (file) model->files.items[file - model->files.items].name = artifacts[i].name;
    }
}

typedef struct {
    qd_piece_settings settings;
    qd_piece_bytes unknown;
    qd_vocabulary *vocabulary;
} piece_reader;

static bool is_piece(const qd_piece *piece, qd_piece_bytes text) {
    return piece->length == text.length && text.length && memcmp(piece->text, text.data, text.length) == 0;
}

static qd_status count_piece(void *context, const qd_piece *piece) {
    piece_reader *r = context;
    int64_t id = (int64_t)r->vocabulary->n_tokens++;
    if (is_piece(piece, r->settings.bos_piece)) r->vocabulary->bos = id;
    if (is_piece(piece, r->settings.eos_piece)) r->vocabulary->eos = id;
    if (piece->type == QD_PIECE_UNKNOWN) r->unknown = (qd_piece_bytes){piece->text, piece->length};
    return QD_OK;
}

/* The reader points into `content`. */
static qd_status read_pieces(const qd_model *model, qd_text *content, piece_reader *r) {
    QD_TRY(qd_side_file_load(qd_model_find_file(model, PIECES), content));
    QD_TRY_IN(qd_read_piece_settings(content, &r->settings), PIECES);
    QD_TRY_IN(qd_each_piece(content, count_piece, r), PIECES);
    return QD_OK;
}

static void add_piece(qd_text *config, const char *key, qd_piece_bytes piece, bool is_there) {
    char text[256];
    snprintf(text, sizeof text, "%.*s", is_there ? (int)qd_min(piece.length, sizeof text) : 0,
             is_there ? piece.data : "");
    qd_text_format(config, ",\n  \"%s\": ", key);
    if (is_there)
        qd_json_add_string(config, text);
    else
        qd_text_add(config, "null");
}

/* transformers goes by the class, and Llama's is SentencePiece's BPE as Llama's trainer had it. */
static qd_status describe_pieces(qd_model *model, qd_text *config) {
    qd_vocabulary vocabulary = {.bos = -1, .eos = -1};
    piece_reader r = {.vocabulary = &vocabulary};
    qd_text content = {0};
    qd_status status = read_pieces(model, &content, &r);
    bool is_llamas = r.settings.model_type == QD_BPE_MODEL && r.settings.charsmap.length == 0 &&
                     !r.settings.removes_extra_whitespaces && !r.settings.treats_whitespace_as_suffix;
    if (status == QD_OK && is_llamas) {
        qd_text_format(config, "{\n  \"tokenizer_class\": \"LlamaTokenizer\",\n  \"add_prefix_space\": %s",
                       r.settings.adds_dummy_prefix ? "true" : "false");
        add_piece(config, "bos_token", r.settings.bos_piece, vocabulary.bos >= 0);
        add_piece(config, "eos_token", r.settings.eos_piece, vocabulary.eos >= 0);
        add_piece(config, "unk_token", r.unknown, r.unknown.length > 0);
        qd_text_add(config, "\n}\n");
    }
    qd_text_free(&content);
    if (status != QD_OK || is_llamas) return status;
    return qd_model_note(model, "no tokenizer class of transformers splits text as its " PIECES
                                " does; load that with the sentencepiece package");
}

/* Without a class, transformers would take the family's. */
static qd_status name_class(qd_model *model) {
    if (qd_model_find_file(model, TOKENIZER_CONFIG) || qd_model_find_file(model, TOKENIZER)) return QD_OK;
    qd_text config = {0};
    qd_status status = QD_OK;
    if (qd_model_find_file(model, PIECES))
        status = describe_pieces(model, &config);
    else
        qd_text_add(&config,
                    "{\n  \"tokenizer_class\": \"GPT2Tokenizer\",\n  \"eos_token\": \"<|endoftext|>\"\n}\n");
    if (status == QD_OK && (config.length || config.failed))
        status = qd_add_side_text(model, TOKENIZER_CONFIG, &config);
    qd_text_free(&config);
    return status;
}

qd_status qd_gather_hf_files(const qd_megatron_settings *settings, qd_model *model) {
    const json_object *tokenizer = qd_json_get(settings->values, "tokenizer", json_type_object);
    const char *type = qd_json_get_string(tokenizer, "tokenizer_type");
    /* Megatron-Bridge saves tiktoken's list under transformers' name. */
    if (type && strcmp(type, "TikTokenizer") == 0)
        drop_files(model, QD_WORDS("tokenizer/*", "*/tokenizer/*"), QD_WORDS(NULL));
    qd_iteration iteration;
    QD_TRY(qd_find_iteration(model, &iteration));
    bool has_config = false, has_tokenizer = false;
    bring_up_folders(model, iteration.name, &has_config, &has_tokenizer);
    bring_up_folders(model, "", &has_config, &has_tokenizer);
    if (!has_tokenizer) bring_up_artifacts(model, tokenizer);
    drop_files(model, QD_WORDS("*/*", QD_NEMO_CONFIG, QD_BRIDGE_CONFIG, "????????????????????????????????_*"),
               QD_WORDS(QD_FORM_PREFIX "*", "additional_chat_templates/*"));
    return qd_has_hf_tokenizer(model) && !has_config ? name_class(model) : QD_OK;
}

typedef struct {
    qd_vocabulary *vocabulary;
    const char *bos, *eos, *padding;
} token_reader;

static void count_token(token_reader *r, const char *text, int64_t id) {
    if (!text || id < 0 || id > INT32_MAX) return;
    r->vocabulary->n_tokens = qd_max(r->vocabulary->n_tokens, (uint64_t)id + 1);
    if (r->bos && strcmp(text, r->bos) == 0) r->vocabulary->bos = id;
    if (r->eos && strcmp(text, r->eos) == 0) r->vocabulary->eos = id;
    if (r->padding && strcmp(text, r->padding) == 0) r->vocabulary->padding = id;
}

/* An object with each token's id, or Unigram's list of tokens and scores. */
static void count_tokens(token_reader *r, json_object *tokens) {
    for (size_t i = 0; i < qd_json_length(tokens); i++) {
        json_object *pair = json_object_array_get_idx(tokens, i);
        count_token(r, qd_json_length(pair) ? qd_json_as_string(json_object_array_get_idx(pair, 0)) : NULL,
                    (int64_t)i);
    }
    if (!json_object_is_type(tokens, json_type_object)) return;
    json_object_object_foreach(tokens, text, id) count_token(r, text, json_object_get_int64(id));
}

static void count_added_tokens(token_reader *r, const json_object *tokenizer, const json_object *config) {
    json_object *added = qd_json_get(tokenizer, "added_tokens", json_type_array);
    for (size_t i = 0; i < qd_json_length(added); i++) {
        json_object *token = json_object_array_get_idx(added, i);
        count_token(r, qd_json_get_string(token, "content"),
                    json_object_get_int64(qd_json_get(token, "id", json_type_int)));
    }
    json_object *by_id = qd_json_get(config, "added_tokens_decoder", json_type_object);
    if (!by_id) return;
    json_object_object_foreach(by_id, id, token)
        count_token(r, qd_json_get_string(token, "content"), strtoll(id, NULL, 10));
}

static const char *special_token(const json_object *config, const json_object *map, const char *key) {
    json_object *token = json_object_object_get(config, key);
    if (!token) token = json_object_object_get(map, key);
    return json_object_is_type(token, json_type_object) ? qd_json_get_string(token, "content")
                                                        : qd_json_as_string(token);
}

enum { CONFIG_FILE, MAP_FILE, ADDED_FILE, MAIN_FILE, N_FILES };

static qd_status read_tokens(const qd_model *model, json_object **files, qd_vocabulary *vocabulary) {
    bool is_whole = qd_model_find_file(model, TOKENIZER), has_pieces = qd_model_find_file(model, PIECES);
    const char *names[N_FILES] = {TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json",
                                  is_whole ? TOKENIZER : VOCABULARY};
    for (size_t i = 0; i < N_FILES; i++) QD_TRY(qd_load_json_file(model, names[i], &files[i]));
    if (has_pieces && !is_whole) {
        qd_text content = {0};
        qd_status status = read_pieces(model, &content, &(piece_reader){.vocabulary = vocabulary});
        qd_text_free(&content);
        QD_TRY(status);
    }
    token_reader r = {.vocabulary = vocabulary,
                      .bos = special_token(files[CONFIG_FILE], files[MAP_FILE], "bos_token"),
                      .eos = special_token(files[CONFIG_FILE], files[MAP_FILE], "eos_token"),
                      .padding = special_token(files[CONFIG_FILE], files[MAP_FILE], "pad_token")};
    json_object *inner = qd_json_get(files[MAIN_FILE], "model", json_type_object);
    count_tokens(&r, is_whole ? json_object_object_get(inner, "vocab") : files[MAIN_FILE]);
    count_tokens(&r, files[ADDED_FILE]);
    count_added_tokens(&r, files[MAIN_FILE], files[CONFIG_FILE]);
    return QD_OK;
}

qd_status qd_read_vocabulary(const qd_model *model, qd_vocabulary *vocabulary) {
    *vocabulary = (qd_vocabulary){.bos = -1, .eos = -1, .padding = -1};
    if (!qd_has_hf_tokenizer(model)) return QD_OK;
    json_object *files[N_FILES] = {0};
    qd_status status = read_tokens(model, files, vocabulary);
    for (size_t i = 0; i < N_FILES; i++) json_object_put(files[i]);
    return status;
}
