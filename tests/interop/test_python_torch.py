"""qdist.torch agrees with torch's own modules, given the weights that `qdist restore` writes."""

import copy
import importlib
import itertools
import json
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from support import safetensors_files
from support.python_package import qdist
from support.qdist import convert, restore
from support.tensors import NUMPY_TYPES, gaussian, random_bits

qt = importlib.import_module("qdist.torch")
torch.set_num_threads(1)

SCHEMES = {"none": "none", "int8": "int8", "int4": "int4:group=16", "fp8": "fp8", "tt": "tt:rank=6"}
N_ROWS, PADDING = 210, 3
IDS = torch.tensor([5, PADDING, 209, 5, 0, PADDING, PADDING, 77, 140, 8, PADDING, 31])
# Bags that are empty at the start, in the middle and at the end, and one of padding alone.
OFFSETS = torch.tensor([0, 0, 5, 7, 7, 12])


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """The archive, and its tensors as restored. They are named DTYPE.SCHEME."""
    folder = tmp_path_factory.mktemp("tables")
    tensors = {f"{d}.{s}": gaussian(N_ROWS, 48, dtype=d) for d in ("F32", "BF16", "F16") for s in SCHEMES}
    safetensors_files.write(folder / "in.safetensors", tensors | {"ids": random_bits("I64", 4, 4)})
    rules = [word for name, scheme in SCHEMES.items() for word in ("--rule", f"*.{name}={scheme}")]
    convert(folder / "in.safetensors", folder / "tables.qd", *rules)
    restore(folder / "tables.qd", folder / "out.safetensors")
    return qdist.open(folder / "tables.qd"), safetensors.torch.load_file(folder / "out.safetensors")


def archive_of(state, *options):
    torch.save(state, "model.pt")
    convert("model.pt", "model.qd", *options)
    return "model.qd"


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_the_state_dict_is_what_restore_writes(tables):
    archive, restored = tables
    assert_equal(qt.load_state_dict(archive), restored)
    wide, narrow = (qt.load_state_dict(archive, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    assert_equal(wide["ids"], restored["ids"])
    assert_equal(wide["BF16.int8"], torch.from_numpy(archive["BF16.int8"]))
    assert_equal(narrow["F32.int4"], restored["F32.int4"].bfloat16())
    assert_equal(narrow["BF16.int4"], restored["BF16.int4"])


def test_every_dtype_and_shape():
    shapes = [(), (0, 2), (3, 4)]
    tensors = {f"{dtype}{shape}": random_bits(dtype, *shape) for dtype in NUMPY_TYPES for shape in shapes}
    safetensors_files.write("in.safetensors", tensors | {"packed": random_bits("F4", 3, 4)})
    convert("in.safetensors", "a.qd")
    state, expected = qt.load_state_dict("a.qd"), safetensors.torch.load_file("in.safetensors")
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (state[name].dtype, state[name].shape) == (tensor.dtype, tensor.shape)
        if tensor.numel():
            assert_equal(state[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))


def test_tied_names_share_storage():
    weight = torch.arange(12.0).reshape(3, 4)
    path = archive_of({"a": weight, "b": weight, "c": weight.clone()})
    state = qt.load_state_dict(path, dtype=torch.float16)
    assert state["a"].data_ptr() == state["b"].data_ptr() != state["c"].data_ptr()
    assert_equal(state["b"], weight.half())
    assert [qdist.open(path).info(name).tied_to for name in "abc"] == [None, "a", None]
    assert_equal(qt.Embedding(path, "b")(torch.tensor([2, 0])), weight[[2, 0]])
    assert_equal(qt.EmbeddingBag(path, "b", mode="sum")(torch.tensor([[0, 1, 2]]))[0], weight.sum(0))


def network(n_outputs=4):
    module = nn.Sequential(nn.Embedding(4, 6), nn.BatchNorm1d(6), nn.Linear(6, n_outputs))
    module[2].weight = module[0].weight
    return module


def test_filling_a_module():
    source, target = network().bfloat16(), network()
    source[1].num_batches_tracked += 2**40 + 1
    path = archive_of({name: tensor for name, tensor in source.state_dict().items() if name != "2.weight"})
    assert qt.load_into(target, path) == ([], [])
    assert_equal(target.state_dict(), source.float().state_dict())


def test_a_module_that_does_not_fit_is_left_alone():
    path = archive_of(network().state_dict())
    for target, saying in (network(5), "2.bias"), (network()[:2].append(nn.ReLU()), "unexpected"):
        before = copy.deepcopy(target.state_dict())
        with pytest.raises(ValueError, match=saying):
            qt.load_into(target, path)
        assert_equal(target.state_dict(), before)
    target = network()[:2].extend([nn.ReLU(), nn.Linear(1, 1, bias=False)])
    assert qt.load_into(target, path, strict=False) == (["3.weight"], ["2.weight", "2.bias"])
    with pytest.raises(ValueError, match="assign=True"):
        qt.load_into(network().to("meta"), path)


@pytest.mark.parametrize("dtype", ["F32", "BF16", "F16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_embedding(tables, dtype, scheme):
    archive, restored = tables
    name = f"{dtype}.{scheme}"
    ours = qt.Embedding(archive, name, padding_idx=-1, cache_bytes=1 << 16)
    theirs = nn.Embedding.from_pretrained(restored[name], padding_idx=-1)
    for field in "num_embeddings", "embedding_dim", "padding_idx":
        assert getattr(ours, field) == getattr(theirs, field)
    for ids in IDS, IDS.int(), IDS[0], IDS[:0], strided(IDS), IDS.reshape(2, 3, 2).permute(2, 0, 1):
        assert_equal(ours(ids), theirs(ids))
    assert_equal(ours.double()(IDS), theirs.double()(IDS))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bag(tables, scheme, mode):
    archive, restored = tables
    name = f"F32.{scheme}"
    weights = torch.linspace(-2, 3, len(IDS))
    for has_end, padding in itertools.product([False, True], [None, PADDING, PADDING - N_ROWS]):
        options = {"mode": mode, "include_last_offset": has_end, "padding_idx": padding}
        ours = qt.EmbeddingBag(archive, name, **options)
        theirs = nn.EmbeddingBag.from_pretrained(restored[name], **options)
        for ids, offsets, scales in [
            (IDS, OFFSETS, weights),
            (IDS.int(), OFFSETS.int(), weights),
            (strided(IDS), strided(OFFSETS), strided(weights)),
            (IDS[:0], OFFSETS[:2], weights[:0]),
            (IDS.reshape(4, 3), None, weights.reshape(4, 3)),
            (IDS.reshape(4, 3).T, None, weights.reshape(4, 3).T),
        ]:
            assert_close(ours(ids, offsets), theirs(ids, offsets), rtol=0, atol=1e-7)
            if mode == "sum":
                assert_close(ours(ids, offsets, scales), theirs(ids, offsets, scales), rtol=0, atol=1e-7)


@pytest.mark.parametrize(("name", "dtype"), [("BF16.none", torch.bfloat16), ("F16.none", torch.float16)])
def test_narrow_bags_are_rounded_once(tables, name, dtype):
    archive, restored = tables
    weights = torch.linspace(-2, 3, len(IDS)).to(dtype)
    expected = nn.EmbeddingBag.from_pretrained(restored[name].float(), mode="sum")(
        IDS, OFFSETS, weights.float()
    )
    assert_close(qt.EmbeddingBag(archive, name, mode="sum")(IDS, OFFSETS, weights), expected.to(dtype))
    wide = qt.EmbeddingBag(archive, name, mode="sum", dtype=torch.float32)
    assert_close(wide(IDS, OFFSETS, weights), expected, rtol=0, atol=1e-7)


def test_tables_of_float8_and_float64():
    weight = torch.linspace(-3, 3, N_ROWS * 2, dtype=torch.float64).reshape(N_ROWS, 2)
    narrow = weight.to(torch.float8_e4m3fn)
    path = archive_of({"wide": weight, "narrow": narrow})
    assert_equal(qt.Embedding(path, "wide")(IDS), weight[IDS])
    assert_equal(qt.Embedding(path, "narrow")(IDS), narrow.float()[IDS])
    expected = nn.EmbeddingBag.from_pretrained(weight)(IDS, OFFSETS)
    assert_close(qt.EmbeddingBag(path, "wide")(IDS, OFFSETS), expected, rtol=0, atol=1e-6)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_is_refused(tables):
    with pytest.raises(RuntimeError, match="traced"):
        torch.jit.trace(qt.Embedding(tables[0], "F32.int8"), IDS)


def test_refusals(tables):
    archive, name = tables[0], "F32.int8"
    embedding, bag = qt.Embedding(archive, name), qt.EmbeddingBag(archive, name, mode="sum", padding_idx=0)
    for kind, saying, call in [
        (ValueError, "max", lambda: qt.EmbeddingBag(archive, name, mode="max")),
        (ValueError, "max_norm", lambda: qt.Embedding(archive, name, max_norm=1.0)),
        (ValueError, "padding_idx", lambda: qt.Embedding(archive, name, padding_idx=N_ROWS)),
        (ValueError, "floats", lambda: qt.Embedding(archive, "ids")),
        (TypeError, "floating", lambda: qt.Embedding(archive, name, dtype=torch.int8)),
        (KeyError, "absent", lambda: qt.Embedding(archive, "absent")),
        (IndexError, "210", lambda: embedding(IDS + 1)),
        (IndexError, "-1", lambda: bag(IDS - 1, OFFSETS)),
        (TypeError, "integers", lambda: embedding(IDS.float())),
        (TypeError, "nested", lambda: bag(torch.nested.nested_tensor([IDS, IDS[:2]], layout=torch.jagged))),
        (ValueError, "offsets", lambda: bag(IDS)),
        (ValueError, "offsets", lambda: bag(IDS.reshape(3, 4), OFFSETS)),
        (ValueError, "offsets", lambda: bag(IDS, torch.tensor([0, 13]))),
        (ValueError, "offsets", lambda: bag(IDS, torch.tensor([0, 5, 4]))),
        (ValueError, "offsets", lambda: bag(IDS, torch.tensor([-1, 5]))),
        (ValueError, "sum", lambda: qt.EmbeddingBag(archive, name)(IDS, OFFSETS, IDS.float())),
        (RuntimeError, "no_grad", lambda: bag(IDS, OFFSETS, IDS.float().requires_grad_())),
    ]:
        with pytest.raises(kind, match=saying):
            call()


def test_data_loader_workers_and_copies(tables):
    archive, restored = tables
    embedding = qt.Embedding(archive, "BF16.tt", cache_bytes=1 << 16)
    loader = torch.utils.data.DataLoader(
        IDS.reshape(4, 3), batch_size=None, collate_fn=embedding, num_workers=1
    )
    assert_equal(torch.cat(list(loader)), restored["BF16.tt"][IDS])
    for other in copy.deepcopy(embedding), pickle.loads(pickle.dumps(embedding)):
        assert_equal(other(IDS), restored["BF16.tt"][IDS])
        assert other.cache_info().hits + other.cache_info().misses == len(IDS)
    bag = qt.EmbeddingBag(archive, "F32.tt", include_last_offset=True, padding_idx=PADDING)
    assert_equal(pickle.loads(pickle.dumps(bag))(IDS, OFFSETS), bag(IDS, OFFSETS))


@torch.no_grad()
def test_inside_a_transformer():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=N_ROWS, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained("source")
    convert("source", "model.qd", "--scheme", "int4")
    restore("model.qd", "restored")
    theirs = LlamaForCausalLM.from_pretrained("restored")
    with qdist.open("model.qd") as archive:
        config = AutoConfig.for_model(**json.loads(archive.files["config.json"]))
        ours = AutoModelForCausalLM.from_config(config).eval()
        ours.set_input_embeddings(qt.Embedding(archive, "model.embed_tokens.weight"))
        qt.load_into(ours, archive)
    assert_close(ours(IDS[None]).logits, theirs(IDS[None]).logits)
    assert_equal(*(model.generate(IDS[None], max_new_tokens=4, do_sample=False) for model in (ours, theirs)))
