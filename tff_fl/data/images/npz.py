"""Reads NumPy's .npz archives."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from tff_fl.data import files
from tff_fl.data.checks import first_line, listed
from tff_fl.data.clients.labels import check_indices
from tff_fl.data.clients.names import number_clients
from tff_fl.data.clients.pool import Pool

INPUTS, LABELS = ("pixels", "images", "x"), ("label", "labels", "y")
CLIENT_NAMES = ("client", "clients", "client_id")
_CLIENTS = ("client_index", *CLIENT_NAMES)
OPTIONAL = (*_CLIENTS, "client_ids", "is_test", "class_names")
VALIDATION_NOTE = (
    "The source's validation examples are left out. validation_fraction holds out clients instead."
)
_BY_SPLIT = (("x_{}", "y_{}"), ("{}_images", "{}_labels"))  # Keras's names, and MedMNIST's.
# What zipfile and NumPy raise on damaged members and headers. RuntimeError means a password.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    MemoryError,
    RuntimeError,
    ValueError,
)


def read_npz(path: Path, task: str | None = None) -> Pool:
    return pool_arrays(path, read_arrays(path), task)


def in_usual_names(
    path: Path, arrays: dict[str, np.ndarray], notes: list[str]
) -> dict[str, np.ndarray]:
    """Takes over `arrays`, and calls all inputs `x`, all labels `y`, and any split `is_test`."""
    for patterns in _BY_SPLIT:
        names = [pattern.format(split) for pattern in patterns for split in ("train", "test")]
        if all(name in arrays for name in names):
            joined = _join_halves(path, *map(arrays.pop, names))
            if [arrays.pop(n) for pattern in patterns if (n := pattern.format("val")) in arrays]:
                notes.append(VALIDATION_NOTE)
            return {n: a for n, a in arrays.items() if n != "is_test"} | joined
    x, y = (next((name for name in names if name in arrays), None) for names in (INPUTS, LABELS))
    if x is None or y is None:
        raise ValueError(
            f"{path} holds the arrays {listed(arrays)}; name the inputs 'pixels' and the labels "
            "'label', or, to keep a split, 'x_train', 'y_train', 'x_test' and 'y_test', or pass "
            "them to tff_fl.data.from_arrays."
        )
    found = {"x": arrays.pop(x), "y": arrays.pop(y)}
    return arrays | found


def pool_arrays(path: Path, arrays: dict[str, np.ndarray], task: str | None = None) -> Pool:
    """Gives each array the role that its name says."""
    notes: list[str] = []
    arrays = in_usual_names(path, arrays, notes)

    def take(*names: str) -> np.ndarray | None:
        return next((arrays.pop(name) for name in names if name in arrays), None)

    pool = Pool(str(path), arrays.pop("x"), arrays.pop("y"), notes=notes)
    if (is_test := take("is_test")) is not None:
        pool.mark_test(is_test)
    if (clients := take(*_CLIENTS)) is not None:
        pool.assign_clients(clients)
        if clients.dtype.kind in "iuf" and (names := take("client_ids")) is not None:
            _name_clients(pool, clients, names.reshape(-1))
    elif (clients := take("client_ids")) is not None:
        pool.assign_clients(clients)
    if task:
        pool.take_targets(task)
    else:
        class_names = take("class_names")
        pool.classify(None if class_names is None else class_names.reshape(-1).tolist())
    if arrays:
        pool.notes.append(f"Arrays of {path} that are not used: {listed(arrays)}.")
    return pool


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            size = sum(member.file_size for member in members)
            for member in members if size <= files.MAX_ARRAY_BYTES else ():
                with archive.open(member) as file:
                    name = member.filename.removesuffix(".npy").lower()
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{path}: the array {name!r} holds pickled objects, which are never loaded; "
                "save it as numbers or with astype(str)."
            ) from error
        raise ValueError(
            f"{path} is truncated, damaged or not an .npz ({first_line(error)}); "
            "copy or save it again."
        ) from error
    files.check_size(path, size, files.MAX_ARRAY_BYTES)
    return arrays


def _join_halves(
    path: Path, x_train: np.ndarray, x_test: np.ndarray, y_train: np.ndarray, y_test: np.ndarray
) -> dict[str, np.ndarray]:
    train, test = Pool(str(path), x_train, y_train), Pool(str(path), x_test, y_test)
    if (x_train.shape[1:], x_train.dtype, y_train.shape[1:]) != (
        x_test.shape[1:],
        x_test.dtype,
        y_test.shape[1:],
    ):
        raise ValueError(
            f"{path}: the training and test arrays differ in shape or type; align them."
        )
    x, y = np.concatenate([train.x, test.x]), np.concatenate([train.y, test.y])
    return {"x": x, "y": y, "is_test": np.arange(len(x)) >= len(train.x)}


def _name_clients(pool: Pool, indices: np.ndarray, names: np.ndarray) -> None:
    check_indices(indices, pool.where, "client_index")
    if indices.max() >= len(names):
        raise ValueError(
            f"{pool.origin}: client_index reaches {indices.max()} but client_ids has only "
            f"{len(names)} names; name every client."
        )
    positions, pool.client_names = number_clients(names)
    if len(pool.client_names) < len(names):
        raise ValueError(f"{pool.origin}: client_ids repeats a name; give each client its own.")
    pool.owners = positions[indices.astype(np.int64, copy=False)]
