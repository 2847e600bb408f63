/* A library for LD_PRELOAD that stands in for distant storage. A call on a file under the folder SLOW_FOLDER
 * takes SLOW_MICROSECONDS longer. Mapped pages and the kernel's own read-ahead and write-back do not pass
 * through here.
 *
 * Wrappers take libc's names by assembler labels, because its headers rename and inline these functions. Each
 * takes at most six integers or pointers, which travel in registers, so one signature forwards them all. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define DESCRIPTORS "/proc/self/fd/"

typedef const void *word;

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_slow_path(const char *path) {
    const char *folder = getenv("SLOW_FOLDER");
    if (!folder || !path) return false;
    /* MPI-IO is handed files by their descriptors. */
    char target[PATH_MAX] = {0};
    if (starts_with(path, DESCRIPTORS) && readlink(path, target, sizeof target - 1) > 0) path = target;
    return starts_with(path, folder);
}

static bool is_slow_descriptor(intptr_t fd) {
    char path[32];
    snprintf(path, sizeof path, DESCRIPTORS "%d", (int)fd);
    return is_slow_path(path);
}

static bool is_slow_stream(word stream) {
    return stream && is_slow_descriptor(fileno((FILE *)stream));
}

/* This thread's system calls that read or wrote, as the kernel counts them. Asking adds one. */
static long count_transfers(void) {
    char text[512] = {0};
    long fd = syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/io", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || syscall(SYS_read, fd, text, sizeof text - 1) <= 0) abort();
    syscall(SYS_close, fd);
    const char *reads = strstr(text, "syscr:"), *writes = strstr(text, "syscw:");
    if (!reads || !writes) abort();
    return strtol(reads + strlen("syscr:"), NULL, 10) + strtol(writes + strlen("syscw:"), NULL, 10);
}

static void delay(long n_calls) {
    const char *setting = getenv("SLOW_MICROSECONDS");
    long microseconds = setting ? n_calls * strtol(setting, NULL, 10) : 0;
    struct timespec left = {.tv_sec = microseconds / 1000000, .tv_nsec = microseconds % 1000000 * 1000};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) continue;
}

#define WRAP(name, before, after)                                                                            \
    long wrap_##name(word a, word b, word c, word d, word e, word f) __asm__(#name);                         \
    long wrap_##name(word a, word b, word c, word d, word e, word f) {                                       \
        static __typeof__(wrap_##name) *_Atomic next;                                                        \
        int saved_errno = errno;                                                                             \
        if (!next) next = (__typeof__(wrap_##name) *)dlsym(RTLD_NEXT, #name);                                \
        before;                                                                                              \
        errno = saved_errno;                                                                                 \
        long result = next(a, b, c, d, e, f);                                                                \
        saved_errno = errno;                                                                                 \
        after;                                                                                               \
        errno = saved_errno;                                                                                 \
        return result;                                                                                       \
    }

#define DELAY_IF(name, is_slow) WRAP(name, if (is_slow) delay(1), (void)0)
#define BY_PATH(name) DELAY_IF(name, is_slow_path(a))
#define BY_DESCRIPTOR(name) DELAY_IF(name, is_slow_descriptor((intptr_t)a))
#define BY_FOLDER_AND_PATH(name) DELAY_IF(name, is_slow_descriptor((intptr_t)a) || is_slow_path(b))
/* stdio buffers, and makes its system calls where no wrapper sees them, so they are counted. */
#define BY_STREAM(name, stream)                                                                              \
    WRAP(name, long n_before = is_slow_stream(stream) ? count_transfers() + 1 : 0,                           \
         if (n_before) delay(count_transfers() - n_before))
#define WITH_64(BY, name) BY(name) BY(name##64)

WITH_64(BY_PATH, open)
WITH_64(BY_PATH, fopen)
WITH_64(BY_PATH, stat)
WITH_64(BY_PATH, lstat)
WITH_64(BY_PATH, statfs)
WITH_64(BY_PATH, scandir)
BY_PATH(__open_2)
BY_PATH(__open64_2)
BY_PATH(access)
BY_PATH(chmod)
BY_PATH(mkdir)
BY_PATH(opendir)
BY_PATH(remove)
BY_PATH(rename)
BY_PATH(rmdir)
BY_PATH(unlink)

WITH_64(BY_FOLDER_AND_PATH, openat)
WITH_64(BY_FOLDER_AND_PATH, fstatat)
BY_FOLDER_AND_PATH(renameat)
BY_FOLDER_AND_PATH(renameat2)

WITH_64(BY_DESCRIPTOR, pread)
WITH_64(BY_DESCRIPTOR, preadv)
WITH_64(BY_DESCRIPTOR, pwrite)
WITH_64(BY_DESCRIPTOR, pwritev)
WITH_64(BY_DESCRIPTOR, sendfile)
WITH_64(BY_DESCRIPTOR, fallocate)
WITH_64(BY_DESCRIPTOR, ftruncate)
WITH_64(BY_DESCRIPTOR, fstat)
WITH_64(BY_DESCRIPTOR, fstatfs)
WITH_64(BY_DESCRIPTOR, posix_fadvise)
BY_DESCRIPTOR(read)
BY_DESCRIPTOR(readv)
BY_DESCRIPTOR(readahead)
BY_DESCRIPTOR(write)
BY_DESCRIPTOR(writev)
BY_DESCRIPTOR(copy_file_range)
BY_DESCRIPTOR(fsync)
BY_DESCRIPTOR(fdatasync)
BY_DESCRIPTOR(sync_file_range)
BY_DESCRIPTOR(flock)
BY_DESCRIPTOR(close)

BY_STREAM(fread, d)
BY_STREAM(fwrite, d)
BY_STREAM(fseek, a)
BY_STREAM(fseeko, a)
BY_STREAM(fseeko64, a)
BY_STREAM(fflush, a)
BY_STREAM(fclose, a)
