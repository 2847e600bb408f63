#include "rounding.h"

#include "arena.h"
#include "arithmetic.h"
#include "hessian.h"

enum { TILE_VALUES = 1 << 15 };

static qd_status round_tiles(qd_codec *codec, qd_arena *arena, float *values, qd_error_sums *error) {
    qd_extent view = codec->matrix.view, step = {qd_ceil_div(TILE_VALUES, view.n_cols), view.n_cols};
    void *parts[QD_MAX_PARTS];
    float *decoded, *scales;
    QD_NEW(arena, decoded, step.n_rows * step.n_cols);
    QD_NEW(arena, scales, view.n_cols);
    qd_column_scales(codec->importance.values ? codec->importance.values : scales, view.n_cols, scales);
    for (size_t i = 0; i < codec->n_parts; i++)
        QD_NEED(parts[i] = qd_arena_allocate(arena, qd_part_bytes(&codec->parts[i], qd_whole(step)), 1));

    for (uint64_t i = 0; i < qd_grid_count(qd_whole(view), step); i++) {
        qd_region tile = qd_grid_at(qd_whole(view), step, i);
        QD_TRY(codec->scheme->encode(codec, tile, values, QD_F32, parts, &(qd_error_sums){0}));
        codec->scheme->decode(codec, tile, (const void *const *)parts, decoded, QD_F32);
        for (const float *rounded = decoded; rounded < decoded + qd_area(tile);) {
            for (uint64_t col = 0; col < view.n_cols; col++, values++, rounded++) {
                double miss = *rounded - *values;
                error->difference += scales[col] * miss * miss;
                error->source += scales[col] * (double)*values * *values;
                *values = *rounded;
            }
        }
    }
    return QD_OK;
}

qd_status qd_round_rows(const qd_spec *spec, qd_extent extent, const float *sums, float *values,
                        qd_error_sums *error) {
    qd_codec codec;
    QD_TRY(qd_codec_open(&codec, spec, (qd_matrix){.dtype = QD_F32, .view = extent}));
    codec.importance.values = sums;
    codec.importance.set_rows = extent.n_rows;
    qd_arena arena = {0};
    qd_status status = round_tiles(&codec, &arena, values, error);
    qd_arena_free(&arena);
    return status;
}
