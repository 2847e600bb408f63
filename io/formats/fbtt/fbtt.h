/* FBTT-Embedding's state dicts. A module's keys, after its name and a dot:
 *
 *   tt_cores.K                        F32 [tables, p[K], r[K] * q[K] * r[K + 1]]
 *   L                                 I64 [cores]: the product of p after each
 *   optimizer_state.optimizer_stateK  F32, empty with SGD
 *   hashtbl, cache_state              I64 and I32 [slots]: each slot's row and line; empty without a cache
 *   cache_freq, cache_weight          I64 [slots], F32 [lines, columns]; only with a cache
 *   cache_optimizer_state             only with a cache, and not with SGD
 *
 * They hold neither the number of rows nor q, from which the ranks follow. */
#ifndef QD_FBTT_H
#define QD_FBTT_H

#include "format.h"
#include "text.h"
#include "train.h"

#define QD_FBTT_FORMAT "fbtt"
#define QD_FBTT_WEIGHTS_FILE "state_dict.pt"
#define QD_FBTT_ARGUMENTS_FILE "fbtt.json"

/* What the user or a file says of some modules. */
typedef struct {
    const char *module;
    bool is_glob;
    const char *tensor; /* the table's name, or NULL for the module's `weight` */
    uint64_t n_rows;    /* 0 for all that the cores give */
    qd_tt_shape shape;  /* p[0] and r[1] are 0 where they were not given */
} qd_fbtt_sizes;

/* Starts as zeros. Its texts live in the model's arena. */
typedef QD_LIST(qd_fbtt_sizes) qd_fbtt_size_list;

/* Appends what one value of --fbtt says. */
qd_status qd_fbtt_parse_option(qd_model *model, const char *value, qd_fbtt_size_list *list);

/* Appends what a file of recorded arguments says. */
qd_status qd_fbtt_read_arguments(qd_model *model, const char *path, qd_fbtt_size_list *list);

/* Appends a module's member of that file. */
void qd_fbtt_add_arguments(qd_text *json, const char *module, const char *tensor, const qd_tt_layout *layout);

/* Replaces the keys of each module that the list names with a tensor of the scheme `tt`. The first entry for
 * a module counts. Messages leave the file to the caller. */
qd_status qd_fbtt_join_keys(qd_model *model, const qd_fbtt_size_list *list);

extern const qd_format qd_format_fbtt;

qd_status qd_fbtt_lay_out(qd_sink *sink);
qd_status qd_fbtt_finish(qd_sink *sink);

/* Whether it is one of the folder's two files. */
bool qd_fbtt_is_own_file(const char *name);

/* NULL if memory runs out. */
static inline const char *qd_fbtt_key(qd_arena *arena, const char *module, const char *key) {
    return qd_arena_format(arena, "%s%s%s", module, *module ? "." : "", key);
}

/* The length of the module's name in a name that ends with `key`, or else SIZE_MAX. */
size_t qd_fbtt_module_length(const char *name, const char *key);

extern const char *const qd_fbtt_core_keys[QD_TT_MAX_CORES], *const qd_fbtt_optimizer_keys[QD_TT_MAX_CORES];

#endif
