/* A conversion that a text or a budget guides is several jobs in a row:
 *
 *  1. A dry run of them all, so that whatever can be refused is refused before hours of work.
 *  2. With --calibrate, a calibration into a work folder. From then on it is an --imatrix with Hessians.
 *  3. With --size or --bits, the choice of types (guided_types.c).
 *  4. The conversion itself, as with --types-from.
 *
 * Each job resumes by itself, and the work folder lasts until the output is complete. */
#include "calibrating.h"
#include "distinct_paths.h"
#include "guide.h"
#include "report_file.h"

#include <math.h>
#include <stdlib.h>

static bool has_budget(const qd_arguments *arguments) {
    return arguments->forward.size_bytes || arguments->forward.bits > 0;
}

static qd_status check_budget_options(const qd_arguments *a, const qd_format *format) {
    const qd_recipe *recipe = &a->recipe;
    if (a->forward.size_bytes && a->forward.bits > 0)
        return qd_fail_usage("--size and --bits both set the budget; drop one");
    if (!qd_runtime_of(format)->presets)
        return qd_fail_usage("--size and --bits choose among GGUF's types; write a .gguf file, or drop them");
    if (recipe->scheme || recipe->has_max_error || recipe->format_options.types_from)
        return qd_fail_usage(
            "--size and --bits choose the types, as --scheme, --max-error and --types-from do; "
            "keep one of them, and fix single tensors with --rule");
    if (!a->forward.calibration_text && !recipe->imatrix)
        return qd_fail_usage(
            "--size and --bits must know which tensors matter; add --calibrate TEXT or --imatrix FILE");
    return QD_OK;
}

static qd_status check_options(const qd_arguments *a, const qd_format *format) {
    if (a->forward.calibration_text && a->recipe.imatrix)
        return qd_fail_usage("--calibrate makes its own imatrix; drop it or --imatrix");
    if (a->forward.text && !has_budget(a))
        return qd_fail_usage(
            "--text is what --size checks its choice on; to calibrate on it, write --calibrate");
    if ((a->forward.length || a->forward.n_tokens) && !a->forward.calibration_text && !a->forward.text)
        return qd_fail_usage("--context and --tokens cut a text; add --calibrate FILE, or drop them");
    if (a->forward.saved_types && !has_budget(a))
        return qd_fail_usage("--save-types keeps what --size or --bits chooses; add one");
    return has_budget(a) ? check_budget_options(a, format) : QD_OK;
}

/* Nothing ever gets this name, but the work folder is named after it. */
static qd_status name_work(qd_guide *g, const char **path) {
    const char *output = g->conversion.output;
    size_t length = strlen(output);
    while (length > 1 && output[length - 1] == '/') length--;
    *path = qd_arena_format(&g->arena, "%.*s.calibration", (int)length, output);
    return qd_agree(g->world, *path ? QD_OK : qd_fail_memory());
}

static qd_status claim_work(qd_guide *g, const char *path) {
    static const qd_model no_input = {0};
    const char *folder;
    QD_TRY(qd_output_open(
        &g->work, (qd_output_request){.path = path, .force = true, .keeps_work = true, .input = &no_input}));
    qd_output_keep(g->work, qd_output_was_begun(g->work));
    QD_TRY(qd_output_scratch(g->work, &folder));
    qd_text_add(&g->folder, folder);
    return qd_text_status(&g->folder);
}

static qd_status open_work(qd_guide *g) {
    const char *path;
    QD_TRY(name_work(g, &path));
    QD_TRY(qd_agree(g->world, g->world->rank == 0 ? claim_work(g, path) : QD_OK));
    return qd_broadcast(g->world, &g->folder);
}

qd_status qd_path_in_work(qd_guide *g, const char *name, const char **path) {
    if (g->folder.length == 0) QD_TRY(open_work(g));
    *path = qd_arena_format(&g->arena, "%s/%s", g->folder.data, name);
    return qd_agree(g->world, *path ? QD_OK : qd_fail_memory());
}

static qd_status calibrate(qd_guide *g, bool is_dry_run) {
    qd_arguments arguments = g->arguments;
    const char *path;
    arguments.forward.makes_hessians = arguments.resumes = true;
    arguments.forward.makes_sensitivities = has_budget(&arguments);
    arguments.is_quiet |= is_dry_run && !arguments.is_dry_run;
    arguments.is_dry_run = is_dry_run;
    QD_TRY(is_dry_run ? name_work(g, &path) : qd_path_in_work(g, "imatrix.gguf", &path));
    free(g->calibration.expert_tokens);
    g->calibration = (qd_calibration_result){0};
    QD_TRY(qd_calibrate(&arguments, g->world, arguments.forward.calibration_text, path, &g->calibration));
    g->arguments.recipe.imatrix = is_dry_run ? NULL : path;
    g->arguments.recipe.awaits_imatrix = is_dry_run;
    return QD_OK;
}

qd_status qd_convert_silently(qd_guide *g, qd_arguments arguments, const char *output) {
    qd_conversion conversion = g->conversion;
    conversion.output = output;
    arguments.is_silent = true;
    arguments.report = NULL;
    return qd_run_conversion(&arguments, g->world, conversion);
}

static void describe(qd_guide *g) {
    const qd_arguments *arguments = &g->arguments;
    if (arguments->forward.calibration_text) {
        qd_text_add(&g->members, ",\"calibration\":{\"hessians\":true");
        qd_add_calibration_json(&g->members, &g->calibration, arguments->is_dry_run);
        qd_text_add(&g->members, "}");
        qd_add_expert_shares(&g->lines, &g->calibration, arguments->is_verbose);
    }
    if (arguments->forward.calibration_text && arguments->is_dry_run) {
        qd_add_projection(&g->lines, &g->calibration.figures, g->world);
        qd_text_format(&g->lines, "Its results take %s beside the output, until that is complete\n",
                       qd_size_figure(g->calibration.output_bytes).text);
    }
    if (has_budget(arguments)) qd_describe_types(g);
    g->arguments.more_members = &g->members;
    g->arguments.more_lines = &g->lines;
}

static qd_status prepare(qd_guide *g, bool is_dry_run) {
    if (g->arguments.forward.calibration_text) QD_TRY(calibrate(g, is_dry_run));
    return has_budget(&g->arguments) ? qd_settle_types(g, is_dry_run) : QD_OK;
}

static qd_status run(qd_guide *g) {
    QD_TRY(prepare(g, true));
    if (!g->arguments.is_dry_run) {
        qd_arguments rehearsal = g->arguments;
        rehearsal.is_dry_run = true;
        QD_TRY(qd_convert_silently(g, rehearsal, g->conversion.output));
        QD_TRY(prepare(g, false));
    }
    describe(g);
    return qd_run_conversion(&g->arguments, g->world, g->conversion);
}

/* A job's own message may say what it keeps inside the work folder. */
static void settle_work(qd_guide *g, qd_status status) {
    bool keeps = status != QD_OK && qd_output_has_scratch(g->work);
    qd_output_keep(g->work, keeps);
    bool is_told = strstr(qd_message(), "kept in") && strstr(qd_message(), qd_output_staging(g->work));
    if (keeps && !is_told)
        qd_set_message("%s. The earlier steps are kept for the next run in %s", qd_message(),
                       qd_output_staging(g->work));
}

qd_status qd_run_guided_conversion(const qd_arguments *arguments, const qd_world *world,
                                   qd_conversion conversion) {
    QD_TRY(check_options(arguments, conversion.format));
    QD_TRY(qd_check_distinct_paths(arguments, world, conversion.output));
    if (!arguments->forward.calibration_text && !has_budget(arguments))
        return qd_run_conversion(arguments, world, conversion);
    QD_TRY(qd_check_report(world, arguments->report));
    qd_guide g = {
        .arguments = *arguments, .world = world, .conversion = conversion, .divergences = {NAN, NAN}};
    qd_status status = run(&g);
    if (g.work && g.folder.length) settle_work(&g, status);
    qd_output_close(g.work);
    free(g.calibration.expert_tokens);
    qd_size_choice_free(&g.choice);
    qd_text_free(&g.folder);
    qd_text_free(&g.members);
    qd_text_free(&g.lines);
    qd_arena_free(&g.arena);
    return status;
}
