#include "lines.h"

#include "stop.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { BUFFER_BYTES = 1 << 20 };

typedef struct {
    const char *path;
    qd_line_visitor visit;
    void *context;
    uint64_t number;
} line_reader;

static qd_status take_line(line_reader *r, char *line, char *end) {
    if (end > line && end[-1] == '\r') end--;
    *end = '\0';
    r->number++;
    if (strlen(line) != (size_t)(end - line))
        return qd_fail("%s: line %" PRIu64
                       ": it holds a NUL, so the file is binary or UTF-16; give UTF-8 text",
                       r->path, r->number);
    /* Files that were joined with `cat` have a mark further in too. A vocabulary may have it as a word. */
    if (strncmp(line, "\xEF\xBB\xBF", 3) == 0 && (r->number == 1 || strpbrk(line, " \t"))) line += 3;
    QD_TRY_IN(r->visit(r->context, line), "%s: line %" PRIu64, r->path, r->number);
    return QD_OK;
}

static qd_status read_lines(line_reader *r, gzFile file, char *buffer) {
    for (size_t n_held = 0;;) {
        QD_TRY(qd_check_stop());
        int error, n_read = gzread(file, buffer + n_held, (unsigned)(BUFFER_BYTES - n_held));
        gzerror(file, &error);
        if (error == Z_ERRNO) return qd_fail_errno("%s: cannot read it", r->path);
        if (error == Z_MEM_ERROR) return qd_fail_memory();
        if (error != Z_OK)
            return qd_fail("%s: its gzip data is truncated or damaged; copy or make it again", r->path);
        char *line = buffer, *end = buffer + n_held + n_read;
        if (n_read == 0) return n_held ? take_line(r, line, end) : QD_OK;
        for (char *newline; (newline = memchr(line, '\n', (size_t)(end - line))); line = newline + 1)
            QD_TRY(take_line(r, line, newline));
        memmove(buffer, line, n_held = (size_t)(end - line));
        if (n_held == BUFFER_BYTES)
            return qd_fail("%s: line %" PRIu64 " passes the limit of 1 MiB; give a text file with lines",
                           r->path, r->number + 1);
    }
}

qd_status qd_each_line(const char *path, qd_line_visitor visit, void *context) {
    gzFile file = gzopen(path, "rbe");
    if (!file) return qd_fail_errno("%s: cannot open it", path);
    gzbuffer(file, BUFFER_BYTES / 8);
    char *buffer = malloc(BUFFER_BYTES + 1);
    qd_status status =
        buffer ? read_lines(&(line_reader){.path = path, .visit = visit, .context = context}, file, buffer)
               : qd_fail_memory();
    free(buffer);
    gzclose(file);
    return status;
}

static bool is_blank(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

size_t qd_split_fields(char *line, char **fields, size_t capacity) {
    for (size_t count = 0;; count++) {
        while (is_blank(*line)) line++;
        if (!*line) return count;
        if (count < capacity) fields[count] = line;
        while (*line && !is_blank(*line)) line++;
        if (*line) *line++ = '\0';
    }
}
