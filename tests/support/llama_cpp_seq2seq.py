"""Prints an encoder-decoder's logits, which none of llama.cpp's programs gives, by calling its library.

    python llama_cpp_seq2seq.py LIBRARY MODEL ENCODER_IDS DECODER_IDS

The ids are JSON lists. It runs as a process of its own, because the library and torch each bring an OpenMP.
"""

import ctypes
import json
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p


class Opaque(ctypes.Structure):
    """Room for any of the structs that the library returns and takes by value, whose fields often change."""

    _fields_ = [("words", ctypes.c_uint64 * 128)]


def last_logits(library_path, model_path, encoder_ids, decoder_ids):
    library = ctypes.CDLL(library_path)

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        return c_void_p(value) if result is c_void_p else value

    def run(step, ids):
        tokens = (c_int32 * len(ids))(*ids)
        assert call(step, c_int32, context, call("batch_get_one", Opaque, tokens, len(ids))) == 0

    call("backend_init", None)
    path = c_char_p(model_path.encode())
    model = call("model_load_from_file", c_void_p, path, call("model_default_params", Opaque))
    assert model
    context = call("init_from_model", c_void_p, model, call("context_default_params", Opaque))
    call("set_n_threads", None, context, 1, 1)
    run("encode", encoder_ids)
    run("decode", [call("model_decoder_start_token", c_int32, model), *decoder_ids])
    n_tokens = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
    return call("get_logits_ith", POINTER(c_float), context, -1)[:n_tokens]


if __name__ == "__main__":
    print(json.dumps(last_logits(*sys.argv[1:3], *map(json.loads, sys.argv[3:5]))))
