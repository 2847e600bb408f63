/* The two Marians as runtimes. Marian tells by a tensor's name alone how it is stored. */
#include "marian.h"

#include "decoder_limits.h"
#include "file.h"
#include "padding.h"
#include "runtime.h"
#include "small_tensor.h"

#include <string.h>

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
    QD_TRY(qd_config_read_yaml(&c->config, &(qd_side_file){QD_MARIAN_CONFIG, strlen(text), text}));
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
    QD_TRY(qd_check_decoder_limits(proposal, &c->names, c->form));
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
