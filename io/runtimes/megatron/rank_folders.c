#include "rank_folders.h"

#include "distributed.h"
#include "megatron_names.h"
#include "nemo.h"
#include "ranks.h"
#include "torch_container.h"

/* The container's values die with it, so those that are kept pass through a pickle of their own. */
static qd_status keep_common_state(qd_model *model, const qd_side_file *file) {
    qd_range range = {
        .store = file->store, .offset_bytes = file->offset_bytes, .size_bytes = file->size_bytes};
    if (file->bytes) QD_TRY(qd_add_memory_range(model, file->name, file->bytes, file->size_bytes, &range));
    qd_reader reader = {0};
    qd_torch_container container = {0};
    qd_status status = qd_torch_container_open(&reader, model, range, &container);
    if (status == QD_OK) status = qd_add_pickle_file(model, QD_NEMO_ARGUMENTS_FILE, container.root);
    qd_torch_container_close(&container);
    qd_reader_close(&reader);
    return status;
}

qd_status qd_megatron_saved_state(qd_model *model, qd_py **state) {
    const qd_side_file *common = qd_model_find_file(model, QD_DCP_FORM "state/common.pt");
    if (!common) common = qd_model_find_file(model, QD_ZARR_FORM "state/common.pt");
    if (common && !qd_model_find_file(model, QD_NEMO_ARGUMENTS_FILE))
        QD_TRY_IN(keep_common_state(model, common), "common.pt");
    return qd_nemo_saved_state(model, &model->arena, state);
}

qd_status qd_megatron_reshard(qd_model *model, qd_parallel parallel, qd_py *state) {
    bool is_in_memory_form = qd_has_rank_files(model) || !qd_has_megatron_names(model);
    if (!is_in_memory_form) QD_TRY(qd_normalize_megatron_names(model, true));
    return qd_split_ranks(model, parallel, state);
}
