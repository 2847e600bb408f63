"""transformers loads the compressed-tensors folders that qdist writes, and qdist reads the library's own."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import hf_folders, qdist, small_models
from support.hub import download
from support.tensors import relative_error

IDS = list(range(5, 45))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}

# The options, and the error that the logits may have.
VARIANTS = {
    "int8": ("--scheme int8", 0.05),
    "int8 groups": ("--scheme int8:group=64", 0.05),
    "W8A8": ("--scheme int8 --activations int8", 0.08),
    "int4": ("--scheme int4", 0.4),
    "int4 asym": ("--scheme int4:group=32:asym", 0.4),
    "fp8": ("--scheme fp8", 0.15),
    "fp8 dynamic": ("--scheme fp8 --activations fp8", 0.2),
    "fp8 blocks": ("--scheme fp8:block=128 --activations fp8", 0.2),
    "nvfp4": ("--scheme nvfp4", 0.35),
    "mxfp4": ("--scheme mxfp4", 0.45),
    "mixed with fp4": (
        "--scheme nvfp4 --rule *.0.mlp.*=mxfp4 --rule *o_proj*=int4 --rule *.1.*.[qkv]_proj*=fp8",
        0.4,
    ),
    "mixed": (
        "--scheme int4 --rule *.mlp.*=fp8 --rule *o_proj*=none --rule *.[qkv]_proj*=int8 --shard-size 300KB",
        0.4,
    ),
}
FOR_EXPERTS = {
    "nvfp4 and float experts": ("--scheme nvfp4 --rule *.experts.*=none", 0.35),
    "nvfp4 but for experts": ("--scheme nvfp4 --rule *.experts.*=mxfp4", 0.45),
    "a group a row": ("--scheme int8:group=128", 0.05),
    "W8A8 but for experts": ("--scheme int8 --activations int8 --rule *.experts.*=fp8", 0.15),
}


def load(folder, kind=AutoModelForCausalLM):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    return model.eval()


def assert_loads_and_is_right(original, options, limit):
    qdist.convert("model", "out", "--to", "hf", *options.split(), ranks=2)
    logits = small_models.logits(load("out"), IDS)
    assert 0 < relative_error(logits, small_models.logits(original, IDS)) < limit
    if "--activations" not in options:
        qdist.convert("out", "decoded", "--to", "hf", "--scheme", "bf16")
        assert relative_error(logits, small_models.logits(load("decoded"), IDS)) < 0.03


@pytest.mark.parametrize(("options", "limit"), VARIANTS.values(), ids=VARIANTS)
def test_each_variant_loads_with_logits_near_the_originals(options, limit):
    model = small_models.build("qwen2", torch.bfloat16, tie_word_embeddings="asym" in options)
    model.save_pretrained("model")
    assert_loads_and_is_right(model, options, limit)


@pytest.mark.parametrize("scheme", ["int8", "int4:group=6:asym"])
def test_rows_and_columns_that_do_not_fill_words(scheme):
    model = small_models.build(
        "llama",
        torch.bfloat16,
        hidden_size=90,
        intermediate_size=150,
        num_attention_heads=3,
        num_key_value_heads=1,
    )
    model.save_pretrained("model")
    assert_loads_and_is_right(model, f"--scheme {scheme}", 0.3)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings", "variant"),
    [
        ("qwen3_moe", EXPERTS, "int4"),
        ("qwen3_moe", EXPERTS, "W8A8 but for experts"),
        ("qwen3_moe", EXPERTS, "mixed"),
        ("qwen3_moe", EXPERTS, "mxfp4"),
        ("mixtral", {"num_local_experts": 2}, "nvfp4 and float experts"),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 128}, "nvfp4 but for experts"),
        ("qwen3_moe", EXPERTS | {"hidden_size": 256}, "a group a row"),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 128}, "fp8"),
        ("mixtral", {"num_local_experts": 2}, "int8"),
    ],
)
def test_mixtures_of_experts_load(model_type, settings, variant, is_fused):
    model = small_models.build(model_type, torch.bfloat16, **settings)
    model.save_pretrained("model", save_original_format=not is_fused)
    assert any("gate_up_proj" in name for name in hf_folders.read("model")) == is_fused
    assert_loads_and_is_right(model, *(VARIANTS | FOR_EXPERTS)[variant])
    qdist.verify("out", "--against", "model")


@pytest.mark.parametrize(
    ("dtype", "options", "loaded_dtype"),
    [
        (torch.float16, "--scheme nvfp4", torch.float16),
        (torch.float32, "--scheme mxfp4", torch.float32),
        (torch.float16, "--scheme nvfp4 --rule *o_proj*=int8", torch.bfloat16),
    ],
)
def test_fp4_gives_transformers_the_very_values_in_any_type(dtype, options, loaded_dtype):
    original = small_models.build("qwen2", dtype)
    original.save_pretrained("model")
    report = qdist.convert("model", "out", "--to", "hf", *options.split())
    assert ("names bfloat16" in str(report["notes"])) == (loaded_dtype != dtype)
    loaded = load("out")
    assert loaded.dtype == loaded_dtype
    assert 0 < relative_error(small_models.logits(loaded, IDS), small_models.logits(original, IDS)) < 0.45
    qdist.convert("out", "decoded", "--to", "hf", "--scheme", "f32")
    name = "model.layers.1.mlp.up_proj.weight"
    values = loaded.state_dict()[name].float().numpy()
    np.testing.assert_allclose(values, hf_folders.read("decoded")[name].array, rtol=0, atol=2**-24)


def test_unless_stopped_transformers_would_ignore_the_global_scales_of_experts():
    """Once this fails, transformers may have learnt to apply them."""
    original = small_models.build("qwen3_moe", torch.bfloat16, **EXPERTS)
    original.save_pretrained("model")
    qdist.convert("model", "out", "--to", "hf", "--scheme", "nvfp4", "--runtime", "vllm")
    with pytest.raises(ValueError, match="only vLLM loads"):
        load("out")
    config = json.loads(Path("out/config.json").read_text())
    del config["quantization_config"]["global_compression_ratio"]
    Path("out/config.json").write_text(json.dumps(config))
    before, after = (model.model.layers[0].mlp.experts.down_proj for model in (original, load("out")))
    assert after.norm() > 1000 * before.norm()


TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 128, "pad_token_id": 0}
SPARSE = TEXT | {"num_local_experts": 2, "num_experts_per_tok": 2}
VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
WITH_IMAGES = {"text_config": TEXT, "vision_config": VISION, "image_token_index": 3}
WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 8, "vocab_size": 128, "pad_token_id": 0}
WHISPER |= {f"{side}coder_{size}": 2 for side in ("en", "de") for size in ("layers", "attention_heads")}
WHISPER |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
TOKENS = {"input_ids": torch.tensor([IDS])}
DECODED = {"decoder_input_ids": torch.tensor([IDS])}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def image(n_tokens, **inputs):
    return {"input_ids": torch.tensor([[3] * n_tokens + IDS]), "pixel_values": noise(1, 3, 16, 16)} | inputs


# The class, its settings and its inputs.
FAMILIES = {
    "llava": ("LlavaForConditionalGeneration", WITH_IMAGES, image(4)),
    "gemma3": ("Gemma3ForConditionalGeneration", WITH_IMAGES | {"mm_tokens_per_image": 4}, image(4)),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        WITH_IMAGES | {"vision_config": VISION | {"image_size": 32}},
        image(4, pixel_values=noise(1, 3, 32, 32), image_sizes=torch.tensor([[32, 32]])),
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
            "vision_config": {"depth": 2, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 64},
            "image_token_id": 3,
        },
        image(
            1,
            pixel_values=noise(4, 1176),
            image_grid_thw=torch.tensor([[1, 2, 2]]),
            mm_token_type_ids=torch.tensor([[1] + [0] * len(IDS)]),
        ),
    ),
    "whisper": ("WhisperForConditionalGeneration", WHISPER, DECODED | {"input_features": noise(1, 8, 16)}),
    "bert": ("BertForMaskedLM", TEXT, TOKENS),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 128, "num_layers": 1, "vocab_size": 128, "decoder_start_token_id": 1},
        TOKENS | DECODED,
    ),
    "vit": ("ViTForImageClassification", VISION | {"num_labels": 20}, {"pixel_values": noise(1, 3, 16, 16)}),
    "mamba": ("MambaForCausalLM", TEXT, TOKENS),
    "phimoe": ("PhimoeForCausalLM", SPARSE, TOKENS),
    "granitemoe": ("GraniteMoeForCausalLM", SPARSE, TOKENS),
    "llama4": ("Llama4ForCausalLM", SPARSE | {"intermediate_size": 32, "intermediate_size_mlp": 128}, TOKENS),
    "gemma4": (
        "Gemma4ForCausalLM",
        TEXT
        | {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"vocab_size_per_layer_input": 128, "global_head_dim": 32},
        TOKENS,
    ),
    "classifier": ("Qwen3ForSequenceClassification", TEXT | {"num_labels": 20}, TOKENS),
    "partial blocks": ("LlamaForCausalLM", TEXT | {"hidden_size": 96, "intermediate_size": 192}, TOKENS),
}


@torch.no_grad()
def save_family(family):
    name, settings, inputs = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    original = kind(kind.config_class(**copy.deepcopy(settings))).eval()
    for weight in original.parameters():
        if weight.ndim > 1:
            weight.normal_(0, 0.05)
    original.save_pretrained("model")
    return original, inputs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, "--scheme int8") for family in FAMILIES if family not in ("classifier", "partial blocks")),
        ("llava", "--scheme int8 --rule *vision_tower*.mlp.*=fp8 --rule *.1.self_attn.o_proj*=none"),
        ("whisper", "--scheme fp8 --rule *decoder*.[qkv]_proj*=int8 --rule *encoder.layers.0.fc1*=none"),
        ("vit", "--scheme int8 --rule *.layer.0.*=fp8"),
        ("phimoe", "--scheme int8 --rule *.experts.*=none"),
        ("phimoe", "--scheme int8 --activations int8"),
        ("phimoe", "--scheme fp8:block=64"),
        ("classifier", "--scheme fp8:block=64"),
        ("partial blocks", "--scheme fp8:block=64"),
        *((family, "--scheme nvfp4") for family in ("llava", "t5", "mamba", "granitemoe", "llama4")),
        ("llama4", "--scheme nvfp4 --rule *o_proj*=mxfp4"),
        ("phimoe", "--scheme mxfp4"),
    ],
)
@torch.no_grad()
def test_families_whose_modules_are_renamed_tied_or_not_linear(family, options):
    original, inputs = save_family(family)
    qdist.convert("model", "out", "--to", "hf", *options.split())
    before, after = (
        model(**inputs).logits.float().numpy() for model in (original, load("out", type(original)))
    )
    limit = 0.35 if "fp4" in options else 0.15 if "fp8" in options else 0.05
    assert 0 < relative_error(after, before) < limit


@pytest.mark.parametrize("family", ["t5", "whisper", "llava"])
@pytest.mark.parametrize("options", ["--scheme int8", "--scheme fp8 --rule *.*.weight=int8", "archive"])
def test_generate_works_as_the_first_call(family, options):
    original, inputs = save_family(family)
    if options == "archive":
        qdist.convert("model", "model.qd", "--scheme", "int8")
        qdist.convert("model.qd", "out", "--to", "hf")
    else:
        qdist.convert("model", "out", "--to", "hf", *options.split())
    inputs = {name: value for name, value in inputs.items() if name not in DECODED}
    inputs |= {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    if family != "llava":
        inputs["decoder_input_ids"] = torch.tensor([[1]])
    models = (original, load("out", type(original)))
    before, after = (model.generate(**inputs).logits[0].numpy() for model in models)
    assert 0 < relative_error(after, before) < 0.05


@pytest.mark.parametrize("is_prefixed", [False, True])
def test_a_rule_holds_when_the_loader_adds_or_drops_the_prefix(is_prefixed):
    original = small_models.build("qwen3", tie_word_embeddings=True, **TEXT)
    (original if is_prefixed else original.model).save_pretrained("model")
    qdist.convert("model", "out", "--to", "hf", "--scheme", "int8", "--rule", "*1.mlp.down_proj*=none")
    loaded = load("out", transformers.AutoModel if is_prefixed else AutoModelForCausalLM)
    with torch.no_grad():
        before, after = (original.model if is_prefixed else original)(**TOKENS)[0], loaded(**TOKENS)[0]
    assert 0 < relative_error(after.numpy(), before.numpy()) < 0.05


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        (torch.bfloat16, "--scheme f16 --rule *proj.weight=int8", torch.float16),
        (torch.float32, "--rule *proj.weight=int8 --rule *=bf16", torch.bfloat16),
        (torch.float16, "--scheme int8 --rule *embed*=f32", torch.float16),
    ],
)
def test_a_cast_of_what_is_not_quantized_sets_the_type_that_loads(before, options, after):
    original = small_models.build("qwen3", before, **TEXT)
    original.save_pretrained("model")
    assert_loads_and_is_right(original, options, 0.05)
    assert load("out").dtype == after


def test_a_real_model_keeps_its_predictions():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    qdist.refuses(
        "convert", folder, "out", "--to", "hf", "--scheme", "int4", saying=["576", "int4:group=64"], status=2
    )
    qdist.convert(folder, "out", "--to", "hf", "--scheme", "int8", ranks=2)
    ids = AutoTokenizer.from_pretrained(folder)(small_models.TEXTS[0]).input_ids
    before, after = (small_models.logits(load(path), ids) for path in (folder, "out"))
    assert 0 < relative_error(after, before) < 0.1


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC"])
def test_the_librarys_own_folders_are_sources(preset):
    model = small_models.build("llama", torch.bfloat16)
    model.save_pretrained("model")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.uniform_(1, 1.5).mul_(0.15 / {"W4": 8, "W8": 128, "FP": 400}[preset[:2]])
        if name.endswith("weight_zero_point"):
            parameter.data.zero_() if scheme.weights.symmetric else parameter.data.random_(-2, 2)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("theirs")
    compressor.update_config("theirs")
    compressor.decompress_model(model)
    qdist.convert("theirs", "decoded", "--to", "hf", "--scheme", "bf16")
    assert "quantization_config" not in json.loads(Path("decoded/config.json").read_text())
    decoded = hf_folders.read("decoded")
    assert decoded.keys() == hf_folders.read("model").keys()
    for name, tensor in decoded.items():
        np.testing.assert_array_equal(
            tensor.cast("F32").array, model.get_parameter(name).detach().float().numpy()
        )
