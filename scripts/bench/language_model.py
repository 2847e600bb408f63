"""A causal language model's predictions on a fixed text."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from bench.process import BenchError
from bench.texts import TEXT

WINDOW_TOKENS = 1024


@dataclass(frozen=True)
class Predictions:
    log_probabilities: torch.Tensor
    """Positions by vocabulary."""
    next_tokens: torch.Tensor

    @property
    def n_tokens(self) -> int:
        return len(self.next_tokens)

    @property
    def perplexity(self) -> float:
        return float(torch.nn.functional.nll_loss(self.log_probabilities, self.next_tokens).exp())

    def divergence_from(self, original: "Predictions") -> float:
        ours, theirs = self.log_probabilities, original.log_probabilities
        return float((theirs.exp() * (theirs - ours)).sum(dim=1).mean())

    def agreement_with(self, original: "Predictions") -> float:
        same = self.log_probabilities.argmax(dim=1) == original.log_probabilities.argmax(dim=1)
        return float(same.double().mean())


def tokenize(folder: Path) -> list[torch.Tensor]:
    """The text, in windows that do not overlap."""
    transformers.logging.set_verbosity_error()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT.read_text(encoding="utf-8")).input_ids
    return list(torch.tensor(tokens).split(WINDOW_TOKENS))


def load(folder: Path) -> transformers.PreTrainedModel:
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise BenchError(f"{folder} lacks {sorted(loading['missing_keys'])}")
    return model.eval()


def _predict(model: transformers.PreTrainedModel, windows: list[torch.Tensor]) -> Predictions:
    with torch.no_grad():
        logits = torch.cat([model(window[None]).logits[0, :-1] for window in windows])
        return Predictions(logits.log_softmax(dim=1), torch.cat([window[1:] for window in windows]))


def predict(folder: Path, windows: list[torch.Tensor]) -> Predictions:
    return _predict(load(folder), windows)


def divergences_by_window(
    model: transformers.PreTrainedModel, original: transformers.PreTrainedModel, windows: list[list[int]]
) -> list[float]:
    return [
        _predict(model, [ids]).divergence_from(_predict(original, [ids])) for ids in torch.tensor(windows)
    ]
