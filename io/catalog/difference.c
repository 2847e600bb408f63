/* Making two checkpoints fit for `diff`. Unlike a copy and its original, either may be in any dialect, and
 * may lack anything. */
#include "peers.h"

#include "gguf.h"
#include "identify.h"
#include "rename.h"
#include "tensors.h"

/* Undoes the maps by which `lifted` was computed, and does them again. */
static qd_status retrace(qd_arena *arena, const qd_array *lifted, qd_array *values) {
    if (!lifted->expr || lifted->expr->op != QD_MAP) return QD_OK;
    qd_map map = lifted->expr->map;
    qd_map inverse = map.function == QD_LOG
                         ? (qd_map){.function = QD_EXP, .scale = 1}
                         : (qd_map){.scale = 1 / map.scale, .shift = -map.shift / map.scale};
    QD_TRY(qd_expr_map(arena, values, inverse, QD_F32, values));
    QD_TRY(retrace(arena, lifted->expr->inputs, values));
    return qd_expr_map(arena, values, map, QD_F32, values);
}

/* GGUF stores Gemma's norms plus one, and Mamba's A for its logarithm. The way there and back rounds, so the
 * other side goes that way too. */
static qd_status share_roundings(const qd_model *lifted, qd_model *other, const qd_names *names) {
    for (const qd_tensor *t = lifted->tensors.items; t < lifted->tensors.items + lifted->tensors.count; t++) {
        if (!t->parts->expr || t->parts->expr->op != QD_MAP) continue;
        qd_tensor *theirs = (qd_tensor *)qd_names_find(names, t->name), edited;
        if (!theirs || !qd_dtype_is_wide_float(theirs->dtype)) continue;
        qd_array values;
        QD_TRY(qd_expr_values(&other->arena, theirs, &values));
        QD_TRY(retrace(&other->arena, t->parts, &values));
        QD_TRY(qd_tensor_of_values(&other->arena, theirs, &values, &edited));
        QD_TRY(qd_model_substitute(other, theirs, edited));
    }
    return QD_OK;
}

/* GGUF has no place for what every runtime computes. */
static qd_status drop_recomputed(qd_model *model) {
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        is_dropped[i] = qd_identity_of(tensor).is_recomputed;
    }
    return qd_model_drop(model, is_dropped);
}

static qd_status meet_gguf(const qd_model *lifted, qd_model *other) {
    QD_TRY(drop_recomputed(other));
    qd_names names = {0};
    qd_status status = qd_names_index(other, &names);
    if (status == QD_OK) status = share_roundings(lifted, other, &names);
    qd_names_free(&names);
    return status;
}

static bool is_static_scale(const qd_tensor *tensor) {
    return tensor->is_scales && qd_identity_of(tensor).is_static_scale;
}

static bool has_static_scales(const qd_model *model) {
    for (size_t i = 0; i < model->replaced.count; i++)
        if (is_static_scale(&model->replaced.items[i])) return true;
    return false;
}

/* Decoding takes away the scales of activations, in which two quantized models may still differ. */
static qd_status restore_static_scales(qd_model *model) {
    for (size_t i = 0; i < model->replaced.count; i++) {
        qd_tensor tensor = model->replaced.items[i];
        tensor.tied_to = QD_UNTIED;
        if (is_static_scale(&tensor)) QD_APPEND(model->tensors, tensor);
    }
    return QD_OK;
}

static qd_status pair(const qd_verification *verification, uint64_t memory_bytes, qd_model *second,
                      qd_model *first, qd_provenance *provenance, qd_plan *plan) {
    qd_model *both[] = {first, second};
    const char *paths[] = {verification->original, verification->copy};
    for (size_t i = 0; i < 2; i++) {
        QD_TRY(qd_source_open(paths[i], both[i]));
        QD_TRY(qd_source_interpret(both[i], verification->options));
    }
    provenance->format = qd_format_named(second->format);
    bool is_gguf[] = {qd_is_from_gguf(first), qd_is_from_gguf(second)};
    /* The renames are for the first alone. */
    qd_recipe filter = *verification->recipe;
    filter.renames.count = 0;
    QD_TRY(qd_align_peers(both, 2, NULL, verification->options, &filter, QD_JOIN_IF_SOUND));
    for (size_t i = 0; i < 2 && has_static_scales(both[1 - i]); i++) QD_TRY(restore_static_scales(both[i]));
    QD_TRY_IN(qd_rename_source(verification->recipe, first), "%s", first->path);
    if (is_gguf[0] != is_gguf[1]) QD_TRY(meet_gguf(both[is_gguf[1]], both[is_gguf[0]]));
    QD_TRY(qd_add_tied_names(first, second));
    QD_TRY(qd_add_tied_names(second, first));
    return qd_plan_difference(plan, first, second, &filter, memory_bytes);
}

qd_status qd_pair_for_difference(const qd_verification *verification, uint64_t memory_bytes, qd_model *second,
                                 qd_model *first, qd_provenance *provenance, qd_plan *plan) {
    return qd_unless_stopped(pair(verification, memory_bytes, second, first, provenance, plan));
}
