#include "torch_container.h"

#include "arithmetic.h"
#include "crc.h"
#include "file.h"
#include "torch.h"
#include "zip.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Torch's names for element types and for the classes of their storages. */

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
        if (dtypes[i].name && strcmp(last_component(global), dtypes[i].name) == 0) {
            *dtype = (qd_dtype)i;
            return QD_OK;
        }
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
        *element = (qd_torch_element){.dtype_name = dtypes[i].name,
                                      .n_bytes = n_bytes,
                                      .n_number_bytes = i == QD_C64 ? n_bytes / 2 : n_bytes};
        return QD_OK;
    }
    for (size_t i = 0; i < QD_COUNT(other_storage_classes); i++)
        if (strcmp(name, other_storage_classes[i].name) == 0) {
            *element = other_storage_classes[i].element;
            return QD_OK;
        }
    return qd_fail("it has a storage of the unknown class %s; save it again with plain tensors", global);
}

#define PICKLE_NAME "data.pkl"

enum { MAGIC_WITHIN_BYTES = 32, N_LEADING_PICKLES = 3, MAX_BYTEORDER_BYTES = 16, CRC_BUFFER_BYTES = 16384 };

bool qd_torch_is_zip(const void *head, size_t n_bytes) {
    return n_bytes >= 4 && memcmp(head, "PK\3\4", 4) == 0;
}

/* The magic number is in binary from protocol 2 on, after a frame from 4 on, and in decimal before. */
bool qd_torch_is_legacy(const void *head, size_t n_bytes) {
    static const char binary[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
                      decimal[] = "L119547037146038801333356";
    n_bytes = qd_min(n_bytes, MAGIC_WITHIN_BYTES);
    if (memmem(head, n_bytes, decimal, strlen(decimal)) == head) return true;
    return memmem(head, n_bytes, binary, strlen(binary)) && *(const unsigned char *)head == 0x80;
}

qd_status qd_torch_check_crc(qd_reader *reader, const qd_crc *crc) {
    if (!crc) return QD_OK;
    unsigned char buffer[CRC_BUFFER_BYTES];
    uint32_t found = 0;
    for (uint64_t at = 0, n; at < crc->bytes.size_bytes; at += n) {
        n = qd_min(sizeof buffer, crc->bytes.size_bytes - at);
        QD_TRY(qd_range_read(reader, crc->bytes, at, n, buffer));
        found = qd_crc_share(found, n) ^ qd_crc_of(buffer, n);
    }
    return found == crc->value ? QD_OK : qd_fail("wrong CRC; " QD_DAMAGED);
}

qd_py *qd_torch_new_id(qd_arena *arena, qd_py *storage_class, const char *key, uint64_t n_elements) {
    return QD_PY_TUPLE_OF(arena, qd_py_new_string(arena, "storage"), storage_class,
                          qd_py_new_string(arena, key), qd_py_new_string(arena, "cpu"),
                          qd_py_new_int(arena, (int64_t)n_elements));
}

/* Protocol 0 has only text for an id, so it holds the tuple as Python prints it. */
static qd_status parse_printed_id(qd_arena *arena, qd_py *persistent) {
    enum { MAX_ID_BYTES = 256 };
    const qd_py *id = persistent->items[0];
    char name[64], key[64], count[20];
    if (!qd_py_is(id, QD_PY_STRING) || id->count > MAX_ID_BYTES ||
        sscanf(id->text, "('storage', <class 'torch.%63[^']'>, '%63[^']', '%*[^']', %18[0-9]", name, key,
               count) != 3)
        return QD_OK;
    const char *dot = strrchr(name, '.');
    qd_py *storage_class = qd_py_new_global(arena, dot ? "torch.storage" : "torch", dot ? dot + 1 : name);
    QD_NEED(persistent->items[0] = qd_torch_new_id(arena, storage_class, key, strtoull(count, NULL, 10)));
    return QD_OK;
}

/* Keys are short, which bounds the work of comparing them. */
static const char *short_string(const qd_py *id, size_t field) {
    enum { MAX_BYTES = 256 };
    const qd_py *value = qd_py_item(id, field);
    return value && value->count <= MAX_BYTES ? qd_py_string(value) : NULL;
}

static qd_status add_storage(void *context, qd_py *persistent) {
    qd_torch_container *container = context;
    QD_TRY(parse_printed_id(&container->arena, persistent));
    const qd_py *id = persistent->items[0], *named_class = qd_py_item(id, QD_ID_CLASS);
    const char *tag = short_string(id, QD_ID_TAG);
    qd_torch_storage storage = {.key = short_string(id, QD_ID_KEY)};
    /* The legacy format wraps each module's class with its source code, only to warn of changes. */
    if (tag && strcmp(tag, "module") == 0 && qd_py_global(named_class)) {
        *persistent = *named_class;
        return QD_OK;
    }
    if (!tag || strcmp(tag, "storage") != 0 || !storage.key || !qd_py_global(named_class))
        return qd_fail("its pickle refers to something other than a storage; save it with plain torch.save");
    QD_TRY(qd_torch_storage_element(named_class->text, &storage.element));
    QD_APPEND(container->storages, storage);
    return QD_OK;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const qd_torch_storage *)a)->key, ((const qd_torch_storage *)b)->key);
}

static qd_status list_storages(qd_torch_container *container) {
    QD_TRY(qd_py_each_persistent(container->root, add_storage, container));
    qd_torch_storage *storages = container->storages.items;
    if (!storages) return QD_OK;
    qsort(storages, container->storages.count, sizeof *storages, compare_keys);
    size_t n_unique = 1;
    for (size_t i = 1; i < container->storages.count; i++)
        if (compare_keys(&storages[i], &storages[n_unique - 1]) != 0) storages[n_unique++] = storages[i];
    container->storages.count = n_unique;
    return QD_OK;
}

static qd_torch_storage *storage_of(const qd_torch_container *container, const char *key) {
    if (!key || !container->storages.items) return NULL;
    return bsearch(&(qd_torch_storage){.key = key}, container->storages.items, container->storages.count,
                   sizeof(qd_torch_storage), compare_keys);
}

/* The one nearest the top, in case the file was unpacked and zipped again from elsewhere. */
static const qd_zip_member *find_pickle(const qd_zip *zip) {
    const qd_zip_member *found = NULL;
    for (size_t i = 0; i < zip->members.count; i++) {
        const char *name = zip->members.items[i].name;
        if (strcmp(name, PICKLE_NAME) != 0 && !qd_ends_with(name, "/" PICKLE_NAME)) continue;
        if (!found || strlen(name) < strlen(found->name)) found = &zip->members.items[i];
    }
    return found;
}

static qd_status read_byte_order(qd_reader *reader, const qd_zip *zip, const qd_zip_member *member,
                                 bool *is_big_endian) {
    qd_text order = {0};
    qd_text_add(&order, "");
    qd_status status = qd_zip_load(reader, zip, member, MAX_BYTEORDER_BYTES, &order);
    *is_big_endian = status == QD_OK && strcmp(order.data, "big") == 0;
    if (status == QD_OK && !*is_big_endian && strcmp(order.data, "little") != 0)
        status = qd_fail("its byte order is '%s', neither little nor big; " QD_DAMAGED, order.data);
    qd_text_free(&order);
    return status;
}

static qd_status read_zip(qd_reader *reader, qd_model *model, const qd_zip *zip,
                          qd_torch_container *container) {
    const qd_zip_member *pickle = find_pickle(zip);
    if (!pickle)
        return qd_fail("not a checkpoint, but a zip without torch's " PICKLE_NAME
                       "; unzip it, and give the checkpoint inside");
    if (pickle->size_bytes > QD_PICKLE_MAX_BYTES) return qd_pickle_fail_size();
    qd_range bytes;
    qd_crc *crc;
    QD_TRY(qd_zip_content(reader, model, zip, pickle, &bytes, &crc));
    QD_TRY_IN(qd_torch_check_crc(reader, crc), "member '%s'", pickle->name);
    QD_TRY(qd_pickle_parse(reader, bytes, &container->arena, &container->root, NULL));
    QD_TRY(list_storages(container));

    /* In the directory's order, which is usually the file's: inside a gzip stream, going back is dear. */
    size_t n_folder_bytes = strlen(pickle->name) - strlen(PICKLE_NAME);
    for (size_t i = 0; i < zip->members.count; i++) {
        const qd_zip_member *member = &zip->members.items[i];
        if (strncmp(member->name, pickle->name, n_folder_bytes) != 0) continue;
        const char *name = member->name + n_folder_bytes;
        container->is_torchscript |= strcmp(name, "constants.pkl") == 0;
        if (strcmp(name, "byteorder") == 0)
            QD_TRY(read_byte_order(reader, zip, member, &container->is_big_endian));
        qd_torch_storage *storage =
            qd_starts_with(name, "data/") ? storage_of(container, name + strlen("data/")) : NULL;
        if (storage) QD_TRY(qd_zip_content(reader, model, zip, member, &storage->bytes, &storage->crc));
    }
    return QD_OK;
}

static qd_range after(qd_range range, uint64_t n_bytes) {
    return qd_subrange(range, n_bytes, range.size_bytes - n_bytes);
}

static qd_status take_pickle(qd_reader *reader, qd_range *rest, qd_arena *arena, qd_py **value) {
    uint64_t n_bytes;
    QD_TRY(qd_pickle_parse(reader, *rest, arena, value, &n_bytes));
    *rest = after(*rest, n_bytes);
    return QD_OK;
}

static qd_status take_storage(qd_reader *reader, qd_range *rest, qd_torch_storage *storage) {
    uint64_t n_elements = UINT64_MAX, n_bytes;
    if (rest->size_bytes >= sizeof n_elements)
        QD_TRY(qd_range_read(reader, *rest, 0, sizeof n_elements, &n_elements));
    if (!qd_multiply(n_elements, storage->element.n_bytes, &n_bytes) ||
        !qd_within(sizeof n_elements, n_bytes, rest->size_bytes))
        return qd_fail("truncated: it ends inside storage '%s'; copy or download it again", storage->key);
    storage->bytes = qd_subrange(*rest, sizeof n_elements, n_bytes);
    *rest = after(*rest, sizeof n_elements + n_bytes);
    return QD_OK;
}

static qd_status read_legacy(qd_reader *reader, qd_range rest, qd_torch_container *container) {
    qd_py *keys;
    for (size_t i = 0; i <= N_LEADING_PICKLES; i++)
        QD_TRY(take_pickle(reader, &rest, &container->arena, &container->root));
    QD_TRY(take_pickle(reader, &rest, &container->arena, &keys));
    QD_TRY(list_storages(container));
    for (size_t i = 0; i < qd_py_length(keys); i++) {
        qd_torch_storage *storage = storage_of(container, short_string(keys, i));
        if (!storage) return qd_fail("it lists a storage that its pickle does not describe; " QD_DAMAGED);
        QD_TRY(take_storage(reader, &rest, storage));
    }
    return QD_OK;
}

qd_status qd_torch_container_open(qd_reader *reader, qd_model *model, qd_range range,
                                  qd_torch_container *container) {
    unsigned char head[MAGIC_WITHIN_BYTES];
    size_t n_head_bytes = qd_min(sizeof head, range.size_bytes);
    QD_TRY(qd_range_read_header(reader, range, 0, n_head_bytes, head));
    if (qd_torch_is_legacy(head, n_head_bytes)) return read_legacy(reader, range, container);
    if (!qd_torch_is_zip(head, n_head_bytes)) {
        QD_TRY(qd_check_not_placeholder(head, n_head_bytes, "its content"));
        return qd_fail("not a file of torch.save, or damaged at its start; copy or download it again");
    }
    qd_zip zip = {0};
    qd_status status = qd_zip_open(reader, range, &zip);
    if (status == QD_OK) status = read_zip(reader, model, &zip, container);
    qd_zip_close(&zip);
    return status;
}

void qd_torch_container_close(qd_torch_container *container) {
    free(container->storages.items);
    qd_arena_free(&container->arena);
    *container = (qd_torch_container){0};
}

/* torch.save lets tensors of different types share a storage only if it is empty. */
static qd_status take_element(qd_torch_storage *storage, const qd_py *id) {
    const char *named_class = qd_py_global(qd_py_item(id, QD_ID_CLASS));
    qd_torch_element element;
    QD_TRY(qd_torch_storage_element(named_class ? named_class : "", &element));
    if (storage->bytes.size_bytes > 0 && strcmp(element.dtype_name, storage->element.dtype_name) != 0)
        return qd_fail("its storage '%s' is given two types; " QD_DAMAGED, storage->key);
    storage->element = element;
    return QD_OK;
}

qd_status qd_torch_container_find(const qd_torch_container *container, const qd_py *persistent,
                                  qd_torch_storage **found, qd_range *bytes) {
    const qd_py *id = qd_py_is(persistent, QD_PY_PERSISTENT) ? persistent->items[0] : NULL;
    qd_torch_storage *storage = *found = storage_of(container, short_string(id, QD_ID_KEY));
    /* Before torch 0.4 a storage could be a part of another: (key, first, count). */
    const qd_py *view = qd_py_item(id, QD_ID_VIEW);
    uint64_t first = 0, count;
    bool is_described = qd_py_length(view) ? qd_py_count(qd_py_item(view, 1), &first) &&
                                                 qd_py_count(qd_py_item(view, 2), &count)
                                           : qd_py_count(qd_py_item(id, QD_ID_COUNT), &count);
    if (!storage || !is_described) return qd_fail("its storage is not described; " QD_DAMAGED);
    if (!storage->bytes.store) return qd_fail("its storage '%s' is missing; " QD_DAMAGED, storage->key);
    QD_TRY(take_element(storage, id));
    uint64_t width = storage->element.n_bytes, n_present = storage->bytes.size_bytes / width;
    if (!qd_within(first, count, n_present))
        return qd_fail("its storage '%s' is truncated to %" PRIu64 " of %" PRIu64 " elements; " QD_DAMAGED,
                       storage->key, n_present, first + count);
    *bytes = qd_subrange(storage->bytes, first * width, count * width);
    return QD_OK;
}
