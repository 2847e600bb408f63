/* The sizes that a state dict lacks: as the option --fbtt, and as a file of the constructors' arguments.
 *
 *   {"modules": {NAME: {"tensor": TABLE, "arguments": {"num_embeddings": 200, "tt_q_shapes": [2,3,4], ...}}}}
 */
#include "fbtt.h"

#include "arithmetic.h"
#include "json_text.h"
#include "options.h"
#include "reader.h"

#include <inttypes.h>
#include <string.h>

#define MAX_FILE_BYTES (16 * QD_MIB)
#define EXAMPLE "--fbtt 'emb=rows=10000000:q=4x4x4'"

static bool counts_agree(size_t n_q, size_t n_p, size_t n_ranks) {
    return n_q >= QD_TT_MIN_CORES && (n_p == 0 || n_p == n_q) && (n_ranks == 0 || n_ranks + 1 == n_q);
}

static qd_status parse_sizes(const char *text, qd_fbtt_sizes *sizes) {
    static const qd_scheme form = {"--fbtt", " '[GLOB=]rows=N:q=AxBxC[:rank=RxR]', or a .json file"};
    qd_tt_shape *shape = &sizes->shape;
    qd_options options;
    size_t n_p = 0, n_ranks = 0;
    QD_TRY(qd_options_split(&options, &form, text));
    QD_TRY(qd_option_number(&options, "rows", 1, QD_TT_MAX_ROWS, &sizes->n_rows));
    QD_TRY(qd_option_list(&options, "p", QD_TT_MAX_ROWS, QD_TT_MAX_CORES, shape->p, &n_p));
    QD_TRY(qd_option_list(&options, "q", QD_TT_MAX_COLS, QD_TT_MAX_CORES, shape->q, &shape->n_cores));
    QD_TRY(qd_option_list(&options, "rank", QD_TT_MAX_RANK, QD_TT_MAX_CORES - 1, shape->r + 1, &n_ranks));
    QD_TRY(qd_options_finish(&options));
    if (n_ranks == 1)
        for (; n_ranks + 1 < shape->n_cores; n_ranks++) shape->r[n_ranks + 1] = shape->r[1];
    if (counts_agree(shape->n_cores, n_p, n_ranks)) return QD_OK;
    return qd_fail_usage("--fbtt needs q, the module's tt_q_shapes, with a factor for each of its 2 to 4 "
                         "cores, and p and rank to match if they are given; for example " EXAMPLE);
}

/* Where the glob ends: at the equals sign before the first size. */
static const char *find_glob_end(const char *value) {
    static const char *const starts[] = {"=rows=*", "=[pq]=*", "=rank=*", NULL};
    for (const char *at = strchr(value, '='); at; at = strchr(at + 1, '='))
        if (qd_matches_any(at, starts)) return at;
    return NULL;
}

qd_status qd_fbtt_parse_option(qd_model *model, const char *value, qd_fbtt_size_list *list) {
    if (qd_has_suffix(value, ".json")) return qd_fbtt_read_arguments(model, value, list);
    const char *end = find_glob_end(value);
    qd_fbtt_sizes sizes = {.module = end ? qd_arena_copy(&model->arena, value, (size_t)(end - value)) : "*",
                           .is_glob = true};
    const char *text = qd_arena_format(&model->arena, ":%s", end ? end + 1 : value);
    QD_NEED(sizes.module && text);
    QD_TRY(parse_sizes(text, &sizes));
    QD_APPEND(*list, sizes);
    return QD_OK;
}

/* Python's None, like a missing argument, leaves the list to the cores' shapes. */
static qd_status read_list(json_object *arguments, const char *key, size_t capacity, uint64_t *values,
                           size_t *n_values) {
    *n_values = 0;
    if (!json_object_object_get(arguments, key)) return QD_OK;
    bool is_valid = qd_json_get_counts(arguments, key, values, capacity, n_values);
    if (is_valid && qd_tt_product(values, *n_values) > 0) return QD_OK;
    return qd_fail("%s is not a list of up to %zu positive numbers", key, capacity);
}

static qd_status read_module(json_object *module, qd_arena *arena, qd_fbtt_sizes *sizes) {
    json_object *arguments = qd_json_get(module, "arguments", json_type_object);
    qd_tt_shape *shape = &sizes->shape;
    size_t n_p, n_ranks;
    uint64_t n_cols;
    if (!arguments) return qd_fail("it has no \"arguments\"");
    if (!qd_json_get_count(arguments, "num_embeddings", &sizes->n_rows) || sizes->n_rows == 0)
        return qd_fail("num_embeddings is not a positive number");
    QD_TRY(read_list(arguments, "tt_p_shapes", QD_TT_MAX_CORES, shape->p, &n_p));
    QD_TRY(read_list(arguments, "tt_q_shapes", QD_TT_MAX_CORES, shape->q, &shape->n_cores));
    QD_TRY(read_list(arguments, "tt_ranks", QD_TT_MAX_CORES - 1, shape->r + 1, &n_ranks));
    if (!counts_agree(shape->n_cores, n_p, n_ranks))
        return qd_fail("tt_q_shapes needs a factor for each of 2 to 4 cores, tt_p_shapes as many, and "
                       "tt_ranks one fewer");
    if (qd_json_get_count(arguments, "embedding_dim", &n_cols) &&
        n_cols != qd_tt_product(shape->q, shape->n_cores))
        return qd_fail("embedding_dim is not the product of tt_q_shapes");
    const char *tensor = qd_json_get_string(module, "tensor");
    if (tensor) QD_NEED(sizes->tensor = qd_arena_string(arena, tensor));
    return QD_OK;
}

static qd_status read_modules(json_object *root, qd_arena *arena, qd_fbtt_size_list *list) {
    json_object *modules = qd_json_get(root, "modules", json_type_object);
    if (!modules) return qd_fail("it has no \"modules\"");
    struct json_object_iterator at = json_object_iter_begin(modules), end = json_object_iter_end(modules);
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at)) {
        qd_fbtt_sizes sizes = {.module = qd_arena_string(arena, json_object_iter_peek_name(&at))};
        QD_NEED(sizes.module);
        QD_TRY_IN(read_module(json_object_iter_peek_value(&at), arena, &sizes), "module '%s'", sizes.module);
        QD_APPEND(*list, sizes);
    }
    return QD_OK;
}

qd_status qd_fbtt_read_arguments(qd_model *model, const char *path, qd_fbtt_size_list *list) {
    qd_range range;
    QD_TRY(qd_add_file_range(model, path, &range));
    if (range.size_bytes > MAX_FILE_BYTES)
        return qd_fail("%s: it passes the limit of 16 MiB for FBTT's arguments; give the right file", path);
    qd_reader reader = {0};
    qd_text text = {0};
    json_object *root = NULL;
    qd_text_add(&text, "");
    qd_status status = qd_range_load(&reader, range, &text);
    if (status == QD_OK && (qd_json_parse(text.data, text.length, &root) != QD_OK ||
                            read_modules(root, &model->arena, list) != QD_OK))
        status = qd_fail("%s: %s; correct it, or give the state dict's file with its sizes, as in " EXAMPLE,
                         path, qd_message());
    json_object_put(root);
    qd_text_free(&text);
    qd_reader_close(&reader);
    return status;
}

static void add_list(qd_text *json, const char *key, const uint64_t *values, size_t n_values) {
    qd_text_format(json, ",\n        \"%s\": ", key);
    qd_text_add_shape(json, values, n_values);
}

static void add_count(qd_text *json, const char *key, uint64_t count) {
    qd_text_format(json, ",\n        \"%s\": %" PRIu64, key, count);
}

void qd_fbtt_add_arguments(qd_text *json, const char *module, const char *tensor,
                           const qd_tt_layout *layout) {
    const qd_tt_shape *shape = &layout->shape;
    qd_text_add(json, "\n    ");
    qd_json_add_string(json, module);
    qd_text_add(json, ": {\n      \"tensor\": ");
    qd_json_add_string(json, tensor);
    qd_text_format(json, ",\n      \"arguments\": {\n        \"num_embeddings\": %" PRIu64,
                   layout->view.n_rows);
    add_count(json, "embedding_dim", layout->view.n_cols);
    add_list(json, "tt_ranks", shape->r + 1, shape->n_cores - 1);
    add_list(json, "tt_p_shapes", shape->p, shape->n_cores);
    add_list(json, "tt_q_shapes", shape->q, shape->n_cores);
    /* FBTT's default draws each value in a Python loop, which also fails in newer NumPy. */
    qd_text_add(json, ",\n        \"weight_dist\": \"normal\"");
    qd_text_format(json, ",\n        \"use_cache\": %s", layout->n_patch_slots ? "true" : "false");
    if (layout->n_patch_slots) {
        add_count(json, "cache_size", layout->n_patch_lines);
        add_count(json, "hashtbl_size", layout->n_patch_slots);
    }
    qd_text_add(json, "\n      }\n    }");
}
