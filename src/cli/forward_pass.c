#include "forward_pass.h"

#include "arithmetic.h"
#include "blas.h"
#include "catalog.h"
#include "column_sums.h"
#include "corpus.h"
#include "file.h"
#include "hf_config.h"
#include "json_text.h"
#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* The length is llama-imatrix's and llama-perplexity's. The memory holds a block of a Hessian. */
enum { USUAL_LENGTH = 512, USUAL_MEMORY_MIB = 256 };

qd_text_request qd_request_text(const qd_arguments *arguments, const char *path, uint64_t n_tokens) {
    return (qd_text_request){.arguments = arguments,
                             .path = path,
                             .length = arguments->forward.length,
                             .usual_length = USUAL_LENGTH,
                             .n_tokens = arguments->forward.n_tokens ? arguments->forward.n_tokens : n_tokens,
                             .mentions_cut = !arguments->forward.n_tokens && !arguments->is_quiet};
}

static qd_status open_model(const void *context, const char *path, bool is_reference, qd_model *model,
                            qd_text *config) {
    const qd_text_request *request = context;
    QD_TRY(
        qd_open_network(path, is_reference ? &request->arguments->source : &(qd_source_options){0}, model));
    return qd_side_file_load(qd_model_find_file(model, QD_HF_CONFIG), config);
}

/* As in llama.cpp, BOS comes before the text, and then takes the place of each sequence's first token. Where
 * only some sequences are wanted, they are spread over the whole text, which may be of several kinds. */
static qd_status cut(const qd_text_request *request, const qd_corpus *corpus, qd_arena *arena,
                     qd_passages *passages) {
    uint64_t length = passages->length, n_ids = corpus->ids.count + corpus->adds_bos,
             n_whole = n_ids / length;
    if (n_whole == 0)
        return qd_fail("%s: it has %" PRIu64 " tokens, and a sequence takes %" PRIu64
                       "; give a longer text, or a shorter --context",
                       request->path, n_ids, length);
    passages->count = request->n_tokens ? qd_min(n_whole, qd_max(request->n_tokens / length, 1)) : n_whole;
    if (passages->count > QD_MAX_SUMMED_SEQUENCES)
        return qd_fail("%s: it gives more than the limit of %d sequences; take fewer with --tokens",
                       request->path, QD_MAX_SUMMED_SEQUENCES);
    uint32_t *ids;
    QD_NEW(arena, ids, passages->count * length);
    passages->ids = ids;
    for (uint64_t i = 0; i < passages->count; i++, ids += length) {
        const uint32_t *first = corpus->ids.items + i * n_whole / passages->count * length;
        ids[0] = corpus->bos;
        memcpy(ids + corpus->adds_bos, first, (length - corpus->adds_bos) * sizeof *ids);
    }
    if (request->mentions_cut && passages->count < n_whole) {
        qd_set_message("%s: taking %" PRIu64 " of its %" PRIu64
                       " tokens, from all over it; --tokens takes more",
                       request->path, passages->count * length, n_ids);
        qd_print_note(qd_message());
    }
    return QD_OK;
}

static qd_status read_text(const void *context, qd_model *model, const qd_settings *settings,
                           qd_passages *passages) {
    const qd_text_request *request = context;
    uint64_t longest = qd_has(settings, QD_CONTEXT) ? qd_count_of(settings, QD_CONTEXT) : USUAL_LENGTH;
    if (request->n_tokens) longest = qd_min(longest, request->n_tokens);
    passages->length =
        request->length ? request->length : qd_max(qd_min(request->usual_length, longest), QD_LEAST_CONTEXT);
    uint64_t most_tokens = request->arguments->forward.n_tokens;
    if (most_tokens && most_tokens < passages->length)
        return qd_fail_usage("--tokens %" PRIu64 " is less than one sequence of %" PRIu64
                             "; raise it, or lower --context",
                             most_tokens, passages->length);
    qd_corpus corpus = {0};
    QD_TRY(qd_read_corpus(model, request->path, qd_count_of(settings, QD_VOCABULARY), &corpus));
    qd_status status = cut(request, &corpus, &model->arena, passages);
    qd_corpus_free(&corpus);
    QD_TRY(status);
    /* As an input, it is never replaced, and what is made from it is as private. Only rank 0 reads it. */
    return qd_add_side_file(model, QD_FORM_PREFIX "text", request->path);
}

qd_forward_inputs qd_inputs_for(const qd_text_request *request) {
    return (qd_forward_inputs){.open = open_model, .read_text = read_text, .context = request};
}

qd_job qd_forward_job(const qd_arguments *arguments, const qd_world *world, qd_meter *meter) {
    return (qd_job){.world = world,
                    .memory_bytes =
                        arguments->has_memory ? arguments->memory_bytes : USUAL_MEMORY_MIB * QD_MIB,
                    .progress = qd_meter_start(meter, arguments),
                    .hints = &arguments->hints};
}

void qd_add_figures_json(qd_text *out, const qd_forward_figures *figures, bool is_dry_run) {
    qd_text_format(
        out,
        ",\"context\":%" PRIu64 ",\"sequences\":%" PRIu64 ",\"tokens\":%" PRIu64 ",\"memory_bytes\":%" PRIu64
        ",\"token_memory_bytes\":%" PRIu64 ",\"resumed_layers\":%" PRIu32,
        figures->length, figures->n_sequences, figures->length * figures->n_sequences, figures->buffer_bytes,
        figures->token_bytes, figures->n_resumed ? figures->n_resumed - 1 : 0);
    qd_json_add_member(out, "blas", qd_blas_kernels());
    if (is_dry_run) qd_text_format(out, ",\"estimated_seconds\":%.3f", figures->seconds);
}

static void add_tokens(qd_text *out, const qd_forward_figures *figures, const qd_world *world) {
    qd_report_count(out, figures->n_sequences, "sequence");
    qd_text_format(out, " of %" PRIu64 " tokens on ", figures->length);
    qd_report_count(out, (uint64_t)world->size, "rank");
    if (figures->n_sequences < (uint64_t)world->size) qd_text_add(out, ", so some ranks have none");
}

void qd_add_projection(qd_text *out, const qd_forward_figures *figures, const qd_world *world) {
    qd_text_format(out, "The forward pass would take about %s at this core's speed, for ",
                   qd_duration_figure(figures->seconds).text);
    add_tokens(out, figures, world);
    qd_text_format(out, "\nIts memory per rank: %s of buffers, and %s for its tokens\n",
                   qd_size_figure(figures->buffer_bytes).text, qd_size_figure(figures->token_bytes).text);
}

void qd_add_effort(qd_text *out, const qd_forward_figures *figures, const qd_world *world, double seconds) {
    if (figures->n_resumed)
        qd_text_format(out, "Resumed with %" PRIu32 " of %" PRIu32 " layers done\n", figures->n_resumed - 1,
                       figures->n_stages - 2);
    qd_text_format(out, "Took %.2f s for ", seconds);
    add_tokens(out, figures, world);
    qd_text_add(out, "\n");
}
