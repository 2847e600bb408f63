/* Which adapters a source is merged with: the one beside its weights, and then those of --lora. */
#include "adapters.h"

#include "access.h"
#include "arithmetic.h"
#include "checksum.h"
#include "expr.h"
#include "file.h"
#include "gguf.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "names.h"

#include <string.h>
#include <sys/stat.h>

qd_status qd_has_adapter_beside(const qd_model *model, bool *is_found) {
    qd_adapter adapter;
    return qd_find_adapter_beside(model, &adapter, is_found);
}

static qd_status find_named(qd_model *model, const char *path, qd_adapter *adapter) {
    struct stat info;
    if (stat(path, &info) != 0) return qd_fail_errno("--lora %s: cannot examine it", path);
    if (S_ISDIR(info.st_mode)) return qd_find_adapter(model, path, adapter);
    qd_model *tensors;
    QD_TRY(qd_source_open_beside(model, path, &tensors));
    return qd_find_adapter_config(model, tensors, adapter);
}

/* In the narrower of their types, so that a cast of an adapter is still that adapter. */
static qd_status compare_values(qd_access *access, qd_arena *arena, const qd_tensor *pair[2], bool *is_same) {
    qd_dtype dtype = pair[qd_dtype_bits(pair[1]->dtype) < qd_dtype_bits(pair[0]->dtype)]->dtype;
    qd_array values[2];
    for (size_t i = 0; i < 2; i++) {
        QD_TRY(qd_expr_values(arena, pair[i], &values[i]));
        if (values[i].dtype != dtype)
            QD_TRY(qd_expr_map(arena, &values[i], (qd_map){.scale = 1}, dtype, &values[i]));
    }
    double runs[2][4096];
    for (uint64_t at = 0, n_bytes; *is_same && at < qd_array_bytes(values); at += n_bytes) {
        n_bytes = qd_min(sizeof runs[0], qd_array_bytes(values) - at);
        for (size_t i = 0; i < 2; i++) QD_TRY(qd_access_read(access, &values[i], at, n_bytes, runs[i], NULL));
        *is_same = memcmp(runs[0], runs[1], n_bytes) == 0;
    }
    return QD_OK;
}

/* By their values, since a copy may be in another format. Different ones part at once. */
static qd_status have_same_weights(qd_model *model, qd_adapter *a, qd_adapter *b, bool *is_same) {
    QD_TRY_IN(qd_open_adapter(model, a), "the adapter in %s", a->path);
    QD_TRY_IN(qd_open_adapter(model, b), "the adapter in %s", b->path);
    *is_same = a->tensors->tensors.count == b->tensors->tensors.count;
    qd_names names = {0};
    qd_access *access = NULL;
    qd_status status = qd_names_index(b->tensors, &names);
    if (status == QD_OK) status = qd_access_open(&access, 4 * QD_MIB, false, true);
    for (size_t i = 0; status == QD_OK && *is_same && i < a->tensors->tensors.count; i++) {
        const qd_tensor *own = &a->tensors->tensors.items[i],
                        *pair[] = {own, qd_names_find(&names, own->name)};
        *is_same = pair[1] && qd_tensor_elements(own) == qd_tensor_elements(pair[1]) &&
                   (own->dtype == pair[1]->dtype ||
                    (qd_dtype_is_wide_float(own->dtype) && qd_dtype_is_wide_float(pair[1]->dtype)));
        if (*is_same && qd_tensor_elements(own))
            status = compare_values(access, &model->arena, pair, is_same);
    }
    qd_access_close(access);
    qd_names_free(&names);
    return status;
}

static qd_status add_bytes(void *checksum, const void *bytes, size_t n_bytes) {
    qd_checksum_add(checksum, bytes, n_bytes);
    return QD_OK;
}

static qd_status have_same_bytes(const qd_side_file *a, const qd_side_file *b, bool *is_same) {
    *is_same = a->size_bytes == b->size_bytes;
    if (!*is_same) return QD_OK;
    qd_checksum sums[2];
    for (size_t i = 0; i < 2; i++) {
        qd_checksum_start(&sums[i]);
        QD_TRY(qd_side_file_stream(i ? b : a, add_bytes, &sums[i]));
    }
    *is_same = qd_checksum_value(&sums[0]) == qd_checksum_value(&sums[1]);
    return QD_OK;
}

qd_status qd_check_carried_adapter(const qd_model *copy, const qd_model *original, bool *is_carried) {
    qd_adapter carried, own;
    bool is_same;
    QD_TRY(qd_find_adapter_beside(copy, &carried, is_carried));
    if (!*is_carried) return QD_OK;
    QD_TRY(qd_find_adapter_beside(original, &own, &is_same));
    if (is_same) QD_TRY(have_same_bytes(&carried.config, &own.config, &is_same));
    if (is_same) QD_TRY(have_same_bytes(&carried.weights, &own.weights, &is_same));
    if (is_same) return QD_OK;
    return qd_fail(
        "%s: transformers applies the adapter beside its weights, and %s does not have that adapter; give "
        "--against the checkpoint that it was made from, or move " QD_HF_ADAPTER_CONFIG " away",
        copy->path, original->path);
}

qd_status qd_refuse_named_adapter_beside(qd_model *model, const qd_source_options *options) {
    qd_adapter beside, named;
    bool is_beside, is_named = false;
    QD_TRY(qd_find_adapter_beside(model, &beside, &is_beside));
    for (size_t i = 0; is_beside && !is_named && i < options->adapters.count; i++) {
        QD_TRY(find_named(model, options->adapters.items[i], &named));
        QD_TRY(have_same_weights(model, &beside, &named, &is_named));
    }
    if (!is_named) return QD_OK;
    return qd_fail("--lora %s: that adapter lies beside the weights of %s too, so it would be merged twice; "
                   "drop the option, or move that input's " QD_HF_ADAPTER_CONFIG " away",
                   named.path, model->path);
}

qd_status qd_list_adapters(qd_model *model, const qd_source_options *options, qd_adapters *adapters) {
    *adapters = (qd_adapters){0};
    if (!options->merges_adapter_beside && !options->like && options->adapters.count == 0) return QD_OK;
    qd_adapter *items, beside;
    bool is_beside;
    QD_TRY(qd_find_adapter_beside(model, &beside, &is_beside));
    QD_NEW(&model->arena, items, options->adapters.count + 1);
    bool is_named = false;
    for (size_t i = 0; i < options->adapters.count; i++) {
        QD_TRY(find_named(model, options->adapters.items[i], &items[i + 1]));
        if (is_beside && !is_named) QD_TRY(have_same_weights(model, &beside, &items[i + 1], &is_named));
    }
    if (is_beside) qd_drop_adapter_files(model);
    size_t n_beside = is_beside && !is_named;
    if (n_beside) items[0] = beside;
    *adapters = (qd_adapters){.items = items + 1 - n_beside, .count = options->adapters.count + n_beside};
    return QD_OK;
}

/* A scheme would otherwise keep the groups of the weights that stay as they are, and loaders fuse those with
 * the others. Returns whether any weight is quantized. */
static bool forget_packings(qd_model *model) {
    bool is_quantized = false;
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        is_quantized |= t->packing || !qd_scheme_of(t->scheme)->is_plain;
        t->packing = NULL;
    }
    return is_quantized;
}

qd_status qd_merge_adapters(qd_model *model, qd_adapters adapters, const qd_recipe *recipe) {
    if (adapters.count == 0) return QD_OK;
    QD_TRY(qd_source_unpack(model, (qd_wishes){.all = QD_JOIN}));
    if (forget_packings(model) && !qd_recipe_converts(recipe))
        QD_TRY(qd_model_note(
            model,
            "the base is quantized, and its merged weights are floats; add a --scheme to quantize them"));
    /* So that nothing takes it for a GGUF again. */
    if (qd_is_from_gguf(model) && qd_model_find_file(model, QD_HF_CONFIG))
        model->source_format = qd_format_hf.name;
    for (size_t i = 0; i < adapters.count; i++) QD_TRY(qd_merge_adapter(model, &adapters.items[i]));
    return QD_OK;
}
