/* tokenize MODEL N_VOCABULARY FILE...
 *
 * Prints a line for each file: the BOS that the model adds or "-", and the ids; or "refused" and the message.
 */
#include "catalog.h"
#include "corpus.h"

#include <stdio.h>
#include <stdlib.h>

static void print_corpus(const qd_model *model, const char *path, uint64_t n_vocabulary) {
    qd_corpus corpus;
    if (qd_read_corpus(model, path, n_vocabulary, &corpus) != QD_OK)
        printf("refused %s", qd_message());
    else if (corpus.adds_bos)
        printf("%u", corpus.bos);
    else
        printf("-");
    for (size_t i = 0; i < corpus.ids.count; i++) printf(" %u", corpus.ids.items[i]);
    printf("\n");
    qd_corpus_free(&corpus);
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    qd_model model = {0};
    qd_status status = qd_source_open(argv[1], &model);
    if (status == QD_OK)
        status = qd_source_lift(&model, qd_format_named("hf"), &(qd_source_options){0}, &(qd_recipe){0});
    if (status != QD_OK) fprintf(stderr, "%s\n", qd_message());
    for (int i = 3; status == QD_OK && i < argc; i++)
        print_corpus(&model, argv[i], strtoull(argv[2], NULL, 10));
    qd_model_free(&model);
    return (int)status;
}
