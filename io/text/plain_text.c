/* A file's bytes as the text that Python's text mode reads. */
#include "corpus_files.h"

#include "file.h"

#include <errno.h>
#include <iconv.h>

#define BYTES(literal)                                                                                       \
    { .data = (literal), .length = sizeof(literal) - 1 }
#define EXPORT "export its text column as JSON lines, as with datasets' to_json"

enum { CHUNK_BYTES = 1 << 16 };

typedef struct {
    qd_chars start;
    const char *meaning;
} signature;

static const signature marks[] = {
    {BYTES("\xFF\xFE\0\0"), "UTF-32LE"},
    {BYTES("\0\0\xFE\xFF"), "UTF-32BE"},
    {BYTES("\xFF\xFE"), "UTF-16LE"},
    {BYTES("\xFE\xFF"), "UTF-16BE"},
    {.meaning = NULL},
};

static const signature binaries[] = {
    {BYTES("\x1F\x8B"), "compressed with gzip; unpack it with gunzip"},
    {BYTES("\x28\xB5\x2F\xFD"), "compressed with zstd; unpack it with unzstd"},
    {BYTES("\xFD"
           "7zXZ"),
     "compressed with xz; unpack it with unxz"},
    {BYTES("BZh"), "compressed with bzip2; unpack it with bunzip2"},
    {BYTES("PK\3\4"), "a zip, such as an .npz or a .pt; unpack its text, or save its ids with numpy.save"},
    {BYTES("PAR1"), "a Parquet table; " EXPORT},
    {BYTES("ARROW1"), "an Arrow table; " EXPORT},
    {BYTES("\xFF\xFF\xFF\xFF"), "an Arrow table; " EXPORT},
    {BYTES("%PDF"), "a PDF; extract its text, as with pdftotext"},
    {.meaning = NULL},
};

static const char *recognise(const qd_text *content, const signature *known) {
    while (known->meaning && (content->length < known->start.length ||
                              memcmp(content->data, known->start.data, known->start.length) != 0))
        known++;
    return known->meaning;
}

static size_t line_at(const qd_text *text, size_t at) {
    size_t line = 1;
    for (size_t i = 0; i < at; i++)
        line += text->data[i] == '\n' || (text->data[i] == '\r' && text->data[i + 1] != '\n');
    return line;
}

static qd_status convert(iconv_t converter, const char *encoding, const qd_text *content, qd_text *out) {
    char *from = content->data;
    for (size_t n_left = content->length; n_left;) {
        char chunk[CHUNK_BYTES], *to = chunk;
        bool is_invalid =
            iconv(converter, &from, &n_left, &to, &(size_t){sizeof chunk}) == SIZE_MAX && errno != E2BIG;
        qd_text_append(out, chunk, (size_t)(to - chunk));
        QD_TRY(qd_text_status(out));
        QD_TRY(qd_check_stop());
        if (is_invalid)
            return qd_fail("line %zu: not valid %s, which its first bytes announce; save it again as UTF-8",
                           line_at(out, out->length), encoding);
    }
    return QD_OK;
}

static qd_status convert_to_utf8(qd_text *content, const char *encoding) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return qd_fail("this system's iconv cannot read %s; save it as UTF-8", encoding);
    qd_text converted = {0};
    qd_status status = convert(converter, encoding, content, &converted);
    iconv_close(converter);
    qd_text_free(content);
    *content = converted;
    return status;
}

/* A text may well start with "PAR1", so signatures only explain a failure. */
static qd_status check_is_text(const qd_text *content) {
    size_t n_valid = qd_count_valid_bytes(content), n_before_nul = strlen(content->data);
    if (n_valid == content->length && n_before_nul == content->length) return QD_OK;
    const char *kind = recognise(content, binaries);
    if (kind) return qd_fail("it is %s", kind);
    if (n_before_nul < content->length)
        return qd_fail(
            "line %zu: a NUL byte, so it is binary, or UTF-16 without a byte-order mark; give text in UTF-8, "
            "JSON lines or a .npy of ids",
            line_at(content, n_before_nul));
    return qd_fail(
        "line %zu: the byte 0x%02X is not UTF-8; convert the file, as with `iconv -f WINDOWS-1252 -t UTF-8`, "
        "or drop such bytes with `iconv -c -f UTF-8 -t UTF-8`",
        line_at(content, n_valid), (uint8_t)content->data[n_valid]);
}

static void unify_lines(qd_text *content) {
    char *to = content->data;
    for (const char *from = to + (qd_starts_with(to, "\xEF\xBB\xBF") ? 3 : 0); *from; from++) {
        from += from[0] == '\r' && from[1] == '\n';
        *to++ = (char)(*from == '\r' ? '\n' : *from);
    }
    *to = '\0';
    content->length = (size_t)(to - content->data);
}

qd_status qd_decode_text_file(qd_text *content) {
    const char *encoding = recognise(content, marks);
    if (encoding) QD_TRY(convert_to_utf8(content, encoding));
    QD_TRY(check_is_text(content));
    QD_TRY(qd_check_stop());
    unify_lines(content);
    if (qd_skip_spaces(qd_chars_of(content), 0) == content->length)
        return qd_fail("it is empty; give a file of text like that which the model will meet");
    return QD_OK;
}
