"""The secure intrinsics on our runtime, and the aggregators that are made of them."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p


def of_clients(function, member=np.int32):
    return tff.federated_computation(function, tff.FederatedType(member, tff.CLIENTS))


@pytest.mark.parametrize(
    "add",
    [lambda x: tff.federated_secure_sum(x, 7), lambda x: tff.federated_secure_sum_bitwidth(x, 3)],
)
def test_a_secure_sum_bounds_each_value_and_not_the_total(local, add):
    total = of_clients(add)
    assert total([7] * 40) == 280 and total([]) == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)position 38.*larger than max"):
        total([7] * 38 + [8, 7])


def test_each_part_of_a_structure_has_its_own_bound(local):
    member = {"a": np.int32, "b": tff.TensorType(np.int64, [2])}
    total = of_clients(lambda x: tff.federated_secure_sum(x, {"a": 1, "b": 9}), member)
    found = total([{"a": 1, "b": np.int64([9, 2])}] * 2)
    assert found["a"] == 2 and list(found["b"]) == [18, 4]
    with pytest.raises(tf.errors.InvalidArgumentError, match="larger than max"):
        total([{"a": 2, "b": np.int64([0, 0])}])


def test_too_many_bits_are_refused(local):
    with pytest.raises(tf.errors.InvalidArgumentError, match="maximum bitwidth 62"):
        of_clients(lambda x: tff.federated_secure_sum_bitwidth(x, 63), np.int64)([1])


def test_a_modular_sum_wraps(local):
    total = of_clients(lambda x: tff.backends.mapreduce.federated_secure_modular_sum(x, 5))
    assert total([4, 4, 3]) == 1


def test_a_secure_select_selects(local):
    pick = tff.tensorflow.computation(
        lambda rows, key: rows[key], tff.TensorType(np.int32, [3]), np.int32
    )
    table = np.int32([10, 20, 30])

    def select(keys):
        bound, rows = (tff.federated_value(value, tff.SERVER) for value in (2, table))
        return tff.federated_secure_select(keys, bound, rows, pick)

    selected = of_clients(select, tff.TensorType(np.int32, [2]))([np.int32([2, 0])])
    assert list(map(int, selected[0])) == [30, 10]


@pytest.mark.slow
def test_secure_aggregators_give_the_mean_on_overlapping_slices(local):
    build = functools.partial(
        tff_fl.build_submodel_fed_avg, p.mlp_fn, keep=[0.5, 0.75], client_optimizer=p.sgd(0.1)
    )
    clients = p.cohort({0: 9, 1: 20, 2: 5}) + p.bad_clients()
    expected = p.weights_of(p.train(build(), clients, 2)[0])
    for aggregator in tff_fl.aggregators.SecureSum(), tff.learning.secure_aggregator():
        state, _ = p.train(build(aggregator=aggregator), clients, 2)
        p.assert_close(p.weights_of(state), expected, 1e-5)


@pytest.mark.slow
def test_secure_sum_clips_the_weighted_update_and_says_so(local, caplog):
    aggregator = tff_fl.aggregators.SecureSum(bound=0.25)
    process = tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=p.sgd(0.1), aggregator=aggregator)
    start = p.weights_of(process.initialize())
    state, metrics = p.train(process, p.cohort({0: 20}))
    delta = p.numpy_delta(start, *p.examples(0, 20), 0.1)
    expected = [w + np.clip(20 * d, -0.25, 0.25) / 20 for w, d in zip(start, delta, strict=True)]
    p.assert_close(p.weights_of(state), expected)
    assert metrics["aggregator"]["mean_value"]["secure_upper_clipped_count"] == 1
    assert "never used" not in caplog.text
