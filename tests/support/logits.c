/* Usage: logits SOURCE OUTPUT < JOB.json
 *
 * Runs the job's "sequences" of ids through the source as one batch, and writes all their logits as F32. The
 * job may also have "like", "lora", "forced" with a list of experts, and "observes". It prints a line of JSON
 * for each input that is observed, and one about the whole run. */
#include "access.h"
#include "arithmetic.h"
#include "catalog.h"
#include "decoder.h"
#include "file.h"
#include "hf_config.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    qd_model model;
    qd_text config;
    qd_network network;
    const qd_operands *operands;
    qd_access *access;
    QD_LIST(char) bytes;
    uint64_t n_reads;
    qd_workspace workspace;
    qd_batch batch;
} driver;

static qd_status read_rows(void *context, const qd_operand *operand, uint64_t first_row, uint64_t n_rows,
                           float *values) {
    driver *d = context;
    qd_dtype dtype = operand->values.dtype;
    uint64_t row_bytes = qd_dtype_bytes(dtype, operand->view.n_cols), n_bytes = n_rows * row_bytes;
    d->n_reads++;
    QD_TRY(qd_reserve(&d->bytes.items, &d->bytes.capacity, n_bytes, 1));
    QD_TRY(qd_access_read(d->access, &operand->values, first_row * row_bytes, n_bytes, d->bytes.items, NULL));
    qd_widen_values(d->bytes.items, dtype, n_rows * operand->view.n_cols, values);
    return QD_OK;
}

static void print_gguf_names(const qd_batch *batch, const qd_input *input) {
    for (size_t i = 0; i < QD_MAX_READERS && input->roles[i]; i++) {
        const qd_tensor_row *row =
            qd_row_for(batch->settings->family->gguf->dialect, batch->settings, input->roles[i]);
        qd_identity identity = {.parameter = QD_PARAMETER_WEIGHT, .layer = batch->layer};
        printf("%s\"%s\"", i ? "," : "", qd_spell_row(row + (input->part == 2), identity).text);
    }
}

static qd_status observe(void *context, const qd_input *input) {
    const driver *d = context;
    printf("{\"names\":[");
    print_gguf_names(&d->batch, input);
    printf("],\"expert\":%d,\"part\":%u,\"n_sets\":%" PRIu64 ",\"n_rows\":%" PRIu64 ",\"squares\":[",
           input->expert == QD_NO_EXPERT ? -1 : (int)input->expert, input->part, input->n_sets,
           qd_count_rows(input->rows));
    for (uint64_t j = 0; j < input->rows.n_cols; j++) {
        double sum = 0;
        for (uint64_t i = 0; i < qd_count_rows(input->rows); i++)
            sum += (double)qd_row(input->rows, i)[j] * qd_row(input->rows, i)[j];
        printf("%s%.7g", j ? "," : "", sum);
    }
    printf("]}\n");
    return QD_OK;
}

static qd_status open_network(driver *d, const char *path, json_object *job) {
    const char *adapter = qd_json_get_string(job, "lora");
    qd_source_options options = {.like = qd_json_get_string(job, "like"),
                                 .adapters = {.items = &adapter, .count = adapter != NULL}};
    QD_TRY(qd_open_network(path, &options, &d->model));
    QD_TRY(qd_side_file_load(qd_model_find_file(&d->model, QD_HF_CONFIG), &d->config));
    QD_TRY(qd_network_open(&d->network, d->config.data, d->config.length));
    QD_TRY(qd_list_operands(&d->model, d->network.n_layers, &d->operands));
    d->network.outer = d->operands[d->network.n_layers];
    return qd_access_open(&d->access, 64 * QD_MIB, false, true);
}

static qd_status read_sequences(driver *d, json_object *sequences, qd_rows *like) {
    size_t count = qd_json_length(sequences), longest = 0;
    uint64_t *starts;
    uint32_t *ids;
    QD_NEW(&d->model.arena, starts, count + 1);
    for (size_t s = 0; s < count; s++) {
        size_t length = qd_json_length(json_object_array_get_idx(sequences, s));
        starts[s + 1] = starts[s] + length;
        longest = qd_max(longest, length);
    }
    QD_NEW(&d->model.arena, ids, starts[count] + 1);
    for (size_t s = 0; s < count; s++)
        for (uint64_t i = starts[s]; i < starts[s + 1]; i++)
            ids[i] = (uint32_t)json_object_get_int(
                json_object_array_get_idx(json_object_array_get_idx(sequences, s), i - starts[s]));
    d->batch.ids = ids;
    *like = (qd_rows){.starts = starts, .n_sequences = count};
    QD_TRY_IN(qd_check_decoder(&d->network, longest), "%s", d->model.path);
    return QD_OK;
}

static qd_status force_experts(driver *d, json_object *experts) {
    bool *flags;
    QD_NEW(&d->model.arena, flags, qd_count_of(qd_network_settings(&d->network), QD_N_EXPERTS));
    for (size_t i = 0; i < qd_json_length(experts); i++)
        flags[json_object_get_int(json_object_array_get_idx(experts, i))] = true;
    d->batch.forced_experts = flags;
    return QD_OK;
}

/* The number of layers stands for what lies outside them. */
static const qd_batch *enter_layer(driver *d, uint32_t layer) {
    d->batch.has_layer = layer < d->network.n_layers;
    d->batch.layer = d->batch.has_layer ? layer : 0;
    d->batch.settings = &d->network.layers[layer];
    d->network.inner = d->batch.has_layer ? d->operands[layer] : (qd_operands){0};
    return &d->batch;
}

static qd_status compute(driver *d, qd_rows like, qd_rows *logits) {
    uint32_t n_layers = d->network.n_layers;
    const qd_operand *head = qd_head_of(&d->network);
    qd_rows state, hidden;
    QD_TRY(qd_new_rows(&d->batch, like, qd_state_width(&d->network), &state));
    QD_TRY(qd_start_state(enter_layer(d, n_layers), state));
    for (uint32_t layer = 0; layer < n_layers; layer++) QD_TRY(qd_run_layer(enter_layer(d, layer), state));
    if (qd_mark_stack(&d->batch) != 1) return qd_fail("a layer has left something on the stack");
    QD_TRY(qd_finish_state(enter_layer(d, n_layers), state, &hidden));
    QD_TRY(qd_new_rows(&d->batch, like, head->view.n_rows, logits));
    return qd_multiply_rows(&d->batch, head, 0, hidden, *logits);
}

static qd_status run(driver *d, const char *path, json_object *job, FILE *output) {
    qd_rows like, logits;
    json_object *forced = qd_json_get(job, "forced", json_type_array);
    d->batch = (qd_batch){
        .network = &d->network, .weights = {.read = read_rows, .context = d}, .workspace = &d->workspace};
    if (qd_json_get_flag(job, "observes", false))
        d->batch.observer = (qd_observer){.observe = observe, .context = d};
    QD_TRY(open_network(d, path, job));
    QD_TRY(read_sequences(d, qd_json_get(job, "sequences", json_type_array), &like));
    if (forced) QD_TRY(force_experts(d, forced));
    QD_TRY(compute(d, like, &logits));
    for (uint64_t i = 0; i < qd_count_rows(logits); i++) {
        qd_scale_logits(&d->network, qd_row(logits, i), logits.n_cols);
        if (fwrite(qd_row(logits, i), sizeof(float), logits.n_cols, output) != logits.n_cols)
            return qd_fail_errno("cannot write");
    }
    printf("{\"n_reads\":%" PRIu64 ",\"most_cols\":%" PRIu64 ",\"n_products\":%.0f}\n", d->n_reads,
           d->workspace.most_cols, d->workspace.n_products);
    return QD_OK;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    driver d = {0};
    FILE *output = fopen(argv[2], "wb");
    json_object *job = json_object_from_fd(STDIN_FILENO);
    qd_status status = output && job ? run(&d, argv[1], job, output) : qd_fail("cannot open the files");
    if (status != QD_OK) fprintf(stderr, "%s\n", qd_message());
    json_object_put(job);
    free(d.bytes.items);
    qd_workspace_free(&d.workspace);
    qd_access_close(d.access);
    qd_network_free(&d.network);
    qd_text_free(&d.config);
    qd_model_free(&d.model);
    return (output && fclose(output) != 0) || status != QD_OK;
}
