import numpy as np
import pandas as pd
import pytest

from tff_fl.data.tables.table import Table
from tff_fl.data.tables.timestamps import read_times, usual_time_columns

# They begin where day and month could swap, and cross the end of a month.
TIMES = pd.date_range("2024-02-03", periods=70, freq="11h")


def read(columns, date_format=None):
    table = Table.of_frame(pd.DataFrame(columns))
    return read_times(table, list(columns), date_format, None)


@pytest.mark.parametrize(
    "spellings",
    [
        ["%Y-%m-%dT%H:%M:%S"],
        ["%Y-%m-%d %H:%M:%SZ"],
        ["%Y/%m/%d %H:%M"],
        ["%d/%m/%Y %H:%M"],
        ["%-m/%-d/%Y %-I:%M %p"],
        ["%d.%m.%Y, %H:%M"],
        ["%d %b %Y %H:%M"],
        ["%B %d, %Y %H:%M"],
        ["%Y%m%d%H"],
        ["%Y%m%dT%H%M%S"],
        ["%d/%m/%Y", "%H:%M"],
        ["%d/%m/%Y", "%H.%M.%S"],
        ["%Y", "%m", "%d", "%H"],
    ],
    ids=" ".join,
)
def test_spellings(spellings):
    columns = {f"part {i}": TIMES.strftime(spelling) for i, spelling in enumerate(spellings)}
    np.testing.assert_array_equal(read(columns), TIMES)


def test_named_parts_come_in_any_order():
    parts = {"Hour": TIMES.hour, "day": TIMES.day, "year": TIMES.year, "month": TIMES.month}
    np.testing.assert_array_equal(read(parts), TIMES)
    np.testing.assert_array_equal(read({"date": TIMES.strftime("%F"), "hour": TIMES.hour}), TIMES)


def test_offsets_make_the_night_when_clocks_go_back_even():
    local = pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin")
    for column in (local, local.astype(str)):
        np.testing.assert_array_equal(read({"time": column}), local.tz_convert(None))


def test_ambiguous_dates_are_named_and_settled(refused):
    column = {"day": ["01/01/2024", "01/02/2024"]}
    with refused("row 1", "'day'", "01/02/2024", "date_format"):
        read(column)
    assert read(column, "%d/%m/%Y")[1] == np.datetime64("2024-02-01")
    assert read(column, "%m/%d/%Y")[1] == np.datetime64("2024-01-02")
    with refused("does not fit"):
        read(column, "%Y-%m-%d")
    with refused("not valid"):
        read(column, "%Q")


@pytest.mark.parametrize(
    "columns",
    [
        {"t": ["13/01/2024", "01/14/2024"]},
        {"t": ["2024-01-02", "2024-13-01"]},
        {"t": ["2024-01-02", "2024-02-30"]},
        {"t": ["2024-01-02", "03/04/24"]},
        {"t": ["2024-01-02", "12:30"]},
        {"t": ["2024-01-02", "Total"]},
        {"t": ["2024-01-02", "2024-01-03 10:00 EST"]},
        {"t": ["2024-01-02", "9999-12-31"]},
        {"t": ["2024-01-02 10:00+01:00", "2024-01-02 11:00"]},
        {"year": [2024, 2024], "month": [1, 2], "day": [1, 30]},
        {"year": [2024, 2024], "month": [1, 1], "day": [1, 101]},
        {"year": [2024, 2024], "month": [1, 1], "day": [1, 1], "hour": [0, 100]},
    ],
    ids=str,
)
def test_what_is_no_clear_date_is_named(columns, refused):
    with refused("row 1"):
        read(columns)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"hour": 1, "Month": 1, "year": 2024, "day": 1}, ["year", "Month", "day", "hour"]),
        ({"Date": "2024-01-01", "Time": "10:00", "hour": 10}, ["Date", "Time"]),
        ({"measured": "31 Jan 2024", "value": 1.5}, ["measured"]),
        ({"value": 1.5, "wind": "NW"}, []),
    ],
)
def test_usual_time_columns(columns, expected):
    assert usual_time_columns(Table.of_frame(pd.DataFrame([columns]))) == expected
