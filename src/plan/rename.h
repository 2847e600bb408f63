/* --rename REGEX=TEXT */
#ifndef QD_RENAME_H
#define QD_RENAME_H

#include "recipe.h"

/* Applies each of the recipe's renames, in order, to every tensor. Fails if one matches nothing, or names
 * collide. */
qd_status qd_rename_tensors(const qd_recipe *recipe, qd_model *model);

/* The same before a plan is made, which then keeps these names. Globs still match the former ones. */
qd_status qd_rename_source(const qd_recipe *recipe, qd_model *source);

#endif
