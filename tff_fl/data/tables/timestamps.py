"""Reads a timestamp per row, from one column or several, never guessing between day and month."""

import contextlib
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tff_fl._internal.checks import first_line, listed
from tff_fl.data.clients.names import as_text
from tff_fl.data.options import Options
from tff_fl.data.tables.numeric import column_kind, is_missing, read_numbers
from tff_fl.data.tables.table import Cells, Table, column_key

_PARTS = ("year", "month", "day", "hour", "minute", "second")
_PART_LIMITS = {"hour": 24, "minute": 59, "second": 60}
_USUAL_NAMES = [("timestamp",), ("datetime",), ("date", "time"), ("date", "hour"), ("date",)]
_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4})(?!\d),?(.*)")
_YEAR_FIRST = re.compile(r"\d{4}[./-]\d{1,2}([./-]\d{1,2}(?!\d)|$)|\d{8}[T ]\d")
_MONTH_NAME = re.compile(
    r"(?=.*\b\d{4}\b).*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.IGNORECASE
)
_DATE_LIKE = re.compile(r"\d{1,2}([./-])\w{1,3}\1\d{2}|\d{1,2}:\d{2}")
_PACKED = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)?([0-2]\d)?([0-5]\d)?([0-5]\d)?")
_PERIOD = re.compile(r"((?:19|20)\d\d)[ -]?[HQMW](\d\d?)", re.IGNORECASE)
_CLOCK_NAME = re.compile(r"time|date|epoch|unix|^ts$")
_EARLIEST_UNIX_TIME = 6e8  # 1989.
SERIAL_DATES = (25569, 73051)  # How a spreadsheet stores 1 January 1970 and 2100.
_DOTTED_CLOCK = re.compile(r" (\d{1,2})\.(\d\d)\.(\d\d)$")
_ZONE = re.compile(r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$")


def holds_dates(table: Table, name: str) -> bool:
    if table.columns[name].dtype.kind in "biufM":
        return table.columns[name].dtype.kind == "M"
    if table.first_nested(name) is not None:
        return False
    texts = [text for text in table.cells(name).texts[:100] if text]
    spellings = (_YEAR_LAST, _YEAR_FIRST, _MONTH_NAME, _DATE_LIKE)
    dates = sum(any(spelling.match(text[:60]) for spelling in spellings) for text in texts)
    return dates > len(texts) / 2 and column_kind(table, name) == "text"


def usual_time_columns(table: Table) -> list[str]:
    """The columns that give the time, by their names or else by their cells. Perhaps none.

    A column that the table has set aside comes last.
    """
    parts = [found[0] for part in _PARTS if (found := table.matching(part))]
    has_calendar = [column_key(name) for name in parts[:2]] == ["year", "month"]
    for names in [*_USUAL_NAMES, *([] if has_calendar else [("time",)])]:
        if all(map(table.matching, names)):
            return [table.matching(name)[0] for name in names]
    if has_calendar:
        return parts
    dated = [name for name in table.columns if holds_dates(table, name)]
    whole = table.including(table.aside)
    dated = dated or [name for name in table.aside if holds_dates(whole, name)]
    if len(dated) > 1:
        raise ValueError(
            f"{table.origin} has dates or times in {listed(dated)}; choose with time_columns."
        )
    return dated


def chronology(table: Table, name: str) -> np.ndarray | None:
    """Numbers that rise with the time in a column, NaN in its gaps. None if it shows no time."""
    if table.first_nested(name) is not None:
        return None
    if table.columns[name].dtype.kind == "m":
        return table.columns[name] / np.timedelta64(1, "s")
    if holds_dates(table, name):
        is_gap = is_missing(table, name)
        order = np.full(len(table), np.nan)
        try:
            order[~is_gap] = read_times(table.without(is_gap, "empty"), [name], None, None)
        except ValueError:
            return None
        return order
    key, numbers = column_key(name), table.floats(name)
    if numbers is None:
        codes, texts = table.cells(name)
        periods = [_PERIOD.fullmatch(text) for text in texts]
        if not all(period for period, text in zip(periods, texts, strict=True) if text):
            return None
        return np.array([int(p[1]) * 100 + int(p[2]) if p else np.nan for p in periods])[codes]
    known = numbers[~np.isnan(numbers)]
    is_clock, is_unix = bool(_CLOCK_NAME.search(key)), known > _EARLIEST_UNIX_TIME
    is_serial = (known > SERIAL_DATES[0]) & (known < SERIAL_DATES[1])
    # Row numbers and durations reach these ranges too, but they seldom keep falling.
    is_falling = np.sum(np.diff(known) < 0) > 0.75 * len(known)
    is_time = (
        key == "year"
        or (is_clock and is_unix.all())
        or ((is_clock or key.startswith("unnamed:")) and is_falling and (is_unix | is_serial).all())
        or all(_PACKED.fullmatch(as_text(number)) for number in known)
    )
    return numbers if is_time else None


def times_and_format(
    table: Table, names: Sequence[str], options: Options
) -> tuple[np.ndarray, str | None]:
    """Reads times by the option's format, or else by the schema's if it fits, and says by which."""
    given, of_schema = options.date_format, options.schema.date_format
    if given is None and of_schema:
        with contextlib.suppress(ValueError):  # Another source may write its dates otherwise.
            return read_times(table, names, of_schema, options.decimal), of_schema
    return read_times(table, names, given, options.decimal), given


def read_times(
    table: Table, names: Sequence[str], date_format: str | None, decimal: str | None
) -> np.ndarray:
    """Reads times as datetime64, in UTC where zones are given, or plain numbers as float64."""
    if date_format is not None:
        return _read_dates(table, names, _joined(table, names), date_format)
    is_numeric = [column_kind(table, name) == "numbers" for name in names]
    if len(names) == 1 and is_numeric[0]:
        # As plain numbers, 20240131 and 20240201 would be 70 steps apart.
        packed = _unpacked(table.cells(names[0]))
        return read_numbers(table, names, decimal)[:, 0] if packed is None else packed
    if all(is_numeric):
        return _assemble(table, names, decimal)
    if len(names) == 2 and is_numeric[1] and column_key(names[1]) == "hour":
        hours = _read_part(table, names[1], "hour", decimal).astype("timedelta64[h]")
        return read_times(table, names[:1], None, decimal) + hours
    return _read_dates(table, names, _joined(table, names), None)


def _joined(table: Table, names: Sequence[str]) -> Cells:
    if len(names) == 1:
        return table.cells(names[0])
    rows = zip(*(table.cells(name).by_row() for name in names), strict=True)
    codes, texts = pd.factorize(np.array([" ".join(row) for row in rows], object))
    return Cells(codes, texts.tolist())


def _unpacked(cells: Cells) -> np.ndarray | None:
    if len(set(map(len, cells.texts))) > 1 or not all(map(_PACKED.fullmatch, cells.texts)):
        return None
    date_format = "%Y%m%d%H%M%S"[: len(cells.texts[0]) - 2]
    times = _in_nanoseconds(pd.to_datetime(cells.texts, format=date_format, errors="coerce"))
    return None if times.hasnans else times.to_numpy()[cells.codes]


def _read_part(table: Table, name: str, part: str, decimal: str | None) -> np.ndarray:
    values = read_numbers(table, [name], decimal)[:, 0]
    is_bad = (values % 1 != 0) | (values < 0) | (values > _PART_LIMITS.get(part, 9999))
    if is_bad.any():
        row = int(is_bad.argmax())
        raise ValueError(
            f"{table.where(row, name)}: {values[row]:g} cannot be the {part}; correct it, or list "
            "time_columns in the order year, month, day, hour, minute, second."
        )
    return values.astype(np.int64)


def _assemble(table: Table, names: Sequence[str], decimal: str | None) -> np.ndarray:
    """Makes dates of a column per part of the calendar: by their names, or from the year down."""
    parts = [column_key(name) for name in names]
    if not set(parts) <= set(_PARTS):
        parts = list(_PARTS[: len(names)])
    if len(parts) < len(names) or set(parts) != set(_PARTS[: len(parts)]):
        raise ValueError(
            f"{table.origin}: {listed(names)} do not make a date; time_columns must run from the "
            "year down without a gap, as year, month, day, hour."
        )
    values = {p: _read_part(table, n, p, decimal) for n, p in zip(names, parts, strict=True)}
    frame = pd.DataFrame({"day": 1, **values})
    times = _in_nanoseconds(pd.DatetimeIndex(pd.to_datetime(frame, errors="coerce")))
    # pandas packs the parts into one number, in which a day of 101 would move the month.
    is_bad = times.isna() | ((frame.year < 1000) | (frame.month > 12) | (frame.day > 31)).to_numpy()
    if is_bad.any():
        row = int(is_bad.argmax())
        shown = ", ".join(f"{part} {column[row]}" for part, column in values.items())
        raise ValueError(
            f"{table.where(row)}: {shown} is no date; correct it, or list time_columns in the "
            "order year (of four digits), month, day, hour."
        )
    return times.to_numpy()


def _read_dates(
    table: Table, names: Sequence[str], cells: Cells, date_format: str | None
) -> np.ndarray:
    def refusal(position: int, complaint: str) -> ValueError:
        where = table.where(cells.first_row(position), " + ".join(names))
        return ValueError(f"{where}: {cells.texts[position][:60]!r} {complaint}.")

    has_zone = [bool(_ZONE.search(text[-40:])) for text in cells.texts]
    if len(set(has_zone)) > 1 and all(map(_YEAR_FIRST.match, cells.texts)):
        raise refusal(has_zone.index(False), "has no time zone, unlike other rows; add it")
    if date_format is not None:
        try:
            times = pd.to_datetime(cells.texts, format=date_format, utc=True, errors="coerce")
        except (ValueError, re.error) as error:
            raise ValueError(
                f"date_format {date_format!r} is not valid ({first_line(error)}); "
                "write it like '%d/%m/%Y %H:%M'."
            ) from error
        complaint = f"does not fit date_format {date_format!r}; correct one or the other"
    else:
        texts = [_DOTTED_CLOCK.sub(r" \1:\2:\3", text) for text in cells.texts]
        matches = {
            i: match for i, text in enumerate(texts) if (match := _YEAR_LAST.fullmatch(text))
        }
        day_first = any(int(match[1]) > 12 or match[2] == "." for match in matches.values())
        month_first = not day_first and any(int(match[3]) > 12 for match in matches.values())
        for position, match in matches.items():
            day, month = map(int, match.group(3, 1) if month_first else match.group(1, 3))
            if not (day_first or month_first or day == month):
                raise refusal(
                    position,
                    "may have the day or the month first; set date_format, such as "
                    "'%d/%m/%Y %H:%M' or '%m/%d/%Y'",
                )
            # dateutil would swap a month above 12 with the day.
            texts[position] = f"{match[4]}-{month:02}-{day:02}{match[5]}" if month <= 12 else ""
        times = _parse_unambiguous(texts)
        complaint = (
            "is not a date that reads in only one way with the other rows; correct it, "
            "or set date_format, such as '%d/%m/%y %H:%M'"
        )
    times = _in_nanoseconds(times.tz_localize(None))
    if times.hasnans:
        raise refusal(int(times.isna().argmax()), complaint)
    return times.to_numpy()[cells.codes]


def _in_nanoseconds(times: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Fixes the unit, which digests cover and pandas would choose. A year beyond it gives NaT."""
    return times.where((times.year > 1677) & (times.year < 2262)).as_unit("ns")


def _parse_unambiguous(texts: list[str]) -> pd.DatetimeIndex:
    """Parses texts whose year of four digits comes first or has a month's name. Others are NaT."""
    clear = [t if _YEAR_FIRST.match(t) or _MONTH_NAME.match(t[:60]) else "" for t in texts]
    times = pd.to_datetime(clear, format="ISO8601", utc=True, errors="coerce")
    if not times.hasnans:
        return times
    # pandas only warns when it drops a zone such as "EST", which would shift some rows by an hour.
    clear = ["" if re.search(r"\d\s*([AP]M\s*)?\b(?!UTC|GMT)[A-Z]{2,4}T$", t) else t for t in clear]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pd.to_datetime(clear, format="mixed", utc=True, errors="coerce")
