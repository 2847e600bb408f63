/* The quantization_config that describes a model's tensors. */
#include "compressed.h"

#include "json_text.h"
#include "stored.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_compression how;
    size_t n_modules;
    qd_text targets;
} config_group;

typedef struct {
    QD_LIST(config_group) groups;
    qd_text ignored, module;
} config_writer;

static const char *format_of(qd_compression how) {
    return how.is_packed ? "pack-quantized" : how.is_float ? "float-quantized" : "int-quantized";
}

/* Runtimes load experts as one module and under names of their own, so one expression stands for them. */
static qd_status add_module(config_writer *w, qd_text *list, const char *name) {
    const char *experts = strstr(name, ".experts.");
    w->module.length = 0;
    if (experts) {
        qd_text_add(&w->module, "re:.*\\.experts(\\..*)?$");
    } else {
        qd_text_append(&w->module, name, strlen(name) - strlen(QD_WEIGHT));
    }
    QD_TRY(qd_text_status(&w->module));
    size_t start = list->length;
    qd_text_add(list, ", ");
    qd_json_add_string(list, w->module.data);
    QD_TRY(qd_text_status(list));
    if (experts && memmem(list->data, start, list->data + start, list->length - start))
        list->data[list->length = start] = '\0';
    return QD_OK;
}

static qd_status add_tensor(config_writer *w, const qd_tensor *tensor, const char *activations) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    if (codec.scheme->is_plain) {
        bool may_be_linear = qd_is_module_weight(tensor) && strcmp(tensor->name, "lm_head" QD_WEIGHT) != 0;
        return may_be_linear ? add_module(w, &w->ignored, tensor->name) : QD_OK;
    }
    qd_compression how = qd_compression_of(&codec, activations);
    size_t i = 0;
    while (i < w->groups.count && !qd_is_same_compression(w->groups.items[i].how, how)) i++;
    if (i == w->groups.count) QD_APPEND(w->groups, (config_group){how});
    w->groups.items[i].n_modules++;
    return add_module(w, &w->groups.items[i].targets, tensor->name);
}

static void add_rounding(qd_text *out, qd_compression how, bool is_dynamic) {
    qd_text_format(
        out,
        "{\"num_bits\": %u, \"type\": \"%s\", \"symmetric\": %s, \"dynamic\": %s, \"strategy\": ", how.bits,
        how.is_float ? "float" : "int", how.is_asymmetric ? "false" : "true", is_dynamic ? "true" : "false");
    if (how.block && !is_dynamic)
        qd_text_format(out, "\"block\", \"block_structure\": [%" PRIu64 ", %" PRIu64 "]}", how.block,
                       how.block);
    else if (how.block || how.group)
        qd_text_format(out, "\"group\", \"group_size\": %" PRIu64 "}", how.block ? how.block : how.group);
    else
        qd_text_add(out, is_dynamic ? "\"token\"}" : "\"channel\"}");
}

static void add_group(qd_text *out, const config_group *group, size_t number, bool is_main) {
    qd_text_format(out,
                   "%s\n      \"group_%zu\": {\n        \"targets\": [%s],\n        \"format\": \"%s\",\n    "
                   "    \"weights\": ",
                   number ? "," : "", number, is_main ? "\"Linear\"" : group->targets.data + strlen(", "),
                   format_of(group->how));
    add_rounding(out, group->how, false);
    qd_text_add(out, ",\n        \"input_activations\": ");
    if (group->how.has_activations)
        add_rounding(out, group->how, true);
    else
        qd_text_add(out, "null");
    qd_text_add(out, "\n      }");
}

static qd_status describe(config_writer *w, const qd_model *model, qd_text *out) {
    /* A tied head has no tensor, and is a linear module all the same. */
    qd_text_add(&w->ignored, "\"lm_head\"");
    for (size_t i = 0; i < model->tensors.count; i++)
        QD_TRY(add_tensor(w, &model->tensors.items[i], model->activations));
    if (w->groups.count == 0) return QD_OK;
    QD_TRY(qd_text_status(&w->ignored));
    const config_group *groups = w->groups.items, *main = groups;
    bool is_mixed = false;
    for (const config_group *group = groups; group < groups + w->groups.count; group++) {
        if (group->n_modules > main->n_modules) main = group;
        is_mixed |= strcmp(format_of(group->how), format_of(groups->how)) != 0;
    }
    qd_text_format(out,
                   "{\n    \"quant_method\": \"compressed-tensors\",\n    \"quantization_status\": "
                   "\"compressed\",\n    \"format\": \"%s\",\n"
                   "    \"ignore\": [%s],\n    \"config_groups\": {",
                   is_mixed ? "mixed-precision" : format_of(main->how), w->ignored.data);
    add_group(out, main, 0, true);
    for (size_t i = 0, number = 1; i < w->groups.count; i++)
        if (&groups[i] != main) add_group(out, &groups[i], number++, false);
    qd_text_add(out, "\n    }\n  }");
    return qd_text_status(out);
}

qd_status qd_describe_compression(const qd_model *model, qd_text *config) {
    config_writer w = {0};
    qd_status status = describe(&w, model, config);
    for (size_t i = 0; i < w.groups.count; i++) qd_text_free(&w.groups.items[i].targets);
    free(w.groups.items);
    qd_text_free(&w.ignored);
    qd_text_free(&w.module);
    return status;
}
