/* A conversion that a text or a budget guides is several jobs in a row:
 *
 *  1. A dry run of them all, so that whatever can be refused is refused before hours of work.
 *  2. With --calibrate, a calibration into a work folder. From then on it is an --imatrix with Hessians.
 *  3. With --size or --bits, the choice of types. If there is a text, our choice and the nearest standard mix are
 *     both written, without compensation, and evaluated on some of it.
 *  4. The conversion itself, as with --types-from.
 *
 * Each job resumes by itself, and the work folder lasts until the output is complete. */
#include "arithmetic.h"
#include "calibrating.h"
#include "catalog.h"
#include "checksum.h"
#include "evaluation.h"
#include "file.h"
#include "json_text.h"
#include "report_file.h"
#include "size_choice.h"
#include "stop.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Paired on the same tokens, so few tell the two apart. */
enum { CHECK_LENGTH = 256, CHECK_TOKENS = 1024 };

typedef struct {
    qd_arguments arguments; /* as the last job gets them */
    const qd_world *world;
    qd_conversion conversion;
    qd_output *work; /* on rank 0 */
    qd_text folder, members, lines;
    qd_calibration_result calibration;
    qd_size_choice choice;
    size_t winner;
    double divergences[QD_N_SIZE_CANDIDATES]; /* NaN unless they were measured */
    qd_arena arena;
} guide;

static bool has_budget(const qd_arguments *arguments) {
    return arguments->forward.size_bytes || arguments->forward.bits > 0;
}

static qd_status check_options(const qd_arguments *a, const qd_format *format) {
    const qd_recipe *recipe = &a->recipe;
    if (a->forward.calibration_text && recipe->imatrix)
        return qd_fail_usage("--calibrate makes its own imatrix; drop it or --imatrix");
    if (a->forward.text && !has_budget(a))
        return qd_fail_usage("--text is what --size checks its choice on; to calibrate on it, write --calibrate");
    if ((a->forward.length || a->forward.n_tokens) && !a->forward.calibration_text && !a->forward.text)
        return qd_fail_usage("--context and --tokens cut a text; add --calibrate FILE, or drop them");
    if (!has_budget(a))
        return a->forward.saved_types ? qd_fail_usage("--save-types keeps what --size or --bits chooses; add one") : QD_OK;
    if (a->forward.size_bytes && a->forward.bits > 0) return qd_fail_usage("--size and --bits both set the budget; drop one");
    if (!qd_runtime_of(format)->presets)
        return qd_fail_usage("--size and --bits choose among GGUF's types; write a .gguf file, or drop them");
    if (recipe->scheme || recipe->has_max_error || recipe->format_options.types_from)
        return qd_fail_usage("--size and --bits choose the types, as --scheme, --max-error and --types-from do; "
                             "keep one of them, and fix single tensors with --rule");
    if (!a->forward.calibration_text && !recipe->imatrix)
        return qd_fail_usage("--size and --bits must know which tensors matter; add --calibrate TEXT or --imatrix FILE");
    return QD_OK;
}

static qd_status path_in_work(guide *g, const char *name, const char **path) {
    *path = qd_arena_format(&g->arena, "%s/%s", g->folder.data, name);
    return qd_agree(g->world, *path ? QD_OK : qd_fail_memory());
}

/* Nothing ever gets this name, but the work folder is named after it. */
static qd_status name_work(guide *g, const char **path) {
    const char *output = g->conversion.output;
    size_t length = strlen(output);
    while (length > 1 && output[length - 1] == '/') length--;
    *path = qd_arena_format(&g->arena, "%.*s.calibration", (int)length, output);
    return qd_agree(g->world, *path ? QD_OK : qd_fail_memory());
}

static qd_status claim_work(guide *g, const char *path) {
    static const qd_model no_input = {0};
    const char *folder;
    QD_TRY(qd_output_open(&g->work, (qd_output_request){.path = path, .force = true, .keeps_work = true, .input = &no_input}));
    QD_TRY(qd_output_scratch(g->work, &folder));
    qd_text_add(&g->folder, folder);
    return QD_OK;
}

static qd_status open_work(guide *g) {
    if (g->folder.length) return QD_OK;
    const char *path;
    QD_TRY(name_work(g, &path));
    QD_TRY(qd_agree(g->world, g->world->rank == 0 ? claim_work(g, path) : QD_OK));
    return qd_broadcast(g->world, &g->folder);
}

static qd_status calibrate(guide *g, bool is_dry_run) {
    qd_arguments arguments = g->arguments;
    const char *path;
    arguments.forward.makes_hessians = arguments.resumes = true;
    arguments.forward.makes_sensitivities = has_budget(&arguments);
    arguments.is_quiet |= is_dry_run && !arguments.is_dry_run;
    arguments.is_dry_run = is_dry_run;
    if (!is_dry_run) QD_TRY(open_work(g));
    QD_TRY(is_dry_run ? name_work(g, &path) : path_in_work(g, "imatrix.gguf", &path));
    free(g->calibration.expert_tokens);
    g->calibration = (qd_calibration_result){0};
    QD_TRY(qd_calibrate(&arguments, g->world, arguments.forward.calibration_text, path, &g->calibration));
    g->arguments.recipe.imatrix = is_dry_run ? NULL : path;
    g->arguments.recipe.awaits_imatrix = is_dry_run;
    return QD_OK;
}

static qd_status choose_types(guide *g) {
    qd_size_choice_free(&g->choice);
    qd_conversion conversion = g->conversion;
    conversion.options = g->arguments.source;
    conversion.recipe = &g->arguments.recipe;
    conversion.shard_bytes = g->arguments.shard_bytes;
    conversion.force = g->arguments.force;
    conversion.resumes = g->arguments.resumes;
    qd_budget budget = {.n_bytes = g->arguments.forward.size_bytes, .bits = g->arguments.forward.bits};
    QD_TRY(qd_agree(g->world, g->world->rank == 0 ? qd_choose_for_size(&conversion, g->arguments.memory_bytes, budget, &g->choice) : QD_OK));
    const qd_size_candidate *candidates = g->choice.candidates;
    g->winner = g->choice.n_candidates > 1 && candidates[1].cost < candidates[0].cost;
    return QD_OK;
}

static qd_status convert_silently(guide *g, qd_arguments arguments, const char *output) {
    qd_conversion conversion = g->conversion;
    conversion.output = output;
    arguments.is_silent = true;
    arguments.report = NULL;
    return qd_run_conversion(&arguments, g->world, conversion);
}

static qd_status note_divergences(void *context, const qd_evaluation_result *result, qd_output *output,
                                  qd_output_file *file) {
    guide *g = context;
    for (size_t i = 0; i < QD_N_SIZE_CANDIDATES; i++) g->divergences[i] = result->qualities[1 + i].divergence.mean;
    QD_TRY(qd_output_write(file, g->divergences, sizeof g->divergences, 0));
    QD_TRY(qd_output_seal(file, sizeof g->divergences));
    return qd_output_commit(output);
}

/* The verdict is a file named for all that decides it. */
static const char *verdict_path(guide *g) {
    uint64_t mark = g->calibration.fingerprint + g->choice.importance_checksum;
    for (size_t i = 0; i < g->choice.n_candidates; i++)
        mark = qd_scramble(mark) + qd_checksum_of(g->choice.candidates[i].types.data, g->choice.candidates[i].types.length);
    return qd_arena_format(&g->arena, "%s/verdict-%016" PRIx64, g->folder.data, mark);
}

static qd_status open_verdict(void *context, qd_privacy privacy, qd_output **output) {
    static const qd_model no_input = {0};
    const char *path = verdict_path(context);
    QD_NEED(path);
    return qd_output_open(output, (qd_output_request){.path = path, .keeps_work = true, .input = &no_input, .privacy = privacy});
}

static qd_status read_verdict(guide *g, bool *is_found) {
    const char *path = verdict_path(g);
    mode_t mode;
    int fd;
    QD_NEED(path);
    QD_TRY(qd_examine(path, &mode));
    *is_found = mode != 0;
    if (!*is_found) return QD_OK;
    QD_TRY(qd_open_input(path, &fd, &(uint64_t){0}));
    qd_status status = qd_read_at(fd, g->divergences, sizeof g->divergences, 0, path);
    close(fd);
    return status;
}

static qd_status evaluate_trials(guide *g, const char *const *trials, bool is_dry_run) {
    const qd_arguments *a = &g->arguments;
    qd_text_request request = qd_request_text(a, a->forward.text ? a->forward.text : a->forward.calibration_text, 0);
    if (!a->forward.text || !a->forward.n_tokens) request.n_tokens = CHECK_TOKENS;
    request.length = qd_min(a->forward.length, CHECK_LENGTH);
    request.usual_length = CHECK_LENGTH;
    request.mentions_cut = false;
    qd_meter meter;
    qd_job job = qd_forward_job(a, g->world, &meter);
    qd_status status = qd_job_evaluate(&job, &(qd_evaluation){.inputs = qd_inputs_for(&request),
                                                              .reference = a->operands[0],
                                                              .candidates = trials,
                                                              .n_candidates = is_dry_run ? 0 : QD_N_SIZE_CANDIDATES,
                                                              .scores_all_tokens = true,
                                                              .force = true,
                                                              .is_dry_run = is_dry_run,
                                                              .open_output = open_verdict,
                                                              .present = is_dry_run ? NULL : note_divergences,
                                                              .context = g});
    qd_meter_stop(&meter);
    return status;
}

static qd_status check_choice(guide *g) {
    bool is_root = g->world->rank == 0, is_known = false;
    const char *trials[QD_N_SIZE_CANDIDATES];
    QD_TRY(open_work(g));
    QD_TRY(qd_agree(g->world, is_root ? read_verdict(g, &is_known) : QD_OK));
    is_known = qd_largest(g->world, is_known);
    for (size_t i = 0; i < QD_N_SIZE_CANDIDATES; i++) {
        qd_arguments arguments = g->arguments;
        arguments.recipe.format_options.types = &g->choice.candidates[i].types;
        arguments.recipe.ignores_hessians = arguments.force = arguments.resumes = true;
        arguments.shard_bytes = 0;
        QD_TRY(path_in_work(g, i ? "mix.gguf" : "chosen.gguf", &trials[i]));
        if (!is_known) QD_TRY(convert_silently(g, arguments, trials[i]));
    }
    if (!is_known) QD_TRY(evaluate_trials(g, trials, false));
    for (size_t i = 0; is_root && i < QD_N_SIZE_CANDIDATES; i++) unlink(trials[i]);
    g->winner = g->divergences[1] < g->divergences[0];
    return QD_OK;
}

/* It follows from the same command, so a resumed job replaces it. */
static qd_status save_types(guide *g, bool is_dry_run) {
    static const qd_model no_input = {0};
    const qd_text *types = &g->choice.candidates[g->winner].types;
    const char *path = g->arguments.forward.saved_types;
    bool is_types = false;
    QD_TRY(qd_is_types_file(path, &is_types));
    qd_output *output = NULL;
    qd_output_file *file;
    qd_status status = qd_output_open(&output, (qd_output_request){.path = path, .force = is_types, .is_dry_run = is_dry_run, .input = &no_input});
    if (status != QD_OK && !is_types && access(path, F_OK) == 0)
        qd_set_message("%s: it exists and is no list of types; give --save-types another name", path);
    if (status == QD_OK && !is_dry_run) status = qd_output_begin(output, QD_CREATE);
    if (status == QD_OK && !is_dry_run) status = qd_output_create(output, NULL, QD_STORE_FILE, &file);
    if (status == QD_OK && !is_dry_run) status = qd_output_write(file, types->data, types->length, 0);
    if (status == QD_OK && !is_dry_run) status = qd_output_seal(file, types->length);
    if (status == QD_OK && !is_dry_run) status = qd_output_commit(output);
    qd_output_close(output);
    return status;
}

static qd_status settle_types(guide *g, bool is_dry_run) {
    bool has_text = g->arguments.forward.text || g->arguments.forward.calibration_text;
    g->arguments.recipe.format_options.types = NULL;
    QD_TRY(choose_types(g));
    if (is_dry_run && g->arguments.forward.text) QD_TRY(evaluate_trials(g, NULL, true));
    if (!is_dry_run && has_text && qd_largest(g->world, g->choice.n_candidates) > 1) QD_TRY(check_choice(g));
    g->arguments.recipe.format_options.types = &g->choice.candidates[g->winner].types;
    g->conversion.most_bytes = g->arguments.forward.size_bytes;
    bool saves = g->world->rank == 0 && g->arguments.forward.saved_types;
    return qd_agree(g->world, saves ? save_types(g, is_dry_run) : QD_OK);
}

static void describe_choice(guide *g) {
    const qd_size_choice *choice = &g->choice;
    const char *mix = choice->nearest_mix;
    qd_text_format(&g->members, ",\"size_choice\":{\"kept_mix\":%s", g->winner ? "true" : "false");
    qd_json_add_member(&g->members, "nearest_mix", mix);
    if (!isnan(g->divergences[0])) {
        qd_text_format(&g->members, ",\"kl_divergence\":%.9g,\"mix_kl_divergence\":%.9g", g->divergences[0], g->divergences[1]);
        qd_text_format(&g->lines, "Before compensation, qdist's choice of types had a KL divergence of %.3g, and %s filled to the same size %.3g, so %s was kept\n",
                       g->divergences[0], mix, g->divergences[1], g->winner ? "the mix" : "the choice");
    } else if (choice->n_candidates > 1 && !g->arguments.is_dry_run) {
        qd_text_format(&g->lines, "By the imatrix's estimate, %s filled to the same size is %s qdist's choice of types; --text would measure both\n",
                       mix, g->winner ? "better than" : "no better than");
    }
    qd_text_add(&g->members, "}");
    if (choice->is_underfilled) qd_text_add(&g->lines, "No choice of types comes within 1% of the budget, so the file is smaller\n");
}

static void describe(guide *g) {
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
    if (has_budget(arguments)) describe_choice(g);
    g->arguments.more_members = &g->members;
    g->arguments.more_lines = &g->lines;
}

static qd_status run(guide *g) {
    qd_arguments *arguments = &g->arguments;
    for (int is_dry_run = true; is_dry_run >= arguments->is_dry_run; is_dry_run--) {
        if (arguments->forward.calibration_text) QD_TRY(calibrate(g, is_dry_run));
        if (has_budget(arguments)) QD_TRY(settle_types(g, is_dry_run));
        qd_arguments rehearsal = *arguments;
        rehearsal.is_dry_run = true;
        if (is_dry_run && !arguments->is_dry_run) QD_TRY(convert_silently(g, rehearsal, g->conversion.output));
    }
    describe(g);
    return qd_run_conversion(arguments, g->world, g->conversion);
}

/* The jobs' own messages name folders inside it. */
static void settle_work(guide *g, qd_status status) {
    bool keeps = status != QD_OK && qd_output_has_scratch(g->work);
    qd_output_keep(g->work, keeps);
    if (keeps && !strstr(qd_message(), qd_output_staging(g->work)))
        qd_set_message("%s. The calibration is kept for the next run in %s", qd_message(), qd_output_staging(g->work));
    qd_output_close(g->work);
}

qd_status qd_run_guided_conversion(const qd_arguments *arguments, const qd_world *world, qd_conversion conversion) {
    QD_TRY(check_options(arguments, conversion.format));
    if (!arguments->forward.calibration_text && !has_budget(arguments))
        return qd_run_conversion(arguments, world, conversion);
    QD_TRY(qd_check_report(world, arguments->report));
    guide g = {.arguments = *arguments, .world = world, .conversion = conversion, .divergences = {NAN, NAN}};
    qd_status status = run(&g);
    if (g.work) settle_work(&g, status);
    free(g.calibration.expert_tokens);
    qd_size_choice_free(&g.choice);
    qd_text_free(&g.folder);
    qd_text_free(&g.members);
    qd_text_free(&g.lines);
    qd_arena_free(&g.arena);
    return status;
}
