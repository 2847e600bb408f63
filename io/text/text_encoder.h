/* A model's tokenizer at work. It takes the stages of Hugging Face's `tokenizers`:
 *
 *     1. The added tokens that are not `normalized` are cut out of the text.       added_tokens.c
 *     2. What lies between them is normalized,                                     normalizing.c
 *     3. and the other added tokens are cut out of that.                           added_tokens.c
 *     4. The rest is split into words,                                             splitting.c
 *     5. and each word into tokens.                                                bpe.c, unigram.c
 *
 * Each stage hands its pieces straight to the next. pipeline.c says which steps a model has. */
#ifndef QD_TEXT_ENCODER_H
#define QD_TEXT_ENCODER_H

#include "corpus.h"
#include "stop.h"
#include "text_pattern.h"
#include "tokenizer_parts.h"
#include "trie.h"

#include <string.h>

#define QD_GIVE_IDS "tokenize the text with transformers, and give a .npy of ids"

enum { QD_MAX_TEXT_STEPS = 16 };

/* A class of transformers that keeps only a vocabulary and its merges, and builds the rest itself. */
typedef struct {
    const char *name;
    const char *const *model_types; /* globs of those that get it if no config names a class */
    const char *const *defaults;    /* a key such as "unk_token", its text, the next key, ... */
    bool is_byte_level, has_nfc, splits_digits, has_metaspace, has_unknown;
    const char *splitting_rule; /* by llama.cpp's name; or NULL for GPT-2's */
} qd_rebuilding_class;

typedef struct {
    qd_tokenizer files;
    qd_model model; /* has the side files, and takes the notes that are meant for a GGUF */
    json_object *config;
    uint8_t *own_types; /* by id, before any token was added; 0 where the tokenizer's model has none */
    uint32_t nul_id;
    bool adds_bos;

    const qd_rebuilding_class *class; /* or NULL */
    bool ignores_merges, falls_back_to_bytes, fuses_unknown;
    uint32_t unknown_id;
    uint32_t byte_ids[256];

    struct qd_added_tokens *added;
    struct qd_normalizers *normalizers;
    struct qd_splitters *splitters;
    struct qd_bpe *bpe;
    struct qd_unigram *unigram;

    qd_corpus *corpus; /* that gets the ids */
    size_t unchecked_work;
} qd_text_encoder;

/* text_encoder.c. It starts as zeros, and is closed after a failure too. Opening it finds the BOS and the
 * EOS, and preparing it all else. */
qd_status qd_text_encoder_open(qd_text_encoder *e, const qd_model *model, uint64_t n_vocabulary);
qd_status qd_text_encoder_prepare(qd_text_encoder *e, qd_corpus *corpus);
void qd_text_encoder_close(qd_text_encoder *e);

/* Of the tokenizer's model, and so not of an added token; or QD_NO_ID. */
uint32_t qd_find_own_token(const qd_text_encoder *e, const char *text);

/* Whether a character without a token can be spelled in bytes. */
bool qd_has_byte_tokens(const qd_text_encoder *e, qd_chars text);

/* pipeline.c and rebuilding_classes.c */
qd_status qd_read_pipeline(qd_text_encoder *e);
qd_status qd_find_rebuilding_class(const qd_tokenizer *t, const qd_rebuilding_class **class);

/* added_tokens.c. The second appends the ids of a valid text. */
qd_status qd_collect_added_tokens(qd_text_encoder *e);
qd_status qd_encode_text(qd_text_encoder *e, qd_chars text);
void qd_free_added_tokens(struct qd_added_tokens *added);

/* normalizing.c. A step is one of tokenizer.json's, and may be NULL. */
qd_status qd_add_normalizer(qd_text_encoder *e, const json_object *step);
qd_status qd_add_charsmap(qd_text_encoder *e, const qd_text *charsmap);
/* The result lasts until the next call. *is_first is cleared if the text's start is removed. */
qd_status qd_normalize_text(qd_text_encoder *e, qd_chars *text, bool *is_first);
void qd_free_normalizers(struct qd_normalizers *normalizers);

/* unicode_forms.c. `form` is "NFC", "NFD", "NFKC" or "NFKD". */
qd_status qd_append_in_form(qd_text_encoder *e, const char *form, qd_chars text, qd_text *out);

/* splitting.c */
qd_status qd_add_splitter(qd_text_encoder *e, const json_object *step);
qd_status qd_add_pattern_splitter(qd_text_encoder *e, const char *pattern);
qd_status qd_add_user_piece_splitter(qd_text_encoder *e);
qd_status qd_encode_words(qd_text_encoder *e, qd_chars text, bool is_first);
void qd_free_splitters(struct qd_splitters *splitters);

/* bpe.c, and piece_merges.c for a SentencePiece file, which lists no merges */
qd_status qd_prepare_bpe(qd_text_encoder *e);
qd_status qd_add_bpe_merge(qd_text_encoder *e, uint32_t left, uint32_t right, uint32_t whole);
qd_status qd_derive_piece_merges(qd_text_encoder *e);
qd_status qd_encode_by_bpe(qd_text_encoder *e, qd_chars word);
void qd_free_bpe(struct qd_bpe *bpe);

/* unigram.c */
qd_status qd_prepare_unigram(qd_text_encoder *e);
qd_status qd_encode_by_unigram(qd_text_encoder *e, qd_chars word);
void qd_free_unigram(struct qd_unigram *unigram);

static inline qd_status qd_emit_id(qd_text_encoder *e, uint32_t id) {
    QD_APPEND(e->corpus->ids, id);
    return QD_OK;
}

/* Heeds a request to stop, without reading the clock at each of many small steps. */
static inline qd_status qd_count_text_work(qd_text_encoder *e) {
    return ++e->unchecked_work % 4096 ? QD_OK : qd_check_stop();
}

static inline bool qd_step_has(const json_object *step, const char *key, const char *value) {
    const char *text = qd_json_get_string(step, key);
    return text && strcmp(text, value) == 0;
}

/* splitting.c. For a step with a `pattern`; and for one that qdist lacks. */
qd_status qd_open_step_pattern(const json_object *step, qd_text_pattern **pattern);
qd_status qd_refuse_text_step(const json_object *step);

#endif
