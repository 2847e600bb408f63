/* The normalizers of tokenizer.json. Each step copies the text to the other of two buffers. */
#include "text_encoder.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_CONTENT_BYTES = 16, MAX_GROWTH = 64, MAX_CLUSTER_BYTES = 5 };

typedef struct normalizer normalizer;

typedef struct {
    qd_text_encoder *encoder;
    qd_chars text;
    qd_text *out;
    bool removes_start;
} pass;

struct normalizer {
    qd_status (*apply)(const normalizer *step, pass *p);
    char content[MAX_CONTENT_BYTES + 1]; /* that it inserts; or the name of a form */
    qd_text_pattern *pattern;
    qd_text charsmap;
    bool strips_left, strips_right;
};

struct qd_normalizers {
    normalizer steps[QD_MAX_TEXT_STEPS];
    size_t count;
    qd_text buffers[2];
};

static void keep(pass *p, size_t start, size_t end) {
    qd_text_append(p->out, p->text.data + start, end - start);
}

static qd_status apply_form(const normalizer *step, pass *p) {
    return qd_append_in_form(p->encoder, step->content, p->text, p->out);
}

static qd_status prepend(const normalizer *step, pass *p) {
    qd_text_add(p->out, step->content);
    keep(p, 0, p->text.length);
    return QD_OK;
}

static qd_status strip(const normalizer *step, pass *p) {
    size_t start = step->strips_left ? qd_skip_spaces(p->text, 0) : 0;
    keep(p, start, qd_max(start, step->strips_right ? qd_find_last_spaces(p->text) : p->text.length));
    p->removes_start = start > 0;
    return QD_OK;
}

/* A replacement counts as standing where the last character of its match stood. */
static qd_status replace(const normalizer *step, pass *p) {
    for (qd_text_match match = {0};;) {
        size_t done = match.end;
        QD_TRY(qd_count_text_work(p->encoder));
        QD_TRY(qd_text_pattern_next(step->pattern, p->text, &match));
        keep(p, done, match.is_found ? match.start : p->text.length);
        if (!match.is_found) return QD_OK;
        qd_text_add(p->out, step->content);
        if (match.start > 0 || match.end == 0) continue;
        size_t last = match.end;
        qd_previous_character(p->text, &last);
        p->removes_start = last > 0 || !*step->content;
    }
}

static size_t find_cluster_end(qd_chars text, size_t at) {
    int32_t state = 0, last = qd_next_character(text, &at);
    for (size_t next = at; next < text.length; at = next) {
        int32_t code = qd_next_character(text, &next);
        if (utf8proc_grapheme_break_stateful(last, code, &state)) break;
        last = code;
    }
    return at;
}

/* By the rule for its shortest start. */
static bool replace_whole(const normalizer *step, pass *p, size_t start, size_t end) {
    char key[MAX_CLUSTER_BYTES + 1] = {0};
    const char *replacement = NULL;
    for (size_t i = 0; !replacement && end - start <= MAX_CLUSTER_BYTES && i < end - start; i++) {
        key[i] = p->text.data[start + i];
        replacement = qd_charsmap_replacement(&step->charsmap, key);
    }
    if (replacement) qd_text_add(p->out, replacement);
    return replacement != NULL;
}

/* Unlike SentencePiece, `tokenizers` tries each short grapheme cluster, and then its characters. */
static qd_status apply_charsmap(const normalizer *step, pass *p) {
    for (size_t at = 0, end; at < p->text.length; at = end) {
        QD_TRY(qd_count_text_work(p->encoder));
        end = find_cluster_end(p->text, at);
        if (replace_whole(step, p, at, end)) continue;
        for (size_t next = at; at < end; at = next) {
            qd_next_character(p->text, &next);
            if (!replace_whole(step, p, at, next)) keep(p, at, next);
        }
    }
    QD_TRY(qd_text_status(p->out));
    return qd_count_valid_bytes(p->out) == p->out->length
               ? QD_OK
               : qd_fail("the tokenizer's precompiled_charsmap gives what is not UTF-8");
}

qd_status qd_normalize_text(qd_text_encoder *e, qd_chars *text, bool *is_first) {
    size_t most_bytes = MAX_GROWTH * (text->length + MAX_CONTENT_BYTES);
    for (size_t i = 0; e->normalizers && i < e->normalizers->count && text->length; i++) {
        const normalizer *step = &e->normalizers->steps[i];
        pass p = {.encoder = e, .text = *text, .out = &e->normalizers->buffers[i % 2]};
        p.out->length = 0;
        QD_TRY(step->apply(step, &p));
        QD_TRY(qd_text_status(p.out));
        if (p.out->length > most_bytes)
            return qd_fail("the tokenizer's normalizer makes it over %d times as long; " QD_GIVE_IDS,
                           MAX_GROWTH);
        *text = qd_chars_of(p.out);
        *is_first &= !p.removes_start;
    }
    return QD_OK;
}

static qd_status new_step(qd_text_encoder *e, normalizer **step) {
    if (!e->normalizers) QD_NEED(e->normalizers = calloc(1, sizeof *e->normalizers));
    if (e->normalizers->count == QD_MAX_TEXT_STEPS)
        return qd_fail("its normalizer has over %d steps", QD_MAX_TEXT_STEPS);
    *step = &e->normalizers->steps[e->normalizers->count++];
    return QD_OK;
}

static qd_status read_content(normalizer *step, const json_object *json, const char *key) {
    const char *content = qd_json_get_string(json, key);
    if (!content || strlen(content) > MAX_CONTENT_BYTES || !qd_is_utf8(content))
        return qd_refuse_text_step(json);
    memcpy(step->content, content, strlen(content));
    return QD_OK;
}

static qd_status read_step(normalizer *step, const json_object *json) {
    static const char *const forms[] = {"NF[CD]", "NFK[CD]", NULL};
    const char *type = qd_json_get_string(json, "type");
    if (type && qd_matches_any(type, forms)) {
        step->apply = apply_form;
        return read_content(step, json, "type");
    }
    if (qd_step_has(json, "type", "Prepend")) {
        step->apply = prepend;
        return read_content(step, json, "prepend");
    }
    if (qd_step_has(json, "type", "Replace")) {
        step->apply = replace;
        QD_TRY(read_content(step, json, "content"));
        return qd_open_step_pattern(json, &step->pattern);
    }
    if (qd_step_has(json, "type", "Precompiled")) {
        step->apply = apply_charsmap;
        QD_TRY(qd_charsmap_from_base64(qd_json_get_string(json, "precompiled_charsmap"), &step->charsmap));
        return qd_charsmap_check(&step->charsmap);
    }
    step->apply = strip;
    step->strips_left = qd_json_get_flag(json, "strip_left", false);
    step->strips_right = qd_json_get_flag(json, "strip_right", false);
    return qd_step_has(json, "type", "Strip") ? QD_OK : qd_refuse_text_step(json);
}

qd_status qd_add_normalizer(qd_text_encoder *e, const json_object *step) {
    json_object *sequence = qd_json_get(step, "normalizers", json_type_array);
    for (size_t i = 0; i < qd_json_length(sequence); i++)
        QD_TRY(qd_add_normalizer(e, json_object_array_get_idx(sequence, i)));
    if (!step || sequence) return QD_OK;
    normalizer *added;
    QD_TRY(new_step(e, &added));
    return read_step(added, step);
}

qd_status qd_add_charsmap(qd_text_encoder *e, const qd_text *charsmap) {
    if (!charsmap->length) return QD_OK;
    normalizer *step;
    QD_TRY(qd_charsmap_check(charsmap));
    QD_TRY(new_step(e, &step));
    step->apply = apply_charsmap;
    qd_text_append(&step->charsmap, charsmap->data, charsmap->length);
    return qd_text_status(&step->charsmap);
}

void qd_free_normalizers(struct qd_normalizers *normalizers) {
    if (!normalizers) return;
    for (size_t i = 0; i < normalizers->count; i++) {
        qd_text_pattern_close(normalizers->steps[i].pattern);
        qd_text_free(&normalizers->steps[i].charsmap);
    }
    for (size_t i = 0; i < QD_COUNT(normalizers->buffers); i++) qd_text_free(&normalizers->buffers[i]);
    free(normalizers);
}
