/* The SentencePiece model in a tokenizer.model. */
#include "file.h"
#include "tokenizer_parts.h"

#include <inttypes.h>
#include <string.h>

static qd_status add_piece(void *context, const qd_piece *piece) {
    qd_tokenizer *t = context;
    if (t->n_used == t->n_tokens) return qd_refuse_excess_tokens(t);
    if (piece->type < QD_PIECE_NORMAL || piece->type > QD_PIECE_BYTE)
        return qd_fail("the piece %" PRIu64 " has an unknown type; " QD_DAMAGED, t->n_used);
    if (piece->length > 1 && memchr(piece->text, '\0', piece->length))
        return qd_fail("the piece %" PRIu64 " " QD_NUL_CAUSE "; " QD_NOT_IN_GGUF, t->n_used);
    const char *text = qd_arena_copy(&t->arena, piece->text, piece->length);
    QD_NEED(text);
    t->tokens[t->n_used++] = (qd_token){.text = text,
                                        .score = piece->score,
                                        .type = (int32_t)piece->type,
                                        .is_user_piece = piece->type == QD_PIECE_USER};
    return QD_OK;
}

static qd_status read_model(qd_tokenizer *t, const qd_text *content) {
    qd_piece_settings settings;
    QD_TRY(qd_each_piece(content, add_piece, t));
    QD_TRY(qd_read_piece_settings(content, &settings));
    if (settings.model_type == QD_WORD_MODEL || settings.treats_whitespace_as_suffix)
        return qd_fail("it has %s, which llama.cpp lacks; " QD_NOT_IN_GGUF,
                       settings.treats_whitespace_as_suffix ? "treat_whitespace_as_suffix"
                                                            : "a model of whole words");
    /* A model of characters is a BPE with nothing to merge. */
    t->kind = settings.model_type == QD_UNIGRAM_MODEL ? QD_UNIGRAM : QD_PIECE_BPE;
    t->rules = (qd_text_rules){.escapes_spaces = settings.escapes_whitespaces,
                               .adds_space_prefix = settings.adds_dummy_prefix,
                               .removes_extra_spaces = settings.removes_extra_whitespaces};
    QD_NEED(t->bos_piece = qd_arena_copy(&t->arena, settings.bos_piece.data, settings.bos_piece.length));
    QD_NEED(t->eos_piece = qd_arena_copy(&t->arena, settings.eos_piece.data, settings.eos_piece.length));
    qd_text_append(&t->rules.charsmap, settings.charsmap.data, settings.charsmap.length);
    return qd_text_status(&t->rules.charsmap);
}

qd_status qd_read_tokenizer_model(qd_tokenizer *t, const qd_side_file *file) {
    qd_text content = {0};
    qd_status status = qd_side_file_load(file, &content);
    if (status == QD_OK) status = qd_check_not_placeholder(content.data, content.length, file->name);
    if (status == QD_OK && read_model(t, &content) != QD_OK)
        status = qd_fail("%s: %s", file->name, qd_message());
    qd_text_free(&content);
    return status;
}
