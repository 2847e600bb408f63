#include "torch_objects.h"

#include "file.h"
#include "zip.h"

#include <stdlib.h>
#include <unistd.h>

#define LABEL "a torch file in memory"

static qd_status write_zip(qd_arena *arena, const qd_text *pickle, int fd, qd_text *file) {
    static const qd_store store = {.label = LABEL};
    qd_zip_writer *writer;
    QD_TRY(qd_zip_start(arena, &store, 0, &writer));
    QD_TRY(qd_zip_add(writer, "archive/data.pkl", pickle->data, pickle->length, NULL));
    QD_TRY(qd_zip_add(writer, "archive/version", "3\n", 2, NULL));
    QD_TRY(qd_zip_write(writer, fd));
    uint64_t n_bytes = qd_zip_end(writer);
    char *bytes;
    QD_NEW(arena, bytes, n_bytes);
    QD_TRY(qd_read_at(fd, bytes, n_bytes, 0, LABEL));
    qd_text_append(file, bytes, n_bytes);
    return qd_text_status(file);
}

qd_status qd_torch_save_objects(qd_py *root, qd_text *file) {
    int fd;
    QD_NEED(root);
    QD_TRY(qd_open_scratch(&fd));
    qd_arena arena = {0};
    qd_text pickle = {0};
    qd_status status = qd_pickle_write(root, 2, &pickle);
    if (status == QD_OK) status = write_zip(&arena, &pickle, fd, file);
    close(fd);
    qd_text_free(&pickle);
    qd_arena_free(&arena);
    return status;
}
