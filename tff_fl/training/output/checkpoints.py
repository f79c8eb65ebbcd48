"""Saves and restores a run: one `.npz` per checkpoint, with the state and the latest rows."""

import dataclasses
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tff_fl._internal import durable
from tff_fl._internal.array_files import read_arrays, write_arrays
from tff_fl._internal.csv_files import Row
from tff_fl.stores.store import Store
from tff_fl.training.output import folder

# In format 1 a checkpoint holds all rows, and so has no `earlier_rows`. Format 3 is format 2 with
# `frozen`, the digest of the file that holds its frozen kernels. Only a state with such has it.
_FORMAT, _WITH_FROZEN = 2, 3
_KEPT = 2
_SAMPLER = "sampler/"  # Before the names of what a sampler has seen, if the run keeps that.
_PLAIN_STATE = "Make the state a fixed nest of lists, tuples and dicts, of arrays and plain values."
_NAME = re.compile(r"round_(\d+)\.npz")
_BLOCK = 100  # Part of the format.
_COPIES = ("a", "b")  # Every later checkpoint depends on a block, so one damaged file must not.
_SMALLEST = 256  # Values in an array. A smaller one takes hardly more room than its name.
_FROZEN_NAME = re.compile(r"frozen_([0-9a-f]+)\.npz")


@dataclasses.dataclass
class Snapshot:
    """A run after `len(rows)` rounds. It moves on in place, so that no earlier state is held."""

    state: Any
    rows: list[Row]
    warnings: tuple[str, ...] = ()
    history: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # The sampler's.


class _Stored(NamedTuple):
    state: Any
    rows: list[Row]
    warnings: list[str]
    of_sampler: dict[str, np.ndarray]
    earlier_rows: int = 0  # How many the `RowBlocks` holds.


class Checkpoints:
    """The checkpoints in an output folder."""

    def __init__(
        self,
        output_dir: Path,
        store: Store | None,
        best_round: Callable[[Sequence[Row]], int | None],
    ) -> None:
        """`store` holds clients' state, if any, which must match every checkpoint that is kept."""
        self._output_dir = output_dir
        self._directory = output_dir / folder.CHECKPOINTS
        self._store, self._best_round = store, best_round
        self._blocks = RowBlocks(self._directory / folder.ROWS)
        self._frozen = FrozenFiles(self._directory)
        self._best: dict[int, int | None] = {}  # By checkpoint.

    def rounds(self) -> list[int]:
        return rounds_in(self._output_dir)

    def latest_up_to(self, last: int) -> int:
        return max((done for done in self.rounds() if done <= last), default=0)

    def read(self, done: int, like: Any) -> _Stored | None:
        """The checkpoint after `done` rounds, or None if it is damaged. `like` is any state."""
        stored = _read(self._path(done), like, self._frozen)
        return stored if stored and stored.earlier_rows + len(stored.rows) == done else None

    def save(self, snapshot: Snapshot, healthy_round: int, best_round: int | None) -> None:
        """Writes a checkpoint, and removes those that are no longer needed.

        It keeps the last two, their best rounds, and the last trained one up to `healthy_round`.
        """
        done = len(snapshot.rows)
        self._best[done] = best_round
        if done in self.rounds():
            return
        arrays = {name: _storable(leaf) for name, leaf in _named_leaves(snapshot.state)}
        arrays |= {_SAMPLER + name: array for name, array in snapshot.history.items()}
        self._directory.mkdir(exist_ok=True)
        arrays["format"] = np.asarray(_FORMAT)
        if frozen := frozen_among(arrays):
            arrays = {name: array for name, array in arrays.items() if name not in frozen}
            digest = self._frozen.store(frozen)
            arrays |= {"format": np.asarray(_WITH_FROZEN), "frozen": np.asarray(digest)}
        earlier = self._blocks.store(snapshot.rows)
        history = json.dumps(
            {
                "earlier_rows": earlier,
                "rows": snapshot.rows[earlier:],
                "warnings": snapshot.warnings,
            }
        ).encode()
        self._retain([*self.rounds(), done])
        write_arrays(self._path(done), {"history": np.frombuffer(history, np.uint8), **arrays})
        healthy = self.latest_up_to(healthy_round) or None
        self._best = {
            last: self._best[last] if last in self._best else self._best_round(snapshot.rows[:last])
            for last in self.rounds()[-_KEPT:]
        }
        for old in self.rounds()[:-_KEPT]:
            if old not in (healthy, *self._best.values()):
                self._path(old).unlink()
        self._retain(self.rounds())
        if others := self._frozen.digests() - {str(arrays.get("frozen"))}:
            kept = (read_arrays(self._path(each)) or {} for each in self.rounds())
            self._frozen.remove(others - {str(each.get("frozen")) for each in kept})

    def restore(self, first_state: Any, warn: Callable[[str], None]) -> Snapshot:
        """The latest readable checkpoint, or the start if the run has not begun."""
        for draft in self._directory.rglob(f"{durable.DRAFT_PREFIX}*"):
            draft.unlink()
        damaged: list[Path] = []
        for done in reversed(self.rounds()):
            if stored := self.read(done, first_state):
                rows = self._blocks.restore(stored.earlier_rows) + stored.rows
                for path in damaged:
                    warn(f"{path} is damaged; resuming from the checkpoint of round {done}.")
                    path.replace(path.with_suffix(".damaged"))
                return Snapshot(stored.state, rows, tuple(stored.warnings), stored.of_sampler)
            damaged.append(self._path(done))
        if damaged or (self._output_dir / folder.METRICS).exists():
            fault = "is damaged" if damaged else "is missing"
            raise ValueError(
                f"Every checkpoint in {self._directory} {fault}, so the run cannot go on. Restore "
                "one from a copy, or start again, in another output_dir or with --start_afresh."
            )
        return Snapshot(first_state, [])

    def _retain(self, rounds: list[int]) -> None:
        if self._store is not None:
            self._store.retain([done + 1 for done in rounds])

    def _path(self, done: int) -> Path:
        return self._directory / f"round_{done:06d}.npz"


def rounds_in(output_dir: Path) -> list[int]:
    """The rounds that have a checkpoint."""
    names = (_NAME.fullmatch(path.name) for path in output_dir.glob(f"{folder.CHECKPOINTS}/*"))
    return sorted(int(name[1]) for name in names if name)


def _named_leaves(state: Any) -> list[tuple[str, Any]]:
    return [
        ("/".join(map(str, ("state", *path))), leaf) for path, leaf in tree.flatten_with_path(state)
    ]


def _storable(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    # TFF gives strings as objects, which NumPy would pickle.
    return array.astype(np.bytes_) if array.dtype == object else array


def _restored(array: np.ndarray, first: Any, path: Path) -> Any:
    """A stored array as the kind of value that the first state has in its place."""
    if first is None and array.dtype.kind == "S" and array == b"None":
        return None
    if isinstance(first, tf.Tensor):
        return tf.constant(array)
    if type(first) in (bool, int, float, str) and array.ndim == 0:
        return array.item()
    if _is_opaque(first):
        raise ValueError(f"{path} cannot give back a {type(first).__name__}. {_PLAIN_STATE}")
    return array[()]


def _is_opaque(leaf: Any) -> bool:
    return not (leaf is None or isinstance(leaf, np.ndarray | tf.Tensor) or np.isscalar(leaf))


def unresumable(first_state: Any, state: Any) -> str | None:
    """Why `state` could not be read back from a checkpoint, if so."""
    first, now = dict(_named_leaves(first_state)), dict(_named_leaves(state))
    faults = [f"{n} is a {type(leaf).__name__}" for n, leaf in now.items() if _is_opaque(leaf)]
    faults += [f"{name} comes or goes" for name in sorted(first.keys() ^ now.keys())]
    return f"This run cannot be resumed, since {faults[0]}. {_PLAIN_STATE}" if faults else None


def _read(path: Path, first_state: Any, frozen: "FrozenFiles") -> _Stored | None:
    if "format" not in (arrays := read_arrays(path) or {}):
        return None
    folder.require_known_format(path, int(arrays["format"]), _WITH_FROZEN)
    if "history" not in arrays:
        return None
    if "frozen" in arrays:
        arrays |= frozen.restore(str(arrays.pop("frozen")), dict(_named_leaves(first_state))) or {}
    of_sampler = {
        n.removeprefix(_SAMPLER): arrays.pop(n) for n in [*arrays] if n.startswith(_SAMPLER)
    }
    # Shapes are not compared: they may grow, as in tree aggregation, and zip has checksums.
    names = [name for name, _ in _named_leaves(first_state)]
    if unknown := sorted(arrays.keys() - {"format", "history", *names}):
        raise ValueError(
            f"{path} holds {unknown[0]}, which this process's state lacks. Resume with the process "
            "that wrote it, or choose another output_dir."
        )
    if not arrays.keys() >= set(names):
        return None
    leaves = [_restored(arrays[name], first, path) for name, first in _named_leaves(first_state)]
    history = json.loads(arrays["history"].tobytes())
    return _Stored(tree.unflatten_as(first_state, leaves), of_sampler=of_sampler, **history)


class RowBlocks:
    """Keeps a run's rows in blocks that are written once, so that no checkpoint repeats them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stored = 0  # Any later block is of rounds that a crash has undone.

    def store(self, rows: Sequence[Row]) -> int:
        """Writes the blocks that have filled up, and gives the number of rows in all blocks."""
        while self._stored + _BLOCK <= len(rows):
            text = json.dumps(rows[self._stored : self._stored + _BLOCK])
            self._directory.mkdir(exist_ok=True)
            for path in self._paths(self._stored):
                _write_block(path, text.encode())
            self._stored += _BLOCK
        return self._stored

    def restore(self, count: int) -> list[Row]:
        """The first `count` rows, from which the run goes on. Mends a copy from its twin."""
        rows: list[Row] = []
        for start in range(0, count, _BLOCK):
            copies = {path: _read_block(path) for path in self._paths(start)}
            if not (text := next(filter(None, copies.values()), None)):
                raise ValueError(
                    f"{' and '.join(map(str, copies))} are both damaged or missing, so the run "
                    "cannot go on. Restore one from a copy, or start again, in another output_dir "
                    "or with --start_afresh."
                )
            for path in (path for path, found in copies.items() if found != text):
                _write_block(path, text)
            rows += json.loads(text)
        self._stored = count
        return rows

    def _paths(self, start: int) -> list[Path]:
        return [self._directory / f"from_{start + 1:06d}_{copy}.json.gz" for copy in _COPIES]


def _write_block(path: Path, text: bytes) -> None:
    with durable.replacing(path) as draft:
        draft.write_bytes(gzip.compress(text, mtime=0))


def _read_block(path: Path) -> bytes | None:
    try:
        return gzip.decompress(path.read_bytes())
    except (FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
        return None


def frozen_among(leaves: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The untrained kernels. Vectors stay in a checkpoint, since BatchNorm's statistics move."""
    untrained = {name: x for name, x in leaves.items() if "/non_trainable/" in name}
    kernels = {name: x for name, x in untrained.items() if np.ndim(x) > 1}
    arrays = {name: np.asarray(x) for name, x in kernels.items()}
    return {name: x for name, x in arrays.items() if x.size >= _SMALLEST and x.dtype != object}


class FrozenFiles:
    """Keeps a state's frozen kernels in a file that its checkpoints share.

    A file is named after its content, so a kernel that does change is never lost.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._sound: str | None = None  # Of the file that was last written or checked here.

    def store(self, arrays: Mapping[str, np.ndarray]) -> str:
        """Writes the arrays unless a sound file has them, and returns their digest."""
        digest = _digest(arrays)
        is_known = digest == self._sound and self._path(digest).exists()
        if not is_known and self._read(digest) is None:
            write_arrays(self._path(digest), arrays)
        self._sound = digest
        return digest

    def restore(self, digest: str, at_hand: Mapping[str, Any]) -> dict[str, np.ndarray] | None:
        """The arrays with that digest: from the leaves `at_hand` of another state, or the file."""
        arrays = frozen_among(at_hand)
        return arrays if _digest(arrays) == digest else self._read(digest)

    def digests(self) -> set[str]:
        names = (_FROZEN_NAME.fullmatch(path.name) for path in self._directory.glob("frozen_*"))
        return {name[1] for name in names if name}

    def remove(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._path(digest).unlink()

    def _read(self, digest: str) -> dict[str, np.ndarray] | None:
        arrays = read_arrays(self._path(digest))
        return arrays if arrays and _digest(arrays) == digest else None

    def _path(self, digest: str) -> Path:
        return self._directory / f"frozen_{digest}.npz"


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name} {array.shape} {array.dtype.itemsize}".encode())
        hashed.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hashed.hexdigest()[:24]
