"""verify --against on outputs without checksums, and on outputs that lack tensors."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from support import gguf_files, hf_folders, llama_folders, marian_files, qdist, safetensors_files, sinks
from support.tensors import Tensor, gaussian

SETTINGS = llama_folders.config(n_layers=1)
BASE = llama_folders.tensors(SETTINGS)
Q, UP, NORM = (f"model.layers.0.{n}.weight" for n in ("self_attn.q_proj", "mlp.up_proj", "input_layernorm"))


def nudged(tensor, share):
    values = tensor.cast("F32").array
    noise = np.random.default_rng(0).normal(0, share * values.std(), values.shape)
    return Tensor.of(np.float32(values + noise)).cast(tensor.dtype)


def fails(output, source, saying, *options):
    result = qdist.run("verify", output, "--against", source, "--json", *options)
    qdist.assert_failed(result, saying)
    assert result.json()["ok"] is False
    return result.json()


def make(form, scheme, *options):
    llama_folders.write("base", SETTINGS, BASE)
    qdist.convert("base", "out", "--to", form, "--scheme", scheme, *options)


def write_int8(values, scales):
    config = b'{"quantization_config": {"quant_method": "compressed-tensors"}}'
    codes = {"a.weight": np.int8(np.round(values / scales)), "a.weight_scale": scales}
    hf_folders.write("out", {n: Tensor.of(array) for n, array in codes.items()}, 1, {"config.json": config})


def zero(name, first, n_bytes):
    (tensor,) = (t for t in gguf.GGUFReader("out", "r+").tensors if t.name == name)
    tensor.data.reshape(-1)[first : first + n_bytes] = 0
    tensor.data.flush()


@pytest.mark.parametrize(("scheme", "block_bytes"), [("q8_0", 34), ("q4_0", 18), ("q4_k", 144)])
def test_zeroed_blocks(scheme, block_bytes):
    make("gguf", scheme)
    assert qdist.verify("out", "--against", "base", ranks=2)["lacking"] == []
    zero("blk.0.ffn_up.weight", 256 * block_bytes, block_bytes)
    fails("out", "base", [UP, f"row {256 if scheme == 'q4_k' else 32}, column 0"])
    zero("blk.0.ffn_up.weight", 0, 1 << 30)
    fails("out", "base", [UP, "its error is 1,"])


def test_a_few_wrong_codes_under_a_sound_scale():
    make("gguf", "q8_0")
    zero("blk.0.ffn_up.weight", 256 * 34 + 2, 6)
    fails("out", "base", [UP, "row 32, column 0"])


@pytest.mark.parametrize(
    ("form", "scheme", "name", "share"),
    [
        ("gguf", "q8_0", Q, 0.004),
        ("gguf", "q4_k", Q, 0.04),
        ("gguf", "q4_k", NORM, 0.002),
        ("gguf", "f16", Q, 0.002),
        ("hf", "int4", Q, 0.04),
        ("hf", "fp8", Q, 0.01),
        ("safetensors", "f32", Q, 0.002),
    ],
)
def test_a_fine_tune_below_the_rounding_error(form, scheme, name, share):
    make(form, scheme)
    qdist.verify("out", "--against", "base")
    llama_folders.write("tuned", SETTINGS, BASE | {name: nudged(BASE[name], share)})
    fails("out", "tuned", [name, "differs"])


def with_lora(tensor, share=0.005):
    values = tensor.cast("F32").array
    random = np.random.default_rng(0)
    change = random.normal(size=(len(values), 8)) @ random.normal(size=(8, values.shape[1]))
    return Tensor.of(np.float32(values + change * share * values.std() / change.std())).cast(tensor.dtype)


def write_merged_lora():
    linears = {name: with_lora(tensor) for name, tensor in BASE.items() if "_proj" in name}
    llama_folders.write("tuned", SETTINGS, BASE | linears)


@pytest.mark.parametrize("scheme", ["int4", "int4:asym", "int8", "fp8", "fp8:block=128"])
def test_a_lora_of_every_linear_against_a_folder(scheme):
    make("hf", scheme)
    qdist.verify("out", "--against", "base", "--memory", "2MiB")
    write_merged_lora()
    fails("out", "tuned", "and 6 more differ")


@pytest.mark.parametrize("options", [[], ["--imatrix", "imatrix"]], ids=["plain", "imatrix"])
@pytest.mark.parametrize("scheme", gguf_files.BLOCK_SCHEMES)
def test_a_lora_of_every_linear_against_gguf(scheme, options):
    importance = np.exp(np.random.default_rng(0).normal(0, 3, 256))
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_gate"]
    gguf_files.write_older_imatrix("imatrix", {f"blk.0.{name}.weight": importance for name in names})
    make("gguf", scheme, *options)
    qdist.verify("out", "--against", "base")
    write_merged_lora()
    fails("out", "tuned", "more differ")


@pytest.mark.parametrize("scheme", ["intgemm8", "intgemm16", "packed8avx2", "packed8avx512", "packed16"])
def test_a_lora_against_marian(scheme):
    matrix = gaussian(256, 256, dtype="F32")
    marian_files.save("base.npz", {"ff_W": matrix.array})
    marian_files.save("tuned.npz", {"ff_W": with_lora(matrix).array})
    form = "marian-upstream" if scheme == "intgemm16" else "marian"
    qdist.convert("base.npz", "out", "--to", form, "--scheme", scheme)
    qdist.verify("out", "--against", "base.npz")
    fails("out", "tuned.npz", ["ff_W", "differs"])


@pytest.mark.parametrize("through", [None, "kept.qd"])
def test_copied_codes_of_another_tool_keep_their_margins(through):
    llama_folders.write("base", SETTINGS, BASE)
    write_merged_lora()
    qdist.convert("tuned", "other", "--to", "hf", "--scheme", "int4")
    for path in Path("other").glob("*.safetensors"):
        safetensors_files.write(path, safetensors_files.read(path), {"format": "pt"})
    if through:
        qdist.convert("other", through, "--rule", "*down_proj*=int8")
    qdist.convert(through or "other", "out", "--to", "hf", "--rule", "*down_proj*=int8")
    assert {str(safetensors_files.read_metadata(p)) for p in Path("out").glob("*.safetensors")} == {
        "{'format': 'pt'}"
    }
    qdist.verify("other", "--against", "base")


@pytest.mark.parametrize("scheme", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_blocks_of_another_encoder_pass(scheme):
    values = np.float32(np.random.default_rng(0).standard_t(3, (256, 512)))
    arrays = {"heavy.weight": values * 0.02, "tiny.weight": values * 1e-5}
    gguf_files.write("floats", arrays)
    gguf_files.write("out", {name: (array, scheme) for name, array in arrays.items()})
    qdist.verify("out", "--against", "floats")


@pytest.mark.parametrize("scheme", gguf_files.BLOCK_SCHEMES)
def test_a_file_made_with_an_imatrix_passes(scheme):
    importance = np.exp(np.random.default_rng(0).normal(0, 3, 256))
    gguf_files.write_older_imatrix("imatrix", {"blk.0.ffn_up.weight": importance})
    make("gguf", scheme, "--imatrix", "imatrix")
    qdist.verify("out", "--against", "base")


@pytest.mark.parametrize("byte", [0x88, 0xF0], ids=["zeros", "garbage"])
def test_a_few_damaged_codes_in_a_folder(byte):
    make("hf", "int4")
    tensors = safetensors_files.read("out/model-00001-of-00002.safetensors")
    name = next(name for name in tensors if name.endswith("_packed"))
    codes = tensors[name].array.copy()
    codes.view(np.uint8)[9, :16] = byte
    safetensors_files.write("out/model-00001-of-00002.safetensors", tensors | {name: Tensor.of(codes)})
    fails("out", "base", [name.removesuffix("_packed"), "row 9, column 0"])


@pytest.mark.parametrize(("factor", "status"), [(1.2, 0), (0, 1)], ids=["compensated", "lost"])
def test_values_that_error_compensation_has_moved_pass(factor, status):
    values = gaussian(128, 256, dtype="F32").array
    moved = values + np.float32(np.random.default_rng(0).normal(0, 0.01 * values.std(), values.shape))
    moved[9, -32:] *= factor
    scales = np.abs(moved).max(1, keepdims=True) / np.float32(127)
    write_int8(moved, scales)
    safetensors_files.write("floats", {"a.weight": Tensor.of(values)})
    assert qdist.run("verify", "out", "--against", "floats").status == status


def test_int8_with_one_scale_for_rows_of_any_size_passes():
    values = gaussian(128, 256, dtype="F32").array * np.float32(np.geomspace(1, 0.001, 128))[:, None]
    write_int8(values, np.float32([np.abs(values).max() / 127]))
    safetensors_files.write("floats", {"a.weight": Tensor.of(values)})
    qdist.verify("out", "--against", "floats")


@pytest.mark.parametrize("form", ["qd", "safetensors", "hf", "pt", "h5", "npz"])
def test_a_lacking_tensor_is_named_unless_it_is_known_to_be_intended(form):
    options = ["--exclude", "*up_proj*", "--rename", "^model=net"]
    make(form, "none", *options)
    assert qdist.verify("out", "--against", "base", *options)["lacking"] == []
    assert fails("out", "base", ["lacks", UP, "--exclude"], *options[2:])["lacking"] == [UP]
    assert qdist.run("verify", "out", "--against", "base").status == (form != "qd")


def test_an_archive_of_part_of_a_model():
    safetensors_files.write("whole", BASE)
    safetensors_files.write("part", {Q: BASE[Q]})
    qdist.convert("part", "out.qd")
    assert set(fails("out.qd", "whole", "and more")["lacking"]) == BASE.keys() - {Q}
    qdist.verify("out.qd", "--against", "whole", "--include", Q)
    mistyped = ["verify", "out.qd", "--against", "whole", "--include", "q_proj"]
    qdist.refuses(*mistyped, saying="matches no tensor", status=qdist.WRONG_USAGE)


def test_a_gguf_file_that_lacks_a_matrix():
    make("gguf", "q8_0")
    qdist.convert("out", "less.gguf", "--exclude", "*ffn_up*")
    assert fails("less.gguf", "base", "lacks")["lacking"] == [UP]
    assert fails("less.gguf", "out", "lacks")["lacking"] == ["blk.0.ffn_up.weight"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_tied_head_and_buffers_may_be_left_out(is_tied):
    spares = {"lm_head.weight": BASE["model.embed_tokens.weight"], "model.rotary_emb.inv_freq": gaussian(32)}
    llama_folders.write("base", SETTINGS | {"tie_word_embeddings": is_tied}, BASE | spares)
    safetensors_files.write(Path("out"), {name: t for name, t in BASE.items() if name not in spares})
    result = qdist.run("verify", "out", "--against", "base", "--json")
    assert (result.status, result.json()["lacking"]) == ((0, []) if is_tied else (1, ["lm_head.weight"]))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    sinks.write_sources(folder, row_counts=(64, 64, 64), n_columns=1024)
    return folder


@pytest.mark.parametrize("sink", [sink for sink in sinks.SINKS if sink.name != "npy"], ids=str)
def test_what_each_sink_writes_passes(sources, sink):
    command = sink.command(sources)
    qdist.succeeds(*command)
    reading = sink.options if "--fbtt" in sink.options else ()
    assert qdist.verify("out", "--against", command[1], *reading)["lacking"] == []
