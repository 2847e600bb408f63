/* Marian's own arguments, turned into a conversion or a shortlist. */
#include "command.h"

#include "json_text.h"
#include "print.h"
#include "report.h"
#include "shortlist.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_WORDS = 100 };

static qd_status set_type(qd_arguments *a, const char *value) {
    static const char *const types[] = {"intgemm8",    "intgemm16",     "packed16",
                                        "packed8avx2", "packed8avx512", NULL};
    bool is_float = strcmp(value, "float32") == 0;
    a->marian.type = is_float ? NULL : value;
    if (is_float || qd_matches_any(value, types)) return QD_OK;
    return qd_fail_usage(
        "the choices are float32, intgemm8, intgemm16, packed16, packed8avx2 and packed8avx512; "
        "an intgemm file runs on any CPU");
}

static qd_status check_export(qd_arguments *a, const char *value) {
    (void)a;
    return strcmp(value, "marian-bin") == 0 ? QD_OK : qd_fail_usage("qdist writes only marian-bin");
}

static qd_status add_vocabulary(qd_arguments *a, const char *value) {
    QD_APPEND(a->marian.vocabularies, value);
    return QD_OK;
}

static qd_status add_shortlist_value(qd_arguments *a, const char *value) {
    size_t place = a->marian.shortlist.count;
    char *end;
    double number = strtod(value, &end);
    if (place > 3) return qd_fail_usage("it takes at most TABLE FIRST BEST THRESHOLD");
    if ((place == 1 || place == 2) && (!*value || value[strspn(value, "0123456789")] || number > INT32_MAX))
        return qd_fail_usage("not a number of words, such as 100");
    if (place == 3 && (end == value || *end || !isfinite(number)))
        return qd_fail_usage("not a threshold, such as 0");
    QD_APPEND(a->marian.shortlist, value);
    return QD_OK;
}

static const qd_cli_option options[] = {
    {.name = "--from",
     .short_name = "-f",
     .value_name = "FILE",
     .help = "the model; model.npz by default",
     QD_FIELD(marian.from)},
    {.name = "--to",
     .short_name = "-t",
     .value_name = "FILE",
     .help = "the output; model.bin by default",
     QD_FIELD(marian.to)},
    {.name = "--gemm-type",
     .short_name = "-g",
     .value_name = "T",
     .help = "float32 (default), intgemm8, intgemm16, packed16, packed8avx2|avx512",
     .set = set_type},
    {.name = "--upstream",
     .help = "write for marian-nmt, not for the Bergamot fork",
     QD_FIELD(marian.is_upstream)},
    {.name = "--export-as", .value_name = "KIND", .set = check_export},
    {.name = "--shortlist",
     .short_name = "-s",
     .value_name = "...",
     .help = "make a shortlist instead: TABLE [FIRST=100 [BEST=100 [THRESHOLD=0]]]",
     .set = add_shortlist_value,
     .takes_many = true},
    {.name = "--vocabs",
     .short_name = "-V",
     .value_name = "...",
     .help = "its vocabularies: SOURCE TARGET",
     .set = add_vocabulary,
     .takes_many = true},
    {.name = "--dump",
     .short_name = "-d",
     .value_name = "FILE",
     .help = "its output; lex.bin by default",
     QD_FIELD(marian.dump)},
    {.name = "--dump-shortlist", .value_name = "FILE", QD_FIELD(marian.dump)},
    {0},
};

static qd_status report_shortlist(const qd_arguments *arguments, const char *output,
                                  const qd_shortlist_outcome *outcome) {
    qd_text out = {0};
    if (!arguments->is_quiet) qd_print_notes(&outcome->inputs);
    if (arguments->wants_json) {
        qd_text_add(&out, "{\"format\":\"marian-shortlist\"");
        qd_json_add_member(&out, "output", output);
        qd_text_format(&out,
                       ",\"output_bytes\":%" PRIu64 ",\"pairs_read\":%" PRIu64 ",\"pairs_kept\":%" PRIu64,
                       outcome->n_bytes, outcome->n_pairs_read, outcome->n_pairs_kept);
        qd_text_format(&out, ",\"dry_run\":%s", arguments->is_dry_run ? "true" : "false");
        qd_report_notes_json(&out, &outcome->inputs);
        qd_text_add(&out, "}\n");
    } else if (!arguments->is_quiet) {
        qd_text_add(&out, arguments->is_dry_run ? "Would write " : "Wrote ");
        qd_text_add_printable(&out, output);
        qd_text_format(&out, " (marian-shortlist): %s, with %" PRIu64 " of %" PRIu64 " pairs\n",
                       qd_size_figure(outcome->n_bytes).text, outcome->n_pairs_kept, outcome->n_pairs_read);
    }
    return qd_print_rest(&out);
}

static qd_status make_shortlist(const qd_arguments *arguments) {
    const char *const *values = arguments->marian.shortlist.items;
    size_t n_values = arguments->marian.shortlist.count;
    if (arguments->marian.to && !arguments->marian.dump)
        return qd_fail_usage("--to names a model's output; name a shortlist's with --dump");
    if (arguments->marian.vocabularies.count != 2)
        return qd_fail_usage("a shortlist needs two vocabularies: --vocabs SOURCE TARGET");
    qd_shortlist_request request = {.table = values[0],
                                    .source_vocabulary = arguments->marian.vocabularies.items[0],
                                    .target_vocabulary = arguments->marian.vocabularies.items[1],
                                    .output = arguments->marian.dump ? arguments->marian.dump : "lex.bin",
                                    .first = n_values > 1 ? strtoull(values[1], NULL, 10) : DEFAULT_WORDS,
                                    .best = n_values > 2 ? strtoull(values[2], NULL, 10) : DEFAULT_WORDS,
                                    .threshold = n_values > 3 ? strtof(values[3], NULL) : 0,
                                    .is_dry_run = arguments->is_dry_run};
    qd_shortlist_outcome outcome = {0};
    qd_status status = qd_write_shortlist(&request, &outcome);
    if (status == QD_OK) status = report_shortlist(arguments, request.output, &outcome);
    qd_model_free(&outcome.inputs);
    return status;
}

static qd_status open_source(const void *path, qd_model *source) {
    return qd_source_open(path, source);
}

static qd_status run(qd_arguments *arguments, const qd_world *world) {
    if (arguments->marian.shortlist.count > 0)
        return qd_agree(world, world->rank == 0 ? make_shortlist(arguments) : QD_OK);
    if (arguments->marian.dump)
        return qd_fail_usage("--dump names a shortlist's output; add --shortlist TABLE");
    const char *input = arguments->marian.from ? arguments->marian.from : "model.npz";
    const char *output = arguments->marian.to ? arguments->marian.to : "model.bin";
    const char *format = arguments->marian.is_upstream ? "marian-upstream" : "marian";
    if (qd_has_suffix(output, ".npz")) {
        if (arguments->marian.type)
            return qd_fail_usage("%s: an .npz cannot hold %s; end the name in .bin", output,
                                 arguments->marian.type);
        format = "npz";
        arguments->recipe.format_options.keeps_shapes = false;
    }
    if (arguments->marian.type)
        QD_TRY(qd_recipe_set_scheme(&arguments->recipe, arguments->marian.type));
    else
        arguments->recipe.float_scheme = &qd_spec_f32;
    arguments->recipe.way_out = "choose another --gemm-type, or convert an earlier checkpoint";
    arguments->force = true;
    return qd_run_conversion(arguments, world,
                             (qd_conversion){.open_source = open_source,
                                             .context = input,
                                             .output = output,
                                             .format = qd_format_named(format)});
}

const qd_command qd_command_marian_conv = {
    .name = "marian-conv",
    .link_name = "marian-conv",
    .summary = "quantize a Marian model, or make a binary shortlist",
    .example = "qdist marian-conv -g intgemm8 -f model.npz -t model.intgemm8.bin",
    .option_groups = QD_PADDING_OPTIONS | QD_RUN_OPTIONS | QD_JOB_OPTIONS,
    .own_options = options,
    .uses_mpi = true,
    .run = run,
};
