/* A folder with FBTT's state dict and its constructors' arguments, as a format. */
#include "fbtt.h"

#include "side_files.h"
#include "torch.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *const qd_fbtt_core_keys[] = {"tt_cores.0", "tt_cores.1", "tt_cores.2", "tt_cores.3"};
const char *const qd_fbtt_optimizer_keys[] = {
    "optimizer_state.optimizer_state0", "optimizer_state.optimizer_state1",
    "optimizer_state.optimizer_state2", "optimizer_state.optimizer_state3"};

size_t qd_fbtt_module_length(const char *name, const char *key) {
    if (!qd_ends_with(name, key)) return SIZE_MAX;
    size_t length = strlen(name) - strlen(key);
    if (length == 0) return 0;
    return length > 1 && name[length - 1] == '.' ? length - 1 : SIZE_MAX;
}

bool qd_fbtt_is_own_file(const char *name) {
    return strcmp(name, QD_FBTT_WEIGHTS_FILE) == 0 || strcmp(name, QD_FBTT_ARGUMENTS_FILE) == 0;
}

static bool has_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && access(path, F_OK) == 0;
}

/* With the arguments alone it bids low, so as to say what is missing. */
static int bid(const qd_probe *probe) {
    if (!probe->is_folder || !has_file(probe->path, QD_FBTT_ARGUMENTS_FILE)) return 0;
    return has_file(probe->path, QD_FBTT_WEIGHTS_FILE) ? 128 : 1;
}

static qd_status read_folder(const char *folder, qd_model *model, qd_fbtt_size_list *list) {
    const char *weights = qd_arena_format(&model->arena, "%s/" QD_FBTT_WEIGHTS_FILE, folder);
    const char *arguments = qd_arena_format(&model->arena, "%s/" QD_FBTT_ARGUMENTS_FILE, folder);
    QD_NEED(weights && arguments);
    QD_TRY(qd_fbtt_read_arguments(model, arguments, list));
    QD_TRY(qd_torch_read_file(model, weights, QD_TORCH_FORM));
    QD_TRY_IN(qd_fbtt_join_keys(model, list), "%s", folder);
    return qd_add_folder_side_files(model, folder);
}

static qd_status open_folder(const char *folder, qd_model *model) {
    qd_fbtt_size_list list = {0};
    qd_status status = read_folder(folder, model, &list);
    free(list.items);
    return status;
}

static qd_entry_role classify_entry(const char *name, const char *main_name) {
    (void)main_name;
    return qd_fbtt_is_own_file(name) ? QD_ENTRY_WEIGHTS : QD_ENTRY_FOREIGN;
}

const qd_format qd_format_fbtt = {
    .name = QD_FBTT_FORMAT,
    .summary = "a folder for FBTT-Embedding: a state dict and its arguments",
    .bid = bid,
    .open = open_folder,
    .lay_out = qd_fbtt_lay_out,
    .finish = qd_fbtt_finish,
    .classify_entry = classify_entry,
    .holds_side_files = true,
    .holds_schemes = QD_TRAIN_SCHEMES,
    .needs_crcs = true,
};
