/* llama.cpp, and what is built on it, as a runtime. */
#include "runtime.h"

#include "llama_cpp.h"

const qd_runtime qd_runtime_llama_cpp = {
    .format = &qd_format_gguf,
    .lower = qd_gguf_adapt,
    .amend = qd_gguf_amend,
    .align = qd_gguf_align,
    .presets = qd_gguf_presets,
    .takes_pre_tokenizer = true,
    .needs_values = true,
    .lowers_new_names = true,
    .only_rounds = true,
};
