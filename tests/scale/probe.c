/* The wrappers around qdist's own functions. The linker's --wrap routes calls between files through them. */
#include "probe.h"

#include "arithmetic.h"
#include "job.h"
#include "stop.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <time.h>

enum { SLICE_ELEMENTS = 1 << 21, SLOWNESS = 4, N_REAL_SPANS = 2 };

/* Declares the function as real_NAME, and opens the definition of its wrapper. */
#define WRAP(type, name, ...)                                                                                \
    type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                                  \
    type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                                  \
    type wrap_##name(__VA_ARGS__)

static struct {
    double slice_seconds;
    bool is_hollow, has_journal;
} settings;

static struct {
    double start_seconds, start_cpu_seconds, stream_seconds, stream_cpu_seconds;
    double dealing_cpu_seconds, journal_seconds, overslept_seconds;
    double n_elements, n_spans;
} seen;

static double cpu_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

void probe_start(void) {
    const char *delay = getenv("PROBE_SLICE_SECONDS"), *slow_rank = getenv("PROBE_SLOW_RANK");
    settings.slice_seconds = delay ? strtod(delay, NULL) : 0;
    if (slow_rank && strtol(slow_rank, NULL, 10) == qd_launcher_rank()) settings.slice_seconds *= SLOWNESS;
    settings.is_hollow = getenv("PROBE_HOLLOW");
    settings.has_journal = !getenv("PROBE_NO_JOURNAL");
    seen.start_seconds = qd_now_seconds();
    seen.start_cpu_seconds = cpu_seconds();
}

void probe_print_work(FILE *out) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    const struct {
        const char *name;
        double value;
    } fields[] = {{"seconds", qd_now_seconds() - seen.start_seconds},
                  {"stream_seconds", seen.stream_seconds},
                  {"serial_cpu_seconds", cpu_seconds() - seen.start_cpu_seconds - seen.stream_cpu_seconds},
                  {"dealing_cpu_seconds", seen.dealing_cpu_seconds},
                  {"journal_seconds", seen.journal_seconds},
                  {"elements", seen.n_elements},
                  {"peak_bytes", 1024.0 * (double)usage.ru_maxrss}};
    for (size_t i = 0; i < QD_COUNT(fields); i++)
        fprintf(out, "\"%s\":%.17g,", fields[i].name, fields[i].value);
}

WRAP(qd_status, qd_job_stream, qd_job *job, qd_plan *plan, uint64_t number, const qd_recipe *recipe) {
    double start = qd_now_seconds(), cpu_start = cpu_seconds();
    qd_status status = real_qd_job_stream(job, plan, number, recipe);
    seen.stream_seconds += qd_now_seconds() - start;
    seen.stream_cpu_seconds += cpu_seconds() - cpu_start;
    return status;
}

static bool is_dealing;

/* Stops or starts the clock of dealing, and returns whether it ran. */
static bool set_dealing(bool deals) {
    bool dealt = is_dealing;
    if (deals != dealt) seen.dealing_cpu_seconds += deals ? -cpu_seconds() : cpu_seconds();
    is_dealing = deals;
    return dealt;
}

WRAP(qd_status, qd_dispatch, const qd_world *world, qd_worker *worker, qd_pass *pass, bool rechecks,
     qd_progress progress) {
    set_dealing(world->rank == 0);
    qd_status status = real_qd_dispatch(world, worker, pass, rechecks, progress);
    set_dealing(false);
    return status;
}

WRAP(void, qd_pause, unsigned *n_turns) {
    bool dealt = set_dealing(false);
    real_qd_pause(n_turns);
    set_dealing(dealt);
}

/* A sleep lasts longer than was asked, which the next one makes up for. */
static void sleep_until(double seconds) {
    double left = seconds - seen.overslept_seconds - qd_now_seconds();
    if (left > 0)
        nanosleep(&(struct timespec){(time_t)left, (long)((left - (double)(time_t)left) * 1e9)}, NULL);
    seen.overslept_seconds += qd_now_seconds() - seconds;
}

WRAP(qd_status, qd_worker_run, qd_worker *worker, const qd_span *span, qd_slice_result *results) {
    bool dealt = set_dealing(false);
    double start = qd_now_seconds(), n_elements = 0;
    const qd_tensor *grid = qd_task_grid(&span->task);
    for (uint64_t i = 0; i < span->n_slices; i++)
        n_elements += (double)qd_area(qd_grid_at(qd_whole(grid->view), grid->slice, span->first_slice + i));
    seen.n_elements += n_elements;
    memset(results, 0, span->n_slices * sizeof *results);
    bool is_real = !settings.is_hollow || ++seen.n_spans <= N_REAL_SPANS;
    qd_status status = is_real ? real_qd_worker_run(worker, span, results) : QD_OK;
    if (settings.slice_seconds > 0 && is_real != settings.is_hollow)
        sleep_until(start + settings.slice_seconds * n_elements / SLICE_ELEMENTS);
    set_dealing(dealt);
    return status;
}

static qd_status charge_journal(double start_seconds, qd_status status) {
    seen.journal_seconds += qd_now_seconds() - start_seconds;
    return status;
}

WRAP(qd_status, qd_pass_mark, qd_pass *pass, const qd_stretch *stretches, size_t n_stretches, bool syncs) {
    double start = qd_now_seconds();
    return settings.has_journal
               ? charge_journal(start, real_qd_pass_mark(pass, stretches, n_stretches, syncs))
               : QD_OK;
}

WRAP(qd_status, qd_journal_set_layout, qd_journal *journal, uint64_t layout) {
    double start = qd_now_seconds();
    return settings.has_journal ? charge_journal(start, real_qd_journal_set_layout(journal, layout)) : QD_OK;
}

WRAP(qd_status, qd_access_sync, qd_access *access) {
    double start = qd_now_seconds();
    return settings.has_journal ? charge_journal(start, real_qd_access_sync(access)) : QD_OK;
}

WRAP(int, statfs64, const char *path, struct statfs *disk) {
    int result = real_statfs64(path, disk);
    if (settings.is_hollow) disk->f_bfree = disk->f_bavail = (uint64_t)1 << 40;
    return result;
}

WRAP(int, fallocate64, int fd, int mode, off_t offset, off_t n_bytes) {
    return settings.is_hollow ? 0 : real_fallocate64(fd, mode, offset, n_bytes);
}
