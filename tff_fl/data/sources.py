"""Tells a source's kind, and sends it to its reader."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_fl.choices import KERAS_DATA, is_built_in_data
from tff_fl.data import files
from tff_fl.data.checks import listed, refuse_given
from tff_fl.data.clients.dealing import Dealing, deal
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.pool import Pool
from tff_fl.data.clients.targets import checked_task
from tff_fl.data.folders import client_files, image_files, layout
from tff_fl.data.images import built_in, idx, keras_sets, leaf, npz
from tff_fl.data.images.pixels import prepare_images
from tff_fl.data.mapped import folder
from tff_fl.data.tables import table_file
from tff_fl.data.tables.column_roles import as_names
from tff_fl.data.tables.labelled_table import pool_table

_KINDS = (
    f"{listed(['digits', 'emnist', *KERAS_DATA])}, an .npz, a .csv, a folder of those or of images "
    "by class, or a folder of .npy, IDX or LEAF files"
)
_OF_TABLES = (
    "client_column",
    "label_column",
    "label_columns",
    "feature_columns",
    "decimal",
    "infinite_as_missing",
    "task",
)
_OPTIONS: dict[tuple[str, ...], tuple[str, ...]] = {
    layout.TABLES: (*_OF_TABLES, "encoding"),
    layout.ARCHIVES: ("task",),
    layout.IMAGES: ("image_size",),
}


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
    label_columns: Sequence[str] | None = None,
    task: str = "classification",
    feature_columns: Sequence[str] | None = None,
    scale_features: bool = True,
    scale_channels: bool = False,
    scale_targets: bool = True,
    decimal: str | None = None,
    infinite_as_missing: bool = False,
    encoding: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
) -> FederatedData:
    """Reads labelled images or table rows, and deals them to clients.

    Args:
      source: "digits", "emnist", "mnist", "fashion_mnist", "cifar10" or "cifar100", or a path:
        of an .npz or a CSV, of a folder with one of those for each client, of a folder of images
        by class, or of a folder of IDX, LEAF or .npy files. The last are memory-mapped.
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
      label_columns: Several of those, for a task other than classification.
      task: "classification", or for tables and .npz files "regression" or "multi_label".
      feature_columns: By default all other columns, less running numbers, dates and free text.
      scale_features: Standardises a table's features by their training mean and deviation.
      scale_channels: Likewise for each colour channel of images.
      scale_targets: Likewise for the targets of a regression.
      decimal: A table's decimal mark, "." or ",", where its numbers leave that open.
      infinite_as_missing: Reads a table's infinite features as missing, instead of refusing them.
      encoding: That of a table's files, such as "cp1252". By default UTF-8.
      image_size: Resizes image files to a square of so many pixels a side.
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
        bool(scale_targets),
    )
    if background not in (None, 0, 1):
        raise ValueError(f"background must be 0 or 1, not {background!r}.")
    reading = reader_options(
        only_digits=only_digits,
        client_column=client_column,
        label_column=label_column,
        label_columns=label_columns,
        task=checked_task(task),
        feature_columns=feature_columns,
        decimal=decimal,
        infinite_as_missing=infinite_as_missing,
        encoding=encoding,
        image_size=image_size,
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
        if "task" in pool.settings:
            refuse_given("any task but classification", only_digits=only_digits or None)
        prepare_images(pool, only_digits=only_digits, background=background)
    return deal(pool, options)


def reader_options(**given: Any) -> dict[str, Any]:
    """Those that decide what is read, with None for any but `only_digits` that is not given."""
    return (
        dict.fromkeys([*_OF_TABLES, "encoding", "image_size"])
        | given
        | {name: as_names(given.get(name)) for name in ("label_columns", "feature_columns")}
        | {"only_digits": bool(given["only_digits"])}
        | {"infinite_as_missing": bool(given["infinite_as_missing"]) or None}
    )


def read(source: str | os.PathLike[str], options: dict[str, Any]) -> Pool:
    """The examples as the source has them. `options` come from `reader_options`."""
    path = Path(source).expanduser()
    if is_built_in_data(source):
        _refuse_all_but(source, options)
        if source in KERAS_DATA:
            return keras_sets.read_keras_set(str(source))
        if source == "digits":
            return built_in.read_digits()
        return built_in.read_emnist(options["only_digits"])
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give {_KINDS}.")
    if path.is_dir():
        return _read_folder(path, options)
    if _is_table(path):
        return _read_tables(path, None, options)
    if path.suffix.lower() == ".npz":
        _refuse_all_but(path, options, layout.ARCHIVES)
        return npz.read_npz(path, options["task"])
    if files.plain_name(path).suffix.lower() == ".json":
        _refuse_all_but(path, options)
        return leaf.read_leaf(path)
    raise ValueError(
        f"{path} is of no kind that can be read; give {_KINDS}, or read it yourself and call "
        "tff_fl.data.from_arrays or from_frame."
    )


def usable(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """Those of another source's options that can apply to this one."""
    path = Path(source).expanduser()
    if is_built_in_data(source) or not path.exists():
        return {}
    if path.is_dir():
        is_whole = folder.is_converted(path) or _reader_of_whole_folder(path)
        found = None if is_whole else layout.find_layout(path, list(layout.files_under(path)))
        kind = found.suffixes if found else ()
    else:
        kind = layout.TABLES if _is_table(path) else (path.suffix.lower(),)
    return {name: value for name, value in options.items() if name in _OPTIONS.get(kind, ())}


def may_be_series_or_text(source: str | os.PathLike[str]) -> bool:
    path = Path(source).expanduser()
    return _is_table(path) or (path.is_dir() and bool(files.files_in(path, ".csv", ".tsv")))


def _is_table(path: Path) -> bool:
    return files.plain_name(path).suffix.lower() in table_file.SUFFIXES and path.is_file()


def _refuse_all_but(source: Any, options: dict[str, Any], kind: tuple[str, ...] = ()) -> None:
    used = _OPTIONS.get(kind, ())
    others = {name: value for name, value in options.items() if name not in (*used, "only_digits")}
    refuse_given(
        f"{source}, which is no folder of images", image_size=others.pop("image_size", None)
    )
    if task := others.pop("task", None):
        raise ValueError(
            f"task={task!r} needs a table or an .npz, and {source} is neither; save the arrays as "
            "an .npz, or pass them to tff_fl.data.from_arrays."
        )
    refuse_given(f"{source}, which is not a table", **others)


def _read_folder(path: Path, options: dict[str, Any]) -> Pool:
    if folder.is_converted(path):
        return folder.read_converted(path, options)
    if reader := _reader_of_whole_folder(path):
        _refuse_all_but(path, options)
        return reader(path)
    paths = list(layout.files_under(path))
    if not (found := layout.find_layout(path, paths)):
        raise ValueError(
            f"{path} holds {layout.contents(paths)}, and is of no kind that can be read; give "
            f"{_KINDS}, or {layout.OWN_READER}."
        )
    if found.suffixes == layout.TABLES:
        return _read_tables(path, found, options)
    _refuse_all_but(path, options, found.suffixes)
    if found.suffixes == layout.ARCHIVES:
        return client_files.joined_archives(found, options["task"])
    return image_files.read_images(found, options["image_size"])


def _reader_of_whole_folder(path: Path) -> Callable[[Path], Pool] | None:
    if idx.has_idx_files(path):
        return idx.read_idx_folder
    arrays = folder.arrays_in(path)
    # A JSON file beside the inputs describes them, and is not LEAF's.
    has_inputs = any(name in arrays for name in npz.INPUTS) and not (path / "train").is_dir()
    if (listings := leaf.files_of(path)) and not has_inputs:
        has_others = layout.has_data_files(path)
        if not has_others or any(map(leaf.has_users, listings)):
            return leaf.read_leaf
    return folder.read_own if arrays else None


def _read_tables(path: Path, found: layout.Layout | None, options: dict[str, Any]) -> Pool:
    _refuse_all_but(path, options, layout.TABLES)
    labels = options["label_columns"] or [options["label_column"] or "label"]
    named = [options["client_column"], *labels, *(options["feature_columns"] or ())]
    expected, encoding = [name for name in named if name is not None], options["encoding"]
    if found:
        client = options["client_column"]
        table = client_files.joined_table(found, expected, client, encoding or files.UTF_8)
    else:
        table = table_file.read_table(path, expected, encoding or files.UTF_8)
    pool = pool_table(table, **{name: options[name] for name in _OF_TABLES})
    pool.settings |= {"encoding": encoding} if encoding else {}
    return pool
