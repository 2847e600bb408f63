#include "gguf.h"

#include "gguf_method.h"

#include <fnmatch.h>
#include <string.h>

bool qd_is_from_gguf(const qd_model *model) {
    return strcmp(model->source_format, QD_GGUF_FORMAT) == 0;
}

bool qd_gguf_has_blocks(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_is_among(model->tensors.items[i].scheme, QD_BLOCK_SCHEMES)) return true;
    return false;
}

size_t qd_gguf_stem_length(const char *path) {
    return strlen(path) - (qd_ends_with(path, QD_GGUF_SUFFIX) ? strlen(QD_GGUF_SUFFIX) : 0);
}

static int bid(const qd_probe *probe) {
    return !probe->is_folder && qd_starts_with((const char *)probe->head, QD_GGUF_MAGIC) ? 32 : 0;
}

static qd_entry_role classify_sibling(const char *name, const char *main_name) {
    size_t stem_length = qd_gguf_stem_length(main_name);
    bool is_split =
        strncmp(name, main_name, stem_length) == 0 && fnmatch(QD_GGUF_SPLIT_GLOB, name + stem_length, 0) == 0;
    return is_split || strcmp(name, main_name) == 0 ? QD_ENTRY_WEIGHTS : QD_ENTRY_FOREIGN;
}

const qd_format qd_format_gguf = {
    .name = QD_GGUF_FORMAT,
    .summary = "for llama.cpp and Ollama: one file, or its splits",
    .suffixes = {QD_GGUF_SUFFIX},
    .bid = bid,
    .open = qd_gguf_open,
    .lay_out = qd_gguf_lay_out,
    .form_files = QD_GGUF_ENTRIES_FILE,
    .form_summary = "GGUF's settings and tokenizer",
    .classify_sibling = classify_sibling,
    .is_sharded = true,
    .holds_schemes = QD_BLOCK_SCHEMES,
};
