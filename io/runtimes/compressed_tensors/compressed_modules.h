/* What transformers and vLLM do with a model's modules as they load compressed-tensors. Lists of words are as
 * in guess.h. */
#ifndef QD_COMPRESSED_MODULES_H
#define QD_COMPRESSED_MODULES_H

#include "compressed_experts.h"
#include "guess.h"

/* A module as a config must spell it: STACK.LAYER.TAIL, where LAYER is the first number between dots. Loaders
 * change the stack freely, the tail in some families, and the layer never. */
typedef struct {
    const char *name, *layer, *tail, *leaf, *end; /* `layer` is NULL outside the layers */
    qd_identity identity;
} qd_module_name;

/* From a module's name, or its weight's. */
qd_module_name qd_spell_module(const char *name, qd_identity identity);

/* Whether its last word is in the list. */
bool qd_has_leaf(const qd_module_name *module, const char *list);

/* Whether a rule's glob spells out a side network or an encoder, rather than fit it by chance. */
bool qd_names_a_network(const char *glob);

/* Modules that vLLM multiplies as one. */
typedef struct {
    const char *members, *last, *glob;
    const char *names[3]; /* that it gives the whole */
} qd_fused_set;

/* NULL if the module is in none. */
const qd_fused_set *qd_find_fused_set(const qd_module_name *module);

/* What transformers does with a family while it loads. */
enum {
    QD_KEEPS_STACKS = 1 << 0,    /* takes experts only fused and in floats, and makes up any others */
    QD_SPLITS_EXPERTS = 1 << 1,  /* takes a quantized model's experts only one by one */
    QD_JOINS_FLOATS = 1 << 2,    /* joins other float weights, through the decoder of the experts */
    QD_NEEDS_WEIGHT = 1 << 3,    /* looks for each module's `weight`, which packed codes do not have */
    QD_CUTS_ROWS = 1 << 4,       /* cuts or joins modules by rows, scales included */
    QD_RENAMES_PARENTS = 1 << 5, /* changes a tail, but for its last word */
    QD_RENAMES_LEAVES = 1 << 6,  /* changes any word of a tail, or of a stack */
    QD_NOT_IN_VLLM = 1 << 7,     /* is the only runtime, so int8 need not be packed */
    QD_UNLOADABLE = 1 << 8,      /* cannot match the scales to their modules */
    QD_CUSTOM_CODE = 1 << 9,     /* may run the folder's own code, whose classes nobody knows */
    QD_FLOAT_TOWER = 1 << 10,    /* makes modules in a tower that no tensor on disk is named for */
    QD_ENCODES_FIRST = 1 << 11,  /* runs the encoder in `generate` before it decodes any weight */
    QD_SKIPS_FORWARD = 1 << 12,  /* generates without the outermost `forward`, which decodes the weights */
};

typedef struct {
    unsigned traits, side_traits;
    uint64_t rows; /* a bit for each row of the table that applies */
    const qd_expert_layout *experts;
} qd_loader;

/* From each model_type in config.json. */
qd_status qd_read_loader(const qd_model *model, qd_loader *loader);

static inline unsigned qd_traits_of(const qd_loader *loader, const qd_module_name *module) {
    return loader->traits | (module->identity.is_in_side_network ? loader->side_traits : 0);
}

static inline bool qd_is_early_encoder(const qd_loader *loader, const qd_module_name *module) {
    return loader->traits & QD_ENCODES_FIRST && module->identity.is_in_encoder;
}

typedef struct {
    const char *types;     /* NULL for all */
    const char *if_tensor; /* a word that some tensor's name must have; or NULL */
    unsigned traits;
    const qd_expert_layout *experts; /* in which a runtime takes them quantized; or NULL */
    const char *limit;               /* what the row means to users of the families that qdist lists */
    /* Modules that are never quantized: a submodule, or those with one of these words in their tail. */
    qd_submodule submodule;
    const char *floats, *reason;
    bool only_if_packed;
} qd_loader_row;

/* The row that keeps this module in floats, or NULL. */
const qd_loader_row *qd_find_float_row(const qd_loader *loader, const qd_module_name *module, bool is_packed);

/* What limits the folder of a model of this type, as short text; or NULL if nothing does. */
const char *qd_compressed_limit(const char *model_type);

/* Whether the module is named as linear modules usually are. */
bool qd_is_named_like_linear(const qd_module_name *module);

#endif
