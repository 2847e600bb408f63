#include "prequantized.h"

#include "gptq_settings.h"
#include "hf_config.h"
#include "json_text.h"

#include <string.h>

#define PEAKS ".absmax"
#define EXPERT_TABLE "tid2eid.weight" /* DeepSeek V4's in a GGUF, which has numbers of experts */
#define WAY_OUT "start from the float model"

static const qd_tensor *find_codes(const qd_model *model, bool counts_fp8) {
    static const char *const endings[] = {"*.weight_packed", "*.qweight", "*.weight", "*_proj_blocks", NULL};
    for (const qd_tensor *tensor = model->tensors.items; tensor < model->tensors.items + model->tensors.count;
         tensor++)
        if ((qd_dtype_is_integer(tensor->dtype) || (counts_fp8 && tensor->dtype == QD_F8_E4M3)) &&
            tensor->n_dims >= 2 && qd_matches_any(tensor->name, endings) &&
            !qd_ends_with(tensor->name, EXPERT_TABLE))
            return tensor;
    return NULL;
}

static const qd_tensor *find_named(const qd_model *model, const char *const *endings) {
    for (size_t i = 0; i < model->tensors.count; i++)
        for (const char *const *ending = endings; *ending; ending++)
            if (qd_ends_with(model->tensors.items[i].name, *ending)) return &model->tensors.items[i];
    return NULL;
}

bool qd_has_bare_codes(const qd_model *model) {
    return find_codes(model, true) ||
           find_named(model, (const char *const[]){".weight_scale", "weight" PEAKS, NULL});
}

/* Both libraries let FSDP shard their codes by viewing them as floats. */
qd_status qd_refuse_codes_in_floats(const qd_model *model, bool casts_vectors) {
    const qd_tensor *codes = find_named(model, (const char *const[]){".W_q", NULL});
    if (codes && qd_dtype_is_wide_float(codes->dtype))
        return qd_fail("tensor '%s': it is quantized by HQQ, which qdist cannot decode; " WAY_OUT
                       ", or copy this one as it is",
                       codes->name);
    const qd_tensor *peaks = find_named(model, (const char *const[]){"weight" PEAKS, NULL});
    size_t length = peaks ? strlen(peaks->name) - strlen(PEAKS) : 0;
    /* bitsandbytes reads the peaks as F32, whatever their type. */
    for (codes = model->tensors.items; peaks && codes < model->tensors.items + model->tensors.count; codes++)
        if (strncmp(codes->name, peaks->name, length) == 0 && !codes->name[length] &&
            (casts_vectors || qd_dtype_is_wide_float(codes->dtype)))
            return qd_fail(
                "tensor '%s': it is quantized by bitsandbytes, and a rule could round its parts; add a "
                "--scheme, which decodes it, or copy the model as it is",
                codes->name);
    return QD_OK;
}

qd_status qd_check_quantization_method(json_object *quantization) {
    /* In these, a weight is its stored value, times its scale if it is FP8. */
    static const char *const understood[] = {"fp8",       "fbgemm_fp8",   "compressed-tensors",
                                             "modelopt*", "quark",        "mxfp4",
                                             "mxfp8",     "bitsandbytes", NULL};
    const char *method = qd_json_get_string(quantization, "quant_method");
    if (method && !qd_matches_any(method, understood))
        return qd_fail(QD_HF_CONFIG ": the model is quantized by '%s', which qdist cannot decode; " WAY_OUT
                                    ", or remove quantization_config if these are its plain weights",
                       method);
    if (qd_json_get(qd_json_get(quantization, "transform_config", json_type_object), "config_groups",
                    json_type_object))
        return qd_fail(QD_HF_CONFIG ": the model is quantized with a transform_config, whose rotations qdist "
                                    "does not undo; " WAY_OUT);
    const char *sparsity =
        qd_json_get_string(qd_json_get(quantization, "sparsity_config", json_type_object), "format");
    if (sparsity && strcmp(sparsity, "dense") != 0)
        return qd_fail(QD_HF_CONFIG ": the weights are stored as '%s', which qdist cannot decode; " WAY_OUT,
                       sparsity);
    return QD_OK;
}

qd_status qd_refuse_packed_tensors(const qd_model *model) {
    QD_TRY(qd_refuse_codes_in_floats(model, true));
    const qd_tensor *tensor = find_codes(model, false);
    if (tensor)
        return qd_fail("tensor '%s': it is quantized in a way that qdist cannot decode; " WAY_OUT,
                       tensor->name);
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    json_object *quantization = qd_quantization_config(config);
    const char *method = qd_json_get_string(quantization, "quant_method");
    /* Marlin's tensors have other names, and only the config tells of them. */
    qd_status status = qd_is_gptq_or_awq(model, method ? method : "")
                           ? qd_read_gptq_settings(model, quantization, &(qd_gptq_settings){0})
                           : qd_check_quantization_method(quantization);
    json_object_put(config);
    return status;
}
