/* Which of a candidate's tensors cost most, and the type to try for each. */
#ifndef QD_SUGGESTIONS_H
#define QD_SUGGESTIONS_H

#include "evaluation.h"

typedef struct {
    const char *name, *rule; /* the second is an option, ready for a shell */
    qd_scheme_text scheme, next;
    double divergence;
    uint64_t more_bytes;
} qd_suggestion;

typedef QD_LIST(qd_suggestion) qd_suggestions;

/* For the first candidate, the dearest first. */
qd_status qd_list_suggestions(const qd_evaluation_result *result, qd_arena *arena, qd_suggestions *list);

#endif
