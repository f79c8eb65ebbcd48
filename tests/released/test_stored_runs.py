"""Today's code opens the folders that the first release wrote, and goes on as that release does."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.released.stored_runs import DETERMINED, RESUMED_ROUNDS, RUNS, STORED_ROUNDS

HERE = Path(__file__).parent
RELEASE = HERE / "release_1"
QUICK = ("proximal_adam",)
# The first release left the regularizers' penalty out of the losses that it reported.
REGULARIZED = ("softmax",)
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # Another CPU rounds otherwise.
STORED = [
    pytest.param(folder.parent.name, marks=() if folder.parent.name in QUICK else pytest.mark.slow)
    for folder in sorted(RELEASE.glob("*/stored"))
]


@pytest.fixture
def copy(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "inputs", "inputs")
    return shutil.copytree(RELEASE / name / "stored", Path("copy"))


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def weights_of(path):
    if path.suffix == ".keras":
        return tf.keras.models.load_model(path).get_weights()
    with np.load(path) as archive:
        return list(archive.values())


def counterparts(released, folder, *patterns):
    """Each of the release's files, with the one that today's code wrote in its place."""
    paths = [path for pattern in patterns for path in sorted(released.rglob(pattern))]
    assert paths
    return [(path, folder / path.relative_to(released)) for path in paths]


def assert_close_tables(released, today, columns=None, but_losses=False):
    for number, (expected, row) in enumerate(zip(table(released), table(today), strict=True), 1):
        for column in columns or expected.keys() - {"seconds"}:
            if row[column] != expected[column] and not (but_losses and "loss" in column):
                where = f"{column} in row {number} of {today}"
                assert row[column] and expected[column] and "bytes" not in column, where
                np.testing.assert_allclose(
                    float(row[column]), float(expected[column]), err_msg=where, **ROUNDING
                )


def assert_first_rows_kept(released, today, count):
    """To the digit, `seconds` included, which also shows that they were not trained again."""
    for expected, row in zip(table(released)[:count], table(today)[:count], strict=True):
        assert {column: row[column] for column in expected} == expected


def assert_close_weights(released, today):
    for expected, weight in zip(weights_of(released), weights_of(today), strict=True):
        assert weight.shape == expected.shape
        np.testing.assert_allclose(weight, expected, err_msg=str(today), **ROUNDING)


def test_the_release_stored_every_run():
    assert {stored.values[0] for stored in STORED} == RUNS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_a_finished_run_is_accepted_and_keeps_its_results(name, copy):
    RUNS[name](copy, STORED_ROUNDS)
    stored = RELEASE / name / "stored"
    for released, today in counterparts(stored, copy, "metrics.csv"):
        # The last round may be evaluated again.
        assert_first_rows_kept(released, today, STORED_ROUNDS - 1)
        assert table(today)[-1]["seconds"] == table(released)[-1]["seconds"]
    for released, today in counterparts(stored, copy, "*.csv"):
        assert_close_tables(released, today)
    for released, today in counterparts(stored, copy, "*.keras"):
        assert_close_weights(released, today)


@pytest.mark.parametrize("name", STORED)
def test_a_run_resumes_to_the_releases_figures(name, copy):
    RUNS[name](copy, RESUMED_ROUNDS)
    resumed = RELEASE / name / "resumed"
    for released, today in counterparts(resumed, copy, "metrics.csv"):
        assert_first_rows_kept(released, today, STORED_ROUNDS)
        assert_close_tables(released, today, DETERMINED.get(name), name in REGULARIZED)
    if name in REGULARIZED:
        kernel = weights_of(copy / "model.keras")[0]
        before, now = (
            float(table(run / "metrics.csv")[-1]["test_loss"]) for run in (resumed, copy)
        )
        np.testing.assert_allclose(now, before + 0.01 * (kernel**2).sum(), **ROUNDING)
    if name not in DETERMINED:
        for released, today in counterparts(resumed, copy, "*.csv"):
            assert_close_tables(released, today, but_losses=name in REGULARIZED)
        for released, today in counterparts(resumed, copy, "*.npz"):
            assert_close_weights(released, today.with_suffix(".keras"))
