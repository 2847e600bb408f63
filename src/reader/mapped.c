#include "mapped.h"

#include "archive_index.h"
#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "isa.h"
#include "scheme.h"
#include "tied_head.h"
#include "values.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static qd_status check_is_archive(int fd, uint64_t size_bytes, const char *path) {
    unsigned char head[QD_USER_BLOCK_BYTES];
    size_t n_bytes = qd_min(size_bytes, sizeof head);
    QD_TRY(qd_read_at(fd, head, n_bytes, 0, path));
    if (qd_is_archive(head, n_bytes)) return QD_OK;
    QD_TRY(qd_check_not_placeholder(head, n_bytes, path));
    return qd_fail("%s: not a .qd archive; `qdist convert` makes one from a checkpoint", path);
}

/* The index is read by path, and must describe the file that is mapped. */
static qd_status check_is_same_file(const qdist_archive *archive, int fd, const char *path) {
    struct stat mapped, named;
    if (fstat(fd, &mapped) != 0 || stat(path, &named) != 0)
        return qd_fail_errno("%s: cannot examine it", path);
    if (mapped.st_dev == named.st_dev && mapped.st_ino == named.st_ino &&
        archive->size_bytes == archive->model.stores.items[0]->size_bytes)
        return QD_OK;
    return qd_fail("%s: it changed while it was being opened; open it again", path);
}

static qd_status map_file(qdist_archive *archive, int fd, const char *path) {
    QD_TRY(check_is_archive(fd, archive->size_bytes, path));
    QD_TRY(qd_archive_open(path, &archive->model));
    QD_TRY(check_is_same_file(archive, fd, path));
    void *bytes = mmap(NULL, archive->size_bytes, PROT_READ, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED) return qd_fail_errno("%s: cannot map it", path);
    archive->bytes = bytes;
    return QD_OK;
}

static qd_status print_schemes(qdist_archive *archive) {
    qd_model *model = &archive->model;
    QD_NEW(&model->arena, archive->scheme_texts, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_spec *spec = model->tensors.items[i].scheme;
        archive->scheme_texts[i] = spec == qd_bare_spec(spec)
                                       ? qd_scheme_of(spec)->name
                                       : qd_arena_string(&model->arena, qd_spec_text(spec).text);
        QD_NEED(archive->scheme_texts[i]);
    }
    return QD_OK;
}

static qd_status open_archive(qdist_archive *archive, const char *path, uint64_t flags) {
    qd_model *model = &archive->model;
    int fd;
    QD_TRY(qd_open_input(path, &fd, &archive->size_bytes));
    qd_status status = map_file(archive, fd, path);
    close(fd);
    QD_TRY(status);
    QD_NEED(model->path = qd_arena_string(&model->arena, path));
    for (size_t i = 0; i < model->files.count; i++)
        if (!qd_is_form_file(&model->files.items[i])) QD_APPEND(archive->user_files, &model->files.items[i]);
    if (flags & QDIST_VERIFY)
        QD_NEW(&model->arena, archive->is_verified,
               qd_archive_checksums_bytes(model) / sizeof(qd_slice_checksums));
    QD_TRY(print_schemes(archive));
    return qd_names_index(model, &archive->names);
}

qdist_status qdist_open(const char *path, const qdist_open_options *options, qdist_archive **archive) {
    QD_REQUIRE(archive);
    *archive = NULL;
    QD_REQUIRE(path);
    qdist_open_options chosen;
    QD_PASS(qd_take_struct(&chosen, sizeof chosen, options));
    QD_PASS(qd_check_flags(chosen.flags, QDIST_VERIFY));
    QD_PASS(qd_isa_check());
    qdist_archive *opened = calloc(1, sizeof *opened);
    if (!opened) return (qdist_status)qd_fail_memory();
    atomic_init(&opened->n_users, 1);
    if (open_archive(opened, path, chosen.flags) != QD_OK) {
        qdist_close(opened);
        return QDIST_FAILED;
    }
    *archive = opened;
    return QDIST_OK;
}

void qdist_close(qdist_archive *archive) {
    if (!archive || atomic_fetch_sub(&archive->n_users, 1) > 1) return;
    if (archive->bytes) munmap((void *)archive->bytes, archive->size_bytes);
    free(archive->user_files.items);
    qd_names_free(&archive->names);
    qd_model_free(&archive->model);
    free(archive);
}

uint64_t qdist_fingerprint(const qdist_archive *archive) {
    return archive ? qd_archive_fingerprint(&archive->model) : 0;
}

/* All tensors' checksums lie in one array, and tied names share theirs. */
atomic_bool *qd_verified_slices(const qdist_archive *archive, const qd_tensor *tensor) {
    if (!archive->is_verified) return NULL;
    return archive->is_verified + (tensor->checksums - archive->model.tensors.items[0].checksums);
}

static qdist_status check_index(const qdist_archive *archive, const char *kind, size_t index, size_t count) {
    if (index < count) return QDIST_OK;
    return qd_refuse(QDIST_OUT_OF_RANGE, "%s: there is no %s number %zu; it has %zu", archive->model.path,
                     kind, index, count);
}

size_t qdist_tensor_count(const qdist_archive *archive) {
    return archive ? archive->model.tensors.count : 0;
}

qdist_status qdist_find_tensor(const qdist_archive *archive, const char *name, size_t *index) {
    QD_REQUIRE(archive);
    QD_REQUIRE(name);
    QD_REQUIRE(index);
    const qd_tensor *tensor = qd_names_find(&archive->names, name);
    if (!tensor) QD_PASS(qd_find_tied_tensor(archive, name, &tensor));
    if (!tensor)
        return qd_refuse(QDIST_NOT_FOUND, "%s: there is no tensor '%s'; `qdist inspect` lists them",
                         archive->model.path, name);
    *index = (size_t)(tensor - archive->model.tensors.items);
    return QDIST_OK;
}

qdist_status qdist_describe_tensor(const qdist_archive *archive, size_t index, qdist_tensor_info *info) {
    QD_REQUIRE(archive);
    QD_REQUIRE(info);
    QD_PASS(check_index(archive, "tensor", index, archive->model.tensors.count));
    const qd_tensor *tensor = &archive->model.tensors.items[index];
    qdist_tensor_info ours = {
        .name = tensor->name,
        .dtype = qd_dtype_name(tensor->dtype),
        .scheme = archive->scheme_texts[index],
        .n_dims = tensor->n_dims,
        .shape = tensor->shape,
        .n_rows = tensor->n_dims ? tensor->shape[0] : 1,
        .row_values = tensor->n_dims ? qd_shape_elements(tensor->shape + 1, tensor->n_dims - 1) : 1,
        .view_rows = tensor->view.n_rows,
        .view_cols = tensor->view.n_cols,
        .stored_bytes = qd_tensor_bytes(tensor),
        .rel_error = tensor->rel_error,
        .owner = tensor->tied_to == QD_UNTIED ? index : tensor->tied_to,
        .dtype_bits = qd_dtype_bits(tensor->dtype),
        .is_float = qd_dtype_is_wide_float(tensor->dtype) || qd_dtype_is_f8(tensor->dtype),
    };
    return (qdist_status)qd_give_struct(&ours, sizeof ours, info);
}

size_t qdist_file_count(const qdist_archive *archive) {
    return archive ? archive->user_files.count : 0;
}

qdist_status qdist_find_file(const qdist_archive *archive, const char *name, size_t *index) {
    QD_REQUIRE(archive);
    QD_REQUIRE(name);
    QD_REQUIRE(index);
    for (size_t i = 0; i < archive->user_files.count; i++) {
        if (strcmp(archive->user_files.items[i]->name, name) != 0) continue;
        *index = i;
        return QDIST_OK;
    }
    return qd_refuse(QDIST_NOT_FOUND, "%s: there is no side file '%s'; `qdist inspect` lists them",
                     archive->model.path, name);
}

qdist_status qdist_describe_file(const qdist_archive *archive, size_t index, qdist_file_info *info) {
    QD_REQUIRE(archive);
    QD_REQUIRE(info);
    QD_PASS(check_index(archive, "side file", index, archive->user_files.count));
    const qd_side_file *file = archive->user_files.items[index];
    qdist_file_info ours = {.name = file->name, .n_bytes = file->size_bytes};
    return (qdist_status)qd_give_struct(&ours, sizeof ours, info);
}

qdist_status qdist_read_file(const qdist_archive *archive, size_t index, void *buffer, size_t buffer_bytes) {
    QD_REQUIRE(archive);
    QD_PASS(check_index(archive, "side file", index, archive->user_files.count));
    const qd_side_file *file = archive->user_files.items[index];
    const char *path = archive->model.path, *bytes = archive->bytes + file->offset_bytes;
    if (buffer_bytes < file->size_bytes)
        return qd_refuse(QDIST_INVALID, "%s: '%s' needs a buffer of %" PRIu64 " bytes, not %zu", path,
                         file->name, file->size_bytes, buffer_bytes);
    if (file->size_bytes == 0) return QDIST_OK;
    QD_REQUIRE(buffer);
    if (qd_checksum_of(bytes, file->size_bytes) != *file->checksum)
        return qd_refuse(QDIST_FAILED, "%s: %s: wrong checksum; " QD_DAMAGED, path, file->name);
    memcpy(buffer, bytes, file->size_bytes);
    return QDIST_OK;
}
