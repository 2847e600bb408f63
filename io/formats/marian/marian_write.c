#include "marian.h"

#include "arithmetic.h"
#include "names.h"

#include <string.h>

typedef struct {
    qd_model *model;
    qd_marian_form form;
    qd_output_file *file;
    qd_names names;
    qd_text items, item_names, shapes;
} bin_writer;

static qd_status add_item(bin_writer *w, const char *name, const qd_marian_type *type, const uint64_t *shape,
                          size_t n_dims, uint64_t data_bytes) {
    qd_marian_item item = {strlen(name) + 1, type->codes[w->form], n_dims, data_bytes};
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
    enum { TILE_ROWS = 512, TILE_COLS = 16 };
    struct {
        uint64_t n_bytes;
        uint32_t n_rows, n_cols, kernel_tiles, tile_rows, tile_cols, last_tile_rows, n_down, n_across;
    } prefix = {n_bytes,
                (uint32_t)view.n_rows,
                (uint32_t)view.n_cols,
                2,
                TILE_ROWS,
                TILE_COLS,
                (uint32_t)((view.n_rows - 1) % TILE_ROWS + 1),
                (uint32_t)qd_ceil_div(view.n_rows, TILE_ROWS),
                (uint32_t)(view.n_cols / TILE_COLS)};
    return qd_output_write(w->file, &prefix, sizeof prefix, at);
}

static qd_status add_tensor(bin_writer *w, qd_tensor *tensor, uint64_t *at) {
    const qd_marian_type *type = qd_marian_type_of(tensor->scheme, tensor->parts[0].dtype);
    if (!type)
        return qd_fail("tensor '%s': Marian has no type for %s; --exclude it", tensor->name,
                       qd_dtype_name(tensor->dtype));
    uint64_t shape[QD_MAX_DIMS] = {1, 1}, n_bytes = qd_marian_place(tensor, type, &w->file->store, *at);
    size_t n_ones = n_leading_ones(w, tensor);
    memcpy(shape + n_ones, tensor->shape, tensor->n_dims * sizeof *shape);
    if (type->family == QD_MARIAN_PACKED16) QD_TRY(write_packed16_prefix(w, tensor->view, n_bytes, *at));
    n_bytes = qd_round_up(n_bytes, QD_MARIAN_ALIGNMENT);
    *at += n_bytes;
    return add_item(w, tensor->name, type, shape, n_ones + tensor->n_dims, n_bytes);
}

static qd_status add_config(bin_writer *w, uint64_t *at) {
    const qd_side_file *config = qd_model_find_file(w->model, QD_MARIAN_CONFIG_FILE);
    uint64_t n_bytes =
        qd_round_up(config->size_bytes + 1, w->form == QD_MARIAN_FORK ? 1 : QD_MARIAN_ALIGNMENT);
    QD_TRY(qd_output_write(w->file, config->bytes, config->size_bytes, *at));
    *at += n_bytes;
    return add_item(w, QD_MARIAN_CONFIG, qd_marian_type_of(&qd_spec_none, QD_I8), &n_bytes, 1, n_bytes);
}

/* Up to the end of the field that gives the padding's length. */
static uint64_t header_bytes(const bin_writer *w) {
    uint64_t n_bytes =
        3 * sizeof(uint64_t) + sizeof(qd_marian_item) + sizeof QD_MARIAN_CONFIG + sizeof(int32_t);
    for (size_t i = 0; i < w->names.count; i++) {
        const qd_tensor *tensor = w->names.sorted[i];
        n_bytes += sizeof(qd_marian_item) + strlen(tensor->name) + 1 +
                   (n_leading_ones(w, tensor) + tensor->n_dims) * sizeof(int32_t);
    }
    return n_bytes;
}

static qd_status write_items(bin_writer *w) {
    QD_TRY(qd_names_index(w->model, &w->names));
    uint64_t start[] = {QD_MARIAN_VERSION, w->names.count + 1}, at = header_bytes(w);
    uint64_t n_padding_bytes = QD_MARIAN_ALIGNMENT - at % QD_MARIAN_ALIGNMENT;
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

qd_status qd_marian_lay_out(qd_sink *sink, qd_marian_form form) {
    bin_writer w = {sink->model, form};
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_FILE, &w.file));
    qd_status status = write_items(&w);
    qd_names_free(&w.names);
    qd_text_free(&w.items);
    qd_text_free(&w.item_names);
    qd_text_free(&w.shapes);
    return status;
}
