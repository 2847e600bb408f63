/* Reads a corpus. A bundle has a tokenizer's files and `corpus`; other bytes are a corpus without a
 * tokenizer. */
#include "bundle.h"

#include "corpus.h"
#include "side_files.h"

#include <sys/stat.h>

enum { N_VOCABULARY = 280 };

static void read_corpus(const qd_model *model, const char *path) {
    qd_corpus corpus;
    qd_set_message("%s", "");
    qd_status status = qd_read_corpus(model, path, N_VOCABULARY, &corpus);
    fuzz_require(status == QD_OK || *qd_message(), "a failure has a message");
    fuzz_require((status == QD_OK) == (corpus.ids.count > 0), "there are ids unless it fails");
    fuzz_require(corpus.bos < N_VOCABULARY, "the BOS is the model's");
    for (size_t i = 0; i < corpus.ids.count; i++)
        fuzz_require(corpus.ids.items[i] < N_VOCABULARY, "each id is the model's");
    qd_corpus_free(&corpus);
}

void fuzz_text(fuzz_bytes input) {
    struct stat info;
    if (fuzz_write_input(input) != QD_OK || stat(FUZZ_INPUT, &info) != 0) return;
    qd_model model = {.path = FUZZ_INPUT};
    if (!S_ISDIR(info.st_mode))
        read_corpus(&model, FUZZ_INPUT);
    else if (qd_add_folder_side_files(&model, FUZZ_INPUT) == QD_OK)
        read_corpus(&model, FUZZ_INPUT "/corpus");
    qd_model_free(&model);
}
