/* Which weights compressed-tensors gets quantized, and what its runtimes would reject or misread. */
#include "compressed.h"

#include "arithmetic.h"
#include "arranged.h"
#include "dictionary.h"
#include "hf_config.h"
#include "json_text.h"
#include "names.h"
#include "roles.h"
#include "scaled.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Eight such rows fit in a slice, and their zero points in one write. */
enum { MAX_ASYMMETRIC_COLS = QD_ARRANGING_BYTES / 2 };

typedef struct {
    const qd_proposal *proposal;
    const char *activations;
    uint64_t vocabulary_size;
    bool uses_conv1d, has_activations, has_quantized;
    qd_dictionary first_of_sets;
    qd_mention overruled, decoded, slow, left_fused, only_for_vllm, float_experts;
} chooser;

/* Runtimes quantize only nn.Linear, and a name is all that tells the class. */
static const char *reason_for_float(const chooser *c, const qd_tensor *tensor) {
    static const char *const heads[] = {"*lm_head.weight", "*embed_out.weight", NULL};
    if (!qd_is_module_weight(tensor)) return "not a linear module's weight";
    if (qd_matches_any(tensor->name, heads)) return "head";
    if (qd_is_embedding_name(tensor->name)) return "embedding";
    bool is_in_layer = strpbrk(tensor->name, "0123456789") != NULL;
    if (!is_in_layer && tensor->shape[0] == c->vocabulary_size) return "embedding";
    if (qd_matrix_of(tensor, c->uses_conv1d).inputs_first) return "Conv1D";
    qd_tensor floats = *tensor;
    floats.dtype = qd_dtype_is_integer(tensor->dtype) ? tensor->dtype : QD_BF16;
    const char *reason = qd_reason_to_spare(&floats);
    return reason && strcmp(reason, "small") == 0 && qd_tensor_elements(tensor) > 0 ? NULL : reason;
}

static bool is_side_network(const char *name) {
    static const char *const networks[] = {
        "*visual.*", "*vision_*.*", "*audio_tower.*", "*multi_modal_projector.*", "mtp.*", "*.mtp.*", NULL};
    return qd_matches_any(name, networks);
}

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

static qd_status check_codec(const chooser *c, const qd_tensor *tensor, const qd_codec *codec) {
    qd_extent view = codec->matrix.view, per = codec->parts[QD_SCALES].per;
    qd_compression how = qd_compression_of(codec, c->activations);
    const char *name = codec->scheme->name;
    if (strstr(codec->text, ":axis=0"))
        return qd_fail("compressed-tensors has groups only along rows; drop axis=0");
    if (how.block &&
        (view.n_rows % per.n_rows != 0 || view.n_cols % per.n_cols != 0 || per.n_rows != per.n_cols)) {
        qd_set_message("transformers misreads blocks that do not divide its %" PRIu64 " x %" PRIu64
                       " values;",
                       view.n_rows, view.n_cols);
        return suggest_sizes(name, "block", view.n_rows, view.n_cols);
    }
    if (how.group && (how.is_float || how.has_activations))
        return qd_fail("vLLM has no kernel for %s in groups%s; use %s, with a scale for each row", name,
                       how.is_float ? "" : " with --activations", name);
    if (how.group && view.n_cols % how.group != 0) {
        qd_set_message("runtimes need whole groups, and %" PRIu64 " does not divide its %" PRIu64 " columns;",
                       how.group, view.n_cols);
        return suggest_sizes(name, "group", view.n_cols, view.n_cols);
    }
    if (how.is_asymmetric && strstr(tensor->name, ".experts."))
        return qd_fail("runtimes take experts only in symmetric int4; drop asym for them");
    if (how.is_asymmetric && view.n_cols > MAX_ASYMMETRIC_COLS)
        return qd_fail("asym takes at most %d columns here; drop it", MAX_ASYMMETRIC_COLS);
    return QD_OK;
}

static void choose_floats(const qd_tensor *tensor, qd_choice *choice, const char *reason) {
    const char *own = choice->scales || tensor->dtype == QD_BF16 ? "bf16"
                      : tensor->dtype == QD_F16                  ? "f16"
                                                                 : "f32";
    bool is_coded = choice->scales || qd_matches_any(tensor->scheme, qd_compressed_schemes);
    if (qd_matches_any(choice->scheme, qd_compressed_schemes) ||
        (is_coded && strcmp(choice->scheme, "none") == 0))
        qd_choose(choice, is_coded ? own : "none", reason);
}

static qd_status open_choice(const qd_tensor *tensor, const qd_choice *choice, qd_codec *codec) {
    return qd_codec_open(codec, choice->scheme,
                         (qd_matrix){choice->scales ? QD_BF16 : tensor->dtype, tensor->view});
}

static bool is_asked_for(const chooser *c, const qd_choice *choice) {
    return choice->has_rule || (c->proposal->scheme && strcmp(c->proposal->scheme, "none") != 0);
}

static qd_status choose(chooser *c, const qd_tensor *tensor, qd_choice *choice) {
    const char *reason = reason_for_float(c, tensor), *wanted = choice->has_rule ? choice->scheme
                                                                : is_asked_for(c, choice)
                                                                    ? c->proposal->scheme
                                                                    : tensor->scheme;
    bool is_wanted = qd_matches_any(wanted, qd_compressed_schemes);
    if (!reason && is_wanted && !choice->has_rule && is_asked_for(c, choice) && is_side_network(tensor->name))
        reason = "not the language model";
    if (reason && is_wanted && choice->has_rule && tensor->n_dims >= 2)
        qd_mention_add(&c->overruled, tensor->name);
    if (is_wanted && tensor->n_dims == 3 && strstr(tensor->name, ".experts."))
        qd_mention_add(&c->left_fused, tensor->name);
    if (reason || !is_wanted) return choose_floats(tensor, choice, reason), QD_OK;
    qd_choose(choice, wanted, NULL);
    qd_codec codec;
    qd_status status = open_choice(tensor, choice, &codec);
    if (status == QD_OK) status = check_codec(c, tensor, &codec);
    if (status == QD_OK) return QD_OK;
    if (is_asked_for(c, choice))
        return qd_fail_usage("tensor '%s': %s, or leave it in floats with a --rule", tensor->name,
                             qd_message());
    qd_mention_add(&c->decoded, tensor->name);
    return choose_floats(tensor, choice, "runtimes cannot load its scheme"), QD_OK;
}

const char *qd_compressed_find_set(const char *name, size_t *n_common) {
    static const char *const fused[] = {".[qkv]_proj" QD_WEIGHT, ".[gu][ap]*_proj" QD_WEIGHT,
                                        ".w[13]" QD_WEIGHT, ".[qk]*_a_proj*" QD_WEIGHT};
    if (strstr(name, ".experts.")) return *n_common = 0, "*.experts.*";
    const char *module =
        qd_ends_with(name, QD_WEIGHT) ? memrchr(name, '.', strlen(name) - strlen(QD_WEIGHT)) : NULL;
    for (size_t i = 0; module && i < QD_COUNT(fused); i++)
        if (fnmatch(fused[i], module, 0) == 0) return *n_common = (size_t)(module - name), fused[i];
    return NULL;
}

static bool name_set(const char *name, char *set, size_t capacity) {
    size_t n_common;
    const char *rest = qd_compressed_find_set(name, &n_common);
    return rest && snprintf(set, capacity, "%.*s%s", (int)n_common, name, rest) > 0;
}

static bool have_same_codes(const qd_proposal *proposal, size_t a, size_t b) {
    const size_t pair[] = {a, b};
    qd_compression hows[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        const qd_choice *choice = &proposal->choices[pair[i]];
        qd_codec codec;
        if (qd_matches_any(choice->scheme, qd_compressed_schemes) &&
            open_choice(&proposal->source->tensors.items[pair[i]], choice, &codec) == QD_OK)
            hows[i] = qd_compression_of(&codec, NULL);
    }
    return qd_is_same_compression(hows[0], hows[1]);
}

/* `firsts` gets each tensor's set, as its first member. A set that an archive has in several schemes is
 * decoded. */
static qd_status settle_sets(chooser *c, size_t *firsts, bool *is_mixed) {
    const qd_proposal *p = c->proposal;
    const qd_tensor *tensors = p->source->tensors.items;
    for (size_t i = 0; i < p->source->tensors.count; i++) {
        char set[QD_MAX_NAME_BYTES + 32];
        uint64_t first = firsts[i] = i;
        if (!p->choices[i].is_kept || !qd_is_module_weight(&tensors[i]) ||
            !name_set(tensors[i].name, set, sizeof set))
            continue;
        if (!qd_dictionary_find(&c->first_of_sets, set, &first))
            QD_TRY(qd_dictionary_add(&c->first_of_sets, set, i));
        firsts[i] = first;
        if (have_same_codes(p, first, i)) continue;
        bool was_asked = is_asked_for(c, &p->choices[i]) || is_asked_for(c, &p->choices[first]);
        if (was_asked && strcmp(p->choices[i].scheme, p->choices[first].scheme) == 0)
            return qd_fail_usage(
                "tensor '%s': runtimes treat it and '%s' as one, and the groups of %s are wider "
                "than one of them; use smaller groups, or none",
                tensors[i].name, tensors[first].name, p->choices[i].scheme);
        if (was_asked)
            return qd_fail_usage("tensor '%s': it would be %s, and '%s' %s, but runtimes treat them as one; "
                                 "write a --rule that covers "
                                 "q, k and v together, gate and up together, or all experts",
                                 tensors[i].name, p->choices[i].scheme, tensors[first].name,
                                 p->choices[first].scheme);
        is_mixed[first] = true;
    }
    for (size_t i = 0; i < p->source->tensors.count; i++) {
        if (!is_mixed[firsts[i]] || !qd_matches_any(p->choices[i].scheme, qd_compressed_schemes)) continue;
        qd_mention_add(&c->decoded, tensors[i].name);
        choose_floats(&tensors[i], &p->choices[i], "fused with a module of another scheme");
    }
    return QD_OK;
}

static qd_status finish_choice(chooser *c, const qd_tensor *tensor, qd_choice *choice) {
    bool is_quantized = qd_matches_any(choice->scheme, qd_compressed_schemes);
    if (choice->is_kept && !is_quantized && qd_is_module_weight(tensor) && strstr(tensor->name, ".experts."))
        qd_mention_add(&c->float_experts, tensor->name);
    if (!choice->is_kept || !is_quantized) return QD_OK;
    qd_codec codec;
    QD_TRY(open_choice(tensor, choice, &codec));
    qd_compression how = qd_compression_of(&codec, c->activations);
    c->has_quantized = true;
    c->has_activations |= how.has_activations;
    if (how.is_asymmetric) choice->least_rows = QD_PACKED_ROWS;
    if (strstr(tensor->name, ".experts.") && (how.block || (!how.is_float && !how.is_packed)))
        qd_mention_add(&c->only_for_vllm, tensor->name);
    bool suits_marlin = tensor->shape[0] % 64 == 0 && tensor->shape[1] % 128 == 0 &&
                        (how.group == 0 || how.group == 32 || how.group == 64 || how.group == 128 ||
                         how.group == tensor->shape[1]);
    if ((how.is_packed && !suits_marlin) || (how.block && how.block != 128))
        qd_mention_add(&c->slow, tensor->name);
    return QD_OK;
}

static qd_status add_notes(const chooser *c) {
    qd_model *target = c->proposal->target;
    if (c->proposal->options->activations && !c->has_activations)
        return qd_fail_usage("--activations %s needs weights of that type; add --scheme %s", c->activations,
                             c->activations);
    if (!c->has_quantized)
        QD_TRY(qd_model_note(target, "nothing is quantized, since compressed-tensors holds only linear "
                                     "modules; a .qd archive takes any matrix"));
    QD_TRY(qd_mention_note(
        &c->overruled, target,
        "left in floats despite a --rule, as runtimes quantize only the layers' linear modules"));
    QD_TRY(qd_mention_note(&c->left_fused, target,
                           "left in floats, as fused experts in a layout that qdist does not split"));
    QD_TRY(
        qd_mention_note(&c->only_for_vllm, target,
                        "transformers cannot load experts in FP8 blocks or with int8 activations, which are "
                        "for vLLM; for transformers, add --rule '*.experts.*=fp8'"));
    if (c->has_quantized)
        QD_TRY(qd_mention_note(&c->float_experts, target,
                               "transformers cannot load experts in floats beside quantized modules; for "
                               "transformers, quantize them too"));
    QD_TRY(qd_mention_note(&c->decoded, target, "decoded to floats, as runtimes cannot load their codes"));
    return qd_mention_note(
        &c->slow, target,
        "transformers loads these, but vLLM's usual kernels need 64 n x 128 k values in groups of 32, 64 or "
        "128, or FP8 blocks of 128");
}

static qd_status amend(chooser *c, size_t *firsts, bool *is_mixed) {
    const qd_proposal *p = c->proposal;
    if (p->has_max_error)
        return qd_fail_usage("--max-error chooses for each tensor, and runtimes need q, k and v in one "
                             "scheme; use --rule, or write a .qd archive");
    json_object *config;
    QD_TRY(qd_load_json_file(p->source, QD_HF_CONFIG, &config));
    qd_json_get_count(config, "vocab_size", &c->vocabulary_size);
    json_object_put(config);
    for (size_t i = 0; i < p->source->tensors.count; i++) {
        p->choices[i].is_kept &= !qd_matches_any(p->source->tensors.items[i].name, qd_static_scales);
        if (p->choices[i].is_kept && !p->choices[i].is_scales)
            QD_TRY(choose(c, &p->source->tensors.items[i], &p->choices[i]));
    }
    QD_TRY(settle_sets(c, firsts, is_mixed));
    for (size_t i = 0; i < p->source->tensors.count; i++)
        QD_TRY(finish_choice(c, &p->source->tensors.items[i], &p->choices[i]));
    p->target->activations = c->activations;
    return add_notes(c);
}

qd_status qd_compressed_amend(const qd_proposal *proposal) {
    chooser c = {proposal, proposal->options->activations, .uses_conv1d = qd_uses_conv1d(proposal->source)};
    /* The source's activations go with its own codes. */
    if (!c.activations && !is_asked_for(&c, &(qd_choice){0})) c.activations = proposal->source->activations;
    size_t *firsts = calloc(proposal->source->tensors.count + 1, sizeof *firsts);
    bool *is_mixed = calloc(proposal->source->tensors.count + 1, sizeof *is_mixed);
    qd_status status = firsts && is_mixed ? amend(&c, firsts, is_mixed) : qd_fail_memory();
    free(firsts);
    free(is_mixed);
    qd_dictionary_free(&c.first_of_sets);
    return status;
}
