"""--to megatron and --to nemo. The checkpoints that megatron-core saved say what each key must hold."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from support import hf_folders, llama_folders, qdist, safetensors_files
from support.folders import file_names, flip_bit, snapshot, write_files
from support.tensors import Tensor, gaussian

FIXTURE = Path(__file__).parents[1] / "data/training/megatron.tar.xz"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QKV = "decoder.layers.self_attention.linear_qkv.weight"


def stored(checkpoint):
    qdist.convert(checkpoint, "stored.safetensors", "--force")
    return safetensors_files.read("stored.safetensors")


def objects(checkpoint):
    return set(
        re.findall(
            rb"[a-z][\w.]+_extra_state/shard_[\d.]+_[\d.]+", Path(checkpoint, ".metadata").read_bytes()
        )
    )


def refuses(*options, saying, status=qdist.FAILED):
    qdist.refuses("convert", "hf", "out", "--to", "megatron", *options, saying=saying, status=status)


@pytest.mark.parametrize("name", ["llama-tied", "qwen2", "mixtral", "qwen2-moe", "qwen3-moe", "deepseek-v3"])
def test_it_has_all_that_megatron_core_saved(name):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(filter="data")
    qdist.convert(f"{name}/torch_dist", "hf", "--to", "hf", "--like", f"{name}/like")
    qdist.convert("hf", "out", "--to", "megatron")
    ours, theirs = stored("out"), stored(f"{name}/torch_dist")
    for key, tensor in theirs.items():
        is_padded = key.startswith(("embedding.", "output_layer."))
        assert ours[key] == (Tensor.of(tensor.array[:30]) if is_padded else tensor), key
    assert all("norm" in key for key in ours.keys() - theirs.keys())
    assert objects("out/release") > objects(f"{name}/torch_dist")
    backends = [
        json.loads(Path(path, "metadata.json").read_text()) for path in ("out/release", f"{name}/torch_dist")
    ]
    assert backends[0] == backends[1]
    qdist.convert(f"{name}/torch_dist", "direct", "--to", "megatron")
    assert stored("direct") == ours
    qdist.verify("direct", "--against", f"{name}/torch_dist")


@pytest.mark.parametrize("target", ["megatron", "nemo", "nemo-dir"])
def test_it_comes_back_without_like(target):
    weights = llama_folders.write("hf", side_files={"tokenizer.model": b"words"})
    qdist.convert("hf", "out", "--to", target)
    assert ("model." if "nemo" in target else "") + QKV in stored("out")
    qdist.verify("out", "--against", "hf")
    qdist.convert("out", "back", "--to", "hf")
    assert hf_folders.read("back") == weights
    assert Path("back/tokenizer.model").read_bytes() == b"words"
    config = json.loads(Path("back/config.json").read_text())
    assert config.items() >= llama_folders.config().items()


def test_the_layout_is_megatron_lms_and_force_replaces_it():
    llama_folders.write("hf", side_files={"tokenizer.model": b"words"})
    qdist.convert("hf", "out", "--to", "megatron", "--shard-size", "1MB")
    Path("hf/tokenizer.model").rename("hf/tokenizer.json")
    qdist.convert("hf", "out", "--to", "megatron", "--force")
    assert Path("out/latest_checkpointed_iteration.txt").read_text() == "release"
    assert {path.name for path in Path("out").iterdir()} == {
        *("config.json", "tokenizer.json", "latest_checkpointed_iteration.txt", "release")
    }
    assert set(file_names("out/release")) == {
        *(".metadata", "__0_0.distcp", "__0_1.distcp", "common.pt", "metadata.json", "run_config.yaml")
    }


@pytest.mark.parametrize(
    "options", [["megatron", "--parallel", "tp=2"], ["megatron"], ["nemo-dir", "--parallel", "tp=2"]]
)
def test_force_leaves_nothing_that_describes_the_old_model(options):
    llama_folders.write("old", llama_folders.config(rope_theta=5.0), side_files={"tokenizer.model": b"words"})
    qdist.convert("old", "out", "--to", "megatron")
    write_files("out", {"context/model.yaml": b"config: {}", "latest_train_state.pt": b"", "notes": b""})
    llama_folders.write("hf", side_files={"tokenizer.json": b"{}"})
    qdist.convert("hf", "out", "--force", "--to", *options)
    qdist.convert("hf", "fresh", "--to", *options)
    # NeMo's folder has no tracker, so the old iteration is just another folder there.
    found = {name for name in file_names("out") if "megatron" in options or not name.startswith("release/")}
    assert found == {*file_names("fresh"), "notes"}


@pytest.mark.parametrize(
    ("name", "setting"),
    [("llama-zero-centred", "layernorm_zero_centered_gamma"), ("llama-interleaved", "rotary_interleaved")],
)
def test_a_copy_keeps_the_settings_that_tell_how_tensors_lie(name, setting):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(filter="data")
    source, like = f"{name}/torch_dist", ("--like", f"{name}/like")
    qdist.convert(source, "hf", "--to", "hf", *like)
    for kind in ("safetensors", "dcp", "nemo"):
        qdist.convert(source, kind, "--to", kind)
        qdist.convert(kind, "out", "--to", "hf", "--force", *like)
        assert hf_folders.read("out") == hf_folders.read("hf")
    for origin, kind in [(source, "zarr"), (source, "pt"), ("safetensors", "npz")]:
        qdist.refuses("convert", origin, "lost", "--to", kind, saying=[setting, "--like"])


@pytest.mark.parametrize("kind", ["dcp", "zarr"])
def test_a_bare_checkpoint_takes_the_place_of_the_iteration(kind):
    weights = llama_folders.write("hf")
    qdist.convert("hf", "run", "--to", "megatron")
    write_files("run", {"notes.txt": b"of the run", "release/notes.txt": b"of the iteration"})
    qdist.convert("run", "bare", "--to", kind)
    assert not Path("bare/latest_checkpointed_iteration.txt").exists()
    for name in ("run_config.yaml", "notes.txt"):
        assert Path("bare", name).read_bytes() == Path("run/release", name).read_bytes()
    qdist.verify("bare", "--against", "run")
    qdist.convert("bare", "back", "--to", "hf")
    assert hf_folders.read("back") == weights


def test_nemos_weights_are_not_taken_without_the_settings_beside_them():
    llama_folders.write("hf")
    qdist.convert("hf", "run", "--to", "nemo-dir")
    qdist.refuses(
        "convert", "run/model_weights/", "out", "--to", "hf", "--like", "hf", saying="model_config.yaml"
    )


def test_rank_folders_become_a_distributed_checkpoint():
    llama_folders.write("hf")
    qdist.convert("hf", "ranks", "--to", "megatron", "--parallel", "tp=2")
    qdist.convert("ranks", "out", "--to", "megatron")
    qdist.verify("out", "--against", "ranks")


def test_large_layers_are_cut_and_ranks_agree():
    settings = llama_folders.config(width=512, ffn=8192, vocabulary=33)
    weights = llama_folders.write("hf", settings)
    qdist.convert("hf", "out", "--to", "megatron")
    qdist.convert("hf", "parallel", "--to", "megatron", ranks=3)
    for name in file_names("out"):
        assert Path("out", name).read_bytes() == Path("parallel", name).read_bytes()
    before = snapshot("out")
    qdist.convert("hf", "out", "--to", "megatron", "--resume")
    assert snapshot("out") == before
    qdist.convert("out", "back", "--to", "hf")
    assert hf_folders.read("back") == weights
    flip_bit("out/release/__0_0.distcp", 20_000_000, 6)
    qdist.refuses("verify", "out", "--against", "hf", saying="differ|does not match|CRC")


@pytest.mark.parametrize(("source", "scheme"), [("in.qd", "int8"), ("folder", "int4")])
def test_a_quantized_source_is_decoded(source, scheme):
    llama_folders.write("hf")
    qdist.convert("hf", source, "--scheme", scheme, *(["--to", "hf"] if source == "folder" else []))
    qdist.convert(source, "decoded", "--to", "hf", "--scheme", "bf16")
    qdist.convert(source, "out", "--to", "megatron")
    qdist.verify("out", "--against", source)
    qdist.convert("out", "back", "--to", "hf")
    assert hf_folders.read("back") == hf_folders.read("decoded")
    assert "quantization_config" not in Path("back/config.json").read_text()


def test_types_that_share_a_tensor_become_f32():
    weights = llama_folders.tensors(llama_folders.config())
    name = "model.layers.1.self_attn.k_proj.weight"
    weights[name] = gaussian(128, 256, dtype="F32", seed=1)
    llama_folders.write("hf", weights=weights)
    qdist.convert("hf", "out", "--to", "megatron")
    assert {key for key, tensor in stored("out").items() if tensor.dtype == "F32"} == {QKV}
    qdist.convert("out", "back", "--to", "hf")
    for key, tensor in hf_folders.read("back").items():
        assert tensor.cast("F32") == weights[key].cast("F32")


def test_a_cast_reaches_the_settings():
    llama_folders.write("hf")
    qdist.convert("hf", "out", "--to", "megatron", "--scheme", "f16")
    assert stored("out")[QKV].dtype == "F16"
    assert "fp16: true" in Path("out/release/run_config.yaml").read_text()


def test_a_tied_head_is_left_out_only_if_it_is_a_copy():
    settings = llama_folders.config(tie_word_embeddings=True)
    weights = llama_folders.tensors(settings)
    llama_folders.write("copied", settings, weights | {HEAD: weights[EMBEDDING]})
    qdist.convert("copied", "tied", "--to", "megatron")
    assert "output_layer.weight" not in stored("tied")
    qdist.verify("tied", "--against", "copied")
    head = weights[EMBEDDING].array.copy()
    head[-1] = np.negative(head[-1])
    llama_folders.write("hf", settings, weights | {HEAD: Tensor.of(head)})
    refuses(saying=[HEAD, "tie_word_embeddings"])


def test_refusals():
    weights = llama_folders.write("hf")
    refuses("--exclude", "*.1.mlp.*", saying="Megatron needs it", status=qdist.WRONG_USAGE)
    refuses("--rule", "*.layers.1.*=f32", saying="same --rule", status=qdist.WRONG_USAGE)
    refuses("--scheme", "int8", saying="cannot hold", status=qdist.WRONG_USAGE)
    llama_folders.write("more", weights=weights | {"value_head.weight": gaussian(1, 256)})
    qdist.refuses("convert", "more", "out", "--to", "megatron", saying=["value_head.weight", "--exclude"])
    qdist.convert("more", "excluded", "--to", "megatron", "--exclude", "value_head.*")
    Path("hf/config.json").write_text(json.dumps(llama_folders.config(model_type="olmo2")))
    refuses(saying=["olmo2", "llama, ", "qwen3_moe"])


def test_nemo_keeps_the_names_of_any_other_model():
    weights = llama_folders.write("hf", llama_folders.config(model_type="olmo2"))
    qdist.convert("hf", "out.nemo")
    assert stored("out.nemo") == weights
