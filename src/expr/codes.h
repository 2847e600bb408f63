/* Nodes that read other libraries' integer codes: as the parts of one of our schemes where there is one for
 * them, and otherwise as values. The builders follow expr.h, but their callers check the shapes. */
#ifndef QD_CODES_H
#define QD_CODES_H

#include "expr.h"

enum { QD_MAX_ROW_GROUPS = 1 << 14 };

/* The fields of a matrix of 32-bit words, as a matrix of `extent` fields. An I8 result wraps. */
qd_status qd_expr_fields(qd_arena *arena, const qd_array *words, qd_fields fields, qd_extent extent,
                         qd_dtype dtype, qd_array *result);

/* Codes with a scale for each group of a row's columns. */
typedef struct {
    qd_extent extent;
    qd_array codes;        /* as int4 and int8 store theirs: U8, two to a byte; or I8, less 128 */
    qd_array scales;       /* [rows, groups] */
    const qd_array *zeros; /* U8 [rows, groups]; or NULL for the middle code */
    const qd_array *g_idx; /* I32 [columns]: the group of each; or NULL for runs of `group` */
    uint64_t group;
} qd_grouped;

/* Their values, in F32. There are at most QD_MAX_ROW_GROUPS groups. */
qd_status qd_expr_grouped(qd_arena *arena, const qd_grouped *grouped, qd_array *result);

/* The scales, whose reading fails unless all `zeros` are `middle` and `g_idx` names runs of `group`. So a
 * plan can rely on a config for what only reading every tensor would tell. */
qd_status qd_expr_guarded(qd_arena *arena, const qd_grouped *grouped, uint8_t middle, qd_array *result);

/* table[code] * scale in F32, with the shape of `form`. Each `block` values in C order share a scale. The
 * table has 256 entries, or 16 for codes that lie two to a byte with the first in the high half. */
qd_status qd_expr_codebook(qd_arena *arena, const qd_array *codes, const qd_array *table,
                           const qd_array *scales, uint64_t block, qd_array form, qd_array *result);

#endif
