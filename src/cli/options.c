/* The options that commands share, and how their values are read. */
#include "command.h"

#include "arithmetic.h"
#include "stop.h"
#include "synth.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_STOPPING_SECONDS 60.0
enum { MAX_CONTEXT = 1 << 17 };

typedef struct {
    const char *suffix;
    double factor;
} unit;

/* A plain decimal number and a unit, as people type them: "1.5GB", "64 MiB". */
static bool parse_quantity(const char *text, const unit *units, uint64_t *value) {
    size_t length = strspn(text, "0123456789.");
    char *end;
    double number = strtod(text, &end);
    if (length == 0 || end != text + length) return false;
    end += strspn(end, " ");
    while (units->suffix && strcasecmp(end, units->suffix) != 0) units++;
    number = round(number * units->factor);
    if (!units->suffix || number < 1 || number > 0x1p62) return false;
    *value = (uint64_t)number;
    return true;
}

static qd_status parse_size(const char *text, uint64_t *n_bytes) {
    static const unit units[] = {{.suffix = "", .factor = 1},         {.suffix = "B", .factor = 1},
                                 {.suffix = "K", .factor = 0x1p10},   {.suffix = "KiB", .factor = 0x1p10},
                                 {.suffix = "KB", .factor = 1e3},     {.suffix = "M", .factor = 0x1p20},
                                 {.suffix = "MiB", .factor = 0x1p20}, {.suffix = "MB", .factor = 1e6},
                                 {.suffix = "G", .factor = 0x1p30},   {.suffix = "GiB", .factor = 0x1p30},
                                 {.suffix = "GB", .factor = 1e9},     {.suffix = "T", .factor = 0x1p40},
                                 {.suffix = "TiB", .factor = 0x1p40}, {.suffix = "TB", .factor = 1e12},
                                 {.suffix = NULL, .factor = 0}};
    return parse_quantity(text, units, n_bytes) ? QD_OK : qd_fail_usage("not a size such as 64MiB or 5GB");
}

static qd_status defer_unknown_scheme(qd_arguments *a, qd_status status, const char *value, bool is_in_rule) {
    if (status == QD_OK || !qd_starts_with(qd_message(), QD_UNKNOWN_SCHEME)) return status;
    if (a->unknown_scheme.value) return QD_OK;
    a->unknown_scheme.value = value;
    a->unknown_scheme.is_in_rule = is_in_rule;
    return QD_OK;
}

static qd_status set_scheme(qd_arguments *a, const char *value) {
    const qd_preset *preset = a->recipe.preset = qd_preset_named(value);
    qd_status status = qd_recipe_set_scheme(
        &a->recipe, preset && !preset->names_type ? qd_spec_text(preset->scheme).text : value);
    return defer_unknown_scheme(a, status, value, false);
}

static qd_status set_activations(qd_arguments *a, const char *value) {
    static const char *const types[] = {"int8", "fp8"};
    for (size_t i = 0; i < QD_COUNT(types); i++) {
        if (strcasecmp(value, types[i]) != 0) continue;
        a->recipe.format_options.activations = types[i];
        return QD_OK;
    }
    return qd_fail_usage("the choices are int8 and fp8");
}

static qd_status set_runtime(qd_arguments *a, const char *value) {
    a->recipe.format_options.is_for_vllm = strcasecmp(value, "vllm") == 0;
    return a->recipe.format_options.is_for_vllm ? QD_OK : qd_fail_usage("the only choice is vllm");
}

static qd_status set_max_error(qd_arguments *a, const char *value) {
    char *end;
    a->recipe.has_max_error = true;
    a->recipe.max_error = strtod(value, &end);
    if (end > value && !*end && a->recipe.max_error >= 0 && a->recipe.max_error <= 1) return QD_OK;
    return qd_fail_usage("not a relative error from 0 to 1, such as 0.05");
}

static qd_status add_rule(qd_arguments *a, const char *value) {
    return defer_unknown_scheme(a, qd_recipe_add_rule(&a->recipe, value), value, true);
}

static qd_status add_against(qd_arguments *a, const char *value) {
    QD_APPEND(a->against, value);
    return QD_OK;
}

static qd_status add_include(qd_arguments *a, const char *value) {
    QD_APPEND(a->recipe.includes, value);
    return QD_OK;
}

static qd_status add_exclude(qd_arguments *a, const char *value) {
    QD_APPEND(a->recipe.excludes, value);
    return QD_OK;
}

static qd_status add_rename(qd_arguments *a, const char *value) {
    return qd_recipe_add_rename(&a->recipe, value);
}

static qd_status add_entry(qd_arguments *a, const char *value) {
    if (!strchr(value, '=')) return qd_fail_usage("not KEY=VALUE, such as general.name=Mine");
    QD_APPEND(a->recipe.format_options.entries, value);
    return QD_OK;
}

static qd_status add_adapter(qd_arguments *a, const char *value) {
    QD_APPEND(a->source.adapters, value);
    return QD_OK;
}

static qd_status add_fbtt(qd_arguments *a, const char *value) {
    QD_APPEND(a->source.fbtt_values, value);
    return QD_OK;
}

static qd_status set_dtype(qd_arguments *a, const char *value) {
    static const struct {
        const char *name;
        const qd_spec *cast;
    } spellings[] = {{"f32", &qd_spec_f32},   {"fp32", &qd_spec_f32},     {"float32", &qd_spec_f32},
                     {"f16", &qd_spec_f16},   {"fp16", &qd_spec_f16},     {"float16", &qd_spec_f16},
                     {"bf16", &qd_spec_bf16}, {"bfloat16", &qd_spec_bf16}};
    for (size_t i = 0; i < QD_COUNT(spellings); i++) {
        if (strcasecmp(value, spellings[i].name) != 0) continue;
        a->recipe.float_scheme = spellings[i].cast;
        return QD_OK;
    }
    return qd_fail_usage("the choices are f32, f16 and bf16");
}

static qd_status set_parameters(qd_arguments *a, const char *value) {
    static const unit units[] = {{.suffix = "", .factor = 1},    {.suffix = "K", .factor = 1e3},
                                 {.suffix = "M", .factor = 1e6}, {.suffix = "B", .factor = 1e9},
                                 {.suffix = "G", .factor = 1e9}, {.suffix = "T", .factor = 1e12},
                                 {.suffix = NULL, .factor = 0}};
    if (!parse_quantity(value, units, &a->n_parameters) || a->n_parameters < QD_SYNTH_MIN_PARAMETERS ||
        a->n_parameters > QD_SYNTH_MAX_PARAMETERS)
        return qd_fail_usage("not a count from 100K to 10T, such as 1.1B");
    return QD_OK;
}

static qd_status set_seed(qd_arguments *a, const char *value) {
    errno = 0;
    a->seed = strtoull(value, NULL, 10);
    bool is_number = *value && !value[strspn(value, "0123456789")] && errno == 0;
    return is_number ? QD_OK : qd_fail_usage("not a whole number below 2^64");
}

static qd_status set_format(qd_arguments *a, const char *value) {
    a->format = qd_format_named(value);
    if (a->format && a->format->lay_out) return QD_OK;
    qd_text sinks = {0};
    qd_list_sinks(&sinks);
    qd_set_message("not a format that qdist writes; the choices are %s", sinks.data);
    qd_text_free(&sinks);
    return QD_USAGE;
}

static qd_status set_shard_size(qd_arguments *a, const char *value) {
    return parse_size(value, &a->shard_bytes);
}

static qd_status set_memory(qd_arguments *a, const char *value) {
    a->has_memory = true;
    return parse_size(value, &a->memory_bytes);
}

static qd_status set_size(qd_arguments *a, const char *value) {
    return parse_size(value, &a->forward.size_bytes);
}

static qd_status set_bits(qd_arguments *a, const char *value) {
    char *end;
    a->forward.bits = strtod(value, &end);
    if (end > value && !*end && a->forward.bits >= 1 && a->forward.bits <= 32) return QD_OK;
    return qd_fail_usage("not a number of bits from 1 to 32, such as 4.25");
}

static const unit token_units[] = {{.suffix = "", .factor = 1},
                                   {.suffix = "K", .factor = 0x1p10},
                                   {.suffix = "M", .factor = 0x1p20},
                                   {.suffix = NULL, .factor = 0}};

static qd_status set_context(qd_arguments *a, const char *value) {
    bool is_count = parse_quantity(value, token_units, &a->forward.length);
    if (is_count && a->forward.length >= QD_LEAST_CONTEXT && a->forward.length <= MAX_CONTEXT) return QD_OK;
    return qd_fail_usage("not a count from %d to %d, such as 2048", QD_LEAST_CONTEXT, MAX_CONTEXT);
}

static qd_status set_tokens(qd_arguments *a, const char *value) {
    return parse_quantity(value, token_units, &a->forward.n_tokens)
               ? QD_OK
               : qd_fail_usage("not a count such as 8192 or 64K");
}

static qd_status add_io_hint(qd_arguments *a, const char *value) {
    if (!qd_starts_with(value, QD_STRIPE_HINT "=")) return qd_hints_add(&a->hints, value);
    uint64_t n_bytes;
    QD_TRY(parse_size(strchr(value, '=') + 1, &n_bytes));
    return qd_hints_set_stripe(&a->hints, n_bytes);
}

/* Slurm's [DAYS-]HOURS:MINUTES:SECONDS or MINUTES:SECONDS, or a number and a unit. */
static bool parse_duration(const char *text, double *seconds) {
    /* A bare number is refused: it is minutes to Slurm, and seconds to timeout. */
    static const unit units[] = {{.suffix = "s", .factor = 1e3},    {.suffix = "m", .factor = 6e4},
                                 {.suffix = "min", .factor = 6e4},  {.suffix = "h", .factor = 3.6e6},
                                 {.suffix = "d", .factor = 8.64e7}, {.suffix = NULL, .factor = 0}};
    static const char *const forms[] = {":", "::", "-::"};
    static const double factors[] = {1, 60, 3600, 86400};
    uint64_t milliseconds;
    if (parse_quantity(text, units, &milliseconds)) {
        *seconds = (double)milliseconds / 1e3;
        return true;
    }
    for (size_t n_separators = 1; n_separators <= QD_COUNT(forms); n_separators++) {
        const char *at = text;
        *seconds = 0;
        for (size_t i = 0, n_digits; (n_digits = strspn(at, "0123456789")) > 0; at += n_digits + 1, i++) {
            if (at[n_digits] != forms[n_separators - 1][i]) break;
            *seconds += factors[n_separators - i] * strtod(at, NULL);
            if (i == n_separators) return *seconds > 0;
        }
    }
    return false;
}

static qd_status set_time_limit(qd_arguments *a, const char *value) {
    double seconds;
    if (!parse_duration(value, &seconds)) return qd_fail_usage("not a time such as 90s, 20m, 2h or 1:30:00");
    a->has_time_limit = true;
    qd_request_stop_at(a->start_seconds + seconds - fmin(seconds / 10, MAX_STOPPING_SECONDS));
    return QD_OK;
}

static qd_status set_progress(qd_arguments *a, const char *value) {
    static const char *const modes[] = {"auto", "bar", "lines", "none"};
    for (size_t i = 0; i < QD_COUNT(modes); i++) {
        if (strcmp(value, modes[i]) != 0) continue;
        a->progress = (qd_progress_mode)i;
        return QD_OK;
    }
    return qd_fail_usage("the choices are auto, bar, lines and none");
}

const qd_cli_option qd_cli_options[] = {
    {.group = QD_SCHEME_OPTIONS,
     .name = "--scheme",
     .value_name = "S",
     .help = "how to store the weight matrices; the default, none, is lossless",
     .set = set_scheme},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--rule",
     .value_name = "GLOB=S",
     .help = "the scheme of the tensors that match; the first match wins",
     .set = add_rule},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--pure",
     .help = "one type throughout, in place of llama.cpp's mix of that name",
     QD_FIELD(recipe.is_pure)},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--types-from",
     .value_name = "FILE",
     .help = "give each tensor the type that it has in this GGUF file or list",
     QD_FIELD(recipe.format_options.types_from)},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--max-error",
     .value_name = "E",
     .help = "use the first scheme of a list S,S... with at most this error",
     .set = set_max_error},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--imatrix",
     .value_name = "FILE",
     .help = "llama.cpp's importance matrix, which guides the scales",
     QD_FIELD(recipe.imatrix)},
    {.group = QD_CALIBRATION_OPTIONS,
     .name = "--calibrate",
     .value_name = "TEXT",
     .help = "run the model on this text, and compensate its rounding errors",
     QD_FIELD(forward.calibration_text)},
    {.group = QD_CALIBRATION_OPTIONS,
     .name = "--size",
     .value_name = "SIZE",
     .help = "choose each tensor's type for the best GGUF within this size",
     .set = set_size},
    {.group = QD_CALIBRATION_OPTIONS,
     .name = "--bits",
     .value_name = "N",
     .help = "the same, within this many bits per weight",
     .set = set_bits},
    {.group = QD_CALIBRATION_OPTIONS,
     .name = "--save-types",
     .value_name = "FILE",
     .help = "save that choice, for --types-from",
     QD_FIELD(forward.saved_types)},
    {.group = QD_TEXT_OPTIONS,
     .name = "--text",
     .value_name = "FILE",
     .help = "the text to measure on: plain, JSON lines or a .npy of ids",
     QD_FIELD(forward.text)},
    {.group = QD_TEXT_OPTIONS,
     .name = "--context",
     .value_name = "N",
     .help = "the tokens in each sequence of a text; 512 by default",
     .set = set_context},
    {.group = QD_TEXT_OPTIONS,
     .name = "--tokens",
     .value_name = "N",
     .help = "take at most so many, from all over the text",
     .set = set_tokens},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--activations",
     .value_name = "TYPE",
     .help = "int8 or fp8: declare dynamic W8A8, with --to hf",
     .set = set_activations},
    {.group = QD_SCHEME_OPTIONS,
     .name = "--runtime",
     .value_name = "NAME",
     .help = "vllm: quantize experts that transformers then cannot load",
     .set = set_runtime},
    {.group = QD_RESTORE_OPTIONS,
     .name = "--dtype",
     .value_name = "TYPE",
     .help = "f32, f16 or bf16, in place of the source's float types",
     .set = set_dtype},
    {.group = QD_FILTER_OPTIONS,
     .name = "--include",
     .value_name = "GLOB",
     .help = "keep only the tensors that match",
     .set = add_include},
    {.group = QD_FILTER_OPTIONS,
     .name = "--exclude",
     .value_name = "GLOB",
     .help = "drop the tensors that match",
     .set = add_exclude},
    {.group = QD_FILTER_OPTIONS,
     .name = "--rename",
     .value_name = "REGEX=TEXT",
     .help = "replace each match in the output's names",
     .set = add_rename},
    {.group = QD_SOURCE_OPTIONS,
     .name = "--like",
     .value_name = "FOLDER",
     .help = "take the config, tokenizer and untrained tensors from this model",
     QD_FIELD(source.like)},
    {.group = QD_SOURCE_OPTIONS,
     .name = "--lora",
     .value_name = "ADAPTER",
     .help = "merge this PEFT adapter into the weights; may be repeated",
     .set = add_adapter},
    {.group = QD_SOURCE_OPTIONS,
     .name = "--merge-ranks",
     .help = "join the parts in a source's rank folders",
     QD_FIELD(source.merges_ranks)},
    {.group = QD_SOURCE_OPTIONS,
     .name = "--fbtt",
     .value_name = "SIZES",
     .help = "read FBTT's modules as tables: [GLOB=]rows=N:q=AxBxC",
     .set = add_fbtt},
    {.group = QD_SYNTH_OPTIONS,
     .name = "--params",
     .value_name = "COUNT",
     .help = "how many parameters, such as 20M or 1.1B",
     .set = set_parameters},
    {.group = QD_SYNTH_OPTIONS,
     .name = "--seed",
     .value_name = "N",
     .help = "which weights; 0 by default",
     .set = set_seed},
    {.group = QD_VERIFY_OPTIONS,
     .name = "--against",
     .value_name = "SOURCE",
     .help = "also check that each tensor is made from this; repeat it for an average",
     .set = add_against},
    {.group = QD_VERIFY_OPTIONS,
     .name = "--weights",
     .value_name = "W,W,...",
     .help = "the weights of that average",
     QD_FIELD(weights)},
    {.group = QD_OUTPUT_OPTIONS,
     .name = "--to",
     .value_name = "FORMAT",
     .help = "the output's format, if its suffix does not tell",
     .set = set_format},
    {.group = QD_OUTPUT_OPTIONS,
     .name = "--shard-size",
     .value_name = "SIZE",
     .help = "the most tensor bytes in one file of several",
     .set = set_shard_size},
    {.group = QD_OUTPUT_OPTIONS,
     .name = "--parallel",
     .value_name = "SIZES",
     .help = "write Megatron's or NeMo's rank folders: tp=N,pp=N,ep=N",
     QD_FIELD(parallel)},
    {.group = QD_OUTPUT_OPTIONS,
     .name = "--pre-tokenizer",
     .value_name = "NAME",
     .help = "GGUF's tokenizer.ggml.pre, where qdist cannot tell it",
     QD_FIELD(recipe.format_options.pre_tokenizer)},
    {.group = QD_OUTPUT_OPTIONS,
     .name = "--set",
     .value_name = "KEY=VALUE",
     .help = "set an entry of GGUF's metadata",
     .set = add_entry},
    {.group = QD_PADDING_OPTIONS,
     .name = "--no-pad",
     .help = "keep a Marian model's FFN width and vocabulary size",
     QD_FIELD(recipe.format_options.keeps_shapes)},
    {.group = QD_RUN_OPTIONS,
     .name = "--dry-run",
     .help = "print the output's size, schemes and memory; write nothing",
     QD_FIELD(is_dry_run)},
    {.group = QD_RUN_OPTIONS,
     .name = "--force",
     .help = "replace the output, once the new one is complete",
     QD_FIELD(force)},
    {.group = QD_RUN_OPTIONS,
     .name = "--resume",
     .help = "also succeed if the output is complete; work is always continued",
     QD_FIELD(resumes)},
    {.group = QD_RUN_OPTIONS,
     .name = "--time-limit",
     .value_name = "TIME",
     .help = "stop before this much time has passed, with status 75",
     .set = set_time_limit},
    {.group = QD_REPORT_OPTIONS,
     .name = "--report",
     .value_name = "FILE",
     .help = "write sizes, errors and times to an .html page or a .json file",
     QD_FIELD(report)},
    {.group = QD_JOB_OPTIONS,
     .name = "--memory",
     .value_name = "SIZE",
     .help = "the limit on a rank's buffers; 64MiB, or 256MiB in a forward pass",
     .set = set_memory},
    {.group = QD_JOB_OPTIONS,
     .name = "--io-hint",
     .value_name = "KEY=VALUE",
     .help = "for MPI-IO, such as striping_unit=4MiB",
     .set = add_io_hint},
    {.group = QD_JOB_OPTIONS,
     .name = "--progress",
     .value_name = "MODE",
     .help = "auto, bar, lines or none",
     .set = set_progress},
    {.group = QD_JOB_OPTIONS,
     .name = "--quiet",
     .short_name = "-q",
     .help = "print errors only",
     QD_FIELD(is_quiet)},
    {.group = QD_JOB_OPTIONS,
     .name = "--verbose",
     .short_name = "-v",
     .help = "list every tensor",
     QD_FIELD(is_verbose)},
    {.group = QD_COMMON_OPTIONS, .name = "--json", .help = "print the result as JSON", QD_FIELD(wants_json)},
    {.group = QD_COMMON_OPTIONS,
     .name = "--help",
     .short_name = "-h",
     .help = "print this",
     QD_FIELD(wants_help)},
    {0},
};
