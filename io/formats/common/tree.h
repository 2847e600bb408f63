/* A tree of named byte ranges: a folder's files or a tar's members, so that one reader serves both. Names are
 * relative and have no leading "./". A `prefix` is empty or ends in a slash. tree_writer.h is its twin. */
#ifndef QD_TREE_H
#define QD_TREE_H

#include "reader.h"

typedef struct {
    const char *name;
    qd_range range; /* in a folder, empty until the member is used */
    bool is_used;
} qd_tree_member;

/* Starts as zeros. Names and stores live in the model. */
typedef struct {
    qd_model *model;
    qd_reader *reader;
    const char *label; /* of the folder or the tar, without a trailing slash */
    bool is_folder;
    QD_LIST(qd_tree_member) members; /* files only, sorted by name */
} qd_tree;

/* Lists the files without opening them. Links to files count; linked and hidden folders do not. */
qd_status qd_tree_open_folder(qd_model *model, qd_reader *reader, const char *path, qd_tree *tree);

/* Refuses a name that leaves the archive. Of two members with one name the later counts, as for tar itself.
 */
qd_status qd_tree_open_tar(qd_model *model, qd_reader *reader, qd_range range, qd_tree *tree);

void qd_tree_close(qd_tree *tree);

/* The member named `prefix` + `name`, or NULL. */
qd_tree_member *qd_tree_find(const qd_tree *tree, const char *prefix, const char *name);

typedef struct {
    qd_tree_member *first, *end;
} qd_tree_span;

/* The members whose names start with `prefix`, which may be any text here. */
qd_tree_span qd_tree_under(const qd_tree *tree, const char *prefix);

/* Marks the member as used, and makes its `range` valid. */
qd_status qd_tree_use(qd_tree *tree, qd_tree_member *member);

/* Uses the member, and appends its bytes unless they are more than `limit_bytes`. */
qd_status qd_tree_load(qd_tree *tree, qd_tree_member *member, uint64_t limit_bytes, qd_text *content);

/* Uses the member, and adds it to the model as the side file `name`. */
qd_status qd_tree_keep(qd_tree *tree, qd_tree_member *member, const char *name);

/* Keeps every member that is still unused, under its own name. In a folder, side_files.h has the rules. */
qd_status qd_tree_keep_unused(qd_tree *tree);

#endif
