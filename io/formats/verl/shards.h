/* The shards that ranks pickle of one tensor, and the whole that they make. Messages give the cause alone. */
#ifndef QD_VERL_SHARDS_H
#define QD_VERL_SHARDS_H

#include "torch_rebuild.h"

enum { QD_MAX_MESH_AXES = 4 };

typedef struct {
    qd_box box;
    uint64_t *origin;                      /* the box's */
    uint32_t coordinate[QD_MAX_MESH_AXES]; /* of its rank in a DTensor's mesh */
    uint32_t rank, n_dims;
} qd_shard;

/* What all ranks must say alike. */
typedef struct {
    uint64_t shape[QD_MAX_DIMS];
    size_t n_dims, n_mesh_axes;        /* the second is 0 unless it is a DTensor */
    size_t cut_axes[QD_MAX_MESH_AXES]; /* for each axis of the mesh; SIZE_MAX where ranks hold copies */
    qd_dtype dtype;
} qd_sharding;

/* Starts as zeros, and its owner frees shards.items. */
typedef struct {
    const char *name;
    qd_sharding sharding;
    QD_LIST(qd_shard) shards;
} qd_sharded;

/* Adds what a rank holds of a DTensor, a ShardedTensor or a plain tensor. Ranks come in order, from 0. */
qd_status qd_add_shards(qd_arena *arena, const qd_torch_container *container, qd_py *value, uint32_t rank,
                        qd_sharded *tensor);

/* Gives the array its boxes, one of each set of copies. Fails unless they cover it exactly once. */
qd_status qd_join_shards(qd_arena *arena, qd_sharded *tensor, uint32_t n_ranks, qd_array *array);

#endif
