/* Writing a graph as a pickle. Protocol 2 keeps to the opcodes that torch's weights_only loader knows. */
#include "pickle.h"

#include "arithmetic.h"
#include "pickle_escapes.h"
#include "pickle_opcodes.h"

#include <stdlib.h>
#include <string.h>

/* An object's entries lie two values below it, and a rebuilt tensor may be deeper than its original. */
enum { BATCH_ITEMS = 1000, MAX_DEPTH = 4 * QD_PICKLE_MAX_DEPTH };

typedef struct {
    qd_text *out;
    bool is_modern;
    size_t depth;
    QD_LIST(qd_py *) memo;
} writer;

static void put(writer *w, int opcode, uint64_t operand, size_t width) {
    unsigned char bytes[9] = {(unsigned char)opcode};
    memcpy(bytes + 1, &operand, sizeof operand);
    qd_text_append(w->out, bytes, 1 + width);
}

static void put_op(writer *w, int opcode) {
    put(w, opcode, 0, 0);
}

static void put_indexed(writer *w, int short_opcode, int long_opcode, uint64_t number) {
    put(w, number <= UINT8_MAX ? short_opcode : long_opcode, number, number <= UINT8_MAX ? 1 : 4);
}

static void put_counted(writer *w, int short_opcode, int long_opcode, const qd_py *value) {
    put_indexed(w, short_opcode, long_opcode, value->count);
    qd_text_append(w->out, value->text, value->count);
}

static void put_string(writer *w, const char *text, size_t n_bytes) {
    put(w, OP_BINUNICODE, n_bytes, 4);
    qd_text_append(w->out, text, n_bytes);
}

static void put_int(writer *w, int64_t integer) {
    uint64_t bits = (uint64_t)integer;
    if (bits <= UINT8_MAX) {
        put(w, OP_BININT1, bits, 1);
    } else if (integer >= INT32_MIN && integer <= INT32_MAX) {
        put(w, OP_BININT, bits, 4);
    } else {
        put(w, OP_LONG1, sizeof bits, 1);
        qd_text_append(w->out, &bits, sizeof bits);
    }
}

static void put_bytes(writer *w, const qd_py *value) {
    if (w->is_modern) {
        put_counted(w, OP_SHORT_BINBYTES, OP_BINBYTES, value);
        return;
    }
    const unsigned char *bytes = (const unsigned char *)value->text;
    uint64_t n_encoded = value->count;
    for (size_t i = 0; i < value->count; i++) n_encoded += bytes[i] >= 0x80;
    qd_text_add(w->out, "c_codecs\nencode\n");
    put(w, OP_BINUNICODE, n_encoded, 4);
    for (size_t i = 0; i < value->count; i++) qd_text_add_code_point(w->out, bytes[i]);
    put_string(w, "latin1", strlen("latin1"));
    put_op(w, OP_TUPLE2);
    put_op(w, OP_REDUCE);
}

/* Protocol 2 reaches a nested class through getattr. */
static void put_global(writer *w, const qd_py *value) {
    const char *name = value->text + value->n_module_bytes + 1;
    for (const char *dot = name; !w->is_modern && (dot = strchr(dot, '.')); dot++)
        qd_text_add(w->out, "cbuiltins\ngetattr\n");
    size_t length = strcspn(name, w->is_modern ? "" : ".");
    qd_text_format(w->out, "c%.*s\n%.*s\n", (int)value->n_module_bytes, value->text, (int)length, name);
    while (name[length]) {
        name += length + 1;
        put_string(w, name, length = strcspn(name, "."));
        put_op(w, OP_TUPLE2);
        put_op(w, OP_REDUCE);
    }
}

static qd_status remember(writer *w, qd_py *value) {
    put_indexed(w, OP_BINPUT, OP_LONG_BINPUT, w->memo.count);
    QD_APPEND(w->memo, value);
    value->memo = (uint32_t)w->memo.count;
    return QD_OK;
}

static void put_reference(writer *w, const qd_py *value) {
    put_indexed(w, OP_BINGET, OP_LONG_BINGET, value->memo - 1);
}

static qd_status put_value(writer *w, qd_py *value);

static qd_status put_batches(writer *w, const qd_py *container, int opcode) {
    for (size_t first = 0; container && first < container->count; first += BATCH_ITEMS) {
        put_op(w, OP_MARK);
        for (size_t i = first; i < qd_min(first + BATCH_ITEMS, container->count); i++)
            QD_TRY(put_value(w, container->items[i]));
        put_op(w, opcode);
    }
    return QD_OK;
}

/* It is remembered while empty, so that its items can refer to it. */
static qd_status put_mutable(writer *w, qd_py *value, int empty_opcode, int adding_opcode) {
    put_op(w, empty_opcode);
    QD_TRY(remember(w, value));
    return put_batches(w, value, adding_opcode);
}

static qd_status put_tuple(writer *w, const qd_py *value) {
    static const int short_opcodes[] = {OP_EMPTY_TUPLE, OP_TUPLE1, OP_TUPLE2, OP_TUPLE3};
    bool is_short = value->count < QD_COUNT(short_opcodes);
    if (!is_short) put_op(w, OP_MARK);
    for (size_t i = 0; i < value->count; i++) QD_TRY(put_value(w, value->items[i]));
    put_op(w, is_short ? short_opcodes[value->count] : OP_TUPLE);
    return QD_OK;
}

static qd_status put_builtin_call(writer *w, const char *name, const qd_py *value) {
    qd_text_format(w->out, "cbuiltins\n%s\n", name);
    if (value->kind == QD_PY_BYTEARRAY) {
        put_bytes(w, value);
    } else {
        put_op(w, OP_EMPTY_LIST);
        QD_TRY(put_batches(w, value, OP_APPENDS));
    }
    put_op(w, OP_TUPLE1);
    put_op(w, OP_REDUCE);
    return QD_OK;
}

static qd_status put_call(writer *w, const qd_py *object) {
    for (size_t slot = 0; slot <= QD_PY_KEYWORDS && object->items[slot]; slot++)
        QD_TRY(put_value(w, object->items[slot]));
    int new_opcode = object->items[QD_PY_KEYWORDS] ? OP_NEWOBJ_EX : OP_NEWOBJ;
    put_op(w, object->kind == QD_PY_CALL ? OP_REDUCE : new_opcode);
    return QD_OK;
}

static qd_status put_contents(writer *w, const qd_py *object) {
    QD_TRY(put_batches(w, object->items[QD_PY_ELEMENTS], OP_APPENDS));
    QD_TRY(put_batches(w, object->items[QD_PY_ENTRIES], OP_SETITEMS));
    if (!object->items[QD_PY_STATE]) return QD_OK;
    QD_TRY(put_value(w, object->items[QD_PY_STATE]));
    put_op(w, OP_BUILD);
    return QD_OK;
}

static qd_status put_new(writer *w, qd_py *value) {
    switch ((qd_py_kind)value->kind) {
    case QD_PY_NONE:
        put_op(w, OP_NONE);
        return QD_OK;
    case QD_PY_BOOL:
        put_op(w, value->integer ? OP_NEWTRUE : OP_NEWFALSE);
        return QD_OK;
    case QD_PY_INT:
        put_int(w, value->integer);
        return QD_OK;
    case QD_PY_FLOAT:
        put(w, OP_BINFLOAT, __builtin_bswap64((uint64_t)value->integer), 8);
        return QD_OK;
    case QD_PY_LIST:
        return put_mutable(w, value, OP_EMPTY_LIST, OP_APPENDS);
    case QD_PY_DICT:
        return put_mutable(w, value, OP_EMPTY_DICT, OP_SETITEMS);
    case QD_PY_STRING:
        put_string(w, value->text, value->count);
        break;
    case QD_PY_OLD_STRING:
        put_counted(w, OP_SHORT_BINSTRING, OP_BINSTRING, value);
        break;
    case QD_PY_BIG_INT:
        put_counted(w, OP_LONG1, OP_LONG4, value);
        break;
    case QD_PY_BIG_INT_TEXT:
        qd_text_format(w->out, "L%sL\n", value->text);
        break;
    case QD_PY_BYTES:
        put_bytes(w, value);
        break;
    case QD_PY_GLOBAL:
        put_global(w, value);
        break;
    case QD_PY_BYTEARRAY:
        QD_TRY(put_builtin_call(w, "bytearray", value));
        break;
    case QD_PY_SET:
        QD_TRY(put_builtin_call(w, "set", value));
        break;
    case QD_PY_FROZENSET:
        QD_TRY(put_builtin_call(w, "frozenset", value));
        break;
    case QD_PY_TUPLE:
        QD_TRY(put_tuple(w, value));
        if (value->count == 0) return QD_OK;
        break;
    case QD_PY_PERSISTENT:
        QD_TRY(put_value(w, value->items[0]));
        put_op(w, OP_BINPERSID);
        break;
    case QD_PY_CALL:
    case QD_PY_INSTANCE:
        QD_TRY(put_call(w, value));
        break;
    }
    if (value->memo) {
        /* One of its parts led back to it and has made it already. */
        put_op(w, OP_POP);
        put_reference(w, value);
        return QD_OK;
    }
    QD_TRY(remember(w, value));
    return qd_py_is_object(value) ? put_contents(w, value) : QD_OK;
}

static qd_status put_value(writer *w, qd_py *value) {
    if (value->memo) {
        put_reference(w, value);
        return QD_OK;
    }
    if (w->depth >= MAX_DEPTH) return qd_pickle_fail_depth();
    if (w->out->length > QD_PICKLE_MAX_BYTES)
        return qd_fail("its pickle would pass the limit of 2 GiB; choose another format");
    w->depth++;
    QD_TRY(put_new(w, value));
    w->depth--;
    return qd_text_status(w->out);
}

qd_status qd_pickle_write(qd_py *root, int protocol, qd_text *out) {
    writer w = {.out = out, .is_modern = protocol >= 4};
    put(&w, OP_PROTO, (uint64_t)protocol, 1);
    qd_status status = put_value(&w, root);
    put_op(&w, OP_STOP);
    for (size_t i = 0; i < w.memo.count; i++) w.memo.items[i]->memo = 0;
    free(w.memo.items);
    return status == QD_OK ? qd_text_status(out) : status;
}
