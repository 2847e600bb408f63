/* verl's FSDP checkpoints, as a source. Each of W ranks saves its sharded state dict with torch.save:
 *
 *   model_world_size_W_rank_R.pt          the same names in the same order on every rank
 *   optim_world_size_*, extra_state_*     never opened
 *   huggingface/                          config and tokenizer, which older releases put one level up
 *   lora_adapter/                         PEFT's files, if an adapter was trained
 */
#include "format.h"

#include "arithmetic.h"
#include "file.h"
#include "file_roles.h"
#include "hf_config.h"
#include "names.h"
#include "shards.h"
#include "side_files.h"
#include "stop.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BEFORE_SIZE "model_world_size_"
#define BEFORE_RANK "_rank_"

enum { MAX_DIGITS = 6 };

typedef struct {
    qd_model *model;
    const char *folder;
    uint32_t n_ranks;
    const qd_store *first_store;
    QD_LIST(qd_sharded) tensors;
    qd_mention objects;
    qd_reader reader;
    qd_arena arena;
} verl_reader;

/* 0 unless the name is that of a rank's file. */
static uint32_t world_size_in(const char *name) {
    if (!qd_starts_with(name, BEFORE_SIZE)) return 0;
    const char *size = name + strlen(BEFORE_SIZE), *rank = size + strspn(size, "0123456789");
    if (rank - size > MAX_DIGITS || !qd_starts_with(rank, BEFORE_RANK)) return 0;
    rank += strlen(BEFORE_RANK);
    return strcmp(rank + strspn(rank, "0123456789"), ".pt") == 0 ? (uint32_t)strtoul(size, NULL, 10) : 0;
}

/* The smallest and the largest among a folder's files, or zeros. */
static void find_world_sizes(const char *path, uint32_t *least, uint32_t *most) {
    *least = *most = 0;
    DIR *folder = qd_open_folder(path);
    for (const struct dirent *entry; folder && (entry = qd_next_entry(folder, path));) {
        uint32_t size = world_size_in(entry->d_name);
        if (size && (*least == 0 || size < *least)) *least = size;
        if (size > *most) *most = size;
    }
    if (folder) closedir(folder);
}

/* A merged model that was saved into the folder wins. */
static int bid(const qd_probe *probe) {
    const char *slash = strrchr(probe->path, '/');
    if (!probe->is_folder) return world_size_in(slash ? slash + 1 : probe->path) > 1 ? 128 : 0;
    uint32_t least, most;
    find_world_sizes(probe->path, &least, &most);
    return most ? 35 : 0;
}

static qd_status read_entries(verl_reader *r, const qd_torch_container *container, uint32_t rank) {
    size_t n_seen = 0;
    for (size_t i = 0; i < qd_py_entries(container->root); i++) {
        const char *name = qd_py_string(qd_py_key(container->root, i));
        qd_py *value = qd_py_value(container->root, i);
        QD_TRY(qd_check_stop());
        if (!name) return qd_fail("it is not a state dict, since a key is no name");
        if (!qd_torch_is_tensor(value)) {
            if (rank == 0) qd_mention_add(&r->objects, name);
            continue;
        }
        if (rank == 0) {
            QD_NEED(name = qd_arena_string(&r->arena, name));
            QD_APPEND(r->tensors, (qd_sharded){.name = name});
        }
        if (n_seen == r->tensors.count || strcmp(r->tensors.items[n_seen].name, name) != 0)
            return qd_fail("tensor '%s': rank 0 does not have it there; check that the files are of one save",
                           name);
        QD_TRY_IN(qd_add_shards(&r->arena, container, value, rank, &r->tensors.items[n_seen++]),
                  "tensor '%s'", name);
    }
    if (n_seen == 0) return qd_fail("it is not a state dict of tensors");
    if (n_seen == r->tensors.count) return QD_OK;
    return qd_fail("it lacks the tensor '%s' of rank 0; check that the files are of one save",
                   r->tensors.items[n_seen].name);
}

static qd_status read_rank(verl_reader *r, uint32_t rank) {
    const char *path =
        qd_arena_format(&r->model->arena, "%s/" BEFORE_SIZE "%" PRIu32 BEFORE_RANK "%" PRIu32 ".pt",
                        r->folder, r->n_ranks, rank);
    QD_NEED(path);
    if (!qd_is_found(access(path, F_OK), path))
        return qd_fail("%s: this rank's file is missing; copy the files of all nodes into one folder", path);
    qd_range range;
    QD_TRY(qd_add_file_range(r->model, path, &range));
    if (rank == 0) r->first_store = range.store;
    qd_torch_container container = {0};
    qd_status status = qd_torch_container_open(&r->reader, r->model, range, &container);
    if (status == QD_OK) status = read_entries(r, &container, rank);
    qd_torch_container_close(&container);
    QD_TRY_IN(status, "%s", path);
    return QD_OK;
}

static qd_status add_tensor(verl_reader *r, qd_sharded *sharded) {
    const qd_sharding *whole = &sharded->sharding;
    qd_tensor *tensor;
    QD_TRY(qd_check_stop());
    QD_TRY(qd_model_add_tensor(r->model, sharded->name, whole->dtype, whole->shape, whole->n_dims, &tensor));
    tensor->parts->store = r->first_store;
    QD_TRY_IN(qd_join_shards(&r->model->arena, sharded, r->n_ranks, tensor->parts), "tensor '%s'",
              sharded->name);
    return QD_OK;
}

static qd_status add_if_there(verl_reader *r, const char *name) {
    const char *path = qd_arena_format(&r->model->arena, "%s/%s", r->folder, name);
    QD_NEED(path);
    return qd_is_found(access(path, F_OK), path) ? qd_add_side_file(r->model, name, path) : QD_OK;
}

static qd_status add_side_files(verl_reader *r) {
    qd_model *model = r->model;
    const char *inner = qd_arena_format(&r->arena, "%s/huggingface", r->folder);
    const char *config = qd_arena_format(&r->arena, "%s/huggingface/" QD_HF_CONFIG, r->folder);
    QD_NEED(inner && config);
    QD_TRY(qd_add_folder_side_files(model, qd_is_found(access(config, F_OK), config) ? inner : r->folder));
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (qd_is_loaded_file(model->files.items[i].name))
            model->files.items[n_kept++] = model->files.items[i];
    model->files.count = n_kept;
    model->spare_files.count = 0;
    if (!qd_model_find_file(model, "adapter_config.json")) QD_TRY(add_if_there(r, "adapter_config.json"));
    QD_TRY(add_if_there(r, "lora_adapter/adapter_config.json"));
    return add_if_there(r, "lora_adapter/adapter_model.safetensors");
}

static qd_status read_folder(verl_reader *r) {
    uint32_t least;
    find_world_sizes(r->folder, &least, &r->n_ranks);
    if (least != r->n_ranks)
        return qd_fail("%s: it holds saves of %" PRIu32 " and of %" PRIu32 " ranks; move one away", r->folder,
                       least, r->n_ranks);
    for (uint32_t rank = 0; rank < qd_max(r->n_ranks, 1); rank++) QD_TRY(read_rank(r, rank));
    for (size_t i = 0; i < r->tensors.count; i++)
        QD_TRY_IN(add_tensor(r, &r->tensors.items[i]), "%s", r->folder);
    QD_TRY(qd_mention_note(&r->objects, r->model, "left out, as they are not tensors"));
    return add_side_files(r);
}

static qd_status open_folder(const char *path, qd_model *model) {
    struct stat info;
    if (stat(path, &info) != 0) return qd_fail_errno("%s: cannot examine it", path);
    if (!S_ISDIR(info.st_mode))
        return qd_fail("%s: it holds one rank's share of the model; give the folder of all ranks", path);
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    verl_reader r = {.model = model, .folder = qd_arena_copy(&model->arena, path, length)};
    QD_NEED(r.folder);
    qd_status status = read_folder(&r);
    for (size_t i = 0; i < r.tensors.count; i++) free(r.tensors.items[i].shards.items);
    free(r.tensors.items);
    qd_reader_close(&r.reader);
    qd_arena_free(&r.arena);
    return status;
}

const qd_format qd_format_verl = {
    .name = "verl",
    .origin = QD_FROM_TRAINER,
    .summary = "a folder of verl's FSDP rank files; only read",
    .bid = bid,
    .open = open_folder,
};
