/* Which entry of an imatrix belongs to a tensor, in whichever dialect the model has. */
#ifndef QD_IMATRIX_PLACES_H
#define QD_IMATRIX_PLACES_H

#include "architecture.h"
#include "dictionary.h"
#include "recipe.h"

/* Starts as zeros. */
typedef struct {
    const qd_model *model;
    const qd_dictionary *entries; /* by name */
    qd_llm llm;
    const qd_settings *layers; /* and then the whole model's; NULL without a family */
    qd_model renamed;          /* the tensors under the names that --rename will give them, or none */
} qd_imatrix_map;

typedef struct {
    const char *name; /* in GGUF, whether or not there is such an entry; it may lie in `room` */
    qd_spelling room;
    qd_identity identity;
    bool has_entry;
    uint64_t entry;
    bool is_inputs_first; /* or may be, so that the entry is not for its columns */
    /* Unless it is NULL, this tells which of the tensor's columns the entry's i-th value is for. */
    qd_order *columns;
    const qd_settings *settings; /* for that */
} qd_imatrix_place;

/* The caller frees the map, after a failure too. */
qd_status qd_imatrix_map_open(qd_imatrix_map *map, const qd_model *model, const qd_recipe *recipe,
                              const qd_dictionary *entries);
void qd_imatrix_map_free(qd_imatrix_map *map);

void qd_find_imatrix_place(const qd_imatrix_map *map, size_t tensor_index, qd_imatrix_place *place);

#endif
