#include "alphas.h"

#include "dictionary.h"
#include "lines.h"
#include "marian.h"
#include "names.h"
#include "reader.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_FIELD = 1, PEAK_LABEL_FIELD = 10, PEAK_FIELD, N_FIELDS, MAX_ALPHAS = 100 * 1000 };

#define DEVIATIONS 1.1

/* Of the largest activation in each product, by Welford's method. */
typedef struct {
    const char *name;
    double count, mean, squares;
} statistics;

typedef struct {
    qd_model *model;
    qd_dictionary places;
    QD_LIST(statistics) alphas;
    qd_names names;
} collector;

static qd_status add_alpha(collector *c, statistics alpha) {
    if (c->alphas.count == MAX_ALPHAS)
        return qd_fail("it passes the limit of %d alphas; give the log of one model", MAX_ALPHAS);
    QD_NEED(alpha.name = qd_arena_string(&c->places.keys, alpha.name));
    QD_TRY(qd_dictionary_add(&c->places, alpha.name, c->alphas.count));
    QD_APPEND(c->alphas, alpha);
    return QD_OK;
}

static qd_status take_line(void *context, char *line) {
    collector *c = context;
    char *start = strstr(line, "Name: "), *fields[N_FIELDS], *end = NULL;
    size_t n_fields = start ? qd_split_fields(start, fields, N_FIELDS) : 0;
    if (n_fields <= NAME_FIELD || !strstr(fields[NAME_FIELD], "QuantMultA")) return QD_OK;
    const char *name = fields[NAME_FIELD];
    for (const char *scope; (scope = strstr(name, "::"));) name = scope + 2;
    bool is_whole = n_fields == N_FIELDS && strcmp(fields[PEAK_LABEL_FIELD], "MaxAbs:") == 0;
    double peak = is_whole ? strtod(fields[PEAK_FIELD], &end) : 0;
    if (!end || *end)
        return qd_fail(
            "the line for '%s' is cut short or mixed with another; remove it, or decode again with "
            "--cpu-threads 1",
            name);
    if (!(peak >= 0 && isfinite(peak)))
        return qd_fail("the largest activation of '%s' is %s; the model is unusable, so take an earlier one",
                       name, fields[PEAK_FIELD]);
    uint64_t place = c->alphas.count;
    if (!qd_dictionary_find(&c->places, name, &place)) QD_TRY(add_alpha(c, (statistics){.name = name}));
    statistics *alpha = &c->alphas.items[place];
    double step = peak - alpha->mean;
    alpha->mean += step / ++alpha->count;
    alpha->squares += step * (peak - alpha->mean);
    return QD_OK;
}

static qd_status copy_if_absent(collector *c, const char *from, const char *to) {
    uint64_t place;
    if (qd_dictionary_find(&c->places, to, &place) || !qd_dictionary_find(&c->places, from, &place))
        return QD_OK;
    statistics copy = c->alphas.items[place];
    copy.name = to;
    return add_alpha(c, copy);
}

/* The output layer's alpha must be found under its own name, and with a shortlist. */
static qd_status share_output_alpha(collector *c) {
    const qd_tensor *layer = qd_marian_output_layer(&c->names);
    char name[64];
    snprintf(name, sizeof name, "%s" QD_ALPHA_SUFFIX, layer ? layer->name : "Wemb");
    QD_TRY(copy_if_absent(c, name, QD_SHORTLISTED_ALPHA));
    return copy_if_absent(c, QD_SHORTLISTED_ALPHA, name);
}

static qd_status check_complete(const collector *c) {
    if (c->alphas.count == 0)
        return qd_fail(
            "it has no line with QuantMultA; give what `marian-decoder --dump-quantmult` writes to "
            "stderr for a float32 model");
    const qd_tensor *output_layer = qd_marian_output_layer(&c->names);
    for (size_t i = 0; i < c->names.count; i++) {
        const qd_tensor *tensor = c->names.sorted[i];
        char alpha[QD_MAX_NAME_BYTES + sizeof QD_ALPHA_SUFFIX];
        uint64_t place;
        snprintf(alpha, sizeof alpha, "%s" QD_ALPHA_SUFFIX, tensor->name);
        bool is_matrix = tensor->n_dims == 2 && qd_marian_is_matrix(tensor->name, QD_MARIAN_INTGEMM);
        if ((is_matrix || tensor == output_layer) && !qd_dictionary_find(&c->places, alpha, &place))
            return qd_fail("it has no alpha for the tensor '%s' of %s; give the whole log of this model",
                           tensor->name, c->model->path);
    }
    return QD_OK;
}

static qd_status add_tensor(qd_model *model, const statistics *alpha) {
    float value = (float)(INT8_MAX / (alpha->mean + DEVIATIONS * sqrt(alpha->squares / alpha->count)));
    if (!isfinite(value))
        return qd_fail("the activations of '%s' are all 0; decode real sentences", alpha->name);
    const void *bytes = qd_arena_copy(&model->arena, &value, sizeof value);
    QD_NEED(bytes);
    qd_range range;
    qd_tensor *tensor;
    QD_TRY(qd_add_memory_range(model, model->path, bytes, sizeof value, &range));
    QD_TRY(qd_model_add_tensor(model, alpha->name, QD_F32, (const uint64_t[]){1}, 1, &tensor));
    tensor->parts[0].store = range.store;
    return QD_OK;
}

static qd_status add_tensors(collector *c) {
    qd_model *model = c->model;
    QD_TRY(qd_names_index(model, &c->names));
    QD_TRY(share_output_alpha(c));
    QD_TRY(check_complete(c));
    size_t n_earlier = model->tensors.count;
    for (size_t i = 0; i < c->alphas.count; i++) QD_TRY(add_tensor(model, &c->alphas.items[i]));
    qd_tensor *added = model->tensors.items + n_earlier;
    for (qd_tensor *earlier = model->tensors.items; earlier < added; earlier++) {
        uint64_t place;
        if (!qd_dictionary_find(&c->places, earlier->name, &place)) continue;
        *earlier = added[place];
        added[place].name = NULL;
    }
    model->tensors.count = n_earlier;
    for (size_t i = 0; i < c->alphas.count; i++)
        if (added[i].name) model->tensors.items[model->tensors.count++] = added[i];
    return QD_OK;
}

qd_status qd_add_alphas(qd_model *model, const char *log_path) {
    collector c = {.model = model};
    qd_status status = qd_each_line(log_path, take_line, &c);
    if (status == QD_OK && (status = add_tensors(&c)) != QD_OK) qd_prefix_message("%s", log_path);
    /* As a store, it cannot be replaced by the output. It may also be a pipe, which has no size. */
    qd_store *log;
    if (status == QD_OK)
        status = qd_model_add_store(model, (qd_store){.kind = QD_STORE_FILE, .path = log_path}, &log);
    qd_names_free(&c.names);
    qd_dictionary_free(&c.places);
    free(c.alphas.items);
    return status;
}
