/* A difference is a result, so it has status 1 and no message. Trouble has status 1 and a message, as in any
 * command. */
#include "command.h"

#include "arithmetic.h"
#include "json_text.h"
#include "print.h"
#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MAX_NAME_COLUMN = 64 };

static const char *const outcomes[QD_N_OUTCOMES] = {[QD_EQUAL] = "equal",
                                                    [QD_VALUES_DIFFER] = "values_differ",
                                                    [QD_SHAPES_DIFFER] = "shapes_differ",
                                                    [QD_TYPES_DIFFER] = "types_differ",
                                                    [QD_ONLY_IN_FIRST] = "only_in_a",
                                                    [QD_ONLY_IN_SECOND] = "only_in_b"};

typedef struct {
    const qd_arguments *arguments;
    const qd_plan *plan;
    size_t counts[QD_N_OUTCOMES];
    double seconds;
} summary;

static bool is_equal(const summary *s) {
    return s->counts[QD_EQUAL] == s->plan->pairs.count;
}

static const char *name_of(const qd_pair *pair) {
    return (pair->first ? pair->first : pair->second)->name;
}

static bool was_measured(const qd_pair *pair) {
    return pair->outcome == QD_EQUAL || pair->outcome == QD_VALUES_DIFFER;
}

/* JSON has no infinity. */
static void add_number(qd_text *out, const char *key, double number) {
    if (isfinite(number))
        qd_text_format(out, ",\"%s\":%.9g", key, number);
    else
        qd_text_format(out, ",\"%s\":null", key);
}

static void add_side_json(qd_text *out, const char *key, const qd_tensor *tensor) {
    if (!tensor) return;
    qd_text_format(out, ",\"%s\":{\"dtype\":\"%s\",\"shape\":", key, qd_dtype_name(tensor->dtype));
    qd_text_add_shape(out, tensor->shape, tensor->n_dims);
    qd_text_add(out, "}");
}

static void add_pair_json(qd_text *out, const qd_pair *pair) {
    qd_text_add(out, "{\"name\":");
    qd_json_add_string(out, name_of(pair));
    qd_json_add_member(out, "result", outcomes[pair->outcome]);
    add_side_json(out, "a", pair->first);
    add_side_json(out, "b", pair->second);
    if (was_measured(pair)) {
        add_number(out, "rel_error", pair->rel_error);
        add_number(out, "max_difference", pair->gap.largest);
        qd_text_format(out, ",\"differing\":%" PRIu64, pair->gap.n_differing);
    }
    qd_text_add(out, "}");
}

static void add_json(qd_text *out, const summary *s, qd_status status) {
    qd_text_format(out, "{\"ok\":%s,\"equal\":%s,\"seconds\":%.3f", status == QD_OK ? "true" : "false",
                   status != QD_OK ? "null"
                   : is_equal(s)   ? "true"
                                   : "false",
                   s->seconds);
    qd_json_add_member(out, "a", s->arguments->operands[0]);
    qd_json_add_member(out, "b", s->arguments->operands[1]);
    if (status != QD_OK) {
        qd_json_add_member(out, "error", qd_message());
        qd_text_add(out, "}\n");
        return;
    }
    for (size_t i = 0; i < QD_N_OUTCOMES; i++)
        qd_text_format(out, "%s\"%s\":%zu", i ? "," : ",\"counts\":{", outcomes[i], s->counts[i]);
    qd_text_add(out, "},\"tensors\":[");
    for (size_t i = 0; i < s->plan->pairs.count; i++) {
        qd_text_add(out, i ? ",\n" : "\n");
        add_pair_json(out, &s->plan->pairs.items[i]);
        qd_print_some(out);
    }
    qd_text_add(out, "]}\n");
}

static void add_form(qd_text *out, const qd_tensor *tensor) {
    qd_text_format(out, "%s ", qd_dtype_name(tensor->dtype));
    qd_text_add_shape(out, tensor->shape, tensor->n_dims);
}

static void add_finding(qd_text *out, const summary *s, const qd_pair *pair) {
    if (pair->outcome == QD_EQUAL) {
        qd_text_add(out, "equal");
    } else if (pair->outcome == QD_VALUES_DIFFER) {
        qd_text_format(out, "error %-9.3g largest difference %-9.3g %" PRIu64 " of %" PRIu64 " differ",
                       pair->rel_error, pair->gap.largest, pair->gap.n_differing,
                       qd_tensor_elements(pair->first));
    } else if (pair->first && pair->second) {
        add_form(out, pair->first);
        qd_text_add(out, " against ");
        add_form(out, pair->second);
    } else {
        qd_text_add(out, "only in ");
        qd_text_add_printable(out, s->arguments->operands[pair->first ? 0 : 1]);
    }
}

static void add_verdict(qd_text *out, const summary *s) {
    static const char *const phrases[QD_N_OUTCOMES] = {[QD_EQUAL] = "equal",
                                                       [QD_VALUES_DIFFER] = "with other values",
                                                       [QD_SHAPES_DIFFER] = "of another shape",
                                                       [QD_TYPES_DIFFER] = "of another kind of type",
                                                       [QD_ONLY_IN_FIRST] = "only in the first",
                                                       [QD_ONLY_IN_SECOND] = "only in the second"};
    qd_text_add_printable(out, s->arguments->operands[0]);
    qd_text_add(out, " and ");
    qd_text_add_printable(out, s->arguments->operands[1]);
    qd_text_add(out, is_equal(s) ? " are equal: " : " differ: ");
    qd_report_count(out, s->plan->pairs.count, "tensor");
    for (size_t i = 0; !is_equal(s) && i < QD_N_OUTCOMES; i++)
        if (s->counts[i]) qd_text_format(out, ", %zu %s", s->counts[i], phrases[i]);
    qd_text_add(out, "\n");
}

static void add_text(qd_text *out, const summary *s) {
    const qd_pair *pairs = s->plan->pairs.items, *end = pairs + s->plan->pairs.count;
    size_t width = 0;
    for (const qd_pair *pair = pairs; pair < end; pair++)
        width = qd_max(width, qd_min(strlen(name_of(pair)), MAX_NAME_COLUMN));
    for (const qd_pair *pair = pairs; pair < end; pair++) {
        if (pair->outcome == QD_EQUAL && !s->arguments->is_verbose) continue;
        size_t start = out->length;
        qd_text_add_printable(out, qd_shown_name(name_of(pair)));
        qd_text_repeat(out, ' ', 2 + width - qd_min(width, out->length - start));
        add_finding(out, s, pair);
        qd_text_add(out, "\n");
        qd_print_some(out);
    }
    add_verdict(out, s);
}

static qd_status report(const qd_arguments *arguments, const qd_plan *plan, qd_status status) {
    summary s = {
        .arguments = arguments, .plan = plan, .seconds = qd_now_seconds() - arguments->start_seconds};
    for (size_t i = 0; i < plan->pairs.count; i++) s.counts[plan->pairs.items[i].outcome]++;
    qd_text out = {0};
    if (arguments->wants_json)
        add_json(&out, &s, status);
    else if (status == QD_OK && !arguments->is_quiet)
        add_text(&out, &s);
    qd_status printed = qd_print_rest(&out);
    QD_TRY(status);
    QD_TRY(printed);
    return is_equal(&s) ? QD_OK : qd_fail("%s", "");
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    qd_meter meter;
    qd_job job = {.world = world,
                  .memory_bytes = arguments->memory_bytes,
                  .progress = qd_meter_start(&meter, arguments),
                  .hints = &arguments->hints};
    qd_status status = qd_job_verify(&job, &(qd_verification){.pair = qd_pair_for_difference,
                                                              .original = arguments->operands[0],
                                                              .copy = arguments->operands[1],
                                                              .options = &arguments->source,
                                                              .recipe = &arguments->recipe,
                                                              .only_measures = true});
    qd_meter_stop(&meter);
    status = qd_agree(world, world->rank == 0 ? report(arguments, &job.plan, status) : status);
    qd_job_free(&job);
    return status;
}

const qd_command qd_command_diff = {
    .name = "diff",
    .operands = {"A", "B"},
    .summary = "compare two checkpoints; status 1 if they differ",
    .example = "mpirun -n 64 qdist diff model/ model.gguf",
    .option_groups = QD_SOURCE_OPTIONS | QD_FILTER_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run,
};
