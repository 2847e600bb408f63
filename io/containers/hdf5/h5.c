#include "h5.h"

#include "arithmetic.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    bool has_failed;
    int error;
    char cause[256];
} first_failure;

static herr_t keep_innermost(unsigned depth, const H5E_error2_t *entry, void *unused) {
    (void)unused;
    if (depth == 0)
        snprintf(first_failure.cause, sizeof first_failure.cause, "%s", entry->desc ? entry->desc : "");
    return 0;
}

static herr_t record_failure(hid_t stack, void *unused) {
    int error = errno;
    if (first_failure.has_failed) return 0;
    first_failure.has_failed = true;
    first_failure.error = error;
    return H5Ewalk2(stack, H5E_WALK_UPWARD, keep_innermost, unused);
}

static hid_t refuse_to_follow(const char *name, hid_t group, const void *value, size_t n_bytes, hid_t access,
                              hid_t transfer) {
    (void)group, (void)value, (void)n_bytes, (void)access, (void)transfer;
    snprintf(first_failure.cause, sizeof first_failure.cause, "%s", name);
    first_failure.error = EXDEV;
    first_failure.has_failed = true;
    return -1;
}

static ssize_t copy_link_value(const char *name, const void *value, size_t n_bytes, void *into,
                               size_t capacity) {
    (void)name;
    if (into && n_bytes) memcpy(into, value, qd_min(n_bytes, capacity));
    return (ssize_t)n_bytes;
}

/* In place of HDF5's own, so that such links can be copied, but lead nowhere. */
static const H5L_class_t external_links = {.version = H5L_LINK_CLASS_T_VERS,
                                           .id = H5L_TYPE_EXTERNAL,
                                           .trav_func = refuse_to_follow,
                                           .query_func = copy_link_value};

void qd_h5_start(void) {
    /* HDF5's own clean-up crashes on a file whose close has failed. Starting before MPI keeps it from hooking
     * that clean-up into MPI_Finalize. */
    H5dont_atexit();
    H5open();
    /* A file that names a filter has HDF5 load every library in its plug-in folder, which only the user may
     * ask for. Other plug-ins stay off: after a failed open, HDF5 1.14 would search them, and lose errno. */
    const char *plugins = getenv("HDF5_PLUGIN_PATH");
    H5PLset_loading_state(plugins && *plugins ? H5PL_FILTER_PLUGIN : 0);
    H5Lregister(&external_links);
    qd_h5_start_thread();
}

void qd_h5_start_thread(void) {
    H5Eset_auto2(H5E_DEFAULT, record_failure, NULL);
}

qd_status qd_h5_status(void) {
    if (!first_failure.has_failed) return QD_OK;
    first_failure.has_failed = false;
    /* MPI-IO's wording hides the cause, but errno usually still has it. */
    errno = first_failure.error;
    if (errno == EXDEV)
        return qd_fail(
            "'%s' is a link to another file, which qdist does not follow; choose a name outside it",
            first_failure.cause);
    if (errno == ENOMEM) return qd_fail_memory();
    if (errno == EIO || errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == ESTALE)
        return qd_fail_errno("HDF5");
    if (strstr(first_failure.cause, "version number"))
        return qd_fail("HDF5 reports \"%s\"; unless it is damaged, it is newer than this HDF5 " H5_VERSION
                       ", so save it without libver='latest'",
                       first_failure.cause);
    return qd_fail("HDF5 reports \"%s\"; check that the file is whole and its storage is sound",
                   first_failure.cause);
}

static qd_status check_creation(hid_t creation) {
    if (H5Pget_layout(creation) == H5D_VIRTUAL || H5Pget_external_count(creation) > 0)
        return qd_fail(
            "its data is in other files, which qdist does not follow; gather it with `h5repack -l CONTI`");
    for (int i = 0; i < H5Pget_nfilters(creation); i++) {
        char name[64] = "";
        H5Z_filter_t filter =
            H5Pget_filter2(creation, (unsigned)i, NULL, NULL, NULL, sizeof name, name, NULL);
        if (H5Zfilter_avail(filter) <= 0)
            return qd_fail(
                "this HDF5 lacks its filter %d (%s); set HDF5_PLUGIN_PATH, or save it with gzip or "
                "without compression",
                filter, name);
    }
    return QD_OK;
}

qd_status qd_h5_check_storage(hid_t dataset) {
    qd_h5_scope scope = {0};
    return qd_h5_leave(&scope, check_creation(qd_h5_keep(&scope, H5Dget_create_plist(dataset))));
}

hid_t qd_h5_keep(qd_h5_scope *scope, hid_t id) {
    assert(scope->count < QD_COUNT(scope->ids));
    if (id >= 0) scope->ids[scope->count++] = id;
    return id;
}

qd_status qd_h5_leave(qd_h5_scope *scope, qd_status status) {
    while (scope->count > 0) H5Idec_ref(scope->ids[--scope->count]);
    if (status == QD_OK) return qd_h5_status();
    first_failure.has_failed = false;
    return status;
}

hid_t qd_h5_timeless(qd_h5_scope *scope, hid_t list_class) {
    hid_t list = qd_h5_keep(scope, H5Pcreate(list_class));
    H5Pset_obj_track_times(list, false);
    return list;
}

hid_t qd_h5_access_list(qd_h5_scope *scope) {
    hid_t list = qd_h5_keep(scope, H5Pcreate(H5P_FILE_ACCESS));
    H5Pset_file_locking(list, false, true);
    /* A cached object takes some ten times the bytes that it is counted as. */
    H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
    H5Pget_mdc_config(list, &cache);
    cache.set_initial_size = true;
    cache.initial_size = cache.min_size = cache.max_size = 2 * QD_MIB;
    H5Pset_mdc_config(list, &cache);
    return list;
}

qd_fd_path qd_path_of_fd(int fd) {
    qd_fd_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

/* HDF5 gathers small things in blocks, and the last of those stays partly empty. */
static uint64_t block_bytes(uint64_t total_bytes) {
    enum { N_BLOCKS = 8, USUAL_BYTES = 2048 };
    return qd_max(total_bytes / N_BLOCKS, USUAL_BYTES);
}

static hid_t writing_access_list(qd_h5_scope *scope, uint64_t least_aligned_bytes, uint64_t alignment_bytes,
                                 qd_h5_contents contents) {
    enum { OBJECT_BYTES = 400 };
    hid_t access = qd_h5_access_list(scope);
    H5Pset_meta_block_size(access, block_bytes(contents.n_objects * OBJECT_BYTES));
    H5Pset_small_data_block_size(access, qd_min(block_bytes(contents.small_data_bytes), QD_H5_ALIGNED_BYTES));
    /* The default driver resolves the path, which fails for a scratch file. */
    H5Pset_fapl_stdio(access);
    /* The 1.8 layout has small groups and large attributes, and every HDF5 since 2008 reads it. */
    H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_LATEST);
    H5Pset_alignment(access, least_aligned_bytes, alignment_bytes);
    return access;
}

hid_t qd_h5_create_on(qd_h5_scope *scope, int fd, uint64_t user_block_bytes, qd_h5_contents contents) {
    hid_t creation = qd_h5_timeless(scope, H5P_FILE_CREATE),
          access = writing_access_list(scope, QD_H5_ALIGNED_BYTES, 4096, contents);
    H5Pset_userblock(creation, user_block_bytes);
    return qd_h5_keep(scope, H5Fcreate(qd_path_of_fd(fd).text, H5F_ACC_TRUNC, creation, access));
}

hid_t qd_h5_extend_on(qd_h5_scope *scope, int fd, uint64_t alignment_bytes, qd_h5_contents contents) {
    hid_t access = writing_access_list(scope, alignment_bytes, alignment_bytes, contents);
    return qd_h5_keep(scope, H5Fopen(qd_path_of_fd(fd).text, H5F_ACC_RDWR, access));
}

qd_status qd_h5_claim_tail(int fd, uint64_t n_bytes) {
    qd_h5_scope scope = {0};
    errno = 0;
    /* Only the default driver can do this. */
    hid_t file = qd_h5_keep(&scope, H5Fopen(qd_path_of_fd(fd).text, H5F_ACC_RDWR, qd_h5_access_list(&scope)));
    H5Fincrement_filesize(file, n_bytes);
    return qd_h5_leave(&scope, QD_OK);
}

static void write_attribute(hid_t object, const char *name, hid_t type, hid_t space, const void *value) {
    hid_t attribute = H5Acreate2(object, name, type, space, H5P_DEFAULT, H5P_DEFAULT);
    if (value) H5Awrite(attribute, type, value);
    H5Aclose(attribute);
    H5Sclose(space);
}

/* Of variable length, which h5py gives as str and not as bytes. */
void qd_h5_write_string(hid_t object, const char *name, const char *value) {
    hid_t type = H5Tcopy(H5T_C_S1);
    H5Tset_size(type, H5T_VARIABLE);
    H5Tset_cset(type, H5T_CSET_UTF8);
    write_attribute(object, name, type, H5Screate(H5S_SCALAR), &value);
    H5Tclose(type);
}

void qd_h5_write_counts(hid_t object, const char *name, const uint64_t *counts, size_t n_counts) {
    hid_t space = H5Screate_simple(1, &(hsize_t){n_counts}, NULL);
    write_attribute(object, name, H5T_STD_I64LE, space, n_counts ? counts : NULL);
}

typedef struct {
    hid_t id, type;
    hssize_t n_values;
} open_attribute;

static open_attribute find_attribute(hid_t object, const char *name, H5T_class_t type_class) {
    open_attribute found = {.id = -1, .type = -1, .n_values = -1};
    if (H5Aexists(object, name) <= 0) return found;
    found.id = H5Aopen(object, name, H5P_DEFAULT);
    found.type = H5Aget_type(found.id);
    hid_t space = H5Aget_space(found.id);
    if (H5Tget_class(found.type) == type_class) found.n_values = H5Sget_simple_extent_npoints(space);
    H5Sclose(space);
    return found;
}

static void close_attribute(open_attribute attribute) {
    if (attribute.type >= 0) H5Tclose(attribute.type);
    if (attribute.id >= 0) H5Aclose(attribute.id);
}

void qd_h5_read_string(hid_t object, const char *name, char *value, size_t capacity) {
    memset(value, 0, capacity);
    open_attribute attribute = find_attribute(object, name, H5T_STRING);
    if (attribute.n_values == 1 && H5Tis_variable_str(attribute.type) > 0) {
        char *text = NULL;
        H5Aread(attribute.id, attribute.type, &text);
        if (text && strlen(text) < capacity) snprintf(value, capacity, "%s", text);
        H5free_memory(text);
    } else if (attribute.n_values == 1 && H5Tget_size(attribute.type) < capacity) {
        H5Aread(attribute.id, attribute.type, value);
    }
    close_attribute(attribute);
}

int qd_h5_read_counts(hid_t object, const char *name, uint64_t *counts, size_t capacity) {
    open_attribute attribute = find_attribute(object, name, H5T_INTEGER);
    bool is_read = attribute.n_values >= 0 && (size_t)attribute.n_values <= capacity &&
                   H5Aread(attribute.id, H5T_STD_U64LE, counts) >= 0;
    close_attribute(attribute);
    return is_read ? (int)attribute.n_values : -1;
}
