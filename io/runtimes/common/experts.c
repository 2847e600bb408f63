#include "experts.h"

#include "fused.h"
#include "hf_config.h"
#include "json_text.h"

static qd_status split_experts(qd_model *model, bool is_transposed) {
    qd_fusion *fusions;
    QD_NEW(&model->arena, fusions, model->tensors.count);
    qd_names names = {0};
    bool has_any = false;
    qd_status status = qd_names_index(model, &names);
    for (size_t i = 0; status == QD_OK && i < model->tensors.count; i++) {
        fusions[i] = qd_find_fusion(&names, &model->tensors.items[i], is_transposed);
        has_any |= fusions[i] != QD_NOT_FUSED;
    }
    qd_names_free(&names);
    if (status != QD_OK || !has_any) return status;
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    const qd_family *family = qd_family_of(config);
    json_object_put(config);
    bool has_mixtral_names = family && family->hf->tensors == qd_mixtral_tensors;
    return qd_unfuse(has_mixtral_names ? family->hf : &qd_standard_hf, fusions, is_transposed, model);
}

qd_status qd_split_fused_experts(qd_model *model) {
    return split_experts(model, false);
}

qd_status qd_split_transposed_experts(qd_model *model) {
    return split_experts(model, true);
}
