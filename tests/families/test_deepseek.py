"""DeepSeek's families, and those that have taken over their latent attention or their mixture."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, gguf_files, llama_cpp, qdist, tiny_models
from support.tensors import relative_error

pytestmark = llama_cpp.needed

WEIGHTS = "model/model.safetensors"
REMOTE_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
# Released configs have these, and transformers does not read them.
V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# transformers gives the latent vectors' norms this one, whatever the config says.
EPSILON = {"rms_norm_eps": 1e-6}
WITHIN_TOPK = {"index_topk": 256, "max_position_embeddings": 256}


def yarn(**settings):
    return {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64} | settings


def older_rope(scaling):
    return {"rope_parameters": ..., "rope_theta": 1000.0, "rope_scaling": scaling}


RELEASED_ROPE = older_rope(yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=32, beta_slow=1))


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_prediction_layer():
    tensors = load_file(WEIGHTS)
    layer = {name.replace(".2.", ".3.", 1): t.clone() for name, t in tensors.items() if "layers.2." in name}
    shapes = {"enorm": [128], "hnorm": [128], "eh_proj": [128, 256], "embed_tokens": [704, 128]}
    shapes |= {"shared_head.norm": [128], "shared_head.head": [704, 128]}
    layer |= {f"model.layers.3.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    save_file(tensors | layer, WEIGHTS)
    edit_config(num_nextn_predict_layers=1)


def in_fp8_blocks(weight):
    """The codes, a power of two for each block of 128 by 128, and the values that they stand for."""
    n_rows, n_cols = weight.shape
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    scales = (largest / 448).log2().ceil().exp2() * 2.0 ** torch.randint(3, largest.shape)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n_rows, :n_cols]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def assert_same_logits(name, *options, tolerance=1e-3):
    """Converts `model`, whose values are those of `floats`."""
    result = qdist.succeeds("convert", "model", "out.gguf", *options)
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    assert relative_error(logits, families.logits_of(name, ids, "floats")) < tolerance
    qdist.verify("out.gguf", "--against", "model")
    return result


def keep_floats(tensors):
    Path("floats").mkdir()
    Path("floats/config.json").write_bytes(Path("model/config.json").read_bytes())
    save_file(tensors, "floats/model.safetensors")


VARIANTS = {
    "v3 fused": ("deepseek_v3", {}, {"fused": True}),
    "v3 tied, with plain queries and no dense layer": (
        "deepseek_v3",
        {},
        {"q_lora_rank": None, "first_k_dense_replace": 0, "tie_word_embeddings": True},
    ),
    "v3 turning halves": ("deepseek_v3", {}, {"rope_interleave": False, "norm_topk_prob": False}),
    "v3 turning halves of plain queries": (
        "deepseek_v3",
        {},
        {"rope_interleave": False, "q_lora_rank": None},
    ),
    "v3 using all groups": ("deepseek_v3", {}, {"topk_group": 2}),
    "v3 with plain yarn": ("deepseek_v3", older_rope(yarn()), {}),
    "v3 with unequal mscales": ("deepseek_v3", older_rope(yarn(mscale=2.0, mscale_all_dim=0.5)), {}),
    "v3 with mscale_all_dim alone": ("deepseek_v3", older_rope(yarn(mscale_all_dim=1.0)), {}),
    "v3 with a linear rope": ("deepseek_v3", older_rope({"type": "linear", "factor": 8.0}), {}),
    "v2 lite": (
        "deepseek_v2",
        REMOTE_CODE | older_rope(yarn(mscale=0.707, mscale_all_dim=0.707)) | {"scoring_func": "softmax"},
        {"q_lora_rank": None, "topk_method": "greedy"},
    ),
    "v2 with as many groups as experts": ("deepseek_v2", {}, {"n_group": 4, "topk_group": 2, "fused": True}),
    "glm-4.5": ("glm4_moe", {"rope_parameters": ..., "rope_theta": 1000.0}, {}),
    "glm-4.5-air with yarn and groups": (
        "glm4_moe",
        older_rope(yarn()) | {"partial_rotary_factor": ...},
        {"use_qk_norm": False, "n_group": 2, "topk_group": 1, "fused": True},
    ),
    "glm-4.7-flash": ("glm4_moe_lite", {"mlp_layer_types": ...}, EPSILON),
    "glm-4.7-flash with two dense layers": (
        "glm4_moe_lite",
        {},
        EPSILON | {"mlp_layer_types": ["dense", "dense", "sparse"]},
    ),
    "glm-5 within index_topk": ("glm_moe_dsa", {}, EPSILON | WITHIN_TOPK),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits(variant):
    name, changes, settings = VARIANTS[variant]
    families.save(name, changes, **settings)
    families.check(name)


def test_v3_as_released():
    families.save("deepseek_v3", V3_ROUTING | RELEASED_ROPE)
    add_prediction_layer()
    values, packed = load_file(WEIGHTS), load_file(WEIGHTS)
    for name in [name for name in values if "_proj" in name and "eh_proj" not in name]:
        packed[name], packed[f"{name}_scale_inv"], values[name] = in_fp8_blocks(values[name])
    keep_floats(values)
    save_file(packed, WEIGHTS)
    edit_config(quantization_config=FP8, **REMOTE_CODE)
    assert "speculative decoding" in assert_same_logits("deepseek_v3", "--scheme", "f32").stderr
    entries = gguf_files.entries("out.gguf")
    assert entries["deepseek2.block_count"] == 3
    assert entries["deepseek2.rope.scaling.yarn_log_multiplier"] == pytest.approx(0.1)
    assert "deepseek2.rope.scaling.attn_factor" not in entries
    assert_same_logits("deepseek_v3", "--force", tolerance=0.05)


def test_older_files_of_glm_come_back():
    """llama.cpp's converter used to write neither of these entries."""
    families.save("glm_moe_dsa")
    qdist.convert("model", "out.gguf")
    content = Path("out.gguf").read_bytes()
    for key in (b"expert_gating_func", b"attention.indexer.types"):
        assert b"glm-dsa." + key in content
        content = content.replace(b"glm-dsa." + key, b"ignored." + key)
    Path("older.gguf").write_bytes(content)
    qdist.convert("older.gguf", "back", "--to", "hf")
    logits = [families.logits_of("glm_moe_dsa", tiny_models.IDS, folder) for folder in ("back", "model")]
    assert relative_error(*logits) < 1e-5


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa"])
def test_glm_is_quantized_without_its_prediction_layer(name):
    indexer = WITHIN_TOPK if name == "glm_moe_dsa" else {}
    families.save(name, dtype=torch.bfloat16, num_experts_per_tok=8, **indexer)
    add_prediction_layer()
    families.check(name, "--scheme", "q8_0", tolerance=0.05)


def test_v3_in_a_mix():
    # With all experts chosen, rounding cannot tip the choice.
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "kv_lora_rank": 256}
    experts = {"n_routed_experts": 2, "n_group": 1}
    families.save("deepseek_v3", dtype=torch.bfloat16, **sizes, **experts)
    # Three random layers amplify the weights' errors of 0.07 to 0.38. Unrelated logits would give 1.4.
    families.check("deepseek_v3", "--scheme", "q4_k_m", tolerance=0.5)
    types = gguf_files.types("out.gguf")
    names = ["attn_k_b", "attn_v_b", "ffn_down_exps"]
    assert [types[f"blk.2.{name}.weight"] for name in names] == ["q5_0", "q4_k", "q6_k"]
    assert (
        "lacks" not in qdist.succeeds("convert", "model", "out.gguf", "--scheme", "q4_k_m", "--force").stderr
    )


def test_kimi_k2_needs_its_betas_on_the_command_line():
    scaling = yarn(mscale=1.0, mscale_all_dim=1.0)
    families.save("kimi_k2", older_rope(scaling | {"beta_fast": 1.0}))
    keep_floats(load_file(WEIGHTS))
    edit_config(model_type="kimi_k2", **REMOTE_CODE)
    way_out = "--set deepseek2.rope.scaling.yarn_beta_fast=1"
    families.refuses("--yarn-beta-fast 1", way_out)
    assert "--yarn-beta-fast 1" in qdist.succeeds("convert", "model", "out.gguf", *way_out.split()).stderr
    qdist.verify("out.gguf", "--against", "model")
    qdist.convert("out.gguf", "back", "--to", "hf")
    assert json.loads(Path("back/config.json").read_text())["rope_scaling"]["beta_fast"] == 1
    ids, ignoring = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    _, told = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY, "--yarn-beta-fast", 1)
    expected = families.logits_of("kimi_k2", ids, "floats")
    assert relative_error(told, expected) < 1e-3 < 0.02 < relative_error(ignoring, expected)


def wrap(tensors, model_type, model_class, tower, inner=None):
    """Makes `model` a multimodal one, with these tensors for its language model."""
    renamed = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    save_file(renamed | {name: torch.ones(8, 8) for name in tower}, WEIGHTS)
    path = Path("model/config.json")
    config = {"text_config": json.loads(path.read_text()) | (inner or {}), "vision_config": {}}
    config |= {"model_type": model_type, "architectures": [model_class], "tie_word_embeddings": False}
    path.write_text(json.dumps(config))


def test_kimi_k25_as_released():
    families.save("kimi_k2", V3_ROUTING | RELEASED_ROPE)
    values, packed = load_file(WEIGHTS), load_file(WEIGHTS)
    for name in [name for name in values if ".experts." in name]:
        n_rows, n_cols = packed.pop(name).shape
        codes = torch.randint(16, (n_rows, n_cols))
        scales = (0.005 + 0.01 * torch.rand(n_rows, n_cols // 32)).bfloat16()
        values[name] = (codes - 8) * scales.float().repeat_interleave(32, 1)
        packed[f"{name}_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int32)
        packed[f"{name}_scale"], packed[f"{name}_shape"] = scales, torch.tensor([n_rows, n_cols]).int()
    keep_floats(values)
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    quantization = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    quantization["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": int4}}
    tower = ["vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"]
    inner = {"model_type": "kimi_k2", "quantization_config": quantization}
    wrap(packed, "kimi_k25", "KimiK25ForConditionalGeneration", tower, inner)
    edit_config(**REMOTE_CODE)
    assert "only the language model" in assert_same_logits("kimi_k2", "--scheme", "f32").stderr
    qdist.convert("model", "kept.gguf")
    experts = "blk.1.ffn_down_exps.weight"
    assert gguf_files.types("kept.gguf")[experts] == "q4_0"
    assert (gguf_files.values("kept.gguf")[experts] == gguf_files.values("out.gguf")[experts]).all()


def mistral_rope(**mscales):
    scaling = yarn(factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.3, **mscales)
    return {
        "rope_parameters": scaling | {"rope_type": "yarn", "rope_theta": 1e3},
        "max_position_embeddings": 512,
    }


def test_mistral4_as_released():
    families.save(
        "mistral4", fused=True, first_k_dense_replace=0, **mistral_rope(mscale=1.0, mscale_all_dim=1.0)
    )
    values, packed = load_file(WEIGHTS), load_file(WEIGHTS)
    for name in [name for name in values if "_proj" in name]:
        weight, stem = values[name], name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        scales = (weight.abs().amax((-2, -1), keepdim=weight.ndim == 3) / 400).bfloat16()
        packed[name], packed[f"{name}_scale_inv"] = (weight / scales).to(torch.float8_e4m3fn), scales
        packed[f"{stem}activation_scale"] = torch.ones(weight.shape[:-2])
        values[name] = packed[name].float() * scales.float()
    keep_floats(values)
    tower = ["vision_tower.ln_pre.weight", "multi_modal_projector.linear_1.weight"]
    wrap(packed, "mistral3", "Mistral3ForConditionalGeneration", tower)
    edit_config(quantization_config=FP8 | {"activation_scheme": "static", "weight_block_size": None})
    assert_same_logits("mistral4", "--scheme", "f32")
    assert "blk.0.ffn_gate_up_exps.weight" in gguf_files.types("out.gguf")


def test_mistral4_with_groups_and_unequal_mscales():
    families.save("mistral4", n_group=2, topk_group=1, **mistral_rope(mscale=1.0, mscale_all_dim=0.5))
    families.check("mistral4")


def test_mistral4_is_quantized():
    families.save("mistral4", dtype=torch.bfloat16, num_experts_per_tok=8)
    families.check("mistral4", "--scheme", "q8_0", tolerance=0.05)


# With so many heads, two tokens hardly ever tie at a score of 0.
SPARSE = EPSILON | {"index_topk": 16, "index_n_heads": 32}


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("deepseek_v32", V3_ROUTING | RELEASED_ROPE, {}),
        ("deepseek_v32", older_rope(yarn(mscale=2.0, mscale_all_dim=0.5)), {"fused": True}),
        ("glm_moe_dsa", {"indexer_types": ...}, {}),
        ("glm_moe_dsa", {}, {"indexer_types": ["full", "shared", "full"]}),
        ("glm_moe_dsa", {"indexer_types": ...}, {"index_topk_pattern": "FSS"}),
        ("glm_moe_dsa", {"indexer_types": ...}, {"index_topk_freq": 2}),
    ],
)
def test_sparse_attention(name, changes, settings):
    """The builds that have deepseek32 are taken for those in which glm-dsa runs its indexer."""
    llama_cpp.require("deepseek32")
    families.save(name, changes, **SPARSE | settings)
    ids, logits = families.check(name)
    assert relative_error(logits, families.logits_of(name, ids, index_topk=512)) > 0.02


def test_no_build_runs_glm_5_without_its_indexer():
    families.save("glm_moe_dsa", **SPARSE)
    qdist.convert("model", "out.gguf")
    try:
        ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY)
    except AssertionError:
        # llama-debug logs from a thread, and may exit before that has printed the reason.
        with pytest.raises(AssertionError, match="expert_feed_forward_length"):
            llama_cpp.run("simple", "-m", "out.gguf")
    else:
        assert relative_error(logits, families.logits_of("glm_moe_dsa", ids)) < 1e-3


V4 = {
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
    "head_dim": 128,
    "partial_rotary_factor": 0.25,
    "index_topk": 8,
    "index_n_heads": 32,
    "swiglu_limit": 0.5,
    "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}


@pytest.mark.parametrize("fused", [False, True])
def test_v4(fused):
    llama_cpp.require("deepseek4")
    families.save("deepseek_v4", fused=fused, **V4)
    ids, _ = families.check("deepseek_v4", text=families.TEXT * 2)
    assert len(ids) > 128


def in_mxfp4(shape):
    """Random pairs of codes, the exponent of each 32 values, and those values."""
    codes, exponents = torch.randint(16, shape), torch.randint(120, 122, (shape[0], shape[1] // 32))
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([levels, -levels])[codes] * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
    return pairs, exponents.to(torch.uint8).view(torch.float8_e8m0fnu), values


def save_v4_as_released():
    older = {"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1} | older_rope(yarn())
    newer = dict.fromkeys(["layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"], ...)
    families.save("deepseek_v4", older | newer, **V4)
    values, packed = load_file(WEIGHTS), {"mtp.0.enorm.weight": torch.ones(128)}
    for name, tensor in values.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        own = own.replace(".attn.norm.", ".attn.kv_norm.")
        scales = own.replace(".weight", ".scale")
        if ".experts." in own:
            packed[own], packed[scales], values[name] = in_mxfp4(tensor.shape)
        elif ".attn.w" in own or "shared_experts" in own:
            packed[own], factors, values[name] = in_fp8_blocks(tensor)
            packed[scales] = factors.to(torch.float8_e8m0fnu)
        else:
            packed[own] = tensor
    keep_floats(values)
    save_file(packed, WEIGHTS)
    edit_config(quantization_config=FP8 | {"scale_fmt": "ue8m0"}, expert_dtype="fp4")
    return values


def test_v4_as_released():
    llama_cpp.require("deepseek4")
    save_v4_as_released()
    assert_same_logits("deepseek_v4", "--scheme", "f32")
    assert_same_logits("deepseek_v4", "--force", "--scheme", "q8_0", tolerance=0.15)


def test_v4_keeps_its_experts_and_their_table():
    values = save_v4_as_released()
    qdist.convert("model", "out.gguf", "--scheme", "q8_0")
    qdist.verify("out.gguf", "--against", "model")
    types = gguf_files.types("out.gguf")
    names = ["0.ffn_gate_tid2eid", "1.ffn_up_exps", "1.attn_q_b", "1.hc_ffn_fn", "2.attn_compressor_ape"]
    assert [types[f"blk.{name}.weight"] for name in names] == ["i32", "mxfp4", "q8_0", "f32", "f32"]
    table = next(t for t in gguf.GGUFReader("out.gguf").tensors if "tid2eid" in t.name)
    assert table.data.tolist() == values["model.layers.0.ffn.gate.tid2eid"].tolist()


def test_llama_cpp_ranks_groups_otherwise_than_v2():
    families.save("deepseek_v2", n_group=2, topk_group=1)
    families.refuses("group_limited_greedy")
    keep_floats(load_file(WEIGHTS))
    edit_config(topk_method="greedy")
    qdist.convert("model", "out.gguf")
    groups = ["--override-kv", "deepseek2.expert_group_count=int:2,deepseek2.expert_group_used_count=int:1"]
    ids, logits = llama_cpp.evaluate("out.gguf", families.TEXT, *families.EXACTLY, *groups)
    assert relative_error(logits, families.logits_of("deepseek_v2", ids, "floats")) > 0.002


REFUSED = {
    "deepseek_v2": [("norm_topk_prob", {"norm_topk_prob": True, "topk_method": "greedy"})],
    "deepseek_v3": [
        ("scoring_func", {"scoring_func": "softmax"}),
        ("attention_bias", {"attention_bias": True}),
        ("q_lora_rank", {"num_hidden_layers": 27}),
        ("n_group", {"n_group": 3}),
        ("n_group", {"n_group": 8}),
        ("topk_group", {"topk_group": 3}),
        ("topk_group", {"topk_group": None}),
        ("rope_interleave", {"rope_interleave": "no"}),
        ("factor", older_rope(yarn(factor=0.5))),
        ("mscale_all_dim", older_rope({"type": "dynamic", "factor": 2.0, "mscale_all_dim": 1.0})),
    ],
    "deepseek_v4": [
        ("compress_rates", {"compress_rates": V4["compress_rates"] | {"heavily_compressed_attention": 16}}),
        ("compress_ratios", {"layer_types": ..., "compress_ratios": [0, 4, 16, 4]}),
        ("index_head_dim", {"head_dim": 64}),
        ("hc_mult", {"hc_mult": 2}),
        ("o_groups", {"o_groups": 3}),
        ("scoring_func", {"scoring_func": "sigmoid"}),
        ("mlp_layer_types", {"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}),
        ("attention_factor", older_rope(yarn(attention_factor=1.2))),
        ("main rope", {"rope_parameters": {"main": {"rope_type": "yarn"}, "compress": {}}}),
    ],
    "glm4_moe_lite": [("mlp_layer_types", {"mlp_layer_types": ["dense", "sparse", "dense"]})],
    "glm_moe_dsa": [
        ("rope_type", RELEASED_ROPE),
        ("index_head_dim", {"index_head_dim": 96}),
        ("indexer_types", {"indexer_types": ["shared", "full", "full"]}),
        ("indexer_rope_interleave", {"indexer_rope_interleave": False}),
    ],
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    families.save(name, **V4 if name == "deepseek_v4" else {})
    path = Path("model/config.json")
    config = json.loads(path.read_text())
    for word, changes in REFUSED[name]:
        path.write_text(
            json.dumps({key: value for key, value in (config | changes).items() if value is not ...})
        )
        families.refuses(word)
