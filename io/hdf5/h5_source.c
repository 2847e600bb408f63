#include "h5_source.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"
#include "h5_range.h"
#include "h5_skeleton.h"
#include "h5_types.h"
#include "names.h"

#include <errno.h>
#include <search.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_SKELETON_BYTES (256 * QD_MIB)
#define MAX_DEFLATED_BYTES (64 * QD_MIB)

/* An object that has been met through one of its hard links. */
typedef struct {
    uint64_t address;
    const char *path;
    size_t tensor; /* or QD_UNTIED */
} known_object;

typedef struct {
    qd_model *model;
    const qd_store *store;
    const qd_box *embedded; /* the whole file, if it is part of another */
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

static qd_status check_storage(hid_t creation) {
    if (H5Pget_layout(creation) == H5D_VIRTUAL || H5Pget_external_count(creation) > 0)
        return qd_fail(
            "its data is in other files, which qdist does not follow; gather it with `h5repack -l CONTI`");
    for (int i = 0; i < H5Pget_nfilters(creation); i++) {
        char name[64] = "";
        H5Z_filter_t filter =
            H5Pget_filter2(creation, (unsigned)i, NULL, NULL, NULL, sizeof name, name, NULL);
        if (H5Zfilter_avail(filter) <= 0)
            return qd_fail(
                "this HDF5 lacks its filter %d (%s); set HDF5_PLUGIN_PATH, or save it with gzip or "
                "without compression",
                filter, name);
    }
    return QD_OK;
}

static qd_chunking chunking_of(hid_t dataset, const hsize_t *extents, qd_dtype dtype) {
    hid_t creation = H5Dget_create_plist(dataset);
    hsize_t chunk[H5S_MAX_RANK];
    int n_dims = H5Pget_layout(creation) == H5D_CHUNKED ? H5Pget_chunk(creation, H5S_MAX_RANK, chunk) : 0;
    uint64_t n_bytes = n_dims > 0 ? qd_dtype_bytes(dtype, 1) : 0;
    for (int i = 0; i < n_dims; i++) n_bytes *= chunk[i];
    bool cuts_rows = n_dims > 1 && chunk[n_dims - 1] < extents[n_dims - 1];
    qd_chunking chunking = {(uint32_t)qd_min(n_bytes, UINT32_MAX),
                            cuts_rows ? (uint32_t)chunk[n_dims - 1] : 0, H5Pget_nfilters(creation) > 0};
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

static qd_status place_embedded(h5_walk *walk, hid_t dataset, qd_array *array) {
    uint64_t n_bytes = qd_array_bytes(array);
    if (n_bytes == 0) return QD_OK;
    haddr_t offset_bytes = H5Dget_offset(dataset);
    if (offset_bytes == HADDR_UNDEF)
        return qd_fail("it is not stored in one piece; unzip the HDF5 file and convert that");
    qd_box box = *walk->embedded;
    if (!qd_within(offset_bytes, n_bytes, box.bytes.size_bytes))
        return qd_fail("its data lies past the end; " QD_DAMAGED);
    box.bytes = qd_subrange(box.bytes, offset_bytes, n_bytes);
    hid_t type = H5Dget_type(dataset);
    box.flags = H5Tget_order(type) == H5T_ORDER_BE ? QD_BOX_BIG_ENDIAN : 0;
    H5Tclose(type);
    return qd_array_set_boxes(walk->model, array, &box, 1);
}

static qd_status add_tensor(h5_walk *walk, known_object *object, hid_t dataset, hid_t space, qd_dtype dtype) {
    hsize_t extents[H5S_MAX_RANK];
    uint64_t shape[QD_MAX_DIMS];
    int n_dims = H5Sget_simple_extent_dims(space, extents, NULL);
    for (int i = 0; i < n_dims; i++) shape[i] = extents[i];
    if (qd_dtype_bits(dtype) < 8) n_dims = qd_h5_read_counts(dataset, QD_H5_SHAPE, shape, QD_MAX_DIMS);
    QD_TRY(qd_h5_status());
    if (n_dims < 0)
        return qd_fail("tensor '%s': its shape attribute is missing; " QD_DAMAGED, walk->name.data);
    qd_tensor *tensor;
    QD_TRY(qd_model_add_tensor(walk->model, walk->name.data, dtype, shape, (size_t)n_dims, &tensor));
    if (qd_dtype_bits(dtype) < 8 && qd_tensor_bytes(tensor) != (uint64_t)H5Sget_simple_extent_npoints(space))
        return qd_fail("tensor '%s': its shape attribute contradicts its size; " QD_DAMAGED, tensor->name);
    tensor->parts[0].store = walk->store;
    if (walk->embedded) {
        QD_TRY_IN(place_embedded(walk, dataset, &tensor->parts[0]), "tensor '%s'", tensor->name);
    } else {
        tensor->parts[0].dataset = object->path;
        tensor->parts[0].chunk = chunking_of(dataset, extents, dtype);
    }
    object->tensor = walk->model->tensors.count - 1;
    return qd_h5_add_placeholder(&walk->copier, object->path, dataset);
}

static qd_status add_dataset(h5_walk *walk, known_object *object, hid_t dataset, const H5L_info_t *link) {
    qd_h5_scope scope = {0};
    hid_t space = qd_h5_keep(&scope, H5Dget_space(dataset));
    qd_status status = check_storage(qd_h5_keep(&scope, H5Dget_create_plist(dataset)));
    if (status != QD_OK)
        return qd_prefix_message("tensor '%s'", walk->name.data), qd_h5_leave(&scope, status);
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
    if (first->tensor != QD_UNTIED) {
        QD_TRY(qd_model_add_tied_name(walk->model, walk->name.data, first->tensor));
        qd_h5_scope scope = {0};
        hid_t dataset = qd_h5_keep(&scope, H5Dopen2(walk->copier.from, path, H5P_DEFAULT));
        return qd_h5_leave(&scope, qd_h5_add_placeholder(&walk->copier, path, dataset));
    }
    qd_mention_add(&walk->links, path);
    /* A hard link would make the skeleton a graph, and a soft one reads the same. */
    const char *target = qd_arena_format(&walk->model->arena, "/%s", first->path);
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
    QD_NEW(&walk->model->arena, object, 1);
    /* The union is an address in HDF5 1.10, and later a token that starts with it. */
    memcpy(&object->address, &link->u, sizeof object->address);
    QD_NEED(object->path = qd_arena_string(&walk->model->arena, path));
    object->tensor = QD_UNTIED;
    known_object **first = tsearch(object, &walk->known, compare_addresses);
    QD_NEED(first);
    return *first == object ? add_object(walk, object, link) : add_second_link(walk, path, *first);
}

static herr_t visit_link(hid_t root, const char *path, const H5L_info_t *link, void *context) {
    (void)root;
    h5_walk *walk = context;
    walk->status = add_link(walk, path, link);
    return walk->status != QD_OK;
}

static void leave_to_arena(void *object) {
    (void)object;
}

static qd_status walk_file(h5_walk *walk, int skeleton_fd) {
    qd_h5_scope scope = {0};
    walk->copier.to = qd_h5_create_on(&scope, skeleton_fd, 0);
    walk->has_escapes = H5Aexists(walk->copier.from, QD_H5_ESCAPES) > 0;
    walk->status = qd_h5_copy_attributes(&walk->copier, walk->copier.from, walk->copier.to, NULL);
    if (walk->status == QD_OK) H5Lvisit(walk->copier.from, H5_INDEX_NAME, H5_ITER_INC, visit_link, walk);
    tdestroy(walk->known, leave_to_arena);
    qd_text_free(&walk->name);
    return qd_h5_leave(&scope, walk->status);
}

static qd_status keep_skeleton(h5_walk *walk, int skeleton_fd) {
    qd_model *model = walk->model;
    QD_TRY(qd_mention_note(&walk->others, model, "not tensors, so kept only for HDF5 output"));
    QD_TRY(qd_mention_note(&walk->links, model,
                           "links to what is listed under another name, so kept only for HDF5 output"));
    QD_TRY(qd_mention_note(&walk->external_links, model, "links to other files, which are not followed"));
    if (walk->copier.n_references)
        QD_TRY(qd_model_note(model, "left out %zu attributes or datasets that hold object references",
                             walk->copier.n_references));
    if (walk->copier.n_extras == 0) return QD_OK;
    struct stat info;
    if (fstat(skeleton_fd, &info) != 0) return qd_fail_errno("cannot examine a file in memory");
    char *bytes;
    QD_NEW(&model->arena, bytes, (size_t)info.st_size);
    QD_TRY(qd_read_at(skeleton_fd, bytes, (uint64_t)info.st_size, 0, "a file in memory"));
    return qd_model_add_file(model,
                             (qd_side_file){QD_H5_SKELETON_FILE, (uint64_t)info.st_size, .bytes = bytes});
}

static qd_status read_file(h5_walk walk, hid_t file) {
    int skeleton_fd;
    QD_TRY(qd_h5_status());
    QD_TRY(qd_open_scratch(&skeleton_fd));
    walk.copier.from = file;
    qd_status status = walk_file(&walk, skeleton_fd);
    if (status == QD_OK) status = keep_skeleton(&walk, skeleton_fd);
    close(skeleton_fd);
    return status;
}

qd_status qd_h5_source_open(const char *path, qd_model *model) {
    qd_store *store;
    int fd;
    QD_TRY(qd_add_file_store(model, path, QD_STORE_HDF5, &store));
    QD_TRY(qd_open_input(path, &fd, &store->size_bytes));
    qd_h5_scope scope = {0};
    errno = 0;
    qd_status status = read_file((h5_walk){model, store}, qd_h5_open_on(&scope, fd, false));
    status = qd_h5_leave(&scope, status);
    close(fd);
    if (status != QD_OK) qd_prefix_message("%s", path);
    return status;
}

/* HDF5 jumps about in a file, and each jump back would inflate it again from its start. */
static qd_status inflate_whole(qd_h5_range *file, qd_text *bytes, qd_store *in_memory) {
    qd_range range = file->range;
    if (range.size_bytes > MAX_DEFLATED_BYTES)
        return qd_fail("it is compressed and passes the limit of 64 MiB for that; unzip it and zip it again "
                       "with `zip -0`");
    QD_TRY(qd_range_load(&file->reader, range, bytes));
    *in_memory = (qd_store){QD_STORE_MEMORY, "", range.store->label, range.size_bytes, .bytes = bytes->data};
    file->range = (qd_range){in_memory, 0, range.size_bytes};
    return QD_OK;
}

qd_status qd_h5_source_open_range(qd_model *model, qd_range content, qd_crc *crc) {
    qd_h5_range file = {content};
    qd_text inflated = {0};
    qd_store in_memory;
    qd_status status =
        content.store->kind == QD_STORE_DEFLATE ? inflate_whole(&file, &inflated, &in_memory) : QD_OK;
    qd_h5_scope scope = {0};
    h5_walk walk = {model, content.store, &(qd_box){content, .crc = crc}};
    errno = 0;
    if (status == QD_OK) status = read_file(walk, qd_h5_open_range(&scope, &file));
    status = qd_h5_leave(&scope, status);
    qd_reader_close(&file.reader);
    qd_text_free(&inflated);
    return status;
}
