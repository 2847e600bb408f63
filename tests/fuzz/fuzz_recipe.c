/* Lines such as "--scheme int4:group=32" make a recipe, which is applied to a small model. */
#include "targets.h"

#include "arithmetic.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_REPEATS = 4, MAX_RENAMES = 2 };

static qd_status open_model(const void *context, qd_model *model) {
    (void)context;
    static const struct {
        const char *name;
        size_t n_dims;
        uint64_t shape[4];
    } tensors[] = {{"model.layers.0.mlp.weight", 2, {33, 131}},
                   {"model.conv/kernel", 4, {2, 3, 3, 3}},
                   {"model.norm.weight", 1, {7}},
                   {"empty", 2, {0, 5}},
                   {"é=[*]", 0}};
    model->path = FUZZ_INPUT;
    model->format = model->source_format = "safetensors";
    qd_store *store;
    QD_TRY(qd_model_add_store(model, (qd_store){QD_STORE_GAUSSIAN, FUZZ_INPUT}, &store));
    for (size_t i = 0; i < QD_COUNT(tensors); i++) {
        qd_tensor *tensor;
        QD_TRY(qd_model_add_tensor(model, tensors[i].name, QD_BF16, tensors[i].shape, tensors[i].n_dims,
                                   &tensor));
        tensor->parts[0].store = store;
    }
    return qd_model_add_tied_name(model, "lm_head.weight", 0);
}

/* A sink for every scheme that, unlike the archive, needs no HDF5. */
static qd_status lay_out(qd_sink *sink) {
    qd_output_file *file;
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_FILE, &file));
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < sink->model->tensors.count; i++) {
        qd_tensor *tensor = &sink->model->tensors.items[i];
        qd_spec spec;
        fuzz_require(qd_spec_parse(qd_spec_text(tensor->scheme).text, &spec) == QD_OK,
                     "a scheme can be read as it is recorded");
        for (qd_array *part = tensor->parts; part < tensor->parts + tensor->n_parts; part++) {
            part->store = &file->store;
            part->offset_bytes = n_bytes;
            n_bytes += qd_array_bytes(part);
        }
    }
    return qd_output_seal(file, n_bytes);
}

/* The C library expands nested repeats, in time and memory that grow exponentially. */
static bool is_cheap_regex(const char *text) {
    size_t n_repeats = 0;
    for (const char *c = text; (c = strpbrk(c, "*+?{")); c++) n_repeats += *c == '{' ? strcspn(c, "}") : 1;
    return n_repeats <= MAX_REPEATS;
}

static qd_status add_option(qd_recipe *recipe, const char *option, const char *value) {
    if (strcmp(option, "--scheme") == 0) return qd_recipe_set_scheme(recipe, value);
    if (strcmp(option, "--max-error") == 0) {
        recipe->max_error = strtod(value, NULL);
        recipe->has_max_error = recipe->max_error >= 0 && recipe->max_error <= 1;
    }
    if (strcmp(option, "--rule") == 0) return qd_recipe_add_rule(recipe, value);
    if (strcmp(option, "--rename") == 0 && recipe->renames.count < MAX_RENAMES && is_cheap_regex(value))
        return qd_recipe_add_rename(recipe, value);
    if (strcmp(option, "--include") == 0) QD_APPEND(recipe->includes, value);
    if (strcmp(option, "--exclude") == 0) QD_APPEND(recipe->excludes, value);
    return QD_OK;
}

static qd_status parse(fuzz_bytes input, qd_recipe *recipe) {
    char *rest = qd_arena_copy(&recipe->arena, input.data, input.size);
    QD_NEED(rest);
    for (char *line; (line = strsep(&rest, "\n"));) {
        const char *option = strsep(&line, " ");
        /* A copy, so that reading past its end is caught. */
        const char *value = qd_arena_string(&recipe->arena, line ? line : "");
        QD_NEED(value);
        QD_TRY(add_option(recipe, option, value));
    }
    return qd_recipe_check(recipe);
}

void fuzz_recipe(fuzz_bytes input) {
    static const qd_format parts = {.name = "parts", .lay_out = lay_out, .holds_any_scheme = true};
    qd_recipe recipe = {0};
    if (parse(input, &recipe) == QD_OK)
        fuzz_convert((qd_conversion){
            .open_source = open_model, .recipe = &recipe, .output = FUZZ_OUTPUT, .format = &parts});
    qd_recipe_free(&recipe);
}
