"""Regression, several labels at once, and examples with several inputs or outputs."""

import numpy as np
import pandas as pd
import pytest

from tff_fl.data import from_arrays, from_frame, load

RANDOM = np.random.default_rng(0)
X, IS_TEST = RANDOM.normal(size=(20, 3)), np.arange(20) >= 15
FRAME = pd.DataFrame({"size": X[:, 0], "is_test": IS_TEST})
ONE = {"is_test": IS_TEST, "num_clients": 1}


def examples_to_test(data):
    return data.test.arrays(data.test.ids[0])


def test_targets_are_standardised_by_the_training_rows(tmp_path):
    targets = 1e9 + X[:, 1:] * [1, 50]
    FRAME.assign(price=targets[:, 0], days=targets[:, 1]).to_csv(tmp_path / "t.csv", index=False)
    data = load(tmp_path / "t.csv", task="regression", label_columns=["price", "days"])
    expected = (targets[15:] - targets[:15].mean(0)) / targets[:15].std(0)
    np.testing.assert_allclose(examples_to_test(data)[1], expected, rtol=1e-5)
    assert (data.target_names, data.feature_names) == (("price", "days"), ("size",))
    assert load(tmp_path / "t.csv", **data.settings).fingerprint() == data.fingerprint()


def test_targets_may_stay_as_they_are():
    data = from_frame(FRAME.assign(y=X[:, 1]), task="regression", scale_targets=False)
    np.testing.assert_array_equal(examples_to_test(data)[1], np.float32(X[15:, 1:2]))
    assert data.target_scaling is None


def test_labels_of_yes_and_no_in_any_spelling(tmp_path):
    truths = X[:, 1:] > 0
    frame = FRAME.assign(a=np.where(truths[:, 0], "Yes", "NO"), b=truths[:, 1] * 1.0)
    table = from_frame(frame, task="multi_label", label_columns=["a", "b"])
    np.savez(tmp_path / "a.npz", x=X, y=truths, is_test=IS_TEST)
    arrays = from_arrays(X, truths, task="multi_label", **ONE)
    for data in table, load(tmp_path / "a.npz", task="multi_label"), arrays:
        np.testing.assert_array_equal(examples_to_test(data)[1], np.float32(truths[15:]))


@pytest.mark.parametrize(
    ("cell", "options", "fragments"),
    [
        (2, {"task": "multi_label"}, ["row 3, column 'a'", "'2' is none of"]),
        (None, {"task": "multi_label"}, ["row 3, column 'a'", "'no' or 'unknown'"]),
        (1, {}, ["one label_column", "'multi_label' or 'regression'"]),
        (1, {"task": "ranking"}, ["task must be one of"]),
        (1, {"task": "multi_label", "scale_targets": False}, ["scale_targets does not apply"]),
    ],
)
def test_doubtful_labels_are_refused(cell, options, fragments, refused):
    frame = FRAME.assign(a=[0, 1, 0, cell] + [1] * 16, b=0)
    with refused(*fragments):
        from_frame(frame, label_columns=["a", "b"], **options)


PIXELS = RANDOM.integers(256, size=(20, 4, 4), dtype=np.uint8)
KINDS, WEIGHTS = np.array(["cat", "dog"] * 10), np.linspace(0, 1, 20)


@pytest.mark.parametrize("container", [dict, tuple, list])
def test_every_part_of_an_example_stays_in_its_row(container):
    def parts(**named):
        return named if container is dict else container(named[key] for key in sorted(named))

    data = from_arrays(
        parts(row=np.arange(20), image=PIXELS),
        parts(size=X[:, 0], kind=KINDS),
        sample_weight=WEIGHTS,
        task=parts(size="regression", kind="classification"),
        num_clients=2,
    )
    keys = (["image", "row"], ["kind", "size"]) if container is dict else ([0, 1], [0, 1])
    (image, row), (kind, size) = keys
    seen = []
    for x, y, weights in data.train.dataset(1, 3, epochs=2).as_numpy_iterator():
        seen += list(rows := x[row][:, 0])
        np.testing.assert_allclose(x[image], PIXELS[rows] / 255, rtol=1e-6)
        np.testing.assert_allclose(y[size], X[rows, :1], rtol=1e-6)
        np.testing.assert_allclose(weights, WEIGHTS[rows], rtol=1e-6)
        assert [data.class_names_by_output[kind][at] for at in y[kind]] == list(KINDS[rows])
    assert len(seen) == 2 * len(set(seen)) == 16
    assert (data.input_shape[image], data.input_shape[row]) == ((4, 4), (1,))


def test_a_list_of_rows_is_still_one_array():
    for rows, labels in (list(PIXELS), list(KINDS)), (list(X), list(np.eye(3)[np.arange(20) % 3])):
        expected = from_arrays(np.array(rows), np.array(labels))
        assert from_arrays(rows, labels).fingerprint() == expected.fingerprint()


def test_the_fingerprint_covers_every_part():
    given = [
        ({"a": X, "b": X}, None),
        ({"a": X, "b": -X}, None),
        ({"a": X, "c": X}, None),
        ({"a": X, "b": X}, WEIGHTS),
        ({"a": X, "b": X}, 2 * WEIGHTS),
    ]
    assert len({from_arrays(x, KINDS, sample_weight=w).fingerprint() for x, w in given}) == 5


@pytest.mark.parametrize(
    ("x", "y", "options", "fragments"),
    [
        ({"a": X, "b": X[1:]}, KINDS, {}, ["20 examples", "x['b'] has shape (19, 3)"]),
        ((X[1:], X), KINDS, {}, ["19 examples", "x[1] has shape (20, 3)"]),
        (X, X > 0, {"task": "multi_label", "sample_weight": X**2}, ["one weight for each"]),
        ((X, X * np.nan), KINDS, {}, ["x[1], example 0", "NaN"]),
        (X, {"a": KINDS, "b": X}, {"task": {"a": "classification"}}, ["['a']", "['a', 'b']"]),
        (X, KINDS, {"sample_weight": WEIGHTS - 0.01}, ["example 0", "negative"]),
        (X, KINDS, {"sample_weight": {"a": WEIGHTS}}, ["must be one too"]),
    ],
)
def test_parts_that_do_not_fit_are_named(x, y, options, fragments, refused):
    with refused(*fragments):
        from_arrays(x, y, **options)
