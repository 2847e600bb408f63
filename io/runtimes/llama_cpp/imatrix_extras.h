/* What `qdist calibrate` may add to an imatrix (imatrix_names.h). Messages give the cause alone. */
#ifndef QD_IMATRIX_EXTRAS_H
#define QD_IMATRIX_EXTRAS_H

#include "names.h"
#include "reader.h"

typedef struct {
    const qd_names *names; /* of the imatrix's tensors */
    qd_reader *reader;
    qd_range file;
} qd_imatrix_file;

/* These leave their last argument alone if the entry has nothing of the kind. The importance has its sums. */
qd_status qd_find_sensitivity(qd_imatrix_file imatrix, const char *entry, qd_tensor *tensor);
qd_status qd_find_hessian(qd_imatrix_file imatrix, const char *entry, uint32_t expert, qd_arena *arena,
                          qd_importance *importance);

#endif
