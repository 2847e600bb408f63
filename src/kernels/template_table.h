/* Stamps out a level's kernels and its table. See level.h. */
#include "template_checksum.h"
#include "template_convert.h"
#include "template_decode.h"
#include "template_encode.h"
#include "template_interleave.h"
#include "template_measure.h"
#include "template_multiply.h"
#include "template_pool.h"
#include "template_search.h"
#include "template_spans.h"
#include "template_sum.h"
#include "template_update.h"
#include "template_weighted.h"

const qd_kernel_table LEVEL_TABLE = {
    .reach = reach,
    .reach_runs = reach_runs,
    .try_scales = try_scales,
    .try_weighted = try_weighted,
    .encode = encode,
    .decode = decode,
    .interleave = interleave,
    .bound_columns = bound_columns,
    .search_spans = search_spans,
    .convert = convert,
    .add_rows = add_rows,
    .sum_terms = sum_terms,
    .measure = measure,
    .multiply = multiply,
    .add_product = add_product,
    .transpose_matrix = transpose_matrix,
    .checksum_start = checksum_start,
    .checksum_add = checksum_add,
    .checksum_value = checksum_value,
    .checksum_of = checksum_of,
};
