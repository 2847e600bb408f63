/* Finding a model's tensors by name, and telling the user about many names at once. */
#ifndef QD_NAMES_H
#define QD_NAMES_H

#include "model.h"
#include "text.h"

/* With a number after it, a form file for each conversion that renamed tensors of a saved object tree: the
 * name of every tensor before and after, each ended by a NUL. */
#define QD_RENAMES_PREFIX QD_FORM_PREFIX "renames-"

/* Valid until a tensor is added to the model or moved. */
typedef struct {
    const qd_tensor **sorted;
    size_t count;
} qd_names;

/* Fails if two tensors have one name. Free it after a failure too. */
qd_status qd_names_index(const qd_model *model, qd_names *names);
const qd_tensor *qd_names_find(const qd_names *names, const char *name);
void qd_names_free(qd_names *names);

qd_status qd_names_check_unique(const qd_model *model);

/* Collects names for one note: the first few, and a count of the rest. It starts as zeros. */
typedef struct {
    char text[1024];
    size_t count, n_shown;
} qd_mention;

/* The array of a .npy file has the empty name, which this quotes. */
const char *qd_shown_name(const char *name);

void qd_mention_add(qd_mention *mention, const char *name);

/* Adds "LEAD: a, b and 3 more" to the model's notes, unless nothing was mentioned. */
qd_status qd_mention_note(const qd_mention *mention, qd_model *model, const char *lead);

#endif
