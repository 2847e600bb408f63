"""Checkpoints that megatron-core saved: transformers must get its logits from qdist's folder."""

import tarfile

import numpy as np
import pytest
import torch
import transformers

from support import hf_folders, qdist

TOKENS = [1, 7, 29, 3, 18, 0, 11, 25]
MODELS = ["llama", "llama-tied", "llama-zero-centred", "llama-interleaved", "qwen2", "qwen3"]
MODELS += ["mixtral", "qwen2-moe", "qwen3-moe", "deepseek-v3"]
RANK_FOLDERS = ["llama/tp2", "llama/pp2", "qwen2/tp2", "qwen2-moe/tp2", "qwen2-moe/ep2"]
RANK_FOLDERS += ["deepseek-v3/tp2", "deepseek-v3/ep2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    with tarfile.open(qdist.REPOSITORY / "tests/data/training/megatron.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_logits(saved, name):
    qdist.convert(saved / name / "torch_dist", "out", "--to", "hf", "--like", saved / name / "like")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True, experts_implementation="eager"
    )
    assert not any(loading.values())
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0].numpy()
    np.testing.assert_allclose(logits, np.load(saved / name / "logits.npy"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", RANK_FOLDERS)
def test_rank_folders_give_the_same_tensors(saved, name):
    source = saved / name
    like = ["--like", source.parent / "like"]
    qdist.convert(source.parent / "torch_dist", "expected", "--to", "hf", *like)
    qdist.convert(source, "out", "--to", "hf", *like)
    assert hf_folders.read("out") == hf_folders.read("expected")


def test_an_iteration_and_an_archive_of_rank_folders(saved):
    source, like = saved / "deepseek-v3/ep2", ["--like", saved / "deepseek-v3/like"]
    qdist.convert(source / "iter_0000010", "expected", "--to", "hf", *like)
    qdist.convert(source, "ranks.qd")
    qdist.convert("ranks.qd", "out", "--to", "hf", *like, ranks=2)
    assert hf_folders.read("out") == hf_folders.read("expected")
    qdist.verify("out", "--against", source, *like)
