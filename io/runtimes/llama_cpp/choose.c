/* Which tensors a GGUF file gets, under which names and in which types; and llama.cpp's mixes, which give a
 * wider type than their base to the tensors that matter most. */
#include "arithmetic.h"
#include "entries.h"
#include "factors.h"
#include "family.h"
#include "file.h"
#include "hf_config.h"
#include "llama_cpp.h"
#include "names.h"
#include "repack.h"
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
        if (!qd_same_spec(spec, choice->scheme)) qd_mention_add(kept, tensor->name);
    }
    qd_choose(choice, spec, NULL);
    choice->keeps_codes = true;
    return QD_OK;
}

qd_status qd_gguf_amend(const qd_proposal *proposal) {
    qd_mention kept = {0};
    bool is_adapted = !qd_is_from_gguf(proposal->source);
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *tensor = &proposal->source->tensors.items[i];
        qd_choice *choice = &proposal->choices[i];
        if (is_adapted) QD_TRY(choose_name(proposal, tensor, choice));
        if (!choice->is_kept) continue;
        QD_TRY(choose_type(proposal, tensor, choice));
        QD_TRY(keep_codes(tensor, choice, &kept));
    }
    QD_TRY(qd_choose_factor_tensors(proposal));
    return qd_mention_note(&kept, proposal->target,
                           "quantized already, so they keep their exact values in a type that is no larger "
                           "(a --rule overrides this)");
}

enum { LAYERS_OF_70B = 80, MIXTRAL_EXPERTS = 8 };

typedef struct {
    uint64_t n_layers, n_experts, n_values, n_values_seen, query_rows, value_rows;
    bool has_head, has_down, is_falcon;
} outline;

static bool is_values(qd_identity identity) {
    return qd_is_weight_of(identity, QD_ROLE_V) || qd_is_weight_of(identity, QD_ROLE_QKV) ||
           qd_is_weight_of(identity, QD_ROLE_LATENT_KV);
}

static bool is_down(qd_role role) {
    return role == QD_ROLE_DOWN || role == QD_ROLE_EXPERT_DOWN || role == QD_ROLE_SHARED_DOWN;
}

static qd_status read_architecture(const qd_model *model, outline *o) {
    const qd_side_file *file = qd_model_find_file(model, QD_GGUF_ENTRIES_FILE);
    qd_text form = {0};
    qd_status status = file ? qd_side_file_load(file, &form) : QD_OK;
    if (file && status == QD_OK) {
        for (qd_gguf_cursor cursor = {.at = form.data, .end = form.data + form.length};
             qd_gguf_is_sound(&cursor);) {
            qd_gguf_entry entry = qd_gguf_take_entry(&cursor);
            o->is_falcon |=
                qd_gguf_equals(entry.key, "general.architecture") && qd_gguf_equals(entry.value, "falcon");
        }
    }
    qd_text_free(&form);
    return status;
}

static qd_status draw_outline(const qd_model *model, outline *o) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        qd_identity identity = qd_standard_identity(tensor);
        o->n_layers = qd_max(o->n_layers, identity.layer + 1);
        o->n_values += is_values(identity);
        o->has_down |= is_down(identity.role);
        o->has_head |= qd_is_weight_of(identity, QD_ROLE_HEAD) && tensor->tied_to == QD_UNTIED;
        if (qd_is_weight_of(identity, QD_ROLE_ROUTER)) o->n_experts = tensor->view.n_rows;
        if (qd_is_weight_of(identity, QD_ROLE_Q)) o->query_rows = tensor->view.n_rows;
        if (qd_is_weight_of(identity, QD_ROLE_V)) o->value_rows = tensor->view.n_rows;
    }
    return read_architecture(model, o);
}

/* The first and the last eighth, and every third between them. */
static bool gets_more_bits(uint64_t index, uint64_t count) {
    return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

static const qd_spec *type_for(const outline *o, qd_identity identity, const qd_spec *base) {
    bool is_4_bits = qd_same_spec(base, &qd_spec_q4_k), is_mixtral = o->n_experts == MIXTRAL_EXPERTS;
    if (qd_is_weight_of(identity, QD_ROLE_HEAD) ||
        (!o->has_head && qd_is_weight_of(identity, QD_ROLE_EMBEDDING)))
        return o->is_falcon ? &qd_spec_q8_0 : &qd_spec_q6_k;
    if (is_values(identity)) {
        /* In a hybrid model, only the layers with attention count. */
        bool is_wide = o->n_values == o->n_layers ? gets_more_bits(identity.layer, o->n_layers)
                                                  : gets_more_bits(o->n_values_seen, o->n_values);
        bool is_70b = o->n_layers == LAYERS_OF_70B && o->value_rows < o->query_rows;
        return is_mixtral ? &qd_spec_q8_0 : is_wide ? &qd_spec_q6_k : is_70b ? &qd_spec_q5_k : base;
    }
    if (qd_is_weight_of(identity, QD_ROLE_K)) return is_mixtral ? &qd_spec_q8_0 : base;
    if (qd_is_weight_of(identity, QD_ROLE_ATTENTION_OUTPUT)) return is_mixtral ? &qd_spec_q5_k : base;
    if (!is_down(identity.role)) return base;
    bool is_wide = gets_more_bits(identity.layer, o->n_layers);
    if (o->is_falcon && is_4_bits)
        return identity.layer < o->n_layers / 16 ? &qd_spec_q6_k : is_wide ? &qd_spec_q5_k : base;
    return is_wide ? &qd_spec_q6_k : base;
}

static qd_status mix(const qd_proposal *proposal) {
    outline o = {0};
    QD_TRY(draw_outline(proposal->source, &o));
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        qd_identity identity = qd_standard_identity(&proposal->source->tensors.items[i]);
        qd_choice *choice = &proposal->choices[i];
        if (!choice->has_rule && !choice->keeps_codes && qd_same_spec(choice->scheme, proposal->scheme))
            choice->scheme = type_for(&o, identity, proposal->scheme);
        o.n_values_seen += is_values(identity);
    }
    if (o.n_values || o.has_down) return QD_OK;
    return qd_model_note(
        proposal->target,
        "the mix goes by Llama's names for attention and FFN, which this model lacks, so they get %s",
        qd_spec_text(proposal->scheme).text);
}

const qd_preset qd_gguf_presets[] = {
    {.name = "q4_k_m",
     .summary = "llama.cpp's mix of q4_k and q6_k; for --scheme only",
     .scheme = &qd_spec_q4_k,
     .amend = mix},
    {.name = "q5_k_m",
     .summary = "llama.cpp's mix of q5_k and q6_k; for --scheme only",
     .scheme = &qd_spec_q5_k,
     .amend = mix},
    {0},
};
