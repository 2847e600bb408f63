/* A format is a source, a sink or both: one descriptor, and one row in format_table.h. Its callbacks run on
 * rank 0 alone and handle metadata only. The engine moves the weights. */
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

/* How the user wants a source read. */
typedef struct {
    bool merges_ranks;
    QD_LIST(const char *) fbtt_values;
} qd_source_options;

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

    /* These two are called for a model of any format, which may hold this one's tensors as plain ones. The
     * first follows the user's options. The second makes one tensor of each set of codes and scales. */
    qd_status (*interpret)(qd_model *model, const qd_source_options *options);
    qd_status (*join_parts)(qd_model *model);

    /* Optional, for `verify`: undoes in an opened model what its sink did to the original's names and order.
     */
    qd_status (*align)(qd_model *model, qd_model *original);

    /* Optional: another descriptor that writes this source with this recipe, or NULL. */
    const struct qd_format *(*find_variant)(const qd_model *source, const qd_recipe *recipe);
    /* Optional: cuts up, names and adds to the source's tensors and files, before the recipe's globs see
     * them. */
    qd_status (*adapt)(qd_model *source, const qd_format_options *options);
    /* Optional: the format's own say in names, shapes and schemes, before the plan is made. */
    qd_amender amend;
    /* Optional: if the tensor must share its scheme with others, gives how many bytes all their names start
     * with, and returns a glob for the rest. Otherwise NULL. */
    const char *(*find_set)(const char *name, size_t *n_common);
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
    const qd_preset *presets; /* ends with zeros; or NULL */

    bool holds_any_scheme, holds_tied_names, holds_checksums, holds_side_files, holds_any_form, is_sharded;
    unsigned holds_schemes; /* the families besides the plain schemes: see qd_scheme_family */
    bool refuses_nan, takes_activations, takes_pre_tokenizer, pads;
    bool adapts_new_names; /* `adapt` sees another format's tensors as --rename names them */
    bool only_rounds;      /* its quantizers never move one value's error into another, as GPTQ does */
    bool needs_crcs;       /* `finish` finds the CRC-32 of each plain part in it */
} qd_format;

/* Ends with NULL. */
extern const qd_format *const qd_formats[];

/* NULL if there is none. A suffix without its dot is a name too. */
const qd_format *qd_format_named(const char *name);
const qd_format *qd_format_for_suffix(const char *path);

/* NULL if there is none. Case does not matter. */
const qd_preset *qd_preset_named(const char *name);

/* Recognises a file or folder by its content. */
qd_status qd_format_detect(const char *path, const qd_format **format);

/* Reads a checkpoint's metadata. Free the model after a failure too. */
qd_status qd_source_open(const char *path, qd_model *model);

/* --merge-ranks, on a model that has just been opened. */
qd_status qd_source_merge_ranks(qd_model *model);

/* Applies the options to a model that has just been opened. */
qd_status qd_source_interpret(qd_model *model, const qd_source_options *options);

/* For whatever needs the values of a quantized checkpoint rather than its bytes. */
qd_status qd_source_join_parts(qd_model *model);

/* Calls the format's lay_out, and notes what the format cannot hold. */
qd_status qd_sink_lay_out(const qd_format *format, qd_sink *sink);

#endif
