/* llama-quantize takes a file's tensors by layer and then by name, and counts those of each kind as it goes.
 * So in a hybrid model only the layers with attention count for the values. Where there are experts, an FFN's
 * place is its layer instead. */
#include "traits.h"

#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "llama_cpp.h"
#include "stop.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS_OF_70B = 80, N_KINDS = 9 };

typedef struct {
    uint64_t n_layers, n_experts, n_heads, n_value_heads;
    bool is_falcon, is_70b;
} outline;

/* The first layer's, where each has its own. */
static uint64_t count_in(const qd_text *entries, qd_gguf_bytes architecture, const char *name,
                         uint64_t otherwise) {
    char key[256];
    snprintf(key, sizeof key, "%.*s.%s", (int)qd_min(architecture.length, 128), architecture.data, name);
    qd_gguf_list list = qd_gguf_list_of(qd_gguf_find_entry(entries, key));
    double count = list.count ? qd_gguf_take_value(&list.cursor, list.type)
                              : qd_gguf_find_number(entries, key, (double)otherwise);
    return count >= 0 && count <= UINT32_MAX ? (uint64_t)count : otherwise;
}

static void follow_entries(const qd_text *entries, outline *o) {
    qd_gguf_bytes name = qd_gguf_find_entry(entries, "general.architecture").value;
    if (name.length == 0) return;
    o->n_layers = count_in(entries, name, "block_count", o->n_layers);
    o->n_experts = count_in(entries, name, "expert_count", o->n_experts);
    uint64_t n_heads = count_in(entries, name, "attention.head_count", UINT32_MAX);
    if (n_heads != UINT32_MAX) {
        o->n_heads = n_heads;
        o->n_value_heads = count_in(entries, name, "attention.head_count_kv", n_heads);
    }
    o->is_falcon = qd_gguf_equals(name, "falcon");
    o->is_70b =
        o->n_layers == LAYERS_OF_70B &&
        ((qd_gguf_equals(name, "llama") && o->n_heads != o->n_value_heads) || qd_gguf_equals(name, "qwen2") ||
         qd_gguf_equals(name, "olmo") || qd_gguf_equals(name, "deci"));
}

/* A model on its way to an archive may have no entries, and then its shapes must tell. */
static qd_status draw_outline(const qd_model *model, outline *o) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        qd_identity identity = qd_standard_identity(tensor);
        o->n_layers = qd_max(o->n_layers, (uint64_t)identity.layer + 1);
        if (qd_is_weight_of(identity, QD_ROLE_ROUTER)) o->n_experts = tensor->view.n_rows;
        if (qd_is_weight_of(identity, QD_ROLE_Q)) o->n_heads = tensor->view.n_rows;
        if (qd_is_weight_of(identity, QD_ROLE_V)) o->n_value_heads = tensor->view.n_rows;
    }
    o->is_70b = o->n_layers == LAYERS_OF_70B && o->n_value_heads < o->n_heads;
    const qd_side_file *file = qd_model_find_file(model, QD_GGUF_ENTRIES_FILE);
    qd_text entries = {0};
    qd_status status = file ? qd_side_file_load(file, &entries) : QD_OK;
    if (file && status == QD_OK) follow_entries(&entries, o);
    qd_text_free(&entries);
    return status;
}

static qd_traits when(bool condition, qd_traits traits) {
    return condition ? traits : 0;
}

static qd_traits traits_of_model(const qd_model *model, const outline *o) {
    return when(o->n_value_heads && o->n_heads / o->n_value_heads >= 4, QD_GQA) |
           when(o->n_experts >= 4, QD_4_EXPERTS_OR_MORE) | when(o->n_experts == 8, QD_8_EXPERTS) |
           when(o->is_70b, QD_70B) | (o->is_falcon ? QD_FALCON : QD_NOT_FALCON) |
           (model->importance_checksum ? QD_IMATRIX : QD_NO_IMATRIX);
}

static qd_traits kind_of(qd_identity identity) {
    static const qd_traits kinds[QD_OWN_ROLE] = {
        [QD_ROLE_HEAD] = QD_HEAD,        [QD_ROLE_EMBEDDING] = QD_EMBEDDING,
        [QD_ROLE_Q] = QD_ATTN_Q,         [QD_ROLE_K] = QD_ATTN_K,
        [QD_ROLE_V] = QD_ATTN_V,         [QD_ROLE_QKV] = QD_ATTN_V,
        [QD_ROLE_LATENT_KV] = QD_ATTN_V, [QD_ROLE_ATTENTION_OUTPUT] = QD_ATTN_OUTPUT,
        [QD_ROLE_GATE] = QD_GATE,        [QD_ROLE_UP] = QD_UP,
        [QD_ROLE_DOWN] = QD_DOWN,        [QD_ROLE_SHARED_GATE] = QD_GATE,
        [QD_ROLE_SHARED_UP] = QD_UP,     [QD_ROLE_SHARED_DOWN] = QD_DOWN,
        [QD_ROLE_EXPERT_GATE] = QD_GATE, [QD_ROLE_EXPERT_UP] = QD_UP,
        [QD_ROLE_EXPERT_DOWN] = QD_DOWN,
    };
    return identity.role < QD_OWN_ROLE && identity.parameter == QD_PARAMETER_WEIGHT ? kinds[identity.role]
                                                                                    : 0;
}

static qd_traits traits_of_place(uint64_t place, uint64_t count) {
    bool is_middle = place >= count / 8 && place < 7 * count / 8;
    return when(place < 2, QD_AMONG_FIRST_2) | when(place < 4, QD_AMONG_FIRST_4) |
           when(place < count / 16, QD_VERY_EARLY) | when(place < count / 8, QD_EARLY) |
           when(is_middle, QD_MIDDLE) | when(!is_middle || (place - count / 8) % 3 == 2, QD_FAVOURED);
}

/* A tensor of the file. The experts of a stack have one name. */
typedef struct {
    const char *name;
    int64_t layer; /* -1 unless the name starts with one */
    size_t index;
} named_tensor;

static int compare_tensors(const void *first, const void *second) {
    const named_tensor *a = first, *b = second;
    return a->layer != b->layer ? (a->layer > b->layer) - (a->layer < b->layer) : strcmp(a->name, b->name);
}

static bool is_new_name(const named_tensor *sorted, size_t i) {
    return i == 0 || compare_tensors(&sorted[i - 1], &sorted[i]) != 0;
}

static void add_places(const named_tensor *sorted, size_t n_tensors, const outline *o, qd_traits *traits) {
    uint64_t n_values = 0, n_seen[N_KINDS] = {0};
    for (size_t i = 0; i < n_tensors; i++)
        n_values += is_new_name(sorted, i) && traits[sorted[i].index] & QD_ATTN_V;
    for (size_t i = 0; i < n_tensors; i++) {
        qd_traits *own = &traits[sorted[i].index], kind = *own & (QD_ATTN_V | QD_GATE | QD_UP | QD_DOWN);
        if (!kind) continue;
        uint64_t counted = (n_seen[__builtin_ctz(kind)] += is_new_name(sorted, i)) - 1;
        bool goes_by_layer = kind != QD_ATTN_V && o->n_experts > 1 && sorted[i].layer >= 0;
        *own |= traits_of_place(goes_by_layer ? (uint64_t)sorted[i].layer : counted,
                                kind == QD_ATTN_V ? n_values : o->n_layers);
        *own |= when(counted < o->n_layers / 8, QD_COUNTED_EARLY);
    }
}

static qd_status find_traits(const qd_model *model, const qd_spec *base, qd_arena *arena, qd_traits *traits) {
    size_t n_tensors = model->tensors.count;
    outline o = {0};
    named_tensor *sorted;
    QD_TRY(draw_outline(model, &o));
    QD_NEW(arena, sorted, n_tensors + 1);
    bool has_head = false;
    for (size_t i = 0; i < n_tensors; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        qd_identity identity = qd_standard_identity(tensor);
        qd_spelling room;
        const char *name = qd_arena_string(arena, qd_gguf_name_of(tensor, &room));
        QD_TRY(qd_check_stop());
        QD_NEED(name);
        sorted[i] = (named_tensor){
            .name = name, .layer = qd_starts_with(name, "blk.") ? (int64_t)identity.layer : -1, .index = i};
        traits[i] = traits_of_model(model, &o) | kind_of(identity) |
                    when(qd_is_of_experts(name), QD_EXPERTS) |
                    when(tensor->view.n_cols % qd_scheme_of(base)->block_cols != 0, QD_RAGGED);
        /* GGUF holds a tied head as a tensor of its own. */
        has_head |= traits[i] & QD_HEAD && (tensor->tied_to == QD_UNTIED || tensor->alias);
    }
    for (size_t i = 0; i < n_tensors; i++) traits[i] |= when(!has_head && traits[i] & QD_EMBEDDING, QD_HEAD);
    qsort(sorted, n_tensors, sizeof *sorted, compare_tensors);
    add_places(sorted, n_tensors, &o, traits);
    return QD_OK;
}

qd_status qd_find_traits(const qd_model *model, const qd_spec *base, qd_traits *traits) {
    qd_arena arena = {0};
    qd_status status = find_traits(model, base, &arena, traits);
    qd_arena_free(&arena);
    return status;
}
