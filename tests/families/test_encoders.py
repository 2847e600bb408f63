"""BERT, RoBERTa and T5 in llama.cpp."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from support import families, gguf_files, hub, llama_cpp, llama_cpp_seq2seq, qdist, tiny_models
from support.tensors import relative_error

pytestmark = llama_cpp.needed

# llama.cpp looks GELU up in a table of F16.
TOLERANCE = 2e-3
# Build 9222's WordPiece keeps the marks of Devanagari.
TEXT = " ".join(word for word in families.TEXT.split() if word != "नमस्ते")


def convert(*options):
    qdist.convert("model", "out.gguf", *options)
    qdist.verify("out.gguf", "--against", "model")


def comes_back(name, model_type):
    """Compares transformers' outputs from the folder that the GGUF gives with those from the first."""
    qdist.convert("out.gguf", "back", "--to", "hf")
    first, back = (tiny_models.auto_class(name).from_pretrained(folder) for folder in ("model", "back"))
    assert back.config.model_type == model_type
    assert relative_error(tiny_models.outputs(back), tiny_models.outputs(first)) < 1e-4


def token_ids():
    return json.loads(llama_cpp.run("tokenize", "-m", "out.gguf", "-p", TEXT, "--ids", "--no-escape").stdout)


def embed(*options):
    """A row for each token, or one if it pools. llama-embedding would lose the end of a long output."""
    options = ["--embedding", "--embd-normalize", -1, "--save-logits", "--logits-output-dir", ".", *options]
    llama_cpp.run("debug", "-m", "out.gguf", "-t", 1, "--no-escape", "-p", TEXT, *options, *families.EXACTLY)
    width = next(n for key, n in gguf_files.entries("out.gguf").items() if key.endswith(".embedding_length"))
    return np.fromfile("llamacpp-out-embeddings.bin", np.float32).reshape(-1, width)


def save_as(model_class, name, **settings):
    """The tiny model under a class with another head."""
    families.save(name, **settings)
    model = model_class.from_pretrained("model")
    for key, weight in model.named_parameters():
        if key.startswith("classifier."):
            weight.data.normal_(0, 0.1)
    model.save_pretrained("model")
    return model


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {}),
        ("xlm-roberta", {}),
        ("xlm-roberta", {"model_type": "roberta", "architectures": ["RobertaModel"], "pad_token_id": 5}),
    ],
)
def test_hidden_states_match(name, changes):
    families.save(name, changes)
    convert()
    model = transformers.AutoModel.from_pretrained("model")
    expected = tiny_models.outputs(model, tiny_models.text_inputs(model, token_ids()))
    assert relative_error(embed("--pooling", "none"), expected) < TOLERANCE
    comes_back(name, "bert" if changes else name)


def test_masked_language_model_with_the_first_names_is_quantized():
    model = save_as(transformers.BertForPreTraining, "bert").bert
    tensors = safetensors.torch.load_file("model/model.safetensors")
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.bfloat16()
        for name, tensor in tensors.items()
    }
    safetensors.torch.save_file(older, "model/model.safetensors")
    convert("--scheme", "q8_0")
    types = gguf_files.types("out.gguf")
    assert [types[f"{name}.weight"] for name in ("blk.0.attn_q", "token_types")] == ["q8_0", "f32"]
    expected = tiny_models.outputs(model, tiny_models.text_inputs(model, token_ids()))
    assert relative_error(embed("--pooling", "none"), expected) < 0.03


@pytest.mark.parametrize("labels", [["score"], ["LABEL_0", "LABEL_1"], ["no", "perhaps", "yes"]])
def test_classifier_scores_match(labels):
    model_class = transformers.XLMRobertaForSequenceClassification
    model = save_as(model_class, "xlm-roberta", id2label=dict(enumerate(labels)))
    convert()
    assert gguf_files.entries("out.gguf")["bert.classifier.output_labels"] == labels
    expected = tiny_models.outputs(model, tiny_models.text_inputs(model, token_ids()))
    np.testing.assert_allclose(embed()[0, : len(labels)], expected, atol=5e-3)


def test_real_sentence_transformer_pools_by_itself():
    files = [*hub.MODEL_FILES, "modules.json", "1_Pooling/*"]
    shutil.copytree(hub.download("sentence-transformers/all-MiniLM-L6-v2", files), "model")
    # As BGE's models have it.
    Path("model/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    convert()
    ids = transformers.AutoTokenizer.from_pretrained("model")(TEXT).input_ids
    assert token_ids() == ids
    model = transformers.AutoModel.from_pretrained("model")
    expected = tiny_models.outputs(model, tiny_models.text_inputs(model, ids)).mean(0)
    assert relative_error(embed()[0], expected) < 5e-3


def t5_error():
    """The input is longer than the last bucket of distances."""
    encoder_ids, decoder_ids = tiny_models.IDS * 4, tiny_models.IDS[::-1]
    programs = Path(shutil.which("llama-debug", path=llama_cpp.PATH)).resolve().parent
    library = next(
        path for path in (programs / "libllama.so", programs / "../lib/libllama.so") if path.exists()
    )
    command = [sys.executable, llama_cpp_seq2seq.__file__, library, "out.gguf", encoder_ids, decoder_ids]
    logits = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("model", dtype=torch.float32)
    inputs = {
        "input_ids": [encoder_ids],
        "decoder_input_ids": [[model.config.decoder_start_token_id, *decoder_ids]],
    }
    expected = tiny_models.outputs(model, {key: torch.tensor(ids) for key, ids in inputs.items()})[-1]
    return relative_error(np.array(logits, np.float32), expected)


def add_tensors(make):
    tensors = safetensors.torch.load_file("model/model.safetensors")
    safetensors.torch.save_file(tensors | make(tensors["shared.weight"]), "model/model.safetensors")


OLDER_T5 = {"scale_decoder_outputs": ..., "is_gated_act": ..., "dense_act_fn": ...}
MT5 = {"model_type": "mt5", "architectures": ["MT5ForConditionalGeneration"]}


def test_first_t5_scales_its_output():
    families.save("t5", OLDER_T5 | {"tie_word_embeddings": ...}, feed_forward_proj="relu")
    add_tensors(
        lambda shared: {f"{side}.embed_tokens.weight": shared.clone() for side in ("encoder", "decoder")}
    )
    convert()
    assert t5_error() < 5e-3
    comes_back("t5", "t5")


@pytest.mark.parametrize(
    "changes",
    [OLDER_T5 | {"tie_word_embeddings": False}, {"scale_decoder_outputs": False}, OLDER_T5 | MT5],
    ids=["flan", "flan saved again", "mt5"],
)
def test_later_t5_has_its_own_head(changes):
    families.save("t5", changes, num_layers=3, num_decoder_layers=2, decoder_start_token_id=5)
    add_tensors(lambda shared: {"lm_head.weight": shared.flip(0)})
    convert()
    assert t5_error() < 5e-3
    comes_back("t5", changes.get("model_type", "t5"))


def test_t5_quantized():
    families.save("t5", dtype=torch.bfloat16)
    convert("--scheme", "q8_0")
    assert t5_error() < 0.15


def test_t5_encoder_alone():
    model = save_as(transformers.T5EncoderModel, "t5")
    convert()
    with torch.no_grad():
        expected = model(torch.tensor([token_ids()])).last_hidden_state[0].numpy()
    assert relative_error(embed("--pooling", "none"), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("bert", {"architectures": ["BertForSequenceClassification"]}, "type_vocab_size"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "relu"}, "hidden_act"),
        ("t5", {"num_decoder_layers": 3}, "num_decoder_layers"),
        ("t5", {"relative_attention_max_distance": 64}, "relative_attention_max_distance"),
        ("t5", OLDER_T5 | {"feed_forward_proj": "gated-silu"}, "feed_forward_proj"),
    ],
)
def test_refuses_what_llama_cpp_would_compute_otherwise(name, changes, word):
    families.save(name, changes)
    families.refuses(word)
