#include "loaded.h"

#include "arithmetic.h"
#include "at_tensor.h"
#include "checksum.h"

qd_status qd_loaded_read(qd_loaded *loaded, qd_access *access, const qd_tensor *tensor, const qd_codec *codec,
                         bool is_output) {
    if (qd_loaded_holds(loaded, NULL, tensor->name)) return QD_OK;
    QD_TRY(qd_loaded_allocate(loaded, codec));
    for (size_t i = 0; i < codec->n_parts; i++) {
        const qd_array *part = &tensor->parts[i];
        uint64_t n_bytes = qd_part_bytes(&codec->parts[i], qd_whole(codec->matrix.view));
        qd_status status = is_output ? qd_access_read_back(access, part, 0, n_bytes, loaded->parts[i])
                                     : qd_access_read(access, part, 0, n_bytes, loaded->parts[i], NULL);
        QD_TRY(qd_at_tensor(status, tensor->name));
    }
    return qd_loaded_prepare_read(loaded, tensor->parts->store, tensor->name);
}

static qd_status write_part(const qd_loaded *loaded, size_t index, qd_access *access, const qd_array *part,
                            qd_checksum *checksum) {
    const qd_codec *codec = &loaded->codec;
    bool is_widened = part->dtype != codec->parts[index].dtype;
    /* MPI-IO counts bytes in an int. */
    uint64_t step_bytes =
        is_widened ? qd_loaded_rows(codec) * codec->cell.n_cols * sizeof(float) : 1024 * QD_MIB;
    for (uint64_t done = 0, n_bytes = qd_array_bytes(part), n; done < n_bytes; done += n) {
        n = qd_min(n_bytes - done, step_bytes);
        if (is_widened)
            codec->scheme->widen(loaded->state, index, done / sizeof(float), n / sizeof(float), loaded->rows);
        const char *bytes = is_widened ? (char *)loaded->rows : (char *)loaded->parts[index] + done;
        qd_checksum_add(checksum, bytes, n);
        QD_TRY(qd_access_write(access, part, done, n, bytes));
    }
    return QD_OK;
}

qd_status qd_loaded_write(const qd_loaded *loaded, qd_access *access, const qd_tensor *tensor,
                          uint32_t *written) {
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    for (size_t i = 0; i < tensor->n_parts; i++)
        QD_TRY(qd_at_tensor(write_part(loaded, i, access, &tensor->parts[i], &checksum), tensor->name));
    *written = (uint32_t)qd_checksum_value(&checksum);
    return QD_OK;
}

qd_status qd_loaded_sum_output(qd_access *access, const qd_tensor *tensor, uint32_t *written) {
    char bytes[1 << 16];
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    for (const qd_array *part = tensor->parts; part < tensor->parts + tensor->n_parts; part++) {
        for (uint64_t done = 0, n; done < qd_array_bytes(part); done += n) {
            n = qd_min(qd_array_bytes(part) - done, sizeof bytes);
            QD_TRY(qd_access_read_back(access, part, done, n, bytes));
            qd_checksum_add(&checksum, bytes, n);
        }
    }
    *written = (uint32_t)qd_checksum_value(&checksum);
    return QD_OK;
}
