/* Runtimes match a config against the names that modules have once loaded, which differ from those on disk
 * and from one runtime to the next. So a module is named by as little as tells it from those of other lists.
 *
 * Each round tries one way of naming, from the loosest on: with no scope, within the side networks or outside
 * them, or under one word of the stack; by ever more of the tail's last words; without the layer, then with
 * it. It notes which lists the modules of each description are in, and settles those whose description is
 * unambiguous. Descriptions that differ only in their layer become one expression.
 *
 * vLLM's fused modules take part as if they were on disk, since it may try `Linear` before their members. */
#include "compressed_targets.h"

#include "arithmetic.h"
#include "dictionary.h"
#include "json_text.h"
#include "stop.h"

#include <stdlib.h>
#include <string.h>

#define IN_STACK "((?!\\.\\d+\\.).)*"

typedef enum { EVERYWHERE, BY_SIDE, BY_STACK_WORD, N_SCOPES } scope;

enum { WHOLE_LAYER = 0, WHOLE_TAIL = 5 };

typedef struct {
    scope scope;
    unsigned n_words;
    bool has_layer;
} naming;

/* What the modules that fit one description have in common. */
typedef struct {
    size_t quantized_list; /* QD_IGNORED if none is quantized */
    bool has_several_schemes, is_written;
} description;

typedef struct {
    size_t list;
    const char *before, *after; /* the layers */
    qd_text layers;
} expression;

typedef struct {
    const qd_loader *loader;
    bool has_experts;
    QD_LIST(qd_target) targets;
    bool *is_settled;
    qd_dictionary description_index, expression_index;
    QD_LIST(description) descriptions;
    QD_LIST(expression) expressions;
    qd_text before, after, key;
    qd_arena arena;
} namer;

static void add_literal(qd_text *pattern, const char *start, const char *end) {
    for (const char *at = start; at < end; at++) {
        if (strchr("\\.^$*+?()[]{}|", *at)) qd_text_add(pattern, "\\");
        /* transformers takes a group whose targets have this word for the experts' own. */
        if (end - at >= (ptrdiff_t)strlen("experts") && qd_starts_with(at, "experts"))
            qd_text_add(pattern, "[e]");
        else
            qd_text_append(pattern, at, 1);
    }
}

void qd_add_word_pattern(qd_text *pattern, const char *list) {
    qd_text_add(pattern, "(");
    for (const char *at = list; *at; at++) {
        if (*at == '*')
            qd_text_add(pattern, "[^.]*");
        else
            qd_text_append(pattern, at, 1);
    }
    qd_text_add(pattern, ")");
}

/* Leaves the expression in `before` and `after`, and all of the description in `key`. */
static qd_status describe(namer *n, const qd_module_name *module, naming way, const char *word) {
    n->before.length = n->after.length = n->key.length = 0;
    qd_text_add(&n->before, n->has_experts ? "re:(?!.*\\.[e]xperts(\\.|$))" : "re:");
    if (way.scope != EVERYWHERE) {
        qd_text_format(&n->before, "(?%c(.*\\.)?", module->identity.is_in_side_network ? '=' : '!');
        qd_add_word_pattern(&n->before, QD_SIDE_NETWORK_WORDS);
        qd_text_add(&n->before, "\\.)");
    }
    if (way.scope == BY_STACK_WORD) {
        qd_text_add(&n->before, "(?=(" IN_STACK "\\.)?");
        add_literal(&n->before, word, strchr(word, '.'));
        qd_text_add(&n->before, "\\.)");
    }
    qd_text_add(&n->before, way.has_layer || way.n_words == WHOLE_TAIL ? IN_STACK "\\." : ".*\\.");
    const char *start = module->end;
    for (unsigned n_left = way.n_words; start > module->tail && n_left > 0;) {
        start--;
        if (start[-1] == '.' && way.n_words != WHOLE_TAIL) n_left--;
    }
    qd_text_add(&n->after, way.n_words == WHOLE_LAYER || way.n_words == WHOLE_TAIL ? "\\." : "\\.(.*\\.)?");
    add_literal(&n->after, start, module->end);
    if (way.n_words != WHOLE_LAYER) qd_text_add(&n->after, "$");
    QD_TRY(qd_text_status(&n->before));
    QD_TRY(qd_text_status(&n->after));
    qd_text_format(&n->key, "%s%.*s%s", n->before.data,
                   way.has_layer ? (int)(module->tail - 1 - module->layer) : 0, module->layer, n->after.data);
    return qd_text_status(&n->key);
}

/* A shorter tail would be described by fewer words than asked, and so also fit longer ones. */
static bool has_words(const qd_module_name *module, unsigned n_words) {
    unsigned count = 1;
    for (const char *at = module->tail; at < module->end; at++) count += *at == '.';
    return n_words == WHOLE_TAIL || count >= n_words;
}

static qd_status count_in(namer *n, const qd_target *target) {
    uint64_t index = n->descriptions.count;
    if (!qd_dictionary_find(&n->description_index, n->key.data, &index)) {
        QD_TRY(qd_dictionary_add(&n->description_index, n->key.data, index));
        QD_APPEND(n->descriptions, (description){.quantized_list = QD_IGNORED});
    }
    description *d = &n->descriptions.items[index];
    if (target->list == QD_IGNORED) return QD_OK;
    d->has_several_schemes |= d->quantized_list != QD_IGNORED && d->quantized_list != target->list;
    d->quantized_list = target->list;
    return QD_OK;
}

static qd_status write_description(namer *n, const qd_target *target, naming way) {
    n->key.length = 0;
    qd_text_format(&n->key, "%zu %d%s %s", target->list, way.has_layer, n->before.data, n->after.data);
    QD_TRY(qd_text_status(&n->key));
    uint64_t index = n->expressions.count;
    if (!qd_dictionary_find(&n->expression_index, n->key.data, &index)) {
        expression added = {.list = target->list,
                            .before = qd_arena_string(&n->arena, n->before.data),
                            .after = qd_arena_string(&n->arena, n->after.data)};
        QD_NEED(added.before && added.after);
        QD_TRY(qd_dictionary_add(&n->expression_index, n->key.data, index));
        QD_APPEND(n->expressions, added);
    }
    qd_text *layers = &n->expressions.items[index].layers;
    if (way.has_layer)
        qd_text_format(layers, "|%.*s", (int)(target->name.tail - 1 - target->name.layer),
                       target->name.layer);
    return qd_text_status(layers);
}

/* `ignore` wins over `targets`, so a scheme's description may fit modules in floats too. */
static qd_status try_to_settle(namer *n, size_t i, naming way) {
    const qd_target *target = &n->targets.items[i];
    uint64_t index = 0;
    qd_dictionary_find(&n->description_index, n->key.data, &index);
    description *d = &n->descriptions.items[index];
    if (d->has_several_schemes || d->quantized_list != target->list) return QD_OK;
    n->is_settled[i] = true;
    if (d->is_written) return QD_OK;
    d->is_written = true;
    return write_description(n, target, way);
}

static bool survives_loading(const namer *n, const qd_target *target, naming way) {
    unsigned traits = qd_traits_of(n->loader, &target->name);
    bool renames = traits & (QD_RENAMES_LEAVES | QD_RENAMES_PARENTS);
    if (traits & QD_RENAMES_LEAVES && way.scope != EVERYWHERE && !target->is_by_nature) return false;
    /* A target for whole layers also fits their norms, which is harmless but says more than is meant. */
    if (way.n_words == WHOLE_LAYER) return target->list == QD_IGNORED || renames;
    if (target->is_by_nature || !renames) return true;
    return way.n_words == 1 && !(traits & QD_RENAMES_LEAVES);
}

static qd_status visit(namer *n, size_t i, naming way, bool settles) {
    const qd_target *target = &n->targets.items[i];
    const qd_module_name *module = &target->name;
    QD_TRY(qd_check_stop());
    if (!has_words(module, way.n_words)) return QD_OK;
    if (settles && !survives_loading(n, target, way)) return QD_OK;
    for (const char *word = module->name; word < module->layer; word = strchr(word, '.') + 1) {
        if (settles && n->is_settled[i]) break;
        /* Loaders add and drop these. */
        if (way.scope == BY_STACK_WORD && qd_has_listed_word(word, strcspn(word, "."), "model|layer|layers"))
            continue;
        QD_TRY(describe(n, module, way, word));
        QD_TRY(settles ? try_to_settle(n, i, way) : count_in(n, target));
        if (way.scope != BY_STACK_WORD) break;
    }
    return QD_OK;
}

static const qd_target *find_unsettled(const namer *n) {
    for (size_t i = 0; i < n->targets.count; i++)
        if (!n->is_settled[i]) return &n->targets.items[i];
    return NULL;
}

static qd_status run_round(namer *n, naming way) {
    if (!find_unsettled(n)) return QD_OK;
    qd_dictionary_free(&n->description_index);
    n->description_index = (qd_dictionary){0};
    n->descriptions.count = 0;
    for (size_t i = 0; i < n->targets.count; i++) QD_TRY(visit(n, i, way, false));
    for (size_t i = 0; i < n->targets.count; i++) QD_TRY(visit(n, i, way, true));
    return QD_OK;
}

static qd_status add_fused_names(namer *n, qd_target member) {
    const qd_fused_set *set = qd_find_fused_set(&member.name);
    const char *name = member.name.name;
    int n_common = (int)(member.name.leaf - name);
    for (size_t i = 0; set && set->names[i]; i++) {
        const char *fused = qd_arena_format(&n->arena, "%.*s%s", n_common, name, set->names[i]);
        QD_NEED(fused);
        member.name = qd_spell_module(fused, member.name.identity);
        QD_APPEND(n->targets, member);
    }
    return QD_OK;
}

static qd_status write_expressions(namer *n, qd_text *lists) {
    for (size_t i = 0; i < n->expressions.count; i++) {
        const expression *e = &n->expressions.items[i];
        n->key.length = 0;
        if (e->layers.length)
            qd_text_format(&n->key, "%s(%s)%s", e->before, e->layers.data + 1, e->after);
        else
            qd_text_format(&n->key, "%s\\d+%s", e->before, e->after);
        QD_TRY(qd_text_status(&n->key));
        qd_text_add(&lists[e->list], ", ");
        qd_json_add_string(&lists[e->list], n->key.data);
    }
    return QD_OK;
}

static qd_status name_targets(namer *n, const qd_target *targets, size_t n_targets, qd_text *lists) {
    for (size_t i = 0; i < n_targets; i++) QD_APPEND(n->targets, targets[i]);
    for (size_t i = 0; i < n_targets; i++) QD_TRY(add_fused_names(n, targets[i]));
    QD_NEW(&n->arena, n->is_settled, n->targets.count);
    for (size_t i = 0; i < n->targets.count; i++)
        n->is_settled[i] = n->targets.items[i].list == QD_MAIN_GROUP;
    for (scope s = EVERYWHERE; s < N_SCOPES; s++) {
        for (unsigned n_words = WHOLE_LAYER; n_words <= WHOLE_TAIL; n_words++) {
            QD_TRY(run_round(n, (naming){.scope = s, .n_words = n_words}));
            QD_TRY(run_round(n, (naming){.scope = s, .n_words = n_words, .has_layer = true}));
        }
    }
    const qd_target *unsettled = find_unsettled(n);
    if (!unsettled) return write_expressions(n, lists);
    return qd_fail_usage(
        "tensor '%s': runtimes rename this model's modules as they load them, so a config cannot "
        "give it another scheme than the rest; use one --scheme, and --rule only for whole layers",
        unsettled->name.name);
}

qd_status qd_name_targets(const qd_loader *loader, const qd_target *targets, size_t n_targets,
                          bool has_experts, qd_text *lists) {
    namer n = {.loader = loader, .has_experts = has_experts};
    qd_status status = name_targets(&n, targets, n_targets, lists);
    for (size_t i = 0; i < n.expressions.count; i++) qd_text_free(&n.expressions.items[i].layers);
    free(n.expressions.items);
    free(n.descriptions.items);
    free(n.targets.items);
    qd_dictionary_free(&n.description_index);
    qd_dictionary_free(&n.expression_index);
    qd_text_free(&n.before);
    qd_text_free(&n.after);
    qd_text_free(&n.key);
    qd_arena_free(&n.arena);
    return status;
}
