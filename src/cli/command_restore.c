#include "command.h"

static qd_status open_archive(const void *path, qd_model *source) {
    QD_TRY(qd_source_open(path, source));
    return qd_require_archive(source);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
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
    .run = run,
};
