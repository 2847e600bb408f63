/* Idle workspaces wait in lanes, one in each. A call takes one by an atomic exchange, from its thread's
 * own lane if it can, and puts it back in the first empty lane. If it finds none it makes one, and if
 * every lane is full it frees its own, so no call waits for another. */
#include "workspace.h"

#include <stdlib.h>

enum { ALIGNMENT = 64 };

static size_t thread_number(void) {
    static atomic_size_t n_threads;
    static _Thread_local size_t number;
    if (number == 0) number = atomic_fetch_add(&n_threads, 1) + 1;
    return number;
}

qd_lane *qd_own_lane(qd_workspaces *workspaces) {
    return &workspaces->lanes[thread_number() % QD_N_LANES];
}

qd_workspace *qd_workspace_borrow(qd_workspaces *workspaces) {
    for (size_t own = thread_number(), i = 0; i < QD_N_LANES; i++) {
        qd_lane *lane = &workspaces->lanes[(own + i) % QD_N_LANES];
        qd_workspace *found = atomic_load(&lane->idle) ? atomic_exchange(&lane->idle, NULL) : NULL;
        if (found) return found;
    }
    return calloc(1, sizeof(qd_workspace));
}

static void free_workspace(qd_workspace *workspace) {
    if (!workspace) return;
    free(workspace->scratch.allocation);
    free(workspace->missed_places.allocation);
    free(workspace->missed_ids.allocation);
    free(workspace->missed_rows.allocation);
    free(workspace->bag_rows.allocation);
    free(workspace);
}

void qd_workspace_return(qd_workspaces *workspaces, qd_workspace *workspace) {
    for (size_t own = thread_number(), i = 0; i < QD_N_LANES; i++) {
        qd_workspace *none = NULL;
        if (atomic_compare_exchange_strong(&workspaces->lanes[(own + i) % QD_N_LANES].idle, &none, workspace))
            return;
    }
    free_workspace(workspace);
}

void qd_workspaces_free(qd_workspaces *workspaces) {
    for (size_t i = 0; i < QD_N_LANES; i++) free_workspace(workspaces->lanes[i].idle);
}

/* Unlike aligned_alloc and memset, calloc leaves alone the pages that a short list of rows never reaches. */
void *qd_buffer_bytes(qd_buffer *buffer, uint64_t n_bytes) {
    if (!buffer->allocation) buffer->allocation = calloc(1, n_bytes + ALIGNMENT);
    char *start = buffer->allocation;
    return start ? start + -(uintptr_t)start % ALIGNMENT : NULL;
}
