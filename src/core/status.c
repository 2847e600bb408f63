#include "status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[QD_MESSAGE_BYTES];
static _Thread_local unsigned long n_system_failures;
static _Thread_local struct {
    unsigned long number;
    char message[QD_MESSAGE_BYTES];
} last_system_failure;

const char *qd_message(void) {
    return message;
}

/* The middle of an overlong message is a name or a path; the cause is at its end, so that is kept. */
static void set_joined(const char *head, const char *separator, const char *tail) {
    char joined[2 * QD_MESSAGE_BYTES + 8];
    size_t length = (size_t)snprintf(joined, sizeof joined, "%s%s%s", head, separator, tail);
    if (length < sizeof message) {
        memcpy(message, joined, length + 1);
        return;
    }
    int half = QD_MESSAGE_BYTES / 2 - 4;
    snprintf(message, sizeof message, "%.*s...%.*s", half, joined, half, joined + length - half);
}

static const char *way_out(int error) {
    switch (error) {
    case ENOSPC:
    case EDQUOT:
        return "; free some space or write to another file system";
    case EFBIG:
        return "; raise the file size limit (ulimit -f) or write to another file system";
    case ENOENT:
    case ENOTDIR:
        return "; check the path";
    case EACCES:
    case EPERM:
    case EROFS:
        return "; check the permissions or choose another place";
    case EIO:
    case ESTALE:
        return "; check the storage and run again";
    case EMFILE:
        return "; raise the limit on open files (ulimit -n)";
    default:
        return "";
    }
}

#define FORMAT_ARGUMENTS(buffer, format)                                                                     \
    do {                                                                                                     \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        vsnprintf(buffer, sizeof(buffer), format, arguments);                                                \
        va_end(arguments);                                                                                   \
    } while (0)

void qd_set_message(const char *format, ...) {
    char text[2 * QD_MESSAGE_BYTES];
    FORMAT_ARGUMENTS(text, format);
    set_joined(text, "", "");
}

bool qd_means_absent(int error) {
    return error == ENOENT || error == ENOTDIR || error == ELOOP || error == ENAMETOOLONG || error == EACCES;
}

static void remember_system_failure(void) {
    last_system_failure.number = n_system_failures;
    memcpy(last_system_failure.message, message, sizeof message);
}

qd_status qd_unless_system_failed(unsigned long n_earlier, qd_status status) {
    if (last_system_failure.number <= n_earlier) return status;
    if (status == QD_FAILED && strstr(message, last_system_failure.message)) return status;
    return qd_fail("%s", last_system_failure.message);
}

void qd_set_errno_message(const char *format, ...) {
    int error = errno;
    n_system_failures++;
    char text[QD_MESSAGE_BYTES], cause[256];
    FORMAT_ARGUMENTS(text, format);
    snprintf(cause, sizeof cause, "%s%s", strerror(error), way_out(error));
    set_joined(text, ": ", cause);
    if (!qd_means_absent(error)) remember_system_failure();
}

void qd_blame_system(void) {
    n_system_failures++;
    remember_system_failure();
}

void qd_set_memory_message(void) {
    qd_set_message("out of memory; give the job more memory, or run fewer ranks on each host");
    qd_blame_system();
}

unsigned long qd_count_system_failures(void) {
    return n_system_failures;
}

void qd_prefix_message(const char *format, ...) {
    char text[QD_MESSAGE_BYTES];
    FORMAT_ARGUMENTS(text, format);
    set_joined(text, ": ", message);
}
