/* Which weights compressed-tensors gets quantized, and what its runtimes would reject or misread.
 *
 * 1. Each module is chosen for alone. It stays in floats if its role says so (roles.h) or a loader demands
 * it, and otherwise its scheme is checked against what the runtimes have kernels for.
 * 2. Modules that a runtime treats as one, such as q, k and v, are joined in sets, and must agree.
 * 3. FP4 modules keep their source's codes if they can, and get their global scales (compressed_fp4.h).
 * 4. The whole is checked against the model's loader, and described in a config.
 *
 * What the user asked for and cannot have is refused. Codes that only come with the source are decoded. */
#include "compressed.h"

#include "arithmetic.h"
#include "compressed_checks.h"
#include "compressed_fp4.h"
#include "dictionary.h"
#include "hf_config.h"
#include "names.h"
#include "roles.h"
#include "scaled.h"
#include "stop.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEQUANTIZE "quantization_config=CompressedTensorsConfig(dequantize=True)"

/* Modules that runtimes treat as one. */
typedef struct {
    size_t first, n_members;
    bool is_mixed, has_ragged_blocks, has_unloadable_blocks;
} module_set;

typedef struct {
    const qd_proposal *proposal;
    const char *activations;
    qd_loader loader;
    qd_names names;
    qd_module *modules; /* one for each of the source's tensors */
    size_t *set_of;     /* likewise, from 1; or 0 */
    QD_LIST(module_set) sets;
    qd_dictionary set_index;
    qd_text config;
    const char *spared;         /* a module of the language model that could be quantized, and is not */
    const qd_module *quantized; /* the first that is */
    const char *unlike;         /* a module with another scheme than that */
    qd_loading loading;
    uint64_t source_bytes, output_bytes, stack_bytes; /* the last of the experts that stay fused */
    bool had_coded_stacks;
    bool packs, has_fp4, has_activations, quantizes_side, quantizes_encoder, has_experts, has_rule;
    qd_mention overruled, decoded, slow, only_for_vllm, by_rows, given_activations, unnamed, early;
} chooser;

/* nn.MultiheadAttention multiplies by the weight of its out_proj, and never calls the module. */
static bool is_in_multihead_attention(const chooser *c, const qd_module_name *name) {
    char sibling[QD_MAX_NAME_BYTES + 32];
    snprintf(sibling, sizeof sibling, "%.*sin_proj_weight", (int)(name->leaf - name->name), name->name);
    return qd_names_find(&c->names, sibling) != NULL;
}

/* Runtimes quantize only nn.Linear, and a name is all that tells the class. Outside the layers are
 * embeddings, heads and projectors, which may be tied, renamed or replaced. */
static const char *reason_for_float(const chooser *c, const qd_module *module) {
    const qd_tensor *tensor = module->tensor;
    if (!qd_is_module_weight(tensor)) return "not a linear module's weight";
    if (!module->name.layer) return "outside the layers";
    if (module->float_row) return module->float_row->reason;
    if (tensor->identity.is_inputs_first) return "Conv1D";
    if (is_in_multihead_attention(c, &module->name)) return "read directly by the model";
    if (qd_dtype_is_integer(tensor->dtype)) return "integer";
    const char *reason = qd_reason_for_floats(tensor->identity);
    if (reason) return reason;
    if (tensor->identity.stacks_layers) return "not a matrix";
    /* Other small matrices are quantized, since runtimes may fuse them with large ones. */
    if (qd_tensor_elements(tensor) == 0) return "small";
    bool is_unknown = c->loader.traits & QD_CUSTOM_CODE && !qd_is_named_like_linear(&module->name);
    return is_unknown ? "not known to be a linear module" : NULL;
}

static void choose_floats(qd_module *module, qd_choice *choice, const char *reason) {
    const qd_tensor *tensor = module->tensor;
    module->how = (qd_compression){0};
    const qd_spec *own = tensor->dtype == QD_F16                                 ? &qd_spec_f16
                         : tensor->has_joined_scales || tensor->dtype == QD_BF16 ? &qd_spec_bf16
                                                                                 : &qd_spec_f32;
    bool is_coded = tensor->has_joined_scales || qd_is_among(tensor->scheme, QD_SCALED_SCHEMES);
    if (qd_is_among(qd_packed_scheme(choice->scheme), QD_COMPRESSED_SCHEMES) ||
        (is_coded && qd_is_none(choice->scheme)))
        qd_choose(choice, is_coded ? own : &qd_spec_none, reason);
}

static qd_matrix matrix_of(const qd_tensor *tensor) {
    return (qd_matrix){.dtype = tensor->has_joined_scales ? QD_BF16 : tensor->dtype, .view = tensor->view};
}

static qd_status choose_codes(const chooser *c, qd_module *module, qd_choice *choice, const qd_spec *scheme,
                              qd_codec *codec) {
    qd_choose(choice, scheme, NULL);
    QD_TRY(qd_check_fp4_width(module->tensor, scheme));
    QD_TRY(qd_codec_open(codec, scheme, matrix_of(module->tensor)));
    module->how = qd_compression_for(&c->loader, &module->name, codec, c->activations);
    return QD_OK;
}

static bool is_asked_for(const chooser *c, const qd_choice *choice) {
    return choice->has_rule || (c->proposal->scheme && !qd_is_none(c->proposal->scheme));
}

static bool asks_for_activations(const chooser *c, const char *type) {
    return c->activations && strcmp(c->activations, type) == 0;
}

static const qd_spec *wanted_scheme(const chooser *c, const qd_tensor *tensor, const qd_choice *choice) {
    if (!is_asked_for(c, choice)) return tensor->has_joined_scales ? &qd_spec_none : tensor->scheme;
    const qd_spec *asked = qd_packed_scheme(choice->has_rule ? choice->scheme : c->proposal->scheme);
    return asks_for_activations(c, qd_scheme_of(asked)->name) ? asked : qd_keeping_groups(tensor, asked);
}

/* transformers decodes the weights in a hook on the outermost `forward`, and `generate` runs towers and
 * encoders before that. */
static bool is_apart(const chooser *c, const qd_module_name *name) {
    return name->identity.is_in_side_network || qd_is_early_encoder(&c->loader, name);
}

/* int4 without a group asks for the source's own codes. */
static qd_status check_repack(const qd_tensor *tensor, const qd_spec *wanted) {
    bool is_unordered = tensor->packing && strcmp(tensor->packing, QD_UNORDERED_GROUPS) == 0;
    if (!is_unordered || qd_scheme_of(wanted) != &qd_scheme_int4 || wanted->group) return QD_OK;
    return qd_fail(
        "its g_idx is out of order, which compressed-tensors cannot hold, so its codes cannot be kept; "
        "round it a second time with int8, or with a group, as in int4:group=32");
}

static qd_status choose(chooser *c, qd_module *module, qd_choice *choice) {
    const qd_tensor *tensor = module->tensor;
    /* FP8 codes that were cast to floats still need these, and decoded weights do not. */
    if (qd_ends_with(tensor->name, QD_WEIGHT "_scale_inv"))
        return qd_fail("tensor '%s': its weight is not FP8, and may or may not have these scales applied; "
                       "start from the FP8 model, or --exclude '*_scale_inv' if they are applied",
                       tensor->name);
    const qd_spec *wanted = wanted_scheme(c, tensor, choice);
    bool is_wanted = qd_is_among(wanted, QD_COMPRESSED_SCHEMES);
    module->is_left_fused = is_wanted && tensor->identity.stacks_experts;
    module->float_row = qd_find_float_row(&c->loader, &module->name, c->packs);
    const char *reason = reason_for_float(c, module);
    module->is_float_by_nature = reason != NULL;
    if (reason && is_wanted && choice->has_rule && tensor->n_dims >= 2)
        qd_mention_add(&c->overruled, tensor->name);
    if (!reason && is_wanted && is_apart(c, &module->name) && !qd_names_a_network(choice->glob)) {
        reason = module->name.identity.is_in_side_network ? "not the language model" : "encoder";
        qd_mention_add(&c->unnamed, tensor->name);
    }
    if (reason || !is_wanted) {
        choose_floats(module, choice, reason);
        return QD_OK;
    }
    qd_codec codec;
    qd_status status = choose_codes(c, module, choice, wanted, &codec);
    if (status == QD_OK) status = qd_check_codec(module, &codec);
    if (status != QD_OK && tensor->packing && wanted == tensor->scheme)
        qd_set_message("it is %s already, and %s (a scheme with a group, such as int4:group=32, rounds it a "
                       "second time)",
                       qd_spec_text(wanted).text, qd_message());
    if (status == QD_OK) status = check_repack(tensor, wanted);
    if (status == QD_OK) status = qd_check_loader(&c->loader, module, c->proposal->options->is_for_vllm);
    if (status == QD_OK) {
        c->quantizes_side |= module->name.identity.is_in_side_network;
        c->quantizes_encoder |= module->name.identity.is_in_encoder;
        return QD_OK;
    }
    if (is_asked_for(c, choice))
        return qd_fail_usage("tensor '%s': %s, or leave it in floats with a --rule", tensor->name,
                             qd_message());
    qd_mention_add(&c->decoded, tensor->name);
    choose_floats(module, choice, "runtimes cannot load its scheme");
    return QD_OK;
}

static const char *find_set(const qd_module_name *module, size_t *n_common) {
    if (module->identity.is_in_experts) {
        *n_common = 0;
        return "*.experts.*";
    }
    const qd_fused_set *set = qd_ends_with(module->name, QD_WEIGHT) ? qd_find_fused_set(module) : NULL;
    if (set) *n_common = (size_t)(module->leaf - 1 - module->name);
    return set ? set->glob : NULL;
}

const char *qd_compressed_find_set(const char *name, size_t *n_common) {
    qd_module_name module = qd_spell_module(name, qd_guess_identity(name, 2));
    return find_set(&module, n_common);
}

static qd_status refuse_mixed_set(const qd_proposal *p, size_t i, size_t first) {
    const qd_tensor *tensors = p->source->tensors.items;
    if (qd_same_spec(p->choices[i].scheme, p->choices[first].scheme))
        return qd_fail_usage("tensor '%s': runtimes treat it and '%s' as one, and the groups of %s are wider "
                             "than one of them; use smaller groups, or none",
                             tensors[i].name, tensors[first].name, qd_spec_text(p->choices[i].scheme).text);
    return qd_fail_usage(
        "tensor '%s': it would be %s, and '%s' %s, but runtimes treat them as one; "
        "write a --rule that covers q, k and v together, gate and up together, or all experts",
        tensors[i].name, qd_spec_text(p->choices[i].scheme).text, tensors[first].name,
        qd_spec_text(p->choices[first].scheme).text);
}

static qd_status join_set(chooser *c, size_t i) {
    const qd_proposal *p = c->proposal;
    const qd_module *module = &c->modules[i];
    if (!p->choices[i].is_kept || module->is_float_by_nature ||
        (module->name.identity.is_in_side_network && !c->quantizes_side))
        return QD_OK;
    if (qd_is_early_encoder(&c->loader, &module->name) && !c->quantizes_encoder) return QD_OK;
    size_t n_common;
    const char *glob = find_set(&module->name, &n_common);
    if (!glob) return QD_OK;
    char name[QD_MAX_NAME_BYTES + 32];
    snprintf(name, sizeof name, "%.*s%s", (int)n_common, module->tensor->name, glob);
    uint64_t index = c->sets.count;
    if (!qd_dictionary_find(&c->set_index, name, &index)) {
        QD_TRY(qd_dictionary_add(&c->set_index, name, index));
        QD_APPEND(c->sets, (module_set){.first = i});
    }
    module_set *set = &c->sets.items[index];
    c->set_of[i] = index + 1;
    set->n_members++;
    if (module->how.block && module->name.identity.is_in_experts)
        set->has_unloadable_blocks =
            !asks_for_activations(c, "fp8") && !(c->loader.traits & QD_SPLITS_EXPERTS);
    else if (module->how.block && module->tensor->shape[0] % module->how.block != 0)
        set->has_ragged_blocks |= !qd_has_leaf(&module->name, qd_find_fused_set(&module->name)->last);
    if (qd_is_same_compression(c->modules[set->first].how, module->how)) return QD_OK;
    if (is_asked_for(c, &p->choices[i]) || is_asked_for(c, &p->choices[set->first]))
        return refuse_mixed_set(p, i, set->first);
    set->is_mixed = true;
    return QD_OK;
}

/* vLLM cannot fuse a module that ends within a block with the next, and transformers does not decode experts
 * in blocks. Such a set gets a scale for each row. An archive's codes are decoded rather than rounded again,
 * as they are if a set has several schemes. */
static qd_status settle_member(chooser *c, const module_set *set, qd_module *module, qd_choice *choice) {
    bool needs_rows = set->has_unloadable_blocks || (set->has_ragged_blocks && set->n_members > 1);
    if (!module->how.bits || !(needs_rows || set->is_mixed)) return QD_OK;
    if (is_asked_for(c, choice) && !set->is_mixed) {
        qd_codec codec;
        qd_mention_add(&c->by_rows, module->tensor->name);
        return choose_codes(c, module, choice, &qd_spec_fp8, &codec);
    }
    qd_mention_add(&c->decoded, module->tensor->name);
    choose_floats(module, choice,
                  set->is_mixed ? "fused with a module of another scheme"
                                : "runtimes cannot load its scheme");
    return QD_OK;
}

/* A scheme that does not fit its tensor is the plan's to refuse. */
static void count_bytes(chooser *c, const qd_module *module, const qd_choice *choice) {
    const qd_tensor *tensor = module->tensor;
    uint64_t n_bytes = qd_tensor_bytes(tensor);
    qd_codec codec;
    c->source_bytes += n_bytes;
    if (!qd_is_none(choice->scheme) && qd_codec_open(&codec, choice->scheme, matrix_of(tensor)) == QD_OK)
        n_bytes = qd_codec_bytes(&codec);
    c->output_bytes += n_bytes;
    if (!module->is_left_fused) return;
    c->stack_bytes += n_bytes;
    c->had_coded_stacks |= tensor->has_joined_scales;
}

/* Follows what the module means for each runtime's loader. */
static qd_status heed_loaders(chooser *c, const qd_module *module, const qd_choice *choice) {
    const qd_tensor *tensor = module->tensor;
    bool is_single_expert = choice->is_kept && tensor->identity.has_expert && qd_is_module_weight(tensor);
    if (is_single_expert && c->loader.experts && c->loader.experts->packed_up &&
        (!module->how.is_packed || qd_is_fp4(module->how)))
        return qd_fail_usage(
            "tensor '%s': vLLM takes this model's experts one by one only in int4, or in int8 "
            "without --activations; use one of those, or start from fused experts and drop --runtime",
            tensor->name);
    c->loading.is_only_for_vllm |=
        (is_single_expert && c->loader.traits & QD_KEEPS_STACKS) || qd_needs_vllm(&c->loader, module);
    c->loading.decodes_on_load |=
        module->how.is_packed && qd_traits_of(&c->loader, &module->name) & QD_NEEDS_WEIGHT;
    if (!module->how.bits) return QD_OK;
    if (!c->quantized) c->quantized = module;
    if (!qd_is_same_compression(c->quantized->how, module->how)) c->unlike = tensor->name;
    return QD_OK;
}

static void finish_choice(chooser *c, const qd_module *module, qd_choice *choice) {
    const qd_tensor *tensor = module->tensor;
    qd_compression how = module->how;
    c->has_experts |= module->name.identity.is_in_experts;
    if (!how.bits && !module->is_float_by_nature && !module->name.identity.is_in_side_network)
        c->spared = tensor->name;
    if (!how.bits) return;
    if ((is_apart(c, &module->name) && !tensor->identity.is_in_prediction_layer) ||
        c->loader.traits & QD_SKIPS_FORWARD)
        qd_mention_add(&c->early, tensor->name);
    c->has_rule |= choice->has_rule;
    c->has_fp4 |= qd_is_fp4(how);
    bool was_given_activations = how.has_activations && how.is_float && !asks_for_activations(c, "fp8");
    c->has_activations |= how.has_activations && !was_given_activations;
    if (was_given_activations) qd_mention_add(&c->given_activations, tensor->name);
    if (how.is_asymmetric) choice->least_rows = QD_PACKED_ROWS;
    if (module->name.identity.is_in_experts && how.block && !(c->loader.traits & QD_SPLITS_EXPERTS))
        qd_mention_add(&c->only_for_vllm, tensor->name);
    bool suits_marlin = tensor->shape[0] % 64 == 0 && tensor->shape[1] % 128 == 0 &&
                        (how.group == 0 || how.group == 32 || how.group == 64 || how.group == 128 ||
                         how.group == tensor->shape[1] || qd_is_fp4(how));
    if ((how.is_packed && !suits_marlin) || (how.block && (how.block != 128 || tensor->shape[1] % 128 != 0)))
        qd_mention_add(&c->slow, tensor->name);
}

static qd_status check_outcome(const chooser *c) {
    if (c->proposal->options->activations && !c->has_activations)
        return qd_fail_usage("--activations %s needs weights of that type; add --scheme %s", c->activations,
                             c->activations);
    if (c->quantized && c->spared && c->loader.traits & QD_CUTS_ROWS)
        return qd_fail_usage("tensor '%s': transformers cuts this model's modules as it loads them, and "
                             "cannot with some in floats; quantize all the layers in one --scheme",
                             c->spared);
    if (c->quantized && (c->loader.traits | c->loader.side_traits) & QD_UNLOADABLE)
        return qd_fail_usage(
            "transformers rebuilds this model's modules as it loads them, and would lose their "
            "scales; write a .qd archive, or floats with --scheme bf16");
    if (c->quantized && !c->has_rule && c->loader.traits & QD_SKIPS_FORWARD &&
        c->loader.traits & QD_NOT_IN_VLLM)
        return qd_fail_usage(
            "this model's generate() never decodes quantized weights; write a .qd archive, or floats "
            "with --scheme bf16, or give the scheme as --rule '*=SCHEME' and load with " DEQUANTIZE);
    if (c->quantized && c->unlike && c->loading.decodes_on_load)
        return qd_fail_usage(
            "tensor '%s': transformers loads this model's packed codes only if all modules have "
            "one scheme, and '%s' has another; use one --scheme, or only fp8 and int8 with "
            "--activations int8",
            c->unlike, c->quantized->tensor->name);
    if (!c->quantized && c->loading.is_only_for_vllm)
        return qd_fail_usage(
            "nothing would be quantized, and transformers would run this model with random "
            "experts, since they come one by one; quantize them, or start from fused experts");
    if (!c->quantized && c->has_experts && c->loader.traits & QD_SPLITS_EXPERTS)
        return qd_fail_usage(
            "nothing would be quantized, and transformers loads this model's experts one by one only if "
            "something is; quantize a layer's modules, or cast the float model instead");
    return QD_OK;
}

static qd_status note_stacks(const chooser *c) {
    const qd_expert_layout *layout = c->loader.traits & QD_KEEPS_STACKS ? c->loader.experts : NULL;
    return qd_model_note(
        c->proposal->target,
        "the experts stay in floats, as transformers loads this model's only so, fused. They take %s of the "
        "output's %s, which is %.0f%% of the source's size. For a smaller model, %swrite GGUF or a .qd "
        "archive%s%s",
        qd_size_figure(c->stack_bytes).text, qd_size_figure(c->output_bytes).text,
        100.0 * (double)c->output_bytes / (double)c->source_bytes,
        c->had_coded_stacks ? "keep the source, whose experts are quantized, or " : "",
        layout ? ", or add --runtime vllm for a folder that only vLLM loads" : "",
        layout && layout->packed_up ? ", in int4 or int8" : "");
}

/* What would make the user wish that the job had not run. */
static qd_status warn(const chooser *c) {
    qd_model *target = c->proposal->target;
    if (c->loading.is_only_for_vllm)
        QD_TRY(qd_model_note(target, "only vLLM loads this folder; transformers cannot take its experts, and "
                                     "stops with an error"));
    else if (c->stack_bytes)
        QD_TRY(note_stacks(c));
    else if (!c->quantized && !c->unnamed.count)
        QD_TRY(qd_model_note(target,
                             "nothing is quantized, since compressed-tensors holds only the layers' linear "
                             "modules; a .qd archive takes any matrix"));
    else
        return QD_OK;
    qd_model_stress_note(target);
    return QD_OK;
}

static qd_status add_notes(const chooser *c) {
    qd_model *target = c->proposal->target;
    QD_TRY(warn(c));
    QD_TRY(qd_mention_note(
        &c->overruled, target,
        "left in floats despite a --rule, as runtimes quantize only the layers' linear modules"));
    QD_TRY(qd_mention_note(
        &c->unnamed, target,
        "left in floats, as towers, encoders and prediction layers are unless a --rule names them, "
        "such as '*encoder.*=int8'"));
    if (!c->loading.decodes_on_load)
        QD_TRY(
            qd_mention_note(&c->early, target,
                            "generate() in transformers runs these before it decodes them, unless they are "
                            "loaded with " DEQUANTIZE));
    QD_TRY(
        qd_mention_note(&c->by_rows, target,
                        "given a scale for each row, as runtimes do not load them in blocks, but for vLLM's "
                        "experts with --activations fp8"));
    QD_TRY(qd_mention_note(
        &c->given_activations, target,
        "declared with dynamic FP8 activations, as vLLM has no other method for FP8 experts"));
    QD_TRY(qd_mention_note(&c->only_for_vllm, target,
                           "experts in FP8 blocks with --activations are for vLLM; for transformers too, add "
                           "--rule '*.experts.*=fp8'"));
    QD_TRY(qd_mention_note(&c->decoded, target, "decoded to floats, as runtimes cannot load their codes"));
    return qd_mention_note(
        &c->slow, target,
        "transformers loads these, but vLLM's usual kernels need 64 n x 128 k values in groups of 32, 64 or "
        "128, or FP8 blocks of 128");
}

static qd_status describe(chooser *c) {
    const qd_proposal *p = c->proposal;
    size_t n_kept = 0;
    for (size_t i = 0; i < p->source->tensors.count; i++)
        if (p->choices[i].is_kept) c->modules[n_kept++] = c->modules[i];
    /* Only so does FP4 get the model's type, and transformers can do it only for one scheme. */
    c->loading.decodes_on_load |= c->has_fp4 && !c->unlike;
    QD_TRY(qd_describe_compression(&c->loader, c->loading, c->modules, n_kept, &c->config));
    qd_compressed_state *state;
    QD_NEW(&p->target->arena, state, 1);
    state->loader = c->loader;
    state->needs_bf16 = c->has_fp4 && !c->loading.decodes_on_load;
    if (c->config.length) QD_NEED(state->config = qd_arena_string(&p->target->arena, c->config.data));
    p->target->format_state = state;
    p->target->activations = c->activations;
    return QD_OK;
}

/* Codes decode to whichever type the config names, so a cast of all the rest decides it, however little that
 * is. */
static qd_status declare_cast(const chooser *c) {
    static const qd_spec *const casts[] = {
        [QD_F16] = &qd_spec_f16, [QD_BF16] = &qd_spec_bf16, [QD_F32] = &qd_spec_f32};
    const qd_proposal *p = c->proposal;
    const qd_spec *rest = p->scheme;
    for (size_t i = 0; i < p->source->tensors.count; i++) {
        const qd_choice *choice = &p->choices[i];
        if (choice->glob && strcmp(choice->glob, "*") == 0 && !choice->reason) rest = choice->scheme;
    }
    for (size_t dtype = 0; c->quantized && rest && dtype < QD_COUNT(casts); dtype++)
        if (casts[dtype] && qd_same_spec(rest, casts[dtype]))
            return qd_set_config_dtype(p->target, (qd_dtype)dtype);
    return QD_OK;
}

/* Whether any tensor is wanted in packed codes. */
static bool wants_packing(const chooser *c) {
    const qd_proposal *p = c->proposal;
    bool packs_int8 = !asks_for_activations(c, "int8");
    for (size_t i = 0; i < p->source->tensors.count; i++) {
        const qd_spec *wanted = wanted_scheme(c, &p->source->tensors.items[i], &p->choices[i]);
        const qd_scheme *scheme = qd_scheme_of(wanted);
        bool packs = scheme == &qd_scheme_int4 || (packs_int8 && scheme == &qd_scheme_int8) ||
                     qd_is_among(wanted, QD_PACKED_FP4_SCHEMES);
        if (p->choices[i].is_kept && packs) return true;
    }
    return false;
}

static qd_status amend(chooser *c) {
    const qd_proposal *p = c->proposal;
    size_t n_tensors = p->source->tensors.count;
    if (p->has_max_error)
        return qd_fail_usage("--max-error chooses for each tensor, and runtimes need q, k and v in one "
                             "scheme; use --rule, or write a .qd archive");
    QD_TRY(qd_read_loader(p->source, &c->loader));
    QD_TRY(qd_names_index(p->source, &c->names));
    c->packs = wants_packing(c);
    for (size_t i = 0; i < n_tensors; i++) {
        const qd_tensor *tensor = &p->source->tensors.items[i];
        QD_TRY(qd_check_stop());
        c->modules[i] = (qd_module){.tensor = tensor,
                                    .name = qd_spell_module(tensor->name, tensor->identity),
                                    .is_float_by_nature = true};
        /* Unknown code may have learnt a `k_scale`. Calibrated ones left with the codes that they served. */
        if (!(c->loader.traits & QD_CUSTOM_CODE)) p->choices[i].is_kept &= !tensor->identity.is_static_scale;
        if (p->choices[i].is_kept) QD_TRY(choose(c, &c->modules[i], &p->choices[i]));
    }
    for (size_t i = 0; i < n_tensors; i++) QD_TRY(join_set(c, i));
    for (size_t i = 0; i < n_tensors; i++) {
        if (c->set_of[i])
            QD_TRY(settle_member(c, &c->sets.items[c->set_of[i] - 1], &c->modules[i], &p->choices[i]));
        QD_TRY(qd_check_stop());
        finish_choice(c, &c->modules[i], &p->choices[i]);
        QD_TRY(heed_loaders(c, &c->modules[i], &p->choices[i]));
        if (p->choices[i].is_kept) count_bytes(c, &c->modules[i], &p->choices[i]);
    }
    QD_TRY(check_outcome(c));
    QD_TRY(qd_settle_fp4(p, c->modules));
    QD_TRY(describe(c));
    QD_TRY(declare_cast(c));
    return add_notes(c);
}

qd_status qd_compressed_amend(const qd_proposal *proposal) {
    chooser c = {.proposal = proposal, .activations = proposal->options->activations};
    /* The source's activations go with its own codes. */
    if (!c.activations && !is_asked_for(&c, &(qd_choice){0})) c.activations = proposal->source->activations;
    c.modules = calloc(proposal->source->tensors.count + 1, sizeof *c.modules);
    c.set_of = calloc(proposal->source->tensors.count + 1, sizeof *c.set_of);
    qd_status status = c.modules && c.set_of ? amend(&c) : qd_fail_memory();
    free(c.modules);
    free(c.set_of);
    free(c.sets.items);
    qd_names_free(&c.names);
    qd_dictionary_free(&c.set_index);
    qd_text_free(&c.config);
    return status;
}
