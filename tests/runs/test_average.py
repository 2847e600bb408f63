"""`qdist average`, against NumPy, and `verify` of what it writes."""

import json
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

from support import (
    adapter_files,
    faults,
    hf_folders,
    integer_folders,
    llama_folders,
    marian_files,
    nemo_files,
    qdist,
    torch_files,
)
from support import safetensors_files as files
from support.faults import Fault
from support.folders import file_names, flip_bit, snapshot
from support.tensors import NUMPY_TYPES, Tensor, gaussian, relative_error

CONFIG = llama_folders.config(n_layers=1)
MODELS = [llama_folders.tensors(CONFIG, seed=seed) for seed in range(3)]
ABC = ["a", "b", "c"]
AGAINST = [word for name in ABC for word in ("--against", name)]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def mean(arrays, weights=None):
    """Adds in order in F32, and divides last."""
    weights = weights or [1] * len(arrays)
    terms = [np.float32(w) * np.asarray(a).astype(np.float32) for a, w in zip(arrays, weights, strict=True)]
    return sum(terms[1:], terms[0]) / np.float32(sum(weights))


def expected(models, weights=None, dtype=None):
    return {
        name: Tensor.of(
            mean([model[name].array for model in models], weights).astype(NUMPY_TYPES[dtype or tensor.dtype])
        )
        for name, tensor in models[0].items()
    }


def average(*arguments, **options):
    return qdist.succeeds("average", *arguments, "--json", **options).json()


def write_folders(**side_files):
    for name, model in zip(ABC, MODELS, strict=True):
        llama_folders.write(name, CONFIG, model, side_files)


def write_files(*models):
    paths = [f"{i}.safetensors" for i in range(len(models))]
    for path, model in zip(paths, models, strict=True):
        files.write(path, {name: Tensor.of(np.asarray(array)) for name, array in model.items()})
    return paths


def test_folders_give_a_folder_with_the_first_ones_files():
    write_folders(**{"tokenizer.json": b"{}", "optimizer.pt": b"moments"})
    assert average(*ABC, "--output", "out", ranks=2)["inputs"] == ABC
    assert hf_folders.read("out") == expected(MODELS)
    assert file_names("out") == file_names("a") - {"optimizer.pt"}
    qdist.verify("out", *AGAINST)
    qdist.refuses("verify", "out", *AGAINST, "--weights", "1,1,2", saying="differs")
    qdist.refuses("verify", "out", *AGAINST[:4], saying="differs")


@pytest.mark.parametrize("weights", [[1, 2, 4], [0.1, 0.7, 0.2], [-1, 1, 1], [0, 3, 0]], ids=str)
def test_weights_and_one_rounding(weights):
    write_folders()
    option = f"--weights={','.join(map(str, weights))}"
    average(*ABC, "-o", "out.qd", option, "--rule", "*=f32")
    qdist.verify("out.qd", *AGAINST, option)
    qdist.restore("out.qd", "out.safetensors", "--dtype", "f32")
    assert files.read("out.safetensors") == expected(MODELS, weights, "F32")


@pytest.mark.parametrize(
    "weights", ["1", "1,2,3", "1,nan", "inf,1", "1,-1", "0,0", "1,", "", "a,b", "1e308,1e308"]
)
def test_weights_that_are_none(weights):
    qdist.refuses("average", "a", "b", "-o", "out", f"--weights={weights}", saying="--weights", status=2)


def test_wrong_usage():
    qdist.refuses("average", "a", "-o", "out", saying="two inputs", status=2)
    qdist.refuses("average", "a", "b", saying="--output", status=2, ranks=2)
    qdist.refuses("verify", "out", "--against", "a", "--weights", "1", saying="--against", status=2)


def test_mixed_formats_and_types_give_the_same_bytes_anywhere():
    dtypes = ["F16", "BF16", "F32", "F64", "BF16", "BF16"]
    models = [{"w": gaussian(701, 333, dtype=dtype, seed=i)} for i, dtype in enumerate(dtypes)]
    paths = [f"{i}.{suffix}" for i, suffix in enumerate(["safetensors", "pt", "npz", "h5", "qd", "pt"])]
    for path, model in zip(paths, models, strict=True):
        files.write("plain", model)
        qdist.convert("plain", path)
    for i, options in enumerate([{}, {"ranks": 3, "env": {"QDIST_ISA": "scalar"}}]):
        average(*paths, "-o", f"out{i}", "--memory", ["64MiB", "1MiB"][i], **options)
        assert files.read(f"out{i}") == expected(models)


@pytest.mark.parametrize("output", ["out.gguf --scheme q4_k_m", "out --scheme int8", "out.qd --scheme int4"])
def test_a_scheme_sees_the_unrounded_average(output):
    path, *options = output.split()
    write_folders()
    size = average(*ABC, "-o", path, *options, "--dry-run")["output_bytes"]
    assert average(*ABC, "-o", path, *options, "--report", "report.json")["output_bytes"] == size
    assert json.loads(Path("report.json").read_text())["inputs"] == ABC
    qdist.verify(path, *AGAINST)
    qdist.refuses("verify", path, "--against", "a", saying="differs")


def test_dialects_and_trainers_are_lifted():
    write_folders()
    qdist.convert("a", "a.gguf", "--scheme", "f32")
    moments = {"optimizer.state.0.exp_avg": gaussian(4)}
    torch_files.write("c.ckpt", {f"state_dict.model.{k}": v for k, v in MODELS[2].items()} | moments)
    average("b", "a.gguf", "c.ckpt", "-o", "out", "--like", "b")
    assert hf_folders.read("out") == expected([MODELS[i] for i in (1, 0, 2)])
    average("a.gguf", "b", "-o", "mixed.gguf")
    qdist.convert("b", "b.gguf", "--scheme", "f32")
    average("a.gguf", "b.gguf", "-o", "both.gguf")
    llama_folders.write("wanted", CONFIG, expected(MODELS[:2], dtype="F32"))
    for path in ("mixed.gguf", "both.gguf"):
        qdist.succeeds("diff", path, "wanted")
    qdist.verify("both.gguf", "--against", "a.gguf", "--against", "b.gguf")


def test_megatrons_checkpoints_of_other_parallel_sizes():
    write_folders()
    average("a", "b", "-o", "wanted")
    qdist.convert("a", "whole", "--to", "megatron")
    qdist.convert("b", "ranks", "--to", "megatron", "--parallel", "tp=2")
    for other in ("ranks", "b"):
        assert average("whole", other, "-o", f"with-{other}")["format"] == "megatron"
        qdist.verify(f"with-{other}", "--against", "whole", "--against", other)
        qdist.succeeds("diff", f"with-{other}", "wanted")
    average("whole", "whole", "-o", "recut", "--parallel", "tp=2")
    qdist.verify("recut", "--against", "whole", "--against", "whole")
    # The second rank's share of the vocabulary is all padding.
    average("a", "b", "-o", "split.nemo", "--parallel", "tp=2")
    assert set(qdist.column(qdist.inspect("split.nemo"), "dtype").values()) == {"BF16"}
    qdist.succeeds("diff", "split.nemo", "with-b")


def test_settings_that_only_null_turns_off():
    for name, model, scaling in zip("ab", MODELS, [None, {"factor": 4}], strict=False):
        llama_folders.write(name, CONFIG | {"model_type": "unknown", "rope_scaling": scaling}, model)
    qdist.refuses("average", "a", "b", "-o", "out", saying="rope_scaling")


def test_adapters_must_have_one_scale():
    for seed, config in enumerate([{}, {}, {"lora_alpha": 4}]):
        adapter_files.write(ABC[seed], adapter_files.factors(MODELS[0], seed=seed), **config)
    average("a", "b", "-o", "fine")
    qdist.refuses("average", *ABC, "-o", "out", saying="lora_alpha is 4")


def test_quantized_inputs_are_decoded():
    kinds = [integer_folders.GPTQ, integer_folders.AWQ, integer_folders.GPTQ | {"bits": 8}]
    values = [integer_folders.llama(name, kind) for name, kind in zip(ABC, kinds, strict=True)]
    average(*ABC, "-o", "out")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    written = hf_folders.read("out")
    for name in values[0]:
        assert relative_error(written[name].array, mean([each[name] for each in values])) < 1e-3


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_compressed_tensors_become_floats(scheme):
    write_folders()
    qdist.convert("a", "packed", "--to", "hf", "--scheme", scheme)
    qdist.convert("packed", "decoded.safetensors", "--scheme", "f32")
    average("packed", "b", "-o", "out")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    assert hf_folders.read("out") == expected([files.read("decoded.safetensors"), MODELS[1]], dtype="BF16")


def test_marians_rule():
    arrays, config = marian_files.load(marian_files.SAMPLES / "model.npz")
    generator = np.random.default_rng(0)
    models = [
        {name: array + generator.normal(0, 0.1, array.shape).astype("f4") for name, array in arrays.items()}
        for _ in range(3)
    ]
    for i, model in enumerate(models):
        marian_files.save(f"{i}.npz", model, config | {"version": f"v1.{i}"})
    qdist.convert("2.npz", "2.bin", "--to", "marian", "--no-pad")
    average("0.npz", "1.npz", "2.bin", "-o", "out.npz")
    written, written_config = marian_files.load("out.npz")
    assert written_config == config | {"version": "v1.0"}
    for name in arrays:
        assert np.array_equal(written[name], (models[0][name] + models[1][name] + models[2][name]) / 3)
    assert average("2.bin", "0.npz", "-o", "out.bin", "--no-pad")["format"] == "marian"
    marian_files.save("other.npz", models[1], config | {"transformer-heads": 77})
    qdist.refuses(
        "average", "0.npz", "other.npz", "-o", "x.npz", saying=["other.npz", "transformer-heads is 77"]
    )


@pytest.mark.parametrize("weights", ["1,1,1", "1,1,1,1,1,1,1", "3,-2,0", "0.1,0.7,0.3"])
def test_masks_stay(weights):
    mask = np.array([0, -0.0, -np.inf, np.inf, np.finfo("f4").min, 1], "f4")
    paths = write_files(*[{"mask": mask}] * len(weights.split(",")))
    average(*paths, "-o", "out", "--weights", weights)
    np.testing.assert_allclose(files.read("out")["mask"].array, mask, rtol=2e-7)


def test_an_overflow_of_the_first_type_is_refused():
    paths = write_files({"w": np.ones(4, "f2")}, {"w": np.full(4, 1e6, "f4")})
    qdist.refuses("average", *paths, "-o", "out", saying="overflows F16")


def test_counters_and_optimizer_state_are_the_first_ones():
    def model(n):
        state = {"bn.num_batches_tracked": np.int64(n), "optimizer.exp_avg": np.full(n, n, "f4")}
        return state | {"w": np.full(3, n, "f4"), "logit_scale": np.float32(n), "table": np.arange(5)}

    paths = write_files(model(2), model(4) | {"rotary_emb.inv_freq": np.ones(2, "f4")})
    assert "bn.num_batches_tracked, optimizer.exp_avg" in " ".join(average(*paths, "-o", "out")["notes"])
    wanted = model(2) | {"w": np.full(3, 3, "f4"), "logit_scale": np.float32(3)}
    assert files.read("out") == {name: Tensor.of(np.asarray(array)) for name, array in wanted.items()}


@pytest.mark.parametrize(("name", "saying"), [("layer.weight", "quantized"), ("codes", "other I8 values")])
def test_bare_codes_are_refused(name, saying):
    paths = write_files(*({name: np.full((8, 8), n, "i1"), "scales": np.ones(8, "f4")} for n in (1, 3)))
    qdist.refuses("average", *paths, "-o", "out", saying=[saying, name])


@pytest.mark.parametrize(
    ("other", "saying"),
    [
        ({}, ["'w'", "missing"]),
        ({"w": np.ones((3, 2), "f4")}, ["'w'", "[3,2], not [2,3]"]),
        ({"w": np.ones((2, 3), "i4")}, ["'w'", "I32, not F32"]),
        ({"w": np.ones((2, 3), "f4"), "wx": np.ones(2, "f4")}, ["'wx'", "lacks"]),
    ],
)
def test_tensors_that_disagree(other, saying):
    common = {"b": np.ones(2, "f4")}
    paths = write_files(common | {"w": np.ones((2, 3), "f4")}, common | other)
    qdist.refuses("average", *paths, "-o", "out", saying=[paths[1], *saying])
    average(*paths, "-o", "out", "--exclude", "w*")
    assert list(files.read("out")) == ["b"]


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 5e5},
        {"rope_parameters": {"rope_theta": 5e5}},
        {"hidden_act": "gelu"},
        {"rms_norm_eps": 1e-3},
        {"head_dim": 32},
    ],
    ids=str,
)
def test_configs_that_disagree(change):
    llama_folders.write("a", CONFIG | {"transformers_version": "4", "hidden_act": "silu"}, MODELS[0])
    llama_folders.write("b", CONFIG | {"transformers_version": "5", "use_cache": False}, MODELS[1])
    llama_folders.write("c", CONFIG | change, MODELS[2])
    average("a", "b", "-o", "fine")
    qdist.refuses("average", *ABC, "-o", "out", saying=["c: its", next(iter(change))[:5]])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]], ids=str)
def test_a_tied_head_that_only_one_stores(order):
    tied = CONFIG | {"tie_word_embeddings": True}
    models = [MODELS[0] | {HEAD: MODELS[0][EMBEDDING]}, MODELS[1] | {HEAD: MODELS[1][EMBEDDING]}]
    llama_folders.write("0", tied, models[0])
    llama_folders.write("1", tied, {name: tensor for name, tensor in models[1].items() if name != HEAD})
    average(*order, "-o", "out")
    wanted = expected(models)
    assert hf_folders.read("out") == {name: wanted[name] for name in hf_folders.read(str(order[0]))}


def test_names_stay_tied_only_if_they_are_in_all():
    a, b, c = (gaussian(8, 8, dtype="F32", seed=i) for i in range(3))
    for path, tensor in [("a.pt", a), ("b.pt", b)]:
        view = torch_files.view(torch_files.storage("0", 64), [8, 8])
        torch_files.write_zip(path, {"x": view, "y": view}, {"0": tensor.data})
    files.write("c.safetensors", {"x": b, "y": c})
    assert qdist.column(average("a.pt", "b.pt", "-o", "tied.qd"), "tied_to") == {"y": "x"}
    average("a.pt", "c.safetensors", "-o", "out.safetensors")
    assert files.read("out.safetensors") == expected([{"x": a, "y": a}, {"x": b, "y": c}])


@pytest.mark.parametrize("suffix", ["pt", "qd"])
@pytest.mark.parametrize("words", ["good bad", "bad good", "bad bad", "good bad --weights 1,0"])
def test_damage_in_any_input_is_found(suffix, words):
    for seed, name in enumerate(["good", "bad"]):
        tensor = gaussian(64, 64, seed=seed)
        files.write("plain", {"w": tensor})
        qdist.convert("plain", name, "--to", suffix)
    flip_bit("bad", Path("bad").read_bytes().index(tensor.data) + 100)
    qdist.refuses("average", *words.split(), "-o", "out.safetensors", saying=["error: bad", "CRC|checksum"])


def test_no_input_can_be_the_output():
    write_folders()
    for output in ("a", "c", f"b/{hf_folders.shard_name(1, 2)}"):
        result = qdist.run("average", *ABC, "-o", output, "--force")
        assert result.status != 0, result.transcript
        assert "input" in result.error
    assert [hf_folders.read(name) for name in ABC] == MODELS


def test_more_inputs_than_descriptors():
    arrays = [gaussian(300, 300, dtype="F32", seed=i).array for i in range(150)]
    paths = [f"{i}.npz" for i in range(len(arrays))]
    for i, path in enumerate(paths):
        (np.savez if i % 4 else np.savez_compressed)(path, w=arrays[i])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        report = average(*paths, "-o", "out.npz", "--memory", "2MiB")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(np.load("out.npz")["w"], mean(arrays))
    assert qdist.IS_SANITIZED or report["peak_memory_bytes"] < 64 << 20


def test_each_gzip_file_has_its_own_access_points():
    models = [{"w": gaussian(1500, 1024, dtype="F32", seed=i), "v": gaussian(64, seed=i)} for i in range(2)]
    for i, model in enumerate(models):
        torch_files.write("weights", model)
        members = {"model_config.yaml": b"a: 1\n", "model_weights.ckpt": Path("weights").read_bytes()}
        nemo_files.pack(f"{i}.nemo", members, mode="w:gz", compresslevel=1 + i)
    average("0.nemo", "1.nemo", "-o", "out.safetensors", ranks=3)
    assert files.read("out.safetensors") == expected(models)


def test_a_resumed_job_notices_other_weights_and_inputs():
    models = [{f"w{j}": gaussian(2048, 1024, seed=(i, j)) for j in range(4)} for i in range(3)]
    for name, model in zip(ABC, models, strict=True):
        files.write(f"input-{name}", model)
    command = ["average", "input-a", "input-b", "-o", "out"]
    n_calls = faults.count_calls("input-b", *command[:-1], "counted")["pread", 0]
    stop = Fault("pread", "input-b", first=n_calls // 2, signal=signal.SIGUSR1)
    assert faults.run(stop, *command).result.status == qdist.STOPPED
    for changed in ([*command, "--weights", "1,2"], ["average", "input-a", "input-c", "-o", "out"]):
        qdist.assert_failed(qdist.run(*changed), "cannot resume")
    assert average(*command[1:], ranks=2)["resumed_slices"] > 0
    assert snapshot("out") == snapshot("counted")
    assert average(*command[1:], "--resume")["was_complete"]
    qdist.assert_failed(qdist.run(*command, "--resume", "--weights", "1,2"), "not what this command writes")
