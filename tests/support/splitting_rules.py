"""The pre-tokenizers of released byte-level BPEs, under the names that llama.cpp has for them."""

from typing import NamedTuple

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, Punctuation, Split

from support.small_models import PATTERNS


class Rule(NamedTuple):
    steps: list
    ignores_merges: bool = False
    has_nfc: bool = False
    needs_own_tokens: bool = False  # llama.cpp cuts less, which only a vocabulary trained with the rule hides


def _split(*patterns):
    return [Split(Regex(pattern), "isolated") for pattern in patterns]


def _cased_letters():
    """As DeepSeek V2 lists them."""
    ranges = """
        41-5a 61-7a b5 c0-d6 d8-f6 f8-1ba 1bc-1bf 1c4-293 295-2af 370-373 376 377 37b-37d 37f 386 388-38a
        38c 38e-3a1 3a3-3f5 3f7-481 48a-52f 531-556 10a0-10c5 13a0-13f5 13f8-13fd 1c90-1cba 1cbd-1cbf
        1d00-1d2b 1d6b-1d77 1d79-1d9a 1e00-1f15 1f18-1f1d 1f20-1f45 1f48-1f4d 1f50-1f57 1f59 1f5b 1f5d
        1f5f-1f7d 1f80-1fb4 1fb6-1fbc 1fbe 1fc2-1fc4 1fc6-1fcc 1fd0-1fd3 1fd6-1fdb 1fe0-1fec 1ff2-1ff4
        1ff6-1ffc 2102 2107 210a-2113 2115 2119-211d 2124 2126 2128 212a-212d 212f-2134 2139 213c-213f
        2145-2149 214e 2183 2184 2c00-2c7b 2c7e-2ce4 2ceb-2cee 2cf2 2cf3 a640-a66d a680-a69b a722-a76f
        a771-a787 a78b-a78e ab70-abbf fb00-fb06 fb13-fb17 ff21-ff3a ff41-ff5a 10400-1044f 104b0-104d3
        104d8-104fb 10c80-10cb2 10cc0-10cf2 118a0-118df 1e900-1e943
    """
    return "".join("-".join(chr(int(end, 16)) for end in span.split("-")) for span in ranges.split())


_BYTES, _GPT2, _DIGIT = ByteLevel(False, use_regex=False), ByteLevel(False), Digits(individual_digits=True)
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_O200K = (
    rf"{_LEAD}[{_UPPER}]*[{_LOWER}]+{_ENDING}?|{_LEAD}[{_UPPER}]+[{_LOWER}]*{_ENDING}?|"
    rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_NO_HAN = r"&&[^\p{Han}]"
KIMI_PARTS = [
    r"[\p{Han}]+",
    rf"{_LEAD}[{_UPPER}{_NO_HAN}]*[{_LOWER}{_NO_HAN}]+{_ENDING}?",
    rf"{_LEAD}[{_UPPER}{_NO_HAN}]+[{_LOWER}{_NO_HAN}]*{_ENDING}?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    _SPACES,
]
_QWEN35 = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
# DeepSeek's files have newlines themselves, and not their escapes.
_DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"

RULES = {
    "llama-bpe": Rule([*_split(PATTERNS["llama-bpe"]), _BYTES], ignores_merges=True),
    "dbrx": Rule([Split(Regex(PATTERNS["llama-bpe"]), "removed", invert=True), _BYTES]),
    "qwen2": Rule([*_split(PATTERNS["qwen2"]), _BYTES], has_nfc=True),
    "qwen35": Rule([*_split(_QWEN35), _BYTES], has_nfc=True),
    "tekken": Rule([*_split(PATTERNS["tekken"]), _BYTES], ignores_merges=True),
    "gpt-4o": Rule([*_split(_O200K), _BYTES]),
    "minimax-m2": Rule([Split(Regex(_O200K), "removed", invert=True), _BYTES], has_nfc=True),
    "tiny_aya": Rule([*_split(r"\d{1,3}(?=(?:\d{3})*\b)", _O200K), _BYTES]),
    "kimi-k2": Rule([*_split("|".join(KIMI_PARTS)), _BYTES]),
    "deepseek-v3": Rule([*_split(*_DEEPSEEK_V3), _BYTES]),
    "deepseek-llm": Rule(
        [*_split("[\r\n]", rf"\s?[{_cased_letters()}]+", _SIGNS, r"\s+$", _CJK), _DIGIT, _BYTES],
        needs_own_tokens=True,
    ),
    "deepseek-coder": Rule([*_split("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK), _DIGIT, _BYTES]),
    "falcon": Rule(
        [Punctuation("contiguous"), _GPT2, Digits(), *_split("[0-9][0-9][0-9]")], needs_own_tokens=True
    ),
    "smollm": Rule([_DIGIT, _GPT2]),
    "command-r": Rule([_DIGIT, _GPT2], has_nfc=True),
    "gpt-2": Rule([_GPT2]),
    "olmo": Rule([_GPT2], has_nfc=True),
}
