/* The life of the process: it finds the command, starts MPI if that needs it, and ends with the status
 * that a shell or a scheduler expects. SIGUSR1, SIGTERM and SIGINT ask a job to stop where it can be
 * resumed. */
#include "command.h"

#include "isa.h"
#include "print.h"
#include "spelling.h"
#include "stop.h"

#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t fatal_signal, has_caught;

static void on_signal(int number) {
    has_caught = true;
    if (number != SIGUSR1) fatal_signal = number;
    qd_request_stop(number == SIGUSR1 ? "on SIGUSR1" : number == SIGTERM ? "on SIGTERM" : "on SIGINT");
}

static void catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, earlier;
    sigaction(SIGUSR1, &action, NULL);
    /* A second one ends the process at once. */
    action.sa_flags |= SA_RESETHAND;
    sigaction(SIGTERM, &action, NULL);
    /* A shell has its background jobs ignore Ctrl-C. */
    if (sigaction(SIGINT, NULL, &earlier) == 0 && earlier.sa_handler != SIG_IGN)
        sigaction(SIGINT, &action, NULL);
}

/* What a shell should see of a run with this outcome; or 0 if no signal came. */
static int status_after_signal(qd_status status) {
    if (!has_caught) return 0;
    return status == QD_STOPPED && fatal_signal ? 128 + fatal_signal : (int)status;
}

/* Collective. A signal may not come again, but a time limit will, and the job would be requeued for ever. */
static qd_status refuse_idle_stop(const qd_world *world) {
    if (qd_largest(world, has_caught || qd_has_progressed())) return QD_STOPPED;
    return qd_fail("--time-limit ran out before anything new was finished, and it would again; raise it, or "
                   "add ranks. Any earlier work is kept");
}

/* Ends the process by SIGTERM or SIGINT if one came, as shells and schedulers expect. */
static void pass_on_signal(void) {
    if (fatal_signal) raise(fatal_signal);
}

extern const qd_command qd_command_convert, qd_command_restore, qd_command_inspect, qd_command_verify,
    qd_command_lookup, qd_command_families, qd_command_synth, qd_command_marian_conv, qd_command_alphas,
    qd_command_average, qd_command_diff, qd_command_calibrate, qd_command_evaluate;

const qd_command *const qd_commands[] = {
    &qd_command_convert,   &qd_command_restore,
    &qd_command_calibrate, &qd_command_evaluate,
    &qd_command_average,   &qd_command_inspect,
    &qd_command_verify,    &qd_command_diff,
    &qd_command_lookup,    &qd_command_families,
    &qd_command_synth,     &qd_command_marian_conv,
    &qd_command_alphas,    NULL,
};

static const qd_command *find_command(const char *name) {
    for (const qd_command *const *command = qd_commands; name && *command; command++)
        if (strcmp(name, (*command)->name) == 0) return *command;
    return NULL;
}

static const qd_command *find_linked_command(const char *program) {
    for (const qd_command *const *command = qd_commands; program && *command; command++)
        if ((*command)->link_name && strcmp(basename(program), (*command)->link_name) == 0) return *command;
    return NULL;
}

static qd_status refuse_command(const char *word) {
    qd_nearest_word nearest = {.typed = word};
    for (const qd_command *const *command = qd_commands; *command; command++)
        qd_offer_word(&nearest, (*command)->name);
    if (nearest.best) return qd_fail_usage("unknown command '%s'; did you mean %s?", word, nearest.best);
    return qd_fail_usage(
        "unknown command '%s'; `qdist --help` lists the commands. To quantize or change format: %s", word,
        qd_command_convert.example);
}

static bool is_either(const char *word, const char *long_name, const char *short_name) {
    return word && (strcmp(word, long_name) == 0 || strcmp(word, short_name) == 0);
}

/* Leaves *command NULL if the answer is in `out`. */
static qd_status understand(char **argv, const qd_command **command, qd_arguments *arguments, qd_text *out) {
    QD_TRY(qd_isa_check());
    const qd_command *named = find_linked_command(argv[0]);
    char **words = argv + (argv[0] != NULL);
    if (!named && !words[0]) return qd_fail_usage("a command is missing; `qdist --help` lists them");
    if (is_either(words[0], "--version", named ? "--version" : "-V")) {
        qd_text_format(out, "qdist " QDIST_VERSION " (%s kernels)\n", qd_isa_name());
        return QD_OK;
    }
    if (!named && (is_either(words[0], "--help", "-h") || strcmp(words[0], "help") == 0)) {
        const qd_command *topic = find_command(words[1]);
        topic ? qd_describe_command(out, topic) : qd_describe_program(out);
        return QD_OK;
    }
    if (!named && !(named = find_command(*words++))) return refuse_command(words[-1]);
    QD_TRY(qd_parse_arguments(named, words, arguments));
    if (arguments->wants_help)
        qd_describe_command(out, named);
    else
        *command = named;
    return QD_OK;
}

int main(int argc, char **argv) {
    (void)argc;
    qd_arguments arguments = {.start_seconds = qd_now_seconds()};
    const qd_command *command = NULL;
    qd_text out = {0};
    qd_status status = understand(argv, &command, &arguments, &out);

    int launcher_rank = qd_launcher_rank();
    qd_world world = {.rank = launcher_rank < 0 ? 0 : launcher_rank, .report_fatal = qd_print_error};
    /* Wrong usage under a launcher starts MPI too, so that it is reported once and by a rank that is still
     * alive. */
    bool uses_mpi = command ? command->uses_mpi : status != QD_OK && launcher_rank >= 0;
    if (uses_mpi) {
        catch_signals();
        qd_status started = qd_world_start(&world);
        /* Again, because MPICH takes SIGUSR1 for news of a lost rank, and alone it hangs asking which. */
        catch_signals();
        uses_mpi = started == QD_OK;
        status = uses_mpi ? qd_agree(&world, status) : started;
    }
    if (status == QD_OK && command) status = command->run(&arguments, &world);
    if (status == QD_STOPPED && uses_mpi) status = refuse_idle_stop(&world);
    if (status == QD_OK && !command && world.rank == 0) status = qd_print_rest(&out);
    /* `diff` has no message for a difference. */
    if (status != QD_OK && world.rank == 0 && *qd_message())
        (status == QD_STOPPED ? qd_print_stop : qd_print_error)(qd_message());
    world.signalled_status = status_after_signal(status);
    if (uses_mpi) qd_world_stop(&world);
    /* A launcher kills the job as soon as any rank fails. */
    if (!uses_mpi && status != QD_OK && world.rank != 0) sleep(1);
    qd_text_free(&out);
    qd_free_arguments(&arguments);
    if (status == QD_STOPPED) pass_on_signal();
    return (int)status;
}
