/* Megatron-LM's folder for weights that no run has trained: the tracker file names `release/`, which holds a
 * torch_dist checkpoint. Its runtime gives the model those files. It is read as any other nemo-dir. */
#include "nemo.h"

#include "hf_folder.h"

#include <string.h>

static qd_status lay_out(qd_sink *sink) {
    return qd_nemo_lay_out(sink, false);
}

/* The files of an older tokenizer must not stay beside the new one. */
static qd_entry_role classify_entry(const char *name, const char *main_name) {
    extern const qd_format qd_format_nemo_folder;
    if (qd_ends_with(name, "/run_config.yaml")) return QD_ENTRY_WEIGHTS;
    qd_entry_role role = qd_format_hf.classify_entry(name, "model.safetensors");
    bool is_tokenizers = !strchr(name, '/') && (role == QD_ENTRY_COMPANION || role == QD_ENTRY_DEPENDENT);
    return is_tokenizers ? role : qd_format_nemo_folder.classify_entry(name, main_name);
}

const qd_format qd_format_megatron = {
    .name = "megatron",
    .summary = "a Hugging Face model as the torch_dist checkpoint that Megatron trains from",
    .lay_out = lay_out,
    .finish = qd_nemo_finish,
    .classify_entry = classify_entry,
    .holds_side_files = true,
    .is_sharded = true,
    .needs_crcs = true,
};
