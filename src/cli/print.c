#include "print.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void print_diagnostic(const char *kind, const char *message) {
    qd_text line = {0};
    qd_text_add_printable(&line, message);
    fprintf(stderr, "qdist: %s: %s\n", kind, line.failed ? "out of memory" : line.data);
    qd_text_free(&line);
}

void qd_print_error(const char *message) {
    print_diagnostic("error", message);
}

void qd_print_stop(const char *message) {
    print_diagnostic("stopped", message);
}

void qd_print_note(const char *note) {
    print_diagnostic("note", note);
}

void qd_print_notes(const qd_model *model) {
    for (size_t i = 0; i < model->notes.count; i++)
        if (model->notes.items[i] != model->warning) qd_print_note(model->notes.items[i]);
}

static void write_out(qd_text *out) {
    if (out->length) fwrite(out->data, 1, out->length, stdout);
    out->length = 0;
}

void qd_print_some(qd_text *out) {
    if (out->length >= 1 << 16) write_out(out);
}

qd_status qd_print_rest(qd_text *out) {
    write_out(out);
    qd_status status = qd_text_status(out);
    qd_text_free(out);
    return fflush(stdout) == 0 && !ferror(stdout) ? status
                                                  : qd_fail_errno("cannot write the result to stdout");
}

enum { BAR_WIDTH = 20 };
#define BAR_SECONDS 0.1
#define MIN_LINE_SECONDS 2.0
#define MAX_LINE_SECONDS 60.0

static bool has_terminal_stderr(long pid) {
    char link[64], target[64] = "";
    snprintf(link, sizeof link, "/proc/%ld/fd/2", pid);
    return readlink(link, target, sizeof target - 1) > 0 &&
           (qd_starts_with(target, "/dev/pts/") || qd_starts_with(target, "/dev/tty"));
}

/* A rank's stderr is a pipe to its launcher, wherever the job's output really goes. */
static bool writes_to_terminal(void) {
    return isatty(STDERR_FILENO) || (qd_launcher_rank() >= 0 && has_terminal_stderr(getppid()));
}

qd_figure qd_duration_figure(double seconds) {
    qd_figure figure;
    unsigned whole = (unsigned)fmin(ceil(seconds), 99 * 3600);
    if (whole < 3600)
        snprintf(figure.text, sizeof figure.text, "%u:%02u", whole / 60, whole % 60);
    else
        snprintf(figure.text, sizeof figure.text, "%u:%02u:%02u", whole / 3600, whole / 60 % 60, whole % 60);
    return figure;
}

static void show(qd_meter *meter, double share, uint64_t total_bytes, double elapsed) {
    double done_bytes = share * (double)total_bytes;
    char status[160], bar[BAR_WIDTH + 1] = {0};
    snprintf(status, sizeof status, "%3d%% of %s, %s/s, %s left", (int)(100 * share),
             qd_size_figure(total_bytes).text,
             qd_size_figure((uint64_t)(done_bytes / fmax(elapsed, 1e-6))).text,
             share > 0 ? qd_duration_figure(elapsed * (1 - share) / share).text : "-:--");
    for (int i = 0; i < BAR_WIDTH; i++) bar[i] = i < (int)(share * BAR_WIDTH) ? '#' : '-';
    meter->has_open_line = meter->mode == QD_PROGRESS_BAR;
    if (meter->has_open_line)
        fprintf(stderr, "\r[%s] %s%-*s", bar, meter->label, 56 - (int)strlen(meter->label), status);
    else
        fprintf(stderr, "qdist: %s%s\n", meter->label, status + strspn(status, " "));
}

static void update(void *context, double share, uint64_t total_bytes) {
    qd_meter *meter = context;
    if (meter->mode == QD_PROGRESS_NONE) return;
    double now = qd_now_seconds();
    bool is_bar = meter->mode == QD_PROGRESS_BAR;
    if (!meter->is_started) {
        meter->is_started = true;
        meter->start_seconds = now;
        meter->next_seconds = is_bar ? now : now + MIN_LINE_SECONDS;
    }
    if (now < meter->next_seconds && share < 1) return;
    double elapsed = now - meter->start_seconds;
    /* Lines thin out, so that the log of a long job stays short. */
    meter->next_seconds =
        now + (is_bar ? BAR_SECONDS : fmin(fmax(elapsed / 4, MIN_LINE_SECONDS), MAX_LINE_SECONDS));
    show(meter, share, total_bytes, elapsed);
}

static void announce(void *context, const char *activity) {
    qd_meter *meter = context;
    meter->is_started = false;
    snprintf(meter->label, sizeof meter->label, "%s%s", activity ? activity : "", activity ? ": " : "");
}

qd_progress qd_meter_start(qd_meter *meter, const qd_arguments *arguments) {
    *meter = (qd_meter){.mode = arguments->progress};
    if (meter->mode == QD_PROGRESS_AUTO)
        meter->mode = arguments->is_quiet    ? QD_PROGRESS_NONE
                      : writes_to_terminal() ? QD_PROGRESS_BAR
                                             : QD_PROGRESS_LINES;
    return (qd_progress){.update = update, .context = meter, .announce = announce};
}

void qd_meter_stop(qd_meter *meter) {
    if (meter->has_open_line) fputc('\n', stderr);
    meter->has_open_line = false;
}
