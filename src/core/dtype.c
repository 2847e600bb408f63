#include "dtype.h"

#include <string.h>

static const struct {
    const char *name;
    unsigned bits;
} dtypes[QD_N_DTYPES] = {
    [QD_BOOL] = {"BOOL", 8},
    [QD_U8] = {"U8", 8},
    [QD_I8] = {"I8", 8},
    [QD_U16] = {"U16", 16},
    [QD_I16] = {"I16", 16},
    [QD_U32] = {"U32", 32},
    [QD_I32] = {"I32", 32},
    [QD_U64] = {"U64", 64},
    [QD_I64] = {"I64", 64},
    [QD_F16] = {"F16", 16},
    [QD_BF16] = {"BF16", 16},
    [QD_F32] = {"F32", 32},
    [QD_F64] = {"F64", 64},
    [QD_C64] = {"C64", 64},
    [QD_F8_E4M3] = {"F8_E4M3", 8},
    [QD_F8_E5M2] = {"F8_E5M2", 8},
    [QD_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", 8},
    [QD_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", 8},
    [QD_F8_E8M0] = {"F8_E8M0", 8},
    [QD_F4] = {"F4", 4},
    [QD_F6_E2M3] = {"F6_E2M3", 6},
    [QD_F6_E3M2] = {"F6_E3M2", 6},
};

const char *qd_dtype_name(qd_dtype dtype) {
    return dtypes[dtype].name;
}

bool qd_dtype_from_name(const char *name, qd_dtype *dtype) {
    for (int i = 0; i < QD_N_DTYPES; i++) {
        if (strcmp(name, dtypes[i].name) == 0) {
            *dtype = (qd_dtype)i;
            return true;
        }
    }
    return false;
}

unsigned qd_dtype_bits(qd_dtype dtype) {
    return dtypes[dtype].bits;
}

uint64_t qd_dtype_bytes(qd_dtype dtype, uint64_t n_elements) {
    return (n_elements * dtypes[dtype].bits + 7) / 8;
}

bool qd_dtype_is_wide_float(qd_dtype dtype) {
    return dtype >= QD_F16 && dtype <= QD_F64;
}

bool qd_dtype_is_integer(qd_dtype dtype) {
    return dtype <= QD_I64;
}
