"""The make rules that need no decoder."""

import subprocess
from pathlib import Path

from support import qdist
from support.marian_files import SAMPLES, assert_same_bin


def make(model, *settings):
    command = ["make", "-f", qdist.REPOSITORY / "scripts/marian/Makefile", "shortlist", "quantize", *settings]
    command += [f"QDIST={qdist.BINARY}", f"MODEL={SAMPLES / model}", f"LEX={SAMPLES}/lex.s2t"]
    command += [f"SRC_VOCAB={SAMPLES}/vocab.src.yml", f"TRG_VOCAB={SAMPLES}/vocab.trg.yml"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_outputs_follow_the_variables():
    assert "marian-conv" in make("model.npz").stdout
    assert "marian-conv" not in make("model.npz").stdout
    assert make("odd.npz", "SHORTLIST_SIZES=16 5 0").returncode == 0
    assert Path("quantized/lex.bin").read_bytes() == (SAMPLES / "lex.16-5-0.bin").read_bytes()
    assert_same_bin("quantized/model.intgemm8.bin", SAMPLES / "odd.padded.intgemm8.bin")
    assert "absent.npz: no such file" in make("absent.npz").stderr
