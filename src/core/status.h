/* Outcomes and their messages. Local code records a message and returns; only the CLI prints. */
#ifndef QD_STATUS_H
#define QD_STATUS_H

#include <stdbool.h>

/* The values are the program's exit statuses. */
typedef enum { QD_OK = 0, QD_FAILED = 1, QD_USAGE = 2, QD_STOPPED = 75 } qd_status;

enum { QD_MESSAGE_BYTES = 8192 };

#define QD_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* The calling thread's last message. It holds users' text unescaped. */
const char *qd_message(void);

/* The arguments may point into qd_message(). */
QD_PRINTF(1) void qd_set_message(const char *format, ...);

/* Appends errno's meaning and, for the common ones, the way out. */
QD_PRINTF(1) void qd_set_errno_message(const char *format, ...);

/* How often this thread has had a system call or an allocation fail, rather than found fault with its input.
 */
unsigned long qd_count_system_failures(void);
void qd_set_memory_message(void);

/* Counts the present message as such a failure. */
void qd_blame_system(void);

/* Whether an errno says that a path leads nowhere for this user, rather than that the system has failed. */
bool qd_means_absent(int error);

/* For code that may take a failed call for an answer, such as "not this format". If the system has failed
 * since the count was `n_earlier`, this fails with that cause. Otherwise it returns `status`. */
qd_status qd_unless_system_failed(unsigned long n_earlier, qd_status status);

/* Puts "CONTEXT: " before the message. */
QD_PRINTF(1) void qd_prefix_message(const char *format, ...);

/* Macros, so that static analysis sees which status comes back. */
#define qd_fail(...) (qd_set_message(__VA_ARGS__), QD_FAILED)
#define qd_fail_errno(...) (qd_set_errno_message(__VA_ARGS__), QD_FAILED)
#define qd_fail_usage(...) (qd_set_message(__VA_ARGS__), QD_USAGE)
#define qd_fail_memory() (qd_set_memory_message(), QD_FAILED)

#define QD_TRY(call)                                                                                         \
    do {                                                                                                     \
        qd_status try_status = (call);                                                                       \
        if (try_status != QD_OK) return try_status;                                                          \
    } while (0)

/* QD_TRY that says where the failure happened. */
#define QD_TRY_IN(call, ...)                                                                                 \
    do {                                                                                                     \
        qd_status try_status = (call);                                                                       \
        if (try_status != QD_OK && try_status != QD_STOPPED) qd_prefix_message(__VA_ARGS__);                 \
        if (try_status != QD_OK) return try_status;                                                          \
    } while (0)

#endif
