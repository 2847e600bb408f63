/* A trellis finds the best point only if its rows reach exactly the codebook's points. */
#include "codebook.h"
#include "harness.h"

#include <string.h>

static void count_columns(const qd_trellis *trellis, size_t n_halves, size_t slot, unsigned counts[]) {
    if (slot < n_halves) {
        counts[slot]++;
        return;
    }
    for (size_t i = 0; i < 2; i++) {
        size_t earlier = trellis->merges[slot - n_halves][i];
        if (CHECK(earlier < slot)) count_columns(trellis, n_halves, earlier, counts);
    }
}

static void a_trellis_reaches_each_point_once(void) {
    for (qd_codebook_id id = 0; id < QD_N_CODEBOOKS; id++) {
        const qd_point_list *list = &qd_point_lists[id];
        const qd_trellis *trellis = qd_trellis_of(id);
        const uint8_t *slot = trellis->row_slots;
        size_t n_halves = list->radix == 3 ? QD_HALF_VALUES : 64;
        unsigned wanted[QD_N_KEYS] = {0}, reached[QD_N_KEYS] = {0};
        unit_context("codebook %d", id);
        for (size_t i = 0; i < list->n_points; i++) wanted[list->keys[i]] = 1;
        for (size_t row = 0; row < n_halves; row++)
            for (size_t i = 0; i < trellis->row_lengths[row]; i++)
                count_columns(trellis, n_halves, *slot++, reached + row * n_halves);
        CHECK(memcmp(reached, wanted, sizeof wanted) == 0);
        CHECK((size_t)(slot - trellis->row_slots) < list->n_points);
    }
}

const unit_case unit_cases[] = {
    UNIT_CASE(a_trellis_reaches_each_point_once),
    {0},
};
