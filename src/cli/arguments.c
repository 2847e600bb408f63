#include "command.h"

#include "arithmetic.h"
#include "stop.h"
#include "synth.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DEFAULT_MEMORY_BYTES (64 * QD_MIB)
#define MAX_STOPPING_SECONDS 60.0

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
    static const unit units[] = {{"", 1},         {"B", 1},        {"K", 0x1p10},   {"KiB", 0x1p10},
                                 {"KB", 1e3},     {"M", 0x1p20},   {"MiB", 0x1p20}, {"MB", 1e6},
                                 {"G", 0x1p30},   {"GiB", 0x1p30}, {"GB", 1e9},     {"T", 0x1p40},
                                 {"TiB", 0x1p40}, {"TB", 1e12},    {NULL, 0}};
    return parse_quantity(text, units, n_bytes) ? QD_OK : qd_fail_usage("not a size such as 64MiB or 5GB");
}

/* The presets belong to formats, so the list of schemes lacks them. */
static qd_status mention_presets(qd_status status) {
    if (status == QD_OK || !strstr(qd_message(), QD_UNKNOWN_SCHEME)) return status;
    qd_set_message("%s; a lone --scheme may also be one of the mixes", qd_message());
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        for (const qd_preset *preset = (*runtime)->presets; preset && preset->name; preset++)
            qd_set_message("%s %s", qd_message(), preset->name);
    return status;
}

static qd_status set_scheme(qd_arguments *a, const char *value) {
    const qd_preset *preset = a->recipe.preset = qd_preset_named(value);
    return mention_presets(
        qd_recipe_set_scheme(&a->recipe, preset ? qd_spec_text(preset->scheme).text : value));
}

static qd_status set_activations(qd_arguments *a, const char *value) {
    static const char *const types[] = {"int8", "fp8"};
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (strcasecmp(value, types[i]) == 0) return a->recipe.format_options.activations = types[i], QD_OK;
    return qd_fail_usage("the choices are int8 and fp8");
}

static qd_status set_max_error(qd_arguments *a, const char *value) {
    char *end;
    a->recipe.has_max_error = true;
    a->recipe.max_error = strtod(value, &end);
    if (end > value && !*end && a->recipe.max_error >= 0 && a->recipe.max_error <= 1) return QD_OK;
    return qd_fail_usage("not a relative error from 0 to 1, such as 0.05");
}

static qd_status add_rule(qd_arguments *a, const char *value) {
    return mention_presets(qd_recipe_add_rule(&a->recipe, value));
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
    static const unit units[] = {{"", 1},    {"K", 1e3},  {"M", 1e6}, {"B", 1e9},
                                 {"G", 1e9}, {"T", 1e12}, {NULL, 0}};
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
    return parse_size(value, &a->memory_bytes);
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
    static const unit units[] = {{"s", 1e3},   {"m", 6e4},    {"min", 6e4},
                                 {"h", 3.6e6}, {"d", 8.64e7}, {NULL, 0}};
    static const char *const forms[] = {":", "::", "-::"};
    static const double factors[] = {1, 60, 3600, 86400};
    uint64_t milliseconds;
    if (parse_quantity(text, units, &milliseconds)) return *seconds = (double)milliseconds / 1e3, true;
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
    qd_request_stop_at(a->start_seconds + seconds - fmin(seconds / 10, MAX_STOPPING_SECONDS));
    return QD_OK;
}

static qd_status set_progress(qd_arguments *a, const char *value) {
    static const char *const modes[] = {"auto", "bar", "lines", "none"};
    for (size_t i = 0; i < QD_COUNT(modes); i++)
        if (strcmp(value, modes[i]) == 0) return a->progress = (qd_progress_mode)i, QD_OK;
    return qd_fail_usage("the choices are auto, bar, lines and none");
}

static const qd_cli_option options[] = {
    {QD_SCHEME_OPTIONS, "--scheme", NULL, "S", "for the weight matrices; the default, none, is lossless",
     .set = set_scheme},
    {QD_SCHEME_OPTIONS, "--rule", NULL, "GLOB=S", "for the tensors that match; the first match wins",
     .set = add_rule},
    {QD_SCHEME_OPTIONS, "--max-error", NULL, "E",
     "use the first scheme of a list S,S... with at most this error", .set = set_max_error},
    {QD_SCHEME_OPTIONS, "--imatrix", NULL, "FILE", "llama.cpp's importance matrix, for GGUF's block types",
     QD_FIELD(recipe.imatrix)},
    {QD_SCHEME_OPTIONS, "--activations", NULL, "TYPE", "int8 or fp8: declare dynamic W8A8, with --to hf",
     .set = set_activations},
    {QD_RESTORE_OPTIONS, "--dtype", NULL, "TYPE", "f32, f16 or bf16, in place of the source's float types",
     .set = set_dtype},
    {QD_FILTER_OPTIONS, "--include", NULL, "GLOB", "keep only the tensors that match", .set = add_include},
    {QD_FILTER_OPTIONS, "--exclude", NULL, "GLOB", "drop the tensors that match", .set = add_exclude},
    {QD_FILTER_OPTIONS, "--rename", NULL, "REGEX=TEXT", "replace each match in the output's names",
     .set = add_rename},
    {QD_SOURCE_OPTIONS, "--merge-ranks", NULL, NULL, "join a source's tensor- and pipeline-parallel parts",
     QD_FIELD(source.merges_ranks)},
    {QD_SOURCE_OPTIONS, "--fbtt", NULL, "SIZES", "read FBTT's modules as tables: [GLOB=]rows=N:q=AxBxC",
     .set = add_fbtt},
    {QD_SYNTH_OPTIONS, "--params", NULL, "COUNT", "how many parameters, such as 20M or 1.1B",
     .set = set_parameters},
    {QD_SYNTH_OPTIONS, "--seed", NULL, "N", "which weights; 0 by default", .set = set_seed},
    {QD_VERIFY_OPTIONS, "--against", NULL, "SOURCE", "also check that each tensor is made from this source",
     QD_FIELD(against)},
    {QD_OUTPUT_OPTIONS, "--to", NULL, "FORMAT", "the output's format, if its suffix does not tell",
     .set = set_format},
    {QD_OUTPUT_OPTIONS, "--shard-size", NULL, "SIZE", "the most tensor bytes in one file of several",
     .set = set_shard_size},
    {QD_OUTPUT_OPTIONS, "--pre-tokenizer", NULL, "NAME",
     "GGUF's tokenizer.ggml.pre, where qdist cannot tell it", QD_FIELD(recipe.format_options.pre_tokenizer)},
    {QD_PADDING_OPTIONS, "--no-pad", NULL, NULL, "keep a Marian model's FFN width and vocabulary size",
     QD_FIELD(recipe.format_options.keeps_shapes)},
    {QD_RUN_OPTIONS, "--dry-run", NULL, NULL, "print the plan, output size and memory; write nothing",
     QD_FIELD(is_dry_run)},
    {QD_RUN_OPTIONS, "--force", NULL, NULL, "replace the output, once the new one is complete",
     QD_FIELD(force)},
    {QD_RUN_OPTIONS, "--resume", NULL, NULL,
     "also succeed if the output is complete; work is always continued", QD_FIELD(resumes)},
    {QD_RUN_OPTIONS, "--time-limit", NULL, "TIME", "stop before this much time has passed, with status 75",
     .set = set_time_limit},
    {QD_REPORT_OPTIONS, "--report", NULL, "FILE",
     "write sizes, errors and times to an .html page or a .json file", QD_FIELD(report)},
    {QD_JOB_OPTIONS, "--memory", NULL, "SIZE", "the limit on a rank's buffers; 64MiB by default",
     .set = set_memory},
    {QD_JOB_OPTIONS, "--io-hint", NULL, "KEY=VALUE", "for MPI-IO, such as striping_unit=4MiB",
     .set = add_io_hint},
    {QD_JOB_OPTIONS, "--progress", NULL, "MODE", "auto, bar, lines or none", .set = set_progress},
    {QD_JOB_OPTIONS, "--quiet", "-q", NULL, "print errors only", QD_FIELD(is_quiet)},
    {QD_JOB_OPTIONS, "--verbose", "-v", NULL, "list every tensor", QD_FIELD(is_verbose)},
    {QD_COMMON_OPTIONS, "--json", NULL, NULL, "print the result as JSON", QD_FIELD(wants_json)},
    {QD_COMMON_OPTIONS, "--help", "-h", NULL, "print this", QD_FIELD(wants_help)},
    {0},
};

/* The command's own options, and then those of its groups. `previous` is NULL at first. */
static const qd_cli_option *next_option(const qd_command *command, const qd_cli_option *previous) {
    const qd_cli_option *o = previous ? previous + 1 : command->own_options;
    bool is_own = !previous || previous->group == 0;
    if (is_own && o && o->name) return o;
    for (o = is_own ? options : o; o->name; o++)
        if (o->group & (command->option_groups | QD_COMMON_OPTIONS)) return o;
    return NULL;
}

void qd_describe_options(qd_text *out, const qd_command *command) {
    for (const qd_cli_option *o = NULL; (o = next_option(command, o));) {
        if (!o->help) continue;
        size_t start = out->length;
        qd_text_format(out, "  %s%s%s %s", o->short_name ? o->short_name : "", o->short_name ? ", " : "",
                       o->name, o->value_name ? o->value_name : "");
        qd_text_format(out, "%*s%s\n", 24 - (int)qd_min(22, out->length - start), "", o->help);
    }
}

/* *value is what the word holds besides the name, as in --name=VALUE and -nVALUE, or NULL. */
static const qd_cli_option *find_option(const qd_command *command, const char *word, const char **value) {
    for (const qd_cli_option *o = NULL; (o = next_option(command, o));) {
        bool is_short = o->short_name && qd_starts_with(word, o->short_name);
        if (!is_short && !qd_starts_with(word, o->name)) continue;
        const char *rest = word + strlen(is_short ? o->short_name : o->name);
        *value = *rest ? rest + (*rest == '=') : NULL;
        if (!*rest || *rest == '=' || (is_short && o->value_name)) return o;
    }
    return NULL;
}

static qd_status set_option(const qd_cli_option *o, qd_arguments *arguments, const char *value) {
    if (o->set)
        QD_TRY_IN(o->set(arguments, value), "%s '%s'", o->name, value);
    else
        *(const char **)((char *)arguments + o->field) = value;
    return QD_OK;
}

static bool is_value(const char *word) {
    return word && (word[0] != '-' || (word[1] >= '0' && word[1] <= '9'));
}

/* Leaves *words at the last word that it used. */
static qd_status parse_option(const qd_command *command, char ***words, qd_arguments *arguments) {
    const char *word = **words, *value;
    const qd_cli_option *o = find_option(command, word, &value);
    if (!o)
        return qd_fail_usage("%s has no option '%.*s'; `qdist %s --help` lists its options", command->name,
                             (int)strcspn(word, "="), word, command->name);
    if (!o->value_name) {
        *((bool *)((char *)arguments + o->field)) = true;
        return value ? qd_fail_usage("%s takes no value", o->name) : QD_OK;
    }
    if (!value && !(*words)[1])
        return qd_fail_usage("%s needs a value: %s %s", o->name, o->name, o->value_name);
    QD_TRY(set_option(o, arguments, value ? value : *++*words));
    while (o->takes_many && is_value((*words)[1])) QD_TRY(set_option(o, arguments, *++*words));
    return QD_OK;
}

qd_status qd_parse_arguments(const qd_command *command, char **words, qd_arguments *arguments) {
    arguments->memory_bytes = DEFAULT_MEMORY_BYTES;
    size_t n_operands = 0;
    for (bool takes_options = true; *words && !arguments->wants_help; words++) {
        if (takes_options && strcmp(*words, "--") == 0) {
            takes_options = false;
        } else if (takes_options && (*words)[0] == '-' && (*words)[1]) {
            QD_TRY(parse_option(command, &words, arguments));
        } else if (n_operands < QD_MAX_OPERANDS && command->operands[n_operands]) {
            arguments->operands[n_operands++] = *words;
        } else if (command->listed_operand) {
            QD_APPEND(arguments->listed, *words);
        } else {
            return qd_fail_usage("unexpected argument '%s'; put globs in quotes, and see `qdist %s --help`",
                                 *words, command->name);
        }
    }
    const char *missing = n_operands < QD_MAX_OPERANDS ? command->operands[n_operands] : NULL;
    if (!missing && arguments->listed.count == 0) missing = command->listed_operand;
    if (!arguments->wants_help && missing)
        return qd_fail_usage("%s is missing; for example: %s", missing, command->example);
    if (arguments->is_quiet && arguments->is_verbose) arguments->is_quiet = arguments->is_verbose = false;
    return arguments->wants_help ? QD_OK : qd_recipe_check(&arguments->recipe);
}

void qd_free_arguments(qd_arguments *arguments) {
    free(arguments->listed.items);
    free(arguments->source.fbtt_values.items);
    free(arguments->hints.list.items);
    free(arguments->marian.vocabularies.items);
    free(arguments->marian.shortlist.items);
    qd_recipe_free(&arguments->recipe);
}
