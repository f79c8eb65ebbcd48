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
_CLIENTS = ("client_index", "client", "clients", "client_id")
OPTIONAL = (*_CLIENTS, "client_ids", "is_test", "class_names")
_KERAS_NAMES = ("x_train", "x_test", "y_train", "y_test")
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


def read_npz(path: Path) -> Pool:
    return pool_arrays(path, _read_arrays(path))


def pool_arrays(path: Path, arrays: dict[str, np.ndarray]) -> Pool:
    """Gives each array the role that its name says."""
    found = listed(arrays)

    def take(*names: str) -> np.ndarray | None:
        return next((arrays.pop(name) for name in names if name in arrays), None)

    if all(name in arrays for name in _KERAS_NAMES):
        pool = _join_halves(path, *(arrays.pop(name) for name in _KERAS_NAMES))
    else:
        x, y = take(*INPUTS), take(*LABELS)
        if x is None or y is None:
            raise ValueError(
                f"{path} holds the arrays {found}; name the inputs 'pixels' and the labels 'label'."
            )
        pool = Pool(str(path), x, y)
        if (is_test := take("is_test")) is not None:
            pool.mark_test(is_test)

    if (clients := take(*_CLIENTS)) is not None:
        pool.assign_clients(clients)
        if clients.dtype.kind in "iuf" and (names := take("client_ids")) is not None:
            _name_clients(pool, clients, names.reshape(-1))
    elif (clients := take("client_ids")) is not None:
        pool.assign_clients(clients)
    class_names = take("class_names")
    pool.classify(None if class_names is None else class_names.reshape(-1).tolist())
    if arrays:
        pool.notes.append(f"Arrays of {path} that are not used: {listed(arrays)}.")
    return pool


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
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
) -> Pool:
    train, test = Pool(str(path), x_train, y_train), Pool(str(path), x_test, y_test)
    if (x_train.shape[1:], x_train.dtype, y_train.shape[1:]) != (
        x_test.shape[1:],
        x_test.dtype,
        y_test.shape[1:],
    ):
        raise ValueError(
            f"{path}: the training and test arrays differ in shape or type; align them."
        )
    pool = Pool(str(path), np.concatenate([train.x, test.x]), np.concatenate([train.y, test.y]))
    pool.mark_test(np.arange(len(pool.x)) >= len(train.x))
    return pool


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
