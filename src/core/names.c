#include "names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_MENTIONED = 6 };

static int compare_tensors(const void *a, const void *b) {
    return strcmp((*(const qd_tensor *const *)a)->name, (*(const qd_tensor *const *)b)->name);
}

qd_status qd_names_index(const qd_model *model, qd_names *names) {
    *names = (qd_names){0};
    QD_NEED(names->sorted = calloc(model->tensors.count + 1, sizeof *names->sorted));
    names->count = model->tensors.count;
    for (size_t i = 0; i < names->count; i++) names->sorted[i] = &model->tensors.items[i];
    qsort(names->sorted, names->count, sizeof *names->sorted, compare_tensors);
    for (size_t i = 1; i < names->count; i++)
        if (compare_tensors(&names->sorted[i - 1], &names->sorted[i]) == 0)
            return qd_fail("the tensor name '%s' appears twice; give each tensor its own",
                           names->sorted[i]->name);
    return QD_OK;
}

const qd_tensor *qd_names_find(const qd_names *names, const char *name) {
    if (names->count == 0) return NULL;
    const qd_tensor *key = &(qd_tensor){.name = name};
    const qd_tensor **found = bsearch(&key, names->sorted, names->count, sizeof key, compare_tensors);
    return found ? *found : NULL;
}

void qd_names_free(qd_names *names) {
    free(names->sorted);
    *names = (qd_names){0};
}

qd_status qd_names_check_unique(const qd_model *model) {
    qd_names names;
    qd_status status = qd_names_index(model, &names);
    qd_names_free(&names);
    return status;
}

const char *qd_shown_name(const char *name) {
    return *name ? name : "''";
}

void qd_mention_add(qd_mention *mention, const char *name) {
    mention->count++;
    if (mention->n_shown == MAX_MENTIONED) return;
    size_t length = strlen(mention->text);
    snprintf(mention->text + length, sizeof mention->text - length, "%s%.160s", mention->n_shown ? ", " : "",
             qd_shown_name(name));
    mention->n_shown++;
}

qd_status qd_mention_note(const qd_mention *mention, qd_model *model, const char *lead) {
    if (mention->count == 0) return QD_OK;
    if (mention->count == mention->n_shown) return qd_model_note(model, "%s: %s", lead, mention->text);
    return qd_model_note(model, "%s: %s and %zu more", lead, mention->text,
                         mention->count - mention->n_shown);
}
