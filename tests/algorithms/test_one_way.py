"""One-way tiers, against NumPy and against the identity that defines them."""

import numpy as np
import pytest
import tensorflow as tf

from tests.algorithms import widths
from tests.algorithms.widths import RATE, WIDTHS, assert_close, build, cohort, cut, padded
from tests.slicing.proof import L, graph, randomize, sample_inputs
from tff_fl.rules import Nested
from tff_fl.slicing import plan_submodel
from tff_fl.slicing.one_way import barred_entries
from tff_fl.slicing.plan import layout_of

pytestmark = pytest.mark.usefixtures("local")
IDS = [0, 1, 2, 4, 5]
RING = np.array([0, 0, 1, 1, 2, 2, 2, 2])  # The first tier that holds each unit.
ALLOWED = [1, 1, RING[:, np.newaxis] <= RING, 1, 1, 1]


def test_a_nested_round_trains_only_the_weights_that_lead_outwards():
    process = build(selection="one_way", rules=[Nested()])
    state = process.initialize()
    first = list(map(np.multiply, state.global_model_weights.trainable, ALLOWED))
    assert_close(process.get_model_weights(state).trainable, first)

    def update(id):
        own, sizes = first, WIDTHS[: id % 3 + 1]
        for x, y in widths.batches(id):
            steps = [
                padded(widths.gradients(cut(own, range(n)), x, y), range(n), own) for n in sizes
            ]
            own = [w - RATE * ok * sum(g) for w, ok, *g in zip(own, ALLOWED, *steps, strict=True)]
        held = padded([1] * 6, range(sizes[-1]), first)
        return len(widths.arrays(id)[1]), list(map(np.subtract, own, first)), held

    state, metrics = process.next(state, cohort(IDS))
    expected = widths.holders_mean(first, list(map(update, IDS)))
    assert_close(process.get_model_weights(state).trainable, expected)

    static = build()
    _, unbarred = static.next(static.initialize(), cohort(IDS))
    barred = 2 * (2 * 2) + 2 * (2 * 2 + 4 * 4)  # Two clients of width 4, and two of width 8.
    for name in "bytes_down", "bytes_up":
        assert unbarred[name] - metrics[name] == 8 * barred


BODIES = {
    "convolutions": lambda x: L.Flatten()(L.Conv1D(8, 2)(L.Conv1DTranspose(8, 2)(x))),
    "separable": lambda x: L.Flatten()(L.SeparableConv1D(8, 2, depth_multiplier=2)(x)),
    "residual": lambda x: L.Flatten()(x + L.BatchNormalization()(L.Dense(8, "relu")(x))),
    "joined": lambda x: L.Flatten()(L.Concatenate()([x, L.Dense(4)(x)])),
    "recurrent": lambda x: L.GRU(8)(L.Bidirectional(L.LSTM(4, return_sequences=True))(x)),
    "attention": lambda x: L.Flatten()(L.MultiHeadAttention(4, 2)(x, x)),
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[] if x == "joined" else pytest.mark.slow) for x in BODIES]
)
def test_a_unit_computes_the_same_in_every_model_that_holds_it(case):
    def body(x):
        return L.Dense(2)(L.Dense(8, "tanh", name="last")(BODIES[case](L.Dense(8, "tanh")(x))))

    def last_units(model):
        return tf.keras.Model(model.input, model.get_layer("last").output)(x).numpy()

    model = graph(body, (5, 3))
    weights, x = randomize(model), sample_inputs(model)
    plans = [plan_submodel(model, keep) for keep in (0.25, 0.5)]
    found = barred_entries(layout_of(plans[0]), [plan.kept for plan in plans], {})
    pairs = zip(weights, found, strict=True)
    model.set_weights([w * barred.allowed().numpy() if barred else w for w, barred in pairs])
    for plan in plans:
        narrow = plan.submodel()
        first = {group: np.arange(count) for group, count in plan.kept.items()}
        narrow.set_weights(plan.gather(model.get_weights(), first))
        units = last_units(narrow)
        np.testing.assert_allclose(units, last_units(model)[:, : units.shape[1]], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.5}, "needs tiers of 2 to 63 sizes"),
        ({"keep": [0.5, 0.5]}, "needs tiers of 2 to 63 sizes"),
        ({"tier_layers": ["logits"]}, "Leave out tier_layers"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(selection="one_way", **options)
