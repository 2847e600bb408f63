/* A conversion whose source is the average of several checkpoints. */
#include "command.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Of the weights' magnitudes. A smaller sum is lost when they are rounded to F32. */
#define LEAST_SUM 1e-6

static qd_status read_weights(const char *text, size_t n_inputs, double *weights) {
    double total = 0, magnitude = 0;
    size_t n_weights = 0;
    for (char *end = NULL; !end || *end; text = end + 1, n_weights++) {
        double weight = strtod(text, &end);
        if (end == text || (*end && *end != ',') || !isfinite(weight))
            return qd_fail_usage("not a list of finite numbers, such as 1,1,2");
        if (n_weights < n_inputs) weights[n_weights] = weight;
        total += weight;
        magnitude += fabs(weight);
    }
    if (n_weights != n_inputs)
        return qd_fail_usage("it has %zu weights for %zu inputs; give one for each", n_weights, n_inputs);
    if (!isfinite(magnitude)) return qd_fail_usage("their sum overflows; scale them down");
    if (fabs(total) > LEAST_SUM * magnitude) return QD_OK;
    return qd_fail_usage("the weights are divided by their sum, which is zero or nearly so; choose others");
}

qd_status qd_read_average(qd_arguments *arguments, const char *const *paths, size_t n_paths,
                          qd_average *average) {
    *average = (qd_average){.paths = paths, .n_paths = n_paths};
    if (!arguments->weights) return QD_OK;
    double *weights;
    QD_NEW(&arguments->recipe.arena, weights, n_paths);
    average->weights = weights;
    QD_TRY_IN(read_weights(arguments->weights, n_paths, weights), "--weights '%s'", arguments->weights);
    return QD_OK;
}

static qd_status open_first(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    return qd_open_source(arguments, arguments->listed.items[0], source);
}

static bool have_one_suffix(const char *a, const char *b) {
    return strrchr(a, '.') && strrchr(b, '.') && strcasecmp(strrchr(a, '.'), strrchr(b, '.')) == 0;
}

/* Several formats end in .bin. */
static qd_status choose_format(const qd_arguments *arguments, qd_conversion *conversion) {
    const qd_format **format = &conversion->format;
    const char *first = arguments->listed.items[0];
    *format = qd_requested_format(arguments, arguments->output);
    if (arguments->format || (*format && !have_one_suffix(first, arguments->output))) return QD_OK;
    if (!*format && arguments->source.like) {
        *format = qd_format_named("hf");
        return QD_OK;
    }
    const qd_format *own;
    QD_TRY(qd_format_detect(first, &own));
    conversion->average.keeps_format = true;
    if (own->lay_out) *format = own;
    if (*format) return QD_OK;
    return qd_fail_usage("%s: qdist does not write its format, %s; choose another with --to", first,
                         own->name);
}

static qd_status prepare(qd_arguments *arguments, const qd_world *world, qd_conversion *conversion) {
    if (arguments->listed.count < 2)
        return qd_fail_usage("an average takes two inputs or more; `qdist convert` takes one");
    if (!arguments->output) return qd_fail_usage("--output is missing; for example: --output average");
    QD_TRY(
        qd_read_average(arguments, arguments->listed.items, arguments->listed.count, &conversion->average));
    return world->rank == 0 ? choose_format(arguments, conversion) : QD_OK;
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    qd_conversion conversion = {.open_source = open_first, .context = arguments, .output = arguments->output};
    QD_TRY(qd_agree(world, prepare(arguments, world, &conversion)));
    return qd_run_conversion(arguments, world, conversion);
}

static const qd_cli_option options[] = {
    {.name = "--output",
     .short_name = "-o",
     .value_name = "OUT",
     .help = "where to write it; in the first input's format by default",
     QD_FIELD(output)},
    {.name = "--weights",
     .value_name = "W,W,...",
     .help = "one for each input, divided by their sum; equal by default",
     QD_FIELD(weights)},
    {0},
};

const qd_command qd_command_average = {
    .name = "average",
    .listed_operand = "INPUT",
    .summary = "average checkpoints of one model",
    .example = "mpirun -n 64 qdist average step-800 step-900 step-1000 --output averaged",
    .option_groups = QD_SOURCE_OPTIONS | QD_SCHEME_OPTIONS | QD_FILTER_OPTIONS | QD_OUTPUT_OPTIONS |
                     QD_PADDING_OPTIONS | QD_RUN_OPTIONS | QD_REPORT_OPTIONS | QD_JOB_OPTIONS,
    .own_options = options,
    .uses_mpi = true,
    .run = run,
};
