#include "bundle.h"

#include "archive_index.h"
#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "zip.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MEMBER_MARK "\n#file "

enum { MAX_MEMBERS = 100, MAX_NAME_BYTES = 200 };

typedef struct {
    const char *name;
    char *bytes;
    size_t size;
} member;

typedef struct {
    member members[MAX_MEMBERS];
    size_t count;
    qd_arena arena;
} bundle;

static const char *next_mark(const char *at, const char *end) {
    const char *mark = memmem(at, (size_t)(end - at), MEMBER_MARK, strlen(MEMBER_MARK));
    return mark ? mark : end;
}

static qd_status split(fuzz_bytes input, bundle *b) {
    const char *end = input.data + input.size;
    for (const char *at = next_mark(input.data, end); at < end && b->count < MAX_MEMBERS;) {
        const char *name = at + strlen(MEMBER_MARK), *newline = memchr(name, '\n', (size_t)(end - name));
        if (!newline || newline - name > MAX_NAME_BYTES) break;
        at = next_mark(newline + 1, end);
        member *m = &b->members[b->count++];
        m->size = (size_t)(at - newline - 1);
        QD_NEED(m->name = qd_arena_copy(&b->arena, name, (size_t)(newline - name)));
        QD_NEED(m->bytes = qd_arena_copy(&b->arena, newline + 1, m->size));
    }
    return QD_OK;
}

static qd_status create(const char *path, int *fd) {
    *fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return *fd >= 0 ? QD_OK : qd_fail_errno("%s: cannot create it", path);
}

static qd_status write_file(const char *path, const void *bytes, size_t n_bytes) {
    int fd;
    QD_TRY(create(path, &fd));
    return qd_sync_and_close(fd, qd_write_at(fd, bytes, n_bytes, 0, path), path);
}

static qd_status pack_folder(bundle *b) {
    for (const member *m = b->members; m < b->members + b->count; m++) {
        if (!qd_is_inner_path(m->name)) return qd_fail("a member would leave the folder");
        char *path = qd_arena_format(&b->arena, FUZZ_INPUT "/%s", m->name);
        QD_NEED(path);
        for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
            *slash = '\0';
            mkdir(path, 0777);
        }
        QD_TRY(write_file(path, m->bytes, m->size));
    }
    return QD_OK;
}

static qd_status pack_zip(bundle *b) {
    const qd_store store = {QD_STORE_FILE, FUZZ_INPUT, FUZZ_INPUT};
    qd_zip_writer *zip;
    QD_TRY(qd_zip_start(&b->arena, &store, 0, &zip));
    for (const member *m = b->members; m < b->members + b->count; m++)
        QD_TRY(qd_zip_add(zip, m->name, m->bytes, m->size, NULL));
    int fd;
    QD_TRY(create(FUZZ_INPUT, &fd));
    return qd_sync_and_close(fd, qd_zip_write(zip, fd), FUZZ_INPUT);
}

static qd_status write_tar(const bundle *b, size_t first_header_bytes) {
    qd_text tar = {0};
    for (const member *m = b->members; m < b->members + b->count; m++) {
        if (!*m->name) continue;
        qd_tar_add_header(&tar, m->name, m->size, m == b->members ? first_header_bytes : 0);
        qd_text_append(&tar, m->bytes, m->size);
        qd_text_repeat(&tar, '\0', qd_round_up(m->size, QD_TAR_BLOCK_BYTES) - m->size);
    }
    qd_text_repeat(&tar, '\0', QD_TAR_END_BYTES);
    qd_status status = qd_text_status(&tar);
    if (status == QD_OK) status = write_file(FUZZ_INPUT, tar.data, tar.length);
    qd_text_free(&tar);
    return status;
}

static qd_status pack_tar(bundle *b) {
    return write_tar(b, 0);
}

/* Renews all checksums but the slices', which are only compared after a slice is decoded. */
static qd_status pack_archive(bundle *b) {
    enum { MANIFEST = 1, CHECKSUMS, FIRST_FILE };
    const member *checksums = &b->members[CHECKSUMS];
    if (b->count < FIRST_FILE) return qd_fail("too few members");
    size_t n_files = b->count - FIRST_FILE;
    if (checksums->size < n_files * sizeof(uint64_t) + sizeof(qd_checksums_tail))
        return qd_fail("too few checksums");
    char *tail = checksums->bytes + checksums->size - sizeof(qd_checksums_tail);
    for (size_t i = 0; i <= n_files; i++) {
        const member *m = &b->members[i < n_files ? FIRST_FILE + i : MANIFEST];
        memcpy(tail - (n_files - i) * sizeof(uint64_t), &(uint64_t){qd_checksum_of(m->bytes, m->size)},
               sizeof(uint64_t));
    }
    uint64_t self = qd_checksum_of(checksums->bytes, checksums->size - sizeof self);
    memcpy(tail + offsetof(qd_checksums_tail, self), &self, sizeof self);
    return write_tar(b, QD_USER_BLOCK_BYTES);
}

static const struct {
    const char *start;
    qd_status (*pack)(bundle *b);
} containers[] = {{"#bundle folder", pack_folder},
                  {"#bundle zip", pack_zip},
                  {"#bundle tar", pack_tar},
                  {"#bundle qd", pack_archive}};

qd_status fuzz_write_input(fuzz_bytes input) {
    for (size_t i = 0; i < QD_COUNT(containers); i++) {
        size_t length = strlen(containers[i].start);
        if (input.size < length || memcmp(input.data, containers[i].start, length) != 0) continue;
        bundle b = {0};
        qd_status status = split(input, &b);
        if (status == QD_OK) status = containers[i].pack(&b);
        qd_arena_free(&b.arena);
        return status;
    }
    return write_file(FUZZ_INPUT, input.data, input.size);
}
