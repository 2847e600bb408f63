"""Saves a tiny Qwen2, an adapter for it and PEFT's merge of the two into tests/data/training/peft.

    python scripts/oracles/peft_lora.py

The adapter is a DoRA with rsLoRA's scale and both patterns. It also trains a norm and grows the vocabulary.
"""

import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

FOLDER = Path(__file__).resolve().parents[2] / "tests/data/training/peft"
CONFIG: Any = transformers.AutoConfig.for_model(
    "qwen2",
    vocab_size=9,
    hidden_size=8,
    intermediate_size=12,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
)
LORA = peft.LoraConfig(
    task_type="CAUSAL_LM",
    r=2,
    lora_alpha=6,
    use_rslora=True,
    use_dora=True,
    target_modules=["q_proj", "v_proj", "down_proj", "embed_tokens"],
    rank_pattern={"layers.1.mlp.down_proj": 3},
    alpha_pattern={"v_proj": 1},
    modules_to_save=["lm_head", "input_layernorm"],
)


def perturb(model: torch.nn.Module) -> None:
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    model: Any = transformers.AutoModelForCausalLM.from_config(CONFIG)
    perturb(model)
    model.save_pretrained(FOLDER / "base")
    model.resize_token_embeddings(11, mean_resizing=False)
    adapted: Any = peft.get_peft_model(model, LORA)
    perturb(adapted)
    adapted.save_pretrained(str(FOLDER / "adapter"), save_embedding_layers=True)
    adapted.merge_and_unload().save_pretrained(FOLDER / "merged")
    for path in [FOLDER / "adapter/README.md", *FOLDER.glob("*/generation_config.json")]:
        path.unlink()


if __name__ == "__main__":
    main()
