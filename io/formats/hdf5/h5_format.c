/* A plain HDF5 file: one dataset a tensor. */
#include "file.h"
#include "format.h"
#include "h5_layout.h"
#include "h5_skeleton.h"
#include "h5_source.h"

#include <string.h>

/* The signature is at 0, or after a user block of 512, 1024, 2048... bytes. */
static int bid(const qd_probe *probe) {
    static const char signature[8] = "\x89HDF\r\n\x1a\n";
    for (uint64_t offset = 0; offset + sizeof signature <= probe->size_bytes;
         offset = offset ? 2 * offset : 512) {
        char found[sizeof signature];
        if (qd_read_at(probe->fd, found, sizeof found, offset, probe->path) != QD_OK) return 0;
        /* Further in, it may as well be a tensor's data or a member of some container. */
        if (memcmp(found, signature, sizeof signature) == 0) return offset == 0 ? 64 : 8;
    }
    return 0;
}

static qd_status lay_out(qd_sink *sink) {
    qd_output_file *file;
    uint64_t size_bytes;
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_HDF5, &file));
    qd_h5_layout layout = {.skeleton = qd_model_find_file(sink->model, QD_H5_SKELETON_FILE),
                           .stripe_bytes = qd_output_stripe_bytes(sink->output)};
    QD_TRY(qd_h5_lay_out(sink->model, file, layout, &size_bytes));
    return qd_output_seal(file, size_bytes);
}

const qd_format qd_format_h5 = {
    .name = "h5",
    .summary = "an HDF5 file",
    .suffixes = {".h5", ".hdf5"},
    .bid = bid,
    .open = qd_h5_source_open,
    .lay_out = lay_out,
    .form_files = QD_H5_SKELETON_FILE,
    .form_summary = "the HDF5 attributes, links and other datasets",
    .holds_tied_names = true,
};
