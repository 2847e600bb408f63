/* The table is read once, line by line, in memory that does not grow with it. Each source word has a list of
 * candidate targets. When one holds half as many again as are wanted, a quickselect cuts it back to the best,
 * and later pairs that are worse than those are dropped at once. */
#include "shortlist.h"

#include "arena.h"
#include "arithmetic.h"
#include "lines.h"
#include "output.h"
#include "text.h"
#include "vocabulary.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC 0xF11A48D5013417F5U

enum { TARGET, SOURCE, PROBABILITY, N_FIELDS };
enum { CHECKED_OFFSET = 16, FLUSH_BYTES = 1 << 20 };
enum { FIRST_CAPACITY = 8 };

/* A key has the probability's bits above the id, so keys order as Marian's pairs do. */
typedef struct {
    uint64_t *keys;
    uint64_t least_key; /* that could still be among the best */
    uint32_t count, capacity;
} candidate_list;

typedef struct {
    candidate_list *sources;
    uint32_t *places; /* by target, while one list is pruned */
    uint64_t n_sources, n_best;
} likeliest_targets;

/* Close it after a failure too. */
static qd_status likeliest_open(likeliest_targets *likeliest, uint64_t n_sources, uint64_t n_targets,
                                uint64_t n_best) {
    QD_NEED(likeliest->sources = calloc(n_sources, sizeof *likeliest->sources));
    likeliest->n_sources = n_sources;
    likeliest->n_best = qd_min(n_best, n_targets);
    QD_NEED(likeliest->places = calloc(n_targets, sizeof *likeliest->places));
    return QD_OK;
}

static void likeliest_close(likeliest_targets *likeliest) {
    for (uint64_t i = 0; i < likeliest->n_sources; i++) free(likeliest->sources[i].keys);
    free(likeliest->sources);
    free(likeliest->places);
}

/* A place that an earlier list left behind does not point at its target, so none need be cleared. */
static void merge_repeats(candidate_list *list, uint32_t *places) {
    uint32_t n_kept = 0;
    for (uint32_t i = 0; i < list->count; i++) {
        uint64_t key = list->keys[i];
        uint32_t target = (uint32_t)key, place = places[target];
        if (place < n_kept && (uint32_t)list->keys[place] == target) {
            list->keys[place] = qd_max(list->keys[place], key);
        } else {
            places[target] = n_kept;
            list->keys[n_kept++] = key;
        }
    }
    list->count = n_kept;
}

static void swap(uint64_t *a, uint64_t *b) {
    uint64_t first = *a;
    *a = *b;
    *b = first;
}

/* Quickselect: afterwards the keys before `place` are greater than the one there. All differ. */
static void put_greater_first(uint64_t *keys, size_t count, size_t place) {
    for (size_t start = 0, end = count; end - start > 1;) {
        swap(&keys[start + qd_scramble(end) % (end - start)], &keys[end - 1]);
        size_t split = start;
        for (size_t i = start; i < end - 1; i++) {
            swap(&keys[i], &keys[split]);
            split += keys[split] > keys[end - 1];
        }
        swap(&keys[split], &keys[end - 1]);
        if (split == place) return;
        if (split < place)
            start = split + 1;
        else
            end = split;
    }
}

static void prune(const likeliest_targets *likeliest, candidate_list *list) {
    merge_repeats(list, likeliest->places);
    if (list->count <= likeliest->n_best) return;
    put_greater_first(list->keys, list->count, likeliest->n_best);
    list->count = (uint32_t)likeliest->n_best;
    list->least_key = list->keys[list->count] + 1;
}

/* A pair that comes again keeps its highest probability. */
static qd_status likeliest_add(likeliest_targets *likeliest, uint64_t source, uint64_t target,
                               float probability) {
    candidate_list *list = &likeliest->sources[source];
    uint32_t bits = 0;
    if (probability > 0) memcpy(&bits, &probability, sizeof bits);
    uint64_t key = (uint64_t)bits << 32 | target;
    if (key < list->least_key) return QD_OK;
    uint64_t most = likeliest->n_best + likeliest->n_best / 2 + FIRST_CAPACITY;
    if (list->count == most) prune(likeliest, list);
    if (list->count == list->capacity) {
        uint64_t capacity = qd_min(most, qd_max(FIRST_CAPACITY, 2 * (uint64_t)list->capacity));
        uint64_t *keys = realloc(list->keys, capacity * sizeof *keys);
        QD_NEED(keys);
        list->keys = keys;
        list->capacity = (uint32_t)capacity;
    }
    list->keys[list->count++] = key;
    return QD_OK;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* Leaves only the ids of each source's best targets as its keys, rising. Returns how many there are in all.
 */
static uint64_t likeliest_finish(likeliest_targets *likeliest) {
    uint64_t n_kept = 0;
    for (candidate_list *list = likeliest->sources; list < likeliest->sources + likeliest->n_sources;
         list++) {
        prune(likeliest, list);
        for (uint32_t i = 0; i < list->count; i++) list->keys[i] = (uint32_t)list->keys[i];
        if (list->count) qsort(list->keys, list->count, sizeof *list->keys, compare_keys);
        n_kept += list->count;
    }
    return n_kept;
}

typedef struct {
    char text[64]; /* empty if it was too long */
    uint64_t id;
    bool is_unknown;
} known_word;

typedef struct {
    const qd_shortlist_request *request;
    qd_shortlist_outcome *outcome;
    qd_vocabulary vocabularies[2]; /* TARGET and SOURCE */
    uint64_t n_unknown[2];
    known_word last_words[2];
    likeliest_targets likeliest;
    qd_output *output;
    qd_output_file *file;
    qd_text pending;
    uint64_t checksum;
} builder;

static bool is_log_message(char *const *fields, size_t n_fields) {
    static const char *const starts[] = {"[[][12][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]", "tcmalloc:", NULL};
    return n_fields > 1 && qd_matches_any(fields[0], starts);
}

/* Aligners group a table's lines by one of the two words. */
static uint64_t look_up(builder *b, size_t side, const char *text) {
    known_word *last = &b->last_words[side];
    if (strcmp(text, last->text) != 0) {
        last->id = b->vocabularies[side].unknown_id;
        last->is_unknown = !qd_dictionary_find(&b->vocabularies[side].ids, text, &last->id);
        if (!memccpy(last->text, text, '\0', sizeof last->text)) *last->text = '\0';
    }
    b->n_unknown[side] += last->is_unknown;
    return last->id;
}

static qd_status take_line(void *context, char *line) {
    builder *b = context;
    char *fields[N_FIELDS], *end = NULL;
    size_t n_fields = qd_split_fields(line, fields, N_FIELDS);
    float probability = n_fields == N_FIELDS ? strtof(fields[PROBABILITY], &end) : NAN;
    if (!end || *end || !isfinite(probability)) {
        if (n_fields == 0 || is_log_message(fields, n_fields)) return QD_OK;
        if (end) return qd_fail("'%.80s' is not a probability; mend or remove the line", fields[PROBABILITY]);
        return qd_fail("it has %zu fields, not `TARGET SOURCE PROBABILITY`; mend or remove the line",
                       n_fields);
    }
    if (probability < 0)
        return qd_fail("'%.80s' is negative; if the table holds logarithms, give their exponentials",
                       fields[PROBABILITY]);
    if (strcmp(fields[TARGET], "NULL") == 0 || strcmp(fields[SOURCE], "NULL") == 0) return QD_OK;
    uint64_t ids[] = {look_up(b, TARGET, fields[TARGET]), look_up(b, SOURCE, fields[SOURCE])};
    b->outcome->n_pairs_read++;
    if ((double)ids[TARGET] < b->request->threshold) return QD_OK;
    return likeliest_add(&b->likeliest, ids[SOURCE], ids[TARGET], probability);
}

/* Until the end, half a word waits for its other half. */
static qd_status flush(builder *b, bool is_end) {
    QD_TRY(qd_text_status(&b->pending));
    size_t n_left = is_end ? 0 : b->pending.length % sizeof(uint64_t), n_bytes = b->pending.length - n_left;
    for (size_t at = 0; at + sizeof(uint64_t) <= n_bytes; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, b->pending.data + at, sizeof word);
        b->checksum ^= word + 0x9E3779B9 + (b->checksum << 6) + (b->checksum >> 2);
    }
    QD_TRY(qd_output_write(b->file, b->pending.data, n_bytes, b->outcome->n_bytes));
    b->outcome->n_bytes += n_bytes;
    memmove(b->pending.data, b->pending.data + n_bytes, b->pending.length = n_left);
    return QD_OK;
}

static qd_status write_file(builder *b) {
    const candidate_list *lists = b->likeliest.sources, *end = lists + b->likeliest.n_sources;
    uint64_t offset = 0;
    uint64_t sizes[] = {b->request->first, b->request->best, b->likeliest.n_sources + 1,
                        b->outcome->n_pairs_kept, offset};
    b->outcome->n_bytes = CHECKED_OFFSET;
    qd_text_append(&b->pending, sizes, sizeof sizes);
    for (const candidate_list *list = lists; list < end; list++) {
        offset += list->count;
        qd_text_append(&b->pending, &offset, sizeof offset);
    }
    for (const candidate_list *list = lists; list < end; list++) {
        for (uint32_t i = 0; i < list->count; i++)
            qd_text_append(&b->pending, &list->keys[i], sizeof(uint32_t));
        if (b->pending.length >= FLUSH_BYTES) QD_TRY(flush(b, false));
    }
    QD_TRY(flush(b, true));
    QD_TRY(qd_output_write(b->file, (uint64_t[]){MAGIC, b->checksum}, CHECKED_OFFSET, 0));
    return qd_output_seal(b->file, b->outcome->n_bytes);
}

static qd_status check_table(const builder *b) {
    const qd_shortlist_request *request = b->request;
    if (b->outcome->n_pairs_read == 0)
        return qd_fail("%s: it has no line `TARGET SOURCE PROBABILITY`; make the table again",
                       request->table);
    for (size_t side = TARGET; side <= SOURCE; side++)
        if (b->n_unknown[side] > b->outcome->n_pairs_read / 2)
            return qd_fail(
                "%s: most of its %s words are not in %s; its lines must be `TARGET SOURCE PROBABILITY` in "
                "the vocabularies' pieces, and --vocabs must give the source's first",
                request->table, side == TARGET ? "target" : "source",
                side == TARGET ? request->target_vocabulary : request->source_vocabulary);
    return QD_OK;
}

/* The decoder refuses a file whose last source word has no targets. Id 0 ends a sentence, so it is always a
 * candidate. */
static qd_status fill_last_word(builder *b) {
    uint64_t last = b->likeliest.n_sources - 1;
    if (b->likeliest.sources[last].count > 0) return QD_OK;
    b->likeliest.sources[last].least_key = 0;
    b->outcome->n_pairs_kept++;
    return likeliest_add(&b->likeliest, last, 0, 0);
}

static qd_status build(builder *b) {
    const qd_shortlist_request *request = b->request;
    qd_model *inputs = &b->outcome->inputs;
    inputs->path = request->table;
    QD_TRY(qd_vocabulary_read(&b->vocabularies[SOURCE], request->source_vocabulary, inputs));
    QD_TRY(qd_vocabulary_read(&b->vocabularies[TARGET], request->target_vocabulary, inputs));
    QD_TRY(qd_output_open(&b->output, (qd_output_request){.path = request->output,
                                                          .force = true,
                                                          .is_dry_run = request->is_dry_run,
                                                          .input = inputs}));
    QD_TRY(likeliest_open(&b->likeliest, b->vocabularies[SOURCE].size, b->vocabularies[TARGET].size,
                          request->best));
    QD_TRY(qd_each_line(request->table, take_line, b));
    QD_TRY(check_table(b));
    b->outcome->n_pairs_kept = likeliest_finish(&b->likeliest);
    QD_TRY(fill_last_word(b));
    if (request->threshold > 0)
        QD_TRY(qd_model_note(inputs,
                             "as in Marian, the threshold drops target ids below it, not probabilities"));
    QD_TRY(qd_output_begin(b->output, request->is_dry_run ? QD_REHEARSE : QD_CREATE));
    QD_TRY(qd_output_create(b->output, NULL, QD_STORE_FILE, &b->file));
    QD_TRY(write_file(b));
    return request->is_dry_run ? QD_OK : qd_output_commit(b->output);
}

qd_status qd_write_shortlist(const qd_shortlist_request *request, qd_shortlist_outcome *outcome) {
    builder b = {.request = request, .outcome = outcome};
    qd_status status = build(&b);
    qd_output_close(b.output);
    likeliest_close(&b.likeliest);
    qd_dictionary_free(&b.vocabularies[SOURCE].ids);
    qd_dictionary_free(&b.vocabularies[TARGET].ids);
    qd_text_free(&b.pending);
    return status;
}
