/* A ustar header:
 *     0 name[100]  100 mode[8]  108 uid[8]  116 gid[8]  124 size[12]  136 mtime[12]  148 checksum[8]
 *   156 type       257 "ustar\0" "00"
 * A pax header is a member of type 'x' that holds records "LENGTH key=value\n" for the member after it. */
#include "tar.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { NAME_BYTES = 100 };
#define MAX_OCTAL_SIZE (((uint64_t)1 << 33) - 1)

static void add_ustar(qd_text *out, const char *name, char type, uint64_t size_bytes) {
    char block[QD_TAR_BLOCK_BYTES] = {0};
    memcpy(block, name, strnlen(name, NAME_BYTES));
    snprintf(block + 100, 8, "%07o", type == '5' ? 0755 : 0644);
    snprintf(block + 108, 8, "%07o", 0);
    snprintf(block + 116, 8, "%07o", 0);
    snprintf(block + 124, 12, "%011" PRIo64, size_bytes > MAX_OCTAL_SIZE ? 0 : size_bytes);
    snprintf(block + 136, 12, "%011o", 0);
    memset(block + 148, ' ', 8);
    block[156] = type;
    snprintf(block + 257, 6, "ustar");
    memset(block + 263, '0', 2);
    unsigned sum = 0;
    for (size_t i = 0; i < sizeof block; i++) sum += (unsigned char)block[i];
    snprintf(block + 148, 7, "%06o", sum & 0777777);
    qd_text_append(out, block, sizeof block);
}

static void add_record(qd_text *records, const char *key, const char *value) {
    /* The length counts its own digits. */
    size_t rest = strlen(key) + strlen(value) + 3, length = rest;
    while (length != rest + (size_t)snprintf(NULL, 0, "%zu", length)) length++;
    qd_text_format(records, "%zu %s=%s\n", length, key, value);
}

static bool fits_ustar(const char *name) {
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c >= 0x80) return false;
    return strlen(name) <= NAME_BYTES;
}

void qd_tar_add_header(qd_text *out, const char *name, uint64_t size_bytes, size_t padded_bytes) {
    qd_text records = {0};
    if (!fits_ustar(name)) add_record(&records, "path", name);
    if (size_bytes > MAX_OCTAL_SIZE) {
        char size[24];
        snprintf(size, sizeof size, "%" PRIu64, size_bytes);
        add_record(&records, "size", size);
    }
    if (padded_bytes) {
        size_t total = padded_bytes - 2 * QD_TAR_BLOCK_BYTES;
        qd_text_format(&records, "%zu comment=qdist archive", total - records.length);
        qd_text_repeat(&records, ' ', total - records.length - 1);
        qd_text_add(&records, "\n");
    }
    if (records.length) {
        add_ustar(out, "PaxHeader", 'x', records.length);
        qd_text_append(out, records.data, records.length);
        qd_text_repeat(out, '\0', qd_round_up(records.length, QD_TAR_BLOCK_BYTES) - records.length);
    }
    add_ustar(out, name, qd_ends_with(name, "/") ? '5' : '0', size_bytes);
    out->failed |= records.failed;
    qd_text_free(&records);
}
