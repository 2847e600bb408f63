/* A pickled tensor is a call to one of torch's `_rebuild` functions, perhaps inside others that make it a
 * Parameter or give it a class and attributes. */
#ifndef QD_TORCH_REBUILD_H
#define QD_TORCH_REBUILD_H

#include "torch.h"
#include "torch_container.h"

/* Where the function and the arguments of the innermost call are kept. */
typedef struct {
    qd_py **function, **arguments;
} qd_torch_call;

/* Of any kind, sparse and meta ones too. */
bool qd_torch_is_tensor(const qd_py *value);

/* Or a class of its own. */
bool qd_torch_has_attributes(const qd_py *tensor);

/* Refuses a tensor that has no dense data, by its kind. */
qd_status qd_torch_find_call(qd_py *tensor, qd_torch_call *call);

/* The view may still reach outside box.bytes. */
qd_status qd_torch_describe(const qd_torch_container *container, qd_py *tensor, qd_torch_bare *view);

/* Leaves a persistent None in place of the tensor's storage. `none` is one such value for all to share. */
qd_status qd_torch_detach(qd_py *tensor, qd_py *none);

/* Makes tensors that share their globals, which keeps the pickle small. It starts as zeros and an arena. */
typedef struct {
    qd_arena *arena;
    qd_py *typed_function, *untyped_function, *ordered_dict;
    qd_py *dtypes[QD_N_DTYPES], *first_ids[QD_N_DTYPES];
} qd_torch_builder;

/* The persistent value of a storage that holds the array alone. */
qd_status qd_torch_new_storage(qd_torch_builder *builder, const qd_array *array, const char *key,
                               qd_py **storage);

qd_py *qd_torch_new_ordered_dict(qd_torch_builder *builder);

/* Makes the call rebuild the array from such a storage. Whether it needs gradients stays as it was. */
qd_status qd_torch_attach(qd_torch_builder *builder, qd_torch_call call, const qd_array *array,
                          qd_py *storage);

qd_status qd_torch_new_tensor(qd_torch_builder *builder, const qd_array *array, qd_py *storage,
                              qd_py **tensor);

#endif
