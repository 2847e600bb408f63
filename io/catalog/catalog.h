/* The one place that knows every format and every runtime. It opens sources, and pairs them with their sinks
 * for the engine. */
#ifndef QD_CATALOG_H
#define QD_CATALOG_H

#include "ends.h"
#include "packed.h"
#include "stop.h"

/* Ends all work that opens or plans. A step on the way may have put a stop in words of its own, or have taken
 * it for an answer, such as "this folder has no weights". */
static inline qd_status qd_unless_stopped(qd_status status) {
    QD_TRY(qd_check_stop());
    return status;
}

/* Both end with NULL. */
extern const qd_format *const qd_formats[];
extern const qd_runtime *const qd_runtimes[];

extern const qd_runtime qd_no_demands;

/* NULL if there is none. A suffix without its dot is a name too. */
const qd_format *qd_format_named(const char *name);
const qd_format *qd_format_for_suffix(const char *path);

/* The first runtime that loads the format, and the first that wants this conversion. If there is none, they
 * give qd_no_demands. */
const qd_runtime *qd_runtime_of(const qd_format *format);
const qd_runtime *qd_runtime_for(const qd_format *format, const qd_model *source, const qd_recipe *recipe);

/* NULL if there is none. Case does not matter. */
const qd_preset *qd_preset_named(const char *name);

/* Recognises a file or folder by its content. */
qd_status qd_format_detect(const char *path, const qd_format **format);

/* Reads a checkpoint's metadata. Free the model after a failure too. */
qd_status qd_source_open(const char *path, qd_model *model);

/* Opens a further input of the model; see qd_model_add_input. */
qd_status qd_source_open_beside(qd_model *model, const char *path, qd_model **input);

/* --merge-ranks, on a model that has just been opened. */
qd_status qd_source_merge_ranks(qd_model *model);

/* Applies the options to a model that has just been opened. */
qd_status qd_source_interpret(qd_model *model, const qd_source_options *options);

/* For whatever needs the values of a quantized checkpoint rather than its bytes. */
qd_status qd_source_unpack(qd_model *model, qd_wishes wishes);

/* Makes a Hugging Face model of one in a runtime's own dialect, if the target's consumers go by families or
 * the options ask for it. Then merges the adapters. `target` may be NULL. */
qd_status qd_source_lift(qd_model *model, const qd_format *target, const qd_source_options *options,
                         const qd_recipe *recipe);

/* Applies --rename now, if the runtime is to lower the new names into the format of this name. Otherwise the
 * plan applies it. */
qd_status qd_rename_for_lowering(qd_model *model, const qd_recipe *recipe, const qd_runtime *runtime,
                                 const char *format);

/* Opens any source as a language model for the forward pass: it has a config.json, and its known tensors are
 * the plain weights. A head that is tied may be absent. Free the model after a failure too. */
qd_status qd_open_network(const char *path, const qd_source_options *options, qd_model *model);

/* --parallel: cuts the model into rank folders, and settles the format that holds them. */
qd_status qd_source_split(qd_model *model, const qd_conversion *conversion, const qd_format **format);

/* For `verify`: does the same to the original, if the copy's rank folders are not the original's. */
qd_status qd_split_like(qd_model *copy, qd_model *original, const qd_source_options *options,
                        const qd_recipe *recipe, bool *is_split);

/* Makes an average's opened first input stand for the average. It lifts the inputs for `target`, which is
 * NULL where nothing would be lifted, and takes --like out of the options. */
qd_status qd_source_average(qd_model *model, const qd_average *average, const qd_format *target,
                            qd_source_options *options, const qd_recipe *recipe);

/* Fails unless the model is of a format with checksums. */
qd_status qd_require_archive(const qd_model *model);

/* The `pair` of a conversion, and that of a verification. */
qd_status qd_pair_with_sink(const qd_conversion *conversion, uint64_t memory_bytes, qd_model *source,
                            qd_destination *destination, qd_plan *plan);
qd_status qd_pair_with_original(const qd_verification *verification, uint64_t memory_bytes, qd_model *copy,
                                qd_model *original, qd_provenance *provenance, qd_plan *plan);

/* That of a verification that only measures: the original is the first, and the copy the second. */
qd_status qd_pair_for_difference(const qd_verification *verification, uint64_t memory_bytes, qd_model *second,
                                 qd_model *first, qd_provenance *provenance, qd_plan *plan);

#endif
