#include "h5_types.h"

#include <string.h>

bool qd_h5_has_type(qd_dtype dtype) {
    return dtype <= QD_C64;
}

static hid_t short_float(size_t n_exponent_bits) {
    size_t n_mantissa_bits = 15 - n_exponent_bits;
    hid_t type = H5Tcopy(H5T_IEEE_F32LE);
    H5Tset_fields(type, 15, n_mantissa_bits, n_exponent_bits, 0, n_mantissa_bits);
    H5Tset_size(type, 2);
    H5Tset_ebias(type, ((size_t)1 << (n_exponent_bits - 1)) - 1);
    return type;
}

/* Booleans and complex numbers follow h5py. */
static hid_t make_type(qd_dtype dtype) {
    hid_t type;
    switch (dtype) {
    case QD_BOOL:
        type = H5Tenum_create(H5T_STD_I8LE);
        H5Tenum_insert(type, "FALSE", &(int8_t){0});
        H5Tenum_insert(type, "TRUE", &(int8_t){1});
        return type;
    case QD_C64:
        type = H5Tcreate(H5T_COMPOUND, 8);
        H5Tinsert(type, "r", 0, H5T_IEEE_F32LE);
        H5Tinsert(type, "i", 4, H5T_IEEE_F32LE);
        return type;
    case QD_I8:
        return H5T_STD_I8LE;
    case QD_U16:
        return H5T_STD_U16LE;
    case QD_I16:
        return H5T_STD_I16LE;
    case QD_U32:
        return H5T_STD_U32LE;
    case QD_I32:
        return H5T_STD_I32LE;
    case QD_U64:
        return H5T_STD_U64LE;
    case QD_I64:
        return H5T_STD_I64LE;
    case QD_F16:
        return short_float(5);
    case QD_BF16:
        return short_float(8);
    case QD_F32:
        return H5T_IEEE_F32LE;
    case QD_F64:
        return H5T_IEEE_F64LE;
    default:
        return H5T_STD_U8LE;
    }
}

hid_t qd_h5_type_of(qd_dtype dtype) {
    static hid_t types[QD_N_DTYPES];
    if (types[dtype] <= 0) types[dtype] = make_type(dtype);
    return types[dtype];
}

hid_t qd_h5_memory_type(hid_t dataset) {
    hid_t stored = H5Dget_type(dataset), type = H5Tcopy(stored);
    H5T_class_t type_class = H5Tget_class(type);
    bool is_pair = type_class == H5T_COMPOUND && H5Tget_nmembers(type) == 2 &&
                   H5Tget_member_class(type, 0) == H5T_FLOAT && H5Tget_member_class(type, 1) == H5T_FLOAT;
    if (type_class == H5T_INTEGER || type_class == H5T_FLOAT || is_pair) H5Tset_order(type, H5T_ORDER_LE);
    H5Tclose(stored);
    return type;
}

bool qd_h5_dtype_of(hid_t dataset, qd_dtype *dtype) {
    hid_t type = qd_h5_memory_type(dataset);
    char declared[16];
    qd_h5_read_string(dataset, QD_H5_DTYPE, declared, sizeof declared);
    /* Keras writes BF16 as two opaque bytes. */
    bool is_known =
        H5Tget_class(type) == H5T_OPAQUE && H5Tget_size(type) == 2 && strcmp(declared, "bfloat16") == 0;
    *dtype = QD_BF16;
    for (int i = 0; !is_known && qd_h5_has_type((qd_dtype)i); i++) {
        *dtype = (qd_dtype)i;
        is_known = H5Tequal(type, qd_h5_type_of(*dtype)) > 0;
    }
    H5Tclose(type);
    qd_dtype named;
    if (is_known && *dtype == QD_U8 && qd_dtype_from_name(declared, &named) && !qd_h5_has_type(named))
        *dtype = named;
    return is_known;
}

void qd_h5_escape(qd_text *path, const char *name) {
    qd_text_add(path, "%");
    for (; *name; name++) {
        if (*name == '%' || *name == '/')
            qd_text_format(path, "%%%02X", *name);
        else
            qd_text_append(path, name, 1);
    }
}

void qd_h5_unescape(qd_text *name, const char *path) {
    qd_text_add(name, "");
    for (path++; *path; path++) {
        const char *decoded = qd_starts_with(path, "%25") ? "%" : qd_starts_with(path, "%2F") ? "/" : NULL;
        qd_text_append(name, decoded ? decoded : path, 1);
        if (decoded) path += 2;
    }
}

bool qd_h5_looks_escaped(const char *path) {
    if (*path++ != '%') return false;
    size_t length = strcspn(path, "/");
    return strspn(path, ".") == length || memmem(path, length, "%25", 3) || memmem(path, length, "%2F", 3);
}
