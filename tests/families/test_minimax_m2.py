"""MiniMax-M2 in llama.cpp."""

import pytest
import torch

from support import families, gguf_files, llama_cpp

pytestmark = llama_cpp.needed

RELEASED = {"rope_parameters": ..., "partial_rotary_factor": ..., "rope_theta": 5000000, "rotary_dim": 16}
RELEASED |= {"scoring_func": "sigmoid", "use_qk_norm": True, "qk_norm_type": "per_layer"}
RELEASED |= {"use_mtp": True, "num_mtp_modules": 3, "shared_intermediate_size": 0, "sliding_window": None}
RELEASED |= {"auto_map": {"AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM"}}


@pytest.mark.parametrize(
    ("changes", "fused", "n_turned"), [(RELEASED, False, 16), ({"rotary_dim": 16}, True, 32)]
)
def test_logits_match(changes, fused, n_turned):
    families.save("minimax_m2", changes, fused=fused)
    families.check("minimax_m2")
    assert gguf_files.entries("out.gguf")["minimax-m2.rope.dimension_count"] == n_turned


def test_quantized_with_a_tied_head():
    families.save("minimax_m2", dtype=torch.bfloat16, tie_word_embeddings=True)
    families.check("minimax_m2", "--scheme", "q8_0", tolerance=0.1)


def test_refuses_another_router():
    families.save("minimax_m2", {"scoring_func": "softmax"})
    families.refuses("scoring_func")
