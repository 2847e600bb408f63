/* Parameters from the ranks' flat vectors. Each group has one vector on each of W ranks.
 *
 *   stages 1 and 2   The ranks' vectors are joined, and the parameters follow each other in that,
 *                    perhaps with padding. The last vectors may be shorter.
 *   stage 3          A parameter of n elements takes ceil(n / W) at one offset of every vector. A frozen
 *                    one has a vector of its own in each rank's state.
 *
 * One file is open at a time, and only the place of each vector is kept of it. */
#include "zero.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"
#include "stop.h"
#include "stripes.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define COPY_RANKS "and each rank has a share of every group; copy it from the node that wrote it"

/* A pool while its vectors are found. */
typedef struct {
    qd_pool pool;
    qd_vector *vectors;
    uint64_t *lengths; /* of the tensors, whose storages may be longer; or NULL if all are equal */
    uint64_t first_length;
} group;

static qd_status start_groups(qd_zero *zero, size_t n_groups, bool is_ragged, group **groups) {
    qd_arena *arena = &zero->model->arena;
    QD_NEW(arena, *groups, n_groups);
    for (group *g = *groups; g < *groups + n_groups; g++) {
        QD_NEW(arena, g->vectors, zero->n_ranks);
        if (is_ragged) QD_NEW(arena, g->lengths, zero->n_ranks);
        g->pool = (qd_pool){.vectors = g->vectors, .n_vectors = zero->n_ranks, .is_covered = true};
    }
    return QD_OK;
}

/* A storage that several vectors share can belong to one pool only. A plan starts by clearing the mark. */
static bool take_crc(const qd_vector *vector, uint64_t width) {
    qd_crc *crc = vector->crc;
    if (!crc || crc->is_planned || crc->bytes.size_bytes != vector->bytes.size_bytes ||
        crc->bytes.size_bytes % width != 0)
        return false;
    crc->is_planned = true;
    return true;
}

static qd_status take_vector(const qd_torch_container *file, qd_py *tensor, uint64_t rank, group *g) {
    qd_torch_bare view;
    if (!qd_torch_is_tensor(tensor)) return qd_fail("it is not a tensor; " QD_DAMAGED);
    QD_TRY(qd_torch_describe(file, tensor, &view));
    uint64_t width = qd_dtype_bytes(view.dtype, 1), length = 1;
    bool fits = true;
    for (size_t i = 0; fits && i < view.n_dims; i++) fits = qd_multiply(length, view.shape[i], &length);
    if (!fits || length > qd_min(view.box.bytes.size_bytes / width, QD_MAX_ELEMENTS) ||
        (length > 0 && !qd_box_is_dense(&view.box, view.n_dims)))
        return qd_fail("it is not one run of its storage; " QD_DAMAGED);
    if (rank == 0) {
        g->pool.dtype = view.dtype;
        g->first_length = length;
    }
    if (view.dtype != g->pool.dtype || length > g->first_length || (length < g->first_length && !g->lengths))
        return qd_fail("it has %" PRIu64 " %s elements, and rank 0's has %" PRIu64 " %s; " QD_ZERO_ONE_SAVE,
                       length, qd_dtype_name(view.dtype), g->first_length, qd_dtype_name(g->pool.dtype));
    if (g->lengths) g->lengths[rank] = length;
    g->vectors[rank] = (qd_vector){.bytes = view.box.bytes, .crc = view.box.crc, .flags = view.box.flags};
    g->pool.is_covered &= take_crc(&g->vectors[rank], width);
    return QD_OK;
}

static qd_status add_parameter(qd_zero *zero, group *g, const qd_zero_parameter *parameter,
                               qd_stripes stripes, uint64_t n_padding) {
    qd_arena *arena = &zero->model->arena;
    qd_array values = {.n_dims = (uint32_t)parameter->n_dims, .shape = parameter->shape};
    qd_status status = qd_expr_stripes(arena, &g->pool, stripes, parameter->name, values, &values);
    stripes.first += parameter->n_elements;
    if (status == QD_OK) status = qd_pool_add_padding(arena, &g->pool, stripes, parameter->name, n_padding);
    QD_TRY_IN(status, "%s: tensor '%s'", zero->folder, parameter->name);
    return qd_zero_add_weight(zero, parameter->name, values);
}

/* What a vector's storage holds after `n_used` elements. */
static qd_status add_tail(qd_zero *zero, group *g, uint64_t rank, uint64_t n_used) {
    uint64_t n_left = g->vectors[rank].bytes.size_bytes / qd_dtype_bytes(g->pool.dtype, 1) - n_used;
    qd_stripes tail = {.vector = rank, .offset = n_used, .length = n_left};
    return n_left ? qd_pool_add_padding(&zero->model->arena, &g->pool, tail, "padding", n_left) : QD_OK;
}

static qd_status refuse_size(const qd_zero *zero, const group *g, uint64_t rank) {
    return qd_fail("%s: its masters do not have the size of the parameters in %s; " QD_ZERO_ONE_SAVE "%s",
                   g->vectors[rank].bytes.store->label, zero->state_path,
                   g->first_length ? "" : ". Masters that were offloaded to NVMe are not read");
}

static qd_status cut_stripes(qd_zero *zero, group *g, const qd_py *shapes) {
    uint64_t offset = 0;
    for (size_t i = 0; i < qd_py_entries(shapes); i++) {
        qd_zero_parameter parameter;
        QD_TRY(qd_zero_parameter_at(zero, shapes, i, &parameter));
        uint64_t length = qd_ceil_div(parameter.n_elements, qd_max(zero->n_ranks, 1));
        if (!qd_within(offset, length, g->first_length)) return refuse_size(zero, g, 0);
        QD_TRY(add_parameter(zero, g, &parameter, (qd_stripes){.offset = offset, .length = length},
                             length * zero->n_ranks - parameter.n_elements));
        offset += length;
    }
    if (offset != g->first_length) return refuse_size(zero, g, 0);
    for (uint64_t rank = 0; rank < zero->n_ranks; rank++) QD_TRY(add_tail(zero, g, rank, offset));
    return QD_OK;
}

/* `end` is that of the last parameter, and `padded_end` that of the padding after it. */
static qd_status check_joined_size(qd_zero *zero, group *g, uint64_t end, uint64_t padded_end) {
    uint64_t n_held = 0, alignment = 2 * qd_max(zero->n_ranks, 1);
    for (uint64_t rank = 0, n_left = end; rank < zero->n_ranks; rank++) {
        uint64_t n_used = qd_min(n_left, g->first_length);
        if (g->lengths[rank] < n_used) return refuse_size(zero, g, rank);
        QD_TRY(add_tail(zero, g, rank, n_used));
        n_left -= n_used;
        n_held += g->lengths[rank];
    }
    return qd_round_up(n_held, alignment) == qd_round_up(padded_end, alignment) ? QD_OK
                                                                                : refuse_size(zero, g, 0);
}

static qd_status cut_joined(qd_zero *zero, group *g, const qd_py *shapes, const qd_py *paddings) {
    uint64_t n_held, first = 0, end = 0;
    if (!qd_multiply(g->first_length, zero->n_ranks, &n_held) || n_held > QD_MAX_ELEMENTS ||
        (paddings && qd_py_length(paddings) != qd_py_entries(shapes)))
        return refuse_size(zero, g, 0);
    for (size_t i = 0, count = qd_py_entries(shapes); i < count; i++) {
        qd_zero_parameter parameter;
        QD_TRY(qd_zero_parameter_at(zero, shapes, i, &parameter));
        uint64_t n_padding = 0;
        end = first + parameter.n_elements;
        if ((paddings && !qd_py_count(qd_py_item(paddings, i), &n_padding)) ||
            !qd_within(end, n_padding, n_held))
            return refuse_size(zero, g, 0);
        QD_TRY(add_parameter(zero, g, &parameter, (qd_stripes){.length = g->first_length, .first = first},
                             i + 1 < count ? n_padding : 0));
        first = end + n_padding;
    }
    return check_joined_size(zero, g, end, first);
}

typedef struct {
    qd_zero *zero;
    const qd_py *shapes; /* of each group */
    group *groups;
    qd_torch_container first, other; /* optimizer files */
    double n_steps;
} master_reader;

static qd_py *optimizer_of(const qd_torch_container *file) {
    return qd_py_get(file->root, "optimizer_state_dict");
}

/* Stages 1 and 2 have a count for each group. */
static qd_status check_world(const qd_zero *zero, const qd_py *optimizer) {
    const qd_py *counts = qd_py_get(optimizer, "partition_count");
    for (size_t i = 0; i < qd_max(qd_py_length(counts), 1); i++) {
        uint64_t count;
        if (!qd_py_count(qd_py_length(counts) ? qd_py_item(counts, i) : counts, &count))
            return qd_fail("it is not the state of ZeRO's optimizer; " QD_ZERO_ONE_SAVE);
        if (count != zero->n_ranks)
            return qd_fail("its world size is %" PRIu64 ", and that of %s is %" PRIu64 "; " QD_ZERO_ONE_SAVE,
                           count, zero->state_path, zero->n_ranks);
    }
    return QD_OK;
}

static qd_status take_masters(master_reader *r, const qd_torch_container *file, uint64_t rank) {
    qd_zero *zero = r->zero;
    const qd_py *optimizer = optimizer_of(file);
    QD_TRY(check_world(zero, optimizer));
    double n_steps;
    QD_TRY(qd_zero_optimizer_steps(zero, file, &n_steps));
    if (rank == 0) r->n_steps = n_steps;
    if (n_steps != r->n_steps && !(isnan(n_steps) && isnan(r->n_steps)))
        return qd_fail("it is of step %.0f, and rank 0's is of step %.0f; " QD_ZERO_ONE_SAVE, n_steps,
                       r->n_steps);
    const qd_py *vectors =
        qd_py_get(optimizer, zero->is_stage_3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups");
    if (!vectors) return qd_fail("it is of another ZeRO stage than %s; " QD_ZERO_ONE_SAVE, zero->state_path);
    if (qd_py_length(vectors) != qd_py_length(r->shapes))
        return qd_fail("it has %zu parameter groups, and %s has %zu; " QD_ZERO_ONE_SAVE,
                       qd_py_length(vectors), zero->state_path, qd_py_length(r->shapes));
    for (size_t i = 0; i < qd_py_length(vectors); i++)
        QD_TRY_IN(take_vector(file, qd_py_item(vectors, i), rank, &r->groups[i]), "group %zu", i);
    return QD_OK;
}

/* Before anything is allocated for each rank. */
static qd_status check_rank_files(qd_zero *zero, qd_zero_ranks ranks,
                                  const char *(*path_of)(const qd_zero *, uint64_t)) {
    if (ranks.last_rank >= zero->n_ranks) {
        const char *path = path_of(zero, ranks.last_rank);
        QD_NEED(path);
        return qd_fail("%s: the world size in %s is only %" PRIu64
                       ", so this file is left from another save; move it away",
                       path, zero->state_path, zero->n_ranks);
    }
    for (uint64_t rank = 0; ranks.n_files < zero->n_ranks && rank <= ranks.n_files; rank++) {
        const char *path = path_of(zero, rank);
        mode_t mode;
        QD_NEED(path);
        QD_TRY(qd_examine(path, &mode));
        if (!mode)
            return qd_fail("%s: this file is missing, and each of the %" PRIu64
                           " ranks has a share of the model; copy it from the node that wrote it",
                           path, zero->n_ranks);
    }
    return ranks.n_files < zero->n_ranks ? qd_fail("%s: its files have just changed; run again", zero->folder)
                                         : QD_OK;
}

static qd_status read_masters(master_reader *r) {
    qd_zero *zero = r->zero;
    const qd_zero_ranks *files = zero->listing.optimizers;
    if (files[0].n_files && files[1].n_files)
        return qd_fail("%s: it has optimizer files both with and without the prefix bf16_; " QD_ZERO_ONE_SAVE,
                       zero->folder);
    if (!files[0].n_files && !files[1].n_files)
        return qd_fail(
            "%s: its *_optim_states.pt files, which hold the masters, are missing; copy them too%s",
            zero->folder,
            zero->is_stage_3 ? "" : ", or convert mp_rank_00_model_states.pt itself, for the 16-bit weights");
    QD_TRY(check_rank_files(zero, files[files[1].n_files > 0], qd_zero_optimizer_path));
    QD_TRY(start_groups(zero, qd_py_length(r->shapes), !zero->is_stage_3, &r->groups));
    for (uint64_t rank = 0; rank < zero->n_ranks; rank++) {
        qd_torch_container *file = rank ? &r->other : &r->first;
        const char *path = qd_zero_optimizer_path(zero, rank);
        QD_TRY(qd_check_stop());
        QD_TRY(qd_zero_open_file(zero, path, COPY_RANKS, file));
        QD_TRY_IN(take_masters(r, file, rank), "%s", path);
        qd_torch_container_close(&r->other);
    }
    const qd_py *paddings = qd_py_get(optimizer_of(&r->first), "param_alignment_paddings");
    zero->lists_frozen |= qd_zero_partitions_gradients(optimizer_of(&r->first));
    for (size_t i = 0; i < qd_py_length(r->shapes); i++) {
        const qd_py *shapes = qd_py_item(r->shapes, i);
        QD_TRY(zero->is_stage_3 ? cut_stripes(zero, &r->groups[i], shapes)
                                : cut_joined(zero, &r->groups[i], shapes, qd_py_item(paddings, i)));
    }
    return qd_zero_check_state_step(zero, r->n_steps);
}

qd_status qd_zero_read_masters(qd_zero *zero, const qd_py *groups) {
    master_reader r = {.zero = zero, .shapes = groups};
    qd_status status = read_masters(&r);
    qd_torch_container_close(&r.first);
    qd_torch_container_close(&r.other);
    return status;
}

static qd_status check_same_save(const qd_zero *zero, const qd_py *state) {
    static const struct {
        const char *key, *meaning;
    } counts[] = {{"dp_world_size", "world size"}, {"global_steps", "step"}};
    for (size_t i = 0; i < QD_COUNT(counts); i++) {
        uint64_t ours = 0, first = 0;
        qd_py_count(qd_py_get(state, counts[i].key), &ours);
        qd_py_count(qd_py_get(zero->state.root, counts[i].key), &first);
        if (ours != first)
            return qd_fail("its %s is %" PRIu64 ", and rank 0's is %" PRIu64 "; " QD_ZERO_ONE_SAVE,
                           counts[i].meaning, ours, first);
    }
    return QD_OK;
}

static qd_status take_fragments(const qd_zero *zero, const qd_torch_container *file, const qd_py *shapes,
                                uint64_t rank, group *groups) {
    QD_TRY(check_same_save(zero, file->root));
    const qd_py *fragments = qd_py_get(file->root, "frozen_param_fragments");
    for (size_t i = 0; i < qd_max(qd_py_entries(shapes), qd_py_entries(fragments)); i++) {
        const char *name = qd_py_string(qd_py_key(shapes, i)), *own = qd_py_string(qd_py_key(fragments, i));
        if (!name || !own || strcmp(name, own) != 0)
            return qd_fail("its frozen weights are not those that rank 0 lists; " QD_ZERO_ONE_SAVE);
        QD_TRY_IN(take_vector(file, qd_py_value(fragments, i), rank, &groups[i]), "tensor '%s'", name);
    }
    return QD_OK;
}

static qd_status read_state(qd_zero *zero, const qd_py *shapes, uint64_t rank, group *groups,
                            qd_torch_container *file) {
    const char *path = qd_zero_state_path(zero, rank);
    QD_TRY(qd_check_stop());
    if (rank > 0) QD_TRY(qd_zero_open_file(zero, path, COPY_RANKS, file));
    QD_TRY_IN(take_fragments(zero, rank ? file : &zero->state, shapes, rank, groups), "%s", path);
    return QD_OK;
}

qd_status qd_zero_read_fragments(qd_zero *zero, const qd_py *frozen_shapes) {
    group *groups;
    QD_TRY(check_rank_files(zero, zero->listing.states, qd_zero_state_path));
    QD_TRY(start_groups(zero, qd_py_entries(frozen_shapes), false, &groups));
    for (uint64_t rank = 0; rank < zero->n_ranks; rank++) {
        qd_torch_container file = {0};
        qd_status status = read_state(zero, frozen_shapes, rank, groups, &file);
        qd_torch_container_close(&file);
        QD_TRY(status);
    }
    for (size_t i = 0; i < qd_py_entries(frozen_shapes); i++) {
        group *g = &groups[i];
        qd_zero_parameter parameter;
        QD_TRY(qd_zero_parameter_at(zero, frozen_shapes, i, &parameter));
        /* A parameter that ZeRO was never given is whole on every rank. */
        uint64_t length = g->first_length, n_held;
        if ((length != qd_ceil_div(parameter.n_elements, qd_max(zero->n_ranks, 1)) &&
             length != parameter.n_elements) ||
            !qd_multiply(length, zero->n_ranks, &n_held))
            return qd_fail("%s: tensor '%s': its shares do not make up its shape; " QD_DAMAGED,
                           zero->state_path, parameter.name);
        QD_TRY(add_parameter(zero, g, &parameter, (qd_stripes){.length = length},
                             n_held - parameter.n_elements));
        for (uint64_t rank = 0; rank < zero->n_ranks; rank++) QD_TRY(add_tail(zero, g, rank, length));
    }
    return QD_OK;
}
