"""The Python package gives what `qdist restore` writes."""

import multiprocessing
import operator
import os
import pickle
import threading
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support import llama_folders, safetensors_files
from support.catalog import SCHEMES
from support.python_package import qdist
from support.qdist import convert, inspect, restore
from support.tensors import BITS, NUMPY_TYPES, Tensor, gaussian, random_bits

TENSORS = {
    "table": gaussian(300, 64, dtype="F32"),
    "half": gaussian(130, 48, dtype="F16"),
    "brain": gaussian(96, 80),
    "experts": gaussian(3, 40, 64),
    "scalar": gaussian(dtype="F32"),
    "empty": gaussian(0, 4),
    "größe/1": random_bits("I64", 5),
} | {dtype: random_bits(dtype, 6, 8) for dtype in BITS}
TABLE = TENSORS["table"].array


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    safetensors_files.write(folder / "model.safetensors", TENSORS)
    convert(folder / "model.safetensors", folder / "model.qd")
    return folder / "model.qd"


@pytest.fixture
def archive(path):
    with qdist.open(path) as opened:
        yield opened


@pytest.fixture
def copy(path):
    Path("copy.qd").write_bytes(path.read_bytes())
    return Path("copy.qd")


def assert_same(actual, expected):
    assert Tensor.of(actual) == Tensor.of(expected)


def test_it_is_a_mapping(archive, path):
    listed = inspect(path)["tensors"]
    assert isinstance(archive, Mapping)
    assert list(archive) == [tensor["name"] for tensor in listed]
    assert len(archive) == len(TENSORS)
    assert all(name in archive for name in TENSORS)
    for tensor in listed:
        info = archive.info(tensor["name"])
        assert (info.dtype, list(info.shape)) == (tensor["dtype"], tensor["shape"])
        assert (info.scheme, info.stored_bytes, info.tied_to) == ("none", tensor["bytes"], None)


@pytest.mark.parametrize("name", ["absent", "table\0", "\ud800", "", 0, None, b"table"], ids=ascii)
def test_unknown_names(archive, name):
    assert name not in archive
    assert archive.get(name) is None
    with pytest.raises(KeyError) as raised:
        archive.rows(name, [0])
    assert raised.value.args == (name,)


@pytest.mark.parametrize("name", TENSORS)
def test_every_dtype(archive, name):
    tensor, array = TENSORS[name], archive[name]
    assert array.flags.writeable
    if tensor.dtype not in NUMPY_TYPES:
        assert (array.dtype, array.shape, array.tobytes()) == (np.uint8, (6, BITS[name]), tensor.data)
    else:
        assert Tensor.of(archive.read(name, dtype=NUMPY_TYPES[tensor.dtype])) == tensor
        is_widened = tensor.dtype.startswith(("BF16", "F8"))
        expected = tensor.array.astype(np.float32) if is_widened else tensor.array
        np.testing.assert_array_equal(array, expected, strict=True)
    if array.ndim and len(array):
        assert_same(archive.rows(name, [2, 0, 2]), array[[2, 0, 2]])


@pytest.mark.parametrize("scheme", [*SCHEMES, "tt:rank=4", "tt:rank=4:cores=int8:reorder"])
def test_every_scheme(scheme):
    tensors = {name: TENSORS[name] for name in ("table", "half", "brain", "experts")}
    safetensors_files.write("in.safetensors", tensors)
    report = convert("in.safetensors", "a.qd", "--rule", f"*={scheme}")
    restore("a.qd", "own.safetensors")
    restore("a.qd", "f32.safetensors", "--dtype", "f32")
    own, wide = safetensors_files.read("own.safetensors"), safetensors_files.read("f32.safetensors")
    archive = qdist.open("a.qd")
    for tensor in report["tensors"]:
        name, ids = tensor["name"], [[2, 1], [0, 2]]
        assert archive.info(name).scheme == tensor["scheme"]
        assert archive.info(name).rel_error == pytest.approx(tensor["rel_error"], rel=1e-4)
        for expected in own[name].array, wide[name].array:
            assert_same(archive.read(name, dtype=expected.dtype), expected)
            assert_same(archive.rows(name, ids, dtype=expected.dtype), expected[np.array(ids)])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("I64", "float32"), ("table", "float64"), ("table", ">f4"), ("half", ml_dtypes.bfloat16)],
)
def test_other_dtypes_are_refused(archive, name, dtype):
    with pytest.raises(TypeError, match="astype"):
        archive.read(name, dtype=dtype)


@pytest.mark.parametrize(
    "ids",
    [
        7,
        [],
        (3, 299),
        range(0, 300, 7),
        np.zeros((2, 0), int),
        np.arange(24, dtype=np.uint8).reshape(2, 3, 4).T,
        np.arange(20, dtype=">i4")[::-3],
        np.array([5], np.uint64),
    ],
)
def test_ids_of_any_kind(archive, ids):
    assert_same(archive.rows("table", ids), TABLE[np.asarray(ids, np.int64)])


def test_bad_ids(archive):
    for ids in [300], [0, -1], [2**63], [2**62]:
        with pytest.raises(IndexError, match=str(ids[-1])):
            archive.rows("table", ids)
    for ids in [1.0], [True], ["1"], slice(2), None, [2**70]:
        with pytest.raises(TypeError, match="integers"):
            archive.rows("table", ids)


def test_pooling(archive):
    reader, ids, weights = archive.reader("table"), [4, 9, 4, 299], [0.5, 2, -1, 3]
    rows, zeros = TABLE[ids], np.zeros(64, np.float32)
    weighted = rows * np.float32(weights)[:, None]
    assert_same(reader.pool(ids, [0, 3, 3]), [rows[:3].sum(0), zeros, rows[3]])
    assert_same(reader.pool(ids, [0, 4], weights=weights), [weighted.sum(0), zeros])
    assert_same(reader.pool([ids[:2], ids[2:]], mode="mean"), rows.reshape(2, 2, 64).mean(1))
    assert reader.pool([], []).shape == (0, 64)
    for saying, options in [
        ("offsets", {}),
        ("offset", {"offsets": [0, 5]}),
        ("offset", {"offsets": [0, 3, 2]}),
        ("weights", {"offsets": [0], "weights": [1]}),
        ("max", {"offsets": [0], "mode": "max"}),
    ]:
        with pytest.raises(ValueError, match=saying):
            reader.pool(ids, **options)
    with pytest.raises(TypeError, match="float32"):
        archive.reader("half").pool(ids, [0])


def test_the_cache(archive):
    reader = archive.reader("brain", cache_bytes=16384)
    ids = np.tile([1, 5, 9], 20)
    for _ in range(10):
        assert_same(reader.rows(ids), archive["brain"][ids])
    cache = reader.cache_info()
    assert (cache.hits + cache.misses, cache.rows) == (600, 3)
    assert cache.hit_rate > 0.5
    assert 3 * 80 * 4 <= cache.max_rows * 80 * 4 <= cache.max_bytes <= 16384
    assert archive.reader("brain").cache_info().hit_rate == 0
    with pytest.raises(ValueError, match="cache_bytes"):
        archive.reader("brain", cache_bytes=-1)


def test_files_that_are_no_archive(copy, path):
    with pytest.raises(FileNotFoundError):
        qdist.open("absent.qd")
    with pytest.raises(IsADirectoryError):
        qdist.open(".")
    os.truncate(copy, 5000)
    os.mkfifo("pipe")
    for other in copy, Path("pipe"), path.with_suffix(".safetensors"):
        with pytest.raises(qdist.ArchiveError, match=other.name):
            qdist.open(other)


def test_damage_shows_on_first_use(copy):
    data = bytearray(copy.read_bytes())
    data[data.index(TENSORS["table"].data)] ^= 1
    copy.write_bytes(data)
    archive = qdist.open(copy)
    assert "table" in archive
    for read in archive.read, lambda name: archive.rows(name, [0]):
        with pytest.raises(qdist.ArchiveError, match="table"):
            read("table")
    assert Tensor.of(archive["half"]) == TENSORS["half"]
    assert (qdist.open(copy, verify=False)["table"] != TABLE).sum() == 1


@pytest.mark.parametrize("stores_head", [False, True])
def test_rows_of_a_tied_head(stores_head: bool) -> None:
    weights = llama_folders.tensors(
        llama_folders.config(n_layers=1, tie_word_embeddings=not stores_head), "F32"
    )
    llama_folders.write("llama", llama_folders.config(n_layers=1, tie_word_embeddings=True), weights)
    convert("llama", "llama.qd")
    owner = "lm_head.weight" if stores_head else "model.embed_tokens.weight"
    with qdist.open("llama.qd") as archive:
        assert_same(archive.rows("lm_head.weight", [0, 17]), weights[owner].array[[0, 17]])
        assert archive.info("lm_head.weight").name == owner
        assert set(archive) == set(weights)


def test_side_files(archive):
    files = {"config.json": b'{"model_type": "side"}', "tokenizer.model": b"a\0b\xff\0", "merges.txt": b""}
    Path("folder").mkdir()
    safetensors_files.write("folder/model.safetensors", {"table": TENSORS["table"]})
    for name, content in files.items():
        Path("folder", name).write_bytes(content)
    convert("folder", "a.qd")
    assert qdist.open("a.qd").files == files
    assert archive.files == {}

    Path("b.qd").write_bytes(Path("a.qd").read_bytes().replace(b'"side"', b'"site"'))
    damaged = qdist.open("b.qd", verify=False).files
    assert "config.json" in damaged
    assert damaged.get("absent") is None
    with pytest.raises(qdist.ArchiveError, match=r"config\.json"):
        damaged["config.json"]


def test_names_in_messages_cannot_steer_a_terminal():
    safetensors_files.write("in.safetensors", {"ö\x1b[2J\n": TENSORS["table"]})
    convert("in.safetensors", "a.qd")
    with pytest.raises(IndexError) as raised:
        qdist.open("a.qd").rows("ö\x1b[2J\n", [300])
    assert r"'ö\x1b[2J\n'" in str(raised.value)


def is_mapped(path):
    return str(path.resolve()) in Path("/proc/self/maps").read_text()


def test_arrays_and_readers_outlive_the_archive(copy):
    with qdist.open(os.fsencode(copy)) as archive:
        array, reader = archive.rows("table", range(300)), archive.reader("table")
    archive.close()
    with pytest.raises(ValueError, match="closed"):
        archive["table"]
    assert_same(reader.read(), TABLE)
    assert is_mapped(copy)
    del reader
    assert not is_mapped(copy)
    assert_same(array, TABLE)


def test_closing_under_threads(archive):
    ids, started = np.arange(9000) % 300, threading.Barrier(5, timeout=60)

    def look_up():
        started.wait()
        while True:
            assert np.array_equal(archive.rows("table", ids), TABLE[ids])

    with ThreadPoolExecutor(4) as pool:
        lookups = [pool.submit(look_up) for _ in range(4)]
        started.wait()
        try:
            for _ in range(5):
                archive.rows("table", ids)
        finally:
            archive.close()
    assert all("closed" in str(lookup.exception()) for lookup in lookups)


def test_pickles_hold_the_path(copy):
    archive = qdist.open(copy)
    os.chdir("/")
    pickled = pickle.dumps((archive, archive.reader("brain", dtype=ml_dtypes.bfloat16, cache_bytes=16384)))
    assert len(pickled) < 2000
    archive, reader = pickle.loads(pickled)
    assert_same(archive["table"], TABLE)
    assert Tensor.of(reader.read()) == TENSORS["brain"]
    assert reader.cache_info().max_rows > 0


def test_a_replaced_archive_is_never_taken_for_the_old_one(copy, path):
    archive = qdist.open(copy)
    reader = archive.reader("table")
    assert archive.fingerprint == qdist.open(path).fingerprint
    convert(path.with_suffix(".safetensors"), copy, "--force", "--rule", "table=int4", "--include", "table")
    assert archive.fingerprint != qdist.open(copy).fingerprint
    assert_same(deepcopy(archive)["table"], TABLE)
    assert_same(deepcopy(reader).read(), TABLE)
    for stale in archive, reader:
        with pytest.raises(qdist.ArchiveError, match="no longer"):
            pickle.loads(pickle.dumps(stale))


def test_spawned_workers(archive):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(archive.rows, "table", [9, 2]).result(60), TABLE[[9, 2]])
        assert_same(pool.submit(archive.reader("table").pool, [[9]]).result(60), TABLE[[9]])
        assert isinstance(pool.submit(operator.getitem, archive, "absent").exception(60), KeyError)
        assert isinstance(pool.submit(qdist.open, __file__).exception(60), qdist.ArchiveError)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forking_while_a_thread_uses_the_cache(archive):
    reader, expected = archive.reader("brain", cache_bytes=16384), archive["brain"]
    ids, stop = np.arange(9000) % 96, threading.Event()

    def look_up():
        while not stop.is_set():
            reader.rows(ids)

    def child():
        before = reader.cache_info()
        assert_same(reader.rows(ids), expected[ids])
        after = reader.cache_info()
        assert after.hits + after.misses == before.hits + before.misses + len(ids)

    with ThreadPoolExecutor(1) as pool:
        lookup = pool.submit(look_up)
        try:
            for _ in range(10):
                process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
                process.start()
                process.join(60)
                assert process.exitcode == 0
        finally:
            stop.set()
    lookup.result()
