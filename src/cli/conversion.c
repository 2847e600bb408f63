/* Runs a conversion as the arguments ask, and reports on its outcome. */
#include "command.h"

#include "blas.h"
#include "isa.h"
#include "json_text.h"
#include "print.h"
#include "report.h"
#include "report_file.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const qd_format *qd_requested_format(const qd_arguments *arguments, const char *output) {
    return arguments->format ? arguments->format : qd_format_for_suffix(output);
}

/* OWNER/NAME or a URL, where not even the part before the slash exists. */
static bool looks_like_hub_name(const char *path) {
    const char *slash = strchr(path, '/');
    if (!slash || !isalnum((unsigned char)*path) || !slash[1]) return false;
    char first[NAME_MAX + 1];
    snprintf(first, sizeof first, "%.*s", (int)(slash - path), path);
    return (strstr(path, "://") || !strchr(slash + 1, '/')) && access(first, F_OK) != 0 && errno == ENOENT;
}

qd_status qd_open_source(const qd_arguments *arguments, const char *path, qd_model *model) {
    qd_status status = qd_source_open(path, model);
    if (status == QD_FAILED && looks_like_hub_name(path))
        return qd_fail("%s. qdist reads only local files, so download a model from the hub first",
                       qd_message());
    QD_TRY(status);
    return qd_source_interpret(model, &arguments->source);
}

static void add_globs(qd_text *out, const char *key, const qd_globs *globs) {
    qd_text_format(out, ",\"%s\":[", key);
    for (size_t i = 0; i < globs->count; i++) {
        if (i) qd_text_add(out, ",");
        qd_json_add_string(out, globs->items[i]);
    }
    qd_text_add(out, "]");
}

/* The inputs' paths would make an archive's bytes depend on where they lie. */
static void add_weights(qd_text *out, const qd_average *average) {
    for (size_t i = 0; i < average->n_paths; i++)
        qd_text_format(out, "%s%.17g", i ? "," : ",\"weights\":[",
                       average->weights ? average->weights[i] : 1);
    if (average->n_paths) qd_text_add(out, "]");
}

static void add_recipe(qd_text *out, const qd_recipe *recipe, const qd_average *average) {
    qd_text_add(out, "{\"scheme\":");
    qd_json_add_string(out, recipe->preset   ? recipe->preset->name
                            : recipe->scheme ? recipe->scheme_text
                                             : qd_scheme_none.name);
    if (recipe->is_pure) qd_text_add(out, ",\"pure\":true");
    if (qd_gives_types(&recipe->format_options)) qd_text_add(out, ",\"types_from\":true");
    if (recipe->imatrix) qd_text_add(out, ",\"imatrix\":true");
    qd_json_add_member(out, "activations", recipe->format_options.activations);
    if (recipe->format_options.is_for_vllm) qd_json_add_member(out, "runtime", "vllm");
    if (recipe->float_scheme) qd_json_add_member(out, "dtype", qd_spec_text(recipe->float_scheme).text);
    if (recipe->has_max_error) qd_text_format(out, ",\"max_error\":%.12g", recipe->max_error);
    qd_text_add(out, ",\"rules\":[");
    for (size_t i = 0; i < recipe->rules.count; i++) {
        qd_text_add(out, i ? ",{\"glob\":" : "{\"glob\":");
        qd_json_add_string(out, recipe->rules.items[i].glob);
        qd_json_add_member(out, "scheme", recipe->rules.items[i].scheme_text);
        qd_text_add(out, "}");
    }
    qd_text_add(out, "]");
    add_globs(out, "include", &recipe->includes);
    add_globs(out, "exclude", &recipe->excludes);
    if (recipe->renames.count) add_globs(out, "rename", &recipe->renames);
    add_weights(out, average);
    qd_text_add(out, "}");
}

/* getrusage would also count what the launcher held before it started this program. */
uint64_t qd_peak_memory_bytes(void) {
    FILE *status = fopen("/proc/self/status", "re");
    uint64_t kibibytes = 0;
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (qd_starts_with(line, "VmHWM:")) kibibytes = strtoull(line + 6, NULL, 10);
    if (status) fclose(status);
    return kibibytes * 1024;
}

typedef struct {
    const qd_job *job;
    const qd_conversion *conversion;
    const qd_text *more_members, *more_lines;
    uint64_t peak_bytes;
    double seconds;
} outcome;

static void add_more(qd_text *out, const qd_text *more) {
    if (more && more->length) qd_text_add(out, more->data);
    out->failed |= more && more->failed;
}

static uint64_t count_buffer_bytes(const qd_job *job) {
    return job->plan.buffer_bytes + qd_plan_overlap_bytes(&job->plan, job->memory_bytes);
}

static void add_members(qd_text *out, outcome o) {
    const qd_plan *plan = &o.job->plan;
    qd_text_add(out, ",\"input\":");
    if (o.job->source.path)
        qd_json_add_string(out, o.job->source.path);
    else
        qd_text_add(out, "null");
    const qd_average *average = &o.conversion->average;
    if (average->n_paths)
        add_globs(out, "inputs",
                  &(qd_globs){.items = (const char **)average->paths, .count = average->n_paths});
    qd_json_add_member(out, "output", o.conversion->output);
    if (plan->undecided.count) qd_text_add(out, ",\"is_upper_bound\":true");
    qd_text_format(out, ",\"slices\":%" PRIu64 ",\"resumed_slices\":%" PRIu64 ",\"was_complete\":%s",
                   o.job->pass.n_slices, o.job->pass.n_earlier,
                   o.job->output_mode == QD_VERIFY_ONLY ? "true" : "false");
    add_more(out, o.more_members);
    qd_json_add_member(out, "blas", qd_blas_kernels());
    qd_text_format(out,
                   ",\"input_bytes\":%" PRIu64 ",\"output_bytes\":%" PRIu64 ",\"memory_bytes\":%" PRIu64
                   ",\"peak_memory_bytes\":%" PRIu64
                   ",\"ranks\":%d,\"isa\":\"%s\",\"seconds\":%.3f,\"dry_run\":%s",
                   plan->input_bytes, o.job->output_bytes, count_buffer_bytes(o.job), o.peak_bytes,
                   o.job->world->size, qd_isa_name(), o.seconds, o.conversion->is_dry_run ? "true" : "false");
}

static void add_json(qd_text *out, outcome o) {
    qd_report_json(out, &o.job->plan.target);
    add_members(out, o);
    qd_text_add(out, "}\n");
}

static qd_status write_report(const char *path, outcome o) {
    qd_text members = {0};
    if (path) add_members(&members, o);
    qd_status status = qd_write_report(o.job, path, &o.job->plan.target, &members);
    qd_text_free(&members);
    return status;
}

/* The tensors, and the side files that the output can hold. */
static uint64_t count_source_bytes(const qd_job *job) {
    bool holds_side_files = qd_format_named(job->plan.target.format)->holds_side_files;
    uint64_t n_bytes = job->plan.input_bytes;
    for (size_t i = 0; i < job->source.files.count; i++) {
        const qd_side_file *file = &job->source.files.items[i];
        if (holds_side_files || qd_is_form_file(file)) n_bytes += file->size_bytes;
    }
    return n_bytes;
}

static void add_text(qd_text *out, outcome o, bool is_verbose) {
    const qd_plan *plan = &o.job->plan;
    bool is_dry_run = o.conversion->is_dry_run;
    if (is_verbose && !is_dry_run) qd_report_tensors(out, &plan->target);
    qd_text_add(out, is_dry_run                             ? "Would write "
                     : o.job->output_mode == QD_VERIFY_ONLY ? "Already complete: "
                                                            : "Wrote ");
    qd_text_add_printable(out, o.conversion->output);
    qd_text_format(out, " (%s): %s%s", plan->target.format, plan->undecided.count ? "at most " : "",
                   qd_size_figure(o.job->output_bytes).text);
    if (is_dry_run) qd_text_format(out, " (%" PRIu64 " bytes)", o.job->output_bytes);
    uint64_t source_bytes = count_source_bytes(o.job);
    if (o.job->source.path && plan->input_bytes)
        qd_text_format(out, " from %s, %.1f%%", qd_size_figure(source_bytes).text,
                       100.0 * (double)o.job->output_bytes / (double)source_bytes);
    qd_text_add(out, "\n");
    qd_report_summary(out, &plan->target);
    add_more(out, o.more_lines);
    if (is_dry_run) {
        qd_text_format(out,
                       "Memory per rank: %s of buffers, on top of at most %s for MPI, HDF5 and metadata\n",
                       qd_size_figure(count_buffer_bytes(o.job)).text, qd_size_figure(o.peak_bytes).text);
        qd_text_add(out, is_verbose ? "\n"
                                    : "Add -v to list every tensor, or drop --dry-run to write the output\n");
        if (is_verbose) qd_report_tensors(out, &plan->target);
        return;
    }
    if (o.job->pass.n_earlier)
        qd_text_format(out, "Resumed with %" PRIu64 " of %" PRIu64 " slices done\n", o.job->pass.n_earlier,
                       o.job->pass.n_slices);
    qd_text_format(out, "Took %.2f s on ", o.seconds);
    qd_report_count(out, (uint64_t)o.job->world->size, "rank");
    qd_text_format(out, " (%s): %s/s, in at most %s per rank\n", qd_isa_name(),
                   qd_size_figure((uint64_t)((double)plan->input_bytes / o.seconds)).text,
                   qd_size_figure(o.peak_bytes).text);
}

static qd_status report(const qd_arguments *arguments, const qd_job *job, const qd_conversion *conversion) {
    outcome o = {.job = job,
                 .conversion = conversion,
                 .more_members = arguments->more_members,
                 .more_lines = arguments->more_lines,
                 .peak_bytes = qd_largest(job->world, qd_peak_memory_bytes()),
                 .seconds = qd_now_seconds() - arguments->start_seconds};
    if (!conversion->is_dry_run && write_report(arguments->report, o) != QD_OK)
        return qd_fail("%s. The output itself is complete", qd_message());
    if (job->world->rank != 0) return QD_OK;
    /* A dry run is asked for the size, so that comes first. */
    if (!arguments->is_quiet && !conversion->is_dry_run) qd_print_notes(&job->plan.target);
    qd_text out = {0};
    if (arguments->wants_json)
        add_json(&out, o);
    else if (!arguments->is_quiet)
        add_text(&out, o, arguments->is_verbose);
    qd_status status = qd_print_rest(&out);
    if (!arguments->is_quiet && conversion->is_dry_run) qd_print_notes(&job->plan.target);
    if (status == QD_OK || conversion->is_dry_run) return status;
    return qd_fail("%s. The output itself is complete", qd_message());
}

qd_status qd_run_conversion(const qd_arguments *arguments, const qd_world *world, qd_conversion conversion) {
    QD_TRY(qd_check_report(world, arguments->report));
    qd_text recipe_json = {0};
    add_recipe(&recipe_json, &arguments->recipe, &conversion.average);
    conversion.pair = qd_pair_with_sink;
    conversion.options = arguments->source;
    /* Loaders fuse modules, so a folder cannot mix a base's codes with merged floats as a file of blocks can.
     */
    qd_recipe recipe = arguments->recipe;
    recipe.decodes |= arguments->source.adapters.count && conversion.format == qd_format_named("hf");
    qd_recipe_settle_preset(&recipe, conversion.format && qd_runtime_of(conversion.format)->presets);
    conversion.recipe = &recipe;
    conversion.recipe_json = recipe_json.data;
    conversion.shard_bytes = arguments->shard_bytes;
    conversion.parallel = arguments->parallel;
    conversion.force = arguments->force;
    conversion.resumes = arguments->resumes;
    conversion.is_dry_run = arguments->is_dry_run;
    conversion.warn = arguments->is_quiet || arguments->is_silent ? NULL : qd_print_note;
    qd_meter meter;
    qd_job job = {.world = world,
                  .memory_bytes = arguments->memory_bytes,
                  .progress = qd_meter_start(&meter, arguments),
                  .hints = &arguments->hints,
                  .command_stamp = arguments->stamp};
    qd_status status = qd_agree(world, qd_text_status(&recipe_json));
    if (status == QD_OK) status = qd_job_convert(&job, &conversion);
    qd_meter_stop(&meter);
    if (status == QD_OK && !arguments->is_silent) status = report(arguments, &job, &conversion);
    qd_job_free(&job);
    qd_text_free(&recipe_json);
    return status;
}
