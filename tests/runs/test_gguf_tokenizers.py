"""What GGUF's entries say of a folder's tokenizer, and the tokenizers that llama.cpp would get wrong."""

import pytest

from support import gguf_files, qdist, tokenizer_files
from support.tokenizer_files import (
    METASPACE,
    UNIGRAM,
    WORD,
    added,
    bpe,
    byte_level,
    piece_bpe,
    sentencepiece,
    tekken,
    tiktoken,
    unigram,
    word_piece,
)

JSON, MODEL, CONFIG = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
RANKS, TEKKEN = "tiktoken.model", "tekken.json"
GENERATION, JINJA = "generation_config.json", "chat_template.jinja"


def convert(files, *options, **config):
    """The tokenizer's entries by their short names, and the notes."""
    tokenizer_files.write("model", files, **config)
    notes = qdist.convert("model", "out.gguf", *options)["notes"]
    entries = gguf_files.entries("out.gguf")
    short = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in entries.items()}
    return short | {"notes": str(notes)}


def template(*items):
    single = [
        {"Sequence": {"id": "A"}} if ids is None else {"SpecialToken": {"id": str(ids)}} for ids in items
    ]
    return {"single": single, "special_tokens": {str(ids): {"ids": ids} for ids in items}}


def replace(regex, content):
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}


REFUSED = {
    "lowercase": ({JSON: byte_level(normalizer={"type": "Lowercase"})}, ["normalizer", "Lowercase"]),
    "nested NFKC": ({JSON: piece_bpe(normalizer={"normalizers": [{"type": "NFKC"}]})}, ["NFKC"]),
    "replace": ({JSON: unigram(normalizer=replace("''", '"'))}, ["Replace"]),
    "strip": ({JSON: piece_bpe(normalizer={"type": "Strip", "strip_left": True})}, ["Strip"]),
    "spaces of bytes": ({JSON: byte_level(normalizer=replace(" {2,}", " "))}, ["normalizer", "byte-level"]),
    "spaces of pieces": ({JSON: piece_bpe(normalizer=replace(" {2,}", " "))}, ["remove_extra_whitespaces"]),
    "bad charsmap": (
        {JSON: unigram(normalizer={"type": "Precompiled", "precompiled_charsmap": "/////wAA"})},
        ["precompiled_charsmap"],
    ),
    "punctuation": ({JSON: piece_bpe(pre_tokenizer={"type": "Punctuation"})}, ["Punctuation"]),
    "newlines": (
        {JSON: unigram(pre_tokenizer={"pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]})},
        ["WhitespaceSplit"],
    ),
    "two words": (
        {JSON: piece_bpe(["a▁"], [("a", "▁")], pre_tokenizer=METASPACE | {"split": True})},
        ["cuts through 'a▁'"],
    ),
    "digits": (
        {
            JSON: piece_bpe(
                ["a1"], [("a", "1")], pre_tokenizer={"pretokenizers": [METASPACE, {"type": "Digits"}]}
            )
        },
        ["cuts through 'a1'"],
    ),
    "no merge": ({JSON: piece_bpe(["ba"])}, ["merges", "'ba'"]),
    "ignore_merges": (
        {JSON: byte_level(model=bpe(["a", "b", "ab", "bab"], ignore_merges=True))},
        ["ignore_merges", "'bab'"],
    ),
    "suffix": ({JSON: byte_level(model=bpe(end_of_word_suffix="</w>"))}, ["end_of_word_suffix"]),
    "WordLevel": (
        {JSON: {"model": {"vocab": {"a": 0}}}, MODEL: sentencepiece()},
        ["not BPE, Unigram or WordPiece"],
    ),
    "cased": (
        {JSON: word_piece(normalizer={"type": "BertNormalizer", "lowercase": False})},
        ["do_lower_case", "lower case"],
    ),
    "accents": ({JSON: word_piece(), CONFIG: {"strip_accents": False}}, ["strip_accents"]),
    "other words": ({JSON: word_piece(pre_tokenizer={"type": "Whitespace"})}, ["BertPreTokenizer"]),
    "no CLS": ({JSON: word_piece(post_processor=None)}, ["[CLS]"]),
    "any case": (
        {JSON: word_piece(added_tokens=added("covid", first=6, special=False))},
        ["'covid'", "case"],
    ),
    "space and digit": (
        {
            JSON: byte_level(
                model=bpe(["Ġ", "1", "Ġ1"], [("Ġ", "1")]),
                pre_tokenizer={
                    "pretokenizers": [
                        {"type": "Punctuation", "behavior": "Contiguous"},
                        {"type": "ByteLevel"},
                        {"type": "Digits"},
                        {"type": "Split", "pattern": {"Regex": "[0-9][0-9][0-9]"}},
                    ]
                },
            )
        },
        ["cuts through 'Ġ1'", "falcon"],
    ),
    "half a merge": ({JSON: byte_level(model=bpe(merges=["a"]))}, [JSON, "not two tokens"]),
    "no rank": ({RANKS: tiktoken() + b"YQ==\n"}, [RANKS, "line at byte 35"]),
    "no base64": ({RANKS: tiktoken() + b"Y!== 5\n"}, [RANKS, "line at byte 35"]),
    "rank twice": ({RANKS: tiktoken() + b"Yw== 4\n"}, [RANKS, "rank 4"]),
    "high rank": ({RANKS: tiktoken() + b"Yw== 99999999999999999999999\n"}, [RANKS, "vocab_size"]),
    "long token": ({RANKS: tiktoken([b"a", b"a" * 3000])}, [RANKS, "too long"]),
    "other code": (
        {RANKS: tiktoken(), "tokenization_x.py": b'pat_str = r"\\w+"'},
        [RANKS, "--pre-tokenizer"],
    ),
    "other pattern": ({TEKKEN: tekken(r"\w+")}, [TEKKEN, "--pre-tokenizer"]),
    "many specials": ({TEKKEN: tekken("", n_specials=1000)}, [TEKKEN, "vocab_size"]),
    "too many": ({JSON: piece_bpe([f"<{i}>" for i in range(30)])}, ["vocab_size of 280"]),
    "twice": ({JSON: byte_level(added_tokens=added("a", first=5))}, ["'a'", "ids 0 and 5"]),
    "two names": (
        {JSON: byte_level(), CONFIG: {"added_tokens_decoder": {"10": {"content": "<x>"}}}},
        ["'<0>'", "'<x>'"],
    ),
    "rules": ({MODEL: sentencepiece(normalizer={2: bytes(5)})}, [MODEL, "normalization rules"]),
    "spaces": ({MODEL: sentencepiece(normalizer={4: 1})}, [MODEL, "remove_extra_whitespaces"]),
    "no prefix": ({MODEL: sentencepiece(trainer={3: UNIGRAM}, normalizer={3: 0, 4: 1})}, ["space prefix"]),
    "unescaped": ({MODEL: sentencepiece(normalizer={5: 0})}, ["spaces"]),
    "space last": ({MODEL: sentencepiece(trainer={24: 1})}, ["treat_whitespace_as_suffix"]),
    "words": ({MODEL: sentencepiece(trainer={3: WORD})}, ["whole words"]),
    "no bytes": ({MODEL: sentencepiece(has_bytes=False)}, ["byte_fallback"]),
    "two before": ({JSON: byte_level(post_processor=template([10], [11], None))}, ["2 tokens before"]),
    "two after": ({JSON: byte_level(post_processor=template(None, [10, 11]))}, ["2 tokens after"]),
    "text twice": ({JSON: byte_level(post_processor=template(None, None))}, ["2 times"]),
    "beyond": ({JSON: byte_level(post_processor=template([280], None))}, ["post_processor", "vocab_size"]),
    "seven stops": (
        {JSON: byte_level(), GENERATION: {"eos_token_id": list(range(10, 17))}},
        [GENERATION, "only 6 stop tokens"],
    ),
    "five stops and infilling": (
        {
            JSON: byte_level(added_tokens=added("<fim_prefix>", first=9)),
            GENERATION: {"eos_token_id": [0, 1, 2, 3, 4]},
        },
        ["only 4 stop tokens"],
    ),
    "stop string": (
        {JSON: byte_level(), GENERATION: {"stop_strings": ["<0>", "ab"]}},
        [GENERATION, "'ab'", "--reverse-prompt"],
    ),
    **{
        flag: (
            {JSON: byte_level(added_tokens=added("cell", first=5, special=False, **{flag: True}))},
            ["'cell'", flag],
        )
        for flag in ("lstrip", "rstrip", "single_word")
    },
    "rstrip in the config alone": (
        {
            JSON: byte_level(added_tokens=added("cell", first=5, special=False)),
            CONFIG: {"added_tokens_decoder": {"5": {"content": "cell", "rstrip": True}}},
        },
        ["'cell'", "rstrip"],
    ),
    "quoted stop": ({JSON: byte_level(), GENERATION: {"eos_token_id": "10"}}, [GENERATION, "quotes"]),
    "NUL in a template": ({JSON: byte_level(), CONFIG: {"chat_template": "a\0b"}}, [CONFIG, "NUL"]),
    "NUL in a file": ({JSON: byte_level(), JINJA: b"a\0b"}, [JINJA, "NUL"]),
    "NUL in a token": ({JSON: byte_level(added_tokens=added('"\0', first=5))}, [JSON, "NUL"]),
    "NUL in a key": ({JSON: byte_level(model=bpe(["a", "b", "ab", "a\0"]))}, [JSON, "NUL"]),
    "NUL in a piece": ({MODEL: sentencepiece([("a\0", 1)])}, [MODEL, "NUL"]),
    "UTF-16": ({JSON: byte_level(), JINJA: "a".encode("utf-16")}, [JINJA, "UTF-8"]),
    "no template": (
        {JSON: byte_level(), CONFIG: {"chat_template": [{"name": "a"}]}},
        [CONFIG, "chat_template"],
    ),
}


@pytest.mark.parametrize(("files", "saying"), REFUSED.values(), ids=REFUSED)
def test_what_llama_cpp_would_get_wrong_is_refused(files, saying):
    tokenizer_files.write("model", files)
    qdist.refuses("convert", "model", "out.gguf", saying=saying)


KINDS = ["gpt2", "llama", "t5", "llama", "t5", "bert", "bert", "t5", "t5", "gpt2", "gpt2", "gpt2"]


@pytest.mark.parametrize(("files", "kind"), list(zip(tokenizer_files.SAMPLES, KINDS, strict=True)))
def test_each_kind_gets_its_algorithm(files, kind):
    assert convert(files)["model"] == kind


def test_an_unknown_pre_tokenizer_needs_its_name():
    tokenizer = byte_level(pre_tokenizer={"type": "Other"})
    tokenizer["added_tokens"] = added("<end>", first=3) + added("<think>", first=4, special=False)
    files = {JSON: tokenizer, CONFIG: {"eos_token": {"content": "<end>"}}}
    tokenizer_files.write("unnamed", files)
    qdist.refuses("convert", "unnamed", "out.gguf", saying=[JSON, "--pre-tokenizer"])
    entries = convert(files, "--pre-tokenizer", "viking")
    assert (entries["pre"], entries["merges"], entries["eos_token_id"]) == ("viking", ["a b"], 3)
    assert entries["tokens"][2:6] == ["ab", "<end>", "<think>", "[PAD5]"]
    assert entries["token_type"][2:6] == [1, 3, 4, 5]
    assert "viking" in entries["notes"]


def test_a_contraction_is_a_word_that_ignore_merges_could_change():
    tokenizer_files.write("model", {JSON: byte_level(model=bpe(["a", "b", "ab", "a's"], ignore_merges=True))})
    qdist.refuses("convert", "model", "out.gguf", saying=["ignore_merges"])


@pytest.mark.parametrize(("processor", "doubles"), [("BertProcessing", False), ("RobertaProcessing", True)])
def test_an_encoder_gets_its_separator_and_segments(processor, doubles):
    around = {"type": processor, "cls": ["<0>", 10], "sep": ["<1>", 11]}
    entries = convert(
        {JSON: byte_level(post_processor=around), CONFIG: {"mask_token": "<2>"}}, type_vocab_size=1
    )
    keys = ["seperator_token_id", "add_sep_token", "mask_token_id", "token_type_count"]
    assert [entries[key] for key in keys] == [11, doubles, 12, 1]


def test_the_markers_that_llama_cpp_parses_in_gemma_4s_answers_are_printed():
    entries = convert({JSON: piece_bpe(added_tokens=added("<|turn>", "<|channel>", '<|"|>', first=261))})
    assert entries["token_type"][261:264] == [3, 4, 4]


def test_a_placeholder_is_no_word_that_ignore_merges_could_change():
    assert (
        convert({JSON: byte_level(model=bpe(["a", "b", "ab", "<b>"], ignore_merges=True))})["pre"] == "gpt-2"
    )


def test_fillers_and_a_lone_nul_take_texts_that_no_token_has():
    tokenizer = byte_level(model=bpe(["a", "b", "ab", "\0", "\\u0000"]))
    entries = convert({JSON: tokenizer | {"added_tokens": added("[PAD7]", "[PAD7]_", first=5)}})
    assert entries["tokens"][3:8] == ["[PAD3]", "\\u0000", "[PAD7]", "[PAD7]_", "[PAD7]__"]


def test_added_tokens_beyond_the_model_are_left_out_even_if_the_vocabulary_lists_them():
    entries = convert(
        {JSON: piece_bpe(["<pad>"], added_tokens=added("<pad>", first=261))}, vocabulary=261, eos_token_id=0
    )
    assert len(entries["tokens"]) == 261
    assert "<pad>" in entries["notes"]


def test_user_defined_pieces_are_written_so_that_they_print_as_spaces():
    entries = convert({MODEL: sentencepiece([("▁▁", 4), ("<a▁b>", 4)])})
    assert (entries["tokens"][5:7], entries["token_type"][5:7]) == (["▁▁", "<a b>"], [1, 4])


@pytest.mark.parametrize(
    ("generation", "configured", "stops"),
    [
        ({"eos_token_id": [12, 1.0, 280]}, None, [10, 12, 1]),
        ({}, [11, 2], [10, 11, 2]),
        (
            {"eos_token_id": 12},
            [11, 2],
            [10, 12, 11],
        ),  # 2 is ordinary text, at which transformers would go on
        ({"stop_strings": ["<5>\n", "<5>", "a<0>"]}, 10, [10, 15]),
    ],
)
def test_stop_tokens_come_from_every_file(generation, configured, stops):
    files = {JSON: byte_level(), CONFIG: {"eos_token": "<0>"}, GENERATION: generation}
    entries = convert(files, eos_token_id=configured)
    assert entries["eos_token_ids"] == stops
    assert [
        entries[key] for key in ("eos_token_id", "eom_token_id", "eot_token_id") if key in entries
    ] == stops


@pytest.mark.parametrize(
    ("text", "special", "settings"),
    [
        ("<x>", True, {}),
        ("<|im_start|>", False, {}),
        ("</s>", False, {}),
        ("[PAD]", False, {"pad_token": "[PAD]"}),
    ],
)
def test_a_special_token_may_strip_spaces(text, special, settings):
    tokenizer = byte_level(added_tokens=added(text, first=5, special=special, lstrip=True, rstrip=True))
    assert text in convert({JSON: tokenizer, CONFIG: settings})["notes"]


def test_a_setting_that_only_ends_in_token_is_none():
    entries = convert({JSON: byte_level(), CONFIG: {"use_auth_token": "secret", "add_bos_token": "ab"}})
    assert "secret" not in str(entries)
    assert entries["token_type"][2] == 1


def test_the_config_can_take_a_tokens_rstrip_away():
    tokenizer = byte_level(added_tokens=added("cell", first=5, special=False, rstrip=True))
    settings = {"added_tokens_decoder": {"5": {"content": "cell", "rstrip": False}}}
    assert convert({JSON: tokenizer, CONFIG: settings})["token_type"][5] == 4


@pytest.mark.parametrize(
    ("files", "adds"),
    [
        ({MODEL: sentencepiece()}, (True, False)),
        ({MODEL: sentencepiece(), CONFIG: {"add_bos_token": False, "add_eos_token": True}}, (False, True)),
        ({MODEL: sentencepiece(), CONFIG: {"add_bos_token": True, "bos_token": None}}, (False, False)),
        ({MODEL: sentencepiece(), JSON: piece_bpe(), CONFIG: {"add_bos_token": True}}, (False, False)),
    ],
)
def test_add_bos_token_and_add_eos_token_count_only_without_tokenizer_json(files, adds):
    entries = convert(files, bos_token_id=1)
    assert (entries["add_bos_token"], entries["add_eos_token"]) == adds
    assert ("add_bos_token" in entries["notes"]) == (JSON in files)


@pytest.mark.parametrize(("settings", "eos"), [({}, 11), ({"added_tokens_decoder": {}}, 10)])
def test_special_tokens_map_wins_only_in_old_folders(settings, eos):
    files = {CONFIG: {"eos_token": "<0>"} | settings, "special_tokens_map.json": {"eos_token": "<1>"}}
    assert convert(files | {JSON: byte_level()})["eos_token_id"] == eos


LISTED = [
    {"name": "rag", "template": "R"},
    {"name": "default", "template": "old"},
    {"name": "default", "template": "D"},
]
LEGACY = {"chat_template.json": {"chat_template": "legacy"}}


@pytest.mark.parametrize(
    ("files", "templates"),
    [
        ({CONFIG: {"chat_template": "D"}} | LEGACY, {"": "D"}),
        ({CONFIG: {"chat_template": LISTED}}, {"": "D", ".rag": "R", "s": ["rag"]}),
        ({CONFIG: {"chat_template": {"rag": "R", "default": "D"}}}, {"": "D", ".rag": "R", "s": ["rag"]}),
        ({CONFIG: {"chat_template": None}} | LEGACY, {"": "legacy"}),
        ({CONFIG: {"chat_template": LISTED}, JINJA: b"\xef\xbb\xbfa\r\nb\rc"} | LEGACY, {"": "a\nb\nc"}),
        (
            {
                JINJA: b"D",
                "additional_chat_templates/tool_use.jinja": b"T",
                "additional_chat_templates/old/x.jinja": b"",
            },
            {"": "D", ".tool_use": "T", "s": ["tool_use"]},
        ),
        (
            {
                JSON: byte_level(post_processor=template([10], None)),
                CONFIG: {"bos_token": "<1>"},
                JINJA: b"{{ bos_token }}",
            },
            {"": '{% set bos_token = "<1>" %}\n{{ bos_token }}'},
        ),
        ({CONFIG: {"bos_token": "<1>"}, JINJA: b"{{ bos_token }}"}, {"": "{{ bos_token }}"}),
        (
            {
                CONFIG: {"turn_token": "<1>", "extra_special_tokens": {"tool": "<2>", "a b": "<3>"}},
                JINJA: b"{{ turn_token + tool }}a b",
            },
            {"": '{% set turn_token = "<1>" %}\n{% set tool = "<2>" %}\n{{ turn_token + tool }}a b'},
        ),
    ],
    ids=["text", "list", "object", "legacy", "file", "folder", "renamed bos", "bos", "own names"],
)
def test_chat_templates_have_transformers_precedence(files, templates):
    entries = convert({JSON: byte_level()} | files)
    found = {key: value for key, value in entries.items() if key.startswith("chat_template")}
    assert found == {f"chat_template{suffix}": value for suffix, value in templates.items()}
