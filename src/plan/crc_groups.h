/* Checking on the way a CRC whose bytes several tasks share, as queries, keys and values share a chunk. */
#ifndef QD_CRC_GROUPS_H
#define QD_CRC_GROUPS_H

#include "plan.h"

/* Once the plan has all its tasks: sees to the CRCs of those that wait for a group. */
qd_status qd_plan_group_crcs(qd_plan *plan, uint64_t memory_bytes);

/* A task that only reads these boxes of bytes, for their CRC. The caller adds it to the plan. */
qd_status qd_make_crc_check(qd_plan *plan, const char *name, const qd_box *boxes, size_t n_boxes,
                            uint64_t n_bytes, qd_task *task);

#endif
