"""Adapters as PEFT and transformers load them."""

import peft
import pytest
import torch
import transformers

from support import qdist


def new_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


def tuned_model():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    return peft.get_peft_model(new_model(), config)


def error_of(model):
    with torch.no_grad():
        got, wanted = (m(torch.arange(8)[None]).logits for m in (model, tuned_model()))
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        (["--to", "hf-bin"], 1e-6),
        (["--to", "hf", "--shard-size", "200KB"], 1e-6),
        (["--to", "hf", "--scheme", "int8", "--activations", "int8"], 0.05),
        (["--to", "hf", "--scheme", "int8"], 0.05),
        (["--to", "hf", "--lora", "in"], 1e-6),
    ],
)
def test_an_adapter_beside_the_weights_is_applied_to_the_output(options, bound):
    new_model().save_pretrained("in")
    tuned_model().save_pretrained("in")
    qdist.convert("in", "model.qd")
    qdist.convert("model.qd", "out", *options)
    assert error_of(transformers.AutoModelForCausalLM.from_pretrained("out")) < bound
    assert error_of(new_model()) > 0.5


@pytest.mark.parametrize(("is_safe", "form"), [(False, "hf"), (True, "hf-bin")])
def test_an_adapter_loads_in_its_other_form(is_safe, form):
    tuned_model().save_pretrained("in", safe_serialization=is_safe)
    qdist.convert("in", "out", "--to", form)
    assert error_of(peft.PeftModel.from_pretrained(new_model(), "out", local_files_only=True)) < 1e-6
