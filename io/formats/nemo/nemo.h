/* NeMo's and Megatron-LM's checkpoints as a tree of files, whether a tar or a folder holds it. The weights
 * are in one of these places, and every other file is a side file:
 *
 *   model_weights.ckpt                                    a torch file
 *   mp_rank_TT/, mp_rank_TT_PPP/, tp_rank_TT_pp_rank_PPP/ one for each rank: model_weights.ckpt in NeMo,
 *                                                         model_optim_rng.pt in Megatron-LM
 *   model_weights/, weights/                              a distributed checkpoint
 *
 * Megatron-LM's tracker file may name a subfolder to look in. */
#ifndef QD_NEMO_H
#define QD_NEMO_H

#include "file_roles.h"
#include "format.h"
#include "tree.h"

#define QD_NEMO_CONFIG "model_config.yaml"
#define QD_NEMO_WEIGHTS "model_weights.ckpt"
#define QD_NEMO_DISTRIBUTED "model_weights/"

/* A line for each torch file, or one for the distributed checkpoint's folder, which ends in a slash. */
#define QD_NEMO_LAYOUT_FILE QD_FORM_PREFIX "nemo/layout"
#define QD_NEMO_RANK_FORM QD_FORM_PREFIX "nemo/ranks/"

typedef struct {
    const char *path;
    const char *prefix; /* of its tensors' names: the folder and a dot */
    const char *form;
    uint64_t tensor_rank, pipeline_rank;
    bool has_expert_rank, is_megatron_lm;
    size_t first, end; /* its tensors in the source's model */
} qd_rank_file;

/* The `format_state` of a source with rank folders. */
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
qd_status qd_nemo_merge_ranks(qd_model *model);
qd_status qd_nemo_lay_out(qd_sink *sink, bool is_tar);
qd_status qd_nemo_finish(qd_sink *sink);

#endif
