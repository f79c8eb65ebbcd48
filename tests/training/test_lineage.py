"""Which examples a run's model trained on, against sets of the raw rows."""

import numpy as np
import pandas as pd
import pytest

import tff_fl
from tests.algorithms import problems as p
from tests.training.runs import run_numpy
from tff_fl.data.clients.digests import example_digests, row_digests
from tff_fl.training.record import lineage
from tff_fl.training.record.trained_examples import CannotTellError, TrainedExamples


def frame(seed=0, size=200, client="c"):
    draws = np.random.default_rng(seed)
    table = pd.DataFrame(draws.normal(size=(size, p.FEATURES)).round(3)).add_prefix("f")
    clients = [f"{client}{at % 4}" for at in range(size)]
    return table.assign(label=np.arange(size) % p.CLASSES, client=clients)


def first_features(data, population):
    """They tell the rows of `frame` apart."""
    x = np.concatenate([population.arrays(id)[0] for id in population.ids])
    raw = (x * data.scaling.std + data.scaling.mean).round(3)
    return set(map(tuple, raw[:, [data.feature_names.index(name) for name in ("f0", "f1")]]))


def test_a_digest_is_of_the_values_by_name():
    x = np.array([[1.5, 0.0, np.nan], [0.0, 1.5, np.nan], [-1.5, 0.0, np.nan]])
    digests = row_digests(x, ["Age", "ward=a", "dose"])
    assert len(set(digests)) == 3
    with_new_category = np.c_[-np.zeros(3), x[:, ::-1]].astype(np.float32)
    assert (row_digests(with_new_category, ["ward=b", "dose", "ward=a", "age"]) == digests).all()
    images = np.random.default_rng(0).integers(0, 256, (50, 3, 3, 1), np.uint8)
    assert (row_digests(images / np.float32(255)) == row_digests(images)).all()
    # Runs have stored these.
    assert row_digests(np.array([[1.0, np.nan]]), ["a", "c"])[0] == 7820280678292082240
    assert row_digests(np.arange(9, dtype=np.uint8).reshape(1, 3, 3))[0] == 10546410199602283580


@pytest.mark.parametrize("kind", ["table", "images"])
def test_converted_data_has_the_digests_of_its_source(tmp_path, kind):
    options = {"scale_channels": True} if kind == "images" else {}
    if kind == "table":
        table = frame().assign(ward=["a", "b"] * 100)
        table.loc[3, "f0"] = np.nan
        table.to_csv(source := tmp_path / "a.csv", index=False)
    else:
        x = np.random.default_rng(0).integers(0, 256, (60, 5, 5, 3), np.uint8)
        np.savez(source := tmp_path / "a.npz", x=x, y=np.arange(60) % 2)
    tff_fl.data.convert(source, tmp_path / "converted")

    def digests(data):
        rows = np.concatenate([data.train._rows.rows, data.test._rows.rows])
        return set(example_digests(data.train._examples, rows, data.feature_names))

    plain = digests(tff_fl.data.load(source))
    assert plain == digests(tff_fl.data.load(tmp_path / "converted", seed=1, **options))
    assert len(plain) == (200 if kind == "table" else 60)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("first") / "run", tff_fl.data.from_frame(frame())
    with tff_fl.runtime.local():
        run_numpy(folder, 1, data=data)
    return folder, first_features(data, data.train)


@pytest.mark.parametrize(
    "copy",
    [
        frame(),
        frame().sort_values("f2"),
        frame()[:150],
        frame().iloc[:, ::-1].assign(client="other"),
        pd.concat([frame(), frame(1, 50)]),
    ],
    ids=["same", "sorted", "shortened", "reordered", "extended"],
)
def test_exactly_the_trained_rows_leave_the_test(first, copy):
    folder, trained = first
    data = tff_fl.data.from_frame(copy, seed=1)
    fewer = lineage.EarlierRun(folder).without_trained(data)
    assert first_features(data, fewer.test) == first_features(data, data.test) - trained
    assert fewer.test.num_examples < data.test.num_examples and fewer.train is data.train


def test_a_chain_remembers_its_first_run_after_that_is_deleted(first, tmp_path, local):
    folder, trained = first
    other = tff_fl.data.from_frame(frame(1, client="d"), schema=folder)
    assert not lineage.EarlierRun(folder).may_share_data(other)
    assert lineage.EarlierRun(folder).may_share_data(tff_fl.data.from_frame(frame(1)))
    assert lineage.EarlierRun(folder).may_share_data(tff_fl.data.from_frame(frame(0, 9, "d")))
    run_numpy(tmp_path / "second", 1, data=other, continues=folder)
    second = lineage.EarlierRun((tmp_path / "second").rename(tmp_path.with_suffix(".moved")))
    with pytest.raises(CannotTellError):
        second.continued()
    data = tff_fl.data.from_frame(frame(), seed=1)
    assert not first_features(data, second.without_trained(data).test) & trained
    only_trained = frame()[[row in trained for row in zip(frame().f0, frame().f1, strict=True)]]
    marked = pd.concat([only_trained.assign(is_test=False), frame(2).assign(is_test=True)])
    with pytest.raises(ValueError, match=r"all \d+ validation .*same --validation_fraction"):
        second.without_trained(tff_fl.data.from_frame(marked, validation_fraction=0.25))


def test_columns_in_another_order_need_the_first_runs_schema(first, tmp_path, local):
    other = frame(1).iloc[:, ::-1]
    with pytest.raises(ValueError, match="in another order"):
        run_numpy(tmp_path, 1, data=tff_fl.data.from_frame(other), continues=first[0])
    data = tff_fl.data.from_frame(other, schema=first[0])
    assert lineage.for_run(data, lineage.EarlierRun(first[0]), None) is data


def test_another_meaning_needs_a_schema(first):
    run = lineage.EarlierRun(first[0])
    for words, other in [
        ("classes", frame(1).assign(label=["mid", "top"] * 100)),
        ("its features", frame(1).rename(columns={"f0": "g"})),
        ("its scaling of the features", frame(1)),
    ]:
        data = tff_fl.data.from_frame(other)
        with pytest.raises(ValueError, match=f"{words}.*Read it with schema="):
            lineage.for_run(data, run, None)
        meant = tff_fl.data.from_frame(other, schema=data.schema)
        assert lineage.for_run(meant, run, None, test_is_unseen=True) is meant
    own = tff_fl.data.from_frame(frame())
    assert lineage.for_run(own, run, None) is own


def test_secret_cohorts_list_nobody_and_count_as_shared(tmp_path, local):
    data = tff_fl.data.from_frame(frame())
    other = tff_fl.data.from_frame(frame(1, client="d"), schema=data.schema)
    run_numpy(tmp_path / "a", 1, data=data, secret_cohorts=True)
    assert not (tmp_path / "a" / lineage.EXAMPLES).exists()
    run = lineage.EarlierRun(tmp_path / "a")
    assert run.without_trained(data) is data and run.may_share_data(other)
    with pytest.raises(ValueError, match="test_is_unseen"):
        run_numpy(tmp_path / "b", 1, data=other, continues=run.folder)
    assert run.without_trained(other, test_is_unseen=True) is other


@pytest.mark.parametrize("bits", [2, 5, 8, 11])
def test_data_with_few_distinct_rows_is_refused_unless_it_is_split_as_before(bits):
    def dealt(x, **options):
        return tff_fl.data.from_arrays(x, np.arange(len(x)) % 2, scale_features=False, **options)

    own, new = np.random.default_rng(0).integers(0, 2, (2, 1000, bits))
    trained = TrainedExamples.of(dealt(own))
    for data in map(dealt, (own[:500], own[np.lexsort(own.T)], new)):
        with pytest.raises(CannotTellError, match="too common"):
            trained.among(data, data.test)
    same = dealt(own, num_clients=3)
    assert not trained.among(same, same.test).any()
    with pytest.raises(CannotTellError, match="too common"):
        trained.among(same, same.train)


def test_a_few_frequent_rows_stay_while_the_copies_of_rare_ones_leave():
    x = np.random.default_rng(0).normal(size=(2000, 4))
    x[is_blank := np.arange(2000) % 33 == 0] = np.nan
    half, whole = (tff_fl.data.from_arrays(x[:n], np.arange(n) % 2) for n in (1000, 2000))
    trained, rows = TrainedExamples.of(half), whole.test._rows.rows
    expected = np.isin(rows, half.train._rows.rows) & ~is_blank[rows]
    assert list(trained.among(whole, whole.test)) == list(expected) and is_blank[rows].any()
    assert trained.among(half, half.train).all()


def test_windows_of_a_shortened_series_are_recognised(local):
    values = np.random.default_rng(0).normal(size=200)
    series = pd.DataFrame({"time": pd.date_range("2024", periods=200, freq="h"), "load": values})
    whole, short = (tff_fl.data.load_series(series[:n], window=4, horizon=1) for n in (200, 180))
    # Training took the first 160 rows, and the shorter series tests from row 144 on.
    last_rows = np.arange(144 + 4, 180)
    assert list(TrainedExamples.of(whole).among(short, short.test)) == list(last_rows < 160)
    wider = tff_fl.data.load_series(series, window=5, horizon=1)
    with pytest.raises(CannotTellError, match="another shape"):
        TrainedExamples.of(whole).among(wider, wider.test)


def test_no_changed_byte_makes_the_list_of_trained_examples_raise_or_read_otherwise(tmp_path):
    path, digests = tmp_path / "trained_examples.npz", np.uint64([3, 5])
    TrainedExamples(digests, np.array([1, 2]), digests, "form").write(path)
    sound = path.read_bytes()
    assert TrainedExamples.read(path).form == "form"
    for at, byte in enumerate(sound):
        path.write_bytes(sound[:at] + bytes([byte ^ 0xFF]) + sound[at + 1 :])
        read = TrainedExamples.read(path)
        assert read is None or (read.digests.tolist(), read.counts.tolist()) == ([3, 5], [1, 2])
