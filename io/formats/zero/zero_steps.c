/* Telling which step a file is of. A state has `global_steps`, but an optimizer file has only the count of
 * the optimizer that ZeRO wraps. */
#include "zero.h"

#include "arithmetic.h"
#include "boxes.h"
#include "stripes.h"
#include "values.h"

#include <math.h>
#include <string.h>

enum { SAMPLE_VALUES = 2048 };

static const qd_py *inner_optimizer(const qd_py *optimizer) {
    const qd_py *inner = qd_py_get(optimizer, "base_optimizer_state");
    return inner ? inner : qd_py_get(optimizer, "optimizer_state_dict");
}

/* torch's optimizers count for each parameter, Apex's for each group, and elastic checkpoints once. */
static qd_py *find_count(const qd_py *optimizer) {
    const qd_py *inner = inner_optimizer(optimizer), *states = qd_py_get(inner, "state");
    qd_py *count = qd_py_get(optimizer, "base_optimizer_state_step");
    for (size_t i = 0; !count && i < qd_py_entries(states); i++)
        count = qd_py_get(qd_py_value(states, i), "step");
    return count ? count : qd_py_get(qd_py_item(qd_py_get(inner, "param_groups"), 0), "step");
}

static qd_status read_floats(qd_zero *zero, qd_range bytes, qd_dtype dtype, uint64_t count, qd_dtype wanted,
                             void *values) {
    double stored[SAMPLE_VALUES];
    QD_TRY(qd_range_read(&zero->reader, bytes, 0, qd_dtype_bytes(dtype, count), stored));
    float floats[SAMPLE_VALUES];
    qd_convert_values(stored, dtype, floats, QD_F32, count);
    qd_convert_values(floats, QD_F32, values, wanted, count);
    return QD_OK;
}

qd_status qd_zero_optimizer_steps(qd_zero *zero, const qd_torch_container *file, double *n_steps) {
    qd_py *count = find_count(qd_py_get(file->root, "optimizer_state_dict"));
    *n_steps = qd_py_is(count, QD_PY_INT)     ? (double)count->integer
               : qd_py_is(count, QD_PY_FLOAT) ? count->real
                                              : NAN;
    if (!qd_torch_is_tensor(count)) return QD_OK;
    qd_torch_bare view;
    QD_TRY(qd_torch_describe(file, count, &view));
    if (!qd_dtype_is_wide_float(view.dtype) || view.box.flags) return QD_OK;
    float value;
    QD_TRY(read_floats(zero, view.box.bytes, view.dtype, 1, QD_F32, &value));
    *n_steps = value;
    return QD_OK;
}

/* The bytes with which a master starts, in one run. Empty if they are not plain. */
static qd_range start_of(const qd_array *master) {
    uint64_t width = qd_dtype_bytes(master->dtype, 1), n_bytes = qd_array_bytes(master);
    if (master->n_boxes == 1 && !master->boxes->flags && qd_box_is_dense(master->boxes, master->n_dims))
        return qd_subrange(master->boxes->bytes, 0, n_bytes);
    const qd_expr *expr = master->expr;
    if (!expr || expr->op != QD_STRIPED || expr->stripes.vectors->flags) return (qd_range){0};
    uint64_t first = expr->numbers[QD_STRIPE_FIRST];
    return qd_subrange(expr->stripes.vectors->bytes, (expr->offset + first) * width,
                       qd_min(n_bytes, (expr->numbers[QD_STRIPE_LENGTH] - first) * width));
}

static qd_status compare_with_copy(qd_zero *zero, const qd_array *master, qd_py *tensor, bool *differs) {
    qd_torch_bare copy;
    QD_TRY(qd_torch_describe(&zero->state, tensor, &copy));
    qd_range start = start_of(master);
    if (!start.store || !qd_dtype_is_wide_float(copy.dtype) || !qd_dtype_is_wide_float(master->dtype) ||
        copy.box.flags || !qd_box_is_dense(&copy.box, copy.n_dims))
        return QD_OK;
    uint64_t count = qd_min(qd_min(SAMPLE_VALUES, start.size_bytes / qd_dtype_bytes(master->dtype, 1)),
                            qd_shape_elements(copy.shape, copy.n_dims));
    double rounded[SAMPLE_VALUES], saved[SAMPLE_VALUES];
    QD_TRY(read_floats(zero, start, master->dtype, count, copy.dtype, rounded));
    QD_TRY(read_floats(zero, copy.box.bytes, copy.dtype, count, copy.dtype, saved));
    *differs = memcmp(rounded, saved, qd_dtype_bytes(copy.dtype, count)) != 0;
    return QD_OK;
}

qd_status qd_zero_find_other_copy(qd_zero *zero, const char **name) {
    const qd_py *module = qd_py_get(zero->state.root, "module");
    bool differs = false;
    for (size_t i = 0; !differs && i < qd_py_entries(module); i++) {
        uint64_t index;
        *name = qd_py_string(qd_py_key(module, i));
        if (*name && qd_dictionary_find(&zero->names, *name, &index) &&
            qd_torch_is_tensor(qd_py_value(module, i)))
            QD_TRY_IN(
                compare_with_copy(zero, &zero->weights.items[index].values, qd_py_value(module, i), &differs),
                "%s: tensor '%s'", zero->state_path, *name);
    }
    if (!differs) *name = NULL;
    return QD_OK;
}

/* The counts also differ if training resumed without the optimizer's state, so they prove nothing alone. */
qd_status qd_zero_check_state_step(qd_zero *zero, double n_steps) {
    uint64_t n_global = 0, n_skipped = 0;
    qd_py_count(qd_py_get(zero->state.root, "global_steps"), &n_global);
    qd_py_count(qd_py_get(zero->state.root, "skipped_steps"), &n_skipped);
    double n_taken = (double)n_global - (double)n_skipped;
    if (isnan(n_steps) || n_steps == n_taken || zero->weights.count == 0) return QD_OK;
    if (zero->is_stage_3) {
        if (qd_py_length(qd_py_get(zero->state.root, "buffer_names")) == 0) return QD_OK;
        QD_TRY(qd_model_note(
            zero->model,
            "its buffers are of step %.0f, and its optimizer counts %.0f steps; unless training "
            "resumed with a new optimizer, its files are of two saves",
            n_taken, n_steps));
        qd_model_stress_note(zero->model);
        return QD_OK;
    }
    const char *name;
    QD_TRY(qd_zero_find_other_copy(zero, &name));
    if (!name) return QD_OK;
    return qd_fail("%s: it is of step %.0f, and the optimizer files are of step %.0f, with other "
                   "weights; " QD_ZERO_ONE_SAVE,
                   zero->state_path, n_taken, n_steps);
}

/* An enum is pickled by its value or, in some versions of Python, by its name. */
bool qd_zero_partitions_gradients(const qd_py *optimizer) {
    const qd_py *stage = qd_py_get(optimizer, "zero_stage");
    const char *name = qd_py_string(qd_py_argument(stage, 1));
    uint64_t number;
    if (name) return strcmp(name, "optimizer_states") != 0;
    return qd_py_count(qd_py_is_object(stage) ? qd_py_argument(stage, 0) : stage, &number) && number >= 2;
}
