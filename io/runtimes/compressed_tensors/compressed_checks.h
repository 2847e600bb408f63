/* Whether the runtimes take one module in its scheme. A failure's message gives the cause and the choices
 * that work. */
#ifndef QD_COMPRESSED_CHECKS_H
#define QD_COMPRESSED_CHECKS_H

#include "compressed.h"

/* Before a codec is opened, which FP4 cannot be for a partial group. */
qd_status qd_check_fp4_width(const qd_tensor *tensor, const qd_spec *scheme);

/* Against what the runtimes have kernels for. */
qd_status qd_check_codec(const qd_module *module, const qd_codec *codec);

/* Against what transformers does with the model's family. */
qd_status qd_check_loader(const qd_loader *loader, const qd_module *module, bool is_for_vllm);

/* Whether the module is an expert whose codes transformers would fail on, or misread. */
bool qd_needs_vllm(const qd_loader *loader, const qd_module *module);

#endif
