/* What the steps of a guided conversion (guided_conversion.c) share. The functions are collective. */
#ifndef QD_GUIDE_H
#define QD_GUIDE_H

#include "calibration.h"
#include "command.h"
#include "size_choice.h"

typedef struct {
    qd_arguments arguments; /* as the last job gets them */
    const qd_world *world;
    qd_conversion conversion;
    qd_output *work; /* on rank 0 */
    qd_text folder, members, lines;
    qd_calibration_result calibration;
    qd_size_choice choice;
    uint64_t text_checksum; /* of the ids that the candidates are compared on */
    size_t winner;
    double divergences[QD_N_SIZE_CANDIDATES]; /* NaN unless they were measured */
    qd_arena arena;
} qd_guide;

/* Makes the work folder, or finds an earlier run's, and gives a path in it. */
qd_status qd_path_in_work(qd_guide *guide, const char *name, const char **path);

qd_status qd_convert_silently(qd_guide *guide, qd_arguments arguments, const char *output);

/* For --size or --bits: gives the recipe its types. A dry run must come first. */
qd_status qd_settle_types(qd_guide *guide, bool is_dry_run);

/* Local. Adds to the members and the lines. */
void qd_describe_types(qd_guide *guide);

#endif
