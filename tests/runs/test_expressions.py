"""Seeded random tensor expressions, against NumPy. support/evaluate.c builds and reads them."""

import itertools
import json
import math
import random
import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from support import qdist, safetensors_files
from support.archive_reader import Archive
from support.tensors import NUMPY_TYPES, Tensor, gaussian

DRIVER = Path(qdist.BINARY).parent / "tests/evaluate"
FLOATS = ["F32", "BF16", "F16"]
BIG_ENDIAN = 1


@dataclass
class Node:
    description: dict
    array: np.ndarray


def node(op, array, *inputs, **fields):
    form = {"dtype": Tensor.of(array.reshape(-1)[:0]).dtype, "shape": list(array.shape)}
    return Node({"op": op, "inputs": [each.description for each in inputs]} | form | fields, array)


def picked(flat, offset, counts, strides):
    grids = np.indices(counts, sparse=True)
    return flat[offset + sum(grid * stride for grid, stride in zip(grids, strides, strict=True))]


def dense_strides(shape):
    return [math.prod(shape[i + 1 :]) for i in range(len(shape))]


class Maker:
    """Each maker takes the shape and dtype that its result must have."""

    def __init__(self, seed):
        self.random, self.numbers, self.data = random.Random(seed), np.random.default_rng(seed), bytearray()

    def cuts(self, length, most):
        inner = self.random.sample(range(1, length), min(length - 1, self.random.randint(0, most)))
        return [0, *sorted(inner), length]

    def put(self, content):
        self.data += bytes(self.random.randrange(5)) + content
        return len(self.data) - len(content)

    def box(self, array, ranges, is_dense):
        block = array[tuple(slice(*each) for each in ranges)]
        order = list(range(block.ndim)) if is_dense else self.random.sample(range(block.ndim), block.ndim)
        stored = np.ascontiguousarray(block.transpose(order))
        flags = BIG_ENDIAN * (self.random.random() < 0.15)
        content = (stored.view(f"u{array.itemsize}").byteswap() if flags else stored).tobytes()
        strides = [dense_strides(stored.shape)[order.index(axis)] for axis in range(block.ndim)]
        where = {"offset": self.put(content), "bytes": len(content), "crc": zlib.crc32(content)}
        return where | {
            "origin": [a for a, _ in ranges],
            "extent": block.shape,
            "strides": strides,
            "flags": flags,
        }

    def stored(self, shape, dtype, depth=0, layout=None):
        array = (self.numbers.standard_normal(shape) * (40 if dtype[0] == "I" else 1)).astype(
            NUMPY_TYPES[dtype]
        )
        layout = layout or self.random.choice(["plain", "dense", "strided"])
        if layout == "plain":
            return node("stored", array, offset=self.put(array.tobytes()))
        grid = itertools.product(
            *(itertools.pairwise(self.cuts(n, self.random.choice([0, 2]))) for n in shape)
        )
        return node("stored", array, boxes=[self.box(array, ranges, layout == "dense") for ranges in grid])

    def factors(self, n):
        small = [d for d in range(2, min(n, 64)) if n % d == 0]
        if not small or self.random.random() < 0.4:
            return [n]
        first = self.random.choice(small)
        return self.random.sample([first, n // first], 2)

    def view(self, shape, dtype, depth):
        """Splits axes, transposes them, and perhaps cuts, steps or repeats."""
        counts = [factor for n in shape for factor in self.factors(n)]
        is_permutation = self.random.random() < 0.5
        steps = [1 if is_permutation else self.random.choice([0, 1, 1, 1, 2]) for _ in counts]
        starts = [0 if is_permutation else self.random.randrange(2) for _ in counts]
        order = self.random.sample(range(len(counts)), len(counts))
        lengths = [starts[i] + (counts[i] - 1) * steps[i] + 1 for i in order]
        units = [dense_strides(lengths)[order.index(i)] for i in range(len(counts))]
        source = self.any(lengths if len(lengths) <= 4 else [math.prod(lengths)], dtype, depth)
        view = {"offset": int(np.dot(starts, units)), "counts": counts}
        view["strides"] = [unit * step for unit, step in zip(units, steps, strict=True)]
        return node("view", picked(source.array.reshape(-1), **view).reshape(shape), source, **view)

    def run(self, shape, dtype, depth):
        """Consecutive elements; integers may be the bytes of other integers."""
        other = self.random.choice(["I8", "I16", "I32"]) if dtype[0] == "I" else dtype
        offset, n, width = self.random.randrange(4), math.prod(shape), np.dtype(NUMPY_TYPES[dtype]).itemsize
        n_rows = -(-(offset + n) * width // (4 * np.dtype(NUMPY_TYPES[other]).itemsize))
        source = self.any([n_rows, 4], other, depth)
        flat = np.frombuffer(source.array.tobytes(), NUMPY_TYPES[dtype])
        return node(
            "view", flat[offset : offset + n].reshape(shape), source, offset=offset, counts=[n], strides=[1]
        )

    def along_an_axis(self, shape, length_of):
        axis = self.random.randrange(len(shape))
        return axis, [*shape[:axis], length_of(shape[axis]), *shape[axis + 1 :]]

    def slice(self, shape, dtype, depth):
        axis, larger = self.along_an_axis(shape, lambda n: n + self.random.randrange(n + 1))
        source, first = self.any(larger, dtype, depth), self.random.randint(0, larger[axis] - shape[axis])
        array = source.array.take(range(first, first + shape[axis]), axis)
        return node("slice", array, source, axis=axis, offset=first, count=shape[axis])

    def concat(self, shape, dtype, depth):
        axis = self.random.randrange(len(shape))
        lengths = [b - a for a, b in itertools.pairwise(self.cuts(shape[axis], 3))]
        pieces = [self.any([*shape[:axis], n, *shape[axis + 1 :]], dtype, depth) for n in lengths]
        if self.random.random() < 0.2:
            empty = self.stored([*shape[:axis], 0, *shape[axis + 1 :]], dtype, layout="plain")
            pieces.insert(self.random.randint(0, len(pieces)), empty)
        return node("concat", np.concatenate([each.array for each in pieces], axis), *pieces, axis=axis)

    def gather(self, shape, dtype, depth):
        axis, other = self.along_an_axis(shape, lambda n: self.random.randint(1, 2 * n))
        steps = self.numbers.choice([1, 1, 1, 0, 7, -3], shape[axis])
        source, indices = self.any(other, dtype, depth), (np.cumsum(steps) % other[axis]).tolist()
        return node("gather", source.array.take(indices, axis), source, axis=axis, indices=indices)

    def fill(self, shape, dtype, depth):
        return node("fill", np.full(shape, -2.5, NUMPY_TYPES[dtype]), shift=-2.5)

    def floats(self, shape, depth):
        source = self.any(shape, self.random.choice(FLOATS), depth)
        return source, source.array.astype(np.float32)

    def map(self, shape, dtype, depth):
        source, values = self.floats(shape, depth)
        exp, scale, shift = (
            int(values.max() < 8 and self.random.random() < 0.3),
            -0.75,
            self.random.choice([0, 1]),
        )
        values = (np.exp(values.astype(np.float64)).astype(np.float32) if exp else values) * np.float32(scale)
        values = (values + np.float32(shift) if shift else values).clip(
            *(np.float32([-65504, 65504]) * (1 if dtype == "F16" else np.inf))
        )
        return node("map", values.astype(NUMPY_TYPES[dtype]), source, exp=exp, scale=scale, shift=shift)

    def sum(self, shape, dtype, depth):
        weights = [1, 0.3, -2][: self.random.randint(1, 3)]
        sources, terms = zip(*(self.floats(shape, depth) for _ in weights), strict=True)
        total = terms[0]
        for weight, term in zip(weights[1:], terms[1:], strict=True):
            total = total + np.float32(weight) * term
        return node("sum", total, *sources, weights=weights)

    def product(self, shape, dtype, depth):
        shared = self.random.choice([1, 3, 70])
        (left, a), (right, b) = self.floats([shape[0], shared], depth), self.floats([shared, shape[1]], depth)
        total = np.zeros(shape, np.float32)
        for k in range(shared):
            total += np.outer(a[:, k], b[k])
        return node("product", total, left, right)

    def any(self, shape, dtype, depth):
        makers = [self.view, self.view, self.run, self.slice, self.concat, self.concat, self.gather]
        makers += [self.fill, self.map] * (dtype in FLOATS) + [self.sum] * (dtype == "F32")
        makers += [self.product] * (dtype == "F32" and len(shape) == 2 and math.prod(shape) < 200_000)
        is_leaf = depth == 0 or self.random.random() < 0.15
        return (self.stored if is_leaf else self.random.choice(makers))(shape, dtype, depth - 1)

    def evaluate(self, nodes, checkpoint="empty.safetensors"):
        """Checks the bytes of the cases that are built, and returns the driver's line for each."""
        safetensors_files.write("empty.safetensors", {})
        Path("data").write_bytes(self.data)
        cases = [each.description | {"cuts": self.cuts(each.array.size, 5)} for each in nodes]
        job = json.dumps({"checkpoint": checkpoint, "data": "data", "cases": cases})
        done = subprocess.run([DRIVER, "out"], input=job, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        lines = done.stdout.splitlines()
        with Path("out").open("rb") as output:
            for case, each, line in zip(cases, nodes, lines, strict=True):
                runs = [] if line.startswith("refused") else list(itertools.pairwise(case["cuts"]))
                for first, end in reversed(runs):
                    expected = each.array.reshape(-1)[first:end].tobytes()
                    assert output.read(len(expected)) == expected, json.dumps(case)[:3000]
        return lines


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("n_cases", "depth", "shapes"),
    [
        (150, 3, [[24], [1, 12], [6, 8], [9, 1], [4, 6, 5], [2, 3, 2, 4]]),
        (6, 2, [[300, 520], [3, 70_000], [70_000, 3], [6, 40, 1100], [200_000]]),
    ],
    ids=["small", "past the buffers"],
)
def test_random_expressions_are_numpys(seed, n_cases, depth, shapes):
    maker = Maker(seed)
    dtypes = [*FLOATS, "F32", "I8", "I16", "I32"]
    nodes = [
        maker.any(maker.random.choice(shapes), maker.random.choice(dtypes), depth) for _ in range(n_cases)
    ]
    states = {line.split()[1] for line in maker.evaluate(nodes)}
    assert states <= {"checked", "unchecked"}


def test_what_only_moves_bytes_stays_a_copy():
    maker = Maker(0)
    nodes = []
    for layout in ["plain", "dense", "strided"] * 10:
        stack, other = (maker.stored([4, 6, 10], "BF16", layout=layout) for _ in range(2))
        expert = node("view", stack.array[2, 3:], stack, offset=150, counts=[30], strides=[1])
        nodes += [expert, node("slice", stack.array[:, :, 2:7], stack, axis=2, offset=2, count=5)]
        nodes += [node("view", expert.array.T, expert, offset=0, counts=[10, 3], strides=[1, 10])]
        nodes += [node("concat", np.concatenate([stack.array, other.array], 1), stack, other, axis=1)]
    assert {line.split()[0] for line in maker.evaluate(nodes)} == {"stored"}


def test_a_permutation_and_padding_check_their_crcs_on_the_way():
    maker = Maker(0)
    matrix = maker.stored([16, 10], "F32", layout="dense")
    view = {"offset": 0, "counts": [2, 4, 2, 10], "strides": [80, 10, 40, 1]}
    heads = node("view", picked(matrix.array.reshape(-1), **view).reshape(16, 10), matrix, **view)
    filler = maker.fill([16, 3], "F32", 0)
    nodes = [heads, node("concat", np.concatenate([heads.array, filler.array], 1), heads, filler, axis=1)]
    assert maker.evaluate(nodes) == ["computed checked -"] * 2
    matrix.description["boxes"][0]["crc"] ^= 1
    assert maker.evaluate(nodes) == ["computed damaged -"] * 2


def test_what_cannot_be_built_is_refused():
    maker = Maker(0)
    a, b, codes = maker.stored([4, 6], "F32"), maker.stored([5, 7], "F32"), maker.stored([4, 6], "I8")
    deep = a
    for _ in range(17):
        deep = node("map", a.array, deep)
    nodes = [
        node("view", a.array, a, offset=1, counts=[24], strides=[1]),
        node("view", a.array, a, offset=0, counts=[2, 12], strides=[2**63, 1]),
        node("slice", a.array, a, axis=1, offset=4, count=3),
        node("gather", a.array, a, axis=0, indices=[0, 4]),
        node("concat", a.array, a, b, axis=0),
        node("concat", a.array, a, codes, axis=0),
        node("sum", a.array, a, b, weights=[1, 1]),
        node("product", a.array, a, b),
        node("map", a.array, codes),
        deep,
    ]
    assert [line.split()[0] for line in maker.evaluate(nodes)] == ["refused"] * len(nodes)


@pytest.mark.parametrize(
    ("scheme", "is_packed_when_cut", "is_packed_when_permuted"),
    [
        ("int4:asym", True, True),
        ("int8", True, True),
        ("q4_k", True, True),
        ("fp8:block=64", True, False),
        ("int8:axis=0:group=48", False, False),
        ("intgemm8:transposed", False, False),
        ("packed16", False, False),
        ("tt:rank=4", False, False),
    ],
)
def test_rows_of_codes_stay_packed_where_they_can(scheme, is_packed_when_cut, is_packed_when_permuted):
    safetensors_files.write("in.safetensors", {"w": gaussian(256, 512, dtype="F32")})
    qdist.convert("in.safetensors", "in.qd", "--scheme", scheme)
    qdist.restore("in.qd", "back.safetensors")
    values = safetensors_files.read("back.safetensors")["w"].array
    views = [
        {"offset": 128, "counts": [64], "strides": [1]},
        {"offset": 0, "counts": [4, 32, 2], "strides": [64, 1, 32]},
    ]
    nodes = [node("rows", picked(values, **view).reshape(-1, 512), name="w", **view) for view in views]
    stored = Archive("in.qd").tensors["w"]["scheme"]
    schemes = [line.split()[2] for line in Maker(0).evaluate(nodes, "in.qd")]
    assert schemes == [
        stored if is_packed else "none" for is_packed in (is_packed_when_cut, is_packed_when_permuted)
    ]
