/* Parses a pickle, and writes it in each protocol that qdist writes. */
#include "targets.h"

#include "pickle.h"

static qd_status parse(qd_model *model, const void *bytes, size_t n_bytes, qd_py **root) {
    qd_reader reader = {0};
    qd_range range;
    QD_TRY(qd_add_memory_range(model, FUZZ_INPUT, bytes, n_bytes, &range));
    qd_status status = qd_pickle_parse(&reader, range, &model->arena, root, NULL);
    qd_reader_close(&reader);
    return status;
}

void fuzz_pickle(fuzz_bytes input) {
    qd_model model = {0};
    qd_py *root, *copy;
    for (int protocol = 2; protocol <= 4 && parse(&model, input.data, input.size, &root) == QD_OK;
         protocol += 2) {
        qd_text written = {0};
        if (qd_pickle_write(root, protocol, &written) == QD_OK)
            fuzz_require(parse(&model, written.data, written.length, &copy) == QD_OK,
                         "what qdist writes, it reads");
        qd_text_free(&written);
    }
    qd_model_free(&model);
}
