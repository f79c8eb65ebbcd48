"""Tells a source's kind, and sends it to its reader."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_fl.data import files
from tff_fl.data.checks import refuse_given
from tff_fl.data.clients.dealing import Dealing, deal
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.pool import Pool
from tff_fl.data.images import built_in, idx, leaf, npz
from tff_fl.data.images.pixels import prepare_images
from tff_fl.data.mapped import folder
from tff_fl.data.tables import table_file
from tff_fl.data.tables.column_roles import as_names
from tff_fl.data.tables.labelled_table import pool_table

_KINDS = "'digits', 'emnist', an .npz, a .csv, or a folder of .npy, IDX or LEAF files"


def load(
    source: str | os.PathLike[str],
    *,
    only_digits: bool = False,
    partition: str | None = None,
    num_clients: int | None = None,
    dirichlet_alpha: float | None = None,
    test_by_client: bool = False,
    test_clients: int | None = None,
    background: int | None = None,
    validation_fraction: float = 0.0,
    client_column: str | None = None,
    label_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
    scale_features: bool = True,
    scale_channels: bool = False,
    decimal: str | None = None,
    infinite_as_missing: bool = False,
    seed: int = 0,
) -> FederatedData:
    """Reads labelled images or table rows, and deals them to clients.

    Args:
      source: "digits", "emnist", or the path of an .npz, a CSV, a folder of MNIST's IDX files, a
        LEAF folder, or a folder of .npy arrays, which are memory-mapped.
      only_digits: Keeps the images of classes 0 to 9.
      partition: "natural" (the default where the source names clients), "iid" (the default
        elsewhere), "dirichlet" or "shards".
      num_clients: For all partitions but the natural one. By default 20, or 100 from 10,000
        training examples on.
      dirichlet_alpha: The lower, the fewer clients share a class. By default 0.5.
      test_by_client: For all partitions but the natural one. Deals the test examples to the clients
        too, in each one's own class proportions.
      test_clients: Keeps the test examples of only so many clients, which the seed draws.
      background: The value of blank pixels, 0 (the default) or 1, whichever the file has.
      validation_fraction: The share of the training clients to hold out.
      client_column: A table's column of client names. By default "client" or "client_id", if any.
      label_column: By default "label", "class", "target" or "y".
      feature_columns: By default all other columns, less running numbers, dates and free text.
      scale_features: Standardises a table's features by their training mean and deviation.
      scale_channels: Likewise for each colour channel of images.
      decimal: A table's decimal mark, "." or ",", where its numbers leave that open.
      infinite_as_missing: Reads a table's infinite features as missing, instead of refusing them.
      seed: Decides the test split, the partition and the validation clients.

    Raises:
      ValueError, OSError: In one line, with the place, the cause and the fix. An option that does
        not apply to the source is an error.
    """
    options = Dealing(
        partition,
        num_clients,
        dirichlet_alpha,
        test_by_client,
        validation_fraction,
        scale_features,
        seed,
        scale_channels,
        test_clients,
    )
    if background not in (None, 0, 1):
        raise ValueError(f"background must be 0 or 1, not {background!r}.")
    reading = reader_options(
        only_digits, client_column, label_column, feature_columns, decimal, infinite_as_missing
    )
    if _is_table(Path(source).expanduser()):
        refuse_given(f"the table {source}", only_digits=only_digits or None, background=background)
    pool = read(source, reading)
    if pool.x.ndim == 2:
        refuse_given(
            f"{source}, which holds no images",
            only_digits=only_digits or None,
            background=background,
        )
        if not pool.mapped:
            pool.x = pool.x.astype(np.float64, copy=False)
    else:
        prepare_images(pool, only_digits=only_digits, background=background)
    return deal(pool, options)


def reader_options(
    only_digits: bool,
    client_column: str | None,
    label_column: str | None,
    feature_columns: Sequence[str] | None,
    decimal: str | None,
    infinite_as_missing: bool,
) -> dict[str, Any]:
    """Those that decide what is read, with None for a table's option that is not given."""
    return {
        "only_digits": bool(only_digits),
        "client_column": client_column,
        "label_column": label_column,
        "feature_columns": as_names(feature_columns),
        "decimal": decimal,
        "infinite_as_missing": bool(infinite_as_missing) or None,
    }


def read(source: str | os.PathLike[str], options: dict[str, Any]) -> Pool:
    """The examples as the source has them. `options` come from `reader_options`."""
    path = Path(source).expanduser()
    of_table = {name: value for name, value in options.items() if name != "only_digits"}
    if _is_table(path):
        named = [options["client_column"], options["label_column"] or "label"]
        named += options["feature_columns"] or ()
        table = table_file.read_table(path, [name for name in named if name is not None])
        return pool_table(table, **of_table)
    is_built_in = source in ("digits", "emnist")
    if not is_built_in and not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give {_KINDS}.")
    if not is_built_in and folder.is_converted(path):
        return folder.read_converted(path, options)
    refuse_given(f"{source}, which is not a table", **of_table)
    if source == "digits":
        return built_in.read_digits()
    if source == "emnist":
        return built_in.read_emnist(options["only_digits"])
    return _read_path(path)


def may_be_series_or_text(source: str | os.PathLike[str]) -> bool:
    path = Path(source).expanduser()
    return _is_table(path) or (path.is_dir() and bool(files.files_in(path, ".csv", ".tsv")))


def _is_table(path: Path) -> bool:
    return files.plain_name(path).suffix.lower() in table_file.SUFFIXES and path.is_file()


def _read_path(path: Path) -> Pool:
    if path.is_dir():
        if idx.has_idx_files(path):
            return idx.read_idx_folder(path)
        arrays = folder.arrays_in(path)
        # A JSON file beside the inputs describes them, and is not LEAF's.
        has_inputs = any(name in arrays for name in npz.INPUTS) and not (path / "train").is_dir()
        if leaf.is_leaf_folder(path) and not has_inputs:
            return leaf.read_leaf(path)
        if arrays:
            return folder.read_own(path)
    elif path.suffix.lower() == ".npz":
        return npz.read_npz(path)
    elif files.plain_name(path).suffix.lower() == ".json":
        return leaf.read_leaf(path)
    raise ValueError(f"{path} is of no kind that can be read; give {_KINDS}.")
