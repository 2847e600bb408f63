/* Whether an imatrix was measured on this model, or on one close to it, and which experts it missed.
 *
 * Two models may have the same shapes, as Mistral 7B and Llama 3 8B do. But attention's input is a norm's
 * output, so if each of its mean squares is divided by the square of the norm's weight, they average to 1
 * whatever the text. A fine-tune hardly moves those weights, and another model has its own. */
#include "imatrix_check.h"

#include "arithmetic.h"
#include "llama_cpp.h"
#include "small_tensor.h"
#include "values.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NAMED = 400 }; /* experts, which fit a note */

/* The norm's epsilon can spoil the average in a first layer or two, so it takes most of several. */
enum { LEAST_LAYERS = 4, MOST_LAYERS = 16, MOST_COLUMNS = 1 << 17 };
#define FURTHEST_RATIO 1.5
/* Early files count batches and not tokens, which puts one factor on all layers. */
#define FURTHEST_ALIKE 1.1

typedef struct {
    const qd_tensor *norm, *reader; /* of the norm's output */
    bool has_bias;
} attention_input;

static qd_status average_ratio(const attention_input *input, double n_tokens, qd_text *weights, qd_text *sums,
                               double *ratio) {
    QD_TRY(qd_load_small_tensor(input->norm, weights));
    qd_tensor entry = {.name = input->reader->name, .scheme = &qd_spec_none, .n_parts = 1};
    entry.parts = (qd_array *)&input->reader->importance->sums;
    QD_TRY(qd_load_small_tensor(&entry, sums));
    uint64_t n_cols = input->reader->view.n_cols;
    *ratio = 0;
    for (uint64_t i = 0; i < n_cols; i++) {
        double weight = qd_value_at(weights->data, input->norm->dtype, i);
        if (weight != 0) *ratio += qd_value_at(sums->data, QD_F32, i) / (weight * weight);
    }
    *ratio /= n_tokens * (double)n_cols;
    return QD_OK;
}

static bool can_tell(const attention_input *input) {
    const qd_tensor *norm = input->norm, *reader = input->reader;
    return norm && reader && !input->has_bias && qd_is_none(norm->scheme) &&
           qd_dtype_is_wide_float(norm->dtype) && qd_tensor_elements(norm) == reader->view.n_cols &&
           reader->n_dims == 2 && reader->view.n_cols <= MOST_COLUMNS;
}

static void find_inputs(const qd_model *model, attention_input inputs[MOST_LAYERS]) {
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        qd_identity identity = qd_standard_identity(t);
        if (!identity.is_known || !identity.has_layer || identity.layer >= MOST_LAYERS) continue;
        attention_input *input = &inputs[identity.layer];
        /* Other dialects may store a norm's weight less one. */
        if (qd_is_weight_of(identity, QD_ROLE_ATTENTION_NORM) &&
            (t->alias || qd_starts_with(t->name, "blk.")))
            input->norm = t;
        input->has_bias |= identity.role == QD_ROLE_ATTENTION_NORM && identity.parameter == QD_PARAMETER_BIAS;
        bool is_reader =
            identity.role == QD_ROLE_Q || identity.role == QD_ROLE_QKV || identity.role == QD_ROLE_KV_DOWN;
        if (is_reader && t->importance) input->reader = t;
    }
}

static size_t count_near(const double ratios[], size_t n_layers, double centre, double furthest) {
    size_t n_near = 0;
    for (size_t i = 0; i < n_layers; i++)
        n_near += ratios[i] <= centre * furthest && ratios[i] >= centre / furthest;
    return n_near;
}

qd_status qd_check_norms(const qd_model *model, qd_token_counter count_tokens, void *context) {
    attention_input inputs[MOST_LAYERS] = {0};
    size_t n_layers = 0;
    double ratios[MOST_LAYERS];
    find_inputs(model, inputs);
    for (const attention_input *input = inputs; input < inputs + MOST_LAYERS; input++) {
        double n_tokens = 0, ratio = 1;
        if (!can_tell(input)) continue;
        QD_TRY(count_tokens(context, input->reader, &n_tokens));
        if (!(n_tokens > 0)) continue;
        qd_text weights = {0}, sums = {0};
        qd_status status = average_ratio(input, n_tokens, &weights, &sums, &ratio);
        qd_text_free(&weights);
        qd_text_free(&sums);
        QD_TRY(status);
        ratios[n_layers++] = ratio;
    }
    for (size_t i = 0; i < n_layers; i++)
        if (4 * count_near(ratios, n_layers, ratios[i], FURTHEST_ALIKE) > 3 * n_layers) return QD_OK;
    size_t n_off = n_layers - count_near(ratios, n_layers, 1, FURTHEST_RATIO);
    if (n_layers < LEAST_LAYERS || n_off <= n_layers / 2) return QD_OK;
    return qd_fail(
        "in %zu of %zu layers, the model's norm cannot give the inputs that it records; " QD_FOREIGN_IMATRIX,
        n_off, n_layers);
}

void qd_count_layer(qd_layer_count *count, const char *gguf_name) {
    if (!qd_starts_with(gguf_name, "blk.")) return;
    uint64_t layer = qd_min(strtoull(gguf_name + strlen("blk."), NULL, 10), UINT32_MAX);
    count->n_layers = qd_max(count->n_layers, layer + 1);
    if (strstr(gguf_name, ".nextn."))
        count->first_predicting = count->first_predicting ? qd_min(count->first_predicting, layer) : layer;
}

void qd_count_lacking(qd_imatrix_depth *depth, const qd_tensor *tensor, qd_identity identity) {
    depth->n_lacking += identity.has_layer && identity.layer < depth->measured.n_layers &&
                        identity.expert == 0 && !qd_gguf_reason_for_floats(tensor);
}

static uint64_t main_layers(qd_layer_count count) {
    return count.first_predicting ? count.first_predicting : count.n_layers;
}

/* A file that was cut down to some tensors on purpose may end early, so only a full one is too short. */
qd_status qd_check_depth(const qd_imatrix_depth *depth, size_t n_entries) {
    uint64_t n_measured = main_layers(depth->measured), n_layers = main_layers(depth->own);
    bool is_deeper = depth->own.n_layers && n_measured > depth->own.n_layers;
    bool is_shallower = n_measured && n_measured < n_layers && depth->n_lacking < n_entries / 2;
    if (!is_deeper && !is_shallower) return QD_OK;
    return qd_fail("it has %" PRIu64 " layers, and the model %" PRIu64 "; " QD_FOREIGN_IMATRIX, n_measured,
                   n_layers);
}

qd_status qd_find_common_sum(qd_reader *reader, qd_range sums, uint64_t set, uint64_t n_cols, float *common) {
    *common = 0;
    for (uint64_t done = 0, n; *common >= 0 && done < n_cols; done += n) {
        float some[256];
        n = qd_min(QD_COUNT(some), n_cols - done);
        QD_TRY(qd_range_read(reader, sums, (set * n_cols + done) * sizeof *some, n * sizeof *some, some));
        if (done == 0) *common = some[0];
        for (uint64_t i = 0; i < n; i++) *common = some[i] == *common ? *common : -1;
    }
    return QD_OK;
}

/* A layer's matrices see the same tokens, so each expert is named once. */
qd_status qd_list_unseen(qd_unseen_experts *unseen, qd_reader *reader, uint32_t layer, qd_range sums,
                         uint64_t n_cols) {
    char key[32];
    snprintf(key, sizeof key, "%" PRIu32, layer);
    if (qd_dictionary_find(&unseen->listed_layers, key, &(uint64_t){0})) return QD_OK;
    QD_TRY(qd_dictionary_add(&unseen->listed_layers, key, 0));
    size_t n_before = unseen->count;
    for (uint64_t expert = 0; expert < sums.size_bytes / sizeof(float) / n_cols; expert++) {
        float common;
        QD_TRY(qd_find_common_sum(reader, sums, expert, n_cols, &common));
        if (common < 0 || unseen->count++ >= MOST_NAMED) continue;
        if (unseen->count == n_before + 1)
            qd_text_format(&unseen->text, "%slayer %s: %" PRIu64, n_before ? "; " : "", key, expert);
        else
            qd_text_format(&unseen->text, ", %" PRIu64, expert);
    }
    return qd_text_status(&unseen->text);
}

qd_status qd_note_unseen(qd_unseen_experts *unseen, qd_model *model) {
    if (unseen->count == 0) return QD_OK;
    if (unseen->count > MOST_NAMED)
        qd_text_format(&unseen->text, " and %zu more", unseen->count - MOST_NAMED);
    QD_TRY(qd_text_status(&unseen->text));
    return qd_model_note(model, "experts that the imatrix never saw, so they are quantized without it: %s",
                         unseen->text.data);
}

void qd_unseen_free(qd_unseen_experts *unseen) {
    qd_dictionary_free(&unseen->listed_layers);
    qd_text_free(&unseen->text);
}
