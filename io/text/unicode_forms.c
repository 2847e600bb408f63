/* Unicode's normal forms. No character moves across, or joins, an ASCII character that follows it, so a text
 * is taken in the short stretches between those. utf8proc decomposes and composes them. Its own ordering of
 * marks takes quadratic time, so they are sorted here. */
#include "text_encoder.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_DECOMPOSED = 18, CLASS_SHIFT = 56, PLACE_SHIFT = 21 };

typedef struct {
    utf8proc_option_t options;
    QD_LIST(int32_t) codes;
    QD_LIST(uint64_t)
    marks; /* of the present run: class, place and code, so that sorting keeps equals in order */
} stretch;

static int compare_marks(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

static qd_status flush_marks(stretch *s) {
    if (s->marks.count > 1) qsort(s->marks.items, s->marks.count, sizeof *s->marks.items, compare_marks);
    for (size_t i = 0; i < s->marks.count; i++)
        QD_APPEND(s->codes, (int32_t)(s->marks.items[i] & ((1U << PLACE_SHIFT) - 1)));
    s->marks.count = 0;
    return QD_OK;
}

static qd_status add_code(stretch *s, int32_t code) {
    uint64_t class = (uint64_t)utf8proc_get_property(code)->combining_class;
    if (class) {
        uint64_t mark = class << CLASS_SHIFT | s->marks.count << PLACE_SHIFT | (uint64_t)code;
        QD_APPEND(s->marks, mark);
        return QD_OK;
    }
    QD_TRY(flush_marks(s));
    QD_APPEND(s->codes, code);
    return QD_OK;
}

static qd_status add_character(stretch *s, int32_t code) {
    int32_t parts[MAX_DECOMPOSED];
    utf8proc_ssize_t n_parts = utf8proc_decompose_char(code, parts, MAX_DECOMPOSED, s->options, NULL);
    if (n_parts < 0 || n_parts > MAX_DECOMPOSED)
        return qd_fail("utf8proc cannot decompose U+%04X", (unsigned)code);
    for (utf8proc_ssize_t i = 0; i < n_parts; i++) QD_TRY(add_code(s, parts[i]));
    return QD_OK;
}

static qd_status flush(stretch *s, qd_text *out) {
    QD_TRY(add_code(s, 0)); /* ends the marks, and is room for the NUL that utf8proc writes */
    utf8proc_ssize_t n_bytes =
        utf8proc_reencode(s->codes.items, (utf8proc_ssize_t)s->codes.count - 1, s->options);
    if (n_bytes < 0) return qd_fail("utf8proc: %s", utf8proc_errmsg(n_bytes));
    qd_text_append(out, s->codes.items, (size_t)n_bytes);
    s->codes.count = 0;
    return QD_OK;
}

static qd_status append(qd_text_encoder *e, stretch *s, qd_chars text, qd_text *out) {
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        while (at + 1 < text.length && !((text.data[at] | text.data[at + 1]) & 0x80)) at++;
        qd_text_append(out, text.data + start, at - start);
        do {
            QD_TRY(qd_count_text_work(e));
            QD_TRY(add_character(s, qd_next_character(text, &at)));
        } while (at < text.length && text.data[at] & 0x80);
        QD_TRY(flush(s, out));
    }
    return QD_OK;
}

qd_status qd_append_in_form(qd_text_encoder *e, const char *form, qd_chars text, qd_text *out) {
    stretch s = {.options = UTF8PROC_STABLE | (strchr(form, 'C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                            (strchr(form, 'K') ? UTF8PROC_COMPAT : 0)};
    qd_status status = append(e, &s, text, out);
    free(s.codes.items);
    free(s.marks.items);
    return status;
}
