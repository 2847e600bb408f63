/* What the files that merge an adapter share. Messages give the cause; qd_merge_adapter adds the path. */
#ifndef QD_MERGER_H
#define QD_MERGER_H

#include "dictionary.h"
#include "family.h"
#include "json_text.h"
#include "peft.h"

#include <regex.h>

#define QD_OWN_BASE "give the model that the adapter was trained on"

/* An entry of rank_pattern or alpha_pattern. */
typedef struct {
    const char *key;
    double value;
    regex_t *regex; /* NULL if the key has only letters, digits and dots */
} qd_pattern;

/* EVA writes a key for every module, so keys without a regex are looked up rather than tried in turn. A dot
 * in one matches any character, which takes a look-up for each *mask*: a length, with the places of its dots.
 */
typedef struct {
    double otherwise;
    QD_LIST(qd_pattern) patterns;
    QD_LIST(size_t) probes;       /* the patterns that have a regex, or are the first of their mask */
    qd_dictionary indices, masks; /* of the patterns without a regex */
} qd_patterned;

/* adapter_config.json. Starts as zeros. */
typedef struct {
    json_object *json;
    qd_patterned rank, alpha;
    bool uses_rslora, uses_dora;
    const char *task_class; /* such as "ForSequenceClassification", or NULL if the task has no head */
} qd_lora_config;

/* A name under which one of the model's tensors can be found. */
typedef struct {
    const char *key;
    size_t index;
} qd_place;

#define QD_NOWHERE SIZE_MAX

typedef struct {
    qd_model *model;
    qd_lora_config lora;
    json_object *config; /* the model's, or NULL */
    const qd_family *family;
    qd_model edited; /* a copy of the model's list of tensors, with identities, and then the new ones */
    QD_LIST(qd_place) places;

    size_t embedding, head; /* or QD_NOWHERE */
    bool lacks_head;        /* among the model's tensors, since it is the embedding */
    bool is_tied, unties;
    size_t classifier; /* the matrix with a row for each label, if the adapter has one; or QD_NOWHERE */
    bool adds_classifier;
} qd_merger;

/* adapter_files.c */
qd_status qd_take_adapter_tokenizer(qd_model *model, const qd_adapter *adapter);

/* lora_config.c. It refuses the variants that cannot be merged. */
qd_status qd_read_lora_config(const qd_side_file *file, qd_lora_config *config);
void qd_lora_config_free(qd_lora_config *config);
double qd_value_for(const qd_patterned *setting, const char *module);

/* Whether each expert of a stack, such as "down_proj", has neighbouring columns of B. In PEFT they alternate.
 */
qd_status qd_read_expert_order(const qd_lora_config *config, const char *parameter, bool *is_by_expert);

/* Whether a list of PEFT's has the name, or its end after a dot. */
bool qd_lists_module(const json_object *list, const char *name);
bool qd_is_end_of(const char *name, const char *end);

/* places.c */
qd_status qd_index_places(qd_merger *m);

/* The tensor of `edited` that transformers gives this name in memory, or QD_NOWHERE. */
QD_PRINTF(2) size_t qd_place_of(qd_merger *m, const char *format, ...);

/* updates.c */

/* The factors for one parameter. Those that the adapter lacks are NULL. */
typedef struct {
    const char *module;
    unsigned depth; /* under how many wrappers of other parameters it lies */
    bool is_embedding;
    const qd_tensor *a, *b, *bias, *magnitudes;
} qd_factors;

qd_status qd_apply_factors(qd_merger *m, const qd_factors *factors);
qd_status qd_replace_token_rows(qd_merger *m, size_t index, const char *module, const qd_tensor *rows);

/* "its shape is ..., and that of the model's NAME is ..." */
qd_status qd_refuse_shape(const qd_tensor *tensor, const qd_tensor *base);

/* heads.c */
qd_status qd_find_heads(qd_merger *m);

/* Notes that this tensor changes, and the one that it may be tied to does not. */
void qd_mark_own_edit(qd_merger *m, size_t index);

/* Whether a saved tensor of this name belongs to the classifier that the adapter's task adds. */
bool qd_is_classifier(const qd_merger *m, const char *name);

/* Brings config.json in line with `edited`, and marks the head if the output is to do without it. */
qd_status qd_settle_heads(qd_merger *m, bool *is_dropped);

#endif
