#include "roles.h"

enum { MIN_MATRIX_ELEMENTS = 4096 };

const char *qd_reason_for_floats(qd_identity identity) {
    if (identity.is_optimizer_state) return "optimizer state";
    if (identity.parameter == QD_PARAMETER_SCALE) return "scale";
    if (identity.parameter == QD_PARAMETER_BIAS || identity.role == QD_ROLE_CHOICE_BIAS) return "bias";
    if (qd_is_norm(identity.role)) return "norm";
    if (identity.role == QD_ROLE_ROUTER || identity.role == QD_ROLE_SHARED_ROUTER) return "router";
    return identity.parameter == QD_PARAMETER_BUFFER ? "buffer" : NULL;
}

const char *qd_reason_to_spare(const qd_tensor *tensor) {
    if (qd_dtype_is_integer(tensor->dtype)) return "integer";
    if (!qd_dtype_is_wide_float(tensor->dtype)) return "narrow or complex type";
    const char *reason = qd_reason_for_floats(tensor->identity);
    if (reason) return reason;
    size_t n_stack_axes = tensor->identity.stacks_layers, n_dims = tensor->n_dims - n_stack_axes;
    if (n_dims < 2) return "not a matrix";
    return qd_shape_elements(tensor->shape + n_stack_axes, n_dims) < MIN_MATRIX_ELEMENTS ? "small" : NULL;
}

qd_matrix qd_matrix_of(const qd_tensor *tensor) {
    return (qd_matrix){.dtype = tensor->dtype,
                       .view = tensor->view,
                       .inputs_first = tensor->identity.is_inputs_first,
                       .has_touchy_columns = tensor->identity.has_touchy_columns};
}

const qd_spec *qd_keeping_groups(const qd_tensor *tensor, const qd_spec *asked) {
    const qd_spec *own = tensor->scheme;
    bool is_open =
        !asked->next && !asked->group && !asked->axis && asked->is_asymmetric <= own->is_asymmetric;
    return tensor->packing && is_open && asked->row == own->row && !qd_scheme_of(own)->is_plain ? own : asked;
}
