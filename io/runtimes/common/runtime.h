/* A runtime says what a consumer, such as llama.cpp, demands of the tensors in the format that it loads. It
 * is one descriptor, and one row in the catalog's runtime_table.h. Only `format` is required. Its callbacks
 * run on rank 0 alone and handle metadata only. */
#ifndef QD_RUNTIME_H
#define QD_RUNTIME_H

#include "format.h"

/* How the user wants a source read. */
typedef struct {
    bool merges_ranks;
    QD_LIST(const char *) fbtt_values;
    QD_LIST(const char *) adapters; /* to merge, in this order */
    bool merges_adapter_beside;     /* the weights, which adapters and `like` imply */
    const char *like;               /* a Hugging Face folder, or NULL */
} qd_source_options;

typedef struct {
    const qd_format *format;
    /* Whether a conversion to that format is for this runtime. If not, it is for one in a later row. */
    bool (*is_wanted)(const qd_model *source, const qd_recipe *recipe);

    /* Reading: follows the user's options in a source of any format, which may hold this runtime's tensors as
     * plain ones. */
    qd_status (*interpret)(qd_model *model, const qd_source_options *options);
    /* The second gives a model in this runtime's own dialect Hugging Face's names, values and side files.
     * `like` has the config of --like, or is NULL. */
    bool (*is_in_dialect)(const qd_model *model);
    qd_status (*lift)(qd_model *model, const qd_model *like);
    /* If set, the model is first found in a trainer's state by these names, and loses its prefix. */
    const struct qd_dialect *nested_names;
    /* For a model of any dialect that goes to `sink` under the names that it has: if they are this runtime's,
     * sees that what tells how its tensors lie comes along, or refuses. */
    qd_status (*keep_readable)(qd_model *model, const qd_format *sink);
    /* If the format that has read the model would lower it for another runtime than the one that saved it,
     * gives that one's format. Otherwise NULL. */
    const qd_format *(*find_own_sink)(const qd_model *model, const qd_format *read_as);

    /* Writing, in the order of the calls. */

    /* Whether it would apply a PEFT adapter that lies beside weights of this recipe. NULL if it looks for
     * none. */
    bool (*applies_adapter)(const qd_recipe *recipe);
    /* Cuts up, names and adds to the source's tensors and files, before the recipe's globs see them. */
    qd_status (*lower)(qd_model *source, const qd_format_options *options);
    /* Its say in names, shapes and schemes, after the recipe's. */
    qd_amender amend;
    /* Refuses choices, once a mix has had its say too. */
    qd_amender approve;
    /* Once schemes are chosen: refuses a model that it would not load, and writes its config. */
    qd_status (*configure)(const qd_sink *sink);
    /* If it wants each part of a tensor stored as a plain tensor: adds those to `stored` in the order of the
     * parts, and then any that lie in memory. */
    qd_status (*pack)(const qd_model *model, qd_tensor *tensor, qd_model *stored);

    /* For `verify`: undoes in an opened model what `lower` and `amend` did to the original's names and order.
     */
    qd_status (*align)(qd_model *model, qd_model *original);
    /* If the tensor must share its scheme with others, gives how many bytes all their names start with, and
     * returns a glob for the rest. Otherwise NULL. */
    const char *(*find_set)(const char *name, size_t *n_common);

    const qd_preset *presets; /* its mixes; ends with zeros */
    unsigned packs_schemes;   /* the families that `pack` adds to those that the format holds */
    bool takes_activations, takes_entries, pads; /* which of qd_format_options apply */
    bool takes_families;                         /* it starts from a model in Hugging Face's dialect */
    bool takes_text_only;                        /* and leaves out towers and prediction layers */
    bool is_trainer;       /* so what it lifts is held to the config, and sheds the trainer's files */
    bool needs_values;     /* the source is unpacked even if the recipe asks for no scheme */
    bool lowers_new_names; /* `lower` sees another format's tensors as --rename names them */
    bool refuses_nan;
    bool only_rounds; /* its quantizers never move one value's error into another, as GPTQ does */
} qd_runtime;

#endif
