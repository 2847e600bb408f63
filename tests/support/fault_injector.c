/* A library for LD_PRELOAD that makes chosen file operations fail on one rank. support/faults.py drives it.
 *
 *   FAULT_LOG          the file that gets a line "CALL RANK passed|fired" for each call on a matching path
 *   FAULT_PATH         what a path must contain to match
 *   FAULT_CALL         open, pread, pwrite, write, fsync, close, ftruncate or rename
 *   FAULT_RANK         the rank to strike
 *   FAULT_FIRST, FAULT_LAST    the matching calls to strike, counted from 1
 *   FAULT_DELAY_MS, FAULT_SIGNAL, FAULT_ERRNO    what a struck call does, in this order; 0 for nothing
 *
 * Wrappers take libc's names by assembler labels, because its headers rename and inline these functions.
 * They go straight to the kernel, so they work before any constructor has run. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

_Static_assert(sizeof(long) == sizeof(off_t), "an offset must fit one argument of a system call");

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

static long my_rank(void) {
    return setting(getenv("PMIX_RANK") ? "PMIX_RANK" : "PMI_RANK");
}

static void record(const char *log, const char *call, bool fires) {
    char line[64];
    int length = snprintf(line, sizeof line, "%s %ld %s\n", call, my_rank(), fires ? "fired" : "passed");
    long fd = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0 || syscall(SYS_write, fd, line, (size_t)length) != length) abort();
    syscall(SYS_close, fd);
}

/* Sets errno where the call is to fail. */
static bool fails_on_path(const char *call, const char *path) {
    static atomic_long n_matches;
    const char *log = getenv("FAULT_LOG"), *part = getenv("FAULT_PATH"), *chosen = getenv("FAULT_CALL");
    if (!log || !part || !chosen) return false;

    /* ROMIO is handed files as /proc/self/fd/N. */
    char target[PATH_MAX] = {0};
    int caller_errno = errno;
    if (strstr(path, "/proc/self/fd/") == path && readlink(path, target, sizeof target - 1) > 0)
        path = target;
    errno = caller_errno;
    if (!strstr(path, part)) return false;

    bool fires = false;
    if (strcmp(call, chosen) == 0 && my_rank() == setting("FAULT_RANK")) {
        long number = ++n_matches;
        fires = number >= setting("FAULT_FIRST") && number <= setting("FAULT_LAST");
    }
    record(log, call, fires);
    if (!fires) return false;
    long delay_ms = setting("FAULT_DELAY_MS");
    nanosleep(&(struct timespec){delay_ms / 1000, delay_ms % 1000 * 1000000}, NULL);
    if (setting("FAULT_SIGNAL")) raise((int)setting("FAULT_SIGNAL"));
    int error = (int)setting("FAULT_ERRNO");
    errno = error ? error : caller_errno;
    return error != 0;
}

static bool fails(const char *call, int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return fails_on_path(call, path);
}

/* Declares a wrapper and opens its definition. The second form also gives it the name of the 64-bit twin. */
#define WRAP(type, name, ...)                                                                                \
    type wrap_##name(__VA_ARGS__) __asm__(#name);                                                            \
    type wrap_##name(__VA_ARGS__)
#define WRAP_WITH_64(type, name, ...)                                                                        \
    type wrap_##name##64(__VA_ARGS__) __asm__(#name "64") __attribute__((alias(#name)));                     \
    WRAP(type, name, __VA_ARGS__)

WRAP_WITH_64(int, open, const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return fails_on_path("open", path) ? -1 : (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* What _FORTIFY_SOURCE makes of an open with two arguments. */
WRAP(int, __open64_2, const char *path, int flags) {
    return wrap_open(path, flags, 0);
}

WRAP_WITH_64(ssize_t, pread, int fd, void *bytes, size_t n_bytes, off_t offset) {
    return fails("pread", fd) ? -1 : syscall(SYS_pread64, fd, bytes, n_bytes, offset);
}

WRAP_WITH_64(ssize_t, pwrite, int fd, const void *bytes, size_t n_bytes, off_t offset) {
    return fails("pwrite", fd) ? -1 : syscall(SYS_pwrite64, fd, bytes, n_bytes, offset);
}

WRAP(ssize_t, write, int fd, const void *bytes, size_t n_bytes) {
    return fails("write", fd) ? -1 : syscall(SYS_write, fd, bytes, n_bytes);
}

WRAP_WITH_64(int, ftruncate, int fd, off_t size) {
    return fails("ftruncate", fd) ? -1 : (int)syscall(SYS_ftruncate, fd, size);
}

WRAP(int, fsync, int fd) {
    return fails("fsync", fd) ? -1 : (int)syscall(SYS_fsync, fd);
}

WRAP(int, fdatasync, int fd) {
    return fails("fsync", fd) ? -1 : (int)syscall(SYS_fdatasync, fd);
}

/* As on Linux, a close that fails still releases the descriptor. */
WRAP(int, close, int fd) {
    bool is_struck = fails("close", fd);
    int result = (int)syscall(SYS_close, fd);
    return is_struck ? -1 : result;
}

WRAP(int, renameat2, int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    if (fails_on_path("rename", from)) return -1;
    return (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, flags);
}

WRAP(int, rename, const char *from, const char *to) {
    return wrap_renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}
