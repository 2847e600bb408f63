#include "tar.h"

#include "arithmetic.h"
#include "file.h"

#include <archive.h>
#include <archive_entry.h>
#include <string.h>

enum { MAX_MEMBERS = 10 * 1000 * 1000, MAX_HARD_LINKS = 1000 };

typedef struct {
    qd_reader *reader;
    qd_range range;
    uint64_t at, n_links;
    qd_status status;
    char block[8 * QD_TAR_BLOCK_BYTES];
} tar_input;

static la_ssize_t read_block(struct archive *tar, void *context, const void **bytes) {
    (void)tar;
    tar_input *in = context;
    uint64_t n = qd_min(sizeof in->block, in->range.size_bytes - in->at);
    if ((in->status = qd_range_read(in->reader, in->range, in->at, n, in->block)) != QD_OK) return -1;
    in->at += n;
    *bytes = in->block;
    return (la_ssize_t)n;
}

static la_int64_t skip_bytes(struct archive *tar, void *context, la_int64_t wanted) {
    (void)tar;
    tar_input *in = context;
    uint64_t n = qd_min((uint64_t)wanted, in->range.size_bytes - in->at);
    in->at += n;
    return (la_int64_t)n;
}

static qd_status add_member(struct archive *tar, struct archive_entry *entry, tar_input *in, qd_arena *arena,
                            qd_members *members) {
    const char *name = archive_entry_pathname(entry), *target = archive_entry_hardlink(entry);
    if (!name || (!target && archive_entry_filetype(entry) == AE_IFDIR)) return QD_OK;
    if (!target && (archive_entry_filetype(entry) != AE_IFREG || archive_entry_sparse_count(entry) > 0))
        return qd_fail("its member '%s' is a link, a sparse file or a device; pack it again with `tar -h`",
                       name);
    if (members->count == MAX_MEMBERS || (target && ++in->n_links > MAX_HARD_LINKS))
        return qd_fail("it passes the limit of %d members or %d hard links", MAX_MEMBERS, MAX_HARD_LINKS);
    qd_member member = {NULL, (uint64_t)archive_filter_bytes(tar, 0), (uint64_t)archive_entry_size(entry)};
    for (size_t i = 0; target && i < members->count; i++)
        if (strcmp(members->items[i].name, target) == 0) member = members->items[i];
    if (target && !member.name) return qd_fail("its member '%s' is a link to a file that it lacks", name);
    QD_NEED(member.name = qd_arena_string(arena, name));
    QD_APPEND(*members, member);
    return QD_OK;
}

static qd_status list_members(struct archive *tar, tar_input *in, qd_arena *arena, qd_members *members) {
    int result = archive_read_support_format_tar(tar);
    if (result == ARCHIVE_OK) result = archive_read_open2(tar, in, NULL, read_block, skip_bytes, NULL);
    /* A warning means a name outside the locale's character set, which is then given as it is stored. */
    while (result == ARCHIVE_OK || result == ARCHIVE_WARN) {
        struct archive_entry *entry;
        result = archive_read_next_header(tar, &entry);
        if (result == ARCHIVE_OK || result == ARCHIVE_WARN)
            QD_TRY(add_member(tar, entry, in, arena, members));
    }
    QD_TRY(in->status);
    if (result == ARCHIVE_EOF) return QD_OK;
    const char *cause = archive_error_string(tar);
    return qd_fail("cannot list the tar (%s); " QD_DAMAGED, cause ? cause : "it is truncated or damaged");
}

qd_status qd_tar_list(qd_reader *reader, qd_range range, qd_arena *arena, qd_members *members) {
    struct archive *tar = archive_read_new();
    QD_NEED(tar);
    qd_status status = list_members(tar, &(tar_input){.reader = reader, .range = range}, arena, members);
    archive_read_free(tar);
    return status;
}

bool qd_is_tar(const unsigned char *head, size_t n_bytes) {
    enum { MAGIC_OFFSET = 257 };
    return n_bytes >= QD_TAR_BLOCK_BYTES && memcmp(head + MAGIC_OFFSET, "ustar", strlen("ustar")) == 0;
}
