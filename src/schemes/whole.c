#include "whole.h"

#include "arithmetic.h"
#include "checksum.h"
#include "values.h"

#include <stdlib.h>
#include <string.h>

enum { ROOM_VALUES = 1 << 15 };

void qd_decode_whole(qd_whole_decoder with, qd_row_list rows, uint64_t col, uint64_t n_cols, void *values,
                     qd_dtype dtype) {
    uint64_t n_view_cols = with.codec->matrix.view.n_cols;
    bool is_direct = dtype == QD_F32 && n_cols == n_view_cols;
    for (uint64_t done = 0, n; done < rows.n_rows; done += n) {
        n = is_direct ? rows.n_rows : qd_min(rows.n_rows - done, with.n_room_rows);
        qd_row_list some = {
            .ids = rows.ids ? rows.ids + done : NULL, .first = rows.first + done, .n_rows = n};
        with.codec->scheme->decode_rows(with.state, some, is_direct ? values : with.room, with.scratch);
        for (uint64_t i = 0; !is_direct && i < n; i++)
            qd_convert_values(with.room + i * n_view_cols + col, QD_F32,
                              (char *)values + qd_dtype_bytes(dtype, (done + i) * n_cols), dtype, n_cols);
    }
}

uint64_t qd_loaded_rows(const qd_codec *codec) {
    return qd_ceil_div(ROOM_VALUES, codec->cell.n_cols);
}

static uint64_t room_bytes(const qd_codec *codec) {
    /* A search counts the parts itself. */
    return (codec->is_open ? 0 : qd_codec_bytes(codec)) + codec->state_bytes + codec->scratch_bytes +
           (QD_MAX_PARTS + 3) * QD_BUFFER_ALIGNMENT +
           qd_loaded_rows(codec) * codec->cell.n_cols * sizeof(float);
}

uint64_t qd_loaded_bytes(const qd_codec *codec) {
    return qd_is_whole(codec) ? room_bytes(codec) : 0;
}

static void *take(char **next, uint64_t n_bytes) {
    *next += qd_round_up(n_bytes, QD_BUFFER_ALIGNMENT);
    return *next - qd_round_up(n_bytes, QD_BUFFER_ALIGNMENT);
}

static uint64_t part_bytes(const qd_codec *codec, size_t index) {
    return qd_part_bytes(&codec->parts[index], qd_whole(codec->matrix.view));
}

qd_status qd_loaded_allocate(qd_loaded *loaded, const qd_codec *codec) {
    qd_loaded_free(loaded);
    loaded->codec = *codec;
    QD_NEED(loaded->memory = calloc(1, room_bytes(codec)));
    char *next = loaded->memory;
    next += -(uintptr_t)next % QD_BUFFER_ALIGNMENT;
    for (size_t i = 0; i < codec->n_parts; i++) loaded->parts[i] = take(&next, part_bytes(codec, i));
    loaded->state = take(&next, codec->state_bytes);
    loaded->scratch = take(&next, codec->scratch_bytes);
    loaded->rows = (float *)next;
    return QD_OK;
}

qd_status qd_loaded_prepare(qd_loaded *loaded) {
    const qd_codec *codec = &loaded->codec;
    for (size_t i = 0; i < codec->n_parts; i++)
        loaded->checksum += qd_checksum_of(loaded->parts[i], part_bytes(codec, i));
    return codec->scheme->prepare(codec, (const void *const *)loaded->parts, loaded->state);
}

bool qd_loaded_holds(const qd_loaded *loaded, const qd_store *store, const char *name) {
    if (!loaded->name) return loaded->memory != NULL;
    return strcmp(loaded->name, name) == 0 && (!store || strcmp(loaded->path, store->path) == 0);
}

qd_status qd_loaded_prepare_read(qd_loaded *loaded, const qd_store *store, const char *name) {
    QD_NEED(loaded->name = strdup(name));
    QD_NEED(loaded->path = strdup(store->path));
    QD_TRY_IN(qd_loaded_prepare(loaded), "%s: tensor '%s'", store->label, name);
    return QD_OK;
}

void qd_loaded_decode(const qd_loaded *loaded, qd_region region, void *values, qd_dtype dtype) {
    const qd_codec *codec = &loaded->codec;
    qd_decode_whole((qd_whole_decoder){.codec = codec,
                                       .state = loaded->state,
                                       .scratch = loaded->scratch,
                                       .room = loaded->rows,
                                       .n_room_rows = qd_loaded_rows(codec)},
                    (qd_row_list){.first = region.row, .n_rows = region.n_rows}, region.col, region.n_cols,
                    values, dtype);
}

void qd_loaded_free(qd_loaded *loaded) {
    free(loaded->memory);
    free(loaded->name);
    free(loaded->path);
    loaded->memory = loaded->name = loaded->path = NULL;
    loaded->checksum = 0;
}
