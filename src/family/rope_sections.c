/* A multimodal rope gives a token a time, a height and a width, which are equal in a text. Each pair of a
 * head's rows turns with one of them. The pairs lie in three sections, or follow the three in turn. */
#include "settings.h"

#include <math.h>

/* Where height and width run out of pairs, transformers gives the rest to time, and llama.cpp leaves them
 * still, even in a text. Equal sections turn them all. In Qwen3-VL that moves two of the three slowest pairs
 * from an image's time to its height and width. */
static void interleave(double *sections, double n_pairs) {
    for (int i = 0; i < 3; i++) sections[i] = ceil((n_pairs - i) / 3);
}

qd_status qd_read_rope_sections(qd_settings *settings) {
    double *sections = &settings->values[QD_ROPE_SECTIONS], n_pairs = settings->values[QD_ROTARY] / 2;
    if (qd_has(settings, QD_INTERLEAVES_SECTIONS)) {
        interleave(sections, n_pairs);
        return QD_OK;
    }
    if (sections[0] == 0) return QD_OK;
    const json_object *list = settings->rope.sections;
    bool is_sound = !list || qd_json_length(list) == 3;
    for (size_t i = 0; list && is_sound && i < 3; i++) {
        sections[i] = json_object_get_int(json_object_array_get_idx(list, i));
        is_sound = sections[i] >= 0;
    }
    if (is_sound && sections[0] + sections[1] + sections[2] == n_pairs) return QD_OK;
    return qd_fail("mrope_section must list three counts that add up to %.0f, half of head_dim; mend it",
                   n_pairs);
}
