"""The page of --report, in headless Chromium."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from support import llama_folders, qdist, safetensors_files
from support.tensors import Tensor, gaussian

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_report(browser):
    """Opens report.html. Afterwards no script may have failed, and nothing else may have been asked for."""
    page, faults, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield lambda: page.goto(Path("report.html").resolve().as_uri()) and page
    page.close()
    assert faults == []
    assert len(requests) == 1


def column(page, table, number):
    return page.locator(f"#{table} td:nth-child({number})").all_text_contents()


def test_it_shows_sizes_errors_rules_and_ranks(open_report):
    weights = llama_folders.write("model")
    qdist.convert(
        "model",
        "out.qd",
        "--scheme",
        "int8",
        "--rule",
        "*.1.mlp.up*=int4",
        "--report",
        "report.html",
        ranks=3,
    )
    page, worst = open_report(), "model.layers.1.mlp.up_proj.weight"
    assert f"{sum(len(tensor.data) for tensor in weights.values()) / 1e6:.2f} MB" in page.inner_text("#cards")
    assert column(page, "sizes", 1) == ["int8", "int4", "bf16 (left alone: norm)"]
    assert column(page, "kinds", 1)[0] == "model.layers.*.mlp.up_proj.weight"
    assert (
        page.locator("#kinds tbody .strip")
        .first.locator("span")
        .nth(1)
        .get_attribute("title")
        .startswith(worst)
    )
    assert column(page, "worst", 4)[0] == f"--rule '{worst}=none'"
    assert page.is_hidden("#guided")
    assert column(page, "ranks", 1) == ["0", "1", "2"]
    assert (
        page.inner_text("#bottleneck b") == json.loads(page.text_content("#data"))["bottleneck"]["activity"]
    )
    page.click("#tensors button:text-is('Error')")
    assert column(page, "tensors", 1)[0] == worst
    page.click("#tensors button:text-is('Error')")
    assert column(page, "tensors", 1)[-1] == worst


def write_model_and_text():
    settings = llama_folders.config(n_layers=1, ffn=256)
    weights = llama_folders.tensors(settings, "F32")
    norms = {name: Tensor.of(np.ones(256, np.float32)) for name in weights if "norm" in name}
    llama_folders.write("model", settings, weights | norms)
    np.save("ids.npy", np.random.default_rng(0).integers(96, size=256))


def evaluate(*candidates, context=32, n_tokens=256):
    options = "--against", "model", "--text", "ids.npy", "--context", context, "--tokens", n_tokens
    qdist.succeeds("evaluate", *candidates, *options, "--report", "report.html")


def test_an_evaluation_ranks_plots_and_suggests(open_report):
    write_model_and_text()
    name = "<img src=x>.gguf"
    qdist.convert("model", name, "--scheme", "q2_k")
    qdist.convert("model", "a.gguf", "--scheme", "q8_0")
    shutil.copy("a.gguf", "b.gguf")
    evaluate(name, "a.gguf", "b.gguf")
    page = open_report()
    assert column(page, "candidates", 1) == ["a.gguf", "b.gguf", name, "model"]
    assert column(page, "candidates", 7) == [
        "best",
        "within the errors of the best",
        "worse",
        "the reference",
    ]
    assert page.locator("#plot .point text").all_text_contents() == ["a.gguf", "b.gguf", name]
    assert page.locator("#plot .point path").count() == 3
    rules = [entry["rule"] for entry in json.loads(page.text_content("#data"))["suggestions"]]
    assert column(page, "suggestions", 6) == rules != []
    assert page.locator("img").count() == 0
    assert page.is_hidden("#conversion")


def test_one_equal_candidate_without_errors_is_plotted(open_report):
    write_model_and_text()
    evaluate("model", context=4, n_tokens=4)
    page = open_report()
    assert column(page, "candidates", 2) == ["0", ""]
    assert page.locator("#plot circle").count() == 1
    assert not any(word in page.inner_html("#evaluation") for word in ("NaN", "Infinity", "null"))
    assert page.is_hidden("#dearest")


def test_a_calibrated_conversion_leads_with_divergence(open_report):
    write_model_and_text()
    options = "--calibrate", "ids.npy", "--context", "32", "--bits", "5", "--report", "report.html"
    assert "`qdist evaluate`" in qdist.succeeds("convert", "model", "a.gguf", *options).stdout
    page = open_report()
    assert page.inner_text("#cards").startswith("KL divergence before compensation")
    assert "Largest error" not in page.inner_text("#cards")
    assert page.is_visible("#guided")


def test_names_stay_text(open_report):
    names = [
        "</script><script>console.log(1)</script>",
        "<img src=x onerror=console.log(2)>",
        "<!--<script>",
        '&amp; @DATA@ "é" \\u003c',
        "__proto__",
    ]
    safetensors_files.write("<b>.safetensors", {name: gaussian(64, 64) for name in names})
    qdist.convert("<b>.safetensors", "out.qd", "--scheme", "int8", "--report", "report.html")
    page = open_report()
    for table in "tensors", "worst", "kinds":
        assert sorted(column(page, table, 1)) == sorted(names)
    assert page.inner_text("h1").startswith("<b>.safetensors")
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(
    "tensors", [{}, {"w": gaussian(0, 4)}, {"w": gaussian(3)}], ids=["none", "empty", "lossless"]
)
def test_a_check_without_errors_has_no_such_section(open_report, tensors):
    safetensors_files.write("in.safetensors", tensors)
    qdist.convert("in.safetensors", "out.qd")
    qdist.verify("out.qd", "--report", "report.html")
    page = open_report()
    assert page.is_hidden("#errors")
    assert "NaN" not in page.inner_text("body")


def test_100000_tensors_are_sorted_and_filtered_a_page_at_a_time(open_report):
    tensor = gaussian(2, 4, dtype="F32")
    safetensors_files.write("in.safetensors", {f"h.{i // 100}.w{i % 100}": tensor for i in range(100_000)})
    qdist.succeeds(
        "convert", "in.safetensors", "out.safetensors", "--rule", "*=bf16", "--report", "report.html", "-q"
    )
    page = open_report()
    assert page.locator("*").count() < 10_000
    for _ in range(2):
        page.click("#tensors button:text-is('Name')")
    assert column(page, "tensors", 1)[:2] == ["h.999.w99", "h.999.w98"]
    page.click("#next")
    assert page.inner_text("#range") == "101 to 200 of 100,000"
    page.fill("#filter", "H.123.w4")
    assert column(page, "tensors", 1) == [f"h.123.w{i}" for i in [*range(49, 39, -1), 4]]
