"""Finds the files of series or interactions, and the clients and the split that they give."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tff_fl.data import files
from tff_fl.data.clients.names import POOLED
from tff_fl.data.folders import listing, shards
from tff_fl.data.folders.listing import read_entries
from tff_fl.data.options import Options
from tff_fl.data.tables.split_column import Split, may_mark_a_split, read_split
from tff_fl.data.tables.table import Table, join_tables, own_name, tidy
from tff_fl.data.tables.table_file import read_table

TRAIN, TEST, LEFT_OUT = range(3)  # The sides of a row.


class SeriesFile(NamedTuple):
    """The rows of a file or a frame."""

    client: str  # Whose they are, unless a column says otherwise.
    table: Table
    is_test: bool | None = None  # None unless the paths give a split.


def read_files(path: Path, expected: Sequence[str], options: Options) -> list[SeriesFile]:
    """Reads one file, or those of a folder, with the training files first."""
    encoding, earlier_rules = options.text_encoding, options.schema.earlier_rules
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist; give a CSV or Parquet file, or a folder of them."
        )
    if path.is_file():  # Its client is not named after it, so the file may move.
        return [SeriesFile(POOLED, read_table(path, expected, encoding))]
    paths = list(listing.files_under(path))
    kind = listing.TABLES if earlier_rules else _kind(path, paths)
    tables = [each for each in paths if listing.suffix_of(each) in kind]
    if kind == listing.PARQUET and shards.find_shards(path, tables, paths):
        found = listing.list_folder(path, tables)
    else:
        found = None if earlier_rules else _split_listing(path, tables)
    if not found:
        named = _by_client(path, kind).items()
        return [SeriesFile(client, read_table(file, expected, encoding)) for client, file in named]
    clients = listing.clients_of(found) or [POOLED] * len(found.entries)
    client_of = {each.path: name for each, name in zip(found.entries, clients, strict=True)}
    has_split = len(set(found.is_test or ())) == 2
    entries = sorted(found.entries, key=lambda each: each.split == "test")
    read = read_entries(entries, expected, encoding)
    read_all = [
        SeriesFile(client_of[e.path], read[e.path], e.split == "test" if has_split else None)
        for e in entries
        if e.path in read
    ]
    read_all[0].table.notes[:0] = ["The paths give the split."] * has_split + found.notes
    return read_all


def _kind(folder: Path, paths: Sequence[Path]) -> tuple[str, ...]:
    """The commoner of CSV and Parquet. The folder's own files count before those further down."""
    kinds = listing.TABLES, listing.PARQUET
    own = files.files_in(folder, *listing.TABLES, *listing.PARQUET)
    return listing.commonest_kind([*(own or paths), *filter(shards.is_counted, paths)], kinds)


def _split_listing(folder: Path, tables: Sequence[Path]) -> listing.Listing | None:
    """Lists the files if their paths give a split. Other tables in further folders are ignored."""
    entries = [listing.entry_of(folder, path, is_named=True) for path in tables]
    plain = [each for each in entries if not each.split and each.path.parent == folder]
    sided, known = [each for each in entries if each.split], {(), *(each.names for each in plain)}
    has_both_sides = {each.split == "train" for each in sided} == {True, False}
    if sided and not has_both_sides and not any(each.names in known for each in sided):
        return None  # A station may be called Val Gardena.
    found = listing.list_folder(folder, sorted(each.path for each in plain + sided))
    return found if found and len(set(found.is_test or ())) == 2 else None


def _by_client(folder: Path, kind: tuple[str, ...]) -> dict[str, Path]:
    paths = files.files_in(folder, *kind)
    if not paths and files.files_in(folder, ".npy"):
        raise ValueError(
            f"{folder} holds .npy arrays, and time series are read only from CSV and Parquet."
        )
    if not paths:
        raise FileNotFoundError(f"{folder} holds no .csv or .parquet file; add one per client.")
    named: dict[str, Path] = {}
    for file in paths:
        name = tidy(files.plain_name(file).stem)
        if named.setdefault(name, file) != file:
            raise ValueError(f"{named[name]} and {file} have the same name; remove one.")
    return named


def read_sides(
    origin: str,
    files: Sequence[SeriesFile],
    taken: Collection[str | None],
    features: Sequence[str],
    options: Options,
) -> tuple[np.ndarray | None, Split]:
    """Finds each row's side, or None without a split, and the columns that only mark one."""
    schema, split_column = options.schema, options.split_column
    if schema.earlier_rules:
        return None, Split()
    tables = [file.table for file in files]
    by_paths = files[0].is_test is not None and not split_column
    named = "" if by_paths else split_column
    table = tables[0]
    if len(tables) > 1:
        table = _joined_candidates(origin, tables, schema.split_column if named is None else named)
    split = read_split(table, taken, named, options.test_cell, schema, features)
    if by_paths:
        is_test = np.repeat([file.is_test for file in files], list(map(len, tables)))
        return np.where(is_test, TEST, TRAIN), split
    if split.is_test is None:
        return None, split
    sides = np.where(split.is_test, TEST, TRAIN)
    if split.is_left_out is not None:
        sides[split.is_left_out] = LEFT_OUT
    return sides, split


def _joined_candidates(origin: str, tables: Sequence[Table], named: str | None) -> Table:
    """The columns that may mark a split, since one file may well hold only one side."""
    candidates: dict[str, None] = {}
    for table in tables:
        for name in table.columns:
            is_named = bool(named) and name in table.matching(named or "")
            if not (is_named or may_mark_a_split(name, ()) or table.floats(name) is None):
                continue
            lacking = next((t for t in tables if not own_name(t, name)), None)
            alone = table.only([name])
            if lacking is None:
                candidates[own_name(tables[0], name) or name] = None
            elif is_named or (named is None and read_split(alone).is_test is not None):
                raise ValueError(
                    f"{table.origin} marks its test rows in the column {name!r}, which "
                    f"{lacking.origin} lacks; add it there, or set split_column=''."
                )
    return join_tables(origin, tables, [table.origin for table in tables], list(candidates))
