"""--rename."""

import re

import pytest

from support import catalog, qdist, safetensors_files
from support.tensors import gaussian

TENSORS = {
    "module.layers.10.module.w": gaussian(64, 64),
    "module.head=1": gaussian(8),
    "optimizer.exp_avg": gaussian(64, 64, seed=1),
}


@pytest.fixture(autouse=True)
def source(in_an_empty_folder):
    safetensors_files.write("in.safetensors", TENSORS)


@pytest.mark.parametrize(
    ("renames", "names"),
    [
        ([r"^module\.="], ["layers.10.module.w", "head=1", "optimizer.exp_avg"]),
        ([r"module\.="], ["layers.10.w", "head=1", "optimizer.exp_avg"]),
        (
            [r"layers\.(\d+)=h[\1]", r"^module\.h\[=x=["],
            ["x=[10].module.w", "module.head=1", "optimizer.exp_avg"],
        ),
        ([r"\=1$=é"], ["module.layers.10.module.w", "module.headé", "optimizer.exp_avg"]),
        ([r"[[:digit:]\=]+=\$1"], ["module.layers.$1.module.w", "module.head$1", "optimizer.exp_avg"]),
        (["^=model."], [f"model.{name}" for name in TENSORS]),
        ([r".*=<\0>"], [f"<{name}>" for name in TENSORS]),
    ],
)
def test_renames_apply_in_order_to_every_match(renames, names):
    qdist.convert("in.safetensors", "out.safetensors", *(f"--rename={rename}" for rename in renames))
    assert safetensors_files.read("out.safetensors") == dict(zip(names, TENSORS.values(), strict=True))


@pytest.mark.parametrize(
    ("regex", "text"),
    [
        (r"\.([\d]+)\.", r"_\1_"),
        (r"^[\w\.]+\.(\w)$", r"\1"),
        (r"[^\d\s\.]+\=", "x"),
        (r"[a\-z\]\^\\]", "A"),
        (r"[]*?\d]\d?", "N"),
        (r"\bw\b", "$weight"),
    ],
)
def test_escapes_mean_what_they_do_in_python(regex, text):
    report = qdist.convert("in.safetensors", "out.safetensors", "--rename", f"{regex}={text}")
    assert set(qdist.column(report, "dtype")) == {re.sub(regex, text, name) for name in TENSORS}


@pytest.mark.parametrize("form", catalog.FORMATS, ids=str)
def test_globs_match_the_sources_names(form):
    options = ["--exclude", "optimizer.*", "--rule", "module.head=1=f32", "--rename", r"^module\.="]
    report = qdist.convert("in.safetensors", *form.output("out"), *options, ranks=2)
    assert qdist.column(report, "scheme") == {"layers.10.module.w": "none", "head=1": "f32"}
    assert form.read(form.path("out"))["head=1"].array.tolist() == TENSORS["module.head=1"].array.tolist()


def test_names_that_collide_are_refused():
    qdist.refuses(
        "convert", "in.safetensors", "out.qd", "--rename", "^m.*=same", saying=["collide", "'same'"]
    )


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        ("module", "REGEX=TEXT"),
        ("(=x", "regular expression"),
        (r"m=\1", "group"),
        ("absent=x", "no tensor"),
        (r"^.*?\.=", "'*?'"),
        (r"^(?:module)\.=", "'(?'"),
        (r"\D=x", r"\D"),
        ("(module)=$1", r"as \1"),
        (r"(module)=\g<1>", r"as \1"),
        (r"(|)(\1\1)*=x", "only the TEXT"),
    ],
)
def test_a_rename_that_cannot_work_is_wrong_usage(rename, cause):
    qdist.refuses(
        "convert", "in.safetensors", "out.qd", "--rename", rename, saying=cause, status=qdist.WRONG_USAGE
    )
