/* A whole YAML document as JSON's values. */
#ifndef QD_YAML_TREE_H
#define QD_YAML_TREE_H

#include "model.h"

struct json_object;

/* The document must be a mapping. Tags are ignored. An alias of a node that has aliases itself becomes the
 * text
 * "*", so the tree is no deeper than twice the file's. The caller frees it with json_object_put. Messages
 * name the file. */
qd_status qd_yaml_load(const qd_side_file *file, struct json_object **mapping);

#endif
