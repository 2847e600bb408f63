#include "report_file.h"

#include "arithmetic.h"
#include "file.h"
#include "findings.h"
#include "json_text.h"
#include "method.h"
#include "report.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* report.html and its scripts, which the build joins into an array. */
extern const char qd_report_page[];

#define DATA_MARK "@DATA@"
#define JSON_START "{\"report_version\":"

enum { FLUSH_BYTES = 1 << 16, PAGE_START_BYTES = 48 };

typedef struct {
    const qd_model *model;
    const qd_tensor **sources;
    bool is_page;
    const char *rest; /* of the page, after the data */
    qd_output *output;
    qd_output_file *file;
    uint64_t n_written;
    qd_status status;
} report_writer;

static bool has_suffix(const char *path, const char *suffix) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, suffix) == 0;
}

/* A report is replaced without --force, so nothing else may be: a model's own config.json, say. */
static qd_status check_replaceable(const char *path) {
    mode_t mode;
    QD_TRY(qd_examine(path, &mode));
    if (mode == 0) return QD_OK;
    char head[PAGE_START_BYTES + 1] = "";
    uint64_t size_bytes;
    int fd;
    QD_TRY(qd_open_input(path, &fd, &size_bytes));
    qd_status status = qd_read_at(fd, head, qd_min(size_bytes, PAGE_START_BYTES), 0, path);
    close(fd);
    if (status != QD_OK || size_bytes == 0 || qd_starts_with(head, JSON_START) ||
        strncmp(head, qd_report_page, PAGE_START_BYTES) == 0)
        return status;
    return qd_fail("%s: it exists and is not a report of qdist's; give --report another name", path);
}

qd_status qd_open_report(const char *path, qd_privacy privacy, bool keeps_work, qd_output **output) {
    static const qd_model no_input = {0};
    if (!has_suffix(path, ".html") && !has_suffix(path, ".json"))
        return qd_fail_usage("--report '%s': end the name in .html or .json", path);
    QD_TRY(check_replaceable(path));
    return qd_output_open(
        output,
        (qd_output_request){
            .path = path, .force = true, .keeps_work = keeps_work, .input = &no_input, .privacy = privacy});
}

static qd_status open_report(const char *path, qd_privacy privacy, qd_output **output) {
    QD_TRY(qd_open_report(path, privacy, false, output));
    return qd_output_begin(*output, QD_CREATE);
}

qd_status qd_check_report(const qd_world *world, const char *path) {
    if (!path) return QD_OK;
    qd_output *output = NULL;
    qd_status status = world->rank == 0 ? open_report(path, (qd_privacy){0}, &output) : QD_OK;
    qd_output_close(output);
    return qd_agree(world, status);
}

static void write_bytes(report_writer *w, const char *bytes, size_t n_bytes) {
    if (w->status == QD_OK) w->status = qd_output_write(w->file, bytes, n_bytes, w->n_written);
    w->n_written += n_bytes;
}

/* Inside a script element, only a `<` could end the data. JSON has those in strings alone. */
static void write_data(report_writer *w, qd_text *data) {
    qd_text safe = {0};
    for (size_t at = 0, n; at < data->length; at += n + 1) {
        qd_text_append(&safe, data->data + at, n = strcspn(data->data + at, w->is_page ? "<" : ""));
        if (at + n < data->length) qd_text_add(&safe, "\\u003c");
    }
    if (w->status == QD_OK && (data->failed || safe.failed)) w->status = qd_fail_memory();
    write_bytes(w, safe.data, safe.length);
    qd_text_free(&safe);
    data->length = 0;
}

static void extend_tensor(void *context, qd_text *out, size_t index) {
    report_writer *w = context;
    qd_add_tensor_findings(out, &w->model->tensors.items[index], w->sources[index]);
    if (out->length >= FLUSH_BYTES) write_data(w, out);
}

/* A comparison runs from the stored tensor to its original, and any other task the other way. */
static void find_sources(const qd_plan *plan, const qd_model *model, const qd_tensor **sources) {
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        bool compares = task->action == QD_COMPARE;
        if (task->target)
            sources[(compares ? task->source : task->target) - model->tensors.items] =
                compares ? task->target : task->source;
    }
}

/* Writes the page up to its data, which `data` then opens. */
static void begin_report(report_writer *w, qd_text *data) {
    const char *page = w->is_page ? qd_report_page : DATA_MARK "\n", *mark = strstr(page, DATA_MARK);
    write_bytes(w, page, (size_t)(mark - page));
    w->rest = mark + strlen(DATA_MARK);
    qd_text_add(data, JSON_START "1,");
}

static qd_status end_report(report_writer *w, qd_text *data) {
    qd_text_add(data, "}");
    write_data(w, data);
    qd_text_free(data);
    write_bytes(w, w->rest, strlen(w->rest));
    QD_TRY(w->status);
    QD_TRY(qd_output_seal(w->file, w->n_written));
    return qd_output_commit(w->output);
}

qd_status qd_write_evaluation(qd_output *output, qd_output_file *file, const qd_text *members) {
    report_writer w = {
        .is_page = has_suffix(qd_output_path(output), ".html"), .output = output, .file = file};
    qd_text data = {0};
    begin_report(&w, &data);
    qd_text_add(&data, members->data);
    return end_report(&w, &data);
}

static qd_status write_report(report_writer *w, const qd_job *job, const char *path, const qd_text *members,
                              const double *seconds) {
    QD_TRY(qd_text_status(members));
    QD_NEED(w->sources = calloc(w->model->tensors.count + 1, sizeof(const qd_tensor *)));
    find_sources(&job->plan, w->model, w->sources);
    qd_privacy privacy = {0};
    QD_TRY(qd_privacy_add_model(&privacy, &job->source));
    QD_TRY(qd_privacy_add_model(&privacy, &job->original));
    QD_TRY(open_report(path, privacy, &w->output));
    QD_TRY(qd_output_create(w->output, NULL, QD_STORE_FILE, &w->file));
    qd_text data = {0};
    begin_report(w, &data);
    qd_report_members(&data, w->model, extend_tensor, w);
    qd_text_add(&data, members->data);
    qd_json_add_member(&data, QD_METHOD_KEY, qd_method_name(qd_method_of(w->model)));
    qd_add_worst_tensors(&data, w->model, w->sources);
    qd_add_rank_times(&data, seconds, (size_t)job->world->size);
    return end_report(w, &data);
}

qd_status qd_write_report(const qd_job *job, const char *path, const qd_model *model,
                          const qd_text *members) {
    if (!path) return QD_OK;
    double *seconds = NULL;
    qd_status status = qd_gather_timesheets(job->world, &seconds);
    if (status == QD_OK && job->world->rank == 0 && model) {
        report_writer w = {.model = model, .is_page = has_suffix(path, ".html")};
        status = write_report(&w, job, path, members, seconds);
        qd_output_close(w.output);
        free(w.sources);
    }
    free(seconds);
    return qd_agree(job->world, status);
}
