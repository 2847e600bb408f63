/* --types-from: each tensor gets the type that it has in another GGUF file, as if a rule had named it. */
#include "entries.h"
#include "file.h"
#include "llama_cpp.h"
#include "names.h"

#include <inttypes.h>

#define OF_ANOTHER_MODEL "give --types-from a file of this model, or of the one that it was tuned from"

static const qd_spec *spec_of(const qd_tensor *tensor) {
    if (!qd_is_none(tensor->scheme)) return tensor->scheme;
    return tensor->dtype == QD_F16 ? &qd_spec_f16 : tensor->dtype == QD_BF16 ? &qd_spec_bf16 : &qd_spec_f32;
}

/* The rows may differ, since a fine-tune may add tokens. */
static qd_status copy_type(const qd_proposal *proposal, const qd_names *names, const qd_tensor *tensor,
                           qd_choice *choice) {
    qd_spelling room;
    const char *name = qd_gguf_name_of(tensor, &room);
    const qd_tensor *twin = qd_names_find(names, name);
    if (!twin && proposal->scheme) return QD_OK;
    if (!twin)
        return qd_fail("it has no '%s'; add a --scheme for the tensors that it lacks, or " OF_ANOTHER_MODEL,
                       name);
    if (twin->view.n_cols != tensor->view.n_cols)
        return qd_fail("its '%s' has %" PRIu64 " columns, and the model's %" PRIu64 "; " OF_ANOTHER_MODEL,
                       name, twin->view.n_cols, tensor->view.n_cols);
    qd_choose(choice, spec_of(twin), NULL);
    choice->has_rule = true;
    return QD_OK;
}

static qd_status copy_file_type(const qd_model *template, qd_model *target) {
    const qd_side_file *file = qd_model_find_file(template, QD_GGUF_ENTRIES_FILE);
    qd_text entries = {0};
    qd_status status = file ? qd_side_file_load(file, &entries) : QD_OK;
    double file_type = file && status == QD_OK ? qd_gguf_find_number(&entries, "general.file_type", -1) : -1;
    if (file_type >= 0 && file_type <= UINT32_MAX) status = qd_ask_for_file_type(target, (uint32_t)file_type);
    qd_text_free(&entries);
    return status;
}

static qd_status copy_types(const qd_proposal *proposal, const qd_model *template, qd_names *names) {
    size_t n_copied = 0;
    QD_TRY(qd_names_index(template, names));
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *tensor = &proposal->source->tensors.items[i];
        qd_choice *choice = &proposal->choices[i];
        qd_spelling room;
        if (!choice->is_kept || qd_gguf_reason_for_floats(tensor) || !qd_dtype_is_wide_float(tensor->dtype))
            continue;
        n_copied += qd_names_find(names, qd_gguf_name_of(tensor, &room)) != NULL;
        if (!choice->has_rule) QD_TRY(copy_type(proposal, names, tensor, choice));
    }
    if (n_copied == 0) return qd_fail("it has none of the model's matrices; " OF_ANOTHER_MODEL);
    return copy_file_type(template, proposal->target);
}

qd_status qd_copy_types(const qd_proposal *proposal) {
    const char *path = proposal->options->types_from;
    qd_model template = {0};
    qd_names names = {0};
    qd_status status = qd_gguf_open(path, &template);
    if (status != QD_OK) {
        qd_prefix_message("--types-from");
    } else {
        status = copy_types(proposal, &template, &names);
        if (status != QD_OK) qd_prefix_message("--types-from %s", path);
    }
    qd_names_free(&names);
    qd_model_free(&template);
    return status;
}
