/* Zip files: listing members in place, and laying out stored members whose data the ranks write later. */
#ifndef QD_ZIP_H
#define QD_ZIP_H

#include "reader.h"

/* What is first read of a zip's end. It holds the whole directory of a small one. */
enum { QD_ZIP_SHORT_TAIL_BYTES = 2048 };

typedef struct {
    const char *name;
    uint64_t header_offset_bytes, compressed_bytes, size_bytes;
    uint32_t crc;
    uint16_t method, flags;
} qd_zip_member;

/* Starts as zeros. */
typedef struct {
    qd_range range;
    QD_LIST(qd_zip_member) members; /* files only, in the central directory's order */
    const qd_zip_member **sorted;
    qd_arena arena;
} qd_zip;

/* Reads the central directory alone. Offsets count from the range's start. Messages give the cause alone. */
qd_status qd_zip_open(qd_reader *reader, qd_range range, qd_zip *zip);
void qd_zip_close(qd_zip *zip);

const qd_zip_member *qd_zip_find(const qd_zip *zip, const char *name);

/* Reads the local header, and gives the member's content: a part of the zip's range, or a new deflate store.
 * *crc is for a qd_box. It lives in the model, and is NULL if the writer recorded none. */
qd_status qd_zip_content(qd_reader *reader, qd_model *model, const qd_zip *zip, const qd_zip_member *member,
                         qd_range *content, qd_crc **crc);

/* Appends a member of at most `limit_bytes`, and checks its CRC. */
qd_status qd_zip_load(qd_reader *reader, const qd_zip *zip, const qd_zip_member *member, uint64_t limit_bytes,
                      qd_text *content);

/* Checks a member's CRC, and adds it to the model as the side file `name`. */
qd_status qd_zip_keep(qd_reader *reader, qd_model *model, const qd_zip *zip, const qd_zip_member *member,
                      const char *name);

typedef qd_status (*qd_zip_visitor)(qd_reader *reader, qd_model *model, const qd_zip *zip);

/* Opens a file that is one zip for `visit`, and names the file in any message. */
qd_status qd_zip_read_file(const char *path, qd_model *model, qd_zip_visitor visit);

/* For a bid: whether the file is a zip with a member that matches one of the globs, which end with NULL. If
 * its directory is lost, the first member speaks for it. */
bool qd_zip_holds(const char *path, const void *head, size_t n_head_bytes, const char *const *globs);

/* Writing takes two passes. During lay_out, qd_zip_add and qd_zip_end compute places and write nothing.
 * During finish, when the tensors' CRCs are known, qd_zip_write writes all but the tensors. The state lives
 * in `arena`. */
typedef struct qd_zip_writer qd_zip_writer;

/* The zip starts at `offset_bytes` of the store, and its members' data on multiples of 64 bytes from there.
 */
qd_status qd_zip_start(qd_arena *arena, const qd_store *store, uint64_t offset_bytes, qd_zip_writer **writer);

/* A stored member: a copy of `head`, and then the data of a plain tensor, which this places. Either may be
 * NULL. */
qd_status qd_zip_add(qd_zip_writer *writer, const char *name, const void *head, size_t n_head_bytes,
                     qd_tensor *tensor);

/* Data that someone else writes. */
typedef struct {
    uint64_t size_bytes;
    const uint32_t *crc;   /* read by qd_zip_write */
    uint64_t offset_bytes; /* in the store; set by qd_zip_add_body */
} qd_zip_body;

/* qd_zip_add for data that is not one tensor's. */
qd_status qd_zip_add_body(qd_zip_writer *writer, const char *name, const void *head, size_t n_head_bytes,
                          qd_zip_body *body);

/* A member that qd_zip_write copies from a side file. */
qd_status qd_zip_add_file(qd_zip_writer *writer, const char *name, const qd_side_file *file);

/* The size of the whole zip. */
uint64_t qd_zip_end(qd_zip_writer *writer);

qd_status qd_zip_write(const qd_zip_writer *writer, int fd);

#endif
