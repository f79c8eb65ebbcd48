"""Reads tables of measurements as one row for each client and time, in order."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from tff_fl._internal.checks import listed, refuse_given
from tff_fl.data import copies
from tff_fl.data.clients.groups import Groups
from tff_fl.data.clients.names import lookalike_notes, number_names
from tff_fl.data.decisions import Decisions
from tff_fl.data.options import Options
from tff_fl.data.schemas.columns import Column, names_of
from tff_fl.data.series import series_files, time_order
from tff_fl.data.series.series_files import SeriesFile
from tff_fl.data.tables import column_roles, numeric, timestamps
from tff_fl.data.tables.table import Table, column_key, common_columns, own_name

_GUESSED_TIME, _GUESSED_FEATURES = "the time columns", "the features"

_COMPARED_STEPS = 4  # Single readings are often equal by chance, or rise through the same values.


class _Pieces:
    """`pieces` numbers the piece of each row of `tables`, from 0. No piece spans two tables."""

    def __init__(self, tables: list[Table], pieces: np.ndarray, options: Options) -> None:
        self.tables, self._options, self.reader = tables, options, numeric.NumberReader(options)
        groups = Groups.of_owners(pieces)
        starts = np.cumsum([0, *map(len, tables)])
        self._pieces = []
        for rows in groups.values():
            at = np.searchsorted(starts, rows[0], side="right") - 1
            is_whole = len(rows) == len(tables[at])  # Then it keeps the cells that it has parsed.
            self._pieces.append(tables[at] if is_whole else tables[at].take(rows - starts[at]))
        self._places = np.argsort(groups.rows)

    def numbers(self, names: list[str]) -> np.ndarray:
        """Reads these columns as float64 `[rows, columns]`."""
        parts = (
            self.reader.features(piece, piece.find_all(names, "feature_columns")).values()
            for piece in self._pieces
        )
        return np.concatenate([np.column_stack(list(part)) for part in parts])[self._places]

    def times(self, names: list[str]) -> np.ndarray:
        times = [
            timestamps.times_and_format(p, p.find_all(names, "time_columns"), self._options)[0]
            for p in self._pieces
        ]
        for piece, own in zip(self._pieces, times, strict=True):
            if own.dtype.kind != times[0].dtype.kind:
                raise ValueError(
                    f"{self._pieces[0].where(0)} and {piece.where(0)} give {listed(names)} as "
                    "dates in one and as plain numbers in the other; write both as dates."
                )
        return np.concatenate(times)[self._places]


@dataclasses.dataclass
class Readings(Decisions):
    """Rows sorted by client, then by time, with no time twice for a client."""

    origin: str
    owners: np.ndarray  # Positions in `client_names`.
    client_names: tuple[str, ...]
    times: np.ndarray
    has_times: bool  # Otherwise `times` counts the rows.
    fingerprinted_times: np.ndarray
    values: np.ndarray  # float64 [rows, columns], NaN where missing.
    sides: np.ndarray | None  # As in `series_files`.
    columns: list[str]
    features: list[str]
    targets: list[str]
    has_shared_files: bool  # Whether a file holds several clients.
    is_public: bool = False

    def places_of(self, names: Sequence[str]) -> list[int]:
        return [self.columns.index(name) for name in names]


def gather_readings(origin: str, files: list[SeriesFile], options: Options) -> Readings:
    """Joins the files' rows in order of client and time. Columns go by the first file's spelling.

    Each file has its own separator, decimal mark and order of dates. With `private`, each client
    of a file has its own too.
    """
    schema, decisions = options.schema, Decisions()
    notes, decided_by_all = decisions.notes, decisions.decided_by_all
    files, client, time, is_found_aside = _with_client_and_time(files, options, decided_by_all)
    if not time:
        refuse_given(f"{origin}, which has no time column", date_format=options.date_format)
    tables = [file.table for file in files]
    notes += [note for table in tables for note in table.all_notes()]
    owners, client_names = number_names(np.concatenate([_clients(file, client) for file in files]))
    notes += lookalike_notes("clients", client_names)

    features = _named(tables[0], "feature_columns", options.feature_columns, schema.features)
    targets = _named(tables[0], "target_columns", options.target_columns, schema.targets)
    sides, split = series_files.read_sides(
        origin, files, {client, *time}, features + targets, options
    )
    split.record(decisions)
    decided_by_all += [_GUESSED_FEATURES] * (not features)
    taken = [client, *time, *split.columns]

    in_files = np.arange(len(files)).repeat(list(map(len, tables)))
    holders = np.unique(in_files * len(client_names) + owners, return_inverse=True)[1]
    pieces = _Pieces(tables, holders if options.private else in_files, options)
    features, columns, values = _read_values(pieces, taken, features, targets, owners, notes)
    targets = targets or features

    steps = time_order.count_steps(owners)
    times = pieces.times(time) if time else steps
    if not time:
        notes.append("There is no time column, so rows are taken as even steps, in their order.")
    elif times.dtype.kind == "f":
        notes.append(f"The times in {time[0]!r} are taken as plain numbers, not as dates.")
    elif is_found_aside:
        notes.append(f"The dates in {time[0]!r} are taken as the time.")
    order = time_order.in_order(tables, owners, times, values, sides, notes)
    if options.time_columns is None and (not time or _GUESSED_TIME in decided_by_all):
        time_order.check_unused_dates(tables, time, times, owners, order)
    if (len(files) > 1 or sides is not None) and options.refuses_copies:
        others = [name for name in common_columns(tables) if name not in taken + columns]
        if _GUESSED_FEATURES in decided_by_all:  # Then the rest are running numbers or text.
            others = []
        compared = _with_unused_numbers(values, tables, others)
        _refuse_repeated_readings(origin, tables, in_files, owners, sides, compared, order)

    # Stored runs know such a series as one without times, so its settings and digest stay so.
    only_confirms = is_found_aside and np.array_equal(order, np.argsort(owners, kind="stable"))
    if time or schema.earlier_rules:
        values, times, steps = values[order], times[order], steps[order]
    else:
        missing = time_order.missing_after(files, owners)[order]
        is_missing = np.diff(np.repeat(order, 1 + missing), prepend=-1) == 0
        order = order.repeat(1 + missing)
        values = np.where(is_missing[:, None], np.nan, values[order])
        times = time_order.count_steps(owners[order])
    used = {
        "time_columns": tuple(time) if time and not only_confirms else None,
        "feature_columns": tuple(features),
        "target_columns": tuple(targets),
        "date_format": options.date_format,
        "keep_repeats": options.keep_repeats,
    }
    column_roles.record_roles(decisions, options, client, split, pieces.reader, **used)
    decisions.schema_fields["time_columns"] = tuple(time) or None
    decisions.schema_fields["date_format"] = options.date_format or schema.date_format
    return Readings(
        origin=origin,
        owners=owners[order],
        client_names=client_names,
        times=times,
        has_times=bool(time),
        fingerprinted_times=steps if only_confirms else times,
        values=values,
        sides=None if sides is None else sides[order],
        columns=columns,
        features=features,
        targets=targets,
        has_shared_files=int(holders.max()) >= len(files),
        **vars(decisions),
    )


def _with_client_and_time(
    files: list[SeriesFile], options: Options, decided_by_all: list[str]
) -> tuple[list[SeriesFile], str | None, list[str], bool]:
    """Finds the columns of the client and the time, and drops the rows that lack either.

    The last result says whether the time's column had no name.
    """
    first, time, schema = files[0].table, options.time_columns, options.schema
    if time is None and schema.time_columns:
        has_all = all(map(first.including(first.aside).matching, schema.time_columns))
        time = list(schema.time_columns) if has_all else None
    if time is None:
        time = timestamps.usual_time_columns(first)
        decided_by_all += [_GUESSED_TIME] * bool(time)
    is_found_aside = options.time_columns is None and any(name in first.aside for name in time)
    wanted = [options.client_column or schema.client_column, *time]
    files = [file._replace(table=file.table.including(wanted)) for file in files]
    first = files[0].table
    time = first.find_all(time, "time_columns") if time or options.time_columns == [] else []
    # Where the paths name the clients, the column that did so in another source may be absent.
    of_schema = schema.client_column if len(files) == 1 or first.matching(wanted[0] or "") else None
    client = column_roles.find_client_column(first, options.client_column, of_schema)
    if options.client_column is None and client is None:
        is_uneven = any(file.table.matching(*column_roles.USUAL_CLIENTS) for file in files)
        decided_by_all += ["the column of clients"] * is_uneven

    def complete_rows(file: SeriesFile) -> SeriesFile:
        table = file.table
        for name in time:
            name = table.find(name, "time_columns")
            table = table.without(numeric.is_missing(table, name), f"without a time in {name!r}")
        if client is not None:
            name = table.find(client, "client_column")
            table = table.without(table.is_blank(name), f"without a client in {name!r}")
        return file._replace(table=table)

    return list(map(complete_rows, files)), client, time, is_found_aside


def _clients(file: SeriesFile, column: str | None) -> np.ndarray:
    if column is None:
        return np.full(len(file.table), file.client, object)
    return file.table.cells(file.table.find(column, "client_column")).by_row()


def _named(
    table: Table, option: str, given: list[str] | None, of_schema: Sequence[Column] | None
) -> list[str]:
    wanted = names_of(of_schema) or []
    if of_schema and (not wanted or any(column.categories for column in of_schema)):
        raise ValueError(
            "The schema is not one of a series, whose features and targets are named columns of "
            "numbers; give that of a forecasting run."
        )
    return column_roles.find_named(table, option, given, wanted, "columns")


def _read_values(
    pieces: _Pieces,
    taken: list[str | None],
    features: list[str],
    targets: list[str],
    owners: np.ndarray,
    notes: list[str],
) -> tuple[list[str], list[str], np.ndarray]:
    """The features, which are chosen if none are given; all columns in use; and their values."""
    is_named, reasons = bool(features), dict[str, str]()
    if not is_named:
        features, reasons = _numeric_columns(pieces.tables, taken)
    column_roles.refuse_overlap("feature_columns", features, taken)
    column_roles.refuse_overlap("target_columns", targets, taken)
    if not features:
        origin = pieces.tables[0].origin
        raise ValueError(f"{origin} has no column of numbers besides the time; add one.")
    columns = features + [name for name in targets if name not in features]
    values = pieces.numbers(columns)
    if not is_named:
        groups = list(Groups.of_owners(owners).values())
        counters = [
            name
            for name, column in zip(columns, values.T, strict=True)
            if name not in targets and column_roles.is_running_number(name, column, groups)
        ]
        if len(counters) < len(features):
            reasons |= dict.fromkeys(counters, "a running number")
            values = values[:, [name not in counters for name in columns]]
            columns, features = ([n for n in ns if n not in counters] for ns in (columns, features))
        notes += column_roles.left_out_notes(reasons)
    return features, columns, values


def _numeric_columns(
    tables: list[Table], taken: list[str | None]
) -> tuple[list[str], dict[str, str]]:
    """The columns that hold numbers in any file, and why the others are left out."""
    numbers, reasons = [], {}
    for name in tables[0].columns:
        if name not in taken:
            kinds = {
                numeric.column_kind(
                    t, name if name in t.columns else t.find(name, "feature_columns")
                )
                for t in tables
            }
            if "numbers" in kinds:
                numbers.append(name)
            else:
                reasons[name] = next((k for k in ("text", "nested") if k in kinds), "empty")
    known = set(map(column_key, tables[0].columns))
    for table in tables[1:]:
        extra = [name for name in table.columns if column_key(name) not in known]
        reasons |= dict.fromkeys(extra, f"not in {tables[0].origin}")
    return numbers, reasons


def _with_unused_numbers(values: np.ndarray, tables: list[Table], names: list[str]) -> np.ndarray:
    """Appends unused columns, which tell apart clients that share others, such as the weather."""
    columns = [values]
    for name in names:
        parts = [table.floats(own_name(table, name) or name) for table in tables]
        if len(numbers := [part for part in parts if part is not None]) == len(parts):
            columns.append(np.concatenate(numbers))
    return np.column_stack(columns)


def _refuse_repeated_readings(
    origin: str,
    tables: list[Table],
    in_files: np.ndarray,
    owners: np.ndarray,
    sides: np.ndarray | None,
    values: np.ndarray,
    order: np.ndarray,
) -> None:
    """Refuses files or sides that hold the same runs of readings. `order` lists the rows in use."""
    sides = np.full(len(owners), series_files.TRAIN) if sides is None else sides
    order = order[sides[order] != series_files.LEFT_OUT]
    if len(order) < _COMPARED_STEPS:
        return
    runs = np.lib.stride_tricks.sliding_window_view(order, _COMPARED_STEPS)
    for part in in_files, owners, sides:
        runs = runs[part[runs[:, 0]] == part[runs[:, -1]]]
    names = np.array(
        [os.path.relpath(t.origin, origin) if len(tables) > 1 else "the series" for t in tables],
        object,
    )
    firsts = runs[:, 0]
    keys = copies.keys_of(values)[runs]
    copies.refuse_copies(
        origin, names[in_files[firsts]], keys, is_test=sides[firsts] == series_files.TEST
    )
