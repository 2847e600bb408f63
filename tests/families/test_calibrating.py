"""`calibrate`, `convert --calibrate` and `evaluate` against transformers and llama.cpp."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from support import calibrating, families, faults, llama_cpp, qdist, tiny_models
from support.calibrating import CUT

ON_TEXT = "--text", "text", *CUT, "--tokens", calibrating.LENGTH
V4 = {
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
    "head_dim": 128,
}


def save_without_tokenizer(name):
    """No BOS is then put among the ids."""
    tiny_models.save(tiny_models.build(name), "model")


def load(name, folder):
    return tiny_models.auto_class(name).from_pretrained(folder, dtype=torch.float32)


@llama_cpp.needed
@pytest.mark.parametrize("name", ["phi3", "deepseek_v3", "gemma4_moe"])
def test_the_imatrix_is_llama_cpps(name):
    families.save(name)
    Path("text").write_text(families.TEXT)
    qdist.convert("model", "floats.gguf")
    cut = "-c", calibrating.LENGTH, "-b", calibrating.LENGTH, "--chunks", 1, "--no-ppl", "--no-escape"
    llama_cpp.run(
        "imatrix", "-m", "floats.gguf", "-f", "text", "-o", "theirs.gguf", "-t", 1, *cut, *families.EXACTLY
    )
    qdist.succeeds("calibrate", "floats.gguf", *ON_TEXT, "-o", "ours.gguf")
    ours, theirs = map(calibrating.tensors_of, ["ours.gguf", "theirs.gguf"])
    assert {key for key in ours if "attn_kv_b" not in key} == set(theirs)
    for key, values in theirs.items():
        assert ours[key].size == values.size and ours[key].shape[-1] == values.shape[-1], key
        # They have nothing for an expert that no token chose.
        assert np.abs(ours[key] - values).ravel()[values.ravel() > 0].max() < 1e-2 * values.max(), key
    qdist.succeeds("calibrate", "model", *ON_TEXT, "-o", "more.gguf", "--hessians", "--sensitivities")
    llama_cpp.run("quantize", "--imatrix", "more.gguf", "floats.gguf", "out.gguf", "q4_0", 1)


@pytest.mark.parametrize(
    ("name", "settings", "matrices"),
    [("deepseek_v3", {}, "attn_[kv]_b"), ("deepseek_v4", V4, "attn_output_a")],
)
def test_the_matrices_of_heads_are_compensated_too(name, settings, matrices):
    families.save(name, **settings)
    calibrating.write_text()
    faults.run(faults.Fault("fsync", "journal", first=3, signal=signal.SIGUSR1), *calibrating.command())
    assert calibrating.calibrate()["resumed_layers"] == 1
    tensors = calibrating.tensors_of("i.gguf")
    entries = [key.removesuffix(".in_sum2") for key in tensors if key.endswith(".in_sum2")]
    assert [key for key in entries if f"{key}.hessian" not in tensors and "gate_inp" not in key] == []
    rule = "--rule", f"blk.*.{matrices}.weight=q4_0"
    qdist.convert("model", "plain.gguf", *rule)
    qdist.convert("model", "guided.gguf", *rule, "--imatrix", "i.gguf")
    plain, guided = (
        each["kl_divergence"] for each in calibrating.evaluate("plain.gguf", "guided.gguf")["candidates"]
    )
    assert guided < 0.7 * plain


@torch.no_grad()
def test_experts_shares_are_those_of_transformers():
    save_without_tokenizer("mixtral")
    ids = torch.tensor(calibrating.write_text()).long()
    routed = load("mixtral", "model")(ids, output_router_logits=True).router_logits
    expected = [
        torch.bincount(logits.topk(2).indices.ravel(), minlength=8) / ids.numel() for logits in routed
    ]
    assert np.allclose([layer["shares"] for layer in calibrating.calibrate()["experts"]], expected, atol=1e-5)


@torch.no_grad()
def test_figures_are_those_of_transformers():
    save_without_tokenizer("llama")
    ids = torch.tensor(calibrating.write_text(n_sequences=8)).long()
    scheme = "--scheme", "int4:group=32"
    qdist.convert("model", "compensated", "--to", "hf", *scheme, "--calibrate", "text.npy", *CUT)
    qdist.convert("model", "plain.qd", *scheme)
    qdist.restore("plain.qd", "plain")
    report = calibrating.evaluate("compensated", "plain.qd", ranks=2)

    half = calibrating.LENGTH // 2
    reference, *others = (
        load("llama", folder)(ids).logits[:, half:-1].double().log_softmax(-1)
        for folder in ("model", "compensated", "plain")
    )
    for ours, logs in zip(report["candidates"], others, strict=True):
        expected = {
            "kl_divergence": (reference.exp() * (reference - logs)).sum(-1).mean(),
            "top_token_agreement": (reference.argmax(-1) == logs.argmax(-1)).double().mean(),
            "perplexity": (-logs.gather(-1, ids[:, half + 1 :, None])).mean().exp(),
        }
        assert {key: ours[key] for key in expected} == pytest.approx(
            {key: value.item() for key, value in expected.items()}, rel=1e-3
        )
    assert report["candidates"][0]["kl_divergence"] < 0.7 * report["candidates"][1]["kl_divergence"]


def test_a_recurrent_model_is_refused_before_any_work():
    families.save("mamba")
    calibrating.write_text()
    qdist.refuses(
        "convert", "model", "out.gguf", "--calibrate", "text.npy", "--bits", 5, saying="llama-imatrix"
    )
