/* From Oniguruma's syntax to PCRE2's. What both read alike is copied, these are rewritten, and the rest is
 * refused, since PCRE2 would often accept it with another meaning.
 *
 *     \s         PCRE2 counts U+180E
 *     \w, \b     PCRE2 counts all numbers and, by its version, no marks
 *     \p{Han}    PCRE2 counts the punctuation that a script shares with others
 *     [a[b]]     PCRE2 has no classes within classes
 *     [a&&[^b]]  nor intersections */
#include "text_pattern.h"

#include "arithmetic.h"

#include <ctype.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define SCRIPT (PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40 ? "sc:" : "")
#define SPACES "\\p{Z}\\t-\\r\\x{85}"
#define WORDS                                                                                                \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}\\x{1f150}-\\x{1f169}\\x{"     \
    "1f170}-\\x{1f189}"
/* Outside a class, Oniguruma takes Latin-1's superscripts and fractions for letters too. */
#define BARE_WORDS WORDS "\\x{b2}\\x{b3}\\x{b9}\\x{bc}-\\x{be}"
#define WORD "[" BARE_WORDS "]"

typedef struct {
    const char *at;
    qd_text *out;
} translator;

static qd_status refuse(const translator *t) {
    return qd_fail("a pattern has syntax that qdist does not know, at '%.16s'", t->at);
}

static void copy(translator *t, size_t n_bytes) {
    qd_text_append(t->out, t->at, n_bytes);
    t->at += n_bytes;
}

static bool accept(translator *t, const char *text) {
    if (!qd_starts_with(t->at, text)) return false;
    t->at += strlen(text);
    return true;
}

static qd_status translate_property(translator *t) {
    const char *name = t->at + strlen("\\p{");
    size_t length = 0;
    while (isalpha((unsigned char)name[length])) length++;
    if (!length || name[length] != '}') return refuse(t);
    bool is_category = length <= 2 && strchr("CLMNPSZ", *name);
    copy(t, strlen("\\p{"));
    qd_text_add(t->out, is_category ? "" : SCRIPT);
    copy(t, length + 1);
    return QD_OK;
}

static qd_status translate_escape(translator *t, bool is_in_class) {
    static const struct {
        const char *escape, *outside, *inside;
    } known[] = {
        {"\\s", "[" SPACES "]", SPACES},
        {"\\S", "[^" SPACES "]", NULL},
        {"\\w", WORD, WORDS},
        {"\\W", "[^" BARE_WORDS "]", NULL},
        {"\\b", "(?:(?<=" WORD ")(?!" WORD ")|(?<!" WORD ")(?=" WORD "))", NULL},
        {"\\v", "\\x0b", "\\x0b"},
    };
    for (size_t i = 0; i < QD_COUNT(known); i++) {
        const char *meaning = is_in_class ? known[i].inside : known[i].outside;
        if (!meaning || !accept(t, known[i].escape)) continue;
        qd_text_add(t->out, meaning);
        return QD_OK;
    }
    unsigned char letter = (unsigned char)t->at[1];
    if (tolower(letter) == 'p' && t->at[2] == '{') return translate_property(t);
    if (letter == 'u' && strspn(t->at + 2, "0123456789abcdefABCDEF") >= 4) {
        qd_text_format(t->out, "\\x{%.4s}", t->at + 2);
        t->at += strlen("\\u0000");
    } else if (letter == 'x' && t->at[2] == '{' && strchr(t->at, '}')) {
        copy(t, strcspn(t->at, "}") + 1);
    } else if (letter && (!isalnum(letter) || strchr("AzZdDfnrt", letter) ||
                          (letter == 'x' && t->at[2] >= '0' && t->at[2] <= '7'))) {
        copy(t, 2);
    } else {
        return refuse(t);
    }
    return QD_OK;
}

/* Up to the bracket that closes the class, or to an intersection. */
static qd_status translate_members(translator *t) {
    if (*t->at == ']') return refuse(t);
    for (size_t depth = 0; depth || (*t->at != ']' && !qd_starts_with(t->at, "&&"));) {
        bool opens = *t->at == '[', closes = *t->at == ']';
        if (!*t->at || qd_starts_with(t->at, "&&") || (opens && strchr("^:]-", t->at[1])) ||
            (closes && (t->at[1] == '-' || t->at[-1] == '-')))
            return refuse(t);
        depth = depth + opens - closes;
        if (opens || closes)
            t->at++;
        else if (*t->at == '\\')
            QD_TRY(translate_escape(t, true));
        else
            copy(t, 1);
    }
    return QD_OK;
}

static qd_status translate_class(translator *t) {
    bool is_negated = t->at[1] == '^';
    size_t start = t->out->length;
    qd_text_add(t->out, "(?:");
    copy(t, 1 + is_negated);
    QD_TRY(translate_members(t));
    qd_text_add(t->out, "]");
    QD_TRY(qd_text_status(t->out));
    if (accept(t, "]")) {
        /* A bare class repeats without using memory. */
        t->out->length -= strlen("(?:");
        memmove(t->out->data + start, t->out->data + start + strlen("(?:"), t->out->length - start + 1);
        return QD_OK;
    }
    if (is_negated || !accept(t, "&&[")) return refuse(t);
    qd_text_add(t->out, accept(t, "^") ? "(?<![" : "(?<=[");
    QD_TRY(translate_members(t));
    qd_text_add(t->out, "]))");
    return accept(t, "]]") ? QD_OK : refuse(t);
}

static qd_status translate_group(translator *t) {
    static const char *const known[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    size_t length = strchr("?*", t->at[1]) ? 0 : 1;
    for (size_t i = 0; i < QD_COUNT(known); i++)
        if (qd_starts_with(t->at, known[i])) length = strlen(known[i]);
    if (!length) return refuse(t);
    copy(t, length);
    return QD_OK;
}

/* To Oniguruma {,2} is a count, and the signs in {1,2}+ and {2}? repeat what is before them. */
static qd_status translate_count(translator *t) {
    size_t length = 1 + strspn(t->at + 1, "0123456789,");
    if (!isdigit((unsigned char)t->at[1]) || t->at[length] != '}') return refuse(t);
    char after = t->at[length + 1];
    if (after == '+' || (after == '?' && !memchr(t->at, ',', length))) return refuse(t);
    copy(t, length + 1);
    return QD_OK;
}

static qd_status translate_item(translator *t) {
    switch (*t->at) {
    case '\\':
        return translate_escape(t, false);
    case '[':
        return translate_class(t);
    case '(':
        return translate_group(t);
    case '{':
        return translate_count(t);
    default:
        copy(t, 1);
        return QD_OK;
    }
}

/* These released patterns would scan the rest of a run again from each of its characters. The additions use
 * what the first scan has shown, and change no match. */
static const struct {
    const char *pattern, *before, *after;
} shortcuts[] = {
    {"\\d{1,3}(?=(?:\\d{3})*\\b)", "\\G(?<=\\d)\\d{3}|", "|\\d+(*SKIP)(*FAIL)"},
    {"\\s+$", "", "|[" SPACES "]+(*SKIP)(*FAIL)"},
};

qd_status qd_translate_oniguruma(const char *pattern, qd_text *out) {
    size_t i = 0;
    while (i < QD_COUNT(shortcuts) && strcmp(pattern, shortcuts[i].pattern) != 0) i++;
    qd_text_add(out, i < QD_COUNT(shortcuts) ? shortcuts[i].before : "");
    for (translator t = {.at = pattern, .out = out}; *t.at;) QD_TRY(translate_item(&t));
    qd_text_add(out, i < QD_COUNT(shortcuts) ? shortcuts[i].after : "");
    return qd_text_status(out);
}
