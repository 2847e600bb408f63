/* Opens a checkpoint as the program would and, if it is small, converts it: into its own form, whose sink
 * parses the form files, and into F32 safetensors with its ranks merged, which decodes every value and merges
 * an adapter beside them. A folder with a tokenizer or an imatrix also becomes GGUF, whose sink parses those,
 * with each line of its set.txt as a --set. That GGUF, or one that is the input, goes back to a folder, as
 * does a trainer's checkpoint. */
#include "bundle.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define IMATRIX FUZZ_INPUT "/imatrix"
#define TYPES FUZZ_INPUT "/types"

enum { MAX_ELEMENTS = 1 << 18, MAX_SETTINGS = 16, MAX_SETTING_BYTES = 256 };

static bool has_tokenizer(void) {
    static const char *const paths[] = {FUZZ_INPUT "/tokenizer.json",
                                        FUZZ_INPUT "/tokenizer.model",
                                        FUZZ_INPUT "/tiktoken.model",
                                        FUZZ_INPUT "/tekken.json",
                                        FUZZ_INPUT "/vocab.txt",
                                        FUZZ_INPUT "/spiece.model",
                                        FUZZ_INPUT "/sentencepiece.bpe.model",
                                        NULL};
    for (const char *const *path = paths; *path; path++)
        if (access(*path, F_OK) == 0) return true;
    return false;
}

/* Their parser is HDF5's own, which damaged files can crash. */
static bool is_hdf5(const char *format) {
    const qd_format *named = qd_format_named(format);
    return named && (named == qd_format_named("h5") || named == qd_format_named("keras"));
}

typedef struct {
    bool merges_ranks;
    const qd_format **opened;
} request;

static qd_status open_input(const void *context, qd_model *model) {
    const request *r = context;
    const qd_format *format;
    QD_TRY(qd_format_detect(FUZZ_INPUT, &format));
    if (is_hdf5(format->name)) return qd_fail("left to HDF5");
    QD_TRY(qd_source_open(FUZZ_INPUT, model));
    *r->opened = format;
    if (r->merges_ranks && format->merge_ranks) QD_TRY(qd_source_merge_ranks(model));
    if (r->merges_ranks) QD_TRY(qd_source_unpack(model, (qd_wishes){.all = QD_JOIN_IF_SOUND}));
    const qd_format *original = qd_format_named(model->source_format);
    if (!r->merges_ranks && (is_hdf5(model->source_format) || (original && original->holds_checksums)))
        return qd_fail("left to HDF5");
    uint64_t n_elements = 0;
    for (size_t i = 0; i < model->tensors.count && n_elements <= MAX_ELEMENTS; i++)
        n_elements += qd_tensor_elements(&model->tensors.items[i]);
    return n_elements <= MAX_ELEMENTS ? QD_OK : qd_fail("too large to be converted quickly");
}

static void require_readable(const char *path) {
    qd_model model = {0};
    fuzz_require(qd_source_open(path, &model) == QD_OK, "what qdist writes, it reads");
    qd_model_free(&model);
}

static qd_status open_path(const void *path, qd_model *model) {
    return qd_source_open(path, model);
}

static void take_back(const char *path, const char *output) {
    qd_conversion lifting = {.open_source = open_path,
                             .context = path,
                             .recipe = &(qd_recipe){.decodes = true},
                             .output = output,
                             .format = qd_format_named("hf")};
    if (fuzz_convert(lifting) == QD_OK) require_readable(lifting.output);
}

/* The command line lets nothing through that lacks an equals sign. */
static size_t read_settings(char lines[][MAX_SETTING_BYTES], const char **settings) {
    FILE *file = fopen(FUZZ_INPUT "/set.txt", "re");
    if (!file) return 0;
    size_t count = 0;
    while (count < MAX_SETTINGS && fgets(lines[count], MAX_SETTING_BYTES, file)) {
        settings[count] = lines[count];
        lines[count][strcspn(lines[count], "\n")] = '\0';
        count += strchr(lines[count], '=') != NULL;
    }
    fclose(file);
    return count;
}

static void write_gguf(void) {
    char lines[MAX_SETTINGS][MAX_SETTING_BYTES];
    const char *settings[MAX_SETTINGS];
    const qd_format *opened;
    qd_recipe recipe = {0};
    if (access(IMATRIX, F_OK) == 0)
        recipe =
            (qd_recipe){.scheme = &qd_spec_q3_k, .preset = qd_preset_named("q3_k_m"), .imatrix = IMATRIX};
    if (access(TYPES, F_OK) == 0) recipe.format_options.types_from = TYPES;
    recipe.format_options.entries.items = settings;
    recipe.format_options.entries.count = read_settings(lines, settings);
    qd_conversion describing = {.open_source = open_input,
                                .context = &(request){.opened = &opened},
                                .recipe = &recipe,
                                .output = FUZZ_OUTPUT ".gguf",
                                .format = qd_format_named("gguf")};
    if (fuzz_convert(describing) != QD_OK) return;
    require_readable(describing.output);
    take_back(describing.output, FUZZ_OUTPUT "-from-gguf");
}

void fuzz_checkpoint(fuzz_bytes input) {
    if (fuzz_write_input(input) != QD_OK) return;
    const qd_format *opened = NULL;
    qd_conversion restoring = {.open_source = open_input,
                               .context = &(request){false, &opened},
                               .recipe = &(qd_recipe){.decodes = true},
                               .output = FUZZ_OUTPUT};
    bool is_restored = fuzz_convert(restoring) == QD_OK;
    if (!opened) return;
    /* Some of an archive's form files are restored as they are, so a forged one gives a wrong output. */
    if (is_restored && !opened->holds_any_form) require_readable(restoring.output);
    qd_conversion decoding = {.open_source = open_input,
                              .context = &(request){true, &opened},
                              .recipe = &(qd_recipe){.decodes = true, .float_scheme = &qd_spec_f32},
                              .output = FUZZ_OUTPUT ".safetensors",
                              .format = qd_format_named("safetensors")};
    bool is_decoded = fuzz_convert(decoding) == QD_OK;
    if (is_decoded) require_readable(decoding.output);
    if (opened == qd_format_named("gguf") && is_restored) take_back(FUZZ_INPUT, FUZZ_OUTPUT "-back");
    if (opened->origin != QD_FROM_ANYWHERE && is_decoded) take_back(FUZZ_INPUT, FUZZ_OUTPUT "-back");
    if (has_tokenizer() || access(IMATRIX, F_OK) == 0) write_gguf();
}
