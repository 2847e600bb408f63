"""llama.cpp runs what qdist writes as transformers runs the original, and qdist reads llama.cpp's files."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import gguf_files, llama_cpp, llama_folders, qdist, safetensors_files, small_models
from support.gguf_files import BLOCK_SCHEMES
from support.hub import download
from support.llama_cpp import evaluate
from support.small_models import TEXTS
from support.tensors import gaussian, relative_error

pytestmark = llama_cpp.needed

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama2": ("llama", "pieces", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        "llama-bpe",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    ),
    "linear": (
        "llama",
        "byte tokens",
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 500.0},
    ),
    "mistral": ("mistral", "tekken", {"head_dim": 32}),
    "mixtral": ("mixtral", "pieces", {"num_local_experts": 4}),
    "qwen2": ("qwen2", "qwen2", {"rope_scaling": YARN, "tie_word_embeddings": True}),
    "qwen2_moe": (
        "qwen2_moe",
        "qwen2",
        EXPERTS | {"shared_expert_intermediate_size": 160, "tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 128, "rope_scaling": YARN | {"attention_factor": 1.4}}),
    "qwen3_moe": ("qwen3_moe", "qwen2", EXPERTS | {"norm_topk_prob": True}),
}


@pytest.mark.parametrize(("model_type", "tokenizer", "settings"), MODELS.values(), ids=MODELS)
def test_tokens_and_logits_match_transformers(model_type, tokenizer, settings):
    model = small_models.build(model_type, **settings)
    model.save_pretrained("model")
    text = "\n".join(TEXTS)
    if tokenizer == "tekken":  # llama.cpp's version of its rule splits words at combining marks
        text = text.replace("नमस्ते", "")
    ids = small_models.save_tokenizer("model", tokenizer)(text)
    expected = small_models.logits(model, ids)[-1]
    qdist.convert("model", "exact.gguf", ranks=2)
    their_ids, logits = evaluate("exact.gguf", text)
    assert their_ids == ids
    assert relative_error(logits, expected) < 0.005
    qdist.convert("model", "small.gguf", "--scheme", "q5_k_m", "--shard-size", "400KB")
    (first,) = Path().glob("small-00001-*")
    assert 0.005 < relative_error(evaluate(first, text)[1], expected) < 0.3


def test_a_real_model_tokenizes_and_predicts_as_in_transformers():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": " ".join(TEXTS)}], tokenize=False)
    ids = tokenizer(text).input_ids
    qdist.convert(folder, "out.gguf", "--scheme", "q8_0", ranks=2)
    assert (
        json.loads(llama_cpp.run("tokenize", "-m", "out.gguf", "-p", text, "--ids", "--no-escape").stdout)
        == ids
    )
    ids, logits = evaluate("out.gguf", TEXTS[0])
    assert (
        relative_error(
            logits, small_models.logits(AutoModelForCausalLM.from_pretrained(folder).float(), ids)[-1]
        )
        < 0.1
    )


@pytest.mark.parametrize("preset", ["q4_k_m", "q5_k_m"])
@pytest.mark.parametrize(
    "settings",
    [
        {"n_layers": 11, "ffn": 288},
        {"n_layers": 9, "width": 96, "ffn": 40, "tie_word_embeddings": True},
        {"n_layers": 80, "ffn": 32, "head_dim": 8},
        {
            "n_layers": 3,
            "ffn": 256,
            "model_type": "mixtral",
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
    ],
    ids=["odd ffn", "tied and narrow", "70B", "8 experts"],
)
def test_a_preset_chooses_llama_cpps_types(preset, settings):
    llama_folders.write("model", llama_folders.config(**settings))
    qdist.convert("model", "floats.gguf")
    llama_cpp.run("quantize", "floats.gguf", "theirs.gguf", preset, 1)
    for source in "model", "floats.gguf":
        qdist.convert(source, "ours.gguf", "--scheme", preset, "--force")
        assert gguf_files.types("ours.gguf") == gguf_files.types("theirs.gguf")


@pytest.mark.parametrize("has_imatrix", [False, True])
def test_each_type_has_no_more_error_than_llama_cpps_and_theirs_decodes(has_imatrix):
    llama_folders.write("model", llama_folders.config(n_layers=1))
    qdist.convert("model", "floats.gguf")
    source = {name: array for name, array in gguf_files.values("floats.gguf").items() if array.ndim == 2}
    sums = {
        name: np.exp(gaussian(array.shape[1], dtype="F32").array * 50 * has_imatrix)
        for name, array in source.items()
    }
    gguf_files.write_imatrix("imatrix.gguf", sums)
    options = ["--imatrix", "imatrix.gguf"] * has_imatrix
    for scheme in BLOCK_SCHEMES:
        llama_cpp.run("quantize", "--pure", *options, "floats.gguf", "theirs.gguf", scheme, 1)
        qdist.convert("floats.gguf", "ours.gguf", "--scheme", scheme, "--force", *options)
        qdist.convert("theirs.gguf", "theirs.safetensors", "--force")
        ours, theirs, decoded = (
            gguf_files.values("ours.gguf"),
            gguf_files.values("theirs.gguf"),
            safetensors_files.read("theirs.safetensors"),
        )
        for name, array in source.items():
            np.testing.assert_array_equal(decoded[name].array, theirs[name])
            weights = np.sqrt(sums[name])
            ratio = relative_error(ours[name] * weights, array * weights) / relative_error(
                theirs[name] * weights, array * weights
            )
            assert ratio <= 1, (scheme, name)


def test_llama_cpps_imatrices_and_splits_are_read():
    small_models.build("mixtral", num_local_experts=4, intermediate_size=256).save_pretrained("model")
    small_models.save_tokenizer("model", "pieces")
    qdist.convert("model", "floats.gguf")
    llama_cpp.run("gguf-split", "--split-max-tensors", 9, "--no-tensor-first-split", "floats.gguf", "split")
    qdist.convert(min(Path().glob("split-*")), "joined.gguf")
    assert Path("joined.gguf").read_bytes() == Path("floats.gguf").read_bytes()
    results = []
    for form in "gguf", "dat":
        text = qdist.REPOSITORY / "scripts/bench/prose.txt"
        llama_cpp.run(
            "imatrix",
            "-m",
            "floats.gguf",
            "-f",
            text,
            "-c",
            128,
            "--chunks",
            2,
            "-t",
            1,
            "--output-format",
            form,
            "-o",
            f"i.{form}",
        )
        report = qdist.convert("model", f"{form}.gguf", "--scheme", "q4_k_m", "--imatrix", f"i.{form}")
        assert [note for note in report["notes"] if "layers" in note] == []
        results.append(qdist.column(report, "rel_error"))
    assert results[0] == pytest.approx(results[1], rel=1e-3)
