#include "print.h"

#include <stdio.h>

static void print_diagnostic(const char *kind, const char *message) {
    qd_text line = {0};
    qd_text_add_printable(&line, message);
    fprintf(stderr, "qdist: %s: %s\n", kind, line.failed ? "out of memory" : line.data);
    qd_text_free(&line);
}

void qd_print_error(const char *message) {
    print_diagnostic("error", message);
}

void qd_print_stop(const char *message) {
    print_diagnostic("stopped", message);
}

void qd_print_notes(const qd_model *model) {
    for (size_t i = 0; i < model->notes.count; i++) print_diagnostic("note", model->notes.items[i]);
}

static void write_out(qd_text *out) {
    if (out->length) fwrite(out->data, 1, out->length, stdout);
    out->length = 0;
}

void qd_print_some(qd_text *out) {
    if (out->length >= 1 << 16) write_out(out);
}

qd_status qd_print_rest(qd_text *out) {
    write_out(out);
    qd_status status = qd_text_status(out);
    qd_text_free(out);
    return fflush(stdout) == 0 && !ferror(stdout) ? status
                                                  : qd_fail_errno("cannot write the result to stdout");
}
