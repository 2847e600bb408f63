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

static qd_status fail_to_parse(void) {
    return qd_fail("not a SentencePiece model, or a truncated one; copy or download it again");
}

static qd_status read_field(bytes *from, field *next) {
    bool is_valid = read_varint(from, &next->tag);
    uint64_t type = next->tag & 7;
    if (type == VARINT || type == DELIMITED) is_valid = is_valid && read_varint(from, &next->number);
    uint64_t length = type == VARINT ? 0 : type == FIXED64 ? 8 : type == FIXED32 ? 4 : UINT64_MAX;
    if (is_valid && type == DELIMITED) length = next->number;
    if (!is_valid || length > (uint64_t)(from->end - from->at)) return fail_to_parse(), QD_FAILED;
    next->content = (bytes){from->at, from->at + length};
    from->at += length;
    return QD_OK;
}

static qd_status read_piece(bytes from, qd_piece *piece) {
    *piece = (qd_piece){"", .type = QD_PIECE_NORMAL};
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
    for (bytes from = {model->data, model->data + model->length}; from.at < from.end;) {
        field next;
        qd_piece piece;
        QD_TRY(read_field(&from, &next));
        has_settings |= next.tag != TAG(1, DELIMITED);
        if (next.tag != TAG(1, DELIMITED)) continue;
        QD_TRY(read_piece(next.content, &piece));
        QD_TRY(visit(context, &piece));
    }
    return has_settings ? QD_OK : fail_to_parse();
}
