/* The points lie on a lattice, so many rows have the same columns. The trellis saves that work as Paar's
 * algorithm does for XOR circuits: the two slots that most rows share become a new one, again and again. It
 * leaves 265 of the 1024 steps for IQ2_S, and 836 of 2048 for IQ1. */
#include "codebook.h"

#include <pthread.h>
#include <stdbool.h>

/* A merge costs about as much as this many steps of a row. */
enum { MERGE_COST = 4 };

static qd_codebook codebooks[QD_N_CODEBOOKS];
static qd_trellis trellises[QD_N_CODEBOOKS];

static void spell_points(void) {
    for (size_t id = 0; id < QD_N_CODEBOOKS; id++) {
        const qd_point_list *list = &qd_point_lists[id];
        for (size_t index = 0; index < list->n_points; index++) {
            unsigned key = list->keys[index];
            codebooks[id].index_of_key[key] = (uint16_t)index;
            for (size_t i = 0; i < list->n_digits; i++, key /= list->radix)
                codebooks[id].digits[index][i] = (uint8_t)(key % list->radix);
        }
    }
}

const qd_codebook *qd_codebook_of(qd_codebook_id id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, spell_points);
    return &codebooks[id];
}

/* Those that list a slot. */
typedef struct {
    uint64_t bits[2];
} row_set;

static row_set in_both(row_set a, row_set b) {
    return (row_set){{a.bits[0] & b.bits[0], a.bits[1] & b.bits[1]}};
}

/* Returns false if no pair is worth a merge. */
static bool find_commonest_pair(const row_set rows[], size_t n_slots, uint8_t pair[2]) {
    int most = MERGE_COST;
    for (size_t a = 0; a < n_slots; a++) {
        for (size_t b = a + 1; b < n_slots; b++) {
            row_set both = in_both(rows[a], rows[b]);
            int count = __builtin_popcountll(both.bits[0]) + __builtin_popcountll(both.bits[1]);
            if (count <= most) continue;
            most = count;
            pair[0] = (uint8_t)a;
            pair[1] = (uint8_t)b;
        }
    }
    return most > MERGE_COST;
}

static void build_trellis(const qd_point_list *list, qd_trellis *trellis) {
    size_t n_halves = 1;
    for (size_t i = 0; i < list->n_digits / 2; i++) n_halves *= list->radix;
    row_set rows[QD_MAX_SLOTS] = {0};
    for (size_t i = 0; i < list->n_points; i++) {
        size_t row = list->keys[i] / n_halves;
        rows[list->keys[i] % n_halves].bits[row / 64] |= (uint64_t)1 << row % 64;
    }
    size_t n_slots = n_halves;
    for (; n_slots < QD_MAX_SLOTS; n_slots++, trellis->n_merges++) {
        uint8_t *pair = trellis->merges[trellis->n_merges];
        if (!find_commonest_pair(rows, n_slots, pair)) break;
        rows[n_slots] = in_both(rows[pair[0]], rows[pair[1]]);
        for (size_t i = 0; i < 4; i++) rows[pair[i / 2]].bits[i % 2] &= ~rows[n_slots].bits[i % 2];
    }
    uint8_t *next = trellis->row_slots;
    for (size_t row = 0; row < n_halves; row++) {
        for (size_t slot = 0; slot < n_slots; slot++) {
            if (!(rows[slot].bits[row / 64] >> row % 64 & 1)) continue;
            *next++ = (uint8_t)slot;
            trellis->row_lengths[row]++;
        }
    }
}

static void build_trellises(void) {
    for (size_t id = 0; id < QD_N_CODEBOOKS; id++) build_trellis(&qd_point_lists[id], &trellises[id]);
}

const qd_trellis *qd_trellis_of(qd_codebook_id id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, build_trellises);
    return &trellises[id];
}
