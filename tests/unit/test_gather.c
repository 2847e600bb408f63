#include "harness.h"

#include "arithmetic.h"
#include "boxes.h"
#include "crc.h"
#include "gather.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_AXES = 4, MAX_CUTS = 3, STORAGE_BYTES = 1 << 23 };

static uint64_t draws;

static uint64_t draw(uint64_t n_choices) {
    return qd_scramble(++draws) % n_choices;
}

typedef struct {
    uint64_t origin[MAX_AXES], extent[MAX_AXES], strides[MAX_AXES];
} box_lists;

/* The axes in any order, some with gaps and some repeated by a stride of 0. */
static void draw_strides(box_lists *lists, size_t n_dims) {
    size_t first = draw(n_dims), step = draw(2) ? 1 : n_dims - 1;
    uint64_t stride = 1 + draw(4) / 3;
    for (size_t i = 0; i < n_dims; i++) {
        size_t axis = (first + i * step) % n_dims;
        lists->strides[axis] = draw(12) ? stride : 0;
        stride =
            stride * lists->extent[axis] + (i + 2 == n_dims && lists->extent[axis] < 40 ? draw(2) * 300 : 0);
    }
}

static void expect_element(const qd_array *array, uint64_t index, unsigned char *element) {
    uint64_t width = qd_dtype_bytes(array->dtype, 1);
    for (const qd_box *box = array->boxes; box < array->boxes + array->n_boxes; box++) {
        uint64_t rest = index, at = 0;
        bool is_inside = true;
        for (size_t axis = array->n_dims; axis-- > 0; rest /= array->shape[axis]) {
            uint64_t within = rest % array->shape[axis] - box->origin[axis];
            is_inside &= within < box->extent[axis];
            at += within * box->strides[axis];
        }
        const unsigned char *stored =
            (const unsigned char *)box->bytes.store->bytes + box->bytes.offset_bytes;
        for (size_t i = 0; is_inside && i < width; i++)
            element[i] = stored[at * width + (box->flags ? width - 1 - i : i)];
    }
}

static void check_one_array(qd_model *model, qd_range storage, const qd_gatherer *gatherer) {
    static const qd_dtype dtypes[] = {QD_U8, QD_BF16, QD_F32, QD_I64};
    size_t n_dims = 1 + draw(MAX_AXES), axis = draw(n_dims), n_boxes = 1 + draw(MAX_CUTS);
    uint64_t shape[MAX_AXES];
    for (size_t i = 0; i < n_dims; i++) shape[i] = 1 + draw(n_dims <= 2 ? 330 : n_dims == 3 ? 40 : 12);
    box_lists lists[MAX_CUTS] = {0};
    qd_box boxes[MAX_CUTS];
    for (size_t i = 0; i < n_boxes; i++) {
        memcpy(lists[i].extent, shape, sizeof shape);
        lists[i].origin[axis] = shape[axis] * i / n_boxes;
        lists[i].extent[axis] = shape[axis] * (i + 1) / n_boxes - lists[i].origin[axis];
        draw_strides(&lists[i], n_dims);
        boxes[i] =
            (qd_box){qd_subrange(storage, draw(99), STORAGE_BYTES - 99), lists[i].origin, lists[i].extent,
                     draw(3) ? lists[i].strides : NULL, draw(4) ? 0 : QD_BOX_BIG_ENDIAN};
    }
    qd_array array = {.dtype = dtypes[draw(QD_COUNT(dtypes))], .n_dims = (uint32_t)n_dims, .shape = shape};
    if (!CHECK_OK(qd_array_set_boxes(&model->arena, &array, boxes, n_boxes))) return;
    uint64_t n_elements = qd_shape_elements(shape, n_dims), width = qd_dtype_bytes(array.dtype, 1);
    uint64_t first = draw(2) * draw(n_elements),
             n = draw(2) ? n_elements - first : 1 + draw(n_elements - first);
    unsigned char *got = unit_allocate_guarded(n * width), *expected = unit_allocate(n * width);
    for (uint64_t i = 0; i < n; i++) expect_element(&array, first + i, expected + i * width);
    CHECK(qd_gather(gatherer, &array, first, n, got) == QD_OK && memcmp(got, expected, n * width) == 0);
}

static qd_range random_storage(qd_model *model) {
    uint64_t *words = unit_allocate(STORAGE_BYTES);
    for (size_t i = 0; i < STORAGE_BYTES / sizeof *words; i++) words[i] = qd_scramble(i + 1);
    qd_range storage = {0};
    CHECK_OK(qd_add_memory_range(model, "storage", words, STORAGE_BYTES, &storage));
    return storage;
}

static void any_run_of_any_boxes_is_gathered(void) {
    qd_model model = {0};
    qd_range storage = random_storage(&model);
    qd_gatherer gatherer = {&(qd_reader){0}, unit_allocate_guarded(QD_STAGING_BYTES)};
    for (uint64_t seed = 0; seed < 400; seed++) {
        unit_context("seed %" PRIu64, seed);
        draws = seed << 20;
        check_one_array(&model, storage, &gatherer);
    }
    qd_model_free(&model);
}

enum { N_TILES = 200, TILE_AXES = 3 };

/* Cuts a box in two again and again, so that the boxes form no grid. */
static void draw_tiling(qd_range storage, const uint64_t *shape, box_lists *lists, qd_box *boxes) {
    lists[0] = (box_lists){.extent = {shape[0], shape[1], shape[2]}};
    for (size_t n = 1; n < N_TILES;) {
        box_lists *cut = &lists[draw(n)];
        size_t axis = draw(TILE_AXES);
        if (cut->extent[axis] == 1) continue;
        lists[n] = *cut;
        cut->extent[axis] = 1 + draw(cut->extent[axis] - 1);
        lists[n].origin[axis] += cut->extent[axis];
        lists[n++].extent[axis] -= cut->extent[axis];
    }
    for (size_t i = 0; i < N_TILES; i++)
        boxes[i] =
            (qd_box){qd_subrange(storage, 16 * i, STORAGE_BYTES / 2), lists[i].origin, lists[i].extent};
}

/* As on a worker, the array has only the boxes that a search for the run finds. */
static void searches_find_the_boxes_of_any_tiling(void) {
    qd_model model = {0};
    qd_range storage = random_storage(&model);
    qd_gatherer gatherer = {&(qd_reader){0}, unit_allocate(QD_STAGING_BYTES)};
    const uint64_t shape[TILE_AXES] = {7, 12, 30}, n_elements = qd_shape_elements(shape, TILE_AXES);
    for (uint64_t seed = 0; seed < 300; seed++) {
        unit_context("seed %" PRIu64, seed);
        draws = seed << 20;
        box_lists lists[N_TILES];
        qd_box boxes[N_TILES];
        draw_tiling(storage, shape, lists, boxes);
        qd_array array = {.dtype = QD_U8, .n_dims = TILE_AXES, .shape = shape};
        if (!CHECK_OK(qd_array_set_boxes(&model.arena, &array, boxes, N_TILES))) break;
        uint64_t first = draw(n_elements), n = 1 + draw(qd_min(n_elements - first, seed % 2 ? 40 : 900));
        qd_array part = array;
        part.boxes = boxes;
        part.n_boxes = 0;
        qd_box_search search = qd_search_run(&array, first, first + n);
        for (const qd_box *box; (box = qd_next_box(&search));) boxes[part.n_boxes++] = *box;
        unsigned char *got = unit_allocate_guarded(n), *expected = unit_allocate(n);
        for (uint64_t i = 0; i < n; i++) expect_element(&array, first + i, expected + i);
        CHECK(qd_gather(&gatherer, &part, first, n, got) == QD_OK && memcmp(got, expected, n) == 0);
        part.n_boxes = 0;
        CHECK_FAILS(qd_gather(&gatherer, &part, first, n, got), QD_FAILED, "chunk");
    }
    qd_model_free(&model);
}

static void crc_shares_add_up_in_any_order(void) {
    qd_model model = {0};
    qd_range storage = random_storage(&model);
    uint64_t shape[] = {700, 900}, half[] = {700, 450}, n_bytes = sizeof(uint16_t) * 700 * 450;
    qd_crc crcs[2];
    qd_box boxes[2];
    uint64_t origins[2][2] = {{0, 0}, {0, 450}};
    for (size_t i = 0; i < 2; i++) {
        qd_range bytes = qd_subrange(storage, i * n_bytes, n_bytes);
        crcs[i] = (qd_crc){bytes, (uint32_t)crc32(0, (const Bytef *)storage.store->bytes + bytes.offset_bytes,
                                                  (uInt)n_bytes)};
        boxes[i] = (qd_box){bytes, origins[i], half, .crc = &crcs[i]};
    }
    qd_array array = {.dtype = QD_BF16, .n_dims = 2, .shape = shape};
    CHECK(qd_array_set_boxes(&model.arena, &array, boxes, 2) == QD_OK && qd_array_covers_its_crcs(&array));
    uint32_t crc = 0;
    qd_gatherer gatherer = {&(qd_reader){0}, unit_allocate(QD_STAGING_BYTES), &crc};
    void *elements = unit_allocate(2 * n_bytes);
    CHECK_OK(qd_gather(&gatherer, &array, 123456, 700 * 900 - 123456, elements));
    CHECK_OK(qd_gather(&gatherer, &array, 0, 123456, elements));
    CHECK(crc == (crcs[0].value ^ crcs[1].value));
    qd_model_free(&model);
}

static void boxes_must_cover_exactly_and_stay_in_their_storage(void) {
    qd_model model = {0};
    qd_range storage = random_storage(&model);
    uint64_t shape[] = {4, 6}, wide[] = {2, 6}, tall[] = {4, 3}, low[] = {3, 0}, huge[] = {UINT64_MAX / 2, 1};
    qd_array array = {.dtype = QD_F32, .n_dims = 2, .shape = shape};
    CHECK_FAILS(qd_array_set_boxes(&model.arena, &array, &(qd_box){storage, NULL, wide}, 1), QD_FAILED,
                "12 of its 24");
    CHECK_FAILS(
        qd_array_set_boxes(&model.arena, &array, (qd_box[]){{storage, NULL, wide}, {storage, NULL, tall}}, 2),
        QD_FAILED, "overlap");
    CHECK_FAILS(qd_array_set_boxes(&model.arena, &array, &(qd_box){storage, low, wide}, 1), QD_FAILED,
                "outside its shape");
    CHECK_FAILS(qd_array_set_boxes(&model.arena, &array, &(qd_box){storage, .strides = huge}, 1), QD_FAILED,
                "storage");
    CHECK_FAILS(qd_array_set_boxes(&model.arena, &array, &(qd_box){qd_subrange(storage, 0, 95)}, 1),
                QD_FAILED, "storage");
    CHECK_OK(qd_array_set_boxes(&model.arena, &array, &(qd_box){qd_subrange(storage, 0, 96)}, 1));
    qd_model_free(&model);
}

const unit_case unit_cases[] = {
    UNIT_CASE(any_run_of_any_boxes_is_gathered),
    UNIT_CASE(searches_find_the_boxes_of_any_tiling),
    UNIT_CASE(crc_shares_add_up_in_any_order),
    UNIT_CASE(boxes_must_cover_exactly_and_stay_in_their_storage),
    {0},
};
