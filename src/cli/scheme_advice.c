/* The first number in a name is its bits, in qdist's names and in other tools': int4, Q4_K_XL, w4a16, nf4.
 * The nearest scheme is one with the same bits that is spelt almost alike, or else the output's usual scheme
 * whose bits are closest. */
#include "scheme_advice.h"

#include "arithmetic.h"
#include "spelling.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

/* Of two with the same bits, the first is advised. */
static const char *const usual_names[] = {"int8",   "int4", "fp8",      "q8_0", "q6_k", "q5_k_m", "q4_k_m",
                                          "q3_k_m", "q2_k", "intgemm8", "tt",   "bf16", "f32"};

typedef struct {
    const qd_format *format; /* or NULL for any */
    bool takes_mix;          /* only a lone --scheme does */
} place;

static const qd_scheme *scheme_named(const char *name) {
    const qd_scheme *const *scheme = qd_schemes;
    while (*scheme && strcasecmp((*scheme)->name, name) != 0) scheme++;
    return *scheme;
}

bool qd_names_scheme(const char *word) {
    return scheme_named(word) || qd_preset_named(word);
}

static bool holds(const qd_format *format, const qd_scheme *scheme) {
    if (!format || format->holds_any_scheme || scheme->is_plain) return true;
    unsigned families = format->holds_schemes;
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        if ((*runtime)->format == format) families |= (*runtime)->packs_schemes;
    bool is_fp4 = scheme == &qd_scheme_mxfp4 || scheme == &qd_scheme_nvfp4;
    return (families & (scheme->family | (is_fp4 ? QD_PACKED_FP4_SCHEMES : 0))) != 0;
}

/* The name itself, a mix's base where no mix will do, or NULL if the output holds neither. */
static const char *name_for(place where, const char *name) {
    const qd_scheme *scheme = scheme_named(name);
    if (scheme) return holds(where.format, scheme) ? name : NULL;
    scheme = qd_scheme_of(qd_preset_named(name)->scheme);
    if (!holds(where.format, scheme)) return NULL;
    return where.takes_mix && holds(where.format, &qd_scheme_q4_k) ? name : scheme->name;
}

static long bits_of(const char *name) {
    return strtol(name + strcspn(name, DIGITS), NULL, 10);
}

static void offer(qd_nearest_word *nearest, place where, const char *name) {
    if (bits_of(name) == bits_of(nearest->typed) && name_for(where, name)) qd_offer_word(nearest, name);
}

static const char *spelt_alike(place where, const char *typed) {
    /* As in float16 and bfloat16. */
    const char *rest = strcasestr(typed, "float");
    qd_scheme_text shortened;
    if (rest)
        snprintf(shortened.text, sizeof shortened.text, "%.*sf%s", (int)(rest - typed), typed,
                 rest + strlen("float"));
    qd_nearest_word nearest = {.typed = rest ? shortened.text : typed};
    for (const qd_runtime *const *runtime = qd_runtimes; *runtime; runtime++)
        for (const qd_preset *preset = (*runtime)->presets; preset && preset->name; preset++)
            offer(&nearest, where, preset->name);
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        offer(&nearest, where, (*scheme)->name);
    return nearest.best ? name_for(where, nearest.best) : NULL;
}

static const char *usual_for_bits(place where, long bits) {
    const char *best = NULL;
    for (size_t i = 0; i < QD_COUNT(usual_names); i++) {
        const char *name = name_for(where, usual_names[i]);
        if (name && bits_of(name) && (!best || labs(bits_of(name) - bits) < labs(bits_of(best) - bits)))
            best = name;
    }
    return best;
}

static void add_advice(place where, const char *typed) {
    const char *nearest = spelt_alike(where, typed);
    if (!nearest && bits_of(typed)) nearest = usual_for_bits(where, bits_of(typed));
    qd_set_message("%s; the %s", qd_message(), nearest ? "nearest" : "usual ones");
    if (where.format) qd_set_message("%s for %s", qd_message(), where.format->name);
    qd_set_message("%s %s %s", qd_message(), nearest ? "is" : "are", nearest ? nearest : "");
    for (size_t i = 0, n_listed = 0; !nearest && i < QD_COUNT(usual_names); i++) {
        const char *name = name_for(where, usual_names[i]);
        if (name) qd_set_message("%s%s%s", qd_message(), n_listed++ ? ", " : "", name);
    }
}

/* `list` is S,S..., and one of them is unknown. */
static qd_scheme_text find_unknown(const char *list) {
    qd_scheme_text name = {0};
    for (const char *at = list; at; at = strchr(at, ',')) {
        at += strspn(at + (*at == ','), " ") + (*at == ',');
        snprintf(name.text, sizeof name.text, "%.*s", (int)qd_min(strcspn(at, ":, "), sizeof name.text), at);
        if (!scheme_named(name.text)) break;
    }
    return name;
}

static qd_status refuse_unknown(const qd_arguments *arguments, const qd_format *format) {
    const char *value = arguments->unknown_scheme.value;
    bool is_rule = arguments->unknown_scheme.is_in_rule;
    qd_scheme_text name = find_unknown(is_rule ? strchr(value, '=') + 1 : value);
    qd_set_message("%s '%s': ", is_rule ? "--rule" : "--scheme", value);
    if (strchr(name.text, '='))
        return qd_fail_usage("%sa scheme's options follow a colon, as in int4:group=64", qd_message());
    if (qd_preset_named(name.text))
        qd_set_message("%s%s is a mix of schemes, which only --scheme takes, and with no list or options",
                       qd_message(), name.text);
    else
        qd_set_message("%s" QD_UNKNOWN_SCHEME " '%s'", qd_message(), name.text);
    add_advice((place){.format = format, .takes_mix = !is_rule && !strpbrk(value, ",:")}, name.text);
    return qd_fail_usage("%s, and `qdist --help` lists all", qd_message());
}

static qd_status refuse_unheld(place where, const char *name, const qd_scheme *scheme) {
    qd_set_message("the %s format cannot hold the scheme %s", where.format->name, name);
    add_advice(where, name);
    qd_set_message("%s. To keep %s, write a .qd archive", qd_message(), name);
    for (const qd_format *const *other = qd_formats; *other; other++)
        if ((*other)->lay_out && !(*other)->holds_any_scheme && holds(*other, scheme))
            return qd_fail_usage("%s or use --to %s", qd_message(), (*other)->name);
    return QD_USAGE;
}

static qd_status check_held(place where, const qd_spec *list) {
    for (const qd_spec *spec = list; spec; spec = spec->next) {
        const qd_scheme *scheme = qd_scheme_of(spec);
        if (!holds(where.format, scheme)) return refuse_unheld(where, scheme->name, scheme);
    }
    return QD_OK;
}

qd_status qd_check_schemes(const qd_arguments *arguments, const qd_format *format) {
    const qd_recipe *recipe = &arguments->recipe;
    if (arguments->unknown_scheme.value) return refuse_unknown(arguments, format);
    place lone = {.format = format, .takes_mix = recipe->scheme && !recipe->scheme->next};
    const qd_preset *mix =
        recipe->preset && !recipe->preset->names_type && !recipe->is_pure ? recipe->preset : NULL;
    if (mix && !holds(format, &qd_scheme_q4_k)) return refuse_unheld(lone, mix->name, &qd_scheme_q4_k);
    QD_TRY(check_held(lone, recipe->scheme));
    for (size_t i = 0; i < recipe->rules.count; i++)
        QD_TRY(check_held((place){.format = format}, recipe->rules.items[i].scheme));
    return QD_OK;
}
