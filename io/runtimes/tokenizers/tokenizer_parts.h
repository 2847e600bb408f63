/* A tokenizer on its way from a folder to GGUF, and the stages that it passes through. llama.cpp has its
 * algorithms built in, so each stage finds the setting that gives the original's ids, or refuses. */
#ifndef QD_GGUF_TOKENIZER_PARTS_H
#define QD_GGUF_TOKENIZER_PARTS_H

#include "arithmetic.h"
#include "dictionary.h"
#include "entries.h"
#include "json_text.h"
#include "names.h"
#include "sentencepiece.h"

#define QD_TOKENIZER_JSON "tokenizer.json"
#define QD_TOKENIZER_MODEL "tokenizer.model"
#define QD_TOKENIZER_CONFIG "tokenizer_config.json"

#define QD_METASPACE "\xE2\x96\x81" /* U+2581, which stands for a space in a piece */
#define QD_CONTINUATION "##"        /* before a WordPiece that starts no word */
#define QD_NO_TOKEN UINT64_MAX
#define QD_LOWEST_SCORE (-1e9F)

#define QD_NOT_IN_GGUF "keep this model as a folder, with --to hf"
#define QD_SAVE_AS_JSON                                                                                      \
    "write a " QD_TOKENIZER_JSON                                                                             \
    " with transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
#define QD_NUL_CAUSE "has a NUL, at which llama.cpp would cut it short"

typedef enum {
    QD_BYTE_LEVEL_BPE,
    QD_PIECE_BPE,  /* by scores */
    QD_GEMMA4_BPE, /* of pieces too, but by merges */
    QD_UNIGRAM,
    QD_WORD_PIECE,
    QD_N_TOKENIZER_KINDS
} qd_tokenizer_kind;

/* Their tokenizer.ggml.model. */
extern const char *const qd_tokenizer_models[QD_N_TOKENIZER_KINDS];

typedef struct {
    const char *text; /* NULL for an id that nothing has */
    float score;
    int32_t type;
    bool is_user_piece; /* kept whole in the normalized text, whereas an added token is cut out of the raw one
                         */
    bool is_normalized; /* an added token that is looked for in the normalized text */
    bool strips_right, has_other_edge_rule; /* rstrip; lstrip or single_word */
    bool is_named;                          /* by a config, which makes it special to transformers */
} qd_token;

/* What happens to a text before a vocabulary of pieces is applied to it. */
typedef struct {
    bool escapes_spaces, adds_space_prefix, removes_extra_spaces;
    bool splits_at_spaces, splits_at_whitespace, splits_digits;
    bool has_nfc;
    const char *prepend_scheme; /* of a Metaspace step that adds the prefix, or NULL */
    const char *user_pieces;    /* a regular expression that lists them, or NULL */
    qd_text charsmap;
} qd_text_rules;

typedef struct qd_tokenizer qd_tokenizer;

/* A file that stands in for tokenizer.json. Reading it sets the kind, the rules and the model's own tokens.
 */
typedef struct {
    const char *name;
    qd_status (*read)(qd_tokenizer *t, const qd_text *content);
} qd_vocabulary_file;

typedef struct {
    const char *const *classes, *const *model_types; /* globs */
    const char *const *names; /* a key such as "unk_token", its default, the next key, ... */
    qd_vocabulary_file file;
    const char *before, *after; /* with that file: the keys of the tokens around a text, or NULL */
    bool doubles_separator;     /* between two texts */
} qd_tokenizer_class;

struct qd_tokenizer {
    qd_model *model;
    const json_object *config;
    json_object *json, *settings, *special_map, *added, *generation, *legacy_template; /* files, or NULL */
    json_object *named; /* the texts of bos_token and its like, by key; null where a usual one is not given */
    const qd_tokenizer_class *class; /* or NULL */
    const qd_vocabulary_file *file;  /* NULL if there is a tokenizer.json */
    qd_arena arena;

    qd_tokenizer_kind kind;
    const char *pre_tokenizer;
    qd_text_rules rules;
    const char *pattern; /* that splits a text for tiktoken's ranks, and "" if it is unknown; else NULL */
    json_object *merges;
    bool ignores_merges;
    qd_token *tokens;
    uint64_t n_tokens; /* the rows of the embedding */
    uint64_t n_used;   /* one more than the highest id, which may lie beyond them */
    qd_dictionary ids;
    qd_mention beyond;

    const char *bos_piece, *eos_piece; /* the file's, or NULL */
    bool adds_bos;                     /* with that file, unless a config says otherwise */
    uint64_t bos_id, eos_id;           /* as written */
};

/* tokenizer.c. The caller sets `model`, `config` and `n_tokens`, and closes it after a failure too. This
 * parses the files and, unless there is a tokenizer.json, reads the vocabulary. Without any, `json` and
 * `file` stay NULL. */
qd_status qd_open_tokenizer(qd_tokenizer *t);
void qd_close_tokenizer(qd_tokenizer *t);

/* base64.c. The first gives the end of what it could decode. */
const char *qd_decode_base64(const char *encoded, qd_text *bytes);
void qd_encode_base64(const qd_text *bytes, qd_text *encoded);

/* classes.c */
const qd_tokenizer_class *qd_find_tokenizer_class(const qd_tokenizer *t);

/* tokens.c */

qd_status qd_set_text(json_object *object, const char *key, const char *text);

qd_status qd_refuse_excess_tokens(const qd_tokenizer *t);

/* Refuses two tokens with one text. */
qd_status qd_index_tokens(qd_tokenizer *t);

/* QD_NO_TOKEN if there is none, or if `text` is NULL. */
uint64_t qd_find_token(const qd_tokenizer *t, const char *text);

/* For an indexed tokenizer. It copies the text, which no token has yet. */
qd_status qd_rename_token(qd_tokenizer *t, uint64_t id, const char *text);

/* An id that no ordinary text has, or QD_NO_TOKEN. */
uint64_t qd_find_spare_token(const qd_tokenizer *t);

qd_status qd_describe_tokens(const qd_tokenizer *t, qd_text *entries);

/* It leaves the tokens indexed. */
qd_status qd_read_added_tokens(qd_tokenizer *t);

/* What the configs give for a key such as "bos_token": NULL if they lack it, and "" if it is null. */
const char *qd_named_token(const qd_tokenizer *t, const char *key);

/* The same as it is written, which is a text or an AddedToken; and the text of either. */
bool qd_find_token_setting(const qd_tokenizer *t, const char *key, json_object **value);
const char *qd_token_text(json_object *token);

/* edge_rules.c. The first may change the general.name that is among the entries. */
qd_status qd_describe_edge_rules(qd_tokenizer *t, qd_text *entries);
bool qd_is_phi3_name(const char *name);
bool qd_strips_in_phi3(const qd_token *token);

/* tokenizer_files.c. The second reads the model alone, whatever llama.cpp would make of the steps. */
qd_status qd_read_tokenizer_json(qd_tokenizer *t);
qd_status qd_read_json_vocabulary(qd_tokenizer *t);
qd_status qd_read_sentencepiece(qd_tokenizer *t, const qd_text *content);

/* ranks.c */
void qd_add_byte_character(qd_text *text, unsigned byte);
bool qd_is_tiktoken(const qd_text *content);
qd_status qd_read_tiktoken(qd_tokenizer *t, const qd_text *content);
qd_status qd_read_tekken(qd_tokenizer *t, const qd_text *content);

/* word_pieces.c. The second leaves the tokens indexed by their new texts. */
qd_status qd_read_word_list(qd_tokenizer *t, const qd_text *content);
qd_status qd_fit_word_pieces(qd_tokenizer *t);

/* normalizers.c */

/* `encoded` may be NULL. */
qd_status qd_charsmap_from_base64(const char *encoded, qd_text *map);

qd_status qd_charsmap_check(const qd_text *map);

/* What a checked map puts for the longest start of `text` that it has a rule for, or NULL. */
const char *qd_charsmap_replacement(const qd_text *map, const char *text);

/* tokenizer.json's steps as rules. The second is for a vocabulary of pieces. */
qd_status qd_read_normalizer(const json_object *step, qd_text_rules *rules);
qd_status qd_read_piece_splitting(const json_object *step, qd_text_rules *rules);

/* merges.c */

/* Sets `text` to the two halves with `between` between them. */
qd_status qd_read_merge(const qd_tokenizer *t, size_t rank, const char *between, qd_text *text);

/* From the ranks of an indexed tokenizer. */
qd_status qd_recover_merges(qd_tokenizer *t);

qd_status qd_describe_merges(const qd_tokenizer *t, qd_text *entries);
qd_status qd_score_by_merges(qd_tokenizer *t);

/* Finds a normal token whose own text the merges leave in 2 to `most_parts` parts, or gives NULL. */
qd_status qd_find_unmerged_token(const qd_tokenizer *t, size_t most_parts, const char **text);

/* pre_tokenizers.c, for a byte-level BPE */
bool qd_has_byte_level_step(const json_object *step);
qd_status qd_choose_pre_tokenizer(qd_tokenizer *t);

/* pieces.c, for SentencePiece's kinds. It may find that a BPE can be Gemma 4's. */
qd_status qd_fit_pieces(qd_tokenizer *t);
void qd_describe_text_rules(const qd_tokenizer *t, qd_text *entries);

/* special_tokens.c. The second sets bos_id and eos_id. */
bool qd_json_adds_bos(const qd_tokenizer *t);
qd_status qd_describe_special_tokens(qd_tokenizer *t, qd_text *entries);
/* Sets them too, without the demands of a GGUF. */
qd_status qd_find_text_ends(qd_tokenizer *t, bool *adds_bos);
/* The first is for a byte-level BPE. The second chooses eos_id, if that is QD_NO_TOKEN. */
void qd_hide_false_stops(qd_tokenizer *t);
qd_status qd_describe_stop_tokens(qd_tokenizer *t, qd_text *entries);

/* chat_templates.c */
qd_status qd_describe_chat_templates(qd_tokenizer *t, qd_text *entries);
qd_status qd_restore_chat_templates(qd_model *model, const qd_text *entries);

static inline json_object *qd_json_model(const qd_tokenizer *t) {
    return qd_json_get(t->json, "model", json_type_object);
}

static inline const char *qd_model_type(const qd_tokenizer *t) {
    const char *type = qd_json_get_string(t->config, "model_type");
    return type ? type : "";
}

/* Whether llama.cpp cuts it out of a text before anything else. */
static inline bool qd_is_added(const qd_token *token) {
    return token->type == QD_PIECE_CONTROL || token->type == QD_PIECE_USER || token->type == QD_PIECE_UNKNOWN;
}

#endif
