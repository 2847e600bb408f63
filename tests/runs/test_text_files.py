"""Files of text as users save them, and what is refused. interop/test_text.py has real tokenizers."""

import gzip
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

from support import token_ids, tokenizer_files
from support.tokenizer_files import added, bpe, byte_level, piece_bpe

BOS, EOS, FIRST_BYTE = 1, 2, 5
SPELLING = {"tokenizer.model": tokenizer_files.sentencepiece(normalizer={3: 0})}
TEXT = "Zürich 🙂\nx\n"


def spelled(text):
    """With SPELLING, which has pieces only for a space and for `a`."""
    return [{" ": 3, "a": 4}.get(chr(byte), FIRST_BYTE + byte) for byte in text.encode()]


def read(content, files=SPELLING, **config):
    tokenizer_files.write("model", files, **config)
    return token_ids.of_texts("model", [content], n_vocabulary=280)[0]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def read_all(contents, files=SPELLING):
    tokenizer_files.write("model", files)
    return token_ids.of_texts("model", contents, n_vocabulary=280)


def test_encodings_and_line_ends():
    texts = ["\ufeff" + TEXT.replace("\n", newline) for newline in ["\n", "\r\n", "\r"]]
    contents = [
        text.encode(name) for text in texts for name in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]
    ]
    assert read_all([TEXT, *contents]) == [(BOS, spelled(TEXT))] * (1 + len(contents))


def test_text_that_only_starts_like_something_else():
    texts = [
        "{ x }",
        "{\n  f();\n}",
        '{"x": 1}\nis JSON',
        "{}\n\nx",
        "[1] A source",
        "[section]\n",
        "[",
        "PAR1",
        "<html>",
    ]
    assert read_all(texts) == [(BOS, spelled(text)) for text in texts]


def test_documents_are_joined_by_the_end_and_the_start():
    documents = ["x\r\n", "", "🙂\0", "<s>y"]
    lines = "\r\n \r\n".join(json.dumps({"id": 1, "text": text}) for text in documents)
    between = [EOS, BOS]
    assert read(f"\ufeff\n{lines}\n").ids == [
        *spelled("x\r\n"),
        *between,
        *spelled("🙂\0"),
        *between,
        *spelled("y"),
    ]


def test_documents_of_a_model_without_a_bos():
    files = {"tokenizer.json": byte_level()}
    assert read('{"text": "a"}\n{"text": "b"}', files, eos_token_id=[11, 12]) == (None, [0, 11, 1])


def test_ids_need_no_tokenizer():
    ids = np.arange(1, 7)
    forms = [ids, ids.reshape(2, 3), np.asfortranarray(ids.reshape(2, 3))]
    arrays = [
        form.astype(dtype) for form in forms for dtype in ["u1", "i1", ">u2", "i2", "u4", ">i4", "u8", "i8"]
    ]
    assert read_all([npy(array) for array in arrays], files={}) == [(None, list(ids))] * len(arrays)


def test_ids_lose_their_first_bos_even_if_the_tokenizer_cannot_be_applied():
    template = {"cls": ["<unk>", 0]}
    files = {"tokenizer.json": piece_bpe(normalizer={"type": "Lowercase"}, post_processor=template)}
    assert read(npy([[0, 5], [0, 6]]), files) == (0, [5, 0, 6])


REFUSED_FILES = [
    (b"", "it is empty"),
    (b"\xef\xbb\xbf \r\n", "it is empty"),
    (b"x\r\ny\rcaf\xe9 x", "line 3: the byte 0xE9 is not UTF-8; convert"),
    (b"\xff\xfex\0\n\0\0\xd8x\0", "line 2: not valid UTF-16LE"),
    ("x".encode("utf-16-le"), "line 1: a NUL byte"),
    (gzip.compress(b"x", mtime=0), "it is compressed with gzip; unpack"),
    (b"PAR1\x15\0", "it is a Parquet table; export"),
    (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS placeholder"),
    (b'[{"text": "x"}]\n', "it is one JSON array"),
    (b"[\n" + b'{"text": "x"},\n' * 80_000 + b"{}]", "it is one JSON array"),
    (b'{\n"text": "x"\n}\n{\n"text": "y"\n}', "it is JSON that is spread over lines"),
    (b'{"messages": []}\n', "line 1: it has `messages` but no `text`; fill"),
    (b'{"a": 1, "b": 2}\n{"a": 1}', "line 1: it has no `text`, but a, b; give"),
    (b'{"text": "x"}\n\n{"text": null}', "line 3: its `text` is not a string"),
    (b'{"text": "x"}\n{"text": "y', "line 2: invalid JSON"),
    (b'{"text": "x\n{"text": "y"}', "line 1: invalid JSON"),
    (b'{"text": ""}', "it has no tokens"),
    (npy([1, 280]), "element 1: the id 280 is beyond the model's vocab_size of 280"),
    (npy([-100]), "element 0: the id is negative"),
    (npy([1.0]), "it holds F64"),
    (npy([True]), "it holds BOOL"),
    (npy(["x"]), "it holds objects or text"),
    (npy([[[1]]]), "it has 3 dimensions"),
    (npy(np.zeros((2, 0), int)), "it has no tokens"),
    (npy([1, 2])[:-1], "truncated"),
]


def test_refused_files():
    contents, sayings = zip(*REFUSED_FILES, strict=True)
    for number, (message, saying) in enumerate(zip(read_all(contents), sayings, strict=True)):
        assert message.startswith(f"{number}.txt: {saying}")


def test_refused_paths():
    tokenizer_files.write("model", SPELLING)
    Path("huge").touch()
    os.truncate("huge", (1 << 30) + 1)
    folder, absent, huge = token_ids.of_files("model", "model", "absent", "huge")
    assert folder.startswith("model: a folder")
    assert absent.startswith("absent: cannot open it")
    assert "the limit of 1 GiB" in huge


def split(pattern):
    return byte_level(pre_tokenizer={"type": "Split", "pattern": {"Regex": pattern}})


@pytest.mark.parametrize(
    ("files", "saying"),
    [
        ({}, "it has neither tokenizer.json nor tokenizer.model"),
        ({"vocab.json": {}}, "save_pretrained"),
        ({"tokenizer.json": tokenizer_files.word_piece()}, "neither BPE nor Unigram"),
        ({"tokenizer.json": byte_level(normalizer={"type": "Lowercase"})}, "a Lowercase step"),
        ({"tokenizer.json": byte_level(pre_tokenizer={"type": "UnicodeScripts"})}, "a UnicodeScripts step"),
        ({"tokenizer.json": byte_level(model=bpe(end_of_word_suffix="</w>"))}, "end_of_word_suffix"),
        ({"tokenizer.json": byte_level(model=bpe(dropout=0.1))}, "dropout"),
        ({"tokenizer.json": byte_level(model=bpe(merges=["b a"]))}, "the merge that makes 'ba'"),
        *(
            ({"tokenizer.json": split(p)}, "a pattern has syntax")
            for p in [r"\h", "a{1,3}+", "(?m).", "[[:alpha:]]"]
        ),
        ({"tokenizer.json": split("(a")}, "PCRE2 cannot apply"),
        (SPELLING | {"tokenizer_config.json": {"tokenizer_class": "OtherTokenizer"}}, "OtherTokenizer"),
        (
            {"tokenizer.model": tokenizer_files.sentencepiece(trainer={3: tokenizer_files.WORD})},
            "whole words",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_tokenizers(files, saying):
    message = read("ab", files)
    assert message.startswith("model: ")
    assert saying in message
    assert message.endswith("give a .npy of ids")


def test_a_token_beyond_the_embedding_is_refused_only_in_a_text():
    tokenizer_files.write("model", {"tokenizer.json": byte_level(added_tokens=added("<image>", first=280))})
    plain, refused = token_ids.of_texts("model", ["ab", "a<image>"], n_vocabulary=280)
    assert plain.ids == [2]
    assert "'<image>', which is beyond the model's vocab_size" in refused
