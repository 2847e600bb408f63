/* Which of a source's side files an output takes. */
#ifndef QD_SIDE_FILE_CHOICE_H
#define QD_SIDE_FILE_CHOICE_H

#include "catalog.h"

/* Leaves the source with the side files that this output takes, and notes the others. */
qd_status qd_choose_side_files(qd_model *source, const qd_conversion *conversion,
                               const qd_destination *destination);

/* Takes out of `spare_files` those whose tensors all equal the model's, bit for bit. It reads them to see. */
qd_status qd_drop_copies(qd_model *model);

#endif
