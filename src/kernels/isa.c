#include "isa.h"

#include "arithmetic.h"
#include "kernels.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#ifdef QD_X86_LEVELS
#include <cpuid.h>

/* Clang's __builtin_cpu_supports does not know F16C before version 19. */
static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

/* In rising order. Levels of different architectures never run on one CPU, so theirs does not matter. */
static const char *const level_names[] = {"scalar", "neon", "avx2", "avx512"};

const qd_kernel_table *qd_kernels_of_level(const char *name) {
#ifdef QD_X86_LEVELS
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (has_avx512 && strcmp(name, "avx512") == 0) return &qd_kernels_avx512;
    if (has_avx2 && strcmp(name, "avx2") == 0) return &qd_kernels_avx2;
#endif
#ifdef QD_ARM_LEVELS
    if (strcmp(name, "neon") == 0) return &qd_kernels_neon;
#endif
    return strcmp(name, "scalar") == 0 ? &qd_kernels_scalar : NULL;
}

static const char *requested_level(void) {
    const char *name = getenv("QDIST_ISA");
    return name && *name ? name : level_names[QD_COUNT(level_names) - 1];
}

static pthread_once_t chosen_once = PTHREAD_ONCE_INIT;
static const char *chosen_name;
static const qd_kernel_table *chosen_table;

static void choose_level(void) {
    for (size_t i = 0; i < QD_COUNT(level_names); i++) {
        const qd_kernel_table *table = qd_kernels_of_level(level_names[i]);
        if (table) {
            chosen_name = level_names[i];
            chosen_table = table;
        }
        if (strcmp(level_names[i], requested_level()) == 0) break;
    }
}

const qd_kernel_table *qd_kernels(void) {
    pthread_once(&chosen_once, choose_level);
    return chosen_table;
}

const char *qd_isa_name(void) {
    pthread_once(&chosen_once, choose_level);
    return chosen_name;
}

qd_status qd_isa_check(void) {
    for (size_t i = 0; i < QD_COUNT(level_names); i++)
        if (strcmp(level_names[i], requested_level()) == 0) return QD_OK;
    return qd_fail_usage("QDIST_ISA is '%s'; the levels are scalar, avx2, avx512 and neon",
                         requested_level());
}
