"""Gives llama.cpp the benchmark's weights in its own format."""

import json
from pathlib import Path

import gguf

from bench.tensor_files import from_bf16, map_tensors


def write_bf16_gguf(checkpoint: Path, output: Path) -> None:
    """Enough of a Llama model to quantize, but not to run: no tokenizer, and rows in their original order."""
    config = json.loads((checkpoint.parent / "config.json").read_text())
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, bits in map_tensors(checkpoint).items():
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if bits.ndim == 1:  # llama.cpp keeps norms in F32
            writer.add_tensor(gguf_name, from_bf16(bits))
        else:
            writer.add_tensor(gguf_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
