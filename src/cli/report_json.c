#include "report.h"

#include "json_text.h"
#include "print.h"
#include "scheme.h"

#include <inttypes.h>
#include <math.h>

static void add_tensor(qd_text *out, const qd_model *model, const qd_tensor *tensor) {
    qd_text_add(out, "{\"name\":");
    qd_json_add_string(out, tensor->name);
    qd_json_add_member(out, "dtype", qd_dtype_name(tensor->dtype));
    qd_text_add(out, ",\"shape\":");
    qd_text_add_shape(out, tensor->shape, tensor->n_dims);
    qd_json_add_member(out, "scheme", qd_spec_text(tensor->scheme).text);
    qd_text_format(out, ",\"bytes\":%" PRIu64 ",\"rel_error\":", qd_tensor_bytes(tensor));
    if (isfinite(tensor->rel_error))
        qd_text_format(out, "%.17g", tensor->rel_error);
    else
        qd_text_add(out, "null");
    if (isfinite(tensor->mean_row_error))
        qd_text_format(out, ",\"mean_row_error\":%.17g", tensor->mean_row_error);
    qd_json_add_member(out, "reason", tensor->reason);
    if (tensor->tied_to != QD_UNTIED)
        qd_json_add_member(out, "tied_to", model->tensors.items[tensor->tied_to].name);
}

void qd_report_members(qd_text *out, const qd_model *model,
                       void (*extend)(void *context, qd_text *out, size_t index), void *context) {
    qd_totals totals = qd_model_totals(model);
    qd_text_add(out, "\"format\":");
    qd_json_add_string(out, model->format);
    if (model->format_version) {
        qd_json_add_member(out, "source_format", model->source_format);
        qd_text_format(out, ",\"format_version\":%u", model->format_version);
    }
    qd_text_format(out, ",\"parameters\":%" PRIu64 ",\"bytes\":%" PRIu64 ",\"tensors\":[",
                   totals.n_parameters, totals.n_bytes);
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_text_add(out, i ? ",\n" : "\n");
        add_tensor(out, model, &model->tensors.items[i]);
        extend(context, out, i);
        qd_text_add(out, "}");
    }
    qd_text_add(out, "\n],\"files\":[");
    for (size_t i = 0, n_shown = 0; i < model->files.count; i++) {
        const qd_side_file *file = &model->files.items[i];
        if (qd_is_form_file(file)) continue;
        qd_text_add(out, n_shown++ ? ",{\"name\":" : "{\"name\":");
        qd_json_add_string(out, file->name);
        qd_text_format(out, ",\"bytes\":%" PRIu64 "}", file->size_bytes);
    }
    qd_text_add(out, "]");
    qd_report_notes_json(out, model);
}

static void print_so_far(void *context, qd_text *out, size_t index) {
    (void)context, (void)index;
    qd_print_some(out);
}

void qd_report_json(qd_text *out, const qd_model *model) {
    qd_text_add(out, "{");
    qd_report_members(out, model, print_so_far, NULL);
}

void qd_report_notes_json(qd_text *out, const qd_model *model) {
    qd_text_add(out, ",\"notes\":[");
    for (size_t i = 0; i < model->notes.count; i++) {
        if (i) qd_text_add(out, ",");
        qd_json_add_string(out, model->notes.items[i]);
    }
    qd_text_add(out, "]");
}
