/* llama-quantize's mixes, which give another type than their base to the tensors that matter most or least.
 * A rule applies to a tensor that has all its traits (traits.h), and the first that applies wins. */
#include "llama_cpp.h"
#include "traits.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_traits traits;
    const qd_spec *type;
} mix_rule;

typedef struct {
    uint32_t file_type;
    bool needs_imatrix;    /* even for types that do without in other mixes */
    const mix_rule *rules; /* ends with zeros */
} mix;

/* clang-format off */
#define RULE(TRAITS, TYPE) {.traits = (TRAITS), .type = &qd_spec_##TYPE}

#define HEAD(TYPE) RULE(QD_HEAD | QD_FALCON, q8_0), RULE(QD_HEAD | QD_RAGGED, q8_0), RULE(QD_HEAD, TYPE)

/* Beside 8 experts, attention is so small that it can be wide. */
#define USUAL(HEAD_TYPE) \
    HEAD(HEAD_TYPE), RULE(QD_ATTN_V | QD_8_EXPERTS, q8_0), RULE(QD_ATTN_K | QD_8_EXPERTS, q8_0)
#define WIDE_OUTPUT RULE(QD_ATTN_OUTPUT | QD_8_EXPERTS | QD_NOT_FALCON, q5_k)
#define OUTPUT(TYPE) WIDE_OUTPUT, RULE(QD_ATTN_OUTPUT | QD_NOT_FALCON, TYPE)

/* In these, a 70B model's values get q5_k in place of q3_k or q4_k. */
#define VALUES(TRAITS, TYPE) RULE(QD_ATTN_V | QD_70B | (TRAITS), q5_k), RULE(QD_ATTN_V | (TRAITS), TYPE)
#define LARGE_VALUES RULE(QD_ATTN_V | QD_70B, q5_k)

#define UNDER_3_BITS(WIDER) \
    HEAD(q5_k), RULE(QD_EMBEDDING, WIDER), \
    RULE(QD_ATTN_V | QD_GQA, q4_k), RULE(QD_ATTN_V | QD_4_EXPERTS_OR_MORE, q4_k), RULE(QD_ATTN_V, WIDER), \
    RULE(QD_ATTN_K | QD_8_EXPERTS, q4_k), RULE(QD_DOWN | QD_COUNTED_EARLY, WIDER), \
    RULE(QD_ATTN_OUTPUT | QD_8_EXPERTS, q5_k)
#define IQ4 USUAL(q6_k), WIDE_OUTPUT, RULE(QD_ATTN_V | QD_GQA, q5_k), \
    RULE(QD_DOWN | QD_EARLY | QD_NO_IMATRIX, q5_k)

#define Q3_K_M USUAL(q6_k), OUTPUT(q4_k), RULE(QD_ATTN_V | QD_AMONG_FIRST_2, q5_k), VALUES(0, q4_k), \
    RULE(QD_DOWN | QD_VERY_EARLY, q5_k), RULE(QD_DOWN | QD_NOT_FALCON, q4_k), RULE(QD_DOWN | QD_FAVOURED, q4_k)
#define Q4_K_M USUAL(q6_k), WIDE_OUTPUT, RULE(QD_ATTN_V | QD_FAVOURED, q6_k), LARGE_VALUES, \
    RULE(QD_DOWN | QD_FALCON | QD_VERY_EARLY, q6_k), RULE(QD_DOWN | QD_FALCON | QD_FAVOURED, q5_k), \
    RULE(QD_DOWN | QD_FAVOURED, q6_k)
#define Q5_K_M USUAL(q6_k), RULE(QD_ATTN_V | QD_FAVOURED, q6_k), RULE(QD_DOWN | QD_FAVOURED, q6_k)
/* clang-format on */

static const qd_spec *type_for(const mix *m, qd_traits traits, const qd_spec *base) {
    for (const mix_rule *rule = m->rules; rule->type; rule++)
        if ((traits & rule->traits) == rule->traits) return rule->type;
    return base;
}

static qd_status apply_rules(const qd_proposal *proposal, qd_traits *traits) {
    const mix *m = proposal->preset->details;
    qd_traits seen = 0;
    QD_TRY(qd_find_traits(proposal->source, proposal->scheme, traits));
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        qd_choice *choice = &proposal->choices[i];
        if (!choice->has_rule && !choice->keeps_codes && qd_same_spec(choice->scheme, proposal->scheme))
            choice->scheme = type_for(m, traits[i], proposal->scheme);
        seen |= traits[i];
    }
    bool is_gguf = strcmp(proposal->target->format, QD_GGUF_FORMAT) == 0;
    if (is_gguf && !proposal->target->format_state)
        QD_TRY(qd_ask_for_file_type(proposal->target, m->file_type));
    /* A mix in an archive is a GGUF file in waiting. */
    if (!is_gguf) QD_TRY(qd_gguf_approve(proposal));
    if (seen & (QD_ATTN_V | QD_DOWN) || proposal->preset->names_type) return QD_OK;
    return qd_model_note(
        proposal->target,
        "the mix goes by Llama's names for attention and FFN, which this model lacks, so they get %s",
        qd_spec_text(type_for(m, 0, proposal->scheme)).text);
}

static qd_status apply_mix(const qd_proposal *proposal) {
    qd_traits *traits = calloc(proposal->source->tensors.count + 1, sizeof *traits);
    qd_status status = traits ? apply_rules(proposal, traits) : qd_fail_memory();
    free(traits);
    return status;
}

bool qd_mix_needs_imatrix(const qd_preset *preset) {
    return preset && ((const mix *)preset->details)->needs_imatrix;
}

/* clang-format off */
#define ANY_MIX(NAME, NAMES_TYPE, BASE, FILE_TYPE, NEEDS_IMATRIX, ...) \
    {.name = #NAME, .names_type = (NAMES_TYPE), .scheme = &qd_spec_##BASE, .amend = apply_mix, \
     .details = &(const mix){.file_type = (FILE_TYPE), .needs_imatrix = (NEEDS_IMATRIX), \
                             .rules = (const mix_rule[]){__VA_ARGS__, {0}}}}
#define MIX(NAME, BASE, FILE_TYPE, ...) ANY_MIX(NAME, false, BASE, FILE_TYPE, false, __VA_ARGS__)
#define TYPE_MIX(NAME, FILE_TYPE, ...) ANY_MIX(NAME, true, NAME, FILE_TYPE, false, __VA_ARGS__)

const qd_preset qd_gguf_presets[] = {
    TYPE_MIX(q8_0, 7, USUAL(q8_0)),
    TYPE_MIX(q6_k, 18, USUAL(q6_k)),
    MIX(q5_k_m, q5_k, 17, Q5_K_M),
    TYPE_MIX(q5_k, 17, Q5_K_M),
    MIX(q5_k_s, q5_k, 16, USUAL(q6_k)),
    TYPE_MIX(q5_1, 9, USUAL(q6_k)),
    TYPE_MIX(q5_0, 8, USUAL(q6_k), RULE(QD_DOWN | QD_EARLY | QD_IMATRIX, q5_1)),
    MIX(q4_k_m, q4_k, 15, Q4_K_M),
    TYPE_MIX(q4_k, 15, Q4_K_M),
    MIX(q4_k_s, q4_k, 14, USUAL(q6_k), WIDE_OUTPUT, RULE(QD_ATTN_V | QD_AMONG_FIRST_4, q5_k), LARGE_VALUES,
        RULE(QD_DOWN | QD_EARLY | QD_NOT_FALCON, q5_k)),
    TYPE_MIX(q4_1, 3, USUAL(q6_k)),
    TYPE_MIX(q4_0, 2, USUAL(q6_k), RULE(QD_DOWN | QD_EARLY | QD_IMATRIX, q4_1)),
    TYPE_MIX(iq4_nl, 25, IQ4),
    TYPE_MIX(iq4_xs, 30, IQ4),
    MIX(mxfp4_moe, mxfp4, 38, RULE(QD_EXPERTS, mxfp4), RULE(0, q8_0)),
    MIX(q3_k_l, q3_k, 13, USUAL(q6_k), RULE(QD_ATTN_V, q5_k), RULE(QD_DOWN | QD_FALCON, q4_k), RULE(QD_DOWN, q5_k),
        RULE(QD_ATTN_OUTPUT | QD_FALCON, q4_k), RULE(QD_ATTN_OUTPUT | QD_8_EXPERTS, q3_k), RULE(QD_ATTN_OUTPUT, q5_k)),
    MIX(q3_k_m, q3_k, 12, Q3_K_M),
    TYPE_MIX(q3_k, 12, Q3_K_M),
    MIX(q3_k_s, q3_k, 11, USUAL(q6_k), WIDE_OUTPUT, LARGE_VALUES),
    MIX(iq3_m, iq3_s, 27, USUAL(q6_k), OUTPUT(q4_k), VALUES(0, q4_k), RULE(QD_DOWN | QD_EARLY, q4_k),
        RULE(QD_DOWN | QD_8_EXPERTS | QD_FAVOURED, q4_k)),
    TYPE_MIX(iq3_s, 26, USUAL(q6_k), WIDE_OUTPUT, VALUES(QD_GQA, q4_k)),
    MIX(iq3_xs, iq3_s, 22, USUAL(q6_k), WIDE_OUTPUT, VALUES(QD_GQA, q4_k), RULE(QD_ATTN_Q, iq3_xxs),
        RULE(QD_ATTN_K, iq3_xxs), RULE(QD_GATE | QD_MIDDLE, iq3_xxs), RULE(QD_UP | QD_MIDDLE, iq3_xxs)),
    TYPE_MIX(iq3_xxs, 23, USUAL(q5_k), OUTPUT(iq3_s), VALUES(QD_GQA, q4_k), RULE(QD_EMBEDDING, iq3_s),
             RULE(QD_ATTN_V | QD_NO_IMATRIX, iq3_s), RULE(QD_ATTN_Q, iq2_s), RULE(QD_ATTN_K, iq2_s),
             RULE(QD_DOWN | QD_EARLY | QD_NO_IMATRIX, q4_k), RULE(QD_DOWN | QD_NO_IMATRIX, q3_k)),
    TYPE_MIX(q2_k, 10, USUAL(q6_k), OUTPUT(q3_k), VALUES(QD_GQA, q4_k), VALUES(0, q3_k), RULE(QD_DOWN, q3_k)),
    ANY_MIX(q2_k_s, false, q2_k, 21, true, USUAL(q6_k), VALUES(QD_GQA, q4_k), RULE(QD_DOWN | QD_EARLY, q4_k)),
    MIX(iq2_m, iq2_s, 29, UNDER_3_BITS(iq3_s), RULE(QD_ATTN_OUTPUT, iq3_s)),
    ANY_MIX(iq2_s, true, iq2_xs, 28, false, UNDER_3_BITS(iq3_s), RULE(QD_ATTN_OUTPUT, iq3_s)),
    TYPE_MIX(iq2_xs, 20, UNDER_3_BITS(q2_k)),
    TYPE_MIX(iq2_xxs, 19, UNDER_3_BITS(q2_k)),
    TYPE_MIX(iq1_m, 31, UNDER_3_BITS(q2_k), RULE(QD_ATTN_OUTPUT, iq2_xxs)),
    TYPE_MIX(iq1_s, 24, UNDER_3_BITS(q2_k), RULE(QD_ATTN_OUTPUT, iq2_xxs)),
    TYPE_MIX(tq2_0, 37, USUAL(q6_k), RULE(QD_EMBEDDING, q4_k)),
    TYPE_MIX(tq1_0, 36, USUAL(q6_k), RULE(QD_EMBEDDING, q4_k)),
    {0},
};
/* clang-format on */
