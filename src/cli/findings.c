#include "findings.h"

#include "catalog.h"
#include "guess.h"
#include "identify.h"
#include "json_text.h"
#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { N_WORST = 20 };

void qd_add_tensor_findings(qd_text *out, const qd_tensor *tensor, const qd_tensor *source) {
    qd_text kind = {0};
    qd_add_kind(&kind, tensor->name);
    out->failed |= kind.failed;
    qd_json_add_member(out, "kind", kind.data ? kind.data : "");
    qd_text_free(&kind);
    qd_identity identity = qd_identity_of(tensor);
    if (identity.has_layer) qd_text_format(out, ",\"layer\":%" PRIu32, identity.layer);
    uint64_t unquantized =
        tensor->tied_to == QD_UNTIED ? qd_dtype_bytes(tensor->dtype, qd_tensor_elements(tensor)) : 0;
    qd_text_format(out, ",\"source_bytes\":%" PRIu64, source ? qd_tensor_bytes(source) : unquantized);
}

static void add_rule(qd_text *out, const qd_runtime *runtime, const qd_tensor *source) {
    const char *name = qd_is_in_stack(source) ? source->alias : source->name;
    size_t n_common = strlen(name);
    const char *rest = runtime->find_set ? runtime->find_set(name, &n_common) : NULL;
    qd_text rule = {0};
    qd_describe_rule(&rule, name, n_common, rest ? rest : "", qd_scheme_none.name);
    out->failed |= rule.failed;
    qd_json_add_member(out, "rule", rule.data);
    qd_text_free(&rule);
}

void qd_add_worst_tensors(qd_text *out, const qd_model *model, const qd_tensor *const *sources) {
    const qd_tensor *worst[N_WORST];
    size_t n_worst = qd_find_worst_tensors(model, worst, N_WORST);
    qd_text_add(out, ",\"worst\":[");
    for (size_t i = 0; i < n_worst; i++) {
        size_t index = (size_t)(worst[i] - model->tensors.items);
        qd_text_format(out, "%s{\"tensor\":%zu", i ? "," : "", index);
        qd_json_add_member(out, "name", worst[i]->name);
        add_rule(out, qd_runtime_of(qd_format_named(model->format)),
                 sources[index] ? sources[index] : worst[i]);
        qd_text_add(out, "}");
    }
    qd_text_add(out, "]");
}

static const struct {
    const char *name, *advice;
} activities[QD_N_ACTIVITIES] = {
    [QD_METADATA] = {.name = "metadata",
                     .advice = "Rank 0 opens, plans and commits alone, so more ranks will not help."},
    [QD_READING] = {.name = "reading",
                    .advice = "Put the input on faster storage, or spread the ranks over more hosts."},
    [QD_ENCODING] = {.name = "encoding", .advice = "The job is bound by its cores, so more ranks will help."},
    [QD_WRITING] = {.name = "writing",
                    .advice = "Put the output on faster storage, or stripe it with --io-hint."},
    [QD_WAITING] = {.name = "waiting",
                    .advice = "The ranks' shares are uneven: look for a slow host, or use fewer ranks."},
};

/* While rank 0 handles metadata the others wait, so that much of their waiting is put down to it. */
static void add_bottleneck(qd_text *out, const double *seconds, size_t n_ranks) {
    double totals[QD_N_ACTIVITIES] = {0}, all = 0;
    for (size_t i = 0; i < n_ranks * QD_N_ACTIVITIES; i++) {
        totals[i % QD_N_ACTIVITIES] += seconds[i];
        all += seconds[i];
    }
    double held_up = seconds[QD_METADATA] * (double)n_ranks - totals[QD_METADATA];
    held_up = fmin(fmax(held_up, 0), totals[QD_WAITING]);
    totals[QD_WAITING] -= held_up;
    totals[QD_METADATA] += held_up;
    size_t most = 0;
    for (size_t i = 1; i < QD_N_ACTIVITIES; i++) most = totals[i] > totals[most] ? i : most;
    qd_text_format(out, ",\"bottleneck\":{\"activity\":\"%s\",\"share\":%.3f,\"advice\":\"%s\"}",
                   activities[most].name, all > 0 ? totals[most] / all : 0, activities[most].advice);
}

void qd_add_rank_times(qd_text *out, const double *seconds, size_t n_ranks) {
    qd_text_add(out, ",\"rank_seconds\":[");
    for (size_t rank = 0; rank < n_ranks; rank++) {
        qd_text_add(out, rank ? ",\n" : "\n");
        for (size_t i = 0; i < QD_N_ACTIVITIES; i++)
            qd_text_format(out, "%c\"%s\":%.6f", i ? ',' : '{', activities[i].name,
                           seconds[rank * QD_N_ACTIVITIES + i]);
        qd_text_add(out, "}");
    }
    qd_text_add(out, "]");
    add_bottleneck(out, seconds, n_ranks);
}
