"""Checks qdist's .nemo files against NeMo itself, on the CPU.

    pip install 'nemo-toolkit[asr]==3.0.0' 'torch==2.13.*'
    python scripts/check_nemo.py build/qdist

NeMo saves a small Conformer speech model, qdist sends it along several routes, and NeMo's restore_from loads
and runs each result.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nemo
import sentencepiece
import torch
from nemo.collections.asr.models import EncDecCTCModelBPE
from omegaconf import OmegaConf

MODULES = "nemo.collections.asr.modules"
SENTENCE = "a naïve quick brown fox jumps over the lazy dog"
WIDTH, N_FEATURES, SAMPLE_RATE = 128, 32, 16000
INT8_ERROR = 0.01

ROUTES = {
    "copy": ["convert saved.nemo copy.nemo"],
    "migrated": ["convert gzip.nemo migrated.nemo"],
    "repacked": ["convert saved.nemo folder --to nemo-dir", "convert folder repacked.nemo"],
    "int8": ["convert saved.nemo int8.qd --scheme int8", "restore int8.qd int8.nemo"],
}


def train_tokenizer(folder: Path) -> None:
    """Its files become the archive's artifacts."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([SENTENCE]),
        model_prefix=str(folder / "tokenizer"),
        model_type="char",
        minloglevel=2,
    )
    (folder / "vocab.txt").write_bytes((folder / "tokenizer.vocab").read_bytes())


def save_model(path: Path) -> Any:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tokenizer:
        train_tokenizer(Path(tokenizer))
        config = {
            "tokenizer": {"dir": tokenizer, "type": "bpe"},
            "preprocessor": {
                "_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor",
                "features": N_FEATURES,
            },
            "encoder": {
                "_target_": f"{MODULES}.ConformerEncoder",
                "feat_in": N_FEATURES,
                "n_layers": 2,
                "d_model": WIDTH,
                "untie_biases": False,
            },
            "decoder": {"_target_": f"{MODULES}.ConvASRDecoder", "feat_in": WIDTH, "num_classes": -1},
        }
        model = EncDecCTCModelBPE(OmegaConf.create(config))
        model.save_to(str(path))
    return model


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def log_probabilities(model: Any) -> torch.Tensor:
    noise = torch.randn(1, SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        outputs = model.eval()(input_signal=noise, input_signal_length=torch.tensor([SAMPLE_RATE]))
    return torch.as_tensor(outputs[0])


def restored_errors(path: Path, original: Any) -> tuple[float, float]:
    """The relative errors of the worst tensor and of the model's output."""
    restored = EncDecCTCModelBPE.restore_from(str(path), map_location="cpu", strict=True)
    if restored.tokenizer.text_to_ids(SENTENCE) != original.tokenizer.text_to_ids(SENTENCE):
        sys.exit(f"{path.name}: the tokenizer changed")
    weights = restored.state_dict()
    worst = max(relative_error(weights[name], tensor) for name, tensor in original.state_dict().items())
    return worst, relative_error(log_probabilities(restored), log_probabilities(original))


def check(binary: Path, folder: Path) -> bool:
    original = save_model(folder / "saved.nemo")
    (folder / "gzip.nemo").write_bytes(gzip.compress((folder / "saved.nemo").read_bytes()))
    passed = True
    for name, commands in ROUTES.items():
        for command in commands:
            subprocess.run([binary, *command.split(), "-q"], cwd=folder, check=True)
        errors = restored_errors(folder / f"{name}.nemo", original)
        is_right = all(0 < error < INT8_ERROR if name == "int8" else error == 0 for error in errors)
        verdict = "ok" if is_right else "WRONG"
        print(f"{name}: {verdict}; relative errors: worst tensor {errors[0]:.2g}, output {errors[1]:.2g}")
        passed &= is_right
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("qdist", type=Path, help="the program to check")
    binary = parser.parse_args().qdist.resolve()
    print(f"NeMo {nemo.__version__}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        return 0 if check(binary, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
