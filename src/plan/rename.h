/* --rename REGEX=TEXT */
#ifndef QD_RENAME_H
#define QD_RENAME_H

#include "recipe.h"

#include <regex.h>

/* Compiles the text up to its first bare '=', or all of it, and sets *end to where it stopped. The syntax is
 * what POSIX's and Python's have in common, with \d, \w, \s and \b. */
qd_status qd_compile_regex(const char *text, regex_t *regex, const char **end);

/* Applies each of the recipe's renames, in order, to every tensor. Fails if one matches nothing, or names
 * collide. */
qd_status qd_rename_tensors(const qd_recipe *recipe, qd_model *model);

/* The same before a plan is made, which then keeps these names. Globs still match the former ones. */
qd_status qd_rename_source(const qd_recipe *recipe, qd_model *source);

#endif
