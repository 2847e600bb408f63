#include "hf_names.h"

#include "arithmetic.h"
#include "text.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* For safetensors, and for torch files. */
static const char *const suffixes[] = {".safetensors", ".bin"};
static const char *const stems[][2] = {{"model", "pytorch_model"},
                                       {QD_HF_ADAPTER_STEM, QD_HF_ADAPTER_STEM},
                                       {"diffusion_pytorch_model", "diffusion_pytorch_model"},
                                       {"pytorch_lora_weights", "pytorch_lora_weights"},
                                       {"open_clip_model", "open_clip_pytorch_model"}};

/* Cuts `text` where its last `mark` is, if `glob` matches from there. Returns what followed the mark. */
static char *cut_ending(char *text, const char *mark, const char *glob) {
    char *last = NULL;
    for (char *at = text; (at = strstr(at, mark)); at++)
        if (fnmatch(glob, at + strlen(mark), 0) == 0) last = at;
    if (!last) return NULL;
    *last = '\0';
    return last + strlen(mark);
}

static bool is_known_stem(const char *stem, size_t length) {
    for (size_t i = 0; i < 2 * QD_COUNT(stems); i++)
        if (strlen(stems[i / 2][i % 2]) == length && qd_starts_with(stem, stems[i / 2][i % 2])) return true;
    return false;
}

bool qd_hf_parse_name(const char *text, qd_hf_name *name) {
    *name = (qd_hf_name){0};
    if (strlen(text) > NAME_MAX) return false;
    char *stem = name->stem;
    snprintf(stem, sizeof name->stem, "%s", text);
    const char *variant = cut_ending(stem, ".json", "") ? cut_ending(stem, ".index", "*") : "";
    if (!variant) return false;
    name->is_index = qd_ends_with(text, ".json");
    name->is_bin = cut_ending(stem, suffixes[true], "");
    if (!name->is_bin && !cut_ending(stem, suffixes[false], "")) return false;
    name->is_shard = cut_ending(stem, "-", "[0-9]*-of-[0-9]*");
    char *dot = strchr(stem, '.');
    bool ends_in_variant = !*variant && dot && is_known_stem(stem, (size_t)(dot - stem));
    snprintf(name->variant, sizeof name->variant, "%s", ends_in_variant ? dot : variant);
    if (ends_in_variant) *dot = '\0';
    return true;
}

bool qd_hf_translate_name(qd_hf_name *name, bool to_bin) {
    size_t row = 0;
    while (row < QD_COUNT(stems) && strcmp(name->stem, stems[row][0]) != 0 &&
           strcmp(name->stem, stems[row][1]) != 0)
        row++;
    bool is_known = row < QD_COUNT(stems);
    if (!is_known) name->variant[0] = '\0';
    snprintf(name->stem, sizeof name->stem, "%s", stems[is_known ? row : 0][to_bin]);
    name->is_bin = to_bin;
    return is_known;
}

bool qd_hf_are_rivals(qd_hf_name a, qd_hf_name b) {
    if (strcmp(a.variant, b.variant) != 0) return false;
    return strcmp(a.stem, b.stem) == 0 || (qd_hf_translate_name(&a, false) &&
                                           qd_hf_translate_name(&b, false) && strcmp(a.stem, b.stem) == 0);
}

const char *qd_hf_shard_name(qd_arena *arena, const qd_hf_name *name, uint32_t shard, uint32_t n_shards) {
    if (n_shards == 1)
        return qd_arena_format(arena, "%s%s%s", name->stem, name->variant, suffixes[name->is_bin]);
    return qd_arena_format(arena, "%s%s-%05" PRIu32 "-of-%05" PRIu32 "%s", name->stem, name->variant,
                           shard + 1, n_shards, suffixes[name->is_bin]);
}

const char *qd_hf_index_name(qd_arena *arena, const qd_hf_name *name) {
    return qd_arena_format(arena, "%s%s.index%s.json", name->stem, suffixes[name->is_bin], name->variant);
}
