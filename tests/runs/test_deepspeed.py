"""DeepSpeed's checkpoints as sources. The small ones are DeepSpeed 0.20.4's own, from 3 ranks."""

import json
import resource
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import (
    hf_folders,
    llama_folders,
    qdist,
    safetensors_files,
    tokenizer_files,
    torch_files,
    zero_files,
)
from support.folders import file_names, flip_bit, snapshot, write_files
from support.tensors import Tensor, gaussian
from support.zero_files import optimizer_name, state_name

BUFFERS = {"last_step", "mean_loss"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    zero_files.unpack(folder)
    return folder


def copy(saved, run):
    shutil.copytree(saved / run, "in")
    return Path("in/step2" if run.startswith("universal") else "in/global_step2")


def converted(source, *options, **settings):
    qdist.convert(source, "out.safetensors", "--force", *options, **settings)
    return safetensors_files.read("out.safetensors")


def refuses(saying, *options):
    return qdist.refuses("convert", "in", "out.safetensors", *options, saying=saying)


def storages(path):
    """The offset and size of each."""
    content = Path(path).read_bytes()
    with zipfile.ZipFile(path) as file:
        members = [member for member in file.infolist() if "/data/" in member.filename]
    return [
        (m.header_offset + 30 + sum(struct.unpack_from("<HH", content, m.header_offset + 26)), m.file_size)
        for m in members
    ]


def groups_of(weights):
    return [{name: t for name, t in weights.items() if len(t.shape) == n_dims} for n_dims in (2, 1)]


def llama(**sizes):
    settings = llama_folders.config(**{"n_layers": 1, "width": 32, "ffn": 64} | sizes)
    return settings, llama_folders.tensors(settings, "F32")


@pytest.mark.parametrize(
    "source", ["stage1", "stage2", "stage3", "bf16", "universal-stage2", "universal-stage3"]
)
def test_the_weights_are_those_that_the_engine_held(saved, source):
    assert converted(saved / source) == safetensors_files.read(saved / f"{source.split('-')[-1]}.safetensors")


@pytest.mark.parametrize("source", ["stage1", "stage2", "robin", "stage3"])
def test_the_weights_are_those_of_zero_to_fp32(saved, source):
    theirs = safetensors_files.read(saved / f"{source}-merged.safetensors")
    ours = converted(saved / source / "global_step2", ranks=3 if source == "stage3" else None)
    assert len(theirs) >= 12
    assert {name: ours[name].cast(tensor.dtype) for name, tensor in theirs.items()} == theirs


def test_a_universal_checkpoint_that_round_robin_mixed_up_is_refused(saved):
    copy(saved, "universal-robin")
    refuses(["q_proj", "round_robin_gradients"])


def test_which_step_is_read(saved):
    copy(saved, "stage3")
    second, first = converted("in"), converted("in/global_step1/")
    assert first != second
    Path("in/latest").write_text("global_step1\n")
    assert converted("in") == first
    Path("in/latest").write_text("global_step7")
    refuses(["latest", "global_step7"])
    Path("in/latest_universal").write_text("step2")
    shutil.copytree(saved / "universal-stage3/step2", "in/step2")
    assert converted("in") == second
    Path("in/latest").unlink()
    Path("in/latest_universal").unlink()
    refuses("several steps")
    shutil.rmtree("in/global_step2")
    assert converted("in") == first


@pytest.mark.parametrize("beside", ["nothing", "placeholders", "placeholders.bin", "weights"])
def test_a_trainers_folder(saved, beside):
    step = copy(saved, "stage3")
    masters = safetensors_files.read(saved / "stage3.safetensors")
    masters = {name: tensor for name, tensor in masters.items() if name not in BUFFERS}
    gathered = {name: tensor.cast("BF16") for name, tensor in masters.items()}
    empty = dict.fromkeys(masters, Tensor("BF16", [0], b""))
    write_files("in", {"tokenizer.json": b"{}", "zero_to_fp32.py": b"#"})
    if beside == "placeholders.bin":
        torch_files.write("in/pytorch_model.bin", empty)
    elif beside != "nothing":
        safetensors_files.write("in/model.safetensors", gathered if beside == "weights" else empty)
    qdist.convert("in", "out", "--to", "hf")
    assert hf_folders.read("out") == (gathered if beside == "weights" else masters)
    qdist.convert(step, "from-step", "--to", "hf")
    assert hf_folders.read("from-step") == masters
    assert file_names("from-step") == {"config.json", "tokenizer.json", "model.safetensors"}
    assert beside == "weights" or snapshot("out") == snapshot("from-step")


def test_without_a_config_it_takes_like(saved):
    source = saved / "universal-stage2"
    qdist.refuses("convert", source, "out", "--to", "hf", saying="--like")
    write_files("like", {"config.json": (saved / "stage2/config.json").read_bytes()})
    qdist.convert(source, "out", "--to", "hf", "--like", "like", "--rule", "*=bf16")
    masters = safetensors_files.read(saved / "stage2.safetensors")
    assert hf_folders.read("out") == {
        name: t.cast("BF16") for name, t in masters.items() if name not in BUFFERS
    }
    assert file_names("out") == {"config.json", "model.safetensors"}
    qdist.verify("out", "--against", source, "--like", "like")


def test_an_archive_keeps_the_model_and_its_config(saved):
    copy(saved, "stage3")
    write_files("in", {"trainer_state.json": b"{}"})
    qdist.convert("in", "model.qd")
    assert qdist.column(qdist.inspect("model.qd"), "tied_to") == {
        "lm_head.weight": "model.embed_tokens.weight"
    }
    qdist.verify("model.qd", "--against", "in")
    qdist.refuses("restore", "model.qd", "back", saying=["deepspeed", "--to"], status=qdist.WRONG_USAGE)
    qdist.restore("model.qd", "back.safetensors")
    assert safetensors_files.read("back.safetensors") == converted("in")
    qdist.restore("model.qd", "back", "--to", "hf")
    qdist.convert("in", "direct", "--to", "hf")
    assert hf_folders.read("back") == hf_folders.read("direct")
    assert file_names("back") == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    "output",
    ["out --to hf --scheme fp8", "out.gguf --scheme q8_0", "out.qd --max-error 0.05"],
)
def test_schemes_and_sinks_give_what_they_give_from_whole_weights(output):
    settings, weights = llama(width=128, ffn=256, vocabulary=280)
    files = {"tokenizer.json": tokenizer_files.SAMPLES[0]["tokenizer.json"], "config.json": settings}
    files = {name: json.dumps(content).encode() for name, content in files.items()}
    hf_folders.write("whole/in", weights, 1, files)
    zero_files.write("zero/in", groups_of(weights), 7, module=dict.fromkeys(weights, np.zeros(0, np.float16)))
    write_files("zero/in", files)
    name, *options = output.split()
    if name == "out.qd":
        options += ["--scheme", "int4,int8"]
    qdist.convert("zero/in", f"zero/{name}", *options, ranks=2)
    qdist.verify(f"zero/{name}", "--against", "zero/in")
    qdist.convert("whole/in", f"whole/{name}", *options)
    ours, expected = (converted(f"{kind}/{name}", "--rule", "*=f32") for kind in ("zero", "whole"))
    assert ours == expected


@pytest.mark.parametrize(
    ("stage", "n_ranks", "gap"), [(3, 1, 0), (3, 13, 0), (2, 1, 0), (2, 13, 0), (2, 5, 3)]
)
def test_shares_that_cut_through_rows_slices_and_padding(stage, n_ranks, gap):
    shapes = {"large": (1201, 2003), "scalar": (), "empty": (0, 4), "three": (3,), "cube": (5, 3, 7)}
    weights = {name: gaussian(*shape, dtype="F32") for name, shape in shapes.items()}
    tiny = {"alone": gaussian(1, dtype="F32")}
    zero_files.write("in", [weights, tiny], n_ranks, stage, gap)
    assert converted("in", "--memory", "4MiB", ranks=3 if n_ranks > 5 else None) == weights | tiny
    assert converted("in", "--include", "cube") == {"cube": weights["cube"]}


def test_the_moments_are_not_read(saved):
    weights = {"w": gaussian(50, 31, dtype="F32")}
    zero_files.write("in", [weights], 3)
    for rank in range(3):
        for offset, _ in storages(f"in/{optimizer_name(rank)}")[:2]:
            flip_bit(f"in/{optimizer_name(rank)}", offset)
    assert converted("in") == weights
    shutil.copytree(saved / "universal-stage3", "universal")
    moments = list(Path("universal").rglob("exp_avg*.pt"))
    for path in moments:
        path.write_bytes(b"damaged")
    assert moments
    assert converted("universal") == safetensors_files.read(saved / "stage3.safetensors")


@pytest.mark.parametrize("stage", [2, 3])
def test_each_master_is_read_once(stage):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])  # children count once they have ended

    def bytes_read_for(n_rows):
        weights = {f"w{i}": gaussian(n_rows, 1001, dtype="F32", seed=i) for i in range(3)}
        zero_files.write(f"in-{n_rows}", [weights], 4, stage)
        before = bytes_read()
        qdist.convert(f"in-{n_rows}", f"{n_rows}.safetensors")
        return bytes_read() - before

    n_more_bytes = 3 * 500 * 1001 * 4
    assert bytes_read_for(601) - bytes_read_for(101) == pytest.approx(n_more_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("stage", "name", "at", "options"),
    [
        (3, optimizer_name(1), 0, []),
        (3, optimizer_name(2), -1, []),  # in the padding
        (3, optimizer_name(2), -1, ["--include", "tied"]),
        (3, optimizer_name(1), 0, ["--rule", "*=bf16"]),
        (3, state_name(2), 0, []),
        (2, optimizer_name(2), -1, []),
    ],
)
def test_a_damaged_master_names_its_file(stage, name, at, options):
    weights = {"a": gaussian(10, 7, dtype="F32"), "b": gaussian(4, dtype="F32")}
    frozen = {"c": gaussian(5, 5)} if stage == 3 else None
    zero_files.write("in", [weights], 3, stage, frozen=frozen, shared_params={"tied": "a"})
    offset, size = storages(f"in/{name}")[-1]
    flip_bit(f"in/{name}", offset + at % size)
    refuses([name, "CRC"], *options)


def test_vectors_that_share_a_storage():
    weights = {"a": gaussian(2, 3, dtype="F32"), "b": gaussian(4, dtype="F32")}
    zero_files.write("in", groups_of(weights), 1)
    storage = torch_files.storage("0", 10)
    vectors = [torch_files.view(storage, [6]), torch_files.view(storage, [4], offset=6)]
    root = {"optimizer_state_dict": {"partition_count": 1, "fp32_flat_groups": vectors}}
    path = f"in/{optimizer_name(0)}"
    torch_files.write_zip(path, root, {"0": weights["a"].data + weights["b"].data})
    assert converted("in") == weights
    Path("out.safetensors").unlink()
    flip_bit(path, storages(path)[0][0] + 30)
    refuses("CRC")


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("stage3", optimizer_name(0)),
        ("stage3", optimizer_name(2)),
        ("stage3", state_name(0)),
        ("stage3", state_name(1)),
        ("stage2", optimizer_name(1)),
        ("stage2", state_name(0, 2)),
        ("universal-stage2", "zero/model.norm.weight/fp32.pt"),
        ("universal-stage3", state_name(2)),
    ],
)
def test_a_truncated_or_missing_file_is_named(saved, run, name):
    path = copy(saved, run) / name
    path.write_bytes(path.read_bytes()[:-200])
    refuses([name, "truncated"])
    path.unlink()
    refuses([name, "missing"])


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("stage3", optimizer_name(1)),
        ("stage3", state_name(2)),
        ("stage2", optimizer_name(2)),
        ("stage2", state_name(0, 2)),
    ],
)
def test_a_file_of_another_step_is_named(saved, run, name):
    shutil.copy(f"{saved / run}/global_step1/{name}", copy(saved, run))
    refuses([name, "step"])


def test_an_optimizer_that_started_anew_is_no_other_step():
    weights = {"w": gaussian(9, 9, dtype="F32")}
    zero_files.write("in", [weights], 2, stage=2, global_steps=500)
    assert converted("in") == weights


def test_files_of_another_world_are_named():
    groups = [{"w": gaussian(9, 9, dtype="F32")}]
    zero_files.write("in", groups, 2)
    zero_files.write("larger", groups, 3)
    extra = Path(shutil.copy(f"larger/{optimizer_name(2)}", "in"))
    refuses([extra.name, "world size"])
    extra.replace(f"in/{optimizer_name(1)}")
    refuses([optimizer_name(1), "world size is 3"])
    for path in Path("in").glob("*optim*"):
        path.unlink()
    refuses(["optim_states.pt", "missing"])


@pytest.mark.parametrize("run", ["stage2", "stage3"])
def test_excluded_frozen_weights_are_refused(saved, run):
    shutil.copytree(saved / run / "unfrozen", "in")
    refuses("exclude_frozen_parameters")


@pytest.mark.parametrize(
    ("entries", "file", "saying"),
    [
        ({"mp_world_size": 2}, None, ["tensor-parallel", "ds_to_universal"]),
        ({"checkpoint_parallel_dimensions": {"tp_degree": 1, "pp_degree": 2}}, None, "pipeline"),
        ({}, "mp_rank_01_model_states.pt", ["mp_rank_01", "pipeline"]),
        ({}, "layer_01-model_00-model_states.pt", ["layer_01", "pipeline"]),
        ({}, "layer_0_expert_1_mp_rank_00_model_states.pt", ["expert_1", "expert-parallel"]),
        ({"ds_autoep_layers": [{}]}, None, "expert-parallel"),
        ({"param_shapes": [{"w": (9, 8)}]}, None, "size"),
        ({"param_shapes": [{"w": (9, 10)}]}, None, "size"),
        ({"param_shapes": [{"w": (9, 9)}, {}]}, None, "groups"),
        (
            {"module": {"w": np.zeros(0, np.float16), "v": np.zeros(0, np.float16)}},
            None,
            ["'v'", "placeholder"],
        ),
    ],
)
def test_what_cannot_be_joined_is_refused(entries, file, saying):
    zero_files.write("in", [{"w": gaussian(9, 9, dtype="F32")}], 2, **entries)
    write_files("in", {file: b""} if file else {})
    refuses(saying)


def test_a_renamed_copy_of_a_master_is_not_taken_for_a_frozen_weight():
    weights = {"wrapped.w": gaussian(9, 9, dtype="F32")}
    module = {"w": np.ones((9, 9), np.float16)}
    zero_files.write("renamed", [weights], 2, stage=1, module=module)
    assert converted("renamed") == weights
    Path("out.safetensors").unlink()
    zero_files.write("in", [weights], 2, stage=1, module=module | {"v": np.ones(3, np.float16)})
    refuses("name the weights differently")


def test_a_universal_checkpoint_of_tensor_parallel_ranks():
    whole = gaussian(8, 3, dtype="F32")
    state = zero_files.state_of([{"w": Tensor.of(whole.array[:4])}], 1, 2) | {"mp_world_size": 2}
    for rank in range(2):
        zero_files.save(f"in/mp_rank_0{rank}_model_states.pt", state)
    zero_files.save("in/zero/w/fp32.pt", {"param": whole.array, "cat_dim": 0})
    assert converted("in") == {"w": whole}
    Path("out.safetensors").unlink()
    state["module"]["frozen"] = np.ones((4, 3), np.float16)
    zero_files.save("in/mp_rank_00_model_states.pt", state)
    refuses(["frozen", "tensor-parallel"])


def test_more_ranks_than_file_descriptors():
    weights = {f"w{i}": gaussian(i + 1, 101, dtype="F32") for i in range(20)}
    zero_files.write("in", [weights], 300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert converted("in", ranks=2) == weights
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
