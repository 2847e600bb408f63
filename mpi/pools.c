#include "pools.h"

#include "arithmetic.h"
#include "crc.h"
#include "file.h"
#include "reader.h"
#include "stop.h"

#include <stdlib.h>

enum { BUFFER_BYTES = 1 << 20 };

static qd_status check_vector(qd_reader *reader, const qd_crc *crc, char *buffer) {
    uint32_t found = 0;
    for (uint64_t at = 0, n; at < crc->bytes.size_bytes; at += n) {
        QD_TRY(qd_check_stop());
        n = qd_min(BUFFER_BYTES, crc->bytes.size_bytes - at);
        QD_TRY(qd_range_read(reader, crc->bytes, at, n, buffer));
        found = qd_crc_share(found, n) ^ qd_crc_of(buffer, n);
    }
    return found == crc->value ? QD_OK : qd_fail("%s: wrong CRC; " QD_DAMAGED, crc->bytes.store->label);
}

static qd_status blame_a_file(const qd_plan *plan, qd_reader *reader, char *buffer) {
    QD_NEED(buffer);
    for (size_t i = 0; i < plan->pools.count; i++)
        for (size_t j = 0; j < plan->pools.items[i]->n_vectors; j++)
            QD_TRY(check_vector(reader, plan->pools.items[i]->vectors[j].crc, buffer));
    return qd_fail("%s: what was read of the ranks' files had a wrong CRC, but a second reading does not; "
                   "check the storage, and run again",
                   plan->target.path);
}

qd_status qd_check_pools(const qd_plan *plan, uint32_t shares) {
    if (plan->pools.count == 0) return QD_OK;
    for (size_t i = 0; i < plan->pools.count; i++)
        for (size_t j = 0; j < plan->pools.items[i]->n_vectors; j++)
            shares ^= plan->pools.items[i]->vectors[j].crc->value;
    if (shares == 0) return QD_OK;
    qd_reader reader = {0};
    char *buffer = malloc(BUFFER_BYTES);
    qd_status status = blame_a_file(plan, &reader, buffer);
    free(buffer);
    qd_reader_close(&reader);
    return status;
}
