#include "command.h"

#include "print.h"
#include "qdist.h"
#include "values.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qdist_archive *archive;
    qdist_reader *reader;
    qdist_tensor_info info;
    qd_dtype dtype;
    int64_t *ids;
    char *rows;
} lookup;

static qd_status parse_row(const char *word, int64_t *id) {
    errno = 0;
    *id = strtoll(word, NULL, 10);
    if (*word && !word[strspn(word, "0123456789")] && errno == 0) return QD_OK;
    return qd_fail_usage("'%s' is not a row's number; give each row as one argument, counting from 0", word);
}

static qd_status from_library(qdist_status status) {
    return status == QDIST_OK ? QD_OK : qd_fail("%s", qdist_message());
}

static qd_status read_rows(lookup *l, const qd_arguments *arguments) {
    const char *path = arguments->operands[0], *name = arguments->operands[1];
    size_t n_ids = arguments->listed.count, index;
    QD_NEED(l->ids = calloc(n_ids, sizeof *l->ids));
    for (size_t i = 0; i < n_ids; i++) QD_TRY(parse_row(arguments->listed.items[i], &l->ids[i]));

    qdist_open_options verified = {.struct_bytes = sizeof verified, .flags = QDIST_VERIFY};
    qdist_reader_options as_restored = {.struct_bytes = sizeof as_restored, .flags = QDIST_OWN_DTYPE};
    QD_TRY(from_library(qdist_open(path, &verified, &l->archive)));
    QD_TRY(from_library(qdist_find_tensor(l->archive, name, &index)));
    QD_TRY(from_library(qdist_describe_tensor(l->archive, index, &l->info)));
    if (!qd_dtype_from_name(l->info.dtype, &l->dtype) || l->info.dtype_bits < 8)
        return qd_fail("%s: tensor '%s': lookup cannot print packed %s values; use `qdist restore`", path,
                       name, l->info.dtype);
    QD_TRY(from_library(qdist_reader_open(l->archive, index, &as_restored, &l->reader)));
    uint64_t row_bytes = qd_dtype_bytes(l->dtype, l->info.row_values);
    QD_NEED(l->rows = calloc(n_ids, row_bytes + 1));
    return from_library(qdist_read_rows(l->reader, l->ids, n_ids, l->rows, n_ids * row_bytes));
}

/* With enough digits to give the same value again. */
static void add_float(qd_text *out, const char *bytes, qd_dtype dtype, bool is_json) {
    double value = qd_value_at(bytes, dtype, 0);
    if (is_json && !isfinite(value))
        qd_text_add(out, "null");
    else if (isnan(value))
        qd_text_add(out, "nan");
    else if (value == 0 && signbit(value))
        qd_text_add(out, "-0.0"); /* JSON parsers read -0 as the integer 0 */
    else
        qd_text_format(out, "%.*g", dtype == QD_F64 ? 17 : 9, value);
}

static void add_integer(qd_text *out, const char *bytes, qd_dtype dtype) {
    uint64_t value = 0, sign = (uint64_t)1 << (qd_dtype_bits(dtype) - 1);
    memcpy(&value, bytes, qd_value_bytes(dtype));
    if (dtype == QD_BOOL)
        qd_text_add(out, value ? "true" : "false");
    else if (qd_dtype_name(dtype)[0] == 'I')
        qd_text_format(out, "%" PRId64, (int64_t)((value ^ sign) - sign));
    else
        qd_text_format(out, "%" PRIu64, value);
}

static void add_value(qd_text *out, const lookup *l, const char *bytes, bool is_json) {
    if (l->info.is_float) {
        add_float(out, bytes, l->dtype, is_json);
    } else if (l->dtype == QD_C64) {
        qd_text_add(out, "[");
        add_float(out, bytes, QD_F32, is_json);
        qd_text_add(out, ",");
        add_float(out, bytes + sizeof(float), QD_F32, is_json);
        qd_text_add(out, "]");
    } else {
        add_integer(out, bytes, l->dtype);
    }
}

static qd_status print_rows(const lookup *l, size_t n_rows, bool is_json) {
    qd_text out = {0};
    const char *next = l->rows;
    for (size_t row = 0; row < n_rows; row++) {
        if (is_json) qd_text_add(&out, row ? ",\n [" : "[[");
        for (uint64_t i = 0; i < l->info.row_values; i++, next += qd_value_bytes(l->dtype)) {
            if (i) qd_text_add(&out, is_json ? "," : " ");
            add_value(&out, l, next, is_json);
            qd_print_some(&out);
        }
        qd_text_add(&out, is_json ? "]" : "\n");
    }
    if (is_json) qd_text_add(&out, "]\n");
    return qd_print_rest(&out);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    lookup l = {.info.struct_bytes = sizeof l.info};
    qd_status status = read_rows(&l, arguments);
    if (status == QD_OK && world->rank == 0)
        status = print_rows(&l, arguments->listed.count, arguments->wants_json);
    free(l.rows);
    free(l.ids);
    qdist_reader_close(l.reader);
    qdist_close(l.archive);
    return status;
}

const qd_command qd_command_lookup = {
    .name = "lookup",
    .operands = {"ARCHIVE", "TENSOR"},
    .listed_operand = "ROW",
    .summary = "print some rows of a tensor; decodes only those",
    .example = "qdist lookup model.qd wte.weight 0 17 50256 --json",
    .run = run,
};
