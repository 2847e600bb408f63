/* Describing a model to people and to programs. These print long results as they go, through qd_print_some.
 */
#ifndef QD_REPORT_H
#define QD_REPORT_H

#include "model.h"
#include "text.h"

/* A row for each tensor. */
void qd_report_tensors(qd_text *out, const qd_model *model);

/* A row for each scheme and each reason for being left alone, then the tensors with the largest errors. */
void qd_report_summary(qd_text *out, const qd_model *model);

void qd_report_side_files(qd_text *out, const qd_model *model);

/* "1 tensor", "2 tensors" */
void qd_report_count(qd_text *out, uint64_t count, const char *noun);

/* Opens a JSON object with the model's fields. The caller adds its own, each after a comma, and closes it. */
void qd_report_json(qd_text *out, const qd_model *model);

/* Those fields alone. `extend` may add more to each tensor's, and may take what the text has so far. */
void qd_report_members(qd_text *out, const qd_model *model,
                       void (*extend)(void *context, qd_text *out, size_t index), void *context);

/* The member "notes", after a comma. */
void qd_report_notes_json(qd_text *out, const qd_model *model);

typedef struct {
    uint64_t n_parameters, n_bytes;
} qd_totals;

/* Those with the largest errors, the worst first. Returns how many it found. */
size_t qd_find_worst_tensors(const qd_model *model, const qd_tensor **worst, size_t capacity);

/* Tied names count once. */
qd_totals qd_model_totals(const qd_model *model);

#endif
