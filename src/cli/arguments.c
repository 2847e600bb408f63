/* The command line. Parsing and help both walk the tables of commands, options, formats and schemes. */
#include "command.h"

#include "arithmetic.h"
#include "checksum.h"
#include "scheme_advice.h"
#include "spelling.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_MEMORY_BYTES (64 * QD_MIB)

/* The command's own options, and then those of its groups. `previous` is NULL at first. */
static const qd_cli_option *next_option(const qd_command *command, const qd_cli_option *previous) {
    const qd_cli_option *o = previous ? previous + 1 : command->own_options;
    bool is_own = !previous || previous->group == 0;
    if (is_own && o && o->name) return o;
    for (o = is_own ? qd_cli_options : o; o->name; o++)
        if (o->group & (command->option_groups | QD_COMMON_OPTIONS)) return o;
    return NULL;
}

static void describe_options(qd_text *out, const qd_command *command) {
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

static qd_status refuse_option(const qd_command *command, const char *word) {
    qd_nearest_word nearest = {.typed = word};
    for (const qd_cli_option *o = NULL; (o = next_option(command, o));) qd_offer_word(&nearest, o->name);
    qd_set_message("%s has no option '%.*s'", command->name, (int)strcspn(word, "="), word);
    if (nearest.best) return qd_fail_usage("%s; did you mean %s?", qd_message(), nearest.best);
    return qd_fail_usage("%s; `qdist %s --help` lists its options. For example: %s", qd_message(),
                         command->name, command->example);
}

static qd_status refuse_operand(const qd_command *command, const char *word) {
    if (command->option_groups & QD_SCHEME_OPTIONS && qd_names_scheme(word))
        return qd_fail_usage("unexpected argument '%s'; write --scheme %s", word, word);
    return qd_fail_usage("unexpected argument '%s'; put globs in quotes, and see `qdist %s --help`", word,
                         command->name);
}

static void stamp_word(qd_arguments *arguments, const char *word) {
    arguments->stamp = qd_scramble(arguments->stamp) + qd_checksum_of(word, strlen(word));
}

/* Leaves *words at the last word that it used. */
static qd_status take_values(const qd_cli_option *o, const char *value, char ***words,
                             qd_arguments *arguments) {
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

static qd_status parse_option(const qd_command *command, char ***words, qd_arguments *arguments) {
    char **first = *words;
    const char *value;
    const qd_cli_option *o = find_option(command, *first, &value);
    if (!o) return refuse_option(command, *first);
    QD_TRY(take_values(o, value, words, arguments));
    if (o->group & (QD_RUN_OPTIONS | QD_REPORT_OPTIONS | QD_JOB_OPTIONS | QD_COMMON_OPTIONS)) return QD_OK;
    for (char **word = first; word <= *words; word++) stamp_word(arguments, *word);
    return QD_OK;
}

qd_status qd_parse_arguments(const qd_command *command, char **words, qd_arguments *arguments) {
    arguments->memory_bytes = DEFAULT_MEMORY_BYTES;
    stamp_word(arguments, command->name);
    size_t n_operands = 0;
    for (bool takes_options = true; *words && !arguments->wants_help; words++) {
        if (takes_options && strcmp(*words, "--") == 0) {
            takes_options = false;
        } else if (takes_options && (*words)[0] == '-' && (*words)[1]) {
            QD_TRY(parse_option(command, &words, arguments));
        } else if (n_operands < QD_MAX_OPERANDS && command->operands[n_operands]) {
            arguments->operands[n_operands++] = *words;
            stamp_word(arguments, *words);
        } else if (command->listed_operand) {
            QD_APPEND(arguments->listed, *words);
            stamp_word(arguments, *words);
        } else {
            return refuse_operand(command, *words);
        }
    }
    const char *missing = n_operands < QD_MAX_OPERANDS ? command->operands[n_operands] : NULL;
    if (!missing && arguments->listed.count == 0) missing = command->listed_operand;
    if (!arguments->wants_help && missing)
        return qd_fail_usage("%s is missing; for example: %s", missing, command->example);
    if (arguments->is_quiet && arguments->is_verbose) arguments->is_quiet = arguments->is_verbose = false;
    if (arguments->wants_help) return QD_OK;
    if (command->option_groups & QD_SCHEME_OPTIONS) {
        const char *output = arguments->output ? arguments->output : arguments->operands[1];
        QD_TRY(qd_check_schemes(arguments, qd_requested_format(arguments, output ? output : "")));
    }
    return qd_recipe_check(&arguments->recipe);
}

void qd_free_arguments(qd_arguments *arguments) {
    free(arguments->listed.items);
    free(arguments->against.items);
    free(arguments->source.fbtt_values.items);
    free(arguments->source.adapters.items);
    free(arguments->hints.list.items);
    free(arguments->marian.vocabularies.items);
    free(arguments->marian.shortlist.items);
    qd_recipe_free(&arguments->recipe);
}

void qd_list_sinks(qd_text *out) {
    for (const qd_format *const *format = qd_formats; *format; format++)
        if ((*format)->lay_out) qd_text_format(out, "%s%s", out->length ? ", " : "", (*format)->name);
}

static void describe_formats(qd_text *out) {
    qd_text_add(out, "\nFormats (input goes by content; output by --to or by suffix):\n");
    for (const qd_format *const *format = qd_formats; *format; format++)
        qd_text_format(out, "  %-15s  %-12s  %s%s\n", (*format)->name,
                       (*format)->suffixes[0] ? (*format)->suffixes[0] : "", (*format)->summary,
                       (*format)->lay_out ? "" : " (input only)");
}

static void describe_schemes(qd_text *out) {
    qd_text_add(out, "\nSchemes:\n");
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++) {
        qd_text_format(out, "  %-13s %s\n", (*scheme)->name, (*scheme)->summary);
        if (*(*scheme)->options_help)
            qd_text_format(out, "                %s%s\n", (*scheme)->name, (*scheme)->options_help);
    }
    qd_text_add(out, "\nMixes of schemes (for GGUF a type's name is a mix too, unless --pure):\n");
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        for (const qd_preset *preset = (*runtime)->presets; preset && preset->name; preset++)
            if (!preset->names_type)
                qd_text_format(out, "  %-13s llama.cpp's mix around %s\n", preset->name,
                               qd_spec_text(preset->scheme).text);
}

static void add_synopsis(qd_text *out, const qd_command *command) {
    qd_text_add(out, command->name);
    for (size_t i = 0; i < QD_MAX_OPERANDS && command->operands[i]; i++)
        qd_text_format(out, " %s", command->operands[i]);
    if (command->listed_operand) qd_text_format(out, " %s...", command->listed_operand);
}

void qd_describe_program(qd_text *out) {
    qd_text_add(out, "qdist converts and quantizes model checkpoints on many MPI ranks.\n\n"
                     "Usage: [mpirun -n RANKS] qdist COMMAND [OPTION]...\n\nCommands:\n");
    for (const qd_command *const *command = qd_commands; *command; command++) {
        size_t start = out->length;
        qd_text_add(out, "  ");
        add_synopsis(out, *command);
        qd_text_format(out, "%*s%s\n", 32 - (int)(out->length - start), "", (*command)->summary);
    }
    describe_formats(out);
    describe_schemes(out);
    qd_text_add(
        out, "\n`qdist COMMAND --help` lists a command's options; `qdist --version` prints the version.\n");
}

void qd_describe_command(qd_text *out, const qd_command *command) {
    qd_text_format(out, "Usage: %sqdist ", command->uses_mpi ? "[mpirun -n RANKS] " : "");
    add_synopsis(out, command);
    qd_text_format(out, " [OPTION]...\n  %s\n\nOptions:\n", command->summary);
    describe_options(out, command);
    if (command->option_groups & QD_OUTPUT_OPTIONS) describe_formats(out);
    if (command->option_groups & QD_SCHEME_OPTIONS) describe_schemes(out);
    qd_text_format(out, "\nExample: %s\n", command->example);
}
