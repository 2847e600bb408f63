"""transformers and llama.cpp compute with the very values of GPTQ and AWQ sources."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import hf_folders, integer_folders, llama_cpp, qdist, safetensors_files, small_models
from support.integer_folders import AWQ, GPTQ
from support.tensors import Tensor, relative_error

TEXT = " ".join(small_models.TEXTS)


def save(model_type, settings):
    """Gives the model in F32, with the values that the folder's codes stand for."""
    small_models.build(model_type, torch.float16).save_pretrained("in")
    model = AutoModelForCausalLM.from_pretrained("in", dtype=torch.float32)
    small_models.save_tokenizer("in", "qwen2")
    tensors, values = integer_folders.quantize(hf_folders.read("in"), lambda _: settings)
    if settings["quant_method"] == "gptq":
        for name, weight in values.items():
            tensors.setdefault(
                name.replace("weight", "bias"), Tensor("F16", [len(weight)], bytes(2 * len(weight)))
            )
    safetensors_files.write(Path("in", hf_folders.SINGLE_SHARD), tensors, {"format": "pt"})
    config = Path("in/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    model.load_state_dict({name: torch.tensor(weight) for name, weight in values.items()}, strict=False)
    return model


CASES = [("llama", GPTQ), ("qwen2", GPTQ | {"sym": False}), ("llama", AWQ), ("llama", GPTQ | {"bits": 8})]


@pytest.mark.parametrize(("model_type", "settings"), [*CASES, ("llama", GPTQ | {"group_size": -1})])
def test_transformers_gives_the_same_logits(model_type, settings):
    model, ids = save(model_type, settings), list(range(5, 45))
    qdist.convert("in", "out", "--to", "hf", "--scheme", f"int{settings['bits']}")
    loaded, loading = AutoModelForCausalLM.from_pretrained(
        "out", dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert relative_error(small_models.logits(loaded, ids), small_models.logits(model, ids)) < 1e-5


@llama_cpp.needed
@pytest.mark.parametrize(("model_type", "settings"), CASES)
def test_llama_cpp_gives_the_same_logits(model_type, settings):
    model = save(model_type, settings)
    qdist.convert("in", "out.gguf")
    ids, logits = llama_cpp.evaluate("out.gguf", TEXT)
    # It rounds the activations to 8 bits.
    assert relative_error(logits, small_models.logits(model, ids)[-1]) < 0.02
