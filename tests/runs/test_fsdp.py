"""verl's rank files, as real FSDP ranks saved them (scripts/oracles/fsdp.py), and Meta's."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from support import hf_folders, llama_folders, meta_files, qdist, safetensors_files
from support.tensors import Tensor

FIXTURES = qdist.REPOSITORY / "tests/data/training/fsdp"
TRAINED = safetensors_files.read(FIXTURES / "expected.safetensors")
del TRAINED["logits"]
PARAMS = {"dim": 64, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5, "multiple_of": 16}
MISTRAL = {"multiple_of": None, "hidden_dim": 48}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 1024}
TO_HF = ["convert", "in", "out", "--to", "hf"]


def rank_file(rank, folder="in"):
    return Path(folder, f"model_world_size_4_rank_{rank}.pt")


def copy_verl(kind="dtensor"):
    shutil.copytree(FIXTURES / kind, "in")
    shutil.copytree(FIXTURES / "huggingface", "in/huggingface")
    Path("in/optim_world_size_4_rank_0.pt").write_bytes(b"never opened")


@pytest.mark.parametrize(("kind", "ranks"), [("dtensor", None), ("hybrid", 2), ("sharded_tensor", 3)])
def test_verls_shards_are_joined(kind, ranks):
    copy_verl(kind)
    qdist.succeeds(*TO_HF, ranks=ranks)
    assert {path.name for path in Path("out").iterdir()} == {"config.json", "model.safetensors"}
    found = hf_folders.read("out")
    assert found.keys() == TRAINED.keys()
    # The hybrid mesh was trained apart, and sums its gradients in another order.
    for name, tensor in TRAINED.items():
        assert found[name].array == pytest.approx(tensor.array, rel=0, abs=1e-4 if kind == "hybrid" else 0)
    qdist.verify("out", "--against", "in")


def test_verls_files_need_a_config():
    shutil.copytree(FIXTURES / "dtensor", "in")
    qdist.refuses(*TO_HF, saying="--like")
    qdist.succeeds(*TO_HF, "--like", FIXTURES / "huggingface")
    assert hf_folders.read("out") == TRAINED


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: rank_file(3).unlink(), ["rank_3", "missing"]),
        (lambda: rank_file(1).write_bytes(rank_file(1).read_bytes()[:-100]), ["rank_1"]),
        (lambda: shutil.copy(rank_file(0), rank_file(1)), ["tensor"]),
        (lambda: shutil.copy(rank_file(2, FIXTURES / "hybrid"), rank_file(2)), ["rank_2", "one save"]),
        (lambda: shutil.copy(rank_file(0), "in/model_world_size_2_rank_0.pt"), ["2", "4 ranks"]),
    ],
    ids=["missing", "truncated", "repeated", "another mesh", "another world"],
)
def test_verls_files_must_be_those_of_one_save(damage, words):
    copy_verl()
    damage()
    qdist.refuses(*TO_HF, saying=words)


def test_one_of_verls_files_is_no_model():
    copy_verl()
    qdist.refuses("convert", rank_file(0), "out.safetensors", saying="folder of all ranks")


def test_a_distributed_checkpoint_gives_its_model():
    state = {f"app.model.{name}": tensor for name, tensor in TRAINED.items()}
    state |= {f"app.optim.state.{name}.exp_avg": tensor for name, tensor in TRAINED.items()}
    safetensors_files.write("state.safetensors", state)
    qdist.convert("state.safetensors", "in", "--to", "dcp")
    qdist.refuses(*TO_HF, saying="--like")
    qdist.succeeds(*TO_HF, "--like", FIXTURES / "huggingface", ranks=2)
    assert hf_folders.read("out") == TRAINED


@pytest.mark.parametrize(("n_ranks", "embedding_axis"), [(2, 1), (4, 0)])
def test_metas_ranks_are_joined_under_metas_names(n_ranks, embedding_axis):
    whole = meta_files.write("in", PARAMS, n_ranks, embedding_axis)
    qdist.convert("in", "out.safetensors", "--exclude", "rope.freqs", ranks=2)
    assert safetensors_files.read("out.safetensors") == {name: Tensor.of(a) for name, a in whole.items()}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("consolidated.01.pth", ["consolidated.01.pth", "missing"]),
        ("consolidated.03.pth", ["3 consolidated files", "all ranks"]),
        ("params.json", ["params.json"]),
    ],
)
def test_metas_folder_must_be_whole(name, words):
    meta_files.write("in", PARAMS, 4)
    Path("in", name).unlink()
    qdist.refuses(*TO_HF, saying=words)


def test_metas_ranks_must_be_of_one_model():
    meta_files.write("in", PARAMS, 2)
    other = Path("in/consolidated.01.pth")
    with zipfile.ZipFile(other) as saved:
        members = {name: saved.read(name) for name in saved.namelist()}
    with zipfile.ZipFile(other, "w") as tuned:
        for name, content in members.items():
            tuned.writestr(name, bytes([content[0] ^ 1]) + content[1:] if "/data/" in name else content)
    qdist.refuses("convert", "in", "out.safetensors", saying=["ranks 0 and 1", "differ", "one model"])


def test_an_unknown_key_in_params_is_refused():
    meta_files.write("in", PARAMS | {"use_qk_norm": True})
    qdist.refuses(*TO_HF, saying=["params.json", "use_qk_norm", "--like"])


def write_like(**settings):
    Path("like").mkdir()
    config = llama_folders.config(1, 64, 48, 40, rms_norm_eps=1e-5) | settings
    Path("like/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("params", "settings", "word"),
    [
        ({"rope_theta": 5e5}, {}, "rope_theta"),
        ({"use_scaled_rope": True}, {}, "llama3"),
        ({"use_scaled_rope": True, "rope_scale_factor": 32}, {"rope_scaling": LLAMA3_ROPE}, "factor"),
        (
            MISTRAL | {"sliding_window": 16},
            {"model_type": "mistral", "sliding_window": None},
            "sliding_window",
        ),
        ({}, {"rms_norm_eps": 1e-6}, "norm_eps"),
        ({}, {"num_attention_heads": 2, "num_key_value_heads": 1}, "n_heads"),
    ],
)
def test_like_must_agree_with_params(params, settings, word):
    meta_files.write("in", PARAMS | params)
    write_like(**settings)
    qdist.refuses(*TO_HF, "--like", "like", saying=["params.json", word])
