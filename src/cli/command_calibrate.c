#include "arithmetic.h"
#include "calibrating.h"
#include "imatrix_write.h"
#include "json_text.h"
#include "report.h"
#include "stop.h"

#include <inttypes.h>
#include <stdlib.h>

qd_status qd_calibrate(const qd_arguments *arguments, const qd_world *world, const char *text,
                       const char *output, qd_calibration_result *result) {
    qd_text_request request =
        qd_request_text(arguments, text, arguments->forward.makes_hessians ? QD_USUAL_TOKENS : 0);
    qd_meter meter;
    qd_job job = qd_forward_job(arguments, world, &meter);
    qd_status status =
        qd_job_calibrate(&job,
                         &(qd_calibration){.inputs = qd_inputs_for(&request),
                                           .model = arguments->operands[0],
                                           .output = output,
                                           .text_name = basename(text),
                                           .makes_hessians = arguments->forward.makes_hessians,
                                           .makes_sensitivities = arguments->forward.makes_sensitivities,
                                           .force = arguments->force,
                                           .resumes = arguments->resumes,
                                           .is_dry_run = arguments->is_dry_run,
                                           .lay_out = qd_lay_out_imatrix,
                                           .read_fingerprint = qd_read_imatrix_fingerprint},
                         result);
    qd_meter_stop(&meter);
    return status;
}

/* NULL past the last layer, and for a model without experts or a job that ran none. */
static const uint64_t *next_routed_layer(const qd_calibration_result *result, uint32_t *layer) {
    for (; result->expert_tokens && *layer + 2 < result->figures.n_stages; ++*layer) {
        const uint64_t *counts = result->expert_tokens + *layer * result->n_experts;
        for (uint64_t i = 0; i < result->n_experts; i++)
            if (counts[i]) return counts;
    }
    return NULL;
}

static double share_of(const qd_calibration_result *result, uint64_t n_tokens) {
    return (double)n_tokens / (double)(result->figures.length * result->figures.n_sequences);
}

void qd_add_expert_shares(qd_text *out, const qd_calibration_result *result, bool is_verbose) {
    const uint64_t *counts;
    for (uint32_t layer = 0; (counts = next_routed_layer(result, &layer)); layer++) {
        uint64_t least = UINT64_MAX, most = 0, n_unseen = 0;
        for (uint64_t i = 0; i < result->n_experts; i++) {
            least = qd_min(least, counts[i]);
            most = qd_max(most, counts[i]);
            n_unseen += counts[i] == 0;
        }
        qd_text_format(out, "Layer %" PRIu32 ": each expert took %.1f%% to %.1f%% of the tokens", layer,
                       100 * share_of(result, least), 100 * share_of(result, most));
        if (n_unseen) qd_text_format(out, "; the %" PRIu64 " that took none were given a sample", n_unseen);
        for (uint64_t i = 0; is_verbose && i < result->n_experts; i++)
            qd_text_format(out, "%s%4" PRIu64 ": %5.1f%%", i % 8 ? "" : "\n", i,
                           100 * share_of(result, counts[i]));
        qd_text_add(out, "\n");
    }
}

void qd_add_calibration_json(qd_text *out, const qd_calibration_result *result, bool is_dry_run) {
    const uint64_t *counts;
    qd_add_figures_json(out, &result->figures, is_dry_run);
    qd_text_format(out, ",\"output_bytes\":%" PRIu64 ",\"was_complete\":%s,\"experts\":[",
                   result->output_bytes, result->was_complete ? "true" : "false");
    for (uint32_t layer = 0, n_shown = 0; (counts = next_routed_layer(result, &layer)); layer++) {
        qd_text_format(out, "%s{\"layer\":%" PRIu32 ",\"shares\":[", n_shown++ ? ",\n" : "\n", layer);
        for (uint64_t i = 0; i < result->n_experts; i++)
            qd_text_format(out, "%s%.6g", i ? "," : "", share_of(result, counts[i]));
        qd_text_add(out, "]}");
    }
    qd_text_add(out, "]");
}

static void add_text(qd_text *out, const qd_arguments *arguments, const qd_world *world,
                     const qd_calibration_result *result) {
    qd_add_expert_shares(out, result, arguments->is_verbose);
    qd_text_add(out, arguments->is_dry_run  ? "Would write "
                     : result->was_complete ? "Already complete: "
                                            : "Wrote ");
    qd_text_add_printable(out, arguments->output);
    qd_text_format(out, " (imatrix): %s\n", qd_size_figure(result->output_bytes).text);
    if (arguments->is_dry_run)
        qd_add_projection(out, &result->figures, world);
    else if (!result->was_complete)
        qd_add_effort(out, &result->figures, world, qd_now_seconds() - arguments->start_seconds);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    if (!arguments->forward.text || !arguments->output)
        return qd_fail_usage(
            "%s is missing; for example: qdist calibrate model/ --text text.txt --output imatrix.gguf",
            arguments->output ? "--text" : "--output");
    /* llama.cpp tells an imatrix's form by its content, but its users go by the suffix. */
    if (qd_has_suffix(arguments->output, ".dat"))
        return qd_fail_usage("%s: qdist writes an imatrix in GGUF's form; end the name in .gguf",
                             arguments->output);
    qd_calibration_result result = {0};
    qd_status status = qd_calibrate(arguments, world, arguments->forward.text, arguments->output, &result);
    uint64_t peak_bytes = qd_largest(world, qd_peak_memory_bytes());
    qd_text out = {0};
    if (status == QD_OK && world->rank == 0 && arguments->wants_json) {
        qd_text_format(&out,
                       "{\"ranks\":%d,\"seconds\":%.3f,\"peak_memory_bytes\":%" PRIu64 ",\"dry_run\":%s",
                       world->size, qd_now_seconds() - arguments->start_seconds, peak_bytes,
                       arguments->is_dry_run ? "true" : "false");
        qd_json_add_member(&out, "input", arguments->operands[0]);
        qd_json_add_member(&out, "output", arguments->output);
        qd_add_calibration_json(&out, &result, arguments->is_dry_run);
        qd_text_add(&out, "}\n");
    } else if (status == QD_OK && world->rank == 0 && !arguments->is_quiet) {
        add_text(&out, arguments, world, &result);
    }
    free(result.expert_tokens);
    return status == QD_OK ? qd_print_rest(&out) : status;
}

static const qd_cli_option options[] = {
    {.name = "--output",
     .short_name = "-o",
     .value_name = "FILE",
     .help = "the imatrix, a .gguf file",
     QD_FIELD(output)},
    {.name = "--hessians",
     .help = "add what --imatrix needs to compensate errors, as --calibrate does",
     QD_FIELD(forward.makes_hessians)},
    {.name = "--sensitivities",
     .help = "add how much each matrix matters, for --size",
     QD_FIELD(forward.makes_sensitivities)},
    {0},
};

const qd_command qd_command_calibrate = {
    .name = "calibrate",
    .operands = {"MODEL"},
    .summary = "measure an importance matrix on a text",
    .example = "mpirun -n 64 qdist calibrate model/ --text text.txt --output imatrix.gguf",
    .option_groups = QD_SOURCE_OPTIONS | QD_TEXT_OPTIONS | QD_RUN_OPTIONS | QD_JOB_OPTIONS,
    .own_options = options,
    .uses_mpi = true,
    .run = run,
};
