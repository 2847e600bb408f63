/* What reading an array costs and checks, which its stored arrays decide. */
#ifndef QD_LEAVES_H
#define QD_LEAVES_H

#include "expr.h"

/* Visits the CRC of each box that has one, as often as the array uses that box. Those of covered pools
 * (stripes.h) are left out. */
qd_status qd_each_crc(const qd_array *array, qd_status (*visit)(void *context, qd_crc *crc), void *context);

/* Whether reading the array once reads every byte that those CRCs cover, once. */
bool qd_reads_crcs_once(const qd_array *array);

/* Whether reading the array once reads its pieces of covered pools once, and nothing else that has a CRC. */
bool qd_reads_pieces_once(const qd_array *array);

/* What the shares of such a reading XOR to. */
uint32_t qd_expected_crc(const qd_array *array);

/* Whether reading consecutive elements means many small reads, or going back in a compressed stream. */
bool qd_is_scattered(const qd_array *array);

/* Whether one stored element stands for several. */
bool qd_is_repeated(const qd_array *array);

/* How many stored bytes its elements stand for. */
uint64_t qd_source_bytes(const qd_array *array);

/* Whether it decodes a quantized tensor. */
bool qd_decodes(const qd_array *array);

/* The most memory that a tensor of a whole scheme takes while the array is evaluated. */
uint64_t qd_whole_bytes(const qd_array *array);

/* Elements, counted in C order. */
typedef struct {
    uint64_t first, end;
} qd_run;

#define QD_EVERY_ELEMENT ((qd_run){0, UINT64_MAX})

/* A run of an input that holds all that reading `run` of the array touches there. */
qd_run qd_input_run(const qd_array *array, size_t input, qd_run run);

/* Where in its input a view finds an entry of its first `n_outer_axes` axes, counted in C order. */
uint64_t qd_view_place(const qd_expr *view, size_t n_outer_axes, uint64_t entry);

/* Visits the runs of bytes under CRCs, by their offsets in the store, that reading the array once reads. If
 * it clears *is_traced, they are not known or are too many, and those that it has visited mean nothing. */
typedef qd_status qd_run_visitor(void *context, qd_crc *crc, qd_run bytes);
qd_status qd_each_crc_run(const qd_array *array, qd_run_visitor *visit, void *context, bool *is_traced);

#endif
