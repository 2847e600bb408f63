/* --size and --bits. If there is a text, qdist's choice of types and the nearest standard mix are both
 * written, without compensation, and evaluated on some of it. Their divergences are the *verdict*, which is
 * kept in the work folder. */
#include "guide.h"

#include "arithmetic.h"
#include "checksum.h"
#include "evaluation.h"
#include "file.h"
#include "forward_pass.h"
#include "json_text.h"
#include "types_file.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

/* Paired on the same tokens, so few tell the two apart. */
enum { CHECK_LENGTH = 256, CHECK_TOKENS = 1024 };

static bool has_text(const qd_guide *g) {
    return g->arguments.forward.text || g->arguments.forward.calibration_text;
}

static qd_status choose_types(qd_guide *g) {
    qd_size_choice_free(&g->choice);
    qd_conversion conversion = g->conversion;
    conversion.options = g->arguments.source;
    conversion.recipe = &g->arguments.recipe;
    conversion.shard_bytes = g->arguments.shard_bytes;
    conversion.force = g->arguments.force;
    conversion.resumes = g->arguments.resumes;
    qd_budget budget = {.n_bytes = g->arguments.forward.size_bytes, .bits = g->arguments.forward.bits};
    QD_TRY(qd_agree(g->world, g->world->rank == 0 ? qd_choose_for_size(&conversion, g->arguments.memory_bytes,
                                                                       budget, &g->choice)
                                                  : QD_OK));
    const qd_size_candidate *candidates = g->choice.candidates;
    g->winner = g->choice.n_candidates > 1 && candidates[1].cost < candidates[0].cost;
    return QD_OK;
}

static qd_status note_text(void *context, const qd_evaluation_result *result, qd_output *output,
                           qd_output_file *file) {
    (void)output, (void)file;
    ((qd_guide *)context)->text_checksum = result->text_checksum;
    return QD_OK;
}

static qd_status note_divergences(void *context, const qd_evaluation_result *result, qd_output *output,
                                  qd_output_file *file) {
    qd_guide *g = context;
    for (size_t i = 0; i < QD_N_SIZE_CANDIDATES; i++)
        g->divergences[i] = result->qualities[1 + i].divergence.mean;
    QD_TRY(qd_output_write(file, g->divergences, sizeof g->divergences, 0));
    QD_TRY(qd_output_seal(file, sizeof g->divergences));
    return qd_output_commit(output);
}

static uint64_t add_mark(uint64_t mark, const void *bytes, size_t n_bytes) {
    return qd_scramble(mark) + qd_checksum_of(bytes, n_bytes);
}

/* It is named for all that decides it. The costs stand for the weights, which they were estimated from. */
static const char *verdict_path(qd_guide *g) {
    const qd_recipe *recipe = &g->arguments.recipe;
    uint64_t mark = g->calibration.fingerprint + g->choice.importance_checksum + g->text_checksum;
    for (const qd_size_candidate *c = g->choice.candidates; c < g->choice.candidates + g->choice.n_candidates;
         c++)
        mark = add_mark(add_mark(mark, &c->cost, sizeof c->cost), c->types.data, c->types.length);
    for (size_t i = 0; i < recipe->rules.count; i++)
        mark = add_mark(mark, recipe->rules.items[i].scheme_text, strlen(recipe->rules.items[i].scheme_text));
    return qd_arena_format(&g->arena, "%s/verdict-%016" PRIx64, g->folder.data, mark);
}

static qd_status open_verdict(void *context, qd_privacy privacy, qd_output **output) {
    static const qd_model no_input = {0};
    const char *path = verdict_path(context);
    QD_NEED(path);
    return qd_output_open(
        output,
        (qd_output_request){.path = path, .keeps_work = true, .input = &no_input, .privacy = privacy});
}

static qd_status read_verdict(qd_guide *g, bool *is_found) {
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

static qd_status evaluate_trials(qd_guide *g, const char *const *trials, bool is_dry_run) {
    const qd_arguments *a = &g->arguments;
    qd_text_request request =
        qd_request_text(a, a->forward.text ? a->forward.text : a->forward.calibration_text, 0);
    if (!a->forward.text || !a->forward.n_tokens) request.n_tokens = CHECK_TOKENS;
    request.length = qd_min(a->forward.length, CHECK_LENGTH);
    request.usual_length = CHECK_LENGTH;
    request.mentions_cut = false;
    qd_meter meter;
    qd_job job = qd_forward_job(a, g->world, &meter);
    qd_status status =
        qd_job_evaluate(&job, &(qd_evaluation){.inputs = qd_inputs_for(&request),
                                               .reference = a->operands[0],
                                               .candidates = trials,
                                               .n_candidates = is_dry_run ? 0 : QD_N_SIZE_CANDIDATES,
                                               .scores_all_tokens = true,
                                               .force = true,
                                               .is_dry_run = is_dry_run,
                                               .open_output = open_verdict,
                                               .present = is_dry_run ? note_text : note_divergences,
                                               .context = g});
    qd_meter_stop(&meter);
    return status;
}

static qd_status write_trial(qd_guide *g, const qd_size_candidate *candidate, const char *path) {
    qd_arguments arguments = g->arguments;
    arguments.recipe.format_options.types = &candidate->types;
    arguments.recipe.ignores_hessians = arguments.force = arguments.resumes = true;
    arguments.shard_bytes = 0;
    return qd_convert_silently(g, arguments, path);
}

static qd_status check_choice(qd_guide *g) {
    bool is_root = g->world->rank == 0, is_known = false;
    const char *trials[QD_N_SIZE_CANDIDATES];
    QD_TRY(qd_path_in_work(g, "chosen.gguf", &trials[0]));
    QD_TRY(qd_path_in_work(g, "mix.gguf", &trials[1]));
    QD_TRY(qd_agree(g->world, is_root ? read_verdict(g, &is_known) : QD_OK));
    if (!qd_largest(g->world, is_known)) {
        for (size_t i = 0; i < QD_N_SIZE_CANDIDATES; i++)
            QD_TRY(write_trial(g, &g->choice.candidates[i], trials[i]));
        QD_TRY(evaluate_trials(g, trials, false));
    }
    for (size_t i = 0; is_root && i < QD_N_SIZE_CANDIDATES; i++) unlink(trials[i]);
    g->winner = g->divergences[1] < g->divergences[0];
    return QD_OK;
}

qd_status qd_settle_types(qd_guide *g, bool is_dry_run) {
    const char *path = g->world->rank == 0 ? g->arguments.forward.saved_types : NULL;
    g->arguments.recipe.format_options.types = NULL;
    QD_TRY(choose_types(g));
    if (has_text(g) && is_dry_run) QD_TRY(evaluate_trials(g, NULL, true));
    if (has_text(g) && !is_dry_run && qd_largest(g->world, g->choice.n_candidates) > 1)
        QD_TRY(check_choice(g));
    const qd_text *types = g->arguments.recipe.format_options.types = &g->choice.candidates[g->winner].types;
    g->conversion.most_bytes = g->arguments.forward.size_bytes;
    return qd_agree(g->world, path ? qd_save_types(types, path, g->choice.privacy, is_dry_run) : QD_OK);
}

void qd_describe_types(qd_guide *g) {
    const qd_size_choice *choice = &g->choice;
    const char *mix = choice->nearest_mix;
    qd_text_format(&g->members, ",\"size_choice\":{\"kept_mix\":%s", g->winner ? "true" : "false");
    qd_json_add_member(&g->members, "nearest_mix", mix);
    if (!isnan(g->divergences[0])) {
        qd_text_format(&g->members, ",\"kl_divergence\":%.9g,\"mix_kl_divergence\":%.9g", g->divergences[0],
                       g->divergences[1]);
        qd_text_format(&g->lines,
                       "Before compensation, qdist's choice of types had a KL divergence of %.3g, and %s "
                       "filled to the same size %.3g, so %s was kept\n",
                       g->divergences[0], mix, g->divergences[1], g->winner ? "the mix" : "the choice");
    } else if (g->arguments.is_dry_run) {
        if (has_text(g))
            qd_text_add(
                &g->lines,
                "The types may change once they are measured, which takes room for two files of this size\n");
    } else if (choice->n_candidates > 1) {
        qd_text_format(&g->lines,
                       "By the imatrix's estimate, %s filled to the same size is %s qdist's choice of types; "
                       "--text would measure both\n",
                       mix, g->winner ? "better than" : "no better than");
    }
    qd_text_add(&g->members, "}");
    if (choice->candidates[g->winner].is_underfilled)
        qd_text_add(&g->lines, "No choice of types comes within 1% of the budget, so the file is smaller\n");
}
