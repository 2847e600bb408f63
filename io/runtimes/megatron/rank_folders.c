#include "rank_folders.h"

#include "megatron_names.h"
#include "megatron_settings.h"
#include "nemo.h"

qd_status qd_megatron_saved_state(qd_model *model, qd_py **state) {
    QD_TRY(qd_megatron_keep_arguments(model));
    return qd_nemo_saved_state(model, &model->arena, state);
}

qd_status qd_megatron_reshard(qd_model *model, qd_parallel parallel, qd_py *state) {
    bool is_in_memory_form = qd_has_rank_files(model) || !qd_has_megatron_names(model);
    if (!is_in_memory_form) QD_TRY(qd_normalize_megatron_names(model, true));
    return qd_split_ranks(model, parallel, state);
}
