"""A text gets the ids that transformers gives it. runs/test_text_files.py has the refusals."""

import functools
import io
import json
import os
import shutil
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Split
from transformers import AutoTokenizer

from support import hub, qdist, token_ids, tokenizer_files
from support.splitting_rules import RULES
from support.token_ids import awkward_texts

SPECIALS = ["<s>", "</s>", "<unk>"]
TEXTS = awkward_texts(SPECIALS)
ESCAPE = normalizers.Replace(" ", "▁")
PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), ESCAPE])
UNPRINTED = [*range(0x21), *range(0x7F, 0xA1), 0xAD]  # the bytes that GPT-2 spells from U+0100 on


def write(files, **config):
    shutil.rmtree("model", ignore_errors=True)
    tokenizer_files.write("model", files, **{"vocabulary": 2000} | config)


def save(tokenizer, settings=None, **config):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | (settings or {})
    files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": settings}
    write(files, **config)


def assert_ids(encode, texts=TEXTS, model="model", n_vocabulary=2000):
    found = token_ids.of_texts(model, texts, n_vocabulary=n_vocabulary)
    for text, result in zip(texts, found, strict=True):
        assert not isinstance(result, str), result
        assert result.ids == encode(text), text[:40]
    return found[0].bos


def transformers_ids():
    tokenizer = AutoTokenizer.from_pretrained("model")
    return lambda text: tokenizer(text, add_special_tokens=False).input_ids


@functools.cache
def _trained_on_bytes():
    """No rule cuts its words, so that a wrong cut shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=1900, special_tokens=SPECIALS, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([TEXTS[0][at : at + 16] for at in range(len(TEXTS[0]))][::3], trainer)
    return tokenizer.to_str()


def byte_level(rule=RULES["llama-bpe"]):
    tokenizer = Tokenizer.from_str(_trained_on_bytes())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(rule.steps)
    tokenizer.normalizer = normalizers.NFC() if rule.has_nfc else None
    tokenizer.model.ignore_merges = rule.ignores_merges
    return tokenizer


@functools.cache
def piece_file(**options):
    settings = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "hard_vocab_limit": False}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    settings |= {"character_coverage": 0.98, "allow_whitespace_only_pieces": True}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[0].split("\n")),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **settings | options,
    )
    return model.getvalue()


def pieces(normalizer=PREPEND, splitter=None, **options):
    model = sentencepiece.SentencePieceProcessor(model_proto=piece_file())
    ids = {model.id_to_piece(i): i for i in range(len(model))}
    merges = [(p[:n], p[n:]) for p in ids for n in range(1, len(p)) if p[:n] in ids and p[n:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, **{"unk_token": "<unk>", "byte_fallback": True} | options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def assert_same_as(tokenizer, texts=TEXTS):
    save(tokenizer)
    return assert_ids(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, texts)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_released_tokenizers(name):
    folder = Path(hub.download(name, ["config.json", "tokenizer.json", "tokenizer_config.json"]))
    write({file: (folder / file).read_bytes() for file in ["tokenizer.json", "tokenizer_config.json"]})
    shutil.copyfile(folder / "config.json", "model/config.json")
    texts = awkward_texts(["<|endoftext|>", "<|im_start|>"], n_parts=3000)[:1]
    assert assert_ids(transformers_ids(), texts, n_vocabulary=50304) is None


@pytest.mark.parametrize("name", RULES)
def test_released_splitting_rules(name):
    assert_same_as(byte_level(RULES[name]))


@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_what_becomes_of_a_match(behavior):
    for invert in (False, True):
        steps = [Split(Regex(r"\s|\p{P}"), behavior, invert), ByteLevel(invert, use_regex=False)]
        assert_same_as(byte_level(RULES["gpt-2"]._replace(steps=steps)))


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+|[^\w\s]+",
        r"\b",
        r"^ *|\s$",
        r"\p{Han}+|\p{Katakana}+",
        r" ?[^(\s|[.,!?。])]+",
        r"\u00ef|\x41{1,2}",
    ],
)
def test_patterns_mean_what_they_do_to_oniguruma(pattern):
    steps = [Split(Regex(pattern), "isolated"), ByteLevel(False, use_regex=False)]
    assert_same_as(byte_level(RULES["gpt-2"]._replace(steps=steps)))


@pytest.mark.parametrize(
    ("normalizer", "splitter", "options"),
    [
        (PREPEND, None, {}),
        (PREPEND, None, {"byte_fallback": False, "fuse_unk": True}),
        (ESCAPE, Split(" ", "merged_with_previous"), {"byte_fallback": False}),
        (None, Metaspace(prepend_scheme="first", split=False), {}),
        (normalizers.NFKC(), Metaspace(), {"ignore_merges": True}),
        (normalizers.NFD(), pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), Metaspace()]), {}),
        (normalizers.Strip(), Metaspace(prepend_scheme="first"), {}),
        (normalizers.Replace(Regex(" {2,}"), " "), Metaspace(prepend_scheme="first"), {}),
    ],
)
def test_pieces_in_tokenizer_json(normalizer, splitter, options):
    assert assert_same_as(pieces(normalizer, splitter, **options)) == 1


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_unigram(byte_fallback):
    model = sentencepiece.SentencePieceProcessor(model_proto=piece_file(model_type="unigram"))
    vocabulary = [(model.id_to_piece(i), model.get_score(i)) for i in range(len(model))]
    tokenizer = Tokenizer(models.Unigram(vocabulary, 0, byte_fallback))
    tokenizer.normalizer = normalizers.Replace(Regex(r"(?<!\n)^"), "▁")
    tokenizer.pre_tokenizer = Metaspace(prepend_scheme="never", split=byte_fallback)
    assert_same_as(tokenizer)


@pytest.mark.parametrize("make", [byte_level, pieces])
def test_added_tokens_with_each_flag(make):
    tokenizer = make()
    flags = {"<l>": "lstrip", "<r>": "rstrip", "people": "single_word", "<n>": "normalized", "   ": "special"}
    tokenizer.add_tokens(
        [AddedToken(text, **{"normalized": False, flag: True}) for text, flag in flags.items()]
    )
    tokenizer.add_tokens(["<n>x", "e\u0301"])
    assert_same_as(tokenizer, awkward_texts(["<l>", "<r>", "<n>", "<n>x", "people"]))


@pytest.mark.parametrize(
    ("make", "model_type", "settings"),
    [
        (pieces, "llama", {"tokenizer_class": "LlamaTokenizer"}),
        (pieces, "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        (pieces, "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        (pieces, "llama", {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True}),
        (pieces, "mistral", {"tokenizer_class": "LlamaTokenizer"}),
        (
            pieces,
            "phi3",
            {
                "tokenizer_class": "LlamaTokenizer",
                "added_tokens_decoder": {"2": {"content": "</s>", "rstrip": True, "special": True}},
            },
        ),
        (pieces, "gemma2", {"tokenizer_class": None}),
        (byte_level, "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        (
            byte_level,
            "llama",
            {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "eos_token": "the"},
        ),
        (byte_level, "granite", {"tokenizer_class": "GPT2Tokenizer"}),
        (byte_level, "qwen2", {}),
        (byte_level, "qwen3", {}),
        (byte_level, "qwen3_5_text", {"tokenizer_class": None}),
        (byte_level, "cohere2", {"tokenizer_class": "CohereTokenizer"}),
        (byte_level, "olmoe", {"tokenizer_class": None, "added_tokens_decoder": {"0": {"content": "<s>"}}}),
    ],
)
def test_the_class_that_transformers_takes(make, model_type, settings):
    save(make(), settings)
    Path("model/config.json").write_text(json.dumps({"model_type": model_type}))
    assert_ids(transformers_ids())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False, "user_defined_symbols": "\n,▁▁▁,<a>"},
        {"model_type": "unigram"},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True, "byte_fallback": False},
    ],
    ids=str,
)
def test_tokenizer_model_alone(options):
    """SentencePiece stands in for transformers, which needs protobuf to read the file."""
    model = sentencepiece.SentencePieceProcessor(model_proto=piece_file(**options))
    write({"tokenizer.model": piece_file(**options)})
    texts = awkward_texts()
    if options.get("model_type") == "unigram":
        texts = [text.replace("<0x41>", "") for text in texts]  # to transformers, that is the byte's piece
    if "normalization_rule_name" in options:
        texts = ["  Ｗide  ﬁ ² the\tend Привет ☃☃ "]
    assert assert_ids(model.encode, texts) == 1


@pytest.mark.parametrize("name", ["llama-bpe", "tekken"])
def test_ranks(name):
    tokens = [
        *(bytes([byte]) for byte in range(256)),
        b"th",
        b"the",
        b" the",
        b"  ",
        b"19",
        b"people",
        b"\xd0\xb8",
    ]
    spell = ByteLevel(False, use_regex=False).pre_tokenize_str
    alphabet = sorted(ByteLevel.alphabet(), key=lambda c: ord(c) if ord(c) < 256 else UNPRINTED[ord(c) - 256])
    texts = [*alphabet, *(spell(token.decode())[0][0] for token in tokens[256:])]
    first = 4 * (name == "tekken")
    ids = {text: first + rank for rank, text in enumerate(texts)}
    merges = [(p[:n], p[n:]) for p in ids for n in range(1, len(p)) if p[:n] in ids and p[n:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(RULES[name].steps)
    pattern = json.loads(tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    files = {"tekken.json": tokenizer_files.tekken(pattern, tokens)}
    write(files if first else {"tokenizer.model": tokenizer_files.tiktoken(tokens)})
    assert_ids(lambda text: tokenizer.encode(text).ids, awkward_texts())
    if first:
        assert token_ids.of_texts("model", ["[INST]the</s>"]) == [(1, [3, ids["the"], 2])]


@pytest.mark.parametrize("make", [lambda: byte_level(RULES["qwen2"]), pieces])
def test_a_gguf_gives_the_ids_of_its_source(make):
    tokenizer = make()
    bos = assert_same_as(tokenizer)
    qdist.convert("model", "out.gguf")
    assert (
        assert_ids(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, model="out.gguf") == bos
    )


@pytest.mark.parametrize("name", ["tiny_aya", "deepseek-llm", "kimi-k2", "qwen2", "pieces"])
def test_long_runs_take_no_quadratic_time(name):
    save(byte_level(RULES[name]) if name in RULES else pieces())
    n = 100_000
    runs = {
        "tiny_aya": ["1" * n, "1" * n + "a"],
        "deepseek-llm": [" " * n + "1"],
        "qwen2": ["a" + "\u0307\u0323" * n],
    }
    before = os.times().children_user
    for result in token_ids.of_texts("model", runs.get(name, ["the" * n]), n_vocabulary=2000):
        assert not isinstance(result, str), result
    assert os.times().children_user - before < 3
