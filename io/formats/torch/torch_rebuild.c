#include "torch_rebuild.h"

#include "arithmetic.h"
#include "file.h"

#include <string.h>

#define UTILS "torch._utils"
#define TYPED_FUNCTION "_rebuild_tensor_v2"
#define UNTYPED_FUNCTION "_rebuild_tensor_v3"

/* The arguments of those two. Only the untyped one has a dtype. Flags may follow. */
enum { STORAGE, OFFSET, SHAPE, STRIDES, REQUIRES_GRAD, HOOKS, DTYPE };

/* Those of _rebuild_from_type, which calls the function and gives its result the class. */
enum { TYPE_FUNCTION, TYPE_CLASS, TYPE_ARGUMENTS };

enum { MAX_WRAPPERS = 8 };

#define malformed() qd_fail("its description in the pickle is malformed; " QD_DAMAGED)

bool qd_torch_is_tensor(const qd_py *value) {
    const char *name = qd_py_class(value);
    return name && qd_starts_with(name, "torch.") &&
           (strstr(name, "._rebuild_") ||
            (strcmp(name, "torch.nn.parameter.Parameter") == 0 && qd_py_argument(value, 0)));
}

bool qd_torch_has_attributes(const qd_py *tensor) {
    const char *name = qd_py_class(tensor);
    return strstr(name, "_with_state") || strstr(name, "_from_type");
}

static qd_status refuse(const char *function) {
    static const struct {
        const char *word, *cause;
    } kinds[] = {
        {"sparse", "it is a sparse tensor, and qdist reads dense ones; save its .to_dense()"},
        {"meta", "it is a meta tensor, which has no data; save the model after loading its weights"},
        {"qtensor", "it is one of torch's quantized tensors; save its .dequantize()"},
        {"nested", "it is a nested tensor; save its .unbind()"},
        {"wrapper_subclass", "it is of a subclass that wraps other tensors, such as DTensor; save plain "
                             "tensors, or a distributed checkpoint"},
    };
    for (size_t i = 0; i < QD_COUNT(kinds); i++)
        if (strstr(function, kinds[i].word)) return qd_fail("%s", kinds[i].cause);
    return qd_fail("it is made by %s, which qdist does not know; save it as a plain CPU tensor", function);
}

static qd_torch_call call_of(qd_py *object) {
    return (qd_torch_call){.function = &object->items[QD_PY_CALLEE],
                           .arguments = &object->items[QD_PY_ARGUMENTS]};
}

qd_status qd_torch_find_call(qd_py *tensor, qd_torch_call *call) {
    static const char *const wrappers[] = {UTILS "._rebuild_parameter*", "torch.nn.parameter.Parameter",
                                           UTILS "._rebuild_device_tensor_from_cpu_tensor", NULL};
    *call = call_of(tensor);
    for (size_t depth = 0; depth < MAX_WRAPPERS; depth++) {
        const char *function = qd_py_global(*call->function);
        qd_py *arguments = *call->arguments;
        if (!function || !qd_py_is(arguments, QD_PY_TUPLE)) break;
        if (qd_starts_with(function, UTILS "._rebuild_tensor"))
            return arguments->count > STRIDES ? QD_OK : malformed();
        if (strstr(function, "._rebuild_from_type")) {
            if (arguments->count <= TYPE_ARGUMENTS) break;
            *call = (qd_torch_call){.function = &arguments->items[TYPE_FUNCTION],
                                    .arguments = &arguments->items[TYPE_ARGUMENTS]};
        } else if (qd_matches_any(function, wrappers)) {
            if (!qd_py_is_object(qd_py_item(arguments, 0))) break;
            *call = call_of(arguments->items[0]);
        } else {
            return refuse(function);
        }
    }
    return malformed();
}

static bool is_true(const qd_py *value) {
    return qd_py_is(value, QD_PY_BOOL) && value->integer;
}

static qd_status read_flags(const qd_py *flags, qd_torch_bare *view) {
    if (qd_py_entries(flags) > 2) return malformed();
    if (is_true(qd_py_get(flags, "conj"))) view->box.flags |= QD_BOX_CONJUGATED;
    if (!is_true(qd_py_get(flags, "neg"))) return QD_OK;
    view->box.flags |= QD_BOX_NEGATED;
    if (qd_dtype_is_wide_float(view->dtype) || view->dtype == QD_C64) return QD_OK;
    return qd_fail("it is a negated view of %s values; save its .resolve_neg()", qd_dtype_name(view->dtype));
}

qd_status qd_torch_describe(const qd_torch_container *container, qd_py *tensor, qd_torch_bare *view) {
    qd_torch_call call;
    QD_TRY(qd_torch_find_call(tensor, &call));
    const qd_py *arguments = *call.arguments;
    size_t n_strides;
    uint64_t offset, offset_bytes;
    if (qd_py_length(arguments->items[SHAPE]) > QD_MAX_DIMS)
        return qd_fail("it passes the limit of %d axes; reshape it", QD_MAX_DIMS);
    if (!qd_py_count(arguments->items[OFFSET], &offset) ||
        !qd_py_shape(arguments->items[SHAPE], view->shape, &view->n_dims) ||
        !qd_py_shape(arguments->items[STRIDES], view->strides, &n_strides) || n_strides != view->n_dims)
        return qd_fail("its view has a negative or malformed offset, shape or stride; " QD_DAMAGED);

    qd_torch_storage *storage;
    qd_range bytes;
    QD_TRY(qd_torch_container_find(container, arguments->items[STORAGE], &storage, &bytes));
    bool is_untyped = qd_ends_with((*call.function)->text, UNTYPED_FUNCTION);
    QD_TRY(qd_torch_dtype(
        is_untyped ? qd_py_global(qd_py_item(arguments, DTYPE)) : storage->element.dtype_name, &view->dtype));
    if (!qd_multiply(offset, qd_dtype_bytes(view->dtype, 1), &offset_bytes) ||
        offset_bytes > bytes.size_bytes)
        offset_bytes = bytes.size_bytes;
    view->box = (qd_box){.bytes = qd_subrange(bytes, offset_bytes, bytes.size_bytes - offset_bytes),
                         .extent = view->shape,
                         .strides = view->strides,
                         .flags = container->is_big_endian ? QD_BOX_BIG_ENDIAN : 0,
                         .crc = storage->crc};
    return read_flags(qd_py_item(arguments, DTYPE + (size_t)is_untyped), view);
}

qd_status qd_torch_detach(qd_py *tensor, qd_py *none) {
    qd_torch_call call;
    QD_TRY(qd_torch_find_call(tensor, &call));
    (*call.arguments)->items[STORAGE] = none;
    return QD_OK;
}

static qd_py *global(qd_torch_builder *builder, qd_py **kept, const char *module, const char *name) {
    return *kept ? *kept : (*kept = qd_py_new_global(builder->arena, module, name));
}

qd_status qd_torch_new_storage(qd_torch_builder *builder, const qd_array *array, const char *key,
                               qd_py **storage) {
    qd_arena *arena = builder->arena;
    const char *dtype, *typed_class = qd_torch_storage_class(array->dtype);
    QD_TRY(qd_torch_dtype_name(array->dtype, &dtype));
    QD_NEED(global(builder, &builder->dtypes[array->dtype], "torch", dtype));
    uint64_t count = typed_class ? qd_shape_elements(array->shape, array->n_dims) : qd_array_bytes(array);
    qd_py *id, **first = &builder->first_ids[array->dtype];
    if (*first) {
        qd_py **shared = (*first)->items;
        id = QD_PY_TUPLE_OF(arena, shared[QD_ID_TAG], shared[QD_ID_CLASS], qd_py_new_string(arena, key),
                            shared[QD_ID_DEVICE], qd_py_new_int(arena, (int64_t)count));
    } else {
        qd_py *storage_class = typed_class ? qd_py_new_global(arena, "torch", typed_class)
                                           : qd_py_new_global(arena, "torch.storage", "UntypedStorage");
        id = *first = qd_torch_new_id(arena, storage_class, key, count);
    }
    QD_NEED(*storage = QD_PY_OF(arena, QD_PY_PERSISTENT, id));
    return QD_OK;
}

qd_py *qd_torch_new_ordered_dict(qd_torch_builder *builder) {
    return qd_py_new_call(builder->arena,
                          global(builder, &builder->ordered_dict, "collections", "OrderedDict"),
                          qd_py_new(builder->arena, QD_PY_TUPLE));
}

qd_status qd_torch_attach(qd_torch_builder *builder, qd_torch_call call, const qd_array *array,
                          qd_py *storage) {
    qd_arena *arena = builder->arena;
    uint64_t strides[QD_MAX_DIMS], stride = 1;
    for (size_t i = array->n_dims; i-- > 0; stride *= qd_max(array->shape[i], 1)) strides[i] = stride;
    qd_py *arguments[] = {
        [STORAGE] = storage,
        [OFFSET] = qd_py_new_int(arena, 0),
        [SHAPE] = qd_py_new_shape(arena, array->shape, array->n_dims),
        [STRIDES] = qd_py_new_shape(arena, strides, array->n_dims),
        [REQUIRES_GRAD] = qd_py_new_bool(arena, is_true(qd_py_item(*call.arguments, REQUIRES_GRAD))),
        [HOOKS] = qd_torch_new_ordered_dict(builder),
        [DTYPE] = builder->dtypes[array->dtype],
    };
    bool is_typed = qd_torch_storage_class(array->dtype) != NULL;
    QD_NEED(*call.function = is_typed ? global(builder, &builder->typed_function, UTILS, TYPED_FUNCTION)
                                      : global(builder, &builder->untyped_function, UTILS, UNTYPED_FUNCTION));
    QD_NEED(*call.arguments = qd_py_new_items(arena, QD_PY_TUPLE, arguments, QD_COUNT(arguments) - is_typed));
    return QD_OK;
}

qd_status qd_torch_new_tensor(qd_torch_builder *builder, const qd_array *array, qd_py *storage,
                              qd_py **tensor) {
    qd_py blank = {QD_PY_TUPLE};
    QD_NEED(*tensor = qd_py_new_call(builder->arena, &blank, &blank));
    return qd_torch_attach(builder, call_of(*tensor), array, storage);
}
