/* Distributed checkpoints under a prefix of a tree: torch's DCP, which is also Megatron's torch_dist, and
 * Megatron's zarr. Messages name the file. */
#ifndef QD_DISTRIBUTED_H
#define QD_DISTRIBUTED_H

#include "tree.h"

typedef enum { QD_NOT_DISTRIBUTED, QD_DISTRIBUTED_DCP, QD_DISTRIBUTED_ZARR } qd_distributed_kind;

/* The form files have these prefixes whatever held the checkpoint, so that one from a .nemo can be written as
 * a folder of its own, and the reverse. */
#define QD_DCP_FORM QD_FORM_PREFIX "dcp/"
#define QD_ZARR_FORM QD_FORM_PREFIX "zarr/"

/* Names, each on a line, of the objects to which a new DCP gives the value None. */
#define QD_DCP_EMPTY_OBJECTS_FORM QD_DCP_FORM "empty-objects"

/* An incomplete save counts too, so that reading it says what is missing. */
qd_distributed_kind qd_distributed_kind_in(const qd_tree *tree, const char *prefix);

/* The same for a bid, which has no tree: it looks no further than one level down. */
qd_distributed_kind qd_distributed_kind_at(const char *folder);

/* Adds the tensors and form files to the tree's model, and uses every member that is the checkpoint's. */
qd_status qd_distributed_read(qd_tree *tree, const char *prefix);

/* The kind whose form files the model has. */
qd_distributed_kind qd_distributed_kind_of(const qd_model *model);

/* Gives the tensor's array at least one piece, and the caller places each. A loading rank reads each chunk
 * that it needs any part of, and Megatron does so once for every layer, so a stack of layers must not be one
 * chunk. */
qd_status qd_cut_into_chunks(qd_model *model, qd_tensor *tensor);

/* Lives in the arena of the sink's model. */
typedef struct qd_distributed_writer qd_distributed_writer;

/* Places all the model's tensors, and takes the form files that it used out of the model. The format must set
 * needs_crcs, and must not set holds_tied_names unless it unties them: every name is stored. */
qd_status qd_distributed_lay_out(qd_sink *sink, qd_tree_writer *tree, const char *prefix,
                                 qd_distributed_kind kind, qd_distributed_writer **writer);

/* The caller finishes the tree as well, before or after. */
qd_status qd_distributed_finish(const qd_distributed_writer *writer);

#endif
