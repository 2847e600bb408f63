#include "harness.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SKIPPED = 77, MAX_FAILURES_SHOWN = 20, GUARD_BYTES = 129, GUARD_PATTERN = 0xa5 };

typedef struct allocation {
    struct allocation *next;
    size_t n_bytes, guard_bytes;
    _Alignas(max_align_t) unsigned char bytes[];
} allocation;

static char context[512];
static allocation *allocations;

void unit_context(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
}

void unit_skip(const char *reason) {
    printf("skipped: %s\n", reason);
    exit(SKIPPED);
}

bool unit_check(bool passed, const char *what, const char *file, unsigned line) {
    static size_t n_failures;
    if (!passed && ++n_failures > MAX_FAILURES_SHOWN) return false;
    char described[2048];
    if (!passed)
        snprintf(described, sizeof described, "%s [%s] [last message: %.512s]", what, context, qd_message());
    unit_record(passed ? NULL : described, file, line);
    return passed;
}

bool unit_message_has(const char *text) {
    return strstr(qd_message(), text) != NULL;
}

static void *allocate(size_t n_bytes, size_t guard_bytes) {
    allocation *added = malloc(sizeof *added + n_bytes + 2 * guard_bytes);
    if (!added) abort();
    *added = (allocation){allocations, n_bytes, guard_bytes};
    allocations = added;
    memset(added->bytes, guard_bytes ? GUARD_PATTERN : 0, n_bytes + 2 * guard_bytes);
    return added->bytes + guard_bytes;
}

void *unit_allocate(size_t n_bytes) {
    return allocate(n_bytes, 0);
}

void *unit_allocate_guarded(size_t n_bytes) {
    return allocate(n_bytes, GUARD_BYTES);
}

static bool guards_are_intact(const allocation *of) {
    const unsigned char *after = of->bytes + of->guard_bytes + of->n_bytes;
    for (size_t i = 0; i < of->guard_bytes; i++)
        if (of->bytes[i] != GUARD_PATTERN || after[i] != GUARD_PATTERN) return false;
    return true;
}

void unit_release(void) {
    while (allocations) {
        allocation *released = allocations;
        allocations = released->next;
        if (released->guard_bytes) CHECK(guards_are_intact(released));
        free(released);
    }
}

void unit_end_case(void) {
    unit_release();
    context[0] = '\0';
}
