/* AutoGPTQ long gave every module a bias, of zeros where the model has none. Runtimes skip those only in a
 * GPTQ checkpoint. A bias that the model does have must stay even if it is zeros, so the family decides. */
#include "biases.h"
#include "groups.h"
#include "small_tensor.h"

/* Reading settings edits the config. One that cannot be read is left to the steps that need it. */
static qd_status read_settings(qd_unpacker *unpacker) {
    const qd_family *family = qd_family_of(unpacker->config);
    qd_settings *settings;
    QD_NEW(&unpacker->model->arena, settings, 1);
    unpacker->settings = settings;
    if (!family) return QD_OK;
    if (json_object_deep_copy(unpacker->config, &unpacker->full_config, NULL) != 0) return qd_fail_memory();
    unsigned long n_failures = qd_count_system_failures();
    if (qd_read_settings(settings, family, unpacker->full_config) != QD_OK) settings->family = NULL;
    return qd_unless_system_failed(n_failures, QD_OK);
}

qd_status qd_take_idle_bias(qd_unpacker *unpacker, const char *weight) {
    const qd_tensor *bias = qd_find_part(unpacker, weight, ".weight", ".bias");
    if (!bias || !qd_is_none(bias->scheme)) return QD_OK;
    if (!unpacker->settings) QD_TRY(read_settings(unpacker));
    if (!unpacker->settings->family || !qd_is_absent_bias(unpacker->settings, bias->name)) return QD_OK;
    qd_text bytes = {0};
    qd_status status = qd_load_small_tensor(bias, &bytes);
    size_t n_zeros = 0;
    while (n_zeros < bytes.length && !bytes.data[n_zeros]) n_zeros++;
    if (status == QD_OK && n_zeros == bytes.length) qd_take(unpacker, bias);
    qd_text_free(&bytes);
    return status;
}
