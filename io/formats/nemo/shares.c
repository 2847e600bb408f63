#include "shares.h"

#include "arithmetic.h"
#include "experts.h"
#include "nemo.h"
#include "stages.h"

#include <inttypes.h>
#include <string.h>

#define EMBEDDING "embedding.word_embeddings.weight"

typedef struct {
    qd_model *model;
    const qd_model_config *config;
    qd_parallel *parallel;
    qd_shares *shares;
    uint64_t n_layers, n_experts;
    uint64_t *first_layers; /* of each stage, and the end */
    qd_share_terms terms;
    bool has_expert_biases, has_predictions;
} dealer;

typedef bool size_test(const dealer *d, uint64_t size);

/* "1, 2 or 4" */
static const char *list_sizes(const dealer *d, size_test *fits, uint64_t most) {
    const char *list = "1";
    uint64_t held = 0;
    for (uint64_t size = 2; list && size <= qd_min(most, QD_MAX_RANK_FILES); size++) {
        if (!fits(d, size)) continue;
        if (held) list = qd_arena_format(&d->model->arena, "%s, %" PRIu64, list, held);
        held = size;
    }
    if (list && held) list = qd_arena_format(&d->model->arena, "%s or %" PRIu64, list, held);
    return list ? list : "1";
}

static const qd_share *find_indivisible(const dealer *d, uint64_t size, bool is_expert) {
    for (const qd_share *share = d->shares->items; share < d->shares->items + d->shares->count; share++)
        if (share->is_expert == is_expert && !qd_cut_allows(&share->cut, size)) return share;
    return NULL;
}

static bool fits_expert_tensors(const dealer *d, uint64_t size) {
    return d->parallel->tp % size == 0 && !find_indivisible(d, size, true);
}

static bool fits_tensors(const dealer *d, uint64_t size) {
    return !find_indivisible(d, size, false) && (d->parallel->etp || !find_indivisible(d, size, true));
}

static bool fits_experts(const dealer *d, uint64_t size) {
    return d->n_experts % size == 0;
}

static bool fits_layers(const dealer *d, uint64_t size) {
    return d->n_layers % size == 0;
}

static qd_status check_tensor_ranks(const dealer *d) {
    qd_parallel *p = d->parallel;
    if (d->has_expert_biases && p->etp > 1)
        return qd_fail("Megatron cannot cut experts that have biases; use etp=1");
    if (d->has_expert_biases) p->etp = 1;
    const qd_share *dense = find_indivisible(d, p->tp, false);
    const qd_share *expert = find_indivisible(d, p->etp ? p->etp : p->tp, true);
    if (dense || (expert && !p->etp))
        return qd_fail("tp=%" PRIu64 " does not divide the heads or the width of '%s'; tp may be %s%s", p->tp,
                       (dense ? dense : expert)->whole->name, list_sizes(d, fits_tensors, UINT64_MAX),
                       dense ? "" : ", or add etp=1 to leave the experts whole");
    if (expert)
        return qd_fail("etp=%" PRIu64 " does not divide the width of '%s'; etp may be %s", p->etp,
                       expert->whole->name, list_sizes(d, fits_expert_tensors, p->tp));
    if (!p->etp) p->etp = p->tp;
    return QD_OK;
}

static qd_status check_expert_ranks(const dealer *d) {
    uint64_t ep = d->parallel->ep;
    if (ep > 1 && d->n_experts == 0) return qd_fail("the model has no experts; leave ep out");
    if (fits_experts(d, ep)) return QD_OK;
    return qd_fail("ep=%" PRIu64 " does not divide the %" PRIu64 " experts; ep may be %s", ep, d->n_experts,
                   list_sizes(d, fits_experts, d->n_experts));
}

static qd_status refuse_stages(const dealer *d) {
    const qd_parallel *p = d->parallel;
    if (p->first_layers || p->last_layers || p->vp > 1)
        return qd_fail("the %" PRIu64
                       " layers do not divide so: those outside `first` and `last` must be an equal "
                       "number for each other rank, and each rank's a multiple of vp; in equal shares, pp "
                       "times vp may be %s",
                       d->n_layers, list_sizes(d, fits_layers, d->n_layers));
    return qd_fail("pp=%" PRIu64 " does not divide the %" PRIu64
                   " layers; pp may be %s, or add first=N or last=N "
                   "for the layers of the outer ranks",
                   p->pp, d->n_layers, list_sizes(d, fits_layers, d->n_layers));
}

/* A rank's chunks are equal, and the ranks take turns. */
static qd_status lay_out_stages(dealer *d) {
    const qd_parallel *p = d->parallel;
    uint64_t n_outer = p->first_layers + p->last_layers;
    uint64_t n_even_ranks = p->pp - (p->first_layers > 0) - (p->last_layers > 0);
    uint64_t n_each = n_even_ranks && n_outer <= d->n_layers ? (d->n_layers - n_outer) / n_even_ranks : 0;
    QD_NEW(&d->model->arena, d->first_layers, p->pp * p->vp + 1);
    for (uint64_t stage = 0; stage < p->pp * p->vp; stage++) {
        uint64_t rank = stage % p->pp, n_layers = n_each;
        if (rank == 0 && p->first_layers) n_layers = p->first_layers;
        if (rank == p->pp - 1 && p->last_layers) n_layers = p->last_layers;
        if (n_layers == 0 && p->pp > 1) return refuse_stages(d);
        d->first_layers[stage + 1] = d->first_layers[stage] + n_layers / p->vp;
    }
    return d->first_layers[p->pp * p->vp] == d->n_layers ? QD_OK : refuse_stages(d);
}

static bool is_prediction(const char *name) {
    return strstr(name, ".mtp.") != NULL;
}

static qd_status survey(dealer *d, const qd_tensor *tensor, const char **stack) {
    const char *name = tensor->name;
    qd_expert_digits expert = qd_expert_of(name);
    qd_share share = {.whole = tensor, .name = name, .is_expert = expert.start != NULL};
    bool is_cut = (share.is_expert && d->parallel->etp ? d->parallel->etp : d->parallel->tp) > 1;
    if (is_cut || d->terms.confirms_all)
        QD_TRY(qd_choose_cut(d->config, tensor, d->parallel->layers == QD_ENGINE_LAYERS, &share.cut));
    if (d->terms.pads && qd_has_vocabulary_rows(name)) share.cut.length = 0;
    QD_APPEND(*d->shares, share);
    if (share.is_expert) d->n_experts = qd_max(d->n_experts, expert.value + 1);
    d->has_expert_biases |=
        share.is_expert && qd_starts_with(strrchr(name, '.'), ".bias") && strstr(name, ".experts.");
    d->has_predictions |= is_prediction(name);
    qd_name_number layer = qd_layer_of(name);
    if (!layer.start || is_prediction(name)) return QD_OK;
    d->n_layers = qd_max(d->n_layers, layer.value + 1);
    if (!*stack) *stack = name;
    if (d->parallel->pp == 1 || strncmp(*stack, name, (size_t)(layer.start - name)) == 0) return QD_OK;
    return qd_fail("it is in a second stack of layers, and qdist makes a pipeline of only one; leave pp out");
}

static uint64_t stage_of_layer(const dealer *d, uint64_t layer) {
    uint64_t low = 0, high = d->parallel->pp * d->parallel->vp;
    while (high - low > 1) {
        uint64_t middle = (low + high) / 2;
        *(d->first_layers[middle] <= layer ? &low : &high) = middle;
    }
    return low;
}

static qd_status renumber(qd_arena *arena, qd_share *share, const char *start, const char *end,
                          uint64_t number) {
    QD_NEED(share->name = qd_arena_format(arena, "%.*s%" PRIu64 "%s", (int)(start - share->name), share->name,
                                          number, end));
    return QD_OK;
}

static qd_status place(const dealer *d, qd_share *share) {
    const qd_parallel *p = d->parallel;
    qd_name_number layer = qd_layer_of(share->name);
    share->stage = p->pp * p->vp - 1;
    if (layer.start && !is_prediction(share->name)) {
        share->stage = stage_of_layer(d, layer.value);
        QD_TRY(renumber(&d->model->arena, share, layer.start, layer.end,
                        layer.value - d->first_layers[share->stage]));
    } else if (qd_ends_with(share->name, ".inv_freq")) {
        share->stage = QD_EVERY_STAGE;
    } else if (strstr(share->name, ".embedding.")) {
        share->stage = 0;
    }
    if (!share->is_expert) return QD_OK;
    qd_expert_digits expert = qd_expert_of(share->name);
    uint64_t n_local = qd_max(d->n_experts / p->ep, 1);
    share->expert_rank = expert.value / n_local;
    return renumber(&d->model->arena, share, expert.start, expert.end, expert.value % n_local);
}

static bool has_own_head(const dealer *d) {
    for (size_t i = 0; i < d->shares->count; i++)
        if (qd_ends_with(d->shares->items[i].name, ".output_layer.weight")) return true;
    return qd_config_is(d->config, "", "share_embeddings_and_output_weights", false) ||
           qd_config_is(d->config, "", "untie_embeddings_and_output_weights", true);
}

/* The last stage needs the embedding for prediction layers, and as its head if that is tied. */
static qd_status repeat_embedding(const dealer *d) {
    bool is_tied = !has_own_head(d);
    for (size_t i = 0, count = d->shares->count; i < count; i++) {
        qd_share copy = d->shares->items[i];
        if (copy.stage != 0 || !strstr(copy.name, ".embedding.")) continue;
        copy.stage = d->parallel->pp * d->parallel->vp - 1;
        if (d->has_predictions) QD_APPEND(*d->shares, copy);
        if (!is_tied || !qd_ends_with(copy.name, EMBEDDING)) continue;
        const char *old_model = strstr(copy.name, "language_model.");
        size_t n_before = old_model ? (size_t)(old_model - copy.name) : strlen(copy.name) - strlen(EMBEDDING);
        const char *head = !old_model             ? "output_layer"
                           : d->terms.is_for_nemo ? "word_embeddings"
                                                  : "word_embeddings_for_head";
        QD_NEED(copy.name =
                    qd_arena_format(&d->model->arena, "%.*s%s.weight", (int)n_before, copy.name, head));
        QD_APPEND(*d->shares, copy);
    }
    return QD_OK;
}

qd_status qd_share_out(qd_model *model, const qd_model_config *config, qd_parallel *parallel,
                       qd_share_terms terms, qd_shares *shares) {
    dealer d = {.model = model, .config = config, .parallel = parallel, .shares = shares, .terms = terms};
    const char *stack = NULL;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        QD_TRY_IN(survey(&d, t, &stack), "tensor '%s'", t->name);
    QD_TRY(check_tensor_ranks(&d));
    QD_TRY(check_expert_ranks(&d));
    QD_TRY(lay_out_stages(&d));
    for (size_t i = 0; i < shares->count; i++) QD_TRY(place(&d, &shares->items[i]));
    return parallel->pp > 1 ? repeat_embedding(&d) : QD_OK;
}
