/* Every rank must see the same files. Rank 0 sends the inode and change time of one, and if all ranks find
 * the same, that settles it. Some file systems give each host its own numbers, so in doubt the ranks compare
 * samples of each input, and a token that rank 0 leaves beside the output. */
#include "visibility.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "wire.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { N_SAMPLES = 32, SAMPLE_BYTES = 4096 };

/* A file as rank 0 sees it. */
typedef struct {
    const char *path, *label;
    uint64_t mark;
} marked_file;

static void pack(qd_text *list, marked_file file) {
    qd_wire wire = {.out = list};
    qd_wire_bytes(&wire, &file.mark, sizeof file.mark);
    qd_wire_bytes(&wire, file.path, strlen(file.path) + 1);
    qd_wire_bytes(&wire, file.label, strlen(file.label) + 1);
}

static marked_file unpack(qd_wire *wire) {
    marked_file file = {.mark = *(uint64_t *)qd_wire_bytes(wire, NULL, sizeof file.mark)};
    file.path = qd_wire_bytes(wire, NULL, strlen(wire->in) + 1);
    file.label = qd_wire_bytes(wire, NULL, strlen(wire->in) + 1);
    return file;
}

static qd_status name_host(qd_status status) {
    if (status == QD_OK) return QD_OK;
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return qd_fail("%s, on the host %s; every rank must see the same input and output at the same paths",
                   qd_message(), host);
}

qd_status qd_check_visible(const char *path, const char *label, int mode) {
    return name_host(access(path, mode) == 0 ? QD_OK : qd_fail_errno("%s", label));
}

/* Equal on two hosts only for one and the same file. Some file systems make it differ even then. */
static uint64_t identity_of(const char *path) {
    struct stat info;
    if (stat(path, &info) != 0) return 0;
    uint64_t words[] = {info.st_ino, (uint64_t)info.st_ctim.tv_sec, (uint64_t)info.st_ctim.tv_nsec};
    return qd_checksum_of(words, sizeof words);
}

/* Two checkpoints of one training run have the same headers and sizes, so the samples span the file. */
static qd_status sample(const marked_file *file, uint64_t *mark) {
    int fd;
    uint64_t size_bytes;
    QD_TRY(qd_open_input(file->path, &fd, &size_bytes));
    qd_checksum checksum;
    qd_checksum_start(&checksum);
    qd_checksum_add(&checksum, &size_bytes, sizeof size_bytes);
    uint64_t n_bytes = qd_min(size_bytes, SAMPLE_BYTES),
             step_bytes = (size_bytes - n_bytes) / (N_SAMPLES - 1);
    qd_status status = QD_OK;
    for (uint64_t i = 0; status == QD_OK && i < N_SAMPLES; i++) {
        char bytes[SAMPLE_BYTES];
        status = qd_read_at(fd, bytes, n_bytes, i * step_bytes, file->label);
        if (status == QD_OK) qd_checksum_add(&checksum, bytes, n_bytes);
    }
    close(fd);
    *mark = qd_checksum_value(&checksum);
    return status;
}

/* Rank 0 alone reads side files. */
static bool is_read_by_all(const qd_model *model, const qd_store *store) {
    for (size_t i = 0; i < model->files.count; i++)
        if (model->files.items[i].store == store && model->files.items[i].size_bytes == store->size_bytes)
            return false;
    return qd_is_whole_file(store);
}

/* Every file with its samples, or else the first with its identity. */
static qd_status list_files(const qd_model *model, bool samples, qd_text *list) {
    for (size_t i = 0; i < model->stores.count; i++) {
        const qd_store *store = model->stores.items[i];
        if (!is_read_by_all(model, store)) continue;
        marked_file file = {.path = store->path, .label = store->label, .mark = identity_of(store->path)};
        if (samples) QD_TRY(sample(&file, &file.mark));
        pack(list, file);
        if (!samples) break;
    }
    return QD_OK;
}

/* Collective. Whether any rank fails to recognise the file that rank 0 put in `list`. */
static qd_status find_doubt(const qd_world *world, qd_text *list, int mode, bool *has_doubt) {
    QD_TRY(qd_broadcast(world, list));
    if (list->length == 0) return QD_OK;
    marked_file file = unpack(&(qd_wire){.in = list->data});
    QD_TRY(qd_agree(world, qd_check_visible(file.path, file.label, mode)));
    *has_doubt = qd_largest(world, identity_of(file.path) != file.mark);
    return QD_OK;
}

/* The ranks of a host share its files among them. */
static qd_status compare_samples(const qd_world *world, const qd_text *list) {
    MPI_Comm host;
    int rank, size;
    MPI_Comm_split_type(world->comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank);
    MPI_Comm_size(host, &size);
    MPI_Comm_free(&host);
    qd_wire wire = {.in = list->data};
    for (int i = 0; wire.in < list->data + list->length; i++) {
        marked_file file = unpack(&wire);
        if (i > 0 && i % size != rank) continue;
        uint64_t mark;
        QD_TRY(sample(&file, &mark));
        if (mark != file.mark) return qd_fail("%s: it differs from what rank 0 sees", file.label);
    }
    return QD_OK;
}

/* Collective. */
static qd_status compare_with_root(const qd_world *world, qd_text *list) {
    QD_TRY(qd_broadcast(world, list));
    return qd_agree(world, name_host(compare_samples(world, list)));
}

static qd_status check_input(const qd_world *world, const qd_model *model, qd_text *list) {
    bool has_doubt = false;
    list->length = 0;
    list_files(model, false, list);
    QD_TRY(find_doubt(world, list, R_OK, &has_doubt));
    if (!has_doubt) return QD_OK;
    list->length = 0;
    QD_TRY(qd_agree(world, list_files(model, true, list)));
    return compare_with_root(world, list);
}

/* Rank 0 writes the time into the file that writers lock, which is otherwise empty. */
static qd_status leave_token(const qd_output *output, qd_text *list) {
    const char *path = qd_output_writers(output), *label = qd_output_staging(output);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int fd = open(path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0) return qd_fail_errno("%s: cannot write there", label);
    QD_TRY(qd_sync_and_close(fd, qd_write_at(fd, &now, sizeof now, 0, label), label));
    marked_file file = {.path = path, .label = label};
    QD_TRY(sample(&file, &file.mark));
    pack(list, file);
    return QD_OK;
}

/* A host may have a work folder of its own at that path, left on a local disk by an earlier job. */
static qd_status check_output(const qd_world *world, const qd_output *output, qd_text *list) {
    bool has_doubt = false;
    list->length = 0;
    if (output) {
        const char *path = qd_output_writers(output);
        pack(list, (marked_file){.path = path, .label = qd_output_path(output), .mark = identity_of(path)});
    }
    QD_TRY(find_doubt(world, list, R_OK | W_OK, &has_doubt));
    if (!has_doubt) return QD_OK;
    list->length = 0;
    QD_TRY(qd_agree(world, output ? leave_token(output, list) : QD_OK));
    return compare_with_root(world, list);
}

qd_status qd_check_same_files(const qd_job *job) {
    if (job->world->size == 1) return QD_OK;
    qd_text text = {0};
    qd_status status = check_input(job->world, &job->source, &text);
    if (status == QD_OK) status = check_input(job->world, &job->original, &text);
    if (status == QD_OK) status = check_output(job->world, job->output, &text);
    qd_text_free(&text);
    return status;
}
