/* A type's cost is the tensor's sensitivity, times the relative squared error that the type leaves in a
 * sample of its rows. `calibrate` measures sensitivities. With any other imatrix they are guessed from the
 * role and the depth. */
#include "offers.h"

#include "access.h"
#include "arithmetic.h"
#include "dialect.h"
#include "expr.h"
#include "gguf.h"
#include "rounding.h"
#include "stop.h"
#include "values.h"

#include <math.h>
#include <stdlib.h>

enum { SAMPLE_VALUES = 1 << 14, LEAST_SAMPLE_ROWS = 4 };

static const qd_spec *const types[] = {
    &qd_spec_iq1_s,  &qd_spec_iq1_m,   &qd_spec_iq2_xxs, &qd_spec_iq2_xs, &qd_spec_iq2_s,
    &qd_spec_q2_k,   &qd_spec_iq3_xxs, &qd_spec_iq3_s,   &qd_spec_q3_k,   &qd_spec_iq4_xs,
    &qd_spec_iq4_nl, &qd_spec_q4_k,    &qd_spec_q4_0,    &qd_spec_q4_1,   &qd_spec_q5_k,
    &qd_spec_q5_0,   &qd_spec_q5_1,    &qd_spec_q6_k,    &qd_spec_q8_0,   &qd_spec_f16,
};
enum { FIRST_HARMLESS = QD_COUNT(types) - 2 };
_Static_assert(QD_COUNT(types) < QD_MAX_OFFERS, "the tensor as it is makes one more");

typedef struct {
    qd_offers *offers;
    qd_access *access;
    qd_arena arena;
    uint32_t n_layers;
    bool has_head;
    QD_LIST(const qd_task *) members; /* of the item at hand */
} lister;

/* Near what `calibrate --sensitivities` finds in SmolLM2-135M and GPT-2, for all of a model's layers
 * together. */
static double guess_sensitivity(const lister *l, const qd_tensor *tensor) {
    enum { OF_HEAD = 10, OF_EMBEDDING = 1, OF_OTHERS = 3, OUTER_FACTOR = 3, OUTER_SHARE = 16 };
    static const float of_role[QD_N_ROLES] = {
        [QD_ROLE_Q] = 0.8F,
        [QD_ROLE_K] = 0.9F,
        [QD_ROLE_V] = 3.5F,
        [QD_ROLE_QKV] = 4,
        [QD_ROLE_ATTENTION_OUTPUT] = 1.2F,
        [QD_ROLE_GATE] = 2.2F,
        [QD_ROLE_EXPERT_GATE] = 2.2F,
    };
    qd_identity identity = qd_standard_identity(tensor);
    if (!identity.has_layer)
        return identity.role == QD_ROLE_EMBEDDING && l->has_head ? OF_EMBEDDING : OF_HEAD;
    bool is_scores = identity.role == QD_ROLE_Q || identity.role == QD_ROLE_K;
    bool is_ffn = identity.role >= QD_ROLE_GATE && identity.role <= QD_ROLE_SHARED_DOWN;
    bool is_outer = (!is_scores && identity.layer <= l->n_layers / OUTER_SHARE) ||
                    (is_ffn && identity.layer + 1 == l->n_layers);
    double of_all = of_role[identity.role] > 0 ? of_role[identity.role] : OF_OTHERS;
    return of_all * (is_outer ? OUTER_FACTOR : 1) / l->n_layers;
}

static const char *name_of(const qd_tensor *tensor) {
    return tensor->alias ? tensor->alias : tensor->name;
}

typedef struct {
    float *values, *rounded, *sums; /* the last has a row for each of the sample's */
    uint64_t n_rows, n_cols;
    bool has_sums;
} sample;

static qd_status read_row(lister *l, const qd_tensor *tensor, uint64_t row, const sample *s, uint64_t index) {
    qd_array values;
    QD_TRY(qd_expr_values(&l->arena, tensor, &values));
    uint64_t row_bytes = qd_dtype_bytes(values.dtype, s->n_cols);
    QD_TRY(qd_access_read(l->access, &values, row * row_bytes, row_bytes, s->rounded, NULL));
    qd_convert_values(s->rounded, values.dtype, s->values + index * s->n_cols, QD_F32, s->n_cols);
    QD_TRY(qd_require_finite(s->values + index * s->n_cols,
                             (qd_region){.row = row, .n_rows = 1, .n_cols = s->n_cols}));
    const qd_array *sums = tensor->importance ? &tensor->importance->sums : NULL;
    if (!sums || !sums->store) return QD_OK;
    uint64_t n_bytes = s->n_cols * sizeof(float);
    return qd_access_read(l->access, sums, row / (tensor->view.n_rows / sums->shape[0]) * n_bytes, n_bytes,
                          s->sums + index * s->n_cols, NULL);
}

static qd_status take_sample(lister *l, sample *s) {
    qd_extent view = l->members.items[0]->source->view;
    uint64_t n_all = l->members.count * view.n_rows;
    *s = (sample){.n_rows = qd_min(qd_max(SAMPLE_VALUES / view.n_cols, LEAST_SAMPLE_ROWS), n_all),
                  .n_cols = view.n_cols};
    QD_NEW(&l->arena, s->values, s->n_rows * s->n_cols);
    QD_NEW(&l->arena, s->sums, s->n_rows * s->n_cols);
    QD_NEW(&l->arena, s->rounded, (s->n_rows + 1) * s->n_cols);
    for (uint64_t i = 0; i < s->n_rows; i++) {
        /* Evenly spaced rows could all be the same one of their heads. */
        uint64_t row = i * (n_all / s->n_rows) + qd_scramble(i) % (n_all / s->n_rows);
        const qd_tensor *tensor = l->members.items[row / view.n_rows]->source;
        QD_TRY_IN(read_row(l, tensor, row % view.n_rows, s, i), "tensor '%s'", tensor->name);
        s->has_sums |= tensor->importance != NULL;
    }
    return QD_OK;
}

/* A type that cannot hold the values has an infinite error. */
static double error_of(const sample *s, const qd_spec *spec) {
    qd_error_sums error = {0};
    uint64_t row_bytes = s->n_cols * sizeof(float);
    memcpy(s->rounded, s->values, s->n_rows * row_bytes);
    for (uint64_t first = 0, n; first < s->n_rows; first += n) {
        const float *sums = s->sums + first * s->n_cols;
        for (n = 1; first + n < s->n_rows && memcmp(sums, sums + n * s->n_cols, row_bytes) == 0;) n++;
        if (qd_round_rows(spec, (qd_extent){n, s->n_cols}, sums, s->rounded + first * s->n_cols, &error) !=
            QD_OK)
            return INFINITY;
    }
    return error.source > 0 ? error.difference / error.source : 0;
}

static qd_status add_offers(lister *l, qd_item *item) {
    const qd_tensor *tensor = l->members.items[0]->source;
    /* What showed no effect on a short text may have one on a long text, as an indexer does. */
    bool is_unknown = tensor->has_sensitivity && !(tensor->sensitivity > 0);
    double sensitivity =
        tensor->has_sensitivity && !is_unknown ? tensor->sensitivity : guess_sensitivity(l, tensor);
    sample s;
    QD_TRY(take_sample(l, &s));
    for (size_t i = is_unknown ? FIRST_HARMLESS : 0; i < QD_COUNT(types); i++) {
        qd_codec codec;
        QD_TRY(qd_codec_open(&codec, types[i], (qd_matrix){.dtype = QD_F32, .view = tensor->view}));
        uint64_t n_bytes = qd_round_up(l->members.count * qd_codec_bytes(&codec), QD_GGUF_ALIGNMENT);
        bool needs_sums = codec.scheme->codes_runs && types[i] != &qd_spec_iq3_s;
        if (codec.is_fallback || n_bytes >= item->offers[0].n_bytes || (needs_sums && !s.has_sums)) continue;
        double error = error_of(&s, types[i]);
        if (isfinite(error))
            item->offers[item->n_offers++] =
                (qd_offer){.spec = types[i], .n_bytes = n_bytes, .cost = sensitivity * error};
    }
    return QD_OK;
}

static qd_status add_item(lister *l) {
    const qd_tensor *target = l->members.items[0]->target;
    qd_item item = {.name = name_of(target), .n_offers = 1};
    item.offers[0] =
        (qd_offer){.spec = &qd_spec_none,
                   .n_bytes = qd_round_up(l->members.count * qd_tensor_bytes(target), QD_GGUF_ALIGNMENT)};
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_unless_system_failed(n_failures, add_offers(l, &item));
    qd_arena_free(&l->arena);
    QD_TRY(status);
    l->offers->n_bytes += item.offers[0].n_bytes;
    QD_TRY(qd_dictionary_add(&l->offers->indices, item.name, l->offers->items.count));
    QD_APPEND(l->offers->items, item);
    return QD_OK;
}

/* By layer, so that a saved list reads well. */
static int compare_tasks(const void *left, const void *right) {
    const qd_tensor *a = (*(const qd_task *const *)left)->target,
                    *b = (*(const qd_task *const *)right)->target;
    int order = strverscmp(name_of(a), name_of(b));
    return order ? order
                 : (a->identity.expert > b->identity.expert) - (a->identity.expert < b->identity.expert);
}

static qd_status list(lister *l, const qd_plan *plan, const qd_recipe *recipe, const qd_task **tasks) {
    size_t n_tasks = 0;
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        if (!task->target) continue;
        qd_identity identity = qd_standard_identity(task->target);
        if (identity.has_layer) l->n_layers = (uint32_t)qd_max(l->n_layers, identity.layer + 1);
        l->has_head |= identity.role == QD_ROLE_HEAD;
        if (qd_dtype_is_wide_float(task->source->dtype) && !qd_gguf_reason_for_floats(task->target) &&
            !qd_recipe_has_rule(recipe, task->source))
            tasks[n_tasks++] = task;
    }
    qsort(tasks, n_tasks, sizeof *tasks, compare_tasks);
    for (size_t i = 0; i < n_tasks; i++) {
        QD_APPEND(l->members, tasks[i]);
        if (i + 1 < n_tasks && strcmp(name_of(tasks[i]->target), name_of(tasks[i + 1]->target)) == 0)
            continue;
        QD_TRY(qd_check_stop());
        QD_TRY(add_item(l));
        l->members.count = 0;
    }
    return QD_OK;
}

qd_status qd_list_offers(const qd_plan *plan, const qd_recipe *recipe, uint64_t memory_bytes,
                         qd_offers *offers) {
    lister l = {.offers = offers};
    const qd_task **tasks = calloc(plan->tasks.count + 1, sizeof(const qd_task *));
    qd_status status = tasks ? qd_access_open(&l.access, memory_bytes, false, true) : qd_fail_memory();
    if (status == QD_OK) status = list(&l, plan, recipe, tasks);
    qd_access_close(l.access);
    free(l.members.items);
    free(tasks);
    return status;
}

void qd_offers_free(qd_offers *offers) {
    free(offers->items.items);
    qd_dictionary_free(&offers->indices);
}

qd_item *qd_item_of(const qd_offers *offers, const qd_tensor *target) {
    uint64_t index;
    return qd_dictionary_find(&offers->indices, name_of(target), &index) ? &offers->items.items[index] : NULL;
}
