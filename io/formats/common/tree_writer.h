/* Writing a tree of named members as a folder or as one plain tar, so that one sink serves both. A tar gets
 * "./" names and folder entries, and is written only in `finish`, so a dry run costs nothing. */
#ifndef QD_TREE_WRITER_H
#define QD_TREE_WRITER_H

#include "format.h"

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
