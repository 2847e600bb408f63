/* Each input that the forward pass will observe gives tensors to the matrices that read it (imatrix_names.h).
 * GGUF's format then lays those out as a model's, and each site is told its offsets. */
#include "imatrix_write.h"

#include "dictionary.h"
#include "entries.h"
#include "file.h"
#include "forms.h"
#include "gguf.h"
#include "hessian.h"
#include "imatrix_names.h"

#include <stdio.h>
#include <stdlib.h>

#define FINGERPRINT_KEY "qdist.calibration.fingerprint"

/* An offset that is known once its tensor has one. */
typedef struct {
    uint64_t *offset;
    size_t tensor;
    uint64_t set;
} promise;

typedef struct {
    size_t tensor;
    int32_t value;
} hessian_number;

typedef struct {
    qd_imatrix_layout *layout;
    qd_dictionary indices; /* of the tensors, by name */
    QD_LIST(promise) promises;
    QD_LIST(hessian_number) numbers;
    int32_t n_hessians, of_role[QD_N_ROLES]; /* the last is the latest Hessian's */
} imatrix_writer;

/* Finds or adds the tensor. *is_new may be NULL. */
static qd_status find_tensor(imatrix_writer *w, const char *stem, const char *ending, qd_dtype dtype,
                             qd_extent extent, uint64_t *index, bool *is_new) {
    char name[2 * sizeof(qd_spelling)];
    snprintf(name, sizeof name, "%s%s", stem, ending);
    bool is_there = qd_dictionary_find(&w->indices, name, index);
    if (is_new) *is_new = !is_there;
    if (is_there) return QD_OK;
    qd_model *model = &w->layout->model;
    *index = model->tensors.count;
    QD_TRY(qd_model_add_tensor(model, name, dtype, (uint64_t[]){extent.n_rows, extent.n_cols}, 2,
                               &(qd_tensor *){0}));
    return qd_dictionary_add(&w->indices, name, *index);
}

static qd_status add_set(imatrix_writer *w, const char *stem, const char *ending, qd_dtype dtype,
                         qd_extent extent, uint64_t set, uint64_t *offset) {
    uint64_t index;
    QD_TRY(find_tensor(w, stem, ending, dtype, extent, &index, NULL));
    QD_APPEND(w->promises, (promise){.offset = offset, .tensor = index, .set = set});
    return QD_OK;
}

/* A matrix of the model that reads a site. */
typedef struct {
    qd_spelling name;
    const qd_tensor_row *row;
    bool is_per_expert;
    uint64_t n_experts, expert; /* 1 and 0 for a site that is not an expert's */
} site_reader;

static site_reader reader_of(const qd_network *network, const qd_site *site, unsigned role) {
    bool has_layer = site->stage > 0 && site->stage <= network->n_layers;
    const qd_settings *settings = &network->layers[has_layer ? site->stage - 1 : network->n_layers];
    const qd_dialect *dialect = settings->family->gguf->dialect;
    if (role == QD_ROLE_HEAD) role = qd_head_of(network)->identity.role;
    const qd_tensor_row *row = qd_row_for(dialect, settings, role);
    const qd_weight *weight = qd_weight_for(settings, role);
    qd_identity identity = {
        .parameter = QD_PARAMETER_WEIGHT, .has_layer = has_layer, .layer = site->stage - 1};
    site_reader reader = {.row = row,
                          .name = qd_spell_row(row && site->part ? row + site->part - 1 : row, identity),
                          .is_per_expert = weight && weight->is_per_expert,
                          .n_experts = site->expert == QD_NO_EXPERT ? 1 : qd_count_of(settings, QD_N_EXPERTS),
                          .expert = site->expert == QD_NO_EXPERT ? 0 : site->expert};
    /* Other runtimes keep whole what llama.cpp cuts in two, and llama.cpp once did. */
    if (role == QD_ROLE_LATENT_KV && !site->part)
        snprintf(reader.name.text, sizeof reader.name.text, "blk.%u.attn_kv_b.weight", identity.layer);
    return reader;
}

static qd_status add_sensitivity(imatrix_writer *w, const qd_site *site, const site_reader *reader) {
    uint64_t index;
    bool is_new;
    QD_TRY(
        find_tensor(w, reader->name.text, QD_SENSITIVITY_ENDING, QD_F32, (qd_extent){1, 1}, &index, &is_new));
    if (!is_new) return QD_OK;
    qd_sensitivity_place place = {.stage = reader->row->role == QD_ROLE_EMBEDDING ? 0 : site->stage,
                                  .share = site->part ? 1 / (double)qd_count_continued(reader->row) : 1,
                                  .offset = index};
    for (size_t i = 0; i < qd_count_roles(reader->row); i++) place.roles[i] = qd_role_in(reader->row, i);
    QD_APPEND(w->layout->places, place);
    return QD_OK;
}

static qd_status add_hessian(imatrix_writer *w, qd_site *site, const site_reader *reader) {
    int32_t number = reader->expert == 0 ? w->n_hessians++ : w->of_role[site->roles[0]];
    char order[32], factor[32];
    snprintf(order, sizeof order, QD_ORDER_NAME, number);
    snprintf(factor, sizeof factor, QD_FACTOR_NAME, number);
    for (size_t i = 0; i < QD_MAX_READERS; i++) w->of_role[site->roles[i]] = number;
    uint64_t n_sets = reader->n_experts * site->n_sets, n_cols = qd_set_cols(site);
    QD_TRY(add_set(w, order, "", QD_I32, (qd_extent){n_sets, n_cols}, reader->expert, &site->order_offset));
    return add_set(w, factor, "", QD_F16, (qd_extent){n_sets, qd_hessian_values(n_cols)}, reader->expert,
                   &site->factor_offset);
}

static qd_status add_reader(imatrix_writer *w, qd_site *site, size_t i, const site_reader *reader) {
    const char *name = reader->name.text;
    if (w->layout->has_hessians && site->has_hessian) {
        uint64_t index;
        bool is_new;
        QD_TRY(find_tensor(w, name, QD_HESSIAN_ENDING, QD_I32, (qd_extent){1, 1}, &index, &is_new));
        if (is_new)
            QD_APPEND(w->numbers, (hessian_number){.tensor = index, .value = w->of_role[site->roles[i]]});
    }
    if (reader->is_per_expert && site->expert == QD_NO_EXPERT) return QD_OK;
    /* llama.cpp wants a count for each row, so a dense tensor's sets share one. */
    qd_extent sums = {reader->n_experts, site->n_cols};
    QD_TRY(add_set(w, name, QD_SUMS_ENDING, QD_F32, sums, reader->expert, &site->sums_offsets[i]));
    QD_TRY(add_set(w, name, QD_COUNTS_ENDING, QD_F32, (qd_extent){reader->n_experts, 1}, reader->expert,
                   &site->count_offsets[i]));
    return w->layout->has_sensitivities ? add_sensitivity(w, site, reader) : QD_OK;
}

static qd_status add_site(imatrix_writer *w, qd_site *site) {
    const qd_imatrix_layout *layout = w->layout;
    /* llama-imatrix leaves the head out, and llama-quantize would use it. */
    if (site->stage > layout->network->n_layers && !layout->has_hessians && !layout->has_sensitivities)
        return QD_OK;
    for (size_t i = 0; i < QD_MAX_READERS && site->roles[i]; i++) {
        site_reader reader = reader_of(layout->network, site, site->roles[i]);
        if (i == 0 && layout->has_hessians && site->has_hessian) QD_TRY(add_hessian(w, site, &reader));
        if (reader.row) QD_TRY(add_reader(w, site, i, &reader));
    }
    return QD_OK;
}

/* An embedding that is only looked up has no inputs to sum. */
static qd_status add_embedding(imatrix_writer *w) {
    qd_site site = {.expert = QD_NO_EXPERT};
    site_reader reader = reader_of(w->layout->network, &site, QD_ROLE_EMBEDDING);
    return w->layout->has_sensitivities ? add_sensitivity(w, &site, &reader) : QD_OK;
}

static qd_status add_entries(qd_imatrix_layout *layout) {
    qd_text entries = {0};
    qd_gguf_put_text(&entries, "general.type", "imatrix");
    qd_gguf_put_array(&entries, "imatrix.datasets", QD_GGUF_STRING, 1);
    qd_gguf_add_string(&entries, layout->text_name, strlen(layout->text_name));
    qd_gguf_put_count(&entries, "imatrix.chunk_count", (uint32_t)layout->passages.count);
    qd_gguf_put_count(&entries, "imatrix.chunk_size", (uint32_t)layout->passages.length);
    qd_gguf_put(&entries, FINGERPRINT_KEY, QD_GGUF_U64, &layout->fingerprint);
    qd_status status = qd_add_side_text(&layout->model, QD_GGUF_ENTRIES_FILE, &entries);
    qd_text_free(&entries);
    return status;
}

static qd_status keep_promises(const imatrix_writer *w, qd_output *output) {
    const qd_tensor *tensors = w->layout->model.tensors.items;
    for (const promise *p = w->promises.items; p < w->promises.items + w->promises.count; p++) {
        const qd_array *array = tensors[p->tensor].parts;
        *p->offset = array->offset_bytes + qd_dtype_bytes(array->dtype, p->set * array->shape[1]);
    }
    for (size_t i = 0; i < w->layout->places.count; i++)
        w->layout->places.items[i].offset = tensors[w->layout->places.items[i].offset].parts->offset_bytes;

    qd_output_file *file = (qd_output_file *)qd_output_file_at(output, 0);
    if (w->numbers.count == 0 || w->layout->is_rehearsal) return QD_OK;
    QD_TRY(qd_output_reopen(file));
    for (const hessian_number *n = w->numbers.items; n < w->numbers.items + w->numbers.count; n++)
        QD_TRY(qd_output_write(file, &n->value, sizeof n->value, tensors[n->tensor].parts->offset_bytes));
    return qd_output_seal(file, file->store.size_bytes);
}

static qd_status lay_out(imatrix_writer *w, qd_output *output) {
    qd_imatrix_layout *layout = w->layout;
    layout->model.format = layout->model.source_format = QD_GGUF_FORMAT;
    for (size_t i = 0; i < layout->n_sites; i++) QD_TRY(add_site(w, &layout->sites[i]));
    QD_TRY(add_embedding(w));
    QD_TRY(add_entries(layout));
    QD_TRY(qd_gguf_lay_out(&(qd_sink){.model = &layout->model, .output = output}));
    return keep_promises(w, output);
}

qd_status qd_lay_out_imatrix(qd_imatrix_layout *layout, qd_output *output) {
    imatrix_writer w = {.layout = layout};
    qd_status status = lay_out(&w, output);
    qd_dictionary_free(&w.indices);
    free(w.promises.items);
    free(w.numbers.items);
    return status;
}

qd_status qd_read_imatrix_fingerprint(const char *path, uint64_t *fingerprint) {
    qd_model model = {0};
    qd_text entries = {0};
    unsigned long n_failures = qd_count_system_failures();
    if (qd_gguf_open(path, &model) == QD_OK &&
        qd_side_file_load(qd_model_find_file(&model, QD_GGUF_ENTRIES_FILE), &entries) == QD_OK)
        *fingerprint = qd_gguf_number_of(qd_gguf_find_entry(&entries, FINGERPRINT_KEY));
    qd_text_free(&entries);
    qd_model_free(&model);
    return qd_unless_system_failed(n_failures, QD_OK);
}
