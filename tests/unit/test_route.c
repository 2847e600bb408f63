#include "harness.h"

#include "arithmetic.h"
#include "identify.h"
#include "plan.h"

#include <inttypes.h>
#include <string.h>

static const char *const schemes[] = {"none",      "f16",         "int8",          "int8:group=48",
                                      "int4:asym", "int4:axis=0", "fp8:block=128", "int8:group=2048:axis=0"};
static const qd_extent views[] = {{1, 1},       {5000, 1},    {300, 33},    {4544, 4544},
                                  {3, 5000001}, {200, 70001}, {9000000, 3}, {70000, 70000}};

static bool is_same(qd_extent a, qd_extent b) {
    return a.n_rows == b.n_rows && a.n_cols == b.n_cols;
}

static void check_task(const qd_task *task) {
    qd_route roomy, tight;
    if (!CHECK_OK(qd_route_open(&roomy, task, 64 * QD_MIB)) || !CHECK_OK(qd_route_open(&tight, task, 1)))
        return;
    CHECK(is_same(roomy.slice, tight.slice) && is_same(roomy.tile, tight.tile) &&
          is_same(tight.batch, tight.tile));
    CHECK(roomy.buffer_bytes <= 32 * QD_MIB);
    CHECK(qd_falls_on_cells(roomy.batch, roomy.tile, roomy.slice));
    CHECK(roomy.tile.n_rows == 1 || roomy.tile.n_cols == roomy.slice.n_cols);
    const qd_codec *whole_cells[] = {&roomy.to, roomy.checks_source ? &roomy.from : &roomy.to};
    for (size_t i = 0; i < QD_COUNT(whole_cells); i++) {
        CHECK(qd_falls_on_cells(roomy.slice, whole_cells[i]->cell, roomy.view));
        CHECK(qd_falls_on_cells(roomy.tile, whole_cells[i]->cell, roomy.slice));
    }
}

static bool plan(qd_plan *result, const qd_model *source, const char *scheme) {
    static const qd_store store = {QD_STORE_FILE};
    for (const qd_tensor *t = source->tensors.items; t < source->tensors.items + source->tensors.count; t++)
        for (size_t i = 0; i < t->n_parts; i++) t->parts[i].store = &store;
    qd_recipe recipe = {.decodes = true};
    qd_spec spec;
    if (!CHECK_OK(qd_spec_parse(scheme, &spec))) return false;
    qd_rule rule = {.glob = "*", .scheme = &spec};
    recipe.rules.items = &rule;
    recipe.rules.count = 1;
    qd_capacity holds = {.format = "qd", .any_scheme = true, .checksums = true};
    if (!CHECK_OK(qd_plan_conversion(result, source, &recipe, holds, 64 * QD_MIB, NULL))) return false;
    for (size_t i = 0; i < result->tasks.count; i++) check_task(&result->tasks.items[i]);
    return true;
}

/* From a plain source into each scheme, and from there into each other. */
static void every_pair_of_schemes_is_cut_on_whole_cells_and_checked(void) {
    for (size_t v = 0; v < QD_COUNT(views); v++) {
        qd_model source = {0};
        qd_tensor *tensor;
        CHECK_OK(qd_model_add_tensor(&source, "w", QD_BF16, (uint64_t[]){views[v].n_rows, views[v].n_cols}, 2,
                                     &tensor));
        for (size_t pair = 0; pair < QD_COUNT(schemes) * QD_COUNT(schemes); pair++) {
            const char *from = schemes[pair / QD_COUNT(schemes)], *to = schemes[pair % QD_COUNT(schemes)];
            unit_context("%" PRIu64 " x %" PRIu64 ", %s then %s", views[v].n_rows, views[v].n_cols, from, to);
            qd_plan first = {0}, second = {0};
            qd_route route;
            if (plan(&first, &source, from) && plan(&second, &first.target, to) &&
                CHECK_OK(qd_route_open(&route, &second.tasks.items[0], QD_MIB)))
                CHECK(route.checks_source);
            qd_plan_free(&second);
            qd_plan_free(&first);
        }
        qd_model_free(&source);
    }
}

static void gpt2_gets_scales_down_its_columns_and_its_lookalikes_do_not(void) {
    for (int is_conv1d = 0; is_conv1d <= 1; is_conv1d++) {
        qd_model source = {0};
        qd_plan result = {0};
        qd_tensor *tensor;
        uint64_t shape[] = {is_conv1d ? 256 : 768, is_conv1d ? 768 : 256};
        CHECK_OK(qd_model_add_tensor(&source, "h.0.attn.c_attn.weight", QD_F32, shape, 2, &tensor));
        CHECK_OK(qd_model_add_tensor(&source, "wte.weight", QD_F32, shape, 2, &tensor));
        qd_identify_tensors(NULL, &source);
        if (plan(&result, &source, "int8")) {
            CHECK(strcmp(qd_spec_text(result.target.tensors.items[0].scheme).text,
                         is_conv1d ? "int8:axis=0" : "int8") == 0);
            CHECK(strcmp(qd_spec_text(result.target.tensors.items[1].scheme).text,
                         is_conv1d ? "int8:group=32:axis=0" : "int8") == 0);
        }
        qd_plan_free(&result);
        qd_model_free(&source);
    }
}

const unit_case unit_cases[] = {
    UNIT_CASE(every_pair_of_schemes_is_cut_on_whole_cells_and_checked),
    UNIT_CASE(gpt2_gets_scales_down_its_columns_and_its_lookalikes_do_not),
    {0},
};
