/* Writing tensor trains under FBTT's keys, among a model's other tensors. */
#include "fbtt.h"

#include "arithmetic.h"
#include "crc.h"
#include "file.h"
#include "names.h"
#include "stored.h"
#include "torch.h"
#include "tt.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A key of a module, which the stream gives no CRC. */
typedef struct module_key {
    struct module_key *next;
    qd_array *array;
    const void *content; /* NULL for a part, which the ranks write, and for zeros */
} module_key;

typedef struct {
    qd_torch_file weights;
    module_key *keys;
} folder_layout;

typedef struct {
    qd_sink *sink;
    qd_arena *arena;
    folder_layout *layout;
    qd_model dict; /* lists the state dict's tensors, and owns only that list */
    qd_text json;
    size_t n_modules;
    qd_mention widened;
} folder_writer;

/* `array` has its dtype and shape. */
static qd_status add_key(folder_writer *w, const char *module, const char *key, qd_array *array,
                         const void *content) {
    qd_tensor tensor = {.name = qd_fbtt_key(w->arena, module, key),
                        .dtype = array->dtype,
                        .n_dims = array->n_dims,
                        .shape = array->shape,
                        .scheme = &qd_spec_none,
                        .n_parts = 1,
                        .parts = array,
                        .tied_to = QD_UNTIED};
    module_key *added;
    QD_NEED(tensor.name);
    QD_TRY(qd_check_name(tensor.name));
    QD_APPEND(w->dict.tensors, tensor);
    QD_NEW(w->arena, added, 1);
    *added = (module_key){.next = w->layout->keys, .array = array, .content = content};
    w->layout->keys = added;
    return QD_OK;
}

static qd_status reshape(folder_writer *w, qd_array *array, qd_dtype dtype, const uint64_t *shape,
                         uint32_t n_dims) {
    *array = (qd_array){
        .dtype = dtype, .n_dims = n_dims, .shape = qd_arena_copy(w->arena, shape, n_dims * sizeof *shape)};
    QD_NEED(array->shape);
    return QD_OK;
}

static qd_status add_vector(folder_writer *w, const char *module, const char *key, qd_dtype dtype,
                            uint64_t length, const void *content) {
    qd_array *array;
    QD_NEW(w->arena, array, 1);
    QD_TRY(reshape(w, array, dtype, &length, 1));
    return add_key(w, module, key, array, content);
}

static qd_status add_cache(folder_writer *w, const char *module, qd_tensor *tensor,
                           const qd_tt_layout *layout) {
    if (layout->n_patch_slots == 0) {
        QD_TRY(add_vector(w, module, "hashtbl", QD_I64, 0, NULL));
        return add_vector(w, module, "cache_state", QD_I32, 0, NULL);
    }
    qd_array *rows = &tensor->parts[qd_tt_part_of(layout, QD_TT_PATCH_ROWS).index];
    qd_array *lines = &tensor->parts[qd_tt_part_of(layout, QD_TT_PATCH_LINES).index];
    QD_TRY(reshape(w, rows, QD_I64, &layout->n_patch_slots, 1));
    QD_TRY(reshape(w, lines, QD_I32, &layout->n_patch_slots, 1));
    QD_TRY(add_key(w, module, "hashtbl", rows, NULL));
    QD_TRY(add_vector(w, module, "cache_freq", QD_I64, layout->n_patch_slots, NULL));
    QD_TRY(add_key(w, module, "cache_state", lines, NULL));
    return add_key(w, module, "cache_weight", &tensor->parts[qd_tt_part_of(layout, QD_TT_PATCH_VALUES).index],
                   NULL);
}

static qd_status add_keys(folder_writer *w, const char *module, qd_tensor *tensor,
                          const qd_tt_layout *layout) {
    const qd_tt_shape *shape = &layout->shape;
    uint64_t *strides;
    QD_NEW(w->arena, strides, shape->n_cores);
    for (size_t k = 0; k < shape->n_cores; k++)
        strides[k] = qd_tt_product(shape->p + k + 1, shape->n_cores - k - 1);
    QD_TRY(add_vector(w, module, "L", QD_I64, shape->n_cores, strides));
    QD_TRY(add_cache(w, module, tensor, layout));
    for (size_t k = 0; k < shape->n_cores; k++) {
        qd_tt_part core = qd_tt_part_of(layout, QD_TT_CORE + k);
        qd_array *array = &tensor->parts[core.index];
        QD_TRY(reshape(w, array, QD_F32, (uint64_t[]){1, core.extent.n_rows, core.extent.n_cols}, 3));
        QD_TRY(add_key(w, module, qd_fbtt_core_keys[k], array, NULL));
    }
    for (size_t k = 0; k < shape->n_cores; k++)
        QD_TRY(add_vector(w, module, qd_fbtt_optimizer_keys[k], QD_F32, 0, NULL));
    /* The scales, which are the last part, go into the widened cores. */
    if (layout->core_dtype == QD_I8) tensor->n_parts--;
    return QD_OK;
}

static qd_status check_train(const qd_tt_layout *layout) {
    const qd_tt_shape *shape = &layout->shape;
    if (layout->is_reordered)
        return qd_fail_usage(
            "FBTT has no place for the order of rows; convert it with a tt scheme without reorder");
    if (shape->q[0] == 0 || qd_tt_product(shape->q, shape->n_cores) == layout->view.n_cols) return QD_OK;
    uint64_t exact[QD_TT_MAX_CORES];
    qd_tt_suggest_factors(layout->view.n_cols, shape->n_cores, layout->view.n_cols, exact);
    return qd_fail_usage("q=%s pads its %" PRIu64 " columns, which FBTT cannot do; convert it with tt:q=%s",
                         qd_tt_list(shape->q, shape->n_cores).text, layout->view.n_cols,
                         qd_tt_list(exact, shape->n_cores).text);
}

static qd_status add_tensor(folder_writer *w, qd_tensor *tensor) {
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    bool is_train = codec.scheme == &qd_scheme_tt;
    qd_tt_layout layout = is_train ? qd_tt_request_of(&codec).layout : (qd_tt_layout){0};
    if (is_train) QD_TRY(check_train(&layout));
    if (!is_train || codec.is_open) {
        QD_APPEND(w->dict.tensors, *tensor);
        return QD_OK;
    }
    size_t length = qd_min(qd_fbtt_module_length(tensor->name, "weight"), strlen(tensor->name));
    const char *module = qd_arena_copy(w->arena, tensor->name, length);
    QD_NEED(module);
    if (w->n_modules++) qd_text_add(&w->json, ",");
    qd_fbtt_add_arguments(&w->json, module, tensor->name, &layout);
    if (layout.core_dtype != QD_F32) qd_mention_add(&w->widened, tensor->name);
    if (layout.view.n_cols % 4)
        return qd_fail(
            "FBTT's lookups need a multiple of 4 columns; pad the table, or serve it from a .qd archive");
    return add_keys(w, module, tensor, &layout);
}

static qd_status create_files(folder_writer *w) {
    qd_model *model = w->sink->model;
    qd_output *output = w->sink->output;
    for (const qd_side_file *file = model->files.items; file < model->files.items + model->files.count;
         file++)
        if (!qd_is_form_file(file) && !qd_fbtt_is_own_file(file->name))
            QD_TRY(qd_output_copy(output, file->name, file));
    qd_tensor **tensors;
    QD_NEW(w->arena, tensors, w->dict.tensors.count);
    for (size_t i = 0; i < w->dict.tensors.count; i++) tensors[i] = &w->dict.tensors.items[i];
    QD_TRY(qd_torch_create_file(model, output, QD_FBTT_WEIGHTS_FILE, tensors, w->dict.tensors.count,
                                QD_TORCH_FORM, &w->layout->weights));
    return qd_output_copy(output, QD_FBTT_ARGUMENTS_FILE,
                          &(qd_side_file){.size_bytes = w->json.length, .bytes = w->json.data});
}

static qd_status write_folder(folder_writer *w) {
    qd_model *model = w->sink->model;
    const char *path = qd_output_path(w->sink->output);
    QD_NEW(w->arena, w->layout, 1);
    w->sink->state = w->layout;
    qd_text_add(&w->json, "{\n  \"modules\": {");
    for (qd_tensor *tensor = model->tensors.items; tensor < model->tensors.items + model->tensors.count;
         tensor++)
        QD_TRY_IN(add_tensor(w, tensor), "%s: tensor '%s'", path, tensor->name);
    qd_text_add(&w->json, "\n  }\n}\n");
    QD_TRY(qd_text_status(&w->json));
    if (w->n_modules == 0 && !w->sink->is_provisional)
        return qd_fail_usage("%s: no tensor would be a tensor train, which is what the fbtt format is for; "
                             "choose the tables with --rule 'GLOB=tt', or write a .pt file",
                             path);
    QD_TRY_IN(qd_names_check_unique(&w->dict), "%s: with the tables under FBTT's keys", path);
    QD_TRY(create_files(w));
    return qd_mention_note(&w->widened, model, "the cores are widened to F32, the only type that FBTT has");
}

qd_status qd_fbtt_lay_out(qd_sink *sink) {
    folder_writer w = {.sink = sink, .arena = &sink->model->arena};
    qd_status status = write_folder(&w);
    free(w.dict.tensors.items);
    qd_text_free(&w.json);
    return status;
}

static qd_status read_crc(const qd_output_file *file, qd_array *array) {
    char bytes[1 << 16];
    array->crc = 0;
    for (uint64_t done = 0, n_bytes = qd_array_bytes(array), n; done < n_bytes; done += n) {
        n = qd_min(n_bytes - done, sizeof bytes);
        QD_TRY(qd_read_at(file->fd, bytes, n, array->offset_bytes + done, file->store.label));
        array->crc = qd_crc_share(array->crc, n) ^ qd_crc_of(bytes, n);
    }
    return QD_OK;
}

qd_status qd_fbtt_finish(qd_sink *sink) {
    const folder_layout *layout = sink->state;
    qd_output_file *file = layout->weights.file;
    QD_TRY(qd_output_reopen(file));
    for (const module_key *key = layout->keys; key; key = key->next) {
        if (key->content)
            QD_TRY(qd_output_write(file, key->content, qd_array_bytes(key->array), key->array->offset_bytes));
        QD_TRY(read_crc(file, key->array));
    }
    QD_TRY(qd_torch_write(layout->weights.zip));
    return qd_output_seal(file, qd_torch_zip_bytes(layout->weights.zip));
}
