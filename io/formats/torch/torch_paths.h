/* Naming the tensors of an object tree: keys, attributes and positions joined with dots, and a module's as in
 * its state_dict(). Reading and writing use the one walk, so they agree on the names. */
#ifndef QD_TORCH_PATHS_H
#define QD_TORCH_PATHS_H

#include "pickle.h"

/* A step to a tensor, to a module's extra state, or to a value that has tensors below it. */
typedef struct {
    qd_py *value;
    qd_py *container; /* whose items[index] is the value; NULL for the root */
    const char *name; /* of a tensor or an extra state; otherwise NULL */
    uint32_t index;
    uint32_t parent; /* an earlier step */
    uint32_t key_at; /* where the last part of the name starts */
    bool is_entry;   /* of a dict, and not a position or an attribute */
    bool is_tensor, is_extra_state;
} qd_torch_step;

/* Starts as zeros, and its owner frees steps.items. */
typedef struct {
    QD_LIST(qd_torch_step) steps; /* parents come first; empty if there is no tensor */
    bool has_objects;             /* other than tensors and their dicts, lists and tuples */
} qd_torch_paths;

/* Once for a graph, since it leaves marks. Names start with `prefix`, and live in the arena. */
qd_status qd_torch_find_paths(qd_py *root, const char *prefix, qd_arena *arena, qd_torch_paths *paths);

/* Whether several paths lead through the step's container, so that a change would show on them all. */
bool qd_torch_step_is_shared(const qd_torch_step *step);

#endif
