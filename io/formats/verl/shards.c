/* Both of torch's sharded tensors are pickled as _rebuild_from_type(_rebuild_wrapper_subclass, class,
 * (class, dtype, whole shape, ...), state). The state tells where the rank's data belongs:
 *
 *   ShardedTensor  ([shard, ...], ...), and each shard has a `tensor` and its `metadata.shard_offsets`
 *   DTensor        `_local_tensor`, and a `_spec` with a placement for each axis of a mesh of ranks
 *
 * Each release of torch pickles a mesh's sizes in another way, but all have the rank's coordinate in it. So
 * the sizes follow from the coordinates of all ranks, and a shard's place from the rule of torch.chunk. */
#include "shards.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SAVE_AS_DCP "save it with torch.distributed.checkpoint"
#define ONE_SAVE "check that the files are of one save"
#define malformed()                                                                                          \
    qd_fail("its sharding in the pickle is malformed, or of a release that qdist does not know")

enum { CLASS_ARGUMENT = 1, WRAPPER_ARGUMENT, STATE_ARGUMENT };
enum { WRAPPER_DTYPE = 1, WRAPPER_SHAPE };

typedef struct {
    qd_arena *arena;
    const qd_torch_container *container;
    qd_sharded *tensor;
    qd_sharding sharding;
    uint32_t rank;
} shard_reader;

/* A class with slots has a pair of dicts as its state. */
static qd_py *find_in(const qd_py *state, const char *name) {
    if (!qd_py_is(state, QD_PY_TUPLE)) return qd_py_get(state, name);
    qd_py *value = qd_py_get(qd_py_item(state, 0), name);
    return value ? value : qd_py_get(qd_py_item(state, 1), name);
}

static qd_py *attribute(const qd_py *object, const char *name) {
    return find_in(qd_py_state(object), name);
}

static bool is_class(const char *name, const char *ending) {
    return name && qd_starts_with(name, "torch.distributed.") && qd_ends_with(name, ending);
}

static qd_status add_view(shard_reader *r, const qd_torch_bare *view, qd_shard shard,
                          const uint64_t *origin) {
    size_t n_dims = r->sharding.n_dims, n_bytes = n_dims * sizeof(uint64_t);
    bool is_empty = false;
    for (size_t i = 0; i < view->n_dims; i++) is_empty |= view->shape[i] == 0;
    /* FSDP gives an empty shard one axis. */
    if (!is_empty && (view->n_dims != n_dims || view->dtype != r->sharding.dtype)) return malformed();
    uint64_t *numbers;
    QD_NEW(r->arena, numbers, 3 * n_dims + 1);
    if (origin) memcpy(numbers, origin, n_bytes);
    if (!is_empty) {
        memcpy(numbers + n_dims, view->shape, n_bytes);
        memcpy(numbers + 2 * n_dims, view->strides, n_bytes);
    }
    if (is_empty && n_dims == 0) return malformed();
    shard.box = view->box;
    shard.box.origin = shard.origin = numbers;
    shard.box.extent = numbers + n_dims;
    shard.box.strides = numbers + 2 * n_dims;
    shard.rank = r->rank;
    shard.n_dims = (uint32_t)n_dims;
    QD_APPEND(r->tensor->shards, shard);
    return QD_OK;
}

static qd_status add_local(shard_reader *r, qd_py *local, qd_shard shard, const uint64_t *origin) {
    qd_torch_bare view;
    if (!qd_torch_is_tensor(local)) return malformed();
    QD_TRY(qd_torch_describe(r->container, local, &view));
    return add_view(r, &view, shard, origin);
}

static qd_status read_placement(qd_sharding *sharding, const qd_py *placement, size_t mesh_axis) {
    const char *kind = qd_py_class(placement);
    uint64_t axis;
    sharding->cut_axes[mesh_axis] = SIZE_MAX;
    if (is_class(kind, ".Replicate")) return QD_OK;
    if (!kind) return malformed();
    if (!is_class(kind, ".Shard"))
        return qd_fail("its placement is %s, and qdist joins only Shard and Replicate; " SAVE_AS_DCP, kind);
    const qd_py *dim = attribute(placement, "dim");
    if (!qd_py_count(dim ? dim : qd_py_argument(placement, 0), &axis) || axis >= sharding->n_dims)
        return malformed();
    for (size_t i = 0; i < mesh_axis; i++)
        if (sharding->cut_axes[i] == axis) return qd_fail("its mesh cuts one axis twice; " SAVE_AS_DCP);
    sharding->cut_axes[mesh_axis] = axis;
    return QD_OK;
}

static qd_status read_dtensor(shard_reader *r, const qd_py *state) {
    const qd_py *spec = find_in(state, "_spec"), *placements = attribute(spec, "placements"),
                *coordinate = attribute(attribute(spec, "mesh"), "_coordinate_on_dim");
    size_t n_axes = r->sharding.n_mesh_axes = qd_py_length(placements);
    if (qd_py_is(coordinate, QD_PY_NONE)) return qd_fail("this rank is outside its mesh; " SAVE_AS_DCP);
    if (n_axes == 0 || n_axes > QD_MAX_MESH_AXES || qd_py_length(coordinate) != n_axes) return malformed();
    qd_shard shard = {0};
    for (size_t i = 0; i < n_axes; i++) {
        uint64_t place;
        if (!qd_py_count(qd_py_item(coordinate, i), &place) || place >= UINT32_MAX) return malformed();
        shard.coordinate[i] = (uint32_t)place;
        QD_TRY(read_placement(&r->sharding, qd_py_item(placements, i), i));
    }
    return add_local(r, find_in(state, "_local_tensor"), shard, NULL);
}

static qd_status read_sharded_tensor(shard_reader *r, const qd_py *state) {
    const qd_py *shards = qd_py_item(state, 0);
    for (size_t i = 0; i < qd_py_length(shards); i++) {
        const qd_py *shard = qd_py_item(shards, i);
        uint64_t origin[QD_MAX_DIMS];
        size_t n_dims;
        if (!qd_py_shape(attribute(attribute(shard, "metadata"), "shard_offsets"), origin, &n_dims) ||
            n_dims != r->sharding.n_dims)
            return malformed();
        QD_TRY(add_local(r, attribute(shard, "tensor"), (qd_shard){0}, origin));
    }
    return QD_OK;
}

static qd_status read_plain(shard_reader *r, qd_py *value) {
    qd_torch_bare view;
    if (!qd_torch_is_tensor(value)) return qd_fail("it is not a tensor here; " ONE_SAVE);
    QD_TRY(qd_torch_describe(r->container, value, &view));
    r->sharding.dtype = view.dtype;
    r->sharding.n_dims = view.n_dims;
    memcpy(r->sharding.shape, view.shape, view.n_dims * sizeof *view.shape);
    return add_view(r, &view, (qd_shard){0}, NULL);
}

static qd_status read_value(shard_reader *r, qd_py *value) {
    const char *kind = qd_py_global(qd_py_argument(value, CLASS_ARGUMENT));
    bool is_dtensor = is_class(kind, ".DTensor");
    if (!is_dtensor && !is_class(kind, ".ShardedTensor")) return read_plain(r, value);
    const qd_py *whole = qd_py_argument(value, WRAPPER_ARGUMENT),
                *state = qd_py_argument(value, STATE_ARGUMENT);
    if (!qd_py_shape(qd_py_item(whole, WRAPPER_SHAPE), r->sharding.shape, &r->sharding.n_dims))
        return malformed();
    QD_TRY(qd_torch_dtype(qd_py_global(qd_py_item(whole, WRAPPER_DTYPE)), &r->sharding.dtype));
    return is_dtensor ? read_dtensor(r, state) : read_sharded_tensor(r, state);
}

static bool are_alike(const qd_sharding *a, const qd_sharding *b) {
    return a->dtype == b->dtype && a->n_dims == b->n_dims && a->n_mesh_axes == b->n_mesh_axes &&
           memcmp(a->shape, b->shape, a->n_dims * sizeof *a->shape) == 0 &&
           memcmp(a->cut_axes, b->cut_axes, a->n_mesh_axes * sizeof *a->cut_axes) == 0;
}

qd_status qd_add_shards(qd_arena *arena, const qd_torch_container *container, qd_py *value, uint32_t rank,
                        qd_sharded *tensor) {
    shard_reader r = {.arena = arena, .container = container, .tensor = tensor, .rank = rank};
    QD_TRY(read_value(&r, value));
    if (rank == 0) tensor->sharding = r.sharding;
    if (are_alike(&tensor->sharding, &r.sharding)) return QD_OK;
    return qd_fail("rank 0 gives it another shape, type or placement; " ONE_SAVE);
}

static qd_status place_shard(const qd_sharding *sharding, const uint64_t *mesh, qd_shard *shard) {
    uint64_t extent[QD_MAX_DIMS];
    memcpy(extent, sharding->shape, sizeof extent);
    for (size_t i = 0; i < sharding->n_mesh_axes; i++) {
        size_t axis = sharding->cut_axes[i];
        if (axis == SIZE_MAX) continue;
        uint64_t length = sharding->shape[axis], chunk = (length + mesh[i] - 1) / mesh[i];
        shard->origin[axis] = qd_min(chunk * shard->coordinate[i], length);
        extent[axis] = qd_min(chunk, length - shard->origin[axis]);
    }
    if (qd_shape_elements(extent, sharding->n_dims) == 0 ||
        memcmp(extent, shard->box.extent, sharding->n_dims * sizeof *extent) == 0)
        return QD_OK;
    return qd_fail("rank %" PRIu32 "'s shard has another size than its placement gives; " ONE_SAVE,
                   shard->rank);
}

/* Ranks outside a mesh have one of their own, and nothing says whether it holds a copy or other experts. */
static qd_status place_shards(qd_sharded *tensor, uint32_t n_ranks) {
    uint64_t mesh[QD_MAX_MESH_AXES], size = 1;
    qd_shard *first = tensor->shards.items, *end = first + tensor->shards.count;
    for (size_t i = 0; i < tensor->sharding.n_mesh_axes; i++) {
        mesh[i] = 1;
        for (const qd_shard *shard = first; shard < end; shard++)
            mesh[i] = qd_max(mesh[i], shard->coordinate[i] + 1);
        size = qd_min(size * mesh[i], UINT32_MAX);
    }
    if (size != n_ranks)
        return qd_fail("its mesh does not span the %" PRIu32 " ranks; " ONE_SAVE ", or " SAVE_AS_DCP,
                       n_ranks);
    for (qd_shard *shard = first; shard < end; shard++) QD_TRY(place_shard(&tensor->sharding, mesh, shard));
    return QD_OK;
}

static int compare_origins(const qd_shard *a, const qd_shard *b) {
    for (size_t i = 0; i < a->n_dims; i++)
        if (a->origin[i] != b->origin[i]) return a->origin[i] < b->origin[i] ? -1 : 1;
    return 0;
}

static int compare_shards(const void *left, const void *right) {
    const qd_shard *a = left, *b = right;
    int order = compare_origins(a, b);
    return order ? order : (a->rank > b->rank) - (a->rank < b->rank);
}

/* A storage's CRC tells of a shard only if it holds nothing else. */
static bool fills_storage(const qd_shard *shard, qd_dtype dtype) {
    const qd_box *box = &shard->box;
    return box->crc && qd_box_is_dense(box, shard->n_dims) &&
           box->crc->bytes.size_bytes == qd_dtype_bytes(dtype, qd_shape_elements(box->extent, shard->n_dims));
}

static qd_status check_copy(const qd_shard *a, const qd_shard *b, qd_dtype dtype) {
    bool differ =
        memcmp(a->box.extent, b->box.extent, a->n_dims * sizeof *a->box.extent) != 0 ||
        (fills_storage(a, dtype) && fills_storage(b, dtype) && a->box.crc->value != b->box.crc->value);
    if (!differ) return QD_OK;
    return qd_fail("ranks %" PRIu32 " and %" PRIu32 " should hold copies of it, and differ; " ONE_SAVE,
                   a->rank, b->rank);
}

static qd_status list_boxes(qd_sharded *tensor, qd_box *boxes, size_t *n_boxes) {
    const qd_shard *last = NULL;
    if (tensor->shards.count)
        qsort(tensor->shards.items, tensor->shards.count, sizeof *tensor->shards.items, compare_shards);
    for (size_t i = 0; i < tensor->shards.count; i++) {
        const qd_shard *shard = &tensor->shards.items[i];
        if (shard->n_dims && shard->box.extent[0] == 0) continue;
        if (last && compare_origins(last, shard) == 0) {
            QD_TRY(check_copy(last, shard, tensor->sharding.dtype));
            continue;
        }
        last = shard;
        boxes[(*n_boxes)++] = shard->box;
    }
    return QD_OK;
}

qd_status qd_join_shards(qd_arena *arena, qd_sharded *tensor, uint32_t n_ranks, qd_array *array) {
    if (tensor->sharding.n_mesh_axes) QD_TRY(place_shards(tensor, n_ranks));
    size_t n_boxes = 0;
    qd_box *boxes = calloc(tensor->shards.count + 1, sizeof *boxes);
    QD_NEED(boxes);
    qd_status status = list_boxes(tensor, boxes, &n_boxes);
    if (n_boxes) array->store = boxes->bytes.store;
    if (status == QD_OK) status = qd_array_set_boxes(arena, array, boxes, n_boxes);
    free(boxes);
    return status;
}
