/* The kinds of file that hold a corpus. Messages do not name the file. */
#ifndef QD_CORPUS_FILES_H
#define QD_CORPUS_FILES_H

#include "text_encoder.h"

/* plain_text.c. Makes a file's bytes valid UTF-8 without a byte-order mark, whose lines end in LF. */
qd_status qd_decode_text_file(qd_text *content);

/* json_lines.c. The first refuses JSON of other shapes. */
qd_status qd_recognise_json_lines(qd_chars text, bool *is_json_lines);
qd_status qd_encode_json_lines(qd_text_encoder *e, qd_chars text);

/* id_arrays.c */
bool qd_is_id_array(const qd_text *content);
qd_status qd_read_id_array(const qd_text *content, uint64_t n_vocabulary, qd_corpus *corpus);

#endif
