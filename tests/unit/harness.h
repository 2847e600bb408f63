/* A test program is one file that defines `unit_cases`, and one line in CMakeLists.txt. */
#ifndef UNIT_HARNESS_H
#define UNIT_HARNESS_H

#include "status.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *name;
    void (*run)(void);
} unit_case;

#define UNIT_CASE(function)                                                                                  \
    { #function, function }

/* Ends with {0}. */
extern const unit_case unit_cases[];

/* Says what the checks that follow are about. It is printed with their failures. */
QD_PRINTF(1) void unit_context(const char *format, ...);

/* Ends the program as skipped. */
_Noreturn void unit_skip(const char *reason);

/* Zeroed, never NULL, and freed when the case ends. */
void *unit_allocate(size_t n_bytes);

/* Filled with a pattern, as are some bytes on both sides, which are checked when the case ends. The address
 * is odd. */
void *unit_allocate_guarded(size_t n_bytes);

/* Does early what the end of the case does to all memory. */
void unit_release(void);

bool unit_check(bool passed, const char *what, const char *file, unsigned line);
bool unit_message_has(const char *text);

/* Each gives whether it passed. */
#define CHECK(condition) unit_check((condition), #condition, __FILE__, __LINE__)
#define CHECK_OK(call) CHECK((call) == QD_OK)
#define CHECK_FAILS(call, status, text) CHECK((call) == (status) && unit_message_has(text))

/* Between the harness and the runner that has `main`. `failure` is NULL for a check that passed. */
void unit_record(const char *failure, const char *file, unsigned line);
void unit_end_case(void);

#endif
