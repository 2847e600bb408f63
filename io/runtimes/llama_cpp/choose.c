/* Which tensors a GGUF file gets, under which names and in which types. mixes.c may then change the types. */
#include "arithmetic.h"
#include "factors.h"
#include "family.h"
#include "hf_config.h"
#include "llama_cpp.h"
#include "names.h"
#include "repack.h"
#include "stop.h"
#include "stored.h"

#include <inttypes.h>

static qd_status check_scheme(const qd_spec *list) {
    for (const qd_spec *spec = list; spec; spec = spec->next) {
        if (qd_scheme_of(spec)->is_plain || qd_is_among(spec, QD_BLOCK_SCHEMES)) continue;
        return qd_fail_usage("GGUF cannot hold the scheme %s; choose q4_k_m, q5_k_m, q6_k, q8_0 or another "
                             "of its types, which `qdist --help` lists",
                             qd_spec_text(spec).text);
    }
    return QD_OK;
}

static qd_status choose_type(const qd_proposal *proposal, const qd_tensor *tensor, qd_choice *choice) {
    const char *reason = qd_gguf_reason_for_floats(tensor);
    bool is_float = qd_dtype_is_wide_float(tensor->dtype);
    if (reason || !is_float) {
        bool was_asked = proposal->scheme || qd_gives_types(proposal->options) || choice->has_rule,
             is_kept_as_it_is =
                 !is_float || (!tensor->alias && qd_is_none(tensor->scheme) && tensor->dtype != QD_F64);
        qd_choose(choice, is_kept_as_it_is ? &qd_spec_none : &qd_spec_f32, was_asked ? reason : NULL);
        return QD_OK;
    }
    bool takes_scheme = proposal->scheme && !choice->has_rule && !choice->decision;
    const qd_spec *scheme = takes_scheme ? proposal->scheme : choice->scheme;
    if (qd_is_none(scheme) && tensor->dtype == QD_F64) scheme = &qd_spec_f32;
    qd_choose(choice, scheme, choice->decision ? choice->reason : NULL);
    return check_scheme(scheme);
}

static qd_status check_dropping(const qd_tensor *tensor) {
    if (tensor->is_spare) return QD_OK;
    return qd_fail_usage("tensor '%s': llama.cpp needs it%s; change --include or --exclude", tensor->name,
                         qd_is_in_stack(tensor) ? ", and GGUF stores a layer's experts as one tensor" : "");
}

/* Sets is_kept and the name of a Hugging Face tensor. */
static qd_status choose_name(const qd_proposal *proposal, const qd_tensor *tensor, qd_choice *choice) {
    if (tensor->alias && !choice->is_kept) return check_dropping(tensor);
    if (qd_is_in_stack(tensor) && proposal->has_max_error)
        return qd_fail_usage(
            "--max-error would choose for each expert, and GGUF stores them as one tensor; use --rule");
    /* llama.cpp does without these, or computes them itself. */
    choice->is_kept &= tensor->alias || !(tensor->is_spare || tensor->identity.is_recomputed ||
                                          tensor->identity.is_static_scale);
    if (!choice->is_kept) return QD_OK;
    if (!tensor->alias)
        return qd_fail("tensor '%s': llama.cpp has no place for it in a model of this " QD_HF_CONFIG
                       "; if the "
                       "model works without it, --exclude it",
                       tensor->name);
    choice->name = tensor->alias;
    if (qd_is_in_stack(tensor))
        QD_NEED(choice->name = qd_arena_format(&proposal->target->arena, "%s[%" PRIu32 "]", tensor->alias,
                                               tensor->identity.expert));
    return QD_OK;
}

/* Codes that GGUF can hold keep their values, unless a rule, floats or a smaller type is asked for. */
static qd_status keep_codes(const qd_tensor *tensor, qd_choice *choice, qd_mention *kept) {
    if (choice->decision || choice->scheme->next) return QD_OK;
    qd_tensor written = tensor->factor_tensor ? qd_without_its_factor(tensor) : *tensor;
    qd_codec from, exact, asked;
    QD_TRY(qd_tensor_codec(&written, &from));
    const qd_spec *spec = qd_exact_scheme(&from, QD_BLOCK_SCHEMES);
    if (!spec) return QD_OK;
    if (!qd_is_none(choice->scheme)) {
        if (choice->has_rule && !qd_same_spec(spec, choice->scheme)) return QD_OK;
        QD_TRY(qd_codec_open(&exact, spec, from.matrix));
        QD_TRY(qd_codec_open(&asked, choice->scheme, from.matrix));
        if (qd_scheme_of(choice->scheme)->is_plain || qd_codec_bytes(&asked) < qd_codec_bytes(&exact))
            return QD_OK;
        if (!qd_same_spec(spec, choice->scheme)) qd_mention_add(kept, choice->name);
    }
    qd_choose(choice, spec, NULL);
    choice->keeps_codes = true;
    return QD_OK;
}

qd_status qd_gguf_amend(const qd_proposal *proposal) {
    qd_mention kept = {0};
    bool is_adapted = !qd_is_from_gguf(proposal->source);
    for (size_t i = 0; is_adapted && i < proposal->source->tensors.count; i++)
        QD_TRY(choose_name(proposal, &proposal->source->tensors.items[i], &proposal->choices[i]));
    if (qd_gives_types(proposal->options)) QD_TRY(qd_copy_types(proposal));
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *tensor = &proposal->source->tensors.items[i];
        qd_choice *choice = &proposal->choices[i];
        if (!choice->is_kept) continue;
        QD_TRY(qd_check_stop());
        QD_TRY(choose_type(proposal, tensor, choice));
        QD_TRY(keep_codes(tensor, choice, &kept));
    }
    QD_TRY(qd_choose_factor_tensors(proposal));
    return qd_mention_note(&kept, proposal->target,
                           "quantized already, so they keep their exact values in a type that is no larger "
                           "(a --rule overrides this)");
}

/* llama-quantize refuses these without an imatrix, as the model would be ruined. */
static bool needs_imatrix(const qd_proposal *proposal, const qd_spec *spec) {
    static const qd_spec *const types[] = {&qd_spec_iq3_xxs, &qd_spec_iq2_s, &qd_spec_iq2_xs,
                                           &qd_spec_iq2_xxs, &qd_spec_iq1_m, &qd_spec_iq1_s};
    for (size_t i = 0; i < QD_COUNT(types); i++)
        if (spec->row == types[i]->row) return true;
    return qd_mix_needs_imatrix(proposal->preset) && spec->row == proposal->scheme->row;
}

static qd_status check_importance(const qd_proposal *proposal, const qd_tensor *tensor, const qd_spec *spec) {
    qd_role role = qd_standard_identity(tensor).role;
    bool is_encoded = spec->row != tensor->scheme->row && needs_imatrix(proposal, spec) &&
                      tensor->view.n_cols % qd_scheme_of(spec)->block_cols == 0;
    if (!is_encoded || tensor->importance || role == QD_ROLE_EMBEDDING || role == QD_ROLE_HEAD) return QD_OK;
    if (!proposal->source->importance_checksum)
        return qd_fail_usage("tensor '%s': %s would ruin it without an importance matrix; add "
                             "--calibrate TEXT or --imatrix FILE, or choose q2_k, iq3_s or a wider type",
                             tensor->name, qd_scheme_of(spec)->name);
    return qd_fail("tensor '%s': the imatrix has nothing for it, and %s would ruin it without; make "
                   "one that has it with qdist calibrate, or give it q2_k or a wider type with --rule",
                   tensor->name, qd_scheme_of(spec)->name);
}

qd_status qd_gguf_approve(const qd_proposal *proposal) {
    for (size_t i = 0; i < proposal->source->tensors.count; i++)
        for (const qd_spec *spec = proposal->choices[i].scheme; spec && proposal->choices[i].is_kept;
             spec = spec->next)
            QD_TRY(check_importance(proposal, &proposal->source->tensors.items[i], spec));
    return QD_OK;
}

qd_status qd_ask_for_file_type(qd_model *target, uint32_t file_type) {
    QD_NEED(target->format_state = qd_arena_copy(&target->arena, &file_type, sizeof file_type));
    return QD_OK;
}

const char *qd_gguf_name_of(const qd_tensor *tensor, qd_spelling *room) {
    if (tensor->alias) return tensor->alias;
    qd_identity identity = qd_standard_identity(tensor);
    if (!identity.is_known) return tensor->name;
    *room = qd_spell(&qd_standard_gguf, identity);
    return room->text;
}
