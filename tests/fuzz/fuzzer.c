/* libFuzzer's entry points. QDIST_FUZZ_TARGET names the target. */
#include "targets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerInitialize(int *n_arguments, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

void __sanitizer_symbolize_pc(void *pc, const char *format, char *text, size_t n_bytes);
void __ubsan_on_report(void);
void __ubsan_get_current_report_data(const char **kind, const char **message, const char **file,
                                     unsigned *line, unsigned *column, char **address);

static const char *target;

/* The end of an empty list is NULL + 0, which C2y defines and older clangs report. Their option for that
 * check also covers real overflows, so it stays on. */
void __ubsan_on_report(void) {
    const char *kind, *message, *file;
    unsigned line, column;
    char *address;
    __ubsan_get_current_report_data(&kind, &message, &file, &line, &column, &address);
    if (strcmp(kind, "nullptr-with-offset") == 0) return;
    fprintf(stderr, "%s:%u:%u: runtime error: %s\n", file, line, column, message);
    abort();
}

int LLVMFuzzerInitialize(int *n_arguments, char ***arguments) {
    (void)n_arguments, (void)arguments;
    target = getenv("QDIST_FUZZ_TARGET");
    fuzz_require(target, "QDIST_FUZZ_TARGET is set");
    /* A harmless report would start the symbolizer later, and its pipes would count as files left open. */
    char name[64];
    __sanitizer_symbolize_pc(__builtin_return_address(0), "%f", name, sizeof name);
    fuzz_start();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_run(target, (fuzz_bytes){(const char *)data, size});
    return 0;
}
