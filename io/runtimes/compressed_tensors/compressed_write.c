/* Each part becomes a tensor of an ordinary folder, and then takes that tensor's place. */
#include "compressed.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "names.h"
#include "reader.h"
#include "safetensors.h"
#include "stored.h"

static qd_status add_plain(qd_model *folder, const qd_tensor *tensor, const char *suffix,
                           const qd_array *like, qd_tensor **added) {
    const char *name = qd_arena_format(&folder->arena, "%s%s", tensor->name, suffix);
    QD_NEED(name);
    QD_TRY(qd_model_add_tensor(folder, name, like->dtype, like->shape, like->n_dims, added));
    (*added)->shard = tensor->shard;
    return QD_OK;
}

static qd_status add_parts(qd_model *folder, const qd_model *model, qd_tensor *tensor, size_t *first) {
    const qd_compressed_state *state = model->format_state;
    qd_codec codec;
    qd_tensor *added;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    *first = folder->tensors.count;
    if (codec.scheme->is_plain) return add_plain(folder, tensor, "", tensor->parts, &added);
    qd_module_name module = qd_parse_module_name(tensor->name);
    qd_compression how = qd_compression_for(&state->family, &module, &codec, model->activations);
    for (size_t i = 0; i < tensor->n_parts; i++) {
        qd_array *part = &tensor->parts[i];
        part->arrangement = qd_compressed_arrangement(how, i);
        uint64_t n_rows = qd_ceil_div(part->shape[0], part->arrangement.packs_rows ? QD_PACKED_ROWS : 1);
        qd_array words = {QD_I32, 2,
                          (uint64_t[]){n_rows, qd_arranged_bytes(part) / n_rows / sizeof(int32_t)}};
        QD_TRY(add_plain(folder, tensor, qd_compressed_suffix(how, i), qd_is_arranged(part) ? &words : part,
                         &added));
    }
    if (!how.is_packed) return QD_OK;
    qd_range shape;
    QD_TRY(qd_add_memory_range(folder, tensor->name, tensor->shape, 2 * sizeof *tensor->shape, &shape));
    QD_TRY(add_plain(folder, tensor, "_shape", &(qd_array){QD_I64, 1, (uint64_t[]){2}}, &added));
    added->parts->store = shape.store;
    return QD_OK;
}

static bool has_only_our_codes(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (qd_is_among(tensor->scheme, QD_SCALED_SCHEMES) && !tensor->is_our_rounding) return false;
    }
    return true;
}

static qd_status lay_out(const qd_sink *sink, qd_model *folder) {
    qd_model *model = sink->model;
    const qd_compressed_state *state = model->format_state;
    size_t *firsts;
    QD_NEW(&folder->arena, firsts, model->tensors.count);
    QD_TRY(qd_set_quantization_config(model, state->config, NULL));
    for (size_t i = 0; i < model->files.count; i++) QD_APPEND(folder->files, model->files.items[i]);
    for (size_t i = 0; i < model->tensors.count; i++)
        QD_TRY(add_parts(folder, model, &model->tensors.items[i], &firsts[i]));
    if (has_only_our_codes(model)) QD_TRY(qd_safetensors_mark_rounded(folder));
    QD_TRY(qd_names_check_unique(folder));
    qd_sink plain = *sink;
    plain.model = folder;
    QD_TRY(qd_hf_lay_out(&plain));
    for (size_t i = 0; i < model->tensors.count; i++) {
        for (size_t j = 0; j < model->tensors.items[i].n_parts; j++) {
            const qd_array *placed = folder->tensors.items[firsts[i] + j].parts;
            model->tensors.items[i].parts[j].store = placed->store;
            model->tensors.items[i].parts[j].offset_bytes = placed->offset_bytes;
        }
    }
    return QD_OK;
}

qd_status qd_compressed_lay_out(qd_sink *sink) {
    qd_model folder = {.path = sink->model->path,
                       .format = sink->model->format,
                       .source_format = sink->model->source_format};
    qd_status status = lay_out(sink, &folder);
    qd_model_free(&folder);
    return status;
}
