import numpy as np
import pytest
from scipy import stats

from tff_fl import models, plan_submodel

SHAPE = 12, 12, 1


@pytest.mark.parametrize(
    ("factory", "plain", "shift"),
    [
        (models.two_nn_centred, models.two_nn, -0.5),
        (models.cnn_centred, models.cnn, -0.5),
        (models.cnn_centred_keras, models.cnn, -0.5),
        (models.cnn_wide_torch, models.cnn_wide, 0),
    ],
)
def test_is_the_plain_model_on_shifted_pixels(factory, plain, shift):
    ours, theirs = factory(SHAPE, 10), plain(SHAPE, 10)
    theirs.set_weights(ours.get_weights())
    x = np.random.default_rng(0).random((3, *SHAPE), np.float32)
    np.testing.assert_allclose(ours(x), theirs(x + shift), atol=1e-5)
    assert plan_submodel(ours, 0.5).widths == plan_submodel(theirs, 0.5).widths


def test_the_tutorials_kernels_are_normal_within_two_deviations():
    weights = models.two_nn_centred(SHAPE, 10).get_weights()
    for kernel in weights[::2]:
        assert stats.kstest(kernel.ravel(), stats.truncnorm(-2, 2, scale=0.1).cdf).pvalue > 1e-9
    assert not any(bias.any() for bias in weights[1::2])


def test_keras_kernels_are_uniform_by_their_inputs_and_outputs():
    for kernel in models.cnn_centred_keras(SHAPE, 10).get_weights()[::2]:
        fans = np.prod(kernel.shape[:-2]) * sum(kernel.shape[-2:])
        scaled = kernel.ravel()[:10_000] * np.sqrt(fans / 6)
        assert stats.kstest(scaled, stats.uniform(-1, 2).cdf).pvalue > 1e-9


def test_pytorchs_kernels_and_biases_are_uniform_by_their_inputs():
    weights = models.cnn_wide_torch(SHAPE, 62).get_weights()
    for inputs, each in zip(np.repeat([9, 9 * 64, 9 * 128, 2048], 2), weights, strict=True):
        scaled = each.ravel()[:10_000] * np.sqrt(inputs)
        assert stats.kstest(scaled, stats.uniform(-1, 2).cdf).pvalue > 1e-9
        assert np.abs(scaled).max() <= 1 + 1e-6
