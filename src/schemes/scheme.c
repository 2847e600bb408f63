#include "scheme.h"

#include "arithmetic.h"
#include "options.h"

#include <stdio.h>
#include <string.h>

#define SCHEME(name) extern const qd_scheme qd_scheme_##name;
#include "scheme_table.h"
#undef SCHEME

const qd_scheme *const qd_schemes[] = {
#define SCHEME(name) &qd_scheme_##name,
#include "scheme_table.h"
    NULL};

static qd_status find_scheme(const char *name, size_t length, const qd_scheme **found) {
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++) {
        *found = *scheme;
        if (strlen((*scheme)->name) == length && memcmp((*scheme)->name, name, length) == 0) return QD_OK;
    }
    qd_set_message(QD_UNKNOWN_SCHEME " '%.*s'; the schemes are", (int)qd_min(length, QD_SCHEME_TEXT_BYTES),
                   name);
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        qd_set_message("%s %s%s", qd_message(), (*scheme)->name, scheme[1] ? "," : "");
    return QD_USAGE;
}

static qd_status configure(qd_codec *codec, const char *text, qd_matrix matrix) {
    size_t name_length = strcspn(text, ":");
    qd_options options;
    *codec = (qd_codec){.matrix = matrix};
    QD_TRY(find_scheme(text, name_length, &codec->scheme));
    QD_TRY(qd_options_split(&options, codec->scheme, text + name_length));
    snprintf(codec->text, sizeof codec->text, "%s", codec->scheme->name);
    qd_status status = codec->scheme->configure(codec, &options);
    if (status != QD_USAGE) QD_TRY(qd_options_finish(&options));
    return status;
}

qd_status qd_scheme_check(const char *text) {
    qd_codec codec;
    qd_status status = configure(&codec, text, (qd_matrix){.dtype = QD_F32, .view = {1, 1}});
    return status == QD_USAGE ? QD_USAGE : QD_OK;
}

qd_status qd_codec_open(qd_codec *codec, const char *text, qd_matrix matrix) {
    QD_TRY(configure(codec, text, matrix));
    const qd_scheme *scheme = codec->scheme;
    if (scheme->block_cols && matrix.view.n_cols % scheme->block_cols != 0) {
        QD_TRY(qd_codec_open(codec, scheme->fallback, matrix));
        codec->is_fallback = true;
        return QD_OK;
    }
    bool changes_nothing = codec->scheme->is_plain && codec->parts[0].dtype == matrix.dtype;
    return changes_nothing ? configure(codec, qd_scheme_none.name, matrix) : QD_OK;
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
