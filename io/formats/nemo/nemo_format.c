/* The .nemo archive: a tar of the tree that nemo.h describes, under gzip up to NeMo 1.6. */
#include "nemo.h"

#include "arithmetic.h"
#include "file.h"
#include "tar.h"
#include "torch.h"

#include <string.h>

static bool is_gzip(const unsigned char *head, size_t n_bytes) {
    return n_bytes >= 3 && memcmp(head, "\x1F\x8B\x08", 3) == 0;
}

/* Any gzip file gets a bid, so that one which is damaged at its start, or holds no tar, is told so. */
static int bid(const qd_probe *probe) {
    return qd_is_tar(probe->head, probe->n_head_bytes) ? 32
           : is_gzip(probe->head, probe->n_head_bytes) ? 15
                                                       : 0;
}

static qd_status open_content(qd_model *model, qd_reader *reader, const char *path, qd_range *range) {
    unsigned char head[QD_PROBE_BYTES], inflated[QD_TAR_BLOCK_BYTES];
    QD_TRY(qd_add_file_range(model, path, range));
    size_t n_bytes = qd_min(sizeof head, range->size_bytes);
    QD_TRY(qd_range_read(reader, *range, 0, n_bytes, head));
    if (qd_is_tar(head, n_bytes)) return QD_OK;
    if (qd_gzip_peek(head, n_bytes, inflated, sizeof inflated) == sizeof inflated &&
        !qd_is_tar(inflated, sizeof inflated))
        return qd_fail("%s: a gzip file that holds no tar, or is damaged at its start; if it is not a .nemo, "
                       "run gunzip on it first",
                       path);
    return qd_add_gzip_range(model, reader, *range, range);
}

/* A tar that was cut between two members lists without complaint. */
static qd_status check_end(const qd_tree *tree, qd_range range) {
    static const char zeros[QD_TAR_BLOCK_BYTES];
    char block[QD_TAR_BLOCK_BYTES];
    uint64_t at = 0;
    for (size_t i = 0; i < tree->members.count; i++)
        at = qd_max(at, tree->members.items[i].range.offset_bytes + tree->members.items[i].range.size_bytes);
    for (at = qd_round_up(at, sizeof block); qd_within(at, sizeof block, range.size_bytes);
         at += sizeof block) {
        QD_TRY(qd_range_read(tree->reader, range, at, sizeof block, block));
        if (memcmp(block, zeros, sizeof block) == 0) return QD_OK;
    }
    return qd_fail("%s: truncated: the tar has no end mark; copy or download it again", tree->label);
}

static qd_status open_archive(const char *path, qd_model *model) {
    qd_reader reader = {0};
    qd_tree tree = {0};
    qd_range range;
    qd_status status = open_content(model, &reader, path, &range);
    if (status == QD_OK) status = qd_tree_open_tar(model, &reader, range, &tree);
    if (status == QD_OK) status = check_end(&tree, range);
    if (status == QD_OK) status = qd_nemo_read(&tree);
    qd_tree_close(&tree);
    qd_reader_close(&reader);
    return status;
}

static qd_status lay_out(qd_sink *sink) {
    return qd_nemo_lay_out(sink, true);
}

const qd_format qd_format_nemo = {
    .name = "nemo",
    .summary = "a NeMo archive; gzip ones are read, plain ones written",
    .suffixes = {".nemo"},
    .bid = bid,
    .open = open_archive,
    .merge_ranks = qd_nemo_merge_ranks,
    .lay_out = lay_out,
    .finish = qd_nemo_finish,
    .form_files = QD_NEMO_RANK_FORM "*" QD_TORCH_TREE_ENDING,
    .form_summary = "the rank files' objects that are not tensors",
    .holds_tied_names = true,
    .holds_side_files = true,
    .needs_crcs = true,
};
