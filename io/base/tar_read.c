#include "tar.h"

#include <archive.h>
#include <archive_entry.h>
#include <unistd.h>

enum { MAX_MEMBERS = 10 * 1000 * 1000 };

static qd_status list_members(struct archive *tar, int fd, qd_arena *arena, qd_members *members) {
    int result = archive_read_support_format_tar(tar);
    if (result == ARCHIVE_OK) result = archive_read_open_fd(tar, fd, 8 * QD_TAR_BLOCK_BYTES);
    struct archive_entry *entry;
    /* A warning means a name outside the locale's character set, which is then given as it is stored. */
    while (result >= ARCHIVE_WARN && (result = archive_read_next_header(tar, &entry)) != ARCHIVE_EOF) {
        if (result != ARCHIVE_OK && result != ARCHIVE_WARN) break;
        if (archive_entry_filetype(entry) != AE_IFREG || !archive_entry_pathname(entry)) continue;
        if (members->count == MAX_MEMBERS) return qd_fail("it passes the limit of %d members", MAX_MEMBERS);
        qd_member member = {qd_arena_string(arena, archive_entry_pathname(entry)),
                            (uint64_t)archive_filter_bytes(tar, 0), (uint64_t)archive_entry_size(entry)};
        QD_NEED(member.name);
        QD_APPEND(*members, member);
    }
    if (result == ARCHIVE_EOF) return QD_OK;
    const char *cause = archive_error_string(tar);
    return qd_fail("cannot list the tar (%s)", cause ? cause : "it is truncated or damaged");
}

qd_status qd_tar_list(int fd, qd_arena *arena, qd_members *members) {
    if (lseek(fd, 0, SEEK_SET) != 0) return qd_fail_errno("cannot seek in it");
    struct archive *tar = archive_read_new();
    QD_NEED(tar);
    qd_status status = list_members(tar, fd, arena, members);
    archive_read_free(tar);
    return status;
}
