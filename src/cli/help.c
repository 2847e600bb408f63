#include "command.h"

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
    qd_text_add(out, "\nMixes of schemes:\n");
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        for (const qd_preset *preset = (*runtime)->presets; preset && preset->name; preset++)
            qd_text_format(out, "  %-13s %s\n", preset->name, preset->summary);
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
    qd_describe_options(out, command);
    if (command->option_groups & QD_OUTPUT_OPTIONS) describe_formats(out);
    if (command->option_groups & QD_SCHEME_OPTIONS) describe_schemes(out);
    qd_text_format(out, "\nExample: %s\n", command->example);
}
