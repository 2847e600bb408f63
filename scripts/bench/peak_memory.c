/* peak_memory FOLDER COMMAND...: runs COMMAND, and writes its peak resident size in bytes to FOLDER/RANK.
 *
 * A child's peak starts at its parent's size, which is why this wrapper is not a Python script. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *rank_name(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *rank = getenv(variables[i]);
        if (rank) return rank;
    }
    return "0";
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
    if (wait4(child, &status, 0, &usage) < 0) return fail("wait4");

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", argv[1], rank_name());
    FILE *file = fopen(path, "w");
    if (!file) return fail(path);
    fprintf(file, "%lld\n", usage.ru_maxrss * 1024LL);
    if (fclose(file) != 0) return fail(path);

    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
