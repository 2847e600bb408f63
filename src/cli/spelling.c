/* Words are compared by their edit distance: the fewest insertions, deletions, replacements and swaps of
 * neighbours that turn one into the other. */
#include "spelling.h"

#include "arithmetic.h"

#include <ctype.h>
#include <string.h>

enum { MAX_LETTERS = 32, MAX_EDITS = 2 };

typedef struct {
    char text[MAX_LETTERS];
    size_t length;
} letters;

/* Up to any '=', after which an option has its value. */
static letters letters_of(const char *word) {
    letters kept = {0};
    for (; *word && *word != '=' && kept.length < MAX_LETTERS; word++)
        if (isalnum((unsigned char)*word)) kept.text[kept.length++] = (char)tolower((unsigned char)*word);
    return kept;
}

static size_t edit_distance(const letters *a, const letters *b) {
    size_t edits[MAX_LETTERS + 1][MAX_LETTERS + 1] = {0};
    for (size_t j = 1; j <= b->length; j++) edits[0][j] = j;
    for (size_t i = 1; i <= a->length; i++) {
        edits[i][0] = i;
        for (size_t j = 1; j <= b->length; j++) {
            size_t least = qd_min(edits[i - 1][j], edits[i][j - 1]) + 1;
            least = qd_min(least, edits[i - 1][j - 1] + (a->text[i - 1] != b->text[j - 1]));
            if (i > 1 && j > 1 && a->text[i - 1] == b->text[j - 2] && a->text[i - 2] == b->text[j - 1])
                least = qd_min(least, edits[i - 2][j - 2] + 1);
            edits[i][j] = least;
        }
    }
    return edits[a->length][b->length];
}

void qd_offer_word(qd_nearest_word *nearest, const char *word) {
    letters typed = letters_of(nearest->typed), offered = letters_of(word);
    size_t distance = edit_distance(&typed, &offered);
    bool is_close = distance <= MAX_EDITS && 2 * distance < qd_max(typed.length, offered.length);
    if (!is_close || (nearest->best && nearest->distance <= distance)) return;
    nearest->best = word;
    nearest->distance = distance;
}
