/* How the engine tells rank 0's caller how far it is. */
#ifndef QD_STAGE_H
#define QD_STAGE_H

#include <stdbool.h>
#include <stdint.h>

/* Called with the share of a pass that is done, first with 0 and after success with 1. */
typedef struct {
    void (*update)(void *context, double share, uint64_t total_bytes);
    void *context;
    void (*announce)(void *context, const char *activity); /* before each pass; NULL for the main one */
} qd_progress;

/* A stretch of a longer piece of work. */
typedef struct {
    qd_progress whole;
    double first, length;
    uint64_t total_bytes;
} qd_stage;

static inline void qd_stage_update(void *context, double share, uint64_t total_bytes) {
    const qd_stage *stage = context;
    (void)total_bytes;
    stage->whole.update(stage->whole.context, stage->first + share * stage->length, stage->total_bytes);
}

static inline qd_progress qd_stage_progress(qd_stage *stage) {
    return (qd_progress){.update = qd_stage_update, .context = stage};
}

#endif
