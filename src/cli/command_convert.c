#include "command.h"

static qd_status open_source(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    return qd_open_source(arguments, arguments->operands[0], source);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    const char *output = arguments->operands[1];
    const qd_format *format = qd_requested_format(arguments, output);
    if (format)
        return qd_run_conversion(
            arguments, world,
            (qd_conversion){
                .open_source = open_source, .context = arguments, .output = output, .format = format});
    qd_text sinks = {0};
    qd_list_sinks(&sinks);
    qd_set_message("%s: its suffix names no format; end it in .qd, or add --to with one of %s", output,
                   sinks.data);
    qd_text_free(&sinks);
    return QD_USAGE;
}

const qd_command qd_command_convert = {
    .name = "convert",
    .operands = {"INPUT", "OUTPUT"},
    .summary = "quantize, or move to another format",
    .example = "mpirun -n 64 qdist convert model/ model.qd --scheme int8",
    .option_groups = QD_SOURCE_OPTIONS | QD_SCHEME_OPTIONS | QD_FILTER_OPTIONS | QD_OUTPUT_OPTIONS |
                     QD_PADDING_OPTIONS | QD_RUN_OPTIONS | QD_REPORT_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run,
};
