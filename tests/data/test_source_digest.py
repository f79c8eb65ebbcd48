"""The digest by which a report knows one data set under several seeds."""

import dataclasses
from pathlib import Path

import pytest

from tff_fl import data
from tff_fl.data.clients.federated_data import source_digest

INPUTS = Path(__file__).parents[1] / "released" / "inputs"
TABLE = {"client_column": "clinic", "label_column": "outcome"}


@pytest.mark.parametrize(
    ("load", "name", "options", "other"),
    [
        (data.load, "visits.csv", TABLE, {"partition": "iid"}),
        (
            data.load_series,
            "stations.csv",
            {"client_column": "station", "window": 3},
            {"horizon": 2},
        ),
        (data.load_speeches, "play.txt", {}, {"context": 2}),
    ],
)
def test_it_follows_the_content_and_the_options_but_not_the_seed(
    tmp_path, load, name, options, other, local
):
    first = load(INPUTS / name, **options)
    lines = (INPUTS / name).read_text().rstrip().splitlines(keepends=True)
    (tmp_path / name).write_text("".join(lines))
    assert source_digest(first) == source_digest(load(tmp_path / name, seed=1, **options))
    (tmp_path / name).write_text("".join([*lines[:-1], "Farewell." if "play" in name else ""]))
    changed = load(tmp_path / name, **options), load(INPUTS / name, **options, **other)
    assert len({source_digest(each) for each in (first, *changed)}) == 3
    assert source_digest(dataclasses.replace(first, test=first.train)) is None
