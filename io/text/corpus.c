#include "corpus.h"

#include "corpus_files.h"
#include "file.h"

#include <stdlib.h>
#include <unistd.h>

enum { READ_BYTES = 64 << 20 };

typedef struct {
    const qd_model *model;
    const char *path;
    uint64_t n_vocabulary;
    qd_corpus *corpus;
    qd_text content;
    qd_text_encoder encoder;
} corpus_reader;

static qd_status read_bytes(corpus_reader *r, int fd, uint64_t size_bytes) {
    if (size_bytes > QD_MAX_CORPUS_BYTES)
        return qd_fail(
            "%s: its %s pass the limit of 1 GiB for text; give a sample, such as `head -n 10000` takes",
            r->path, qd_size_figure(size_bytes).text);
    QD_NEED(r->content.data = calloc(size_bytes + 1, 1));
    r->content.length = size_bytes;
    r->content.capacity = size_bytes + 1;
    for (uint64_t at = 0; at < size_bytes; at += READ_BYTES) {
        QD_TRY(qd_check_stop());
        QD_TRY(qd_read_at(fd, r->content.data + at, qd_min(size_bytes - at, READ_BYTES), at, r->path));
    }
    /* A web page is a fair text, though no checkpoint. */
    if (!qd_starts_with(r->content.data, QD_LFS_POINTER)) return QD_OK;
    return qd_check_not_placeholder(r->content.data, size_bytes, r->path);
}

static qd_status load(corpus_reader *r) {
    struct stat info;
    if (stat(r->path, &info) == 0 && S_ISDIR(info.st_mode))
        return qd_fail("%s: a folder; give one file of text, such as `cat` makes of several", r->path);
    int fd;
    uint64_t size_bytes;
    QD_TRY(qd_open_input(r->path, &fd, &size_bytes));
    qd_status status = read_bytes(r, fd, size_bytes);
    close(fd);
    return status;
}

static void take_bos(corpus_reader *r) {
    r->corpus->adds_bos = r->encoder.adds_bos;
    r->corpus->bos = r->encoder.adds_bos ? (uint32_t)r->encoder.files.bos_id : 0;
}

/* Ids need no tokenizer. If there is one, it tells whether sequences start with a BOS. */
static qd_status read_ids(corpus_reader *r) {
    qd_corpus *corpus = r->corpus;
    QD_TRY_IN(qd_read_id_array(&r->content, r->n_vocabulary, corpus), "%s", r->path);
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_text_encoder_open(&r->encoder, r->model, r->n_vocabulary);
    if (status != QD_OK) return qd_unless_system_failed(n_failures, status == QD_STOPPED ? status : QD_OK);
    take_bos(r);
    if (corpus->adds_bos && corpus->ids.count && corpus->ids.items[0] == corpus->bos)
        memmove(corpus->ids.items, corpus->ids.items + 1, --corpus->ids.count * sizeof *corpus->ids.items);
    return QD_OK;
}

static qd_status open_encoder(corpus_reader *r) {
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_text_encoder_open(&r->encoder, r->model, r->n_vocabulary);
    if (status == QD_OK) status = qd_text_encoder_prepare(&r->encoder, r->corpus);
    if (status != QD_FAILED || qd_count_system_failures() != n_failures) return status;
    /* The readers of the files give a way out for a GGUF, which is none here. */
    const char *cause = qd_message(), *advice = strstr(cause, "; " QD_NOT_IN_GGUF);
    int length = advice ? (int)(advice - cause) : (int)strlen(cause);
    return qd_fail("%s: %.*s%s" QD_GIVE_IDS, r->model->path, length, cause,
                   memchr(cause, ';', (size_t)length) ? ", or " : "; ");
}

static qd_status read_text(corpus_reader *r) {
    bool is_json_lines;
    QD_TRY_IN(qd_decode_text_file(&r->content), "%s", r->path);
    qd_chars text = qd_chars_of(&r->content);
    QD_TRY_IN(qd_recognise_json_lines(text, &is_json_lines), "%s", r->path);
    QD_TRY(open_encoder(r));
    take_bos(r);
    QD_TRY_IN(is_json_lines ? qd_encode_json_lines(&r->encoder, text) : qd_encode_text(&r->encoder, text),
              "%s", r->path);
    return QD_OK;
}

static qd_status read_corpus(corpus_reader *r) {
    if (!r->n_vocabulary || r->n_vocabulary >= QD_NO_ID)
        return qd_fail("%s: its vocab_size is not one that a tokenizer can have", r->model->path);
    QD_TRY(load(r));
    QD_TRY(qd_is_id_array(&r->content) ? read_ids(r) : read_text(r));
    if (r->corpus->ids.count) return QD_OK;
    return qd_fail("%s: it has no tokens; give a file of text like that which the model will meet", r->path);
}

qd_status qd_read_corpus(const qd_model *model, const char *path, uint64_t n_vocabulary, qd_corpus *corpus) {
    *corpus = (qd_corpus){0};
    corpus_reader reader = {.model = model, .path = path, .n_vocabulary = n_vocabulary, .corpus = corpus};
    qd_status status = read_corpus(&reader);
    qd_text_encoder_close(&reader.encoder);
    qd_text_free(&reader.content);
    if (status != QD_OK) qd_corpus_free(corpus);
    return status;
}

void qd_corpus_free(qd_corpus *corpus) {
    free(corpus->ids.items);
    *corpus = (qd_corpus){0};
}
