#include "harness.h"

#include "arithmetic.h"
#include "names.h"

#include <string.h>

static qd_status add(qd_model *model, const char *name, qd_dtype dtype, size_t n_dims,
                     const uint64_t *shape) {
    qd_tensor *tensor;
    return qd_model_add_tensor(model, name, dtype, shape, n_dims, &tensor);
}

static void views_fold_kernels_into_columns_and_experts_into_rows(void) {
    static const struct {
        size_t n_dims;
        uint64_t shape[5];
        qd_extent view;
    } cases[] = {
        {0, {0}, {1, 1}},
        {1, {7}, {1, 7}},
        {2, {5, 3}, {5, 3}},
        {3, {8, 512, 256}, {4096, 256}},
        {3, {384, 80, 3}, {384, 240}},
        {4, {64, 128, 3, 3}, {64, 1152}},
        {4, {768, 3, 16, 16}, {768, 768}},
        {5, {12, 64, 128, 3, 3}, {768, 1152}},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_model model = {0};
        unit_context("case %zu", i);
        if (CHECK_OK(add(&model, "w", QD_F32, cases[i].n_dims, cases[i].shape)))
            CHECK(memcmp(&model.tensors.items[0].view, &cases[i].view, sizeof(qd_extent)) == 0);
        qd_model_free(&model);
    }
}

static void shapes_past_the_limits_are_refused(void) {
    qd_model model = {0};
    uint64_t huge = (uint64_t)1 << 40;
    CHECK_FAILS(add(&model, "w", QD_U8, 2, (uint64_t[]){huge, huge}), QD_FAILED, "2^48");
    CHECK_FAILS(add(&model, "w", QD_U8, 3, (uint64_t[]){huge, huge, 0}), QD_FAILED, "2^48");
    CHECK_FAILS(add(&model, "w", QD_F4, 1, (uint64_t[]){3}), QD_FAILED, "whole bytes");
    CHECK_FAILS(add(&model, "\xff", QD_U8, 1, (uint64_t[]){3}), QD_FAILED, "UTF-8");
    CHECK(model.tensors.count == 0);
    CHECK_OK(add(&model, "w", QD_U8, 1, &huge));
    CHECK_OK(add(&model, "w", QD_U8, 1, &huge));
    CHECK_FAILS(qd_names_check_unique(&model), QD_FAILED, "twice");
    qd_model_free(&model);
}

static void inner_paths_stay_inside(void) {
    static const char *const inner[] = {"a", "a/b", "...", ".a", "..a/b..", "a b:c"};
    static const char *const outer[] = {"", "/a", "a/", "a//b", ".", "..", "../a", "a/../b", "a/."};
    for (size_t i = 0; i < QD_COUNT(inner); i++) CHECK(qd_is_inner_path(inner[i]));
    for (size_t i = 0; i < QD_COUNT(outer); i++) CHECK(!qd_is_inner_path(outer[i]));
}

static void printable_text_holds_no_controls(void) {
    qd_text text = {0};
    qd_text_add_printable(&text, "a\n\x1b[2J\xc2\x9b\xc3\xa9\xed\xa0\x80");
    CHECK(strcmp(text.data, "a\\x0a\\x1b[2J\\xc2\\x9b\xc3\xa9\\xed\\xa0\\x80") == 0);
    qd_text_free(&text);
}

static void sizes_have_three_digits(void) {
    CHECK(strcmp(qd_size_figure(999).text, "999 B") == 0);
    CHECK(strcmp(qd_size_figure(999600).text, "1.00 MB") == 0);
    CHECK(strcmp(qd_size_figure(22000000000).text, "22.0 GB") == 0);
    CHECK(strcmp(qd_size_figure(UINT64_MAX).text, "18.4 EB") == 0);
}

static void a_long_message_keeps_its_cause(void) {
    char *path = unit_allocate(QD_MESSAGE_BYTES);
    memset(path, 'p', QD_MESSAGE_BYTES - 1);
    qd_set_message("the cause");
    qd_prefix_message("%s", path);
    CHECK(qd_starts_with(qd_message(), "ppp") && qd_ends_with(qd_message(), ": the cause"));
}

const unit_case unit_cases[] = {
    UNIT_CASE(views_fold_kernels_into_columns_and_experts_into_rows),
    UNIT_CASE(shapes_past_the_limits_are_refused),
    UNIT_CASE(inner_paths_stay_inside),
    UNIT_CASE(printable_text_holds_no_controls),
    UNIT_CASE(sizes_have_three_digits),
    UNIT_CASE(a_long_message_keeps_its_cause),
    {0},
};
