/* Making an opened source fit what it is paired with: a sink and a recipe.
 * Here the formats have their say, so that the engine need know none of them. */
#ifndef QD_PAIRING_H
#define QD_PAIRING_H

#include "format.h"
#include "plan.h"

/* *format is the one asked for, or NULL for the source's first form. It becomes the descriptor that will
 * write. */
qd_status qd_pair_with_sink(qd_model *source, const qd_recipe *recipe, bool wants_shards,
                            const qd_format **format);

/* What a plan needs to know of a sink. */
qd_holds qd_holds_of(const qd_format *format);

/* Corrects what the target's side files say of tensors that the plan changes. */
qd_status qd_revise_side_files(qd_plan *plan, const qd_format *format);

#endif
