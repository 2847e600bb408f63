#include "targets.h"

#include "arithmetic.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef QD_SANITIZED
#include <sanitizer/lsan_interface.h>
#else
#define __lsan_disable()
#define __lsan_enable()
#endif

/* Checkpoints are recognised by content, so those targets differ only in their seeds. */
static const struct {
    const char *name;
    fuzz_target *run;
} targets[] = {
#define TARGET(name, function) {#name, function},
#include "target_table.h"
};

static qd_world world;
static char scratch[PATH_MAX];

void fuzz_require(bool is_kept, const char *promise) {
    if (is_kept) return;
    fprintf(stderr, "broken promise: %s\nlast message: %s\n", promise, qd_message());
    abort();
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)type;
    return place->level > 0 ? remove(path) : 0;
}

static void empty_scratch(void) {
    fuzz_require(nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0, "the scratch folder is emptied");
}

static void remove_scratch(void) {
    rmdir(scratch);
}

/* MPI leaks as it starts. It is never stopped: unloading its plug-ins would add what they hold. */
void fuzz_start(void) {
    /* Open MPI's handlers would end the process before libFuzzer has saved the input. */
    setenv("OMPI_MCA_opal_signal", "", 1);
    __lsan_disable();
    qd_world_start(&world);
    __lsan_enable();
    const char *parent = getenv("TMPDIR");
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/qdist-fuzz-XXXXXX", parent ? parent : "/tmp");
    fuzz_require(mkdtemp(name) && realpath(name, scratch), "TMPDIR can be written");
    atexit(remove_scratch);
}

static int lowest_free_descriptor(void) {
    int fd = dup(STDERR_FILENO);
    close(fd);
    return fd;
}

void fuzz_run(const char *name, fuzz_bytes input) {
    size_t i = 0;
    while (i < QD_COUNT(targets) && strcmp(targets[i].name, name) != 0) i++;
    fuzz_require(i < QD_COUNT(targets), "the target is in target_table.h");
    int home = open(".", O_PATH | O_CLOEXEC), free_descriptor = lowest_free_descriptor();
    fuzz_require(home >= 0 && chdir(scratch) == 0, "the scratch folder is there");
    targets[i].run(input);
    fuzz_require(lowest_free_descriptor() == free_descriptor, "no file is left open");
    fuzz_require(fchdir(home) == 0, "the first folder is still there");
    close(home);
    empty_scratch();
}

static void ignore_progress(void *context, double share, uint64_t total_bytes) {
    (void)context, (void)share, (void)total_bytes;
}

static void ignore_pass(void *context, const char *activity) {
    (void)context, (void)activity;
}

qd_status fuzz_convert(qd_conversion conversion) {
    qd_job job = {&world,
                  4 * QD_MIB,
                  {.update = ignore_progress, .announce = ignore_pass},
                  &(qd_hints){.stripe_bytes = 0}};
    qd_set_message("%s", "");
    conversion.pair = qd_pair_with_sink;
    qd_status status = qd_job_convert(&job, &conversion);
    fuzz_require(status == QD_OK || *qd_message(), "a failure has a message");
    fuzz_require(status == QD_OK || access(conversion.output, F_OK) != 0, "a failure leaves no output");
    qd_job_free(&job);
    return status;
}
