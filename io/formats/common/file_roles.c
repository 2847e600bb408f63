#include "file_roles.h"

#include "arithmetic.h"
#include "file.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
static const char *const secret_files[] = {
    ".env[-._~]*", "*.env", "*.env~", "*.env.bak", ".envrc", "[._]netrc*",
    ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf",
    ".s3cfg", ".boto", ".htpasswd", ".dockercfg", ".*_history", "rclone.conf", "kubeconfig", "kaggle.json",
    "id_[rd]sa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keytab",
    "token", "token.txt", "token.json", ".*[-_]token", "*.token", "stored_tokens", "hf[-_]token", "hf[-_]token.*",
    "*access[-_]token", "*access[-_]token.*", "*api[-_]key", "*api[-_]key.*", "*api[-_]keys.*",
    "credentials", "*credentials.*", ".credentials", "secrets", "secrets.*", "*.secret", "*.secrets",
    "client_secret*.json", "service[-_]account*.json", NULL};
static const char *const secret_folders[] = {
    ".env", ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config", ".huggingface", ".kaggle",
    ".secrets", "secrets", NULL};
static const char *const tool_folders[] = {".git", ".hg", ".svn", ".dvc", ".cache", ".venv", ".qdist", NULL};

static const char *const training_files[] = {
    "optimizer*.pt", "optimizer*.bin", "optimizer*.safetensors", "*_optim_states.pt", "distrib_optim.pt",
    "scheduler*.pt", "scheduler*.bin", "scaler.pt", "rng_state*.pth", "random_states_*.pkl",
    "trainer_state.json", "training_args.bin", "train_results.json", "all_results.json", "zero_to_fp32.py",
    "latest", "*.tfevents.*", "*.log", "*_log.jsonl", "*_log.txt", "log.txt", "slurm-*.out", "nohup.out", NULL};
static const char *const training_folders[] = {
    "runs", "logs", "wandb", "mlruns", "tensorboard", "lightning_logs", "optimizer_[0-9]*", NULL};

/* In a subfolder these names are another model's, such as a draft model or a sentence-transformers module. */
static const char *const rival_weights[] = {
    "model*.safetensors*", "pytorch_model*.bin*", "diffusion_pytorch_model*", NULL};
static const char *const exports[] = {
    "consolidated*", "tf_model*.h5*", "flax_model*.msgpack*", "rust_model.ot", "openvino_model*", "*.onnx",
    "*.onnx[._]data", "*.tflite", "*.gguf", "*.mlmodel", "*.qd", NULL};
static const char *const weights_folders[] = {
    "checkpoint-[0-9]*", "last-checkpoint", "global_step[0-9]*", "pytorch_model_fsdp*", "*.mlpackage", NULL};
static const char *const original_weights[] = {"original/model*.safetensors*", "metal/model.bin", NULL};

static const char *const loaded_files[] = {
    "config.json", "generation_config.json", "*processor_config.json", "adapter_config.json",
    "*quant*_config.json", "sentence_*_config.json", "config_sentence_transformers.json", "modules.json",
    "params.json", "model_config.yaml", "model.yaml", "io.json",
    "*tokenizer*.json", "tekken.json", "*tokenizer*.model*", "spiece.model", "sentencepiece*.model",
    "spm*.model", "tiktoken.model", "*.tiktoken", "*.spm", "*vocab*.json", "*vocab*.txt", "*merges.txt",
    "bpe.codes", "special_tokens_map.json", "added_tokens.json", "normalizer.json", "chat_template.json",
    "*.jinja", "model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin",
    "modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py", NULL};
static const char *const loaded_folders[] = {
    "[0-9]*_*/*", "additional_chat_templates/*", "tokenizer/*", "context/*", NULL};
/* clang-format on */

qd_status qd_find_iteration(const qd_model *model, qd_iteration *iteration) {
    *iteration = (qd_iteration){0};
    const qd_side_file *tracker = qd_model_find_file(model, QD_MEGATRON_TRACKER);
    if (!tracker) return QD_OK;
    qd_text text = {0};
    qd_status status = qd_side_file_load(tracker, &text);
    /* It holds an iteration's number, or "release". */
    if (status == QD_OK && qd_starts_with(text.data, "release"))
        *iteration = (qd_iteration){.name = "release/"};
    else if (status == QD_OK)
        snprintf(iteration->name, sizeof iteration->name, "iter_%07llu/", strtoull(text.data, NULL, 10));
    qd_text_free(&text);
    return status;
}

static const char *base_of(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

/* People also write API_KEY.txt. */
static bool matches_in_any_case(const char *name, const char *const *globs) {
    for (; *globs; globs++)
        if (fnmatch(*globs, name, FNM_CASEFOLD) == 0) return true;
    return false;
}

static qd_file_role role_of_folder(const char *base) {
    if (matches_in_any_case(base, secret_folders)) return QD_FILE_SECRET;
    if (qd_matches_any(base, tool_folders)) return QD_FILE_TOOL;
    if (base[0] == '.') return QD_FILE_HIDDEN;
    if (qd_matches_any(base, weights_folders)) return QD_FILE_OTHER_WEIGHTS;
    return qd_matches_any(base, training_folders) ? QD_FILE_TRAINING : QD_FILE_PLAIN;
}

static qd_file_role role_of_file(const char *name) {
    const char *base = base_of(name);
    if (matches_in_any_case(base, secret_files)) return QD_FILE_SECRET;
    if (strcmp(base, ".git") == 0) return QD_FILE_TOOL;
    /* sentence-transformers loads its further modules from numbered folders. */
    bool is_in_module = base != name && name[0] != '_' && name[strspn(name, "0123456789")] == '_';
    if ((base == name && qd_matches_any(name, rival_weights)) || qd_matches_any(name, original_weights) ||
        (!is_in_module && qd_matches_any(base, exports)))
        return QD_FILE_OTHER_WEIGHTS;
    return qd_matches_any(base, training_files) ? QD_FILE_TRAINING : QD_FILE_PLAIN;
}

qd_file_role qd_file_role_of(const char *name, const qd_iteration *current) {
    qd_file_role role = role_of_file(name);
    if (current->name[0] && qd_starts_with(name, "iter_") && strchr(name, '/') &&
        !qd_starts_with(name, current->name))
        role = qd_max(role, QD_FILE_OTHER_WEIGHTS);
    for (const char *slash; (slash = strchr(name, '/')); name = slash + 1) {
        char base[NAME_MAX + 1];
        snprintf(base, sizeof base, "%.*s", (int)(slash - name), name);
        role = qd_max(role, role_of_folder(base));
    }
    return role;
}

const char *qd_why_left_out(qd_file_role role) {
    static const char *const leads[QD_N_FILE_ROLES] = {
        [QD_FILE_PLAIN] = "left out, because the output's format has no place for them",
        [QD_FILE_TRAINING] = "left out, as the trainer's state and logs",
        [QD_FILE_OTHER_WEIGHTS] =
            "left out, as exports or other checkpoints, which only a lossless archive keeps",
        [QD_FILE_HIDDEN] = "left out, as hidden or linked folders, which only a lossless archive keeps",
        [QD_FILE_TOOL] = "left out, as the folders of version control and caches",
        [QD_FILE_SECRET] = "left out, as they may hold credentials",
    };
    return leads[role];
}

bool qd_is_loaded_file(const char *name) {
    return qd_matches_any(base_of(name), loaded_files) &&
           (!strchr(name, '/') || qd_matches_any(name, loaded_folders));
}

/* Only the nearest folder counts, since whole caches of models lie under names such as .config. */
bool qd_is_link_to_secret(const char *path) {
    char real[PATH_MAX];
    struct stat info;
    if (!qd_is_found(lstat(path, &info), path) || !S_ISLNK(info.st_mode)) return false;
    if (!qd_is_found(realpath(path, real) ? 0 : -1, path)) return false;
    char *slash = strrchr(real, '/');
    *slash = '\0';
    return matches_in_any_case(slash + 1, secret_files) || matches_in_any_case(base_of(real), secret_folders);
}
