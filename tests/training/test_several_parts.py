"""A run on several inputs, several outputs and sample weights, against Keras's own evaluation."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
keras, RANDOM = tf.keras, np.random.default_rng(0)
ROWS, WORDS = RANDOM.normal(3, 2, size=(60, 3)), RANDOM.integers(7, size=(60, 2))
LABELS = {"size": ROWS[:, :1] - 3, "kind": WORDS[:, 0] % 3}
WEIGHTS, CLIENTS, IS_TEST = RANDOM.random(60), np.arange(60) % 4, np.arange(60) >= 40


def losses():
    return {"kind": keras.losses.SparseCategoricalCrossentropy(), "size": keras.losses.Huber()}


def build(has_words):
    inputs = [keras.Input([3], name="rows"), keras.Input([2], name="words", dtype="int32")]
    features = inputs[0]
    if has_words:
        words = keras.layers.Flatten()(keras.layers.Embedding(7, 4)(inputs[1]))
        features = keras.layers.Concatenate()([words, features])
    hidden = keras.layers.Dense(8, "tanh")(features)
    kind = keras.layers.Dense(3, "softmax", name="kind")(hidden)
    outputs = [kind, keras.layers.Dense(1, name="size")(hidden)]
    return keras.Model(inputs if has_words else inputs[0], outputs)


@pytest.mark.parametrize("has_words", [True, False])
def test_the_figures_are_those_of_keras_on_the_saved_model(has_words, tmp_path):
    x = {"words": WORDS, "rows": ROWS} if has_words else ROWS
    task = {"size": "regression", "kind": "classification"}
    data = tff_fl.data.from_arrays(
        x, LABELS, CLIENTS, is_test=IS_TEST, sample_weight=WEIGHTS, task=task
    )

    def model_fn():
        return tff_fl.from_keras_model(build(has_words), losses(), data.train.element_spec)

    def run(folder, rounds):
        options = {"total_rounds": rounds, "clients_per_round": 3, "count_operations": True}
        return tff_fl.training.run(process, data, output_dir=tmp_path / folder, **options)

    sgd = tff.learning.optimizers.build_sgdm(0.1)
    process = tff_fl.build_submodel_fed_avg(model_fn, keep=0.5, client_optimizer=sgd)
    run("run", 1)
    result = run("run", 3)
    saved = keras.models.load_model(tmp_path / "run" / "model.keras")
    saved.compile(loss=losses())

    def loss_on(rows):
        inputs, labels = tf.nest.map_structure(lambda a: a[rows], (x, [*map(LABELS.get, losses())]))
        weights = [WEIGHTS[rows]] * 2
        return saved.evaluate(inputs, labels, sample_weight=weights, verbose=0)[0]

    assert result.metrics[-1]["test_loss"] == pytest.approx(loss_on(IS_TEST), rel=1e-4)
    by_client = pd.read_csv(tmp_path / "run" / "client_metrics.csv")["loss"]
    expected = [loss_on(IS_TEST & (id == CLIENTS)) for id in range(4)]
    np.testing.assert_allclose(by_client, expected, rtol=1e-4)
