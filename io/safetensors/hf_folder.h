/* Reading a Hugging Face folder: weights in one file or in shards with an index, and side files. */
#ifndef QD_HF_FOLDER_H
#define QD_HF_FOLDER_H

#include "format.h"

/* A form file: {"shards": [names], "index": name, "fingerprint": qd_hf_fingerprint}. */
#define QD_HF_FORM_FILE QD_FORM_PREFIX "hf.json"

/* A form file: the original index, which is written back for as long as it is true. */
#define QD_HF_INDEX_FILE QD_FORM_PREFIX "hf-index.json"

int qd_hf_bid(const qd_probe *probe);
qd_status qd_hf_open(const char *path, qd_model *model);

/* Of all that an index says: each tensor's name, shard and size. */
uint64_t qd_hf_fingerprint(const qd_model *model);

#endif
