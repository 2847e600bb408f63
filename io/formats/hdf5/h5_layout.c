#include "h5_layout.h"

#include "file.h"
#include "h5_child.h"
#include "h5_range.h"
#include "h5_skeleton.h"
#include "h5_types.h"
#include "names.h"
#include "stop.h"
#include "stored.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MIN_ALIGNED_STRIPES = 4 }; /* so that padding adds at most a quarter */

typedef struct {
    qd_model *model;
    qd_h5_layout layout;
    qd_names names;
    qd_h5_copier copier; /* from the skeleton, if there is one, to the file */
    hid_t link_list, group_list, dataset_list;
    qd_text path, other_path;
    bool adds_striped;
} h5_builder;

/* HDF5 has one alignment at a time, and creates no file whose user block is shorter than that. So the
 * datasets that start on stripes are added in a second round, after the file is reopened. */
static bool is_due(const h5_builder *b, const qd_array *part) {
    uint64_t stripe_bytes = b->layout.stripe_bytes;
    return b->adds_striped == (stripe_bytes && qd_array_bytes(part) >= MIN_ALIGNED_STRIPES * stripe_bytes);
}

static bool can_be_path(const h5_builder *b, const char *name) {
    if (!qd_is_inner_path(name) || qd_h5_looks_escaped(name)) return false;
    char parent[QD_MAX_NAME_BYTES + 1];
    size_t depth = 0;
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - name), name);
        if (++depth > QD_H5_MAX_DEPTH || qd_names_find(&b->names, parent)) return false;
    }
    return true;
}

static qd_status find_path(const h5_builder *b, const char *name, qd_text *path) {
    path->length = 0;
    if (can_be_path(b, name))
        qd_text_add(path, name);
    else
        qd_h5_escape(path, name);
    return qd_text_status(path);
}

/* HDF5 can make the groups on a path by itself, but then stamps them with the time. */
static void prepare_path(const h5_builder *b, char *path) {
    hid_t file = b->copier.to;
    if (qd_h5_looks_escaped(path) && H5Aexists(file, QD_H5_ESCAPES) == 0)
        qd_h5_write_counts(file, QD_H5_ESCAPES, NULL, 0);
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (H5Lexists(file, path, H5P_DEFAULT) == 0)
            H5Gclose(H5Gcreate2(file, path, b->link_list, b->group_list, H5P_DEFAULT));
        *slash = '/';
    }
}

static hid_t create_dataset(const h5_builder *b, const char *path, qd_array *part, hid_t type) {
    hsize_t shape[QD_MAX_DIMS];
    int n_dims = (int)part->n_dims;
    for (int i = 0; i < n_dims; i++) shape[i] = part->shape[i];
    if (qd_dtype_bits(part->dtype) < 8) {
        n_dims = 1;
        shape[0] = qd_array_bytes(part);
    }
    hid_t space = n_dims ? H5Screate_simple(n_dims, shape, NULL) : H5Screate(H5S_SCALAR);
    hid_t dataset = H5Dcreate2(b->copier.to, path, type, space, b->link_list, b->dataset_list, H5P_DEFAULT);
    H5Sclose(space);
    part->offset_bytes = qd_array_bytes(part) ? H5Dget_offset(dataset) : 0;
    H5O_info_t info = {0};
    H5Oget_info2(dataset, &info, H5O_INFO_BASIC);
    part->dataset_address = info.addr;
    return dataset;
}

static void describe(const h5_builder *b, hid_t object, const qd_tensor *tensor) {
    bool says_all = b->layout.describes_schemes;
    if (says_all) qd_h5_write_string(object, QD_H5_SCHEME, qd_spec_text(tensor->scheme).text);
    if (says_all || !qd_h5_has_type(tensor->parts[0].dtype))
        qd_h5_write_string(object, QD_H5_DTYPE, qd_dtype_name(tensor->dtype));
    if (says_all || qd_dtype_bits(tensor->dtype) < 8)
        qd_h5_write_counts(object, QD_H5_SHAPE, tensor->shape, tensor->n_dims);
}

static qd_status add_dataset(h5_builder *b, qd_tensor *tensor) {
    qd_array *part = &tensor->parts[0];
    if (!is_due(b, part)) return QD_OK;
    qd_h5_scope scope = {0};
    hid_t placeholder =
        b->layout.skeleton ? qd_h5_keep(&scope, qd_h5_open_placeholder(b->copier.from, b->path.data)) : -1;
    qd_dtype original;
    bool keeps_type = placeholder >= 0 && qd_h5_dtype_of(placeholder, &original) && original == part->dtype;
    hid_t type = keeps_type ? qd_h5_keep(&scope, H5Dget_type(placeholder)) : qd_h5_type_of(part->dtype);
    hid_t dataset = qd_h5_keep(&scope, create_dataset(b, b->path.data, part, type));
    describe(b, dataset, tensor);
    if (placeholder < 0) return qd_h5_leave(&scope, QD_OK);
    return qd_h5_leave(
        &scope, qd_h5_copy_attributes(&b->copier, placeholder, dataset, keeps_type ? NULL : QD_H5_DTYPE));
}

static qd_status add_group(h5_builder *b, qd_tensor *tensor, const qd_codec *codec) {
    if (!b->adds_striped) {
        hid_t group = H5Gcreate2(b->copier.to, b->path.data, b->link_list, b->group_list, H5P_DEFAULT);
        describe(b, group, tensor);
        H5Gclose(group);
    }
    for (size_t i = 0; i < tensor->n_parts; i++) {
        qd_array *part = &tensor->parts[i];
        if (!is_due(b, part)) continue;
        b->other_path.length = 0;
        qd_text_format(&b->other_path, "%s/%s", b->path.data, codec->parts[i].name);
        QD_TRY(qd_text_status(&b->other_path));
        hid_t dataset = create_dataset(b, b->other_path.data, part, qd_h5_type_of(part->dtype));
        if (!qd_h5_has_type(part->dtype))
            qd_h5_write_string(dataset, QD_H5_DTYPE, qd_dtype_name(part->dtype));
        H5Dclose(dataset);
    }
    return qd_h5_status();
}

static qd_status add_tensor(h5_builder *b, qd_tensor *tensor) {
    qd_h5_child_step();
    QD_TRY(find_path(b, tensor->name, &b->path));
    prepare_path(b, b->path.data);
    if (tensor->tied_to != QD_UNTIED) {
        if (b->layout.stripe_bytes && !b->adds_striped) return QD_OK;
        QD_TRY(find_path(b, b->model->tensors.items[tensor->tied_to].name, &b->other_path));
        H5Lcreate_hard(b->copier.to, b->other_path.data, b->copier.to, b->path.data, b->link_list,
                       H5P_DEFAULT);
        return qd_h5_status();
    }
    qd_codec codec;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    return codec.scheme->is_plain ? add_dataset(b, tensor) : add_group(b, tensor, &codec);
}

static qd_status add_tensors(h5_builder *b) {
    QD_TRY(qd_h5_status());
    QD_TRY(qd_names_index(b->model, &b->names));
    if (b->layout.skeleton && !b->adds_striped) QD_TRY(qd_h5_copy_skeleton(&b->copier));
    for (qd_tensor *t = b->model->tensors.items; t < b->model->tensors.items + b->model->tensors.count; t++) {
        QD_TRY(qd_check_stop());
        QD_TRY_IN(add_tensor(b, t), "tensor '%s'", t->name);
    }
    return QD_OK;
}

/* The parts that have a dataset of their own. */
static size_t count_own_parts(const qd_tensor *tensor) {
    return tensor->tied_to == QD_UNTIED ? tensor->n_parts : 0;
}

static qd_h5_contents count_contents(const h5_builder *b) {
    qd_h5_contents contents = {0};
    for (const qd_tensor *t = b->model->tensors.items; t < b->model->tensors.items + b->model->tensors.count;
         t++) {
        for (const qd_array *part = t->parts; part < t->parts + count_own_parts(t); part++) {
            if (!is_due(b, part)) continue;
            contents.n_objects++;
            if (qd_array_bytes(part) < QD_H5_ALIGNED_BYTES) contents.small_data_bytes += qd_array_bytes(part);
        }
    }
    return contents;
}

static qd_status build(h5_builder *b, int fd, int skeleton_fd) {
    qd_h5_scope scope = {0};
    errno = 0;
    if (b->layout.skeleton) b->copier.from = qd_h5_open_whole(&scope, skeleton_fd);
    b->copier.to = b->adds_striped
                       ? qd_h5_extend_on(&scope, fd, b->layout.stripe_bytes, count_contents(b))
                       : qd_h5_create_on(&scope, fd, b->layout.user_block_bytes, count_contents(b));
    b->link_list = qd_h5_keep(&scope, H5Pcreate(H5P_LINK_CREATE));
    H5Pset_char_encoding(b->link_list, H5T_CSET_UTF8);
    b->group_list = qd_h5_timeless(&scope, H5P_GROUP_CREATE);
    b->dataset_list = qd_h5_timeless(&scope, H5P_DATASET_CREATE);
    H5Pset_alloc_time(b->dataset_list, H5D_ALLOC_TIME_EARLY);
    H5Pset_fill_time(b->dataset_list, H5D_FILL_TIME_NEVER);
    qd_status status = qd_h5_leave(&scope, add_tensors(b));
    qd_names_free(&b->names);
    qd_text_free(&b->path);
    qd_text_free(&b->other_path);
    return status;
}

static qd_status append_to_fd(void *fd, const void *bytes, size_t n_bytes) {
    return qd_write_at(*(int *)fd, bytes, n_bytes, (uint64_t)lseek(*(int *)fd, 0, SEEK_END),
                       "a file in memory");
}

static qd_status build_rounds(qd_model *model, qd_h5_layout layout, int fd, int skeleton_fd) {
    for (int round = 0; round < (layout.stripe_bytes ? 2 : 1); round++)
        QD_TRY(build(&(h5_builder){.model = model, .layout = layout, .adds_striped = round == 1}, fd,
                     skeleton_fd));
    return QD_OK;
}

static void put_tensor(qd_parcel *request, const qd_tensor *tensor) {
    qd_parcel_put(request, tensor, sizeof *tensor);
    qd_parcel_put_string(request, tensor->name);
    qd_parcel_put(request, tensor->scheme, sizeof *tensor->scheme);
    qd_parcel_put(request, tensor->shape, tensor->n_dims * sizeof *tensor->shape);
    for (const qd_array *part = tensor->parts; part < tensor->parts + count_own_parts(tensor); part++) {
        qd_parcel_put(request, part, sizeof *part);
        qd_parcel_put(request, part->shape, part->n_dims * sizeof *part->shape);
    }
}

static qd_status take_shape(qd_parcel *request, qd_arena *arena, size_t n_dims, const uint64_t **shape) {
    uint64_t *taken;
    QD_NEW(arena, taken, n_dims);
    qd_parcel_take(request, taken, n_dims * sizeof *taken);
    *shape = taken;
    return QD_OK;
}

/* Only the pointers that a layout follows are mended. */
static qd_status take_tensor(qd_parcel *request, qd_model *model) {
    qd_tensor tensor;
    qd_parcel_take(request, &tensor, sizeof tensor);
    tensor.name = qd_parcel_take_string(request);
    qd_spec spec;
    qd_parcel_take(request, &spec, sizeof spec);
    tensor.scheme =
        model->tensors.count ? model->tensors.items[model->tensors.count - 1].scheme : &qd_spec_none;
    QD_TRY(qd_tensor_set_spec(&tensor, &spec, &model->arena));
    QD_TRY(take_shape(request, &model->arena, tensor.n_dims, &tensor.shape));
    QD_NEW(&model->arena, tensor.parts, count_own_parts(&tensor));
    for (qd_array *part = tensor.parts; part < tensor.parts + count_own_parts(&tensor); part++) {
        qd_parcel_take(request, part, sizeof *part);
        QD_TRY(take_shape(request, &model->arena, part->n_dims, &part->shape));
    }
    QD_APPEND(model->tensors, tensor);
    return QD_OK;
}

static qd_status build_and_reply(qd_h5_call *call, qd_model *model) {
    qd_h5_layout layout;
    qd_parcel_take(&call->request, &layout, sizeof layout);
    qd_h5_child_allow((uint64_t)lseek(call->fds[1], 0, SEEK_END), 8 * call->request.bytes.length);
    while (call->request.n_taken < call->request.bytes.length) QD_TRY(take_tensor(&call->request, model));
    QD_TRY(build_rounds(model, layout, call->fds[0], call->fds[1]));
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        for (const qd_array *part = tensor->parts; part < tensor->parts + count_own_parts(tensor); part++) {
            qd_parcel_put(&call->reply, &part->offset_bytes, sizeof part->offset_bytes);
            qd_parcel_put(&call->reply, &part->dataset_address, sizeof part->dataset_address);
        }
    }
    return QD_OK;
}

static qd_status build_in_child(qd_h5_call *call) {
    qd_model model = {0};
    qd_status status = build_and_reply(call, &model);
    qd_model_free(&model);
    return status;
}

static qd_status ask_child(qd_model *model, qd_h5_layout layout, qd_h5_call *call) {
    qd_parcel_put(&call->request, &layout, sizeof layout);
    for (size_t i = 0; i < model->tensors.count; i++) put_tensor(&call->request, &model->tensors.items[i]);
    QD_TRY(qd_h5_child_run(build_in_child, call));
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        for (qd_array *part = tensor->parts; part < tensor->parts + count_own_parts(tensor); part++) {
            qd_parcel_take(&call->reply, &part->offset_bytes, sizeof part->offset_bytes);
            qd_parcel_take(&call->reply, &part->dataset_address, sizeof part->dataset_address);
        }
    }
    return QD_OK;
}

/* A skeleton comes from an input, and so is for the child process alone. */
static qd_status build_around_skeleton(qd_model *model, qd_h5_layout layout, const qd_output_file *file) {
    qd_h5_call call = {.fds = {file->fd}, .n_fds = 2};
    QD_TRY(qd_open_scratch(&call.fds[1]));
    qd_status status = qd_side_file_stream(layout.skeleton, append_to_fd, &call.fds[1]);
    if (status == QD_OK && (status = ask_child(model, layout, &call)) != QD_OK)
        qd_prefix_message("%s: cannot write it with the attributes and links of %s", file->store.label,
                          model->path);
    close(call.fds[1]);
    qd_h5_call_free(&call);
    return status;
}

qd_status qd_h5_lay_out(qd_model *model, qd_output_file *file, qd_h5_layout layout, uint64_t *size_bytes) {
    if (layout.skeleton)
        QD_TRY(build_around_skeleton(model, layout, file));
    else
        QD_TRY_IN(build_rounds(model, layout, file->fd, -1), "%s: cannot write it", file->store.label);
    for (size_t i = 0; i < model->tensors.count; i++)
        for (size_t j = 0; j < count_own_parts(&model->tensors.items[i]); j++)
            model->tensors.items[i].parts[j].store = &file->store;
    struct stat info;
    if (fstat(file->fd, &info) != 0) return qd_fail_errno("%s: cannot examine it", file->store.label);
    *size_bytes = (uint64_t)info.st_size;
    return QD_OK;
}
