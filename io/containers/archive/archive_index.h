/* Opening a .qd archive: a tar of
 *
 *   weights.h5       its headers fill the first 4096 bytes, which HDF5 takes for its user block
 *   manifest.jsonl
 *   checksums.bin    u64s: two a slice, one a side file, then the three of qd_checksums_tail
 *   files/...
 */
#ifndef QD_ARCHIVE_INDEX_H
#define QD_ARCHIVE_INDEX_H

#include "tar.h"

#include "model.h"

#define QD_WEIGHTS_MEMBER "weights.h5"
#define QD_MANIFEST_MEMBER "manifest.jsonl"
#define QD_CHECKSUMS_MEMBER "checksums.bin"
#define QD_FILES_FOLDER "files/"

enum { QD_USER_BLOCK_BYTES = 4096 };

typedef struct {
    uint64_t manifest;
    uint64_t frame; /* of every byte of the archive outside the tensors' parts and checksums.bin */
    uint64_t self;  /* of checksums.bin up to here */
} qd_checksums_tail;

/* Whether a file that starts with these bytes is an archive, whole or not. */
bool qd_is_archive(const unsigned char *head, size_t n_bytes);

/* Reads the manifest and the checksums, and checks both. */
qd_status qd_archive_open(const char *path, qd_model *model);

/* The last of its checksums, which depends on all the others. */
uint64_t qd_archive_fingerprint(const qd_model *model);

/* Checks what no slice covers: the side files and the frame. */
qd_status qd_archive_check_frame(const qd_model *model);

qd_status qd_archive_frame_checksum(const qd_model *model, int fd, const qd_store *store, qd_member checksums,
                                    uint64_t *checksum);

uint64_t qd_archive_checksums_bytes(const qd_model *model);

#endif
