/* NeMo's and Megatron-LM's checkpoints as a tree of files, whether a tar or a folder holds it. The weights
 * are in one of these places, and every other file is a side file:
 *
 *   model_weights.ckpt                                    a torch file
 *   mp_rank_TT[_PPP][_EEE]/, tp_rank_TT_pp_rank_PPP/      one for each rank: model_weights.ckpt in NeMo,
 *                                                         model_optim_rng.pt in Megatron-LM
 *   model_weights/, weights/                              a distributed checkpoint
 *
 * Megatron-LM's tracker file may name a subfolder to look in. */
#ifndef QD_NEMO_H
#define QD_NEMO_H

#include "file_roles.h"
#include "format.h"
#include "pickle.h"
#include "tree.h"

#define QD_NEMO_CONFIG "model_config.yaml"
#define QD_NEMO_2_CONFIG "context/model.yaml"
#define QD_BRIDGE_CONFIG "run_config.yaml"
#define QD_NEMO_WEIGHTS "model_weights.ckpt"
#define QD_NEMO_DISTRIBUTED "model_weights/"

/* A line for each torch file, or one for the distributed checkpoint's folder, which ends in a slash. */
#define QD_NEMO_LAYOUT_FILE QD_FORM_PREFIX "nemo/layout"
#define QD_NEMO_RANK_FORM QD_FORM_PREFIX "nemo/ranks/"

/* What a merge keeps of Megatron-LM's objects: see qd_nemo_saved_state. */
#define QD_NEMO_ARGUMENTS_FILE QD_FORM_PREFIX "nemo/arguments.pkl"

enum { QD_MAX_RANK_FILES = 4096 };

typedef struct {
    const char *path;
    const char *prefix; /* of its tensors' names: the folder and a dot */
    const char *form;
    uint64_t tensor_rank, pipeline_rank, expert_rank;
    bool is_ambiguous; /* what passes for its pipeline rank may be its expert rank */
    bool is_megatron_lm;
    size_t first, end; /* its tensors in the model */
} qd_rank_file;

typedef struct {
    qd_rank_file *files;
    size_t count;
} qd_rank_files;

/* Ends with NULL. */
extern const char *const qd_rank_file_names[];

/* `path` is a folder, a slash and a file. */
bool qd_is_rank_file(const char *path);

/* `path` ends in a rank file's, and must last. */
qd_status qd_rank_file_describe(qd_arena *arena, const char *path, qd_rank_file *file);

qd_status qd_nemo_read(qd_tree *tree);

/* The lines of the layout file, in the model's arena; or NULL. */
qd_status qd_nemo_load_layout(qd_model *model, char **lines);

/* Whether its tensors are still those of rank folders, which an archive's may be too. */
bool qd_has_rank_files(const qd_model *model);
size_t qd_count_rank_files(const qd_model *model);

/* The rank files that the layout names, and the tensors of each; or none. They live in the model. */
qd_status qd_list_rank_files(qd_model *model, qd_rank_files *ranks);

/* A dict with the first rank's `args`, `checkpoint_version` and `iteration`, before or after a merge. *root
 * is NULL if there are no `args`. */
qd_status qd_nemo_saved_state(qd_model *model, qd_arena *arena, qd_py **root);

/* Where the checkpoint has no settings of its own, the config.json of `like`, which may be NULL, gives them.
 */
qd_status qd_nemo_merge_like(qd_model *model, const qd_model *like);
qd_status qd_nemo_merge_ranks(qd_model *model);

qd_status qd_nemo_lay_out(qd_sink *sink, bool is_tar);
qd_status qd_nemo_finish(qd_sink *sink);
qd_entry_role qd_nemo_classify_entry(const char *name, const char *main_name);

#endif
