/* The sampling that llama.cpp's programs start from. */
#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "hf_config.h"
#include "llama_cpp.h"
#include "recall.h"

#include <math.h>

#define SAMPLING "general.sampling."

/* transformers applies the temperature before it cuts the tail off, and llama.cpp by default after. */
#define SEQUENCE "penalties;dry;top_n_sigma;temperature;top_k;top_p;min_p;typ_p;xtc"

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, PENALTY, N_SETTINGS };

/* The defaults are transformers', which it leaves out of the file and llama.cpp does not share. */
static const struct {
    const char *key, *entry;
    double usual;
} settings[N_SETTINGS] = {
    [TEMPERATURE] = {.key = "temperature", .entry = SAMPLING "temp", .usual = 1},
    [TOP_K] = {.key = "top_k", .entry = SAMPLING "top_k", .usual = 50},
    [TOP_P] = {.key = "top_p", .entry = SAMPLING "top_p", .usual = 1},
    [MIN_P] = {.key = "min_p", .entry = SAMPLING "min_p", .usual = 0},
    [PENALTY] = {.key = "repetition_penalty", .entry = SAMPLING "penalty_repeat", .usual = 1},
};

static void put_integer(qd_text *entries, const char *key, double value) {
    qd_gguf_put(entries, key, QD_GGUF_I32, &(int32_t){(int32_t)fmax(0, value)});
}

static qd_status describe(const json_object *config, bool is_own_file, uint64_t context, qd_text *entries) {
    double values[N_SETTINGS];
    bool samples = false, is_given = qd_json_get(config, "do_sample", json_type_boolean) != NULL;
    for (size_t i = 0; i < N_SETTINGS; i++) {
        values[i] = qd_setting(config, settings[i].key, settings[i].usual);
        if (!(fabs(values[i]) <= INT32_MAX))
            return qd_fail("%s is not a number in range, without quotes; mend it", settings[i].key);
        /* A file that tunes the sampling and lacks do_sample means it to be used, as vLLM does. */
        samples |= i != PENALTY && values[i] != settings[i].usual;
    }
    QD_TRY(qd_read_flag(config, "do_sample", &samples));
    if (samples) {
        qd_gguf_put_text(entries, SAMPLING "sequence", SEQUENCE);
        qd_gguf_put_float(entries, settings[TEMPERATURE].entry, (float)values[TEMPERATURE]);
        put_integer(entries, settings[TOP_K].entry, values[TOP_K]);
        qd_gguf_put_float(entries, settings[TOP_P].entry, (float)values[TOP_P]);
        qd_gguf_put_float(entries, settings[MIN_P].entry, (float)values[MIN_P]);
    } else if (is_given && is_own_file) { /* an older config.json lists every default, chosen or not */
        qd_gguf_put_float(entries, settings[TEMPERATURE].entry, 0);
    }
    if (values[PENALTY] == 1) return QD_OK;
    qd_gguf_put_float(entries, settings[PENALTY].entry, (float)values[PENALTY]);
    put_integer(entries, SAMPLING "penalty_last_n", (double)context);
    return QD_OK;
}

qd_status qd_describe_sampling(const qd_model *model, const json_object *config, uint64_t context,
                               qd_text *entries) {
    json_object *own;
    QD_TRY(qd_load_json_file(model, QD_GENERATION_CONFIG, &own));
    qd_status status = describe(own ? own : config, own != NULL, context, entries);
    if (status != QD_OK) qd_prefix_message("%s", own ? QD_GENERATION_CONFIG : QD_HF_CONFIG);
    json_object_put(own);
    return status;
}

/* transformers takes no token ids from config.json if there is this file. */
qd_status qd_restore_sampling(qd_model *model, const qd_text *entries) {
    qd_settings file = {.config = json_object_new_object()};
    QD_NEED(file.config);
    qd_status status = qd_recall_token_ids(entries, &file);
    double temperature = qd_gguf_find_number(entries, settings[TEMPERATURE].entry, NAN);
    size_t n_found = 0;
    for (size_t i = 0; status == QD_OK && i < N_SETTINGS; i++) {
        double value = qd_gguf_find_number(entries, settings[i].entry, NAN);
        if (!(value >= 0 && value <= INT32_MAX) || (i != PENALTY && temperature <= 0)) continue;
        status = i == TOP_K ? qd_suggest(&file, settings[i].key, "%.0f", value)
                            : qd_suggest(&file, settings[i].key, "%s", qd_float_figure(value).text);
        if (status == QD_OK && i != PENALTY) status = qd_suggest(&file, "do_sample", "true");
        n_found++;
    }
    qd_text text = {0};
    qd_json_add_file(&text, file.config);
    if (status == QD_OK && n_found) status = qd_add_side_text(model, QD_GENERATION_CONFIG, &text);
    qd_text_free(&text);
    json_object_put(file.config);
    return status;
}
