#include "command.h"

#include "alphas.h"

static qd_status open_source(const void *context, qd_model *source) {
    const qd_arguments *arguments = context;
    QD_TRY(qd_source_open(arguments->operands[1], source));
    return qd_add_alphas(source, arguments->operands[0]);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    const char *output = arguments->operands[2];
    /* As numpy.savez does. */
    if (!qd_has_suffix(output, ".npz")) output = qd_arena_format(&arguments->recipe.arena, "%s.npz", output);
    QD_TRY(qd_agree(world, output ? QD_OK : qd_fail_memory()));
    arguments->force = true;
    return qd_run_conversion(arguments, world,
                             (qd_conversion){.open_source = open_source,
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
    .run = run,
};
