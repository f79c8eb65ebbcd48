"""Gives a table's columns the roles that labelled tables and time series share."""

from collections.abc import Collection, Sequence

import numpy as np

from tff_fl._internal.checks import listed
from tff_fl.data.decisions import Decisions
from tff_fl.data.options import Options
from tff_fl.data.tables.numeric import NumberReader
from tff_fl.data.tables.split_column import Split
from tff_fl.data.tables.table import Table, column_key

_COUNTER_NAMES = {"no", "no.", "nr", "#", "id", "idx", "index", "row", "rowid", "unnamed:0"}
USUAL_CLIENTS, USUAL_LABELS = ("client", "client_id"), ("label", "class", "target", "y")
_FEWEST_TO_TELL = 10


def find_or_default(table: Table, option: str, given: str | None, *usual: str) -> str | None:
    """Finds the column that `given` names, or else the one that has a `usual` name, if any."""
    if given is not None:
        return table.find(given, option)
    found = table.matching(*usual)
    if len(found) > 1:
        raise ValueError(f"{table.origin} has {listed(found)}; choose one with {option}.")
    return table.find(found[0], option) if found else None


def find_client_column(table: Table, given: str | None, of_schema: str | None) -> str | None:
    """Finds the column of clients. "" asks for none. A schema's of a usual name may be absent."""
    if given is None and of_schema is not None:
        is_usual = column_key(of_schema) in map(column_key, USUAL_CLIENTS)
        if of_schema and not is_usual and not table.matching(of_schema):
            raise ValueError(
                f"{table.origin} has no column {of_schema!r}, which names the clients in the "
                f"schema; set client_column to '' or to one of {listed(table.columns, 30)}."
            )
        given = of_schema if not of_schema or table.matching(of_schema) else None
    return None if given == "" else find_or_default(table, "client_column", given, *USUAL_CLIENTS)


def find_named(
    table: Table, option: str, given: list[str] | None, of_schema: Sequence[str], noun: str
) -> list[str]:
    """Finds the columns that the option or the schema names, in the schema's order."""
    found = [] if given is None else table.find_all(given, option)
    if not of_schema:
        return found
    if absent := [name for name in of_schema if not table.matching(name)]:
        raise ValueError(
            f"The schema has the {noun} {listed(absent, 5)}, and {table.origin} has only "
            f"{listed(table.columns, 30)}; give those columns the schema's names."
        )
    own = table.find_all(of_schema, "the schema's features" if noun == "features" else option)
    if found and set(found) != set(own):
        raise ValueError(
            f"{option} is {listed(found, 10)}, and the schema has {listed(of_schema, 10)}; leave "
            "the option out, or change the schema."
        )
    return own


def record_roles(
    decisions: Decisions,
    options: Options,
    client: str | None,
    split: Split,
    numbers: NumberReader,
    **settings: object,
) -> None:
    """Records how the clients, the split and the numbers were read, and any further `settings`."""
    as_missing = {"infinite_as_missing": numbers.infinite_as_missing or None}
    settings = {
        "client_column": "" if options.client_column == "" else client,
        **settings,
        "decimal": options.decimal,
        **as_missing,
        "split_column": options.split_column,
        "test_value": options.test_cell,
    }
    decisions.settings |= {option: value for option, value in settings.items() if value is not None}
    has_no_split = "" in (options.split_column, options.schema.split_column)
    decisions.schema_fields |= {
        "client_column": client,
        **as_missing,
        "split_column": "" if has_no_split else split.column,
        "test_value": split.test_value,
        "decimal": numbers.stated_mark,
    }


def refuse_overlap(option: str, columns: Sequence[str], taken: Collection[str | None]) -> None:
    if overlap := [name for name in columns if name in taken]:
        raise ValueError(f"The column {overlap[0]!r} has another role; remove it from {option}.")


def is_running_number(name: str, values: np.ndarray, groups: Sequence[np.ndarray]) -> bool:
    """Whether a column only counts rows. It would leak the file's order, often sorted by label.

    Such a column holds whole numbers that a client seldom repeats. It is named like a counter, or
    goes up by one, over the whole table or within the clients, in nine rows of ten.
    """
    present = values[~np.isnan(values)]
    if (present % 1 != 0).any():
        return False
    within = np.concatenate([np.diff(np.sort(values[rows])) for rows in groups])
    if np.sum(within == 0) > len(within) / 10:
        return False
    return column_key(name) in _COUNTER_NAMES or any(
        len(steps) >= _FEWEST_TO_TELL and np.mean(steps == 1) >= 0.9
        for steps in (within, np.diff(np.sort(present)))
    )


def left_out_notes(reasons: dict[str, str]) -> list[str]:
    if not reasons:
        return []
    shown = ", ".join(f"{name!r} ({reason})" for name, reason in reasons.items())
    return [f"Columns that are not features: {shown}. feature_columns overrides this choice."]
