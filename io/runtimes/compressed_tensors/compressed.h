/* compressed-tensors: a Hugging Face folder whose config.json has a quantization_config, and in which the
 * weight [N, K] of a linear module is these tensors:
 *
 *   weight             I8 or F8_E4M3 [N, K]; or else
 *   weight_packed      I32 [N, words]: each row's 4- or 8-bit codes, plus 8 or 128, from the lowest bits up
 *   weight_shape       with that, I64 [2]: N and K
 *   weight_scale       the model's float type, [N or its blocks, groups]
 *   weight_zero_point  if asymmetric, I32 [N / 8, groups]: a nibble for each of eight rows
 *
 * FP4 has these instead:
 *
 *   weight_packed        U8 [N, K / 2]
 *   weight_scale         in MXFP4, U8 [N, K / 32]; in NVFP4, F8_E4M3 [N, K / 16]
 *   weight_global_scale  in NVFP4, F32 [1], which divides */
#ifndef QD_COMPRESSED_H
#define QD_COMPRESSED_H

#include "compressed_modules.h"
#include "fp4.h"
#include "runtime.h"
#include "scheme.h"

#define QD_WEIGHT ".weight"

enum { QD_COMPRESSED_SCHEMES = QD_SCALED_SCHEMES | QD_PACKED_FP4_SCHEMES };

/* Runtimes load experts as one module and under names of their own, so one expression stands for them. */
#define QD_EXPERTS_TARGET "re:.*\\.experts(\\..*)?$"

/* What a codec is in the format's terms. */
typedef struct {
    unsigned bits;
    bool is_float, is_asymmetric, is_packed, has_activations;
    uint64_t group, block; /* both 0 for a scale a row */
} qd_compression;

static inline bool qd_is_fp4(qd_compression how) {
    return how.is_float && how.bits == 4;
}

static inline bool qd_has_global_scale(qd_compression how) {
    return qd_is_fp4(how) && how.group == QD_NVFP4_GROUP;
}

/* `activations` is "int8", "fp8" or NULL. */
qd_compression qd_compression_of(const qd_codec *codec, const char *activations);
/* That, and what the runtimes need of this module in this family. */
qd_compression qd_compression_for(const qd_loader *loader, const qd_module_name *module,
                                  const qd_codec *codec, const char *activations);
bool qd_is_same_compression(qd_compression a, qd_compression b);

/* The suffix that a part's tensor has after the weight's name, and how its bytes lie. */
const char *qd_compressed_suffix(qd_compression compression, size_t part);
qd_arrangement qd_compressed_arrangement(qd_compression compression, size_t part);

/* Whether the name is that of a module's weight matrix. */
bool qd_is_module_weight(const qd_tensor *tensor);

qd_status qd_compressed_pack(const qd_model *model, qd_tensor *tensor, qd_model *stored);

/* The modules that a runtime multiplies, or decodes, as one. */
const char *qd_compressed_find_set(const char *name, size_t *n_common);

/* What `amend` leaves for `configure` and `pack`, as the target's format_state. */
typedef struct {
    qd_loader loader;
    const char *config; /* NULL if nothing is quantized */
    bool needs_bf16;
} qd_compressed_state;

qd_status qd_compressed_amend(const qd_proposal *proposal);

/* A tensor of the output, and what becomes of it. */
typedef struct {
    const qd_tensor *tensor;
    qd_module_name name;
    qd_compression how;             /* zeros for floats */
    const qd_loader_row *float_row; /* that keeps it in floats, or NULL */
    bool is_float_by_nature;        /* whatever the user asks */
    bool is_left_fused;             /* a stack of experts that the user wanted quantized */
} qd_module;

/* What a config says beside its modules' schemes. */
typedef struct {
    bool decodes_on_load;  /* transformers is to make float modules, rather than ones that hold codes */
    bool is_only_for_vllm; /* transformers is to fail */
} qd_loading;

/* The text of the quantization_config. It stays empty if nothing is quantized. Fails if no config can tell
 * the modules apart. */
qd_status qd_describe_compression(const qd_loader *loader, qd_loading loading, const qd_module *modules,
                                  size_t n_modules, qd_text *config);

#endif
