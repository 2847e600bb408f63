#include "gptq_settings.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "json_text.h"

#include <string.h>
#include <strings.h>

/* In the order in which they count, with the method of one that names none. */
static const struct {
    const char *file, *method;
} places[] = {{QD_HF_CONFIG, "gptq"}, {"quantize_config.json", "gptq"}, {"quant_config.json", "awq"}};

enum { N_PLACES = QD_COUNT(places) };

/* A method's first row is its default. */
static const struct {
    const char *method, *format;
    qd_gptq_layout layout;
} layouts[] = {
    {"gptq", "gptq", QD_GPTQ_V1},
    {"gptq", "gptq_v2", QD_GPTQ_V2},
    {"awq", "gemm", QD_AWQ_GEMM},
    {"awq", "gemv", QD_AWQ_GEMV},
    {"auto-round", "auto_round:auto_gptq", QD_GPTQ_V1},
    {"auto-round", "auto_round:gptqmodel", QD_GPTQ_V2},
    {"auto-round", "auto_round", QD_GPTQ_V2},
    {"auto-round", "auto_round:auto_awq", QD_AWQ_GEMM},
};

bool qd_is_gptq_or_awq(const qd_model *model, const char *method) {
    for (size_t i = 1; !*method && i < N_PLACES; i++)
        if (qd_model_find_file(model, places[i].file)) return true;
    for (size_t i = 0; i < QD_COUNT(layouts); i++)
        if (strcmp(layouts[i].method, method) == 0) return true;
    return false;
}

/* The first member of either name that is not null. */
static json_object *look_up(json_object *const *objects, const char *key, const char *synonym) {
    json_object *value = NULL;
    for (size_t i = 0; i < N_PLACES && !value; i++) {
        json_object_object_get_ex(objects[i], key, &value);
        if (!value && synonym) json_object_object_get_ex(objects[i], synonym, &value);
    }
    return value;
}

static const char *find_format(json_object *const *objects, const char *method) {
    if (strcmp(method, "auto-round") == 0) return qd_json_as_string(look_up(objects, "packing_format", NULL));
    if (json_object_get_boolean(look_up(objects, "is_marlin_format", NULL))) return "marlin";
    const char *backend = qd_json_as_string(look_up(objects, "backend", NULL));
    if (backend && strcmp(backend, "llm-awq") == 0) return backend;
    const char *version =
        strcmp(method, "awq") == 0 ? qd_json_as_string(look_up(objects, "version", NULL)) : NULL;
    return version ? version : qd_json_as_string(look_up(objects, "checkpoint_format", "format"));
}

static qd_status find_layout(const char *method, const char *format, qd_gptq_layout *layout) {
    for (size_t i = 0; i < QD_COUNT(layouts) && !*layout; i++)
        if (strcmp(layouts[i].method, method) == 0 && (!format || strcasecmp(layouts[i].format, format) == 0))
            *layout = layouts[i].layout;
    if (*layout) return QD_OK;
    return qd_fail(
        "the model is quantized by '%s' in the layout '%s', which qdist cannot decode; start from the "
        "float model, or from a release in GPTQ's or AWQ's usual layout",
        method, format ? format : method);
}

/* They are keyed by Python's regular expressions. The shapes tell a module's own bits and groups instead. */
static void heed_overrides(json_object *overrides, qd_gptq_settings *settings) {
    if (!json_object_is_type(overrides, json_type_object)) return;
    json_object_object_foreach(overrides, modules, own) {
        (void)modules;
        if (qd_json_get(own, "bits", json_type_int)) settings->bits = 0;
        settings->groups_differ |= qd_json_get(own, "group_size", json_type_int) != NULL;
        settings->is_symmetric &= qd_json_get_flag(own, "sym", true);
        settings->may_be_ordered |= qd_json_get_flag(own, "desc_act", false);
        settings->needs_g_idx &= qd_json_get_flag(own, "desc_act", true);
    }
}

static qd_status interpret(json_object *const *objects, qd_gptq_settings *settings) {
    size_t first = 0;
    while (first < N_PLACES - 1 && !objects[first]) first++;
    const char *method = qd_json_as_string(look_up(objects, "quant_method", NULL));
    if (!method) method = places[first].method;
    QD_TRY_IN(find_layout(method, find_format(objects, method), &settings->layout), "%s", places[first].file);
    int64_t group = json_object_get_int64(look_up(objects, "group_size", "q_group_size"));
    json_object *sym = look_up(objects, "sym", NULL), *zero_point = look_up(objects, "zero_point", NULL),
                *desc_act = look_up(objects, "desc_act", NULL);
    settings->bits = json_object_get_uint64(look_up(objects, "bits", "w_bit"));
    settings->group = group < 0 ? UINT64_MAX : (uint64_t)group;
    settings->is_symmetric = zero_point ? !json_object_get_boolean(zero_point) : json_object_get_boolean(sym);
    settings->may_be_ordered = !desc_act || json_object_get_boolean(desc_act);
    settings->needs_g_idx = settings->layout < QD_AWQ_GEMM && json_object_get_boolean(desc_act) &&
                            !json_object_get_boolean(look_up(objects, "static_groups", NULL));
    heed_overrides(look_up(objects, "dynamic", "extra_config"), settings);
    return QD_OK;
}

qd_status qd_read_gptq_settings(const qd_model *model, json_object *quantization,
                                qd_gptq_settings *settings) {
    json_object *objects[N_PLACES] = {quantization};
    qd_status status = QD_OK;
    *settings = (qd_gptq_settings){0};
    for (size_t i = 1; i < N_PLACES && status == QD_OK; i++)
        status = qd_load_json_file(model, places[i].file, &objects[i]);
    if (status == QD_OK) status = interpret(objects, settings);
    for (size_t i = 1; i < N_PLACES; i++) json_object_put(objects[i]);
    return status;
}
