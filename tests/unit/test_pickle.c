#include "harness.h"

#include "arithmetic.h"
#include "pickle.h"

#include <string.h>

static qd_status parse(qd_arena *arena, const char *bytes, size_t n_bytes, qd_py **root) {
    const qd_store store = {QD_STORE_MEMORY, "", "pickle", n_bytes, .bytes = bytes};
    qd_reader reader = {0};
    *root = NULL;
    return qd_pickle_parse(&reader, (qd_range){&store, 0, n_bytes}, arena, root, NULL);
}

#define BYTES(literal) literal, sizeof(literal) - 1

static bool has_text(const qd_py *value, qd_py_kind kind, const char *text, size_t n_bytes) {
    return qd_py_is(value, kind) && value->count == n_bytes && memcmp(value->text, text, n_bytes) == 0;
}

static void integers_have_every_spelling(void) {
    static const struct {
        const char *bytes;
        size_t n_bytes;
        int64_t integer;
    } cases[] = {
        {BYTES("K\xff."), 255},
        {BYTES("M\xff\xff."), 65535},
        {BYTES("J\xfe\xff\xff\xff."), -2},
        {BYTES("I-17\n."), -17},
        {BYTES("L4294967296L\n."), 4294967296},
        {BYTES("\x8a\0."), 0},
        {BYTES("\x8a\5\0\0\0\x80\0."), 2147483648},
        {BYTES("\x8a\2\0\xff."), -256},
        {BYTES("\x8b\x08\0\0\0\0\0\0\0\0\0\0\x80."), INT64_MIN},
    };
    qd_arena arena = {0};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_py *value;
        unit_context("case %zu", i);
        CHECK_OK(parse(&arena, cases[i].bytes, cases[i].n_bytes, &value));
        CHECK(qd_py_is(value, QD_PY_INT) && value->integer == cases[i].integer);
    }
    qd_arena_free(&arena);
}

static void escapes_are_undone(void) {
    qd_arena arena = {0};
    qd_py *root;
    CHECK_OK(parse(&arena, BYTES("(V\xe9\\u005c\\U0001f642\nS'a\\n\\x00\\''\nt."), &root));
    CHECK(has_text(qd_py_item(root, 0), QD_PY_STRING, BYTES("\xc3\xa9\\\xf0\x9f\x99\x82")));
    CHECK(has_text(qd_py_item(root, 1), QD_PY_OLD_STRING, BYTES("a\n\0'")));
    CHECK(qd_py_string(qd_py_item(root, 1)) == NULL);
    qd_arena_free(&arena);
}

/* t = ([], obj); t[0].append(t); obj.owner = t[0], and obj has the element 1 and the entry 2: 3 */
static const char cyclic[] = "\x80\2]q\0cm\nC\n)\x81K\1aK\2K\3s}X\5\0\0\0ownerh\0sb\x86q\1h\0h\1a0.";

static void check_cyclic(const qd_py *root) {
    const qd_py *list = qd_py_item(root, 0), *object = qd_py_item(root, 1);
    CHECK(qd_py_item(list, 0) == root);
    CHECK(qd_py_has_class(object, "m.C") && qd_py_attribute(object, "owner") == list);
    CHECK(qd_py_entries(object) == 1 && qd_py_length(object->items[QD_PY_ELEMENTS]) == 1);
}

static void cycles_survive_writing(void) {
    for (int protocol = 2; protocol <= 4; protocol += 2) {
        qd_arena arena = {0};
        qd_text text = {0};
        qd_py *root;
        if (CHECK_OK(parse(&arena, BYTES(cyclic), &root))) {
            check_cyclic(root);
            CHECK_OK(qd_pickle_write(root, protocol, &text));
            if (CHECK_OK(parse(&arena, text.data, text.length, &root))) check_cyclic(root);
        }
        qd_text_free(&text);
        qd_arena_free(&arena);
    }
}

static void every_cut_is_truncation(void) {
    qd_arena arena = {0};
    for (size_t n_bytes = 0; n_bytes < sizeof cyclic - 1; n_bytes++) {
        qd_py *root;
        unit_context("%zu bytes", n_bytes);
        CHECK_FAILS(parse(&arena, cyclic, n_bytes, &root), QD_FAILED, "truncated");
    }
    qd_arena_free(&arena);
}

static void faults_are_named(void) {
    static const struct {
        const char *bytes, *cause;
    } cases[] = {
        {".", "lacks a value"},         {"N(\x85.", "lacks a value"},  {"Nt.", "lacks a mark"},
        {"h\1.", "refers to no value"}, {"}Na.", "wrong type"},        {"}(Nu.", "key without a value"},
        {"NNR.", "bad arguments"},      {"]Nb.", "without an object"}, {"NN\x93.", "bad class name"},
        {"I1x\n.", "bad integer"},      {"V\\u12\n.", "bad string"},   {"\x80\6N.", "unknown protocol"},
        {"\x82\1.", "extension codes"},
    };
    qd_arena arena = {0};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_py *root;
        unit_context("case %zu", i);
        CHECK_FAILS(parse(&arena, cases[i].bytes, strlen(cases[i].bytes), &root), QD_FAILED, cases[i].cause);
    }
    qd_arena_free(&arena);
}

static qd_status count_visit(void *n_visits, qd_py *persistent) {
    *(int *)n_visits += qd_py_is(persistent, QD_PY_PERSISTENT);
    return QD_OK;
}

static void each_persistent_value_is_visited_once_a_walk(void) {
    qd_arena arena = {0};
    qd_py *root;
    int n_visits = 0;
    CHECK_OK(parse(&arena, BYTES("]q\0(NQ2h\0}K\1QNse."), &root));
    for (int i = 0; i < 2; i++) CHECK_OK(qd_py_each_persistent(root, count_visit, &n_visits));
    CHECK(n_visits == 4);
    qd_arena_free(&arena);
}

const unit_case unit_cases[] = {
    UNIT_CASE(integers_have_every_spelling),
    UNIT_CASE(escapes_are_undone),
    UNIT_CASE(cycles_survive_writing),
    UNIT_CASE(every_cut_is_truncation),
    UNIT_CASE(faults_are_named),
    UNIT_CASE(each_persistent_value_is_visited_once_a_walk),
    {0},
};
