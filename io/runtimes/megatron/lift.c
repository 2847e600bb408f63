/* From a Megatron or NeMo checkpoint to Hugging Face's names and values. The ranks are merged and the names
 * normalized, the config is settled, and the family's Megatron dialect does the rest. Around that lie the
 * things that the trainer's settings decide: padding, tying, the order of rows and the centre of norms. */
#include "megatron_runtime.h"

#include "hf_config.h"
#include "json_text.h"
#include "megatron.h"
#include "megatron_names.h"
#include "megatron_settings.h"
#include "nemo.h"
#include "predictions.h"
#include "tensor_parallel.h"
#include "tensors.h"
#include "translate.h"

#include <inttypes.h>
#include <string.h>

#define USE_ITS_CONFIG "use the config of the model that was trained"

/* make_vocab_size_divisible_by, which is usually 128, times the tensor ranks. */
enum { MAX_PADDING = 128 * 128 };

typedef struct {
    qd_model *model;
    const qd_model *like;
    qd_megatron_settings trained;
    qd_settings settings;
    json_object *config;
} lifter;

static const char *saved_name(const qd_tensor *tensor) {
    return tensor->former_name ? tensor->former_name : tensor->name;
}

static qd_status read_config(lifter *l) {
    QD_TRY(qd_megatron_settle_config(&l->trained, l->model, l->like));
    QD_TRY(qd_load_json_file(l->like ? l->like : l->model, QD_HF_CONFIG, &l->config));
    const qd_family *family = qd_family_of(l->config);
    if (!family || !family->megatron)
        return qd_fail("`qdist families` lists no Megatron form for the model_type in config.json; write a "
                       ".safetensors or .qd file without --like, which keeps Megatron's names");
    QD_TRY_IN(qd_read_settings(&l->settings, family, l->config), QD_HF_CONFIG);
    if (qd_count_of(&l->settings, QD_N_HEADS) % qd_count_of(&l->settings, QD_N_KEY_HEADS) != 0)
        return qd_fail(QD_HF_CONFIG ": num_key_value_heads does not divide num_attention_heads; mend it");
    return QD_OK;
}

/* Megatron-Bridge undoes the interleaving when it saves. The others save it as it is in each rank's share,
 * and join the shares as if they were not interleaved. */
static qd_status read_glu_block(lifter *l, const char *key, const char *when, double n_ranks,
                                qd_setting_id id, qd_setting_id n_rows) {
    const json_object *values = l->trained.values;
    if (l->trained.trainer == QD_BRIDGE || qd_setting(values, key, 0) == 0 ||
        !qd_json_get_flag(values, when, false) || !qd_has(&l->settings, n_rows))
        return QD_OK;
    QD_TRY_IN(qd_read_count(values, key, &l->settings.values[id]), "%s", l->trained.label);
    if (n_ranks > 1 || qd_count_of(&l->settings, n_rows) % qd_count_of(&l->settings, id) != 0)
        return qd_fail(
            "%s: %s can be undone only for experts that are whole blocks, and are not cut over tensor "
            "ranks; save the model through Megatron-Bridge, which undoes it",
            l->trained.label, key);
    return QD_OK;
}

static qd_status read_row_orders(lifter *l) {
    l->settings.values[QD_TURNS_PAIRS] = l->trained.interleaves_rope;
    if (!l->trained.values) return QD_OK;
    double n_ranks = (double)l->trained.n_tensor_ranks;
    QD_TRY(read_glu_block(l, "moe_mlp_glu_interleave_size", "moe_grouped_gemm",
                          qd_setting(l->trained.values, "expert_tensor_parallel_size", n_ranks),
                          QD_EXPERT_GLU_BLOCK, QD_EXPERT_FFN));
    return read_glu_block(l, "moe_shared_expert_glu_interleave_size", "use_grouped_gemm_for_shared_expert",
                          n_ranks, QD_SHARED_GLU_BLOCK, QD_SHARED_FFN);
}

static qd_tensor *find(const qd_model *model, const char *name) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (strcmp(model->tensors.items[i].name, name) == 0) return &model->tensors.items[i];
    return NULL;
}

static qd_tensor *find_role(const lifter *l, qd_role role) {
    qd_identity identity = {.role = role, .parameter = QD_PARAMETER_WEIGHT};
    return find(l->model, qd_spell(l->settings.family->megatron, identity).text);
}

/* The last pipeline stage has a copy of a tied embedding. Settings have been held to the config already. */
static qd_status drop_tied_head(lifter *l) {
    qd_model *model = l->model;
    const qd_tensor *head = find_role(l, QD_ROLE_HEAD);
    if (!head || !qd_has(&l->settings, QD_IS_TIED)) return QD_OK;
    qd_likeness likeness = qd_compare_copies(find_role(l, QD_ROLE_EMBEDDING), head);
    if (likeness == QD_COPIES_DIFFERENT || (likeness != QD_COPIES_EQUAL && !l->trained.trainer))
        return qd_fail("tensor '%s': the model has a head of its own, and config.json sets "
                       "tie_word_embeddings; set that to false",
                       saved_name(head));
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    is_dropped[head - model->tensors.items] = true;
    return qd_model_drop(model, is_dropped);
}

/* A checkpoint may have a norm under both its names, so that either implementation of a layer loads it. */
static qd_status drop_twin_norms(lifter *l) {
    qd_model *model = l->model;
    uint64_t n_layers = qd_count_of(&l->settings, QD_N_LAYERS);
    const qd_tensor *(*norms)[QD_ROLE_SOME_NORM - QD_FIRST_NORM];
    bool *is_dropped;
    QD_NEW(&model->arena, norms, n_layers);
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        if (!strstr(tensor->name, "norm")) continue;
        qd_identity norm = qd_parse_name(l->settings.family->megatron, tensor->name);
        if (!qd_is_norm(norm.role) || !norm.has_layer || norm.layer >= n_layers ||
            norm.parameter != QD_PARAMETER_WEIGHT)
            continue;
        const qd_tensor **first = &norms[norm.layer][norm.role - QD_FIRST_NORM];
        if (*first && qd_compare_copies(*first, tensor) == QD_COPIES_DIFFERENT)
            return qd_fail("tensor '%s': '%s' is the same norm, with other values; give the checkpoint as it "
                           "was saved",
                           saved_name(tensor), saved_name(*first));
        is_dropped[i] = *first != NULL;
        if (!*first) *first = tensor;
    }
    return qd_model_drop(model, is_dropped);
}

static qd_status cut_padding(lifter *l, qd_role role) {
    qd_tensor *table = find_role(l, role), cut;
    uint64_t n_tokens = qd_count_of(&l->settings, QD_VOCABULARY);
    if (!table || table->n_dims != 2 || table->shape[0] <= n_tokens) return QD_OK;
    if (table->shape[0] - n_tokens >= MAX_PADDING)
        return qd_fail("tensor '%s': its %" PRIu64 " rows are too many for a padded vocab_size of %" PRIu64
                       "; " USE_ITS_CONFIG,
                       saved_name(table), table->shape[0], n_tokens);
    if (role == QD_ROLE_EMBEDDING)
        QD_TRY(qd_model_note(l->model,
                             "the padded vocabulary is cut from %" PRIu64 " to vocab_size, %" PRIu64,
                             table->shape[0], n_tokens));
    qd_view rows = qd_run_view(0, n_tokens);
    QD_TRY(qd_tensor_pick_rows(&l->model->arena, table, &rows, (uint64_t[]){n_tokens, table->shape[1]}, 2,
                               &cut));
    QD_TRY(qd_model_substitute(l->model, table, cut));
    table->tied_to = QD_UNTIED;
    return QD_OK;
}

/* The scales of FP8 parameters lie in Transformer Engine's pickled state. */
static qd_status refuse_codes(const lifter *l, const qd_dialect *dialect) {
    for (const qd_tensor *t = l->model->tensors.items; t < l->model->tensors.items + l->model->tensors.count;
         t++)
        if (!qd_dtype_is_wide_float(t->dtype) && qd_parse_name(dialect, t->name).is_known)
            return qd_fail("tensor '%s': it is %s, and qdist cannot read the scales of Megatron's quantized "
                           "parameters; save the model in BF16, as torch_dist does",
                           saved_name(t), qd_dtype_name(t->dtype));
    return QD_OK;
}

/* They become F32, since BF16 would round away most of what a small weight adds to 1. */
static qd_status recenter_norms(lifter *l) {
    qd_model *model = l->model;
    bool is_centered = qd_has(&l->settings, QD_CENTERS_NORMS);
    if (!l->trained.values || l->trained.has_zero_centered_norms == is_centered) return QD_OK;
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!qd_is_norm(t->identity.role)) continue;
        qd_tensor moved;
        QD_TRY(qd_tensor_map(&model->arena, t, (qd_map){.scale = 1, .shift = is_centered ? -1 : 1}, &moved));
        moved.dtype = QD_F32;
        moved.scheme = &qd_spec_none;
        QD_TRY(qd_model_substitute(model, t, moved));
    }
    return QD_OK;
}

static qd_status translate(lifter *l) {
    const qd_family *family = l->settings.family;
    qd_dialect saved = qd_saved_megatron(family);
    QD_TRY(refuse_codes(l, &saved));
    QD_TRY(qd_lift(&l->settings, &saved, l->model));
    QD_TRY(recenter_norms(l));
    QD_TRY(qd_lower(&l->settings, family->hf, l->model));
    return qd_take_aliases(family->hf, l->model);
}

static qd_status lift(lifter *l) {
    qd_model *model = l->model;
    QD_TRY(qd_megatron_read_settings(model, &l->trained));
    if (qd_has_rank_files(model)) QD_TRY(qd_nemo_merge_like(model, l->like));
    QD_TRY(qd_normalize_megatron_names(model, false));
    QD_TRY(read_config(l));
    QD_TRY(read_row_orders(l));
    QD_TRY(drop_tied_head(l));
    QD_TRY(cut_padding(l, QD_ROLE_EMBEDDING));
    QD_TRY(cut_padding(l, QD_ROLE_HEAD));
    QD_TRY(qd_number_predictions(&l->settings, model));
    QD_TRY(drop_twin_norms(l));
    QD_TRY(translate(l));
    return qd_complete_predictions(&l->settings, model, l->like);
}

qd_status qd_megatron_lift(qd_model *model, const qd_model *like) {
    lifter l = {.model = model, .like = like};
    qd_status status = lift(&l);
    json_object_put(l.config);
    qd_megatron_settings_free(&l.trained);
    return status;
}
