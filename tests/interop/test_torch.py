"""Torch reads what qdist writes, and qdist reads what torch saves."""

import argparse
import collections
import enum
import io
import os
import random
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support import qdist, torch_files

torch.set_num_threads(1)

Pair = collections.namedtuple("Pair", ["first", "second"])


class Holder:
    class Mode(enum.Enum):
        FAST = 1

    def __init__(self, tensor):
        self.tensor, self.itself = tensor, self


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(80, 64)
        self.recurrent = nn.GRU(64, 64)
        self.norm = nn.BatchNorm1d(64)
        self.head = nn.Linear(64, 80, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", torch.randn(64), persistent=False)
        self.offset = torch.randn(128)[::2]

    def forward(self, tokens):
        return self.head(self.norm(self.recurrent(self.embed(tokens))[0]) * self.scratch + self.offset)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def raw(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def outline(value, open_ids=()):
    """What two object trees must share to count as the same, key order and types included."""
    if id(value) in open_ids:
        return "cycle", open_ids.index(id(value))

    def inner(item):
        return outline(item, (*open_ids, id(value)))

    match value:
        case torch.Tensor():
            content = value.dtype, value.shape, value.requires_grad, raw(value)
        case dict():
            content = [(inner(key), inner(item)) for key, item in value.items()]
        case list() | tuple() | collections.deque():
            content = [inner(item) for item in value]
        case io.BytesIO():
            content = value.getvalue()
        case np.ndarray():
            content = value.dtype, value.tolist()
        case Holder() | nn.Module():
            content = None
        case _:
            return type(value), value
    return type(value), content, inner(vars(value)) if getattr(value, "__dict__", None) else None


def restored(source, *options, weights_only=True, **save_options):
    """By way of an archive. The options apply when that is made."""
    torch.save(source, "in.pt", **save_options)
    qdist.convert("in.pt", "in.qd", *options)
    qdist.restore("in.qd", "out.pt")
    assert zipfile.ZipFile("out.pt").testzip() is None
    return torch.load("out.pt", weights_only=weights_only, mmap=True)


def names_in(path):
    return list(qdist.column(qdist.inspect(path), "shape"))


def views():
    base, waves = torch.randn(6, 5, 4, 3), torch.randn(4, 3, dtype=torch.complex64)
    return {
        "base": base,
        "permuted": base.permute(3, 0, 2, 1),
        "stepped": base[1::2, 2:, ::3],
        "expanded": base[2, :1, 0].expand(7, 3),
        "windows": base.flatten().unfold(0, 5, 2),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "scalar": base[5, 4, 3, 2],
        "empty": base[6:],
        "conjugated": waves.conj(),
        "negated": base._neg_view(),
    }


def training_state():
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters())
    network(torch.arange(8)).sum().backward()
    optimizer.step()
    return {"epoch": 3, "state_dict": network.state_dict(), "optimizer_states": [optimizer.state_dict()]}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_views_in_every_protocol_and_container(protocol, is_zip):
    source = views() | {"é\n\\": {7: [torch.arange(3), 2**70, -(2**40), 0.1, True, "ü\U0001f642"]}}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    assert outline(restored(source, weights_only=protocol > 1, **options)) == outline(source)


def test_every_dtype_both_ways():
    source = {}
    for name in torch_files.TYPES.values():
        if dtype := getattr(torch, name, None):
            noise = torch.randint(2 if dtype is torch.bool else 256, (3, 16), dtype=torch.uint8).view(dtype)
            source |= {name: noise, f"{name}.t": noise[1:].T, f"{name}.empty": torch.empty(0, 2, dtype=dtype)}
    assert outline(restored(source)) == outline(source)
    qdist.convert("in.pt", "flat.safetensors")
    qdist.convert("flat.safetensors", "flat.pth", ranks=3)
    flat = torch.load("flat.pth", weights_only=True)
    assert outline({name: flat[name] for name in source}) == outline(source)


def test_a_training_checkpoint_loses_nothing_but_precision():
    source = training_state()
    back = restored(source, "--scheme", "int8")
    weights = back["state_dict"]
    assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()
    for name, original in source["state_dict"].items():
        if original.ndim == 2:
            assert 0 < (weights[name] - original).norm() / original.norm() < 0.01
            weights[name] = original
    assert outline(back) == outline(source)


def test_what_weights_only_allows_stays_allowed():
    tagged = nn.Parameter(torch.ones(2))
    tagged.is_parallel = True
    noted = torch.ones(3, requires_grad=True)
    noted.companion = torch.arange(4)
    source = {
        "tensors": [tagged, noted, nn.Parameter(torch.zeros(1), requires_grad=False)],
        "others": [b"\0\xff", bytearray(b"a"), {1, 2}, torch.Size([2]), torch.float16, torch.device("cpu")],
        "counter": collections.Counter(a=2),
        "long": list(range(-70000, 70000, 7)),
    }
    torch.save(source, "check.pt")
    assert outline(restored(source)) == outline(torch.load("check.pt", weights_only=True))


@pytest.mark.parametrize("protocol", [2, 5])
def test_unknown_classes_come_back(protocol):
    source = {
        "args": argparse.Namespace(rate=np.float32(0.5), mode=Holder.Mode.FAST, path=Path("a")),
        "rng": np.random.RandomState(0).get_state(),
        "fc._extra_state": io.BytesIO(b"\x80state"),
        "holder": Holder(torch.ones(2)),
        "pair": Pair(torch.ones(1), frozenset([b""])),
        "queue": collections.deque([torch.zeros(1)], 5),
        "default": collections.defaultdict(list, {(1, 2): torch.ones(4), None: 1j}),
    }
    assert outline(restored(source, weights_only=False, pickle_protocol=protocol)) == outline(source)
    assert names_in("in.pt") == ["holder.tensor", "pair.0", "queue.2", "default.#0"]


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_module_still_runs(is_zip):
    network, tokens = Network().eval(), torch.arange(8)
    back = restored(network, weights_only=False, _use_new_zipfile_serialization=is_zip)
    assert names_in("in.pt") == list(network.state_dict())
    assert back.head.weight is back.embed.weight
    assert torch.equal(back(tokens), network(tokens))
    assert "non-persistent buffers" in " ".join(qdist.convert("in.pt", "out.safetensors")["notes"])


def test_a_bare_tensor_stays_bare():
    source = torch.randn(3, 2).T
    assert outline(restored(source)) == outline(source)


def test_dtype_changes_the_tensors_within_the_tree():
    torch.save({"step": 1, "p": [nn.Parameter(torch.ones(2))]}, "in.pt")
    qdist.convert("in.pt", "in.qd")
    qdist.restore("in.qd", "out.ckpt", "--dtype", "bf16")
    expected = {"step": 1, "p": [nn.Parameter(torch.ones(2, dtype=torch.bfloat16))]}
    assert outline(torch.load("out.ckpt", weights_only=True)) == outline(expected)


@pytest.mark.parametrize("option", [("--exclude", "optimizer*"), ("--include", "state_dict.*")])
def test_dropping_the_optimizer_keeps_the_rest(option):
    source = training_state()
    back = restored(source, *option)
    del source["optimizer_states"]
    assert outline(back) == outline(source)


def test_stripping_state_dict_gives_what_load_state_dict_takes():
    source = training_state()
    source["state_dict"]["norm._extra_state"] = None
    back = restored(source, "--include", "state_dict.*", "--rename", r"^state_dict\.=")
    assert outline(dict(back)) == outline(dict(source["state_dict"]))
    assert "flat state dict" in " ".join(qdist.restore("in.qd", "again.pt")["notes"])


def test_keys_are_renamed_in_place_and_extra_states_follow_their_modules():
    a, b, c, d = torch.randn(4, 2)
    weights = {
        "module.fc.weight": a,
        "module.fc.bias": b,
        "module.fc._extra_state": "of fc",
        "module.core._extra_state": None,
        "module.fp8._extra_state": {"scale": c, "margin": 0},
        "module.head.weight": d,
        "module.head._extra_state": "of head",
    }
    restored({"model": weights, "epoch": 1}, "--rename", r"module\.=", "--exclude", "*.bias")
    qdist.restore("in.qd", "again.pt", "--rename", r"\.fc\.=.dense.", "--exclude", "*.head.*")
    expected = {
        "dense.weight": a,
        "dense._extra_state": "of fc",
        "core._extra_state": None,
        "fp8._extra_state": {"scale": c, "margin": 0},
    }
    assert outline(torch.load("again.pt", weights_only=True)) == outline({"model": expected, "epoch": 1})


def test_a_name_can_take_the_place_of_one_that_was_dropped():
    old, new = torch.zeros(2), torch.ones(2)
    back = restored({"w": old, "ema_w": new, "step": 5}, "--exclude", "w", "--rename", "ema_=")
    assert outline(back) == outline({"w": new, "step": 5})


def test_a_dropped_item_leaves_its_neighbours_where_they_were():
    a, b = torch.zeros(1), torch.ones(1)
    assert outline(restored((a, b), "--exclude", "0")) == outline((None, b))


def test_a_shared_dict_is_named_on_each_path():
    shared = {"a": torch.zeros(1), "b": torch.ones(1)}
    back = restored({"model": shared, "ema": shared})
    assert back["model"] is back["ema"]
    qdist.restore("in.qd", "whole.pt", "--exclude", "model.*")
    assert outline(torch.load("whole.pt", weights_only=True)) == outline({"ema": shared})
    qdist.restore("in.qd", "part.pt", "--exclude", "model.a")
    assert list(torch.load("part.pt", weights_only=True)) == ["model.b", "ema.a", "ema.b"]


def test_a_tree_that_still_needs_a_dropped_tensor_gives_way_to_a_state_dict():
    network = Network()
    back = restored(network, "--exclude", "recurrent.bias*")
    assert set(back) == {name for name in network.state_dict() if "recurrent.bias" not in name}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: nn.Parameter(torch.eye(2).to_sparse_csr()), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
    ],
)
def test_a_tensor_without_dense_values_is_named(make, cause):
    torch.save({"good": torch.ones(1), "odd": make()}, "in.pt")
    qdist.refuses("inspect", "in.pt", saying=["in.pt", "'odd'", cause])


def random_tree(rng, made, depth=0):
    """It may hold again what was `made` before, so it has tied tensors and shared containers."""
    choice = rng.random()
    if depth and choice < 0.15:
        return rng.choice([None, "text", *made])
    if depth == 3 or (depth and choice < 0.5):
        value = rng.choice([nn.Parameter, torch.Tensor.t])(torch.randn(2, 3))
    elif depth and choice < 0.65:
        value = rng.choice([list, tuple])(random_tree(rng, made, depth + 1) for _ in range(3))
    else:
        keys = rng.sample(["a", "b", "c.a", 7, "d._extra_state"], 3)
        value = {key: random_tree(rng, made, depth + 1) for key in keys}
    made.append(value)
    return value


def leaves(value, path=()):
    if isinstance(value, torch.Tensor):
        yield ".".join(path), raw(value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key)))


@pytest.mark.parametrize("seed", [*range(9), 72])
def test_whatever_is_dropped_or_renamed_each_tensor_is_found_by_its_new_name(seed):
    rng = random.Random(seed)
    source = {"kept": torch.ones(1), "tree": random_tree(rng, []), "last": torch.ones(2)}
    tensors = dict(leaves(source))
    dropped, renamed = rng.sample(list(tensors), 2) if len(tensors) > 2 else tensors
    dropped = dropped[: rng.randint(min(6, len(dropped)), len(dropped))]
    tensors = {name: data for name, data in tensors.items() if not name.startswith(dropped)}
    pattern = re.escape(rng.choice((renamed if renamed in tensors else next(iter(tensors))).split(".")))
    text = rng.choice(["x", "y.z"])
    torch.save(source, "in.pt")
    qdist.convert("in.pt", "out.pt", "--exclude", f"{dropped}*", "--rename", f"{pattern}={text}")
    expected = [(re.sub(pattern, text, name), data) for name, data in tensors.items()]
    assert list(leaves(torch.load("out.pt", weights_only=True))) == expected


def test_more_tensors_than_a_plain_zip_can_list():
    values = torch.arange(66_000)
    source = torch_files.storage("0", len(values), "I64")
    root = [torch_files.view(source, (), offset=i, dtype="I64") for i in range(len(values))]
    torch_files.write_zip("in.pt", root, {"0": raw(values)})
    qdist.succeeds("convert", "in.pt", "out.pt", "-q")
    assert torch.equal(torch.stack(torch.load("out.pt", weights_only=False, mmap=True)), values)


def test_members_past_4_gib():
    n_bytes = (1 << 32) + 64
    root = {
        "big": torch_files.view(torch_files.storage("0", n_bytes, "U8"), (n_bytes,), dtype="U8"),
        "after": torch_files.view(torch_files.storage("1", 2, "U8"), (2,), dtype="U8"),
    }
    with Path("in.pt").open("wb") as sparse:
        sparse.write(torch_files.legacy_head(root, ["0", "1"]) + struct.pack("<q", n_bytes) + b"\1")
        sparse.seek(n_bytes - 2, os.SEEK_CUR)
        sparse.write(b"\2" + struct.pack("<q", 2) + b"\3\4")
    try:
        qdist.convert("in.pt", "out.pt", ranks=2)
        back = torch.load("out.pt", weights_only=True, mmap=True)
        assert (back["big"].shape, back["big"][0], back["big"][-1]) == ((n_bytes,), 1, 2)
        assert back["after"].tolist() == [3, 4]
        qdist.convert("out.pt", "tail.pt", "--include", "after")
        assert torch.load("tail.pt", weights_only=True)["after"].tolist() == [3, 4]
    finally:
        Path("out.pt").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"centered": True, "momentum": 0.9}),
        *((kind, {}) for kind in ["Adadelta", "Adagrad", "Adamax", "ASGD", "Rprop"]),
    ],
)
def test_an_optimizers_state_is_left_alone_under_any_key(kind, options):
    layer = nn.Linear(64, 64)
    optimizer = getattr(torch.optim, kind)(layer.parameters(), **options)
    layer.weight.grad = torch.randn(64, 64)
    optimizer.step()
    torch.save({"g": optimizer.state_dict(), "net": layer.state_dict()}, "in.pt")
    schemes = qdist.column(qdist.convert("in.pt", "out.qd", "--scheme", "int8"), "scheme")
    assert [name for name in schemes if schemes[name] != "none"] == ["net.weight"]


def test_weights_that_a_pickled_optimizer_lists_first_are_still_weights():
    layer = nn.Linear(64, 64)
    torch.save({"optimizer": torch.optim.SGD(layer.parameters()), "net": layer}, "in.pt")
    report = qdist.convert("in.pt", "out.qd", "--scheme", "int8")
    assert qdist.column(report, "scheme")["net.weight"] == "int8"
