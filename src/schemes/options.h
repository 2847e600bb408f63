/* The options after a scheme's name, as in `int4:group=64:asym`. Every failure is QD_USAGE. */
#ifndef QD_OPTIONS_H
#define QD_OPTIONS_H

#include "scheme.h"

enum { QD_MAX_OPTIONS = 12 };

typedef struct {
    const char *text; /* "key" or "key=value", not terminated */
    size_t length, key_length;
    bool was_read;
} qd_option;

struct qd_options {
    const qd_scheme *scheme;
    size_t n_given;
    qd_option given[QD_MAX_OPTIONS];
};

/* `text` is what follows the scheme's name, and must outlive `options`. */
qd_status qd_options_split(qd_options *options, const qd_scheme *scheme, const char *text);

bool qd_option_is_given(qd_options *options, const char *key);

/* These leave *value alone if the option is absent. */
qd_status qd_option_number(qd_options *options, const char *key, uint64_t least, uint64_t most,
                           uint64_t *value);
qd_status qd_option_flag(qd_options *options, const char *key, bool *value);

/* Above `above`, and at most `most`. */
qd_status qd_option_real(qd_options *options, const char *key, double above, double most, double *value);

/* The index of one of `words`, which end with NULL. */
qd_status qd_option_word(qd_options *options, const char *key, const char *const *words, size_t *value);

/* Positive numbers joined by 'x'. */
qd_status qd_option_list(qd_options *options, const char *key, uint64_t most, size_t max_values,
                         uint64_t *values, size_t *n_values);

/* Refuses the options that the scheme did not ask for. */
qd_status qd_options_finish(const qd_options *options);

/* Appends to the text. */
QD_PRINTF(2) void qd_print_option(qd_scheme_text *text, const char *format, ...);

/* Leaves the codec to a search for at most this size and, unless it is 0, this error. */
void qd_leave_open(qd_codec *codec, uint64_t max_bytes, double max_error);

#endif
