/* The settings that families share. Each is a number, and 0 stands for absent and for false. A family numbers
 * those that it alone has from QD_OWN_COUNT, QD_OWN_REAL and QD_OWN_FLAG. */
#ifndef QD_SETTING_IDS_H
#define QD_SETTING_IDS_H

enum {
    QD_NO_SETTING,

    /* Counts. They are read in this order, so a default may follow from an earlier one. */
    QD_ONE,
    QD_N_LAYERS,
    QD_N_PREDICTION_LAYERS, /* after those, for speculative decoding */
    QD_N_HEADS,
    QD_N_KEY_HEADS,
    QD_CONTEXT,
    QD_WINDOW,
    QD_WINDOW_PERIOD, /* without layer_types, the last of each so many layers never slides */
    QD_HIDDEN,
    QD_VOCABULARY,
    QD_FFN,
    QD_HEAD_DIM,
    QD_ROTARY,  /* the rows of a head that the rope turns */
    QD_QUERIES, /* the rows of all heads */
    QD_KEYS,
    QD_QKV,         /* the rows of queries, keys and values together */
    QD_GATE_AND_UP, /* likewise */

    /* Latent attention. A head of queries has unturned rows, and then turned ones. */
    QD_UNTURNED,
    QD_VALUE_DIM,
    QD_QUERY_RANK, /* the lengths of the latent vectors */
    QD_KV_RANK,
    QD_LATENT_KEY, /* that of keys and values, with the turned rows of the key */
    QD_EXPANDED,   /* the unturned keys and the values of all heads */
    QD_ALL_VALUES,

    QD_N_DENSE_LAYERS, /* with which a mixture starts */
    QD_N_EXPERTS,
    QD_N_USED_EXPERTS,
    QD_EXPERT_FFN,
    QD_N_SHARED_EXPERTS,
    QD_SHARED_FFN, /* of them all */
    QD_N_EXPERT_GROUPS,
    QD_N_USED_GROUPS,
    QD_GATING, /* a qd_gating */

    /* Of a Megatron checkpoint: in its experts, blocks of so many rows of the gate and of up alternate. */
    QD_EXPERT_GLU_BLOCK,
    QD_SHARED_GLU_BLOCK,

    /* Of a recurrent layer. A delta net's value heads are its heads, and its key heads its groups. */
    QD_CONV_KERNEL,
    QD_SSM_STATE,
    QD_SSM_GROUPS,
    QD_SSM_HEADS,
    QD_SSM_HEAD_DIM,
    QD_SSM_INNER,      /* the rows of all heads */
    QD_SSM_GROUP_ROWS, /* those of one group's */
    QD_SSM_CHANNELS,   /* those that pass through the convolution */
    QD_SSM_INPUTS,     /* those of the first projection */

    /* Four counts: the pairs of a head's rows that turn with time, with height, with width, and not at all.
     */
    QD_ROPE_SECTIONS,
    QD_LAST_ROPE_SECTION = QD_ROPE_SECTIONS + 3,

    QD_N_LABELS, /* of a classifier */

    QD_OWN_COUNT,

    /* Numbers above 0. */
    QD_FIRST_REAL_SETTING = QD_OWN_COUNT + 20,
    QD_NORM_EPSILON = QD_FIRST_REAL_SETTING,
    QD_SCORE_DIVISOR, /* attention's scores are divided by its square root */
    QD_SCORE_CAP,     /* c in c * tanh(x / c) */
    QD_LOGIT_CAP,
    QD_SLIDING_THETA, /* the rope_theta of sliding layers, where they have their own */
    QD_EXPERT_SCALE,  /* multiplies the routed experts' weights */

    QD_OWN_REAL,

    /* Flags. */
    QD_FIRST_FLAG = QD_OWN_REAL + 6,
    QD_IS_TIED = QD_FIRST_FLAG,
    QD_HAS_HEAD,
    QD_HAS_NO_ROPE,
    QD_TURNS_PART,    /* it heeds partial_rotary_factor */
    QD_HAS_TWO_ROPES, /* one for each type of layer; `rope` is that of the layers that do not slide */
    QD_INTERLEAVES_SECTIONS,
    QD_TURNS_HALVES, /* latent attention pairs a row with one of the other half, and not with its neighbour */
    QD_TURNS_PAIRS,  /* a Megatron checkpoint pairs a row with its neighbour in other attention too */
    QD_CENTERS_NORMS, /* they multiply by 1 + their weight; told only by families with a Megatron dialect */
    QD_HAS_QK_NORMS,
    QD_HAS_POST_NORMS,
    QD_HAS_NORM_BIASES,
    QD_HAS_QKV_BIASES,
    QD_HAS_OUTPUT_BIAS,
    QD_HAS_FFN_BIASES,
    QD_HAS_EXPERTS,
    QD_HAS_EXPERT_BIASES, /* and one in the router's product */
    QD_HAS_CHOICE_BIAS,
    QD_HAS_SHARED_ROUTER,
    QD_NORMALIZES_EXPERTS, /* it scales the chosen experts' weights to a sum of 1 */

    /* What one layer does. */
    QD_ATTENDS,
    QD_SLIDES,
    QD_IS_RECURRENT,
    QD_IS_DENSE,
    QD_IS_ROUTED,

    QD_OWN_FLAG,

    QD_N_SETTINGS = QD_OWN_FLAG + 6
};

typedef unsigned qd_setting_id;

/* What turns a router's scores into weights. The values are GGUF's. */
typedef enum { QD_SOFTMAX = 1, QD_SIGMOID, QD_ROOT_OF_SOFTPLUS = 4 } qd_gating;

#endif
