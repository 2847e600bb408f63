"""GGUF as a source and a sink, judged by llama.cpp's Python package."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from support import gguf_files, llama_folders, qdist, safetensors_files, torch_files
from support.folders import file_names, flip_bit
from support.gguf_files import BLOCK_SCHEMES
from support.qdist import WRONG_USAGE
from support.tensors import Tensor, gaussian, relative_error

Q, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.down_proj.weight"
MIXTRAL = llama_folders.config(ffn=256, model_type="mixtral", num_local_experts=3, num_experts_per_tok=2)


def floats(*shape, seed=0):
    return gaussian(*shape, dtype="F32", seed=seed).array


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES)
def test_the_package_decodes_each_type_as_qdist_does(scheme):
    arrays = {"a.weight": floats(70, 768), "b.weight": floats(3, 5, 256), "zeros.weight": 0 * floats(2, 256)}
    gguf_files.write("in.gguf", arrays)
    report = qdist.convert("in.gguf", "out.gguf", "--scheme", scheme, "--pure", ranks=2)
    decoded = gguf_files.values("out.gguf")
    assert gguf_files.types("out.gguf") == dict.fromkeys(arrays, scheme)
    errors = {name: relative_error(decoded[name], array) for name, array in arrays.items()}
    assert qdist.column(report, "rel_error") == pytest.approx(errors, rel=1e-3)
    assert qdist.column(qdist.verify("out.gguf", "--against", "in.gguf"), "rel_error") == pytest.approx(
        errors, rel=1e-3
    )
    qdist.convert("out.gguf", "back.safetensors")
    for name, tensor in safetensors_files.read("back.safetensors").items():
        np.testing.assert_array_equal(tensor.array, decoded[name])


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES[:5])
def test_it_reads_what_the_package_quantized_and_warns_before_rounding_again(scheme):
    gguf_files.write("in.gguf", {"w.weight": (floats(40, 256), scheme)})
    qdist.convert("in.gguf", "out.safetensors")
    np.testing.assert_array_equal(
        safetensors_files.read("out.safetensors")["w.weight"].array, gguf_files.values("in.gguf")["w.weight"]
    )
    assert "second time" in qdist.convert("in.gguf", "out.gguf", "--scheme", "q4_k")["notes"][0]


def test_a_file_comes_back_from_an_archive_byte_for_byte():
    def describe(writer):
        writer.add_file_type(7)
        writer.add_quantization_version(2)
        writer.add_array("words", ["a", "", "é"])
        writer.add_float64("wide", 1.5)

    arrays = {"w.weight": (floats(9, 64), "q8_0"), "n_norm.weight": floats(5), "ids": np.int32([1, 2, 3])}
    gguf_files.write("in.gguf", arrays, prepare=describe)
    qdist.convert("in.gguf", "kept.qd")
    qdist.restore("kept.qd", "back")
    assert Path("back").read_bytes() == Path("in.gguf").read_bytes()


def test_another_alignment_is_read_and_becomes_32():
    arrays = {"a.weight": floats(3, 5), "b.weight": floats(7, 3)}
    gguf_files.write("in.gguf", arrays, prepare=lambda writer: writer.add_custom_alignment(4096))
    qdist.convert("in.gguf", "out.gguf")
    assert "general.alignment" not in gguf_files.entries("out.gguf")
    np.testing.assert_equal(gguf_files.values("out.gguf"), arrays)


@pytest.mark.parametrize("memory", ["64MiB", "600KiB"])
def test_queries_and_keys_are_permuted_within_each_head(memory):
    tensors = llama_folders.write("model", llama_folders.config(1, width=1056, ffn=32, head_dim=200))
    qdist.convert("model", "out.gguf", "--memory", memory, "--scheme", "f32")
    stored = gguf_files.values("out.gguf")
    for kind, is_permuted in ("q", True), ("k", True), ("v", False):
        source = tensors[f"model.layers.0.self_attn.{kind}_proj.weight"].cast("F32").array
        permuted = source.reshape(-1, 2, 100, 1056).swapaxes(1, 2).reshape(source.shape)
        np.testing.assert_array_equal(
            stored[f"blk.0.attn_{kind}.weight"], permuted if is_permuted else source
        )
    assert not any(
        qdist.column(qdist.verify("out.gguf", "--against", "model", "--memory", memory), "rel_error").values()
    )


def test_every_way_to_a_file_gives_the_same_bytes():
    tensors = llama_folders.write("model", MIXTRAL)
    llama_folders.write("fused", MIXTRAL, llama_folders.fuse_experts(tensors))
    qdist.convert("model", "first.gguf", "--scheme", "q4_k_m")
    qdist.convert("model", "floats.gguf")
    qdist.convert("model", "blocks.qd", "--scheme", "q4_k_m")
    qdist.convert("fused", "fused.qd")
    qdist.convert("fused", "torch", "--to", "hf-bin")
    ways = [("model", {"ranks": 3}), ("model", {"env": {"QDIST_ISA": "scalar"}})]
    for source, options in ways + [(name, {}) for name in ("fused", "fused.qd", "torch", "floats.gguf")]:
        qdist.convert(source, "again.gguf", "--scheme", "Q4_K_M", "--force", **options)
        assert gguf_files.entries("again.gguf") == gguf_files.entries("first.gguf"), source
        np.testing.assert_equal(gguf_files.values("again.gguf"), gguf_files.values("first.gguf"), source)
    assert not any("second" in note for note in qdist.convert("blocks.qd", "exported.gguf")["notes"])
    assert Path("exported.gguf").read_bytes() == Path("first.gguf").read_bytes()
    assert max(qdist.column(qdist.verify("first.gguf", "--against", "fused"), "rel_error").values()) < 0.08


def test_fp8_weights_are_scaled():
    tensors = llama_folders.tensors(llama_folders.config())
    codes, scales = Tensor.of(floats(256, 256) * 1000).cast("F8_E4M3"), np.float32([[1, 2], [4, 8]])
    settings = llama_folders.config(
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    name = "model.layers.0.self_attn.o_proj.weight"
    llama_folders.write("model", settings, tensors | {name: codes, f"{name}_scale_inv": Tensor.of(scales)})
    expected = codes.cast("F32").array * np.kron(scales, np.ones((128, 128)))
    for options in [], ["--scheme", "q8_0"]:
        qdist.convert("model", "out.gguf", "--force", *options)
        assert relative_error(gguf_files.values("out.gguf")["blk.0.attn_output.weight"], expected) < 0.006


@pytest.mark.parametrize("options", ["--to gguf", "--to hf --scheme int4", "--to qd --scheme bf16"])
def test_an_fp8_weight_without_its_scales_is_refused(options):
    settings = llama_folders.config(quantization_config={"quant_method": "fp8"})
    tensors = llama_folders.tensors(settings)
    llama_folders.write("model", settings, tensors | {Q: tensors[Q].cast("F8_E4M3")})
    qdist.refuses("convert", "model", "out", *options.split(), saying=[Q, "no scales"])


def test_rules_take_either_name_and_override_the_mix():
    llama_folders.write("model")
    rules = ["--rule", "output.weight=Q8_0", "--rule", "*layers.1.mlp.down*=q4_0", "--rule", "blk.0.*=f16"]
    qdist.convert("model", "out.gguf", "--scheme", "q5_k_m", *rules)
    expected = {
        "output": "q8_0",
        "blk.1.ffn_down": "q4_0",
        "blk.0.attn_v": "f16",
        "blk.0.attn_norm": "f32",
        "blk.1.attn_v": "q6_k",
    }
    assert {name: gguf_files.types("out.gguf")[f"{name}.weight"] for name in expected} == expected


def test_splits_replace_their_older_set_and_any_of_them_is_a_source():
    llama_folders.write("model")
    qdist.convert("model", "whole.gguf", "--scheme", "q8_0")
    Path("out").mkdir()
    Path("out/m-notes.txt").write_text("mine")
    command = ["convert", "model", "out/m.gguf", "--scheme", "q8_0", "--shard-size"]
    qdist.succeeds(*command, "300KB")
    qdist.refuses(*command, "700KB", saying="--force")
    assert "m-00001-of-00002.gguf" in qdist.succeeds(*command, "700KB", "--force", ranks=2).stderr
    assert file_names("out") == {"m-notes.txt", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"}
    assert qdist.succeeds(*command, "700KB", "--resume", "--json").json()["was_complete"]
    qdist.convert("out/m-00002-of-00002.gguf", "joined.gguf")
    assert Path("joined.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    qdist.refuses(
        "convert",
        "out/m-00001-of-00002.gguf",
        "out/m.gguf",
        "--shard-size",
        "1GB",
        "--force",
        saying="is the input",
    )
    Path("out/m-00001-of-00002.gguf").unlink()
    qdist.refuses("inspect", "out/m-00002-of-00002.gguf", saying=["m-00001-of-00002.gguf", "missing"])
    qdist.succeeds(*command, "1GB", "--force")
    assert file_names("out") == {"m-notes.txt", "m.gguf"}


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k", "q6_k"])
def test_both_forms_of_imatrix_lower_each_experts_weighted_error(scheme):
    tensors = llama_folders.write("model", MIXTRAL)
    name = "blk.1.ffn_down_exps.weight"
    sums = {name: np.exp(floats(3, 256) * 100)}
    gguf_files.write_imatrix("new.gguf", sums)
    gguf_files.write_older_imatrix("old.dat", sums)
    qdist.convert("model", "floats.gguf")
    qdist.convert("model", "plain.gguf", "--scheme", scheme)
    assert "not in the imatrix" in str(
        qdist.convert("model", "a.gguf", "--scheme", scheme, "--imatrix", "new.gguf", ranks=2)["notes"]
    )
    qdist.convert("floats.gguf", "b.gguf", "--scheme", scheme, "--imatrix", "old.dat")
    plain, first, second = (gguf_files.values(path)[name] for path in ("plain.gguf", "a.gguf", "b.gguf"))
    np.testing.assert_array_equal(first, second)
    for i, weights in enumerate(np.sqrt(sums[name])):
        source = tensors[f"model.layers.1.mlp.experts.{i}.down_proj.weight"].cast("F32").array * weights
        assert relative_error(first[i] * weights, source) < 0.9 * relative_error(plain[i] * weights, source)


@pytest.mark.parametrize(
    ("sums", "saying"),
    [
        ({"blk.0.attn_q.weight": np.ones(100)}, ["q_proj", "256 columns"]),
        ({"blk.0.attn_q.weight": np.full(256, np.nan)}, ["attn_q", "nan"]),
        ({"other.weight": np.ones(256)}, ["none of the model's"]),
    ],
)
def test_a_wrong_imatrix_is_refused(sums, saying):
    llama_folders.write("model")
    gguf_files.write_older_imatrix("i.dat", sums)
    qdist.refuses(
        "convert", "model", "out.gguf", "--scheme", "q4_k", "--imatrix", "i.dat", saying=["i.dat", *saying]
    )


@pytest.mark.parametrize(
    ("settings", "saying"),
    [
        ({"model_type": "whisper"}, ["config.json", "whisper", "qdist families"]),
        ({"hidden_act": "gelu"}, ["gelu", "silu"]),
        ({"rope_scaling": {"type": "axial"}}, ["axial", "yarn"]),
        ({"rope_scaling": {"type": "longrope"}}, ["longrope", "long_factor"]),
        ({"num_hidden_layers": 3}, ["blk.2.", "whole model"]),
        ({"num_hidden_layers": 1}, ["layers.1.", "--exclude"]),
        ({"num_key_value_heads": 4}, ["k_proj", "[128,256]", "[256,256]"]),
        ({"hidden_size": None}, ["config.json", "hidden_size"]),
        ({"rope_theta": "500000"}, ["rope_theta", "quotes"]),
        ({"max_position_embeddings": "512"}, ["max_position_embeddings"]),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 0}}, ["factor", "above 0"]),
        ({"model_type": "qwen3_moe", "num_experts": 2}, ["norm_topk_prob"]),
        (
            {"model_type": "qwen3_moe", "num_experts": 2, "norm_topk_prob": True, "mlp_only_layers": [0]},
            ["mlp_only_layers"],
        ),
    ],
)
def test_a_model_that_llama_cpp_would_get_wrong_is_refused(settings, saying):
    llama_folders.write(
        "model", llama_folders.config() | settings, llama_folders.tensors(llama_folders.config())
    )
    qdist.refuses("convert", "model", "out.gguf", saying=saying)


@pytest.mark.parametrize("twin", ["block_sparse_moe.experts.2.w3", "mlp.experts.02.up_proj"])
def test_an_expert_under_two_names_does_not_stand_for_a_missing_one(twin: str) -> None:
    tensors = llama_folders.tensors(MIXTRAL)
    tensors[f"model.layers.0.{twin}.weight"] = tensors.pop("model.layers.0.mlp.experts.1.up_proj.weight")
    llama_folders.write("model", MIXTRAL, tensors)
    qdist.refuses("convert", "model", "out.gguf", saying=[twin, "experts.2.up_proj", "missing"])


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--scheme", "int4"], ["int4", "q4_k_m"]),
        (["--scheme", "q4_k_m", "--max-error", "0.1"], ["fixed mix"]),
        (["--scheme", "q4_k", "--rule", "*experts.1.up*=q8_0"], ["ffn_up_exps", "--rule"]),
        (["--exclude", "*experts.2.*"], ["experts.2", "one tensor"]),
        (["--exclude", "*layers.1.self_attn*"], ["layers.1.self_attn", "needs it"]),
        (["--no-pad"], ["--no-pad"]),
        (["--scheme", "q4_k_l"], ["unknown", "q4_k_m"]),
        (["--pure"], ["--pure", "--scheme"]),
        (["--types-from", "a.gguf", "--scheme", "q4_k,q8_0", "--max-error", "0.1"], ["drop one"]),
        (["--scheme", "q8_0", "--activations", "int8"], ["--activations"]),
    ],
)
def test_options_that_gguf_cannot_follow_are_refused(options, saying):
    llama_folders.write("model", MIXTRAL)
    qdist.refuses("convert", "model", "out.gguf", *options, saying=saying, status=WRONG_USAGE)


def test_a_tied_model_may_store_either_name():
    settings = llama_folders.config(tie_word_embeddings=True, max_position_embeddings=512.0)
    tensors = llama_folders.tensors(llama_folders.config())
    table = tensors.pop("model.embed_tokens.weight")
    del tensors["lm_head.weight"]
    for name in "model.embed_tokens.weight", "lm_head.weight":
        llama_folders.write(name, settings, tensors | {name: table})
        qdist.convert(name, "out.gguf", "--force")
        qdist.verify("out.gguf", "--against", name)
        values = gguf_files.values("out.gguf")
        assert "output.weight" not in values
        np.testing.assert_array_equal(values["token_embd.weight"], table.cast("F32").array)
    assert gguf_files.entries("out.gguf")["llama.context_length"] == 512


@pytest.mark.parametrize("name", [Q, "model.layers.0.mlp.experts.down_proj"])
def test_a_rearranged_tied_name_is_checked_without_its_owner(name):
    tensors = llama_folders.fuse_experts(llama_folders.tensors(MIXTRAL))
    llama_folders.write("model", MIXTRAL, tensors)
    for path in Path("model").glob("*.safetensors*"):
        path.unlink()
    views = {
        key: torch_files.view(torch_files.storage(key, t.array.size, t.dtype), t.shape, dtype=t.dtype)
        for key, t in tensors.items()
    }
    storages = {key: tensor.data for key, tensor in tensors.items()}
    torch_files.write_zip("model/pytorch_model.bin", {"ema": views[name]} | views, storages)
    assert qdist.column(qdist.convert("model", "in.qd"), "tied_to") == {name: "ema"}
    qdist.convert("in.qd", "whole.gguf", "--exclude", "ema")
    flip_bit("in.qd", Path("in.qd").read_bytes().index(tensors[name].data[:64]))
    qdist.refuses("convert", "in.qd", "out.gguf", "--exclude", "ema", saying=[name, "checksum"])


def test_a_cut_or_foreign_file_is_refused():
    gguf_files.write("in.gguf", {"w.weight": floats(8, 32)})
    whole = Path("in.gguf").read_bytes()
    for length, saying in (6, "header"), (60, "header"), (len(whole) - 1, "w.weight"):
        Path("in.gguf").write_bytes(whole[:length])
        qdist.refuses("inspect", "in.gguf", saying=["in.gguf", saying, "truncated"])
    gguf_files.write("in.gguf", {"w.weight": (np.zeros((8, 40), np.uint8), "q8_1")})
    qdist.refuses("inspect", "in.gguf", saying=["w.weight", "type 9", "llama-quantize"])
    gguf_files.write("in.gguf", {"w.weight": floats(8, 32)}, endianess=gguf.GGUFEndian.BIG)
    qdist.refuses("inspect", "in.gguf", saying="big-endian")


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_value_that_blocks_cannot_hold_is_named(value):
    tensors = llama_folders.tensors(llama_folders.config())
    llama_folders.write("model", weights=tensors | {DOWN: tensors[DOWN].with_value((7, 300), value)})
    qdist.refuses(
        "convert", "model", "out.gguf", "--scheme", "q4_k_m", saying=[DOWN, "row 7, column 300"], ranks=2
    )


def test_verify_tells_another_model():
    llama_folders.write("model")
    llama_folders.write("other", weights=llama_folders.tensors(llama_folders.config(), seed=1))
    qdist.convert("model", "out.gguf", "--scheme", "q4_k_m")
    qdist.assert_failed(qdist.run("verify", "out.gguf", "--against", "other"), "differs")
    assert qdist.verify("out.gguf", "--against", "model")["ok"]
