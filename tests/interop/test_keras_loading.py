"""Keras loads each of its three forms after a trip through an archive."""

import os

import numpy as np
import pytest

from support import catalog, qdist
from support.tensors import relative_error

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")

# Keras's own way of turning torch tensors into arrays.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def new_model(seed, dtype="float32"):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(128, dtype=dtype), keras.layers.BatchNormalization(), keras.layers.Dense(64)]
    return keras.Sequential([keras.Input((96,)), *layers])


def weights_of(model):
    return [weight.value.detach().float().numpy() for weight in model.weights]


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".h5"])
def test_a_quantized_model_loads(suffix):
    model = new_model(0)
    (model.save_weights if suffix == ".weights.h5" else model.save)(f"in{suffix}")
    qdist.convert(f"in{suffix}", "out.qd", "--scheme", "int8")
    qdist.restore("out.qd", f"back{suffix}", ranks=2)
    if suffix == ".weights.h5":
        loaded = new_model(1)
        loaded.load_weights(f"back{suffix}")
    else:
        loaded = keras.saving.load_model(f"back{suffix}")
    errors = [relative_error(*pair) for pair in zip(weights_of(loaded), weights_of(model), strict=True)]
    assert 0 < max(errors) < catalog.QUANTIZERS["int8"]


def test_bfloat16_and_the_optimizer_come_back_exactly():
    model = new_model(0, "bfloat16")
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(7)
    model.save("in.keras")
    qdist.convert("in.keras", "out.keras")
    loaded = keras.saving.load_model("out.keras")
    assert loaded.weights[0].dtype == "bfloat16"
    assert int(loaded.optimizer.iterations.value) == 7
    assert all(map(np.array_equal, weights_of(loaded), weights_of(model)))
