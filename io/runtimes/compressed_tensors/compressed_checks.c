#include "compressed_checks.h"

#include "arithmetic.h"
#include "arranged.h"

#include <inttypes.h>
#include <string.h>

/* Eight such rows fit in a slice, and their zero points in one write. */
enum { MAX_ASYMMETRIC_COLS = QD_ARRANGING_BYTES / 2 };

/* Appends the usual sizes that divide both. */
static qd_status suggest_sizes(const char *scheme, const char *option, uint64_t a, uint64_t b) {
    static const uint64_t sizes[] = {128, 64, 32, 16};
    const char *lead = "use";
    for (size_t i = 0; i < QD_COUNT(sizes); i++) {
        if (a % sizes[i] != 0 || b % sizes[i] != 0) continue;
        qd_set_message("%s %s %s:%s=%" PRIu64, qd_message(), lead, scheme, option, sizes[i]);
        lead = "or";
    }
    return qd_fail("%s %s %s, with a scale for each row", qd_message(), lead,
                   strcmp(scheme, "fp8") == 0 ? scheme : "int8");
}

static bool joins_packed_experts(const qd_loader *loader, const qd_module *module) {
    return module->how.is_packed && module->name.identity.is_in_experts && loader->traits & QD_JOINS_FLOATS;
}

/* transformers decodes the experts that it stacks without their weight_global_scale, and says nothing. */
static bool loses_global_scale(const qd_loader *loader, const qd_module *module) {
    return qd_has_global_scale(module->how) && module->name.identity.is_in_experts &&
           !(loader->traits & (QD_SPLITS_EXPERTS | QD_KEEPS_STACKS));
}

bool qd_needs_vllm(const qd_loader *loader, const qd_module *module) {
    return joins_packed_experts(loader, module) || loses_global_scale(loader, module);
}

qd_status qd_check_loader(const qd_loader *loader, const qd_module *module, bool is_for_vllm) {
    static const char unpacked[] = "use fp8, or int8 with --activations int8";
    unsigned traits = qd_traits_of(loader, &module->name);
    qd_compression how = module->how;
    if (module->name.identity.is_in_side_network && traits & QD_FLOAT_TOWER)
        return qd_fail("transformers loads this model's tower only in floats; use --scheme, which spares it");
    if (how.is_packed && traits & QD_CUTS_ROWS)
        return qd_fail("transformers cannot load this model's modules with packed codes; %s", unpacked);
    if (joins_packed_experts(loader, module) && !is_for_vllm)
        return qd_fail("transformers cannot load this model with packed experts; %s, or add --runtime vllm",
                       unpacked);
    if (loses_global_scale(loader, module) && !is_for_vllm)
        return qd_fail(
            "transformers would ignore the global scales of experts in nvfp4; add --runtime vllm for a "
            "folder that only vLLM loads, or --rule '*.experts.*=mxfp4'");
    if (how.block && traits & QD_CUTS_ROWS)
        return qd_fail(
            "transformers cuts this model's modules across their blocks; use fp8, with a scale for each row");
    return QD_OK;
}

qd_status qd_check_codec(const qd_module *module, const qd_codec *codec) {
    qd_extent view = codec->matrix.view;
    qd_compression how = module->how;
    const char *name = codec->scheme->name;
    if (codec->spec.axis == QD_DOWN_COLUMNS)
        return qd_fail("compressed-tensors has groups only along rows; drop axis=0");
    if (how.block && ((how.has_activations && view.n_cols % how.block != 0) ||
                      (module->name.identity.is_in_experts && view.n_rows % how.block != 0))) {
        qd_set_message("runtimes need whole blocks for %s, and it has %" PRIu64 " x %" PRIu64 " values;",
                       module->name.identity.is_in_experts ? "experts" : "each row of activations",
                       view.n_rows, view.n_cols);
        return suggest_sizes(name, "block", module->name.identity.is_in_experts ? view.n_rows : view.n_cols,
                             view.n_cols);
    }
    if (how.group && !qd_is_fp4(how) && (how.is_float || how.has_activations))
        return qd_fail("vLLM has no kernel for %s in groups%s; use %s, with a scale for each row", name,
                       how.is_float ? "" : " with --activations", name);
    if (how.group && view.n_cols % how.group != 0) {
        qd_set_message("runtimes need whole groups, and %" PRIu64 " does not divide its %" PRIu64 " columns;",
                       how.group, view.n_cols);
        return suggest_sizes(name, "group", view.n_cols, view.n_cols);
    }
    if (how.is_asymmetric && module->name.identity.is_in_experts)
        return qd_fail("runtimes take experts only in symmetric int4; drop asym for them");
    if (how.is_asymmetric && view.n_cols > MAX_ASYMMETRIC_COLS)
        return qd_fail("asym takes at most %d columns here; drop it", MAX_ASYMMETRIC_COLS);
    return QD_OK;
}

qd_status qd_check_fp4_width(const qd_tensor *tensor, const qd_spec *scheme) {
    if (!qd_is_among(scheme, QD_PACKED_FP4_SCHEMES)) return QD_OK;
    const qd_fp4_type *type = qd_scheme_of(scheme)->details;
    uint64_t n_cols = tensor->view.n_cols;
    if (n_cols % type->group == 0) return QD_OK;
    return qd_fail("runtimes need whole groups, and the %zu of %s do not divide its %" PRIu64
                   " columns; use %sint8, with a scale for each row",
                   type->group, qd_scheme_of(scheme)->name, n_cols,
                   n_cols % QD_NVFP4_GROUP ? "" : "nvfp4 or ");
}
