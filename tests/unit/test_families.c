/* The families' tables agree with themselves, in both directions. */
#include "forms.h"
#include "harness.h"
#include "json_text.h"
#include "picks.h"
#include "tied_head.h"

#include <stdlib.h>
#include <string.h>

static void check_row(const qd_dialect *dialect, const qd_tensor_row *row, qd_parameter parameter) {
    qd_identity identity = {.parameter = parameter, .layer = 41, .has_expert = true, .expert = 255};
    qd_spelling name = qd_spell_row(row, identity);
    unit_context("%s", name.text);
    qd_match match = {.dialect = dialect, .name = name.text};
    while (qd_next_match(&match) && match.row != row) continue;
    CHECK(match.row == row && match.identity.parameter == parameter);
    CHECK(match.identity.layer == (strstr(row->pattern, "{L}") ? 41 : 0));
    CHECK(match.identity.expert == (strstr(row->pattern, "{E}") ? 255 : 0));
}

static void check_dialect(const qd_dialect *dialect) {
    for (const qd_dialect *d = dialect; d; d = d->base) {
        for (const qd_tensor_row *row = d->tensors; row && row->pattern; row++) {
            check_row(dialect, row, QD_PARAMETER_WEIGHT);
            check_row(dialect, row, QD_PARAMETER_BIAS);
            CHECK(row->role < QD_N_ROLES && qd_count_continued(row) <= QD_MAX_CONTINUED);
        }
    }
}

static void each_row_has_a_name_that_leads_back_to_it(void) {
    for (const qd_family *const *family = qd_families; *family; family++) {
        CHECK((*family)->model_class != NULL);
        check_dialect((*family)->hf);
        check_dialect((*family)->gguf->dialect);
        if ((*family)->gguf_fallback) check_dialect((*family)->gguf_fallback->dialect);
    }
}

static void picks_say_any_order_and_a_regular_one_in_one_view(void) {
    enum { COUNT = 96 };
    uint64_t order[COUNT], state = 1;
    for (int trial = 0; trial < 200; trial++) {
        for (uint64_t i = 0; i < COUNT; i++) {
            state = state * 6364136223846793005U + 1442695040888963407U;
            bool is_stray = trial > 0 && (state >> 33) % (uint64_t)trial == 0;
            order[i] = is_stray ? (state >> 40) % COUNT : i / 8 * 8 + i % 2 * 4 + i % 8 / 2;
        }
        qd_picks picks = {0};
        CHECK(qd_find_picks(order, COUNT, &picks) == QD_OK && (trial > 0 || picks.count == 1));
        size_t at = 0;
        for (const qd_view *view = picks.items; view < picks.items + picks.count; view++) {
            for (uint64_t i = 0; i < qd_shape_elements(view->counts, view->n_axes); i++, at++) {
                uint64_t index = view->offset, rest = i;
                for (size_t axis = view->n_axes; axis-- > 0; rest /= view->counts[axis])
                    index += rest % view->counts[axis] * view->strides[axis];
                CHECK(at < COUNT && index == order[at]);
            }
        }
        CHECK(at == COUNT);
        free(picks.items);
    }
}

static void only_whole_names_are_known(void) {
    CHECK(qd_parse_name(&qd_standard_hf, "layers.3.mlp.up_proj.weight").role == QD_ROLE_UP);
    static const char *const others[] = {"",
                                         "layers..mlp.up_proj.weight",
                                         "layers.1234567.mlp.up_proj.weight",
                                         "layers.3.mlp.up_proj",
                                         "layers.3.mlp.up_proj.weight_scale",
                                         "vision.layers.3.mlp.up_proj.weight",
                                         NULL};
    for (const char *const *name = others; *name; name++) {
        unit_context("%s", *name);
        CHECK(!qd_parse_name(&qd_standard_hf, *name).is_known);
    }
}

static void other_architectures_go_by_the_standard_words(void) {
    qd_identity fused = qd_standard_identity(&(qd_tensor){.name = "blk.7.attn_qkv.weight"});
    CHECK(qd_is_weight_of(fused, QD_ROLE_QKV) && fused.layer == 7 && !fused.is_known);
    CHECK(qd_standard_identity(&(qd_tensor){.name = "blk.0.ssm_conv1d.weight"}).role == QD_ROLE_UNMULTIPLIED);
    CHECK(qd_standard_identity(&(qd_tensor){.name = "dec.blk.0.cross_attn_v.weight"}).role == QD_ROLE_V);
}

static void the_reader_ties_heads_by_the_same_defaults(void) {
    for (const qd_family *const *family = qd_families; *family; family++) {
        unit_context("%s", (*family)->model_type);
        json_object *defaults = json_tokener_parse((*family)->defaults ? (*family)->defaults : "{}");
        bool is_tied = qd_json_get_flag(defaults, "tie_word_embeddings", (*family)->values[QD_IS_TIED] != 0);
        json_object_put(defaults);
        CHECK(qd_ties_by_default((*family)->model_type) == is_tied);
    }
}

const unit_case unit_cases[] = {
    UNIT_CASE(each_row_has_a_name_that_leads_back_to_it),
    UNIT_CASE(picks_say_any_order_and_a_regular_one_in_one_view),
    UNIT_CASE(the_reader_ties_heads_by_the_same_defaults),
    UNIT_CASE(only_whole_names_are_known),
    UNIT_CASE(other_architectures_go_by_the_standard_words),
    {0},
};
