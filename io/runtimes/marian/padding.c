/* An FFN's hidden units are padded with zero weights and biases, so they add nothing. Words are padded with a
 * bias so low that none is chosen. Either is done only if the config's size is that of every tensor
 * concerned, and the config's text is then edited to match. */
#include "padding.h"

#include "arithmetic.h"
#include "tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { WIDTH_MULTIPLE = 64, WORD_MULTIPLE = 8, MAX_VOCABULARIES = 8, MAX_EDITS = 2 + MAX_VOCABULARIES };

/* No beam reaches a word with this bias, and it fits F16. */
#define UNUSED_WORD_BIAS (-1e4F)

typedef struct {
    const qd_proposal *proposal;
    const qd_names *names;
    const qd_model_config *config;
    qd_config_edit edits[MAX_EDITS];
    qd_figure values[MAX_EDITS];
    size_t n_edits;
    qd_extent *extents; /* that each tensor is to have, or zeros */
} padder;

static void edit(padder *p, const char *section, const char *key, uint64_t value) {
    qd_figure *figure = &p->values[p->n_edits];
    snprintf(figure->text, sizeof figure->text, "%" PRIu64, value);
    p->edits[p->n_edits++] = (qd_config_edit){.key = key, .value = figure->text, .section = section};
}

static void grow(const padder *p, const qd_tensor *tensor, qd_extent extent) {
    p->extents[tensor - p->proposal->source->tensors.items] = extent;
}

static bool can_grow(const qd_tensor *tensor) {
    return (tensor->n_dims == 1 || tensor->n_dims == 2) && qd_dtype_is_wide_float(tensor->dtype) &&
           qd_tensor_elements(tensor) > 0;
}

/* An FFN's layers are PREFIX_ffn_W1, _ffn_b1, _ffn_W2 and so on. The axes between two layers are hidden. */
static void find_hidden_axes(const padder *p, const char *name, bool *has_rows, bool *has_cols) {
    size_t length = strlen(name);
    *has_rows = *has_cols = false;
    if (!qd_matches_any(name, (const char *const[]){"*_ffn_[Wb][1-8]", NULL})) return;
    char next[QD_MAX_NAME_BYTES + 1];
    snprintf(next, sizeof next, "%.*sW%c", (int)length - 2, name, name[length - 1] + 1);
    *has_rows = name[length - 2] == 'W' && name[length - 1] != '1';
    *has_cols = qd_names_find(p->names, next) != NULL;
}

static const char *const width_keys[] = {"transformer-dim-ffn", "transformer-decoder-dim-ffn"};

/* Without `applies`, it only tells whether the config's widths are the tensors'. */
static bool pad_layers(const padder *p, const uint64_t widths[2], bool applies) {
    for (size_t i = 0; i < p->names->count; i++) {
        const qd_tensor *tensor = p->names->sorted[i];
        bool has_rows, has_cols;
        find_hidden_axes(p, tensor->name, &has_rows, &has_cols);
        if (!has_rows && !has_cols) continue;
        uint64_t width = widths[widths[1] && qd_starts_with(tensor->name, "decoder")];
        qd_extent view = tensor->view;
        if (!can_grow(tensor) || (has_rows && (view.n_rows != width || tensor->n_dims != 2)) ||
            (has_cols && view.n_cols != width))
            return false;
        width = qd_round_up(width, WIDTH_MULTIPLE);
        if (applies)
            grow(p, tensor,
                 (qd_extent){.n_rows = has_rows ? width : view.n_rows,
                             .n_cols = has_cols ? width : view.n_cols});
    }
    return true;
}

static qd_status pad_widths(padder *p) {
    uint64_t widths[] = {qd_config_count(p->config, "", width_keys[0]),
                         qd_config_count(p->config, "", width_keys[1])};
    if (!pad_layers(p, widths, false)) return QD_OK;
    pad_layers(p, widths, true);
    for (size_t i = 0; i < QD_COUNT(widths); i++) {
        uint64_t padded = qd_round_up(widths[i], WIDTH_MULTIPLE);
        if (padded == widths[i]) continue;
        edit(p, NULL, width_keys[i], padded);
        QD_TRY(qd_model_note(p->proposal->target,
                             "padded the FFN width (%s) from %" PRIu64 " to %" PRIu64
                             " with zeros, which changes no translation; --no-pad keeps it",
                             width_keys[i], widths[i], padded));
    }
    return QD_OK;
}

static const struct {
    const char *name;
    bool has_words_in_rows;
    float padding;
} word_tensors[] = {{.name = "decoder_ff_logit_out_b", .padding = UNUSED_WORD_BIAS},
                    {.name = "decoder_ff_logit_out_W"},
                    {.name = "decoder_ff_logit_out_Wt", .has_words_in_rows = true},
                    {.name = "decoder_Wemb", .has_words_in_rows = true},
                    {.name = "Wemb", .has_words_in_rows = true}};

/* Likewise. A factored vocabulary fails here, since its tensors count factors and its config words. */
static bool pad_word_tensors(const padder *p, uint64_t n_words, uint64_t n_padded, bool applies) {
    for (size_t i = 0; i < QD_COUNT(word_tensors); i++) {
        const qd_tensor *tensor = qd_names_find(p->names, word_tensors[i].name);
        if (!tensor && word_tensors[i].padding != 0) return false;
        if (!tensor) continue;
        qd_extent extent = tensor->view;
        uint64_t *axis = word_tensors[i].has_words_in_rows ? &extent.n_rows : &extent.n_cols;
        if (!can_grow(tensor) || *axis != n_words || (axis == &extent.n_rows && tensor->n_dims != 2))
            return false;
        *axis = n_padded;
        if (applies) grow(p, tensor, extent);
    }
    return true;
}

static qd_status pad_vocabulary(padder *p) {
    static const char *const indices[MAX_VOCABULARIES] = {"0", "1", "2", "3", "4", "5", "6", "7"};
    size_t count = 0;
    while (count < MAX_VOCABULARIES && qd_config_text(p->config, "dim-vocabs", indices[count])) count++;
    uint64_t n_words = count ? qd_config_count(p->config, "dim-vocabs", indices[count - 1]) : 0;
    uint64_t n_padded = qd_round_up(n_words, WORD_MULTIPLE);
    if (n_padded == n_words || !pad_word_tensors(p, n_words, n_padded, false)) return QD_OK;
    pad_word_tensors(p, n_words, n_padded, true);
    for (size_t i = qd_names_find(p->names, "Wemb") ? 0 : count - 1; i < count; i++)
        edit(p, "dim-vocabs", indices[i], n_padded);
    return qd_model_note(p->proposal->target,
                         "padded the vocabulary from %" PRIu64 " to %" PRIu64
                         " with words that are never chosen; the vocabulary files, shortlists and alphas "
                         "stay as they are, and --no-pad keeps the size",
                         n_words, n_padded);
}

static qd_status pad_tensor(qd_arena *arena, const qd_tensor *tensor, qd_extent extent, qd_tensor *padded) {
    float value = 0;
    for (size_t i = 0; i < QD_COUNT(word_tensors); i++)
        if (strcmp(tensor->name, word_tensors[i].name) == 0) value = word_tensors[i].padding;
    QD_TRY_IN(qd_tensor_pad(arena, tensor, extent, value, padded), "tensor '%s'", tensor->name);
    return QD_OK;
}

static bool is_smaller(const qd_tensor *tensor, qd_extent extent) {
    return can_grow(tensor) && tensor->view.n_rows <= extent.n_rows && tensor->view.n_cols <= extent.n_cols &&
           qd_tensor_elements(tensor) < qd_area(qd_whole(extent));
}

qd_status qd_marian_pad_like(qd_model *model, qd_tensor *tensor, const qd_tensor *stored) {
    if (stored->n_dims > 2 || (tensor->n_dims == 1 && stored->view.n_rows > 1)) return QD_OK;
    qd_tensor padded = *tensor;
    if (is_smaller(tensor, stored->view)) QD_TRY(pad_tensor(&model->arena, tensor, stored->view, &padded));
    /* The fork stores a vector as a matrix of one row. */
    if (padded.view.n_rows == stored->view.n_rows && padded.view.n_cols == stored->view.n_cols) {
        padded.n_dims = stored->n_dims;
        padded.shape = stored->shape;
    }
    return qd_model_substitute(model, tensor, padded);
}

qd_status qd_marian_pad(const qd_proposal *proposal, const qd_names *names, const qd_model_config *config,
                        qd_text *padded_config) {
    const qd_model *source = proposal->source;
    qd_arena *arena = &proposal->target->arena;
    padder p = {.proposal = proposal, .names = names, .config = config};
    QD_NEW(arena, p.extents, source->tensors.count);
    if (!proposal->restores && !proposal->options->keeps_shapes) {
        QD_TRY(pad_widths(&p));
        QD_TRY(pad_vocabulary(&p));
    }
    for (size_t i = 0; i < source->tensors.count; i++) {
        if (!is_smaller(&source->tensors.items[i], p.extents[i])) continue;
        qd_tensor *padded;
        QD_NEW(arena, padded, 1);
        QD_TRY(pad_tensor(arena, &source->tensors.items[i], p.extents[i], padded));
        proposal->choices[i].edited = padded;
    }
    return qd_config_splice(config, p.edits, p.n_edits, padded_config);
}
