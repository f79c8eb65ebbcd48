"""Tells a source's kind, and sends it to its reader."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_fl.data import files
from tff_fl.data.checks import refuse_given
from tff_fl.data.clients.dealing import Dealing, deal
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.pool import Pool
from tff_fl.data.images import built_in, idx, leaf, npz
from tff_fl.data.images.pixels import prepare_images
from tff_fl.data.tables import table_file
from tff_fl.data.tables.column_roles import as_names
from tff_fl.data.tables.labelled_table import pool_table

_KINDS = "'digits', 'emnist', an .npz, a .csv, a folder of MNIST's IDX files or a LEAF folder"


def load(
    source: str | os.PathLike[str],
    *,
    only_digits: bool = False,
    partition: str | None = None,
    num_clients: int | None = None,
    dirichlet_alpha: float | None = None,
    background: int | None = None,
    validation_fraction: float = 0.0,
    client_column: str | None = None,
    label_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
    scale_features: bool = True,
    decimal: str | None = None,
    infinite_as_missing: bool = False,
    seed: int = 0,
) -> FederatedData:
    """Reads labelled images or table rows, and deals them to clients.

    Args:
      source: "digits", "emnist", or the path of an .npz, a CSV, a folder of MNIST's IDX files or a
        LEAF folder.
      only_digits: Keeps the images of classes 0 to 9.
      partition: "natural" (the default where the source names clients), "iid" (the default
        elsewhere), "dirichlet" or "shards".
      num_clients: For all partitions but the natural one. By default 20, or 100 from 10,000
        training examples on.
      dirichlet_alpha: The lower, the fewer clients share a class. By default 0.5.
      background: The value of blank pixels, 0 (the default) or 1, whichever the file has.
      validation_fraction: The share of the training clients to hold out.
      client_column: A table's column of client names. By default "client" or "client_id", if any.
      label_column: By default "label", "class", "target" or "y".
      feature_columns: By default all other columns, less running numbers, dates and free text.
      scale_features: Standardises a table's features by their training mean and deviation.
      decimal: A table's decimal mark, "." or ",", where its numbers leave that open.
      infinite_as_missing: Reads a table's infinite features as missing, instead of refusing them.
      seed: Decides the test split, the partition and the validation clients.

    Raises:
      ValueError, OSError: In one line, with the place, the cause and the fix. An option that does
        not apply to the source is an error.
    """
    options = Dealing(
        partition, num_clients, dirichlet_alpha, validation_fraction, scale_features, seed
    )
    if background not in (None, 0, 1):
        raise ValueError(f"background must be 0 or 1, not {background!r}.")
    path = Path(source).expanduser()
    if files.plain_name(path).suffix.lower() in table_file.SUFFIXES and path.is_file():
        refuse_given(f"the table {source}", only_digits=only_digits or None, background=background)
        named = [client_column, label_column or "label", *(as_names(feature_columns) or ())]
        table = table_file.read_table(path, [name for name in named if name is not None])
        columns = client_column, label_column, feature_columns
        return deal(pool_table(table, *columns, decimal, infinite_as_missing), options)

    if source not in ("digits", "emnist") and not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give {_KINDS}.")
    refuse_given(
        f"{source}, which is not a table",
        client_column=client_column,
        label_column=label_column,
        feature_columns=feature_columns,
        decimal=decimal,
        infinite_as_missing=infinite_as_missing or None,
    )
    if source == "digits":
        pool, blank = built_in.read_digits(), 0
    elif source == "emnist":
        pool, blank = built_in.read_emnist(only_digits), 1
    else:
        pool, blank = _read_path(path), None
    if pool.x.ndim == 2:
        refuse_given(
            f"{source}, which holds no images",
            only_digits=only_digits or None,
            background=background,
        )
        pool.x = pool.x.astype(np.float64, copy=False)
    else:
        prepare_images(pool, only_digits=only_digits, background=background, blank=blank)
    return deal(pool, options)


def _read_path(path: Path) -> Pool:
    if path.is_dir():
        if idx.has_idx_files(path):
            return idx.read_idx_folder(path)
        if leaf.is_leaf_folder(path):
            return leaf.read_leaf(path)
    elif path.suffix.lower() == ".npz":
        return npz.read_npz(path)
    elif files.plain_name(path).suffix.lower() == ".json":
        return leaf.read_leaf(path)
    raise ValueError(f"{path} is of no kind that can be read; give {_KINDS}.")
