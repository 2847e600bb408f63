"""A cast changes the type that config.json tells loaders to convert the weights to."""

import json
from pathlib import Path

import pytest

from support import hf_folders, qdist
from support.tensors import gaussian

TENSORS = {"a.norm.weight": gaussian(128), "a.proj.weight": gaussian(128, 128), "b.weight": gaussian(64, 128)}
CONFIG = '{ "dtype" :"bfloat16",\n\t"limit": Infinity, "torch_dtype": "bfloat16" }'


def write(config=CONFIG):
    hf_folders.write("in", TENSORS, side_files={"config.json": config.encode()})


def config_of(folder):
    return Path(folder, "config.json").read_text()


@pytest.mark.parametrize(("scheme", "name"), [("f16", "float16"), ("f32", "float32"), ("bf16", "bfloat16")])
@pytest.mark.parametrize("form", ["hf", "hf-bin"])
def test_only_the_type_changes(form, scheme, name):
    write()
    qdist.convert("in", "out", "--to", form, "--scheme", scheme)
    assert config_of("out") == CONFIG.replace("bfloat16", name)


def test_an_archive_keeps_the_type_that_it_restores():
    write()
    qdist.convert("in", "in.qd", "--scheme", "f16")
    qdist.restore("in.qd", "back")
    assert config_of("back") == CONFIG
    qdist.restore("in.qd", "wide", "--dtype", "f32")
    assert config_of("wide") == CONFIG.replace("bfloat16", "float32")
    qdist.convert("in.qd", "stored", "--to", "hf")
    assert hf_folders.read("stored")["b.weight"].dtype == "F16"
    assert config_of("stored") == CONFIG.replace("bfloat16", "float16")


def test_the_type_is_that_of_most_values():
    write()
    qdist.convert("in", "few", "--to", "hf", "--rule", "b.*=f32")
    assert config_of("few") == CONFIG
    qdist.convert("in", "most", "--to", "hf", "--rule", "a.*=f32")
    assert config_of("most") == CONFIG.replace("bfloat16", "float32")


def test_every_network_of_a_composite_model_follows():
    def config(name):
        inner = {"dtype": name, "text_config": {"torch_dtype": name}, "vision_config": {}}
        return {"model_type": "x", "thinker_config": inner, "encoder": {"model_type": "y", "dtype": name}}

    others = {"ssm": {"dtype": "int8"}, "audio_config": None}
    write(json.dumps(config("bfloat16") | others))
    qdist.convert("in", "out", "--to", "hf", "--scheme", "f16")
    assert json.loads(config_of("out")) == config("float16") | others | {"torch_dtype": "float16"}
