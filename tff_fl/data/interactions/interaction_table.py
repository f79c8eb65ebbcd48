"""Finds the user, the item, the time and the side of the split in each row of a table."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from tff_fl._internal.checks import listed, refuse_given
from tff_fl.data.clients.names import POOLED, lookalike_notes, number_names
from tff_fl.data.decisions import Decisions
from tff_fl.data.options import Options
from tff_fl.data.series.series_files import SeriesFile, read_sides
from tff_fl.data.tables import column_roles, numeric, timestamps
from tff_fl.data.tables.table import Table, common_columns, join_tables

_USUAL_USERS, _USUAL_ITEMS = ("user", "user_id", *column_roles.USUAL_CLIENTS), ("item", "item_id")
_WHOLE_FLOAT = re.compile(r"\A(\d+)\.0\Z", re.ASCII)  # As pandas writes the ids beside a gap.
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d+")  # As a spreadsheet writes a long id.


@dataclasses.dataclass
class Interactions(Decisions):
    """A table's rows, less those that lack a user, an item or a time. Users and items are numbered.

    Attributes:
      times: Numbers that rise with the time, or None if the table has none.
      sides: `TRAIN`, `TEST` or `LEFT_OUT` for each row, or None if the table has no split.
    """

    origin: str
    users: np.ndarray
    user_names: tuple[str, ...]
    items: np.ndarray
    item_names: tuple[str, ...]
    times: np.ndarray | None
    sides: np.ndarray | None


def read_interactions(
    origin: str, files: Sequence[SeriesFile], item_column: str | None, options: Options
) -> Interactions:
    """Joins the files' rows. Without a column of users, each file of a folder is one user's."""
    tables, schema = [file.table for file in files], options.schema
    table = tables[0]
    if len(tables) > 1:
        table = join_tables(origin, tables, [t.origin for t in tables], common_columns(tables))
        table.notes = [note for each in tables for note in each.all_notes()]
    table = table.including([options.client_column, item_column, *(options.time_columns or ())])
    user = _find(table, "client_column", options.client_column, schema.client_column, _USUAL_USERS)
    item = _find(table, "item_column", item_column, schema.item_column, _USUAL_ITEMS)
    for option, noun, is_found in (
        ("client_column", "users", user or files[0].client != POOLED),
        ("item_column", "items", item),
    ):
        if not is_found:
            raise ValueError(
                f"{origin}: no column is known to hold the {noun}; choose {option} from "
                f"{listed(table.columns, 30)}."
            )
    assert item is not None
    column_roles.refuse_overlap("item_column", [item], [user])
    time, is_time_guessed = _find_time(table, options, [user, item])
    sides, split = read_sides(origin, files, [user, item, *time], (), options)

    file_of = np.repeat(np.arange(len(files)), list(map(len, tables)))
    table = dataclasses.replace(table, positions=np.arange(len(table)))
    for name, noun in (user, "a user"), (item, "an item"):
        if name:
            table = table.without(_lacks_id(table, name), f"without {noun} in {name!r}")
    for name in time:
        table = table.without(numeric.is_missing(table, name), f"without a time in {name!r}")
    if user:
        users, user_names = _numbered(table, user)
    else:
        of_files, user_names = number_names([file.client for file in files])
        users = of_files[file_of[table.positions]]
    times = date_format = None
    if time:
        times, date_format = timestamps.times_and_format(table, time, options)
    else:
        refuse_given(
            "a table without times", date_format=options.date_format, decimal=options.decimal
        )
    found = Interactions(
        origin,
        users,
        user_names,
        *_numbered(table, item),
        times,
        None if sides is None else sides[table.positions],
        notes=table.all_notes(),
    )

    split.record(found)
    found.notes += _spelling_notes("users", user_names) + _spelling_notes("items", found.item_names)
    if unused := [n for n in table.columns if n not in (user, item, *time, *split.columns)]:
        found.notes.append(f"Every row counts as an interaction, whatever its {listed(unused)}.")
    found.decided_by_all += ["which column is the time"] * is_time_guessed
    has_texts = any(table.columns[name].dtype.kind not in "biufM" for name in time)
    if has_texts and not date_format and any(timestamps.holds_dates(table, n) for n in time):
        found.decided_by_all.append("the date_format")
    roles = {"client_column": user, "item_column": item, "time_columns": tuple(time) or None}
    found.schema_fields |= roles | {
        "date_format": date_format,
        "split_column": "" if "" in (options.split_column, schema.split_column) else split.column,
        "test_value": split.test_value,
    }
    given = options.given("date_format", "decimal", "encoding") | {
        "time_columns": () if options.time_columns == [] else roles["time_columns"],
        "split_column": options.split_column,
        "test_value": options.test_cell,
    }
    found.settings |= {name: value for name, value in (roles | given).items() if value is not None}
    return found


def _find(
    table: Table, option: str, given: str | None, of_schema: str | None, usual: Sequence[str]
) -> str | None:
    """Finds the column that the option names, or the schema, or else the one of a usual name."""
    if given is None and of_schema and table.matching(of_schema):
        given = of_schema
    return None if given == "" else column_roles.find_or_default(table, option, given, *usual)


def _find_time(
    table: Table, options: Options, taken: Sequence[str | None]
) -> tuple[list[str], bool]:
    """Returns the columns of the time, if any, and whether they were guessed."""
    named, of_schema = options.time_columns, options.schema.time_columns
    if named is None and of_schema and all(map(table.matching, of_schema)):
        named = list(of_schema)
    if named is None:
        others = table.only(name for name in table.columns if name not in taken)
        found = timestamps.usual_time_columns(dataclasses.replace(others, aside={}))
        return found, bool(found)
    found = table.find_all(named, "time_columns") if named else []
    column_roles.refuse_overlap("time_columns", found, taken)
    return found, False


def _lacks_id(table: Table, name: str) -> np.ndarray:
    """Marks the empty cells. Among numbers "NA" is one too, but among words it may be a name."""
    are_numbers = numeric.column_kind(table, name) == "numbers"
    return numeric.is_missing(table, name) if are_numbers else table.is_blank(name)


def _numbered(table: Table, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns each row's place among the column's distinct ids, and those ids."""
    codes, texts = cells = table.cells(name)
    if rounded := next(filter(_ROUNDED.fullmatch, texts), None):
        raise ValueError(
            f"{table.where(cells.first_row(texts.index(rounded)), name)}: {rounded!r} is a rounded "
            "number, which may stand for several ids; export that column as text."
        )
    places, names = number_names([_WHOLE_FLOAT.sub(r"\1", text) for text in texts])
    return places[codes], names


def _spelling_notes(kind: str, names: Sequence[str]) -> list[str]:
    """Points out two names that may be one, such as "Cat" and "cat", or "007" and "7"."""
    known = set(names)
    for name in names:
        bare = unicodedata.normalize("NFKC", name).lstrip("0") or "0"
        if name.isdecimal() and name != bare and bare in known:
            return [f"{name!r} and {bare!r} count as two {kind}; spell them alike if they are one."]
    return lookalike_notes(kind, names)
