import numpy as np
import pandas as pd
import pytest
import tensorflow_federated as tff

from tff_fl import data
from tff_fl.data.clients.scaling import measure_scaling

HOUR = pd.Timedelta("1h")


def station(rows, seed, gaps=False):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal([5, -20, 100], [1, 4, 30], (rows, 3)), columns=[*"abc"])
    frame = frame.round(4).assign(time=pd.date_range("2024-01-10", periods=rows, freq="h"))
    if gaps:
        frame[[*"abc"]] = frame[[*"abc"]].mask(generator.random((rows, 3)) < 0.1)
        frame.loc[30:40, "a"] = np.nan
        frame = frame.drop([12, 60, 61])
    return frame


def write(folder, stations):
    for name, frame in stations.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


def reference(part, features, targets, window, ahead, is_sequence):
    """Every window of one side of the split, in the data's units, by looking up its hours."""
    for _, stretch in part.groupby((part.time.diff() != HOUR).cumsum()):
        observed = stretch.set_index("time")
        filled = observed.ffill(limit=window)
        for start in range(len(observed) - window - ahead + 1):
            inputs = observed.index[start : start + window]
            issued = inputs if is_sequence else inputs[-1]
            due = issued + ahead * HOUR
            x, y = filled.loc[inputs, features], observed.loc[due, targets]
            last = filled.loc[issued, targets]
            if not any(np.isnan(values.to_numpy()).any() for values in (x, y, last)):
                yield x.to_numpy(), y.to_numpy(), last.to_numpy(), due.to_numpy()


@pytest.mark.parametrize(
    ("target", "horizon"), [("horizon", 3), ("next", None), ("sequence", None)]
)
def test_windows_equal_a_plain_reference(tmp_path, target, horizon):
    stations = {"007": station(123, 0, gaps=True), "7": station(70, 1), "NA": station(50, 2)}
    features, targets = ["b", "a"], ["c", "a"]
    series = data.load_series(
        write(tmp_path, stations),
        feature_columns=features,
        target_columns=targets,
        window=4,
        horizon=horizon,
        target=target,
        validation_fraction=0.3,
    )
    assert (series.input_shape, series.target_names, series.num_classes) == (
        (4, 2),
        ("c", "a"),
        None,
    )
    cuts = {name: len(frame) * 4 // 5 for name, frame in stations.items()}
    names = [series.train.name(id) for id in series.train.ids]
    pooled = pd.concat([stations[name][: cuts[name]] for name in names])[[*"abc"]]
    mean, std = pooled.mean(), pooled.std(ddof=0)
    np.testing.assert_allclose(series.scaling, [mean[features], std[features]], rtol=1e-12)
    np.testing.assert_allclose(series.target_scaling, [mean[targets], std[targets]], rtol=1e-12)

    def scaled(values, columns):
        return (np.array(values) - mean[columns].to_numpy()) / std[columns].to_numpy()

    assert [len(series.train), len(series.validation), len(series.test)] == [2, 1, 3]
    for population in (series.train, series.validation, series.test):
        for id in population.ids:
            frame, cut = stations[population.name(id)], cuts[population.name(id)]
            part = frame[cut:] if population is series.test else frame[:cut]
            expected = reference(part, features, targets, 4, horizon or 1, target == "sequence")
            x, y, last, times = zip(*expected, strict=True)
            got = [*population.arrays(id), series.persistence(population, id)]
            wanted = [scaled(x, features), scaled(y, targets), scaled(last, targets)]
            for one, other in zip(got, wanted, strict=True):
                assert (one.shape, one.dtype) == (other.shape, np.float32)
                np.testing.assert_allclose(one, other, atol=1e-5)
            np.testing.assert_array_equal(series.forecast_times(population, id), times)
    missing = stations["007"].isna().sum().sum()
    assert f"Missing values: {missing} (" in " ".join(series.notes)
    assert "uneven steps in time: 2." in " ".join(series.notes)


def test_test_rows_change_nothing_in_training():
    frame = station(123, 0, gaps=True)
    first = data.load_series(frame, window=4)
    frame.iloc[96:, :3] += 1000
    second = data.load_series(frame, window=4)
    np.testing.assert_array_equal(first.train.arrays(0)[0], second.train.arrays(0)[0])
    np.testing.assert_array_equal(first.train.arrays(0)[1], second.train.arrays(0)[1])
    assert first.fingerprint() != second.fingerprint()


def test_scaling_survives_a_large_offset_and_a_constant():
    frame = station(100, 0).assign(a=lambda f: f.a + 1e10, b=0.1)
    scaling = data.load_series(frame, window=4).scaling
    np.testing.assert_allclose(scaling.std[:2], [np.std(frame.a[:80] - 1e10), 1], rtol=1e-9)


def test_the_scaling_has_the_bits_of_a_federated_sum_and_needs_no_runtime(local, monkeypatch):
    frames = [station(30, seed).assign(client=seed) for seed in range(35)]
    with tff.framework.get_context_stack().install(tff.test.create_runtime_error_context()):
        series = data.load_series(pd.concat(frames), window=2, horizon=1)
    total = tff.federated_computation(
        lambda sums: tff.federated_sum(sums),
        tff.FederatedType(tff.TensorType(np.float64, (3, 3)), tff.CLIENTS),
    )
    parts = [np.ascontiguousarray(frame[:24][[*"abc"]]) for frame in frames]
    monkeypatch.setattr(
        "tff_fl.data.clients.scaling._add_in_tree", lambda sums: np.asarray(total(sums))
    )
    expected = measure_scaling(parts, "abc")
    np.testing.assert_array_equal(series.scaling, expected)


def test_a_folder_one_file_and_untidy_files_agree(tmp_path):
    stations = {"north": station(100, 0), "south": station(90, 1)}
    (folder := tmp_path / "folder").mkdir()
    clean = data.load_series(write(folder, stations), window=4)
    assert data.load_series(folder, **clean.settings).fingerprint() == clean.fingerprint()

    table = pd.concat(
        [f.assign(site=name, No=range(len(f)), wd="NW") for name, f in stations.items()]
    )
    pd.concat([table, table[:2]]).sample(frac=1, random_state=0).to_csv(
        tmp_path / "one.csv.gz", index=False
    )
    shuffled = data.load_series(tmp_path / "one.csv.gz", client_column="site", window=4)
    assert shuffled.fingerprint() == clean.fingerprint()
    for fragment in ("sorted", "exact repeats: 2", "'No' (a running number)", "'wd' (text)"):
        assert fragment in " ".join(shuffled.notes)

    stations["south"].iloc[:, ::-1].rename(columns=str.upper).to_csv(
        folder / "south.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"
    )
    assert data.load_series(folder, window=4).fingerprint() == clean.fingerprint()


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2001", periods=100, freq="MS"),
        np.round(45000 + np.arange(100) / 24, 5),
        1.7e9 + 60 * np.arange(100) + np.arange(100) % 3,
        None,
    ],
    ids=["months", "spreadsheet serials", "seconds with jitter", "no time column"],
)
def test_even_steps_of_other_kinds(times):
    frame = station(100, 0).assign(time=times).dropna(axis=1)
    series = data.load_series(frame, window=4, target="next")
    assert (series.train.num_examples, series.test.num_examples) == (76, 16)


def test_the_generated_series_keeps_its_label_shapes():
    series = data.load_series(window=90, target="sequence")
    x, y = next(iter(series.train.dataset(0, 32)))
    assert x.shape == y.shape == (32, 90, 7)
    np.testing.assert_array_equal(x[:, 1:], y[:, :-1])
    assert data.load_series(target_columns=["sensor_2"]).train.element_spec[1].shape[1:] == [1]


def test_bad_series_are_named(tmp_path, refused):
    frame = station(100, 0)
    with refused("no .csv"):
        data.load_series(tmp_path)
    write(tmp_path, {"north": frame, "south": pd.concat([frame, frame[3:4].assign(a=0)])})
    with refused("south.csv, line 5", "south.csv, line 102", "2024-01-10 03:00"):
        data.load_series(tmp_path)
    write(tmp_path, {"south": frame.drop(columns="b")})
    with refused("south.csv", "no column 'b'"):
        data.load_series(tmp_path)
    for options, fragments in [
        ({}, ["30 consecutive test rows", "lower window"]),
        ({"window": 10**6}, ["consecutive training rows"]),
        ({"window": 0}, ["window"]),
        ({"target": "next", "horizon": 2}, ["horizon does not apply"]),
        ({"target": "last"}, ["'sequence'"]),
        ({"target_columns": ["time"]}, ["'time'", "target_columns"]),
        ({"feature_columns": ["a", "A"]}, ["only once"]),
    ]:
        with refused(*fragments):
            data.load_series(frame, **options)
    with refused("row 0", "'wd'", "not a number"):
        data.load_series(frame.assign(wd="NW"), feature_columns=["wd"])
    with refused("every training window", "100 in 'b'"):
        data.load_series(frame.assign(b=np.nan), window=4, feature_columns=["a", "b"])


def test_infinite_readings_can_be_read_as_missing(refused):
    frame = station(100, 0, gaps=True)
    with refused("is infinite", "infinite_as_missing"):
        data.load_series(frame.fillna(np.inf), window=4)
    series = data.load_series(frame.fillna(np.inf), window=4, infinite_as_missing=True)
    expected = data.load_series(frame, window=4)
    assert series.fingerprint() == expected.fingerprint()
    assert series.settings == {**expected.settings, "infinite_as_missing": True}


def test_joined_files_and_a_repeated_name_among_unused_columns(tmp_path, refused):
    frame = station(100, 0)
    wider = pd.concat([frame, *(pd.DataFrame({"flag": [word] * 100}) for word in "xy")], axis=1)
    path = tmp_path / "joined.csv"
    path.write_text(wider[:40].to_csv(index=False) + wider[40:].to_csv(index=False))
    expected = data.load_series(frame, window=4).fingerprint()
    assert data.load_series(path, window=4).fingerprint() == expected
    with refused("two columns are named 'a'"):
        data.load_series(frame.rename(columns={"b": "a"}), window=4)


def test_a_real_station(shared_data):
    path = shared_data / "air_quality" / "Dongsi.csv.gz"
    series = data.load_series(path)
    frame = pd.read_csv(path)
    frame.index = pd.to_datetime(frame[["year", "month", "day", "hour"]])
    frame = frame.drop(columns=["No", "year", "month", "day", "hour", "wd", "station"])
    assert series.feature_names == series.target_names == tuple(frame.columns)
    mean, std = series.target_scaling
    np.testing.assert_allclose(mean, frame[:28051].mean(), rtol=1e-12)
    times = series.forecast_times(series.test, 0)
    np.testing.assert_allclose(series.test.arrays(0)[1] * std + mean, frame.loc[times], atol=2e-3)
    last = frame.ffill().loc[times - 6 * HOUR]
    np.testing.assert_allclose(series.persistence(series.test, 0) * std + mean, last, atol=2e-3)
