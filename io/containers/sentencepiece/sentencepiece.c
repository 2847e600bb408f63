#include "sentencepiece.h"

#include <string.h>

enum { VARINT, FIXED64, DELIMITED, FIXED32 = 5 };

#define TAG(number, wire_type) ((number) << 3 | (wire_type))

typedef struct {
    const char *at, *end;
} bytes;

typedef struct {
    uint64_t tag, number;
    bytes content;
} field;

static bool read_varint(bytes *from, uint64_t *value) {
    *value = 0;
    for (unsigned shift = 0; shift < 64 && from->at < from->end; shift += 7) {
        *value |= (uint64_t)(*from->at & 0x7F) << shift;
        if (!(*from->at++ & 0x80)) return true;
    }
    return false;
}

#define FAIL_TO_PARSE() qd_fail("not a SentencePiece model, or a truncated one; copy or download it again")

static qd_status read_field(bytes *from, field *next) {
    bool is_valid = read_varint(from, &next->tag);
    uint64_t type = next->tag & 7;
    if (type == VARINT || type == DELIMITED) is_valid = is_valid && read_varint(from, &next->number);
    uint64_t length = type == VARINT ? 0 : type == FIXED64 ? 8 : type == FIXED32 ? 4 : UINT64_MAX;
    if (is_valid && type == DELIMITED) length = next->number;
    if (!is_valid || length > (uint64_t)(from->end - from->at)) return FAIL_TO_PARSE();
    next->content = (bytes){.at = from->at, .end = from->at + length};
    from->at += length;
    return QD_OK;
}

static qd_status read_piece(bytes from, qd_piece *piece) {
    *piece = (qd_piece){.text = "", .type = QD_PIECE_NORMAL};
    for (field next; from.at < from.end;) {
        QD_TRY(read_field(&from, &next));
        if (next.tag == TAG(1, DELIMITED)) piece->text = next.content.at, piece->length = next.number;
        if (next.tag == TAG(2, FIXED32)) memcpy(&piece->score, next.content.at, sizeof piece->score);
        if (next.tag == TAG(3, VARINT)) piece->type = next.number;
    }
    return QD_OK;
}

qd_status qd_each_piece(const qd_text *model, qd_status (*visit)(void *context, const qd_piece *piece),
                        void *context) {
    bool has_settings = false; /* they follow the pieces, so a file cut between two pieces lacks them */
    for (bytes from = {.at = model->data, .end = model->data + model->length}; from.at < from.end;) {
        field next;
        qd_piece piece;
        QD_TRY(read_field(&from, &next));
        has_settings |= next.tag != TAG(1, DELIMITED);
        if (next.tag != TAG(1, DELIMITED)) continue;
        QD_TRY(read_piece(next.content, &piece));
        QD_TRY(visit(context, &piece));
    }
    return has_settings ? QD_OK : FAIL_TO_PARSE();
}

static qd_piece_bytes content_of(const field *f) {
    return (qd_piece_bytes){.data = f->content.at, .length = f->number};
}

static void take_trainer_field(const field *f, qd_piece_settings *settings) {
    if (f->tag == TAG(3, VARINT)) settings->model_type = f->number;
    if (f->tag == TAG(24, VARINT)) settings->treats_whitespace_as_suffix = f->number;
    if (f->tag == TAG(46, DELIMITED)) settings->bos_piece = content_of(f);
    if (f->tag == TAG(47, DELIMITED)) settings->eos_piece = content_of(f);
}

static void take_normalizer_field(const field *f, qd_piece_settings *settings) {
    if (f->tag == TAG(2, DELIMITED)) settings->charsmap = content_of(f);
    if (f->tag == TAG(3, VARINT)) settings->adds_dummy_prefix = f->number;
    if (f->tag == TAG(4, VARINT)) settings->removes_extra_whitespaces = f->number;
    if (f->tag == TAG(5, VARINT)) settings->escapes_whitespaces = f->number;
}

qd_status qd_read_piece_settings(const qd_text *model, qd_piece_settings *settings) {
    *settings = (qd_piece_settings){.model_type = QD_UNIGRAM_MODEL,
                                    .adds_dummy_prefix = true,
                                    .removes_extra_whitespaces = true,
                                    .escapes_whitespaces = true,
                                    .bos_piece = {.data = "<s>", .length = strlen("<s>")},
                                    .eos_piece = {.data = "</s>", .length = strlen("</s>")},
                                    .charsmap = {.data = ""}};
    for (bytes from = {.at = model->data, .end = model->data + model->length}; from.at < from.end;) {
        field group, next;
        QD_TRY(read_field(&from, &group));
        bool is_trainer = group.tag == TAG(2, DELIMITED);
        if (!is_trainer && group.tag != TAG(3, DELIMITED)) continue;
        while (group.content.at < group.content.end) {
            QD_TRY(read_field(&group.content, &next));
            (is_trainer ? take_trainer_field : take_normalizer_field)(&next, settings);
        }
    }
    return QD_OK;
}
