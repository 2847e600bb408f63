/* The central directory is read by hand, because libarchive shows neither CRCs nor compressed sizes. */
#include "zip.h"

#include "arithmetic.h"
#include "crc.h"
#include "deflate_range.h"
#include "file.h"
#include "stop.h"
#include "zip_records.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    STORED = 0,
    DEFLATED = 8,
    LONG_TAIL_BYTES = sizeof(qd_zip_locator) + sizeof(qd_zip_end_record) + UINT16_MAX,
    MAX_DIRECTORY_BYTES = 1 << 30,
    MAX_DEFLATE_RATIO = 1032,
};

/* The last bytes of the zip. */
typedef struct {
    qd_reader *reader;
    qd_range range;
    qd_text bytes;
    uint64_t offset_bytes;
} zip_tail;

static qd_status fail_directory(void) {
    return qd_fail("its zip directory is malformed; " QD_DAMAGED);
}

static qd_status fail_crc(const qd_zip_member *member) {
    return qd_fail("member '%s' has a wrong CRC; " QD_DAMAGED, member->name);
}

static qd_status load_tail(zip_tail *tail, uint64_t n_bytes) {
    n_bytes = qd_min(n_bytes, tail->range.size_bytes);
    if (n_bytes <= tail->bytes.length) return QD_OK;
    tail->offset_bytes = tail->range.size_bytes - n_bytes;
    tail->bytes.length = 0;
    return qd_range_load(tail->reader, qd_subrange(tail->range, tail->offset_bytes, n_bytes), &tail->bytes);
}

static qd_status read_record(const zip_tail *tail, uint64_t at, size_t n_bytes, void *record) {
    if (!qd_within(at, n_bytes, tail->range.size_bytes)) return fail_directory();
    if (!tail->bytes.data || at < tail->offset_bytes)
        return qd_range_read(tail->reader, tail->range, at, n_bytes, record);
    memcpy(record, tail->bytes.data + (at - tail->offset_bytes), n_bytes);
    return QD_OK;
}

/* A comment may hold anything, so a record whose comment ends with the zip is believed before any other. */
static bool find_end(const zip_tail *tail, bool allows_padding, qd_zip_end_record *end, uint64_t *at) {
    for (size_t n_after = 0; n_after + sizeof *end <= tail->bytes.length; n_after++) {
        size_t start = tail->bytes.length - sizeof *end - n_after;
        memcpy(end, tail->bytes.data + start, sizeof *end);
        *at = tail->offset_bytes + start;
        if (end->signature == QD_ZIP_END &&
            (allows_padding ? end->comment_bytes < n_after : end->comment_bytes == n_after))
            return true;
    }
    return false;
}

/* Gives the end record in its wide form, whichever the zip has. */
static qd_status read_end(zip_tail *tail, qd_zip_end64 *wide) {
    qd_zip_end_record end;
    uint64_t at;
    QD_TRY(load_tail(tail, QD_ZIP_SHORT_TAIL_BYTES));
    if (!find_end(tail, false, &end, &at)) {
        QD_TRY(load_tail(tail, LONG_TAIL_BYTES));
        if (!find_end(tail, false, &end, &at) && !find_end(tail, true, &end, &at))
            return qd_fail("truncated: the zip has no directory at its end; copy or download it again");
    }
    *wide = (qd_zip_end64){.disk = end.disk,
                           .n_entries = end.n_entries,
                           .directory_bytes = end.directory_bytes,
                           .directory_offset_bytes = end.directory_offset_bytes};
    qd_zip_locator locator = {0};
    if (at >= sizeof locator) QD_TRY(read_record(tail, at - sizeof locator, sizeof locator, &locator));
    if (locator.signature == QD_ZIP_LOCATOR) {
        QD_TRY(read_record(tail, at = locator.end64_offset_bytes, sizeof *wide, wide));
        if (wide->signature != QD_ZIP_END64) return fail_directory();
    }
    if (wide->disk != 0) return qd_fail("it is one volume of a split zip; join them with `zip -s 0`");
    if (!qd_within(wide->directory_offset_bytes, wide->directory_bytes, at)) return fail_directory();
    if (wide->directory_bytes > MAX_DIRECTORY_BYTES)
        return qd_fail("its zip directory passes the limit of 1 GiB; save it as several files");
    return QD_OK;
}

static qd_status widen_fields(const char *extras, size_t n_bytes, qd_zip_member *member) {
    qd_zip_extra extra;
    for (size_t at = 0; at + sizeof extra <= n_bytes; at += extra.size_bytes) {
        memcpy(&extra, extras + at, sizeof extra);
        at += sizeof extra;
        if (extra.id != QD_ZIP_EXTRA_ZIP64) continue;
        size_t end = qd_min(n_bytes, at + extra.size_bytes);
        uint64_t *fields[] = {&member->size_bytes, &member->compressed_bytes, &member->header_offset_bytes};
        for (size_t i = 0; i < QD_COUNT(fields); i++) {
            if (*fields[i] != UINT32_MAX) continue;
            if (at + sizeof(uint64_t) > end) return fail_directory();
            memcpy(fields[i], extras + at, sizeof(uint64_t));
            at += sizeof(uint64_t);
        }
        break;
    }
    return QD_OK;
}

static qd_status list_members(qd_zip *zip, const char *directory, const qd_zip_end64 *end) {
    uint64_t n_entries = 0, room_bytes = end->directory_offset_bytes;
    for (size_t at = 0; at < end->directory_bytes; n_entries++) {
        qd_zip_entry entry;
        if (!qd_within(at, sizeof entry, end->directory_bytes)) return fail_directory();
        memcpy(&entry, directory + at, sizeof entry);
        const qd_zip_facts facts = entry.facts;
        const char *name = directory + at + sizeof entry;
        at += sizeof entry + facts.name_bytes + facts.extra_bytes + entry.comment_bytes;
        if (entry.signature != QD_ZIP_ENTRY || at > end->directory_bytes || facts.name_bytes == 0 ||
            memchr(name, '\0', facts.name_bytes))
            return fail_directory();
        qd_zip_member member = {.header_offset_bytes = entry.header_offset_bytes,
                                .compressed_bytes = facts.compressed_bytes,
                                .size_bytes = facts.size_bytes,
                                .crc = facts.crc,
                                .method = facts.method,
                                .flags = facts.flags};
        QD_TRY(widen_fields(name + facts.name_bytes, facts.extra_bytes, &member));
        if (name[facts.name_bytes - 1] == '/' && member.size_bytes == 0) continue;
        QD_NEED(member.name = qd_arena_copy(&zip->arena, name, facts.name_bytes));
        /* Members that share their bytes could make a small zip stand for any amount of work. */
        if (member.compressed_bytes > room_bytes)
            return qd_fail("member '%s' does not fit in the zip beside the others; " QD_DAMAGED, member.name);
        room_bytes -= member.compressed_bytes;
        QD_APPEND(zip->members, member);
    }
    /* Writers without zip64 let the count wrap around. */
    return (uint16_t)n_entries == (uint16_t)end->n_entries || end->n_entries == UINT16_MAX ? QD_OK
                                                                                           : fail_directory();
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const qd_zip_member *const *)a)->name, (*(const qd_zip_member *const *)b)->name);
}

static qd_status sort_members(qd_zip *zip) {
    QD_NEW(&zip->arena, zip->sorted, zip->members.count);
    for (size_t i = 0; i < zip->members.count; i++) zip->sorted[i] = &zip->members.items[i];
    qsort(zip->sorted, zip->members.count, sizeof *zip->sorted, compare_names);
    for (size_t i = 1; i < zip->members.count; i++)
        if (compare_names(&zip->sorted[i - 1], &zip->sorted[i]) == 0)
            return qd_fail("the zip has two members named '%s'; save it again with one",
                           zip->sorted[i]->name);
    return QD_OK;
}

static qd_status read_directory(zip_tail *tail, qd_zip *zip) {
    qd_zip_end64 end;
    QD_TRY(read_end(tail, &end));
    if (end.directory_bytes == 0) return list_members(zip, "", &end);
    uint64_t n_last_bytes = zip->range.size_bytes - end.directory_offset_bytes;
    if (n_last_bytes > end.directory_bytes + 2 * (uint64_t)LONG_TAIL_BYTES) return fail_directory();
    QD_TRY(load_tail(tail, n_last_bytes));
    return list_members(zip, tail->bytes.data + (end.directory_offset_bytes - tail->offset_bytes), &end);
}

qd_status qd_zip_open(qd_reader *reader, qd_range range, qd_zip *zip) {
    zip->range = range;
    zip_tail tail = {.reader = reader, .range = range};
    qd_status status = read_directory(&tail, zip);
    qd_text_free(&tail.bytes);
    return status == QD_OK ? sort_members(zip) : status;
}

void qd_zip_close(qd_zip *zip) {
    free(zip->members.items);
    qd_arena_free(&zip->arena);
    *zip = (qd_zip){0};
}

const qd_zip_member *qd_zip_find(const qd_zip *zip, const char *name) {
    const qd_zip_member *key = &(qd_zip_member){.name = name};
    const qd_zip_member **found =
        zip->sorted ? bsearch(&key, zip->sorted, zip->members.count, sizeof key, compare_names) : NULL;
    return found ? *found : NULL;
}

static const char *method_name(unsigned method) {
    switch (method) {
    case 9:
        return "deflate64";
    case 12:
        return "bzip2";
    case 14:
        return "LZMA";
    case 93:
        return "zstd";
    case 95:
        return "xz";
    default:
        return "an unknown method";
    }
}

/* No CRC covers a name, so only its second copy can show that it is damaged. */
static qd_status check_name(qd_reader *reader, const qd_zip_member *member, qd_range copy) {
    char piece[256];
    bool is_same = copy.size_bytes == strlen(member->name);
    for (uint64_t at = 0, n; is_same && at < copy.size_bytes; at += n) {
        n = qd_min(sizeof piece, copy.size_bytes - at);
        QD_TRY(qd_range_read(reader, copy, at, n, piece));
        is_same = memcmp(piece, member->name + at, n) == 0;
    }
    return is_same ? QD_OK
                   : qd_fail("member '%s' has another name in its own header; " QD_DAMAGED, member->name);
}

/* Where the member's bytes lie, compressed or not. */
static qd_status locate(qd_reader *reader, const qd_zip *zip, const qd_zip_member *member, qd_range *data) {
    if (member->flags & QD_ZIP_FLAG_ENCRYPTED)
        return qd_fail("member '%s' is encrypted; unzip it and zip it again without a password",
                       member->name);
    if (member->method != STORED && member->method != DEFLATED)
        return qd_fail("member '%s' is compressed with %s; unzip it and zip it again with `zip -0`",
                       member->name, method_name(member->method));
    qd_zip_local local = {0};
    uint64_t at = member->header_offset_bytes;
    if (qd_within(at, sizeof local, zip->range.size_bytes))
        QD_TRY(qd_range_read_header(reader, zip->range, at, sizeof local, &local));
    at += sizeof local + local.facts.name_bytes + local.facts.extra_bytes;
    if (local.signature != QD_ZIP_LOCAL || !qd_within(at, member->compressed_bytes, zip->range.size_bytes))
        return qd_fail("member '%s' is not where the zip's directory says; " QD_DAMAGED, member->name);
    QD_TRY(check_name(
        reader, member,
        qd_subrange(zip->range, member->header_offset_bytes + sizeof local, local.facts.name_bytes)));
    if (member->method == STORED ? member->size_bytes != member->compressed_bytes
                                 : member->size_bytes / MAX_DEFLATE_RATIO > member->compressed_bytes)
        return qd_fail("member '%s' claims %" PRIu64 " bytes, which its data cannot hold; " QD_DAMAGED,
                       member->name, member->size_bytes);
    *data = qd_subrange(zip->range, at, member->compressed_bytes);
    return QD_OK;
}

qd_status qd_zip_content(qd_reader *reader, qd_model *model, const qd_zip *zip, const qd_zip_member *member,
                         qd_range *content, qd_crc **crc) {
    *crc = NULL;
    QD_TRY(qd_check_stop());
    QD_TRY(locate(reader, zip, member, content));
    if (member->method == DEFLATED)
        QD_TRY(qd_add_deflate_store(
            model, (qd_store){.size_bytes = member->size_bytes, .compressed = *content}, content));
    if (member->crc == 0 || member->size_bytes == 0) return QD_OK;
    QD_NEW(&model->arena, *crc, 1);
    **crc = (qd_crc){.bytes = *content, .value = member->crc};
    return QD_OK;
}

qd_status qd_zip_load(qd_reader *reader, const qd_zip *zip, const qd_zip_member *member, uint64_t limit_bytes,
                      qd_text *content) {
    qd_range data;
    QD_TRY(locate(reader, zip, member, &data));
    if (member->size_bytes > limit_bytes)
        return qd_fail("member '%s' has %s, which passes the limit of %s for it", member->name,
                       qd_size_figure(member->size_bytes).text, qd_size_figure(limit_bytes).text);
    const qd_store inflated = {QD_STORE_DEFLATE, data.store->path, data.store->label, member->size_bytes,
                               .compressed = data};
    size_t start = content->length;
    QD_TRY(qd_range_load(
        reader,
        member->method == STORED
            ? data
            : (qd_range){.store = &inflated, .offset_bytes = 0, .size_bytes = member->size_bytes},
        content));
    if (member->crc != 0 && member->size_bytes != 0 &&
        member->crc != qd_crc_of(content->data + start, member->size_bytes))
        return fail_crc(member);
    return QD_OK;
}

static qd_status add_to_crc(void *crc, const void *bytes, size_t n_bytes) {
    *(uint32_t *)crc = libdeflate_crc32(*(uint32_t *)crc, bytes, n_bytes);
    return QD_OK;
}

qd_status qd_zip_keep(qd_reader *reader, qd_model *model, const qd_zip *zip, const qd_zip_member *member,
                      const char *name) {
    qd_range content;
    qd_crc *recorded;
    QD_TRY(qd_zip_content(reader, model, zip, member, &content, &recorded));
    qd_side_file file = {.name = name,
                         .size_bytes = content.size_bytes,
                         .store = content.store,
                         .offset_bytes = content.offset_bytes};
    QD_TRY(qd_model_add_file(model, file));
    if (!recorded) return QD_OK;
    uint32_t crc = 0;
    QD_TRY(qd_side_file_stream(&file, add_to_crc, &crc));
    return crc == recorded->value ? QD_OK : fail_crc(member);
}

qd_status qd_zip_read_file(const char *path, qd_model *model, qd_zip_visitor visit) {
    qd_range range;
    QD_TRY(qd_add_file_range(model, path, &range));
    qd_reader reader = {0};
    qd_zip zip = {0};
    qd_status status = qd_zip_open(&reader, range, &zip);
    if (status == QD_OK) status = visit(&reader, model, &zip);
    qd_zip_close(&zip);
    qd_reader_close(&reader);
    size_t length = strlen(path);
    bool names_file = strncmp(qd_message(), path, length) == 0 && qd_message()[length] == ':';
    if (status != QD_OK && !names_file) qd_prefix_message("%s", path);
    return status;
}

static bool starts_with_member(const char *head, size_t n_head_bytes, const char *const *globs) {
    qd_zip_local local;
    memcpy(&local, head, sizeof local);
    char *name = strndup(head + sizeof local, qd_min(local.facts.name_bytes, n_head_bytes - sizeof local));
    bool matches = name && qd_matches_any(name, globs);
    free(name);
    return matches;
}

bool qd_zip_holds(const char *path, const void *head, size_t n_head_bytes, const char *const *globs) {
    if (n_head_bytes < sizeof(qd_zip_local) || memcmp(head, &(uint32_t){QD_ZIP_LOCAL}, sizeof(uint32_t)) != 0)
        return false;
    if (starts_with_member(head, n_head_bytes, globs)) return true;
    qd_model owner = {0};
    qd_reader reader = {0};
    qd_zip zip = {0};
    qd_range range;
    bool holds = false;
    if (qd_add_file_range(&owner, path, &range) == QD_OK) qd_zip_open(&reader, range, &zip);
    for (size_t i = 0; i < zip.members.count && !holds; i++)
        holds = qd_matches_any(zip.members.items[i].name, globs);
    qd_zip_close(&zip);
    qd_reader_close(&reader);
    qd_model_free(&owner);
    return holds;
}
