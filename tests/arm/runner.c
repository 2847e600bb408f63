/* Stands in for unit/runner.c, since a cross compiler comes without CUnit. */
#include "../unit/harness.h"

#include <stdio.h>
#include <stdlib.h>

static size_t n_checks, n_failures;

void unit_record(const char *failure, const char *file, unsigned line) {
    n_checks++;
    n_failures += failure != NULL;
    if (failure) printf("%s:%u: %s\n", file, line, failure);
}

int main(void) {
    for (const unit_case *test = unit_cases; test->name; test++) {
        puts(test->name);
        test->run();
        unit_end_case();
    }
    return n_checks > 0 && n_failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
