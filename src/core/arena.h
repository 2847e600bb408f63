/* Memory that is freed all at once, and arrays that grow. Failures set the message. */
#ifndef QD_ARENA_H
#define QD_ARENA_H

#include "status.h"

#include <stddef.h>

/* Starts as zeros. */
typedef struct {
    struct qd_arena_block *blocks;
} qd_arena;

/* Zeroed and 8-byte aligned; NULL only on failure. */
void *qd_arena_allocate(qd_arena *arena, size_t count, size_t size);

/* A copy with a NUL after it. */
void *qd_arena_copy(qd_arena *arena, const void *bytes, size_t n_bytes);

char *qd_arena_string(qd_arena *arena, const char *text);
QD_PRINTF(2) char *qd_arena_format(qd_arena *arena, const char *format, ...);
void qd_arena_free(qd_arena *arena);

/* `array` is the address of a pointer from malloc, or of NULL. It is unchanged on failure. */
qd_status qd_reserve(void *array, size_t *capacity, size_t count, size_t size);

/* Returns from the calling function if an allocation gave NULL. */
#define QD_NEED(pointer)                                                                                     \
    do {                                                                                                     \
        if (!(pointer)) return qd_fail_memory();                                                             \
    } while (0)

#define QD_NEW(arena, pointer, count) QD_NEED((pointer) = qd_arena_allocate(arena, count, sizeof *(pointer)))

/* A list that grows. It starts as zeros, and its owner frees `items`. */
#define QD_LIST(type)                                                                                        \
    struct {                                                                                                 \
        type *items; /* NOLINT(bugprone-macro-parentheses): a type cannot be parenthesized */                \
        size_t count, capacity;                                                                              \
    }

#define QD_APPEND(list, ...)                                                                                 \
    do {                                                                                                     \
        QD_TRY(qd_reserve(&(list).items, &(list).capacity, (list).count + 1, sizeof *(list).items));         \
        (list).items[(list).count++] = (__VA_ARGS__);                                                        \
    } while (0)

#endif
