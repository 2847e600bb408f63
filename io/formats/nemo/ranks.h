/* What a merge needs of the rank files: their grid of tensor by pipeline ranks, the config before and after,
 * and the objects in their pickles, of which `_extra_state` is often not a tensor. */
#ifndef QD_RANKS_H
#define QD_RANKS_H

#include "model_config.h"
#include "nemo.h"
#include "pickle.h"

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

/* Parses the rank's form file into `arena`. */
qd_status qd_rank_pickle(qd_model *model, const qd_rank_file *file, qd_arena *arena, qd_py **root);

/* Adds the numbers and truth values of the pickle's `args`, and its checkpoint_version. */
qd_status qd_config_read_arguments(qd_model_config *config, const qd_py *root);

typedef qd_status (*qd_entry_visitor)(void *context, const char *name, qd_py *value);

/* Visits the entries of nested dicts under their dotted names. Extra state counts as one entry. */
qd_status qd_each_state_entry(qd_py *root, qd_entry_visitor visit, void *context);

#endif
