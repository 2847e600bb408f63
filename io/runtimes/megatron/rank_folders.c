#include "rank_folders.h"

#include "arithmetic.h"
#include "megatron_lower.h"
#include "megatron_names.h"
#include "megatron_settings.h"
#include "ranks.h"

enum { VOCABULARY_DIVISOR = 128 }; /* Megatron's default */

qd_status qd_megatron_saved_state(qd_model *model, qd_py **state) {
    QD_TRY(qd_megatron_keep_arguments(model));
    return qd_nemo_saved_state(model, &model->arena, state);
}

/* The globs are for the source's names, which the ranks' files no longer have. */
static qd_status apply_filter(qd_model *model, const qd_recipe *recipe, bool is_lowered) {
    qd_choice *choices;
    bool *is_dropped;
    QD_NEW(&model->arena, choices, model->tensors.count);
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        choices[i].is_kept = qd_recipe_keeps(recipe, &model->tensors.items[i]);
        is_dropped[i] = !choices[i].is_kept;
    }
    if (is_lowered) QD_TRY(qd_megatron_check_choices(&(qd_proposal){.source = model, .choices = choices}));
    return qd_model_drop(model, is_dropped);
}

qd_status qd_megatron_reshard(qd_model *model, const qd_recipe *recipe, qd_parallel parallel, qd_py *state) {
    QD_TRY(apply_filter(model, recipe, false));
    bool is_in_memory_form = qd_has_rank_files(model) || !qd_has_megatron_names(model);
    if (!is_in_memory_form) QD_TRY(qd_normalize_megatron_names(model, true));
    return qd_split_ranks(model, parallel, state);
}

static qd_status pad_vocabulary(qd_model *model, qd_megatron_layout *layout) {
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (t->identity.role != QD_ROLE_EMBEDDING) continue;
        layout->dtype = t->dtype;
        layout->n_embedding_rows = qd_round_up(t->shape[0], VOCABULARY_DIVISOR * layout->n_tensor_ranks);
    }
    return qd_resize_vocabulary(model, layout->n_embedding_rows);
}

/* Where Megatron-LM's arguments cannot say the model, as for Gemma, config.json alone describes it. */
static qd_status make_state(qd_arena *arena, const qd_megatron_settings *settings, qd_py **state) {
    qd_py *arguments, *version = qd_py_new(arena, QD_PY_FLOAT);
    QD_TRY(qd_megatron_arguments(settings, arena, &arguments));
    QD_NEED(*state = QD_PY_DICT_OF(arena, qd_py_new_string(arena, "checkpoint_version"), version));
    version->real = 3;
    return arguments ? qd_py_put(arena, *state, qd_py_new_string(arena, "args"), arguments) : QD_OK;
}

qd_status qd_megatron_lower_to_ranks(qd_model *model, const qd_recipe *recipe, qd_parallel parallel,
                                     bool is_for_nemo) {
    qd_megatron_layout layout = {
        .n_tensor_ranks = parallel.tp, .n_pipeline_ranks = parallel.pp, .n_expert_ranks = parallel.ep};
    QD_TRY(qd_megatron_lower_whole(model));
    QD_TRY(apply_filter(model, recipe, true));
    QD_TRY(pad_vocabulary(model, &layout));
    qd_drop_form_files(model);
    qd_py *state = NULL;
    qd_megatron_settings settings = {0};
    qd_status status = qd_megatron_settings_of_config(model, layout, &settings);
    if (status == QD_OK)
        status = is_for_nemo ? qd_megatron_add_nemo_config(&settings, model)
                             : make_state(&model->arena, &settings, &state);
    qd_megatron_settings_free(&settings);
    QD_TRY(status);
    return qd_split_ranks(model, parallel, state);
}
