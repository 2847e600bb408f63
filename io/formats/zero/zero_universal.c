/* The masters of a universal checkpoint. Each is a dict with the tensor under `param` or, from stage 3, a
 * bare flat tensor. The folder also has F32 copies of buffers and tied names, made from rounded values, so
 * only the parameters of the groups are taken from it. */
#include "zero.h"

#include "expr.h"
#include "file.h"
#include "stop.h"

#include <inttypes.h>
#include <string.h>

#define CONVERT_AGAIN "run ds_to_universal.py again"
#define MIXES_UP "ds_to_universal.py mixes up the parameters under round_robin_gradients"

static qd_status take_master(qd_zero *zero, const qd_torch_container *file,
                             const qd_zero_parameter *parameter, qd_array *values) {
    bool is_bare = qd_torch_is_tensor(file->root);
    QD_TRY(qd_zero_stored_array(zero, file, is_bare ? file->root : qd_py_get(file->root, "param"), values));
    /* The state has the shapes of one rank's shares, and of a vocabulary with its padding. */
    if (!is_bare && (zero->is_tensor_parallel || qd_py_get(file->root, "vocab_tensor"))) return QD_OK;
    uint64_t n_elements = qd_shape_elements(values->shape, values->n_dims);
    if (n_elements != parameter->n_elements || zero->is_tensor_parallel)
        return qd_fail("it has %" PRIu64
                       " elements, which is not the whole parameter that %s lists; " CONVERT_AGAIN,
                       n_elements, zero->state_path);
    qd_view all = qd_run_view(0, n_elements);
    qd_array form = {
        .dtype = values->dtype, .n_dims = (uint32_t)parameter->n_dims, .shape = parameter->shape};
    return qd_expr_view(&zero->model->arena, values, &all, form, values);
}

static qd_status add_master(qd_zero *zero, const qd_zero_parameter *parameter, qd_torch_container *file) {
    if (!qd_is_inner_path(parameter->name))
        return qd_fail("%s: tensor '%s': its name leads out of the folder; do not trust this checkpoint",
                       zero->state_path, parameter->name);
    const char *path =
        qd_arena_format(&zero->model->arena, "%s/zero/%s/fp32.pt", zero->folder, parameter->name);
    QD_TRY(qd_zero_open_file(zero, path, "and it holds a parameter; copy it too, or " CONVERT_AGAIN, file));
    qd_array values;
    QD_TRY_IN(take_master(zero, file, parameter, &values), "%s", path);
    return qd_zero_add_weight(zero, parameter->name, values);
}

/* Only this file tells stage 1 from stage 2. */
static qd_status read_stage(qd_zero *zero, qd_torch_container *file) {
    const char *path = qd_arena_format(&zero->model->arena, "%s/zero/optimizer_state.pt", zero->folder);
    if (zero->is_stage_3 || !qd_py_is(qd_py_get(zero->state.root, "frozen_param_shapes"), QD_PY_NONE))
        return QD_OK;
    QD_TRY(qd_zero_open_file(zero, path, "and it tells whether frozen weights were left out; copy it too",
                             file));
    zero->lists_frozen = qd_zero_partitions_gradients(file->root);
    return QD_OK;
}

/* Under round_robin_gradients, ds_to_universal.py cuts the vectors as if their parameters were not reordered.
 * The config may be only a path, and later versions may be right, so the values decide where they can. */
static qd_status check_order(qd_zero *zero) {
    const qd_py *config = qd_py_get(zero->state.root, "ds_config");
    const qd_py *setting = qd_py_get(qd_py_get(config, "zero_optimization"), "round_robin_gradients");
    bool is_reordered = qd_py_is(setting, QD_PY_BOOL) && setting->integer;
    if (zero->is_stage_3 || (!is_reordered && qd_py_entries(config))) return QD_OK;
    if (zero->is_tensor_parallel)
        return is_reordered ? qd_fail("%s: " MIXES_UP "; have the trainer save the whole model", zero->folder)
                            : QD_OK;
    const char *name;
    QD_TRY(qd_zero_find_other_copy(zero, &name));
    if (!name) return QD_OK;
    return qd_fail("%s: tensor '%s': its master is not the weight that was trained, as " MIXES_UP
                   "; give the ZeRO checkpoint that it was made from",
                   zero->folder, name);
}

qd_status qd_zero_read_universal(qd_zero *zero, const qd_py *groups) {
    qd_torch_container file = {0};
    qd_status status = read_stage(zero, &file);
    qd_torch_container_close(&file);
    QD_TRY(status);
    for (size_t g = 0; g < qd_py_length(groups); g++) {
        const qd_py *shapes = qd_py_item(groups, g);
        for (size_t i = 0; i < qd_py_entries(shapes); i++) {
            qd_zero_parameter parameter;
            QD_TRY(qd_check_stop());
            QD_TRY(qd_zero_parameter_at(zero, shapes, i, &parameter));
            status = add_master(zero, &parameter, &file);
            qd_torch_container_close(&file);
            QD_TRY(status);
        }
    }
    return check_order(zero);
}
