/* What each family can become, as a table in Markdown's form, which docs/families.md holds too. */
#include "command.h"

#include "compressed_modules.h"
#include "family.h"
#include "json_text.h"
#include "print.h"

static void add_words(qd_text *out, const char *const *words, bool is_json) {
    for (const char *const *word = words; word && *word; word++)
        qd_text_format(out, is_json ? "%s\"%s\"" : "%s`%s`", word == words ? "" : ", ", *word);
}

static void add_json(qd_text *out, const qd_family *family) {
    qd_text_format(out, "{\"model_type\":\"%s\",\"synonyms\":[", family->model_type);
    add_words(out, family->synonyms, true);
    qd_text_add(out, "],\"multimodal\":[");
    add_words(out, family->wrappers, true);
    qd_text_add(out, "]");
    qd_json_add_member(out, "gguf", family->gguf->name);
    qd_json_add_member(out, "gguf_limits", family->limits);
    qd_json_add_member(out, "compressed_tensors_limits", qd_compressed_limit(family->model_type));
    qd_text_format(out, ",\"megatron\":%s}", family->megatron ? "true" : "false");
}

static void add_row(qd_text *out, const qd_family *family) {
    const char *limit = qd_compressed_limit(family->model_type);
    qd_text_format(out, "| `%s`%s", family->model_type, family->synonyms ? ", " : "");
    add_words(out, family->synonyms, false);
    qd_text_add(out, family->wrappers ? "; inside " : "");
    add_words(out, family->wrappers, false);
    qd_text_format(out, " | %s | `%s`%s%s | %s |\n", limit ? limit : "yes", family->gguf->name,
                   family->limits ? "; " : "", family->limits ? family->limits : "",
                   family->megatron ? "yes" : "no");
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    if (world->rank != 0) return QD_OK;
    qd_text out = {0};
    qd_text_add(&out, arguments->wants_json ? "{\"families\":["
                                            : "| `model_type` | compressed-tensors | GGUF, and back | "
                                              "Megatron, and back |\n|---|---|---|---|\n");
    for (const qd_family *const *family = qd_families; *family; family++) {
        if (arguments->wants_json && family != qd_families) qd_text_add(&out, ",\n");
        (arguments->wants_json ? add_json : add_row)(&out, *family);
    }
    if (arguments->wants_json) qd_text_add(&out, "]}\n");
    return qd_print_rest(&out);
}

const qd_command qd_command_families = {
    .name = "families",
    .summary = "list the model families, and what each can become",
    .example = "qdist families --json",
    .run = run,
};
