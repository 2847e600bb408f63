#include "report.h"

#include "arithmetic.h"
#include "json_text.h"
#include "leaves.h"
#include "method.h"
#include "names.h"
#include "print.h"
#include "scheme.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME_COLUMNS = 64, MAX_GROUPS = 24, N_WORST = 3 };

/* Codes that no scheme holds are known by their values alone. */
static const char *foreign_packing(const qd_tensor *tensor) {
    return qd_scheme_of(tensor->scheme)->is_plain ? tensor->packing : NULL;
}

static uint64_t stored_bytes(const qd_tensor *tensor) {
    return foreign_packing(tensor) && tensor->tied_to == QD_UNTIED ? qd_source_bytes(tensor->parts)
                                                                   : qd_tensor_bytes(tensor);
}

static qd_scheme_text scheme_text(const qd_tensor *tensor) {
    qd_scheme_text text = qd_spec_text(tensor->scheme);
    if (foreign_packing(tensor)) snprintf(text.text, sizeof text.text, "%s", tensor->packing);
    return text;
}

/* For people, plain values go by their dtype, whether they were cast to it or only copied. */
static qd_scheme_text scheme_label(const qd_tensor *tensor) {
    qd_scheme_text label = scheme_text(tensor);
    if (!qd_is_none(tensor->scheme) || foreign_packing(tensor)) return label;
    snprintf(label.text, sizeof label.text, "%s", qd_dtype_name(tensor->dtype));
    for (char *c = label.text; *c; c++) *c = (char)tolower((unsigned char)*c);
    return label;
}

qd_totals qd_model_totals(const qd_model *model) {
    qd_totals totals = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (tensor->tied_to == QD_UNTIED) totals.n_parameters += qd_tensor_elements(tensor);
        totals.n_bytes += stored_bytes(tensor);
    }
    return totals;
}

void qd_report_count(qd_text *out, uint64_t count, const char *noun) {
    qd_text_format(out, "%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
}

/* Pads what was added since `start` to a column's width, and leaves a gap. */
static void end_cell(qd_text *out, size_t start, size_t width) {
    size_t n_characters = 0;
    for (size_t i = start; i < out->length; i++) n_characters += (out->data[i] & 0xC0) != 0x80;
    qd_text_repeat(out, ' ', 2 + (n_characters < width ? width - n_characters : 0));
}

typedef struct {
    size_t name, shape, dtype, scheme;
} column_widths;

static column_widths measure_columns(const qd_model *model) {
    column_widths widths = {.name = 4, .shape = 5, .dtype = 5, .scheme = 6};
    qd_text shape = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        shape.length = 0;
        qd_text_add_shape(&shape, tensor->shape, tensor->n_dims);
        widths.name = qd_max(widths.name, qd_min(strlen(qd_shown_name(tensor->name)), MAX_NAME_COLUMNS));
        widths.shape = qd_max(widths.shape, shape.length);
        widths.dtype = qd_max(widths.dtype, strlen(qd_dtype_name(tensor->dtype)));
        widths.scheme = qd_max(widths.scheme, strlen(scheme_label(tensor).text));
    }
    qd_text_free(&shape);
    return widths;
}

static void add_mean_row_error(qd_text *out, const qd_tensor *tensor) {
    if (isfinite(tensor->mean_row_error))
        qd_text_format(out, "  (the mean row alone: %.3g)", tensor->mean_row_error);
}

static void add_row(qd_text *out, const qd_model *model, const qd_tensor *tensor, column_widths widths) {
    size_t start = out->length;
    qd_text_add_printable(out, qd_shown_name(tensor->name));
    end_cell(out, start, widths.name);
    start = out->length;
    qd_text_add_shape(out, tensor->shape, tensor->n_dims);
    end_cell(out, start, widths.shape);
    qd_text_format(out, "%-*s  %-*s  %8s", (int)widths.dtype, qd_dtype_name(tensor->dtype),
                   (int)widths.scheme, scheme_label(tensor).text, qd_size_figure(stored_bytes(tensor)).text);
    if (tensor->rel_error > 0) qd_text_format(out, "  %.3g", tensor->rel_error);
    add_mean_row_error(out, tensor);
    if (tensor->reason) {
        qd_text_add(out, "  left alone: ");
        qd_text_add_printable(out, tensor->reason);
    }
    if (tensor->tied_to != QD_UNTIED) {
        qd_text_add(out, "  tied to ");
        qd_text_add_printable(out, model->tensors.items[tensor->tied_to].name);
    }
    qd_text_add(out, "\n");
}

void qd_report_tensors(qd_text *out, const qd_model *model) {
    column_widths widths = measure_columns(model);
    qd_text_format(out, "%-*s  %-*s  %-*s  %-*s  %8s  error\n", (int)widths.name, "name", (int)widths.shape,
                   "shape", (int)widths.dtype, "dtype", (int)widths.scheme, "scheme", "size");
    for (size_t i = 0; i < model->tensors.count; i++) {
        add_row(out, model, &model->tensors.items[i], widths);
        qd_print_some(out);
    }
    qd_text_add(out, "\n");
}

typedef struct {
    qd_scheme_text label;
    const char *reason; /* or "" */
    uint64_t n_tensors, n_bytes;
} tensor_group;

/* The quantized ones first, and then by size, so that every command lists a file's groups in one order. */
static int compare_groups(const void *left, const void *right) {
    const tensor_group *a = left, *b = right;
    int order = (*a->reason != 0) - (*b->reason != 0);
    if (!order) order = (a->n_bytes < b->n_bytes) - (a->n_bytes > b->n_bytes);
    if (!order) order = strcmp(a->label.text, b->label.text);
    return order ? order : strcmp(a->reason, b->reason);
}

static void add_groups(qd_text *out, const qd_model *model) {
    tensor_group groups[MAX_GROUPS + 1] = {[MAX_GROUPS] = {.label = {.text = "others"}, .reason = ""}};
    size_t n_groups = 0, width = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        tensor_group own = {.label = scheme_label(tensor), .reason = tensor->reason ? tensor->reason : ""};
        tensor_group *group = groups;
        while (group < groups + n_groups &&
               (strcmp(group->label.text, own.label.text) != 0 || strcmp(group->reason, own.reason) != 0))
            group++;
        if (group == groups + n_groups && n_groups < MAX_GROUPS) groups[n_groups++] = own;
        group->n_tensors++;
        group->n_bytes += stored_bytes(tensor);
        width = qd_max(width, strlen(group->label.text));
    }
    qsort(groups, n_groups, sizeof *groups, compare_groups);
    for (const tensor_group *group = groups; group <= groups + MAX_GROUPS; group++) {
        if (group->n_tensors == 0) continue;
        qd_text_format(out, "  %-*s %6" PRIu64 " %-7s %9s%s", (int)width, group->label.text, group->n_tensors,
                       group->n_tensors == 1 ? "tensor" : "tensors", qd_size_figure(group->n_bytes).text,
                       *group->reason ? "  left alone: " : "");
        qd_text_add_printable(out, group->reason);
        qd_text_add(out, "\n");
    }
}

size_t qd_find_worst_tensors(const qd_model *model, const qd_tensor **worst, size_t capacity) {
    size_t count = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (!(tensor->rel_error > 0) || tensor->tied_to != QD_UNTIED) continue;
        if (count == capacity && worst[count - 1]->rel_error >= tensor->rel_error) continue;
        size_t place = count < capacity ? count++ : count - 1;
        for (; place > 0 && worst[place - 1]->rel_error < tensor->rel_error; place--)
            worst[place] = worst[place - 1];
        worst[place] = tensor;
    }
    return count;
}

static void add_worst(qd_text *out, const qd_model *model) {
    const qd_tensor *worst[N_WORST];
    size_t n_worst = qd_find_worst_tensors(model, worst, N_WORST);
    if (n_worst) qd_text_add(out, "Largest relative errors:\n");
    for (size_t i = 0; i < n_worst; i++) {
        qd_text_format(out, "  %-9.3g ", worst[i]->rel_error);
        qd_text_add_printable(out, qd_shown_name(worst[i]->name));
        add_mean_row_error(out, worst[i]);
        qd_text_add(out, "\n");
    }
    if (n_worst && qd_method_of(model) & QD_GUIDED)
        qd_text_add(
            out,
            "These errors do not rank files made with an imatrix or --calibrate; `qdist evaluate` does\n");
}

void qd_report_summary(qd_text *out, const qd_model *model) {
    add_groups(out, model);
    add_worst(out, model);
}

void qd_report_side_files(qd_text *out, const qd_model *model) {
    size_t n_shown = 0;
    for (size_t i = 0; i < model->files.count; i++) {
        if (qd_is_form_file(&model->files.items[i])) continue;
        qd_text_add(out, n_shown++ ? ", " : "Side files: ");
        qd_text_add_printable(out, model->files.items[i].name);
    }
    if (n_shown) qd_text_add(out, "\n");
}

static void add_tensor_json(qd_text *out, const qd_model *model, const qd_tensor *tensor) {
    qd_text_add(out, "{\"name\":");
    qd_json_add_string(out, tensor->name);
    qd_json_add_member(out, "dtype", qd_dtype_name(tensor->dtype));
    qd_text_add(out, ",\"shape\":");
    qd_text_add_shape(out, tensor->shape, tensor->n_dims);
    qd_json_add_member(out, "scheme", scheme_text(tensor).text);
    qd_text_format(out, ",\"bytes\":%" PRIu64 ",\"rel_error\":", stored_bytes(tensor));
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
        add_tensor_json(out, model, &model->tensors.items[i]);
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
    (void)context;
    (void)index;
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
