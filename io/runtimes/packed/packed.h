/* Checkpoints that are released quantized keep each weight as several plain tensors, such as codes and
 * scales. A *layout* says which, and makes of them one tensor whose scheme decodes them where they lie. It is
 * one file here, and one row in the catalog's layout_table.h. */
#ifndef QD_PACKED_H
#define QD_PACKED_H

#include "names.h"
#include "scheme.h"

struct json_object;

typedef struct {
    qd_model *model;
    struct json_object *config;       /* or NULL */
    struct json_object *quantization; /* its quantization_config, or NULL */
    const char *method;               /* the quant_method of that, or "" */
    qd_names names;
    const qd_spec *last_spec;
    const struct qd_gptq_settings *gptq; /* once a weight has needed them */
    const struct qd_settings *settings;  /* likewise, of the model's family, which is NULL if it has none */
    struct json_object *full_config;     /* that those point into */
    bool has_unordered_groups;           /* a g_idx was found out of order */
    bool is_damaged;                     /* a weight that failed to join is not one that `may_stay` */
    bool is_whole;                       /* the method is a layout's `whole_method` */
    QD_LIST(size_t) taken;               /* indices of tensors */
    qd_status taking;                    /* fails if that list could not grow */
} qd_unpacker;

/* One of a weight's tensors is its *key*. The weight takes the key's place in the model, and its name but for
 * the ending. */
typedef struct {
    const char *key_ending, *weight_ending;

    /* Optional. Goes by the tensor alone, so that a model without keys costs no config and no index. */
    bool (*may_be_key)(const qd_tensor *tensor);

    /* Optional. Whether the key is this layout's, even if the weight is damaged. The first row that says so
     * gets it. */
    bool (*claims)(const qd_unpacker *unpacker, const qd_tensor *key);

    /* `weight` is the key under the weight's name, until qd_shape_weight. A failure's message gives the cause
     * alone. */
    qd_status (*join)(qd_unpacker *unpacker, const qd_tensor *key, qd_tensor *weight);
    bool may_stay; /* under a `whole_method`: `join` also fails for sound integers, which any recipe spares */

    /* A row may have these in place of `join`, for a quant_method that qdist also writes. Its weights are
     * joined all or none, and `finish` then takes whatever else only the method needed. */
    const char *whole_method;
    qd_status (*finish)(qd_unpacker *unpacker);
} qd_layout;

/* The tensor whose name is this one with `suffix` in the place of `ending`, or NULL. */
const qd_tensor *qd_find_part(const qd_unpacker *unpacker, const char *name, const char *ending,
                              const char *suffix);

/* The tensor, which may be NULL, leaves the model if the weight is joined. */
const qd_tensor *qd_take(qd_unpacker *unpacker, const qd_tensor *part);

/* Finds and takes. */
const qd_tensor *qd_take_part(qd_unpacker *unpacker, const char *name, const char *ending,
                              const char *suffix);

/* Takes the scales with which a runtime would round this weight's inputs. */
void qd_take_input_scales(qd_unpacker *unpacker, const char *weight);

/* Gives the weight the type of its values, its shape, and the parts of a scheme whose rows run along the last
 * axis. The caller says where each part lies, most often with qd_expr_spread. */
qd_status qd_shape_weight(qd_unpacker *unpacker, qd_dtype dtype, const uint64_t *shape, size_t n_dims,
                          const qd_spec *spec, qd_tensor *weight);

typedef enum {
    QD_LEAVE_PACKED,
    QD_JOIN_IF_WHOLE, /* under a `whole_method` */
    QD_JOIN_IF_SOUND,
    QD_JOIN,
} qd_wish;

/* What is to become of each weight, of which `ask` sees only the names. Without `ask`, and under a
 * `whole_method`, `all` says. */
typedef struct {
    qd_wish all;
    qd_wish (*ask)(const void *context, const qd_tensor *weight);
    const void *context;
} qd_wishes;

/* `layouts` ends with NULL. */
qd_status qd_unpack(qd_model *model, const qd_layout *const *layouts, qd_wishes wishes);

#endif
