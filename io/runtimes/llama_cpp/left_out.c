/* A GGUF file holds one language model. Towers go into a file of their own, which qdist does not write, and
 * prediction layers only speed up decoding. */
#include "architecture.h"

#include "names.h"
#include "spare.h"

qd_status qd_llm_leave_out(const qd_llm *llm, qd_model *model) {
    qd_mention towers = {0}, predictors = {0}, others = {0};
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (t->identity.is_known) continue;
        qd_spare_kind kind = qd_spare_kind_of(&llm->settings, t);
        qd_mention *mention = kind == QD_IN_TOWER ? &towers : kind == QD_UNUSED ? &others : &predictors;
        t->is_spare = kind != QD_NOT_SPARE;
        if (t->is_spare) qd_mention_add(mention, t->name);
    }
    QD_TRY(qd_mention_note(&towers, model,
                           "GGUF takes only the language model, so it reads text alone; left out"));
    QD_TRY(qd_mention_note(&predictors, model, "left out, since only speculative decoding uses them"));
    return qd_mention_note(&others, model, "left out, since llama.cpp does not use them");
}
