/* Makes blocks of rows tighter, by exchanging rows between blocks.
 *
 * Moving each row to the nearest mean achieves little in small blocks, because a row pulls its own block's
 * mean towards itself. An exchange is therefore judged with the means that it would lead to. */
#ifndef QD_TIGHTEN_H
#define QD_TIGHTEN_H

#include "table.h"

/* The most that qd_tighten allocates. */
uint64_t qd_tighten_bytes(qd_extent rows);

/* `items` are normalized rows of `table`, in blocks of `block_rows`, which is at least 2. It lowers the sum
 * of their squared distances from their blocks' means. */
qd_status qd_tighten(const qd_table *table, uint32_t *items, uint64_t n_blocks, uint64_t block_rows);

#endif
