/* Torch's names for element types and for the classes of their storages. */
#include "torch_dtypes.h"

#include "arithmetic.h"
#include "torch.h"

#include <string.h>

/* Types newer than these classes lie in untyped storages. */
static const struct {
    const char *name, *storage_class;
} dtypes[QD_N_DTYPES] = {
    [QD_BOOL] = {"bool", "BoolStorage"},
    [QD_U8] = {"uint8", "ByteStorage"},
    [QD_I8] = {"int8", "CharStorage"},
    [QD_U16] = {"uint16"},
    [QD_I16] = {"int16", "ShortStorage"},
    [QD_U32] = {"uint32"},
    [QD_I32] = {"int32", "IntStorage"},
    [QD_U64] = {"uint64"},
    [QD_I64] = {"int64", "LongStorage"},
    [QD_F16] = {"float16", "HalfStorage"},
    [QD_BF16] = {"bfloat16", "BFloat16Storage"},
    [QD_F32] = {"float32", "FloatStorage"},
    [QD_F64] = {"float64", "DoubleStorage"},
    [QD_C64] = {"complex64", "ComplexFloatStorage"},
    [QD_F8_E4M3] = {"float8_e4m3fn"},
    [QD_F8_E5M2] = {"float8_e5m2"},
    [QD_F8_E4M3FNUZ] = {"float8_e4m3fnuz"},
    [QD_F8_E5M2FNUZ] = {"float8_e5m2fnuz"},
    [QD_F8_E8M0] = {"float8_e8m0fnu"},
};

static const struct {
    const char *name;
    qd_torch_element element;
} other_storage_classes[] = {
    {"UntypedStorage", {"uint8", 1, 1}},     {"ComplexDoubleStorage", {"complex128", 16, 8}},
    {"QInt8Storage", {"qint8", 1, 1}},       {"QUInt8Storage", {"quint8", 1, 1}},
    {"QInt32Storage", {"qint32", 4, 4}},     {"QUInt4x2Storage", {"quint4x2", 1, 1}},
    {"QUInt2x4Storage", {"quint2x4", 1, 1}},
};

static const char *last_component(const char *global) {
    const char *dot = strrchr(global, '.');
    return dot ? dot + 1 : global;
}

qd_status qd_torch_dtype(const char *global, qd_dtype *dtype) {
    if (!global) return qd_fail("it has no dtype; the checkpoint is damaged, so save it again");
    for (int i = 0; i < QD_N_DTYPES; i++)
        if (dtypes[i].name && strcmp(last_component(global), dtypes[i].name) == 0)
            return *dtype = (qd_dtype)i, QD_OK;
    return qd_fail("qdist does not read the dtype %s; save it as another, with .to() or .view()", global);
}

qd_status qd_torch_dtype_name(qd_dtype dtype, const char **name) {
    if ((*name = dtypes[dtype].name)) return QD_OK;
    return qd_fail(
        "torch has no dtype for single %s values; leave it out with --exclude, or write safetensors",
        qd_dtype_name(dtype));
}

const char *qd_torch_storage_class(qd_dtype dtype) {
    return dtypes[dtype].storage_class;
}

qd_status qd_torch_storage_element(const char *global, qd_torch_element *element) {
    const char *name = last_component(global);
    for (int i = 0; i < QD_N_DTYPES; i++) {
        if (!dtypes[i].storage_class || strcmp(name, dtypes[i].storage_class) != 0) continue;
        unsigned n_bytes = qd_dtype_bits((qd_dtype)i) / 8;
        *element = (qd_torch_element){dtypes[i].name, n_bytes, i == QD_C64 ? n_bytes / 2 : n_bytes};
        return QD_OK;
    }
    for (size_t i = 0; i < QD_COUNT(other_storage_classes); i++)
        if (strcmp(name, other_storage_classes[i].name) == 0)
            return *element = other_storage_classes[i].element, QD_OK;
    return qd_fail("it has a storage of the unknown class %s; save it again with plain tensors", global);
}
