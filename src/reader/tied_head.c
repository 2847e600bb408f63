/* The library does without src/family, which is several times its size, so it has these two lists of its own.
 * tests/unit/test_families.c holds the second to the families' defaults. */
#include "tied_head.h"

#include "arithmetic.h"
#include "json_text.h"

#include <stdlib.h>
#include <string.h>

#define TIED "tie_word_embeddings"
#define MAX_CONFIG_BYTES (256 * QD_MIB)

static const struct {
    const char *head, *embedding;
} pairs[] = {
    {.head = "lm_head.weight", .embedding = "model.embed_tokens.weight"},
    {.head = "lm_head.weight", .embedding = "model.language_model.embed_tokens.weight"},
    {.head = "lm_head.weight", .embedding = "language_model.model.embed_tokens.weight"},
    {.head = "language_model.lm_head.weight", .embedding = "language_model.model.embed_tokens.weight"},
    {.head = "lm_head.weight", .embedding = "transformer.wte.weight"},
    {.head = "lm_head.weight", .embedding = "wte.weight"},
    {.head = "lm_head.weight", .embedding = "transformer.word_embeddings.weight"},
    {.head = "lm_head.weight", .embedding = "backbone.embeddings.weight"},
    {.head = "lm_head.weight", .embedding = "backbone.embedding.weight"},
    {.head = "lm_head.weight", .embedding = "shared.weight"},
    {.head = "embed_out.weight", .embedding = "gpt_neox.embed_in.weight"},
};

bool qd_ties_by_default(const char *model_type) {
    static const char *const types[] = {"cohere2", "falcon",      "falcon_mamba", "gemma",       "gemma2",
                                        "gemma3",  "gemma3_text", "gemma4",       "gemma4_text", "gpt2",
                                        "mamba",   "mt5",         "smollm3",      "starcoder2",  "t5"};
    for (size_t i = 0; model_type && i < QD_COUNT(types); i++)
        if (strcmp(model_type, types[i]) == 0) return true;
    return false;
}

static const qd_tensor *find_partner(const qdist_archive *archive, const char *name) {
    const qd_tensor *partner = NULL;
    for (size_t i = 0; !partner && i < QD_COUNT(pairs); i++) {
        if (strcmp(name, pairs[i].head) == 0) partner = qd_names_find(&archive->names, pairs[i].embedding);
        if (strcmp(name, pairs[i].embedding) == 0) partner = qd_names_find(&archive->names, pairs[i].head);
    }
    return partner;
}

/* A config that is no JSON ties nothing. */
static bool config_ties(const char *text, size_t n_bytes) {
    json_object *config;
    if (qd_json_parse(text, n_bytes, &config) != QD_OK) return false;
    bool is_tied = qd_ties_by_default(qd_json_get_string(config, "model_type"));
    is_tied = qd_json_get_flag(qd_json_get(config, "text_config", json_type_object), TIED, is_tied);
    is_tied = qd_json_get_flag(config, TIED, is_tied);
    json_object_put(config);
    return is_tied;
}

qdist_status qd_find_tied_tensor(const qdist_archive *archive, const char *name, const qd_tensor **tensor) {
    const qd_tensor *partner = find_partner(archive, name);
    size_t index;
    *tensor = NULL;
    if (!partner || qdist_find_file(archive, "config.json", &index) != QDIST_OK) return QDIST_OK;
    uint64_t n_bytes = archive->user_files.items[index]->size_bytes;
    if (n_bytes > MAX_CONFIG_BYTES) return QDIST_OK;
    char *text = calloc(n_bytes + 1, 1);
    if (!text) return (qdist_status)qd_fail_memory();
    qdist_status status = qdist_read_file(archive, index, text, n_bytes);
    if (status == QDIST_OK && config_ties(text, n_bytes)) *tensor = partner;
    free(text);
    return status;
}
