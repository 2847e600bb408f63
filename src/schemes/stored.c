#include "stored.h"

qd_status qd_tensor_codec(const qd_tensor *tensor, qd_codec *codec) {
    return qd_codec_open(codec, tensor->scheme, (qd_matrix){.dtype = tensor->dtype, .view = tensor->view});
}

qd_status qd_tensor_set_spec(qd_tensor *tensor, const qd_spec *spec, qd_arena *arena) {
    if (qd_same_spec(qd_bare_spec(spec), spec))
        tensor->scheme = qd_bare_spec(spec);
    else if (!qd_same_spec(tensor->scheme, spec))
        QD_NEED(tensor->scheme = qd_arena_copy(arena, spec, sizeof *spec));
    return QD_OK;
}

qd_status qd_tensor_set_codec(qd_tensor *tensor, const qd_codec *codec, qd_arena *arena) {
    QD_TRY(qd_tensor_set_spec(tensor, &codec->spec, arena));
    tensor->n_parts = (uint32_t)codec->n_parts;
    QD_NEW(arena, tensor->parts, codec->n_parts);
    for (size_t i = 0; i < codec->n_parts; i++) {
        const qd_part_layout *layout = &codec->parts[i];
        qd_array *part = &tensor->parts[i];
        *part = (qd_array){.dtype = layout->dtype, .n_dims = tensor->n_dims, .shape = tensor->shape};
        if (codec->scheme == &qd_scheme_none) {
            part->dtype = tensor->dtype;
        } else if (layout->per.n_rows != 1 || layout->per.n_cols != 1 || layout->width != 1) {
            uint64_t shape[] = {layout->extent.n_rows, layout->extent.n_cols};
            part->n_dims = 2;
            QD_NEED(part->shape = qd_arena_copy(arena, shape, sizeof shape));
        }
    }
    return QD_OK;
}
