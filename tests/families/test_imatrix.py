"""An imatrix guides the right columns of the right tensors where a model keeps Hugging Face's names.

Each set of sums has heavy columns of its own. The output then goes on to GGUF, where names and columns are
the imatrix's, and there those columns must have much less error than the rest. QDIST_SWEEP=full tries each
family.
"""

import os
import re

import numpy as np
import pytest

from support import families, gguf_files, qdist, tiny_models
from support.tensors import relative_error

GROUP = 32
SCHEME = "--scheme", f"int8:group={GROUP}"
FOLDER, FOR_VLLM, ARCHIVE = "out --to hf", "out --to hf --runtime vllm", "out.qd"
HAS_OTHER_TOKENIZER = {"bert", "xlm-roberta", "t5"}
INPUTS_FIRST = {"gpt_oss", "llama4", "llama4_text"}  # their stacks of experts

AS_LLAMA_CPP_NEEDS = {
    "deepseek_v2": {"topk_method": "greedy"},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}}
    | {"head_dim": 128},
}

CASES = [
    ("falcon", FOLDER),  # names of its own, and fused queries, keys and values
    ("qwen3_5_text", FOLDER),  # reordered columns
    ("deepseek_v3", ARCHIVE),  # latent attention, and stacks that GGUF has apart
    ("gemma4_moe", FOR_VLLM),  # stacks that are cut, and that GGUF has fused
    ("llama4_text", FOLDER),  # transposed stacks that are cut
    ("gpt_oss", ARCHIVE),  # and that are not
]
if os.environ.get("QDIST_SWEEP") == "full":
    names = sorted(tiny_models.MODELS.keys() - HAS_OTHER_TOKENIZER - {"gpt2"})
    CASES = [(name, output) for name in names for output in (FOR_VLLM, ARCHIVE)]
    for name in "gpt_oss", "deepseek_v4":
        CASES.remove((name, FOR_VLLM))  # once cut, their experts have no way on to GGUF


def entry_of(name):
    return name.replace("attn_v_b", "attn_kv_b")


def write_imatrix():
    """Returns the model's matrices in GGUF, and for each the mask of its heavy columns."""
    qdist.convert("model", "floats.gguf", "--scheme", "f32")
    matrices = {
        name: values
        for name, values in gguf_files.values("floats.gguf").items()
        if re.fullmatch(r"blk\.(?!.*(conv|attn_k_b)).*weight", name)
        and values.ndim > 1
        and values.shape[-1] % GROUP == 0
    }
    generator, heavy = np.random.default_rng(0), {}
    for name, values in matrices.items():
        n_sets = len(values) if "_exps" in name else 1
        places = generator.integers(GROUP, size=(n_sets, values.shape[-1] // GROUP))
        heavy[name] = np.eye(GROUP, dtype=bool)[places].reshape(n_sets, 1, -1)
    # What transformers keeps in one tensor has one input.
    for first, second in [("gate_exps", "up_exps"), ("attn_qkv.", "attn_gate.")]:
        heavy |= {name: heavy.get(name.replace(second, first), mask) for name, mask in heavy.items()}
    gguf_files.write_imatrix("i.gguf", {entry_of(name): 1 + 1e6 * mask[:, 0] for name, mask in heavy.items()})
    return matrices, heavy


def heavy_error_shares(output, matrices, heavy):
    """For each quantized matrix, the error in its heavy columns over that in all, in its worst set."""
    qdist.convert(output, "back.gguf", "--scheme", "f32", "--force")
    decoded, shares = gguf_files.values("back.gguf"), {}
    for name, values in matrices.items():
        errors = np.abs(decoded[name] - values).reshape(len(heavy[name]), -1, values.shape[-1])
        if errors.any():
            shares[name] = max(
                error[:, mask[0]].mean() / error.mean()
                for error, mask in zip(errors, heavy[name], strict=True)
            )
    return shares


@pytest.mark.parametrize(("name", "output"), CASES)
def test_each_matrix_gets_its_own_entry(name, output):
    families.save(name, fused=True, **AS_LLAMA_CPP_NEEDS.get(name, {}))
    matrices, heavy = write_imatrix()
    report = qdist.convert("model", *output.split(), *SCHEME, "--imatrix", "i.gguf")
    shares = heavy_error_shares(output.split()[0], matrices, heavy)
    unguided = {key for key in shares if "_exps" in key and name in INPUTS_FIRST and output == ARCHIVE}
    assert len(shares) > len(unguided)
    assert {key for key, share in shares.items() if share > 0.7} == unguided
    assert not unguided or "inputs first" in str(report["notes"])


def test_an_archive_is_guided_under_new_names_and_as_a_source():
    families.save("gpt_neox")
    matrices, heavy = write_imatrix()
    guided = *SCHEME, "--imatrix", "i.gguf"
    qdist.convert("model", "away.qd", "--rename", "^gpt_neox=other")
    qdist.convert("away.qd", "out.qd", "--rename", "^other=gpt_neox", *guided)
    assert max(heavy_error_shares("out.qd", matrices, heavy).values()) < 0.7


def test_gpt2s_matrices_cannot_be_guided():
    families.save("gpt2")
    write_imatrix()
    qdist.refuses("convert", "model", "out.qd", *SCHEME, "--imatrix", "i.gguf", saying="inputs first")


def test_transformers_computes_with_a_guided_folder():
    families.save("llama")
    write_imatrix()
    qdist.convert("model", "out", "--to", "hf", "--scheme", "int4:group=32:asym", "--imatrix", "i.gguf")
    logits, expected = (families.logits_of("llama", tiny_models.IDS, folder) for folder in ("out", "model"))
    assert 0 < relative_error(logits, expected) < 0.4
