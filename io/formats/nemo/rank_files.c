/* The names of rank folders and of their files. */
#include "nemo.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_RANK_DIGITS = 6 };

const char *const qd_rank_file_names[] = {QD_NEMO_WEIGHTS, "model_optim_rng.pt", "model_rng.pt", NULL};

static bool skip(const char **text, const char *word) {
    if (!qd_starts_with(*text, word)) return false;
    *text += strlen(word);
    return true;
}

static bool read_rank(const char **text, const char *lead, uint64_t *rank) {
    const char *digits = *text;
    size_t n_digits = skip(&digits, lead) ? strspn(digits, "0123456789") : 0;
    if (n_digits == 0 || n_digits > MAX_RANK_DIGITS) return false;
    *rank = strtoull(digits, NULL, 10);
    *text = digits + n_digits;
    return true;
}

static bool parse(const char *path, qd_rank_file *file) {
    uint64_t expert_rank;
    if (read_rank(&path, "mp_rank_", &file->tensor_rank)) {
        file->has_expert_rank =
            read_rank(&path, "_", &file->pipeline_rank) && read_rank(&path, "_", &expert_rank);
    } else if (!read_rank(&path, "tp_rank_", &file->tensor_rank) ||
               !read_rank(&path, "_pp_rank_", &file->pipeline_rank)) {
        return false;
    }
    if (!skip(&path, "/")) return false;
    file->is_megatron_lm = strcmp(path, QD_NEMO_WEIGHTS) != 0;
    return qd_matches_any(path, qd_rank_file_names);
}

bool qd_is_rank_file(const char *path) {
    return parse(path, &(qd_rank_file){0});
}

qd_status qd_rank_file_describe(qd_arena *arena, const char *path, qd_rank_file *file) {
    *file = (qd_rank_file){path};
    const char *end = strrchr(path, '/'), *folder = end;
    while (folder && folder > path && folder[-1] != '/') folder--;
    if (!folder || !parse(folder, file)) return qd_fail("'%s' is not the file of a rank", path);
    QD_NEED(file->prefix = qd_arena_format(arena, "%.*s.", (int)(end - folder), folder));
    QD_NEED(file->form = qd_arena_format(arena, QD_NEMO_RANK_FORM "%.*s", (int)(end - folder), folder));
    return QD_OK;
}
