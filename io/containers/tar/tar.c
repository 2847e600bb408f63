/* Members are listed with libarchive. Headers are written by hand, since their data comes later. */
#include "tar.h"

#include "arithmetic.h"
#include "file.h"
#include "stop.h"

#include <archive.h>
#include <archive_entry.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_MEMBERS = 10 * 1000 * 1000, MAX_HARD_LINKS = 1000 };

typedef struct {
    qd_tar_stream stream; /* or else these two: */
    qd_reader *reader;
    qd_range range;
    uint64_t at, n_links;
    bool takes_sparse;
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

static la_ssize_t read_stream(struct archive *tar, void *context, const void **bytes) {
    (void)tar;
    tar_input *in = context;
    size_t n_bytes;
    in->status = in->stream.next(in->stream.context, bytes, &n_bytes);
    return in->status == QD_OK ? (la_ssize_t)n_bytes : -1;
}

static la_int64_t skip_bytes(struct archive *tar, void *context, la_int64_t wanted) {
    (void)tar;
    tar_input *in = context;
    uint64_t n = qd_min((uint64_t)wanted, in->range.size_bytes - in->at);
    in->at += n;
    return (la_int64_t)n;
}

/* False if it has holes, other than a last one that the caller allows. */
static bool find_size(struct archive_entry *entry, const tar_input *in, uint64_t *size_bytes) {
    *size_bytes = (uint64_t)archive_entry_size(entry);
    if (archive_entry_sparse_reset(entry) == 0) return true;
    *size_bytes = 0;
    for (la_int64_t offset, length; archive_entry_sparse_next(entry, &offset, &length) == ARCHIVE_OK;) {
        if (length > 0 && (uint64_t)offset != *size_bytes) return false;
        *size_bytes += (uint64_t)length;
    }
    return in->takes_sparse;
}

static qd_status add_member(struct archive *tar, struct archive_entry *entry, tar_input *in, qd_arena *arena,
                            qd_members *members) {
    const char *name = archive_entry_pathname(entry), *target = archive_entry_hardlink(entry);
    if (!name || (!target && archive_entry_filetype(entry) == AE_IFDIR)) return QD_OK;
    qd_member member = {.offset_bytes = (uint64_t)archive_filter_bytes(tar, 0)};
    if (!target && (archive_entry_filetype(entry) != AE_IFREG || !find_size(entry, in, &member.size_bytes)))
        return qd_fail("its member '%s' is a link, a sparse file or a device; pack it again with `tar -h`",
                       name);
    if (members->count == MAX_MEMBERS || (target && ++in->n_links > MAX_HARD_LINKS))
        return qd_fail("it passes the limit of %d members or %d hard links", MAX_MEMBERS, MAX_HARD_LINKS);
    for (size_t i = 0; target && i < members->count; i++)
        if (strcmp(members->items[i].name, target) == 0) member = members->items[i];
    if (target && !member.name) return qd_fail("its member '%s' is a link to a file that it lacks", name);
    QD_NEED(member.name = qd_arena_string(arena, name));
    QD_APPEND(*members, member);
    return in->stream.meet && !target ? in->stream.meet(in->stream.context, &member) : QD_OK;
}

static qd_status list_members(struct archive *tar, tar_input *in, qd_arena *arena, qd_members *members) {
    int result = archive_read_support_format_tar(tar);
    if (result == ARCHIVE_OK)
        result = in->stream.next ? archive_read_open2(tar, in, NULL, read_stream, NULL, NULL)
                                 : archive_read_open2(tar, in, NULL, read_block, skip_bytes, NULL);
    /* A warning means a name outside the locale's character set, which is then given as it is stored. */
    while (result == ARCHIVE_OK || result == ARCHIVE_WARN) {
        struct archive_entry *entry;
        QD_TRY(qd_check_stop());
        result = archive_read_next_header(tar, &entry);
        if (result == ARCHIVE_OK || result == ARCHIVE_WARN)
            QD_TRY(add_member(tar, entry, in, arena, members));
    }
    QD_TRY(in->status);
    if (result == ARCHIVE_EOF) return QD_OK;
    const char *cause = archive_error_string(tar);
    return qd_fail("cannot list the tar (%s); " QD_DAMAGED, cause ? cause : "it is truncated or damaged");
}

static qd_status list(tar_input *in, qd_arena *arena, qd_members *members) {
    struct archive *tar = archive_read_new();
    QD_NEED(tar);
    qd_status status = list_members(tar, in, arena, members);
    archive_read_free(tar);
    return status;
}

qd_status qd_tar_list(qd_reader *reader, qd_range range, qd_arena *arena, qd_members *members) {
    return list(&(tar_input){.reader = reader, .range = range}, arena, members);
}

qd_status qd_tar_list_sparse(qd_reader *reader, qd_range range, qd_arena *arena, qd_members *members) {
    return list(&(tar_input){.reader = reader, .range = range, .takes_sparse = true}, arena, members);
}

qd_status qd_tar_list_stream(qd_tar_stream stream, qd_arena *arena, qd_members *members) {
    return list(&(tar_input){.stream = stream}, arena, members);
}

bool qd_is_tar(const unsigned char *head, size_t n_bytes) {
    enum { MAGIC_OFFSET = 257 };
    return n_bytes >= QD_TAR_BLOCK_BYTES && memcmp(head + MAGIC_OFFSET, "ustar", strlen("ustar")) == 0;
}

/* A ustar header:
 *     0 name[100]  100 mode[8]  108 uid[8]  116 gid[8]  124 size[12]  136 mtime[12]  148 checksum[8]
 *   156 type       257 "ustar\0" "00"
 * A pax header is a member of type 'x' that holds records "LENGTH key=value\n" for the member after it. */

enum { NAME_BYTES = 100 };
#define MAX_OCTAL_SIZE (((uint64_t)1 << 33) - 1)

static void add_ustar(qd_text *out, const char *name, char type, uint64_t size_bytes) {
    char block[QD_TAR_BLOCK_BYTES] = {0};
    memcpy(block, name, strnlen(name, NAME_BYTES));
    snprintf(block + 100, 8, "%07o", type == '5' ? 0755 : 0644);
    snprintf(block + 108, 8, "%07o", 0);
    snprintf(block + 116, 8, "%07o", 0);
    if (size_bytes <= MAX_OCTAL_SIZE) {
        snprintf(block + 124, 12, "%011" PRIo64, size_bytes);
    } else {
        block[124] = (char)0x80; /* marks a big-endian binary number */
        memcpy(block + 128, &(uint64_t){__builtin_bswap64(size_bytes)}, sizeof size_bytes);
    }
    snprintf(block + 136, 12, "%011o", 0);
    memset(block + 148, ' ', 8);
    block[156] = type;
    snprintf(block + 257, 6, "ustar");
    memset(block + 263, '0', 2);
    unsigned sum = 0;
    for (size_t i = 0; i < sizeof block; i++) sum += (unsigned char)block[i];
    snprintf(block + 148, 7, "%06o", sum & 0777777);
    qd_text_append(out, block, sizeof block);
}

static void add_record(qd_text *records, const char *key, const char *value) {
    /* The length counts its own digits. */
    size_t rest = strlen(key) + strlen(value) + 3, length = rest;
    while (length != rest + (size_t)snprintf(NULL, 0, "%zu", length)) length++;
    qd_text_format(records, "%zu %s=%s\n", length, key, value);
}

static bool fits_ustar(const char *name) {
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c >= 0x80) return false;
    return strlen(name) <= NAME_BYTES;
}

static void add_count_record(qd_text *records, const char *key, uint64_t count) {
    char value[24];
    snprintf(value, sizeof value, "%" PRIu64, count);
    add_record(records, key, value);
}

/* Frees the records. The comment comes first, where qd_is_archive looks for it. */
static void add_headers(qd_text *out, qd_text *records, const char *name, uint64_t size_bytes,
                        size_t padded_bytes) {
    size_t n_bytes = padded_bytes ? padded_bytes - 2 * QD_TAR_BLOCK_BYTES : records->length;
    if (n_bytes) add_ustar(out, "PaxHeader", 'x', n_bytes);
    if (padded_bytes) {
        size_t end = out->length + n_bytes - records->length;
        qd_text_format(out, "%zu comment=qdist archive", n_bytes - records->length);
        qd_text_repeat(out, ' ', end - out->length - 1);
        qd_text_add(out, "\n");
    }
    qd_text_append(out, records->data, records->length);
    qd_text_repeat(out, '\0', qd_round_up(n_bytes, QD_TAR_BLOCK_BYTES) - n_bytes);
    add_ustar(out, name, qd_ends_with(name, "/") ? '5' : '0', size_bytes);
    out->failed |= records->failed;
    qd_text_free(records);
}

void qd_tar_add_header(qd_text *out, const char *name, uint64_t size_bytes, size_t padded_bytes) {
    qd_text records = {0};
    if (!fits_ustar(name)) add_record(&records, "path", name);
    if (size_bytes > MAX_OCTAL_SIZE) add_count_record(&records, "size", size_bytes);
    add_headers(out, &records, name, size_bytes > MAX_OCTAL_SIZE ? 0 : size_bytes, padded_bytes);
}

/* This is GNU's sparse format 0.1. A large size stays in the ustar header, because Python's tarfile confuses
 * a pax size with the extracted one. */
void qd_tar_add_sparse_header(qd_text *out, const char *name, uint64_t size_bytes, uint64_t extracted_bytes,
                              size_t padded_bytes) {
    qd_text records = {0};
    char map[64];
    snprintf(map, sizeof map, "0,%" PRIu64 ",%" PRIu64 ",0", size_bytes, extracted_bytes);
    add_count_record(&records, "GNU.sparse.size", extracted_bytes);
    add_count_record(&records, "GNU.sparse.numblocks", 2);
    add_record(&records, "GNU.sparse.map", map);
    add_headers(out, &records, name, size_bytes, padded_bytes);
}
