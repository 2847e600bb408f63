/* Laying out the imatrix that a calibration fills. */
#ifndef QD_IMATRIX_WRITE_H
#define QD_IMATRIX_WRITE_H

#include "imatrix_layout.h"
#include "output.h"

qd_status qd_lay_out_imatrix(qd_imatrix_layout *layout, qd_output *output);

/* That of the calibration which made the file. It stays as it is for any other file. */
qd_status qd_read_imatrix_fingerprint(const char *path, uint64_t *fingerprint);

#endif
