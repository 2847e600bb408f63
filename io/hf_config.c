#include "hf_config.h"

#include "file.h"
#include "json_text.h"

#include <string.h>

const char *const qd_static_scales[] = {"*.input_scale", "*.input_zero_point", "*.[kv]_scale",
                                        "*.kv_scale",    "*.activation_scale", NULL};

typedef struct {
    qd_text text;
    const char *start, *end; /* of the member and one comma beside it */
    const char *previous_end;
    qd_extent block;
} config_search;

qd_status qd_load_json_file(const qd_model *model, const char *name, json_object **object) {
    const qd_side_file *file = qd_model_find_file(model, name);
    *object = NULL;
    if (!file) return QD_OK;
    qd_text text = {0};
    qd_status status = qd_side_file_load(file, &text);
    if (status == QD_OK) status = qd_check_not_placeholder(text.data, text.length, name);
    if (status == QD_OK && qd_json_parse(text.data, text.length, object) != QD_OK)
        status = qd_fail("%s: %s; mend it, or download it again", name, qd_message());
    qd_text_free(&text);
    return status;
}

static void read_block(config_search *search, const json_object *object, const char *key) {
    uint64_t block[2];
    size_t n;
    if (qd_json_get_counts(object, key, block, 2, &n) && n == 2 && block[0] && block[1])
        search->block = (qd_extent){block[0], block[1]};
}

static qd_status visit_member(void *context, const qd_json_member *member) {
    config_search *search = context;
    const char *end = member->text + member->length;
    while (strchr(" \t\r\n", end[-1])) end--;
    if (strcmp(member->key, "quantization_config") == 0) {
        const char *next = end + strspn(end, " \t\r\n");
        search->start = search->previous_end ? search->previous_end : strchr(search->text.data, '{') + 1;
        search->end = !search->previous_end && *next == ',' ? next + 1 : end;
        read_block(search, member->value, "weight_block_size");
        json_object *groups = qd_json_get(member->value, "config_groups", json_type_object);
        for (struct lh_entry *group = groups ? json_object_get_object(groups)->head : NULL; group;
             group = group->next)
            read_block(search, qd_json_get(lh_entry_v(group), "weights", json_type_object),
                       "block_structure");
    }
    search->previous_end = end;
    return QD_OK;
}

static qd_status search_config(const qd_side_file *file, config_search *search) {
    if (!file) return QD_OK;
    QD_TRY(qd_side_file_load(file, &search->text));
    if (qd_json_each_member(search->text.data, search->text.length, visit_member, search) == QD_OK)
        return QD_OK;
    return qd_fail("config.json: %s; mend it, since it says how the FP8 weights are scaled", qd_message());
}

qd_status qd_read_scale_block(qd_model *model) {
    bool has_fp8 = false;
    for (size_t i = 0; i < model->tensors.count; i++) has_fp8 |= model->tensors.items[i].dtype == QD_F8_E4M3;
    config_search search = {0};
    qd_status status = has_fp8 ? search_config(qd_model_find_file(model, QD_HF_CONFIG), &search) : QD_OK;
    model->scale_block = search.block;
    model->declares_scales = search.start != NULL;
    qd_text_free(&search.text);
    return status;
}

static qd_status splice(qd_model *model, const qd_side_file *file, config_search *search,
                        const char *object) {
    const char *text = search->text.data, *start = search->start, *end = search->end;
    if (!start) start = end = search->previous_end ? search->previous_end : strchr(text, '{') + 1;
    bool is_first = start[-1] == '{', is_last = end[strspn(end, " \t\r\n")] == '}';
    const char *spliced =
        qd_arena_format(&model->arena, "%.*s%s%s%s%s%s", (int)(start - text), text,
                        object && !is_first ? "," : "", object ? "\n  \"quantization_config\": " : "",
                        object ? object : "", object && is_first && !is_last ? "," : "", end);
    QD_NEED(spliced);
    model->files.items[file - model->files.items] =
        (qd_side_file){file->name, strlen(spliced), .bytes = spliced};
    return QD_OK;
}

qd_status qd_set_quantization_config(qd_model *model, const char *object, bool *was_there) {
    const qd_side_file *file = qd_model_find_file(model, QD_HF_CONFIG);
    config_search search = {0};
    qd_status status = search_config(file, &search);
    if (was_there) *was_there = search.start != NULL;
    if (status == QD_OK && file && (search.start || object)) status = splice(model, file, &search, object);
    qd_text_free(&search.text);
    return status;
}

static const qd_tensor *find_codes(const qd_model *model, bool counts_fp8) {
    static const char *const endings[] = {"*.weight_packed", "*.qweight", "*.weight", "*_proj_blocks", NULL};
    for (const qd_tensor *tensor = model->tensors.items; tensor < model->tensors.items + model->tensors.count;
         tensor++)
        if ((qd_dtype_is_integer(tensor->dtype) || (counts_fp8 && tensor->dtype == QD_F8_E4M3)) &&
            tensor->n_dims >= 2 && qd_matches_any(tensor->name, endings))
            return tensor;
    return NULL;
}

bool qd_has_bare_codes(const qd_model *model) {
    return find_codes(model, true) != NULL;
}

qd_status qd_refuse_packed_tensors(const qd_model *model) {
    const qd_tensor *tensor = find_codes(model, false);
    if (!tensor) return QD_OK;
    return qd_fail(
        "tensor '%s': it is quantized in a way that qdist cannot decode; start from the float model",
        tensor->name);
}
