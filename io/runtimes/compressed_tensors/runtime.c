/* compressed-tensors as a runtime: the Hugging Face folders that transformers and vLLM load quantized. */
#include "compressed.h"

#include "compressed_fp4.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "prequantized.h"
#include "safetensors.h"
#include "scaled.h"
#include "transformers.h"

#include <string.h>

qd_compression qd_compression_of(const qd_codec *codec, const char *activations) {
    qd_extent per = codec->parts[QD_SCALES].per;
    if (codec->scheme->family == QD_PACKED_FP4_SCHEMES)
        return (qd_compression){.bits = 4, .is_float = true, .is_packed = true, .group = per.n_cols};
    qd_code code = qd_scaled_code(codec);
    qd_compression c = {.bits = code == QD_CODE_INT4 ? 4 : 8,
                        .is_float = code == QD_CODE_FP8,
                        .is_asymmetric = qd_has_zero_points(codec)};
    uint64_t n_cols = codec->matrix.view.n_cols;
    /* A group that is a whole row stays a group, as it is in the wider modules that may be fused with it. */
    if (codec->spec.block)
        c.block = codec->spec.block;
    else if (per.n_cols < n_cols || code == QD_CODE_INT4 || (per.n_cols == n_cols && codec->spec.group))
        c.group = per.n_cols;
    c.has_activations = activations && strcmp(activations, codec->scheme->name) == 0;
    c.is_packed = !c.is_float && !c.has_activations;
    return c;
}

qd_compression qd_compression_for(const qd_loader *loader, const qd_module_name *module,
                                  const qd_codec *codec, const char *activations) {
    qd_compression c = qd_compression_of(codec, activations);
    /* vLLM multiplies FP8 experts only by FP8 activations. */
    c.has_activations |= c.is_float && c.bits == 8 && module->identity.is_in_experts;
    if (c.bits == 8 && qd_traits_of(loader, module) & QD_NOT_IN_VLLM) c.is_packed = false;
    return c;
}

bool qd_is_same_compression(qd_compression a, qd_compression b) {
    return a.bits == b.bits && a.is_float == b.is_float && a.is_asymmetric == b.is_asymmetric &&
           a.is_packed == b.is_packed && a.has_activations == b.has_activations && a.group == b.group &&
           a.block == b.block;
}

const char *qd_compressed_suffix(qd_compression compression, size_t part) {
    if (part == QD_CODES) return compression.is_packed ? "_packed" : "";
    return part == QD_SCALES ? "_scale" : qd_is_fp4(compression) ? "_global_scale" : "_zero_point";
}

qd_arrangement qd_compressed_arrangement(qd_compression compression, size_t part) {
    if (qd_is_fp4(compression)) return (qd_arrangement){0};
    bool is_packed = part == QD_CODES && compression.is_packed;
    return (qd_arrangement){.flipped_bits = is_packed && compression.bits == 8 ? 0x80 : 0,
                            .pads_rows = is_packed,
                            .packs_rows = part == QD_ZERO_POINTS};
}

bool qd_is_module_weight(const qd_tensor *tensor) {
    return tensor->n_dims == 2 && qd_ends_with(tensor->name, QD_WEIGHT);
}

static qd_status lower(qd_model *model, const qd_format_options *options) {
    if (!qd_model_find_file(model, QD_HF_CONFIG))
        return qd_fail(
            "it has no " QD_HF_CONFIG
            ", where runtimes learn what is quantized; give the Hugging Face folder, or write a .qd archive");
    QD_TRY(qd_refuse_packed_tensors(model));
    QD_TRY(qd_set_quantization_config(model, NULL, NULL));
    qd_loader loader;
    QD_TRY(qd_read_loader(model, &loader));
    bool splits = loader.experts && (options->is_for_vllm || !(loader.traits & QD_KEEPS_STACKS));
    return splits ? qd_split_expert_stacks(model, loader.experts) : QD_OK;
}

static qd_status align(qd_model *model, qd_model *original) {
    if (!qd_has_single_experts(model)) return QD_OK;
    qd_loader loader;
    QD_TRY(qd_read_loader(model, &loader));
    return qd_split_expert_stacks(original, loader.experts ? loader.experts : &qd_usual_experts);
}

static bool uses_fp4(const qd_recipe *recipe) {
    return qd_recipe_uses(recipe, &qd_scheme_mxfp4) || qd_recipe_uses(recipe, &qd_scheme_nvfp4);
}

/* PEFT finds no `weight` in a packed module, and cannot compute with FP8 ones. */
static bool applies_adapter(const qd_recipe *recipe) {
    const char *activations = recipe->format_options.activations;
    return activations && strcmp(activations, "int8") == 0 && !qd_recipe_uses(recipe, &qd_scheme_int4) &&
           !qd_recipe_uses(recipe, &qd_scheme_fp8) && !uses_fp4(recipe);
}

static qd_status configure(const qd_sink *sink) {
    qd_model *model = sink->model;
    const qd_compressed_state *state = model->format_state;
    QD_TRY(qd_set_quantization_config(model, state->config, NULL));
    if (state->needs_bf16) QD_TRY(qd_declare_bf16(model));
    QD_TRY(qd_safetensors_write_mark(model));
    return qd_check_loadable(sink);
}

/* Experts that load one by one only under a quantization_config, or only in vLLM, cannot go into a plain
 * folder. */
static bool needs_config(const qd_model *source) {
    qd_loader loader;
    return qd_has_single_experts(source) && qd_read_loader(source, &loader) == QD_OK &&
           loader.traits & (QD_SPLITS_EXPERTS | QD_KEEPS_STACKS);
}

static bool is_wanted(const qd_model *source, const qd_recipe *recipe) {
    if (qd_recipe_uses_family(recipe, QD_SCALED_SCHEMES) || (uses_fp4(recipe) && !recipe->preset))
        return true;
    bool keeps_codes = !recipe->decodes && (!recipe->scheme || qd_is_none(recipe->scheme));
    for (size_t i = 0; i < source->tensors.count; i++)
        if (qd_is_among(source->tensors.items[i].scheme, QD_SCALED_SCHEMES) &&
            !source->tensors.items[i].has_joined_scales)
            return qd_model_find_file(source, QD_HF_CONFIG) && (keeps_codes || needs_config(source));
    return false;
}

const qd_runtime qd_runtime_compressed_tensors = {
    .format = &qd_format_hf,
    .takes_families = true,
    .is_wanted = is_wanted,
    .applies_adapter = applies_adapter,
    .lower = lower,
    .amend = qd_compressed_amend,
    .configure = configure,
    .pack = qd_compressed_pack,
    .align = align,
    .find_set = qd_compressed_find_set,
    .packs_schemes = QD_COMPRESSED_SCHEMES,
    .takes_activations = true,
};
