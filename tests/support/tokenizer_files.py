"""Tiny tokenizers of each kind, made without the libraries that read them."""

import json
import struct
from base64 import b64encode

from support import llama_folders

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
UNIGRAM, BPE, WORD = 1, 2, 3


def added(*texts, first=0, **flags):
    return [{"id": first + i, "content": text, "special": True} | flags for i, text in enumerate(texts)]


def bpe(tokens=("a", "b", "ab"), merges=(("a", "b"),), **settings):
    return {"vocab": {text: i for i, text in enumerate(tokens)}, "merges": merges} | settings


def byte_level(**members):
    """Its special tokens <0> to <9> have the ids 10 to 19."""
    specials = added(*(f"<{i}>" for i in range(10)), first=10)
    return {"model": bpe(), "pre_tokenizer": {"type": "ByteLevel"}, "added_tokens": specials} | members


def piece_bpe(more=(), merges=(), **members):
    model = bpe(["<unk>", "▁", "a", "b", "ab", *BYTES, *more], [("a", "b"), *merges], byte_fallback=True)
    return {"model": model, "pre_tokenizer": METASPACE} | members


def unigram(**members):
    model = {"unk_id": 0, "vocab": [["<unk>", 0], ["▁", -1], ["a", -2.5]]}
    return {"model": model, "pre_tokenizer": METASPACE} | members


def word_piece(tokens=("[UNK]", "[CLS]", "[SEP]", "a", "##b", "###"), **members):
    model = {"vocab": {text: i for i, text in enumerate(tokens)}, "unk_token": "[UNK]"}
    return {
        "model": model | {"max_input_chars_per_word": 100},
        "normalizer": {"type": "BertNormalizer"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "added_tokens": added(*tokens[:3]),
    } | members


def tiktoken(tokens=(b"a", b"b", b" ", b"ab", b" ab")):
    return b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens))


def tekken(pattern, tokens=(b"a", b"b", b"ab"), n_specials=4):
    sizes = {"default_vocab_size": n_specials + len(tokens), "default_num_special_tokens": n_specials}
    ranks = [{"token_bytes": b64encode(token).decode()} for token in [*tokens, b"spare"]]
    return {"config": {"pattern": pattern} | sizes, "vocab": ranks}


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(fields):
    def encode(number, value):
        if isinstance(value, float):
            return _varint(number << 3 | 5) + struct.pack("<f", value)
        if isinstance(value, int):
            return _varint(number << 3) + _varint(value)
        return _varint(number << 3 | 2) + _varint(len(value)) + value

    return b"".join(encode(*field) for field in fields)


def sentencepiece(more=(), trainer=None, normalizer=None, has_bytes=True):
    """Llama 2's settings, which `trainer` and `normalizer` change by their fields' numbers."""
    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁", 1), ("a", 1), *more]
    pieces += [(text, 6) for text in BYTES * has_bytes]
    fields = [(1, _message([(1, text.encode()), (2, -1.0), (3, kind)])) for text, kind in pieces]
    fields.append((2, _message(({3: BPE} | (trainer or {})).items())))
    fields.append((3, _message(({4: 0} | (normalizer or {})).items())))
    return _message(fields)


def write(folder, files, **config):
    """A tiny model with these files, each of them bytes or what JSON holds."""
    sizes = {"n_layers": 1, "width": 8, "ffn": 8, "vocabulary": 280, "tie_word_embeddings": True}
    encoded = {
        name: data if isinstance(data, bytes) else json.dumps(data).encode() for name, data in files.items()
    }
    llama_folders.write(folder, llama_folders.config(**sizes | config), side_files=encoded)


_CHARSMAP = struct.pack("<4I", 12, (ord("a") ^ 1) << 10, ord("a") | 1 << 8 | 3 << 10, 1 << 31) + b"b\0"
_CONFIGS = {
    "tokenizer_config.json": {
        "eos_token": "</s>",
        "added_tokens_decoder": {"270": {"content": "<x>", "rstrip": True, "special": True}},
        "chat_template": [{"name": "default", "template": "{{ bos_token }}"}],
    },
    "generation_config.json": {"eos_token_id": [1, 2], "stop_strings": ["<x>"]},
}
_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CODE = f'# pat_str splits.\npat_str = "|".join([\n    r"""{_SPLIT}""",\n    r"{_SPACES}",\n])'.encode()
SAMPLES = [
    _CONFIGS | {"tokenizer.json": byte_level(post_processor={"cls": ["<0>", 10], "sep": ["<1>", 11]})},
    _CONFIGS | {"tokenizer.json": piece_bpe(normalizer={"type": "Prepend", "prepend": "▁"})},
    {
        "tokenizer.json": unigram(
            normalizer={"type": "Precompiled", "precompiled_charsmap": b64encode(_CHARSMAP).decode()}
        )
    },
    _CONFIGS | {"tokenizer.model": sentencepiece([("▁▁", 4), ("<a▁b>", 4)]), "chat_template.jinja": b"a\r\n"},
    {"tokenizer.model": sentencepiece([("ab", 4)], trainer={3: UNIGRAM}, normalizer={2: _CHARSMAP, 4: 1})},
    {"tokenizer.json": word_piece()},
    {
        "vocab.txt": b"[UNK]\r\n[CLS]\n[SEP]\na\n##b",
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
    },
    {
        "spiece.model": sentencepiece(trainer={3: UNIGRAM}),
        "tokenizer_config.json": {"tokenizer_class": "T5Tokenizer", "extra_ids": 2},
    },
    {
        "sentencepiece.bpe.model": sentencepiece(trainer={3: UNIGRAM}),
        "tokenizer_config.json": {"tokenizer_class": "XLMRobertaTokenizer"},
    },
    _CONFIGS | {"tiktoken.model": tiktoken(), "tokenization_x.py": _CODE},
    {"tokenizer.model": tiktoken()},
    {"tekken.json": tekken(f"{_SPLIT}|{_SPACES}") | {"special_tokens": [{"token_str": "</s>"}]}},
]
