"""Rank folders that torch wrote: kept as they are, or merged into the model that they were cut from."""

import argparse
import io

import pytest
import torch

from support import qdist
from support.folders import write_files
from support.nemo_files import CONFIG, WEIGHTS, pack, unpack

HIDDEN, FFN, LAYERS, VOCABULARY = 16, 24, 4, 32
SIZES = {"hidden_size": HIDDEN, "ffn_hidden_size": FFN, "num_attention_heads": 4, "num_layers": LAYERS}
COPY, ROWS, HALVES, THIRDS, COLUMNS = "copy", "rows", "halves", "thirds", "columns"

CORE = {
    "config": {
        "activation": "fast-swiglu",
        "num_query_groups": 2,
        "share_embeddings_and_output_weights": True,
    },
    "first": {"embedding.word_embeddings.weight": (ROWS, VOCABULARY, HIDDEN)},
    "stack": "decoder.layers",
    "layer": {
        "self_attention.linear_qkv.layer_norm_weight": (COPY, HIDDEN),
        "self_attention.linear_qkv.weight": (ROWS, 32, HIDDEN),
        "self_attention.linear_qkv.bias": (ROWS, 32),
        "self_attention.q_layernorm.weight": (COPY, 4),
        "self_attention.linear_proj.weight": (COLUMNS, HIDDEN, HIDDEN),
        "self_attention.linear_proj.bias": (COPY, HIDDEN),
        "mlp.linear_fc1.weight": (HALVES, 2 * FFN, HIDDEN),
        "mlp.linear_fc1.bias": (HALVES, 2 * FFN),
        "mlp.linear_fc2.weight": (COLUMNS, HIDDEN, FFN),
    },
    "last": {"decoder.final_layernorm.weight": (COPY, HIDDEN)},
    "repeat": "output_layer.weight",
}
EXPERTS = CORE | {
    "config": {"activation": "gelu", "moe_ffn_hidden_size": 8, "share_embeddings_and_output_weights": False},
    "layer": {
        "mlp.router.weight": (COPY, 2, HIDDEN),
        "mlp.experts.local_experts.1.linear_fc1.weight": (ROWS, 8, HIDDEN),
        "mlp.experts.linear_fc2.weight1": (COLUMNS, HIDDEN, 8),
    },
    "last": {"output_layer.weight": (ROWS, VOCABULARY, HIDDEN)},
    "repeat": None,
}
BEFORE_CORE = {
    "config": {"activation": "swiglu"},
    "first": {
        "language_model.embedding.word_embeddings.weight": (ROWS, VOCABULARY, HIDDEN),
        "language_model.embedding.position_embeddings.weight": (COPY, 10, HIDDEN),
    },
    "stack": "language_model.encoder.layers",
    "layer": {
        "input_layernorm.bias": (COPY, HIDDEN),
        "self_attention.query_key_value.weight": (ROWS, 3 * HIDDEN, HIDDEN),
        "self_attention.dense.weight": (COLUMNS, HIDDEN, HIDDEN),
        "mlp.dense_h_to_4h.weight": (ROWS, FFN, HIDDEN),
        "mlp.dense_h_to_4h_2.weight": (ROWS, FFN, HIDDEN),
        "mlp.dense_4h_to_h.weight": (COLUMNS, HIDDEN, FFN),
    },
    "last": {"language_model.encoder.final_layernorm.weight": (COPY, HIDDEN)},
    "repeat": "word_embeddings.weight",
}
LEGACY_ORDER = BEFORE_CORE | {
    "config": {"activation": "fast-geglu", "megatron_legacy": True},
    "layer": {
        "self_attention.query_key_value.weight": (THIRDS, 3 * HIDDEN, HIDDEN),
        "self_attention.query_key_value.bias": (THIRDS, 3 * HIDDEN),
        "inter_attention.query.weight": (ROWS, HIDDEN, HIDDEN),
        "inter_attention.key_value.weight": (HALVES, 2 * HIDDEN, HIDDEN),
        "mlp.dense_h_to_4h.weight": (HALVES, 2 * FFN, HIDDEN),
    },
}


def cut(tensor, split, rank, n_ranks):
    if n_fused := {HALVES: 2, THIRDS: 3}.get(split):
        return torch.cat([matrix.chunk(n_ranks)[rank] for matrix in tensor.chunk(n_fused)])
    return tensor if split == COPY else tensor.chunk(n_ranks, int(split == COLUMNS))[rank].clone()


def build(family, n_tensor_ranks, n_stages):
    """The unsplit state dict, and that of each stage's tensor ranks. Keys lack the leading `model.`."""
    torch.manual_seed(0)
    whole, stages = {}, [[{} for _ in range(n_tensor_ranks)] for _ in range(n_stages)]

    def add(stage, specifications, lead="", local_lead=""):
        for name, (split, *shape) in specifications.items():
            whole[lead + name] = torch.randn(shape).bfloat16()
            for rank, state in enumerate(stages[stage]):
                state[local_lead + name] = cut(whole[lead + name], split, rank, n_tensor_ranks)

    add(0, family["first"])
    for layer in range(LAYERS):
        stage, local = divmod(layer, LAYERS // n_stages)
        lead, local_lead = (f"{family['stack']}.{number}." for number in (layer, local))
        add(stage, family["layer"], lead, local_lead)
        extra = [io.BytesIO(b"amax"), None, torch.arange(5, dtype=torch.uint8), {"scale": torch.ones(2)}][
            layer
        ]
        whole[lead + "mlp._extra_state"] = extra
        for state in stages[stage]:
            state[local_lead + "mlp._extra_state"] = extra
    add(-1, family["last"])
    if n_stages > 1 and family["repeat"]:
        for first, last in zip(stages[0], stages[-1], strict=True):
            last[family["repeat"]] = next(iter(first.values()))
    return whole, stages


def saved(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def described(value):
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if torch.is_tensor(value):
        return value.dtype, value.tolist()
    return value.getvalue() if isinstance(value, io.BytesIO) else value


def loaded(content):
    return described(torch.load(io.BytesIO(content), weights_only=False))


def in_model(state):
    return {f"model.{name}": value for name, value in state.items()}


def yaml_of(config):
    return ("# naïve\n" + "".join(f"{key}: {value}  # kept\n" for key, value in config.items())).encode()


def config_of(family, n_tensor_ranks, n_stages):
    parallel = {"tensor_model_parallel_size": n_tensor_ranks, "pipeline_model_parallel_size": n_stages}
    return SIZES | family["config"] | parallel | {"make_vocab_size_divisible_by": 16 // n_tensor_ranks}


def nemo_files(stages, config):
    folder = "tp_rank_{:02}_pp_rank_{:03}" if len(stages) > 1 else "mp_rank_{:02}"
    return {CONFIG: yaml_of(config)} | {
        f"{folder.format(rank, stage)}/{WEIGHTS}": saved(in_model(state))
        for stage, states in enumerate(stages)
        for rank, state in enumerate(states)
    }


def test_rank_folders_come_back_through_an_archive():
    files = nemo_files(build(CORE, 2, 2)[1], config_of(CORE, 2, 2))
    pack("in.nemo", files, "w:gz")
    qdist.convert("in.nemo", "model.qd")
    assert qdist.restore("model.qd", "back.nemo", ranks=2)["notes"] == []
    back = unpack("back.nemo")
    assert back.pop(CONFIG) == files.pop(CONFIG)
    assert {name: loaded(back[name]) for name in back} == {name: loaded(files[name]) for name in files}


@pytest.mark.parametrize(
    ("family", "n_tensor_ranks", "n_stages"),
    [(CORE, 2, 1), (CORE, 1, 4), (CORE, 2, 2), (EXPERTS, 4, 2), (BEFORE_CORE, 4, 2), (LEGACY_ORDER, 2, 1)],
    ids=["tensor", "pipeline", "both", "experts", "before core", "legacy order"],
)
def test_a_merged_archive_holds_the_unsplit_model_and_its_config(family, n_tensor_ranks, n_stages):
    whole, stages = build(family, n_tensor_ranks, n_stages)
    pack("in.nemo", nemo_files(stages, config_of(family, n_tensor_ranks, n_stages)))
    qdist.convert("in.nemo", "out.nemo", "--merge-ranks")
    files = unpack("out.nemo")
    assert set(files) == {CONFIG, WEIGHTS}
    assert files[CONFIG] == yaml_of(config_of(family, 1, 1))
    assert loaded(files[WEIGHTS]) == described(in_model(whole))


def test_strided_parts_are_merged_and_verified():
    whole, stages = build(CORE, 2, 1)
    name = "decoder.layers.0.mlp.linear_fc1.weight"
    for state in stages[0]:
        state[name] = state[name].T.contiguous().T
    pack("in.nemo", nemo_files(stages, config_of(CORE, 2, 1)))
    qdist.convert("in.nemo", "model.qd", "--merge-ranks", ranks=3)
    qdist.verify("model.qd", "--against", "in.nemo", "--merge-ranks")
    qdist.restore("model.qd", "back")
    assert loaded(unpack("back")[WEIGHTS]) == described(in_model(whole))


def test_megatron_lm_is_merged_by_its_arguments_with_virtual_stages_in_turn():
    whole, stages = build(CORE, 2, 4)
    arguments = argparse.Namespace(
        **config_of(CORE | {"config": {"swiglu": True, "num_query_groups": 2}}, 2, 2),
        virtual_pipeline_model_parallel_size=2,
        untie_embeddings_and_output_weights=False,
    )
    for stage in range(2):
        for rank in range(2):
            chunks = {"model0": stages[stage][rank], "model1": stages[2 + stage][rank]}
            state = {"args": arguments, "checkpoint_version": 3.0, **chunks, "rng_state": [torch.ones(3)]}
            write_files("in", {f"mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt": saved(state)})
    notes = qdist.convert("in", "out.pt", "--merge-ranks")["notes"]
    assert described(torch.load("out.pt", weights_only=False)) == described(in_model(whole))
    assert all(name in " ".join(notes) for name in ("rng_state", "output_layer.weight"))


def write_nested_megatron_lm(stages, checkpoint_version):
    """Before Megatron Core, the saved model was a tree of state dicts."""
    arguments = argparse.Namespace(**SIZES, swiglu=False, group_query_attention=False, num_query_groups=1)
    for stage, states in enumerate(stages):
        for rank, flat in enumerate(states):
            model = {}
            for name, value in flat.items():
                outer, inner = name.replace("word_embeddings.", "word_embeddings_for_head.", stage).split(
                    ".", 1
                )
                model.setdefault(outer, {})[inner] = value
            state = {"args": arguments, "checkpoint_version": checkpoint_version, "model": model}
            write_files("in", {f"mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt": saved(state)})


def test_megatron_lm_before_core_is_merged_unless_its_head_order_is_older():
    whole, stages = build(BEFORE_CORE, 2, 2)
    write_nested_megatron_lm(stages, 3.0)
    qdist.convert("in", "out.pt", "--merge-ranks")
    assert described(torch.load("out.pt", weights_only=False)) == described(in_model(whole))
    write_nested_megatron_lm(stages, 1.0)
    qdist.refuses("convert", "in", "old.pt", "--merge-ranks", saying="checkpoint_version")


def test_an_encoder_and_a_decoder_have_their_own_settings_and_share_an_embedding():
    splits = {
        "encoder_embedding.word_embeddings.weight": (ROWS, VOCABULARY),
        "enc_dec_model.encoder.model.layers.0.mlp.dense_h_to_4h.weight": (ROWS, 2 * FFN),
        "enc_dec_model.decoder.model.layers.0.mlp.dense_h_to_4h.weight": (HALVES, 2 * FFN),
    }
    embedding, tied = (
        f"enc_dec_model.{side}_embedding.word_embeddings.weight" for side in ("encoder", "decoder")
    )
    whole, states = {}, [{}, {}]
    for name, (split, n_rows) in splits.items():
        tensor = whole[f"enc_dec_model.{name}"] = torch.arange(n_rows * HIDDEN).reshape(n_rows, HIDDEN)
        for rank, state in enumerate(states):
            state[f"enc_dec_model.{name}"] = cut(tensor, split, rank, 2)
    for state in [whole, *states]:
        state[tied] = state[embedding]
    config = {
        "encoder": SIZES | {"activation": "gelu", "ffn_hidden_size": 2 * FFN},
        "decoder": SIZES | {"activation": "fast-geglu"},
    }
    ranks = {f"mp_rank_0{rank}/{WEIGHTS}": saved(state) for rank, state in enumerate(states)}
    pack("in.nemo", {CONFIG: yaml_of(config)} | ranks)
    report = qdist.convert("in.nemo", "out.nemo", "--merge-ranks")
    assert qdist.column(report, "tied_to") == {tied: embedding}
    assert loaded(unpack("out.nemo")[WEIGHTS]) == described(whole)


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"activation": "null"}, ["linear_fc1.weight", "no activation"]),
        ({"activation": "gelu"}, ["linear_fc1.weight", "ffn_hidden_size and activation"]),
        ({"hidden_size": "${width}"}, ["word_embeddings.weight", "no hidden_size"]),
        ({"num_query_groups": 4}, ["linear_qkv.weight", "num_query_groups"]),
        ({"override_vocab_size": 16}, ["word_embeddings.weight", "vocabulary"]),
        ({"tensor_model_parallel_size": 4}, "tensor_model_parallel_size is 4"),
        ({"virtual_pipeline_model_parallel_size": 2}, "virtual_pipeline"),
        ({"expert_model_parallel_size": 2}, "expert_model_parallel_size is 2"),
        ({"num_layers": 6}, "num_layers"),
        ({"broken": "[1"}, [CONFIG, "not valid YAML"]),
        ({"deep": "[" * 100_000}, [CONFIG, "limit"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_leaves_the_split_in_doubt_is_refused(change, saying):
    pack("in.nemo", nemo_files(build(CORE, 2, 2)[1], config_of(CORE, 2, 2) | change))
    qdist.refuses("convert", "in.nemo", "out.nemo", "--merge-ranks", saying=saying)


@pytest.mark.parametrize(
    ("parts", "saying"),
    [
        ([torch.ones(4, 4)] * 2, "which axis"),
        ([torch.ones(4), torch.ones(5)], "another shape"),
        ([torch.ones(4), None], "missing from mp_rank_01"),
        ([None, torch.ones(4)], "missing from mp_rank_00"),
    ],
)
def test_parts_that_cannot_be_joined_are_named(parts, saying):
    stages = [[{"adapter.weight": part} for part in parts]]
    pack("in.nemo", nemo_files(stages, config_of(CORE, 2, 1)))
    qdist.refuses("convert", "in.nemo", "out.nemo", "--merge-ranks", saying=["adapter.weight", saying])


@pytest.mark.parametrize("lost", [CONFIG, f"tp_rank_01_pp_rank_000/{WEIGHTS}"])
def test_a_missing_file_stops_a_merge(lost):
    files = nemo_files(build(CORE, 2, 2)[1], config_of(CORE, 2, 2))
    del files[lost]
    pack("in.nemo", files)
    qdist.refuses("convert", "in.nemo", "out.nemo", "--merge-ranks", saying=f"no {CONFIG}|tensor rank 1")


def test_copies_that_differ_are_refused():
    stages = build(CORE, 2, 1)[1]
    stages[0][1]["decoder.final_layernorm.weight"] = torch.ones(HIDDEN).bfloat16()
    pack("in.nemo", nemo_files(stages, config_of(CORE, 2, 1)))
    saying = ["different copies", "decoder.final_layernorm.weight"]
    qdist.refuses("convert", "in.nemo", "out.nemo", "--merge-ranks", saying=saying)


@pytest.mark.parametrize(
    "family", [CORE, BEFORE_CORE, LEGACY_ORDER], ids=["core", "before core", "legacy order"]
)
def test_an_archive_is_resharded(family):
    pack(
        "in.nemo",
        nemo_files(build(family, 1, 4)[1], config_of(family, 1, 4) | {"make_vocab_size_divisible_by": 8}),
    )
    qdist.convert("in.nemo", "out.nemo", "--parallel", "tp=2,pp=2")
    files, expected = unpack("out.nemo"), nemo_files(build(family, 2, 2)[1], config_of(family, 2, 2))
    assert files.pop(CONFIG) == expected.pop(CONFIG)

    def weights(content):
        return {name: value for name, value in loaded(content) if "_extra_state" not in name}

    assert {name: weights(files[name]) for name in files} == {
        name: weights(expected[name]) for name in expected
    }
    qdist.verify("out.nemo", "--against", "in.nemo")
    qdist.refuses("convert", "in.nemo", "ep.nemo", "--parallel", "ep=2", saying="--to megatron")


def test_megatron_lm_before_core_is_resharded_into_its_tree_of_dicts():
    whole, stages = build(BEFORE_CORE, 2, 2)
    write_nested_megatron_lm(stages, 3.0)
    qdist.convert("in", "out", "--to", "nemo-dir", "--parallel", "tp=4,pp=2")
    first, last = (
        torch.load(f"out/release/mp_rank_03_00{stage}/model_optim_rng.pt", weights_only=False)["model"]
        for stage in (0, 1)
    )
    rows = whole["language_model.embedding.word_embeddings.weight"][24:]
    assert torch.equal(first["language_model"]["embedding"]["word_embeddings"]["weight"], rows)
    assert torch.equal(last["word_embeddings_for_head"]["weight"], rows)
    matrix = whole["language_model.encoder.layers.3.self_attention.dense.weight"]
    assert torch.equal(
        last["language_model"]["encoder"]["layers.1.self_attention.dense.weight"], matrix[:, 12:]
    )
