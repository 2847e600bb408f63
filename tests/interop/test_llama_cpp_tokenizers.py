"""llama.cpp gives a text the ids that transformers or SentencePiece gives it, and stops where they stop."""

import io
import itertools
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from support import gguf_files, llama_cpp, qdist, tiny_models, tokenizer_files
from support.hub import download_file
from support.small_models import CORPUS, PATTERNS, TEXTS
from support.splitting_rules import KIMI_PARTS, RULES

pytestmark = llama_cpp.needed

TEXT = "\n".join([*TEXTS, *CORPUS[:20], "Two  spaces,   three; ＷＩＤＥ ﬁ ² ~^`| The End"])
UNSEEN = " Ωμέγα ☃"
SPECIALS = ["<one>", "<two>", "<three>", "<four>", "<five>", "<six>", "<seven>"]


def llama(program, *arguments):
    return llama_cpp.run(program, "-m", "out.gguf", *arguments)


def write(name, content):
    Path("model").mkdir(exist_ok=True)
    Path("model", name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def convert(rows=800, **config):
    """Puts a model beside the tokenizer's files."""
    files = {path.name: path.read_bytes() for path in Path("model").iterdir()}
    shutil.rmtree("model")
    tokenizer_files.write("model", files, vocabulary=rows, **config)
    return qdist.convert("model", "out.gguf")


def llama_ids(text):
    done = llama("tokenize", "--ids", "--no-escape", "-p", text)
    ids = json.loads(done.stdout)
    # Unlike llama.cpp's other programs, this one adds a last token only if it adds a first one too.
    if re.findall(r"add_([be]os)_token +bool += true", done.stderr) == ["eos"]:
        ids.append(int(re.search(r"EOS token += (\d+)", done.stderr)[1]))
    return ids


def assert_same_ids(*texts):
    tokenizer = AutoTokenizer.from_pretrained("model")
    for text in texts:
        assert llama_ids(text) == tokenizer(text).input_ids


def save(tokenizer, **settings):
    write("tokenizer.json", tokenizer.to_str().encode())
    write("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)


def byte_level(rule="qwen2", specials=SPECIALS, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERNS[rule]), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def wrap(tokenizer, template):
    known = [(text, tokenizer.token_to_id(text)) for text in template.split() if text != "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=known)
    return tokenizer


def pieces(**options):
    settings = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "hard_vocab_limit": False}
    settings |= {
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "character_coverage": 1,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, num_threads=1, **settings | options
    )
    write("tokenizer.model", model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def bpe_of(model, more=()):
    """The tokenizer.json of a SentencePiece BPE, whose vocabulary `more` merges extend."""
    ids = {model.id_to_piece(i): i for i in range(len(model))}
    merges = [(p[:n], p[n:]) for p in ids for n in range(1, len(p)) if p[:n] in ids and p[n:] in ids]
    ids |= {"".join(pair): len(model) + i for i, pair in enumerate(more)}
    tokenizer = Tokenizer(models.BPE(ids, [*merges, *more], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return wrap(tokenizer, "<s> $A")


NMT = {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
RUNS = ["\n", "▁▁", "▁▁▁", "▁▁▁▁", "10"]


@pytest.mark.parametrize(
    ("options", "more_text"),
    [
        ({}, UNSEEN),
        ({"add_dummy_prefix": False}, UNSEEN),
        ({"model_type": "char"}, UNSEEN),
        ({"user_defined_symbols": RUNS}, " a       b\n\nc"),
        ({"user_defined_symbols": [*RUNS, "<a▁cell>"], "add_dummy_prefix": False}, "<a cell>x       y"),
        ({"model_type": "unigram"}, "\t\x01"),
        ({"model_type": "unigram", "add_dummy_prefix": False, "byte_fallback": False}, UNSEEN),
        ({"model_type": "unigram", "user_defined_symbols": ["<a▁cell>", "\n"]}, "<a cell>x"),
        (NMT | {"byte_fallback": False, "user_defined_symbols": ["<cell>"]}, UNSEEN + "<cell>x  "),
        (NMT | {"byte_fallback": False, "normalization_rule_name": "nmt_nfkc_cf"}, UNSEEN),
        ({"unk_id": 3, "bos_id": 0, "eos_id": 1, "pad_id": 2, "bos_piece": "[B]"}, UNSEEN),
    ],
    ids=str,
)
def test_tokenizer_model_gives_sentencepieces_ids(options, more_text):
    model = pieces(**options)
    convert()
    text = TEXT + more_text
    if options.get("model_type") == "unigram" and options.get("byte_fallback", True):
        text = text.replace("ＷＩＤＥ ﬁ ²", "")  # llama.cpp's Unigram has no fallback beyond ASCII
    assert llama_ids(text) == model.encode(text, add_bos=True)


ESCAPE = normalizers.Replace(" ", "▁")


@pytest.mark.parametrize(
    ("normalizer", "splitter", "settings"),
    [
        (normalizers.Sequence([normalizers.Prepend("▁"), ESCAPE]), None, {"add_prefix_space": False}),
        (ESCAPE, None, {}),
        (ESCAPE, pre_tokenizers.Split(" ", "merged_with_previous"), {"add_prefix_space": True}),
        (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), {}),
        (None, pre_tokenizers.Metaspace(prepend_scheme="never", split=False), {}),
        (
            None,
            pre_tokenizers.Metaspace(split=False),
            {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        ),
    ],
    ids=["prepend", "bare", "gemma", "first", "never", "class"],
)
def test_tokenizer_json_wins_over_an_older_model_and_says_where_spaces_go(normalizer, splitter, settings):
    model = pieces()
    tokenizer = bpe_of(model, more=[("▁of", "▁the")])
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    save(tokenizer, **settings)
    convert()
    assert_same_ids(TEXT + UNSEEN + " of the")
    assert llama_ids("one of the")[-1] == len(model)


def test_user_defined_pieces_as_transformers_saves_them():
    tokenizer = bpe_of(pieces(user_defined_symbols=["<a|b>"], add_dummy_prefix=False))
    tokenizer.normalizer = ESCAPE
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(re.escape("<a|b>")), "isolated")
    save(tokenizer)
    convert()
    assert_same_ids(TEXT)
    assert llama_ids("<a|b>") == [1, 3]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("openai-community/gpt2", 50257),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 49152),
        ("google-t5/t5-small", 32128),
        ("EleutherAI/pythia-160m", 50304),
    ],
)
def test_real_tokenizers(name, rows):
    write("tokenizer.json", download_file(name, "tokenizer.json"))
    write("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    convert(rows)
    assert_same_ids(TEXT + UNSEEN, "  a</s>b <|endoftext|> c \n")


UNMARKED = TEXT.replace("नमस्ते", "")  # llama.cpp has its own ways with combining marks


@pytest.mark.parametrize("has_json", [True, False])
@pytest.mark.parametrize(
    ("name", "rows", "kind", "file"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 30522, "BertTokenizer", "vocab.txt"),
        ("google/flan-t5-small", 32128, "T5Tokenizer", "spiece.model"),
        ("FacebookAI/xlm-roberta-base", 250002, "XLMRobertaTokenizer", "sentencepiece.bpe.model"),
    ],
)
def test_real_encoders_from_either_file(name, rows, kind, file, has_json):
    content = download_file(name, "tokenizer.json")
    write(*("tokenizer.json", content) if has_json else (file, download_file(name, file)))
    write("tokenizer_config.json", {"tokenizer_class": kind})
    convert(rows)
    original = Tokenizer.from_str(content.decode())
    original.no_padding()
    original.no_truncation()
    text = (UNMARKED if kind == "BertTokenizer" else TEXT) + UNSEEN + " [MASK] <mask><extra_id_7> ##a"
    assert llama_ids(text) == original.encode(text).ids


def entry(key):
    return gguf_files.entries("out.gguf")[key]


def across_words(splitter=None, **options):
    """Without a splitter its tokens span a rule's cuts, so that a cut in another place gives other ids."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = splitter or pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([SPLIT_TEXT[i : i + 6] for i in range(len(SPLIT_TEXT))] + CUTS * 9, trainer)
    return tokenizer


CUTS = ["lC", "n'", "\n/", "語a", "34", "45", "56", ".b", " 1", "स्"]  # that some rules make and others do not
SPLIT_TEXT = "\n".join(TEXTS).replace("नमस्ते", "") + " a.b;\n/c  \r\n 日本語abc1234 ٣٤"


def with_rule(name):
    rule = RULES[name]
    splitter = pre_tokenizers.Sequence(rule.steps)
    tokenizer = across_words(splitter if rule.needs_own_tokens else None, ignore_merges=rule.ignores_merges)
    tokenizer.pre_tokenizer = splitter
    if rule.has_nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.mark.parametrize("name", RULES)
def test_each_splitting_rule_is_known_and_cuts_where_llama_cpp_does(name):
    save(with_rule(name))
    convert()
    assert entry("tokenizer.ggml.pre") == name
    # llama.cpp 9222 makes no cut at a capital for some rules, and one at each combining mark for some.
    text = SPLIT_TEXT.replace("camelCase", "camel") if name in ("kimi-k2", "tiny_aya") else SPLIT_TEXT
    assert_same_ids(text if name in ("kimi-k2", "tekken", "gpt-4o", "minimax-m2") else text + " नमस्ते")


_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTED}
_BYTES |= {chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTED}))}


def by_ranks(word, ranks):
    """tiktoken's algorithm."""
    parts = [word] if word in ranks else list(word)
    while pairs := [
        (ranks[a + b], i) for i, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks
    ]:
        i = min(pairs)[1]
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return [ranks[part] for part in parts]


@pytest.mark.parametrize(
    ("file", "rule"),
    [("tiktoken.model", "kimi-k2"), ("tokenizer.model", "llama-bpe"), ("tekken.json", "tekken")],
)
def test_ranks_give_tiktokens_ids(file, rule):
    splitter = pre_tokenizers.Sequence(RULES[rule].steps)
    vocabulary = across_words(splitter).get_vocab(with_added_tokens=False)
    texts = sorted(vocabulary.keys() - SPECIALS, key=vocabulary.get)
    if rule != "kimi-k2":  # Llama 3 has tokens that rank before their parts
        random.Random(0).shuffle(texts)
    tokens = [bytes(map(_BYTES.get, text)) for text in texts]
    first, before, end = 0, [], len(texts)
    special = {end: {"content": "[INST]", "special": True}, end + 1: {"content": "[BOS]", "special": True}}
    if file == "tekken.json":
        write(file, tokenizer_files.tekken(PATTERNS[rule], tokens, n_specials=30))
        first, before, end = 30, [1], 3
    else:
        write(file, tokenizer_files.tiktoken(tokens))
        write("tokenizer_config.json", {"added_tokens_decoder": special, "bos_token": "[BOS]"})
        before = [end + 1] * (rule == "llama-bpe")
    if rule == "kimi-k2":
        parts = "".join(f'        r"""{part}""",\n' for part in KIMI_PARTS)
        write("tokenization_kimi.py", f'class T:\n    pat_str = "|".join(\n    [\n{parts}    ])\n'.encode())
    convert()
    ranks = {text: first + rank for rank, text in enumerate(texts)}
    text = SPLIT_TEXT + "\n".join(CORPUS[:20])
    ids = [found for word, _ in splitter.pre_tokenize_str(text) for found in by_ranks(word, ranks)]
    assert llama_ids(text + "[INST]") == [*before, *ids, end]


@pytest.mark.parametrize("strips", [True, False])
def test_phi_3s_tokens_take_the_spaces_after_them(strips):
    tokenizer = bpe_of(pieces())
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), ESCAPE])
    marks = [AddedToken(text, rstrip=strips, normalized=False) for text in ("</s>", "<|user|>", "<|end|>")]
    tokenizer.add_special_tokens(["<|endoftext|>", *marks])
    save(tokenizer)
    assert not convert()["notes"]
    assert_same_ids("<|user|>\n the end<|end|>\n<|endoftext|>\na</s> b")


def test_a_phi_4_loads_without_phi_3s_tokens():
    tiny_models.save(tiny_models.build("phi3"), "model")
    save(byte_level("llama-bpe"), eos_token="<two>")
    qdist.convert("model", "out.gguf")
    assert_same_ids("the<two> end")


@pytest.mark.parametrize(("template", "kind"), [("<s> $A", "gemma4"), ("$A", "llama")])
def test_gemma_4_gets_its_own_algorithm_if_it_adds_a_bos(template, kind):
    tiny_models.save(tiny_models.build("gemma4_text"), "model")
    tokenizer = wrap(bpe_of(pieces(add_dummy_prefix=False, user_defined_symbols=["\n"])), template)
    tokenizer.normalizer = ESCAPE
    save(tokenizer)
    qdist.convert("model", "out.gguf")
    assert entry("tokenizer.ggml.model") == kind
    assert_same_ids(TEXT + UNSEEN)


@pytest.mark.parametrize("ignores", [False, True])
def test_a_word_that_no_merge_makes_follows_ignore_merges(ignores):
    content = json.loads(byte_level("llama-bpe", ignore_merges=ignores).to_str())
    content["model"]["vocab"]["Ġzebra"] = 600
    save(Tokenizer.from_str(json.dumps(content)))
    convert()
    assert_same_ids(TEXT + " zebra")
    assert (600 in llama_ids("a zebra")) == ignores


def test_settings_that_change_nothing_convert():
    tokenizer = byte_level(byte_fallback=True, ignore_merges=True)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["[PAD700]", "río alto"])
    save(tokenizer, pad_token="<new>", additional_special_tokens=["<newer>"])
    convert()
    assert_same_ids(TEXT + UNSEEN + "[PAD700] río alto<newer><new>")


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("<one> $A", {"bos_token": "<three>", "add_bos_token": False}),
        ("$A <two>", {"eos_token": "<four>", "bos_token": "<one>", "add_bos_token": True}),
        (processors.RobertaProcessing(("<two>", 1), ("<three>", 2)), {}),
        (processors.ByteLevel(), {"eos_token": "<two>", "add_eos_token": True}),
    ],
    ids=["before", "after", "roberta", "none"],
)
def test_the_post_processor_decides_what_surrounds_a_text(processor, settings):
    tokenizer = byte_level()
    if isinstance(processor, str):
        processor = processors.Sequence([processors.ByteLevel(), wrap(tokenizer, processor).post_processor])
    tokenizer.post_processor = processor
    save(tokenizer, **settings)
    convert()
    assert_same_ids("the end")


def stops():
    log = llama("tokenize", "-p", "a").stderr
    return {int(found) for found in re.findall(r"- (\d+) \('", log.partition("all EOG tokens")[2])}


def test_it_stops_at_six_tokens_and_at_those_it_knows():
    known = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"]
    known += ["<EOT>", "<eos>", "<|return|>", "<|call|>"]
    save(byte_level(specials=SPECIALS + known), eos_token="<two>")
    write("generation_config.json", {"eos_token_id": list(range(16, 0, -1))})
    convert()
    assert stops() == set(range(1, 17))


def test_without_a_stop_token_it_stops_at_no_text():
    save(byte_level())
    convert(eos_token_id=None)
    assert stops() == {600}


def test_a_chat_has_the_tokens_that_the_template_names():
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ pad_token }}"
        "{{ turn_token }}{{ tool_token }}a"
    )
    names = {"bos_token": None, "eos_token": "<two>", "pad_token": "<five>", "turn_token": "<three>"}
    names["extra_special_tokens"] = {"tool_token": "<tool>"}
    save(byte_level(), chat_template={"other": "unused", "default": template}, **names)
    convert(bos_token_id=0)
    options = ["--jinja", "-cnv", "-st", "-n", "1", "-t", "1", "-c", "64", "--prompt-cache", "session"]
    llama("completion", "-p", "the end", *options)
    _magic, _version, count, *rest = np.fromfile("session", np.int32).tolist()
    chat = [{"role": "user", "content": "the end"}]
    ids = AutoTokenizer.from_pretrained("model").apply_chat_template(chat).input_ids
    assert rest[:count] in (ids, ids[:-1])  # the session may be saved before the last token, the "a"


def test_an_ordinary_token_that_looks_like_a_stop_is_none():
    """Qwen's vocabulary has such a </s>."""
    content = json.loads(byte_level().to_str())
    content["model"]["vocab"] |= {"</s>": 600, "<eos>": 601, "<|end|>": 602}
    save(Tokenizer.from_str(json.dumps(content)), eos_token="<two>")
    convert()
    assert_same_ids("<s>the</s> <eos> <|end|> end")
    assert stops() == {1}


def assert_same_way_back(*texts, rows=800):
    convert(rows)
    qdist.convert("out.gguf", "back", "--to", "hf")
    original, restored = (AutoTokenizer.from_pretrained(folder) for folder in ("model", "back"))
    for text in texts:
        assert restored(text).input_ids == original(text).input_ids
    assert restored("one", "two").input_ids == original("one", "two").input_ids
    return restored


@pytest.mark.parametrize("name", RULES)
def test_each_splitting_rule_comes_back(name):
    tokenizer = with_rule(name)
    tokenizer.add_tokens(["   ", "<think>"])
    save(tokenizer, eos_token="<two>")
    restored = assert_same_way_back(SPLIT_TEXT, "नमस्ते<two>    a<think>", "e\u0301" * RULES[name].has_nfc)
    assert restored.decode(restored(SPLIT_TEXT).input_ids) == SPLIT_TEXT
    assert (restored.eos_token, len(restored)) == ("<two>", tokenizer.get_vocab_size())


@pytest.mark.parametrize(
    ("normalizer", "splitter"),
    [
        (normalizers.Sequence([normalizers.Prepend("▁"), ESCAPE]), None),
        (ESCAPE, None),
        (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    ],
    ids=["prepend", "bare", "first"],
)
def test_pieces_and_chat_templates_come_back(normalizer, splitter):
    tokenizer = bpe_of(pieces())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 1)])
    templates = {"default": "{{ bos_token }}{{ messages[0].content }}", "tool_use": "b"}
    save(tokenizer, bos_token="<s>", chat_template=templates)
    restored = assert_same_way_back(TEXT + UNSEEN, " the</s>end")
    assert restored.chat_template == templates
    assert restored.decode(restored(TEXT + UNSEEN).input_ids, skip_special_tokens=True) == TEXT + UNSEEN


@pytest.mark.parametrize(
    ("name", "rows"), [("sentence-transformers/all-MiniLM-L6-v2", 30522), ("google/flan-t5-small", 32128)]
)
def test_word_pieces_and_unigrams_come_back(name, rows):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        write(file, download_file(name, file))
    assert_same_way_back("the end", TEXT + UNSEEN, " a [MASK] <extra_id_7> b ", rows=rows)


def test_an_unknown_rule_comes_back_as_a_note():
    save(byte_level())
    convert()
    qdist.convert("model", "other.gguf", "--pre-tokenizer", "viking")
    assert "copy tokenizer.json" in str(qdist.convert("other.gguf", "back", "--to", "hf")["notes"])
    assert not list(Path("back").glob("tokenizer*"))
