#include "command.h"

#include "gguf.h"
#include "json_text.h"
#include "print.h"
#include "report.h"
#include "report_file.h"

#include <inttypes.h>

static const char *first_original(const qd_arguments *arguments) {
    return arguments->against.count ? arguments->against.items[0] : NULL;
}

static void add_members(qd_text *out, const qd_arguments *arguments, const qd_plan *plan, qd_status status,
                        double seconds) {
    qd_text_format(out, ",\"ok\":%s,\"seconds\":%.3f", status == QD_OK ? "true" : "false", seconds);
    qd_json_add_member(out, "input", arguments->operands[0]);
    qd_json_add_member(out, "against", first_original(arguments));
    if (status != QD_OK) qd_json_add_member(out, "error", qd_message());
    if (!arguments->against.count) return;
    qd_text_add(out, ",\"lacking\":[");
    for (size_t i = 0; i < plan->lacking.count; i++) {
        if (i) qd_text_add(out, ",");
        qd_json_add_string(out, plan->lacking.items[i]);
    }
    qd_text_add(out, "]");
}

static void add_json(qd_text *out, const qd_job *job, qd_status status, const qd_text *members) {
    bool has_model = job->plan.tasks.count > 0 || status == QD_OK;
    if (has_model) qd_report_json(out, &job->source);
    out->failed |= members->failed;
    if (!members->failed) qd_text_format(out, "%c%s}\n", has_model ? ',' : '{', members->data + 1);
}

static void add_text(qd_text *out, const qd_arguments *arguments, const qd_job *job, qd_status status,
                     double seconds) {
    if (arguments->is_verbose) qd_report_tensors(out, &job->source);
    if (arguments->against.count || arguments->is_verbose) qd_report_summary(out, &job->source);
    if (status != QD_OK) return;
    qd_text_add_printable(out, job->source.path);
    qd_text_add(out, ": OK: ");
    qd_report_count(out, job->source.tensors.count, "tensor");
    qd_text_format(out, ", %s checked in %.2f s\n", qd_size_figure(job->plan.input_bytes).text, seconds);
}

/* A GGUF file is compared under its source's names, and is reported under its own, as by `convert`. */
static qd_status give_stored_names(qd_job *job) {
    if (!job->has_measured || !qd_is_from_gguf(&job->source) || job->source.format_version) return QD_OK;
    for (size_t i = 0; i < job->plan.tasks.count; i++) {
        const qd_task *task = &job->plan.tasks.items[i];
        const qd_tensor *original = task->target;
        if (task->action != QD_COMPARE || !original->alias) continue;
        const char *name = original->alias;
        if (qd_is_in_stack(original))
            QD_NEED(name = qd_arena_format(&job->source.arena, "%s[%" PRIu32 "]", name,
                                           original->identity.expert));
        job->source.tensors.items[task->source - job->source.tensors.items].name = name;
    }
    return QD_OK;
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    const qd_source_options *source = &arguments->source;
    if (!arguments->against.count &&
        (source->merges_ranks || source->fbtt_values.count || source->like || source->adapters.count))
        return qd_fail_usage("--like, --lora, --merge-ranks and --fbtt describe the source; add --against "
                             "SOURCE, or drop them");
    const qd_recipe *recipe = &arguments->recipe;
    if (!arguments->against.count &&
        (recipe->includes.count || recipe->excludes.count || recipe->renames.count))
        return qd_fail_usage("--include, --exclude and --rename say how it was made from a source; add "
                             "--against SOURCE, or drop them");
    qd_average average = {0};
    if (arguments->weights && arguments->against.count < 2)
        return qd_fail_usage("--weights are those of an average; give --against once for each of its inputs");
    if (arguments->against.count > 1)
        QD_TRY(qd_agree(
            world, qd_read_average(arguments, arguments->against.items, arguments->against.count, &average)));
    QD_TRY(qd_check_report(world, arguments->report));
    qd_meter meter;
    qd_job job = {.world = world,
                  .memory_bytes = arguments->memory_bytes,
                  .progress = qd_meter_start(&meter, arguments),
                  .hints = &arguments->hints};
    qd_status status = qd_job_verify(&job, &(qd_verification){.pair = qd_pair_with_original,
                                                              .copy = arguments->operands[0],
                                                              .original = first_original(arguments),
                                                              .average = average,
                                                              .options = &arguments->source,
                                                              .recipe = recipe});
    qd_meter_stop(&meter);
    if (give_stored_names(&job) != QD_OK) status = QD_FAILED;
    double seconds = qd_now_seconds() - arguments->start_seconds;
    qd_text out = {0}, members = {0};
    add_members(&members, arguments, &job.plan, status, seconds);
    if (world->rank == 0 && arguments->wants_json)
        add_json(&out, &job, status, &members);
    else if (job.has_measured && !arguments->is_quiet)
        add_text(&out, arguments, &job, status, seconds);
    qd_status printed = qd_print_rest(&out);
    qd_status reported =
        qd_write_report(&job, arguments->report, job.has_measured ? &job.source : NULL, &members);
    qd_text_free(&members);
    qd_job_free(&job);
    return status != QD_OK ? status : printed != QD_OK ? printed : reported;
}

const qd_command qd_command_verify = {
    .name = "verify",
    .operands = {"OUTPUT"},
    .summary = "check an archive, or any output --against its source",
    .example = "mpirun -n 64 qdist verify model.qd --against model/",
    .option_groups =
        QD_SOURCE_OPTIONS | QD_FILTER_OPTIONS | QD_VERIFY_OPTIONS | QD_REPORT_OPTIONS | QD_JOB_OPTIONS,
    .uses_mpi = true,
    .run = run,
};
