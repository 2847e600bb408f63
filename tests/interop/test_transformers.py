"""Real models convert on 64 ranks and restore into folders that transformers loads."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from support import hf_folders, qdist
from support.folders import file_names
from support.hub import download

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TEXT = (
    "The ferry left the harbour a little after six, when the streets were still wet from the night's rain. "
    "Most of the passengers went inside to buy coffee, but an old man stayed on deck and watched the town "
    "grow smaller. He had made the same crossing every week for forty years, first to work in the shipyard "
    "and later to visit his daughter, who taught mathematics at the school on the island. In that time the "
    "boats had become larger and the tickets more expensive, and the bridge that every government promised "
    "had never been built. He did not mind. The journey took an hour, and it was the only hour of the week "
    "in which nobody expected him to do anything. When the lighthouse came into view, he folded his "
    "newspaper, put on his hat and went down the stairs to wait by the door with the others."
)

# The threads of torch spin, which is very slow when other tests share the cores.
torch.set_num_threads(1)


def restore_through(scheme, source):
    qdist.convert(source, "model.qd", "--scheme", scheme, ranks=64)
    qdist.restore("model.qd", "restored", ranks=2)
    return "restored"


def load(kind, folder):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    return model.eval()


@torch.no_grad()
def perplexity(folder):
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return math.exp(load(AutoModelForCausalLM, folder)(tokens, labels=tokens).loss)


@torch.no_grad()
def hidden_states(folder):
    inputs = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    return load(AutoModel, folder)(**inputs).last_hidden_state


@pytest.mark.parametrize("name", [GPT2, BERT])
def test_none_gives_back_every_tensor_and_side_file(name):
    source = download(name)
    restored = restore_through("none", source)
    assert hf_folders.read(restored) == hf_folders.read(source)
    for side_file in file_names(restored) - {hf_folders.SINGLE_SHARD}:
        assert Path(restored, side_file).read_bytes() == Path(source, side_file).read_bytes()
    torch.testing.assert_close(hidden_states(restored), hidden_states(source), rtol=1e-3, atol=1e-3)


def test_int8_keeps_gpt2s_perplexity_within_one_percent():
    source = download(GPT2)
    before, after = perplexity(source), perplexity(restore_through("int8", source))
    assert after != before
    assert after == pytest.approx(before, rel=0.01)


def test_int8_keeps_berts_hidden_states_when_restored_into_new_shards():
    source = download(BERT)
    qdist.convert(source, "model.qd", "--scheme", "int8", ranks=2)
    qdist.restore("model.qd", "restored", "--shard-size", "200MB", ranks=2)
    assert Path("restored", hf_folders.INDEX).exists()
    assert torch.cosine_similarity(hidden_states("restored"), hidden_states(source), dim=-1).mean() > 0.995


def test_a_synthetic_checkpoint_loads_as_llama():
    qdist.synth("model", "--params", "2M")
    model = load(AutoModelForCausalLM, "model")
    assert type(model).__name__ == "LlamaForCausalLM"
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
