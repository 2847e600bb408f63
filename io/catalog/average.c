/* Makes the first input stand for the average of all: each of its weights becomes an expression over the
 * inputs' weights of that name, and the rest of a conversion goes on as for any source.
 *
 * The weights are scaled by a power of two, so that no sum overflows, and the sum is divided last. With equal
 * weights that gives the bits of adding the inputs in order and dividing by their number, as Marian does. */
#include "peers.h"

#include "adapters.h"
#include "identify.h"
#include "prequantized.h"
#include "sums.h"
#include "tensors.h"
#include "tie.h"
#include "training.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OR_EXCLUDE "average checkpoints of one model, or --exclude it"

typedef enum { AVERAGED, AGREED, FROM_FIRST } treatment;

typedef struct {
    qd_model *model, **inputs; /* the first of which is the model */
    size_t n_inputs;
    const qd_recipe *recipe;
    qd_names *names;
    float *weights, divisor;
    /* For the tensor at hand. */
    const qd_tensor **found;
    qd_array *terms;
    float *term_weights;
    qd_mention kept;
} averager;

static void scale_weights(averager *a, const double *weights) {
    double total = 0, magnitude = 0;
    for (size_t i = 0; i < a->n_inputs; i++) {
        total += weights ? weights[i] : 1;
        magnitude += weights ? fabs(weights[i]) : 1;
    }
    int exponent;
    if (frexp(magnitude, &exponent) == 0.5) exponent--;
    for (size_t i = 0; i < a->n_inputs; i++)
        a->weights[i] = (float)ldexp(weights ? weights[i] : 1, -exponent);
    a->divisor = (float)ldexp(total, -exponent);
}

/* Floats of 8 bits that no layout has decoded may be codes as well as integers may. */
static treatment treatment_of(const qd_tensor *tensor) {
    bool is_scalar = qd_tensor_elements(tensor) <= 1, is_trainers = qd_is_trainers_tensor(tensor);
    if (qd_starts_with(tensor->name, "special:") || qd_identity_of(tensor).is_optimizer_state)
        return FROM_FIRST;
    if (qd_dtype_is_wide_float(tensor->dtype)) return is_trainers && is_scalar ? FROM_FIRST : AVERAGED;
    return is_trainers || is_scalar ? FROM_FIRST : AGREED;
}

/* Whether the average is the same model whether or not an input has it. */
static bool may_be_absent(const qd_tensor *tensor) {
    qd_identity identity = qd_identity_of(tensor);
    return treatment_of(tensor) == FROM_FIRST || identity.is_recomputed || identity.is_static_scale;
}

static qd_status refuse_bare_codes(const qd_model *input) {
    QD_TRY(qd_refuse_packed_tensors(input));
    const qd_tensor *tensor = input->tensors.items, *end = tensor + input->tensors.count;
    while (tensor < end && qd_dtype_bits(tensor->dtype) >= 8) tensor++;
    if (tensor == end && !qd_has_bare_codes(input)) return QD_OK;
    return qd_fail("it is quantized in a way that qdist cannot decode, and codes cannot be averaged; start "
                   "from the float model");
}

static qd_status open_inputs(averager *a, const qd_average *average, const qd_format *target,
                             const qd_source_options *options) {
    a->inputs[0] = a->model;
    for (size_t i = 1; i < a->n_inputs; i++) {
        QD_TRY(qd_model_add_input(a->model, &a->inputs[i]));
        QD_TRY(qd_source_open(average->paths[i], a->inputs[i]));
        QD_TRY(qd_source_interpret(a->inputs[i], options));
    }
    for (size_t i = 0; i < a->n_inputs; i++) QD_TRY(qd_refuse_named_adapter_beside(a->inputs[i], options));
    /* Those of --lora are merged into the average. */
    qd_source_options shared = *options;
    shared.adapters.count = 0;
    QD_TRY(qd_align_peers(a->inputs, a->n_inputs, target, &shared, a->recipe, QD_JOIN));
    for (size_t i = 0; i < a->n_inputs; i++) {
        qd_model *input = a->inputs[i];
        QD_TRY(qd_check_stop());
        QD_TRY_IN(refuse_bare_codes(input), "%s", input->path);
        if (i > 0) {
            QD_TRY(qd_require_same_settings(a->model, input));
            QD_TRY(qd_add_tied_names(input, a->model));
            QD_TRY(qd_model_share_stores(a->model, input));
            for (size_t j = 0; j < input->replaced.count; j++)
                QD_APPEND(a->model->replaced, input->replaced.items[j]);
        }
        QD_TRY(qd_names_index(input, &a->names[i]));
    }
    return QD_OK;
}

/* `whole` is a copy of the model's list of tensors. */
static qd_status find_extras(averager *a, const qd_model *input, qd_model *whole, qd_names *names) {
    for (size_t i = 0; i < a->model->tensors.count; i++)
        QD_APPEND(whole->tensors, a->model->tensors.items[i]);
    for (size_t i = 0; i < a->model->files.count; i++) QD_APPEND(whole->files, a->model->files.items[i]);
    QD_TRY(qd_check_stop());
    QD_TRY(qd_add_tied_names(whole, input));
    QD_TRY(qd_names_index(whole, names));
    for (const qd_tensor *t = input->tensors.items; t < input->tensors.items + input->tensors.count; t++) {
        if (qd_names_find(names, t->name) || may_be_absent(t)) continue;
        if (qd_recipe_keeps(a->recipe, t))
            return qd_fail("%s: tensor '%s': %s lacks it; " OR_EXCLUDE, input->path, t->name, a->model->path);
        QD_APPEND(a->model->dropped_names, t->name);
    }
    return QD_OK;
}

static qd_status refuse_extras(averager *a, const qd_model *input) {
    qd_model whole = {.path = a->model->path};
    qd_names names = {0};
    qd_status status = find_extras(a, input, &whole, &names);
    qd_names_free(&names);
    qd_model_free(&whole);
    return status;
}

static qd_status refuse_shape(const qd_tensor *first, const qd_tensor *other) {
    qd_text text = {0};
    qd_text_add_shape(&text, other->shape, other->n_dims);
    qd_text_add(&text, ", not ");
    qd_text_add_shape(&text, first->shape, first->n_dims);
    if (qd_text_status(&text) == QD_OK) qd_set_message("its shape is %s", text.data);
    qd_text_free(&text);
    return QD_FAILED;
}

static qd_status check_counterpart(const qd_tensor *first, const qd_tensor *other) {
    if (!other) return qd_fail("it is missing, not present");
    if (!qd_is_shaped_like(first, other)) return refuse_shape(first, other);
    if (first->dtype == other->dtype ||
        (qd_dtype_is_wide_float(first->dtype) && qd_dtype_is_wide_float(other->dtype)))
        return QD_OK;
    return qd_fail("it is %s, not %s", qd_dtype_name(other->dtype), qd_dtype_name(first->dtype));
}

static qd_status find_counterparts(averager *a, const qd_tensor *tensor) {
    for (size_t i = 0; i < a->n_inputs; i++) {
        a->found[i] = qd_names_find(&a->names[i], tensor->name);
        if (check_counterpart(tensor, a->found[i]) != QD_OK)
            return qd_fail("%s: tensor '%s': %s as in %s; " OR_EXCLUDE, a->inputs[i]->path, tensor->name,
                           qd_message(), a->model->path);
    }
    return QD_OK;
}

/* An input of weight 0 is no term, since 0 times its infinities would be NaN. */
static qd_status combine(averager *a, treatment how, qd_tensor *result) {
    qd_arena *arena = &a->model->arena;
    size_t n_terms = 0;
    for (size_t i = 0; i < a->n_inputs; i++) {
        bool is_term = how == AGREED || a->weights[i] != 0;
        if (a->found[i]->checksums || !is_term) QD_APPEND(a->model->replaced, *a->found[i]);
        if (!is_term) continue;
        QD_TRY(qd_expr_values(arena, a->found[i], &a->terms[n_terms]));
        a->term_weights[n_terms++] = a->weights[i];
    }
    qd_array values;
    QD_TRY(how == AGREED ? qd_expr_agreed(arena, a->terms, n_terms, &values)
                         : qd_expr_mean(arena, a->terms, a->term_weights, a->divisor, n_terms, &values));
    QD_TRY(qd_tensor_of_values(arena, a->found[0], &values, result));
    result->rel_error = 0;
    result->mean_row_error = NAN;
    result->reason = result->packing = NULL;
    return QD_OK;
}

/* Names stay tied if they are in every input. */
static bool is_tied_in_all(const averager *a, const qd_tensor *owner) {
    for (size_t i = 1; i < a->n_inputs; i++) {
        const qd_tensor *theirs = qd_names_find(&a->names[i], owner->name);
        if (!theirs || qd_owner_index(a->inputs[i], theirs) != qd_owner_index(a->inputs[i], a->found[i]))
            return false;
    }
    return true;
}

static qd_status average_tensor(averager *a, size_t index, qd_tensor *results, bool *is_dropped) {
    const qd_tensor *tensors = a->model->tensors.items, *tensor = &tensors[index];
    size_t owner = tensor->tied_to;
    treatment how = treatment_of(tensor);
    QD_TRY(qd_check_stop());
    results[index] = *tensor;
    if (qd_tensor_elements(tensor) == 0 && how == FROM_FIRST) return QD_OK;
    if (how != FROM_FIRST && find_counterparts(a, tensor) != QD_OK) {
        is_dropped[index] = !qd_recipe_keeps(a->recipe, tensor);
        if (!is_dropped[index] && !may_be_absent(tensor)) return QD_FAILED;
        how = FROM_FIRST;
    }
    bool owner_is_combined = owner != QD_UNTIED && results[owner].parts != tensors[owner].parts;
    /* A pickled optimizer lists the model's own parameters. */
    if (owner_is_combined && (how == FROM_FIRST || is_tied_in_all(a, &tensors[owner]))) {
        results[index] = results[owner];
        results[index].name = tensor->name;
        results[index].former_name = tensor->former_name;
        results[index].identity = tensor->identity;
        results[index].tied_to = owner;
        return QD_OK;
    }
    if (how == FROM_FIRST && !is_dropped[index] && qd_recipe_keeps(a->recipe, tensor))
        qd_mention_add(&a->kept, tensor->name);
    if (how == FROM_FIRST || qd_tensor_elements(tensor) == 0) return QD_OK;
    QD_TRY_IN(combine(a, how, &results[index]), "%s: tensor '%s'", a->model->path, tensor->name);
    return QD_OK;
}

static qd_status average_tensors(averager *a) {
    qd_model *model = a->model;
    size_t n_tensors = model->tensors.count;
    qd_tensor *results;
    bool *is_dropped;
    QD_NEW(&model->arena, results, n_tensors);
    QD_NEW(&model->arena, is_dropped, n_tensors);
    for (size_t i = 0; i < n_tensors; i++) QD_TRY(average_tensor(a, i, results, is_dropped));
    for (size_t i = 1; i < a->n_inputs; i++) QD_TRY(refuse_extras(a, a->inputs[i]));
    if (n_tensors) memcpy(model->tensors.items, results, n_tensors * sizeof *results);
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&a->kept, model, "not averaged, but taken from the first input");
}

static qd_status build(averager *a, const qd_average *average, const qd_format *target,
                       const qd_source_options *options) {
    qd_arena *arena = &a->model->arena;
    QD_NEW(arena, a->inputs, a->n_inputs);
    QD_NEW(arena, a->names, a->n_inputs);
    QD_NEW(arena, a->weights, a->n_inputs);
    QD_NEW(arena, a->found, a->n_inputs);
    QD_NEW(arena, a->terms, a->n_inputs);
    QD_NEW(arena, a->term_weights, a->n_inputs);
    scale_weights(a, average->weights);
    QD_TRY(open_inputs(a, average, target, options));
    return average_tensors(a);
}

qd_status qd_source_average(qd_model *model, const qd_average *average, const qd_format *target,
                            qd_source_options *options, const qd_recipe *recipe) {
    averager a = {.model = model, .n_inputs = average->n_paths, .recipe = recipe};
    qd_status status = build(&a, average, target, options);
    for (size_t i = 0; a.names && i < a.n_inputs; i++) qd_names_free(&a.names[i]);
    options->like = NULL;
    return status;
}
