/* A format says how a file holds tensors: it bids, opens, lays out and finishes. It is a source, a sink or
 * both, with one descriptor and one row in the catalog's format_table.h. Its callbacks run on rank 0 alone
 * and handle metadata only. The engine moves the weights. What a consumer demands of the tensors is a
 * runtime's matter. */
#ifndef QD_FORMAT_H
#define QD_FORMAT_H

#include "output.h"
#include "recipe.h"
#include "text.h"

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
    void *state;         /* the format's own, in the model's arena */
    bool restores_form;  /* the user named no format, and wants the original's files back */
    bool is_provisional; /* trials have yet to choose some schemes */
} qd_sink;

typedef struct qd_format {
    const char *name;
    const char *summary;
    const char *suffixes[4];

    /* Roughly how many bits confirm that the input is in this format, or 0. The highest bid wins. */
    int (*bid)(const qd_probe *probe);
    /* Adds the tensors and side files. Whatever is wrong with the metadata or the files' sizes fails here. */
    qd_status (*open)(const char *path, qd_model *model);
    /* For --merge-ranks: joins an opened model's tensor- and pipeline-parallel parts, or refuses. */
    qd_status (*merge_ranks)(qd_model *model);
    /* For a format with checksums: checks the bytes that no slice covers. */
    qd_status (*check_frame)(const qd_model *model);

    /* Creates the files, writes what is known already, and gives each part its place. */
    qd_status (*lay_out)(qd_sink *sink);
    /* Optional: writes what depends on the data, after every rank has synced. */
    qd_status (*finish)(qd_sink *sink);
    /* A glob for the form files that its sources leave, and what is lost when no sink uses them. A sink that
     * uses form files of other formats, or has its own words for what it drops, takes them out of the model
     * in lay_out. */
    const char *form_files, *form_summary;
    /* Set if the output is a folder. */
    qd_entry_classifier classify_entry;
    /* Set if --shard-size cuts its one file into several, which lie side by side. */
    qd_entry_classifier classify_sibling;

    /* Who saves it. A model with no config is refused for serving if it is plainly a trainer's: always for
     * the last, if it has layers for the one before, and if it has training state for the second. */
    enum { QD_FROM_ANYWHERE, QD_FROM_TORCH, QD_FROM_PARALLEL_RANKS, QD_FROM_TRAINER } origin;

    bool holds_any_scheme, holds_tied_names, holds_checksums, holds_side_files, holds_any_form, is_sharded;
    unsigned holds_schemes; /* the families besides the plain schemes: see qd_scheme_family */
    bool needs_crcs;        /* `finish` finds the CRC-32 of each plain part in it */
} qd_format;

/* Recognises a file or folder by its content, among `bidders`, which ends with NULL. *format is NULL if none
 * bids, unless the input is plainly no checkpoint at all, which fails. */
qd_status qd_take_bids(const char *path, const qd_format *const *bidders, const qd_format **format);

#endif
