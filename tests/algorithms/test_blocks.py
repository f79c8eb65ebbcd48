import numpy as np
import pytest

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import sgd

SIZES = {3: 5, 7: 11, 20: 2, 9: 6}
KEEP = {"first": 3, "second": 3}


def build(**arguments):
    return tff_fl.build_submodel_fed_avg(
        p.mlp_fn, **{"keep": KEEP, "selection": "blocks", "client_optimizer": sgd(0.1)} | arguments
    )


def places(block):
    units = np.arange(3) + 3 * block
    return [np.s_[:, units], units, np.ix_(units, units), units, units, np.s_[:]]


def numpy_logits(weights, x, scales=(1.0, 1.0)):
    w1, b1, w2, b2, w3, b3 = weights
    return np.maximum(np.maximum(x @ w1 + b1, 0) * scales[0] @ w2 + b2, 0) * scales[1] @ w3 + b3


@pytest.mark.parametrize("runtime", ["local", "stock"])
def test_the_model_is_the_mean_of_two_models_trained_by_numpy_fed_avg(request, runtime):
    request.getfixturevalue(runtime)
    process, scales = build(), np.sqrt([8 / 3, 6 / 3])
    state = process.initialize()
    blocks = [[w[at] for w, at in zip(p.weights_of(state), places(b), strict=True)] for b in (0, 1)]
    for round_number in 1, 2:
        state, _ = process.next(state, p.cohort(SIZES))
        starts, output_bias = list(blocks), blocks[0][-1]
        for id, size in SIZES.items():
            block = (id + round_number - 1) % 2
            share = size / sum(n for other, n in SIZES.items() if other % 2 == id % 2)
            delta = p.numpy_delta(starts[block], *p.examples(id, size), 0.1, scales)
            blocks[block] = [w + share * d for w, d in zip(blocks[block], delta, strict=True)]
            output_bias = output_bias + size / sum(SIZES.values()) * delta[-1]
        blocks = [[*weights[:-1], output_bias] for weights in blocks]
    x = p.examples(0, 9)[0]
    expected = np.mean([numpy_logits(weights, x, scales) for weights in blocks], 0)
    p.assert_close(numpy_logits(process.get_model_weights(state).trainable, x), expected)


def test_training_goes_on_alike_from_the_models_own_weights(local):
    process = build()
    state, _ = p.train(process, p.cohort(SIZES))
    again = process.set_model_weights(state, process.get_model_weights(state))
    left, right = (p.train(process, p.cohort(SIZES), state=s)[0] for s in (state, again))
    p.assert_close(process.get_model_weights(left), process.get_model_weights(right))
