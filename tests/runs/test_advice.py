"""Messages lead with what was asked for, use one set of names, and say what to do next."""

import json
from pathlib import Path

import pytest

from support import llama_folders, qdist

OUTPUTS = {"gguf": ["out.gguf"], "hf": ["out", "--to", "hf"], "qd": ["out.qd"], "pt": ["out.pt"]}


def refuses(*arguments: str, saying: str | list[str]) -> qdist.Result:
    return qdist.refuses(*arguments, saying=saying, status=qdist.WRONG_USAGE)


def table_of(text: str) -> dict[str, str]:
    """Each listed tensor's scheme."""
    rows = text[text.index("name  ") :].split("\n\n")[0].splitlines()[1:]
    return {cells[0]: cells[3] for cells in map(str.split, rows)}


def groups_of(text: str) -> list[list[str]]:
    return [line.split()[:5] for line in text.splitlines() if line.startswith("  ") and " tensor" in line]


@pytest.mark.parametrize(
    ("output", "typed", "nearest"),
    [
        ("gguf", "q4km", "q4_k_m"),
        ("gguf", "Q5-K-S", "q5_k_s"),
        ("gguf", "IQ4_XXS", "iq4_xs"),
        ("gguf", "int3", "q3_k_m"),
        ("gguf", "int8", "q8_0"),
        ("gguf", "fp16", "f16"),
        ("hf", "w4a16", "int4"),
        ("hf", "q4_k_m", "int4"),
        ("hf", "q8_0", "int8"),
        ("hf", "mxfp4_moe", "mxfp4"),
        ("hf", "float8", "fp8"),
        ("hf", "nvpf4", "nvfp4"),
        ("qd", "4bit", "int4"),
        ("pt", "bfloat16", "bf16"),
        ("pt", "float16", "f16"),
        ("pt", "int8", "bf16"),
    ],
)
def test_a_wrong_scheme_gets_the_nearest_that_the_output_holds(output: str, typed: str, nearest: str) -> None:
    llama_folders.write("model", llama_folders.config(n_layers=1))
    # The option comes before the output is known.
    result = refuses("convert", "--scheme", typed, "model", *OUTPUTS[output], saying=typed)
    assert result.error.split(f"the nearest for {output} is ")[1].split()[0].rstrip(",.") == nearest
    qdist.convert("model", *OUTPUTS[output], "--scheme", nearest, "--dry-run")


@pytest.mark.parametrize(
    ("command", "saying"),
    [
        ("convert in out --to hf --scheme awq", "the usual ones for hf are int8, int4, fp8, bf16, f32,"),
        ("convert in out.pt --scheme int4", "to keep int4, write a .qd archive or use --to hf"),
        ("convert in out.gguf --rule w=q4_k_m", ["only --scheme takes", "is q4_k,"]),
        ("convert in out.gguf --rule w=int4", "is q4_k."),
        ("convert in out.gguf --scheme q8_0,q4km --max-error 0.1", ["scheme 'q4km'", "is q4_k,"]),
        ("convert in out.qd --scheme int4,group=64", "int4:group=64"),
        ("average a b --output out.gguf --scheme q4km", "for gguf is q4_k_m"),
        ("average a b --output out --scheme int5", "the nearest is q5_k_m"),
        ("convert in out.gguf Q4_K_M", "write --scheme Q4_K_M"),
        ("convert in out --scheme int4", "add --to hf"),
        ("convert in out.qd --schem=int4", "did you mean --scheme?"),
        ("convert in out.qd -dryrun", "did you mean --dry-run?"),
        ("convert in -o out.qd", "for example: mpirun"),
        ("convrte in out.qd", "did you mean convert?"),
        ("quantize in out.gguf", "qdist convert"),
    ],
    ids=str,
)
def test_a_typical_mistake_gets_its_cure(command: str, saying: str | list[str]) -> None:
    refuses(*command.split(), saying=saying)


def test_only_a_name_like_the_hubs_is_taken_for_one() -> None:
    qdist.refuses("inspect", "Qwen/Qwen3-8B", saying="download")
    Path("Qwen").mkdir()
    assert "download" not in qdist.refuses("inspect", "Qwen/Qwen3-8B", saying="check the path").error


def test_a_dry_run_leads_with_the_size_and_lists_tensors_on_request() -> None:
    llama_folders.write("model")
    command = "convert", "model", "out.gguf", "--scheme", "q4_k_m", "--dry-run"
    with Path("both").open("w") as both:
        qdist.succeeds(*command, stdout=both, stderr=both)
    brief, verbose = Path("both").read_text(), qdist.succeeds(*command, "-v").stdout
    plan = qdist.convert(*command[1:])
    assert "qdist: note:" in brief
    assert "blk." not in brief
    assert table_of(verbose).keys() == qdist.column(plan, "scheme").keys()
    for text in brief, verbose:
        assert text.startswith("Would write out.gguf")
        assert f"({plan['output_bytes']} bytes)" in text.splitlines()[0]


def test_every_command_names_a_ggufs_tensors_and_schemes_alike() -> None:
    llama_folders.write("model")
    command = "convert", "model", "out.gguf", "--scheme", "q4_k_m", "-v"
    planned, written = (qdist.succeeds(*command, *more).stdout for more in (["--dry-run"], []))
    listed = qdist.succeeds("inspect", "out.gguf").stdout
    checked = qdist.succeeds("verify", "out.gguf", "--against", "model", "-v", "--report", "r.json").stdout
    assert table_of(written)["blk.0.attn_norm.weight"] == "f32"
    assert len(groups_of(written)) == 3
    for text in planned, listed, checked:
        assert table_of(text) == table_of(written)
        assert groups_of(text) == groups_of(written)
    assert qdist.column(json.loads(Path("r.json").read_text()), "scheme").keys() == table_of(written).keys()


def test_verify_lists_a_ggufs_experts_as_convert_does() -> None:
    llama_folders.write(
        "model",
        llama_folders.config(n_layers=1, model_type="mixtral", num_local_experts=2, num_experts_per_tok=1),
    )
    written = qdist.column(qdist.convert("model", "out.gguf"), "bytes")
    assert "blk.0.ffn_up_exps.weight[1]" in written
    assert qdist.column(qdist.verify("out.gguf", "--against", "model"), "bytes") == written


@pytest.mark.parametrize("output", [["out.gguf"], ["out.qd", "--rename", "^model=net"]], ids=" ".join)
def test_a_note_names_tensors_as_the_table_does(output: list[str]) -> None:
    llama_folders.write("model", llama_folders.config(n_layers=1, width=64))
    plan = qdist.convert("model", *output, "--scheme", "q4_k_m", "--dry-run")
    (note,) = (note for note in plan["notes"] if "fallback" in note)
    names = set(note.split(": ")[1].split(" and ")[0].split(", "))
    assert len(names) > 1
    assert names <= qdist.column(plan, "scheme").keys()
