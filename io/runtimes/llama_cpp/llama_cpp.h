/* The members of llama.cpp's qd_runtime. runtime.h says what each does. */
#ifndef QD_LLAMA_CPP_H
#define QD_LLAMA_CPP_H

#include "gguf.h"

qd_status qd_gguf_adapt(qd_model *model, const qd_format_options *options);
qd_status qd_gguf_align(qd_model *model, qd_model *original);
qd_status qd_gguf_amend(const qd_proposal *proposal);

extern const qd_preset qd_gguf_presets[];

#endif
