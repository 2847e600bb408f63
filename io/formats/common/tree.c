#include "tree.h"

#include "arithmetic.h"
#include "file.h"
#include "file_roles.h"
#include "side_files.h"
#include "stop.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 16, MAX_FILES = 10 * 1000 * 1000 };

/* A later member of a tar sorts after an earlier one of the same name. */
static int compare_members(const void *a, const void *b) {
    const qd_tree_member *left = a, *right = b;
    int order = strcmp(left->name, right->name);
    uint64_t left_at = left->range.offset_bytes, right_at = right->range.offset_bytes;
    return order ? order : (left_at > right_at) - (left_at < right_at);
}

static void sort_members(qd_tree *tree) {
    qd_tree_member *members = tree->members.items;
    size_t count = tree->members.count, n_kept = 0;
    if (count) qsort(members, count, sizeof *members, compare_members);
    for (size_t i = 0; i < count; i++)
        if (i + 1 == count || strcmp(members[i].name, members[i + 1].name) != 0)
            members[n_kept++] = members[i];
    tree->members.count = n_kept;
}

static qd_status list_folder(qd_tree *tree, const char *prefix, size_t depth);

static qd_status add_entry(qd_tree *tree, DIR *folder, const struct dirent *entry, const char *prefix,
                           size_t depth) {
    QD_TRY(qd_check_stop());
    const char *base = entry->d_name;
    bool is_folder = entry->d_type == DT_DIR, is_file = entry->d_type == DT_REG;
    struct stat info;
    if (entry->d_type == DT_UNKNOWN &&
        qd_is_found(fstatat(dirfd(folder), base, &info, AT_SYMLINK_NOFOLLOW), tree->label))
        is_folder = S_ISDIR(info.st_mode);
    if (!is_folder && !is_file)
        is_file = qd_is_found(fstatat(dirfd(folder), base, &info, 0), tree->label) && S_ISREG(info.st_mode);
    if (is_folder ? base[0] == '.' || qd_ends_with(base, ".qdist-partial") : !is_file) return QD_OK;
    const char *name = qd_arena_format(&tree->model->arena, "%s%s%s", prefix, base, is_folder ? "/" : "");
    QD_NEED(name);
    if (is_folder) return list_folder(tree, name, depth + 1);
    if (entry->d_type != DT_REG) {
        const char *path = qd_arena_format(&tree->model->arena, "%s/%s", tree->label, name);
        QD_NEED(path);
        if (qd_is_link_to_secret(path)) return QD_OK;
    }
    if (tree->members.count == MAX_FILES)
        return qd_fail("%s: it passes the limit of %d files; move the others away", tree->label, MAX_FILES);
    QD_APPEND(tree->members, (qd_tree_member){.name = name});
    return QD_OK;
}

static qd_status list_folder(qd_tree *tree, const char *prefix, size_t depth) {
    const char *path = qd_arena_format(&tree->model->arena, "%s/%s", tree->label, prefix);
    QD_NEED(path);
    if (depth > MAX_DEPTH)
        return qd_fail("%s: folders pass the limit of %d deep; move it away", path, MAX_DEPTH);
    DIR *folder = opendir(path);
    if (!folder) return qd_fail_errno("%s: cannot list it", path);
    qd_status status = QD_OK;
    for (const struct dirent *entry; status == QD_OK && (entry = qd_next_entry(folder, path));)
        status = add_entry(tree, folder, entry, prefix, depth);
    closedir(folder);
    return status;
}

qd_status qd_tree_open_folder(qd_model *model, qd_reader *reader, const char *path, qd_tree *tree) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    *tree = (qd_tree){.model = model,
                      .reader = reader,
                      .label = qd_arena_copy(&model->arena, path, length),
                      .is_folder = true};
    QD_NEED(tree->label);
    QD_TRY(list_folder(tree, "", 0));
    sort_members(tree);
    return QD_OK;
}

static qd_status add_tar_members(qd_tree *tree, qd_range range, const qd_members *listed) {
    for (size_t i = 0; i < listed->count; i++) {
        const qd_member *member = &listed->items[i];
        const char *name = member->name;
        while (qd_starts_with(name, "./")) name += 2;
        if (!qd_is_inner_path(name))
            return qd_fail("the path '%s' leaves the archive; do not trust this file", member->name);
        if (!qd_within(member->offset_bytes, member->size_bytes, range.size_bytes))
            return qd_fail("truncated inside its member '%s'; copy or download it again", name);
        QD_APPEND(tree->members,
                  (qd_tree_member){.name = name,
                                   .range = qd_subrange(range, member->offset_bytes, member->size_bytes)});
    }
    sort_members(tree);
    return QD_OK;
}

qd_status qd_tree_open_listed(qd_model *model, qd_reader *reader, qd_range range, const qd_members *members,
                              qd_tree *tree) {
    *tree = (qd_tree){.model = model, .reader = reader, .label = range.store->label};
    QD_TRY_IN(add_tar_members(tree, range, members), "%s", tree->label);
    return QD_OK;
}

qd_status qd_tree_open_tar(qd_model *model, qd_reader *reader, qd_range range, qd_tree *tree) {
    const char *label = range.store->label;
    qd_members listed = {0};
    qd_status status = qd_tar_list(reader, range, &model->arena, &listed);
    if (status == QD_FAILED && !qd_starts_with(qd_message(), label)) qd_prefix_message("%s", label);
    if (status == QD_OK) status = qd_tree_open_listed(model, reader, range, &listed, tree);
    free(listed.items);
    return status;
}

void qd_tree_close(qd_tree *tree) {
    free(tree->members.items);
    *tree = (qd_tree){0};
}

/* The first member that is not before `prefix` + `name`; or, if `name` is NULL, that is after all those that
 * start with `prefix`. */
static qd_tree_member *first_from(const qd_tree *tree, const char *prefix, const char *name) {
    size_t low = 0, high = tree->members.count, length = strlen(prefix);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const char *other = tree->members.items[middle].name;
        int order = strncmp(other, prefix, length);
        if (order == 0) order = name ? strcmp(other + length, name) : -1;
        if (order < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low ? tree->members.items + low : tree->members.items;
}

qd_tree_member *qd_tree_find(const qd_tree *tree, const char *prefix, const char *name) {
    if (tree->members.count == 0) return NULL;
    qd_tree_member *member = first_from(tree, prefix, name);
    bool is_found = member < tree->members.items + tree->members.count &&
                    qd_starts_with(member->name, prefix) && strcmp(member->name + strlen(prefix), name) == 0;
    return is_found ? member : NULL;
}

qd_tree_span qd_tree_under(const qd_tree *tree, const char *prefix) {
    return (qd_tree_span){.first = first_from(tree, prefix, ""), .end = first_from(tree, prefix, NULL)};
}

qd_status qd_tree_use(qd_tree *tree, qd_tree_member *member) {
    member->is_used = true;
    if (member->range.store) return QD_OK;
    const char *path = qd_arena_format(&tree->model->arena, "%s/%s", tree->label, member->name);
    QD_NEED(path);
    return qd_add_file_range(tree->model, path, &member->range);
}

qd_status qd_tree_load(qd_tree *tree, qd_tree_member *member, uint64_t limit_bytes, qd_text *content) {
    QD_TRY(qd_tree_use(tree, member));
    if (member->range.size_bytes > limit_bytes)
        return qd_fail("%s/%s: it passes the limit of %s for such a file; the checkpoint is probably damaged",
                       tree->label, member->name, qd_size_figure(limit_bytes).text);
    qd_text_append(content, "", 0);
    return qd_range_load(tree->reader, member->range, content);
}

qd_status qd_tree_keep(qd_tree *tree, qd_tree_member *member, const char *name) {
    QD_TRY(qd_tree_use(tree, member));
    qd_range range = member->range;
    qd_side_file file = {.name = name,
                         .size_bytes = range.size_bytes,
                         .store = range.store,
                         .offset_bytes = range.offset_bytes};
    QD_TRY_IN(qd_model_add_file(tree->model, file), "%s", tree->label);
    return QD_OK;
}

qd_status qd_tree_keep_unused(qd_tree *tree) {
    /* A used file is one of the model's stores, which is what that walk passes over. */
    if (tree->is_folder) return qd_add_folder_side_files(tree->model, tree->label);
    for (size_t i = 0; i < tree->members.count; i++) {
        qd_tree_member *member = &tree->members.items[i];
        if (member->is_used) continue;
        if (qd_starts_with(member->name, QD_FORM_PREFIX))
            return qd_fail("%s: its member '%s' has a name that qdist reserves; pack it again without that",
                           tree->label, member->name);
        QD_TRY(qd_tree_keep(tree, member, member->name));
    }
    return QD_OK;
}

/* The room for a pax header's records, apart from the name. */
enum { PAGE_BYTES = 4096, RECORD_BYTES = 128 };

typedef struct tar_entry {
    const char *name;                    /* as the tar has it */
    uint64_t offset_bytes, header_bytes; /* of its header */
    bool is_placed;                      /* its header is padded, and others write its data */
    qd_side_file content;
    struct tar_entry *next;
} tar_entry;

struct qd_tree_writer {
    qd_arena *arena;
    qd_output *output;
    qd_output_file *tar, *open_file; /* one or the other */
    tar_entry *first, *last;
    uint64_t size_bytes;
};

static void add_header(qd_text *out, const tar_entry *entry) {
    qd_tar_add_header(out, entry->name, entry->content.size_bytes,
                      entry->is_placed ? entry->header_bytes : 0);
}

static void advance(qd_tree_writer *writer) {
    const tar_entry *last = writer->last;
    writer->size_bytes =
        last->offset_bytes + last->header_bytes + qd_round_up(last->content.size_bytes, QD_TAR_BLOCK_BYTES);
}

/* `content` is NULL for a member that is placed. */
static qd_status append_entry(qd_tree_writer *writer, const char *name, const qd_side_file *content) {
    tar_entry *entry;
    QD_NEED(name);
    QD_NEW(writer->arena, entry, 1);
    *entry = (tar_entry){.name = name, .offset_bytes = writer->size_bytes, .is_placed = !content};
    if (content) {
        entry->content = *content;
        qd_text header = {0};
        add_header(&header, entry);
        entry->header_bytes = header.length;
        qd_status status = qd_text_status(&header);
        qd_text_free(&header);
        QD_TRY(status);
    } else {
        uint64_t least_bytes = 2 * QD_TAR_BLOCK_BYTES + RECORD_BYTES + strlen(name);
        entry->header_bytes =
            qd_round_up(entry->offset_bytes + least_bytes, PAGE_BYTES) - entry->offset_bytes;
    }
    *(writer->last ? &writer->last->next : &writer->first) = entry;
    writer->last = entry;
    advance(writer);
    return QD_OK;
}

/* A folder that is entered a second time gets a second entry, which readers accept. */
static qd_status add_to_tar(qd_tree_writer *writer, const char *name, const qd_side_file *content) {
    if (!qd_is_inner_path(name) || qd_may_escape(name))
        return qd_fail("%s: the path '%s' would leave the archive; do not trust the input",
                       writer->tar->store.label, name);
    const char *full = qd_arena_format(writer->arena, "./%s", name);
    QD_NEED(full);
    const char *previous = writer->last ? writer->last->name : "";
    for (const char *slash = strchr(full, '/'); slash; slash = strchr(slash + 1, '/')) {
        size_t length = (size_t)(slash + 1 - full);
        if (strncmp(previous, full, length) != 0)
            QD_TRY(append_entry(writer, qd_arena_copy(writer->arena, full, length), &(qd_side_file){0}));
    }
    return append_entry(writer, full, content);
}

qd_status qd_tree_writer_start(qd_sink *sink, bool is_tar, qd_tree_writer **writer) {
    QD_NEW(&sink->model->arena, *writer, 1);
    **writer = (qd_tree_writer){&sink->model->arena, sink->output};
    return is_tar ? qd_output_create(sink->output, NULL, QD_STORE_FILE, &(*writer)->tar) : QD_OK;
}

qd_status qd_tree_begin_member(qd_tree_writer *writer, const char *name, qd_place *place) {
    if (writer->tar) {
        QD_TRY(add_to_tar(writer, name, NULL));
        *place = (qd_place){.file = writer->tar, .offset_bytes = writer->size_bytes};
    } else {
        QD_TRY(qd_output_create(writer->output, name, QD_STORE_FILE, &writer->open_file));
        *place = (qd_place){.file = writer->open_file, .offset_bytes = 0};
    }
    return QD_OK;
}

qd_status qd_tree_end_member(qd_tree_writer *writer, uint64_t size_bytes) {
    if (!writer->tar) return qd_output_seal(writer->open_file, size_bytes);
    writer->last->content.size_bytes = size_bytes;
    advance(writer);
    return QD_OK;
}

qd_status qd_tree_add_file(qd_tree_writer *writer, const char *name, const qd_side_file *content) {
    return writer->tar ? add_to_tar(writer, name, content) : qd_output_copy(writer->output, name, content);
}

qd_status qd_tree_add_bytes(qd_tree_writer *writer, const char *name, const void *bytes, size_t n_bytes) {
    if (n_bytes == 0) bytes = "";
    if (writer->tar) QD_NEED(bytes = qd_arena_copy(writer->arena, bytes, n_bytes));
    return qd_tree_add_file(writer, name, &(qd_side_file){.size_bytes = n_bytes, .bytes = bytes});
}

qd_status qd_tree_writer_end(qd_tree_writer *writer) {
    return writer->tar ? qd_output_seal(writer->tar, writer->size_bytes + QD_TAR_END_BYTES) : QD_OK;
}

qd_status qd_tree_write_at(qd_place place, qd_status (*write)(const void *context, int fd),
                           const void *context) {
    QD_TRY(qd_output_reopen(place.file));
    QD_TRY(write(context, place.file->fd));
    return qd_output_seal(place.file, place.file->store.size_bytes);
}

static qd_status write_and_advance(void *context, const void *bytes, size_t n_bytes) {
    qd_place *place = context;
    place->offset_bytes += n_bytes;
    return qd_output_write(place->file, bytes, n_bytes, place->offset_bytes - n_bytes);
}

/* The file is zeros already, which serves as the padding and the end. */
static qd_status write_entries(const void *context, int fd) {
    (void)fd;
    const qd_tree_writer *writer = context;
    qd_text header = {0};
    qd_status status = QD_OK;
    size_t n_written = 0;
    for (const tar_entry *entry = writer->first; entry && status == QD_OK; entry = entry->next) {
        qd_place place = {.file = writer->tar, .offset_bytes = entry->offset_bytes};
        header.length = 0;
        add_header(&header, entry);
        status = qd_text_status(&header);
        if (status == QD_OK) status = qd_check_stop_while_writing(++n_written);
        if (status == QD_OK) status = write_and_advance(&place, header.data, header.length);
        if (status == QD_OK && !entry->is_placed && entry->content.size_bytes > 0)
            status = qd_side_file_stream(&entry->content, write_and_advance, &place);
    }
    qd_text_free(&header);
    return status;
}

qd_status qd_tree_writer_finish(const qd_tree_writer *writer) {
    return writer->tar
               ? qd_tree_write_at((qd_place){.file = writer->tar, .offset_bytes = 0}, write_entries, writer)
               : QD_OK;
}
