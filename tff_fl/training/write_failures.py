"""Says what to do when the output folder is full, read-only or gone."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tff_fl.training.folder import RECORD

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_FREE_SPACE = "The last checkpoint is intact: free some space, and run again to resume."
_MAKE_WRITABLE = (
    "Its checkpoints are intact: make it writable, or copy it to a place that is and give that as "
    "output_dir. Then run again."
)


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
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


@contextlib.contextmanager
def disappearance_explained(path: Path) -> Iterator[None]:
    """For a claimed folder. Whatever meets its absence first fails in a way of its own."""
    try:
        yield
    except Exception:
        require_present(path)
        raise


def require_present(path: Path) -> None:
    if not (path / RECORD).exists():
        raise FileNotFoundError(
            f"{path} was moved, emptied or unmounted during the run. Bring it back, or give its "
            "new place as output_dir, and run again to resume. If it is lost, start again."
        )


def _concerns(error: OSError, path: Path) -> bool:
    named, path = Path(str(error.filename)).absolute(), path.absolute()
    return named.is_relative_to(path) or named in path.parents
