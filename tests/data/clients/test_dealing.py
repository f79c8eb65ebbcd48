import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from tff_fl import data

LABELS = np.arange(2500) % 10


def dealt(clients=None, **options):
    """Each example's one input is its row number."""
    x = np.arange(len(LABELS))[:, None]
    return data.from_arrays(x, LABELS, clients, scale_features=False, **options)


def rows(population):
    return {id: population.arrays(id)[0][:, 0].astype(int).tolist() for id in population.ids}


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "shards"])
def test_every_example_has_one_place(partition):
    federated = dealt(partition=partition, num_clients=7, validation_fraction=0.3)
    parts = [rows(p) for p in (federated.train, federated.validation, federated.test)]
    assert sorted(row for part in parts for own in part.values() for row in own) == [*range(2500)]
    assert [len(part) for part in parts] == [5, 2, 1]
    assert sorted([*parts[0], *parts[1]]) == list(range(7))
    assert (federated.test.name(7), federated.test.size(7)) == ("all", 500)
    for id, own in parts[0].items():
        np.testing.assert_array_equal(federated.train.arrays(id)[1], LABELS[own])


def test_iid_clients_are_equal_in_size():
    train = dealt(num_clients=7).train
    assert {train.size(id) for id in train.ids} == {285, 286}


def test_shards_give_each_client_two_runs_of_one_label():
    train = dealt(partition="shards", num_clients=20, is_test=np.arange(2500) >= 2000).train
    counts = [sorted(filter(None, np.bincount(train.arrays(id)[1]))) for id in train.ids]
    assert all(count in ([50, 50], [100]) for count in counts)
    assert counts.count([50, 50]) > 10


@pytest.mark.parametrize("alpha", [0.1, 1.0, 100.0])
def test_dirichlet_shares_have_the_distributions_concentration(alpha):
    squares = []
    for seed in range(10):
        train = dealt(partition="dirichlet", num_clients=10, dirichlet_alpha=alpha, seed=seed).train
        counts = np.array([np.bincount(train.arrays(id)[1], minlength=10) for id in train.ids])
        total = counts.sum(axis=0)
        squares.append((counts * (counts - 1)).sum(axis=0) / (total * (total - 1)))
    # The chance that two examples of one class share a client.
    assert np.mean(squares) == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.12)


def test_no_dirichlet_client_is_empty():
    train = dealt(partition="dirichlet", num_clients=100, dirichlet_alpha=0.001).train
    assert min(train.size(id) for id in train.ids) == 1
    assert (len(train), train.num_examples) == (100, 2000)


def test_a_seeded_fifth_of_each_client_is_held_out():
    clients = np.repeat(["one", "three", "ten", "rest"], [1, 3, 10, 2486])
    test = dealt(clients).test
    sizes = {test.name(id): test.size(id) for id in test.ids}
    assert sizes == {"one": 0, "three": 1, "ten": 2, "rest": 497}
    assert rows(test) == rows(dealt(clients).test) != rows(dealt(clients, seed=1).test)


def test_a_name_has_one_id_and_only_clients_with_training_rows_train():
    clients = np.array(["10", "2", "a", "1"])[np.arange(2500) % 4]
    is_test = (clients == "1") | (np.arange(2500) > 2000)
    federated = dealt(clients, is_test=is_test, validation_fraction=0.3)
    assert [federated.test.name(id) for id in range(4)] == ["2", "10", "a", "1"]
    assert sorted([*federated.train.ids, *federated.validation.ids]) == [0, 1, 2]
    for population in (federated.train, federated.validation, federated.test):
        for id, own in rows(population).items():
            assert set(clients[own]) == {population.name(id)}
    assert any("never sampled: 1 ('1')" in note for note in federated.notes)


def test_scaling_and_filling_use_only_the_training_clients_training_rows():
    x = np.random.default_rng(0).normal([0, 1e9, 7], [3, 1, 0], (200, 3))
    x[::9, 0] = np.nan
    clients, is_test = np.arange(200) % 5, np.arange(200) >= 150
    federated = data.from_arrays(x, LABELS[:200], clients, is_test=is_test, validation_fraction=0.4)
    scaler = StandardScaler().fit(x[~is_test & np.isin(clients, federated.train.ids)])
    np.testing.assert_allclose(federated.scaling, [scaler.mean_, scaler.scale_], rtol=1e-7)
    expected = np.nan_to_num(scaler.transform(x[is_test & (clients == 0)]))
    np.testing.assert_allclose(federated.test.arrays(0)[0], expected, atol=1e-5)
    assert any("training mean: 23" in note for note in federated.notes)


def test_settings_repeat_the_data_and_the_fingerprint_sees_every_change():
    first = data.load("digits", partition="dirichlet", validation_fraction=0.1, seed=3)
    assert (first.settings["num_clients"], first.settings["dirichlet_alpha"]) == (20, 0.5)
    assert data.load("digits", **first.settings).fingerprint() == first.fingerprint()
    changes = [
        {},
        {"seed": 4},
        {"background": 1},
        {"num_clients": 19},
        {"dirichlet_alpha": 0.4},
        {"validation_fraction": 0.2},
    ]
    prints = {data.load("digits", **first.settings | change).fingerprint() for change in changes}
    assert len(prints) == len(changes)


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"partition": "natural"}, "names no clients"),
        ({"partition": "random"}, "'shards'"),
        ({"dirichlet_alpha": 1.0}, "dirichlet_alpha does not apply"),
        ({"partition": "dirichlet", "dirichlet_alpha": 0.0}, "above 0"),
        ({"num_clients": 0}, "at least 1"),
        ({"num_clients": 2001}, "at most 2000"),
        ({"num_clients": 1001, "partition": "shards"}, "at most 1000"),
        ({"num_clients": 2, "clients": LABELS}, "num_clients does not apply"),
        ({"validation_fraction": 1.0}, "below 1"),
        ({"validation_fraction": 0.1, "num_clients": 1}, "leaves none"),
        ({"is_test": np.zeros(2500)}, "no example is a test example"),
        ({"is_test": np.ones(2500)}, "every example is a test example"),
        ({"is_test": LABELS}, "True and False"),
        ({"clients": np.arange(2500)}, "three examples"),
        ({"clients": ["a"]}, "2500 examples but 1 client names"),
        ({"task": "regression", "partition": "shards"}, "one class per example"),
    ],
)
def test_impossible_options_are_refused(options, fragment, refused):
    with refused(fragment):
        dealt(**options)
