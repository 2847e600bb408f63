/* The two Marians as runtimes. Marian tells by a tensor's name alone how it is stored, so a scheme goes to
 * the matrices that the decoder expects in it, and all else is F32. The sizes that may grow are then padded
 * for the integer kernels, and the result is checked against what the decoder accepts on each CPU. */
#include "runtime.h"

#include "arithmetic.h"
#include "file.h"
#include "marian.h"
#include "padding.h"
#include "small_tensor.h"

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

/* Once schemes and padding are chosen. Fails if no decoder could load the model, and notes lesser limits. */
static qd_status check_decoder_limits(const qd_proposal *proposal, const qd_names *names,
                                      qd_marian_form form) {
    checker c = {.proposal = proposal, .names = names};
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

typedef struct {
    const qd_proposal *proposal;
    qd_marian_form form;
    qd_names names;
    qd_text stored_config, config_text;
    qd_model_config config;
} chooser;

static qd_status read_config(chooser *c) {
    const qd_tensor *tensor = qd_names_find(&c->names, QD_MARIAN_CONFIG);
    if (!tensor || (tensor->dtype != QD_I8 && tensor->dtype != QD_U8))
        return qd_fail("it has no config, which Marian needs: an int8 array '" QD_MARIAN_CONFIG
                       "' with the YAML text; use a model that Marian saved, or add that array");
    QD_TRY(qd_load_small_tensor(tensor, &c->stored_config));
    const char *text = c->stored_config.data;
    QD_TRY(qd_config_read_yaml(
        &c->config, &(qd_side_file){.name = QD_MARIAN_CONFIG, .size_bytes = strlen(text), .bytes = text}));
    if (c->config.settings.count > 0) return QD_OK;
    return qd_fail(QD_MARIAN_CONFIG ": it has no settings; use a model that Marian saved");
}

/* With no scheme given, what is in one of Marian's types stays in it. */
static qd_status find_wanted_type(const chooser *c, const qd_tensor *tensor, const qd_choice *choice,
                                  const qd_marian_type **type) {
    const qd_spec *scheme =
        choice->has_rule || choice->decision || !c->proposal->scheme ? choice->scheme : c->proposal->scheme;
    if (qd_is_none(scheme))
        scheme = qd_marian_type_of(tensor->scheme, QD_F32) ? tensor->scheme : &qd_spec_f32;
    if ((*type = qd_marian_type_of(scheme, QD_F32))) return QD_OK;
    return qd_fail_usage(
        "Marian cannot load the scheme '%s%s'; choose one of f32, intgemm8, intgemm16, packed16, "
        "packed8avx2 and packed8avx512",
        qd_spec_text(scheme).text, scheme->next ? ",..." : "");
}

static const char *reason_for_float(const chooser *c, const qd_tensor *tensor, const qd_marian_type *type) {
    const char *name = tensor->name;
    if (qd_tensor_elements(tensor) == 0) return "empty";
    /* Rounding an alpha to 8 bits keeps it exactly, but 16 bits would saturate. */
    if (qd_ends_with(name, QD_ALPHA_SUFFIX) &&
        !(qd_marian_is_embedding(name) && type->scheme == &qd_spec_intgemm8))
        return "alpha";
    if (qd_marian_is_embedding(name))
        return c->form == QD_MARIAN_FORK && type->family == QD_MARIAN_INTGEMM ? NULL : "embedding";
    if (qd_ends_with(name, "ff_logit_out_Wt")) return "untied output layer, which the decoder packs itself";
    return tensor->n_dims == 2 && qd_marian_is_matrix(name, type->family) ? NULL : "not a product's matrix";
}

static qd_status choose(chooser *c, const qd_tensor *tensor, qd_choice *choice) {
    const qd_marian_type *type;
    choice->is_kept &= !qd_starts_with(tensor->name, "special:");
    if (!choice->is_kept) return QD_OK;
    QD_TRY(find_wanted_type(c, tensor, choice, &type));
    const char *reason = type->family == QD_MARIAN_PLAIN ? NULL : reason_for_float(c, tensor, type);
    if (!qd_dtype_is_wide_float(tensor->dtype)) {
        qd_choose(choice, &qd_spec_none, NULL);
    } else if (type->family == QD_MARIAN_PLAIN) {
        qd_choose(choice, &qd_spec_f32, choice->decision ? choice->reason : NULL);
    } else if (reason) {
        qd_choose(choice, &qd_spec_f32, reason);
    } else {
        qd_spec spec = qd_marian_spec(type, !qd_marian_is_embedding(tensor->name));
        qd_choose(choice, qd_arena_copy(&c->proposal->target->arena, &spec, sizeof spec), NULL);
        QD_NEED(choice->scheme);
    }
    return QD_OK;
}

static qd_status amend(chooser *c) {
    const qd_proposal *proposal = c->proposal;
    QD_TRY(qd_names_index(proposal->source, &c->names));
    QD_TRY(read_config(c));
    for (size_t i = 0; i < proposal->source->tensors.count; i++)
        QD_TRY(choose(c, &proposal->source->tensors.items[i], &proposal->choices[i]));
    QD_TRY(qd_marian_pad(proposal, &c->names, &c->config, &c->config_text));
    QD_TRY(check_decoder_limits(proposal, &c->names, c->form));
    return qd_add_side_text(proposal->target, QD_MARIAN_CONFIG_FILE, &c->config_text);
}

static qd_status amend_for(const qd_proposal *proposal, qd_marian_form form) {
    chooser c = {.proposal = proposal, .form = form};
    qd_status status = amend(&c);
    qd_names_free(&c.names);
    qd_text_free(&c.stored_config);
    qd_text_free(&c.config_text);
    qd_config_free(&c.config);
    return status;
}

/* Padding changes the config, so it is not compared. */
static qd_status align(qd_model *model, qd_model *original) {
    qd_names names = {0};
    qd_status status = qd_names_index(model, &names);
    for (size_t i = 0; status == QD_OK && i < original->tensors.count; i++) {
        qd_tensor *tensor = &original->tensors.items[i];
        const qd_tensor *stored = qd_names_find(&names, tensor->name);
        tensor->is_spare = qd_starts_with(tensor->name, "special:");
        if (stored && !tensor->is_spare) status = qd_marian_pad_like(original, tensor, stored);
    }
    qd_names_free(&names);
    QD_TRY(status);
    size_t n_kept = 0;
    for (size_t i = 0; i < model->tensors.count; i++)
        if (strcmp(model->tensors.items[i].name, QD_MARIAN_CONFIG) != 0)
            model->tensors.items[n_kept++] = model->tensors.items[i];
    model->tensors.count = n_kept;
    return QD_OK;
}

static qd_status amend_fork(const qd_proposal *proposal) {
    return amend_for(proposal, QD_MARIAN_FORK);
}

static qd_status amend_upstream(const qd_proposal *proposal) {
    return amend_for(proposal, QD_MARIAN_UPSTREAM);
}

const qd_runtime qd_runtime_marian = {
    .format = &qd_format_marian,
    .amend = amend_fork,
    .align = align,
    .pads = true,
    .refuses_nan = true,
    .only_rounds = true,
};

const qd_runtime qd_runtime_marian_upstream = {
    .format = &qd_format_marian_upstream,
    .amend = amend_upstream,
    .align = align,
    .pads = true,
    .refuses_nan = true,
    .only_rounds = true,
};
