#include "scale_tensors.h"

#include "arithmetic.h"

#include <stdio.h>
#include <string.h>

bool qd_is_fp8_weight(const qd_tensor *tensor) {
    return tensor->dtype >= QD_F8_E4M3 && tensor->dtype <= QD_F8_E5M2FNUZ && tensor->n_dims >= 2;
}

const qd_tensor *qd_find_scales(const qd_names *names, const qd_tensor *tensor) {
    if (!qd_is_fp8_weight(tensor)) return NULL;
    const char *weight = tensor->name;
    static const char *const suffixes[] = {"_scale_inv", "_scale", "_weight_scale"};
    static const char *const siblings[] = {"scale", "scale_weight", "qscale_weight"};
    char name[QD_MAX_NAME_BYTES + 16];
    const qd_tensor *found = NULL;
    for (size_t i = 0; !found && i < QD_COUNT(suffixes); i++) {
        snprintf(name, sizeof name, "%s%s", weight, suffixes[i]);
        found = qd_names_find(names, name);
    }
    for (size_t i = 0; !found && qd_ends_with(weight, "weight") && i < QD_COUNT(siblings); i++) {
        snprintf(name, sizeof name, "%.*s%s", (int)(strlen(weight) - strlen("weight")), weight, siblings[i]);
        found = qd_names_find(names, name);
    }
    return found;
}

/* Most models have no FP8, and are spared the sorting. */
static qd_status index_if_fp8(const qd_model *model, qd_names *names) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_is_fp8_weight(&model->tensors.items[i])) return qd_names_index(model, names);
    return QD_OK;
}

qd_status qd_keep_scales_with_weights(const qd_recipe *recipe, const qd_model *model, qd_choice *choices) {
    qd_names names = {0};
    qd_status status = index_if_fp8(model, &names);
    for (size_t i = 0; status == QD_OK && i < model->tensors.count; i++) {
        const qd_tensor *scales = qd_find_scales(&names, &model->tensors.items[i]);
        if (!scales) continue;
        qd_choice *choice = &choices[scales - model->tensors.items];
        if (recipe->includes.count > 0 || !choices[i].is_kept) choice->is_kept = choices[i].is_kept;
        if (qd_recipe_names_scheme(recipe, scales)) qd_choose(choice, &qd_spec_none, "scale");
    }
    qd_names_free(&names);
    return status;
}
