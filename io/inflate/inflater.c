/* Deflate can only be decoded forward, since a block may start at any bit and copy from the 32 KiB before it.
 * ISA-L does not stop between blocks, but keeps all that it knows in one struct whose only pointers are to
 * the caller's buffers. So an access point is a copy of that struct, and can be taken anywhere.
 *
 * Long reads are inflated straight into place. Short ones, and what is passed over, go through a ring of
 * recent bytes, because parsers often step back a little: from a checksum to the parse, or from a zip's end
 * to its start. */
#include "inflater.h"

#include "arithmetic.h"
#include "file.h"
#include "gzip.h"

#include <isa-l/igzip_lib.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_INPUT_BYTES = 1 << 12,
    MAX_INPUT_BYTES = 1 << 17,
    RING_BYTES = 1 << 17,
    MIN_DIRECT_BYTES = 1 << 15,
    MAX_CALL_BYTES = 1 << 30,
    GZIP_RESERVED_FLAGS = 0xE0
};

struct qd_inflater {
    bool is_gzip, has_ended;
    uint64_t n_fetched_bytes, offset_bytes;
    uint64_t fetch_bytes;
    uint64_t n_recent_bytes; /* before the offset, each at its own offset modulo the ring's size */
    struct inflate_state state;
    uint8_t input[MAX_INPUT_BYTES], ring[RING_BYTES];
};

/* The state ends with a buffer that is about half full. */
#define STATE_HEAD_BYTES offsetof(struct inflate_state, tmp_out_buffer)

qd_status qd_inflater_new(qd_inflater **inflater) {
    QD_NEED(*inflater = calloc(1, sizeof **inflater));
    return QD_OK;
}

void qd_inflater_place(qd_inflater *inflater, const qd_store *store, const qd_access_point *point) {
    isal_inflate_init(&inflater->state);
    inflater->is_gzip = store->index != NULL;
    inflater->has_ended = false;
    inflater->n_fetched_bytes = point ? point->compressed_bytes : 0;
    inflater->offset_bytes = point ? point->offset_bytes : 0;
    inflater->fetch_bytes = MIN_INPUT_BYTES;
    inflater->n_recent_bytes = 0;
    if (point) memcpy(&inflater->state, point->state, point->n_state_bytes);
    inflater->state.next_in = inflater->input;
    inflater->state.avail_in = 0;
}

qd_status qd_access_point_reserve(qd_arena *arena, qd_access_point *point) {
    if (!point->state) QD_NEED(point->state = qd_arena_allocate(arena, 1, sizeof(struct inflate_state)));
    return QD_OK;
}

static uint64_t consumed_bytes(const qd_inflater *inflater) {
    return inflater->n_fetched_bytes - inflater->state.avail_in;
}

void qd_inflater_save(const qd_inflater *inflater, qd_access_point *point) {
    point->compressed_bytes = consumed_bytes(inflater);
    point->offset_bytes = inflater->offset_bytes;
    point->n_state_bytes = STATE_HEAD_BYTES + (size_t)inflater->state.tmp_out_valid;
    memcpy(point->state, &inflater->state, point->n_state_bytes);
}

/* ISA-L decodes ahead as far as its input goes, so fetches start short, and grow if reading goes on. */
static qd_status fetch(qd_inflater *inflater, qd_reader *reader, qd_range compressed,
                       uint64_t n_wanted_bytes) {
    if (inflater->state.avail_in > 0) return QD_OK;
    uint64_t n_bytes = qd_min(qd_max(n_wanted_bytes, inflater->fetch_bytes), MAX_INPUT_BYTES);
    inflater->fetch_bytes = 2 * n_bytes;
    n_bytes = qd_min(n_bytes, compressed.size_bytes - inflater->n_fetched_bytes);
    QD_TRY(qd_range_read(reader, compressed, inflater->n_fetched_bytes, n_bytes, inflater->input));
    inflater->n_fetched_bytes += n_bytes;
    inflater->state.next_in = inflater->input;
    inflater->state.avail_in = (uint32_t)n_bytes;
    return QD_OK;
}

static qd_status fail_truncated(qd_range compressed) {
    return qd_fail("%s: its compressed data is truncated; copy or download it again",
                   compressed.store->label);
}

static qd_status fail_damaged(qd_range compressed, int result) {
    const char *cause = result == ISAL_INCORRECT_CHECKSUM ? "wrong CRC or length"
                        : result == ISAL_INVALID_BLOCK    ? "an invalid block"
                        : result == ISAL_INVALID_SYMBOL   ? "an invalid code"
                        : result == ISAL_INVALID_LOOKBACK ? "a match that starts too far back"
                                                          : "an invalid header";
    return qd_fail("%s: cannot inflate it (%s); " QD_DAMAGED, compressed.store->label, cause);
}

/* isal_inflate could read the header too, but forgets its flags if the input runs out within it. */
static qd_status start_member(qd_inflater *inflater, qd_reader *reader, qd_range compressed) {
    struct isal_gzip_header header = {0};
    isal_inflate_reset(&inflater->state);
    int result = ISAL_END_INPUT;
    while (result == ISAL_END_INPUT) {
        QD_TRY(fetch(inflater, reader, compressed, 0));
        if (inflater->state.avail_in == 0) return fail_truncated(compressed);
        result = isal_read_gzip_header(&inflater->state, &header);
    }
    if (result != ISAL_DECOMP_OK || (header.flags & GZIP_RESERVED_FLAGS))
        return fail_damaged(compressed, ISAL_INVALID_WRAPPER);
    inflater->state.crc_flag = ISAL_GZIP_NO_HDR_VER;
    return QD_OK;
}

/* A gzip file may have several members, as those of bgzip and of `cat` do. As gzip does, this ignores what
 * follows the last: tape drives and dd pad with zeros. */
static qd_status pass_end(qd_inflater *inflater, qd_reader *reader, qd_range compressed) {
    uint8_t magic[2] = {0};
    uint64_t at = consumed_bytes(inflater);
    if (inflater->is_gzip)
        QD_TRY(
            qd_range_read(reader, compressed, at, qd_min(sizeof magic, compressed.size_bytes - at), magic));
    inflater->has_ended = magic[0] != 0x1F || magic[1] != 0x8B;
    return inflater->has_ended ? QD_OK : start_member(inflater, reader, compressed);
}

qd_status qd_inflater_advance(qd_inflater *inflater, qd_reader *reader, qd_range compressed, void *bytes,
                              uint64_t capacity, uint64_t *n_bytes) {
    struct inflate_state *state = &inflater->state;
    *n_bytes = 0;
    if (inflater->is_gzip && inflater->n_fetched_bytes == 0)
        return start_member(inflater, reader, compressed);
    if (state->block_state == ISAL_BLOCK_FINISH) return pass_end(inflater, reader, compressed);
    QD_TRY(fetch(inflater, reader, compressed, capacity));
    bool has_input = state->avail_in > 0;
    state->next_out = bytes;
    state->avail_out = (uint32_t)qd_min(capacity, MAX_CALL_BYTES);
    int result = isal_inflate(state);
    if (result != ISAL_DECOMP_OK) return fail_damaged(compressed, result);
    *n_bytes = (uint64_t)(state->next_out - (uint8_t *)bytes);
    inflater->offset_bytes += *n_bytes;
    bool is_stuck = !has_input && *n_bytes == 0 && state->block_state != ISAL_BLOCK_FINISH;
    return is_stuck ? fail_truncated(compressed) : QD_OK;
}

bool qd_inflater_has_ended(const qd_inflater *inflater) {
    return inflater->has_ended;
}

uint64_t qd_inflater_distance(const qd_inflater *inflater, uint64_t offset_bytes) {
    if (offset_bytes >= inflater->offset_bytes) return offset_bytes - inflater->offset_bytes;
    return inflater->offset_bytes - offset_bytes <= inflater->n_recent_bytes ? 0 : UINT64_MAX;
}

qd_status qd_inflater_read(qd_inflater *inflater, qd_reader *reader, qd_range range, char *bytes) {
    const qd_store *store = range.store;
    for (uint64_t next = range.offset_bytes, end = next + range.size_bytes, n; next < end;) {
        uint64_t at = inflater->offset_bytes;
        char *into = bytes + (next - range.offset_bytes);
        if (next < at) {
            n = qd_min(qd_min(at, end) - next, RING_BYTES - next % RING_BYTES);
            memcpy(into, inflater->ring + next % RING_BYTES, n);
            next += n;
        } else if (inflater->has_ended) {
            return qd_fail("%s: a compressed member is shorter than its header says; " QD_DAMAGED,
                           store->label);
        } else if (next == at && range.size_bytes >= MIN_DIRECT_BYTES) {
            QD_TRY(qd_inflater_advance(inflater, reader, store->compressed, into, end - at, &n));
            inflater->n_recent_bytes = 0;
            next += n;
        } else {
            QD_TRY(qd_inflater_advance(inflater, reader, store->compressed, inflater->ring + at % RING_BYTES,
                                       qd_min(end - at, RING_BYTES - at % RING_BYTES), &n));
            inflater->n_recent_bytes = qd_min(inflater->n_recent_bytes + n, RING_BYTES);
        }
    }
    return QD_OK;
}

size_t qd_gzip_peek(const void *compressed, size_t n_compressed, void *bytes, size_t capacity) {
    struct inflate_state state;
    isal_inflate_init(&state);
    state.next_in = (uint8_t *)compressed;
    state.avail_in = (uint32_t)n_compressed;
    state.next_out = bytes;
    state.avail_out = (uint32_t)capacity;
    if (isal_read_gzip_header(&state, &(struct isal_gzip_header){0}) == ISAL_DECOMP_OK) isal_inflate(&state);
    return capacity - state.avail_out;
}
