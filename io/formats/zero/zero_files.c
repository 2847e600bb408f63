/* The names of the files in a step's folder. */
#include "zero.h"

#include "arithmetic.h"
#include "file.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BF16_PREFIX "bf16_"

static bool skip(const char **text, const char *prefix) {
    if (!qd_starts_with(*text, prefix)) return false;
    *text += strlen(prefix);
    return true;
}

static bool take_number(const char **text, const char *prefix, uint64_t *number) {
    if (!qd_starts_with(*text, prefix) || !isdigit((unsigned char)(*text)[strlen(prefix)])) return false;
    char *end;
    *number = strtoull(*text + strlen(prefix), &end, 10);
    *text = end;
    return true;
}

static void count_rank(qd_zero_ranks *ranks, uint64_t rank) {
    ranks->n_files++;
    ranks->last_rank = qd_max(ranks->last_rank, rank);
}

/* The first by name, so that messages do not depend on the folder's order. */
static void remember(char example[256], const char *name) {
    if (!example[0] || strcmp(name, example) < 0) snprintf(example, 256, "%s", name);
}

static bool list_file(qd_zero_listing *listing, const char *name) {
    static const char *const experts[] = {"*expert_[0-9]*_model_states.pt", "expp_rank_*_optim_states.pt",
                                          NULL};
    static const char *const layers[] = {"layer_[0-9]*model_states.pt", NULL};
    if (qd_matches_any(name, experts) || qd_matches_any(name, layers)) {
        remember(qd_matches_any(name, experts) ? listing->expert_file : listing->layer_file, name);
        return true;
    }
    const char *rest = name;
    uint64_t rank, model_rank;
    bool is_bf16 = skip(&rest, BF16_PREFIX), has_rank = take_number(&rest, "zero_pp_rank_", &rank);
    if (!take_number(&rest, has_rank ? "_mp_rank_" : "mp_rank_", &model_rank)) return false;
    bool is_optimizer = has_rank && strcmp(rest, "_optim_states.pt") == 0;
    if (!is_optimizer && (is_bf16 || strcmp(rest, "_model_states.pt") != 0)) return false;
    listing->last_model_rank = qd_max(listing->last_model_rank, model_rank);
    if (model_rank > 0)
        remember(listing->model_rank_file, name);
    else if (has_rank)
        count_rank(is_optimizer ? &listing->optimizers[is_bf16] : &listing->states, rank);
    else
        listing->has_whole_state = true;
    return true;
}

bool qd_zero_list(const char *folder, qd_zero_listing *listing) {
    *listing = (qd_zero_listing){0};
    struct stat info;
    DIR *entries =
        qd_is_found(stat(folder, &info), folder) && S_ISDIR(info.st_mode) ? qd_open_folder(folder) : NULL;
    if (!entries) return false;
    bool has_any = false;
    for (const struct dirent *entry; (entry = qd_next_entry(entries, folder));) {
        has_any |= list_file(listing, entry->d_name);
        listing->is_universal |= strcmp(entry->d_name, "zero") == 0;
    }
    closedir(entries);
    listing->is_universal &= listing->optimizers[0].n_files + listing->optimizers[1].n_files == 0;
    return has_any;
}

qd_status qd_zero_open_file(qd_zero *zero, const char *path, const char *why, qd_torch_container *container) {
    QD_NEED(path);
    mode_t mode;
    QD_TRY(qd_examine(path, &mode));
    if (!mode) return qd_fail("%s: this file is missing, %s", path, why);
    qd_range range;
    QD_TRY(qd_add_file_range(zero->model, path, &range));
    QD_TRY_IN(qd_torch_container_open(&zero->reader, zero->model, range, container), "%s", path);
    return QD_OK;
}

const char *qd_zero_state_path(const qd_zero *zero, uint64_t rank) {
    qd_arena *arena = &zero->model->arena;
    if (!zero->is_stage_3) return qd_arena_format(arena, "%s/mp_rank_00_model_states.pt", zero->folder);
    return qd_arena_format(arena, "%s/zero_pp_rank_%" PRIu64 "_mp_rank_00_model_states.pt", zero->folder,
                           rank);
}

const char *qd_zero_optimizer_path(const qd_zero *zero, uint64_t rank) {
    return qd_arena_format(&zero->model->arena, "%s/%szero_pp_rank_%" PRIu64 "_mp_rank_00_optim_states.pt",
                           zero->folder, zero->listing.optimizers[1].n_files ? BF16_PREFIX : "", rank);
}
