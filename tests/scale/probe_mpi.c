/* Counts what qdist and HDF5 ask of MPI, through its profiling interface. */
#include "probe.h"

#include "text.h"

#include <inttypes.h>
#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

typedef struct {
    uint64_t n_calls, n_bytes;
} tally;

static tally messages, collectives, file_reads;
static qd_text file_opens;

static void count(tally *t, int n_items, MPI_Datatype type) {
    int item_bytes;
    PMPI_Type_size(type, &item_bytes);
    t->n_calls++;
    t->n_bytes += (uint64_t)n_items * (uint64_t)item_bytes;
}

int MPI_Send(const void *items, int n_items, MPI_Datatype type, int to, int tag, MPI_Comm comm) {
    count(&messages, n_items, type);
    return PMPI_Send(items, n_items, type, to, tag, comm);
}

int MPI_Isend(const void *items, int n_items, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request *request) {
    count(&messages, n_items, type);
    return PMPI_Isend(items, n_items, type, to, tag, comm, request);
}

int MPI_Bcast(void *items, int n_items, MPI_Datatype type, int root, MPI_Comm comm) {
    count(&collectives, n_items, type);
    return PMPI_Bcast(items, n_items, type, root, comm);
}

int MPI_Ibcast(void *items, int n_items, MPI_Datatype type, int root, MPI_Comm comm, MPI_Request *request) {
    count(&collectives, n_items, type);
    return PMPI_Ibcast(items, n_items, type, root, comm, request);
}

int MPI_Allreduce(const void *own, void *all, int n_items, MPI_Datatype type, MPI_Op operation,
                  MPI_Comm comm) {
    count(&collectives, n_items, type);
    return PMPI_Allreduce(own, all, n_items, type, operation, comm);
}

int MPI_Iallreduce(const void *own, void *all, int n_items, MPI_Datatype type, MPI_Op operation,
                   MPI_Comm comm, MPI_Request *request) {
    count(&collectives, n_items, type);
    return PMPI_Iallreduce(own, all, n_items, type, operation, comm, request);
}

int MPI_Barrier(MPI_Comm comm) {
    count(&collectives, 0, MPI_BYTE);
    return PMPI_Barrier(comm);
}

int MPI_File_read_at(MPI_File file, MPI_Offset offset, void *items, int n_items, MPI_Datatype type,
                     MPI_Status *status) {
    count(&file_reads, n_items, type);
    return PMPI_File_read_at(file, offset, items, n_items, type, status);
}

/* The hints are taken to need no escapes. */
int MPI_File_open(MPI_Comm comm, const char *path, int mode, MPI_Info hints, MPI_File *file) {
    int n_hints = 0, is_set;
    if (hints != MPI_INFO_NULL) PMPI_Info_get_nkeys(hints, &n_hints);
    qd_text_format(&file_opens, "%s{\"creates\":%s,\"hints\":{", file_opens.length ? "," : "",
                   mode & MPI_MODE_EXCL ? "true" : "false");
    for (int i = 0; i < n_hints; i++) {
        char key[MPI_MAX_INFO_KEY + 1], value[MPI_MAX_INFO_VAL + 1];
        PMPI_Info_get_nthkey(hints, i, key);
        PMPI_Info_get(hints, key, MPI_MAX_INFO_VAL, value, &is_set);
        qd_text_format(&file_opens, "%s\"%s\":\"%s\"", i ? "," : "", key, value);
    }
    qd_text_add(&file_opens, "}}");
    return PMPI_File_open(comm, path, mode, hints, file);
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    int code = PMPI_Init_thread(argc, argv, required, provided);
    probe_start();
    return code;
}

static void print_tally(FILE *out, const char *name, tally t) {
    fprintf(out, "\"%ss\":%" PRIu64 ",\"%s_bytes\":%" PRIu64 ",", name, t.n_calls, name, t.n_bytes);
}

int MPI_Finalize(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const char *folder = getenv("PROBE_FOLDER");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.json", folder ? folder : ".", rank);
    FILE *out = fopen(path, "w");
    if (!out) abort();
    fputs("{", out);
    probe_print_work(out);
    print_tally(out, "message", messages);
    print_tally(out, "collective", collectives);
    print_tally(out, "file_read", file_reads);
    fprintf(out, "\"file_opens\":[%s]}\n", file_opens.length ? file_opens.data : "");
    fclose(out);
    qd_text_free(&file_opens);
    return PMPI_Finalize();
}
