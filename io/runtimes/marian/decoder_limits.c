#include "decoder_limits.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { COLUMN_MULTIPLE = 8, WIDEST_REGISTER_BYTES = 64, N_LEVELS = 3 };

/* A column of codes must fill whole registers. Each level halves the register. */
static const char *const refusing_cpus[N_LEVELS] = {NULL, "AVX-512", "AVX-512 or AVX2"};

typedef struct {
    const qd_proposal *proposal;
    const qd_names *names;
    qd_mention narrow[N_LEVELS];
    uint64_t n_rows[N_LEVELS], portable_rows; /* of the last one mentioned */
    bool has_alphas, has_int16;
} checker;

static qd_extent extent_of(const checker *c, const qd_tensor *tensor) {
    const qd_choice *choice = &c->proposal->choices[tensor - c->proposal->source->tensors.items];
    return (choice->edited ? choice->edited : tensor)->view;
}

static const char *way_to_fit(const checker *c, const char *name) {
    if (c->proposal->options->keeps_shapes) return "try without --no-pad";
    return strstr(name, "_ffn_")
               ? "only the FFN's width is padded, and only if it equals the config's transformer-dim-ffn, so "
                 "mend that or train with such a size"
               : "padding it would change the model, so train with such a size";
}

static qd_status check_shape(checker *c, const qd_tensor *tensor, uint64_t code_bytes) {
    qd_extent extent = extent_of(c, tensor);
    uint64_t portable_rows = c->portable_rows = WIDEST_REGISTER_BYTES / code_bytes;
    size_t level = 0;
    while (level < N_LEVELS && extent.n_rows % (portable_rows >> level) != 0) level++;
    if (level == N_LEVELS || extent.n_cols % COLUMN_MULTIPLE != 0)
        return qd_fail("it is %" PRIu64 " x %" PRIu64 ", which the decoder refuses on every CPU (SSSE3, AVX2 "
                       "and AVX-512). All take multiples of %" PRIu64 " x 8, such as %" PRIu64 " x %" PRIu64
                       "; %s, or keep the model in float32",
                       extent.n_rows, extent.n_cols, portable_rows, qd_round_up(extent.n_rows, portable_rows),
                       qd_round_up(extent.n_cols, COLUMN_MULTIPLE), way_to_fit(c, tensor->name));
    qd_mention_add(&c->narrow[level], tensor->name);
    c->n_rows[level] = extent.n_rows;
    return QD_OK;
}

static qd_status check_alpha(const checker *c, const char *name) {
    char alpha[QD_MAX_NAME_BYTES + sizeof QD_ALPHA_SUFFIX];
    snprintf(alpha, sizeof alpha, "%s" QD_ALPHA_SUFFIX, name);
    if (!c->has_alphas || qd_names_find(c->names, alpha)) return QD_OK;
    return qd_fail("it has no alpha, though other matrices do, so --int8shiftAlpha would abort; run `qdist "
                   "alphas` with the whole log of this model");
}

static qd_status check_matrices(checker *c) {
    const qd_model *source = c->proposal->source;
    for (size_t i = 0; i < source->tensors.count; i++) {
        const qd_tensor *tensor = &source->tensors.items[i];
        const qd_choice *choice = &c->proposal->choices[i];
        if (!choice->is_kept || !choice->scheme->is_transposed) continue;
        bool is_int16 = qd_scheme_of(choice->scheme) == &qd_scheme_intgemm16;
        c->has_int16 |= is_int16;
        QD_TRY_IN(check_shape(c, tensor, is_int16 ? 2 : 1), "tensor '%s'", tensor->name);
        if (!is_int16) QD_TRY_IN(check_alpha(c, tensor->name), "tensor '%s'", tensor->name);
    }
    for (size_t level = 1; level < N_LEVELS; level++) {
        char lead[256];
        snprintf(lead, sizeof lead,
                 "the decoder will refuse this model on CPUs with %s; it runs on all where rows come in "
                 "multiples of %" PRIu64 ", such as %" PRIu64 " for %" PRIu64 ". Not padded",
                 refusing_cpus[level], c->portable_rows,
                 qd_round_up(c->n_rows[level], qd_max(c->portable_rows, 1)), c->n_rows[level]);
        QD_TRY(qd_mention_note(&c->narrow[level], c->proposal->target, lead));
    }
    return QD_OK;
}

/* The fork quantizes an output layer that is stored by words as it loads it. */
static qd_status check_output_layer(const checker *c) {
    const qd_tensor *layer = qd_marian_output_layer(c->names);
    if (!layer || qd_ends_with(layer->name, "_W")) return QD_OK;
    if (!qd_names_find(c->names, QD_SHORTLISTED_ALPHA))
        QD_TRY_IN(check_alpha(c, layer->name), "tensor '%s'", layer->name);
    uint64_t n_words = extent_of(c, layer).n_rows;
    if (n_words % COLUMN_MULTIPLE == 0) return QD_OK;
    return qd_model_note(c->proposal->target,
                         "on every CPU, the decoder will refuse this model with --int8: '%s' has %" PRIu64
                         " words, not a multiple of 8 such as %" PRIu64 ". %s",
                         layer->name, n_words, qd_round_up(n_words, COLUMN_MULTIPLE),
                         c->proposal->options->keeps_shapes
                             ? "Try without --no-pad"
                             : "Padding needs an output bias, and dim-vocabs equal to that size");
}

qd_status qd_check_decoder_limits(const qd_proposal *proposal, const qd_names *names, qd_marian_form form) {
    checker c = {proposal, names};
    for (size_t i = 0; form == QD_MARIAN_FORK && i < names->count; i++)
        c.has_alphas |= qd_ends_with(names->sorted[i]->name, QD_ALPHA_SUFFIX);
    QD_TRY(check_matrices(&c));
    if (form != QD_MARIAN_FORK || c.portable_rows == 0) return QD_OK;
    if (!c.has_int16) return check_output_layer(&c);
    if (proposal->restores) return QD_OK; /* it gives back the file that the user had */
    return qd_fail_usage(
        "the fork's decoder has a defect in its intgemm16 loader, and translates any such file to "
        "garbage; give it a float32 model with --int16, use intgemm8, or write for marian-nmt");
}
