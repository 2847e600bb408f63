"""Small random models and tokenizers that transformers builds and saves."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support.qdist import REPOSITORY

TEXTS = [
    "In 1969, 12345678 people didn't pay $3.14 for it; I'LL say.",
    "def f(x):\n\tif x >= 10:\n        return a/b  # ok\n\n\nprint(camelCase_2)",
    "Привет, мир! 你好，世界。 こんにちは مرحبا नमस्ते 🙂 naïve",
]
CORPUS = [*(REPOSITORY / "scripts/bench/prose.txt").read_text().splitlines(), *TEXTS * 3]
VOCABULARY = 704

_WORDS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = (
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    r"[^\r\n\p{L}\p{N}]?",
)
PATTERNS = {
    "llama-bpe": rf"{_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    rf"\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}

# The threads of torch spin, which is very slow when other tests share the cores.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


def _save_byte_level(folder, kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind != "qwen2"))
    steps = [
        pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 9, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if kind != "qwen2":
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    fast.save_pretrained(folder)
    return lambda text: fast(text).input_ids


def _save_pieces(folder, kind):
    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "split_digits": True,
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=VOCABULARY - 4,
        normalization_rule_name="identity",
        minloglevel=2,
        **settings,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    if kind == "pieces":
        Path(folder, "tokenizer.model").write_bytes(model.getvalue())
        return lambda text: pieces.encode(text, add_bos=True)
    ids = {pieces.id_to_piece(i): i for i in range(len(pieces))}
    merges = [(p[:n], p[n:]) for p in ids for n in range(1, len(p)) if p[:n] in ids and p[n:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return lambda text: tokenizer.encode(text).ids


def save_tokenizer(folder, kind):
    """Returns the function from text to ids."""
    return (_save_byte_level if kind in PATTERNS else _save_pieces)(folder, kind)


def build(model_type, dtype=torch.float32, **settings):
    """Its weights are large enough for attention to depend on position, and no norm or bias is neutral."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | settings)
    )
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.05 if weight.ndim > 1 else 0.2)
    return model.to(dtype).eval()


@torch.no_grad()
def logits(model, ids):
    return model(torch.tensor([ids])).logits[0].float().numpy()
