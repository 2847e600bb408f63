/* floor INPUT OUTPUT OUTPUT_BYTES BUFFER_BYTES [INPUT...]: the work that no converter can avoid.
 *
 * Starts MPI as qdist does. Each rank reads its share of INPUT, writes its share of OUTPUT_BYTES into the one
 * file OUTPUT, and syncs. It reads the same share of any further inputs. Nothing is computed. */
#include "world.h"

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE_BYTES 4096
#define MAX_INPUTS 16

/* The bytes of a file that are left for this rank. */
typedef struct {
    int64_t next, end;
} share;

static _Noreturn void die(const char *what) {
    perror(what);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

/* Shares start on page boundaries, so that no page is touched twice. */
static share share_of(int64_t file_bytes, const qd_world *world) {
    int rank = world->rank, n_ranks = world->size;
    int64_t n_pages = file_bytes / PAGE_BYTES;
    return (share){.next = n_pages * rank / n_ranks * PAGE_BYTES,
                   .end = rank == n_ranks - 1 ? file_bytes : n_pages * (rank + 1) / n_ranks * PAGE_BYTES};
}

static int64_t bytes_left(share range) {
    return range.end - range.next;
}

static size_t next_bytes(share range, int64_t buffer_bytes) {
    return (size_t)(bytes_left(range) < buffer_bytes ? bytes_left(range) : buffer_bytes);
}

/* Reads and writes alternate in proportion, as in a converter. Writing last would have every rank queue for
 * the output file's lock at once. */
static void stream(const int *inputs, int n_inputs, share reads, int output, share writes,
                   int64_t buffer_bytes) {
    void *buffer = aligned_alloc(PAGE_BYTES, (size_t)buffer_bytes);
    if (!buffer) die("buffer");
    double read_total = (double)bytes_left(reads), write_total = (double)bytes_left(writes);

    while (bytes_left(reads) > 0 || bytes_left(writes) > 0) {
        if (bytes_left(reads) > 0 && bytes_left(reads) * write_total >= bytes_left(writes) * read_total) {
            size_t n_bytes = next_bytes(reads, buffer_bytes);
            for (int i = 0; i < n_inputs; i++)
                if (pread(inputs[i], buffer, n_bytes, reads.next) != (ssize_t)n_bytes) die("read");
            reads.next += (int64_t)n_bytes;
        } else {
            ssize_t n_written = pwrite(output, buffer, next_bytes(writes, buffer_bytes), writes.next);
            if (n_written <= 0) die("write");
            writes.next += n_written;
        }
    }
    free(buffer);
}

int main(int argc, char **argv) {
    int64_t output_bytes = argc >= 5 ? strtoll(argv[3], NULL, 10) : 0;
    int64_t buffer_bytes = argc >= 5 ? strtoll(argv[4], NULL, 10) : 0;
    if (output_bytes <= 0 || buffer_bytes <= 0 || buffer_bytes % PAGE_BYTES != 0 || argc - 4 > MAX_INPUTS) {
        fprintf(stderr, "usage: %s INPUT OUTPUT OUTPUT_BYTES BUFFER_BYTES (a multiple of %d) [INPUT...]\n",
                argv[0], PAGE_BYTES);
        return 2;
    }

    qd_world world = {0};
    qd_world_start(&world);

    struct stat input_info;
    int inputs[MAX_INPUTS] = {open(argv[1], O_RDONLY)}, n_inputs = argc - 4;
    if (inputs[0] < 0 || fstat(inputs[0], &input_info) != 0) die(argv[1]);
    for (int i = 1; i < n_inputs; i++) {
        inputs[i] = open(argv[i + 4], O_RDONLY);
        if (inputs[i] < 0) die(argv[i + 4]);
    }
    int output = open(argv[2], O_WRONLY | O_CREAT, 0666);
    if (output < 0 || ftruncate(output, output_bytes) != 0) die(argv[2]);

    stream(inputs, n_inputs, share_of(input_info.st_size, &world), output, share_of(output_bytes, &world),
           buffer_bytes);
    if (fsync(output) != 0 || close(output) != 0) die(argv[2]);

    qd_world_stop(&world);
    return 0;
}
