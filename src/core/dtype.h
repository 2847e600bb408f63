/* Element types, named as safetensors names them. */
#ifndef QD_DTYPE_H
#define QD_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    QD_BOOL,
    QD_U8,
    QD_I8,
    QD_U16,
    QD_I16,
    QD_U32,
    QD_I32,
    QD_U64,
    QD_I64,
    QD_F16,
    QD_BF16,
    QD_F32,
    QD_F64,
    QD_C64,
    QD_F8_E4M3,
    QD_F8_E5M2,
    QD_F8_E4M3FNUZ,
    QD_F8_E5M2FNUZ,
    QD_F8_E8M0,
    QD_F4,
    QD_F6_E2M3,
    QD_F6_E3M2,
    QD_N_DTYPES
} qd_dtype;

const char *qd_dtype_name(qd_dtype dtype);
bool qd_dtype_from_name(const char *name, qd_dtype *dtype);
unsigned qd_dtype_bits(qd_dtype dtype);

/* Bytes of `n_elements`, rounded up. The model's limit on elements keeps this from overflowing. */
uint64_t qd_dtype_bytes(qd_dtype dtype, uint64_t n_elements);

/* F16, BF16, F32 and F64: the types whose values the schemes compute with. */
bool qd_dtype_is_wide_float(qd_dtype dtype);

bool qd_dtype_is_integer(qd_dtype dtype);

#endif
