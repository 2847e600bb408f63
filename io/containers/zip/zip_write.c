/* Stored members, with no time or owner, so that equal content gives equal bytes. */
#include "zip.h"

#include "arithmetic.h"
#include "crc.h"
#include "file.h"
#include "zip_records.h"

#include <string.h>
#include <sys/stat.h>

enum {
    ALIGNMENT_BYTES = 64,
    EXTRA_PADDING = 'F' | 'B' << 8, /* as torch has it */
    VERSION_PLAIN = 20,
    VERSION_ZIP64 = 45,
    MADE_ON_UNIX = 3 << 8,
    FIRST_DAY_OF_1980 = 1 << 5 | 1,
    FLUSH_BYTES = 1 << 20,
};

typedef struct member {
    struct member *next;
    const char *name;
    const void *head;
    size_t n_head_bytes;
    const uint32_t *body_crc;
    struct file_copy *copy;
    uint64_t header_offset_bytes, data_offset_bytes, size_bytes;
} member;

typedef struct file_copy {
    qd_side_file original;
    uint32_t crc;
} file_copy;

struct qd_zip_writer {
    qd_arena *arena;
    const qd_store *store;
    uint64_t offset_bytes;
    member *first, *last;
    uint64_t n_members, members_bytes, directory_bytes;
};

/* The numbers that need a zip64 extra field. */
typedef struct {
    uint64_t values[3];
    size_t count;
} wide_fields;

static wide_fields wide_fields_of(const member *m, bool is_local) {
    wide_fields wide = {.values = {m->size_bytes, m->size_bytes},
                        .count = m->size_bytes >= UINT32_MAX ? 2 : 0};
    if (!is_local && m->header_offset_bytes >= UINT32_MAX) wide.values[wide.count++] = m->header_offset_bytes;
    return wide;
}

static size_t wide_bytes(wide_fields wide) {
    return wide.count ? sizeof(qd_zip_extra) + wide.count * sizeof(uint64_t) : 0;
}

static uint32_t narrow(uint64_t value) {
    return (uint32_t)qd_min(value, UINT32_MAX);
}

qd_status qd_zip_start(qd_arena *arena, const qd_store *store, uint64_t offset_bytes,
                       qd_zip_writer **writer) {
    QD_NEW(arena, *writer, 1);
    **writer = (qd_zip_writer){arena, store, offset_bytes};
    return QD_OK;
}

qd_status qd_zip_add_body(qd_zip_writer *writer, const char *name, const void *head, size_t n_head_bytes,
                          qd_zip_body *body) {
    size_t n_name_bytes = strlen(name);
    if (n_name_bytes > UINT16_MAX) return qd_fail("a name is too long for a zip; shorten it with --rename");
    member *m;
    QD_NEW(writer->arena, m, 1);
    QD_NEED(m->name = qd_arena_string(writer->arena, name));
    QD_NEED(m->head = qd_arena_copy(writer->arena, head, n_head_bytes));
    m->n_head_bytes = n_head_bytes;
    m->body_crc = body->crc;
    m->size_bytes = n_head_bytes + body->size_bytes;
    m->header_offset_bytes = writer->members_bytes;
    m->data_offset_bytes = qd_round_up(m->header_offset_bytes + sizeof(qd_zip_local) + n_name_bytes +
                                           wide_bytes(wide_fields_of(m, true)) + sizeof(qd_zip_extra),
                                       ALIGNMENT_BYTES);
    if (!qd_within(m->data_offset_bytes, m->size_bytes, INT64_MAX / 2))
        return qd_fail("the output would be larger than any file; leave tensors out with --exclude");
    body->offset_bytes = writer->offset_bytes + m->data_offset_bytes + n_head_bytes;
    writer->members_bytes = m->data_offset_bytes + m->size_bytes;
    writer->directory_bytes += sizeof(qd_zip_entry) + n_name_bytes + wide_bytes(wide_fields_of(m, false));
    writer->n_members++;
    *(writer->last ? &writer->last->next : &writer->first) = m;
    writer->last = m;
    return QD_OK;
}

qd_status qd_zip_add(qd_zip_writer *writer, const char *name, const void *head, size_t n_head_bytes,
                     qd_tensor *tensor) {
    if (!tensor) return qd_zip_add_body(writer, name, head, n_head_bytes, &(qd_zip_body){0});
    qd_array *data = &tensor->parts[0];
    qd_zip_body body = {.size_bytes = qd_array_bytes(data), .crc = &data->crc};
    QD_TRY(qd_zip_add_body(writer, name, head, n_head_bytes, &body));
    data->store = writer->store;
    data->offset_bytes = body.offset_bytes;
    return QD_OK;
}

qd_status qd_zip_add_file(qd_zip_writer *writer, const char *name, const qd_side_file *file) {
    file_copy *copy;
    QD_NEW(writer->arena, copy, 1);
    copy->original = *file;
    QD_TRY(qd_zip_add_body(writer, name, NULL, 0,
                           &(qd_zip_body){.size_bytes = file->size_bytes, .crc = &copy->crc}));
    writer->last->copy = copy;
    return QD_OK;
}

static bool needs_end64(const qd_zip_writer *writer) {
    return writer->n_members >= UINT16_MAX || writer->members_bytes + writer->directory_bytes >= UINT32_MAX;
}

uint64_t qd_zip_end(qd_zip_writer *writer) {
    return writer->members_bytes + writer->directory_bytes + sizeof(qd_zip_end_record) +
           (needs_end64(writer) ? sizeof(qd_zip_end64) + sizeof(qd_zip_locator) : 0);
}

static qd_zip_facts facts_of(const member *m, size_t n_extra_bytes) {
    uint32_t crc = qd_crc_share(qd_crc_of(m->head, m->n_head_bytes), m->size_bytes - m->n_head_bytes);
    return (qd_zip_facts){.version_needed = wide_fields_of(m, false).count ? VERSION_ZIP64 : VERSION_PLAIN,
                          .flags = qd_is_utf8(m->name) ? QD_ZIP_FLAG_UTF8 : 0,
                          .date = FIRST_DAY_OF_1980,
                          .crc = m->body_crc ? crc ^ *m->body_crc : crc,
                          .compressed_bytes = narrow(m->size_bytes),
                          .size_bytes = narrow(m->size_bytes),
                          .name_bytes = (uint16_t)strlen(m->name),
                          .extra_bytes = (uint16_t)n_extra_bytes};
}

static void add_extra_header(qd_text *out, uint16_t id, size_t n_bytes) {
    qd_zip_extra extra = {.id = id, .size_bytes = (uint16_t)n_bytes};
    qd_text_append(out, &extra, sizeof extra);
}

static void add_name(qd_text *out, const member *m, wide_fields wide) {
    qd_text_add(out, m->name);
    if (wide.count == 0) return;
    add_extra_header(out, QD_ZIP_EXTRA_ZIP64, wide.count * sizeof(uint64_t));
    qd_text_append(out, wide.values, wide.count * sizeof(uint64_t));
}

static void add_local_header(qd_text *out, const member *m) {
    wide_fields wide = wide_fields_of(m, true);
    size_t n_extra_bytes =
        m->data_offset_bytes - m->header_offset_bytes - sizeof(qd_zip_local) - strlen(m->name);
    size_t n_padding_bytes = n_extra_bytes - wide_bytes(wide) - sizeof(qd_zip_extra);
    qd_zip_local local = {.signature = QD_ZIP_LOCAL, .facts = facts_of(m, n_extra_bytes)};
    qd_text_append(out, &local, sizeof local);
    add_name(out, m, wide);
    add_extra_header(out, EXTRA_PADDING, n_padding_bytes);
    qd_text_repeat(out, 'Z', n_padding_bytes);
}

static void add_entry(qd_text *out, const member *m) {
    wide_fields wide = wide_fields_of(m, false);
    qd_zip_entry entry = {.signature = QD_ZIP_ENTRY,
                          .version_made = MADE_ON_UNIX | VERSION_ZIP64,
                          .facts = facts_of(m, wide_bytes(wide)),
                          .external_attributes = (uint32_t)(S_IFREG | 0644) << 16,
                          .header_offset_bytes = narrow(m->header_offset_bytes)};
    qd_text_append(out, &entry, sizeof entry);
    add_name(out, m, wide);
}

static void add_end(qd_text *out, const qd_zip_writer *writer) {
    if (needs_end64(writer)) {
        qd_zip_end64 wide = {.signature = QD_ZIP_END64,
                             .rest_bytes = sizeof wide - offsetof(qd_zip_end64, version_made),
                             .version_made = MADE_ON_UNIX | VERSION_ZIP64,
                             .version_needed = VERSION_ZIP64,
                             .n_entries_on_disk = writer->n_members,
                             .n_entries = writer->n_members,
                             .directory_bytes = writer->directory_bytes,
                             .directory_offset_bytes = writer->members_bytes};
        qd_zip_locator locator = {.signature = QD_ZIP_LOCATOR,
                                  .end64_disk = 0,
                                  .end64_offset_bytes = writer->members_bytes + writer->directory_bytes,
                                  .n_disks = 1};
        qd_text_append(out, &wide, sizeof wide);
        qd_text_append(out, &locator, sizeof locator);
    }
    uint16_t n_entries = (uint16_t)qd_min(writer->n_members, UINT16_MAX);
    qd_zip_end_record end = {.signature = QD_ZIP_END,
                             .n_entries_on_disk = n_entries,
                             .n_entries = n_entries,
                             .directory_bytes = narrow(writer->directory_bytes),
                             .directory_offset_bytes = narrow(writer->members_bytes)};
    qd_text_append(out, &end, sizeof end);
}

/* Consecutive bytes that wait for one write. */
typedef struct {
    qd_text bytes;
    uint64_t offset_bytes;
    int fd;
    const char *label;
} pending_write;

static qd_status flush(pending_write *pending, uint64_t n_skipped_bytes) {
    QD_TRY(qd_text_status(&pending->bytes));
    QD_TRY(qd_write_at(pending->fd, pending->bytes.data, pending->bytes.length, pending->offset_bytes,
                       pending->label));
    pending->offset_bytes += pending->bytes.length + n_skipped_bytes;
    pending->bytes.length = 0;
    return QD_OK;
}

typedef struct {
    const pending_write *zip;
    uint64_t offset_bytes;
    uint32_t crc;
} copy_cursor;

static qd_status copy_piece(void *context, const void *bytes, size_t n_bytes) {
    copy_cursor *cursor = context;
    cursor->crc = libdeflate_crc32(cursor->crc, bytes, n_bytes);
    cursor->offset_bytes += n_bytes;
    return qd_write_at(cursor->zip->fd, bytes, n_bytes, cursor->offset_bytes - n_bytes, cursor->zip->label);
}

static qd_status write_records(const qd_zip_writer *writer, pending_write *pending) {
    qd_text *out = &pending->bytes;
    size_t n_written = 0;
    for (const member *m = writer->first; m; m = m->next) {
        QD_TRY(qd_check_stop_while_writing(++n_written));
        if (m->copy) {
            copy_cursor cursor = {.zip = pending,
                                  .offset_bytes = writer->offset_bytes + m->data_offset_bytes};
            QD_TRY(qd_side_file_stream(&m->copy->original, copy_piece, &cursor));
            m->copy->crc = cursor.crc;
        }
        add_local_header(out, m);
        qd_text_append(out, m->head, m->n_head_bytes);
        uint64_t n_body_bytes = m->size_bytes - m->n_head_bytes;
        if (n_body_bytes > 0 || out->length >= FLUSH_BYTES) QD_TRY(flush(pending, n_body_bytes));
    }
    for (const member *m = writer->first; m; m = m->next) {
        add_entry(out, m);
        if (out->length >= FLUSH_BYTES) QD_TRY(flush(pending, 0));
    }
    add_end(out, writer);
    return flush(pending, 0);
}

qd_status qd_zip_write(const qd_zip_writer *writer, int fd) {
    pending_write pending = {.offset_bytes = writer->offset_bytes, .fd = fd, .label = writer->store->label};
    qd_status status = write_records(writer, &pending);
    qd_text_free(&pending.bytes);
    return status;
}
