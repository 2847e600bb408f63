"""Every dtype and shape passes through every format unchanged."""

import pytest

from support import catalog, qdist, safetensors_files
from support.folders import snapshot
from support.tensors import BITS, NUMPY_TYPES, SUB_BYTE_BITS, random_bits, small_model


def every_dtype_and_shape():
    tensors = {}
    for dtype in BITS:
        shapes = [(12,), (5, 12), (3, 1, 2, 4, 1, 5), (0,), (4, 0, 3)]
        shapes += (
            [(4, 3), (1,) * 31 + (4,)] if dtype in SUB_BYTE_BITS else [(), (1,), (3, 33), (1,) * 31 + (3,)]
        )
        tensors |= {f"{dtype}.{i}": random_bits(dtype, *shape) for i, shape in enumerate(shapes)}
    return tensors


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_every_dtype_and_shape_goes_there_and_back(form, ranks):
    tensors = form.holdable(every_dtype_and_shape())
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", *form.output("there"), ranks=ranks)
    qdist.convert(form.path("there"), "back.safetensors", ranks=ranks)
    assert safetensors_files.read("back.safetensors") == tensors


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_tensors_of_several_slices_go_there_and_back(form):
    n_elements = 2 * catalog.SLICE_ELEMENTS + 12
    tensors = {dtype: random_bits(dtype, n_elements) for dtype in ("F4", "F6_E2M3", "U8")}
    tensors["stacked"] = random_bits("I8", 3, 5, 1001, 333)
    tensors["kernel"] = random_bits("F16", 701, 350, 3, 3)
    tensors = form.holdable(tensors)
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", *form.output("there"), "--memory", "1M", ranks=2)
    qdist.convert(form.path("there"), "back.safetensors")
    assert safetensors_files.read("back.safetensors") == tensors


@pytest.mark.parametrize("source", catalog.FORMATS, ids=str)
@pytest.mark.parametrize("sink", catalog.PLAIN_FORMATS, ids=str)
def test_any_source_reaches_any_sink(source, sink):
    tensors = {name: tensor for name, tensor in small_model().items() if tensor.dtype != "BF16"}
    source.write(source.path("in"), tensors)
    qdist.convert(source.path("in"), *sink.output("out"))
    assert sink.read(sink.path("out")) == tensors


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_a_checkpoint_without_tensors_goes_there_and_back(form):
    safetensors_files.write("in.safetensors", {})
    qdist.convert("in.safetensors", *form.output("there"), ranks=2)
    qdist.convert(form.path("there"), "back.safetensors")
    assert safetensors_files.read("back.safetensors") == {}


def test_written_tensors_are_aligned_to_their_dtype():
    safetensors_files.write("in.safetensors", {dtype: random_bits(dtype, 3) for dtype in NUMPY_TYPES})
    qdist.convert("in.safetensors", "out.safetensors")
    header, start = safetensors_files.read_header("out.safetensors")
    offsets = {dtype: start + header[dtype]["data_offsets"][0] for dtype in NUMPY_TYPES}
    assert [dtype for dtype, offset in offsets.items() if offset % (BITS[dtype] // 8)] == []


def test_headers_that_the_real_loader_accepts_are_read():
    header = b'{"__metadata__":null,"b":{"shape":[1],"x":[{}],"data_offsets":[1,5],"dtype":"F32"},'
    header += b'"\\u00e9\\ud83d\\ude00":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'
    safetensors_files.write_raw("in.safetensors", header, b"\x07\x00\x00\x80\x3f")
    qdist.convert("in.safetensors", "out.safetensors")
    values = {
        name: tensor.array.tolist() for name, tensor in safetensors_files.read("out.safetensors").items()
    }
    assert values == {"b": [1.0], "é😀": 7}


def test_an_archive_of_an_archive_is_the_same_archive():
    safetensors_files.write("in.safetensors", small_model())
    qdist.convert("in.safetensors", "first.qd")
    qdist.convert("first.qd", "second.qd")
    assert snapshot("second.qd") == snapshot("first.qd")
