"""Checkpoints that megatron-core saved: transformers must get its logits from qdist's folder."""

import tarfile

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

from support import hf_folders, qdist, safetensors_files
from support.tensors import Tensor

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


def assert_logits(source, original):
    qdist.convert(source, "out", "--to", "hf", "--like", original / "like")
    # The grouped products of experts need wider ones than these.
    options = {"output_loading_info": True, "experts_implementation": "eager"}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained("out", **options)
    assert not any(loading.values())
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0].numpy()
    np.testing.assert_allclose(logits, np.load(original / "logits.npy"), rtol=0, atol=1e-5)


def save_edited(original, edit, **settings):
    """Writes the folder `edited`, in which `edit(name, array, args)` has made each tensor."""
    common = torch.load(original / "torch_dist/common.pt", weights_only=False)
    vars(common["args"]).update(settings)
    qdist.convert(original / "torch_dist", "whole.safetensors")
    tensors = safetensors_files.read("whole.safetensors").items()
    edited = {name: Tensor.of(edit(name, tensor.array, common["args"])) for name, tensor in tensors}
    safetensors_files.write("whole.safetensors", edited)
    qdist.convert("whole.safetensors", "edited", "--to", "dcp")
    torch.save(common, "edited/common.pt")


@pytest.mark.parametrize("name", MODELS)
def test_logits(saved, name):
    assert_logits(saved / name / "torch_dist", saved / name)


def test_interleaved_rope_reorders_the_norms_of_heads_too(saved):
    def pair(name, array, args):
        order = np.arange(args.kv_channels).reshape(2, -1).T.ravel()
        if name.endswith(("q_layernorm.weight", "k_layernorm.weight")):
            return array[:, order]
        if not name.endswith("linear_qkv.weight"):
            return array
        heads = array.reshape(
            len(array), args.num_query_groups, -1, args.kv_channels, args.hidden_size
        ).copy()
        heads[:, :, :-1] = heads[:, :, :-1][:, :, :, order]
        return heads.reshape(array.shape)

    save_edited(saved / "qwen3", pair, rotary_interleaved=True)
    assert_logits("edited", saved / "qwen3")


def interleave_gates(name, array, _args):
    if not name.endswith("experts.linear_fc1.weight"):
        return array
    return array.reshape(*array.shape[:-2], 2, -1, 2, array.shape[-1]).swapaxes(-3, -4).reshape(array.shape)


INTERLEAVED = {"moe_grouped_gemm": True, "moe_mlp_glu_interleave_size": 2}


def test_interleaved_gates(saved):
    shared = {"use_grouped_gemm_for_shared_expert": True, "moe_shared_expert_glu_interleave_size": 2}
    ranks = {"tensor_model_parallel_size": 1, "expert_tensor_parallel_size": 1}
    save_edited(saved / "qwen2-moe", interleave_gates, **INTERLEAVED, **shared, **ranks)
    assert_logits("edited", saved / "qwen2-moe")


def test_interleaved_gates_of_tensor_ranks_are_refused(saved):
    save_edited(saved / "qwen3-moe", interleave_gates, **INTERLEAVED, expert_tensor_parallel_size=2)
    qdist.refuses("convert", "edited", "out", "--to", "hf", saying="moe_mlp_glu_interleave_size")


def test_zero_centred_norms_keep_their_precision(saved):
    def narrow(_name, array, _args):
        return array.astype(ml_dtypes.bfloat16)

    save_edited(saved / "llama-zero-centred", narrow)
    qdist.convert("edited", "out", "--to", "hf")
    learned = safetensors_files.read("whole.safetensors")["decoder.final_layernorm.weight"]
    assert hf_folders.read("out")["model.norm.weight"] == Tensor.of(learned.cast("F32").array + 1)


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
