/* An adapter names modules as transformers holds them in memory, which is not always as they are saved. Each
 * of the model's tensors is therefore indexed under three keys, which are tried in turn: its name; its name
 * without the containers that transformers adds or moves; and its identity in the model's family. A key that
 * two tensors have finds neither. */
#include "merger.h"

#include "arithmetic.h"
#include "guess.h"
#include "stop.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTAINERS "model|language_model|transformer|backbone|bert|roberta"

typedef struct {
    char text[2 * QD_MAX_NAME_BYTES];
} key;

typedef bool key_maker(const qd_merger *m, const char *name, key *made);

static bool by_name(const qd_merger *m, const char *name, key *made) {
    (void)m;
    snprintf(made->text, sizeof made->text, "=%s", name);
    return true;
}

static bool is_word(const char *word, size_t length, const char *other) {
    return other && strlen(other) == length && memcmp(word, other, length) == 0;
}

static bool by_words(const qd_merger *m, const char *name, key *made) {
    static const char *const synonyms[][2] = {{"block_sparse_moe", "mlp"},
                                              {"embed_out", "lm_head"},
                                              {"w1", "gate_proj"},
                                              {"w2", "down_proj"},
                                              {"w3", "up_proj"}};
    const char *type = qd_json_get_string(m->config, "model_type");
    size_t at = 0;
    for (const char *word = name; *word && at < sizeof made->text; word += *word == '.') {
        size_t length = strcspn(word, "."), n_shown = length;
        const char *shown = word;
        for (size_t i = 0; i < QD_COUNT(synonyms); i++)
            if (is_word(word, length, synonyms[i][0])) n_shown = strlen(shown = synonyms[i][1]);
        bool is_container = at ? is_word(word, length, "vision_model")
                               : qd_is_listed_word(word, length, CONTAINERS) || is_word(word, length, type);
        if (!is_container)
            at += (size_t)snprintf(made->text + at, sizeof made->text - at, ".%.*s", (int)n_shown, shown);
        word += length;
    }
    return at > 0 && at < sizeof made->text;
}

static bool by_identity(const qd_merger *m, const char *name, key *made) {
    qd_match match = {.dialect = m->family ? m->family->hf : NULL, .name = name};
    if (!m->family || !qd_next_match(&match)) return false;
    qd_identity identity = match.identity;
    snprintf(made->text, sizeof made->text, "#%u %u %" PRIu32 " %" PRIu32 " %zu %d", (unsigned)identity.role,
             (unsigned)identity.parameter, identity.layer, identity.expert, qd_count_roles(match.row),
             match.row->is_stacked);
    return true;
}

static key_maker *const key_makers[] = {by_name, by_words, by_identity};

static int compare_places(const void *a, const void *b) {
    return strcmp(((const qd_place *)a)->key, ((const qd_place *)b)->key);
}

qd_status qd_index_places(qd_merger *m) {
    for (size_t i = 0; i < m->edited.tensors.count; i++) {
        QD_TRY(qd_check_stop());
        for (size_t j = 0; j < QD_COUNT(key_makers); j++) {
            key made;
            if (!key_makers[j](m, m->edited.tensors.items[i].name, &made)) continue;
            qd_place place = {.key = qd_arena_string(&m->edited.arena, made.text), .index = i};
            QD_NEED(place.key);
            QD_APPEND(m->places, place);
        }
    }
    qd_place *places = m->places.items;
    if (places) qsort(places, m->places.count, sizeof *places, compare_places);
    for (size_t i = 1; places && i < m->places.count; i++)
        if (compare_places(&places[i - 1], &places[i]) == 0)
            places[i - 1].index = places[i].index = QD_NOWHERE;
    return QD_OK;
}

size_t qd_place_of(qd_merger *m, const char *format, ...) {
    char name[QD_MAX_NAME_BYTES + 1];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    for (size_t i = 0; (size_t)length < sizeof name && m->places.count && i < QD_COUNT(key_makers); i++) {
        key made;
        if (!key_makers[i](m, name, &made)) continue;
        const qd_place *found = bsearch(&(qd_place){.key = made.text}, m->places.items, m->places.count,
                                        sizeof *found, compare_places);
        if (found && found->index != QD_NOWHERE) return found->index;
    }
    return QD_NOWHERE;
}
