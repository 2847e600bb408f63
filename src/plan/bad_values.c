#include "bad_values.h"

#include <fnmatch.h>
#include <string.h>

static qd_infinities legitimate_infinities(const qd_tensor *tensor) {
    qd_value_kind values = tensor->identity.values;
    if (values == QD_VALUES_FACTORS) return QD_NO_INFINITY;
    /* A trainer's best loss so far starts as one. */
    if (qd_tensor_elements(tensor) == 1 || values == QD_VALUES_MASK_OR_BOUND) return QD_ANY_INFINITY;
    return values == QD_VALUES_SCORES ? QD_NEGATIVE_INFINITY : QD_NO_INFINITY;
}

/* As the message for a bad value suggests it. A rule for many tensors says nothing about this one's values.
 */
static bool is_spared_by_name(const qd_recipe *recipe, const char *name) {
    for (size_t i = 0; i < recipe->rules.count; i++) {
        qd_rule rule = recipe->rules.items[i];
        bool has_star = false;
        for (const char *c = rule.glob; *c; c += c[0] == '\\' && c[1] ? 2 : 1) has_star |= *c == '*';
        bool names_it = strcmp(rule.glob, name) == 0 || (!has_star && fnmatch(rule.glob, name, 0) == 0);
        if (names_it && qd_is_none(rule.scheme)) return true;
    }
    return false;
}

static bool quantizes(const qd_task *task) {
    qd_codec codec;
    return (task->action == QD_RECODE || task->action == QD_FIT) &&
           qd_tensor_codec(task->target, &codec) == QD_OK && !codec.scheme->is_plain;
}

void qd_plan_refuse_bad_values(qd_plan *plan, const qd_recipe *recipe) {
    bool has_quantized = false;
    for (size_t i = 0; !has_quantized && i < plan->tasks.count; i++)
        has_quantized = quantizes(&plan->tasks.items[i]);
    for (size_t i = 0; has_quantized && i < plan->tasks.count; i++) {
        qd_task *task = &plan->tasks.items[i];
        const qd_tensor *source = task->source;
        if (!task->target || source->identity.is_optimizer_state || is_spared_by_name(recipe, source->name))
            continue;
        task->may_be_spared = !task->refuses_nan;
        task->refuses_nan = true;
        task->infinities = legitimate_infinities(source);
    }
}
