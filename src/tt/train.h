/* The shape of a tensor train, and the arrays that store one.
 *
 * Core k is [p[k]][r[k]][q[k]][r[k + 1]], as in FBTT. A row's number splits into digits over p, and a
 * column's over q, the first digit most significant. A value is the product of the r[k] x r[k + 1] matrices
 * that its digits pick. The products of p and of q may pass the table's sizes; what lies beyond is padding.
 */
#ifndef QD_TRAIN_H
#define QD_TRAIN_H

#include "dtype.h"
#include "grid.h"
#include "status.h"

enum { QD_TT_MIN_CORES = 2, QD_TT_MAX_CORES = 4, QD_TT_MAX_RANK = 8192, QD_TT_MAX_COLS = 1 << 20 };
#define QD_TT_MAX_ROWS ((uint64_t)1 << 40)

typedef struct {
    size_t n_cores;
    uint64_t p[QD_TT_MAX_CORES], q[QD_TT_MAX_CORES];
    uint64_t r[QD_TT_MAX_CORES + 1]; /* the first and the last are 1 */
} qd_tt_shape;

typedef struct {
    qd_tt_shape shape;
    qd_extent view;
    qd_dtype core_dtype; /* F32, F16 or I8 */
    bool is_reordered;
    uint64_t n_patch_slots, n_patch_lines; /* of rows that are stored as they are: FBTT's cache */
} qd_tt_layout;

/* The parts, in their order. Those that a layout does not need are left out. */
typedef enum {
    QD_TT_CORE,                                  /* and k */
    QD_TT_SCALES = QD_TT_CORE + QD_TT_MAX_CORES, /* of I8 cores: F32 diagonals, one between each two */
    QD_TT_ORDER,        /* each row's number in the train, in qd_tt_order_bits bits, lowest bit first */
    QD_TT_PATCH_ROWS,   /* I64: each slot's row, or -1 */
    QD_TT_PATCH_LINES,  /* I32: each slot's line of values, or -1 */
    QD_TT_PATCH_VALUES, /* F32: the lines */
    QD_TT_N_ROLES
} qd_tt_role;

typedef struct {
    const char *name; /* NULL if the layout has no such part */
    size_t index;     /* among the parts that it has */
    qd_dtype dtype;
    qd_extent extent;
} qd_tt_part;

qd_tt_part qd_tt_part_of(const qd_tt_layout *layout, qd_tt_role role);
uint64_t qd_tt_stored_bytes(const qd_tt_layout *layout);

/* Saturates. */
uint64_t qd_tt_product(const uint64_t *factors, size_t n_factors);

uint64_t qd_tt_core_elements(const qd_tt_shape *shape, size_t k);
unsigned qd_tt_order_bits(const qd_tt_shape *shape);

/* Near-equal factors in rising order: exact ones if the largest is at most `max_skew` times the smallest, and
 * otherwise those that pad least. */
void qd_tt_suggest_factors(uint64_t n, size_t n_factors, uint64_t max_skew, uint64_t *factors);

/* Fills in p and q, where their first factor is 0. */
void qd_tt_suggest_shape(qd_tt_shape *shape, qd_extent view);

/* Fails, with factors that would do, unless p and q cover the view within the limits. */
qd_status qd_tt_check_factors(const qd_tt_shape *shape, qd_extent view);

/* Lowers each rank to what a decomposition can use. Returns whether none had to change. */
bool qd_tt_limit_ranks(qd_tt_shape *shape);

typedef struct {
    char text[96];
} qd_tt_list_text;

/* "200x200x250" */
qd_tt_list_text qd_tt_list(const uint64_t *values, size_t n_values);

#endif
