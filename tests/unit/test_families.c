/* The families' tables agree with themselves, in both directions. */
#include "family.h"
#include "harness.h"

static void check_round_trip(const qd_dialect *dialect, qd_identity identity) {
    qd_spelling name = qd_spell(dialect, identity);
    qd_identity found = qd_parse_name(dialect, name.text);
    CHECK(found.is_known && found.role == identity.role && found.parameter == identity.parameter);
    CHECK(found.has_layer == identity.has_layer && found.layer == identity.layer);
    if (identity.has_expert && qd_row_for(dialect, identity.role)->form != QD_STACKED)
        CHECK(found.has_expert && found.expert == identity.expert);
    else
        CHECK(!found.has_expert);
}

static void check_role(const qd_family *family, qd_role role, qd_parameter parameter) {
    unit_context("%s, role %d", family->model_type, role);
    qd_identity identity = {.role = role, .parameter = parameter};
    identity.has_layer = !qd_roles[role].is_outside_layers;
    identity.layer = identity.has_layer ? 41 : 0;
    identity.has_expert = qd_roles[role].is_per_expert;
    identity.expert = identity.has_expert ? 255 : 0;
    check_round_trip(family->hf, identity);
    check_round_trip(family->gguf->dialect, identity);
    if (family->gguf_fallback) check_round_trip(family->gguf_fallback->dialect, identity);
}

static void each_tensor_has_a_name_that_leads_back_to_it(void) {
    for (const qd_family *const *family = qd_families; *family; family++) {
        unsigned groups = (*family)->groups | (*family)->optional_groups | QD_HAS_HEAD;
        for (qd_role role = 0; role < QD_N_ROLES; role++) {
            if (qd_roles[role].weight_group & groups) check_role(*family, role, QD_PARAMETER_WEIGHT);
            if (qd_roles[role].bias_group & groups) check_role(*family, role, QD_PARAMETER_BIAS);
        }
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

const unit_case unit_cases[] = {
    UNIT_CASE(each_tensor_has_a_name_that_leads_back_to_it),
    UNIT_CASE(only_whole_names_are_known),
    UNIT_CASE(other_architectures_go_by_the_standard_words),
    {0},
};
