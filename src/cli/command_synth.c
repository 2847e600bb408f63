#include "command.h"

#include "synth.h"

static qd_status make_source(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    return qd_synth_open(source, arguments->n_parameters, arguments->seed);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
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
    .run = run,
};
