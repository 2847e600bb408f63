/* The two ends of a job, as the engine is handed them. It knows no format and no runtime: a job comes with a
 * function that opens and pairs its ends, which rank 0 calls, and calls again if an input is touched. */
#ifndef QD_ENDS_H
#define QD_ENDS_H

#include "plan.h"
#include "runtime.h"

/* What a conversion writes, and for whom. */
typedef struct {
    const qd_format *format;
    const qd_runtime *runtime;
    const qd_format *const *origins; /* that the source's form files may come from; ends with NULL */
} qd_destination;

/* Several checkpoints that stand for their average. With no paths there is none. */
typedef struct {
    const char *const *paths;
    size_t n_paths;
    const double *weights; /* finite, with a sum that is not 0; or NULL for equal ones */
    bool keeps_format;     /* of the first input, since the user chose none */
} qd_average;

typedef struct qd_conversion {
    /* Calls `open_source`, finds the destination, and makes the first plan. */
    qd_status (*pair)(const struct qd_conversion *conversion, uint64_t memory_bytes, qd_model *source,
                      qd_destination *destination, qd_plan *plan);
    qd_status (*open_source)(const void *context, qd_model *source);
    const void *context;
    qd_average average; /* whose first input `open_source` opens */
    qd_source_options options;
    const qd_recipe *recipe;
    const char *recipe_json;
    const char *output;
    const qd_format *format; /* NULL for the form that the source had at first */
    const char *parallel;    /* the sizes of the rank folders to write, as the user gave them; or NULL */
    uint64_t shard_bytes;
    uint64_t most_bytes; /* of the output, or 0 */
    bool force, resumes, is_dry_run;
    void (*warn)(const char *warning); /* is told the plan's on rank 0, before the work; or NULL */
} qd_conversion;

/* How a copy came to be. */
typedef struct {
    const qd_format *format;
    bool was_only_rounded; /* its codes are known to come from rounding each value by itself */
} qd_provenance;

typedef struct qd_verification {
    /* Opens both, gives them the same order and kind of tensors, and plans their comparison. */
    qd_status (*pair)(const struct qd_verification *verification, uint64_t memory_bytes, qd_model *copy,
                      qd_model *original, qd_provenance *provenance, qd_plan *plan);
    const char *copy, *original;      /* the second may be NULL */
    const qd_source_options *options; /* of the original */
    const qd_recipe *recipe;          /* any globs and renames of it stand for those that the copy records */
    qd_average average;               /* whose first input is the original */
    bool only_measures;               /* the plan has `pairs`, and no difference between them is a failure */
} qd_verification;

/* Gives each of the lowered source's tensors a scheme and a task, and corrects what the side files say of
 * those that change. `first` is as in qd_plan_conversion. */
qd_status qd_choose_schemes(const qd_conversion *conversion, uint64_t memory_bytes, const qd_model *source,
                            const qd_destination *destination, const qd_plan *first, qd_plan *plan);

/* Has the runtime configure and pack the sink's model, and the format lay it out. Notes what the format
 * cannot hold. */
qd_status qd_lay_out(const qd_destination *destination, qd_sink *sink);

#endif
