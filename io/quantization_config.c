#include "quantization_config.h"

#include "file.h"
#include "json_text.h"

#include <string.h>

typedef struct {
    qd_text text;
    const char *start, *end; /* of the member and one comma beside it */
    const char *previous_end;
    qd_extent block;
} config_search;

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
        read_block(search,
                   qd_json_get(qd_json_get(groups, "group_0", json_type_object), "weights", json_type_object),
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
    qd_status status = has_fp8 ? search_config(qd_model_find_file(model, "config.json"), &search) : QD_OK;
    model->scale_block = search.block;
    qd_text_free(&search.text);
    return status;
}

static qd_status cut_member(qd_model *model, const qd_side_file *file, const config_search *search) {
    size_t n_before = (size_t)(search->start - search->text.data);
    size_t n_after = search->text.length - (size_t)(search->end - search->text.data);
    char *bytes;
    QD_NEW(&model->arena, bytes, n_before + n_after);
    memcpy(bytes, search->text.data, n_before);
    memcpy(bytes + n_before, search->end, n_after);
    model->files.items[file - model->files.items] =
        (qd_side_file){file->name, n_before + n_after, .bytes = bytes};
    return qd_model_note(model, "the FP8 scales are applied, so config.json loses its quantization_config");
}

qd_status qd_drop_quantization_config(qd_model *model) {
    const qd_side_file *file = qd_model_find_file(model, "config.json");
    config_search search = {0};
    qd_status status = search_config(file, &search);
    if (status == QD_OK && search.start) status = cut_member(model, file, &search);
    qd_text_free(&search.text);
    return status;
}
