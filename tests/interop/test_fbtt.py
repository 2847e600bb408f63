"""Torch loads what `--to fbtt` writes into a module of FBTT's form, and qdist reads what that saves.

FBTT-Embedding itself needs CUDA, so a module with its constructor and its keys stands in for it.
"""

import json
import math
from pathlib import Path

import torch
from torch import nn

from support import qdist

torch.set_num_threads(1)


class TrainBag(nn.Module):
    def __init__(
        self,
        *,
        num_embeddings,
        embedding_dim,
        tt_ranks,
        tt_p_shapes,
        tt_q_shapes,
        weight_dist,
        use_cache,
        cache_size=0,
        hashtbl_size=0,
    ):
        super().__init__()
        self.n_rows, self.p, self.q, self.r = num_embeddings, tt_p_shapes, tt_q_shapes, [1, *tt_ranks, 1]
        assert math.prod(self.q) == embedding_dim
        assert weight_dist == "normal"
        cores = range(len(self.p))
        self.register_buffer("L", torch.tensor([math.prod(self.p[k + 1 :]) for k in cores]))
        self.tt_cores = nn.ParameterList(
            torch.randint(-8, 9, (1, self.p[k], self.r[k] * self.q[k] * self.r[k + 1])) / 8 for k in cores
        )
        self.optimizer_state = nn.Module()
        for k in cores:
            self.optimizer_state.register_buffer(f"optimizer_state{k}", torch.zeros(0))
        self.register_buffer("hashtbl", torch.full([hashtbl_size], -1))
        self.register_buffer("cache_state", torch.full([hashtbl_size], -1, dtype=torch.int32))
        if use_cache:
            self.register_buffer("cache_freq", torch.zeros(hashtbl_size, dtype=torch.int64))
            self.cache_weight = nn.Parameter(torch.randn(cache_size, embedding_dim))

    def row(self, index):
        lines = self.cache_state[(self.hashtbl == index) & (self.cache_state >= 0)]
        if len(lines):
            return self.cache_weight[lines[0]]
        product = torch.ones(1, 1)
        for k, core in enumerate(self.tt_cores):
            product = product.reshape(-1, self.r[k]) @ core[0, index // self.L[k] % self.p[k]].reshape(
                self.r[k], -1
            )
        return product.flatten()

    def table(self):
        return torch.stack([self.row(index) for index in range(self.n_rows)]).detach()


def model_for(folder):
    modules = json.loads(Path(folder, "fbtt.json").read_text())["modules"]
    return nn.ModuleDict({"emb": TrainBag(**modules["emb"]["arguments"]), "head": nn.Linear(32, 2)})


def test_a_dense_model_becomes_one_that_loads_strictly():
    torch.manual_seed(0)
    original = nn.ModuleDict({"emb": nn.EmbeddingBag(200, 32), "head": nn.Linear(32, 2)})
    torch.save(original.state_dict(), "in.pt")
    report = qdist.convert("in.pt", "out", "--to", "fbtt", "--scheme", "tt:rank=8:cores=int8", ranks=2)
    model = model_for("out")
    state = torch.load("out/state_dict.pt", weights_only=True, mmap=True)
    assert {key: t.dtype for key, t in state.items()} == {
        key: t.dtype for key, t in model.state_dict().items()
    }
    model.load_state_dict(state)
    error = (model.emb.table() - original.emb.weight).norm() / original.emb.weight.norm()
    assert abs(error.item() - qdist.column(report, "rel_error")["emb.weight"]) < 1e-5
    assert torch.equal(model.head.weight, original.head.weight)


def test_a_trained_checkpoint_gives_its_table_and_comes_back_from_an_archive():
    torch.manual_seed(0)
    bag = TrainBag(
        num_embeddings=100,
        embedding_dim=32,
        tt_ranks=[3, 5],
        tt_p_shapes=[4, 5, 6],
        tt_q_shapes=[2, 4, 4],
        weight_dist="normal",
        use_cache=True,
        cache_size=10,
        hashtbl_size=100,
    )
    slots = torch.randperm(100)[:30]
    bag.hashtbl[slots] = torch.randperm(100)[:30]
    bag.cache_state[slots[:10]] = torch.randperm(10).int()
    bag.tt_cores[1].data = bag.tt_cores[1].data.mT.contiguous().mT
    trained = nn.ModuleDict({"emb": bag, "head": nn.Linear(32, 2)})
    torch.save({"epoch": 3, "model": trained.state_dict()}, "in.pt")
    sizes = ["--fbtt", "model.emb=rows=100:q=2x4x4"]

    qdist.convert("in.pt", "dense.pt", *sizes, "--rename", r"^model\.=")
    plain = nn.ModuleDict({"emb": nn.EmbeddingBag(100, 32), "head": nn.Linear(32, 2)})
    plain.load_state_dict(torch.load("dense.pt", weights_only=True))
    assert torch.equal(plain.emb.weight, bag.table())

    qdist.convert("in.pt", "kept.qd", *sizes)
    qdist.restore("kept.qd", "back")
    back = torch.load("back/state_dict.pt", weights_only=True)
    assert back["epoch"] == 3
    assert list(back["model"]) == list(trained.state_dict())
    assert all(torch.equal(back["model"][key], saved) for key, saved in trained.state_dict().items())
