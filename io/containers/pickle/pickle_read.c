/* A pickle is a program for a stack machine. This one only records what the program would have built.
 *
 * Each opcode pushes a value, or pops some and pushes what they make. A mark notes the stack's height, so
 * that a later opcode can take everything above it, and nothing below a mark can be popped. The memo numbers
 * values for later use, which is how a graph comes to share values or have cycles. STOP gives the top value.
 *
 * Where Python would import a class, call it or set an object's state, this keeps the name, the arguments or
 * the state in a node. A persistent id, which is how torch refers to a storage, stays a node too.
 *
 * A few bytes can ask for much work, so steps, the stack, marks and the memo all have limits, and no string
 * is allocated before the file is known to hold it. */
#include "pickle.h"

#include "arithmetic.h"
#include "file.h"
#include "pickle_escapes.h"
#include "pickle_opcodes.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    BUFFER_BYTES = 16384,
    LAST_PROTOCOL = 5,
    MAX_STACK_VALUES = 4 * 1000 * 1000,
    MAX_GLOBAL_BYTES = 1024,
    MEMO_SLACK = 256,
};

typedef struct {
    qd_reader *reader;
    qd_range range;
    qd_arena *arena;
    uint64_t at, n_steps;
    QD_LIST(qd_py *) stack, memo;
    QD_LIST(size_t) marks;
    qd_text line, unescaped;
    qd_py *small_ints[256], *none, *bools[2], *empty_tuple;
    unsigned char *buffer;
    uint64_t buffer_start, buffer_end;
} parser;

#define malformed(p, cause) qd_fail("its pickle %s at byte %" PRIu64 "; " QD_DAMAGED, cause, (p)->at)

static qd_status check_room(const parser *p, uint64_t n_bytes) {
    if (!qd_within(p->at, n_bytes, p->range.size_bytes))
        return qd_fail("its pickle is truncated; copy or download it again");
    if (!qd_within(p->at, n_bytes, QD_PICKLE_MAX_BYTES)) return qd_pickle_fail_size();
    return QD_OK;
}

static qd_status take(parser *p, void *bytes, uint64_t n_bytes) {
    QD_TRY(check_room(p, n_bytes));
    for (unsigned char *out = bytes; n_bytes > 0;) {
        if (p->at == p->buffer_end) {
            uint64_t n_read = qd_min(BUFFER_BYTES, p->range.size_bytes - p->at);
            QD_TRY(qd_range_read(p->reader, p->range, p->at, n_read, p->buffer));
            p->buffer_start = p->at;
            p->buffer_end = p->at + n_read;
        }
        uint64_t n = qd_min(n_bytes, p->buffer_end - p->at);
        memcpy(out, p->buffer + (p->at - p->buffer_start), n);
        out += n;
        p->at += n;
        n_bytes -= n;
    }
    return QD_OK;
}

static qd_status take_number(parser *p, size_t width, uint64_t *number) {
    *number = 0;
    return take(p, number, width);
}

static qd_status take_line(parser *p, qd_text *line) {
    line->length = 0;
    qd_text_add(line, "");
    for (;;) {
        char byte = 0;
        QD_TRY(take(p, &byte, 1));
        if (byte == '\n' || line->failed) return qd_text_status(line);
        qd_text_append(line, &byte, 1);
    }
}

static qd_status push(parser *p, qd_py *value) {
    QD_NEED(value);
    if (p->stack.count >= MAX_STACK_VALUES)
        return qd_fail("its pickle passes the limit of %d values in one tuple; save them as a tensor",
                       MAX_STACK_VALUES);
    QD_APPEND(p->stack, value);
    return QD_OK;
}

static size_t n_above_mark(const parser *p) {
    return p->stack.count - (p->marks.count ? p->marks.items[p->marks.count - 1] : 0);
}

/* *values stays valid until the next push. */
static qd_status pop(parser *p, size_t n_values, qd_py ***values) {
    if (n_above_mark(p) < n_values) return malformed(p, "lacks a value");
    p->stack.count -= n_values;
    *values = p->stack.items + p->stack.count;
    return QD_OK;
}

static qd_status pop_to_mark(parser *p, qd_py ***values, size_t *n_values) {
    if (p->marks.count == 0) return malformed(p, "lacks a mark");
    QD_TRY(pop(p, *n_values = n_above_mark(p), values));
    p->marks.count--;
    return QD_OK;
}

static qd_status peek(parser *p, qd_py **top) {
    if (n_above_mark(p) == 0) return malformed(p, "lacks a value");
    *top = p->stack.items[p->stack.count - 1];
    return QD_OK;
}

static qd_status push_constant(parser *p, qd_py **kept, qd_py_kind kind, int64_t integer) {
    if (!*kept) {
        QD_NEED(*kept = qd_py_new(p->arena, kind));
        (*kept)->integer = integer;
    }
    return push(p, *kept);
}

static qd_status push_int(parser *p, int64_t integer) {
    if ((uint64_t)integer >= QD_COUNT(p->small_ints)) return push(p, qd_py_new_int(p->arena, integer));
    return push_constant(p, &p->small_ints[integer], QD_PY_INT, integer);
}

static qd_status read_binary_int(parser *p, size_t width) {
    uint64_t bits;
    QD_TRY(take_number(p, width, &bits));
    return push_int(p, (int32_t)(uint32_t)bits);
}

static qd_status read_counted(parser *p, size_t count_width, qd_py_kind kind) {
    uint64_t n_bytes;
    QD_TRY(take_number(p, count_width, &n_bytes));
    if (kind == QD_PY_BIG_INT && n_bytes <= sizeof(uint64_t)) {
        uint64_t bits, sign = n_bytes ? (uint64_t)1 << (8 * n_bytes - 1) : 0;
        QD_TRY(take_number(p, n_bytes, &bits));
        return push_int(p, (int64_t)((bits ^ sign) - sign));
    }
    QD_TRY(check_room(p, n_bytes));
    char *text;
    QD_NEW(p->arena, text, n_bytes + 1);
    qd_py *value = qd_py_new(p->arena, kind);
    QD_TRY(push(p, value));
    value->text = text;
    value->count = (uint32_t)n_bytes;
    return take(p, text, n_bytes);
}

static qd_status read_decimal(parser *p) {
    QD_TRY(take_line(p, &p->line));
    const char *text = p->line.data;
    if (strcmp(text, "00") == 0 || strcmp(text, "01") == 0)
        return push_constant(p, &p->bools[text[1] - '0'], QD_PY_BOOL, text[1] - '0');
    char *end;
    errno = 0;
    int64_t integer = strtoll(text, &end, 10);
    if (end == text || end[*end == 'L']) return malformed(p, "has a bad integer");
    if (errno != ERANGE) return push_int(p, integer);
    return push(p, qd_py_new_text(p->arena, QD_PY_BIG_INT_TEXT, text, (size_t)(end - text)));
}

static qd_status read_float(parser *p, bool is_binary) {
    qd_py *value = qd_py_new(p->arena, QD_PY_FLOAT);
    QD_TRY(push(p, value));
    if (is_binary) {
        uint64_t bits;
        QD_TRY(take_number(p, sizeof bits, &bits));
        bits = __builtin_bswap64(bits);
        memcpy(&value->real, &bits, sizeof bits);
        return QD_OK;
    }
    QD_TRY(take_line(p, &p->line));
    char *end;
    value->real = strtod(p->line.data, &end);
    return end == p->line.data || *end ? malformed(p, "has a bad float") : QD_OK;
}

static qd_status read_escaped(parser *p, qd_py_kind kind) {
    QD_TRY(take_line(p, &p->line));
    qd_text *out = &p->unescaped;
    out->length = 0;
    if (!(kind == QD_PY_STRING ? qd_unescape_unicode : qd_unescape_quoted)(&p->line, out))
        return malformed(p, "has a bad string");
    QD_TRY(qd_text_status(out));
    return push(p, qd_py_new_text(p->arena, kind, out->data, out->length));
}

static qd_status push_global(parser *p, const char *module, const char *name) {
    if (!module || !name || strlen(module) + strlen(name) > MAX_GLOBAL_BYTES || strchr(module, '\n') ||
        strchr(name, '\n'))
        return malformed(p, "has a bad class name");
    /* Two short opcodes can make a long name, so its length counts towards the limit. */
    p->n_steps += (strlen(module) + strlen(name)) / sizeof(qd_py);
    return push(p, qd_py_new_global(p->arena, module, name));
}

static qd_status read_global(parser *p) {
    QD_TRY(take_line(p, &p->unescaped));
    QD_TRY(take_line(p, &p->line));
    return push_global(p, p->unescaped.data, p->line.data);
}

/* A width of 0 means a line of text. */
static qd_status take_memo_index(parser *p, size_t width, uint64_t *index) {
    if (width) return take_number(p, width, index);
    QD_TRY(take_line(p, &p->line));
    *index = strtoull(p->line.data, NULL, 10);
    return QD_OK;
}

static qd_status remember(parser *p, uint64_t index) {
    qd_py *top;
    QD_TRY(peek(p, &top));
    if (index > p->n_steps + MEMO_SLACK) return malformed(p, "has a bad memo index");
    while (p->memo.count <= index) QD_APPEND(p->memo, NULL);
    p->memo.items[index] = top;
    return QD_OK;
}

static qd_status read_put(parser *p, size_t width) {
    uint64_t index;
    QD_TRY(take_memo_index(p, width, &index));
    return remember(p, index);
}

static qd_status read_get(parser *p, size_t width) {
    uint64_t index;
    QD_TRY(take_memo_index(p, width, &index));
    if (index >= p->memo.count || !p->memo.items[index]) return malformed(p, "refers to no value");
    return push(p, p->memo.items[index]);
}

enum { TO_MARK = -1 };

static qd_status pop_some(parser *p, int wanted, qd_py ***values, size_t *n_values) {
    return wanted == TO_MARK ? pop_to_mark(p, values, n_values) : pop(p, *n_values = (size_t)wanted, values);
}

static qd_status collect(parser *p, int wanted, qd_py_kind kind) {
    qd_py **values;
    size_t n_values;
    QD_TRY(pop_some(p, wanted, &values, &n_values));
    if (kind == QD_PY_DICT && n_values % 2) return malformed(p, "has a key without a value");
    return push(p, qd_py_new_items(p->arena, kind, values, n_values));
}

static qd_status extend(parser *p, int wanted, qd_py_kind kind) {
    qd_py **values, *target;
    size_t n_values;
    QD_TRY(pop_some(p, wanted, &values, &n_values));
    QD_TRY(peek(p, &target));
    if (target->kind != kind && !qd_py_is_object(target)) return malformed(p, "adds to the wrong type");
    if (kind == QD_PY_DICT && n_values % 2) return malformed(p, "has a key without a value");
    for (size_t i = 0; i < n_values; i += kind == QD_PY_DICT ? 2 : 1)
        QD_TRY(kind == QD_PY_DICT ? qd_py_put(p->arena, target, values[i], values[i + 1])
                                  : qd_py_append(p->arena, target, values[i]));
    return QD_OK;
}

/* Python 2 gave an OrderedDict its entries as an argument, in a list of pairs. */
static qd_status adopt_pairs(parser *p, qd_py *object) {
    const qd_py *pairs = qd_py_argument(object, 0);
    if (!qd_py_is(pairs, QD_PY_LIST) || !qd_py_has_class(object, "collections.OrderedDict")) return QD_OK;
    p->n_steps += pairs->count;
    for (size_t i = 0; i < pairs->count; i++) {
        const qd_py *pair = pairs->items[i];
        if (qd_py_length(pair) != 2) return malformed(p, "has a key without a value");
        QD_TRY(qd_py_put(p->arena, object, qd_py_item(pair, 0), qd_py_item(pair, 1)));
    }
    QD_NEED(object->items[QD_PY_ARGUMENTS] = qd_py_new(p->arena, QD_PY_TUPLE));
    return QD_OK;
}

static qd_status push_object(parser *p, qd_py_kind kind, qd_py *callee, qd_py *arguments, qd_py *keywords) {
    qd_py *object = qd_py_new_call(p->arena, callee, arguments);
    QD_TRY(push(p, object));
    object->kind = (uint8_t)kind;
    object->items[QD_PY_KEYWORDS] = keywords;
    if (arguments->kind != QD_PY_TUPLE || (keywords && keywords->kind != QD_PY_DICT))
        return malformed(p, "has a call with bad arguments");
    return adopt_pairs(p, object);
}

static qd_status read_call(parser *p, qd_py_kind kind, bool has_keywords) {
    qd_py **values;
    QD_TRY(pop(p, 2 + (size_t)has_keywords, &values));
    return push_object(p, kind, values[0], values[1], has_keywords ? values[2] : NULL);
}

/* Python 2's old-style classes: the class comes before its arguments, or is named after them. */
static qd_status read_old_instance(parser *p, bool is_named) {
    if (is_named) QD_TRY(read_global(p));
    qd_py **values;
    size_t n_values;
    QD_TRY(pop_to_mark(p, &values, &n_values));
    if (n_values == 0) return malformed(p, "lacks a value");
    return push_object(p, n_values > 1 ? QD_PY_CALL : QD_PY_INSTANCE, values[is_named ? n_values - 1 : 0],
                       qd_py_new_items(p->arena, QD_PY_TUPLE, values + !is_named, n_values - 1), NULL);
}

static qd_status read_build(parser *p) {
    qd_py **state, *object;
    QD_TRY(pop(p, 1, &state));
    QD_TRY(peek(p, &object));
    if (!qd_py_is_object(object) || qd_py_state(object)) return malformed(p, "has a state without an object");
    object->items[QD_PY_STATE] = *state;
    return QD_OK;
}

static qd_status read_mark(parser *p) {
    if (p->marks.count >= QD_PICKLE_MAX_DEPTH) return qd_pickle_fail_depth();
    QD_APPEND(p->marks, p->stack.count);
    return QD_OK;
}

static qd_status step(parser *p, unsigned opcode) {
    qd_py **values, *top;
    size_t n_values;
    uint64_t number;
    switch (opcode) {
    case OP_PROTO:
        QD_TRY(take_number(p, 1, &number));
        if (number <= LAST_PROTOCOL) return QD_OK;
        return qd_fail("its pickle has the unknown protocol %" PRIu64 "; save it with protocol 2", number);
    case OP_FRAME:
        return take_number(p, 8, &number);
    case OP_MARK:
        return read_mark(p);
    case OP_POP:
        return pop_some(p, n_above_mark(p) ? 1 : TO_MARK, &values, &n_values);
    case OP_POP_MARK:
        return pop_to_mark(p, &values, &n_values);
    case OP_DUP:
        QD_TRY(peek(p, &top));
        return push(p, top);

    case OP_NONE:
        return push_constant(p, &p->none, QD_PY_NONE, 0);
    case OP_NEWFALSE:
        return push_constant(p, &p->bools[0], QD_PY_BOOL, 0);
    case OP_NEWTRUE:
        return push_constant(p, &p->bools[1], QD_PY_BOOL, 1);
    case OP_INT:
    case OP_LONG:
        return read_decimal(p);
    case OP_BININT1:
        return read_binary_int(p, 1);
    case OP_BININT2:
        return read_binary_int(p, 2);
    case OP_BININT:
        return read_binary_int(p, 4);
    case OP_LONG1:
        return read_counted(p, 1, QD_PY_BIG_INT);
    case OP_LONG4:
        return read_counted(p, 4, QD_PY_BIG_INT);
    case OP_FLOAT:
    case OP_BINFLOAT:
        return read_float(p, opcode == OP_BINFLOAT);

    case OP_STRING:
        return read_escaped(p, QD_PY_OLD_STRING);
    case OP_UNICODE:
        return read_escaped(p, QD_PY_STRING);
    case OP_SHORT_BINSTRING:
        return read_counted(p, 1, QD_PY_OLD_STRING);
    case OP_BINSTRING:
        return read_counted(p, 4, QD_PY_OLD_STRING);
    case OP_SHORT_BINUNICODE:
        return read_counted(p, 1, QD_PY_STRING);
    case OP_BINUNICODE:
        return read_counted(p, 4, QD_PY_STRING);
    case OP_BINUNICODE8:
        return read_counted(p, 8, QD_PY_STRING);
    case OP_SHORT_BINBYTES:
        return read_counted(p, 1, QD_PY_BYTES);
    case OP_BINBYTES:
        return read_counted(p, 4, QD_PY_BYTES);
    case OP_BINBYTES8:
        return read_counted(p, 8, QD_PY_BYTES);
    case OP_BYTEARRAY8:
        return read_counted(p, 8, QD_PY_BYTEARRAY);

    case OP_EMPTY_TUPLE:
        return push_constant(p, &p->empty_tuple, QD_PY_TUPLE, 0);
    case OP_EMPTY_LIST:
        return collect(p, 0, QD_PY_LIST);
    case OP_EMPTY_DICT:
        return collect(p, 0, QD_PY_DICT);
    case OP_EMPTY_SET:
        return collect(p, 0, QD_PY_SET);
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3:
        return collect(p, (int)opcode - OP_TUPLE1 + 1, QD_PY_TUPLE);
    case OP_TUPLE:
        return collect(p, TO_MARK, QD_PY_TUPLE);
    case OP_LIST:
        return collect(p, TO_MARK, QD_PY_LIST);
    case OP_DICT:
        return collect(p, TO_MARK, QD_PY_DICT);
    case OP_FROZENSET:
        return collect(p, TO_MARK, QD_PY_FROZENSET);
    case OP_APPEND:
        return extend(p, 1, QD_PY_LIST);
    case OP_APPENDS:
        return extend(p, TO_MARK, QD_PY_LIST);
    case OP_SETITEM:
        return extend(p, 2, QD_PY_DICT);
    case OP_SETITEMS:
        return extend(p, TO_MARK, QD_PY_DICT);
    case OP_ADDITEMS:
        return extend(p, TO_MARK, QD_PY_SET);

    case OP_PUT:
        return read_put(p, 0);
    case OP_BINPUT:
        return read_put(p, 1);
    case OP_LONG_BINPUT:
        return read_put(p, 4);
    case OP_MEMOIZE:
        return remember(p, p->memo.count);
    case OP_GET:
        return read_get(p, 0);
    case OP_BINGET:
        return read_get(p, 1);
    case OP_LONG_BINGET:
        return read_get(p, 4);

    case OP_GLOBAL:
        return read_global(p);
    case OP_STACK_GLOBAL:
        QD_TRY(pop(p, 2, &values));
        return push_global(p, qd_py_string(values[0]), qd_py_string(values[1]));
    case OP_REDUCE:
        return read_call(p, QD_PY_CALL, false);
    case OP_NEWOBJ:
    case OP_NEWOBJ_EX:
        return read_call(p, QD_PY_INSTANCE, opcode == OP_NEWOBJ_EX);
    case OP_INST:
    case OP_OBJ:
        return read_old_instance(p, opcode == OP_INST);
    case OP_BUILD:
        return read_build(p);
    case OP_PERSID:
        QD_TRY(read_escaped(p, QD_PY_STRING));
        return collect(p, 1, QD_PY_PERSISTENT);
    case OP_BINPERSID:
        return collect(p, 1, QD_PY_PERSISTENT);

    case OP_EXT1:
    case OP_EXT2:
    case OP_EXT4:
    case OP_NEXT_BUFFER:
    case OP_READONLY_BUFFER:
        return qd_fail("its pickle needs extension codes or buffers that only its writer had, or is damaged; "
                       "save it again with plain torch.save");
    default:
        return malformed(p, "has an unknown opcode");
    }
}

static qd_status run(parser *p, qd_py **root) {
    QD_TRY(qd_reserve(&p->stack.items, &p->stack.capacity, 1, sizeof(qd_py *)));
    for (; p->n_steps <= QD_PICKLE_MAX_STEPS; p->n_steps++) {
        unsigned char opcode = 0;
        if (p->at < p->buffer_end)
            opcode = p->buffer[p->at++ - p->buffer_start];
        else
            QD_TRY(take(p, &opcode, 1));
        if (opcode == OP_STOP) return peek(p, root);
        QD_TRY(step(p, opcode));
    }
    return qd_fail("its pickle passes the limit of %d operations; save it in parts", QD_PICKLE_MAX_STEPS);
}

qd_status qd_pickle_parse(qd_reader *reader, qd_range range, qd_arena *arena, qd_py **root,
                          uint64_t *n_bytes) {
    unsigned char buffer[BUFFER_BYTES];
    parser p = {.reader = reader, .range = range, .arena = arena, .buffer = buffer};
    qd_status status = run(&p, root);
    if (n_bytes) *n_bytes = p.at;
    free(p.stack.items);
    free(p.memo.items);
    free(p.marks.items);
    qd_text_free(&p.line);
    qd_text_free(&p.unescaped);
    return status;
}
