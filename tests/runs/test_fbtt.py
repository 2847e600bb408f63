"""FBTT-Embedding's state dicts, read as tables and written from them."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import catalog, fbtt_files, qdist, safetensors_files, torch_files, trains
from support.fbtt_files import random_module, table_of, tensors_of, under, with_cache, within
from support.folders import flip_bit, snapshot, write_files
from support.qdist import FAILED, WRONG_USAGE
from support.tensors import Tensor, gaussian, relative_error

VECTOR = qdist.SAMPLES_FOLDER.parent / "tt/fbtt_layout.safetensors"
VECTOR_SIZES = {
    "d2": (60, [7, 9], [3, 4], [5]),
    "d3": (200, [5, 6, 7], [2, 3, 4], [8, 9]),
    "d4": (115, [3, 4, 2, 5], [2, 3, 4, 2], [3, 6, 5]),
}

P, Q, RANKS, N_ROWS, SIZES = [3, 4, 5], [2, 3, 4], [4, 6], 57, "rows=57:q=2x3x4"
PLAIN = random_module(P, Q, RANKS)
CACHED = with_cache(PLAIN, n_columns=24)
CACHED_TABLE = Tensor.of(table_of(CACHED, Q)[:N_ROWS])
ARGUMENTS = {
    "num_embeddings": N_ROWS,
    "embedding_dim": 24,
    "tt_ranks": RANKS,
    "tt_p_shapes": P,
    "tt_q_shapes": Q,
    "weight_dist": "normal",
}


def save(arrays, path="in.pt"):
    torch_files.write(path, tensors_of(arrays))
    return path


def dense(source, *options, ranks=None):
    qdist.convert(source, "dense.safetensors", "--force", *options, ranks=ranks)
    return safetensors_files.read("dense.safetensors")


def test_the_tables_that_fbtt_itself_rebuilt_are_reproduced_exactly():
    sample = safetensors_files.read(VECTOR)
    unsized, sized = [], []
    for name, (n_rows, _, q, _) in VECTOR_SIZES.items():
        unsized += ["--fbtt", f"{name}=q={'x'.join(map(str, q))}"]
        sized += ["--fbtt", f"{unsized[-1]}:rows={n_rows}"]
    padded = dense(VECTOR, *unsized)
    qdist.convert(VECTOR, "out.qd", *sized)
    tables = dense("out.qd")
    qdist.restore("out.qd", "back")
    arrays, arguments = fbtt_files.read_folder("back")
    for name, (n_rows, p, q, ranks) in VECTOR_SIZES.items():
        assert padded[f"{name}.weight"] == sample[f"{name}.full"]
        assert tables[f"{name}.weight"] == Tensor.of(sample[f"{name}.full"].array[:n_rows])
        recorded = [
            arguments[name][key] for key in ("num_embeddings", "tt_p_shapes", "tt_q_shapes", "tt_ranks")
        ]
        assert recorded == [n_rows, p, q, ranks]
    assert {name: Tensor.of(arrays[name]) for name in sample} == sample


@pytest.mark.parametrize("form", catalog.PLAIN_FORMATS, ids=str)
def test_a_module_is_read_from_and_written_to_any_format_with_its_cached_rows(form):
    others = {"a.bias": gaussian(7), "z.weight": gaussian(3, 5)}
    form.write(form.path("in"), tensors_of(under("emb", CACHED)) | others)
    qdist.convert(form.path("in"), *form.output("out"), "--fbtt", SIZES)
    assert form.read(form.path("out")) == others | {"emb.weight": CACHED_TABLE}
    assert not np.array_equal(CACHED_TABLE.array, table_of(PLAIN, Q)[:N_ROWS])


def test_an_archive_keeps_the_train_and_restores_the_same_keys():
    report = qdist.convert(save(CACHED), "out.qd", "--fbtt", SIZES, ranks=3)
    assert qdist.column(report, "scheme") == {"weight": "tt:p=3x4x5:q=2x3x4:rank=4x6:patches=5x3"}
    assert qdist.column(report, "rel_error") == {"weight": 0}
    qdist.verify("out.qd", "--against", "in.pt", "--fbtt", SIZES)
    rows = qdist.succeeds("lookup", "out.qd", "weight", 4, 3, 0, "--json").json()
    assert np.array_equal(np.float32(rows), CACHED_TABLE.array[[4, 3, 0]])

    assert qdist.restore("out.qd", "back", ranks=2)["format"] == "fbtt"
    arrays, arguments = fbtt_files.read_folder("back")
    assert tensors_of(arrays) == tensors_of(CACHED)
    assert arguments == {"": ARGUMENTS | {"use_cache": True, "cache_size": 3, "hashtbl_size": 5}}
    assert dense("back") == dense("in.pt", "--fbtt", "back/fbtt.json") == {"weight": CACHED_TABLE}


def test_an_imported_table_takes_another_scheme():
    table = dense(save(CACHED), "--fbtt", SIZES, "--rule", "*=f16")["weight"]
    assert table == CACHED_TABLE.cast("F16")
    qdist.convert("in.pt", "out.qd", "--fbtt", SIZES, "--rule", "*=tt:p=8x8:q=4x6:rank=32")
    assert relative_error(dense("out.qd")["weight"].array, CACHED_TABLE.array) < 1e-3


def test_each_module_takes_the_first_sizes_that_match_and_the_rest_are_noted():
    other = random_module([5, 2], [4, 2], [3], seed=1)
    adagrad = PLAIN | {"optimizer_state.optimizer_state0": PLAIN["tt_cores.0"]}
    save(under("emb.0", adagrad) | under("emb.1", other) | under("emb.2", PLAIN) | under("raw", other))
    options = ["--fbtt", "emb.1=q=4x2:rank=3", "--fbtt", f"emb.*={SIZES}"]
    table = Tensor.of(table_of(PLAIN, Q)[:N_ROWS])
    expected = {
        "emb.0.weight": table,
        "emb.1.weight": Tensor.of(table_of(other, [4, 2])),
        "emb.2.weight": table,
    }
    assert dense("in.pt", *options) == expected | tensors_of(under("raw", other))
    optimizer, padding, left = qdist.succeeds("inspect", "in.pt", *options, "--json").json()["notes"]
    assert ("optimizer" in optimizer, optimizer.split(": ")[-1]) == (True, "emb.0")
    assert ("padding" in padding, padding.split(": ")[-1]) == (True, "emb.1")
    assert ("--fbtt" in left, left.split(": ")[-1]) == (True, "raw.tt_cores.0")


@pytest.mark.parametrize("form", [catalog.SAFETENSORS, catalog.PT, catalog.H5], ids=str)
def test_a_module_of_several_tables_gives_a_tensor_for_each(form):
    batched = random_module(P, Q, RANKS, n_tables=3)
    halved = {key: array.astype(np.float16) if "cores" in key else array for key, array in batched.items()}
    form.write(form.path("in"), tensors_of(under("a", batched) | under("b", halved)))
    tables = [Tensor.of(table_of(batched, Q, table)[:N_ROWS]) for table in range(3)]
    expected = {f"{name}.{i}.weight": tables[i] for name in "ab" for i in range(3)}
    assert dense(form.path("in"), "--fbtt", SIZES) == expected


def test_a_dense_table_is_decomposed_into_the_keys_and_the_rest_stays():
    scheme = "tt:p=10x10x11:q=4x8x8:rank=5x3"
    table = Tensor.of(trains.exact_table(scheme)[:1090].astype(np.float32))
    others = {"head.bias": gaussian(9), "head.weight": gaussian(9, 256)}
    catalog.HF.write("in", {"emb.weight": table} | others)
    planned = qdist.convert("in", "out", "--to", "fbtt", "--rule", f"emb*={scheme}", "--dry-run")
    report = qdist.convert("in", "out", "--to", "fbtt", "--rule", f"emb*={scheme}", ranks=3)
    assert planned["output_bytes"] == report["output_bytes"]
    arrays, arguments = fbtt_files.read_folder("out")
    module, model = within("emb", arrays), random_module([10, 10, 11], [4, 8, 8], [5, 3])
    assert {key: (a.dtype, a.shape) for key, a in module.items()} == {
        key: (a.dtype, a.shape) for key, a in model.items()
    }
    assert module["L"].tolist() == [110, 11, 1]
    assert (arguments["emb"]["num_embeddings"], arguments["emb"]["use_cache"]) == (1090, False)
    error = relative_error(table_of(module, [4, 8, 8])[:1090], table.array)
    assert error == pytest.approx(qdist.column(report, "rel_error")["emb.weight"], abs=1e-5)
    assert error < 0.2
    assert tensors_of(within("head", arrays)) == {
        "bias": others["head.bias"],
        "weight": others["head.weight"],
    }
    assert Path("out/config.json").read_bytes() == Path("in/config.json").read_bytes()


@pytest.mark.parametrize("cores", ["f32", "f16", "int8"])
def test_an_archives_cores_are_written_without_a_second_fit(cores):
    safetensors_files.write("in.safetensors", {"vectors": trains.noisy_table(1500, 64)})
    qdist.convert("in.safetensors", "in.qd", "--scheme", f"tt:p=2x150x5:q=4x4x4:rank=7x13:cores={cores}")
    report = qdist.restore("in.qd", "out", "--to", "fbtt")
    assert any("widened" in note for note in report["notes"]) == (cores != "f32")
    arrays, _ = fbtt_files.read_folder("out")
    assert arrays["vectors.tt_cores.1"].dtype == np.float32
    stored = dense("in.qd")["vectors"].array
    assert relative_error(table_of(within("vectors", arrays), [4, 4, 4]), stored) < 1e-6
    assert relative_error(dense("out")["vectors"].array, stored) < 1e-6
    assert qdist.restore("in.qd", "out", "--to", "fbtt", "--resume")["was_complete"]


@pytest.mark.parametrize("options", [["tt:rank=16", "--max-error", "0.9"]])
def test_trials_may_choose_the_train(options):
    safetensors_files.write("in.safetensors", {"weight": trains.noisy_table(512, 64)})
    report = qdist.convert("in.safetensors", "out", "--to", "fbtt", "--scheme", *options)
    assert qdist.column(qdist.inspect("out"), "scheme") == qdist.column(report, "scheme")


def test_force_replaces_the_two_files_and_no_other():
    qdist.convert(save(PLAIN), "out", "--to", "fbtt", "--fbtt", SIZES)
    write_files("out", {"train.py": b"mine"})
    arguments = [save(CACHED), "out", "--to", "fbtt", "--fbtt", SIZES]
    qdist.refuses("convert", *arguments, saying="--force")
    qdist.convert(*arguments, "--force")
    assert dense("out") == {"weight": CACHED_TABLE}
    assert Path("out/train.py").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ([], "--rule 'GLOB=tt'"),
        (["--scheme", "tt:rank=1", "--max-error", "0.001"], "no tensor would be"),
        (["--scheme", "int8"], "cannot hold"),
        (["--scheme", "tt:q=4x4x5"], ["pads its 64 columns", "tt:q=4x4x4"]),
    ],
)
def test_what_fbtt_cannot_hold_is_refused(options, saying):
    safetensors_files.write("in.safetensors", {"emb.weight": trains.noisy_table(200, 64)})
    qdist.refuses(
        "convert", "in.safetensors", "out", "--to", "fbtt", *options, saying=saying, status=WRONG_USAGE
    )


def test_a_width_that_fbtts_lookups_refuse_is_refused():
    safetensors_files.write("in.safetensors", {"emb.weight": trains.noisy_table(200, 30)})
    saying = ["emb.weight", "multiple of 4"]
    qdist.refuses("convert", "in.safetensors", "out", "--to", "fbtt", "--scheme", "tt", saying=saying)


def test_names_that_would_collide_are_refused():
    save({"weight": CACHED_TABLE.array, "L": np.zeros(1)})
    qdist.refuses(
        "convert", "in.pt", "out", "--to", "fbtt", "--rule", "weight=tt", saying="'L' appears twice"
    )
    save(PLAIN | {"weight": np.zeros(1)})
    qdist.refuses("inspect", "in.pt", "--fbtt", SIZES, saying="'weight' appears twice")


@pytest.mark.parametrize(
    ("sizes", "saying", "status"),
    [
        ("rows=57", "needs q", WRONG_USAGE),
        ("", "the form is", WRONG_USAGE),
        ("q=2,3,4", "joined by x", WRONG_USAGE),
        ("q=2x3x4:row=57", "unknown", WRONG_USAGE),
        (f"table={SIZES}", "matches no module", WRONG_USAGE),
        ("q=6x4", "3 cores", FAILED),
        ("q=3x2x4", ["q=3x2x4 does not fit", "8x72x24"], FAILED),
        ("q=2x3x4:rank=4", "rank=4x6", FAILED),
        ("q=2x3x4:p=5x4x3", "p=3x4x5", FAILED),
        ("q=2x3x4:rows=61", "only 60 rows", FAILED),
        ("missing.json", "missing.json", FAILED),
    ],
)
def test_wrong_sizes_are_refused(sizes, saying, status):
    qdist.refuses("inspect", save(under("emb", CACHED)), "--fbtt", sizes, saying=saying, status=status)


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"tt_cores.1": None}, "no tt_cores.1"),
        ({"tt_cores.2": None}, "no tt_cores.2"),
        ({"tt_cores.1": PLAIN["tt_cores.1"][0]}, "[tables, p, r*q*r]"),
        ({"tt_cores.1": PLAIN["tt_cores.1"].astype(np.float64)}, "--rule '*tt_cores.*=f32'"),
        ({"cache_weight": None}, "no cache_weight"),
        ({"hashtbl": None}, "hashtbl"),
        ({"cache_state": np.zeros(4, np.int32)}, "one length"),
        ({"cache_weight": np.zeros((3, 12), np.float32)}, "not 24 long"),
        ({"cache_weight": np.zeros((3, 24), np.float16)}, "--rule '*cache_weight=f32'"),
    ],
)
def test_a_module_that_does_not_hang_together_is_refused(changes, saying):
    save(under("emb", {key: array for key, array in (CACHED | changes).items() if array is not None}))
    qdist.refuses("inspect", "in.pt", "--fbtt", SIZES, saying=["in.pt", "'emb'", saying])


def test_damage_in_the_data_is_refused_on_every_rank():
    arguments = ["convert", "in.pt", "out.qd", "--fbtt", SIZES]
    save(CACHED | {"cache_state": np.array([-1, 3, -1, 1, 2], np.int32)})
    qdist.refuses(*arguments, saying=["in.pt", "names line 3"], ranks=2)
    flip_bit(save(CACHED), Path("in.pt").read_bytes().index(PLAIN["tt_cores.2"].tobytes()))
    qdist.refuses(*arguments, saying=["in.pt", "CRC"])


def test_an_archive_takes_no_sizes():
    qdist.convert(save(PLAIN), "raw.qd")
    qdist.refuses("inspect", "raw.qd", "--fbtt", SIZES, saying="when the archive is made", status=WRONG_USAGE)


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("", "invalid JSON"),
        ("{}", "modules"),
        (json.dumps({"modules": {"": ARGUMENTS}}), "arguments"),
        (json.dumps({"modules": {"emb": {"arguments": ARGUMENTS}}}), "no tensor 'emb.tt_cores.0'"),
        *(
            (json.dumps({"modules": {"": {"arguments": ARGUMENTS | {key: value}}}}), key)
            for key, value in [
                ("num_embeddings", -1),
                ("tt_q_shapes", None),
                ("tt_ranks", [4, 0]),
                ("embedding_dim", 9),
            ]
        ),
    ],
)
def test_wrong_recorded_arguments_are_refused(text, saying):
    fbtt_files.write_folder("in", PLAIN, {})
    Path("in/fbtt.json").write_text(text)
    qdist.refuses("inspect", "in", saying=saying)


def test_a_folder_needs_only_rows_and_q_and_its_state_dict():
    fbtt_files.write_folder(
        "in", CACHED, {"": {"num_embeddings": N_ROWS, "tt_q_shapes": Q, "tt_p_shapes": None}}
    )
    qdist.convert("in", "alone", "--to", "fbtt")
    qdist.convert("in", "together", "--to", "fbtt", ranks=3)
    assert snapshot("alone") == snapshot("together")
    assert dense("alone") == {"weight": CACHED_TABLE}
    Path("in/state_dict.pt").unlink()
    qdist.refuses("inspect", "in", saying="state_dict.pt")
