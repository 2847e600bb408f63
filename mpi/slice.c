/* The one loop behind every action: copying, recoding, checking, comparing and surveying.
 *
 * A slice is moved in batches, which fit in --memory, and computed in tiles, which fit in the CPU's cache
 * (route.h). For each batch, the source's parts are read; each tile of it is summed, decoded, encoded or
 * compared while it is in cache; and the target's parts are written. Checksums and errors are summed over
 * one slice only, so its result does not depend on which rank had it.
 *
 * A resumed job walks its finished slices in the same way, but only reads and sums: first the input, then
 * what the output holds. */
#include "slice.h"

#include "arithmetic.h"
#include "at_tensor.h"
#include "compensation.h"
#include "file.h"
#include "side.h"
#include "stop.h"
#include "values.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_side from, to;
    qd_checksum values_checksum;
    qd_worker *worker;
    const qd_task *task;
    qd_route *route;
    qd_action action;
    bool sums_source, sums_values, writes, rechecks, has_met_bad_value, has_met_bad_scale;
    float *importance;         /* room for a tile */
    qd_region importance_held; /* its sets and columns */
    uint64_t importance_checksum,
        importance_sum; /* of what is held; and of that for each tile of the slice */
    float peak;
    char *compensation_room;
    char *code_room; /* for a tile that is judged */
    qd_region slice;
    qd_error_sums error;
    qd_evidence evidence;
    qd_gap gap;
    qd_status encoding;
} slice_work;

static void survey_tile(slice_work *w, qd_region tile) {
    qd_tile_values values = qd_side_decode(&w->from, tile, w->from.decoded, QD_F32);
    w->peak = fmaxf(w->peak, qd_find_peak(values.bytes, values.dtype, qd_area(tile)));
}

/* A plain target is searched as it will be stored. Any other refuses such values itself, but with a way out
 * that a sink without NaN does not offer. */
static void look_for_bad_value(slice_work *w, qd_region tile) {
    const qd_task *task = w->task;
    bool is_plain = w->to.codec->scheme->is_plain, has_failed = w->encoding != QD_OK;
    if (has_failed ? task->may_be_spared : !is_plain) return;
    const qd_side *s = has_failed ? &w->from : &w->to;
    qd_dtype dtype = s->codec->parts[0].dtype;
    if (!s->codec->scheme->is_plain || !(qd_dtype_is_wide_float(dtype) || qd_dtype_is_f8(dtype))) return;
    size_t index = qd_find_outside(s->tile[0], dtype, qd_area(tile),
                                   task->infinities == QD_NO_INFINITY ? -DBL_MAX : -INFINITY,
                                   task->infinities == QD_ANY_INFINITY ? INFINITY : DBL_MAX);
    if (index == qd_area(tile)) return;
    w->has_met_bad_value = true;
    w->encoding = qd_fail("%s at row %" PRIu64 ", column %" PRIu64
                          ", which would spoil all that the model computes; convert an earlier checkpoint",
                          isnan(qd_value_at(s->tile[0], dtype, index)) ? "NaN" : "infinity",
                          tile.row + index / tile.n_cols, tile.col + index % tile.n_cols);
}

static void require_finite_scales(slice_work *w, const void *values, qd_dtype dtype, size_t n_values) {
    if (!(qd_dtype_is_wide_float(dtype) || qd_dtype_is_f8(dtype)) ||
        qd_find_outside(values, dtype, n_values, -DBL_MAX, DBL_MAX) == n_values)
        return;
    w->has_met_bad_scale = true;
    w->encoding = qd_fail(QD_BAD_SCALE);
}

/* Decoders clamp their products, so a NaN scale would pass for the largest float; and a repack would move it
 * unseen. The first part has the codes. Marian's multipliers divide, so they may be infinite. */
static void look_for_bad_scale(slice_work *w, qd_region tile) {
    if (w->action == QD_COMPARE || w->from.codec->scheme->family == QD_MARIAN_SCHEMES) return;
    const qd_part_layout *parts = w->from.codec->parts;
    for (size_t i = 1; i < qd_streamed_parts(w->from.codec); i++)
        require_finite_scales(w, w->from.tile[i], parts[i].dtype, qd_area(qd_part_region(&parts[i], tile)));
}

/* FP4's scales are bytes that only its decoder understands. */
static bool has_coded_scales(const qd_side *s) {
    return s->tensor->has_joined_scales && s->codec->n_parts > 1 && s->codec->parts[1].dtype == QD_U8;
}

static qd_status read_importance(slice_work *w, qd_region tile) {
    const qd_array *array = &w->from.tensor->importance->sums;
    uint64_t set_rows = w->route->view.n_rows / array->shape[0], first = tile.row / set_rows;
    qd_region wanted = {.row = first,
                        .col = tile.col,
                        .n_rows = (tile.row + tile.n_rows - 1) / set_rows + 1 - first,
                        .n_cols = tile.n_cols};
    w->route->to.importance.values = w->importance;
    w->route->to.importance.set_rows = set_rows;
    if (memcmp(&wanted, &w->importance_held, sizeof wanted) != 0) {
        uint64_t n_bytes = qd_area(wanted) * sizeof(float);
        w->importance_held = wanted;
        QD_TRY(qd_access_read(w->worker->access, array, (first * array->shape[1] + tile.col) * sizeof(float),
                              n_bytes, w->importance, NULL));
        w->importance_checksum = qd_checksum_of(w->importance, n_bytes);
    }
    w->importance_sum += w->importance_checksum;
    return QD_OK;
}

static bool repack_tile(slice_work *w, qd_region tile) {
    qd_held from = {.codec = w->from.codec, .region = tile, .parts = (const void *const *)w->from.tile};
    return w->route->repack && w->route->repack->move(&from, w->to.tile, &w->error);
}

static qd_status encode_tile(slice_work *w, qd_region tile, qd_tile_values values) {
    const qd_side *to = &w->to;
    if (w->route->compensation_bytes)
        return qd_encode_compensated(w->worker->access, w->from.tensor->importance, to, tile, values,
                                     w->compensation_room, &w->error);
    return to->codec->scheme->encode(to->codec, tile, values.bytes, values.dtype, to->tile, &w->error);
}

static void recode_tile(slice_work *w, qd_region tile) {
    qd_side *to = &w->to;
    bool is_direct = w->route->decodes_to_target, is_repacked = repack_tile(w, tile);
    qd_tile_values values = {0};
    if (!is_repacked || w->sums_values)
        values = is_direct ? qd_side_decode(&w->from, tile, to->tile[0], to->tensor->dtype)
                           : qd_side_decode(&w->from, tile, w->from.decoded, QD_F32);
    if (w->sums_values)
        qd_checksum_add(&w->values_checksum, values.bytes, qd_dtype_bytes(values.dtype, qd_area(tile)));
    if (values.bytes && has_coded_scales(&w->from))
        require_finite_scales(w, values.bytes, values.dtype, qd_area(tile));
    if (!is_direct && !is_repacked && w->encoding == QD_OK) w->encoding = encode_tile(w, tile, values);
    if (w->writes && w->encoding == QD_OK) qd_side_sum_tile(to, tile);
}

static void compare_tile(slice_work *w, qd_region tile) {
    qd_tile_values stored = qd_side_decode(&w->from, tile, w->from.decoded, QD_F32);
    /* As recode_tile decoded it, if the copy was made from it. */
    bool was_restored = w->route->decodes_to_target;
    qd_tile_values original =
        qd_side_decode(&w->to, tile, w->to.decoded, was_restored ? stored.dtype : QD_F32);
    uint64_t n_bytes = qd_dtype_bytes(original.dtype, qd_area(tile));
    qd_checksum_add(&w->values_checksum, original.bytes, n_bytes);
    if (stored.dtype != QD_F32 && stored.dtype == original.dtype && !qd_dtype_is_wide_float(stored.dtype)) {
        if (memcmp(stored.bytes, original.bytes, n_bytes) != 0) w->error.difference = INFINITY;
        return;
    }
    if (!qd_dtype_is_wide_float(original.dtype)) {
        w->to.codec->scheme->decode(w->to.codec, tile, (const void *const *)w->to.tile, w->to.decoded,
                                    QD_F32);
        original = (qd_tile_values){.bytes = w->to.decoded, .dtype = QD_F32};
    }
    qd_measure_error(original.bytes, original.dtype, stored.bytes, stored.dtype, qd_area(tile), &w->error);
    if (w->task->judges)
        qd_examine_tile(&(qd_tile_pair){.task = w->task,
                                        .codec = w->from.codec,
                                        .slice = w->slice,
                                        .tile = tile,
                                        .parts = (const void *const *)w->from.tile,
                                        .stored = stored.bytes,
                                        .original = original.bytes,
                                        .stored_dtype = stored.dtype,
                                        .original_dtype = original.dtype,
                                        .room = w->to.decoded,
                                        .code_room = w->code_room,
                                        .code_room_bytes = w->route->judging_bytes},
                        &w->evidence);
    if (w->worker->column_sums)
        qd_add_columns(original.bytes, original.dtype, (qd_extent){tile.n_rows, tile.n_cols},
                       w->worker->column_sums + tile.col);
}

/* A decoded or computed tensor stands for values of its own type, which is what a conversion writes. */
static void find_gap_in_tile(slice_work *w, qd_region tile) {
    qd_side *sides[] = {&w->to, &w->from};
    qd_typed_values values[2];
    for (size_t i = 0; i < 2; i++) {
        qd_tile_values decoded = qd_side_decode(sides[i], tile, sides[i]->decoded, QD_F32);
        values[i] = (qd_typed_values){.bytes = decoded.bytes, .dtype = decoded.dtype};
    }
    uint64_t n_earlier = w->gap.n_differing;
    qd_measure_gap(values[0], values[1], qd_area(tile), &w->error, &w->gap);
    if (w->gap.exceeds_rounding || w->gap.n_differing == n_earlier) return;
    size_t raw = qd_side_is_raw(sides[1]);
    bool may_be_rounded =
        qd_side_is_raw(sides[0]) != raw && sides[0]->tensor->dtype == sides[1]->tensor->dtype;
    w->gap.exceeds_rounding =
        !may_be_rounded || !qd_rounds_to(values[1 - raw].bytes, values[raw], qd_area(tile));
}

/* A fit, like a comparison, has the job's input as its second side. */
static qd_side *input_of(slice_work *w) {
    return w->action == QD_COMPARE ? &w->to : &w->from;
}

static qd_status sum_batch(slice_work *w, qd_side *s, qd_direction way, qd_region batch) {
    QD_TRY(qd_side_transfer(w->worker->access, s, batch, way));
    for (uint64_t i = 0, n_tiles = qd_grid_count(batch, w->route->tile); i < n_tiles; i++) {
        qd_region tile = qd_grid_at(batch, w->route->tile, i);
        qd_side_locate(s, batch, tile);
        qd_side_sum_tile(s, tile);
        if (way == QD_READ && w->route->importance_bytes) QD_TRY(read_importance(w, tile));
    }
    return QD_OK;
}

static qd_status reread_batch(slice_work *w, qd_region batch) {
    QD_TRY(sum_batch(w, input_of(w), QD_READ, batch));
    return w->writes ? sum_batch(w, &w->to, QD_READ_BACK, batch) : QD_OK;
}

/* A raw input's bytes are its values, which need not be summed twice. */
static uint64_t fingerprint(slice_work *w) {
    bool is_summed_as_values = w->action == QD_COMPARE ? qd_side_is_raw(&w->to) : !w->sums_source;
    return is_summed_as_values && !w->rechecks ? qd_checksum_value(&w->values_checksum)
                                               : qd_side_checksum(input_of(w));
}

static qd_status run_batch(slice_work *w, qd_region batch) {
    qd_access *access = w->worker->access;
    if (w->rechecks) return reread_batch(w, batch);
    QD_TRY(qd_side_transfer(access, &w->from, batch, QD_READ));
    if (w->action == QD_COMPARE) QD_TRY(qd_side_transfer(access, &w->to, batch, QD_READ));
    for (uint64_t i = 0, n_tiles = qd_grid_count(batch, w->route->tile); i < n_tiles; i++) {
        qd_region tile = qd_grid_at(batch, w->route->tile, i);
        qd_side_locate(&w->from, batch, tile);
        qd_side_locate(&w->to, batch, tile);
        if (w->sums_source) qd_side_sum_tile(&w->from, tile);
        if (w->encoding == QD_OK) look_for_bad_scale(w, tile);
        if (w->encoding != QD_OK) continue;
        if (w->action == QD_SURVEY) survey_tile(w, tile);
        if (w->route->importance_bytes) QD_TRY(read_importance(w, tile));
        if (w->action == QD_RECODE) recode_tile(w, tile);
        if (w->task->refuses_nan) look_for_bad_value(w, tile);
        if (w->action == QD_COMPARE) (w->task->finds_gap ? find_gap_in_tile : compare_tile)(w, tile);
        if (w->action == QD_COMPARE && !qd_side_is_raw(&w->to)) qd_side_sum_tile(&w->to, tile);
    }
    return w->writes && w->encoding == QD_OK ? qd_side_transfer(access, &w->to, batch, QD_WRITE) : QD_OK;
}

qd_status qd_worker_refuse(const qd_worker *worker, const qd_tensor *source) {
    qd_prefix_message("%s: tensor '%s'", source->parts[0].store->label, source->name);
    qd_recipe_suggest_sparing(worker->recipe, source->name);
    return QD_FAILED;
}

static qd_status run_slice(slice_work *w, qd_region slice, const qd_slice_checksums *expected,
                           qd_slice_result *result) {
    for (size_t i = 0; i < w->from.codec->n_parts; i++) qd_checksum_start(&w->from.checksums[i]);
    for (size_t i = 0; i < w->to.codec->n_parts; i++) qd_checksum_start(&w->to.checksums[i]);
    qd_checksum_start(&w->values_checksum);
    w->error = (qd_error_sums){0};
    w->evidence = (qd_evidence){0};
    w->gap = (qd_gap){0};
    w->slice = slice;
    w->peak = 0;
    w->importance_sum = 0;
    w->from.has_summed = w->to.has_summed = false;
    const qd_tensor *source = w->from.tensor;
    /* After a value that cannot be encoded the slice is still read to its end, in case damage is the cause.
     */
    for (uint64_t i = 0, n_batches = qd_grid_count(slice, w->route->batch); i < n_batches; i++)
        QD_TRY(qd_at_tensor(run_batch(w, qd_grid_at(slice, w->route->batch, i)), source->name));
    result->fingerprint = fingerprint(w) + w->importance_sum;
    if (w->writes)
        result->written =
            qd_side_written_checksum(w->action == QD_COPY && !w->rechecks ? &w->from : &w->to, slice);
    if (w->rechecks) return QD_OK;
    const char *label = source->parts[0].store->label;
    uint64_t read = qd_side_checksum(&w->from);
    if (expected && expected->stored != read)
        return qd_fail("%s: tensor '%s': wrong checksum in rows %" PRIu64 " to %" PRIu64 "; " QD_DAMAGED,
                       label, source->name, slice.row, slice.row + slice.n_rows - 1);
    if (w->has_met_bad_scale || (w->has_met_bad_value && !w->task->may_be_spared))
        return qd_fail("%s: tensor '%s': %s", label, source->name, qd_message());
    if (w->encoding != QD_OK && !w->task->is_trial) return qd_worker_refuse(w->worker, source);
    if (w->encoding != QD_OK) w->error.difference = INFINITY;
    result->checksums = (qd_slice_checksums){.stored = read, .source = expected ? expected->source : read};
    result->error = w->error;
    if (w->task->judges) result->evidence = w->evidence;
    if (w->task->finds_gap) result->gap = w->gap;
    if (w->action == QD_SURVEY) result->peak = w->peak;
    if (w->action == QD_RECODE) result->checksums.stored = qd_side_checksum(&w->to);
    if (w->action == QD_RECODE || w->action == QD_COMPARE)
        result->checksums.source = qd_checksum_value(&w->values_checksum);
    return QD_OK;
}

static char *take(char **next, uint64_t n_bytes) {
    *next += n_bytes;
    return *next - n_bytes;
}

static qd_status load_side(qd_worker *worker, size_t index, qd_side *s, bool is_read) {
    qd_loaded *loaded = &worker->loaded[index];
    if (!is_read || !qd_is_whole(s->codec)) {
        qd_loaded_free(loaded);
        return QD_OK;
    }
    s->loaded = loaded;
    return qd_loaded_read(loaded, worker->access, s->tensor, s->codec, false);
}

static qd_status assign_buffers(slice_work *w) {
    qd_worker *worker = w->worker;
    const qd_route *route = w->route;
    if (worker->buffer_bytes < route->buffer_bytes) {
        free(worker->buffer);
        worker->buffer_bytes = 0;
        QD_NEED(worker->buffer = aligned_alloc(QD_BUFFER_ALIGNMENT, route->buffer_bytes));
        worker->buffer_bytes = route->buffer_bytes;
    }
    char *next = worker->buffer;
    bool shares_parts = w->action == QD_COPY || w->action == QD_CHECK || w->action == QD_SURVEY;
    for (size_t i = 0; i < qd_streamed_parts(&route->from); i++)
        w->from.batch[i] = take(&next, qd_part_room(&route->from.parts[i], route->batch));
    for (size_t i = 0; i < qd_streamed_parts(&route->to); i++)
        w->to.batch[i] =
            shares_parts ? w->from.batch[i] : take(&next, qd_part_room(&route->to.parts[i], route->batch));
    w->from.decoded = take(&next, route->from_values_bytes);
    w->to.decoded = take(&next, route->to_values_bytes);
    w->importance = (float *)take(&next, route->importance_bytes);
    w->compensation_room = take(&next, route->compensation_bytes);
    w->code_room = take(&next, route->judging_bytes);
    qd_access_expect(worker->access, NULL, 0);
    return load_side(worker, 1, &w->to, w->action == QD_COMPARE);
}

static void expect_span(slice_work *w, const qd_span *span) {
    const qd_side *read = input_of(w);
    if (read->loaded) return;
    const qd_part_layout *part = &read->codec->parts[0];
    qd_region last =
        qd_grid_at(qd_whole(w->route->view), w->route->slice, span->first_slice + span->n_slices - 1);
    last = qd_part_region(part, last);
    uint64_t end = qd_min((last.row + last.n_rows - 1) * part->extent.n_cols + last.col + last.n_cols,
                          qd_area(qd_whole(part->extent)));
    qd_access_expect(w->worker->access, &read->tensor->parts[0], qd_dtype_bytes(part->dtype, end));
}

qd_status qd_worker_run(qd_worker *worker, const qd_span *span, qd_slice_result *results) {
    const qd_task *task = &span->task;
    qd_route route;
    QD_TRY(qd_route_open(&route, task, worker->memory_bytes));
    bool is_fit = task->action == QD_FIT; /* which comes here only to be rechecked */
    bool keeps_checksums = task->action != QD_COMPARE && task->target && task->target->checksums;
    bool sums_values = keeps_checksums && task->action == QD_RECODE && route.from.scheme == &qd_scheme_none;
    slice_work w = {.from = {.tensor = task->source, .codec = &route.from},
                    .to = {.tensor = is_fit ? task->source : task->target, .codec = &route.to},
                    .worker = worker,
                    .task = task,
                    .route = &route,
                    .action = is_fit ? QD_COMPARE : task->action,
                    .sums_source = route.checks_source || !sums_values,
                    .sums_values = keeps_checksums,
                    .writes = (task->action == QD_COPY || task->action == QD_RECODE) && !task->is_trial,
                    .rechecks = span->rechecks};
    QD_TRY(assign_buffers(&w));
    QD_TRY(load_side(worker, 0, &w.from, !is_fit));
    expect_span(&w, span);
    for (uint64_t i = 0; i < span->n_slices; i++) {
        qd_region slice = qd_grid_at(qd_whole(route.view), route.slice, span->first_slice + i);
        QD_TRY(qd_check_stop());
        if (span->first_step && worker->look_ahead) QD_TRY(worker->look_ahead(worker->context));
        if (span->first_step) QD_TRY(qd_access_reach(worker->access, span->first_step + i));
        results[i] = (qd_slice_result){0};
        w.from.crc =
            (task->checks_crcs || task->shares_crcs) && !span->rechecks ? &results[i].crc_read : NULL;
        w.to.crc = task->makes_crc ? results[i].crc_written : NULL;
        QD_TRY(run_slice(&w, slice, route.checks_source && !span->rechecks ? &span->expected[i] : NULL,
                         &results[i]));
    }
    /* The parts of a whole scheme count as the first slice's output. */
    bool has_whole_target = is_fit || (w.from.loaded && task->action == QD_COPY);
    if (!has_whole_target || task->is_trial || span->first_slice > 0) return QD_OK;
    return span->rechecks ? qd_loaded_sum_output(worker->access, task->target, &results->written)
                          : qd_loaded_write(w.from.loaded, worker->access, task->target, &results->written);
}

static qd_status read_batch_as_floats(slice_work *w, qd_region batch, float *values) {
    qd_side *original = &w->to;
    const qd_array *array = original->tensor->parts;
    qd_dtype dtype = original->tensor->dtype;
    uint64_t first = batch.row * w->route->view.n_cols + batch.col;
    if (qd_side_is_raw(original) && dtype == QD_F32)
        return qd_access_read(w->worker->access, array, first * sizeof *values,
                              qd_area(batch) * sizeof *values, values, NULL);
    QD_TRY(qd_side_transfer(w->worker->access, original, batch, QD_READ));
    qd_side_locate(original, batch, batch);
    if (qd_side_is_raw(original))
        qd_convert_values(original->tile[0], dtype, values, QD_F32, qd_area(batch));
    else
        qd_side_decode(original, batch, values, QD_F32);
    return QD_OK;
}

qd_status qd_worker_read_original(qd_worker *worker, const qd_task *comparison, const qd_route *route,
                                  qd_region rows, float *values) {
    /* Not zeroed as a whole: this is called for single rows, and the checksums are large. */
    slice_work w;
    w.worker = worker;
    w.route = (qd_route *)route; /* only an encoding changes it */
    w.action = QD_COMPARE;
    memset(w.to.batch, 0, sizeof w.to.batch);
    memset(w.to.tile, 0, sizeof w.to.tile);
    w.to.tensor = comparison->target;
    w.to.codec = &route->to;
    w.to.loaded = NULL;
    w.to.crc = NULL;
    QD_TRY(assign_buffers(&w));
    for (uint64_t i = 0, n_batches = qd_grid_count(rows, route->batch); i < n_batches; i++) {
        qd_region batch = qd_grid_at(rows, route->batch, i);
        float *into = values + (batch.row - rows.row) * rows.n_cols + batch.col;
        QD_TRY(qd_at_tensor(read_batch_as_floats(&w, batch, into), w.to.tensor->name));
    }
    return QD_OK;
}

qd_error_sums qd_slices_sums(const qd_slice_result *results, uint64_t n_slices) {
    qd_error_sums sums = {0};
    for (uint64_t i = 0; i < n_slices; i++) {
        sums.difference += results[i].error.difference;
        sums.source += results[i].error.source;
    }
    return sums;
}

void qd_worker_free(qd_worker *worker) {
    free(worker->buffer);
    free(worker->indexed.items);
    for (size_t i = 0; i < QD_COUNT(worker->loaded); i++) qd_loaded_free(&worker->loaded[i]);
}
