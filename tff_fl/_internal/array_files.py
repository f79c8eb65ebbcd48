"""Writes and reads the .npz files of a run, any of which may come back damaged."""

import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_fl._internal import durable

# A damaged archive can ask for a seek to before its start, or fail in a decompressor with no errno.
_MISSING_OR_DAMAGED = errno.ENOENT, errno.ENOTDIR, errno.EINVAL, None


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with durable.replacing(path) as draft:
        np.savez(draft, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """The arrays in an archive, or None if it is missing or damaged."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except MemoryError:
        raise
    except OSError as error:
        if error.errno not in _MISSING_OR_DAMAGED:
            raise  # The file may be whole, and a caller must not replace it or what it refers to.
        return None
    except Exception:  # A changed byte can fail anywhere in the parsers of zip and npy.
        return None
