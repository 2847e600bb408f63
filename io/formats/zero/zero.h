/* DeepSpeed's checkpoints. The text file `latest` names a step's folder, which holds for W ranks R:
 *
 *   stages 1 and 2   mp_rank_00_model_states.pt                          the state, with whole 16-bit weights
 *   stage 3          zero_pp_rank_R_mp_rank_00_model_states.pt           the state, with empty placeholders
 *   all stages       [bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt    a flat vector of masters for each
 * group universal        zero/NAME/fp32.pt, in place of the last             one whole master
 *
 * The state's `param_shapes` lists each group's parameters in the vectors' order. Frozen parameters and
 * buffers have no masters, and lie in the state. Adam's moments are storages of their own, which nothing here
 * reads. */
#ifndef QD_ZERO_H
#define QD_ZERO_H

#include "dictionary.h"
#include "torch_rebuild.h"

#define QD_ZERO_ONE_SAVE "give a folder with the files of one save"

/* Of one kind of file that each rank writes. */
typedef struct {
    uint64_t n_files, last_rank;
} qd_zero_ranks;

/* What the names in a step's folder tell. */
typedef struct {
    qd_zero_ranks states, optimizers[2]; /* the second with the prefix bf16_ */
    bool has_whole_state, is_universal;
    uint64_t last_model_rank;
    char expert_file[256], layer_file[256], model_rank_file[256]; /* examples, or empty */
} qd_zero_listing;

typedef struct {
    const char *name;
    qd_array values;
    const char *owner; /* of a tied name, which has no values */
    size_t place;      /* in the model, plus one */
} qd_zero_weight;

/* Starts as zeros, but for the first three fields. */
typedef struct {
    qd_model *model;
    const char *folder; /* of the step */
    qd_zero_listing listing;
    qd_reader reader;
    qd_torch_container state; /* rank 0's */
    const char *state_path;
    bool is_stage_3, is_tensor_parallel;
    bool lists_frozen; /* the stage does so, unless they were excluded */
    uint64_t n_ranks;
    QD_LIST(qd_zero_weight) weights;
    qd_dictionary names, views; /* indices of weights */
} qd_zero;

/* Every message from here on names its file. */

/* zero_files.c */

/* Whether the folder has any file of DeepSpeed's. */
bool qd_zero_list(const char *folder, qd_zero_listing *listing);

/* Fails, with `why` it should be there, if the file is missing. Close the container after a failure too. */
qd_status qd_zero_open_file(qd_zero *zero, const char *path, const char *why, qd_torch_container *container);

/* NULL if memory runs out. */
const char *qd_zero_state_path(const qd_zero *zero, uint64_t rank);
const char *qd_zero_optimizer_path(const qd_zero *zero, uint64_t rank);

/* zero_state.c */

/* Adds all tensors to the model. */
qd_status qd_zero_read(qd_zero *zero);
void qd_zero_close(qd_zero *zero);

/* An entry of a dict from names to shapes. */
typedef struct {
    const char *name;
    uint64_t shape[QD_MAX_DIMS], n_elements;
    size_t n_dims;
} qd_zero_parameter;

qd_status qd_zero_parameter_at(const qd_zero *zero, const qd_py *shapes, size_t index,
                               qd_zero_parameter *parameter);

qd_status qd_zero_add_weight(qd_zero *zero, const char *name, qd_array values);

/* A pickled tensor as it is stored. The message gives the cause alone. */
qd_status qd_zero_stored_array(qd_zero *zero, const qd_torch_container *container, qd_py *tensor,
                               qd_array *array);

/* zero_partitions.c */

qd_status qd_zero_read_masters(qd_zero *zero, const qd_py *groups);

/* Of stage 3. It also checks that the ranks' states belong together. */
qd_status qd_zero_read_fragments(qd_zero *zero, const qd_py *frozen_shapes);

/* zero_steps.c */

/* How many steps the optimizer has taken, or NaN if it does not count them. */
qd_status qd_zero_optimizer_steps(qd_zero *zero, const qd_torch_container *file, double *n_steps);

/* Before stage 3, the state has a rounded copy of each master. This compares their first values, once the
 * masters alone are added, and gives the name of one that differs, or NULL. */
qd_status qd_zero_find_other_copy(qd_zero *zero, const char **name);

/* Fails if the state is known to be of another step than the masters, once those are added. */
qd_status qd_zero_check_state_step(qd_zero *zero, double n_steps);

/* From an optimizer's state dict. */
bool qd_zero_partitions_gradients(const qd_py *optimizer);

/* zero_universal.c */

qd_status qd_zero_read_universal(qd_zero *zero, const qd_py *groups);

#endif
