#include "command.h"

#include "print.h"
#include "report.h"

#include <math.h>
#include <string.h>

static void add_text(qd_text *out, const qd_model *model) {
    qd_totals totals = qd_model_totals(model);
    qd_report_tensors(out, model);
    qd_text_add_printable(out, model->path);
    qd_text_format(out, " (%s%s", model->format, model->format_version ? ", from " : "");
    if (model->format_version) qd_text_add_printable(out, model->source_format);
    qd_text_add(out, "): ");
    qd_report_count(out, totals.n_parameters, "parameter");
    qd_text_format(out, " in %s\n", qd_size_figure(totals.n_bytes).text);
    qd_report_summary(out, model);
    qd_report_side_files(out, model);
}

/* Side files are listed as they are stored, though joining edits the config. */
static qd_status join_parts(qd_model *model) {
    size_t n_bytes = model->files.count * sizeof *model->files.items;
    const void *stored = n_bytes ? qd_arena_copy(&model->arena, model->files.items, n_bytes) : "";
    QD_NEED(stored);
    QD_TRY(qd_source_unpack(model, (qd_wishes){.all = QD_JOIN_IF_SOUND}));
    if (n_bytes) memcpy(model->files.items, stored, n_bytes);
    /* Only an archive records what its rounding cost. */
    for (size_t i = 0; i < model->tensors.count; i++)
        if (!qd_is_none(model->tensors.items[i].scheme)) model->tensors.items[i].rel_error = NAN;
    return QD_OK;
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    qd_model model = {0};
    qd_access_start_libraries();
    qd_status status = qd_open_source(arguments, arguments->operands[0], &model);
    if (status == QD_OK) status = qd_source_lift(&model, NULL, &arguments->source, &arguments->recipe);
    if (status == QD_OK && !model.format_version) status = join_parts(&model);
    if (status == QD_OK && world->rank == 0) {
        qd_text out = {0};
        qd_print_notes(&model);
        if (arguments->wants_json) {
            qd_report_json(&out, &model);
            qd_text_add(&out, "}\n");
        } else {
            add_text(&out, &model);
        }
        status = qd_print_rest(&out);
    }
    qd_model_free(&model);
    return status;
}

const qd_command qd_command_inspect = {
    .name = "inspect",
    .operands = {"PATH"},
    .summary = "list a checkpoint's tensors; reads metadata only",
    .example = "qdist inspect model.qd --json",
    .option_groups = QD_SOURCE_OPTIONS,
    .run = run,
};
