#include "text_encoder.h"

#include "hf_config.h"

#include <stdio.h>
#include <stdlib.h>

static qd_status note_own_tokens(qd_text_encoder *e) {
    const qd_tokenizer *t = &e->files;
    QD_NEED(e->own_types = calloc(t->n_tokens, sizeof *e->own_types));
    e->nul_id = QD_NO_ID;
    for (uint32_t id = 0; id < t->n_tokens; id++) {
        const char *text = t->tokens[id].text;
        if (text && !qd_is_utf8(text)) return qd_fail("the token %u is not in UTF-8", id);
        if (text && *text) e->own_types[id] = (uint8_t)t->tokens[id].type;
        if (text && !*text) e->nul_id = id;
    }
    return QD_OK;
}

qd_status qd_text_encoder_open(qd_text_encoder *e, const qd_model *model, uint64_t n_vocabulary) {
    qd_tokenizer *t = &e->files;
    e->model.files = model->files;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &e->config));
    *t = (qd_tokenizer){.model = &e->model, .config = e->config, .n_tokens = n_vocabulary};
    QD_TRY(qd_open_tokenizer(t));
    if (!t->json && !t->file)
        return qd_fail("it has neither " QD_TOKENIZER_JSON " nor " QD_TOKENIZER_MODEL "; %s",
                       qd_model_find_file(model, "vocab.json") ? QD_SAVE_AS_JSON : "add the model's own");
    if (t->json) QD_TRY_IN(qd_read_json_vocabulary(t), QD_TOKENIZER_JSON);
    QD_TRY(note_own_tokens(e));
    QD_TRY(qd_read_added_tokens(t));
    return qd_find_text_ends(t, &e->adds_bos);
}

uint32_t qd_find_own_token(const qd_text_encoder *e, const char *text) {
    uint64_t id = qd_find_token(&e->files, text);
    return id != QD_NO_TOKEN && e->own_types[id] ? (uint32_t)id : QD_NO_ID;
}

bool qd_has_byte_tokens(const qd_text_encoder *e, qd_chars text) {
    for (size_t i = 0; i < text.length; i++)
        if (e->byte_ids[(uint8_t)text.data[i]] == QD_NO_ID) return false;
    return true;
}

static void find_byte_tokens(qd_text_encoder *e) {
    for (unsigned byte = 0; byte < QD_COUNT(e->byte_ids); byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02X>", byte & 0xFF);
        e->byte_ids[byte] = e->falls_back_to_bytes ? qd_find_own_token(e, name) : QD_NO_ID;
    }
}

static qd_status prepare(qd_text_encoder *e) {
    QD_TRY(qd_read_pipeline(e));
    find_byte_tokens(e);
    QD_TRY(e->files.kind == QD_UNIGRAM ? qd_prepare_unigram(e) : qd_prepare_bpe(e));
    return qd_collect_added_tokens(e);
}

qd_status qd_text_encoder_prepare(qd_text_encoder *e, qd_corpus *corpus) {
    e->corpus = corpus;
    QD_TRY_IN(prepare(e), "%s", e->files.file ? e->files.file->name : QD_TOKENIZER_JSON);
    return QD_OK;
}

void qd_text_encoder_close(qd_text_encoder *e) {
    qd_free_added_tokens(e->added);
    qd_free_normalizers(e->normalizers);
    qd_free_splitters(e->splitters);
    qd_free_bpe(e->bpe);
    qd_free_unigram(e->unigram);
    free(e->own_types);
    qd_close_tokenizer(&e->files);
    json_object_put(e->config);
    e->model.files.items = NULL; /* they are the caller's */
    qd_model_free(&e->model);
}
