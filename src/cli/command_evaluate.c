#include "arithmetic.h"
#include "catalog.h"
#include "distinct_paths.h"
#include "forward_pass.h"
#include "json_text.h"
#include "report.h"
#include "report_file.h"
#include "stop.h"
#include "suggestions.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { SHOWN_SUGGESTIONS = 5 };

typedef struct {
    const char *path, *activations;
    uint64_t n_bytes; /* of its files */
    double bits;      /* of its tensors, for each weight */
} model_size;

typedef struct {
    const qd_arguments *arguments;
    const qd_world *world;
    const qd_evaluation_result *result;
    qd_meter *meter;
    model_size *sizes;
    qd_suggestions suggestions;
    qd_arena arena;
} presenter;

/* Lifting decodes and cuts tensors, so their sizes come from the checkpoint as it lies. */
static qd_status measure_size(presenter *p, const qd_model *lifted, model_size *size) {
    qd_model stored = {0};
    qd_status status = qd_source_open(lifted->path, &stored);
    uint64_t n_bytes = qd_model_totals(&stored).n_bytes;
    for (size_t i = 0; i < stored.stores.count; i++)
        if (qd_is_whole_file(stored.stores.items[i])) size->n_bytes += stored.stores.items[i]->size_bytes;
    if (status == QD_OK) status = qd_source_unpack(&stored, (qd_wishes){.all = QD_JOIN_IF_SOUND});
    size->path = lifted->path;
    size->bits = 8 * (double)n_bytes / (double)qd_max(qd_model_totals(&stored).n_parameters, 1);
    if (stored.activations) size->activations = qd_arena_string(&p->arena, stored.activations);
    qd_model_free(&stored);
    return status;
}

static void add_number(qd_text *out, const char *key, const char *ending, double value) {
    qd_text_format(out, isfinite(value) ? ",\"%s%s\":%.9g" : ",\"%s%s\":null", key, ending, value);
}

static void add_estimate(qd_text *out, const char *key, qd_estimate estimate) {
    add_number(out, key, "", estimate.mean);
    add_number(out, key, "_error", estimate.error);
}

static void add_model_json(qd_text *out, const presenter *p, size_t index) {
    const model_size *size = &p->sizes[index];
    qd_text_format(out, "{\"bytes\":%" PRIu64, size->n_bytes);
    qd_json_add_member(out, "path", size->path);
    qd_json_add_member(out, "unrounded_activations", size->activations);
    add_number(out, "bits_per_weight", "", size->bits);
    const qd_quality *quality = p->result->qualities ? &p->result->qualities[index] : NULL;
    if (quality && index) add_estimate(out, "kl_divergence", quality->divergence);
    if (quality && index) add_estimate(out, "top_token_agreement", quality->agreement);
    if (quality) add_estimate(out, "perplexity", quality->perplexity);
    qd_text_add(out, "}");
}

static void add_members(qd_text *out, const presenter *p) {
    const qd_arguments *arguments = p->arguments;
    qd_text_add(out, "\"candidates\":[");
    for (size_t i = 1; i < p->result->n_models; i++) {
        qd_text_add(out, i > 1 ? ",\n" : "\n");
        add_model_json(out, p, i);
    }
    qd_text_add(out, "\n],\"reference\":");
    add_model_json(out, p, 0);
    qd_text_add(out, ",\"suggestions\":[");
    for (const qd_suggestion *s = p->suggestions.items; s < p->suggestions.items + p->suggestions.count;
         s++) {
        qd_text_format(out, "%s{\"more_bytes\":%" PRIu64, s > p->suggestions.items ? ",\n" : "\n",
                       s->more_bytes);
        qd_json_add_member(out, "tensor", s->name);
        qd_json_add_member(out, "scheme", s->scheme.text);
        qd_json_add_member(out, "next_scheme", s->next.text);
        qd_json_add_member(out, "rule", s->rule);
        add_number(out, "kl_divergence", "", s->divergence);
        qd_text_add(out, "}");
    }
    qd_text_add(out, "]");
    qd_json_add_member(out, "text", arguments->forward.text);
    /* Rank 0 has the most sequences, and the models. */
    qd_text_format(out, ",\"peak_memory_bytes\":%" PRIu64, qd_peak_memory_bytes());
    qd_add_figures_json(out, &p->result->figures, arguments->is_dry_run);
    qd_text_format(out, ",\"scored_tokens\":%" PRIu64 ",\"ranks\":%d,\"seconds\":%.3f,\"dry_run\":%s",
                   p->result->n_scored, p->world->size, qd_now_seconds() - arguments->start_seconds,
                   arguments->is_dry_run ? "true" : "false");
}

static void add_table(qd_text *out, const presenter *p) {
    qd_text_format(out, "%-21s  %-14s  %-17s  %5s  %8s  %s\n", "KL divergence", "same top token",
                   "perplexity", "bits", "size", "model");
    for (size_t i = 1; i <= p->result->n_models; i++) {
        size_t index = i % p->result->n_models;
        qd_quality q = p->result->qualities[index];
        if (index)
            qd_text_format(out, "%-#9.3g ± %-#9.2g  %5.1f%% ± %4.1f%%  ", q.divergence.mean,
                           q.divergence.error, 100 * q.agreement.mean, 100 * q.agreement.error);
        else
            qd_text_format(out, "%-39s", "(the reference)");
        qd_text_format(out, "%#7.4g ± %-#7.2g  %5.2f  %8s  ", q.perplexity.mean, q.perplexity.error,
                       p->sizes[index].bits, qd_size_figure(p->sizes[index].n_bytes).text);
        qd_text_add_printable(out, p->sizes[index].path);
        qd_text_add(out, p->sizes[index].activations ? " (weights only: its runtime rounds activations too)\n"
                                                     : "\n");
    }
}

static void add_text(qd_text *out, const presenter *p) {
    if (p->arguments->is_dry_run) {
        qd_add_projection(out, &p->result->figures, p->world);
        return;
    }
    add_table(out, p);
    for (size_t i = 0;
         i < qd_min(p->suggestions.count, p->arguments->is_verbose ? SIZE_MAX : SHOWN_SUGGESTIONS); i++) {
        const qd_suggestion *s = &p->suggestions.items[i];
        if (i == 0)
            qd_text_add(out, "The tensors that cost the first candidate most, and their next type up:\n");
        qd_text_format(out, "  %-#9.2g +%-8s  ", s->divergence, qd_size_figure(s->more_bytes).text);
        qd_text_add_printable(out, s->rule);
        qd_text_add(out, "\n");
    }
    qd_add_effort(out, &p->result->figures, p->world, qd_now_seconds() - p->arguments->start_seconds);
}

static qd_status open_report(void *context, qd_privacy privacy, qd_output **output) {
    return qd_open_report(((presenter *)context)->arguments->report, privacy, true, output);
}

static qd_status present(void *context, const qd_evaluation_result *result, qd_output *output,
                         qd_output_file *file) {
    presenter *p = context;
    qd_meter_stop(p->meter);
    p->result = result;
    QD_NEW(&p->arena, p->sizes, result->n_models);
    for (size_t i = 0; i < result->n_models; i++)
        QD_TRY(measure_size(p, &result->models[i].job.source, &p->sizes[i]));
    QD_TRY(qd_list_suggestions(result, &p->arena, &p->suggestions));

    qd_text members = {0}, out = {0};
    add_members(&members, p);
    if (p->arguments->wants_json)
        qd_text_format(&out, "{%s}\n", members.failed ? "" : members.data);
    else if (!p->arguments->is_quiet)
        add_text(&out, p);
    out.failed |= members.failed;
    /* The figures took hours, so neither way of giving them waits on the other. */
    qd_status status = qd_text_status(&members);
    if (status == QD_OK && output) status = qd_write_evaluation(output, file, &members);
    qd_text_free(&members);
    return qd_print_rest(&out) == QD_OK ? status : QD_FAILED;
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    const char *reference = arguments->forward.reference;
    if (!arguments->forward.text || !reference)
        return qd_fail_usage(
            "%s is missing; for example: qdist evaluate model.gguf --against model/ --text text.txt",
            reference ? "--text" : "--against");
    if (arguments->has_time_limit && !arguments->report)
        return qd_fail_usage(
            "--time-limit needs a place to keep the finished layers; add --report FILE.json");
    QD_TRY(qd_check_distinct_paths(arguments, world, NULL));
    qd_text_request request = qd_request_text(arguments, arguments->forward.text, QD_USUAL_TOKENS);
    presenter p = {.arguments = arguments, .world = world};
    qd_meter meter;
    qd_job job = qd_forward_job(arguments, world, &meter);
    p.meter = &meter;
    qd_status status =
        qd_job_evaluate(&job, &(qd_evaluation){.inputs = qd_inputs_for(&request),
                                               .reference = reference,
                                               .candidates = arguments->listed.items,
                                               .n_candidates = arguments->listed.count,
                                               .finds_costs = arguments->report != NULL,
                                               .force = arguments->force,
                                               .is_dry_run = arguments->is_dry_run,
                                               .open_output = arguments->report ? open_report : NULL,
                                               .present = present,
                                               .context = &p});
    qd_meter_stop(&meter);
    free(p.suggestions.items);
    qd_arena_free(&p.arena);
    return status;
}

static const qd_cli_option options[] = {
    {.name = "--against",
     .value_name = "SOURCE",
     .help = "the model that they were made from",
     QD_FIELD(forward.reference)},
    {.name = "--report",
     .value_name = "FILE",
     .help = "write an .html page or a .json file, with the dearest tensors",
     QD_FIELD(report)},
    {0},
};

const qd_command qd_command_evaluate = {
    .name = "evaluate",
    .listed_operand = "OUTPUT",
    .summary = "compare quantized models' predictions with their source's",
    .example = "mpirun -n 64 qdist evaluate a.gguf b.gguf --against model/ --text text.txt",
    .option_groups = QD_SOURCE_OPTIONS | QD_TEXT_OPTIONS | QD_RUN_OPTIONS | QD_JOB_OPTIONS,
    .own_options = options,
    .uses_mpi = true,
    .run = run,
};
