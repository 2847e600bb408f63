/* What transformers computes with a decoder's weights, for the forward pass. The weights that a layer has say
 * much of it: a norm, a bias, a gate or a shared expert is applied wherever it is there. A *formula* says the
 * rest. Zeros stand for what Llama does, and a role of 0 for a weight that is absent. */
#ifndef QD_FORMULA_H
#define QD_FORMULA_H

#include "settings.h"

typedef enum {
    QD_SILU,
    QD_QUICK_GELU,
    QD_GELU,
    QD_TANH_GELU,
    QD_RELU,
    QD_SQUARED_RELU,
} qd_activation;

/* The columns of a head that a rope turns. */
typedef struct {
    qd_rope rope;
    uint64_t n_turned; /* 0 without a rope */
    bool turns_last;   /* and not the first */
    bool pairs_neighbours;
} qd_rotary;

/* Pools each run of so many tokens into one key. */
typedef struct {
    unsigned values, gate, positions, norm;
    uint64_t ratio;
} qd_compressor;

/* Chooses the keys that each query sees. Its own keys come from a projection, or else from a compressor. */
typedef struct {
    uint64_t n_chosen; /* 0 if all are seen */
    uint64_t head_dim;
    unsigned queries, weights, keys, key_norm;
    qd_compressor compressor;
    bool turns_last, pairs_neighbours;
} qd_indexer;

typedef struct {
    enum { QD_GROUPED_ATTENTION, QD_LATENT_ATTENTION, QD_COMPRESSED_ATTENTION } kind;
    qd_rotary rotary;
    double score_scale;
    double clip;            /* of queries, keys and values */
    uint64_t window, chunk; /* in tokens */
    bool never_slides;      /* whatever the config says */
    bool norms_turned;      /* queries and keys, after the rope and without a weight */
    bool norms_values;      /* without a weight */
    /* Queries are multiplied by 1 + scale * log(1 + floor((position + offset) / length)). */
    struct {
        double scale, length, offset;
    } temperature;
    unsigned sinks;
    double latent_epsilon; /* of the latent vectors' norms */
    qd_indexer indexer;
    qd_compressor compressor;
    unsigned grouped_output; /* comes before the output projection, with a matrix for each group of heads */
} qd_attention_formula;

typedef struct {
    bool normalizes;           /* the chosen weights to a sum of 1 */
    bool ranks_groups_by_best; /* expert, and not by their best two */
    bool weighs_inputs;        /* and not outputs */
    unsigned table;            /* lists each token's experts, so that the router only weighs them */
    unsigned output_scales;    /* one for each expert */
    /* Beside a dense FFN, the router and the experts each have a norm of the residual stream, and both
     * outputs have one before they are added. */
    unsigned router_norm, input_norm, output_norm, dense_output_norm;
} qd_expert_formula;

/* Gives each token the weights with which a block reads and writes the residual streams. */
typedef struct {
    unsigned weight, base, scale;
} qd_mixer;

/* Columns of a token's state, through which a layer hands its keys and values, or its indexer's choice, to
 * later ones. A slot holds what was written last. */
enum { QD_N_SLOTS = 2 };
typedef struct {
    uint64_t n_cols; /* 0 if the layer has no part in that */
    unsigned slot;
    bool is_read;       /* and not written */
    uint64_t first_col; /* set by qd_list_formulas */
} qd_handover;

typedef struct {
    double embedding_scale, residual_scale, logit_scale;
    unsigned positions;   /* a table, whose rows are added to the embedding's */
    unsigned layer_scale; /* multiplies the residual stream at the layer's end */
    bool has_layer_norms; /* which subtract the mean */
    bool is_parallel;     /* the FFN does not see attention's output; without a norm, it takes attention's */

    qd_attention_formula attention;
    qd_handover handover;

    qd_activation activation;
    double clamp;     /* the gate's upper limit, and that of the up projection's magnitude */
    double up_offset; /* added to the latter */
    qd_expert_formula experts;

    /* Hyper-connections. */
    struct {
        uint64_t count, n_sinkhorn_steps;
        double epsilon;
        qd_mixer attention, ffn, head;
    } streams;

    /* A second embedding of the token, for each layer. */
    struct {
        unsigned table, projection, norm; /* outside the layers */
        unsigned gate, output, output_norm;
    } layer_input;

    uint64_t state_width; /* set by qd_list_formulas */
} qd_formula;

/* A family's part in that. Its `demands` hold here too, but for the keys in the two lists. */
typedef struct qd_decoder {
    qd_formula formula;             /* before the settings are read */
    const qd_setting_row *settings; /* that llama.cpp cannot follow, so that no dialect has them */
    const char *const *follows;     /* other keys of which it can follow any value */
    /* Changes what the standard settings gave. Outside the layers, it gets the model's and their number. */
    qd_status (*adapt)(const qd_settings *layer, uint32_t index, qd_formula *formula);
} qd_decoder;

#define QD_ATTENTION_BIAS_ROWS                                                                               \
    {.key = "attention_bias", .setting = QD_HAS_QKV_BIASES}, {                                               \
        .key = "attention_bias", .setting = QD_HAS_OUTPUT_BIAS                                               \
    }
#define QD_NORM_TOPK_ROW                                                                                     \
    { .key = "norm_topk_prob", .setting = QD_NORMALIZES_EXPERTS }

/* Llama's; one that heeds attention_bias, though its dialects do not; and Mixtral's. */
extern const qd_decoder qd_plain_decoder, qd_biased_decoder, qd_mixture_decoder;
extern const qd_setting_row qd_attention_biases[];

/* Messages give the cause and the way out; callers add the file. */

/* Fails for an encoder, a classifier, or a model with code of its own. */
qd_status qd_check_predicts_tokens(const qd_settings *settings);

/* Adds the decoder's own settings, if the family has one. */
qd_status qd_read_decoder_settings(qd_settings *settings);

/* From qd_list_layers' settings: each layer's formula, and then the model's. Fails if none could say what
 * transformers computes. */
qd_status qd_list_formulas(qd_arena *arena, const qd_settings *layers, uint32_t n_layers,
                           const qd_formula **formulas);

/* Its first step, which includes qd_check_predicts_tokens. */
qd_status qd_check_computable(const qd_settings *settings);

/* For `adapt`. */
qd_status qd_refuse_setting(const char *what);

#endif
