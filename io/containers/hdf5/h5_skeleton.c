#include "h5_skeleton.h"

#include "arithmetic.h"
#include "h5_child.h"
#include "h5_types.h"

#include <stdlib.h>
#include <string.h>

#define PLACEHOLDER_MARK "qdist_placeholder"

typedef struct {
    qd_h5_copier *copier;
    hid_t to;
    const char *skipped;
    qd_status status;
} attribute_walk;

static qd_status copy_attribute(qd_h5_copier *copier, hid_t from, hid_t to, const char *name) {
    qd_h5_scope scope = {0};
    hid_t attribute = qd_h5_keep(&scope, H5Aopen(from, name, H5P_DEFAULT));
    hid_t stored_type = qd_h5_keep(&scope, H5Aget_type(attribute));
    hid_t type = qd_h5_keep(&scope, H5Tcopy(stored_type)),
          space = qd_h5_keep(&scope, H5Aget_space(attribute));
    if (H5Tdetect_class(type, H5T_REFERENCE) > 0) {
        copier->n_references++;
        return qd_h5_leave(&scope, QD_OK);
    }
    hssize_t n_values = H5Sget_simple_extent_npoints(space);
    void *values = calloc(n_values > 0 ? (size_t)n_values : 1, qd_max(H5Tget_size(type), 1));
    if (!values) return qd_h5_leave(&scope, qd_fail_memory());
    hid_t copy = qd_h5_keep(&scope, H5Acreate2(to, name, type, space, H5P_DEFAULT, H5P_DEFAULT));
    if (n_values > 0 && H5Aread(attribute, type, values) >= 0) {
        H5Awrite(copy, type, values);
        H5Dvlen_reclaim(type, space, H5P_DEFAULT, values);
    }
    free(values);
    copier->n_extras++;
    return qd_h5_leave(&scope, QD_OK);
}

static herr_t visit_attribute(hid_t from, const char *name, const H5A_info_t *info, void *context) {
    (void)info;
    attribute_walk *walk = context;
    bool is_ours = strcmp(name, PLACEHOLDER_MARK) == 0 || strcmp(name, QD_H5_ESCAPES) == 0;
    if (is_ours || (walk->skipped && strcmp(name, walk->skipped) == 0) || H5Aexists(walk->to, name) > 0)
        return 0;
    walk->status = copy_attribute(walk->copier, from, walk->to, name);
    return walk->status != QD_OK;
}

qd_status qd_h5_copy_attributes(qd_h5_copier *copier, hid_t from, hid_t to, const char *skipped) {
    attribute_walk walk = {.copier = copier, .to = to, .skipped = skipped, .status = QD_OK};
    H5Aiterate2(from, H5_INDEX_NAME, H5_ITER_INC, NULL, visit_attribute, &walk);
    return qd_h5_leave(&(qd_h5_scope){0}, walk.status);
}

static qd_status copy_object(qd_h5_copier *copier, const char *path) {
    qd_h5_scope scope = {0};
    hid_t object = qd_h5_keep(&scope, H5Oopen(copier->from, path, H5P_DEFAULT));
    if (H5Iget_type(object) != H5I_GROUP) {
        copier->n_extras++;
        qd_status status = H5Iget_type(object) == H5I_DATASET ? qd_h5_check_storage(object) : QD_OK;
        if (status == QD_OK) H5Ocopy(copier->from, path, copier->to, path, H5P_DEFAULT, H5P_DEFAULT);
        return qd_h5_leave(&scope, status);
    }
    H5G_info_t info = {0};
    H5Gget_info(object, &info);
    copier->n_extras += info.nlinks == 0;
    hid_t creation = qd_h5_timeless(&scope, H5P_GROUP_CREATE);
    hid_t group = qd_h5_keep(&scope, H5Gcreate2(copier->to, path, H5P_DEFAULT, creation, H5P_DEFAULT));
    return qd_h5_leave(&scope, qd_h5_copy_attributes(copier, object, group, NULL));
}

qd_status qd_h5_copy_link(qd_h5_copier *copier, const char *path, const H5L_info_t *link) {
    if (link->type == H5L_TYPE_HARD) return copy_object(copier, path);
    char *value = calloc(link->u.val_size + 1, 1);
    QD_NEED(value);
    H5Lget_val(copier->from, path, value, link->u.val_size, H5P_DEFAULT);
    if (link->type == H5L_TYPE_SOFT)
        H5Lcreate_soft(value, copier->to, path, H5P_DEFAULT, H5P_DEFAULT);
    else
        H5Lcreate_ud(copier->to, path, link->type, value, link->u.val_size, H5P_DEFAULT, H5P_DEFAULT);
    free(value);
    copier->n_extras++;
    return qd_h5_status();
}

static herr_t stop_at_first(hid_t object, const char *name, const H5A_info_t *info, void *context) {
    (void)object, (void)name, (void)info, (void)context;
    return 1;
}

qd_status qd_h5_add_placeholder(qd_h5_copier *copier, const char *path, hid_t dataset) {
    if (H5Aiterate2(dataset, H5_INDEX_NAME, H5_ITER_NATIVE, NULL, stop_at_first, NULL) <= 0)
        return qd_h5_status();
    qd_h5_scope scope = {0};
    hid_t stored_type = qd_h5_keep(&scope, H5Dget_type(dataset)),
          type = qd_h5_keep(&scope, H5Tcopy(stored_type));
    hid_t space = qd_h5_keep(&scope, H5Screate(H5S_NULL)),
          creation = qd_h5_timeless(&scope, H5P_DATASET_CREATE);
    hid_t placeholder =
        qd_h5_keep(&scope, H5Dcreate2(copier->to, path, type, space, H5P_DEFAULT, creation, H5P_DEFAULT));
    qd_h5_write_counts(placeholder, PLACEHOLDER_MARK, NULL, 0);
    return qd_h5_leave(&scope, qd_h5_copy_attributes(copier, dataset, placeholder, NULL));
}

hid_t qd_h5_open_placeholder(hid_t skeleton, const char *path) {
    htri_t is_marked = 0;
    H5E_BEGIN_TRY {
        H5L_info_t link;
        if (H5Lget_info(skeleton, path, &link, H5P_DEFAULT) >= 0 && link.type == H5L_TYPE_HARD)
            is_marked = H5Aexists_by_name(skeleton, path, PLACEHOLDER_MARK, H5P_DEFAULT);
    }
    H5E_END_TRY;
    return is_marked > 0 ? H5Dopen2(skeleton, path, H5P_DEFAULT) : -1;
}

typedef struct {
    qd_h5_copier *copier;
    qd_status status;
} skeleton_walk;

static herr_t visit_link(hid_t root, const char *path, const H5L_info_t *link, void *context) {
    skeleton_walk *walk = context;
    qd_h5_child_step();
    hid_t placeholder = qd_h5_open_placeholder(root, path);
    if (placeholder >= 0) return H5Dclose(placeholder);
    walk->status = qd_h5_copy_link(walk->copier, path, link);
    return walk->status != QD_OK;
}

qd_status qd_h5_copy_skeleton(qd_h5_copier *copier) {
    skeleton_walk walk = {.copier = copier,
                          .status = qd_h5_copy_attributes(copier, copier->from, copier->to, NULL)};
    if (walk.status == QD_OK) H5Lvisit(copier->from, H5_INDEX_NAME, H5_ITER_INC, visit_link, &walk);
    return qd_h5_leave(&(qd_h5_scope){0}, walk.status);
}
