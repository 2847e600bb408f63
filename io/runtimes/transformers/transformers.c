/* transformers takes whatever it finds in a folder for a whole model, and starts the weights that it misses
 * at random. So a checkpoint is refused if it holds only one rank's share, which its tensors, pickled
 * objects, config or path may tell, or if its names are a wrapper's. */
#include "transformers.h"

#include "arithmetic.h"
#include "file.h"
#include "hf_folder.h"
#include "model_config.h"
#include "ranks.h"
#include "torch.h"
#include "wrappers.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ZERO_WAY_OUT "join the ranks' files with DeepSpeed's zero_to_fp32.py, and convert what it writes"
#define RANKS_WAY_OUT "give the folder or .nemo of all ranks, with --merge-ranks"

static const char *const parallel_sizes[] = {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                                             "expert_model_parallel_size", "model_parallel_size"};

static qd_status check_tensors(const qd_model *model) {
    static const char *const flat[] = {"*_flat_param", "flat_param_[0-9]*", "*.flat_param_[0-9]*", NULL};
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (qd_is_zero_placeholder(t))
            return qd_fail("tensor '%s': it is an empty placeholder, as ZeRO-3 leaves for a weight that is "
                           "spread over the ranks; " ZERO_WAY_OUT,
                           t->name);
        if (qd_matches_any(t->name, flat))
            return qd_fail("tensor '%s': it is one rank's flat share of FSDP's parameters; save a full or a "
                           "distributed state dict, and convert that",
                           t->name);
    }
    return QD_OK;
}

static qd_status check_size(const char *key, uint64_t n_ranks) {
    if (n_ranks <= 1) return QD_OK;
    return qd_fail("it holds one rank's share of the model, since its %s is %" PRIu64 "; " RANKS_WAY_OUT, key,
                   n_ranks);
}

static uint64_t count_in(const qd_py *dict, const char *key) {
    uint64_t count;
    return qd_py_count(qd_py_get(dict, key), &count) ? count : 0;
}

static qd_status check_objects(const qd_py *root) {
    if (qd_py_get(qd_py_get(root, "optimizer_state_dict"), "partition_count"))
        return qd_fail("it holds one rank's share of ZeRO's optimizer state; " ZERO_WAY_OUT);
    if (count_in(root, "mp_world_size") > 1)
        return qd_fail("it holds one rank's share of the model, since its mp_world_size is above 1; join the "
                       "ranks with DeepSpeed's ds_to_universal.py, or with the trainer's own tool");
    const qd_py *arguments = qd_py_state(qd_py_get(root, "args"));
    for (size_t i = 0; i < QD_COUNT(parallel_sizes); i++)
        QD_TRY(check_size(parallel_sizes[i], count_in(arguments, parallel_sizes[i])));
    return QD_OK;
}

static qd_status check_pickle(qd_model *model, const char *form) {
    qd_arena arena = {0};
    qd_py *root;
    qd_status status = qd_rank_pickle(model, &(qd_rank_file){.path = form, .form = form}, &arena, &root);
    if (status == QD_OK) status = check_objects(root);
    qd_arena_free(&arena);
    return status;
}

static qd_status check_nemo_config(const qd_model *model) {
    const qd_side_file *yaml = qd_model_find_file(model, QD_NEMO_CONFIG);
    qd_model_config config = {0};
    qd_status status = yaml ? qd_config_read_yaml(&config, yaml) : QD_OK;
    for (size_t i = 0; status == QD_OK && i < QD_COUNT(parallel_sizes); i++)
        status = check_size(parallel_sizes[i], qd_config_count(&config, "", parallel_sizes[i]));
    qd_config_free(&config);
    return status;
}

/* Each rank's file leaves one pickle as a form file, until the ranks are merged. */
static qd_status check_rank_folders(qd_model *model, bool is_archive) {
    const char *first = NULL;
    for (size_t i = 0; i < model->files.count; i++) {
        const char *name = model->files.items[i].name;
        if (!qd_starts_with(name, QD_NEMO_RANK_FORM) || !qd_ends_with(name, ".pkl")) continue;
        if (first)
            return qd_fail("its rank folders each hold a share of the model; add --merge-ranks%s",
                           is_archive ? " to a conversion of the restored archive" : "");
        first = name;
    }
    if (!first) return QD_OK;
    size_t length = strlen(QD_NEMO_RANK_FORM) + strcspn(first + strlen(QD_NEMO_RANK_FORM), ".");
    const char *form = qd_arena_copy(&model->arena, first, length);
    QD_NEED(form);
    QD_TRY(check_pickle(model, form));
    return check_nemo_config(model);
}

/* A bare state dict says nothing of its ranks, but its name, or its folder's, has a rank's number. */
static qd_status check_path(const char *path) {
    static const char *const marks[] = {"mp_rank_", "tp_rank_", "_pp_rank_", "consolidated."};
    const char *start = path + strlen(path);
    for (int n_slashes = 0; start > path && (n_slashes += start[-1] == '/') < 2;) start--;
    for (size_t i = 0; i < QD_COUNT(marks); i++) {
        const char *mark = strstr(start, marks[i]), *digits = mark ? mark + strlen(marks[i]) : "";
        size_t n_digits = strspn(digits, "0123456789");
        /* DeepSpeed's zero_pp_rank counts data-parallel ranks. */
        if (n_digits < 2 || strstr(start, "zero_pp_rank_")) continue;
        char other[PATH_MAX];
        snprintf(other, sizeof other, "%s", path);
        memset(other + (digits - path), '0', n_digits);
        if (strcmp(other, path) == 0) other[digits - path + n_digits - 1] = '1';
        if (qd_is_found(access(other, F_OK), other))
            return qd_fail("it holds one rank's share of the model, and %s another; %s", other,
                           marks[i][0] == 'c' ? "give the folder that holds them all" : RANKS_WAY_OUT);
    }
    return QD_OK;
}

/* `model` is what would be written. */
static qd_status refuse_partial(qd_model *model, const qd_model *source) {
    QD_TRY(check_tensors(model));
    QD_TRY(check_rank_folders(model, source->format_version > 0));
    QD_TRY(check_pickle(model, QD_TORCH_FORM));
    return source->path && strcmp(source->format, "pt") == 0 ? check_path(source->path) : QD_OK;
}

qd_status qd_check_loadable(const qd_sink *sink) {
    if (sink->restores_form) return QD_OK;
    const qd_model *source = qd_output_input(sink->output);
    QD_TRY_IN(refuse_partial(sink->model, source), "%s", source->path);
    QD_TRY_IN(qd_refuse_wrappers_in_folder(sink->model), "%s", source->path);
    return QD_OK;
}

static bool applies_adapter(const qd_recipe *recipe) {
    (void)recipe;
    return true;
}

const qd_runtime qd_runtime_transformers = {
    .format = &qd_format_hf,
    .takes_families = true,
    .applies_adapter = applies_adapter,
    .configure = qd_check_loadable,
};

const qd_runtime qd_runtime_transformers_bin = {
    .format = &qd_format_hf_bin,
    .takes_families = true,
    .applies_adapter = applies_adapter,
    .configure = qd_check_loadable,
};
