/* How a checkpoint's codes were chosen. Codes do not show it, so files record it, copies pass it on, and
 * `verify` takes its margins from it. */
#ifndef QD_METHOD_H
#define QD_METHOD_H

#include "model.h"

/* Each bit is a freedom that the encoder may have taken, so the method of a mix is the union. */
typedef enum {
    QD_ROUNDED = 0, /* each value by itself, under scales that follow from the values alone */
    QD_GUIDED = 1,  /* an imatrix weighed the scales, which may then clip */
    QD_FOREIGN = 2, /* nothing is recorded, and another tool may have changed the order of values */
    QD_POSSIBLY_GUIDED = QD_GUIDED | QD_FOREIGN,
    QD_COMPENSATED = QD_POSSIBLY_GUIDED | 4, /* qdist passed errors from column to column */
} qd_method;

/* The member of an archive's recipe. */
#define QD_METHOD_KEY "quantization"

/* NULL for QD_FOREIGN, which files do not record. */
const char *qd_method_name(qd_method method);

/* What the text of a JSON object, or NULL, has under this key. */
qd_method qd_find_method(const char *json, const char *key);

/* A model keeps it in `recipe_json`, as an archive does. The second is for any other model. */
qd_method qd_method_of(const qd_model *model);
void qd_set_method(qd_model *model, qd_method method);

#endif
