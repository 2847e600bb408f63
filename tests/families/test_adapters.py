"""--lora against PEFT: the merged model must compute what the adapted one does."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from support import families, llama_cpp, qdist, tiny_models
from support.tensors import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ATTENTION = ["q_proj", "v_proj"]
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
EXPERTS = {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
GPT2 = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}


def train(model, folder="adapter", save=None, **config):
    """Gives every trainable tensor other values, and saves the adapter."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    adapted = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    for tensor in adapted.parameters():
        if tensor.requires_grad:
            tensor.data += 0.05 * torch.randn_like(tensor)
    adapted.save_pretrained(folder, **save or {})
    return adapted


def load(loader, folder="out"):
    model, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


def check(name, adapted, *options, inputs=tiny_models.text_inputs):
    qdist.convert("model", "out", "--to", "hf", "--lora", "adapter", *options)
    qdist.verify("out", "--against", "model", "--lora", "adapter")
    merged = load(tiny_models.auto_class(name) if isinstance(name, str) else name)
    got, wanted = (tiny_models.outputs(model, inputs(merged)) for model in (merged, adapted))
    assert relative_error(got, wanted) < 5e-5
    return merged


def saved_model(name, fused=False, **settings):
    model = tiny_models.build(name, **settings)
    tiny_models.save(model, "model", fused)
    return model


PATTERNS = {
    "rank_pattern": {"layers.1.mlp.up_proj": 2, r"layers\.\d+\.self_attn\.[qk]_proj": 7, "q_proj": 3},
    "alpha_pattern": {"^model.layers.0.mlp.down_proj": 1, "proj": 99, "down_proj": 20, "(v|o)_.*": 2.5},
}
WEIGHT_CASES = {
    "lora": ("llama", {}, {}),
    "rslora with patterns": ("llama", {}, {"use_rslora": True} | PATTERNS),
    "dora": ("llama", BIASED, {"use_dora": True}),
    "biases": ("llama", BIASED, {"lora_bias": True, "bias": "all", "target_modules": ATTENTION}),
    "embedding and head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "whole modules": ("llama", {}, {"target_modules": ATTENTION, "modules_to_save": ["norm", "mlp"]}),
    "a wrong fan_in_fan_out": ("llama", {}, {"fan_in_fan_out": True}),
    "mica": ("llama", {}, {"init_lora_weights": "mica", "target_modules": ["k_proj"]}),
    "velora": ("llama", {}, {"velora_config": {"num_groups": 8}}),
    "monteclora": ("llama", {}, {"monteclora_config": {"num_samples": 2}, "target_modules": ["k_proj"]}),
    "conv1d": ("gpt2", {}, GPT2 | {"use_dora": True}),
    "neox": ("gpt_neox", {}, {"target_modules": r".*(query_key_value|embed_out|lm_head)"}),
    "mixtral": ("mixtral", {}, {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
    "square experts": ("qwen3_moe", {"moe_intermediate_size": tiny_models.WIDTH // 2}, EXPERTS),
    "one stack": ("deepseek_v3", {}, {"target_modules": ["o_proj"], "target_parameters": ["gate_up_proj"]}),
    "gpt-oss": ("gpt_oss", {"intermediate_size": tiny_models.WIDTH, "num_local_experts": 3}, EXPERTS),
    "llama4": ("llama4_text", {"intermediate_size": tiny_models.WIDTH, "num_local_experts": 3}, EXPERTS),
    "t5": ("t5", {}, {"target_modules": ["q", "v", "wo"]}),
}


@pytest.mark.parametrize("case", WEIGHT_CASES)
def test_the_weights_are_those_of_merge_and_unload(case):
    name, settings, config = WEIGHT_CASES[case]
    model = saved_model(name, **settings)
    before = tiny_models.outputs(model)
    adapted = train(model, **config)
    assert relative_error(before, tiny_models.outputs(adapted)) > 1e-3
    got, wanted = check(name, adapted).state_dict(), adapted.merge_and_unload().state_dict()
    assert got.keys() == wanted.keys()
    assert max(relative_error(got[key], wanted[key]) for key in got) < 1e-6


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "qwen3_vl_moe", "mistral3"])
def test_towers_and_prefixes(name):
    config = {"target_modules": r".*\.(q_proj|qkv|proj|linear_1|patch_embedding|patch_conv|lm_head)|lm_head"}
    if name == "qwen3_vl_moe":
        config["target_parameters"] = EXPERTS["target_parameters"]
    check(name, train(saved_model(name), **config), inputs=tiny_models.image_inputs)


def test_gpt2_as_on_the_hub():
    model = saved_model("gpt2")
    tensors = safetensors.torch.load_file("model/model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, "model/model.safetensors")
    check("gpt2", train(model, target_modules=["c_proj", "lm_head"], save={"safe_serialization": False}))


TIED_CASES = {
    "factors on the embedding": (False, {"target_modules": ["embed_tokens"]}),
    "factors on the head": (False, {"target_modules": ["lm_head"]}),
    "tied factors": (False, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a whole embedding": (False, {"modules_to_save": ["embed_tokens"]}),
    "a whole head": (False, {"modules_to_save": ["lm_head"]}),
    "both as one": (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (True, {"trainable_token_indices": [31, 20, 21, 0, 68, 69]}),
    "own tokens": (False, {"trainable_token_indices": {"embed_tokens": [20, 68], "lm_head": [5]}}),
    "neither": (True, {}),
}


@pytest.mark.parametrize("is_grown", [False, True])
@pytest.mark.parametrize("case", TIED_CASES)
def test_a_tied_head(case, is_grown):
    stays_tied, config = TIED_CASES[case]
    model = saved_model("llama", num_hidden_layers=1, **TIED)
    n_tokens = model.config.vocab_size + 5 * is_grown
    model.resize_token_embeddings(n_tokens, mean_resizing=False)
    save = {"save_embedding_layers": is_grown}
    merged = check("llama", train(model, save=save, **{"target_modules": ATTENTION} | config))
    assert (merged.config.tie_word_embeddings, merged.config.vocab_size) == (stays_tied, n_tokens)


@pytest.mark.parametrize(
    ("name", "task", "loader"),
    [
        ("llama", "SEQ_CLS", transformers.AutoModelForSequenceClassification),
        ("gpt2", "TOKEN_CLS", transformers.AutoModelForTokenClassification),
        ("bert", "SEQ_CLS", transformers.AutoModelForSequenceClassification),
    ],
)
def test_a_classifier(name, task, loader):
    saved_model(name)
    model = loader.from_pretrained("model", num_labels=3)
    merged = check(loader, train(model, task_type=task, target_modules=r".*\.(q_proj|c_attn|query)"))
    assert json.loads(Path("out/config.json").read_text())["architectures"] == [type(model).__name__]
    assert merged.config.num_labels == 3


def test_two_adapters_and_a_new_token_in_llama_cpp():
    families.save("llama", **TIED)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model = train(model, "first", use_dora=True).merge_and_unload()
    n_tokens = model.config.vocab_size
    tokenizer.add_tokens([f"<new{i}>" for i in range(len(tokenizer), n_tokens + 1)])
    model.resize_token_embeddings(n_tokens + 1, mean_resizing=False)
    adapted = train(model, "second", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained("second")
    qdist.convert("model", "base.gguf")
    for base in ("model", "base.gguf"):
        adapters = ["--lora", "first", "--lora", "second"]
        qdist.convert(base, "out.gguf", *adapters, "--force")
        qdist.verify("out.gguf", "--against", base, *adapters)
        ids, logits = llama_cpp.evaluate("out.gguf", f"{families.TEXT}<new{n_tokens}>", *families.EXACTLY)
        assert ids[-1] == n_tokens
        assert (
            relative_error(logits, tiny_models.outputs(adapted, {"input_ids": torch.tensor([ids])})[-1])
            < 1e-3
        )


@pytest.mark.parametrize(
    ("base", "options", "again"),
    [
        ("base", ["--to", "hf", "--scheme", "int4:group=32"], []),
        ("base", ["--to", "hf", "--scheme", "fp8"], ["--scheme", "int8"]),
        ("base.gguf", ["--scheme", "q8_0"], []),
    ],
)
def test_a_quantized_base_gives_a_model_that_loads(base, options, again):
    families.save("llama")
    qdist.convert("model", base, *options)
    qdist.convert(base, "decoded", "--to", "hf", "--scheme", "f32")
    adapted = train(load(transformers.AutoModelForCausalLM, "decoded"), target_modules=ATTENTION)
    qdist.convert(base, "out", "--to", "hf", "--lora", "adapter", *again)
    qdist.verify("out", "--against", base, "--lora", "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    assert hasattr(merged.config, "quantization_config") == bool(again)
    assert relative_error(tiny_models.outputs(merged), tiny_models.outputs(adapted)) < (
        0.05 if again else 0.01
    )
