/* A library for LD_PRELOAD that makes a folder look like other storage, and logs what ranks do in it.
 * support/storage.py drives it.
 *
 *   MOCK_FOLDER        the absolute path of the folder
 *   MOCK_LOG           the file that gets a line "RANK EVENT OFFSET BYTES PATH" for each event
 *   MOCK_TRAITS        any of nfs, no-flock, no-range-locks, no-direct-io and over-quota
 *   MOCK_FREE_BYTES    what statfs says is free
 *
 * The events are open, drop-cache, and cached-write, direct-write or locked-write. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { MAX_FILES = 1024 };

/* Each name is that of the function and of its 64-bit twin. See fault_injector.c for the assembler labels. */
#define MOCK(type, name, ...)                                                                                \
    type mock_##name##64(__VA_ARGS__) __asm__(#name "64") __attribute__((alias(#name)));                     \
    type mock_##name(__VA_ARGS__) __asm__(#name);                                                            \
    type mock_##name(__VA_ARGS__)

static struct {
    char *path; /* NULL unless it is in the folder */
    bool is_direct;
    struct flock lock;
} files[MAX_FILES];

static bool is_mocked(int fd) {
    return fd >= 0 && fd < MAX_FILES && files[fd].path;
}

static bool has(int fd, const char *trait) {
    const char *traits = getenv("MOCK_TRAITS");
    return is_mocked(fd) && traits && strstr(traits, trait);
}

static int fail(int error) {
    errno = error;
    return -1;
}

static void record(int fd, const char *event, long offset, size_t n_bytes) {
    if (!is_mocked(fd)) return;
    const char *rank = getenv(getenv("PMIX_RANK") ? "PMIX_RANK" : "PMI_RANK");
    char line[2 * PATH_MAX];
    int length = snprintf(line, sizeof line, "%s %s %ld %zu %s\n", rank ? rank : "0", event, offset, n_bytes,
                          files[fd].path);
    long log = syscall(SYS_openat, AT_FDCWD, getenv("MOCK_LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (log < 0 || syscall(SYS_write, log, line, (size_t)length) != length) abort();
    syscall(SYS_close, log);
}

static int open_and_track(const char *path, int flags, mode_t mode) {
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    const char *folder = getenv("MOCK_FOLDER");
    if (fd < 0 || fd >= MAX_FILES || !folder) return fd;
    static char paths[MAX_FILES][256];
    char link[32], target[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, folder) == target)
        files[fd].path = strncpy(paths[fd], target + strlen(folder), sizeof paths[fd] - 1);
    return fd;
}

MOCK(int, close, int fd) {
    if (is_mocked(fd)) memset(&files[fd], 0, sizeof files[fd]);
    return (int)syscall(SYS_close, fd);
}

MOCK(int, open, const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    int fd = open_and_track(path, flags, mode);
    record(fd, "open", 0, 0);
    return fd;
}

/* What _FORTIFY_SOURCE makes of an open with two arguments. */
MOCK(int, __open64_2, const char *path, int flags) {
    return mock_open(path, flags, 0);
}

MOCK(int, fstatfs, int fd, struct statfs *disk) {
    int result = (int)syscall(SYS_fstatfs, fd, disk);
    const char *free_bytes = getenv("MOCK_FREE_BYTES");
    if (result != 0 || !is_mocked(fd)) return result;
    if (has(fd, "nfs")) disk->f_type = NFS_SUPER_MAGIC;
    if (has(fd, "over-quota")) disk->f_type = EXT4_SUPER_MAGIC;
    if (free_bytes)
        disk->f_bfree = disk->f_bavail = strtoul(free_bytes, NULL, 10) / (unsigned long)disk->f_bsize;
    return 0;
}

MOCK(int, statfs, const char *path, struct statfs *disk) {
    int fd = open_and_track(path, O_PATH | O_CLOEXEC, 0);
    if (fd < 0) return -1;
    int result = mock_fstatfs(fd, disk);
    mock_close(fd);
    return result;
}

MOCK(int, flock, int fd, int operation) {
    return has(fd, "no-flock") ? fail(ENOSYS) : (int)syscall(SYS_flock, fd, operation);
}

MOCK(int, fcntl, int fd, int command, ...) {
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    bool sets_lock = command == F_SETLK || command == F_SETLKW;
    if ((sets_lock || command == F_GETLK) && has(fd, "no-range-locks")) return fail(ENOLCK);
    /* A lock is the process's, whichever descriptor took it. */
    for (int i = 0; sets_lock && is_mocked(fd) && i < MAX_FILES; i++)
        if (is_mocked(i) && strcmp(files[i].path, files[fd].path) == 0)
            files[i].lock = *(struct flock *)argument;
    /* The real file system would want direct I/O aligned. */
    if (command != F_SETFL || !is_mocked(fd)) return (int)syscall(SYS_fcntl, fd, command, argument);
    if (has(fd, "no-direct-io")) return fail(EINVAL);
    files[fd].is_direct = (long)argument & O_DIRECT;
    return 0;
}

MOCK(int, fallocate, int fd, int mode, off_t offset, off_t n_bytes) {
    return has(fd, "over-quota") ? fail(EDQUOT) : (int)syscall(SYS_fallocate, fd, mode, offset, n_bytes);
}

MOCK(int, posix_fadvise, int fd, off_t offset, off_t n_bytes, int advice) {
    if (advice == POSIX_FADV_DONTNEED) record(fd, "drop-cache", offset, (size_t)n_bytes);
    return syscall(SYS_fadvise64, fd, offset, n_bytes, advice) == 0 ? 0 : errno;
}

static void record_write(int fd, off_t offset, size_t n_bytes) {
    struct flock lock = files[fd].lock;
    bool is_locked = lock.l_type == F_WRLCK && lock.l_start <= offset &&
                     offset + (off_t)n_bytes <= lock.l_start + lock.l_len;
    record(fd,
           files[fd].is_direct ? "direct-write"
           : is_locked         ? "locked-write"
                               : "cached-write",
           offset, n_bytes);
}

MOCK(ssize_t, pwrite, int fd, const void *bytes, size_t n_bytes, off_t offset) {
    if (is_mocked(fd)) record_write(fd, offset, n_bytes);
    return syscall(SYS_pwrite64, fd, bytes, n_bytes, offset);
}

MOCK(ssize_t, write, int fd, const void *bytes, size_t n_bytes) {
    if (is_mocked(fd)) record_write(fd, lseek(fd, 0, SEEK_CUR), n_bytes);
    return syscall(SYS_write, fd, bytes, n_bytes);
}

static size_t count_bytes(const struct iovec *parts, int n_parts) {
    size_t n_bytes = 0;
    for (int i = 0; i < n_parts; i++) n_bytes += parts[i].iov_len;
    return n_bytes;
}

MOCK(ssize_t, pwritev, int fd, const struct iovec *parts, int n_parts, off_t offset) {
    if (is_mocked(fd)) record_write(fd, offset, count_bytes(parts, n_parts));
    return syscall(SYS_pwritev, fd, parts, n_parts, offset, 0);
}
