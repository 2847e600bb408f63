#include "distinct_paths.h"

#include "arithmetic.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

typedef struct {
    const char *purpose, *path;
} named_path;

static bool are_one_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* Neither need exist yet. */
static bool are_one_place(const char *a, const char *b) {
    char folders[2][PATH_MAX];
    snprintf(folders[0], PATH_MAX, "%.*s.", (int)(basename(a) - a), a);
    snprintf(folders[1], PATH_MAX, "%.*s.", (int)(basename(b) - b), b);
    return are_one_file(a, b) ||
           (strcmp(basename(a), basename(b)) == 0 && are_one_file(folders[0], folders[1]));
}

static qd_status check(const qd_arguments *a, const char *output) {
    enum { N_OUTPUTS = 3 };
    const named_path paths[] = {
        {.purpose = "the output", .path = output},
        {.purpose = "--report", .path = a->report},
        {.purpose = "--save-types", .path = a->forward.saved_types},
        {.purpose = "the input of --calibrate", .path = a->forward.calibration_text},
        {.purpose = "the input of --text", .path = a->forward.text},
        {.purpose = "the input of --types-from", .path = a->recipe.format_options.types_from},
    };
    for (const named_path *written = paths; written < paths + N_OUTPUTS; written++)
        for (const named_path *other = written + 1; written->path && other < paths + QD_COUNT(paths); other++)
            if (other->path && are_one_place(written->path, other->path))
                return qd_fail("%s: it is both %s and %s; choose another path", written->path,
                               written->purpose, other->purpose);
    return QD_OK;
}

qd_status qd_check_distinct_paths(const qd_arguments *arguments, const qd_world *world, const char *output) {
    return qd_agree(world, world->rank == 0 ? check(arguments, output) : QD_OK);
}
