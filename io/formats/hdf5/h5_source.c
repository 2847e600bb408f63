#include "h5_source.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"
#include "h5_range.h"
#include "h5_skeleton.h"
#include "h5_walk.h"
#include "reader.h"

#include <sys/stat.h>
#include <unistd.h>

#define MAX_DEFLATED_BYTES (64 * QD_MIB)
#define GARBLED "HDF5 made no sense of it; " QD_DAMAGED

typedef struct {
    qd_model *model;
    qd_box whole;
    bool is_embedded; /* in another file */
    size_t first_tensor;
} h5_source;

/* Plain bytes in one piece are read without HDF5. */
static qd_status place(const h5_source *source, const qd_h5_entry *entry, const char *path, qd_array *array) {
    uint64_t n_bytes = qd_array_bytes(array);
    qd_box box = source->whole;
    array->store = box.bytes.store;
    if (qd_dtype_bits(array->dtype) < 8 && n_bytes != entry->n_points)
        return qd_fail("its shape attribute contradicts its size; " QD_DAMAGED);
    if (entry->is_in_one_piece && entry->n_stored_bytes != n_bytes)
        return qd_fail("its shape contradicts the size of its data; " QD_DAMAGED);
    if (n_bytes == 0) return QD_OK;
    if (entry->is_in_one_piece && !qd_within(entry->offset_bytes, n_bytes, box.bytes.size_bytes))
        return qd_fail("its data lies past the end; " QD_DAMAGED);
    if (source->is_embedded) {
        if (!entry->is_in_one_piece)
            return qd_fail("it is not stored in one piece; unzip the HDF5 file and convert that");
        box.bytes = qd_subrange(box.bytes, entry->offset_bytes, n_bytes);
        box.flags = entry->is_little_endian ? 0 : QD_BOX_BIG_ENDIAN;
        return qd_array_set_boxes(&source->model->arena, array, &box, 1);
    }
    if (entry->is_in_one_piece && entry->is_little_endian) {
        array->offset_bytes = entry->offset_bytes;
        return QD_OK;
    }
    array->chunk = entry->chunk;
    QD_NEED(array->dataset = qd_arena_string(&source->model->arena, path));
    return QD_OK;
}

/* The child's heap may have been corrupted, so its reply is checked like any input. */
static qd_status take_tensor(const h5_source *source, qd_parcel *reply) {
    qd_model *model = source->model;
    qd_h5_entry entry;
    uint64_t shape[QD_MAX_DIMS];
    qd_parcel_take(reply, &entry, sizeof entry);
    if (entry.n_dims > QD_MAX_DIMS || (unsigned)entry.dtype >= QD_N_DTYPES) return qd_fail(GARBLED);
    qd_parcel_take(reply, shape, entry.n_dims * sizeof *shape);
    const char *name = qd_parcel_take_string(reply), *path = qd_parcel_take_string(reply);
    if (reply->is_short) return qd_fail(GARBLED);
    if (entry.tied_to != QD_UNTIED) {
        if (entry.tied_to >= model->tensors.count - source->first_tensor) return qd_fail(GARBLED);
        return qd_model_add_tied_name(model, name, source->first_tensor + entry.tied_to);
    }
    qd_tensor *tensor;
    QD_TRY(qd_model_add_tensor(model, name, entry.dtype, shape, entry.n_dims, &tensor));
    QD_TRY_IN(place(source, &entry, path, tensor->parts), "tensor '%s'", name);
    return QD_OK;
}

static qd_status keep_skeleton(qd_model *model, int fd) {
    struct stat info;
    if (fstat(fd, &info) != 0) return qd_fail_errno("cannot examine a file in memory");
    char *bytes;
    QD_NEW(&model->arena, bytes, (size_t)info.st_size);
    QD_TRY(qd_read_at(fd, bytes, (uint64_t)info.st_size, 0, "a file in memory"));
    return qd_model_add_file(
        model,
        (qd_side_file){.name = QD_H5_SKELETON_FILE, .size_bytes = (uint64_t)info.st_size, .bytes = bytes});
}

static qd_status take_reply(const h5_source *source, qd_parcel *reply, int skeleton_fd) {
    for (;;) {
        qd_h5_item item;
        qd_parcel_take(reply, &item, sizeof item);
        if (item == QD_H5_TENSOR)
            QD_TRY(take_tensor(source, reply));
        else if (item == QD_H5_NOTE)
            QD_TRY(qd_model_note(source->model, "%s", qd_parcel_take_string(reply)));
        else if (item == QD_H5_SKELETON)
            return keep_skeleton(source->model, skeleton_fd);
        else
            return item == QD_H5_END && !reply->is_short ? QD_OK : qd_fail(GARBLED);
    }
}

static qd_status read_file(h5_source source, qd_h5_range range) {
    qd_h5_call call = {.fds = {range.fd}, .n_fds = 2};
    QD_TRY(qd_open_scratch(&call.fds[1]));
    qd_parcel_put(&call.request, &range, sizeof range);
    source.first_tensor = source.model->tensors.count;
    qd_status status = qd_h5_child_run(qd_h5_walk, &call);
    if (status == QD_OK) status = take_reply(&source, &call.reply, call.fds[1]);
    close(call.fds[1]);
    qd_h5_call_free(&call);
    return status;
}

qd_status qd_h5_source_open(const char *path, qd_model *model) {
    qd_store *store;
    qd_h5_range range = {0};
    QD_TRY(qd_add_file_store(model, path, QD_STORE_FILE, &store));
    QD_TRY(qd_open_input(path, &range.fd, &store->size_bytes));
    range.size_bytes = store->size_bytes;
    qd_box whole = {.bytes = {.store = store, .size_bytes = store->size_bytes}};
    qd_status status = read_file((h5_source){.model = model, .whole = whole}, range);
    close(range.fd);
    if (status != QD_OK) qd_prefix_message("%s", path);
    return status;
}

/* HDF5 jumps about in a file, and each jump back would inflate it again from its start. */
static qd_status inflate_whole(qd_range content, int *fd) {
    if (content.size_bytes > MAX_DEFLATED_BYTES)
        return qd_fail("it is compressed and passes the limit of 64 MiB for that; unzip it and zip it again "
                       "with `zip -0`");
    qd_reader reader = {0};
    qd_text bytes = {0};
    qd_status status = qd_range_load(&reader, content, &bytes);
    if (status == QD_OK) status = qd_open_scratch(fd);
    if (status == QD_OK) status = qd_write_at(*fd, bytes.data, bytes.length, 0, "a file in memory");
    qd_reader_close(&reader);
    qd_text_free(&bytes);
    return status;
}

qd_status qd_h5_source_open_range(qd_model *model, qd_range content, qd_crc *crc) {
    bool is_plain = content.store->kind == QD_STORE_FILE;
    int fd = -1;
    if (is_plain) QD_TRY(qd_open_input(content.store->path, &fd, &(uint64_t){0}));
    qd_status status = is_plain ? QD_OK : inflate_whole(content, &fd);
    qd_h5_range range = {
        .fd = fd, .offset_bytes = is_plain ? content.offset_bytes : 0, .size_bytes = content.size_bytes};
    h5_source source = {.model = model, .whole = {.bytes = content, .crc = crc}, .is_embedded = true};
    if (status == QD_OK) status = read_file(source, range);
    if (fd >= 0) close(fd);
    return status;
}
