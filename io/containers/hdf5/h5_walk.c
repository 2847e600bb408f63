#include "h5_walk.h"

#include "arithmetic.h"
#include "file.h"
#include "h5_range.h"
#include "h5_skeleton.h"
#include "h5_types.h"
#include "names.h"

#include <search.h>
#include <string.h>
#include <unistd.h>

#define MAX_SKELETON_BYTES (256 * QD_MIB)

/* An object that has been met through one of its hard links. */
typedef struct {
    uint64_t address;
    const char *path;
    size_t tensor; /* or QD_UNTIED */
} known_object;

typedef struct {
    qd_model model; /* only for its arena and its notes */
    qd_parcel *reply;
    size_t n_tensors;
    qd_h5_copier copier;
    bool has_escapes;
    void *known; /* a tsearch tree */
    uint64_t other_bytes;
    qd_mention others, links, external_links;
    qd_text name;
    qd_status status;
} h5_walk;

static int compare_addresses(const void *a, const void *b) {
    uint64_t x = ((const known_object *)a)->address, y = ((const known_object *)b)->address;
    return (x > y) - (x < y);
}

static qd_chunking chunking_of(hid_t dataset, const hsize_t *extents, qd_dtype dtype) {
    hid_t creation = H5Dget_create_plist(dataset);
    hsize_t chunk[H5S_MAX_RANK];
    int n_dims = H5Pget_layout(creation) == H5D_CHUNKED ? H5Pget_chunk(creation, H5S_MAX_RANK, chunk) : 0;
    uint64_t n_bytes = n_dims > 0 ? qd_dtype_bytes(dtype, 1) : 0;
    for (int i = 0; i < n_dims; i++) n_bytes *= chunk[i];
    bool cuts_rows = n_dims > 1 && chunk[n_dims - 1] < extents[n_dims - 1];
    qd_chunking chunking = {.n_bytes = (uint32_t)qd_min(n_bytes, UINT32_MAX),
                            .n_cols = cuts_rows ? (uint32_t)chunk[n_dims - 1] : 0,
                            .is_compressed = H5Pget_nfilters(creation) > 0};
    H5Pclose(creation);
    return chunking;
}

typedef struct {
    qd_arena arena;
    uint64_t n_bytes;
} counted_memory;

static void *allocate_counted(size_t n_bytes, void *context) {
    counted_memory *memory = context;
    memory->n_bytes += n_bytes;
    return memory->n_bytes > MAX_SKELETON_BYTES ? NULL : qd_arena_allocate(&memory->arena, n_bytes, 1);
}

/* On a scalar, such as a single string, HDF5 1.10's H5Dvlen_get_buf_size overruns the heap. */
static uint64_t scalar_variable_bytes(hid_t dataset, hid_t type) {
    counted_memory memory = {0};
    hid_t transfer = H5Pcreate(H5P_DATASET_XFER);
    H5Pset_vlen_mem_manager(transfer, allocate_counted, &memory, NULL, NULL);
    void *value = allocate_counted(H5Tget_size(type), &memory);
    if (value) H5Dread(dataset, type, H5S_ALL, H5S_ALL, transfer, value);
    H5Pclose(transfer);
    qd_arena_free(&memory.arena);
    return memory.n_bytes;
}

static uint64_t other_dataset_bytes(hid_t dataset, hid_t space) {
    hid_t type = H5Dget_type(dataset);
    hsize_t n_bytes = H5Dget_storage_size(dataset), n_variable_bytes = 0;
    bool is_variable = n_bytes > 0 && n_bytes <= MAX_SKELETON_BYTES &&
                       (H5Tdetect_class(type, H5T_VLEN) > 0 || H5Tis_variable_str(type) > 0);
    if (is_variable && H5Sget_simple_extent_type(space) == H5S_SCALAR)
        n_variable_bytes = scalar_variable_bytes(dataset, type);
    else if (is_variable)
        H5Dvlen_get_buf_size(dataset, type, space, &n_variable_bytes);
    H5Tclose(type);
    return qd_min(n_bytes, MAX_SKELETON_BYTES + 1) + n_variable_bytes;
}

static void put_item(h5_walk *walk, qd_h5_item item) {
    qd_parcel_put(walk->reply, &item, sizeof item);
}

static qd_status put_tensor(h5_walk *walk, qd_h5_entry entry, const uint64_t *shape, const char *path) {
    if (walk->n_tensors++ == QD_MAX_TENSORS)
        return qd_fail("it passes the limit of %d tensors; split it", QD_MAX_TENSORS);
    put_item(walk, QD_H5_TENSOR);
    qd_parcel_put(walk->reply, &entry, sizeof entry);
    qd_parcel_put(walk->reply, shape, entry.n_dims * sizeof *shape);
    qd_parcel_put_string(walk->reply, walk->name.data);
    qd_parcel_put_string(walk->reply, path);
    return qd_text_status(&walk->reply->bytes);
}

static void locate(hid_t dataset, qd_h5_entry *entry) {
    hid_t type = H5Dget_type(dataset), little_endian = qd_h5_memory_type(dataset),
          creation = H5Dget_create_plist(dataset);
    entry->is_little_endian = H5Tequal(type, little_endian) > 0;
    /* After a user block, data that was never written has an offset too. */
    if (H5Pget_layout(creation) == H5D_CONTIGUOUS) entry->n_stored_bytes = H5Dget_storage_size(dataset);
    entry->is_in_one_piece = entry->n_stored_bytes > 0;
    if (entry->is_in_one_piece) entry->offset_bytes = H5Dget_offset(dataset);
    H5Pclose(creation);
    H5Tclose(little_endian);
    H5Tclose(type);
}

static qd_status add_tensor(h5_walk *walk, known_object *object, hid_t dataset, hid_t space, qd_dtype dtype) {
    hsize_t extents[H5S_MAX_RANK], limits[H5S_MAX_RANK];
    uint64_t shape[QD_MAX_DIMS];
    int n_dims = H5Sget_simple_extent_dims(space, extents, limits);
    for (int i = 0; i < n_dims; i++) {
        if (extents[i] > limits[i])
            return qd_fail("tensor '%s': its shape passes its own maximum; " QD_DAMAGED, walk->name.data);
        shape[i] = extents[i];
    }
    if (qd_dtype_bits(dtype) < 8) n_dims = qd_h5_read_counts(dataset, QD_H5_SHAPE, shape, QD_MAX_DIMS);
    QD_TRY(qd_h5_status());
    if (n_dims < 0)
        return qd_fail("tensor '%s': its shape attribute is missing; " QD_DAMAGED, walk->name.data);
    qd_h5_entry entry = {.tied_to = QD_UNTIED,
                         .dtype = dtype,
                         .n_dims = (uint32_t)n_dims,
                         .n_points = (uint64_t)H5Sget_simple_extent_npoints(space),
                         .chunk = chunking_of(dataset, extents, dtype)};
    locate(dataset, &entry);
    object->tensor = walk->n_tensors;
    QD_TRY(put_tensor(walk, entry, shape, object->path));
    return qd_h5_add_placeholder(&walk->copier, object->path, dataset);
}

static qd_status add_dataset(h5_walk *walk, known_object *object, hid_t dataset, const H5L_info_t *link) {
    QD_TRY_IN(qd_h5_check_storage(dataset), "tensor '%s'", walk->name.data);
    qd_h5_scope scope = {0};
    hid_t space = qd_h5_keep(&scope, H5Dget_space(dataset));
    qd_status status = QD_OK;
    qd_dtype dtype;
    if (H5Sget_simple_extent_type(space) != H5S_NULL && qd_h5_dtype_of(dataset, &dtype))
        return qd_h5_leave(&scope, add_tensor(walk, object, dataset, space, dtype));

    if (H5Tdetect_class(qd_h5_keep(&scope, H5Dget_type(dataset)), H5T_REFERENCE) > 0) {
        walk->copier.n_references++;
        return qd_h5_leave(&scope, QD_OK);
    }
    qd_mention_add(&walk->others, object->path);
    walk->other_bytes += other_dataset_bytes(dataset, space);
    if (walk->other_bytes > MAX_SKELETON_BYTES)
        status =
            qd_fail("dataset '%s': its type is no tensor's, and such datasets pass the limit of 256 MiB; "
                    "remove it or change its type",
                    object->path);
    return qd_h5_leave(&scope, status != QD_OK ? status : qd_h5_copy_link(&walk->copier, object->path, link));
}

static qd_status add_object(h5_walk *walk, known_object *object, const H5L_info_t *link) {
    qd_h5_scope scope = {0};
    hid_t id = qd_h5_keep(&scope, H5Oopen(walk->copier.from, object->path, H5P_DEFAULT));
    if (H5Iget_type(id) == H5I_DATASET) return qd_h5_leave(&scope, add_dataset(walk, object, id, link));
    if (H5Aexists(id, QD_H5_SCHEME) > 0 && H5Aexists(id, QD_H5_DTYPE) > 0 && H5Aexists(id, QD_H5_SHAPE) > 0)
        return qd_h5_leave(&scope,
                           qd_fail("tensor '%s': quantized, as in an archive's weights.h5; give the .qd "
                                   "itself, whose manifest says how to decode it",
                                   object->path));
    return qd_h5_leave(&scope, qd_h5_copy_link(&walk->copier, object->path, link));
}

static qd_status add_second_link(h5_walk *walk, const char *path, const known_object *first) {
    if (strcmp(path, first->path) == 0) return qd_fail("it lists '%s' twice; " QD_DAMAGED, path);
    if (first->tensor != QD_UNTIED) {
        QD_TRY(put_tensor(walk, (qd_h5_entry){.tied_to = first->tensor}, NULL, path));
        qd_h5_scope scope = {0};
        hid_t dataset = qd_h5_keep(&scope, H5Dopen2(walk->copier.from, path, H5P_DEFAULT));
        return qd_h5_leave(&scope, qd_h5_add_placeholder(&walk->copier, path, dataset));
    }
    qd_mention_add(&walk->links, path);
    /* A hard link would make the skeleton a graph, and a soft one reads the same. */
    const char *target = qd_arena_format(&walk->model.arena, "/%s", first->path);
    QD_NEED(target);
    walk->copier.n_extras++;
    H5Lcreate_soft(target, walk->copier.to, path, H5P_DEFAULT, H5P_DEFAULT);
    return qd_h5_status();
}

static qd_status add_link(h5_walk *walk, const char *path, const H5L_info_t *link) {
    size_t depth = 0;
    for (const char *c = path; *c; c++) depth += *c == '/';
    if (depth > QD_H5_MAX_DEPTH)
        return qd_fail("its groups pass the limit of %d deep; flatten them", QD_H5_MAX_DEPTH);
    if (link->type == H5L_TYPE_EXTERNAL) qd_mention_add(&walk->external_links, path);
    if (link->type == H5L_TYPE_SOFT) qd_mention_add(&walk->links, path);
    if (link->type != H5L_TYPE_HARD) return qd_h5_copy_link(&walk->copier, path, link);

    walk->name.length = 0;
    if (walk->has_escapes && qd_h5_looks_escaped(path))
        qd_h5_unescape(&walk->name, path);
    else
        qd_text_add(&walk->name, path);
    QD_TRY(qd_text_status(&walk->name));
    known_object *object;
    QD_NEW(&walk->model.arena, object, 1);
    /* The union is an address in HDF5 1.10, and later a token that starts with it. */
    memcpy(&object->address, &link->u, sizeof object->address);
    QD_NEED(object->path = qd_arena_string(&walk->model.arena, path));
    object->tensor = QD_UNTIED;
    known_object **first = tsearch(object, &walk->known, compare_addresses);
    QD_NEED(first);
    return *first == object ? add_object(walk, object, link) : add_second_link(walk, path, *first);
}

static herr_t visit_link(hid_t root, const char *path, const H5L_info_t *link, void *context) {
    (void)root;
    h5_walk *walk = context;
    qd_h5_child_step();
    walk->status = add_link(walk, path, link);
    return walk->status != QD_OK;
}

static void leave_to_arena(void *object) {
    (void)object;
}

static qd_status walk_file(h5_walk *walk, int skeleton_fd) {
    qd_h5_scope scope = {0};
    walk->copier.to = qd_h5_create_on(&scope, skeleton_fd, 0, (qd_h5_contents){0});
    walk->has_escapes = H5Aexists(walk->copier.from, QD_H5_ESCAPES) > 0;
    walk->status = qd_h5_copy_attributes(&walk->copier, walk->copier.from, walk->copier.to, NULL);
    if (walk->status == QD_OK) H5Lvisit(walk->copier.from, H5_INDEX_NAME, H5_ITER_INC, visit_link, walk);
    tdestroy(walk->known, leave_to_arena);
    qd_text_free(&walk->name);
    return qd_h5_leave(&scope, walk->status);
}

static qd_status put_notes(h5_walk *walk) {
    qd_model *model = &walk->model;
    QD_TRY(qd_mention_note(&walk->others, model, "not tensors, so kept only for HDF5 output"));
    QD_TRY(qd_mention_note(&walk->links, model,
                           "links to what is listed under another name, so kept only for HDF5 output"));
    QD_TRY(qd_mention_note(&walk->external_links, model, "links to other files, which are not followed"));
    if (walk->copier.n_references)
        QD_TRY(qd_model_note(model, "left out %zu attributes or datasets that hold object references",
                             walk->copier.n_references));
    for (size_t i = 0; i < model->notes.count; i++) {
        put_item(walk, QD_H5_NOTE);
        qd_parcel_put_string(walk->reply, model->notes.items[i]);
    }
    return QD_OK;
}

/* HDF5 copies a dataset's header without a look, and an archive must not keep what cannot be restored. */
static qd_status try_skeleton(int skeleton_fd) {
    int scratch_fd;
    QD_TRY(qd_open_scratch(&scratch_fd));
    qd_h5_scope scope = {0};
    qd_h5_copier copier = {.from = qd_h5_open_whole(&scope, skeleton_fd)};
    copier.to = qd_h5_create_on(&scope, scratch_fd, 0, (qd_h5_contents){0});
    qd_status status = qd_h5_leave(&scope, qd_h5_copy_skeleton(&copier));
    close(scratch_fd);
    return status;
}

qd_status qd_h5_walk(qd_h5_call *call) {
    qd_h5_range range;
    qd_parcel_take(&call->request, &range, sizeof range);
    range.fd = call->fds[0];
    qd_h5_child_allow(range.size_bytes, 0);
    qd_h5_scope scope = {0};
    h5_walk walk = {.reply = &call->reply, .copier.from = qd_h5_open_range(&scope, range)};
    qd_status status = qd_h5_status();
    status = qd_h5_leave(&scope, status == QD_OK ? walk_file(&walk, call->fds[1]) : status);
    if (status == QD_OK && walk.others.count > 0) status = try_skeleton(call->fds[1]);
    if (status == QD_OK) status = put_notes(&walk);
    put_item(&walk, walk.copier.n_extras ? QD_H5_SKELETON : QD_H5_END);
    qd_model_free(&walk.model);
    return status;
}
