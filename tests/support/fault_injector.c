/* A library for LD_PRELOAD that makes chosen calls fail on one rank. support/faults.py drives it.
 *
 *   FAULT_LOG          the file that gets a line "CALL RANK passed|fired PID STACK" for each call that counts
 *   FAULT_PATH         what a path must contain for a call on it to count
 *   FAULT_CALL         a name that a wrapper below gives, or "any"
 *   FAULT_RANK         the rank to strike, or -1 for all
 *   FAULT_FIRST, FAULT_LAST    the calls of that name to strike, counted from 1
 *   FAULT_DELAY_MS, FAULT_SIGNAL, FAULT_ERRNO    what a struck call does, in this order; 0 for nothing
 *   FAULT_SLOW_PATH    what a path must contain for every call on it to take a millisecond longer
 *   FAULT_TRACES       if 1, STACK tells apart the ways in which the program came to a call
 *   FAULT_LATE_THREAD_MS    how long Open MPI's own threads take to start each wait
 *
 * An allocation counts if the program asks for it itself: MPI and HDF5 do not survive a failed one.
 *
 * Wrappers take libc's names by assembler labels, because its headers rename and inline these functions.
 * They need no constructor to have run. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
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

static uintptr_t program_start, program_bytes;

/* The first object is the program. */
static int note_program(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type != PT_LOAD || !(object->dlpi_phdr[i].p_flags & PF_X)) continue;
        program_start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
        program_bytes = object->dlpi_phdr[i].p_memsz;
    }
    return 1;
}

__attribute__((constructor)) static void find_program(void) {
    dl_iterate_phdr(note_program, NULL);
}

static bool is_in_program(const void *code) {
    return (uintptr_t)code - program_start < program_bytes;
}

static unsigned long hash_stack(void) {
    void *frames[64];
    unsigned long hash = 0;
    for (int i = backtrace(frames, 64); i-- > 0;)
        if (is_in_program(frames[i])) hash = hash * 1000003 + ((uintptr_t)frames[i] - program_start);
    return hash;
}

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

static long my_rank(void) {
    return setting(getenv("PMIX_RANK") ? "PMIX_RANK" : "PMI_RANK");
}

static void record(const char *log, const char *call, bool fires) {
    char line[96];
    int length = snprintf(line, sizeof line, "%s %ld %s %d %lx\n", call, my_rank(),
                          fires ? "fired" : "passed", getpid(), setting("FAULT_TRACES") ? hash_stack() : 0);
    long fd = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0 || syscall(SYS_write, fd, line, (size_t)length) != length) abort();
    syscall(SYS_close, fd);
}

/* Sets errno where the call is to fail. */
static bool counts_and_fails(const char *call) {
    static atomic_long n_matches;
    const char *log = getenv("FAULT_LOG"), *chosen = getenv("FAULT_CALL");
    if (!log || !chosen) return false;
    int caller_errno = errno;
    bool fires = false, is_my_turn = setting("FAULT_RANK") < 0 || setting("FAULT_RANK") == my_rank();
    if (is_my_turn && (strcmp(chosen, call) == 0 || strcmp(chosen, "any") == 0)) {
        long number = ++n_matches;
        fires = number >= setting("FAULT_FIRST") && number <= setting("FAULT_LAST");
    }
    record(log, call, fires);
    errno = caller_errno;
    if (!fires) return false;
    long delay_ms = setting("FAULT_DELAY_MS");
    nanosleep(&(struct timespec){delay_ms / 1000, delay_ms % 1000 * 1000000}, NULL);
    if (setting("FAULT_SIGNAL")) kill(getpid(), (int)setting("FAULT_SIGNAL"));
    int error = (int)setting("FAULT_ERRNO");
    errno = error ? error : caller_errno;
    return error != 0;
}

static bool fails_on_path(const char *call, const char *path) {
    const char *part = getenv("FAULT_PATH");
    if (!part) return false;
    /* MPI-IO is handed files as /proc/self/fd/N. */
    char target[PATH_MAX] = {0};
    int caller_errno = errno;
    if (strstr(path, "/proc/self/fd/") == path && readlink(path, target, sizeof target - 1) > 0)
        path = target;
    const char *slow_part = getenv("FAULT_SLOW_PATH");
    if (slow_part && *slow_part && strstr(path, slow_part))
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    errno = caller_errno;
    return strstr(path, part) && counts_and_fails(call);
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

/* OMPIO's reads and writes. */
WRAP_WITH_64(ssize_t, preadv, int fd, const void *parts, int n_parts, off_t offset) {
    return fails("pread", fd) ? -1 : syscall(SYS_preadv, fd, parts, n_parts, offset, 0);
}

WRAP_WITH_64(ssize_t, pwritev, int fd, const void *parts, int n_parts, off_t offset) {
    return fails("pwrite", fd) ? -1 : syscall(SYS_pwritev, fd, parts, n_parts, offset, 0);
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

/* Defines a wrapper that hands the call on, to libc or to a sanitizer. An old dlsym allocates, and copes
 * without. */
#define FORWARD(type, name, parameters, arguments, is_struck, failure)                                       \
    type wrap_##name parameters __asm__(#name);                                                              \
    type wrap_##name parameters {                                                                            \
        static __typeof__(wrap_##name) *_Atomic next;                                                        \
        static _Thread_local volatile bool is_looking __attribute__((tls_model("initial-exec")));            \
        if (is_looking || (is_struck)) return failure;                                                       \
        is_looking = true;                                                                                   \
        if (!next) next = (__typeof__(wrap_##name) *)dlsym(RTLD_NEXT, #name);                                \
        is_looking = false;                                                                                  \
        return next arguments;                                                                               \
    }

#define ALLOCATOR(name, parameters, arguments)                                                               \
    FORWARD(void *, name, parameters, arguments,                                                             \
            is_in_program(__builtin_return_address(0)) && counts_and_fails("allocate"), NULL)

ALLOCATOR(malloc, (size_t size), (size))
ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(realloc, (void *old, size_t size), (old, size))
ALLOCATOR(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
ALLOCATOR(strdup, (const char *text), (text))
ALLOCATOR(strndup, (const char *text, size_t length), (text, length))

FORWARD(int, fallocate64, (int fd, int mode, off_t at, off_t size), (fd, mode, at, size),
        fails("fallocate", fd), -1)
FORWARD(int, mkdir, (const char *path, mode_t mode), (path, mode), fails_on_path("mkdir", path), -1)
FORWARD(int, remove, (const char *path), (path), fails_on_path("remove", path), -1)
FORWARD(int, unlink, (const char *path), (path), fails_on_path("remove", path), -1)
FORWARD(int, rmdir, (const char *path), (path), fails_on_path("remove", path), -1)
FORWARD(int, access, (const char *path, int mode), (path, mode), fails_on_path("stat", path), -1)
FORWARD(int, stat64, (const char *path, void *info), (path, info), fails_on_path("stat", path), -1)
FORWARD(int, lstat64, (const char *path, void *info), (path, info), fails_on_path("stat", path), -1)
FORWARD(int, fstat64, (int fd, void *info), (fd, info), fails("stat", fd), -1)
FORWARD(int, fstatat64, (int fd, const char *name, void *info, int flags), (fd, name, info, flags),
        fails("stat", fd), -1)
FORWARD(DIR *, opendir, (const char *path), (path), fails_on_path("list", path), NULL)
FORWARD(void *, readdir64, (DIR * folder), (folder), fails("list", dirfd(folder)), NULL)
FORWARD(int, scandir64, (const char *path, void *entries, void *select, void *compare),
        (path, entries, select, compare), fails_on_path("list", path), -1)

static long late_thread_ms;

/* Read here, since MPI_Init changes the environment while its threads start. */
__attribute__((constructor)) static void read_lateness(void) {
    late_thread_ms = setting("FAULT_LATE_THREAD_MS");
}

/* Open MPI's progress threads wait in this. */
WRAP(int, event_base_loop, void *base, int flags) {
    static int (*_Atomic next)(void *, int);
    if (!next) next = (int (*)(void *, int))dlsym(RTLD_NEXT, "event_base_loop");
    if (late_thread_ms && syscall(SYS_gettid) != getpid())
        nanosleep(&(struct timespec){late_thread_ms / 1000, late_thread_ms % 1000 * 1000000}, NULL);
    return next(base, flags);
}
