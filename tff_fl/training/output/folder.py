"""Claims an output folder for one run, and reads what it says of the run that it holds."""

import contextlib
import errno
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf
import tree

from tff_fl._internal import durable
from tff_fl._internal.choices import FOR_KERAS_3

FORMAT = 1  # Of the JSON files beside run.json.
# Of run.json. A run of format 1 keeps it when it is resumed; see `record/upgrade.py`.
_RECORD_FORMAT, FORMAT_KEY = 2, "tff_fl_format"
RECORD, _LOCK = "run.json", ".tff_fl.lock"
SUMMARY = "summary.json"  # It marks a finished run.
METRICS, CHECKPOINTS, STORE = "metrics.csv", "checkpoints", "store"
REACHED = "latest_round.txt"  # In checkpoints/: the last round that callbacks were given.
NOISY_ROUNDS = "noisy_rounds.txt"  # In checkpoints/: how many a private run has shown.
ROWS = "rows"  # In checkpoints/: the folder of the rows that they share.
AFRESH = "--start_afresh (in Python, start_afresh=True)"
_FIRST_CHECKPOINT = f"{CHECKPOINTS}/round_000000.npz"
# All that runs and their binaries write, apart from run.json and the models.
_OUTPUTS = (
    r"summary\.json|(client_)?metrics\.csv|model\.json"
    r"|curves\.png|events\.out\.tfevents\.\d+\.tff_fl|run\.flags|vocabulary\.json"
    r"|forecast_errors\.csv|forecast\.png|client_times\.csv"
    r"|schema\.json|lineage\.json|trained_examples\.npz"
)
_MODELS = (r"model(_last_healthy|_best)?(_server)?", r"model_client_\d+_round_\d+")
_ROUNDS = r"round_\d{6,}\.(npz|damaged)"
_BLOCKS = r"from_\d{6,}_[ab]\.json\.gz"
_VARIATES, _STORE_INDEX = r"client_\d+_round_\d+_[0-9a-f]+\.npz", r"store\.json"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_FREE_SPACE = "The last checkpoint is intact: free some space, and run again to resume."
_MAKE_WRITABLE = (
    "Its checkpoints are intact: make it writable, or copy it to a place that is and give that as "
    "output_dir. Then run again."
)

# {section: {name: value}}, the section that a user would recognise best coming first.
Record = Mapping[str, Mapping[str, Any]]


@contextlib.contextmanager
def claimed(folder: Path, record: Record, afresh: bool, store: Any) -> Iterator[Record]:
    """Locks a folder that is new, empty or a run's, and yields the record that it holds.

    That is `record`, unless a run has trained there. With `afresh`, any run there is removed first.
    """
    with _write_failures_explained(folder), _locked(folder, afresh):
        stored = _stored_record(folder, afresh)
        if afresh:
            _clear(folder, store)
        if stored is None or not _has_trained(folder):
            for trace in METRICS, _FIRST_CHECKPOINT:
                (folder / trace).unlink(missing_ok=True)
            _remove(folder / STORE, [_VARIATES, _STORE_INDEX])
            write_record(folder, stored := json.loads(json.dumps(record)))
        try:
            yield stored
        except Exception:  # Whatever first meets a vanished folder fails in a way of its own.
            require_present(folder)
            raise


def trained_record(folder: Path) -> Record | None:
    """The record of the run in `folder`, if that has finished a round."""
    stored = _stored_record(folder, afresh=False)
    return stored if stored and _has_trained(folder) else None


def readable_record(folder: Path) -> Record | None:
    """As `trained_record`, and None for a folder that a run would refuse or replace."""
    with contextlib.suppress(OSError):
        return trained_record(folder)
    return None


def read_summary(path: Path) -> dict[str, Any] | None:
    """The content of `summary.json`, or None unless the run is finished."""
    try:
        summary = json.loads((path / SUMMARY).read_bytes())
        int(summary["last_round"]["round"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return tree.map_structure(lambda value: math.nan if value is None else value, summary)


def count_rows(folder: Path) -> int:
    """Counts the rounds in a run's `metrics.csv`."""
    table = folder / METRICS
    return len(table.read_bytes().splitlines()[1:]) if table.exists() else 0


def write_summary(path: Path, summary: Mapping[str, Any]) -> None:
    strict = json.loads(json.dumps(summary), parse_constant=lambda _: None)  # JSON has no NaN.
    durable.write_text(path / SUMMARY, json.dumps(strict, indent=1))


def write_record(folder: Path, record: Record) -> None:
    durable.write_text(
        folder / RECORD, json.dumps({FORMAT_KEY: _RECORD_FORMAT, **record}, indent=1)
    )


def require_known_format(path: Path, version: Any, latest: int = FORMAT) -> None:
    if version not in range(1, latest + 1):
        raise NotImplementedError(
            f"{path} has format {version}, and this tff_fl reads up to {latest}. Upgrade tff_fl."
        )


@contextlib.contextmanager
def _locked(folder: Path, afresh: bool) -> Iterator[None]:
    _stored_record(folder, afresh)  # Before the lock, which must not appear in another's folder.
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another run is using {folder}. Wait for it to end, or choose another output_dir."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _has_trained(folder: Path) -> bool:
    """Whether a round was finished. Until then a run has nothing to protect, and may change."""
    later = set(_named(folder / CHECKPOINTS, _ROUNDS)) - {folder / _FIRST_CHECKPOINT}
    return bool(later or count_rows(folder)) or (folder / "model.keras").exists()


def _named(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob("*") if re.fullmatch(pattern, path.name)]


def _clear(folder: Path, store: Any) -> None:
    """Removes files by their exact names, so that a user's notes and copies stay."""
    tables = b"".join(p.read_bytes() for p in _named(folder, r"metrics\.csv|summary\.json"))
    widths = set(
        re.findall(r"(?:bytes_down|test_loss)_keep_([\w.-]+)", tables.decode(errors="replace"))
    )
    models = [*_MODELS, *(re.escape(f"model_keep_{width}") for width in widths)]
    _remove(folder, [*(rf"({FOR_KERAS_3})?{model}\.keras" for model in models), _OUTPUTS])
    _remove(folder / CHECKPOINTS, [_ROUNDS, *map(re.escape, (REACHED, NOISY_ROUNDS))])
    _remove(folder / CHECKPOINTS / ROWS, [_BLOCKS])
    for path in folder / STORE, getattr(store, "path", folder / STORE):
        if folder.resolve() in path.parent.resolve().joinpath(path.name).parents:
            _remove(path, [_VARIATES, _STORE_INDEX])


def _remove(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for path in _named(folder, f"({re.escape(durable.DRAFT_PREFIX)})?({pattern})"):
            path.unlink()


def _contents(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.name not in (_LOCK, durable.DRAFT_PREFIX + RECORD)]


def _stored_record(folder: Path, afresh: bool) -> Record | None:
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a new or empty folder as output_dir.")
    if not _contents(folder):
        return None
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        version = stored[FORMAT_KEY]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        _require_replaceable(folder, afresh)
        return None
    require_known_format(folder / RECORD, version, _RECORD_FORMAT)
    return stored


def _require_replaceable(folder: Path, afresh: bool) -> None:
    """Refuses a folder without a readable record, unless it is a run's and is to be replaced."""
    signs = _named(folder, rf"{re.escape(_LOCK)}|events\..*\.tff_fl")
    if not (signs and _named(folder / CHECKPOINTS, _ROUNDS)):
        raise FileExistsError(
            f"{folder} is not empty and has no readable {RECORD} of a tff_fl run, so it is left "
            "alone. Give a new or empty folder as output_dir."
        ) from None
    if not afresh:
        raise FileExistsError(
            f"{folder / RECORD} is missing, cut short or damaged, so the run cannot be checked and "
            "is left alone. To resume, copy that file from a backup, or from one round of the same "
            f"command in another output_dir. To replace the run, pass {AFRESH}."
        ) from None


@contextlib.contextmanager
def _write_failures_explained(path: Path) -> Iterator[None]:
    """Says what to do when the folder is full or read-only."""
    try:
        yield
    except OSError as error:
        if error.errno in _FULL:
            raise OSError(f"Cannot write to {path}: {error.strerror}. {_FREE_SPACE}") from error
        if error.errno in _READ_ONLY and _concerns(error, path):
            advice = _MAKE_WRITABLE if path.exists() else "Choose another output_dir."
            raise PermissionError(f"Cannot write to {path}: {error.strerror}. {advice}") from error
        raise
    except tf.errors.OpError as error:
        if "tfevents" not in error.message:
            raise
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise OSError(f"Cannot write to {path}: the disk is full. {_FREE_SPACE}") from error
        raise PermissionError(f"Cannot write to {path}. {_MAKE_WRITABLE}") from error


def require_present(path: Path) -> None:
    if not (path / RECORD).exists():
        raise FileNotFoundError(
            f"{path} was moved, emptied or unmounted during the run. Bring it back, or give its "
            "new place as output_dir, and run again to resume. If it is lost, start again."
        )


def _concerns(error: OSError, path: Path) -> bool:
    named, path = Path(str(error.filename)).absolute(), path.absolute()
    return named.is_relative_to(path) or named in path.parents
