/* The settings of a GPTQ or AWQ checkpoint, as AutoGPTQ, GPTQModel, AutoAWQ and AutoRound write them. */
#ifndef QD_GPTQ_SETTINGS_H
#define QD_GPTQ_SETTINGS_H

#include "model.h"

struct json_object;

typedef enum { QD_GPTQ_V1 = 1, QD_GPTQ_V2, QD_AWQ_GEMM, QD_AWQ_GEMV } qd_gptq_layout;

typedef struct qd_gptq_settings {
    qd_gptq_layout layout;
    uint64_t bits;       /* 0 if modules may differ, or it is not given */
    uint64_t group;      /* 0 if it is not given, and UINT64_MAX for a whole row */
    bool groups_differ;  /* from that, in some modules */
    bool is_symmetric;   /* in every module */
    bool may_be_ordered; /* by activations, so that g_idx may be out of order */
    bool needs_g_idx;    /* the config says that every module is so */
} qd_gptq_settings;

/* `method` is the quant_method of config.json, or "". */
bool qd_is_gptq_or_awq(const qd_model *model, const char *method);

/* For such a model, from its quantization_config, which may be NULL, and the files in which those libraries
 * repeat it. Fails, naming it, for another layout of theirs. */
qd_status qd_read_gptq_settings(const qd_model *model, struct json_object *quantization,
                                qd_gptq_settings *settings);

#endif
