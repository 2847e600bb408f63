"""Builds and runs megatron-core's GPTModel on gloo ranks without a GPU, from Megatron-LM's `args`."""

import contextlib
import dataclasses
import functools
import importlib
import os
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

# Megatron-LM's names for the settings that TransformerConfig calls otherwise.
CONFIG_NAMES = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "swiglu": "gated_linear_unit",
}


def core(name: str) -> Any:
    return importlib.import_module(f"megatron.core.{name}")


class ZeroCentredNorm(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Stands in for Transformer Engine's norm, the only one that takes zero_centered_gamma."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden_size))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, self.weight.shape, 1 + self.weight, self.eps)


@functools.cache
def run_on_cpu() -> None:
    warnings.simplefilter("ignore")
    # torch 2.16 dropped it, and megatron-core names it without calling it.
    vars(torch.jit).setdefault("script", None)
    tracker = mock.Mock(fork=lambda *_: contextlib.nullcontext())
    tensor_parallel = core("tensor_parallel")
    mock.patch("torch.cuda.current_device", lambda: "cpu").start()
    mock.patch("torch.cuda.synchronize", lambda: None).start()
    # Stages exchange a tied embedding on the GPU.
    mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor).start()
    mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: tracker).start()
    vars(core("transformer.moe.moe_utils")).setdefault("te_general_gemm", None)
    core("transformer.multi_latent_attention").HAVE_TE = False
    # Latent attention passes head sizes, which only Transformer Engine's attention takes, and this one sees.
    attention = core("transformer.dot_product_attention").DotProductAttention
    build = attention.__init__

    def build_attention(self: Any, *, k_channels: int = 0, v_channels: int = 0, **rest: Any) -> None:
        build(self, **rest)

    attention.__init__ = build_attention


def start_rank(rank: int, n_ranks: int, meeting: str, work: Callable[..., None], *arguments: Any) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=n_ranks)
    work(*arguments)
    torch.distributed.destroy_process_group()


def launch(n_ranks: int, work: Callable[..., None], *arguments: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    run_on_cpu()
    with tempfile.TemporaryDirectory() as folder:
        spawn = importlib.import_module("torch.multiprocessing")
        spawn.start_processes(
            start_rank, (n_ranks, f"{folder}/meeting", work, *arguments), n_ranks, start_method="fork"
        )


@functools.lru_cache(maxsize=1)
def regroup(tp: int, pp: int, ep: int) -> None:
    """Collective. Old groups keep their polling threads, so a process should change its sizes seldom."""
    state = core("parallel_state")
    state.destroy_model_parallel()
    state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)


def at_sizes(args: Namespace, tp: int = 1, pp: int = 1, ep: int = 1) -> Namespace:
    """Collective. Regroups the ranks, and pads the vocabulary as Megatron-LM does."""
    regroup(tp, pp, ep)
    multiple = args.make_vocab_size_divisible_by * tp
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": tp,
        "padded_vocab_size": -(-args.vocab_size // multiple) * multiple,
    }
    return Namespace(**vars(args) | sizes)


def build_model(args: Namespace) -> Any:
    given = {CONFIG_NAMES.get(name, name): value for name, value in vars(args).items()}
    configs = core("transformer.transformer_config")
    kind = configs.MLATransformerConfig if given.get("multi_latent_attention") else configs.TransformerConfig
    settings = {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}
    if not args.group_query_attention:
        settings["num_query_groups"] = None
    if kind is configs.MLATransformerConfig:
        settings["kv_channels"] = args.v_head_dim
    settings |= {
        "activation_func": torch.nn.functional.silu,
        "use_cpu_initialization": True,
        "bf16": False,
        "fp16": False,
        "params_dtype": torch.float32,
        "pipeline_dtype": torch.float32,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
    }
    config = kind(**settings)
    layers = core("models.gpt.gpt_layer_specs").get_gpt_decoder_block_spec(config, False, "RMSNorm")
    if config.layernorm_zero_centered_gamma:
        layers.layer_norm = ZeroCentredNorm
        for layer in layers.layer_specs:
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = ZeroCentredNorm
    state = core("parallel_state")
    model = core("models.gpt").GPTModel(
        config,
        layers,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=state.is_pipeline_first_stage(),
        post_process=state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=given.get("rotary_percent", 1.0),
        rope_scaling=given.get("use_rope_scaling", False),
        rope_scaling_factor=given.get("rope_scaling_factor", 8.0),
    )
    return model.eval()


def compute_logits(model: Any, args: Namespace, tokens: list[int]) -> torch.Tensor | None:
    """Collective. The last pipeline stage gets [tokens, vocabulary], and the others None."""
    n = len(tokens)
    state = core("parallel_state")
    if not model.pre_process:
        hidden = torch.empty(n, 1, args.hidden_size)
        torch.distributed.recv(hidden, state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    is_hidden = torch.ones(1, 1, n, n, dtype=torch.bool).triu(1)
    with torch.no_grad():
        output: torch.Tensor = model(torch.tensor([tokens]), torch.arange(n)[None], is_hidden)
    if model.post_process:
        return output[0, :, : args.vocab_size]
    torch.distributed.send(output.contiguous(), state.get_pipeline_model_parallel_next_rank())
    return None
