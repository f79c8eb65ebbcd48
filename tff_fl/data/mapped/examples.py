"""Examples that stay in memory-mapped .npy files, and are brought to their form when taken."""

import dataclasses
import functools
import hashlib
import socket
import tokenize
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tff_fl._internal.checks import first_line
from tff_fl.data.clients.examples import as_model_input
from tff_fl.data.clients.labels import encode_labels
from tff_fl.data.clients.scaling import Scaling

# Stamps and fingerprints are stored, so these two are part of the format.
_PIECES, _PIECE_BYTES = 256, 4096


class Stamp(NamedTuple):
    modified: int  # In nanoseconds.
    sample: str  # A digest of the file's size and of evenly spaced pieces.
    sha256: str | None = None  # Of the whole file, if the converter wrote it.


class ArrayFile:
    """It pickles as its path and its stamp."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.array = _map(path)
        self.stamp = Stamp(path.stat().st_mtime_ns, _sample_digest(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.stamp)

    def confirm(self, expected: Stamp) -> bool:
        """Tells whether the file has this stamp. It is read whole only if its time differs."""
        if self.stamp.sample != expected.sample:
            return False
        if self.stamp.modified != expected.modified and (
            expected.sha256 is None or whole_digest(self.path) != expected.sha256
        ):
            return False
        self.stamp = self.stamp._replace(sha256=expected.sha256)
        return True

    @property
    def identity(self) -> str:
        return self.stamp.sha256 or f"{self.stamp.sample} at {self.stamp.modified}"


def whole_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**22):
            digest.update(piece)
    return digest.hexdigest()


def _sample_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for piece in range(_PIECES):
            file.seek(max(0, size - _PIECE_BYTES) * piece // (_PIECES - 1))
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()


def _map(path: Path) -> np.ndarray:
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, tokenize.TokenError) as error:
        if "Python objects" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, which are never loaded; "
                "save it as numbers or with astype(str)."
            ) from error
        raise ValueError(
            f"{path} is truncated, damaged or not an .npy ({first_line(error)}); "
            "copy or save it again."
        ) from error
    if surplus := path.stat().st_size - mapped.offset - mapped.nbytes:
        raise ValueError(
            f"{path} has {surplus:,} bytes beyond its array of shape {mapped.shape}, as when "
            "several are saved to one file; write one array, with np.lib.format.open_memmap."
        )
    return np.asarray(mapped)


def _reopen(path: Path, stamp: Stamp) -> ArrayFile:
    machine = f"the machine {socket.gethostname()}"
    fix = f"give every machine {path.parent} under that path, shared or copied with rsync -a"
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist on {machine}; {fix}.")
    file = ArrayFile(path)
    if not file.confirm(stamp):
        what = "content" if stamp.sha256 else "content or time of modification"
        raise ValueError(
            f"{path} on {machine} differs in {what} from the file that was loaded; {fix}."
        )
    return file


class Form(Protocol):
    """What is done to inputs: to all at once in memory, and to those taken from a file."""

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Returns `x` as uint8 pixels or float32. It may overwrite `x`."""

    def objection(self, x: np.ndarray) -> str | None:
        """Gives the cause and the fix, if `x` contradicts what was assumed without reading it."""

    def content(self) -> list[np.ndarray]:
        """Returns the arrays that `apply` depends on, for a fingerprint."""


@dataclasses.dataclass(frozen=True)
class Files:
    x: ArrayFile
    y: ArrayFile
    given_class_names: tuple[str, ...] | None
    is_converted: bool  # Then `y` holds the classes' indices.
    class_places: np.ndarray | None = None  # Of the files' classes among a schema's.


@dataclasses.dataclass(frozen=True)
class MappedInputs:
    """Indexed by rows, it gives what `StoredExamples.x` would hold."""

    file: ArrayFile
    form: Form

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        # Unlike `take`, indexing never copies a whole array that is in Fortran order.
        x = np.ascontiguousarray(self.file.array[rows])
        if len(x) and (objection := self.form.objection(x)):
            at = next((at for at in range(len(x)) if self.form.objection(x[at : at + 1])), 0)
            row = (rows.start or 0) + at if isinstance(rows, slice) else rows[at]
            raise ValueError(f"{self.file.path}, example {row}: {objection}.")
        return self.form.apply(x)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.file.array), *self[:0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self[:0].dtype


class MappedExamples:
    """It pickles as paths, without inputs or labels."""

    def __init__(
        self,
        files: Files,
        form: Form,
        y: np.ndarray,
        channels: Scaling | None = None,
        to_255: bool = False,
    ) -> None:
        self._files, self.x, self._channels = files, MappedInputs(files.x, form), channels
        self.y, self._to_255 = y, to_255

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "y"}

    @functools.cached_property
    def y(self) -> np.ndarray:
        files, labels = self._files, self._files.y.array
        if not files.is_converted:
            labels = encode_labels(in_native_order(labels), str, files.given_class_names).indices
        return labels if files.class_places is None else files.class_places[labels]

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return as_model_input(self.x[rows], self._channels, self._to_255), self.y[rows]

    def content(self) -> tuple[Any, ...]:
        return self.x, self.y, *[np.array(255)] * self._to_255

    def stand_ins(self) -> list[np.ndarray]:
        """Returns arrays that change when `content` does, and take no pass over the inputs."""
        identity = np.frombuffer(self.x.file.identity.encode(), np.uint8)
        return [identity, *self.x.form.content(), *self.content()[1:]]


def in_native_order(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), copy=False)
