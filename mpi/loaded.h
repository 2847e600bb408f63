/* Reading and writing the parts of a whole scheme. */
#ifndef QD_LOADED_H
#define QD_LOADED_H

#include "access.h"
#include "whole.h"

/* Allocates, reads and prepares, unless it holds this tensor already or one that was made here. */
qd_status qd_loaded_read(qd_loaded *loaded, qd_access *access, const qd_tensor *tensor, const qd_codec *codec,
                         bool is_output);

/* A sink may have made narrow factors F32, and left out their scales. So the checksum is of what was written.
 */
qd_status qd_loaded_write(const qd_loaded *loaded, qd_access *access, const qd_tensor *tensor,
                          uint32_t *written);

/* The same checksum, of what the output holds now. */
qd_status qd_loaded_sum_output(qd_access *access, const qd_tensor *tensor, uint32_t *written);

#endif
