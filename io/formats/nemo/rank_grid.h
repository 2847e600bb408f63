/* Which rank file holds which part of the model.
 *
 * Megatron lays two grids over the processes of a pipeline stage. Process r has tensor rank r % tp for most
 * tensors; for the routed experts it has tensor rank r % etp and expert rank r / etp % ep. A folder is named
 * by the first and the last of these, so unless etp equals tp only some of the names occur. */
#ifndef QD_RANK_GRID_H
#define QD_RANK_GRID_H

#include "model_config.h"
#include "nemo.h"

typedef struct {
    uint64_t n_tensor_ranks, n_pipeline_ranks, n_expert_ranks, n_expert_tensor_ranks;
    uint64_t n_chunks;            /* of virtual stages; 0 if the names have none */
    const qd_rank_file **dense;   /* by pipeline rank, then by tensor rank */
    const qd_rank_file **experts; /* by pipeline rank, expert rank and the experts' tensor rank */
} qd_rank_grid;

/* Settles the files' expert ranks, and refuses unless they fill the grids that the config describes. The
 * lists live in the model. */
qd_status qd_rank_grid_arrange(qd_model *model, const qd_rank_files *ranks, const qd_model_config *config,
                               qd_rank_grid *grid);

/* The files with the parts of a tensor, in their order. */
typedef struct {
    const qd_rank_file *const *files;
    size_t count;
} qd_holders;

qd_holders qd_holders_of(const qd_rank_grid *grid, uint64_t pipeline_rank, uint64_t expert_rank,
                         bool is_expert);

#endif
