"""Has megatron-core load what `--to megatron` and `--to nemo-dir` write, and compares it with transformers.

Usage: python scripts/oracles/megatron_load.py build/qdist [MODEL]...

It needs megatron-core 0.16.1 and no GPU. Each model is built from the `args` that qdist wrote, on 2 ranks.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from megatron_cpu import at_sizes, build_model, compute_logits, core, launch
from megatron_save import CONFIG, MODELS, TOKENS

TOLERANCE = 1e-4
DEEPSEEK = MODELS["deepseek-v3"][3]
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}

# The other two have settings that qdist does not write.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    name: (model_type, config)
    for name, (model_type, _, _, config) in MODELS.items()
    if name not in {"llama-zero-centred", "llama-interleaved"}
} | {
    "llama-odd-vocabulary": ("llama", {"vocab_size": 31, "attention_bias": True, "mlp_bias": True}),
    "llama-3": (
        "llama",
        {"max_position_embeddings": 65536, "head_dim": 16, "rope_theta": 500000.0}
        | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 8192}},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 6}),
    "deepseek-v3-yarn": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "first_k_dense_replace": 0, "n_group": 2}
        | {"rope_scaling": YARN | {"original_max_position_embeddings": 16}},
    ),
    "glm4-moe": (
        "glm4_moe",
        {"head_dim": 8, "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 0}
        | {key: DEEPSEEK[key] for key in DEEPSEEK if "expert" in key or "moe" in key or "group" in key}
        | {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5},
    ),
}


def prepare(qdist: str, folder: Path, model_type: str, config: dict[str, Any]) -> None:
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(model_type, **CONFIG | config)
    model = transformers.AutoModelForCausalLM.from_config(settings, experts_implementation="eager").eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.rand_like(tensor) - 0.5 + ("norm" in name))
        torch.save(model(torch.tensor([TOKENS])).logits[0], folder / "logits.pt")
    model.save_pretrained(folder / "hf")
    for target in ("megatron", "nemo-dir"):
        command = [qdist, "convert", "-q", f"{folder}/hf", f"{folder}/{target}", "--to", target]
        # NeMo's settings cannot say every model, and qdist then says so.
        subprocess.run(command, check=target == "megatron")


def check(folder: Path, checkpoint: str, prefix: str, sizes: dict[str, int]) -> None:
    checkpoints = core("dist_checkpointing")
    args = at_sizes(checkpoints.load_common_state_dict(f"{folder}/megatron/release")["args"], **sizes)
    model = build_model(args)
    wanted = {"model": model.sharded_state_dict(prefix)}
    loaded = checkpoints.load(wanted, f"{folder}/{checkpoint}")["model"]
    model.load_state_dict({name.removeprefix(prefix): value for name, value in loaded.items()}, strict=True)
    logits = compute_logits(model, args, TOKENS)
    if logits is None:
        return
    error = (logits - torch.load(folder / "logits.pt")).abs().max().item()
    if torch.distributed.get_rank() == 1:
        print(f"{folder.name:22} {checkpoint:24} {sizes}: logits differ by {error:.1e}", flush=True)
    assert error < TOLERANCE


def check_all(folders: list[Path], sizes: dict[str, int]) -> None:
    for folder in folders:
        if "ep" not in sizes or "num_experts_per_tok" in CONFIGS[folder.name][1]:
            check(folder, "megatron/release", "", sizes)
        if sizes == {"tp": 2} and (folder / "nemo-dir").exists():
            check(folder, "nemo-dir/model_weights", "model.", sizes)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in sys.argv[2:] or CONFIGS]
        for folder in folders:
            folder.mkdir()
            prepare(sys.argv[1], folder, *CONFIGS[folder.name])
        for sizes in ({"tp": 1}, {"tp": 2}, {"pp": 2}, {"ep": 2}):
            launch(2, check_all, folders, sizes)


if __name__ == "__main__":
    main()
