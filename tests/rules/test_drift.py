import math

import numpy as np
import pytest
import tensorflow_federated as tff

from tests.algorithms import problems as p
from tests.rules import slices as s
from tff_fl.rules import FedDyn, FedNova, Proximal, Scaffold

optimizers = tff.learning.optimizers


@pytest.mark.parametrize(
    ("keep", "momentum", "pull", "effective"),
    [
        (s.TIERS, 0.6, 0, lambda t: sum((1 - 0.6**k) / 0.4 for k in range(1, t + 1))),
        pytest.param(s.WHOLE, 0, 0, lambda t: t, marks=pytest.mark.slow),
        pytest.param(s.WHOLE, 0, 2, lambda t: (1 - 0.8**t) / 0.2, marks=pytest.mark.slow),
    ],
    ids=["momentum on tiers", "plain", "proximal"],
)
def test_fed_nova_equals_numpy(local, keep, momentum, pull, effective):
    rules = [FedNova(), Proximal(pull)] if pull else [FedNova()]
    process = s.build(keep, *rules, client_optimizer=p.sgd(s.RATE, momentum))
    state = process.initialize()
    model = s.Model(state, keep)
    for number, ids in enumerate(s.COHORTS, 1):
        state, metrics = process.next(state, s.cohort(ids) + p.bad_clients())
        steps, updates = {id: effective(math.ceil(s.SIZES[id] / p.BATCH)) for id in ids}, {}
        for id in ids:
            at, change = model.train(number, id, momentum, lambda moved, _: pull * moved)
            updates[id] = at, change / steps[id]
        mean_steps = np.average(list(steps.values()), weights=[s.SIZES[id] for id in ids])
        model.x += mean_steps * model.mean(updates, s.SIZES)
        model.assert_equals(state)
        assert metrics["fed_nova"]["steps"] == pytest.approx(mean_steps)


@s.BOTH
def test_fed_dyn_equals_numpy_and_sends_only_the_update(local, keep):
    alpha, population = 0.3, 7
    process = s.build(keep, FedDyn(alpha), population=population)
    state = process.initialize()
    model = s.Model(state, keep)
    g = np.zeros((population, len(model.x)))
    for number, ids in enumerate(s.COHORTS, 1):
        state, metrics = process.next(state, s.cohort(ids) + p.bad_clients())
        updates = {
            id: model.train(number, id, added=lambda moved, at, id=id: alpha * moved - g[id, at])
            for id in ids
        }
        is_held = np.zeros(len(model.x), bool)
        for id, (at, change) in updates.items():
            g[id, at] -= alpha * change
            is_held[at] = True
        model.x += is_held * (model.mean(updates, dict.fromkeys(ids, 1)) - g.mean(0) / alpha)
        model.assert_equals(state)
        p.assert_close(s.flat(state.rules["fed_dyn"]), g.mean(0))
        assert metrics["bytes_up"] == metrics["bytes_down"]
    kept = process.client_states(state, range(population))
    p.assert_close([s.flat(each["fed_dyn"]) for each in kept], list(g))


@pytest.mark.parametrize(
    "optimizer",
    [optimizers.build_adam(0.1), optimizers.schedule_learning_rate(p.sgd(0.1), lambda step: 0.1)],
    ids=["adam", "by step"],
)
@pytest.mark.filterwarnings("ignore:client_optimizer's schedule")
def test_fed_nova_refuses_an_optimizer_without_a_count_of_steps(optimizer):
    with pytest.raises(ValueError, match=r"FedNova needs .* build_sgdm"):
        s.build(s.WHOLE, FedNova(), client_optimizer=optimizer)


@pytest.mark.parametrize("other", [FedNova(), Scaffold()], ids=lambda rule: rule.name)
def test_fed_dyn_refuses_another_correction(other):
    with pytest.raises(ValueError, match="and FedDyn each correct"):
        s.build(s.WHOLE, other, FedDyn(), population=5)
