/* A scheme says how a matrix is stored: as which parts, and how values become parts and come back.
 * Most schemes are *streamed*: a region of the matrix has a region in each part. In a *whole* scheme, any row
 * needs all of every part, and the parts come from a fitter (src/fit).
 * Everything here is local, allocates nothing and is safe to call from several threads. */
#ifndef QD_SCHEME_H
#define QD_SCHEME_H

#include "dtype.h"
#include "grid.h"
#include "spec.h"
#include "status.h"

#include <stddef.h>

enum { QD_MAX_PARTS = 8, QD_SCHEME_TEXT_BYTES = 160, QD_BUFFER_ALIGNMENT = 64 };

/* A tensor as the schemes see it. */
typedef struct {
    qd_dtype dtype;
    qd_extent view;
    bool inputs_first;       /* each column, not each row, feeds one output: GPT-2's Conv1D */
    bool has_touchy_columns; /* errors in a few columns outweigh the rest: GPT-2's tied embedding */
    bool is_singled_out;     /* a rule names it, so its options hold whatever they cost */
} qd_matrix;

/* One stored array. `width` of its elements in a row stand for `per` values of the view. Both are 0 in a
 * whole scheme. */
typedef struct {
    const char *name;
    qd_dtype dtype;
    qd_extent extent;
    qd_extent per;
    uint64_t width;
    bool is_common; /* to all cells, so that each of them gives it the same bytes */
} qd_part_layout;

/* Squared Frobenius norms of (decoded - source) and of the source, over finite source values. */
typedef struct {
    double difference, source;
} qd_error_sums;

typedef struct qd_scheme qd_scheme;

/* A scheme fitted to one matrix. It owns nothing and may be copied. */
typedef struct {
    const qd_scheme *scheme;
    /* With only the options that differ from the defaults. Opening it, or its text, for the same dtype and
     * view with no hint set gives the same codec, in every later version too. */
    qd_spec spec;
    qd_matrix matrix;
    qd_extent cell; /* what is encoded together: at least 1 x 1, at most 2^20 values */
    size_t n_parts;
    qd_part_layout parts[QD_MAX_PARTS];
    uint64_t state_bytes, scratch_bytes; /* of a whole scheme */

    float peak; /* the matrix's largest finite magnitude, which the caller sets if the scheme needs it */

    /* How much the error in each column counts, which the caller may set before it encodes a region. `values`
     * has the region's columns for each set that it meets; a set is for that many rows of the view. */
    struct {
        const float *values;
        uint64_t set_rows;
    } importance;

    bool is_fallback; /* of the scheme that was asked for */

    /* The spec leaves the shape to a search. The one part only stands for the most that may be stored. */
    bool is_open;
    double max_error; /* that the search must meet, or 0 */
} qd_codec;

typedef struct qd_options qd_options;

typedef struct {
    char text[QD_SCHEME_TEXT_BYTES];
} qd_scheme_text;

/* A sink holds the plain schemes, and a set of these. */
typedef enum {
    QD_SCALED_SCHEMES = 1, /* codes, and a scale for each group */
    QD_BLOCK_SCHEMES = 2,  /* GGUF's */
    QD_MARIAN_SCHEMES = 4,
    QD_TRAIN_SCHEMES = 8,
    QD_PACKED_FP4_SCHEMES = 16, /* compressed-tensors' */
} qd_scheme_family;

/* A value is step * level + offset, for a level from `lowest` to `highest` or that entry of an alphabet. */
typedef struct {
    int lowest, highest;
    const int8_t *alphabet; /* ascends; or NULL */
} qd_levels;

struct qd_scheme {
    const char *name;
    const char *options_help; /* "[:group=N]", or "" */
    const char *summary;      /* for --help: at most 60 characters */
    bool is_plain;            /* its one part is an ordinary tensor, which any format can hold */
    qd_scheme_family family;  /* of any other */
    bool needs_peak;          /* to encode, or to tell whether values reach the next figure */
    float saturates_at;       /* if it clips larger magnitudes, or else 0 */
    bool heeds_importance;
    bool codes_runs;           /* of values together, so that rounding need not keep their order of size */
    uint64_t block_cols;       /* if not 0, a matrix whose columns are no multiple of this gets */
    const qd_spec *fallback;   /* this scheme instead */
    const qd_spec *transposed; /* whose parts are these, transposed, for the transposed matrix; or NULL */
    const void *details;       /* for callbacks that several schemes share */

    /* Only for a scheme with options: reads them into a spec that has none yet, and appends their text. */
    qd_status (*parse)(qd_options *options, qd_spec *spec);
    void (*print)(const qd_spec *spec, qd_scheme_text *text);

    /* Fills in the cell and parts of a codec whose scheme, spec and matrix are set, and settles the options
     * that depend on the matrix. */
    qd_status (*configure)(qd_codec *codec);

    /* `region` is made of whole cells, except at the view's edges. `values` holds it densely, as the matrix's
     * dtype or as F32. parts[i] receives qd_part_region(i, region) densely. Adds to *sums, comparing with
     * what decoding to F32 gives. Fails on a value that the scheme cannot hold; the message gives the cause
     * alone. */
    qd_status (*encode)(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                        void *const parts[], qd_error_sums *sums);

    /* The reverse, for any region at all, into the matrix's dtype or F32. What was finite stays finite. */
    void (*decode)(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype);

    /* Optional, for a scheme whose every encoder rounds each value to its nearest code: what the region's
     * `values` become when they are rounded so with the scales in `parts`. Returns false if encoders may
     * refit a scale afterwards, and so miss the nearest by a little. */
    bool (*round_again)(const qd_codec *codec, qd_region region, const void *const parts[],
                        const float *values, float *nearest);
    /* Optional, for a scheme in which any value may take any level. The first gives each value's step and
     * offset. The second keeps those, and stores other levels, which count from the lowest. */
    qd_levels (*list_steps)(const qd_codec *codec, qd_region region, const void *const parts[], float *steps,
                            float *offsets);
    void (*put_levels)(const qd_codec *codec, qd_region region, const uint8_t *levels, void *const parts[]);

    /* A whole scheme has these two in place of `encode` and `decode`. `prepare` fills in `state`, which may
     * point into the parts, and fails on parts that contradict each other. The parts need no alignment. */
    qd_status (*prepare)(const qd_codec *codec, const void *const parts[], void *state);

    /* The rows exist. `scratch` belongs to one thread and one state, starts as zeros and is kept between
     * calls. It and `state` are aligned to 64 bytes. */
    void (*decode_rows)(const void *state, qd_row_list rows, float *values, void *scratch);

    /* Some values of a part of narrow factors as F32, with their scales multiplied in. */
    void (*widen)(const void *state, size_t part, uint64_t first, size_t n_values, float *values);
};

static inline bool qd_is_whole(const qd_codec *codec) {
    return codec->scheme->prepare != NULL;
}

static inline size_t qd_streamed_parts(const qd_codec *codec) {
    return qd_is_whole(codec) ? 0 : codec->n_parts;
}

/* Ends with NULL. Those that no option names lie beyond it, where only a spec's row finds them. */
extern const qd_scheme *const qd_schemes[];
#define QD_UNKNOWN_SCHEME "unknown scheme" /* starts the message that lists them */

/* Keeps the bytes of any dtype. */
extern const qd_scheme qd_scheme_none;

/* The other schemes, and the spec of each without options. */
#define SCHEME(name)                                                                                         \
    extern const qd_scheme qd_scheme_##name;                                                                 \
    extern const qd_spec qd_spec_##name;
#include "scheme_table.h"
#include "source_scheme_table.h"
#undef SCHEME

static inline const qd_scheme *qd_scheme_of(const qd_spec *spec) {
    return qd_schemes[spec->row];
}

/* `families` is a set of qd_scheme_family. */
static inline bool qd_is_among(const qd_spec *spec, unsigned families) {
    return (qd_scheme_of(spec)->family & families) != 0;
}

/* One scheme, not a list. QD_USAGE, with the choices, for an unknown scheme or option or a bad value. */
qd_status qd_spec_parse(const char *text, qd_spec *spec);

/* Of the first scheme, if it is a list. */
qd_scheme_text qd_spec_text(const qd_spec *spec);

/* The shared spec of the same scheme without options. */
const qd_spec *qd_bare_spec(const qd_spec *spec);

/* Fails where the scheme cannot take this matrix. A cast to the matrix's own dtype opens as `none`, and a
 * scheme whose blocks do not fit as its fallback. */
qd_status qd_codec_open(qd_codec *codec, const qd_spec *spec, qd_matrix matrix);

/* The elements of a part that hold `region` of the view. */
qd_region qd_part_region(const qd_part_layout *part, qd_region region);

uint64_t qd_part_bytes(const qd_part_layout *part, qd_region region);

uint64_t qd_codec_bytes(const qd_codec *codec);

/* Adds the error of `decoded` against `source`, each of a wide float type. Equal values, and two NaNs, differ
 * by nothing; any other pair with a non-finite member makes the difference infinite. */
void qd_measure_error(const void *source, qd_dtype source_dtype, const void *decoded, qd_dtype decoded_dtype,
                      size_t n_values, qd_error_sums *sums);

/* Adds each column of a dense matrix of a wide float type to its sum. */
void qd_add_columns(const void *values, qd_dtype dtype, qd_extent extent, double *sums);

/* ||difference|| / ||source||, and 0 where nothing differs. */
double qd_relative_error(qd_error_sums sums);

#endif
