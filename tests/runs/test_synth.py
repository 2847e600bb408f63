"""The made-up checkpoint."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import catalog, hf_folders, qdist
from support.folders import snapshot


def test_it_is_a_folder_of_gaussian_weights_in_the_shapes_of_its_config():
    qdist.synth("model", "--params", "5M")
    tensors, config = hf_folders.read("model"), json.loads(Path("model/config.json").read_text())
    assert {tensor.dtype for tensor in tensors.values()} == {"BF16"}
    assert tensors["model.embed_tokens.weight"].shape == [config["vocab_size"], config["hidden_size"]]
    last = tensors[f"model.layers.{config['num_hidden_layers'] - 1}.mlp.down_proj.weight"]
    assert last.shape == [config["hidden_size"], config["intermediate_size"]]

    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
    assert len({tensor.data[:64] for tensor in matrices}) == len(matrices)
    values = np.concatenate([tensor.array.astype(np.float64).ravel() for tensor in matrices])
    standard = values / values.std()
    assert standard.mean() == pytest.approx(0, abs=0.01)
    assert (standard**4).mean() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(("text", "count"), [("100K", 1e5), ("30M", 3e7), ("1.1B", 1.1e9), ("405B", 4.05e11)])
def test_it_has_about_the_parameters_asked_for(text, count):
    assert qdist.synth("model", "--params", text, "--dry-run")["parameters"] == pytest.approx(count, rel=0.1)
    assert snapshot(".") == {}


def test_the_seed_alone_decides_the_weights():
    qdist.synth("first", "--params", "10M", "--seed", "7")
    qdist.synth(
        "again", "--params", "10M", "--seed", "7", "--memory", "1M", ranks=3, env={"QDIST_ISA": "scalar"}
    )
    qdist.synth("other", "--params", "10M", "--seed", "8")
    assert snapshot("first") == snapshot("again") != snapshot("other")


@pytest.mark.parametrize("form", [catalog.SAFETENSORS, catalog.QD], ids=str)
def test_every_format_gets_the_same_weights(form):
    qdist.synth("folder", "--params", "200K", "--shard-size", "100KB")
    qdist.synth(form.path("model"), "--params", "200K")
    assert len(hf_folders.read_shards("folder")) > 1
    assert form.read(form.path("model")) == hf_folders.read("folder")
