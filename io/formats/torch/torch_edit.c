#include "torch_edit.h"

#include "file.h"
#include "names.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *before, *after;
} name_pair;

static int compare_pairs(const void *a, const void *b) {
    return strcmp(((const name_pair *)a)->before, ((const name_pair *)b)->before);
}

static qd_status follow(qd_torch_edit *edit, const qd_text *log) {
    const char *next = qd_arena_copy(edit->arena, log->data, log->length);
    QD_NEED(next);
    size_t n_names = 0;
    for (size_t i = 0; i < log->length; i++) n_names += !next[i];
    name_pair *pairs;
    QD_NEW(edit->arena, pairs, n_names / 2);
    for (size_t i = 0; i < n_names / 2; i++) {
        pairs[i] = (name_pair){.before = next, .after = next + strlen(next) + 1};
        next = pairs[i].after + strlen(pairs[i].after) + 1;
    }
    qsort(pairs, n_names / 2, sizeof *pairs, compare_pairs);
    for (const char **name = edit->names; name < edit->names + edit->paths.steps.count; name++) {
        if (!*name) continue;
        const name_pair *pair =
            bsearch(&(name_pair){.before = *name}, pairs, n_names / 2, sizeof *pairs, compare_pairs);
        *name = pair ? pair->after : NULL;
    }
    return QD_OK;
}

qd_status qd_torch_follow_renames(qd_torch_edit *edit, const qd_model *model) {
    const qd_torch_step *steps = edit->paths.steps.items;
    QD_NEW(edit->arena, edit->names, edit->paths.steps.count);
    for (size_t i = 0; i < edit->paths.steps.count; i++)
        edit->names[i] = steps[i].is_tensor ? steps[i].name : NULL;
    for (size_t i = 0; i < model->files.count; i++) {
        if (!qd_starts_with(model->files.items[i].name, QD_RENAMES_PREFIX)) continue;
        qd_text log = {0};
        qd_status status = qd_side_file_load(&model->files.items[i], &log);
        if (status == QD_OK) status = follow(edit, &log);
        qd_text_free(&log);
        QD_TRY(status);
    }
    return QD_OK;
}

/* A unit is what a state dict has under one key: an extra state, or a tensor that is not inside one. */
typedef struct {
    size_t unit;      /* the step to the one that this step is or lies in, plus one */
    const char *name; /* of a unit that stays */
    bool has_tensors, stays;
} fate;

typedef struct {
    qd_torch_edit *edit;
    const qd_torch_step *steps;
    fate *fates;
    size_t count;
    bool fits;
} editor;

static bool is_unit(const editor *e, size_t i) {
    return e->fates[i].unit == i + 1;
}

static qd_status name_unit_after(editor *e, size_t tensor) {
    size_t unit = e->fates[tensor].unit - 1;
    fate *own = &e->fates[unit];
    const char *name = e->edit->names[tensor], *tail = e->steps[tensor].name + strlen(e->steps[unit].name);
    own->has_tensors = true;
    if (!name) return QD_OK;
    if (!qd_ends_with(name, tail)) {
        e->fits = false;
        return QD_OK;
    }
    const char *head = *tail ? qd_arena_copy(e->edit->arena, name, strlen(name) - strlen(tail)) : name;
    QD_NEED(head);
    e->fits &= !own->name || strcmp(own->name, head) == 0;
    own->name = head;
    return QD_OK;
}

static qd_status find_units(editor *e) {
    for (size_t i = 0; i < e->count; i++) {
        size_t outer = i ? e->fates[e->steps[i].parent].unit : 0;
        e->fates[i].unit = outer ? outer : e->steps[i].is_tensor || e->steps[i].is_extra_state ? i + 1 : 0;
        if (e->steps[i].is_tensor) QD_TRY(name_unit_after(e, i));
    }
    return QD_OK;
}

/* The tensor, before or after a step, whose name has most leading parts in common with the step's. */
typedef struct {
    size_t n_shared, step; /* bytes plus one; 0 if there is no such tensor */
} relative;

static void consider(const editor *e, size_t step, size_t other, relative *best) {
    if (other == SIZE_MAX) return;
    const char *a = e->steps[step].name, *b = e->steps[other].name;
    size_t n_shared = 1;
    for (size_t i = 0; a[i] && a[i] == b[i]; i++)
        if (a[i] == '.') n_shared = i + 2;
    if (n_shared > best->n_shared) *best = (relative){.n_shared = n_shared, .step = other};
}

/* A module's tensors stand together, so only the nearest on each side can be the closest relative. */
static qd_status find_relatives(const editor *e, bool must_stay, relative **found) {
    QD_NEW(e->edit->arena, *found, e->count);
    for (int is_backwards = 0; is_backwards < 2; is_backwards++) {
        for (size_t n = 0, nearest = SIZE_MAX; n < e->count; n++) {
            size_t i = is_backwards ? e->count - 1 - n : n;
            if (!is_unit(e, i)) continue;
            if (!e->fates[i].has_tensors)
                consider(e, i, nearest, &(*found)[i]);
            else if (e->fates[i].name || !must_stay)
                nearest = i;
        }
    }
    return QD_OK;
}

/* Changes the start of `name` as the relative's changed. */
static const char *rename_like(const editor *e, const char *name, relative like) {
    const char *before = e->steps[like.step].name, *after = e->fates[like.step].name;
    size_t n_before = strlen(before), n_after = strlen(after), n_shared = like.n_shared - 1;
    while (n_before && n_after && before[n_before - 1] == after[n_after - 1]) n_before--, n_after--;
    if (strncmp(name, before, n_before) != 0) {
        if (strncmp(name, after, n_shared) == 0) return name;
        /* Its own parts changed too, and are taken to be as many as they were. */
        n_before = n_shared;
        n_after = strlen(after);
        for (const char *dot = before + n_shared - 1; dot && n_after; dot = strchr(dot + 1, '.'))
            for (n_after--; n_after && after[n_after - 1] != '.';) n_after--;
    }
    return qd_arena_format(e->edit->arena, "%.*s%s", (int)n_after, after, name + n_before);
}

/* An extra state that holds no tensor is seen by no option, so it goes wherever its module's tensors go. */
static qd_status name_extra_states(editor *e) {
    relative *any, *staying;
    QD_TRY(find_relatives(e, false, &any));
    QD_TRY(find_relatives(e, true, &staying));
    for (size_t i = 0; i < e->count; i++)
        if (staying[i].n_shared && staying[i].n_shared >= any[i].n_shared)
            QD_NEED(e->fates[i].name = rename_like(e, e->steps[i].name, staying[i]));
    return QD_OK;
}

/* A value stays for as long as it has a tensor left. */
static void find_what_stays(editor *e) {
    for (size_t i = e->count; i-- > 0;) {
        e->fates[i].stays |= e->fates[i].name || e->edit->names[i];
        if (e->fates[i].stays) e->fates[e->steps[i].parent].stays = true;
    }
}

static bool is_removed(const editor *e, size_t i) {
    return !e->fates[i].stays && e->fates[e->steps[i].parent].stays;
}

static bool is_renamed(const editor *e, size_t i) {
    return e->fates[i].name && strcmp(e->fates[i].name, e->steps[i].name) != 0;
}

static bool can_change_in_place(const editor *e, size_t i) {
    const qd_torch_step *step = &e->steps[i];
    if (qd_torch_step_is_shared(step)) return false;
    return !is_renamed(e, i) || (step->is_entry && strncmp(e->fates[i].name, step->name, step->key_at) == 0);
}

static void close_gaps(qd_py *dict) {
    uint32_t n_kept = 0;
    for (uint32_t i = 0; i < dict->count; i += 2) {
        if (!dict->items[i + 1]) continue;
        dict->items[n_kept++] = dict->items[i];
        dict->items[n_kept++] = dict->items[i + 1];
    }
    dict->count = n_kept;
}

/* A position or an attribute becomes None, so that its neighbours keep their names. */
static qd_status remove_values(const editor *e) {
    qd_py **gapped;
    QD_NEW(e->edit->arena, gapped, e->count);
    for (size_t i = 0; i < e->count; i++) {
        const qd_torch_step *step = &e->steps[i];
        if (!is_removed(e, i)) continue;
        step->container->items[step->index] = NULL;
        if (step->is_entry)
            gapped[step->parent] = step->container;
        else
            QD_NEED(step->container->items[step->index] = qd_py_new(e->edit->arena, QD_PY_NONE));
    }
    for (size_t i = 0; i < e->count; i++)
        if (gapped[i]) close_gaps(gapped[i]);
    return QD_OK;
}

static qd_status rename_keys(const editor *e) {
    for (size_t i = 0; i < e->count; i++) {
        const qd_torch_step *step = &e->steps[i];
        if (is_renamed(e, i))
            QD_NEED(step->container->items[step->index - 1] =
                        qd_py_new_string(e->edit->arena, e->fates[i].name + step->key_at));
    }
    return QD_OK;
}

static qd_status flatten(const editor *e, qd_py *flat) {
    for (size_t i = 0; i < e->count; i++) {
        const char *name = e->fates[i].name, *prefix = e->edit->prefix;
        if (!name) continue;
        qd_py *key =
            qd_py_new_string(e->edit->arena, name + (qd_starts_with(name, prefix) ? strlen(prefix) : 0));
        QD_TRY(qd_py_put(e->edit->arena, flat, key, e->steps[i].value));
    }
    return QD_OK;
}

qd_status qd_torch_apply_names(qd_torch_edit *edit, qd_py *flat, qd_torch_outcome *outcome) {
    editor e = {
        .edit = edit, .steps = edit->paths.steps.items, .count = edit->paths.steps.count, .fits = true};
    QD_NEW(edit->arena, e.fates, e.count);
    QD_TRY(find_units(&e));
    *outcome = QD_TORCH_UNFIT;
    if (!e.fits) return QD_OK;
    QD_TRY(name_extra_states(&e));
    find_what_stays(&e);
    bool keeps_tree = e.count == 0 || e.fates[0].stays;
    for (size_t i = 0; i < e.count; i++)
        if (is_removed(&e, i) || is_renamed(&e, i)) keeps_tree &= can_change_in_place(&e, i);
    /* An extra state moves whole or not at all. */
    for (size_t i = 0; !keeps_tree && i < e.count; i++)
        if (is_removed(&e, i) && e.fates[i].unit && !is_unit(&e, i)) return QD_OK;
    *outcome = keeps_tree ? QD_TORCH_KEPT : QD_TORCH_FLATTENED;
    if (!keeps_tree) return flatten(&e, flat);
    QD_TRY(rename_keys(&e));
    return remove_values(&e);
}
