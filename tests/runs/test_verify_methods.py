"""Files record whether their codes were guided or compensated, and verify takes its margins from that."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from support import gguf_files, llama_folders, qdist, safetensors_files
from support.tensors import Tensor

SETTINGS = llama_folders.config(n_layers=1, ffn=256)
BASE = llama_folders.tensors(SETTINGS)
UP = "model.layers.0.mlp.up_proj.weight"
ENTRY, MARK = "quantize.compensated", "qdist.quantization"
HESSIANS, SUMS = ("--imatrix", "hessians.gguf"), ("--imatrix", "sums.gguf")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    llama_folders.write(folder / "base", SETTINGS, BASE)
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(96, size=512))
    options = "--text", folder / "ids.npy", "--context", "64", "--output", folder / "hessians.gguf"
    qdist.succeeds("calibrate", folder / "base", "--hessians", *options)
    gguf_files.write_imatrix(folder / "sums.gguf", {"blk.0.ffn_down.weight": np.geomspace(1, 1e4, 256)})
    return folder


@pytest.fixture(autouse=True)
def linked_inputs(inputs, tmp_path):
    for name in "base", "hessians.gguf", "sums.gguf":
        (tmp_path / name).symlink_to(inputs / name)


def mark_of(folder):
    (mark,) = {safetensors_files.read_metadata(path).get(MARK) for path in Path(folder).glob("*.safetensors")}
    return mark


def passes(output, ranks=None):
    qdist.verify(output, "--against", "base", ranks=ranks)


def fails(output, source, *saying):
    qdist.assert_failed(qdist.run("verify", output, "--against", source, "-q"), [UP, *saying])


def write_tuned(share):
    values = BASE[UP].cast("F32").array
    noise = np.random.default_rng(0).normal(0, share * values.std(), values.shape)
    llama_folders.write("tuned", SETTINGS, BASE | {UP: Tensor.of(np.float32(values + noise)).cast("BF16")})


def rules(**schemes):
    return [word for name, scheme in schemes.items() for word in ("--rule", f"*.{name}_proj*={scheme}")]


def test_a_compensated_gguf_passes_and_says_so_while_it_has_such_codes():
    types = rules(q="q8_0", k="iq2_xs", v="iq4_nl", o="mxfp4", gate="nvfp4", down="q2_k")
    qdist.convert("base", "a.gguf", "--scheme", "q4_k", *types, *HESSIANS)
    assert gguf_files.entries("a.gguf")[ENTRY] is True
    passes("a.gguf", ranks=2)
    qdist.convert("a.gguf", "kept.qd")
    qdist.convert("kept.qd", "b.gguf")
    assert Path("b.gguf").read_bytes() == Path("a.gguf").read_bytes()
    qdist.convert("a.gguf", "anew.gguf", "--rule", "*norm*=none", "--rule", "*=q5_0")
    assert ENTRY not in gguf_files.entries("anew.gguf")


@pytest.mark.parametrize("scheme", ["q4_k", "q4_0"])
def test_a_compensated_gguf_shows_damage_and_another_source(scheme):
    qdist.convert("base", "a.gguf", "--scheme", scheme, *HESSIANS)
    write_tuned(0.2 if scheme == "q4_k" else 0.4)
    fails("a.gguf", "tuned")
    (up,) = (t.data for t in gguf.GGUFReader("a.gguf", "r+").tensors if t.name == "blk.0.ffn_up.weight")
    blocks = up[9].reshape(-1, gguf.GGML_QUANT_SIZES[gguf_files.type_of(scheme)][1])
    blocks[:, 2 if scheme == "q4_0" else 16 :] ^= 0xFF
    up.flush()
    fails("a.gguf", "base", "row 9,")
    blocks[:, 2 if scheme == "q4_0" else 16 :] ^= 0xFF
    up[3, : blocks.shape[1]] = 0
    up.flush()
    fails("a.gguf", "base", "row 3, column 0")


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_a_compensated_archive_passes_its_method_on(scheme):
    qdist.convert("base", "a.qd", "--rule", f"*_proj*={scheme}", *HESSIANS)
    qdist.convert("a.qd", "folder", "--to", "hf")
    assert mark_of("folder") == "compensated"
    passes("folder")
    if scheme == "fp8":
        return
    qdist.convert("a.qd", "a.gguf")
    assert gguf_files.entries("a.gguf")[ENTRY] is True
    passes("a.gguf")


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_compensated_fp4_keeps_its_method_through_every_form(scheme):
    qdist.convert("base", "folder", "--to", "hf", "--scheme", scheme, *HESSIANS)
    passes("folder")
    qdist.convert("folder", "bare.qd")
    qdist.convert("bare.qd", "a.gguf")
    passes("a.gguf")
    write_tuned(0.5)
    fails("a.gguf", "tuned")
    qdist.convert("a.gguf", "back", "--to", "hf", "--scheme", scheme)
    assert mark_of("back") == "compensated"


def test_guided_nvfp4_passes_as_a_gguf():
    qdist.convert("base", "folder", "--to", "hf", "--scheme", "nvfp4", *SUMS)
    qdist.convert("folder", "a.gguf")
    assert ENTRY not in gguf_files.entries("a.gguf")
    passes("a.gguf")
    write_tuned(0.01)
    fails("a.gguf", "tuned")


def test_a_mark_is_replaced_with_the_codes():
    qdist.convert("base", "plain", "--to", "hf", "--scheme", "int8")
    qdist.convert("plain", "guided", "--to", "hf", *rules(down="int4"), *SUMS)
    qdist.convert("guided", "anew", "--to", "hf", "--scheme", "fp8")
    assert list(map(mark_of, ["plain", "guided", "anew"])) == [
        "round-to-nearest",
        "guided",
        "round-to-nearest",
    ]


def test_only_a_guided_folder_may_clip():
    def clip(folder):
        for path in Path(folder).glob("*.safetensors"):
            tensors, metadata = safetensors_files.read(path), safetensors_files.read_metadata(path)
            if scales := tensors.get(UP + "_scale"):
                values = scales.cast("F32").array.copy()
                values[9, 0] *= 0.4
                safetensors_files.write(
                    path, tensors | {UP + "_scale": Tensor.of(values).cast(scales.dtype)}, metadata
                )

    for folder, options in ("plain", ()), ("guided", SUMS):
        qdist.convert("base", folder, "--to", "hf", "--scheme", "int4:group=32", *options)
        clip(folder)
    passes("guided")
    fails("plain", "base", "row 9, column 0")
