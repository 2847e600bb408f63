"""Compares two builds over every source, sink and family of schemes, for a change that should alter nothing.

    python -m support.comparison REFERENCE_PROGRAM [REGEX]

Each conversion runs on 1 and 3 ranks, and its output is then inspected and verified. The statuses, the JSON
and the bytes must agree. The expression picks conversions by their command. The reference's results are kept
in the build folder for the next time.
"""

import json
import math
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

from support import corpus, qdist, sinks
from support.folders import snapshot

FOLDER = Path(qdist.BINARY).parent / "comparison"
FAMILIES = ["f32", "int8", "tt:rank=2", "q8_0", "intgemm8", "packed8avx2"]
MEASURED = {"seconds", "peak_memory_bytes"}
# Reordering rows reorders the sums of their errors.
ERROR_TOLERANCE = 1e-6
# These say how the work was done. A difference in them is shown, and is no failure.
COSTS = ("/memory_bytes:", "/slices:")


def write_inputs(folder):
    folder.mkdir(parents=True)
    sinks.write_sources(folder, row_counts=(64, 64, 64), n_columns=256)
    corpus.write_models(folder)
    for sink in sinks.SINKS:
        qdist.succeeds(*sink.command(folder, folder / f"format-{sink.name}"), "--force")
    for scheme in "none", "int4:axis=0", "q4_k", "tt:rank=4":
        qdist.convert(folder / "llama", folder / f"llama-{scheme}.qd", "--scheme", scheme)
    qdist.convert(folder / "llama", folder / "llama-bin", "--to", "hf-bin")
    qdist.convert(folder / "mixtral", folder / "mixtral-bin", "--to", "hf-bin")
    qdist.convert(folder / "mixtral", folder / "mixtral-int8.qd", "--scheme", "int8")
    qdist.convert(folder / "llama", folder / "llama-w4", "--to", "hf", "--scheme", "int4:asym")
    qdist.convert(folder / "qwen3_moe", folder / "qwen3_moe.gguf")
    qdist.convert(folder / "marian.npz", folder / "marian.qd", "--scheme", "int8")


def conversions(folder):
    for source in sorted(folder.iterdir()):
        if source.name.startswith("format-"):
            for sink in dict.fromkeys(sink.name for sink in sinks.SINKS):
                yield from ([source, "--to", sink, "--scheme", scheme] for scheme in FAMILIES)
        elif not source.name.startswith("input-"):
            yield from ([source, *options] for options in corpus.recipes(source))
    for expected in sorted(qdist.SAMPLES_FOLDER.glob("*.expected.json")):
        merge = ["--merge-ranks"] * ("merged" in json.loads(expected.read_bytes()))
        yield [str(expected).removesuffix(".expected.json"), "--to", "qd", "--scheme", "int8", *merge]


def outcome(*arguments, ranks=None):
    result = qdist.run(*arguments, "--json", ranks=ranks)
    report = result.json() if result.stdout else {}
    return {"status": result.status} | {key: value for key, value in report.items() if key not in MEASURED}


def observe(source, *options):
    seen, output = {}, FOLDER / "scratch/out"
    for ranks in None, 3:
        shutil.rmtree(output.parent, ignore_errors=True)
        output.parent.mkdir()
        run = seen[f"{ranks or 1} ranks"] = outcome("convert", source, output, *options, ranks=ranks)
        if run["status"] != 0:
            return seen
        run["files"] = [run["files"], snapshot(output.parent)]
    merge = [option for option in options if option == "--merge-ranks"]
    return seen | {
        "inspect": outcome("inspect", output),
        "verify": outcome("verify", output, "--against", source, *merge),
    }


def differences(a, b, path=""):
    if isinstance(a, dict) and isinstance(b, dict):
        for key in sorted(a.keys() | b.keys()):
            yield from differences(a.get(key), b.get(key), f"{path}/{key}")
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            yield from differences(x, y, f"{path}/{index}")
    elif a != b and not (
        isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=ERROR_TOLERANCE)
    ):
        yield f"{path}: {str(a)[:200]} became {str(b)[:200]}"


def main(reference, pattern=""):
    as_reference = mock.patch.object(qdist, "BINARY", str(Path(reference).resolve()))
    stamp, inputs = FOLDER / snapshot(reference)[""], FOLDER / "inputs"
    if not stamp.exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        with as_reference:
            write_inputs(inputs)
        stamp.write_text("{}")
    known, n_same, n_different = json.loads(stamp.read_text()), 0, 0
    for arguments in conversions(inputs):
        command = " ".join([Path(arguments[0]).name, *arguments[1:]])
        if not re.search(pattern, command):
            continue
        if command not in known:
            with as_reference:
                known[command] = observe(*arguments)
        found = list(differences(known[command], observe(*arguments)))
        costs = [line for line in found if any(cost in line for cost in COSTS)]
        found = [line for line in found if line not in costs]
        n_same, n_different = n_same + (not found), n_different + bool(found)
        if costs:
            print(f"({command}: {costs[0]})", flush=True)
        if found:
            print(command, *found[:4], sep="\n    ", flush=True)
    stamp.write_text(json.dumps(known))
    print(f"{n_same} conversions agree, and {n_different} differ")
    return n_different > 0 or n_same == 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
