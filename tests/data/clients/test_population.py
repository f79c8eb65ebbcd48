import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import data

SIZES = {"a": 23, "b": 1, "c": 10, "d": 23}


def numbered(sizes=SIZES, width=3, **options):
    """Example i has the target i and the inputs 2i. One last row is client a's test set."""
    clients = [name for name, size in sizes.items() for _ in range(size)] + ["a"]
    y = np.arange(len(clients))
    x = np.broadcast_to(2.0 * y[:, None, None], (len(y), 1, width))
    return data.from_arrays(x, y, clients, is_test=y == y[-1], task="regression", **options)


def batches(dataset):
    pairs = list(dataset.as_numpy_iterator())
    for x, y in pairs:
        np.testing.assert_array_equal(x[:, :, 0], 2 * y)
    return [y[:, 0].astype(int).tolist() for _, y in pairs]


def joined(lists):
    return [item for part in lists for item in part]


def test_describes_its_clients():
    train = numbered().train
    assert (len(train), train.num_examples, train.ids.dtype) == (4, 57, np.int32)
    assert {train.name(id): train.size(id) for id in train.ids} == SIZES
    assert train.arrays(2)[1].ravel().tolist() == list(range(24, 34))
    assert train.element_spec == (tf.TensorSpec([None, 1, 3]), tf.TensorSpec([None, 1]))
    assert train.dataset(2, 5).element_spec == train.element_spec


def test_each_epoch_has_its_own_order_and_short_batch():
    got = batches(numbered().train.dataset(0, 7, epochs=2))
    assert [len(batch) for batch in got] == [7, 7, 7, 2] * 2
    first, second = joined(got[:4]), joined(got[4:])
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


@pytest.mark.parametrize("steps", [1, 3, 4, 5, 8, 11])
def test_steps_are_the_first_batches_of_endless_epochs(steps):
    train = numbered().train
    expected = batches(train.dataset(0, 7, epochs=3))[:steps]
    assert batches(train.dataset(0, 7, steps=steps)) == expected


def test_many_epochs_of_a_large_client_are_the_same_batches_without_the_copies():
    small, large = (numbered(width=width).train for width in (3, 200_000))
    dataset = large.dataset(0, 7, seed=2, steps=13)
    assert batches(dataset) == batches(small.dataset(0, 7, seed=2, steps=13))
    assert dataset.element_spec == large.element_spec
    assert len(dataset._as_serialized_graph().numpy()) < 1.01 * large.arrays(0)[0].nbytes


@pytest.mark.parametrize("length", [{"epochs": 10**12}, {"steps": 10**12}])
def test_an_absurd_round_is_refused_at_once(length):
    with pytest.raises(ValueError, match=r"'a' would train on .*fewer epochs or steps"):
        numbered().train.dataset(0, 7, **length)


def test_a_client_smaller_than_a_batch_takes_every_step():
    assert batches(numbered().train.dataset(1, 7, steps=3)) == [[23]] * 3


def test_shuffles_follow_seed_round_and_id():
    def order(id, **when):
        rows = np.array(joined(batches(numbered().train.dataset(id, 5, **when))))
        return tuple(rows - rows.min())

    assert order(0, seed=1, round=2) == order(np.int64(0), seed=1, round=2)
    others = [order(3, seed=1, round=2), order(0, seed=2, round=1), order(0, seed=1, round=3)]
    assert len({order(0, seed=1, round=2), *others}) == 4


def test_an_empty_client_has_no_batches():
    test = numbered().test
    assert test.size(1) == 0
    assert batches(test.dataset(1, 4)) == batches(test.dataset(1, 4, steps=3)) == []
    assert [id for id, _ in test.evaluation_datasets(4, by_client=True)] == [0]


def test_sampling_is_uniform_without_replacement(refused):
    train = numbered(dict.fromkeys("abcdefghij", 2), validation_fraction=0.2).train
    cohorts = [train.sample(3, seed=0, round=round).tolist() for round in range(1, 2001)]
    assert all(len(set(cohort)) == 3 for cohort in cohorts)
    counts = collections.Counter(joined(cohorts))
    assert set(counts) == set(train.ids)
    deviation = np.sqrt(2000 * 3 / 8 * 5 / 8)
    assert all(abs(count - 750) < 4 * deviation for count in counts.values())
    assert train.sample(3, seed=0, round=1).tolist() == cohorts[0]
    assert [train.sample(3, seed=1, round=r).tolist() for r in range(1, 6)] != cohorts[:5]
    with refused("9 clients", "at most 8"):
        train.sample(9, seed=0, round=1)


@pytest.mark.parametrize("by_client", [True, False])
def test_evaluation_covers_every_example_once(by_client):
    train = numbered({"a": 4100, "b": 1, "c": 30}).train
    parts = [joined(batches(d)) for _, d in train.evaluation_datasets(333, by_client=by_client)]
    assert joined(parts) == list(range(4131))
    assert [len(part) for part in parts] == ([4100, 1, 30] if by_client else [1377] * 3)


def test_chunks_of_large_examples_fit_the_stock_runtime():
    x = np.zeros((120, 512, 512), np.uint8)  # 1 MiB each as float32.
    train = data.from_arrays(x, np.arange(120) % 2, is_test=np.arange(120) == 0).train
    sizes = [len(y) for _, d in train.evaluation_datasets(200, by_client=False) for _, y in d]
    assert sum(sizes) == 119
    assert max(sizes) <= 50


@pytest.mark.parametrize("runtime", ["local", pytest.param("stock", marks=pytest.mark.slow)])
def test_datasets_reach_tff_computations(runtime, request):
    request.getfixturevalue(runtime)
    federated = numbered()
    element = tff.types.tensorflow_to_type(federated.train.element_spec)

    @tff.tensorflow.computation(tff.SequenceType(element))
    def totals(dataset):
        return dataset.reduce(
            tf.zeros([2]),
            lambda total, batch: total + tf.stack([1.0, tf.reduce_sum(batch[0] ** 2)]),
        )

    @tff.federated_computation(tff.FederatedType(tff.SequenceType(element), tff.CLIENTS))
    def each(datasets):
        return tff.federated_map(totals, datasets)

    got = each([federated.train.dataset(0, 7, epochs=2), federated.test.dataset(1, 7)])
    np.testing.assert_array_equal(got, [[8, 2 * 3 * sum(4 * i * i for i in range(23))], [0, 0]])


def test_bad_requests_are_named(refused):
    train = numbered().train
    with refused("no client 9"):
        train.dataset(9, 4)
    with refused("no client -1"):
        train.name(-1)
    for option in ({"batch_size": 0}, {"epochs": 0}, {"steps": 1.5}, {"seed": -1}):
        with refused(*option):
            train.dataset(0, **{"batch_size": 4, **option})
