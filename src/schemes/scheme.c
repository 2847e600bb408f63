#include "scheme.h"

#include "arithmetic.h"
#include "options.h"

#include <string.h>

enum {
    ROW_none,
#define SCHEME(name) ROW_##name,
#include "scheme_table.h"
    END_OF_NAMED_ROWS,
#include "source_scheme_table.h"
#undef SCHEME
};

#define SCHEME(name) const qd_spec qd_spec_##name = {.row = ROW_##name};
#include "scheme_table.h"
#include "source_scheme_table.h"
#undef SCHEME

static const qd_spec *const bare_specs[] = {
    &qd_spec_none,
#define SCHEME(name) &qd_spec_##name,
#include "scheme_table.h"
    NULL,
#include "source_scheme_table.h"
#undef SCHEME
};

const qd_scheme *const qd_schemes[] = {
    &qd_scheme_none,
#define SCHEME(name) &qd_scheme_##name,
#include "scheme_table.h"
    NULL,
#include "source_scheme_table.h"
};

const qd_spec *qd_bare_spec(const qd_spec *spec) {
    return bare_specs[spec->row];
}

static qd_status find_scheme(const char *name, size_t length, qd_spec *spec) {
    for (size_t row = 0; qd_schemes[row]; row++) {
        const char *known = qd_schemes[row]->name;
        *spec = *bare_specs[row];
        if (strlen(known) == length && memcmp(known, name, length) == 0) return QD_OK;
    }
    qd_set_message(QD_UNKNOWN_SCHEME " '%.*s'; the schemes are", (int)qd_min(length, QD_SCHEME_TEXT_BYTES),
                   name);
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        qd_set_message("%s %s%s", qd_message(), (*scheme)->name, scheme[1] ? "," : "");
    return QD_USAGE;
}

qd_status qd_spec_parse(const char *text, qd_spec *spec) {
    size_t name_length = strcspn(text, ":");
    qd_options options;
    QD_TRY(find_scheme(text, name_length, spec));
    const qd_scheme *scheme = qd_scheme_of(spec);
    QD_TRY(qd_options_split(&options, scheme, text + name_length));
    if (scheme->parse) QD_TRY(scheme->parse(&options, spec));
    return qd_options_finish(&options);
}

qd_scheme_text qd_spec_text(const qd_spec *spec) {
    const qd_scheme *scheme = qd_scheme_of(spec);
    qd_scheme_text text;
    memcpy(text.text, scheme->name, strlen(scheme->name) + 1);
    if (scheme->print) scheme->print(spec, &text);
    return text;
}

static qd_status configure(qd_codec *codec, qd_spec spec, qd_matrix matrix) {
    spec.next = NULL;
    *codec = (qd_codec){.scheme = qd_scheme_of(&spec), .spec = spec, .matrix = matrix};
    return codec->scheme->configure(codec);
}

qd_status qd_codec_open(qd_codec *codec, const qd_spec *spec, qd_matrix matrix) {
    QD_TRY(configure(codec, *spec, matrix));
    const qd_scheme *scheme = codec->scheme;
    if (scheme->block_cols && matrix.view.n_cols % scheme->block_cols != 0) {
        QD_TRY(qd_codec_open(codec, scheme->fallback, matrix));
        codec->is_fallback = true;
        return QD_OK;
    }
    bool is_idle_cast =
        scheme->is_plain && scheme != &qd_scheme_none && codec->parts[0].dtype == matrix.dtype;
    return is_idle_cast ? configure(codec, qd_spec_none, matrix) : QD_OK;
}

qd_region qd_part_region(const qd_part_layout *part, qd_region region) {
    if (part->width == 0) return qd_whole(part->extent);
    uint64_t row = region.row / part->per.n_rows, col = region.col / part->per.n_cols * part->width;
    uint64_t end_row = qd_ceil_div(region.row + region.n_rows, part->per.n_rows);
    uint64_t end_col = qd_ceil_div(region.col + region.n_cols, part->per.n_cols) * part->width;
    return (qd_region){row, col, region.n_rows ? qd_min(end_row, part->extent.n_rows) - row : 0,
                       region.n_cols ? qd_min(end_col, part->extent.n_cols) - col : 0};
}

uint64_t qd_part_bytes(const qd_part_layout *part, qd_region region) {
    return qd_dtype_bytes(part->dtype, qd_area(qd_part_region(part, region)));
}

uint64_t qd_codec_bytes(const qd_codec *codec) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < codec->n_parts; i++)
        n_bytes += qd_part_bytes(&codec->parts[i], qd_whole(codec->matrix.view));
    return n_bytes;
}
