"""--lora, and an adapter beside its base. families/test_adapters.py compares with PEFT itself."""

import json
import shutil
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
    qdist,
    safetensors_files,
    torch_files,
)
from support.adapter_files import PREFIX
from support.faults import Fault
from support.folders import file_names, flip_bit, snapshot, write_files
from support.tensors import Tensor, gaussian, relative_error

CONFIG = llama_folders.config(n_layers=1, width=64, ffn=96, tie_word_embeddings=True)
WEIGHTS = llama_folders.tensors(CONFIG)
FACTORS = adapter_files.factors(WEIGHTS)
MERGED = adapter_files.merged(WEIGHTS, FACTORS)
UP = f"{PREFIX}model.layers.0.mlp.up_proj"
TOKEN_ROWS = f"{PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta"
MERGE = ["convert", "base", "out.safetensors", "--lora", "adapter"]


@pytest.fixture(autouse=True)
def base_and_adapter():
    llama_folders.write("base", CONFIG, WEIGHTS)
    adapter_files.write("adapter", FACTORS)


def assert_close(tensors, values, bound):
    for name, wanted in values.items():
        assert relative_error(tensors[name].array, wanted) < bound, name


def test_values_keep_their_type_and_are_rounded_once():
    qdist.succeeds(*MERGE)
    qdist.convert("base", "wide.safetensors", "--lora", "adapter", "--rule", "*=f32")
    wide = safetensors_files.read("wide.safetensors")
    assert_close(wide, MERGED, 3e-7)
    assert safetensors_files.read("out.safetensors") == {name: t.cast("BF16") for name, t in wide.items()}
    qdist.verify("out.safetensors", "--against", "base", "--lora", "adapter")
    assert qdist.run("verify", "out.safetensors", "--against", "base").status == qdist.FAILED
    assert qdist.run("verify", "base", "--against", "base", "--lora", "adapter").status == qdist.FAILED


@pytest.mark.parametrize("rank", [3, 530])
def test_the_bytes_depend_on_no_ranks_memory_or_cpu(rank):
    shapes = {"tall": (33000, 9), "long": (2, 140003), "odd": (301, 2051)} if rank == 3 else {"w": (70, 2100)}
    weights = {f"{name}_proj.weight": gaussian(*shape) for name, shape in shapes.items()}
    safetensors_files.write("in.safetensors", weights)
    values = weights
    for seed, folder in enumerate(["first", "second"]):
        tensors = adapter_files.factors(weights, rank, seed, "F16" if seed else "F32", dora=not seed)
        adapter_files.write(folder, tensors, r=rank, lora_alpha=rank, use_dora=not seed)
        values = adapter_files.merged(values, tensors, 1)
    options = ["--lora", "first", "--lora", "second", "--rule", "*=f32"]
    qdist.convert("in.safetensors", "a.safetensors", *options)
    qdist.convert("in.safetensors", "b.safetensors", *options, "--memory", "1MiB", ranks=3)
    qdist.convert("in.safetensors", "c.safetensors", *options, env={"QDIST_ISA": "scalar"})
    assert snapshot("a.safetensors") == snapshot("b.safetensors") == snapshot("c.safetensors")
    assert_close(safetensors_files.read("a.safetensors"), values, 2e-6)


@pytest.mark.parametrize("settings", [integer_folders.GPTQ | {"desc_act": True}, integer_folders.AWQ])
def test_a_base_of_integer_codes(settings):
    values = integer_folders.llama("in", settings)
    adapter = adapter_files.write("adapter", adapter_files.factors(values, ending="q_proj.weight"))
    result = qdist.succeeds("convert", "in", "out", "--to", "hf", "--lora", "adapter")
    assert "add a --scheme" in result.stderr
    assert "quantization_config" not in Path("out/config.json").read_text()
    assert_close(hf_folders.read("out"), adapter_files.merged(values, adapter), 1e-3)
    for output, options in [("again", ["--to", "hf", "--scheme", "int4"]), ("out.gguf", []), ("out.qd", [])]:
        qdist.convert("in", output, "--lora", "adapter", *options)
        qdist.verify(output, "--against", "in", "--lora", "adapter")
    qdist.restore("out.qd", "back")
    assert hf_folders.read("back") == hf_folders.read("out")


@pytest.mark.parametrize("sample", [name for name in integer_folders.SAMPLES if "nf4" in name])
def test_a_base_of_nf4(sample):
    expected = integer_folders.write_sample(sample)
    (name,) = (name for name in hf_folders.read("in") if name.endswith(".weight"))
    adapter = adapter_files.write("adapter", adapter_files.factors({name: expected}, ending=""))
    qdist.convert("in", "out", "--to", "hf", "--lora", "adapter")
    assert "quantization_config" not in Path("out/config.json").read_text()
    assert_close(hf_folders.read("out"), adapter_files.merged({name: expected}, adapter), 4e-3)


def test_an_adapter_in_any_of_its_forms():
    qdist.succeeds(*MERGE)
    adapter_files.write_config("pickled")
    torch_files.write("pickled/adapter_model.bin", FACTORS)
    qdist.convert("adapter", "adapter.qd")
    qdist.convert("base", "base.qd")
    for path in ["pickled", "adapter/adapter_model.safetensors", "adapter.qd"]:
        qdist.convert("base.qd", "other.safetensors", "--lora", path, "--force")
        assert snapshot("other.safetensors") == snapshot("out.safetensors")
    for path, adapter in [("adapter.qd", "adapter.qd"), ("pickled/adapter_model.bin", "pickled")]:
        flip_bit(path, Path(path).read_bytes().index(FACTORS[f"{UP}.lora_B.weight"].data))
        qdist.refuses("convert", "base", "x.safetensors", "--lora", adapter, saying=path)


@pytest.mark.parametrize("source", ["base", "base.qd"])
def test_an_adapter_beside_its_base_is_carried_or_merged_once(source):
    qdist.succeeds(*MERGE)
    once = safetensors_files.read("out.safetensors")
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    qdist.convert("base", "base.qd")
    qdist.convert(source, "carried", "--to", "hf")
    assert hf_folders.read("carried") == WEIGHTS
    assert snapshot("adapter").items() <= snapshot("carried").items()
    qdist.convert(source, "merged.safetensors")
    assert safetensors_files.read("merged.safetensors") == once
    qdist.convert(source, "int8", "--to", "hf", "--scheme", "int8")
    for output in ["carried", "merged.safetensors", "int8"]:
        qdist.verify(output, "--against", source)
    for options in [["--lora", "adapter"], ["--lora", "base"], ["--like", "base"]]:
        qdist.convert(source, "named", "--to", "hf", *options, "--force")
        assert hf_folders.read("named") == once
        assert not [name for name in file_names("named") | file_names("int8") if "adapter" in name]
    other = adapter_files.write("other", adapter_files.factors(WEIGHTS, seed=1))
    qdist.convert(source, "both", "--to", "hf", "--lora", "other", "--rule", "*=f32")
    assert_close(hf_folders.read("both"), adapter_files.merged(MERGED, other), 4e-7)


def test_a_copy_of_the_adapter_beside_the_base_is_merged_once():
    qdist.succeeds(*MERGE)
    shutil.copytree("base", "both")
    shutil.copytree("adapter", "both", dirs_exist_ok=True)
    qdist.convert("both", "both.qd")
    qdist.convert("adapter", "adapter.qd")
    qdist.convert("adapter", "pickled", "--to", "hf-bin")
    adapter_files.write("cast", {name: tensor.cast("BF16") for name, tensor in FACTORS.items()})
    for adapter in ["adapter.qd", "pickled", "both.qd", "cast"]:
        qdist.convert("both", "again.safetensors", "--lora", adapter, "--rule", "*=f32", "--force")
        assert_close(safetensors_files.read("again.safetensors"), MERGED, 1e-2)
    qdist.succeeds("diff", "base", "both", "--lora", "both.qd")
    qdist.refuses("average", "base", "both", "-o", "x", "--lora", "pickled", saying="twice")
    qdist.refuses(*MERGE[:2], "x.pt", "--lora", f"both/{hf_folders.shard_name(1, 2)}", saying="no lora_A")


def test_verify_notices_an_adapter_that_only_the_copy_carries():
    for folder, config in [("both", {}), ("stronger", {"lora_alpha": 64})]:
        shutil.copytree("base", folder)
        adapter_files.write(folder, FACTORS, **config)
    for original in ("base", "stronger"):
        qdist.refuses("verify", "both", "--against", original, saying="does not have that adapter")


@pytest.mark.parametrize("output", ["out --to megatron", "out.nemo"])
def test_from_megatron_to_megatron(output):
    qdist.succeeds(*MERGE)
    qdist.convert("base", "start", "--to", "megatron")
    path, *options = output.split()
    qdist.convert("start", path, *options, "--lora", "adapter")
    qdist.verify(path, "--against", "start", "--lora", "adapter")
    qdist.succeeds("diff", path, "out.safetensors", "--like", "base")


def test_a_head_that_is_tied_by_default_and_stored():
    config = llama_folders.config(n_layers=1, width=64, ffn=96, model_type="gemma", head_dim=16)
    weights = WEIGHTS | {"lm_head.weight": WEIGHTS["model.embed_tokens.weight"]}
    llama_folders.write("gemma", config, weights)
    adapter_files.write("adapter", adapter_files.factors(weights, ending="lm_head.weight"))
    qdist.convert("gemma", "out", "--to", "hf", "--lora", "adapter")
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] is False


def test_an_adapter_for_a_shallower_model():
    llama_folders.write("deep", CONFIG | {"num_hidden_layers": 2})
    command = ["convert", "deep", *MERGE[2:], "--dry-run"]
    targets = ["q_proj", "up_proj"]
    adapter_files.write("adapter", FACTORS, target_modules=targets)
    qdist.succeeds(*MERGE)
    qdist.refuses(*command, "--force", saying=["layers.1.", "layers_to_transform"])
    for config in [
        {"layers_to_transform": 0},
        {"exclude_modules": ".*1.*"},
        {"target_modules": ["0.mlp.up_proj"]},
    ]:
        adapter_files.write("adapter", FACTORS, **{"target_modules": targets} | config)
        qdist.succeeds(*command, "--force")


def test_weights_that_were_trained_beside_the_adapter():
    write_files("adapter", {"non_lora_trainables.bin": b"projector"})
    qdist.refuses(*MERGE, saying="non_lora_trainables.bin")


@pytest.mark.parametrize("is_stacked", [True, False])
def test_unsloths_orders_of_experts(is_stacked):
    stack, a, b = (gaussian(*shape, dtype="F32") for shape in [(3, 8, 6), (12, 6), (8, 12)])
    apart = {f"mlp.experts.{i}.down_proj.weight": Tensor.of(matrix) for i, matrix in enumerate(stack.array)}
    safetensors_files.write("in", {"mlp.experts.down_proj": stack} if is_stacked else apart)
    tensors = {"mlp.experts.lora_A.weight": a, "mlp.experts.lora_B.weight": b}
    config = {"target_parameters": ["down_proj"], "auto_mapping": {"unsloth_fixed": True}}
    command = ["convert", "in", *MERGE[2:], "--force"]
    by_expert, by_rank = b.array.reshape(8, 3, 4), b.array.reshape(8, 4, 3).swapaxes(1, 2)
    own = {"parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert"}}}
    for record, left in [
        ({"lora_B_layout": "rank_major"}, by_rank),
        ({"lora_B_layout": "grouped_by_expert"}, by_expert),
        ({"lora_B_layout": "rank_major", "unsloth_fused_expert_lora": own}, by_expert),
    ]:
        adapter_files.write("adapter", tensors, **config | record)
        qdist.succeeds(*command)
        written = safetensors_files.read("out.safetensors")
        got = np.stack([tensor.array for tensor in written.values()]).reshape(stack.shape)
        wanted = stack.array + 8 * np.einsum("oer,eri->eoi", left, a.array.reshape(3, 4, 6))
        assert relative_error(got, wanted) < 1e-6
    for record, saying in [({}, "set its lora_B_layout"), ({"lora_B_layout": "other"}, "'other'")]:
        adapter_files.write("adapter", tensors, **config | record)
        qdist.refuses(*command, saying=saying)


def test_what_peft_itself_saved_and_merged():
    sample = Path(__file__).parents[1] / "data/training/peft"
    qdist.convert(sample / "base", "out", "--to", "hf", "--lora", sample / "adapter")
    wanted, written = hf_folders.read(sample / "merged"), hf_folders.read("out")
    assert written.keys() == wanted.keys()
    assert_close(written, {name: tensor.array for name, tensor in wanted.items()}, 1e-6)
    configs = [json.loads(Path(folder, "config.json").read_text()) for folder in ("out", sample / "merged")]
    assert configs[0] == configs[1]


def test_the_adapters_tokenizer_replaces_the_bases():
    write_files("base", {"tokenizer.model": b"old", "tokenizer_config.json": b"old", "README.md": b"base"})
    write_files("adapter", {"tokenizer.json": b"new", "chat_template.jinja": b"new", "README.md": b"card"})
    qdist.convert("base", "out", "--to", "hf", "--lora", "adapter")
    others = {name for name in file_names("out") if not name.startswith(("model", "config"))}
    assert others == {"tokenizer.json", "chat_template.jinja", "README.md"}
    assert Path("out/README.md").read_bytes() == b"base"


def test_inspect_shows_a_grown_and_untied_model():
    whole = {
        f"{PREFIX}{name}.weight": gaussian(99, 64, seed=name) for name in ["lm_head", "model.embed_tokens"]
    }
    adapter_files.write("adapter", FACTORS | whole, modules_to_save=["lm_head", "embed_tokens"])
    shapes = qdist.column(qdist.succeeds("inspect", "base", "--lora", "adapter", "--json").json(), "shape")
    assert shapes["lm_head.weight"] == shapes["model.embed_tokens.weight"] == [99, 64]
    qdist.convert("base", "out.qd", "--lora", "adapter")
    qdist.restore("out.qd", "out")
    changes = {"vocab_size": 99, "tie_word_embeddings": False}
    assert json.loads(Path("out/config.json").read_text()) == CONFIG | changes
    assert hf_folders.read("out")["lm_head.weight"] == whole[f"{PREFIX}lm_head.weight"]


def test_a_resumed_job_notices_another_adapter():
    weights = {f"{i}.up_proj.weight": gaussian(1024, 2048, seed=i) for i in range(8)}
    shutil.rmtree("base")
    hf_folders.write("base", weights)
    own = adapter_files.write("adapter", adapter_files.factors(weights))
    n_calls = faults.count_calls("base/model", "convert", "base", "whole.safetensors", *MERGE[3:])["pread", 0]
    stop = Fault("pread", "base/model", first=n_calls // 2, signal=signal.SIGUSR1)
    assert faults.run(stop, *MERGE).result.status == qdist.STOPPED
    for tensors, config in [(adapter_files.factors(weights, seed=1), {}), (own, {"lora_alpha": 4})]:
        adapter_files.write("adapter", tensors, **config)
        qdist.assert_failed(qdist.run(*MERGE, "--resume"), ["cannot resume", "--force"])
    adapter_files.write("adapter", own)
    assert qdist.succeeds(*MERGE, "--resume", "--json").json()["resumed_slices"] > 0
    assert snapshot("out.safetensors") == snapshot("whole.safetensors")


def test_configs_that_cannot_be_merged():
    cases = [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": None}, "no peft_type"),
        ({"alora_invocation_tokens": [0]}, "aLoRA"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"kasa_config": {}}, "KaSA"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"use_something_new": True}, "use_something_new"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"r": 8}, "gives it 8"),
        ({"rank_pattern": {"up_proj": 2}}, "gives it 2"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
    ]
    cases += [({"init_lora_weights": name}, name) for name in ["pissa_niter_4", "olora", "corda", "loftq"]]
    cases += [
        ({"alpha_pattern": {key: 1}}, key) for key in ["(?!q).*", "a{9}", r"\Aq", "(q", "q++", "[^q]\\"]
    ]
    for config, saying in cases:
        adapter_files.write("adapter", FACTORS, **config)
        qdist.refuses(*MERGE, saying=["adapter_config.json"] * ("use_dora" not in config) + [saying])
    adapter_files.write("adapter", FACTORS, use_something_new=False, other=None, loftq_config={})
    qdist.succeeds(*MERGE)


def test_the_first_pattern_that_matches_gives_a_modules_alpha() -> None:
    alphas = {
        "mlp.xx_proj": 1,
        "p_proj": 2,
        "0.mlp.gate_proj": 3,
        "mlp.(gate|down)_proj": 4,
        "layers.0.mlp.up.proj": 5,
        "mlp.up_proj": 6,
        "down_proj": 7,
        "q_proj": 9,
        "k_proj": 10,
    }
    wanted = {"gate": 3, "down": 4, "up": 5, "q": 9, "k": 10}
    qdist.succeeds(*MERGE, "--rule", "*=f32")
    usual = safetensors_files.read("out.safetensors")
    usual_alpha = json.loads(Path("adapter/adapter_config.json").read_text())["lora_alpha"]
    adapter_files.write("adapter", FACTORS, alpha_pattern=alphas)
    qdist.succeeds(*MERGE, "--rule", "*=f32", "--force")
    for name, tensor in safetensors_files.read("out.safetensors").items():
        base = WEIGHTS[name].cast("F32").array
        scale = wanted.get(name.split(".")[-2].removesuffix("_proj"), usual_alpha) / usual_alpha
        assert relative_error(tensor.array, base + scale * (usual[name].array - base)) < 1e-6, name


def test_every_tensor_must_find_its_place():
    absent = UP.replace(".0.", ".1.")
    cases = [
        ({f"{absent}.lora_A.weight": gaussian(4, 64), f"{absent}.lora_B.weight": gaussian(96, 4)}, absent),
        ({f"{UP}.lora_A.weight": gaussian(4, 96), f"{UP}.lora_B.weight": gaussian(64, 4)}, "[96,64]"),
        ({f"{UP}.lora_B.weight": gaussian(96, 5)}, "cannot be multiplied"),
        ({f"{UP}.lora_B.weight": None}, "lora_B is missing"),
        ({f"{UP}.lora_B.bias": gaussian(96)}, "no bias"),
        ({f"{UP}.lora_A.other.weight": gaussian(4, 64)}, "no part of a LoRA"),
        ({f"{UP}.lora_A.default.weight": gaussian(4, 64)}, "twice"),
        ({f"{UP}.lora_magnitude_vector": gaussian(96)}, "use_dora"),
        ({f"{PREFIX}score.weight": gaussian(2, 64)}, "task_type"),
        ({f"{PREFIX}model.norm.weight": gaussian(65)}, "[65]"),
        ({f"{PREFIX}lm_head.weight": gaussian(99, 64)}, "save_embedding_layers"),
        ({TOKEN_ROWS: gaussian(2, 64)}, "96 tokens"),
        ({TOKEN_ROWS: gaussian(3, 64)}, "each of its rows"),
        (dict.fromkeys(FACTORS), "no tensors"),
    ]
    config = {"lora_bias": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [1, 96]}
    for changes, saying in cases:
        adapter_files.write("adapter", {name: t for name, t in (FACTORS | changes).items() if t}, **config)
        qdist.refuses(*MERGE, "--dry-run", saying=["the adapter in adapter", saying])


def test_square_experts_need_a_peft_that_tells_their_order():
    safetensors_files.write("base/model.safetensors", {"mlp.experts.down_proj": gaussian(2, 8, 8)})
    tensors = {"mlp.experts.lora_A.weight": gaussian(8, 8), "mlp.experts.lora_B.weight": gaussian(8, 8)}
    adapter_files.write("adapter", tensors, target_parameters=["down_proj"], peft_version="0.18.1")
    qdist.refuses(*MERGE, saying="square")


def test_paths_that_are_no_adapter():
    qdist.refuses(*MERGE[:-1], "nowhere", saying="--lora nowhere")
    qdist.refuses(*MERGE[:-1], "base", saying="adapter_config.json")
    qdist.refuses("verify", "base", "--lora", "adapter", saying="--against", status=qdist.WRONG_USAGE)
    qdist.refuses(*MERGE[:2], "adapter/adapter_model.safetensors", *MERGE[3:], "--force", saying="input")
    write_files("adapter", {"adapter_model.safetensors": b"short"})
    qdist.refuses(*MERGE, saying="adapter_model.safetensors")
    Path("adapter/adapter_model.safetensors").unlink()
    qdist.refuses(*MERGE, saying="neither")


def test_a_stop_ends_the_planning_before_its_later_steps() -> None:
    safetensors_files.write("state.safetensors", WEIGHTS)
    command = ["convert", "state.safetensors", "out", "--to", "hf", "--like", "base", "--lora", "adapter"]
    outcome = faults.run(Fault("pread", "base/config.json", signal=signal.SIGUSR1), *command)
    assert outcome.result.status == qdist.STOPPED, outcome.result.transcript
    assert outcome.result.stderr.startswith("qdist: stopped: on SIGUSR1")
    assert outcome.calls["pread", 0] < faults.count_calls("base/config.json", *command)["pread", 0] * 2 / 3
