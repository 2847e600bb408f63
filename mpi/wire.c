#include "wire.h"

#include "arithmetic.h"

#include <string.h>

void *qd_wire_bytes(qd_wire *wire, const void *bytes, size_t n_bytes) {
    size_t n_padded = qd_round_up(n_bytes, sizeof(uint64_t));
    if (wire->out) {
        qd_text_append(wire->out, bytes, n_bytes);
        qd_text_repeat(wire->out, '\0', n_padded - n_bytes);
        return (void *)bytes;
    }
    wire->in += n_padded;
    return wire->in - n_padded;
}

/* A pointer that was copied from another rank is good only for telling whether it is NULL. */
#define FOLLOW(pointer, call)                                                                                \
    do {                                                                                                     \
        if (!(pointer)) break;                                                                               \
        const void *followed = (call);                                                                       \
        if (!wire->out) (pointer) = (void *)followed;                                                        \
    } while (0)
#define FOLLOW_ITEMS(pointer, count)                                                                         \
    FOLLOW(pointer, qd_wire_bytes(wire, pointer, (count) * sizeof *(pointer)))
#define FOLLOW_STRING(pointer) FOLLOW_ITEMS(pointer, strlen(wire->out ? (pointer) : wire->in) + 1)

const qd_store *qd_wire_store(qd_wire *wire, const qd_store *original) {
    qd_store *store = qd_wire_bytes(wire, original, sizeof *store);
    FOLLOW_STRING(store->path);
    FOLLOW_STRING(store->label);
    return store;
}

static void wire_array(qd_wire *wire, qd_array *array) {
    FOLLOW_ITEMS(array->shape, array->n_dims);
    FOLLOW(array->store, qd_wire_store(wire, array->store));
    FOLLOW_STRING(array->dataset);
}

/* `checksums` and `reason` stay behind. */
static const qd_tensor *wire_tensor(qd_wire *wire, const qd_tensor *original) {
    qd_tensor *tensor = qd_wire_bytes(wire, original, sizeof *tensor);
    FOLLOW_STRING(tensor->name);
    FOLLOW_STRING(tensor->scheme);
    FOLLOW_ITEMS(tensor->shape, tensor->n_dims);
    FOLLOW_ITEMS(tensor->parts, tensor->n_parts);
    for (size_t i = 0; tensor->parts && i < tensor->n_parts; i++) wire_array(wire, &tensor->parts[i]);
    return tensor;
}

const qd_span *qd_wire_span(qd_wire *wire, const qd_span *original) {
    qd_span *span = qd_wire_bytes(wire, original, sizeof *span);
    FOLLOW(span->task.source, wire_tensor(wire, span->task.source));
    FOLLOW(span->task.target, wire_tensor(wire, span->task.target));
    FOLLOW_ITEMS(span->expected, span->n_slices);
    return span;
}
