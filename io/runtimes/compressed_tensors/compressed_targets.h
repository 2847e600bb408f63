/* The `ignore` list and the `targets` of a quantization_config. */
#ifndef QD_COMPRESSED_TARGETS_H
#define QD_COMPRESSED_TARGETS_H

#include "compressed_modules.h"

/* The list that a module belongs in. Those of the other schemes follow. */
enum { QD_IGNORED, QD_MAIN_GROUP };

typedef struct {
    qd_module_name name;
    size_t list;
    bool is_by_nature; /* in floats whatever the user asks */
} qd_target;

/* Appends to lists[i] a comma and a JSON string for each expression that its modules need. The main group
 * needs none. The modules lie in layers, and are no experts. */
qd_status qd_name_targets(const qd_loader *loader, const qd_target *targets, size_t n_targets,
                          bool has_experts, qd_text *lists);

/* Appends a list of words as a group of an expression. */
void qd_add_word_pattern(qd_text *pattern, const char *list);

#endif
