"""The pretrained example, with a narrow network's drawn weights in place of the download."""

import importlib

import numpy as np
import pytest

from tests.experiments.binaries import ROOT


def state_dict():
    random, weights = np.random.default_rng(0), {}

    def add(convolution, norm, before, after, window):
        kernel = random.normal(size=(after, before, window, window))
        weights[f"{convolution}.weight"] = kernel / np.sqrt(kernel[0].size)
        weights.update(
            {f"{norm}.{n}": random.normal(0, 0.2, after) for n in ("bias", "running_mean")}
        )
        weights.update(
            {f"{norm}.{n}": random.uniform(0.5, 1, after) for n in ("weight", "running_var")}
        )

    add("conv1", "bn1", 3, before := 4, 7)
    for stage in 1, 2, 3, 4:
        for block in f"layer{stage}.0", f"layer{stage}.1":
            add(f"{block}.conv1", f"{block}.bn1", before, after := 4 * stage, 3)
            add(f"{block}.conv2", f"{block}.bn2", after, after, 3)
            if before != after:
                add(f"{block}.downsample.0", f"{block}.downsample.1", before, after, 1)
            before = after
    return weights


@pytest.mark.slow
def test_keras_agrees_with_numpy_and_a_difference_is_caught(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/resnet18")
    fetch = importlib.import_module("fetch")
    model = fetch.converted(state_dict())
    assert (model.input_shape, model.output_shape) == ((None, 32, 32, 3), (None, 10))
    monkeypatch.setattr(fetch.in_keras, "MEAN", fetch.in_keras.MEAN[::-1])
    with pytest.raises(AssertionError):
        fetch.converted(state_dict())
