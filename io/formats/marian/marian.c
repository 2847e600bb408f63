/* Marian's types, and the reading and writing of its .bin, whose layout is in marian.h. No field tells the
 * two forms apart, so the reader goes by their habits: upstream has its own codes for intgemm, keeps vectors
 * as vectors, and pads the config. */
#include "marian.h"

#include "arithmetic.h"
#include "file.h"
#include "reader.h"
#include "stored.h"
#include "text.h"

#include <inttypes.h>
#include <string.h>

enum { VERSION = 1, ALIGNMENT = 256 };
enum { PACKED16_PREFIX_BYTES = 256, PACKED16_SUFFIX_BYTES = 1024 };
enum { PACKED16_TILE_ROWS = 512, PACKED16_TILE_COLS = 16 };

typedef struct {
    uint64_t name_bytes, type_code, n_dims, data_bytes;
} item_header;

#define PLAIN(DTYPE, CODE)                                                                                   \
    {                                                                                                        \
        .scheme = &qd_spec_none, .family = QD_MARIAN_PLAIN, .dtype = (DTYPE), .codes = { CODE, CODE }        \
    }
#define CODED(SCHEME, FAMILY, FORK_CODE, UPSTREAM_CODE)                                                      \
    {                                                                                                        \
        .scheme = &qd_spec_##SCHEME, .family = (FAMILY), .dtype = QD_F32, .codes = {                         \
            FORK_CODE,                                                                                       \
            UPSTREAM_CODE                                                                                    \
        }                                                                                                    \
    }

static const qd_marian_type types[] = {
    CODED(intgemm8, QD_MARIAN_INTGEMM, 0x4101, 0x10001),
    CODED(intgemm16, QD_MARIAN_INTGEMM, 0x4102, 0x10002),
    CODED(packed16, QD_MARIAN_PACKED16, 0x802, 0x802),
    CODED(packed8avx2, QD_MARIAN_PACKED8, 0x1801, 0x1801),
    CODED(packed8avx512, QD_MARIAN_PACKED8, 0x2801, 0x2801),
    PLAIN(QD_F32, 0x404),
    PLAIN(QD_F16, 0x402),
    PLAIN(QD_F64, 0x408),
    PLAIN(QD_I8, 0x101),
    PLAIN(QD_I16, 0x102),
    PLAIN(QD_I32, 0x104),
    PLAIN(QD_I64, 0x108),
    PLAIN(QD_U8, 0x201),
    PLAIN(QD_U16, 0x202),
    PLAIN(QD_U32, 0x204),
    PLAIN(QD_U64, 0x208),
};

qd_spec qd_marian_spec(const qd_marian_type *type, bool is_for_products) {
    qd_spec spec = *type->scheme;
    spec.is_transposed = is_for_products && type->family == QD_MARIAN_INTGEMM;
    return spec;
}

const qd_marian_type *qd_marian_type_of(const qd_spec *scheme, qd_dtype dtype) {
    if (scheme->next) return NULL;
    if (qd_scheme_of(scheme) == &qd_scheme_f32) return qd_marian_type_of(&qd_spec_none, QD_F32);
    for (const qd_marian_type *type = types; type < types + QD_COUNT(types); type++) {
        bool is_named = qd_bare_spec(scheme) == type->scheme;
        if (is_named && (type->family != QD_MARIAN_PLAIN || type->dtype == dtype)) return type;
    }
    return NULL;
}

static const qd_marian_type *type_coded(uint64_t code) {
    for (const qd_marian_type *type = types; type < types + QD_COUNT(types); type++)
        if (type->codes[QD_MARIAN_FORK] == code || type->codes[QD_MARIAN_UPSTREAM] == code) return type;
    return NULL;
}

bool qd_marian_is_embedding(const char *name) {
    return strstr(name, "Wemb") != NULL;
}

/* Marian counts from the first "_W" to the end, and takes a name without one to have it at position -1. */
bool qd_marian_is_matrix(const char *name, qd_marian_family family) {
    const char *mark = strstr(name, "_W");
    size_t n_from_mark = mark ? strlen(mark) : strlen(name) + 1;
    return n_from_mark == 3 || (n_from_mark == 2 && family != QD_MARIAN_PACKED16);
}

const qd_tensor *qd_marian_output_layer(const qd_names *names) {
    static const char *const layers[] = {"decoder_ff_logit_out_W", "decoder_ff_logit_out_Wt", "decoder_Wemb",
                                         "Wemb"};
    const qd_tensor *layer = NULL;
    for (size_t i = 0; !layer && i < QD_COUNT(layers); i++) layer = qd_names_find(names, layers[i]);
    return layer;
}

/* Places a tensor's parts in the item that starts at `offset_bytes`. Returns its length without padding. */
static uint64_t place_parts(qd_tensor *tensor, const qd_marian_type *type, const qd_store *store,
                            uint64_t offset_bytes) {
    uint64_t n_bytes = type->family == QD_MARIAN_PACKED16 ? PACKED16_PREFIX_BYTES : 0;
    for (qd_array *part = tensor->parts; part < tensor->parts + tensor->n_parts; part++) {
        part->store = store;
        part->offset_bytes = offset_bytes + n_bytes;
        n_bytes += qd_array_bytes(part);
    }
    if (type->family != QD_MARIAN_PACKED16) return n_bytes;
    uint64_t n_values = qd_round_up(tensor->view.n_rows, PACKED16_TILE_ROWS) * tensor->view.n_cols;
    return PACKED16_PREFIX_BYTES + qd_dtype_bytes(QD_F16, n_values) + PACKED16_SUFFIX_BYTES;
}

enum { ITEMS_OFFSET = 16, MAX_ITEMS = 1000 * 1000, TYPE_CODE_BITS = 17 };

static int bid(const qd_probe *probe) {
    struct {
        uint64_t version, n_items;
        item_header first;
    } start;
    if (probe->n_head_bytes < sizeof start) return 0;
    memcpy(&start, probe->head, sizeof start);
    bool is_plausible = start.version == VERSION && start.n_items - 1 < MAX_ITEMS &&
                        start.first.name_bytes - 1 <= QD_MAX_NAME_BYTES &&
                        start.first.type_code >> TYPE_CODE_BITS == 0 && start.first.n_dims <= QD_MAX_DIMS;
    return is_plausible ? 96 : 0;
}

typedef struct {
    qd_model *model;
    qd_reader reader;
    qd_range file;
    item_header *items;
    uint64_t name_at, shape_at, data_at; /* of the next item */
    bool is_upstream;
} bin_reader;

static qd_status read_tensor(bin_reader *r, const item_header *item, const char *name) {
    const qd_marian_type *type = type_coded(item->type_code);
    if (!type)
        return qd_fail("its type 0x%" PRIx64 " is tiled for one CPU, or unknown; use the model's .npz",
                       item->type_code);
    int32_t extents[QD_MAX_DIMS];
    uint64_t shape[QD_MAX_DIMS];
    QD_TRY(qd_range_read(&r->reader, r->file, r->shape_at, item->n_dims * sizeof *extents, extents));
    for (size_t i = 0; i < item->n_dims; i++) shape[i] = (uint64_t)(int64_t)extents[i];
    qd_tensor *tensor;
    qd_codec codec;
    QD_TRY(qd_model_add_tensor(r->model, name, type->dtype, shape, item->n_dims, &tensor));
    bool is_config = strcmp(name, QD_MARIAN_CONFIG) == 0;
    bool has_upstream_code = item->type_code != type->codes[QD_MARIAN_FORK];
    r->is_upstream |= has_upstream_code || (!is_config && item->n_dims == 1);
    qd_spec spec = qd_marian_spec(type, !qd_marian_is_embedding(name) || has_upstream_code);
    QD_TRY(qd_codec_open(&codec, &spec, (qd_matrix){.dtype = type->dtype, .view = tensor->view}));
    QD_TRY(qd_tensor_set_codec(tensor, &codec, &r->model->arena));
    if (place_parts(tensor, type, r->file.store, r->data_at) > item->data_bytes)
        return qd_fail("its shape needs more bytes than it has; " QD_DAMAGED);
    if (!qd_within(r->data_at, item->data_bytes, r->file.size_bytes))
        return qd_fail("the file ends before its data does; copy or download it again");
    if (!is_config || item->data_bytes < 2) return QD_OK;
    uint16_t last_two; /* only upstream pads the config */
    QD_TRY(qd_range_read(&r->reader, r->file, r->data_at + item->data_bytes - 2, 2, &last_two));
    r->is_upstream |= last_two == 0;
    return QD_OK;
}

static qd_status read_item(bin_reader *r, const item_header *item) {
    char name[QD_MAX_NAME_BYTES + 1];
    QD_TRY(qd_range_read(&r->reader, r->file, r->name_at, item->name_bytes, name));
    if (strnlen(name, item->name_bytes) != item->name_bytes - 1)
        return qd_fail("%s: a name does not end where its header says; " QD_DAMAGED, r->model->path);
    QD_TRY_IN(read_tensor(r, item, name), "%s: tensor '%s'", r->model->path, name);
    r->name_at += item->name_bytes;
    r->shape_at += item->n_dims * sizeof(int32_t);
    r->data_at += item->data_bytes;
    return QD_OK;
}

static qd_status read_items(bin_reader *r) {
    const char *path = r->model->path;
    uint64_t n_items, n_shape_bytes = 0, n_padding_bytes;
    QD_TRY(qd_range_read(&r->reader, r->file, sizeof(uint64_t), sizeof n_items, &n_items));
    QD_NEW(&r->model->arena, r->items, qd_min(n_items, r->file.size_bytes / sizeof *r->items));
    QD_TRY(qd_range_read(&r->reader, r->file, ITEMS_OFFSET, n_items * sizeof *r->items, r->items));
    r->shape_at = r->name_at = ITEMS_OFFSET + n_items * sizeof *r->items;
    for (const item_header *item = r->items; item < r->items + n_items; item++) {
        if (item->name_bytes - 1 > QD_MAX_NAME_BYTES || item->n_dims > QD_MAX_DIMS)
            return qd_fail("%s: item %td has an impossible header; " QD_DAMAGED, path, item - r->items);
        r->shape_at += item->name_bytes;
        n_shape_bytes += item->n_dims * sizeof(int32_t);
    }
    r->data_at = r->shape_at + n_shape_bytes;
    QD_TRY(qd_range_read(&r->reader, r->file, r->data_at, sizeof n_padding_bytes, &n_padding_bytes));
    if (n_padding_bytes > ALIGNMENT) return qd_fail("%s: its header is too long; " QD_DAMAGED, path);
    r->data_at += sizeof n_padding_bytes + n_padding_bytes;
    for (size_t i = 0; i < n_items; i++) QD_TRY(read_item(r, &r->items[i]));
    return QD_OK;
}

static qd_status open_file(const char *path, qd_model *model) {
    bin_reader r = {.model = model};
    QD_TRY(qd_add_file_range(model, path, &r.file));
    qd_status status = read_items(&r);
    qd_reader_close(&r.reader);
    model->format = model->source_format =
        (r.is_upstream ? qd_format_marian_upstream : qd_format_marian).name;
    return status;
}

typedef struct {
    qd_model *model;
    qd_marian_form form;
    qd_output_file *file;
    qd_names names;
    qd_text items, item_names, shapes;
} bin_writer;

static qd_status add_item(bin_writer *w, const char *name, const qd_marian_type *type, const uint64_t *shape,
                          size_t n_dims, uint64_t data_bytes) {
    item_header item = {.name_bytes = strlen(name) + 1,
                        .type_code = type->codes[w->form],
                        .n_dims = n_dims,
                        .data_bytes = data_bytes};
    qd_text_append(&w->items, &item, sizeof item);
    qd_text_append(&w->item_names, name, item.name_bytes);
    for (size_t i = 0; i < n_dims; i++) {
        if (shape[i] > INT32_MAX)
            return qd_fail("tensor '%s': an axis passes Marian's limit of 2^31 - 1; --exclude it", name);
        qd_text_append(&w->shapes, &shape[i], sizeof(int32_t));
    }
    return QD_OK;
}

/* The fork makes a row of a vector, and neither form has scalars. */
static size_t n_leading_ones(const bin_writer *w, const qd_tensor *tensor) {
    size_t least_dims = w->form == QD_MARIAN_FORK ? 2 : 1;
    return tensor->n_dims < least_dims ? least_dims - tensor->n_dims : 0;
}

static qd_status write_packed16_prefix(const bin_writer *w, qd_extent view, uint64_t n_bytes, uint64_t at) {
    struct {
        uint64_t n_bytes;
        uint32_t n_rows, n_cols, kernel_tiles, tile_rows, tile_cols, last_tile_rows, n_down, n_across;
    } prefix = {.n_bytes = n_bytes,
                .n_rows = (uint32_t)view.n_rows,
                .n_cols = (uint32_t)view.n_cols,
                .kernel_tiles = 2,
                .tile_rows = PACKED16_TILE_ROWS,
                .tile_cols = PACKED16_TILE_COLS,
                .last_tile_rows = (uint32_t)((view.n_rows - 1) % PACKED16_TILE_ROWS + 1),
                .n_down = (uint32_t)qd_ceil_div(view.n_rows, PACKED16_TILE_ROWS),
                .n_across = (uint32_t)(view.n_cols / PACKED16_TILE_COLS)};
    return qd_output_write(w->file, &prefix, sizeof prefix, at);
}

static qd_status add_tensor(bin_writer *w, qd_tensor *tensor, uint64_t *at) {
    const qd_marian_type *type = qd_marian_type_of(tensor->scheme, tensor->parts[0].dtype);
    if (!type)
        return qd_fail("tensor '%s': Marian has no type for %s; --exclude it", tensor->name,
                       qd_dtype_name(tensor->dtype));
    uint64_t shape[QD_MAX_DIMS] = {1, 1}, n_bytes = place_parts(tensor, type, &w->file->store, *at);
    size_t n_ones = n_leading_ones(w, tensor);
    memcpy(shape + n_ones, tensor->shape, tensor->n_dims * sizeof *shape);
    if (type->family == QD_MARIAN_PACKED16) QD_TRY(write_packed16_prefix(w, tensor->view, n_bytes, *at));
    n_bytes = qd_round_up(n_bytes, ALIGNMENT);
    *at += n_bytes;
    return add_item(w, tensor->name, type, shape, n_ones + tensor->n_dims, n_bytes);
}

static qd_status add_config(bin_writer *w, uint64_t *at) {
    const qd_side_file *config = qd_model_find_file(w->model, QD_MARIAN_CONFIG_FILE);
    uint64_t n_bytes = qd_round_up(config->size_bytes + 1, w->form == QD_MARIAN_FORK ? 1 : ALIGNMENT);
    QD_TRY(qd_output_write(w->file, config->bytes, config->size_bytes, *at));
    *at += n_bytes;
    return add_item(w, QD_MARIAN_CONFIG, qd_marian_type_of(&qd_spec_none, QD_I8), &n_bytes, 1, n_bytes);
}

/* Up to the end of the field that gives the padding's length. */
static uint64_t header_bytes(const bin_writer *w) {
    uint64_t n_bytes = 3 * sizeof(uint64_t) + sizeof(item_header) + sizeof QD_MARIAN_CONFIG + sizeof(int32_t);
    for (size_t i = 0; i < w->names.count; i++) {
        const qd_tensor *tensor = w->names.sorted[i];
        n_bytes += sizeof(item_header) + strlen(tensor->name) + 1 +
                   (n_leading_ones(w, tensor) + tensor->n_dims) * sizeof(int32_t);
    }
    return n_bytes;
}

static qd_status write_items(bin_writer *w) {
    QD_TRY(qd_names_index(w->model, &w->names));
    uint64_t start[] = {VERSION, w->names.count + 1}, at = header_bytes(w);
    uint64_t n_padding_bytes = ALIGNMENT - at % ALIGNMENT;
    at += n_padding_bytes;
    qd_text_append(&w->items, start, sizeof start);
    for (int takes_integers = 0; takes_integers <= 1; takes_integers++)
        for (size_t i = 0; i < w->names.count; i++)
            if (qd_dtype_is_integer(w->names.sorted[i]->dtype) == takes_integers)
                QD_TRY(add_tensor(w, (qd_tensor *)w->names.sorted[i], &at));
    QD_TRY(add_config(w, &at));
    QD_TRY(qd_text_status(&w->item_names));
    QD_TRY(qd_text_status(&w->shapes));
    qd_text_append(&w->items, w->item_names.data, w->item_names.length);
    qd_text_append(&w->items, w->shapes.data, w->shapes.length);
    qd_text_append(&w->items, &n_padding_bytes, sizeof n_padding_bytes);
    QD_TRY(qd_text_status(&w->items));
    QD_TRY(qd_output_write(w->file, w->items.data, w->items.length, 0));
    return qd_output_seal(w->file, at);
}

static qd_status lay_out(qd_sink *sink, qd_marian_form form) {
    bin_writer w = {.model = sink->model, .form = form};
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_FILE, &w.file));
    qd_status status = write_items(&w);
    qd_names_free(&w.names);
    qd_text_free(&w.items);
    qd_text_free(&w.item_names);
    qd_text_free(&w.shapes);
    return status;
}

static qd_status lay_out_fork(qd_sink *sink) {
    return lay_out(sink, QD_MARIAN_FORK);
}

static qd_status lay_out_upstream(qd_sink *sink) {
    return lay_out(sink, QD_MARIAN_UPSTREAM);
}

const qd_format qd_format_marian = {
    .name = "marian",
    .summary = "Marian's .bin, for the Bergamot fork",
    .bid = bid,
    .open = open_file,
    .lay_out = lay_out_fork,
    .holds_schemes = QD_MARIAN_SCHEMES,
};

/* The fork's reader tells the two forms apart. */
const qd_format qd_format_marian_upstream = {
    .name = "marian-upstream",
    .summary = "Marian's .bin, for marian-nmt",
    .lay_out = lay_out_upstream,
    .holds_schemes = QD_MARIAN_SCHEMES,
};
