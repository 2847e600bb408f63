/* The mark lies in __metadata__, which loaders ignore and which tools that save a model anew do not keep. */
#include "safetensors.h"

#include "arithmetic.h"
#include "file.h"

#include <string.h>

#define MARK "\"qdist.quantization\":\"round-to-nearest\""

/* A line is empty or a JSON object. */
static void add_marked(qd_text *out, const char *line) {
    const char *members = *line ? strchr(line, '{') + 1 : "\"format\":\"pt\"}";
    bool is_empty = members[strspn(members, " \t\r")] == '}';
    if (strstr(line, MARK))
        qd_text_format(out, "%s\n", line);
    else
        qd_text_format(out, "{" MARK "%s%s\n", is_empty ? "" : ",", members);
}

qd_status qd_safetensors_mark_rounded(qd_model *model) {
    qd_safetensors_metadata metadata = {0};
    qd_text marked = {0};
    qd_status status = qd_safetensors_metadata_load(model, &metadata);
    for (size_t i = 0; status == QD_OK && i < qd_max(metadata.lines.count, 1); i++)
        add_marked(&marked, qd_safetensors_metadata_of(&metadata, i));
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (strcmp(model->files.items[i].name, QD_SAFETENSORS_METADATA_FILE) != 0)
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
    if (status == QD_OK) status = qd_add_side_text(model, QD_SAFETENSORS_METADATA_FILE, &marked);
    qd_text_free(&marked);
    qd_safetensors_metadata_free(&metadata);
    return status;
}

qd_status qd_safetensors_is_marked_rounded(const qd_model *model, bool *is_marked) {
    qd_safetensors_metadata metadata = {0};
    qd_status status = qd_safetensors_metadata_load(model, &metadata);
    *is_marked = false;
    for (size_t i = 0; i < metadata.lines.count; i++)
        *is_marked |= strstr(metadata.lines.items[i], MARK) != NULL;
    qd_safetensors_metadata_free(&metadata);
    return status;
}
