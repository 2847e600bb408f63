/* Whether a tensor without checksums is what its scheme makes of an original. */
#ifndef QD_JUDGEMENT_H
#define QD_JUDGEMENT_H

#include "route.h"

/* What the tiles of a slice have shown. It starts as zeros. */
typedef struct {
    double reference;     /* the squared error of our own encoding of the original */
    double nearest;       /* that of the best codes for the stored scales, if the scheme can tell */
    uint32_t first_wrong; /* from 1, among the slice's values; or 0 */
    bool has_other_codes; /* than our own encoding */
    bool may_be_refitted; /* its scales, after the codes were chosen */
    bool is_out_of_order; /* under one scale, a smaller value of the original has a larger code */
} qd_evidence;

typedef struct {
    const qd_task *task;
    const qd_codec *codec; /* of the stored tensor */
    qd_region slice, tile;
    const void *const *parts;
    const void *stored, *original; /* their values */
    qd_dtype stored_dtype, original_dtype;
    float *room;     /* for twice the tile's values; `original` may start there, if it is F32 */
    char *code_room; /* for the tile's parts */
    uint64_t code_room_bytes;
} qd_tile_pair;

void qd_examine_tile(const qd_tile_pair *pair, qd_evidence *evidence);

/* All the slices of one task. */
typedef struct {
    qd_error_sums error;
    double reference, nearest;
    bool has_other_codes, may_be_refitted, is_out_of_order, has_wrong_place;
    uint64_t wrong_row, wrong_col;
} qd_case;

void qd_case_add(qd_case *c, const qd_tensor *stored, uint64_t slice, qd_evidence evidence);

/* Whether the tensor shows that its file came from an encoder that chooses as ours does. */
bool qd_is_our_encoding(const qd_task *task, const qd_case *c);

/* What is known of the encoder that made a tensor. */
typedef struct {
    bool is_ours;     /* as some tensor of this scheme showed */
    bool only_rounds; /* each value by itself, however it chooses scales */
} qd_encoder;

/* Fails with the cause alone. */
qd_status qd_judge(const qd_task *task, const qd_case *c, qd_encoder encoder);

#endif
