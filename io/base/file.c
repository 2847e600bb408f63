#include "file.h"

#include "arithmetic.h"
#include "checksum.h"
#include "reader.h"
#include "stop.h"
#include "watch.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

bool qd_is_found(int result, const char *label) {
    if (result != 0 && !qd_means_absent(errno)) qd_set_errno_message("%s: cannot examine it", label);
    return result == 0;
}

DIR *qd_open_folder(const char *path) {
    DIR *folder = opendir(path);
    if (!folder && !qd_means_absent(errno)) qd_set_errno_message("%s: cannot list it", path);
    return folder;
}

const struct dirent *qd_next_entry(DIR *folder, const char *label) {
    errno = 0;
    const struct dirent *entry = readdir(folder);
    if (!entry && errno != 0) qd_set_errno_message("%s: cannot list it", label);
    return entry;
}

qd_status qd_examine(const char *path, mode_t *mode) {
    struct stat info;
    *mode = lstat(path, &info) == 0 ? info.st_mode : 0;
    return *mode || qd_means_absent(errno) ? QD_OK : qd_fail_errno("%s: cannot examine it", path);
}

qd_status qd_open_input(const char *path, int *fd, uint64_t *size_bytes) {
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*fd < 0) return qd_fail_errno("%s: cannot open it", path);
    struct stat info;
    qd_status status = fstat(*fd, &info) == 0 ? QD_OK : qd_fail_errno("%s: cannot examine it", path);
    if (status == QD_OK && !S_ISREG(info.st_mode))
        status =
            qd_fail("%s: not a regular file; ranks read at many offsets, so save it to a file first", path);
    if (status == QD_OK) status = qd_watch_file(path, *fd, &info);
    if (status != QD_OK) {
        close(*fd);
        *fd = -1;
        return status;
    }
    *size_bytes = (uint64_t)info.st_size;
    return QD_OK;
}

qd_status qd_read_at(int fd, void *bytes, uint64_t n_bytes, uint64_t offset_bytes, const char *label) {
    for (uint64_t done = 0; done < n_bytes;) {
        ssize_t n = pread(fd, (char *)bytes + done, n_bytes - done, (off_t)(offset_bytes + done));
        if (n < 0 && errno == EINTR) continue;
        if (n < 0) return qd_fail_errno("%s: cannot read it", label);
        if (n == 0)
            return qd_fail("%s: truncated: it ends before byte %" PRIu64 "; copy or download it again", label,
                           offset_bytes + n_bytes);
        done += (uint64_t)n;
    }
    return QD_OK;
}

qd_status qd_write_at(int fd, const void *bytes, uint64_t n_bytes, uint64_t offset_bytes, const char *label) {
    for (uint64_t done = 0; done < n_bytes;) {
        ssize_t n = pwrite(fd, (const char *)bytes + done, n_bytes - done, (off_t)(offset_bytes + done));
        if (n < 0 && errno == EINTR) continue;
        if (n == 0) errno = ENOSPC;
        if (n <= 0) return qd_fail_errno("%s: cannot write it", label);
        done += (uint64_t)n;
    }
    return QD_OK;
}

qd_status qd_sync_and_close(int fd, qd_status status, const char *label) {
    if (status == QD_OK && fsync(fd) != 0) status = qd_fail_errno("%s: cannot sync it", label);
    if (close(fd) != 0 && status == QD_OK) status = qd_fail_errno("%s: cannot close it", label);
    return status;
}

qd_status qd_check_stop_while_writing(uint64_t n_written) {
    enum { WRITES_BETWEEN_CHECKS = 64 };
    return n_written % WRITES_BETWEEN_CHECKS == 0 ? qd_check_stop() : QD_OK;
}

qd_status qd_open_scratch(int *fd) {
    *fd = memfd_create("qdist", MFD_CLOEXEC);
    return *fd >= 0 ? QD_OK : qd_fail_errno("cannot make a file in memory");
}

static bool begins(const void *head, size_t n_bytes, const char *text) {
    return n_bytes >= strlen(text) && strncasecmp(head, text, strlen(text)) == 0;
}

qd_status qd_check_not_placeholder(const void *head, size_t n_bytes, const char *label) {
    if (begins(head, n_bytes, QD_LFS_POINTER))
        return qd_fail("%s: a Git LFS placeholder, not the file itself; run `git lfs pull` in its repository",
                       label);
    if (begins(head, n_bytes, "<!doctype html") || begins(head, n_bytes, "<html"))
        return qd_fail("%s: a web page, not a checkpoint; download the file itself", label);
    return QD_OK;
}

qd_status qd_add_file_store(qd_model *model, const char *path, qd_store_kind kind, qd_store **store) {
    int fd;
    uint64_t size_bytes;
    QD_TRY(qd_open_input(path, &fd, &size_bytes));
    close(fd);
    return qd_model_add_store(model, (qd_store){.kind = kind, .path = path, .size_bytes = size_bytes}, store);
}

qd_status qd_add_side_file(qd_model *model, const char *name, const char *path) {
    qd_store *store;
    QD_TRY(qd_add_file_store(model, path, QD_STORE_FILE, &store));
    QD_TRY_IN(qd_model_add_file(
                  model, (qd_side_file){.name = name, .size_bytes = store->size_bytes, .store = store}),
              "%s", model->path);
    return QD_OK;
}

qd_status qd_add_side_text(qd_model *model, const char *name, const qd_text *content) {
    QD_TRY(qd_text_status(content));
    const void *bytes = qd_arena_copy(&model->arena, content->data, content->length);
    QD_NEED(bytes);
    return qd_model_add_file(model,
                             (qd_side_file){.name = name, .size_bytes = content->length, .bytes = bytes});
}

static qd_status stream_range(const qd_side_file *file, qd_reader *reader, void *buffer,
                              qd_bytes_consumer consume, void *context) {
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    for (uint64_t done = 0, n; done < file->size_bytes; done += n) {
        if (done > 0) QD_TRY(qd_check_stop());
        n = qd_min(QD_MIB, file->size_bytes - done);
        QD_TRY(qd_range_read(reader,
                             (qd_range){.store = file->store,
                                        .offset_bytes = file->offset_bytes,
                                        .size_bytes = file->size_bytes},
                             done, n, buffer));
        qd_checksum_add(&checksum, buffer, n);
        if (consume) QD_TRY(consume(context, buffer, n));
    }
    if (file->checksum && *file->checksum != qd_checksum_value(&checksum))
        return qd_fail("%s: side file '%s': wrong checksum; " QD_DAMAGED, file->store->label, file->name);
    return QD_OK;
}

qd_status qd_side_file_stream(const qd_side_file *file, qd_bytes_consumer consume, void *context) {
    if (file->bytes) return consume ? consume(context, file->bytes, file->size_bytes) : QD_OK;
    qd_reader reader = {0};
    void *buffer = malloc(qd_min(file->size_bytes, QD_MIB) + 1);
    qd_status status = buffer ? stream_range(file, &reader, buffer, consume, context) : qd_fail_memory();
    free(buffer);
    qd_reader_bookmark(&reader, file->store);
    qd_reader_close(&reader);
    return status;
}

static qd_status append_to_text(void *text, const void *bytes, size_t n_bytes) {
    qd_text_append(text, bytes, n_bytes);
    return qd_text_status(text);
}

qd_status qd_side_file_load(const qd_side_file *file, qd_text *content) {
    if (file->size_bytes > QD_MAX_LOADED_BYTES && !qd_is_form_file(file))
        return qd_fail("%s: it passes the limit of 256 MiB for a file that qdist parses; " QD_DAMAGED,
                       file->name);
    QD_TRY(append_to_text(content, "", 0));
    return qd_side_file_stream(file, append_to_text, content);
}

qd_status qd_fail_as_damaged(void) {
    return strchr(qd_message(), ';') ? QD_FAILED : qd_fail("%s; " QD_DAMAGED, qd_message());
}
