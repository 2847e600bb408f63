#include "arena.h"

#include "arithmetic.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef QD_SANITIZED
/* A block of the exact size for each request, so that ASan sees an overrun. */
enum { BLOCK_BYTES = 0, ALIGNMENT_BYTES = 1 };
#else
enum { BLOCK_BYTES = 1 << 16, ALIGNMENT_BYTES = 8 };
#endif

struct qd_arena_block {
    struct qd_arena_block *next;
    size_t used, capacity;
    _Alignas(8) char bytes[];
};

void *qd_arena_allocate(qd_arena *arena, size_t count, size_t size) {
    uint64_t n_bytes;
    if (!qd_multiply(count, size, &n_bytes) || n_bytes > SIZE_MAX / 2) {
        (void)qd_fail_memory();
        return NULL;
    }
    n_bytes = qd_round_up(n_bytes, ALIGNMENT_BYTES);
    struct qd_arena_block *block = arena->blocks;
    if (!block || block->capacity - block->used < n_bytes) {
        size_t capacity = qd_max(n_bytes, BLOCK_BYTES);
        block = calloc(1, sizeof *block + capacity);
        if (!block) {
            (void)qd_fail_memory();
            return NULL;
        }
        block->capacity = capacity;
        /* A large request must not strand the room that is left in the current block. */
        struct qd_arena_block **link =
            arena->blocks && n_bytes > BLOCK_BYTES / 4 ? &arena->blocks->next : &arena->blocks;
        block->next = *link;
        *link = block;
    }
    block->used += n_bytes;
    return block->bytes + block->used - n_bytes;
}

void *qd_arena_copy(qd_arena *arena, const void *bytes, size_t n_bytes) {
    void *copy = qd_arena_allocate(arena, n_bytes + 1, 1);
    if (copy && n_bytes) memcpy(copy, bytes, n_bytes);
    return copy;
}

char *qd_arena_string(qd_arena *arena, const char *text) {
    return qd_arena_copy(arena, text, strlen(text));
}

char *qd_arena_format(qd_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t n_bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = qd_arena_allocate(arena, n_bytes, 1);
    if (!text) return NULL;
    va_start(arguments, format);
    vsnprintf(text, n_bytes, format, arguments);
    va_end(arguments);
    return text;
}

void qd_arena_free(qd_arena *arena) {
    while (arena->blocks) {
        struct qd_arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
}

qd_status qd_reserve(void *array, size_t *capacity, size_t count, size_t size) {
    void *items;
    memcpy(&items, array, sizeof items);
    if (items && count <= *capacity) return QD_OK;
    uint64_t grown = qd_max(qd_max(count, 8), *capacity + *capacity / 2), n_bytes;
    if (!qd_multiply(grown, size, &n_bytes)) return qd_fail_memory();
    QD_NEED(items = realloc(items, n_bytes));
    memcpy(array, &items, sizeof items);
    *capacity = grown;
    return QD_OK;
}
