/* Indexes a gzip file, if it is one, and lists the tar. */
#include "targets.h"

#include "arithmetic.h"
#include "gzip.h"
#include "gzip_tar.h"

#include <stdio.h>
#include <string.h>

enum { PIECE_BYTES = 256, N_PIECES = 4, MAX_INFLATED_BYTES = 8 << 20 };

/* Forwards a reader goes on with its stream, and backwards it starts from access points. */
static void compare_directions(qd_reader *reader, qd_range range) {
    char forwards[N_PIECES][PIECE_BYTES], backwards[PIECE_BYTES];
    uint64_t step = range.size_bytes / N_PIECES, n_bytes = qd_min(step, PIECE_BYTES);
    for (size_t i = 0; i < N_PIECES; i++)
        fuzz_require(qd_range_read(reader, range, i * step, n_bytes, forwards[i]) == QD_OK,
                     "an indexed file can be read");
    for (size_t i = N_PIECES; i-- > 0;)
        fuzz_require(qd_range_read(reader, range, i * step, n_bytes, backwards) == QD_OK &&
                         memcmp(backwards, forwards[i], n_bytes) == 0,
                     "the bytes do not depend on the order of reading");
}

/* Otherwise nearly every change to a header would be refused for its checksum. */
static void renew_checksums(unsigned char *tar, size_t n_bytes) {
    enum { CHECKSUM_AT = 148, CHECKSUM_BYTES = 8, MAGIC_AT = 257 };
    for (size_t at = 0; at + QD_TAR_BLOCK_BYTES <= n_bytes; at += QD_TAR_BLOCK_BYTES) {
        unsigned char *block = tar + at;
        if (memcmp(block + MAGIC_AT, "ustar", strlen("ustar")) != 0) continue;
        memset(block + CHECKSUM_AT, ' ', CHECKSUM_BYTES);
        unsigned sum = 0;
        for (size_t i = 0; i < QD_TAR_BLOCK_BYTES; i++) sum += block[i];
        snprintf((char *)block + CHECKSUM_AT, CHECKSUM_BYTES, "%06o", sum);
    }
}

static qd_status read_tar(fuzz_bytes input, qd_model *model, qd_reader *reader, qd_tree *tree) {
    unsigned char *bytes = qd_arena_copy(&model->arena, input.data, input.size);
    QD_NEED(bytes);
    renew_checksums(bytes, input.size);
    qd_range range;
    QD_TRY(qd_add_memory_range(model, FUZZ_INPUT, bytes, input.size, &range));
    char head[PIECE_BYTES];
    if (qd_gzip_peek(bytes, input.size, head, sizeof head) > 0) {
        QD_TRY(qd_tree_open_gzip_tar(model, reader, range, &range, tree));
        if (range.size_bytes <= MAX_INFLATED_BYTES) compare_directions(reader, range);
    } else {
        QD_TRY(qd_tree_open_tar(model, reader, range, tree));
    }
    for (size_t i = 0; i < tree->members.count; i++) {
        const qd_tree_member *member = &tree->members.items[i];
        fuzz_require(qd_tree_find(tree, "", member->name) == member, "a member is found by its name");
        fuzz_require(qd_within(member->range.offset_bytes, member->range.size_bytes, range.size_bytes),
                     "a member lies in its tar");
    }
    return qd_tree_keep_unused(tree);
}

void fuzz_tar(fuzz_bytes input) {
    qd_model model = {0};
    qd_reader reader = {0};
    qd_tree tree = {0};
    read_tar(input, &model, &reader, &tree);
    qd_tree_close(&tree);
    qd_reader_close(&reader);
    qd_model_free(&model);
}
