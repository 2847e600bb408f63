#include "small_tensor.h"

#include "access.h"
#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "leaves.h"

#include <string.h>

qd_status qd_load_small_tensor(const qd_tensor *tensor, qd_text *bytes) {
    const qd_array *array = tensor->parts;
    uint64_t n_bytes = qd_array_bytes(array);
    if (!qd_is_none(tensor->scheme) || n_bytes > QD_MIB)
        return qd_fail("tensor '%s': it is quantized, or passes the limit of 1 MiB; use the original",
                       tensor->name);
    qd_text_repeat(bytes, '\0', n_bytes);
    qd_text_add(bytes, "");
    QD_TRY(qd_text_status(bytes));
    if (n_bytes == 0) return QD_OK;
    char *read = bytes->data + bytes->length - n_bytes;
    bool has_crcs = qd_reads_crcs_once(array);
    uint32_t difference = has_crcs ? qd_expected_crc(array) : 0;
    qd_access *access = NULL;
    qd_status status = qd_access_open(&access, 4 * QD_MIB, false, true);
    if (status == QD_OK)
        status = qd_access_read(access, array, 0, n_bytes, read, has_crcs ? &difference : NULL);
    qd_access_close(access);
    QD_TRY(status);
    if (difference == 0 && (!tensor->checksums || tensor->checksums->stored == qd_checksum_of(read, n_bytes)))
        return QD_OK;
    return qd_fail("tensor '%s': wrong checksum; " QD_DAMAGED, tensor->name);
}
