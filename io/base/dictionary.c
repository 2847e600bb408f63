#include "dictionary.h"

#include <linkhash.h>

enum { FIRST_CAPACITY = 1024 };

qd_status qd_dictionary_add(qd_dictionary *dictionary, const char *key, uint64_t value) {
    if (!dictionary->table) QD_NEED(dictionary->table = lh_kchar_table_new(FIRST_CAPACITY, NULL));
    QD_NEED(key = qd_arena_string(&dictionary->keys, key));
    const void *stored = (const void *)(uintptr_t)value; /* NOLINT(performance-no-int-to-ptr) */
    return lh_table_insert(dictionary->table, key, stored) == 0 ? QD_OK : qd_fail_memory();
}

bool qd_dictionary_find(const qd_dictionary *dictionary, const char *key, uint64_t *value) {
    void *stored;
    if (!dictionary->table || !lh_table_lookup_ex(dictionary->table, key, &stored)) return false;
    *value = (uintptr_t)stored;
    return true;
}

void qd_dictionary_free(qd_dictionary *dictionary) {
    if (dictionary->table) lh_table_free(dictionary->table);
    qd_arena_free(&dictionary->keys);
    *dictionary = (qd_dictionary){0};
}
