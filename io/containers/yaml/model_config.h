/* A model's settings, from a YAML config or from saved arguments. */
#ifndef QD_MODEL_CONFIG_H
#define QD_MODEL_CONFIG_H

#include "model.h"
#include "text.h"

typedef struct {
    const char *section;     /* the top-level key that it lies under, or "" */
    const char *key, *value; /* the key of a list's item is its index */
    size_t start, end; /* of the value in the YAML text, in bytes; equal if it cannot be replaced there */
} qd_config_entry;

/* Starts as zeros. */
typedef struct {
    const char *label; /* what messages call it */
    qd_text yaml;
    QD_LIST(qd_config_entry) settings;
    qd_arena arena;
} qd_model_config;

void qd_config_free(qd_model_config *config);

/* Reads the scalars of the first two levels. Nulls and unresolved interpolations count as absent. */
qd_status qd_config_read_yaml(qd_model_config *config, const qd_side_file *file);

/* Copies both texts. */
qd_status qd_config_add(qd_model_config *config, const char *key, const char *value);

/* Looks in `section` and then at the top level. NULL if it is in neither. */
const char *qd_config_text(const qd_model_config *config, const char *section, const char *key);

/* 0 unless it is a whole number below 2^31. */
uint64_t qd_config_count(const qd_model_config *config, const char *section, const char *key);

/* Whether the setting is present and is that truth value. */
bool qd_config_is(const qd_model_config *config, const char *section, const char *key, bool truth);

typedef struct {
    const char *key, *value;
    const char *section; /* NULL at the top level */
} qd_config_edit;

/* Appends the YAML text with these values replaced where they are present, and all else as it is. */
qd_status qd_config_splice(const qd_model_config *config, const qd_config_edit *edits, size_t n_edits,
                           qd_text *spliced);

#endif
