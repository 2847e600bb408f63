#include "marian.h"

#include "arithmetic.h"
#include "file.h"
#include "reader.h"
#include "stored.h"

#include <inttypes.h>
#include <string.h>

enum { ITEMS_OFFSET = 16, MAX_ITEMS = 1000 * 1000, TYPE_CODE_BITS = 17 };

int qd_marian_bid(const qd_probe *probe) {
    struct {
        uint64_t version, n_items;
        qd_marian_item first;
    } start;
    if (probe->n_head_bytes < sizeof start) return 0;
    memcpy(&start, probe->head, sizeof start);
    bool is_plausible = start.version == QD_MARIAN_VERSION && start.n_items - 1 < MAX_ITEMS &&
                        start.first.name_bytes - 1 <= QD_MAX_NAME_BYTES &&
                        start.first.type_code >> TYPE_CODE_BITS == 0 && start.first.n_dims <= QD_MAX_DIMS;
    return is_plausible ? 96 : 0;
}

typedef struct {
    qd_model *model;
    qd_reader reader;
    qd_range file;
    qd_marian_item *items;
    uint64_t name_at, shape_at, data_at; /* of the next item */
    bool is_upstream;
} bin_reader;

static qd_status add_tensor(bin_reader *r, const qd_marian_item *item, const char *name) {
    const qd_marian_type *type = qd_marian_type_coded(item->type_code);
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
    if (qd_marian_place(tensor, type, r->file.store, r->data_at) > item->data_bytes)
        return qd_fail("its shape needs more bytes than it has; " QD_DAMAGED);
    if (!qd_within(r->data_at, item->data_bytes, r->file.size_bytes))
        return qd_fail("the file ends before its data does; copy or download it again");
    if (!is_config || item->data_bytes < 2) return QD_OK;
    uint16_t last_two; /* only upstream pads the config */
    QD_TRY(qd_range_read(&r->reader, r->file, r->data_at + item->data_bytes - 2, 2, &last_two));
    r->is_upstream |= last_two == 0;
    return QD_OK;
}

static qd_status read_item(bin_reader *r, const qd_marian_item *item) {
    char name[QD_MAX_NAME_BYTES + 1];
    QD_TRY(qd_range_read(&r->reader, r->file, r->name_at, item->name_bytes, name));
    if (strnlen(name, item->name_bytes) != item->name_bytes - 1)
        return qd_fail("%s: a name does not end where its header says; " QD_DAMAGED, r->model->path);
    QD_TRY_IN(add_tensor(r, item, name), "%s: tensor '%s'", r->model->path, name);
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
    for (const qd_marian_item *item = r->items; item < r->items + n_items; item++) {
        if (item->name_bytes - 1 > QD_MAX_NAME_BYTES || item->n_dims > QD_MAX_DIMS)
            return qd_fail("%s: item %td has an impossible header; " QD_DAMAGED, path, item - r->items);
        r->shape_at += item->name_bytes;
        n_shape_bytes += item->n_dims * sizeof(int32_t);
    }
    r->data_at = r->shape_at + n_shape_bytes;
    QD_TRY(qd_range_read(&r->reader, r->file, r->data_at, sizeof n_padding_bytes, &n_padding_bytes));
    if (n_padding_bytes > QD_MARIAN_ALIGNMENT)
        return qd_fail("%s: its header is too long; " QD_DAMAGED, path);
    r->data_at += sizeof n_padding_bytes + n_padding_bytes;
    for (size_t i = 0; i < n_items; i++) QD_TRY(read_item(r, &r->items[i]));
    return QD_OK;
}

qd_status qd_marian_open(const char *path, qd_model *model) {
    bin_reader r = {model};
    QD_TRY(qd_add_file_range(model, path, &r.file));
    qd_status status = read_items(&r);
    qd_reader_close(&r.reader);
    model->format = model->source_format =
        (r.is_upstream ? qd_format_marian_upstream : qd_format_marian).name;
    return status;
}
