/* A guess at what a tensor is, from the habits of PyTorch, Keras, Flax, Megatron, Marian and GGUF.
 *
 * A name is a path of words. It goes by:
 *
 *   the last word      for the parameter: weight, bias, scale or buffer; and for the values that it may hold
 *   the last two       for the role. Earlier words do not count: `norm1.linear.weight` is a matrix in a norm
 *   any word           for optimizer state, which is saved under any key
 *   the first number   for the layer, and the one after `experts` for the expert
 *   words after it     for the submodule of the layer, such as a router of several matrices
 *   the earlier words  for the network: a tower, an encoder, or the language model itself
 *
 * For the first three, case does not matter and '/' parts words as '.' does. The others are also written into
 * configs as expressions over PyTorch's names, so they take the name as it is.
 *
 * Rank 0 guesses for every tensor while the others wait, so words are compared without fnmatch. */
#include "guess.h"

#include "arithmetic.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define EXPERTS ".experts."

enum { MAX_DIGITS = 9 };

const char *const qd_submodule_words[QD_N_SUBMODULES] = {
    [QD_IN_ROUTER] = "gate|router|shared_expert_gate",
    [QD_IN_EMBEDDING] = "*embed*|*embd*|*_emb|relative_attention_bias|codebook",
    [QD_IN_HEAD] = "eh_proj|shared_head",
    [QD_IN_INDEXER] = "indexer",
};

bool qd_is_listed_word(const char *word, size_t length, const char *list) {
    for (const char *entry = list; *entry; entry += *entry == '|') {
        const char *end = strchrnul(entry, '|');
        bool is_open_before = *entry == '*', is_open_after = end[-1] == '*';
        const char *core = entry + is_open_before;
        size_t n = (size_t)(end - core) - is_open_after;
        entry = end;
        if (n > length || (n < length && !is_open_before && !is_open_after)) continue;
        const char *last = is_open_before ? word + length - n : word;
        for (const char *at = is_open_after ? word : last; at <= last; at++)
            if (*at == *core && memcmp(at, core, n) == 0) return true;
    }
    return false;
}

bool qd_has_listed_word(const char *text, size_t length, const char *list) {
    for (size_t start = 0; start < length;) {
        const char *dot = memchr(text + start, '.', length - start);
        size_t end = dot ? (size_t)(dot - text) : length;
        if (qd_is_listed_word(text + start, end - start, list)) return true;
        start = end + 1;
    }
    return false;
}

/* As in `h.3.mlp`, `dense_3/kernel`, `encoder_l3_ffn` and `exps[3]`. After the layer's, a number like that of
 * `ln_1` tells modules apart. */
qd_name_number qd_next_number(const char *name, const char *after) {
    for (const char *start = after ? after : name; (start = strpbrk(start, DIGITS));) {
        const char *end = start + strspn(start, DIGITS);
        bool starts_word = start == name || strchr(after ? "./[" : "./[_", start[-1]) ||
                           (!after && start - name >= 2 && qd_starts_with(start - 2, "_l"));
        bool is_between_dots = start > name && start[-1] == '.' && *end == '.';
        bool is_huge = end - start > MAX_DIGITS;
        if (is_between_dots || (starts_word && !is_huge && strchr("./]_", *end)))
            return (qd_name_number){.start = start,
                                    .end = end,
                                    .value = is_huge ? QD_HUGE_NUMBER : (uint32_t)strtoul(start, NULL, 10),
                                    .is_between_dots = is_between_dots};
        start = end;
    }
    return (qd_name_number){0};
}

qd_name_number qd_list_index(const char *name) {
    qd_name_number number = qd_next_number(name, NULL);
    while (number.start && !number.is_between_dots) number = qd_next_number(name, number.end);
    return number;
}

qd_name_number qd_expert_number(const char *name) {
    const char *experts = strstr(name, EXPERTS);
    qd_name_number number = experts ? qd_next_number(name, experts) : (qd_name_number){0};
    return number.is_between_dots && number.start == experts + strlen(EXPERTS) ? number : (qd_name_number){0};
}

void qd_add_kind(qd_text *out, const char *name) {
    const char *rest = name;
    for (qd_name_number n = qd_next_number(name, NULL); n.start; n = qd_next_number(name, n.end)) {
        qd_text_append(out, rest, (size_t)(n.start - rest));
        qd_text_add(out, "*");
        rest = n.end;
    }
    qd_text_add(out, rest);
}

/* The words of a name in lower case. */
typedef struct {
    char text[QD_MAX_NAME_BYTES + 1]; /* with dots between them */
    size_t length;
    const char *parent, *last; /* without a parent, both are the last */
} folded_name;

/* A name that qdist made may pass the limit by a little, and then loses its start. */
static void fold(const char *name, folded_name *folded) {
    size_t length = strlen(name);
    folded->length = qd_min(length, QD_MAX_NAME_BYTES);
    folded->parent = folded->last = folded->text;
    memcpy(folded->text, name + length - folded->length, folded->length + 1);
    for (size_t i = 0; i < folded->length; i++) {
        folded->text[i] = (char)(folded->text[i] == '/' ? '.' : tolower((unsigned char)folded->text[i]));
        if (folded->text[i] != '.') continue;
        folded->parent = folded->last;
        folded->last = folded->text + i + 1;
    }
}

/* Whether `word`, or one after it, is in the list. */
static bool has_word_from(const char *word, const char *list) {
    return qd_has_listed_word(word, strlen(word), list);
}

static qd_parameter guess_parameter(const char *last) {
    if (strcmp(last, "weight") == 0 || strcmp(last, "kernel") == 0) return QD_PARAMETER_WEIGHT;
    if (has_word_from(last, "*_scale|*_scale_*|scales|*_scales|*zero_point*")) return QD_PARAMETER_SCALE;
    if (strstr(last, "bias")) return QD_PARAMETER_BIAS;
    bool is_buffer = has_word_from(last, "inv_freq|cos_cached|sin_cached|freqs_cis|_extra_state");
    return is_buffer ? QD_PARAMETER_BUFFER : QD_PARAMETER_OTHER;
}

static bool starts_with_numbered_norm(const char *word) {
    return (qd_starts_with(word, "ln") || qd_starts_with(word, "bn")) && isdigit((unsigned char)word[2]);
}

static bool names_a_norm(const folded_name *name) {
    for (const char *at = name->parent; (at = strstr(at, "norm"));) {
        at += strlen("norm");
        if (strchr("._" DIGITS, *at) || qd_starts_with(at, "alization")) return true;
    }
    return has_word_from(name->parent, "ln|ln_*|*_ln") || starts_with_numbered_norm(name->parent) ||
           starts_with_numbered_norm(name->last);
}

static qd_role guess_role(const folded_name *name) {
    if (names_a_norm(name)) return QD_ROLE_SOME_NORM;
    if (has_word_from(name->parent, "gate|router|shared_expert_gate|ffn_gate_inp*")) return QD_ROLE_ROUTER;
    if (strstr(name->parent, "lm_head.")) return QD_ROLE_HEAD;
    return strstr(name->parent, "wte.") ? QD_ROLE_EMBEDDING : QD_ROLE_UNKNOWN;
}

/* The last words are those of torch.optim's own tensors. */
static bool is_optimizer_state(const folded_name *name) {
    bool may_have_word =
        strstr(name->text, "opt") || strstr(name->text, "exp_avg") || strstr(name->text, "momentum");
    return (may_have_word &&
            has_word_from(name->text,
                          "*optimizer*|optim|optim_*|*_optim|opt_state*|*exp_avg*|momentum_buffer")) ||
           has_word_from(name->last,
                         "square_avg|grad_avg|acc_delta|exp_inf|sum|ax|prev|step_size|row_var|col_var");
}

static bool matches_in_any_case(const char *name, const char *const *globs) {
    while (*globs && fnmatch(*globs, name, FNM_CASEFOLD) != 0) globs++;
    return *globs != NULL;
}

static qd_value_kind guess_values(const char *name, const folded_name *folded) {
    static const char *const inner_biases[] = {"*norm*bias",     "*ln[._0-9]*bias", "*proj.bias",
                                               "*.fc[0-9].bias", "*dense.bias",     NULL};
    const char *text = folded->text;
    if (has_word_from(folded->last, "*weight|*kernel|*gamma|*scale")) return QD_VALUES_FACTORS;
    if (strstr(text, "mask") || strstr(text, "min_val") || strstr(text, "max_val") ||
        has_word_from(folded->last, folded->last > text ? "min|max|*_min|*_max" : "*_min|*_max"))
        return QD_VALUES_MASK_OR_BOUND;
    bool may_be_scores = strstr(text, "bias") || strstr(text, "logit") || qd_ends_with(text, "transitions");
    return may_be_scores && !matches_in_any_case(name, inner_biases) ? QD_VALUES_SCORES : QD_VALUES_UNKNOWN;
}

/* `tail` is what follows a number between dots. */
static qd_submodule guess_submodule(const char *tail) {
    for (qd_submodule s = QD_IN_ROUTER; s < QD_N_SUBMODULES; s++)
        if (has_word_from(tail, qd_submodule_words[s])) return s;
    return QD_IN_NO_SUBMODULE;
}

static void guess_place(const char *name, qd_identity *identity) {
    qd_name_number number = qd_next_number(name, NULL);
    identity->has_layer = number.start && number.value != QD_HUGE_NUMBER;
    identity->layer = identity->has_layer ? number.value : 0;
    number = qd_list_index(name);
    if (number.start) identity->submodule = guess_submodule(number.end + 1);

    identity->is_in_shared_expert = strstr(name, ".shared_experts.") != NULL;
    identity->is_in_experts = strstr(name, EXPERTS) != NULL;
    number = qd_expert_number(name);
    identity->has_expert = number.start && number.value != QD_HUGE_NUMBER;
    identity->expert = identity->has_expert ? number.value : 0;
}

/* The module's own word does not count, so a matrix called `projector` is no network. */
static void guess_network(const char *name, qd_identity *identity) {
    size_t length = strlen(name) - (qd_ends_with(name, ".weight") ? strlen(".weight") : 0);
    const char *dot = memrchr(name, '.', length);
    size_t n_parents = dot ? (size_t)(dot - name) : 0;
    identity->is_in_side_network = qd_has_listed_word(name, n_parents, QD_SIDE_NETWORK_WORDS);
    identity->is_in_encoder = strstr(name, "encoder") &&
                              qd_has_listed_word(name, n_parents, QD_ENCODER_WORDS) &&
                              !qd_has_listed_word(name, n_parents, QD_DECODER_WORDS);
    identity->is_in_prediction_layer = strstr(name, "mtp.") != NULL;
}

/* These tensors may be left out, so their names must be exact. */
static void guess_dispensable(const char *name, size_t n_dims, qd_identity *identity) {
    const char *dot = strrchr(name, '.');
    identity->is_static_scale =
        dot && has_word_from(dot + 1, "input_scale|input_zero_point|k_scale|v_scale|kv_scale|"
                                      "activation_scale|input_global_scale");
    bool is_causal_mask = qd_ends_with(name, ".masked_bias") || (n_dims == 4 && qd_ends_with(name, ".bias"));
    identity->is_recomputed = is_causal_mask || strstr(name, "rotary_emb.") ||
                              has_word_from(dot ? dot + 1 : name, "*inv_freq|*position_ids");
}

qd_identity qd_guess_identity(const char *name, size_t n_dims) {
    folded_name folded;
    fold(name, &folded);
    qd_identity identity = {.role = guess_role(&folded),
                            .parameter = guess_parameter(folded.last),
                            .values = guess_values(name, &folded),
                            .is_optimizer_state = is_optimizer_state(&folded),
                            .stacks_layers = qd_is_stacked(name, n_dims)};
    guess_place(name, &identity);
    guess_network(name, &identity);
    guess_dispensable(name, n_dims, &identity);
    identity.stacks_experts = n_dims == 3 && (identity.is_in_experts || strstr(name, "moe."));
    return identity;
}

/* GPTBigCode and nanoGPT use the same names for ordinary linear layers, so the shape decides. */
static bool uses_conv1d(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (tensor->n_dims == 2 && qd_ends_with(tensor->name, "c_attn.weight"))
            return tensor->shape[1] == 3 * tensor->shape[0];
    }
    return false;
}

void qd_guess_conv1d(qd_model *model) {
    static const char *const projections[] = {"*c_attn.weight", "*q_attn.weight", "*c_proj.weight",
                                              "*c_fc.weight", NULL};
    if (!uses_conv1d(model)) return;
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        qd_identity *identity = &tensor->identity;
        if (tensor->n_dims != 2 || identity->parameter != QD_PARAMETER_WEIGHT) continue;
        identity->is_inputs_first = qd_matches_any(tensor->name, projections);
        identity->has_touchy_columns = identity->role == QD_ROLE_EMBEDDING || identity->role == QD_ROLE_HEAD;
    }
}
