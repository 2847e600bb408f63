/* What MXFP4 and NVFP4 need beyond the other schemes. */
#ifndef QD_COMPRESSED_FP4_H
#define QD_COMPRESSED_FP4_H

#include "compressed.h"

/* The scheme that a user's choice stands for here: `mxfp4` and `nvfp4` elsewhere mean GGUF's blocks. */
const qd_spec *qd_packed_scheme(const qd_spec *asked);

/* Once each module has its scheme: keeps the codes of those that have it already, and makes the others in
 * NVFP4 share their global scales. It reads the source's, and refuses fused modules in which they differ. */
qd_status qd_settle_fp4(const qd_proposal *proposal, const qd_module *modules);

/* For a folder whose FP4 modules transformers decodes at the first `forward`, and then always to BF16. */
qd_status qd_declare_bf16(qd_model *model);

#endif
