"""Each family goes to compressed-tensors, and transformers computes the right values with the result.

A family gets one of the schemes in turn, or all of them under QDIST_SWEEP=full.
"""

import functools
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import unpack_from_int32
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import qdist
from support import tiny_models as tiny
from support.hub import download
from support.small_models import TEXTS
from support.tensors import relative_error

IS_FULL = os.environ.get("QDIST_SWEEP") == "full"

# The options; the most that a weight and the median position's logits may be off; and the bytes for a value.
SCHEMES = {
    "int8": ("--scheme int8", 0.01, 0.04, 1.05),
    "fp8": ("--scheme fp8", 0.035, 0.14, 1.05),
    "int4": ("--scheme int4:group=32", 0.11, 0.4, 0.6),
}
FUSED_IN_TRANSFORMERS = ["gemma4_moe", "gpt_oss", "granitemoe", "qwen3_vl_moe", "mistral4"]
RENAMED = ["gpt_neox", "gemma3", "mistral3", "qwen2_5_vl", "nemotron_h_dense"]


def is_mixture(name):
    return "experts" in str(tiny.MODELS[name][1])


def schemes_for(turn):
    return list(SCHEMES) if IS_FULL else [list(SCHEMES)[turn % len(SCHEMES)]]


def cases():
    for turn, name in enumerate(tiny.MODELS):
        for fused in [False, True] if is_mixture(name) or name in RENAMED else [False]:
            for scheme in schemes_for(turn + fused):
                yield pytest.param(name, fused, scheme, id=f"{name}-{'fused' if fused else 'hub'}-{scheme}")


@functools.lru_cache(1)
def build(name):
    """Tamed, since sharp attention and short memories would blow rounding errors up."""
    model = tiny.build(name)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):
            weight.data -= 4
        elif "embed_tokens" in key:
            weight.data *= 4
        elif key.endswith("q_norm.weight") and name.startswith("gemma4"):
            weight.data /= 8
        elif weight.ndim > 1 and re.search(r"\.\d+\.", key) and "conv" not in key:
            weight.data /= 2
    return model


def convert(options):
    return qdist.convert("model", "out", "--to", "hf", *options.split())


def load(folder, kind):
    model, loading = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(loading.values()), loading
    return model


def stored(folder):
    return load_file(f"{folder}/model.safetensors")


def bytes_for_an_experts_value():
    def experts(folder):
        return [t for key, t in stored(folder).items() if re.search(r"\.experts\.|put_linear", key)]

    return sum(t.nbytes for t in experts("out")) / sum(t.numel() for t in experts("model"))


def median_error(values, expected):
    """A position whose token changes its expert is far off, whatever the scheme."""
    return np.median(np.linalg.norm(values - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def assert_computes_as(model, loaded, weight_limit, limit):
    for inputs in [None, tiny.image_inputs(model)] if hasattr(model.config, "vision_config") else [None]:
        assert median_error(tiny.outputs(loaded, inputs), tiny.outputs(model, inputs)) < limit
    decoded = loaded.state_dict()
    for key, weight in model.state_dict().items():
        if key in decoded:  # Llama 4's experts are other modules once they are quantized.
            assert (decoded[key] - weight).double().norm() <= weight_limit * weight.double().norm(), key


@pytest.mark.parametrize(("name", "fused", "scheme"), list(cases()))
def test_transformers_loads_each_family(name, fused, scheme):
    options, weight_limit, limit, n_bytes = SCHEMES[scheme]
    model = build(name)
    tiny.save(model, "model", fused)
    if name == "kimi_linear" and not fused and scheme != "fp8":
        arguments = ["convert", "model", "out", "--to", "hf", *options.split()]
        qdist.refuses(*arguments, saying=["packed experts", "--runtime vllm"], status=2)
        options, weight_limit, limit, n_bytes = "--scheme int8 --activations int8", *SCHEMES["fp8"][1:]
    report = convert(options)
    assert_computes_as(model, load("out", tiny.auto_class(name)), weight_limit, limit)
    assert any(key.endswith("weight_scale") for key in stored("out")) == (name != "gpt2")
    if name in FUSED_IN_TRANSFORMERS:
        assert bytes_for_an_experts_value() == 4
        assert any("experts stay in floats" in note for note in report["notes"])
    elif is_mixture(name) and name != "nemotron_h_dense":
        # These scales are F32, and twice their usual size.
        assert bytes_for_an_experts_value() < n_bytes + 0.05
        assert not any("experts stay in floats" in note for note in report["notes"])


@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v3", "olmoe"])
def test_fused_experts_get_the_names_that_vllm_knows(name):
    outputs = []
    for fused in (False, True):
        tiny.save(build(name), "model", fused)
        convert("--scheme int8 --force")
        qdist.verify("out", "--against", "model")
        outputs.append(stored("out"))
    assert outputs[0].keys() == outputs[1].keys()
    assert all(torch.equal(tensor, outputs[1][key]) for key, tensor in outputs[0].items())


def test_kimi_k2_as_released_with_its_own_code():
    model = build("kimi_k2")
    config = tiny.save(model, Path("model")) / "config.json"
    own_code = {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own_code))
    convert("--scheme int8")
    # That code is DeepSeek-V3's, which transformers has under another type.
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"kimi_k2"', '"deepseek_v3"'))
    assert bytes_for_an_experts_value() < 1.1
    assert_computes_as(model, load("out", transformers.DeepseekV3ForCausalLM), *SCHEMES["int8"][1:3])


@pytest.mark.parametrize("name", FUSED_IN_TRANSFORMERS)
def test_experts_that_stay_in_floats_are_announced_with_the_size(name):
    tiny.save(build(name), "model")
    arguments = ["convert", "model", "out", "--to", "hf", "--scheme", "int8"]
    note = qdist.succeeds(*arguments, "--dry-run").stderr.splitlines()[0]
    assert "GGUF" in note
    assert "--runtime vllm" in note
    assert qdist.succeeds(*arguments, ranks=2).stderr.count(note) == 1
    sizes = [sum(tensor.nbytes for tensor in stored(folder).values()) for folder in ("out", "model")]
    assert f" {sizes[0] / sizes[1]:.0%} of the source" in note


@pytest.mark.parametrize("options", ["", "--runtime vllm"])
def test_gpt_oss_from_its_mxfp4_release(options):
    tiny.save(build("gpt_oss"), "model")
    tensors, values = stored("model"), {}
    for key in [key for key in tensors if key.endswith("_proj")]:
        n_experts, n_inputs, n_outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (n_experts, n_outputs, n_inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 121, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        values[key] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, "model/model.safetensors")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    report = convert(f"--scheme int4:group=32 {options}")
    qdist.verify("out", "--against", "model")
    key = "model.layers.1.mlp.experts.down_proj"
    if options:
        expert = "model.layers.1.mlp.experts.3"
        decoded = decode_int4(stored("out"), f"{expert}.down_proj", f"{expert}.w2_weight_packed")
        assert relative_error(decoded.T.float().numpy(), values[key][3].float().numpy()) < 0.12
    else:
        assert any("keep the source" in note for note in report["notes"])
        assert torch.equal(load("out", tiny.auto_class("gpt_oss")).state_dict()[key], values[key].float())


def test_the_announcement_comes_before_the_weights_are_read():
    model = tiny.build("gpt_oss")
    model.model.layers[0].self_attn.o_proj.weight.data[0, 0] = torch.nan
    tiny.save(model, "model")
    result = qdist.refuses("convert", "model", "out", "--to", "hf", "--scheme", "int8", saying="o_proj")
    assert "experts stay in floats" in result.stderr.splitlines()[0]


def decode_int4(tensors, module, codes):
    scales = tensors[f"{module}.weight_scale"]
    shape = torch.Size(tensors[f"{module}.weight_shape"].tolist())
    return unpack_from_int32(tensors[codes], 4, shape) * scales.repeat_interleave(32, 1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", FUSED_IN_TRANSFORMERS)
def test_a_folder_for_vllm_has_quantized_experts_and_stops_transformers(name, fused):
    model = build(name)
    tiny.save(model, "model", fused)
    report = convert("--scheme int4:group=32 --runtime vllm")
    assert "only vLLM" in report["notes"][0]
    assert bytes_for_an_experts_value() < 0.7
    tensors = stored("out")
    for key, stack in model.state_dict().items():
        block, _, leaf = key.rpartition(".")
        if leaf not in ("gate_up_proj", "down_proj"):
            continue
        expert = f"{block}.5"
        if name == "gpt_oss":
            codes = f"{expert}.{'w2' if leaf == 'down_proj' else 'w13'}_weight_packed"
            values = decode_int4(tensors, f"{expert}.{leaf}", codes).T
        else:
            modules = [f"{expert}.{part}_proj" for part in leaf.split("_")[:-1]]
            values = torch.cat([decode_int4(tensors, m, f"{m}.weight_packed") for m in modules])
        assert relative_error(values.numpy(), stack[5].numpy()) < 0.11
    qdist.verify("out", "--against", "model")
    with pytest.raises(ValueError, match="only vLLM loads"):
        tiny.auto_class(name).from_pretrained("out")
    qdist.refuses("convert", "out", "back", "--to", "hf", "--scheme", "bf16", saying="one by one", status=2)


def remove_from_config(key):
    config = json.loads(Path("out/config.json").read_text())
    del config["quantization_config"][key]
    Path("out/config.json").write_text(json.dumps(config))


def test_unless_stopped_transformers_would_make_up_the_experts():
    """Once this fails, transformers may have learnt to load them."""
    tiny.save(build("granitemoe"), "model")
    convert("--scheme int8 --runtime vllm")
    remove_from_config("global_compression_ratio")
    _, loading = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert any(key.endswith("experts.gate_up_proj") for key in loading["missing_keys"])


def test_transformers_fails_on_kimi_linears_convolutions_beside_packed_experts():
    tiny.save(build("kimi_linear"), "model")
    convert("--scheme int4:group=32 --runtime vllm")
    assert bytes_for_an_experts_value() < 0.65
    remove_from_config("global_compression_ratio")
    with pytest.raises(RuntimeError, match="conversion"):
        transformers.AutoModelForCausalLM.from_pretrained("out")


@pytest.mark.parametrize("name", ["t5", "falcon"])
def test_a_loader_that_needs_each_weight_is_told_to_decode_as_it_loads(name):
    model = build(name)
    tiny.save(model, "model")
    mixed = ["convert", "model", "out", "--to", "hf", "--scheme", "int4:group=32", "--rule", "*.1.*=fp8"]
    qdist.refuses(*mixed, saying="one scheme", status=2)
    convert("--scheme int4:group=32:asym")
    assert_computes_as(model, load("out", tiny.auto_class(name)), *SCHEMES["int4"][1:3])
    remove_from_config("dequantize")
    with pytest.raises(AttributeError, match="weight"):
        tiny.auto_class(name).from_pretrained("out")


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ("--scheme fp8 --runtime vllm", "int4"),
        ("--scheme mxfp4 --runtime vllm", "int4"),
        ("--scheme int8 --activations int8 --runtime vllm", "without --activations"),
        ("--scheme bf16 --runtime vllm", "compressed-tensors"),
        ("--scheme int8 --runtime sglang", "vllm"),
    ],
)
def test_what_vllm_cannot_take_of_gpt_oss_is_refused(options, saying):
    tiny.save(build("gpt_oss"), "model")
    qdist.refuses("convert", "model", "out", "--to", "hf", *options.split(), saying=saying, status=2)


REAL_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "EleutherAI/pythia-160m": "AutoModelForCausalLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
}


@pytest.mark.parametrize("name", list(REAL_MODELS)[: None if IS_FULL else 2])
def test_real_weights(name):
    folder, kind = download(name), getattr(transformers, REAL_MODELS[name])
    model = kind.from_pretrained(folder, dtype=torch.float32)
    inputs = tiny.text_inputs(model, transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[0]).input_ids)
    if "whisper" in name:
        del inputs["input_ids"]
        inputs["input_features"] = torch.linspace(0, 999, 80 * 3000).sin().reshape(1, 80, 3000)

    def centred_outputs(model):
        """Pythia's positions and tokens share large offsets, which would hide any error."""
        values = tiny.outputs(model, inputs)
        values -= values.mean(0)
        return values - values.mean(1, keepdims=True)

    expected = centred_outputs(model)
    for scheme in schemes_for(0):
        qdist.convert(folder, scheme, "--to", "hf", *SCHEMES[scheme][0].split())
        error = median_error(centred_outputs(load(scheme, kind)), expected)
        assert error < {"int8": 0.1, "fp8": 0.3, "int4": 0.8}[scheme]
