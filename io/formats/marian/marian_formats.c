#include "marian.h"

#include "padding.h"

#include <string.h>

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
    return qd_marian_amend(proposal, QD_MARIAN_FORK);
}

static qd_status amend_upstream(const qd_proposal *proposal) {
    return qd_marian_amend(proposal, QD_MARIAN_UPSTREAM);
}

static qd_status lay_out_fork(qd_sink *sink) {
    return qd_marian_lay_out(sink, QD_MARIAN_FORK);
}

static qd_status lay_out_upstream(qd_sink *sink) {
    return qd_marian_lay_out(sink, QD_MARIAN_UPSTREAM);
}

const qd_format qd_format_marian = {
    .name = "marian",
    .summary = "Marian's .bin, for the Bergamot fork",
    .bid = qd_marian_bid,
    .open = qd_marian_open,
    .align = align,
    .amend = amend_fork,
    .lay_out = lay_out_fork,
    .holds_schemes = QD_MARIAN_SCHEMES,
    .refuses_nan = true,
    .pads = true,
    .only_rounds = true,
};

/* The fork's reader tells the two forms apart. */
const qd_format qd_format_marian_upstream = {
    .name = "marian-upstream",
    .summary = "Marian's .bin, for marian-nmt",
    .align = align,
    .amend = amend_upstream,
    .lay_out = lay_out_upstream,
    .holds_schemes = QD_MARIAN_SCHEMES,
    .refuses_nan = true,
    .pads = true,
    .only_rounds = true,
};
