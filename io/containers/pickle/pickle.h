/* Python's pickles as inert graphs of values. Nothing is imported or called: a class is its name, and an
 * instance is the record of how it would have been made. Graphs may share values and have cycles. */
#ifndef QD_PICKLE_H
#define QD_PICKLE_H

#include "reader.h"

enum { QD_PICKLE_MAX_STEPS = 100 * 1000 * 1000, QD_PICKLE_MAX_DEPTH = 2000 };
#define QD_PICKLE_MAX_BYTES ((uint64_t)2 << 30)

#define qd_pickle_fail_size() qd_fail("its pickle passes the limit of 2 GiB; save large arrays as tensors")
#define qd_pickle_fail_depth()                                                                               \
    qd_fail("its pickle's nesting passes the limit of %d levels; save a flatter structure",                  \
            QD_PICKLE_MAX_DEPTH)

typedef enum {
    QD_PY_NONE,
    QD_PY_BOOL, /* `integer` */
    QD_PY_INT,
    QD_PY_FLOAT,
    /* These have `count` bytes of `text`, and a NUL after them. */
    QD_PY_STRING,
    QD_PY_OLD_STRING, /* Python 2's */
    QD_PY_BYTES,
    QD_PY_BYTEARRAY,
    QD_PY_BIG_INT,      /* past 64 bits, in two's complement */
    QD_PY_BIG_INT_TEXT, /* past 64 bits, in decimal */
    QD_PY_GLOBAL,       /* "module.name" */
    /* These have `count` `items`. */
    QD_PY_TUPLE,
    QD_PY_LIST,
    QD_PY_SET,
    QD_PY_FROZENSET,
    QD_PY_DICT,       /* keys and values in turn */
    QD_PY_PERSISTENT, /* one: the id of something stored outside the pickle */
    QD_PY_CALL,       /* the slots below: callee(*arguments) */
    QD_PY_INSTANCE,   /* the slots below: callee.__new__(callee, *arguments) */
} qd_py_kind;

/* All but the first two may be NULL. */
enum {
    QD_PY_CALLEE,
    QD_PY_ARGUMENTS,
    QD_PY_KEYWORDS,
    QD_PY_ELEMENTS,
    QD_PY_ENTRIES,
    QD_PY_STATE,
    QD_PY_SLOTS
};

typedef struct qd_py qd_py;
struct qd_py {
    uint8_t kind;
    uint8_t marks; /* for whoever walks the graph; the highest bit is taken */
    uint32_t memo; /* the writer's */
    uint32_t count;
    union {
        uint32_t capacity;
        uint32_t n_module_bytes; /* of a global */
    };
    union {
        int64_t integer;
        double real;
        const char *text;
        qd_py **items;
    };
};

/* Parses the pickle that starts the range, of any protocol, into `arena`. *n_bytes, if asked for, is where
 * it ended. Messages give the cause alone, except that a failed read names its store. */
qd_status qd_pickle_parse(qd_reader *reader, qd_range range, qd_arena *arena, qd_py **root,
                          uint64_t *n_bytes);

/* Appends the graph as protocol 2 or 4. Protocol 2 spells newer types as calls, as Python does. */
qd_status qd_pickle_write(qd_py *root, int protocol, qd_text *out);

/* Accessors. Each accepts NULL or a value of another kind, and then gives NULL, 0 or false, so they chain. */

static inline bool qd_py_is(const qd_py *value, qd_py_kind kind) {
    return value && value->kind == kind;
}

/* A call or an instance. */
bool qd_py_is_object(const qd_py *value);

/* NULL too if it holds a NUL. */
const char *qd_py_string(const qd_py *value);

/* An integer that is not negative. */
bool qd_py_count(const qd_py *value, uint64_t *count);

/* Of a tuple, list or set, also one spelled as torch.Size(...) or set(...). */
size_t qd_py_length(const qd_py *sequence);
qd_py *qd_py_item(const qd_py *sequence, size_t index);

/* Such a sequence of at most QD_MAX_DIMS counts. */
bool qd_py_shape(const qd_py *sequence, uint64_t shape[QD_MAX_DIMS], size_t *n_dims);

/* Of a dict, or of an object with entries, such as an OrderedDict. qd_py_get searches them one by one. */
size_t qd_py_entries(const qd_py *dict);
qd_py *qd_py_key(const qd_py *dict, size_t index);
qd_py *qd_py_value(const qd_py *dict, size_t index);
qd_py *qd_py_get(const qd_py *dict, const char *key);

/* "torch.float32" */
const char *qd_py_global(const qd_py *value);

/* The global that makes an object. */
const char *qd_py_class(const qd_py *object);
bool qd_py_has_class(const qd_py *object, const char *name);
qd_py *qd_py_argument(const qd_py *object, size_t index);
qd_py *qd_py_state(const qd_py *object);

/* An entry of an object's state. */
qd_py *qd_py_attribute(const qd_py *object, const char *name);

/* Visits each persistent value once, and not the ids inside them. The visitor may change the value. */
qd_status qd_py_each_persistent(qd_py *root, qd_status (*visit)(void *context, qd_py *persistent),
                                void *context);

/* Constructors. They give NULL if memory runs out or if any part is NULL, so only the outermost result needs
 * QD_NEED. Use a value twice to share it: that keeps a pickle small. */

qd_py *qd_py_new(qd_arena *arena, qd_py_kind kind); /* None, or an empty container */
qd_py *qd_py_new_bool(qd_arena *arena, bool truth);
qd_py *qd_py_new_int(qd_arena *arena, int64_t integer);
qd_py *qd_py_new_text(qd_arena *arena, qd_py_kind kind, const void *bytes, size_t n_bytes);
qd_py *qd_py_new_string(qd_arena *arena, const char *string);
qd_py *qd_py_new_global(qd_arena *arena, const char *module, const char *name);
qd_py *qd_py_new_items(qd_arena *arena, qd_py_kind kind, qd_py *const *items, size_t n_items);
qd_py *qd_py_new_shape(qd_arena *arena, const uint64_t *shape, size_t n_dims); /* a tuple */
qd_py *qd_py_new_call(qd_arena *arena, qd_py *callee, qd_py *arguments);

/* As Python pickles a plain object or a dataclass: `state` is usually a dict of its attributes. */
qd_py *qd_py_new_instance(qd_arena *arena, qd_py *class_global, qd_py *state);

#define QD_PY_OF(arena, kind, ...)                                                                           \
    qd_py_new_items(arena, kind, (qd_py *[]){__VA_ARGS__}, sizeof((qd_py *[]){__VA_ARGS__}) / sizeof(qd_py *))
#define QD_PY_TUPLE_OF(arena, ...) QD_PY_OF(arena, QD_PY_TUPLE, __VA_ARGS__)
#define QD_PY_DICT_OF(arena, ...) QD_PY_OF(arena, QD_PY_DICT, __VA_ARGS__)

/* Add to a list, set or dict, or to an object's elements or entries. They fail if anything is NULL. */
qd_status qd_py_append(qd_arena *arena, qd_py *list, qd_py *item);
qd_status qd_py_put(qd_arena *arena, qd_py *dict, qd_py *key, qd_py *value);

#endif
