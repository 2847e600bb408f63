/* Folds what only moves bytes into stored arrays. For the builders. */
#ifndef QD_SIMPLIFY_H
#define QD_SIMPLIFY_H

#include "expr.h"

/* `array` has its dtype and shape. If these set *is_folded, it is complete and needs no node. Otherwise the
 * first may have changed the input and the view for simpler ones. */
qd_status qd_simplify_view(qd_arena *arena, qd_array *input, qd_view *view, qd_array *array, bool *is_folded);
qd_status qd_simplify_concat(qd_arena *arena, const qd_expr *concat, qd_array *array, bool *is_folded);

#endif
