"""A Hugging Face folder is read as its loaders read it, and is written only if they would get the model."""

import json
from pathlib import Path

import pytest

from support import hf_folders, llama_folders, qdist, safetensors_files, torch_files
from support.folders import file_names, write_files
from support.hf_folders import SINGLE_SHARD
from support.tensors import gaussian
from support.torch_files import Code, call, code, storage, view

TENSORS = {f"model.layers.{i}.mlp.up_proj.weight": gaussian(64, 128, seed=i, dtype="F32") for i in range(2)}
LORA = {f"base_model.model.up_proj.lora_{side}.weight": gaussian(4, 4) for side in "AB"}
CONFIG = {"config.json": b'{"model_type": "llama"}'}


def write_weights(path, tensors):
    """A file of either kind, or an index and its one shard."""
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".json":
        stem, suffix = path.name.split(".")[:2]
        shard = f"{stem}-00001-of-00001.{suffix}"
        path.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
        path = path.with_name(shard)
    (torch_files if path.suffix == ".bin" else safetensors_files).write(path, tensors)


def tensor_names(path):
    return list(qdist.column(qdist.inspect(path), "name"))


@pytest.mark.parametrize(
    "order",
    [
        [SINGLE_SHARD, hf_folders.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"],
        [
            f"diffusion_pytorch_model.{end}"
            for end in ("safetensors.index.json", "safetensors", "fp16.safetensors")
        ],
    ],
    ids=["transformers", "diffusers"],
)
def test_the_loaders_order_of_precedence(order):
    for name in reversed(order):
        write_weights(f"in/{name}", {name: gaussian(3)})
        assert tensor_names("in") == [name]


def test_a_config_that_names_the_weights_wins_and_stays_true():
    write_weights(f"in/{SINGLE_SHARD}", {"older": gaussian(3)})
    write_weights("in/best.safetensors", TENSORS)
    Path("in/config.json").write_text('{"a": 1, "transformers_weights": "best.safetensors"}')
    qdist.convert("in", "same", "--to", "hf")
    assert file_names("same") == {"best.safetensors", "config.json"}
    qdist.convert("in", "out", "--to", "hf", "--shard-size", "1")
    assert hf_folders.read("out") == TENSORS
    assert json.loads(Path("out/config.json").read_text()) == {"a": 1}
    Path("in/config.json").write_text('{"transformers_weights": "../same/best.safetensors"}')
    qdist.refuses("inspect", "in", saying="inside the folder")


@pytest.mark.parametrize(
    ("binary", "safe"),
    [
        ("adapter_model.bin", "adapter_model.safetensors"),
        ("diffusion_pytorch_model.fp16.bin", "diffusion_pytorch_model.fp16.safetensors"),
        ("pytorch_model.fp16.bin", "model.fp16.safetensors"),
        ("open_clip_pytorch_model.bin", "open_clip_model.safetensors"),
    ],
)
def test_weights_keep_the_name_that_their_library_looks_for(binary, safe):
    write_weights(f"in/{binary}", TENSORS)
    qdist.convert("in", "out", "--to", "hf")
    assert file_names("out") == {safe}
    qdist.convert("out", "model.qd")
    qdist.restore("model.qd", "back", "--to", "hf-bin")
    assert file_names("back") == {binary}


def test_the_shards_of_a_variant_get_its_index():
    write_weights("in/model.fp16.safetensors", TENSORS)
    qdist.convert("in", "out", "--to", "hf", "--shard-size", "1")
    shards = {f"model.fp16-0000{i}-of-00002.safetensors" for i in (1, 2)}
    assert file_names("out") == {*shards, "model.safetensors.index.fp16.json"}
    qdist.convert("out", "back", "--to", "hf", "--shard-size", "1GB")
    assert file_names("back") == {"model.fp16.safetensors"}


def test_an_adapter_is_known_by_its_tensors_and_stays_one_file():
    torch_files.write("in.pt", LORA)
    qdist.convert("in.pt", "out", "--to", "hf")
    assert file_names("out") == {"adapter_model.safetensors"}
    qdist.refuses("convert", "out", "x", "--to", "hf", "--shard-size", "1", saying="PEFT", status=2)


def test_an_adapter_in_both_forms_is_one_adapter():
    write_weights("in/adapter_model.safetensors", LORA)
    write_files("in", {"adapter_model.bin": b"older", "adapter_config.json": b"{}"})
    qdist.convert("in", "out.pt")
    qdist.convert("in", "out", "--to", "hf-bin")
    assert torch_files.read("out/adapter_model.bin") == LORA


@pytest.mark.parametrize("source", ["in", "model.qd"])
def test_an_adapter_that_cannot_be_merged_is_carried_or_refused(source):
    adapter = {"adapter_config.json": b"{}", "adapter_model.bin": b"lora"}
    hf_folders.write("in", TENSORS, side_files=CONFIG | adapter)
    qdist.convert("in", "model.qd", "--scheme", "int8")
    qdist.convert(source, "out", "--to", "hf", "--scheme", "bf16")
    assert file_names("out") == file_names("in")
    for options in (["--to", "safetensors"], ["--to", "dcp"], ["--to", "hf", "--scheme", "int8"]):
        qdist.refuses("convert", source, "x", *options, saying=["adapter_config.json", "no peft_type"])
    write_files("out", {"adapter_model.safetensors": b"older"})
    qdist.refuses("convert", "in", "out", "--to", "hf", "--force", saying="adapter_model.safetensors")


def test_a_gguf_file_does_not_drop_the_adapter():
    llama_folders.write("in")
    write_files("in", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"})
    qdist.refuses("convert", "in", "out.gguf", saying=["adapter_config.json", "no peft_type"])
    Path("in/adapter_config.json").unlink()
    qdist.convert("in", "out.gguf")


def arguments(**values):
    return Code(call("argparse", "Namespace") + code(values) + b"b")


def write_state(path, name="up_proj.weight", n_values=8, **objects):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    root = {"module": {name: view(storage("0", n_values), (n_values,))}, **objects}
    torch_files.write_zip(path, root, {"0": bytes(4 * n_values)})


def assert_only_archived(source, saying):
    qdist.convert(source, "model.qd")
    qdist.restore("model.qd", "back")
    for path, form in [(source, "hf"), ("model.qd", "hf-bin")]:
        qdist.refuses("convert", path, "out", "--to", form, "--rename", r"^.*module\.=", saying=saying)


@pytest.mark.parametrize(
    ("state", "saying"),
    [
        ({"n_values": 0}, ["up_proj.weight", "zero_to_fp32"]),
        ({"optimizer_state_dict": {"partition_count": 2}}, "zero_to_fp32"),
        ({"mp_world_size": 2}, "mp_world_size"),
        ({"args": arguments(tensor_model_parallel_size=2)}, ["tensor_model_parallel_size", "--merge-ranks"]),
        ({"args": arguments(pipeline_model_parallel_size=4)}, "pipeline_model_parallel_size"),
        ({"name": "layer._flat_param"}, "FSDP"),
    ],
)
def test_one_ranks_file_makes_no_folder(state, saying):
    write_state("in.pt", **state)
    assert_only_archived("in.pt", saying)


def test_unmerged_rank_folders_make_no_folder():
    for rank in range(2):
        write_state(f"in/mp_rank_0{rank}/model_weights.ckpt", name=f"layer{rank}.weight")
    assert_only_archived("in", "--merge-ranks")
    qdist.refuses("convert", "in/mp_rank_00/model_weights.ckpt", "out", "--to", "hf", saying="mp_rank_01")


def test_a_lone_rank_folder_is_judged_by_its_config():
    write_state("in/mp_rank_00/model_weights.ckpt")
    write_files("in", {"model_config.yaml": b"tensor_model_parallel_size: 2\n"})
    assert_only_archived("in", "tensor_model_parallel_size")


def test_the_file_of_a_job_that_split_nothing_makes_a_folder():
    path = "mp_rank_00_model_states.pt"
    write_state(path, mp_world_size=1, dp_world_size=8, args=arguments(tensor_model_parallel_size=1))
    qdist.convert(path, "out", "--to", "hf", "--rename", r"^module\.=")
    assert tensor_names("out") == ["up_proj.weight"]
