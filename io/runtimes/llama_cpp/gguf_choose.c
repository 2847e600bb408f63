/* Which tensors a GGUF file gets, under which names and in which types. */
#include "family.h"
#include "hf_config.h"
#include "llama_cpp.h"
#include "stored.h"

#include <inttypes.h>
#include <string.h>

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
        bool was_asked = proposal->scheme || choice->has_rule,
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
    /* llama.cpp computes these itself. */
    choice->is_kept &= !tensor->identity.is_recomputed && !tensor->identity.is_static_scale;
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

qd_status qd_gguf_amend(const qd_proposal *proposal) {
    bool is_adapted = !qd_is_from_gguf(proposal->source);
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *tensor = &proposal->source->tensors.items[i];
        qd_choice *choice = &proposal->choices[i];
        if (is_adapted) QD_TRY(choose_name(proposal, tensor, choice));
        if (choice->is_kept) QD_TRY(choose_type(proposal, tensor, choice));
    }
    return QD_OK;
}
