"""--parallel and --merge-ranks, against rank folders that megatron-core saved."""

import argparse
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from support import qdist

FIXTURE = Path(__file__).parents[1] / "data/training/megatron.tar.xz"
SAVED = [
    ("llama", "tp"),
    ("llama", "pp"),
    ("qwen2", "tp"),
    ("qwen2-moe", "tp"),
    ("qwen2-moe", "ep"),
    ("deepseek-v3", "tp"),
    ("deepseek-v3", "ep"),
]
FOLDER = ("--to", "nemo-dir")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(root, filter="data")
    return root


def load_ranks(folder):
    paths = sorted(Path(folder).glob("*/mp_rank_*/model_optim_rng.pt"))
    assert paths
    return {path.parent.name: torch.load(path, weights_only=False) for path in paths}


def save_ranks(folder, ranks):
    for name, state in ranks.items():
        Path(folder, name).mkdir(parents=True)
        torch.save(state, Path(folder, name, "model_optim_rng.pt"))


def values(state):
    return {name: value.tolist() for name, value in state.items() if torch.is_tensor(value)}


def weights(folder):
    return {name: values(state["model"]) for name, state in load_ranks(folder).items()}


def merged(source, *options):
    qdist.convert(source, "merged.pt", "--merge-ranks", "--force", *options)
    return values(torch.load("merged.pt", weights_only=False))


@pytest.mark.parametrize(("model", "kind"), SAVED)
def test_each_rank_gets_what_megatron_core_takes_from_the_distributed_checkpoint(saved, model, kind):
    qdist.convert(saved / model / "torch_dist", "out", *FOLDER, "--parallel", f"{kind}=2")
    assert weights("out") == weights(saved / model / f"{kind}2")
    assert Path("out/latest_checkpointed_iteration.txt").read_text() == "10"
    qdist.verify("out", "--against", saved / model / "torch_dist")


@pytest.mark.parametrize(
    ("model", "old", "new"), [("llama", "pp", "tp"), ("qwen2-moe", "tp", "ep"), ("deepseek-v3", "ep", "tp")]
)
def test_rank_folders_are_resharded_also_from_an_archive(saved, model, old, new):
    qdist.convert(saved / model / f"{old}2", "model.qd")
    for source, ranks in [(saved / model / f"{old}2", 1), ("model.qd", 2)]:
        qdist.convert(source, "out", *FOLDER, "--parallel", f"{new}=2", "--force", ranks=ranks)
        assert weights("out") == weights(saved / model / f"{new}2")
        qdist.verify("out", "--against", source)


@pytest.mark.parametrize(
    ("sizes", "folders"),
    [
        ("tp=2,pp=2,ep=2", [f"0{t}_00{p}_00{e}" for t in (0, 1) for p in (0, 1) for e in (0, 1)]),
        (" EP = 4; tp:2  etp=1 ", ["00_000", "00_002", "01_001", "01_003"]),
        ("tp=4,etp=2,ep=2", ["00_000", "01_000", "02_001", "03_001"]),
        ("tp=2,etp=1", ["00", "01"]),
    ],
)
def test_any_grid_merges_to_the_same_model(saved, sizes, folders):
    ranks = load_ranks(saved / "deepseek-v3/ep2")
    for state in ranks.values():
        # Four tensor ranks do not divide the shared experts of the fixture.
        state["model"] = {
            name: value for name, value in state["model"].items() if "shared_experts" not in name
        }
    save_ranks("in", ranks)
    qdist.convert("in", "out", *FOLDER, "--parallel", sizes)
    assert list(load_ranks("out")) == [f"mp_rank_{name}" for name in folders]
    assert merged("out") == merged("in")
    qdist.verify("out", "--against", "in")


def test_transformer_engines_layers_have_fused_norms_grouped_experts_and_whole_latent_matrices(saved):
    source = saved / "deepseek-v3/tp2"
    qdist.convert(source, "out", *FOLDER, "--parallel", "tp=2,impl=te,experts=grouped")
    state, local, whole = load_ranks("out")["mp_rank_01"], weights(source)["mp_rank_01"], merged(source)
    assert (state["args"].transformer_impl, state["args"].moe_grouped_gemm) == ("transformer_engine", True)
    held = values(state["model"])
    for name, local_name in {
        "0.mlp.linear_fc1.layer_norm_weight": "0.pre_mlp_layernorm.weight",
        "1.pre_mlp_layernorm.weight": "1.pre_mlp_layernorm.weight",
        "1.self_attention.linear_kv_up_proj.layer_norm_weight": "1.self_attention.kv_layernorm.weight",
        "1.mlp.experts.linear_fc1.weight3": "1.mlp.experts.local_experts.3.linear_fc1.weight",
    }.items():
        assert held[f"decoder.layers.{name}"] == local[f"decoder.layers.{local_name}"]
    latent = "decoder.layers.0.self_attention.linear_kv_down_proj.weight"
    assert held[latent] == whole[f"model.{latent}"]
    qdist.verify("out", "--against", source)
    qdist.convert("out", "back", *FOLDER, "--parallel", "ep=2,impl=local")
    assert weights("back") == weights(saved / "deepseek-v3/ep2")


def test_legacy_grouped_buffers_become_single_experts(saved):
    source = saved / "qwen2-moe/ep2"
    ranks = load_ranks(source)
    for state in ranks.values():
        model = state["model"]
        for layer in range(2):
            for matrix in (1, 2):
                experts = f"decoder.layers.{layer}.mlp.experts"
                stack = torch.stack(
                    [model.pop(f"{experts}.local_experts.{j}.linear_fc{matrix}.weight").T for j in (0, 1)]
                )
                model[f"{experts}.weight{matrix}"] = stack.reshape((16, -1) if matrix == 1 else (-1, 16))
    save_ranks("in", ranks)
    qdist.convert("in", "out", *FOLDER, "--parallel", "tp=2,experts=sequential")
    assert weights("out") == weights(saved / "qwen2-moe/tp2")


@pytest.mark.parametrize(("model", "kind"), [("llama", "pp"), ("qwen2-moe", "ep"), ("deepseek-v3", "tp")])
def test_without_args_a_config_json_gives_the_sizes(saved, model, kind):
    source = saved / model / f"{kind}2"
    save_ranks("bare", {name: {"model": state["model"]} for name, state in load_ranks(source).items()})
    qdist.refuses("convert", "bare", "out.pt", "--merge-ranks", saying="--like")
    shutil.copy(saved / model / "like/config.json", "bare")
    assert merged("bare") == merged(source)


def write_deep_model(n_layers):
    """Of no family: its MLP has no gate. Each tensor of a layer is filled with the layer's number."""
    layers = {
        f"decoder.layers.{layer}.{name}": torch.full(shape, float(layer))
        for layer in range(n_layers)
        for name, shape in [
            ("mlp.linear_fc1.weight", (8, 4)),
            ("self_attention.core_attention.softmax_offset", (4,)),
        ]
    }
    model = {
        "embedding.word_embeddings.weight": torch.arange(48.0).reshape(12, 4),
        **layers,
        "decoder.final_layernorm.weight": torch.ones(4),
        "mtp.layers.0.eh_proj.weight": torch.arange(32.0).reshape(4, 8),
        "mtp.layers.0.enorm.weight": torch.ones(4),
    }
    sizes = {"hidden_size": 4, "ffn_hidden_size": 8, "num_attention_heads": 4, "num_layers": n_layers}
    args = argparse.Namespace(
        **sizes,
        make_vocab_size_divisible_by=4,
        padded_vocab_size=12,
        untie_embeddings_and_output_weights=False,
        lr=0.5,
    )
    save_ranks("in", {"mp_rank_00": {"args": args, "checkpoint_version": 3.0, "model": model}})
    Path("in/mp_rank_00/distrib_optim.pt").write_bytes(b"of the old sizes")
    return model


@pytest.mark.parametrize(
    ("sizes", "layers"),
    [
        ("pp=3,first=1,last=3", [[[0]], [[1, 2, 3, 4]], [[5, 6, 7]]]),
        ("pp=2,vp=2", [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
        ("pp=2,vp=2,last=2", [[[0, 1, 2], [4, 5, 6]], [[3], [7]]]),
    ],
)
def test_stages_may_be_uneven_or_virtual(sizes, layers):
    whole = write_deep_model(8)
    qdist.convert("in", "out", *FOLDER, "--parallel", sizes)
    stages = [
        [state[key] for key in state if key.startswith("model")] for state in load_ranks("out").values()
    ]
    held = [
        [[t[0, 0] for name, t in chunk.items() if name.endswith("fc1.weight")] for chunk in stage]
        for stage in stages
    ]
    assert held == layers
    for copy in ("output_layer.weight", "embedding.word_embeddings.weight"):
        assert torch.equal(stages[-1][-1][copy], whole["embedding.word_embeddings.weight"])
    assert merged("out") == {f"model.{name}": value for name, value in values(whole).items()}
    qdist.verify("out", "--against", "in")


def test_the_vocabulary_is_padded_as_megatron_will_pad_it():
    table = write_deep_model(2)["embedding.word_embeddings.weight"]
    qdist.convert("in", "tp4", *FOLDER, "--parallel", "tp=4")
    assert not list(Path("tp4").rglob("distrib_optim.pt"))
    qdist.convert("tp4", "tp2", *FOLDER, "--parallel", "tp=2")
    for folder, divisor in [("tp4", 4), ("tp2", 8)]:
        ranks = list(load_ranks(folder).values())
        rows = torch.cat([state["model"]["embedding.word_embeddings.weight"] for state in ranks])
        assert torch.equal(rows, torch.cat([table, torch.zeros(4, 4)]))
        args = ranks[-1]["args"]
        assert (args.padded_vocab_size, args.make_vocab_size_divisible_by, args.lr) == (16, divisor, 0.5)


def test_verify_compares_every_ranks_copy(saved):
    source = saved / "qwen2-moe/torch_dist"
    qdist.convert(source, "out", *FOLDER, "--parallel", "tp=2,ep=2")
    path = "out/iter_0000010/mp_rank_01_001/model_optim_rng.pt"
    state = torch.load(path, weights_only=False)
    state["model"]["decoder.layers.1.self_attention.linear_proj.weight"][0, 0] += 1
    torch.save(state, path)
    assert qdist.run("verify", "out", "--against", source).status == 1
    qdist.refuses("convert", "out", "out.pt", "--merge-ranks", saying=["linear_proj.weight", "copy"])


def test_a_missing_expert_rank_is_refused(saved):
    qdist.convert(saved / "qwen2-moe/torch_dist", "out", *FOLDER, "--parallel", "tp=2,ep=2")
    shutil.rmtree("out/iter_0000010/mp_rank_01_001")
    qdist.refuses("convert", "out", "out.pt", "--merge-ranks", saying=["expert rank 1", "missing"])


@pytest.mark.parametrize(
    ("model", "sizes", "saying"),
    [
        ("llama", "tp=3", "tp may be 1, 2 or 4"),
        ("mixtral", "tp=4", ["tp may be 1 or 2", "etp=1"]),
        ("mixtral", "tp=4,etp=4", "etp may be 1 or 2"),
        ("mixtral", "ep=3", "ep may be 1, 2 or 4"),
        ("llama", "ep=2", "no experts"),
        ("llama", "pp=3", "pp may be 1 or 2"),
        ("llama", "pp=2,first=2", "2 layers"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(saved, model, sizes, saying):
    qdist.refuses("convert", saved / model / "torch_dist", "out", *FOLDER, "--parallel", sizes, saying=saying)


@pytest.mark.parametrize(
    "sizes",
    ["", "2", "tp", "tp=", "tp=0", "tp=-1", "tp=2x", "tp=2,TP=2", "xp=2", "dp=2", "vp=2", "tp=2,etp=4"],
)
def test_malformed_sizes_are_a_usage_error(saved, sizes):
    qdist.refuses(
        "convert", saved / "llama/tp2", "out", *FOLDER, "--parallel", sizes, saying="--parallel", status=2
    )
