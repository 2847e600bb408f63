"""Folders as Meta and Mistral release them, and their forward pass, whose rope turns adjacent rows."""

import json
from pathlib import Path

import numpy as np

from support import torch_files
from support.tensors import Tensor


def _heads(params):
    n_heads = params["n_heads"]
    return n_heads, params.get("n_kv_heads", n_heads), params.get("head_dim", params["dim"] // n_heads)


def weights(params, ffn=48, vocabulary=40):
    width, (n_heads, n_key_heads, head) = params["dim"], _heads(params)
    layer = {"attention_norm": [width], "ffn_norm": [width], "attention.wo": [width, n_heads * head]}
    layer |= {"attention.wq": [n_heads * head, width]}
    layer |= {f"attention.w{kind}": [n_key_heads * head, width] for kind in "kv"}
    n_experts = params.get("moe", {}).get("num_experts", 0)
    for block in [f"feed_forward.experts.{i}" for i in range(n_experts)] or ["feed_forward"]:
        layer |= {f"{block}.w1": [ffn, width], f"{block}.w3": [ffn, width], f"{block}.w2": [width, ffn]}
    if n_experts:
        layer["feed_forward.gate"] = [n_experts, width]
    shapes = {"tok_embeddings": [vocabulary, width], "norm": [width], "output": [vocabulary, width]}
    shapes |= {
        f"layers.{i}.{name}": shape for i in range(params["n_layers"]) for name, shape in layer.items()
    }
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": np.float32(
            random.normal(0, 1.5 * shape[1] ** -0.5, shape) if shape[1:] else random.normal(1, 0.2, shape)
        )
        for name, shape in shapes.items()
    }


def _share(params, name, array, rank, n_ranks, embedding_axis):
    module = name.split(".")[-2]
    if array.ndim == 1 or module == "gate":
        return array
    n_parts = min(n_ranks, _heads(params)[1]) if module in ("wk", "wv") else n_ranks
    axis = {"wo": 1, "w2": 1, "tok_embeddings": embedding_axis}.get(module, 0)
    return np.ascontiguousarray(np.split(array, n_parts, axis)[rank * n_parts // n_ranks])


def write(folder, params, n_ranks=1, embedding_axis=0, **sizes):
    whole = weights(params, **sizes)
    Path(folder).mkdir()
    Path(folder, "params.json").write_text(json.dumps(params))
    for rank in range(n_ranks):
        shares = {
            name: _share(params, name, array, rank, n_ranks, embedding_axis) for name, array in whole.items()
        }
        shares["rope.freqs"] = np.ones(2, np.float32)
        tensors = {name: Tensor.of(array) for name, array in shares.items()}
        torch_files.write(f"{folder}/consolidated.{rank:02}.pth", tensors)
    return whole


def _softmax(scores):
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _turns(params, n_tokens, factor):
    head = _heads(params)[2]
    speeds = params.get("rope_theta", 1e4) ** (-np.arange(0, head, 2) / head)
    kept = np.clip((8192 * speeds / (2 * np.pi) - 1) / 3, 0, 1)
    return np.exp(1j * np.outer(np.arange(n_tokens), speeds * (kept + (1 - kept) / factor)))[:, None]


def logits(params, whole, ids, rope_factor=1):
    n_heads, n_key_heads, head = _heads(params)
    turns, ages = _turns(params, len(ids), rope_factor), np.subtract.outer(*[np.arange(len(ids))] * 2)
    mask = np.where((ages >= 0) & (ages < params.get("sliding_window", len(ids))), 0, -np.inf)

    def apply(name, x):
        return x @ whole[f"{name}.weight"].T

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + params["norm_eps"]) * whole[f"{name}.weight"]

    def attend(name, x):
        q, k, v = (apply(f"{name}.w{kind}", x).reshape(len(x), -1, head) for kind in "qkv")
        q, k = ((part.view(complex) * turns).view(float) for part in (q, k))
        k, v = (part.repeat(n_heads // n_key_heads, 1) for part in (k, v))
        shares = _softmax(np.einsum("ihd,jhd->hij", q, k) / head**0.5 + mask)
        return apply(f"{name}.wo", np.einsum("hij,jhd->ihd", shares, v).reshape(len(x), -1))

    def feed(name, x):
        gate = apply(f"{name}.w1", x)
        return apply(f"{name}.w2", gate / (1 + np.exp(-gate)) * apply(f"{name}.w3", x))

    def route(name, x):
        scores = apply(f"{name}.gate", x)
        least = np.sort(scores)[:, [-params["moe"]["num_experts_per_tok"]]]
        shares = _softmax(np.where(scores >= least, scores, -np.inf))
        return sum(shares[:, [i]] * feed(f"{name}.experts.{i}", x) for i in range(scores.shape[1]))

    x = whole["tok_embeddings.weight"][ids].astype(float)
    for layer in (f"layers.{i}" for i in range(params["n_layers"])):
        x = x + attend(f"{layer}.attention", norm(f"{layer}.attention_norm", x))
        x = x + (route if "moe" in params else feed)(f"{layer}.feed_forward", norm(f"{layer}.ffn_norm", x))
    return apply("output", norm("norm", x))
