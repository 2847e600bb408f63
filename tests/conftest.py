import os
import re

import pytest

pytest.register_assert_rewrite("support")

# In CI, a skip for any other reason is a failure: it means that the set-up missed something.
EXPECTED_SKIPS = [
    "QDIST_MARIAN_DECODER|pymarian|FBGEMM runs only",  # Marian's decoders are not packaged for every system
    "QDIST_HUGE_FILES",
    "this CPU has no",
    "the temporary folder is in memory",
    "this MPI |its proxy hides the terminal",
    "only root can|namespaces are not allowed",
    "this torch has no",
    "this llama.cpp has no",
    "cannot download",  # support/hub.py fails for the models that CI must have
]


def fail_unexpected_skip(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not re.search("|".join(EXPECTED_SKIPS), reason):
            report.outcome, report.longrepr = "failed", f"CI does not expect this skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Tests use relative paths, so that a word expected in a message cannot come from the folder's name."""
    monkeypatch.chdir(tmp_path)
