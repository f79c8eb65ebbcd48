"""A folder of .npy arrays gives what its source gives, without holding the examples."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from experiments import convert, emnist
from tests.experiments.binaries import flags, start, visits
from tff_fl import data
from tff_fl.data.clients.federated_data import fingerprint_in_memory

DEALINGS = [
    {},
    {"partition": "iid", "num_clients": 7, "seed": 3, "validation_fraction": 0.3},
    {"partition": "dirichlet", "seed": 1},
    {"partition": "shards", "num_clients": 4},
]


def drawings(count=120):
    """Dark ink on white, so they are inverted."""
    random = np.random.default_rng(0)
    x = np.full((count, 8, 8), 255, np.uint8)
    x[:, 2:6, 2:6] = random.integers(0, 255, (count, 4, 4))
    clients = random.choice(["007", "7", "10", "é"], count)
    return {"x": x, "y": np.arange(count) % 12, "client": clients}


def saved(folder, **arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


@pytest.fixture
def converted(tmp_path):
    data.convert(saved(tmp_path / "own", **drawings(40_000)), tmp_path / "converted")
    return tmp_path / "converted"


def assert_same(source, folder, **options):
    for dealing in DEALINGS:
        expected, got = (data.load(each, **options, **dealing) for each in (source, folder))
        assert fingerprint_in_memory(got) == expected.fingerprint()
        assert (got.notes, got.settings) == (expected.notes, expected.settings)
        assert (got.input_shape, got.imputed) == (expected.input_shape, expected.imputed)
        assert data.load(folder, **got.settings).fingerprint() == got.fingerprint()
        copy = pickle.loads(pickle.dumps(got.train))
        np.testing.assert_equal(
            *(list(p.dataset(p.ids[0], 5).as_numpy_iterator()) for p in (copy, expected.train))
        )


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x,
        lambda x: x // 255,
        lambda x: x.astype(">f8"),
        lambda x: np.asfortranarray(x / 255),
        lambda x: x[:, 2:6, 3],
    ],
)
def test_own_and_converted_arrays_are_like_the_npz(tmp_path, stored):
    arrays = drawings() | {"x": stored(drawings()["x"])}
    np.savez(tmp_path / "a.npz", **arrays)
    data.convert(tmp_path / "a.npz", tmp_path / "converted")
    assert_same(tmp_path / "a.npz", tmp_path / "converted")
    if arrays["x"].ndim == 3:
        assert_same(tmp_path / "a.npz", tmp_path / "converted", background=1, only_digits=True)
    own = data.load(saved(tmp_path / "own", **arrays), seed=2)
    assert fingerprint_in_memory(own) == data.load(tmp_path / "a.npz", seed=2).fingerprint()


def test_a_table_with_gaps(tmp_path, refused):
    table, folder = tmp_path / "visits.csv", tmp_path / "visits"
    visits().assign(age=lambda frame: frame.age.mask(frame.index % 9 == 0)).to_csv(table)
    convert.main(flags(data=table, output_dir=folder, feature_columns="age,dose"))
    assert_same(table, folder, feature_columns=["age", "dose"])
    assert_same(table, folder, feature_columns=["age", "dose"], scale_features=False)
    with refused("was converted with label_column='label'"):
        data.load(folder, label_column="age")


def test_nothing_is_overwritten_or_left_half_done(tmp_path, converted, refused):
    with refused("never overwritten"):
        data.convert("digits", converted)
    with refused("speeches cannot be converted"):
        data.convert(Path(__file__).parents[2] / "released/inputs/play.txt", tmp_path / "play")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["converted", "own"]


def test_one_edited_pixel_is_noticed_and_a_copy_is_not(tmp_path, converted, refused):
    copy = shutil.copytree(converted, tmp_path / "copy", copy_function=shutil.copyfile)
    assert data.load(copy).fingerprint() == data.load(converted).fingerprint()
    own = tmp_path / "own"
    os.utime(own / "x.npy", (1, 1))
    before = data.load(own).fingerprint()
    for folder in own, converted:
        np.load(folder / "x.npy", "r+")[100, 0, 0] = 0  # Between the sampled pieces.
    assert data.load(own).fingerprint() != before
    with refused("x.npy has changed"):
        data.load(converted)


def test_a_pickle_holds_a_path_and_checks_it(converted, refused):
    pickled = pickle.dumps(data.load(converted).train)
    assert len(pickled) < 4 * 40_000
    np.save(converted / "x.npy", drawings(40_000)["x"][::-1])
    with refused("x.npy", "differs in content"):
        pickle.loads(pickled)
    shutil.rmtree(converted)
    with refused("does not exist on the machine"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "y.npy").unlink(), "labels as y.npy"),
        (lambda f: os.truncate(f / "x.npy", 999), "truncated"),
        (lambda f: os.truncate(f / "x.npy", 99_999), "beyond its array"),
        (lambda f: np.save(f / "y.npy", np.arange(3)), "120 examples but 3 labels"),
        (lambda f: np.save(f / "y.npy", np.zeros(120, object)), "pickled"),
        (lambda f: (f / "tff_fl_data.json").write_text('{"format": 2}'), "upgrade"),
        (lambda f: (f / "tff_fl_data.json").write_text('{"format": 1}'), "damaged"),
    ],
)
def test_bad_folders(tmp_path, refused, damage, message):
    damage(saved(tmp_path / "own", **drawings()))
    with refused(message):
        data.load(tmp_path / "own")


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (0.5, "unlike the whole")])
def test_a_pixel_outside_the_sample_is_checked_when_read(tmp_path, refused, value, message):
    arrays = drawings(3000) | {"is_test": np.arange(3000) == 0}
    arrays["x"] = arrays["x"].astype(np.float32)
    arrays["x"][7, 3, 3] = value
    train = data.load(saved(tmp_path / "own", **arrays)).train
    with refused("example 7", message):
        [train.arrays(id) for id in train.ids]


@pytest.mark.slow
def test_a_run_resumes_on_its_converted_data(tmp_path):
    data.convert("digits", tmp_path / "arrays")
    for source, rounds in ("digits", 1), (tmp_path / "arrays", 2):
        emnist.main(flags(data=source, model="mlp", total_rounds=rounds, output_dir=tmp_path / "r"))
    assert len((tmp_path / "r/metrics.csv").read_text().splitlines()) == 3


@pytest.mark.slow
def test_a_population_trains_under_a_cap_of_an_eighth_of_its_size(tmp_path):
    """RLIMIT_DATA counts all memory but maps of files. The file is sparse, so it takes no disk."""
    cap, rows = 4 * 2**30, np.arange(2**21)
    folder = saved(tmp_path / "own", y=rows % 2, client=rows // 32, is_test=rows < 64)
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.uint8, (len(rows), 128, 128))[0] = 200
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({cap}, {cap}))\n"
        "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])\n"  # Few stacks.
        "from experiments import emnist; emnist.main()"
    )
    arguments = flags(data=folder, model="mlp", total_rounds=2, output_dir=tmp_path / "run")
    output, _ = start("-c", script, *arguments).communicate()
    (folder / "x.npy").unlink()
    assert "65,534 clients" in output and "After round 2" in output, output
