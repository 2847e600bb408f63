/* fuzz_replay TARGET FILE...: runs a target on saved inputs, with any compiler. */
#include "targets.h"

#include "reader.h"

#include <stdio.h>

static qd_status replay(const char *target, const char *path, qd_model *owner) {
    qd_range range;
    char *bytes;
    QD_TRY(qd_add_file_range(owner, path, &range));
    QD_NEW(&owner->arena, bytes, range.size_bytes);
    qd_reader reader = {0};
    qd_status status = qd_range_read(&reader, range, 0, range.size_bytes, bytes);
    qd_reader_close(&reader);
    if (status == QD_OK) fuzz_run(target, (fuzz_bytes){bytes, range.size_bytes});
    return status;
}

int main(int n_arguments, char **arguments) {
    if (n_arguments < 3) return fputs("usage: fuzz_replay TARGET FILE...\n", stderr), QD_USAGE;
    fuzz_start();
    for (int i = 2; i < n_arguments; i++) {
        fprintf(stderr, "%s\n", arguments[i]);
        qd_model owner = {0};
        fuzz_require(replay(arguments[1], arguments[i], &owner) == QD_OK, "the input can be read");
        qd_model_free(&owner);
    }
    return 0;
}
