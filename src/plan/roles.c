#include "roles.h"

#include "arithmetic.h"
#include "text.h"

#include <ctype.h>
#include <string.h>

enum { MIN_MATRIX_ELEMENTS = 4096, MAX_WORD_BYTES = 96 };

typedef enum { ANYWHERE, LAST, LAST_OR_PARENT } word_place;

/* Names are split at '.' and '/'. Only the last two words tell what a tensor is: `norm1.linear.weight` is a
 * matrix inside a norm. */
static const struct {
    const char *reason;
    word_place place;
    const char *globs[9];
} roles[] = {
    {"scale", LAST, {"*_scale", "*_scale_*", "scales", "*_scales", "*zero_point*"}},
    {"bias", LAST, {"*bias*"}},
    {"norm",
     LAST_OR_PARENT,
     {"*norm", "*norm[0-9_]*", "*normalization*", "ln", "ln[0-9_]*", "*_ln", "bn[0-9]*"}},
    {"router", LAST_OR_PARENT, {"gate", "router", "shared_expert_gate", "ffn_gate_inp*"}},
    {"buffer", LAST, {"inv_freq", "cos_cached", "sin_cached", "freqs_cis", "_extra_state"}},
};

static bool has_word(const char *name, word_place place, const char *const *globs) {
    const char *end = name + strlen(name);
    for (size_t from_end = 0; place == ANYWHERE || from_end <= (place == LAST_OR_PARENT); from_end++) {
        const char *start = end;
        while (start > name && start[-1] != '.' && start[-1] != '/') start--;
        char word[MAX_WORD_BYTES] = {0};
        for (size_t i = 0; start + i < end && i + 1 < sizeof word; i++)
            word[i] = (char)tolower((unsigned char)start[i]);
        if (qd_matches_any(word, globs)) return true;
        if (start == name) break;
        end = start - 1;
    }
    return false;
}

/* An optimizer is saved under any key, so the names of torch.optim's own tensors count too. */
bool qd_is_optimizer_state(const char *name) {
    static const char *const anywhere[] = {"*optimizer*", "optim",     "optim_*",         "*_optim",
                                           "opt_state*",  "*exp_avg*", "momentum_buffer", NULL};
    static const char *const last[] = {"square_avg", "grad_avg",  "acc_delta", "exp_inf", "sum", "ax",
                                       "prev",       "step_size", "row_var",   "col_var", NULL};
    return has_word(name, ANYWHERE, anywhere) || has_word(name, LAST, last);
}

const char *qd_reason_to_spare(const qd_tensor *tensor) {
    if (qd_dtype_is_integer(tensor->dtype)) return "integer";
    if (!qd_dtype_is_wide_float(tensor->dtype)) return "narrow or complex type";
    if (qd_is_optimizer_state(tensor->name)) return "optimizer state";
    for (size_t i = 0; i < QD_COUNT(roles); i++)
        if (has_word(tensor->name, roles[i].place, roles[i].globs)) return roles[i].reason;
    size_t n_stack_axes = qd_is_stacked(tensor->name, tensor->n_dims), n_dims = tensor->n_dims - n_stack_axes;
    if (n_dims < 2) return "not a matrix";
    return qd_shape_elements(tensor->shape + n_stack_axes, n_dims) < MIN_MATRIX_ELEMENTS ? "small" : NULL;
}

/* GPTBigCode and nanoGPT use the same names for ordinary linear layers, so the shape decides. */
bool qd_uses_conv1d(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (tensor->n_dims == 2 && qd_ends_with(tensor->name, "c_attn.weight"))
            return tensor->shape[1] == 3 * tensor->shape[0];
    }
    return false;
}

qd_matrix qd_matrix_of(const qd_tensor *tensor, bool uses_conv1d) {
    static const char *const projections[] = {"*c_attn.weight", "*q_attn.weight", "*c_proj.weight",
                                              "*c_fc.weight", NULL};
    static const char *const heads[] = {"*wte.weight", "*lm_head.weight", NULL};
    bool is_special = uses_conv1d && tensor->n_dims == 2;
    return (qd_matrix){tensor->dtype, tensor->view, is_special && qd_matches_any(tensor->name, projections),
                       is_special && qd_matches_any(tensor->name, heads)};
}
