/* A tree of named byte ranges: a folder's files or a tar's members, so that one reader serves both. Names are
 * relative and have no leading "./". A `prefix` is empty or ends in a slash. */
#ifndef QD_TREE_H
#define QD_TREE_H

#include "format.h"
#include "tar.h"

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

/* Likewise for a tar whose members are listed already. */
qd_status qd_tree_open_listed(qd_model *model, qd_reader *reader, qd_range range, const qd_members *members,
                              qd_tree *tree);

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

/* Writing a tree of named members as a folder or as one plain tar, so that one sink serves both. A tar gets
 * "./" names and folder entries, and is written only in `finish`, so a dry run costs nothing. */

/* Lives in the arena of the sink's model. */
typedef struct qd_tree_writer qd_tree_writer;

/* Where a member's bytes go. Parts are given `&file->store`. */
typedef struct {
    qd_output_file *file;
    uint64_t offset_bytes;
} qd_place;

/* During lay_out. Names are relative, without "./", and are copied. */

qd_status qd_tree_writer_start(qd_sink *sink, bool is_tar, qd_tree_writer **writer);

/* A member whose size follows from what is placed in it. It starts on a page. End it before adding another.
 */
qd_status qd_tree_begin_member(qd_tree_writer *writer, const char *name, qd_place *place);
qd_status qd_tree_end_member(qd_tree_writer *writer, uint64_t size_bytes);

/* A member with a side file's content. The descriptor is copied, but what it points to must last. */
qd_status qd_tree_add_file(qd_tree_writer *writer, const char *name, const qd_side_file *content);

/* A member with a copy of these bytes. */
qd_status qd_tree_add_bytes(qd_tree_writer *writer, const char *name, const void *bytes, size_t n_bytes);

qd_status qd_tree_writer_end(qd_tree_writer *writer);

/* During finish. */

/* Calls `write` with the place's file open. */
qd_status qd_tree_write_at(qd_place place, qd_status (*write)(const void *context, int fd),
                           const void *context);

/* Writes a tar's headers and the members that were added whole. */
qd_status qd_tree_writer_finish(const qd_tree_writer *writer);

#endif
