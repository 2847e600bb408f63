/* A zip's records, without their variable parts:
 *
 *     for each member:  local header, name, extra fields, data, perhaps a descriptor
 *     for each member:  directory entry, name, extra fields, comment
 *     if zip64:         end64, locator
 *     end, comment
 *
 * A field of all ones stands for a wider one, in the zip64 extra field or in end64. */
#ifndef QD_ZIP_RECORDS_H
#define QD_ZIP_RECORDS_H

#include <stdint.h>

enum {
    QD_ZIP_LOCAL = 0x04034B50,
    QD_ZIP_ENTRY = 0x02014B50,
    QD_ZIP_END64 = 0x06064B50,
    QD_ZIP_LOCATOR = 0x07064B50,
    QD_ZIP_END = 0x06054B50,
    QD_ZIP_EXTRA_ZIP64 = 1,
    QD_ZIP_FLAG_ENCRYPTED = 1,
    QD_ZIP_FLAG_UTF8 = 1 << 11,
};

#pragma pack(push, 1)

typedef struct {
    uint16_t version_needed, flags, method, time, date;
    uint32_t crc, compressed_bytes, size_bytes;
    uint16_t name_bytes, extra_bytes;
} qd_zip_facts;

typedef struct {
    uint32_t signature;
    qd_zip_facts facts;
} qd_zip_local;

typedef struct {
    uint32_t signature;
    uint16_t version_made;
    qd_zip_facts facts;
    uint16_t comment_bytes, disk, internal_attributes;
    uint32_t external_attributes, header_offset_bytes;
} qd_zip_entry;

typedef struct {
    uint16_t id, size_bytes;
} qd_zip_extra;

typedef struct {
    uint32_t signature;
    uint64_t rest_bytes;
    uint16_t version_made, version_needed;
    uint32_t disk, directory_disk;
    uint64_t n_entries_on_disk, n_entries, directory_bytes, directory_offset_bytes;
} qd_zip_end64;

typedef struct {
    uint32_t signature, end64_disk;
    uint64_t end64_offset_bytes;
    uint32_t n_disks;
} qd_zip_locator;

typedef struct {
    uint32_t signature;
    uint16_t disk, directory_disk, n_entries_on_disk, n_entries;
    uint32_t directory_bytes, directory_offset_bytes;
    uint16_t comment_bytes;
} qd_zip_end_record;

#pragma pack(pop)

_Static_assert(sizeof(qd_zip_local) == 30 && sizeof(qd_zip_entry) == 46 && sizeof(qd_zip_end64) == 56 &&
                   sizeof(qd_zip_locator) == 20 && sizeof(qd_zip_end_record) == 22,
               "the records have no padding");

#endif
