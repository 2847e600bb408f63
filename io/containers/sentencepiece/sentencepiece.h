/* The pieces of a SentencePiece model. It is a protobuf whose field 1 repeats, in the order of ids, a message
 * with the text in field 1, the score in 2 and the type in 3. */
#ifndef QD_SENTENCEPIECE_H
#define QD_SENTENCEPIECE_H

#include "text.h"

/* GGUF numbers its token types alike. */
enum {
    QD_PIECE_NORMAL = 1,
    QD_PIECE_UNKNOWN,
    QD_PIECE_CONTROL,
    QD_PIECE_USER,
    QD_PIECE_UNUSED,
    QD_PIECE_BYTE
};

typedef struct {
    const char *text; /* not terminated */
    size_t length;
    float score;
    uint64_t type;
} qd_piece;

/* The message gives the cause alone. */
qd_status qd_each_piece(const qd_text *model, qd_status (*visit)(void *context, const qd_piece *piece),
                        void *context);

enum { QD_UNIGRAM_MODEL = 1, QD_BPE_MODEL, QD_WORD_MODEL, QD_CHARACTER_MODEL };

typedef struct {
    const char *data; /* not terminated */
    size_t length;
} qd_piece_bytes;

/* From the trainer's settings in field 2 and the normalizer's in field 3. */
typedef struct {
    uint64_t model_type;
    bool treats_whitespace_as_suffix, adds_dummy_prefix, removes_extra_whitespaces, escapes_whitespaces;
    qd_piece_bytes bos_piece, eos_piece, charsmap;
} qd_piece_settings;

qd_status qd_read_piece_settings(const qd_text *model, qd_piece_settings *settings);

#endif
