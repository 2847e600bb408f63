/* Pipeline stages. Each numbers its layers from 0, so a name in the unsplit model depends on the stages
 * before it. With virtual stages a rank holds several chunks, "model0." and so on, which come in turns. */
#ifndef QD_STAGES_H
#define QD_STAGES_H

#include "guess.h"
#include "model_config.h"

enum { QD_MAX_LAYER_STACKS = 64 };

/* Starts as zeros. Names come without their rank folder, and must last. */
typedef struct {
    struct qd_layer_stack {
        const char *name; /* up to the layer's number, after any chunk */
        size_t length;
        uint64_t n_earlier;  /* layers in the stages before this one */
        uint64_t first, end; /* the numbers seen in this one */
        uint64_t n_stages;
    } stacks[QD_MAX_LAYER_STACKS];
    size_t n_stacks;
} qd_stages;

/* The N of a name that starts "modelN.", or -1. */
int qd_chunk_of(const char *name);

/* Its `start` is NULL if the name is of no layer that stages share out. */
qd_name_number qd_layer_of(const char *name);

/* Show it every name of a stage, rename them, and then end the stage. */
qd_status qd_stages_see(qd_stages *stages, const char *name);
qd_status qd_stages_rename(const qd_stages *stages, const char *name, qd_text *unsplit);
qd_status qd_stages_end_stage(qd_stages *stages);

/* Whether the stages add up to the config's layers. */
qd_status qd_stages_check(const qd_stages *stages, const qd_model_config *config);

#endif
