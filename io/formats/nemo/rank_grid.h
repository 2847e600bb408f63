/* The rank files as a grid of tensor by pipeline ranks, and the config before and after a merge. */
#ifndef QD_RANK_GRID_H
#define QD_RANK_GRID_H

#include "model_config.h"
#include "nemo.h"

typedef struct {
    const qd_rank_file **files; /* by pipeline rank, then by tensor rank */
    uint64_t n_tensor_ranks, n_pipeline_ranks;
    uint64_t n_chunks; /* of virtual stages; 0 if the names have none */
} qd_rank_grid;

/* Refuses unless the folders fill the grid that the config describes. `files` lives in the model. */
qd_status qd_rank_grid_arrange(qd_model *model, const qd_rank_files *ranks, const qd_model_config *config,
                               qd_rank_grid *grid);

/* Replaces the model's config file with one for a single rank. */
qd_status qd_write_unsplit_config(qd_model *model, const qd_model_config *config, const qd_rank_grid *grid);

#endif
