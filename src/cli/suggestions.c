#include "suggestions.h"

#include "arithmetic.h"
#include "catalog.h"
#include "gguf.h"
#include "guess.h"
#include "recipe.h"

#include <stdlib.h>

enum { MOST_SUGGESTIONS = 20 };

static bool needs_imatrix(const qd_spec *spec) {
    return qd_scheme_of(spec)->codes_runs && spec->row != qd_spec_iq3_s.row;
}

/* A step of GGUF's ladder adds a tenth to a tensor at least, or it would be lost in the noise. */
static const qd_spec *next_type(const qd_tensor *tensor, qd_dtype dtype, qd_codec *next) {
    static const qd_spec *const ladder[] = {
        &qd_spec_iq2_xxs, &qd_spec_iq2_s, &qd_spec_iq3_xxs, &qd_spec_iq3_s, &qd_spec_iq4_xs,
        &qd_spec_q5_k,    &qd_spec_q6_k,  &qd_spec_q8_0,    &qd_spec_int8,  &qd_spec_none,
    };
    uint64_t n_bytes = qd_tensor_bytes(tensor);
    bool is_block = qd_is_among(tensor->scheme, QD_BLOCK_SCHEMES);
    for (size_t i = 0; i < QD_COUNT(ladder); i++) {
        if (!qd_is_none(ladder[i]) && qd_is_among(ladder[i], QD_BLOCK_SCHEMES) != is_block) continue;
        if (needs_imatrix(ladder[i]) && !needs_imatrix(tensor->scheme)) continue;
        if (qd_codec_open(next, ladder[i], (qd_matrix){.dtype = dtype, .view = tensor->view}) != QD_OK)
            continue;
        if (qd_codec_bytes(next) >= n_bytes + n_bytes / 10) return qd_bare_spec(&next->spec);
    }
    return NULL;
}

/* The candidate as it is stored, with the identities that its family gives its names. */
static qd_status open_stored(const qd_shared_network *candidate, qd_model *stored) {
    QD_TRY(qd_source_open(candidate->job.source.path, stored));
    QD_TRY(qd_source_unpack(stored, (qd_wishes){.all = QD_JOIN_IF_SOUND}));
    const qd_family *family = qd_network_settings(&candidate->network)->family;
    for (size_t i = 0; i < stored->tensors.count; i++) {
        qd_tensor *tensor = &stored->tensors.items[i];
        tensor->identity =
            qd_parse_name(qd_is_from_gguf(stored) ? family->gguf->dialect : family->hf, tensor->name);
    }
    return QD_OK;
}

/* A stored tensor may hold several roles, and a role several tensors of a layer, such as its experts. */
static double cost_of(const qd_evaluation_result *result, const qd_model *stored, const qd_tensor *tensor) {
    const qd_family *family = qd_network_settings(&result->models[1].network)->family;
    qd_match match = {.dialect = qd_is_from_gguf(stored) ? family->gguf->dialect : family->hf,
                      .name = tensor->name};
    qd_identity identity = tensor->identity;
    double cost = 0;
    qd_next_match(&match);
    for (const qd_sensitivity *s = result->costs; s < result->costs + result->n_costs; s++) {
        if (identity.has_layer && (identity.layer + 1 < s->first_stage || identity.layer + 1 >= s->end_stage))
            continue;
        for (size_t i = 0; i < qd_count_roles(match.row); i++)
            if (qd_role_in(match.row, i) == s->role) cost += s->divergence / s->n_stages;
    }
    return cost;
}

static qd_status suggest(const qd_evaluation_result *result, const qd_model *stored, const qd_tensor *tensor,
                         qd_arena *arena, qd_suggestions *list) {
    qd_codec next;
    const qd_spec *spec = next_type(tensor, qd_head_of(&result->models->network)->values.dtype, &next);
    double cost = cost_of(result, stored, tensor);
    if (!spec || !(cost > 0)) return QD_OK;

    const qd_runtime *runtime = qd_runtime_of(qd_format_named(stored->format));
    size_t n_common = strlen(tensor->name);
    const char *rest = runtime->find_set ? runtime->find_set(tensor->name, &n_common) : NULL;
    qd_name_number expert = qd_expert_number(tensor->name);
    if (!rest && tensor->identity.has_expert && expert.start) {
        n_common = (size_t)(expert.start - tensor->name);
        QD_NEED(rest = qd_arena_format(arena, "*%s", expert.end));
    }
    uint64_t n_alike = tensor->identity.has_expert
                           ? qd_count_of(qd_network_settings(&result->models[1].network), QD_N_EXPERTS)
                           : 1;
    qd_text rule = {0};
    qd_describe_rule(&rule, tensor->name, n_common, rest ? rest : "", qd_spec_text(spec).text);
    qd_suggestion suggestion = {.name = qd_arena_string(arena, tensor->name),
                                .rule = rule.failed ? NULL : qd_arena_string(arena, rule.data),
                                .scheme = qd_spec_text(tensor->scheme),
                                .next = qd_spec_text(spec),
                                .divergence = cost,
                                .more_bytes = n_alike * (qd_codec_bytes(&next) - qd_tensor_bytes(tensor))};
    qd_text_free(&rule);
    QD_NEED(suggestion.name && suggestion.rule);
    QD_APPEND(*list, suggestion);
    return QD_OK;
}

static int compare_costs(const void *left, const void *right) {
    const qd_suggestion *a = left, *b = right;
    int order = (a->divergence < b->divergence) - (a->divergence > b->divergence);
    return order ? order : strcmp(a->name, b->name);
}

qd_status qd_list_suggestions(const qd_evaluation_result *result, qd_arena *arena, qd_suggestions *list) {
    if (result->n_costs == 0) return QD_OK;
    qd_model stored = {0};
    qd_status status = open_stored(&result->models[1], &stored);
    for (size_t i = 0; status == QD_OK && i < stored.tensors.count; i++) {
        const qd_tensor *tensor = &stored.tensors.items[i];
        qd_identity identity = tensor->identity;
        if (identity.is_known && identity.parameter == QD_PARAMETER_WEIGHT && identity.expert == 0 &&
            !qd_scheme_of(tensor->scheme)->is_plain)
            status = suggest(result, &stored, tensor, arena, list);
    }
    qd_model_free(&stored);
    if (list->count) qsort(list->items, list->count, sizeof *list->items, compare_costs);
    list->count = qd_min(list->count, MOST_SUGGESTIONS);
    return status;
}
