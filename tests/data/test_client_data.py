"""`open_client_data`, which keeps a ClientData's examples on disk and as they are."""

import pickle
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.data import open_client_data

pytestmark = pytest.mark.slow


def examples(seed, size):
    random = np.random.default_rng(seed)
    return random.integers(256, size=(size, 3, 2), dtype=np.uint8), random.choice([3, 7], size)


def source(change=lambda dataset: dataset, sizes=(10, 0, 25), first=0):
    held = {f"c{at}": examples(first + at, size) for at, size in enumerate(sizes)}
    return tff.simulation.datasets.TestClientData(held).preprocess(change)


def as_set(x, y):
    return {(row.tobytes(), int(label)) for row, label in zip(x, y, strict=True)}


def test_examples_stay_as_they_are_whatever_their_order_and_batches():
    data = open_client_data(source())
    assert [data.train.name(id) for id in data.train.ids] == ["c0", "c2"]
    train, test = as_set(*data.train.arrays(1)), as_set(*data.test.arrays(1))
    assert (len(train), len(test)) == (20, 5) and train | test == as_set(*examples(2, 25))
    assert [spec.dtype for spec in data.train.element_spec] == [tf.uint8, tf.int64]
    assert data.num_classes == 8
    assert as_set(*pickle.loads(pickle.dumps(data.train)).arrays(1)) == train  # As Ray sends it.

    shuffled = open_client_data(source(lambda dataset: dataset.shuffle(25).batch(4)))
    assert shuffled.fingerprint() == data.fingerprint()
    np.testing.assert_array_equal(shuffled.train.arrays(1)[0], data.train.arrays(1)[0])
    relabelled = source(lambda dataset: dataset.map(lambda x, y: (x, 10 - y)))
    others = open_client_data(relabelled), open_client_data(source(), seed=1)
    assert data.fingerprint() not in [other.fingerprint() for other in others]


def test_several_inputs_weights_a_pooled_test_set_and_validation():
    def parts(dataset):
        return dataset.map(
            lambda x, y: {"x": {"a": x, "b": x[0, 0]}, "y": y / 2, "sample_weight": y * 2}
        )

    test = source(parts, first=5).create_tf_dataset_from_all_clients()
    data = open_client_data(source(parts), test, validation_fraction=0.5)
    (id,) = data.test.ids
    x, y, weights = data.test.arrays(id)
    assert data.test.name(id) == "all" and data.num_classes is None
    assert as_set(x["a"], 2 * y) == as_set(*examples(5, 10)) | as_set(*examples(7, 25))
    assert (x["b"] == x["a"][:, 0, 0]).all() and (weights == 4 * y).all()
    assert {data.train.num_examples, data.validation.num_examples} == {10, 25}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.repeat(3).batch(4), "client_epochs_per_round=3"),
        (lambda d: d.repeat(), "never ends"),
        (lambda d: d.shuffle(25).take(12), "other examples at a second pass"),
        (lambda d: d.map(lambda x, y: (tf.random.normal([2]), y)), "other examples"),
        (lambda d: d.map(lambda x, y: (tf.as_string(y), y)), "dense numbers"),
        (lambda d: d.map(lambda x, y: (x[: y // 3], y)), "one shape"),
        (lambda d: d.map(lambda x, y: (tf.cast(x, tf.float32) / 0, y)), "client 'c0'.*infinite"),
        (lambda d: d.map(lambda x, y: x), "pairs or mappings"),
        (lambda d: d.take(0), "no examples"),
        (lambda d: d.take(1), "no example to test on"),
    ],
)
def test_preprocessing_that_a_run_would_misread_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        open_client_data(source(change))


def test_test_data_that_repeats_the_training_data_is_refused():
    with pytest.raises(ValueError, match="the test set"):
        open_client_data(source(), source())


def test_memory_holds_a_small_part_of_the_examples():
    def images(name):
        seeds = tf.data.Dataset.range(25).map(lambda n: [n, tf.strings.to_number(name, tf.int64)])
        return seeds.map(lambda *seed: (tf.random.stateless_normal([64, 64, 8], seed), seed[0] % 2))

    large = tff.simulation.datasets.ClientData.from_clients_and_tf_fn(
        list(map(str, range(40))), images
    )
    tracemalloc.start()
    try:
        data = open_client_data(large)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    size = 1000 * 64 * 64 * 8 * 4
    assert data.train.num_examples == 800 and kept < size / 20 and peak < size / 3
