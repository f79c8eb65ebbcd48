import numpy as np
import pytest
import scipy.special

import tff_fl
from tests.algorithms import problems as p


@pytest.mark.parametrize("runtime", ["local", "stock"])
def test_pooled_cumulative_and_per_client_metrics_equal_numpy(request, runtime):
    request.getfixturevalue(runtime)

    def keras_model():
        return p.chain(p.layers.Dense(8), p.layers.Dropout(0.5))

    model = keras_model()
    evaluation = tff_fl.build_evaluation(lambda: p.classifier(keras_model()))
    weights = evaluation.get_model_weights(evaluation.initialize())._replace(
        trainable=model.get_weights()
    )

    def expected(sizes):
        x, y = map(np.concatenate, zip(*(p.examples(*c) for c in sizes.items()), strict=True))
        logs = scipy.special.log_softmax(model(x).numpy(), axis=1)
        return pytest.approx((-logs[range(len(y)), y].mean(), (logs.argmax(1) == y).mean()), 1e-5)

    def actual(metrics):
        return metrics["loss"], metrics["accuracy"]

    state = evaluation.set_model_weights(evaluation.initialize(), weights)
    state, _ = evaluation.next(state, p.cohort({1: 30}))
    state, metrics = evaluation.next(state, p.cohort({9: 11, 2: 5, 4: 0}))
    assert actual(metrics["pooled"]) == expected({9: 11, 2: 5})
    assert actual(metrics["cumulative"]) == expected({1: 30, 9: 11, 2: 5})
    assert list(metrics["per_client"]["id"]) == [2, 4, 9]
    small, empty, large = zip(*actual(metrics["per_client"]), strict=True)
    assert (small, large) == (expected({2: 5}), expected({9: 11}))
    assert np.isnan(empty).all()

    _, metrics = evaluation.next(evaluation.set_model_weights(state, weights), p.cohort({2: 5}))
    assert actual(metrics["cumulative"]) == expected({2: 5})


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["local", "stock"])
def test_a_normalization_layer_uses_the_statistics_that_were_sent(request, runtime):
    request.getfixturevalue(runtime)

    def model_fn():
        return p.classifier(p.chain(p.layers.Normalization(), p.layers.Dense(4)))

    x, y = p.examples(0, 4)
    model = p.chain(p.layers.Normalization(), p.layers.Dense(4))
    model.layers[0].adapt(x / 10 + 3)
    loss = p.tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x))
    weights = p.tff.learning.models.ModelWeights.from_model(model)
    weights = p.tf.nest.map_structure(lambda variable: variable.numpy(), weights)
    for name, process in (
        ("pooled", tff_fl.build_evaluation(model_fn)),
        ("train", tff_fl.build_fed_avg(model_fn, client_optimizer=p.sgd(0.1))),
    ):
        state = process.set_model_weights(process.initialize(), weights)
        _, metrics = process.next(state, [p.client(0, x, y)])
        assert metrics[name]["loss"] == pytest.approx(float(loss), rel=1e-4)
