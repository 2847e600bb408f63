"""--report: its data, and the files that it may replace. interop/test_report_page.py has the page."""

import json
import shlex
from pathlib import Path

import pytest

from support import llama_folders, qdist, safetensors_files
from support.tensors import gaussian


def report_of(*arguments, **options):
    printed = qdist.succeeds(*arguments, "--report", "report.json", "--json", **options).json()
    report = json.loads(Path("report.json").read_text())
    for ours, theirs in zip(report["tensors"], printed.pop("tensors"), strict=True):
        assert ours.items() >= theirs.items()
    assert report.items() >= printed.items()
    return report


def test_it_adds_to_the_json_of_convert_and_verify():
    weights = llama_folders.write("model")
    converted = report_of(
        "convert", "model", "out.qd", "--scheme", "int8", "--rule", "*.1.mlp.up*=int4", ranks=3
    )
    verified = report_of("verify", "out.qd", "--against", "model", ranks=2)
    for report, n_ranks in (converted, 3), (verified, 2):
        assert qdist.column(report, "source_bytes") == {
            name: len(tensor.data) for name, tensor in weights.items()
        }
        assert report["worst"][0]["name"] == "model.layers.1.mlp.up_proj.weight"
        errors = [report["tensors"][entry["tensor"]]["rel_error"] for entry in report["worst"]]
        assert errors == sorted(filter(None, qdist.column(report, "rel_error").values()), reverse=True)[:20]
        assert len(report["rank_seconds"]) == n_ranks
        assert report["bottleneck"]["activity"] in report["rank_seconds"][0]
    for activity in "reading", "encoding", "writing", "metadata":
        assert converted["rank_seconds"][0][activity] > 0


def test_names_give_layers_and_kinds():
    expected = {
        "h.11.ln_1.weight": ("h.*.ln_1.weight", 11),
        "layers.3.experts.17.w2": ("layers.*.experts.*.w2", 3),
        "encoder_l6_ffn_W1": ("encoder_l*_ffn_W1", 6),
        "dense_2/kernel": ("dense_*/kernel", 2),
        "blk.0.ffn_up_exps.weight[5]": ("blk.*.ffn_up_exps.weight[*]", 0),
        "fc1.weight": ("fc1.weight", None),
    }
    safetensors_files.write("in.safetensors", {name: gaussian(2) for name in expected})
    report = report_of("convert", "in.safetensors", "out.qd")
    assert {t["name"]: (t["kind"], t.get("layer")) for t in report["tensors"]} == expected


@pytest.mark.parametrize(
    "options",
    ["out.qd --scheme int8 --rename ^model=net", "out.gguf --scheme q4_k_m", "out --to hf --scheme int4"],
)
@pytest.mark.parametrize(
    "experts", [{}, {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}]
)
def test_each_rule_spares_its_tensor(options, experts):
    llama_folders.write("model", llama_folders.config(n_layers=1, ffn=256, **experts))
    command = ["model", *options.split(), "--force"]
    for entry in report_of("convert", *command)["worst"]:
        report = qdist.convert(*command, *shlex.split(entry["rule"]), "--dry-run")
        assert qdist.column(report, "scheme")[entry["name"]] == "none", entry


def test_a_rule_survives_the_shell_and_globbing():
    safetensors_files.write(
        "in.safetensors", {"it's [a]*=$HOME": gaussian(64, 64), "it's ab=$HOME": gaussian(64, 64)}
    )
    for entry in report_of("convert", "in.safetensors", "out.qd", "--scheme", "int8")["worst"]:
        report = qdist.convert(
            "in.safetensors", "b.qd", "--scheme", "int8", *shlex.split(entry["rule"]), "--dry-run"
        )
        assert [name for name, scheme in qdist.column(report, "scheme").items() if scheme == "none"] == [
            entry["name"]
        ]


def test_a_failed_check_is_reported_too():
    for seed in 0, 1:
        safetensors_files.write(f"{seed}.safetensors", {"w": gaussian(64, 64, seed=seed)})
    qdist.convert("0.safetensors", "out.qd")
    qdist.assert_failed(
        qdist.run("verify", "out.qd", "--against", "1.safetensors", "--report", "r.json", ranks=2), "differs"
    )
    report = json.loads(Path("r.json").read_text())
    assert not report["ok"]
    assert "differs" in report["error"]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_path_that_will_not_do_is_refused_before_the_work(ranks):
    llama_folders.write("model")
    command = "convert", "model", "out.qd", "--force", "--report"
    qdist.refuses(*command, "model/config.json", saying=["config.json", "not a report"], ranks=ranks)
    qdist.refuses(*command, "absent/report.html", saying="absent", ranks=ranks)
    qdist.refuses(*command, "report.txt", saying=[".html", ".json"], status=qdist.WRONG_USAGE, ranks=ranks)


@pytest.mark.parametrize("name", ["report.html", "report.json"])
def test_an_older_report_is_replaced_but_not_by_a_dry_run(name):
    llama_folders.write("model")
    for output, options in ("first.qd", []), ("second.qd", []), ("third.qd", ["--dry-run"]):
        qdist.convert("model", output, "--report", name, *options)
    assert '"second.qd"' in Path(name).read_text()
    assert not list(Path().glob("*partial"))
