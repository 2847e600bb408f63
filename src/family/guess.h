/* The one guess at what a tensor is, for models of no known family. It goes by the name alone. */
#ifndef QD_GUESS_H
#define QD_GUESS_H

#include "model.h"
#include "text.h"

/* Leaves out what only the whole model tells: see identify.h. */
qd_identity qd_guess_identity(const char *name, size_t n_dims);

/* Sets is_inputs_first and has_touchy_columns, in tensors that have their other guesses. */
void qd_guess_conv1d(qd_model *model);

#define QD_HUGE_NUMBER UINT32_MAX

/* A number in a name that counts layers or experts. Code that writes names needs its place. */
typedef struct {
    const char *start, *end; /* NULL if there is none */
    uint32_t value;          /* QD_HUGE_NUMBER if it has too many digits */
    bool is_between_dots;
} qd_name_number;

/* The first, which is the layer's, if `after` is NULL. Otherwise `after` is the end of the one before. */
qd_name_number qd_next_number(const char *name, const char *after);

/* The first between dots, which is how PyTorch numbers the modules of a list. */
qd_name_number qd_list_index(const char *name);

qd_name_number qd_expert_number(const char *name);

/* Appends the name with a star for each such number, which is the same for a tensor in every layer. */
void qd_add_kind(qd_text *out, const char *name);

/* A list of words is text such as "gate|*_emb|vision_*", in which a word may begin or end with a star. These
 * are public because a runtime's config must name the same modules, in expressions of its own. */
#define QD_SIDE_NETWORK_WORDS                                                                                \
    "*visual|*vision_*|*_tower|image_embed|audio_embed|audio_encoder|sound_encoder|sam_model|*projector|"    \
    "bbox_embed|mtp"
#define QD_ENCODER_WORDS "encoder|*_encoder"
#define QD_DECODER_WORDS "*decoder"

/* Those that mark each qd_submodule but the first. */
extern const char *const qd_submodule_words[QD_N_SUBMODULES];

bool qd_is_listed_word(const char *word, size_t length, const char *list);

/* Whether one of the words between the dots of these bytes is in the list. */
bool qd_has_listed_word(const char *text, size_t length, const char *list);

#endif
