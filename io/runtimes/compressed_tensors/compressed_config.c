/* The quantization_config that describes a model's tensors.
 *
 * The commonest scheme targets the class `Linear`, which holds under every name. What is not quantized is
 * ignored by what it is rather than by its name on disk: all that lies outside the numbered layers, tied
 * heads included; the side networks; an encoder; experts; routers and the like. compressed_targets.c names
 * the rest. */
#include "compressed.h"

#include "compressed_targets.h"
#include "json_text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define OUTSIDE_LAYERS "re:(?!.*\\.\\d+\\.).+"

/* vLLM gives some modules the empty name. They lie in the layers, but for the head of a reward model. */
#define UNNAMED "re:$"
#define REWARD_HEAD "score.0" QD_WEIGHT

/* transformers decodes all that it joins while loading by the first group with "experts" in an expression.
 * Only for FP8 does it let floats through and multiply unpacked codes by their scales, so a group that
 * targets no module selects that. */
#define NO_MODULE "re:no_module_but_unpacked_experts$"

/* transformers only logs the weights that it misses, and runs with random ones. It does fail, quoting the
 * value, if this field is no number, and vLLM never reads it. */
#define ONLY_FOR_VLLM "\"global_compression_ratio\": \"only vLLM loads these quantized experts\""

typedef struct {
    qd_compression how;
    size_t n_modules; /* without the experts */
} config_group;

typedef struct {
    const qd_loader *loader;
    qd_loading loading;
    const qd_module *modules;
    size_t n_modules;
    QD_LIST(config_group) groups;
    const qd_module *expert; /* one of the language model's */
    bool has_stacks, has_side, quantizes_side, quantizes_encoder;
    QD_LIST(const qd_loader_row *) float_rows;
    QD_LIST(qd_target) targets;
    qd_text *lists, pattern;
} config_writer;

static const char *format_of(qd_compression how) {
    if (qd_is_fp4(how)) return qd_has_global_scale(how) ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized";
    return how.is_packed ? "pack-quantized" : how.is_float ? "float-quantized" : "int-quantized";
}

static size_t find_group(const config_writer *w, qd_compression how) {
    size_t i = 0;
    while (i < w->groups.count && !qd_is_same_compression(w->groups.items[i].how, how)) i++;
    return i;
}

static qd_status survey_module(config_writer *w, const qd_module *module) {
    const qd_module_name *name = &module->name;
    w->has_stacks |= name->identity.is_in_experts || (name->layer && module->tensor->n_dims == 3);
    if (!name->layer || !qd_is_module_weight(module->tensor)) return QD_OK;
    w->has_side |= name->identity.is_in_side_network;
    if (name->identity.is_in_experts && !module->float_row &&
        (module->how.bits || (!w->expert && !name->identity.is_in_side_network)))
        w->expert = module;
    if (!module->how.bits) return QD_OK;
    w->quantizes_side |= name->identity.is_in_side_network;
    w->quantizes_encoder |= name->identity.is_in_encoder;
    size_t i = find_group(w, module->how);
    if (i >= w->groups.count) QD_APPEND(w->groups, (config_group){.how = module->how});
    w->groups.items[i].n_modules += !name->identity.is_in_experts;
    return QD_OK;
}

static void put_commonest_first(config_writer *w) {
    config_group *groups = w->groups.items;
    for (size_t i = 1; i < w->groups.count; i++) {
        config_group first = groups[0];
        if (groups[i].n_modules <= first.n_modules) continue;
        groups[0] = groups[i];
        groups[i] = first;
    }
}

static void add_entry(qd_text *list, const char *entry) {
    qd_text_add(list, ", ");
    qd_json_add_string(list, entry);
}

static qd_status ignore_words(config_writer *w, const char *before, const char *words, const char *after) {
    w->pattern.length = 0;
    qd_text_add(&w->pattern, before);
    qd_add_word_pattern(&w->pattern, words);
    qd_text_add(&w->pattern, after);
    QD_TRY(qd_text_status(&w->pattern));
    add_entry(&w->lists[QD_IGNORED], w->pattern.data);
    return QD_OK;
}

static qd_status ignore_row(config_writer *w, const qd_loader_row *row) {
    for (size_t i = 0; i < w->float_rows.count; i++)
        if (w->float_rows.items[i] == row) return QD_OK;
    QD_APPEND(w->float_rows, row);
    const char *words = row->submodule ? qd_submodule_words[row->submodule] : row->floats;
    return ignore_words(w, "re:.*\\.\\d+\\.(.*\\.)?", words, "(\\.|$)");
}

static qd_status list_module(config_writer *w, const qd_module *module) {
    const qd_module_name *name = &module->name;
    if (strcmp(name->name, REWARD_HEAD) == 0) add_entry(&w->lists[QD_IGNORED], UNNAMED);
    if (!name->layer || !qd_is_module_weight(module->tensor) ||
        (name->identity.is_in_side_network && !w->quantizes_side))
        return QD_OK;
    if (qd_is_early_encoder(w->loader, name) && !w->quantizes_encoder) return QD_OK;
    if (module->float_row) return ignore_row(w, module->float_row);
    if (name->identity.is_in_experts) return QD_OK;
    QD_APPEND(w->targets,
              (qd_target){.name = *name,
                          .list = module->how.bits ? QD_MAIN_GROUP + find_group(w, module->how) : QD_IGNORED,
                          .is_by_nature = module->is_float_by_nature});
    return QD_OK;
}

static qd_status make_lists(config_writer *w) {
    qd_text *ignored = &w->lists[QD_IGNORED];
    add_entry(ignored, "lm_head");
    add_entry(ignored, OUTSIDE_LAYERS);
    add_entry(&w->lists[QD_MAIN_GROUP], "Linear");
    if (w->has_side && !w->quantizes_side)
        QD_TRY(ignore_words(w, "re:(.*\\.)?", QD_SIDE_NETWORK_WORDS, "\\."));
    if (w->loader->traits & QD_ENCODES_FIRST && !w->quantizes_encoder)
        QD_TRY(ignore_words(w, "re:(?!.*decoder\\.)(.*\\.)?", QD_ENCODER_WORDS, "\\."));
    if (w->expert && w->expert->how.bits)
        add_entry(&w->lists[QD_MAIN_GROUP + find_group(w, w->expert->how)], QD_EXPERTS_TARGET);
    else if (w->has_stacks)
        add_entry(ignored, QD_EXPERTS_TARGET);
    for (size_t i = 0; i < w->n_modules; i++) QD_TRY(list_module(w, &w->modules[i]));
    QD_TRY(qd_name_targets(w->loader, w->targets.items, w->targets.count, w->expert != NULL, w->lists));
    for (size_t i = 0; i < QD_MAIN_GROUP + w->groups.count; i++) QD_TRY(qd_text_status(&w->lists[i]));
    return QD_OK;
}

static void add_rounding(qd_text *out, qd_compression how, bool is_dynamic) {
    qd_text_format(
        out,
        "{\"num_bits\": %u, \"type\": \"%s\", \"symmetric\": %s, \"dynamic\": %s, \"strategy\": ", how.bits,
        how.is_float ? "float" : "int", how.is_asymmetric ? "false" : "true", is_dynamic ? "true" : "false");
    if (qd_is_fp4(how))
        qd_text_format(out, "\"%s\", \"group_size\": %" PRIu64 ", \"scale_dtype\": \"torch.%s\"}",
                       qd_has_global_scale(how) ? "tensor_group" : "group", how.group,
                       qd_has_global_scale(how) ? "float8_e4m3fn" : "uint8");
    else if (how.block && !is_dynamic)
        qd_text_format(out, "\"block\", \"block_structure\": [%" PRIu64 ", %" PRIu64 "]}", how.block,
                       how.block);
    else if (how.block || how.group)
        qd_text_format(out, "\"group\", \"group_size\": %" PRIu64 "}", how.block ? how.block : how.group);
    else
        qd_text_add(out, is_dynamic ? "\"token\"}" : "\"channel\"}");
}

static void add_group(qd_text *out, size_t number, qd_compression how, const char *targets) {
    qd_text_format(out,
                   "%s\n      \"group_%zu\": {\n        \"targets\": [%s],\n        \"format\": \"%s\",\n    "
                   "    \"weights\": ",
                   number ? "," : "", number, targets, format_of(how));
    add_rounding(out, how, false);
    qd_text_add(out, ",\n        \"input_activations\": ");
    if (how.has_activations)
        add_rounding(out, how, true);
    else
        qd_text_add(out, "null");
    qd_text_add(out, "\n      }");
}

static bool needs_fp8_decoder(const config_writer *w) {
    if (!w->expert) return w->loader->traits & (QD_JOINS_FLOATS | QD_CUTS_ROWS);
    return !w->expert->how.is_float && !w->expert->how.is_packed;
}

static qd_status describe(config_writer *w, qd_text *out) {
    for (size_t i = 0; i < w->n_modules; i++) QD_TRY(survey_module(w, &w->modules[i]));
    if (w->groups.count == 0) return QD_OK;
    put_commonest_first(w);
    QD_NEED(w->lists = calloc(QD_MAIN_GROUP + w->groups.count, sizeof *w->lists));
    QD_TRY(make_lists(w));
    const config_group *groups = w->groups.items;
    bool is_mixed = false;
    for (size_t i = 0; i < w->groups.count; i++)
        is_mixed |= strcmp(format_of(groups[i].how), format_of(groups->how)) != 0;
    qd_text_format(out,
                   "{\n    \"quant_method\": \"compressed-tensors\",\n    \"quantization_status\": "
                   "\"compressed\",\n    \"format\": \"%s\",\n"
                   "    \"ignore\": [%s],\n    \"config_groups\": {",
                   is_mixed ? "mixed-precision" : format_of(groups->how),
                   w->lists[QD_IGNORED].data + strlen(", "));
    size_t number = 0;
    if (needs_fp8_decoder(w))
        add_group(out, number++, (qd_compression){.bits = 8, .is_float = true}, "\"" NO_MODULE "\"");
    for (size_t i = 0; i < w->groups.count; i++)
        add_group(out, number++, groups[i].how, w->lists[QD_MAIN_GROUP + i].data + strlen(", "));
    qd_text_add(out, "\n    }");
    if (w->loading.decodes_on_load) qd_text_add(out, ",\n    \"dequantize\": true");
    if (w->loading.is_only_for_vllm) qd_text_add(out, ",\n    " ONLY_FOR_VLLM);
    qd_text_add(out, "\n  }");
    return qd_text_status(out);
}

qd_status qd_describe_compression(const qd_loader *loader, qd_loading loading, const qd_module *modules,
                                  size_t n_modules, qd_text *config) {
    config_writer w = {.loader = loader, .loading = loading, .modules = modules, .n_modules = n_modules};
    qd_status status = describe(&w, config);
    for (size_t i = 0; w.lists && i < QD_MAIN_GROUP + w.groups.count; i++) qd_text_free(&w.lists[i]);
    free(w.lists);
    free(w.groups.items);
    free(w.float_rows.items);
    free(w.targets.items);
    qd_text_free(&w.pattern);
    return status;
}
