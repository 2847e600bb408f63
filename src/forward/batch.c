#include "batch.h"

#include "arithmetic.h"
#include "blas.h"
#include "stop.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Each product packs its input again, which a panel of this many values and rows makes up for. */
enum { PANEL_VALUES = 1 << 22, LEAST_PANEL_ROWS = 192, MOST_PANEL_ROWS = 2112, PANEL_UNIT = 48 };
enum { CACHE_LINE = 64, HUGE_PAGE = 1 << 21 };

static void *allocate(uint64_t n_bytes) {
    size_t alignment = n_bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE;
    void *bytes = aligned_alloc(alignment, qd_round_up(n_bytes + 1, alignment));
    if (bytes && alignment == HUGE_PAGE) madvise(bytes, n_bytes, MADV_HUGEPAGE);
    return bytes;
}

static qd_status push(qd_workspace *w, uint64_t count, uint64_t size, uint64_t n_cols, void **bytes) {
    uint64_t n_bytes;
    QD_TRY(qd_reserve(&w->stack.items, &w->stack.capacity, w->stack.count + 1, sizeof *w->stack.items));
    if (!qd_multiply(count, size, &n_bytes) || n_bytes > QD_MAX_ELEMENTS) return qd_fail_memory();
    QD_NEED(*bytes = allocate(n_bytes));
    w->stack.items[w->stack.count++] = (struct qd_allocation){.bytes = *bytes, .n_cols = n_cols};
    w->n_cols += n_cols;
    w->most_cols = qd_max(w->most_cols, w->n_cols);
    return QD_OK;
}

static void unwind(qd_workspace *w, size_t mark) {
    while (w->stack.count > mark) {
        struct qd_allocation last = w->stack.items[--w->stack.count];
        w->n_cols -= last.n_cols;
        free(last.bytes);
    }
}

void qd_unwind_stack(const qd_batch *batch, size_t mark) {
    unwind(batch->workspace, mark);
}

void qd_workspace_free(qd_workspace *workspace) {
    unwind(workspace, 0);
    free(workspace->stack.items);
    free(workspace->panel);
    *workspace = (qd_workspace){0};
}

qd_status qd_new_rows(const qd_batch *batch, qd_rows like, uint64_t n_cols, qd_rows *rows) {
    void *values;
    /* Rows that lie a power of two apart would share their places in the cache. */
    uint64_t pitch = n_cols % 256 ? n_cols : n_cols + CACHE_LINE / sizeof(float);
    QD_TRY(push(batch->workspace, qd_count_rows(like), pitch * sizeof(float), pitch, &values));
    *rows = (qd_rows){.values = values,
                      .n_cols = n_cols,
                      .pitch = pitch,
                      .starts = like.starts,
                      .n_sequences = like.n_sequences,
                      .n_joined = like.n_joined};
    return QD_OK;
}

qd_status qd_new_scratch(const qd_batch *batch, uint64_t count, size_t size, void *pointer_address) {
    void *bytes;
    QD_TRY(push(batch->workspace, count, size, 0, &bytes));
    memset(bytes, 0, count * size);
    memcpy(pointer_address, &bytes, sizeof bytes);
    return QD_OK;
}

const qd_operand *qd_operand_of(const qd_batch *batch, unsigned role, qd_parameter parameter,
                                uint32_t expert) {
    qd_identity identity = {.role = (qd_role)role,
                            .parameter = parameter,
                            .has_layer = true,
                            .layer = batch->layer,
                            .expert = expert == QD_NO_EXPERT ? 0 : expert};
    const qd_operand *found = batch->has_layer ? qd_find_operand(batch->network->inner, identity) : NULL;
    identity.has_layer = false;
    identity.layer = 0;
    return found ? found : qd_find_operand(batch->network->outer, identity);
}

static qd_status read_rows(const qd_batch *batch, const qd_operand *operand, uint64_t first_row,
                           uint64_t n_rows, float *values) {
    return batch->weights.read(batch->weights.context, operand, first_row, n_rows, values);
}

qd_status qd_load_operand(const qd_batch *batch, const qd_operand *operand, const float **values) {
    float *loaded = NULL;
    if (operand) QD_SCRATCH(batch, loaded, qd_area(qd_whole(operand->view)));
    *values = loaded;
    return operand ? read_rows(batch, operand, 0, operand->view.n_rows, loaded) : QD_OK;
}

qd_status qd_look_up(const qd_batch *batch, const qd_operand *table, const uint32_t *ids, qd_rows rows) {
    for (uint64_t i = 0; i < qd_count_rows(rows); i++) {
        if (ids[i] >= table->view.n_rows)
            return qd_fail("tensor '%s': it has no row %u; give a text in this model's own tokens",
                           table->name, ids[i]);
        QD_TRY(read_rows(batch, table, ids[i], 1, qd_row(rows, i)));
    }
    return QD_OK;
}

qd_status qd_observe(const qd_batch *batch, qd_input input) {
    if (!batch->observer.observe) return QD_OK;
    size_t n_kept = 0;
    for (size_t i = 0; i < QD_MAX_READERS; i++) {
        unsigned role = input.roles[i];
        input.roles[i] = 0;
        bool is_there = role == QD_ROLE_HEAD || qd_operand_of(batch, role, QD_PARAMETER_WEIGHT, input.expert);
        if (role && is_there) input.roles[n_kept++] = role;
    }
    return n_kept ? batch->observer.observe(batch->observer.context, &input) : QD_OK;
}

uint64_t qd_panel_rows(const qd_operand *weight) {
    uint64_t most = qd_min(qd_max(PANEL_VALUES / weight->view.n_cols, LEAST_PANEL_ROWS), MOST_PANEL_ROWS);
    uint64_t n_rows = weight->view.n_rows, even = qd_ceil_div(n_rows, qd_ceil_div(n_rows, most));
    return qd_min(qd_round_up(even, PANEL_UNIT), n_rows);
}

qd_status qd_load_panel(const qd_batch *batch, const qd_operand *weight, uint64_t first_row, uint64_t n_rows,
                        const float **panel) {
    qd_workspace *w = batch->workspace;
    uint64_t n_values = n_rows * weight->view.n_cols;
    QD_TRY(qd_check_stop());
    if (w->panel_values < n_values) {
        free(w->panel);
        w->panel_values = 0;
        QD_NEED(w->panel = allocate(n_values * sizeof(float)));
        w->panel_values = n_values;
    }
    *panel = w->panel;
    return read_rows(batch, weight, first_row, n_rows, w->panel);
}

void qd_multiply_panel(qd_rows input, const float *panel, qd_rows output) {
    for (size_t s = 0, n = qd_max(input.n_joined, 1); s < input.n_sequences; s += n) {
        uint64_t first = input.starts[s], n_rows = input.starts[s + n] - first;
        if (n_rows == 0) continue;
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n_rows, (int)output.n_cols,
                    (int)input.n_cols, 1, qd_row(input, first), (int)input.pitch, panel, (int)input.n_cols, 0,
                    qd_row(output, first), (int)output.pitch);
    }
}

qd_status qd_multiply_rows(const qd_batch *batch, const qd_operand *weight, uint64_t first_row, qd_rows input,
                           qd_rows output) {
    const double *values = batch->settings->values;
    double share = weight->identity.has_expert ? values[QD_N_USED_EXPERTS] / values[QD_N_EXPERTS] : 1;
    batch->workspace->n_products += share * (double)input.n_cols * (double)output.n_cols;
    if (qd_count_rows(input) == 0) return QD_OK;
    for (uint64_t done = 0, n; done < output.n_cols; done += n) {
        const float *panel;
        n = qd_min(qd_panel_rows(weight), output.n_cols - done);
        QD_TRY(qd_load_panel(batch, weight, first_row + done, n, &panel));
        qd_multiply_panel(input, panel, qd_columns(output, done, n));
    }
    return QD_OK;
}

qd_status qd_project_rows(const qd_batch *batch, unsigned role, uint32_t expert, uint64_t first_row,
                          qd_rows input, qd_rows output) {
    const qd_operand *weight = qd_operand_of(batch, role, QD_PARAMETER_WEIGHT, expert);
    QD_TRY(qd_multiply_rows(batch, weight, first_row, input, output));
    if (qd_count_rows(input) == 0) return QD_OK;

    size_t mark = qd_mark_stack(batch);
    const float *bias;
    QD_TRY(qd_load_operand(batch, qd_operand_of(batch, role, QD_PARAMETER_BIAS, expert), &bias));
    for (uint64_t i = 0; bias && i < qd_count_rows(input); i++)
        for (uint64_t j = 0; j < output.n_cols; j++) qd_row(output, i)[j] += bias[first_row + j];
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_project(const qd_batch *batch, unsigned role, uint32_t expert, qd_rows input, qd_rows *output) {
    const qd_operand *weight = qd_operand_of(batch, role, QD_PARAMETER_WEIGHT, expert);
    QD_TRY(qd_new_rows(batch, input, weight->view.n_rows, output));
    return qd_project_rows(batch, role, expert, 0, input, *output);
}
