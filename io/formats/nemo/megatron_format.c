/* Megatron-LM's folder for weights that no run has trained: the tracker file names `release/`, which holds a
 * torch_dist checkpoint. Its runtime gives the model those files. It is read as any other nemo-dir. */
#include "nemo.h"

static qd_status lay_out(qd_sink *sink) {
    return qd_nemo_lay_out(sink, false);
}

const qd_format qd_format_megatron = {
    .name = "megatron",
    .summary = "a Hugging Face model as the torch_dist checkpoint that Megatron trains from",
    .lay_out = lay_out,
    .finish = qd_nemo_finish,
    .classify_entry = qd_nemo_classify_entry,
    .holds_side_files = true,
    .is_sharded = true,
    .needs_crcs = true,
};
