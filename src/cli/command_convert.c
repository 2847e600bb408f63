/* The commands that are one conversion (conversion.c), and differ only in how they open its source. */
#include "calibrating.h"

#include "alphas.h"
#include "synth.h"

static qd_status open_input(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    return qd_open_source(arguments, arguments->operands[0], source);
}

static qd_status run_convert(qd_arguments *arguments, const qd_world *world) {
    const char *output = arguments->operands[1];
    const qd_format *format = qd_requested_format(arguments, output);
    if (format)
        return qd_run_guided_conversion(
            arguments, world,
            (qd_conversion){
                .open_source = open_input, .context = arguments, .output = output, .format = format});
    qd_text sinks = {0};
    qd_list_sinks(&sinks);
    qd_set_message("%s: its suffix names no format; add --to hf for a Hugging Face folder, or end it in "
                   ".gguf, .safetensors or .qd. --to takes %s",
                   output, sinks.data);
    qd_text_free(&sinks);
    return QD_USAGE;
}

const qd_command qd_command_convert = {
    .name = "convert",
    .operands = {"INPUT", "OUTPUT"},
    .summary = "quantize, or move to another format",
    .example = "mpirun -n 64 qdist convert model/ model.qd --scheme int8",
    .option_groups = QD_SOURCE_OPTIONS | QD_SCHEME_OPTIONS | QD_CALIBRATION_OPTIONS | QD_TEXT_OPTIONS |
                     QD_FILTER_OPTIONS | QD_OUTPUT_OPTIONS | QD_PADDING_OPTIONS | QD_RUN_OPTIONS |
                     QD_REPORT_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run_convert,
};

static qd_status open_archive(const void *path, qd_model *source) {
    QD_TRY(qd_source_open(path, source));
    return qd_require_archive(source);
}

static qd_status run_restore(qd_arguments *arguments, const qd_world *world) {
    const char *output = arguments->operands[1];
    arguments->recipe.decodes = true;
    return qd_run_conversion(arguments, world,
                             (qd_conversion){.open_source = open_archive,
                                             .context = arguments->operands[0],
                                             .output = output,
                                             .format = qd_requested_format(arguments, output)});
}

const qd_command qd_command_restore = {
    .name = "restore",
    .operands = {"ARCHIVE", "OUTPUT"},
    .summary = "decode an archive, by default into its source's form",
    .example = "mpirun -n 64 qdist restore model.qd restored",
    .option_groups = QD_RESTORE_OPTIONS | QD_FILTER_OPTIONS | QD_OUTPUT_OPTIONS | QD_RUN_OPTIONS |
                     QD_REPORT_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run_restore,
};

static qd_status make_source(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    return qd_synth_open(source, arguments->n_parameters, arguments->seed);
}

static qd_status run_synth(qd_arguments *arguments, const qd_world *world) {
    const char *output = arguments->operands[0];
    if (!arguments->n_parameters) return qd_fail_usage("--params is missing; for example: --params 1.1B");
    return qd_run_conversion(arguments, world,
                             (qd_conversion){.open_source = make_source,
                                             .context = arguments,
                                             .output = output,
                                             .format = qd_requested_format(arguments, output)});
}

const qd_command qd_command_synth = {
    .name = "synth",
    .operands = {"OUTPUT"},
    .summary = "make a seeded Llama-shaped checkpoint",
    .example = "qdist synth model --params 1.1B",
    .option_groups = QD_SYNTH_OPTIONS | QD_OUTPUT_OPTIONS | QD_RUN_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run_synth,
};

static qd_status open_with_alphas(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    QD_TRY(qd_source_open(arguments->operands[1], source));
    return qd_add_alphas(source, arguments->operands[0]);
}

static qd_status run_alphas(qd_arguments *arguments, const qd_world *world) {
    const char *output = arguments->operands[2];
    /* As numpy.savez does. */
    if (!qd_has_suffix(output, ".npz")) output = qd_arena_format(&arguments->recipe.arena, "%s.npz", output);
    QD_TRY(qd_agree(world, output ? QD_OK : qd_fail_memory()));
    arguments->force = true;
    return qd_run_conversion(arguments, world,
                             (qd_conversion){.open_source = open_with_alphas,
                                             .context = arguments,
                                             .output = output,
                                             .format = qd_format_named("npz")});
}

const qd_command qd_command_alphas = {
    .name = "alphas",
    .link_name = "extract_stats.py",
    .operands = {"QUANTMULTS", "IN", "OUT"},
    .summary = "add a decoder's activation ranges to a Marian model",
    .example = "qdist alphas model.quantmults model.npz model.alphas.npz",
    .option_groups = QD_RUN_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run_alphas,
};
