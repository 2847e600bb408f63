/* From a scheme's text to a codec. */
#include "arithmetic.h"
#include "harness.h"
#include "samples.h"
#include "scheme.h"

#include <string.h>

static void bad_text_is_wrong_usage(void) {
    static const char *const cases[][2] = {
        {"", "unknown scheme ''"},
        {"int3", "unknown scheme 'int3'; the schemes are none, f32, f16, bf16, int8, int4, fp8"},
        {"int", "unknown scheme"},
        {"int8:", "has no name"},
        {"int8:=4", "has no name"},
        {"int8:asym", "option 'asym' of int8 is unknown; the form is int8[:group=N]"},
        {"bf16:group=4", "with no options"},
        {"int4:asym:asym", "given twice"},
        {"int4:group=2:group=2", "given twice"},
        {"int4:asym=1", "takes no value"},
        {"int4:group=33", "must be even"},
        {"int8:group", "needs a whole number from 1 to"},
        {"int8:axis=", "from 0 to 1"},
        {"int8:axis=2", "from 0 to 1"},
        {"int8:group=0", "needs a whole number"},
        {"int8:group=-4", "needs a whole number"},
        {"int8:group=4x", "needs a whole number"},
        {"int8:group=18446744073709551620", "needs a whole number"},
        {"fp8:block=1025", "from 1 to 1024"},
        {"fp8:block=128:axis=1", "not both"},
        {"int8:a:b:c:d:e:f:g:h:i:j:k:l:m", "one too many"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_codec codec;
        unit_context("'%s'", cases[i][0]);
        CHECK_FAILS(qd_spec_parse(cases[i][0], &(qd_spec){0}), QD_USAGE, cases[i][1]);
        CHECK(open_codec(&codec, cases[i][0], (qd_matrix){QD_I32, {4, 4}, false}) == QD_USAGE);
    }
}

static bool same_extent(qd_extent a, qd_extent b) {
    return a.n_rows == b.n_rows && a.n_cols == b.n_cols;
}

static void text_is_canonical_and_reopens_alike(void) {
    static const struct {
        const char *given;
        qd_extent view;
        bool inputs_first;
        const char *text;
        qd_extent cell;
    } cases[] = {
        {"bf16", {300, 500}, false, "none", {1, 1}},
        {"f16", {300, 500}, true, "f16", {1, 1}},
        {"int8", {300, 500}, false, "int8", {1, 500}},
        {"int8:group=0064:axis=1", {300, 500}, true, "int8:group=64", {1, 64}},
        {"int8:group=4000000", {300, 500}, false, "int8:group=4000000", {1, 500}},
        {"int8", {1, 1 << 20}, false, "int8", {1, 1 << 20}},
        {"int8", {1, 3000000}, false, "int8:group=1048576", {1, 1 << 20}},
        {"fp8", {1, 3000000}, false, "fp8:group=1048576", {1, 1 << 20}},
        {"int4:group=2000000", {1, 3000000}, false, "int4:group=1048576", {1, 1 << 20}},
        {"int8", {300, 500}, true, "int8:axis=0", {128, 1}},
        {"int8:group=4096", {5000, 9}, true, "int8:group=2048:axis=0", {2048, 1}},
        {"int4:group=128", {300, 500}, false, "int4", {1, 128}},
        {"int4", {300, 33}, false, "int4", {1, 34}},
        {"int4:asym:group=32", {300, 500}, true, "int4:group=32:axis=0:asym", {32, 2}},
        {"fp8:block=128", {100, 500}, true, "fp8:block=128", {100, 128}},
        {"fp8", {0, 0}, false, "fp8", {1, 1}},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_codec codec, reopened;
        unit_context("%s, to become %s", cases[i].given, cases[i].text);
        if (!CHECK_OK(open_codec(&codec, cases[i].given,
                                 (qd_matrix){QD_BF16, cases[i].view, cases[i].inputs_first})))
            continue;
        CHECK(strcmp(qd_spec_text(&codec.spec).text, cases[i].text) == 0 &&
              same_extent(codec.cell, cases[i].cell));
        if (!CHECK_OK(open_codec(&reopened, qd_spec_text(&codec.spec).text,
                                 (qd_matrix){QD_BF16, cases[i].view, false})))
            continue;
        CHECK(qd_same_spec(&reopened.spec, &codec.spec) && same_extent(reopened.cell, codec.cell));
    }
}

static void only_none_takes_what_is_not_a_real_float(void) {
    static const qd_dtype dtypes[] = {QD_BOOL, QD_I8, QD_I64, QD_C64, QD_F4, QD_F6_E3M2};
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++) {
        for (size_t i = 0; i < QD_COUNT(dtypes); i++) {
            qd_codec codec;
            qd_status status = open_codec(&codec, (*scheme)->name, (qd_matrix){dtypes[i], {1, 8}, false});
            if (*scheme == &qd_scheme_none)
                CHECK_OK(status);
            else
                CHECK_FAILS(status, QD_FAILED, qd_dtype_name(dtypes[i]));
        }
    }
}

static void a_spec_is_printed_as_it_is_read(void) {
    static const char *const texts[] = {
        "none",
        "q4_k",
        "int8:axis=1",
        "int4:group=128:axis=0:asym",
        "fp8:block=1024",
        "intgemm16:transposed",
        "tt:rank=8",
        "tt:q=4x4:ratio=12.5:cores=int8:reorder:sample",
        "tt:error=0.25:cores=f16",
        "tt:p=1099511627776x1x2x3:q=1048576x4x5x6:rank=8192x7x8:patches=2147483647x9"};
    qd_spec specs[QD_COUNT(texts)];
    for (size_t i = 0; i < QD_COUNT(texts); i++) {
        unit_context("%s", texts[i]);
        if (!CHECK_OK(qd_spec_parse(texts[i], &specs[i]))) return;
        CHECK(strcmp(qd_spec_text(&specs[i]).text, texts[i]) == 0);
        for (size_t j = 0; j < i; j++) CHECK(!qd_same_spec(&specs[i], &specs[j]));
    }
}

static void summaries_fit_the_help(void) {
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        CHECK(strlen((*scheme)->summary) <= 60);
}

const unit_case unit_cases[] = {
    UNIT_CASE(bad_text_is_wrong_usage),
    UNIT_CASE(text_is_canonical_and_reopens_alike),
    UNIT_CASE(only_none_takes_what_is_not_a_real_float),
    UNIT_CASE(a_spec_is_printed_as_it_is_read),
    UNIT_CASE(summaries_fit_the_help),
    {0},
};
