/* Refuses a scheme that is unknown, or that the output cannot hold, and names the nearest one that it can. */
#ifndef QD_SCHEME_ADVICE_H
#define QD_SCHEME_ADVICE_H

#include "command.h"

/* Whether this is exactly the name of a scheme or of a mix. */
bool qd_names_scheme(const char *word);

/* Once all options are in, since the advice depends on the output. `format` is NULL if the command line does
 * not tell it. */
qd_status qd_check_schemes(const qd_arguments *arguments, const qd_format *format);

#endif
