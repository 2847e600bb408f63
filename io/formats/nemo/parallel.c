/* The sizes of --parallel, from the user's text or from rank folders. */
#include "parallel.h"

#include "arithmetic.h"
#include "layer_kinds.h"
#include "rank_grid.h"
#include "rank_settings.h"
#include "stages.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define KEYS "tp, pp, ep, etp, vp, first, last, impl and experts, as in tp=2,pp=4"
#define BLANKS " \t"
#define SEPARATORS ",;" BLANKS

typedef struct {
    const char *start;
    int length;
} word;

static bool is_word(word w, const char *text) {
    return strlen(text) == (size_t)w.length && strncasecmp(w.start, text, (size_t)w.length) == 0;
}

static word take_word(const char **text) {
    word w = {*text + strspn(*text, BLANKS)};
    w.length = (int)qd_min(strcspn(w.start, "=:" SEPARATORS), QD_MAX_NAME_BYTES);
    *text = w.start + w.length + strspn(w.start + w.length, BLANKS);
    return w;
}

static qd_status set_size(uint64_t *size, word key, word value) {
    if (*size) return qd_fail_usage("it gives %.*s twice", key.length, key.start);
    if (strspn(value.start, "0123456789") == (size_t)value.length) *size = strtoull(value.start, NULL, 10);
    if (*size >= 1 && *size <= QD_MAX_RANK_FILES) return QD_OK;
    return qd_fail_usage("%.*s must be a whole number from 1 to %d", key.length, key.start,
                         QD_MAX_RANK_FILES);
}

static qd_status set(qd_parallel *p, word key, word value) {
    const struct {
        const char *key;
        uint64_t *size;
    } sizes[] = {{"tp", &p->tp},
                 {"pp", &p->pp},
                 {"ep", &p->ep},
                 {"etp", &p->etp},
                 {"vp", &p->vp},
                 {"vpp", &p->vp},
                 {"first", &p->first_layers},
                 {"last", &p->last_layers}};
    for (size_t i = 0; i < QD_COUNT(sizes); i++)
        if (is_word(key, sizes[i].key)) return set_size(sizes[i].size, key, value);
    if (is_word(key, "impl")) {
        bool is_engine = is_word(value, "te") || is_word(value, "transformer_engine");
        p->layers = is_engine ? QD_ENGINE_LAYERS : QD_LOCAL_LAYERS;
        return is_engine || is_word(value, "local") ? QD_OK : qd_fail_usage("impl is te or local");
    }
    if (is_word(key, "experts")) {
        p->experts = is_word(value, "grouped") ? QD_IN_GROUPS : QD_IN_SEQUENCE;
        if (p->experts == QD_IN_GROUPS || is_word(value, "sequential")) return QD_OK;
        return qd_fail_usage("experts is grouped or sequential; the number of expert ranks is ep");
    }
    if (is_word(key, "dp") || is_word(key, "cp"))
        return qd_fail_usage("%.*s does not change the files; leave it out", key.length, key.start);
    return qd_fail_usage("'%.*s' is no key; the keys are " KEYS, key.length, key.start);
}

qd_status qd_parse_parallel(const char *text, qd_parallel *parallel) {
    qd_parallel p = {0};
    text += strspn(text, SEPARATORS);
    do {
        word key = take_word(&text);
        if (*text != '=' && *text != ':') return qd_fail_usage("give KEY=VALUE; the keys are " KEYS);
        text++;
        QD_TRY(set(&p, key, take_word(&text)));
        text += strspn(text, SEPARATORS);
    } while (*text);
    p.tp = qd_max(p.tp, 1);
    p.pp = qd_max(p.pp, 1);
    p.ep = qd_max(p.ep, 1);
    p.vp = qd_max(p.vp, 1);
    if (p.pp == 1 && (p.vp > 1 || p.first_layers || p.last_layers))
        return qd_fail_usage("vp, first and last shape a pipeline; give a pp above 1");
    if (p.etp && p.tp % p.etp)
        return qd_fail_usage("etp must divide tp, or ranks with different parts would share a folder");
    if (p.layers == QD_LOCAL_LAYERS && p.experts == QD_IN_GROUPS)
        return qd_fail_usage("grouped experts are Transformer Engine's; drop impl=local");
    *parallel = p;
    return QD_OK;
}

/* A rank's chunks are equal. */
static uint64_t count_layers(const qd_model *model, const qd_rank_grid *grid, uint64_t pipeline_rank) {
    const qd_rank_file *file = qd_holders_of(grid, pipeline_rank, 0, false).files[0];
    uint64_t count = 0;
    for (size_t i = file->first; i < file->end; i++) {
        const char *name = model->tensors.items[i].name;
        qd_name_number layer = qd_layer_of(name);
        if (layer.start && !strstr(name, ".mtp.")) count = qd_max(count, layer.value + 1);
    }
    return count * qd_max(grid->n_chunks, 1);
}

static qd_status describe(qd_model *model, qd_model_config *config, qd_parallel *parallel, bool *is_nemos) {
    qd_rank_files ranks;
    qd_rank_grid grid;
    QD_TRY(qd_list_rank_files(model, &ranks));
    if (ranks.count == 0) return qd_fail("it has no rank folders");
    QD_TRY(qd_read_rank_settings(model, NULL, config));
    QD_TRY(qd_rank_grid_arrange(model, &ranks, config, &grid));
    *parallel = (qd_parallel){.tp = grid.n_tensor_ranks,
                              .pp = grid.n_pipeline_ranks,
                              .ep = grid.n_expert_ranks,
                              .vp = qd_max(grid.n_chunks, 1),
                              .etp = grid.n_expert_tensor_ranks,
                              .layers = qd_layer_kind_of(model, config),
                              .experts = qd_expert_kind_of(model)};
    *is_nemos = !ranks.files->is_megatron_lm;
    if (*is_nemos || parallel->pp == 1) return QD_OK;
    parallel->first_layers = count_layers(model, &grid, 0);
    parallel->last_layers = count_layers(model, &grid, parallel->pp - 1);
    return QD_OK;
}

qd_status qd_parallel_of(qd_model *model, qd_parallel *parallel, bool *is_nemos) {
    qd_model_config config = {0};
    qd_status status = describe(model, &config, parallel, is_nemos);
    qd_config_free(&config);
    return status;
}
