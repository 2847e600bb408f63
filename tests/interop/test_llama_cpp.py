"""llama.cpp runs what qdist writes as transformers runs the original, and qdist reads llama.cpp's files."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import gguf_files, llama_cpp, llama_folders, qdist, safetensors_files, small_models
from support.gguf_files import BLOCK_SCHEMES, LOW_BIT_SCHEMES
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
    # The random qwen3 gives 0.15 to 0.32, by the text and the luck of rounding.
    assert 0.005 < relative_error(evaluate(first, text)[1], expected) < 0.4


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


MIXTRAL = {"ffn": 256, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
SOME_MIXES = ["q5_k_m", "q4_k_m", "q4_k_s", "q3_k_m", "q2_k", "iq3_m", "iq2_m"]


@pytest.mark.parametrize(
    ("settings", "mixes"),
    [
        ({"n_layers": 17, "ffn": 256}, llama_cpp.MIXES),
        ({"n_layers": 9, "num_key_value_heads": 1} | MIXTRAL, llama_cpp.MIXES),
        (
            {"n_layers": 11, "ffn": 288, "num_key_value_heads": 1},
            [*SOME_MIXES, "iq4_xs", "iq3_xxs", "q2_k_s"],
        ),
        ({"n_layers": 9, "width": 96, "ffn": 40, "tie_word_embeddings": True}, SOME_MIXES),
        ({"n_layers": 80, "ffn": 32, "head_dim": 8}, SOME_MIXES),
    ],
    ids=["dense", "8 experts", "grouped, odd ffn", "tied and narrow", "70B"],
)
def test_a_mix_chooses_llama_cpps_types(settings, mixes):
    llama_folders.write("model", llama_folders.config(**settings))
    qdist.convert("model", "floats.gguf")
    gguf_files.write_imatrix("i.gguf", gguf_files.plausible_sums("floats.gguf"))
    for mix, *options in [(mix, "--imatrix", "i.gguf") for mix in mixes] + [("iq4_xs",)]:
        ours, theirs = llama_cpp.planned_types("floats.gguf", mix, *options)
        assert ours == theirs, mix
    llama_cpp.run("quantize", "floats.gguf", "theirs.gguf", "q3_k_l", 1)
    qdist.convert("model", "ours.gguf", "--scheme", "Q3_K_L")
    assert gguf_files.types("ours.gguf") == gguf_files.types("theirs.gguf")
    assert gguf_files.entries("ours.gguf")["general.file_type"] == 13


def test_llama_cpp_computes_with_the_values_of_each_low_bit_type():
    small_models.build("llama", intermediate_size=256).save_pretrained("model")
    small_models.save_tokenizer("model", "pieces")
    qdist.convert("model", "floats.gguf")
    sums = gguf_files.plausible_sums("floats.gguf")
    gguf_files.write_imatrix("i.gguf", sums)
    wanted = dict(zip(sums, [*LOW_BIT_SCHEMES, "mxfp4"], strict=True))
    qdist.convert("model", "low.gguf", "--imatrix", "i.gguf", *(f"--rule={n}={s}" for n, s in wanted.items()))
    assert gguf_files.types("low.gguf").items() >= wanted.items()
    qdist.convert("low.gguf", "decoded.gguf", "--scheme", "f32")
    low, decoded, original = (evaluate(f"{stem}.gguf", TEXTS[0])[1] for stem in ("low", "decoded", "floats"))
    # llama.cpp rounds the activations to 8 bits for blocks.
    assert relative_error(low, decoded) < 0.05 < relative_error(original, decoded) / 4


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
    # llama-quantize takes many seconds to index the larger codebooks.
    for scheme in [*BLOCK_SCHEMES, "q2_k", "q3_k", "iq4_nl", "iq4_xs", "iq3_s", "tq1_0"] + [
        "iq3_xxs",
        "iq2_xxs",
    ] * has_imatrix:
        llama_cpp.run("quantize", "--pure", *options, "floats.gguf", "theirs.gguf", scheme, 1)
        qdist.convert("floats.gguf", "ours.gguf", "--scheme", scheme, "--pure", "--force", *options)
        qdist.verify("theirs.gguf", "--against", "floats.gguf")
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
