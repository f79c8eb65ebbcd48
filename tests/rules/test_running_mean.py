"""The running mean of the server's weights, against the weights of a run without it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import widths
from tests.algorithms.test_nested import tier_models
from tff_fl.rules import RunningMean

pytestmark = pytest.mark.usefixtures("local")


@pytest.mark.slow
def test_each_tiers_model_is_the_weighted_mean_of_its_models_after_each_round():
    plain, smooth = (
        widths.build(tier_layers=["logits"], rules=r) for r in ([], [RunningMean(0.6)])
    )
    last, state = plain.initialize(), smooth.initialize()
    widths.assert_close(smooth.get_model_weights(state)[0], plain.get_model_weights(last)[0])
    history = []
    for ids in [0, 1], [2], [1, 3, 5]:
        last, state = (
            p.next(s, widths.cohort(ids)).state for p, s in ((plain, last), (smooth, state))
        )
        history.append([variant.weights.trainable for variant in tier_models(plain, last)])
        shares = 0.6 ** np.arange(len(history))[::-1]
        mean = tf.nest.map_structure(lambda *past, p=shares: np.average(past, 0, p), *history)
        for variant, expected in zip(tier_models(smooth, state), mean, strict=True):
            widths.assert_close(variant.weights.trainable, expected)
        widths.assert_close(smooth.get_model_weights(state).trainable, mean[-1])
    widths.assert_close(state.global_model_weights.trainable, last.global_model_weights.trainable)


@pytest.mark.slow
def test_a_run_resumes_the_mean_and_saves_it_with_fresh_statistics(tmp_path):
    data, layers = tff_fl.data.from_arrays(*widths.arrays(3), num_clients=2), tf.keras.layers

    def model_fn():
        stack = [layers.Input([5]), layers.Dense(4), layers.BatchNormalization(), layers.Dense(3)]
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff_fl.from_keras_model(tf.keras.Sequential(stack), loss, data.train.element_spec)

    sgd = tff.learning.optimizers.build_sgdm(0.3)
    process = tff_fl.build_fed_avg(model_fn, client_optimizer=sgd, rules=[RunningMean(0.5)])
    whole, _, resumed = (
        tff_fl.training.run(process, data, output_dir=tmp_path / name, total_rounds=rounds)
        for name, rounds in (("whole", 4), ("parts", 2), ("parts", 4))
    )
    assert resumed.metrics[-1]["test_loss"] == whole.metrics[-1]["test_loss"]
    kernel, bias, _, _, mean, variance, *_ = whole.model.get_weights()
    np.testing.assert_array_equal(kernel, process.get_model_weights(whole.state).trainable[0])
    assert not np.allclose(kernel, whole.state.global_model_weights.trainable[0])
    hidden = np.concatenate([data.train.arrays(id)[0] for id in data.train.ids]) @ kernel + bias
    np.testing.assert_allclose([mean, variance], [hidden.mean(0), hidden.var(0)], atol=1e-5)
