/* peak_memory FOLDER COMMAND...: runs COMMAND, and writes two sizes in bytes to FOLDER/RANK: its peak
 * resident size, and the peak of its anonymous memory. The kernel keeps no record of the second, so it is
 * sampled, and leaves out the command's children.
 *
 * A child's peak starts at its parent's size, which is why this wrapper is not a Python script. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define SAMPLE_NANOSECONDS 10000000

static const char *rank_name(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *rank = getenv(variables[i]);
        if (rank) return rank;
    }
    return "0";
}

static long long anonymous_bytes(pid_t process) {
    static const char key[] = "RssAnon:";
    char path[32], line[256];
    snprintf(path, sizeof path, "/proc/%d/status", process);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    long long n_bytes = 0;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0) n_bytes = 1024 * strtoll(line + strlen(key), NULL, 10);
    fclose(file);
    return n_bytes;
}

static int fail(const char *what) {
    perror(what);
    return 1;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s FOLDER COMMAND...\n", argv[0]);
        return 2;
    }

    pid_t child = fork();
    if (child < 0) return fail("fork");
    if (child == 0) {
        execvp(argv[2], argv + 2);
        _exit(fail(argv[2]));
    }

    int status;
    struct rusage usage;
    long long most_anonymous_bytes = 0;
    /* The child's end cuts a wait short, so sampling adds nothing to the time. */
    sigset_t ended;
    sigemptyset(&ended);
    sigaddset(&ended, SIGCHLD);
    sigprocmask(SIG_BLOCK, &ended, NULL);
    pid_t waited;
    while ((waited = wait4(child, &status, WNOHANG, &usage)) == 0) {
        long long n_bytes = anonymous_bytes(child);
        if (n_bytes > most_anonymous_bytes) most_anonymous_bytes = n_bytes;
        sigtimedwait(&ended, NULL, &(struct timespec){.tv_nsec = SAMPLE_NANOSECONDS});
    }
    if (waited < 0) return fail("wait4");

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", argv[1], rank_name());
    FILE *file = fopen(path, "w");
    if (!file) return fail(path);
    fprintf(file, "%lld %lld\n", usage.ru_maxrss * 1024LL, most_anonymous_bytes);
    if (fclose(file) != 0) return fail(path);

    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
