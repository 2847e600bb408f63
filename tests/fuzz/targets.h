/* The fuzz targets. Each takes any bytes, and aborts if they make qdist break a promise. */
#ifndef FUZZ_TARGETS_H
#define FUZZ_TARGETS_H

#include "catalog.h"
#include "job.h"

/* Paths in the scratch folder, which is the current one and is emptied after each input. */
#define FUZZ_INPUT "in"
#define FUZZ_OUTPUT "out"

typedef struct {
    const char *data;
    size_t size;
} fuzz_bytes;

typedef void fuzz_target(fuzz_bytes input);

fuzz_target fuzz_checkpoint, fuzz_pickle, fuzz_reader, fuzz_recipe, fuzz_tar, fuzz_text;

/* Once: starts MPI, and makes the scratch folder under TMPDIR. */
void fuzz_start(void);

/* Runs the target of this name, which must exist. */
void fuzz_run(const char *name, fuzz_bytes input);

/* The whole pipeline, on one rank. */
qd_status fuzz_convert(qd_conversion conversion);

/* Aborts, with the promise and the last message, unless it is kept. */
void fuzz_require(bool is_kept, const char *promise);

#endif
