/* The plain tensors under which a folder stores the parts of a quantized one. */
#include "compressed.h"

#include "arithmetic.h"
#include "reader.h"
#include "scaled.h"
#include "stored.h"

static qd_status add_plain(qd_model *stored, const qd_tensor *tensor, const char *suffix,
                           const qd_array *like, qd_tensor **added) {
    const char *name = qd_arena_format(&stored->arena, "%s%s", tensor->name, suffix);
    QD_NEED(name);
    QD_TRY(qd_model_add_tensor(stored, name, like->dtype, like->shape, like->n_dims, added));
    (*added)->shard = tensor->shard;
    return QD_OK;
}

static qd_status rename_expert_codes(qd_model *stored, const qd_expert_layout *layout,
                                     const qd_module_name *module, qd_tensor *codes) {
    if (!layout || !layout->packed_up || !module->identity.has_expert) return QD_OK;
    const char *leaf = qd_has_leaf(module, layout->up)     ? layout->packed_up
                       : qd_has_leaf(module, layout->down) ? layout->packed_down
                                                           : NULL;
    if (leaf)
        QD_NEED(codes->name = qd_arena_format(&stored->arena, "%.*s%s", (int)(module->leaf - module->name),
                                              module->name, leaf));
    return QD_OK;
}

/* MXFP4's exponents count as plain bytes, and the global scale as a vector. */
static qd_status pack_fp4(qd_model *stored, const qd_tensor *tensor, qd_compression how) {
    for (size_t i = 0; i < tensor->n_parts; i++) {
        qd_array like = tensor->parts[i];
        qd_tensor *added;
        if (like.dtype == QD_F8_E8M0) like.dtype = QD_U8;
        if (i > QD_SCALES) like.n_dims = 1;
        QD_TRY(add_plain(stored, tensor, qd_compressed_suffix(how, i), &like, &added));
    }
    return QD_OK;
}

qd_status qd_compressed_pack(const qd_model *model, qd_tensor *tensor, qd_model *stored) {
    const qd_compressed_state *state = model->format_state;
    qd_codec codec;
    qd_tensor *added;
    QD_TRY(qd_tensor_codec(tensor, &codec));
    if (codec.scheme->is_plain) return add_plain(stored, tensor, "", tensor->parts, &added);
    qd_module_name module = qd_spell_module(tensor->name, tensor->identity);
    qd_compression how = qd_compression_for(&state->loader, &module, &codec, model->activations);
    if (qd_is_fp4(how)) return pack_fp4(stored, tensor, how);
    for (size_t i = 0; i < tensor->n_parts; i++) {
        qd_array *part = &tensor->parts[i];
        part->arrangement = qd_compressed_arrangement(how, i);
        uint64_t n_rows = qd_ceil_div(part->shape[0], part->arrangement.packs_rows ? QD_PACKED_ROWS : 1);
        qd_array words = {.dtype = QD_I32,
                          .n_dims = 2,
                          .shape = (uint64_t[]){n_rows, qd_arranged_bytes(part) / n_rows / sizeof(int32_t)}};
        QD_TRY(add_plain(stored, tensor, qd_compressed_suffix(how, i), qd_is_arranged(part) ? &words : part,
                         &added));
        if (i == QD_CODES) QD_TRY(rename_expert_codes(stored, state->loader.experts, &module, added));
    }
    if (!how.is_packed) return QD_OK;
    qd_range shape;
    QD_TRY(qd_add_memory_range(stored, tensor->name, tensor->shape, 2 * sizeof *tensor->shape, &shape));
    QD_TRY(add_plain(stored, tensor, "_shape",
                     &(qd_array){.dtype = QD_I64, .n_dims = 1, .shape = (uint64_t[]){2}}, &added));
    added->parts->store = shape.store;
    return QD_OK;
}
