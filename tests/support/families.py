"""The proof of a family: llama.cpp computes from qdist's GGUF what transformers does from the folder."""

import functools
import json
import tempfile
from pathlib import Path

import torch
import transformers

from support import llama_cpp, qdist, small_models, tiny_models
from support.tensors import relative_error

TEXT = " ".join(small_models.TEXTS)
# By default llama.cpp rounds keys and values to F16, which would hide small faults.
EXACTLY = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]


@functools.cache
def _tokenizer_files(kind):
    with tempfile.TemporaryDirectory() as folder:
        small_models.save_tokenizer(folder, kind)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def add_tokenizer(folder, kind="llama-bpe"):
    for file, content in _tokenizer_files(kind).items():
        Path(folder, file).write_bytes(content)


def _changed(config, changes):
    inner = (
        {"text_config": _changed(config["text_config"], changes["text_config"])}
        if (isinstance(changes.get("text_config"), dict) and "text_config" in config)
        else {}
    )
    return {key: value for key, value in (config | changes | inner).items() if value is not ...}


def save(name, changes=None, *, fused=False, dtype=torch.float32, tokenizer="llama-bpe", **settings):
    """Writes the folder `model`. `settings` shape the model; `changes` edit the saved config, where an
    Ellipsis removes a key."""
    tiny_models.save(tiny_models.build(name, dtype, **settings), "model", fused)
    path = Path("model/config.json")
    path.write_text(json.dumps(_changed(json.loads(path.read_text()), changes or {})))
    add_tokenizer("model", tokenizer)


def logits_of(name, ids, folder="model", **changes):
    """After the last token. Only the eager attention has every cap and sink."""
    options = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}
    loader = tiny_models.auto_class(name) if isinstance(name, str) else name
    model, info = loader.from_pretrained(folder, **options | changes)
    assert not info["missing_keys"]
    return tiny_models.outputs(model, tiny_models.text_inputs(model, ids))[-1]


def check(name, *options, tolerance=1e-3, text=TEXT):
    """Converts `model` to `out.gguf` and that to the folder `back`, and compares the logits of all three.
    Returns the ids and llama.cpp's logits."""
    qdist.convert("model", "out.gguf", *options)
    ids, logits = llama_cpp.evaluate("out.gguf", text, *EXACTLY)
    assert len(ids) > 3 * tiny_models.WINDOW
    assert relative_error(logits, logits_of(name, ids)) < tolerance
    qdist.verify("out.gguf", "--against", "model")
    qdist.convert("out.gguf", "back", "--to", "hf", "--force")
    restored = json.loads(Path("back/config.json").read_text())["architectures"][0]
    assert relative_error(logits, logits_of(getattr(transformers, restored), ids, "back")) < tolerance
    return ids, logits


def refuses(*words):
    qdist.refuses("convert", "model", "out.gguf", saying=["config.json", *words])
