#include "tree_writer.h"

#include "arithmetic.h"
#include "file.h"
#include "tar.h"

#include <string.h>

/* The room for a pax header's records, apart from the name. */
enum { PAGE_BYTES = 4096, RECORD_BYTES = 128 };

typedef struct tar_entry {
    const char *name;                    /* as the tar has it */
    uint64_t offset_bytes, header_bytes; /* of its header */
    bool is_placed;                      /* its header is padded, and others write its data */
    qd_side_file content;
    struct tar_entry *next;
} tar_entry;

struct qd_tree_writer {
    qd_arena *arena;
    qd_output *output;
    qd_output_file *tar, *open_file; /* one or the other */
    tar_entry *first, *last;
    uint64_t size_bytes;
};

static void add_header(qd_text *out, const tar_entry *entry) {
    qd_tar_add_header(out, entry->name, entry->content.size_bytes,
                      entry->is_placed ? entry->header_bytes : 0);
}

static void advance(qd_tree_writer *writer) {
    const tar_entry *last = writer->last;
    writer->size_bytes =
        last->offset_bytes + last->header_bytes + qd_round_up(last->content.size_bytes, QD_TAR_BLOCK_BYTES);
}

/* `content` is NULL for a member that is placed. */
static qd_status append_entry(qd_tree_writer *writer, const char *name, const qd_side_file *content) {
    tar_entry *entry;
    QD_NEED(name);
    QD_NEW(writer->arena, entry, 1);
    *entry = (tar_entry){name, writer->size_bytes, .is_placed = !content};
    if (content) {
        entry->content = *content;
        qd_text header = {0};
        add_header(&header, entry);
        entry->header_bytes = header.length;
        qd_status status = qd_text_status(&header);
        qd_text_free(&header);
        QD_TRY(status);
    } else {
        uint64_t least_bytes = 2 * QD_TAR_BLOCK_BYTES + RECORD_BYTES + strlen(name);
        entry->header_bytes =
            qd_round_up(entry->offset_bytes + least_bytes, PAGE_BYTES) - entry->offset_bytes;
    }
    *(writer->last ? &writer->last->next : &writer->first) = entry;
    writer->last = entry;
    advance(writer);
    return QD_OK;
}

/* A folder that is entered a second time gets a second entry, which readers accept. */
static qd_status add_to_tar(qd_tree_writer *writer, const char *name, const qd_side_file *content) {
    if (!qd_is_inner_path(name) || qd_may_escape(name))
        return qd_fail("%s: the path '%s' would leave the archive; do not trust the input",
                       writer->tar->store.label, name);
    const char *full = qd_arena_format(writer->arena, "./%s", name);
    QD_NEED(full);
    const char *previous = writer->last ? writer->last->name : "";
    for (const char *slash = strchr(full, '/'); slash; slash = strchr(slash + 1, '/')) {
        size_t length = (size_t)(slash + 1 - full);
        if (strncmp(previous, full, length) != 0)
            QD_TRY(append_entry(writer, qd_arena_copy(writer->arena, full, length), &(qd_side_file){0}));
    }
    return append_entry(writer, full, content);
}

qd_status qd_tree_writer_start(qd_sink *sink, bool is_tar, qd_tree_writer **writer) {
    QD_NEW(&sink->model->arena, *writer, 1);
    **writer = (qd_tree_writer){&sink->model->arena, sink->output};
    return is_tar ? qd_output_create(sink->output, NULL, QD_STORE_FILE, &(*writer)->tar) : QD_OK;
}

qd_status qd_tree_begin_member(qd_tree_writer *writer, const char *name, qd_place *place) {
    if (writer->tar) {
        QD_TRY(add_to_tar(writer, name, NULL));
        *place = (qd_place){writer->tar, writer->size_bytes};
    } else {
        QD_TRY(qd_output_create(writer->output, name, QD_STORE_FILE, &writer->open_file));
        *place = (qd_place){writer->open_file, 0};
    }
    return QD_OK;
}

qd_status qd_tree_end_member(qd_tree_writer *writer, uint64_t size_bytes) {
    if (!writer->tar) return qd_output_seal(writer->open_file, size_bytes);
    writer->last->content.size_bytes = size_bytes;
    advance(writer);
    return QD_OK;
}

qd_status qd_tree_add_file(qd_tree_writer *writer, const char *name, const qd_side_file *content) {
    return writer->tar ? add_to_tar(writer, name, content) : qd_output_copy(writer->output, name, content);
}

qd_status qd_tree_add_bytes(qd_tree_writer *writer, const char *name, const void *bytes, size_t n_bytes) {
    if (n_bytes == 0) bytes = "";
    if (writer->tar) QD_NEED(bytes = qd_arena_copy(writer->arena, bytes, n_bytes));
    return qd_tree_add_file(writer, name, &(qd_side_file){.size_bytes = n_bytes, .bytes = bytes});
}

qd_status qd_tree_writer_end(qd_tree_writer *writer) {
    return writer->tar ? qd_output_seal(writer->tar, writer->size_bytes + QD_TAR_END_BYTES) : QD_OK;
}

qd_status qd_tree_write_at(qd_place place, qd_status (*write)(const void *context, int fd),
                           const void *context) {
    QD_TRY(qd_output_reopen(place.file));
    QD_TRY(write(context, place.file->fd));
    return qd_output_seal(place.file, place.file->store.size_bytes);
}

static qd_status write_and_advance(void *context, const void *bytes, size_t n_bytes) {
    qd_place *place = context;
    place->offset_bytes += n_bytes;
    return qd_output_write(place->file, bytes, n_bytes, place->offset_bytes - n_bytes);
}

/* The file is zeros already, which serves as the padding and the end. */
static qd_status write_entries(const void *context, int fd) {
    (void)fd;
    const qd_tree_writer *writer = context;
    qd_text header = {0};
    qd_status status = QD_OK;
    for (const tar_entry *entry = writer->first; entry && status == QD_OK; entry = entry->next) {
        qd_place place = {writer->tar, entry->offset_bytes};
        header.length = 0;
        add_header(&header, entry);
        status = qd_text_status(&header);
        if (status == QD_OK) status = write_and_advance(&place, header.data, header.length);
        if (status == QD_OK && !entry->is_placed && entry->content.size_bytes > 0)
            status = qd_side_file_stream(&entry->content, write_and_advance, &place);
    }
    qd_text_free(&header);
    return status;
}

qd_status qd_tree_writer_finish(const qd_tree_writer *writer) {
    return writer->tar ? qd_tree_write_at((qd_place){writer->tar, 0}, write_entries, writer) : QD_OK;
}
