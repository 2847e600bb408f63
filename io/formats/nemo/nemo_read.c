/* Finding the weights in a tree, and recording where they were. */
#include "nemo.h"

#include "arithmetic.h"
#include "distributed.h"
#include "file.h"
#include "file_roles.h"
#include "stop.h"
#include "torch.h"

#include <string.h>

static qd_status read_torch_file(qd_tree *tree, qd_tree_member *member, const char *prefix, const char *form,
                                 qd_text *layout) {
    QD_TRY(qd_check_stop());
    QD_TRY(qd_tree_use(tree, member));
    QD_TRY_IN(qd_torch_read(tree->reader, tree->model, member->range, prefix, form), "%s/%s", tree->label,
              member->name);
    qd_text_format(layout, "%s\n", member->name);
    return QD_OK;
}

static qd_status read_rank_files(qd_tree *tree, const char *base, qd_text *layout) {
    qd_model *model = tree->model;
    qd_tree_span span = qd_tree_under(tree, base);
    size_t n_files = 0;
    for (const qd_tree_member *member = span.first; member != span.end; member++)
        n_files += qd_is_rank_file(member->name + strlen(base));
    if (n_files == 0) return QD_OK;
    if (n_files > QD_MAX_RANK_FILES)
        return qd_fail("%s: it passes the limit of %d rank folders; convert it in parts", tree->label,
                       QD_MAX_RANK_FILES);
    qd_rank_file previous = {0}, file;
    for (qd_tree_member *member = span.first; member != span.end; member++) {
        if (!qd_is_rank_file(member->name + strlen(base))) continue;
        QD_TRY(qd_rank_file_describe(&model->arena, member->name, &file));
        if (previous.prefix && strcmp(previous.prefix, file.prefix) == 0)
            return qd_fail("%s: both '%s' and '%s' hold that rank's weights; remove one", tree->label,
                           previous.path, file.path);
        QD_TRY(read_torch_file(tree, member, file.prefix, file.form, layout));
        previous = file;
    }
    return QD_OK;
}

static qd_status follow_tracker(qd_tree *tree, qd_tree_member *tracker, const char **base) {
    qd_iteration iteration;
    QD_TRY(qd_tree_keep(tree, tracker, tracker->name));
    QD_TRY(qd_find_iteration(tree->model, &iteration));
    *base = qd_arena_string(&tree->model->arena, iteration.name);
    QD_NEED(*base);
    qd_tree_span span = qd_tree_under(tree, *base);
    if (span.first == span.end)
        return qd_fail("%s: %s points to %s, which is missing; give the folder of an iteration instead",
                       tree->label, tracker->name, *base);
    return QD_OK;
}

static qd_status read_distributed(qd_tree *tree, const char *folder, qd_text *layout) {
    /* With Megatron's own file alone, reading says what is missing. */
    if (qd_distributed_kind_in(tree, folder) == QD_NOT_DISTRIBUTED &&
        !qd_tree_find(tree, folder, "metadata.json"))
        return QD_OK;
    qd_text_format(layout, "%s\n", folder);
    return qd_distributed_read(tree, folder);
}

static qd_status read_weights(qd_tree *tree, qd_text *layout) {
    qd_tree_member *single = qd_tree_find(tree, "", QD_NEMO_WEIGHTS);
    if (single) return read_torch_file(tree, single, "", QD_TORCH_FORM, layout);
    const char *base = "";
    qd_tree_member *tracker = qd_tree_find(tree, "", QD_MEGATRON_TRACKER);
    if (tracker) QD_TRY(follow_tracker(tree, tracker, &base));
    QD_TRY(read_rank_files(tree, base, layout));
    const char *folders[] = {tracker ? base : QD_NEMO_DISTRIBUTED, "weights/"};
    for (size_t i = 0; i < QD_COUNT(folders) && layout->length == 0; i++)
        QD_TRY(read_distributed(tree, folders[i], layout));
    QD_TRY(qd_text_status(layout));
    if (layout->length > 0) return QD_OK;
    return qd_fail("%s: no weights at its top level: no " QD_NEMO_WEIGHTS ", rank folders, model_weights/ or "
                   "weights/; %s",
                   tree->label,
                   tree->is_folder ? "give the folder that holds them"
                                   : "if this tar is not a .nemo, unpack it and give the checkpoint inside");
}

qd_status qd_nemo_read(qd_tree *tree) {
    qd_text layout = {0};
    qd_status status = read_weights(tree, &layout);
    if (status == QD_OK) status = qd_add_side_text(tree->model, QD_NEMO_LAYOUT_FILE, &layout);
    qd_text_free(&layout);
    QD_TRY(status);
    return qd_tree_keep_unused(tree);
}
