/* A spec is a scheme with its options, such as `int4:group=64`, parsed. src/schemes/scheme.h reads and prints
 * it. It names its scheme by number, so its bytes mean the same on every rank. Tensors share it by pointer.
 */
#ifndef QD_SPEC_H
#define QD_SPEC_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef enum { QD_ANY_AXIS, QD_DOWN_COLUMNS /* axis=0 */, QD_ALONG_ROWS /* axis=1 */ } qd_group_axis;

enum { QD_SPEC_MAX_CORES = 4 };

/* An option that is not given is 0. */
typedef struct qd_spec {
    const struct qd_spec *next; /* in a list S,S... of a recipe or a choice; a tensor's spec has none */

    uint8_t row;  /* of the scheme table */
    uint8_t axis; /* a qd_group_axis */
    bool is_asymmetric, is_transposed;
    uint32_t block;
    uint64_t group;

    struct {
        double ratio, error;
        uint64_t p[QD_SPEC_MAX_CORES];
        uint32_t q[QD_SPEC_MAX_CORES], ranks[QD_SPEC_MAX_CORES - 1];
        uint32_t n_patch_slots, n_patch_lines;
        uint8_t n_cores, core_type;
        bool is_reordered, is_sampled;
    } train;
} qd_spec;

_Static_assert(sizeof(qd_spec) == 112, "specs are compared as bytes, so they must have no padding");

extern const qd_spec qd_spec_none;

static inline bool qd_same_spec(const qd_spec *a, const qd_spec *b) {
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

/* `none`, and not a list that starts with it. */
static inline bool qd_is_none(const qd_spec *spec) {
    return spec->row == 0 && !spec->next;
}

#endif
