/* A format is a source, a sink or both: one descriptor, and one row in formats.c. Its callbacks run on rank 0
 * alone and handle metadata only. The engine moves the weights. */
#ifndef QD_FORMAT_H
#define QD_FORMAT_H

#include "model.h"
#include "output.h"

enum { QD_PROBE_BYTES = 4096 };

typedef struct {
    const char *path;
    bool is_folder;
    int fd; /* of a file */
    uint64_t size_bytes;
    unsigned char head[QD_PROBE_BYTES];
    size_t n_head_bytes;
} qd_probe;

typedef struct {
    qd_model *model; /* what to write */
    qd_output *output;
    uint64_t shard_bytes; /* 0 unless the user chose */
    const char *recipe_json;
    void *state; /* the format's own, in the model's arena */
} qd_sink;

typedef struct {
    const char *name;
    const char *summary;
    const char *suffixes[4];

    /* Roughly how many bits confirm that the input is in this format, or 0. The highest bid wins. */
    int (*bid)(const qd_probe *probe);
    /* Adds the tensors and side files. Whatever is wrong with the metadata or the files' sizes fails here. */
    qd_status (*open)(const char *path, qd_model *model);
    /* For a format with checksums: checks the bytes that no slice covers. */
    qd_status (*check_frame)(const qd_model *model);

    /* Creates the files, writes what is known already, and gives each part its place. */
    qd_status (*lay_out)(qd_sink *sink);
    /* Optional: writes what depends on the data, after every rank has synced. */
    qd_status (*finish)(qd_sink *sink);
    /* The form file that its sources leave, and what a sink that does not use that file then loses. */
    const char *form_file, *form_summary;
    /* Set if the output is a folder. */
    qd_entry_classifier classify_entry;

    bool holds_any_scheme, holds_tied_names, holds_checksums, holds_side_files, holds_any_form, is_sharded;
} qd_format;

/* Ends with NULL. */
extern const qd_format *const qd_formats[];

/* NULL if there is none. */
const qd_format *qd_format_named(const char *name);
const qd_format *qd_format_for_suffix(const char *path);

/* Recognises a file or folder by its content. */
qd_status qd_format_detect(const char *path, const qd_format **format);

/* Reads a checkpoint's metadata. Free the model after a failure too. */
qd_status qd_source_open(const char *path, qd_model *model);

/* Calls the format's lay_out, and notes what the format cannot hold. */
qd_status qd_sink_lay_out(const qd_format *format, qd_sink *sink);

#endif
