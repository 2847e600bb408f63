/* The ranks that fit one tensor together: all of a job's, or one alone.
 *
 * Every call is collective. It takes the member's own status and first agrees on it, so a member that failed
 * makes the same next call as the others, and all then return the same failure. */
#ifndef QD_TEAM_H
#define QD_TEAM_H

#include "status.h"

#include <stddef.h>
#include <stdint.h>

typedef struct qd_team qd_team;

/* A team of one needs no functions. */
struct qd_team {
    uint64_t index, size;
    qd_status (*agree)(const qd_team *team, qd_status status);
    void (*sum)(const qd_team *team, double *values, uint64_t n_values);
    void (*merge)(const qd_team *team, void *bytes, uint64_t n_bytes);
    const void *context;
};

static inline qd_status qd_team_agree(const qd_team *team, qd_status status) {
    qd_status verdict = team->size > 1 ? team->agree(team, status) : status;
    return verdict == QD_OK ? status : verdict;
}

/* Gives every member the sums. */
static inline qd_status qd_team_sum(const qd_team *team, qd_status status, double *values,
                                    uint64_t n_values) {
    QD_TRY(qd_team_agree(team, status));
    if (team->size > 1) team->sum(team, values, n_values);
    return QD_OK;
}

/* Gives every member the bitwise OR. Each fills in its own pieces and leaves the rest zero. */
static inline qd_status qd_team_merge(const qd_team *team, qd_status status, void *bytes, uint64_t n_bytes) {
    QD_TRY(qd_team_agree(team, status));
    if (team->size > 1) team->merge(team, bytes, n_bytes);
    return QD_OK;
}

typedef struct {
    uint64_t first, end;
} qd_share;

/* Local. This member's run of `n_items`. */
static inline qd_share qd_team_share(const qd_team *team, uint64_t n_items) {
    uint64_t each = n_items / team->size, n_spare = n_items % team->size;
    uint64_t first = team->index * each + (team->index < n_spare ? team->index : n_spare);
    return (qd_share){first, first + each + (team->index < n_spare)};
}

#endif
