/* llama.cpp's mixes: a base type, and a wider one for the tensors that matter most. */
#include "arithmetic.h"
#include "entries.h"
#include "family.h"
#include "file.h"
#include "llama_cpp.h"

enum { LAYERS_OF_70B = 80, MIXTRAL_EXPERTS = 8 };

typedef struct {
    uint64_t n_layers, n_experts, n_values, n_values_seen, query_rows, value_rows;
    bool has_head, is_falcon;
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
        for (qd_gguf_cursor cursor = {form.data, form.data + form.length}; qd_gguf_is_sound(&cursor);) {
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
        if (!choice->has_rule && qd_same_spec(choice->scheme, proposal->scheme))
            choice->scheme = type_for(&o, identity, proposal->scheme);
        o.n_values_seen += is_values(identity);
    }
    if (o.n_values) return QD_OK;
    return qd_model_note(
        proposal->target,
        "the mix goes by Llama's names for attention and FFN, which this model lacks, so they get %s",
        qd_spec_text(proposal->scheme).text);
}

const qd_preset qd_gguf_presets[] = {
    {"q4_k_m", "llama.cpp's mix of q4_k and q6_k; for --scheme only", &qd_spec_q4_k, mix},
    {"q5_k_m", "llama.cpp's mix of q5_k and q6_k; for --scheme only", &qd_spec_q5_k, mix},
    {0},
};
