/* How one tensor's values travel through a rank.
 *
 * A slice is what ranks share and what has a checksum. A tile is what is computed while in cache. Neither
 * depends on the ranks or on --memory, so the output does not either. A batch is the run of tiles that one
 * read or write moves, and is as large as --memory allows. */
#ifndef QD_ROUTE_H
#define QD_ROUTE_H

#include "repack.h"
#include "stored.h"
#include "whole.h"

typedef enum {
    QD_CHECK,   /* read the source and check its checksums; there is no target */
    QD_SURVEY,  /* find the source's largest magnitude; there is no target */
    QD_COPY,    /* move the source's parts to the target as they are */
    QD_RECODE,  /* decode the source and encode the target */
    QD_COMPARE, /* check the source, and measure its error against the target, which is only read */
    QD_FIT,     /* make a whole scheme's parts from all of the source, and measure them slice by slice */
} qd_action;

enum { QD_MAX_RUN_SLICES = 64 }; /* that one rank is dealt at once */

#define QD_AWAITS_GROUP UINT32_MAX

/* What a trial or a fit found out about a whole tensor. */
typedef struct {
    qd_spec scheme; /* that was fitted; `none` if a search found nothing */
    double rel_error, mean_row_error;
} qd_finding;

typedef enum { QD_ANY_INFINITY, QD_NEGATIVE_INFINITY, QD_NO_INFINITY } qd_infinities;

typedef struct {
    qd_action action;
    uint32_t crc_group; /* 0, or 1 + the first task with which it checks CRCs: crc_groups.h */
    uint32_t group_crc; /* its part of what the group's shares must give */
    uint32_t peak_set;  /* 0, or a number for the tasks that all take the largest of their peaks */
    const qd_tensor *source;
    qd_tensor *target;
    qd_finding *finding;         /* of a fit or a trial, on rank 0 */
    uint64_t least_run_elements; /* that are worth dealing to one rank */
    double max_error;            /* of a trial; infinite if it only searches */
    float peak;
    bool checks_crcs : 1;         /* of the boxes of the source's first part */
    bool shares_crcs : 1;         /* of that part's pools, which the whole pass checks */
    bool makes_crc : 1;           /* of the target's one part */
    bool is_shared : 1;           /* a fit that all ranks do together */
    bool is_trial : 1;            /* nothing is written */
    bool judges : 1;              /* a comparison without checksums: see judgement.h */
    bool finds_gap : 1;           /* a comparison in which any difference counts: see gaps.h */
    bool needs_peak : 1;          /* from a survey */
    bool refuses_nan : 1;         /* even where the scheme could hold it */
    bool may_be_spared : 1;       /* from that refusal, by a rule */
    qd_infinities infinities : 2; /* that such a task lets pass */
} qd_task;

typedef struct {
    qd_codec from, to;
    const qd_repack *repack; /* that stands in for decoding and encoding, or NULL */
    qd_extent view, slice, tile, batch;
    bool checks_source;     /* the slices are the source's own, so its checksums apply on the way */
    bool decodes_to_target; /* decoding one side gives the other's raw bytes */
    uint64_t from_values_bytes, to_values_bytes; /* for a tile decoded to F32, where one is needed */
    uint64_t importance_bytes;                   /* for a tile's columns, likewise */
    uint64_t compensation_bytes;                 /* likewise, and the tile is then many whole rows */
    uint64_t judging_bytes;                      /* for the parts of a tile that is encoded again, likewise */
    uint64_t buffer_bytes;                       /* for those and a batch; see also qd_loaded_bytes */
} qd_route;

enum {
    /* Larger batches gain nothing: what was read leaves the cache before it is encoded. */
    QD_PREFERRED_BATCH_BYTES = 5 << 18,
};

/* If not even one tile fits in `memory_bytes`, the batch is one tile and buffer_bytes says what it needs. */
qd_status qd_route_open(qd_route *route, const qd_task *task, uint64_t memory_bytes);

/* Whether its errors pass from column to column on that way. */
bool qd_compensates(const qd_tensor *source, const qd_codec *from, const qd_codec *to);

/* The slice for a tensor that is made from `source` and encoded by `to`. */
qd_extent qd_choose_slice(const qd_tensor *source, const qd_codec *from, const qd_codec *to);

/* Drops the tensor's checksums, and cuts it into slices that suit its own scheme. */
qd_status qd_choose_own_slice(qd_tensor *tensor);

/* The tensor whose slices the task is counted in. */
const qd_tensor *qd_task_grid(const qd_task *task);

/* Whether the source has checksums for the very slices that the task is counted in. */
bool qd_task_keeps_slices(const qd_task *task);

/* The most that a part needs for any region of this extent, in aligned bytes. */
uint64_t qd_part_room(const qd_part_layout *part, qd_extent extent);

#endif
