"""The kinds of examples that the populations of one data set share: plain, in parts, or windows."""

import dataclasses
from typing import Any, Protocol

import numpy as np
import tree

from tff_fl._internal.alignment import aligned_empty
from tff_fl.data.clients.scaling import Scaling


class Examples(Protocol):
    def take(self, rows: np.ndarray) -> tuple[Any, ...]:
        """Returns a new `(x, y)` or `(x, y, sample_weight)` of these rows, as a model sees it."""

    def content(self) -> tuple[np.ndarray, ...]:
        """Returns every array that `take` depends on, for a fingerprint."""


@dataclasses.dataclass(frozen=True)
class StoredExamples:
    """One example per row of `x` and `y`. A uint8 `x` holds pixels, scaled only when taken."""

    x: np.ndarray
    y: np.ndarray
    channels: Scaling | None = None
    as_read: np.ndarray | None = None  # A digest of each row of features, before it was changed.
    to_255: bool = False

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.take_stored(rows)
        return as_model_input(x, self.channels, self.to_255), y

    @property
    def are_plain_pixels(self) -> bool:
        """Whether `take` only divides the bytes of `x` by 255."""
        return self.x.dtype == np.uint8 and self.channels is None and not self.to_255

    def take_stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.x.take(rows, axis=0), self.y.take(rows, axis=0)

    def content(self) -> tuple[np.ndarray, ...]:
        return self.x, self.y, *[np.array(255)] * self.to_255


def as_model_input(
    x: np.ndarray, channels: Scaling | None = None, to_255: bool = False
) -> np.ndarray:
    """Scales stored inputs for the model. With `to_255`, pixels run from 0 to 255."""
    if to_255:
        factor = np.float32(1 if x.dtype == np.uint8 else 255)
        return np.multiply(x, factor, out=aligned_empty(x.shape, np.float32), dtype=np.float32)
    if x.dtype == np.uint8:
        x = np.divide(x, np.float32(255), out=aligned_empty(x.shape, np.float32), dtype=np.float32)
    if channels is not None:
        # As whole images, since NumPy is slow along an axis of three.
        mean, std = (np.broadcast_to(part, x.shape[1:]).astype(np.float32) for part in channels)
        x = np.subtract(x, mean, out=aligned_empty(x.shape, np.float32))
        x /= std
    return x


@dataclasses.dataclass(frozen=True)
class Parts:
    """Each field is an array, or a tuple or dict of them. None is the plain `x` or `y`."""

    x: Any = None
    y: Any = None
    sample_weight: Any = None
    class_names: Any = None  # Shaped like `y`, with None for an output that has no classes.

    def __bool__(self) -> bool:
        return any(part is not None for part in (self.x, self.y, self.sample_weight))


@dataclasses.dataclass(frozen=True)
class PartedExamples:
    plain: Examples
    parts: Parts

    def take(self, rows: np.ndarray) -> tuple[Any, ...]:
        def taken(nest: Any) -> Any:
            return tree.map_structure(lambda array: array.take(rows, axis=0), nest)

        (x, y), parts = self.plain.take(rows), self.parts
        return (
            x if parts.x is None else tree.map_structure(as_model_input, taken(parts.x)),
            y if parts.y is None else taken(parts.y),
            *([] if parts.sample_weight is None else [taken(parts.sample_weight)]),
        )

    def content(self) -> tuple[np.ndarray, ...]:
        return *self.plain.content(), *arrays_of(self.parts)


def arrays_of(parts: Parts) -> list[np.ndarray]:
    """Lists the parts' arrays for a digest, with one more that says where each belongs."""
    nest = parts.x, parts.y, parts.sample_weight
    found = [(path, leaf) for path, leaf in tree.flatten_with_path(nest) if leaf is not None]
    described = repr([[path for path, _ in found], parts.class_names])
    return [*(leaf for _, leaf in found), np.array(described)]


@dataclasses.dataclass(frozen=True)
class Windows:
    """An example is named by the row at which its window starts."""

    features: np.ndarray  # float32 [rows, features], scaled, with short gaps filled.
    targets: np.ndarray  # The same for the targets. No label is ever read from a filled gap.
    times: np.ndarray
    window: int
    label_offsets: np.ndarray  # From a window's first row: a scalar, or [window] for a sequence.
    horizon: int
    fingerprinted_times: np.ndarray
    as_read: np.ndarray  # A digest of each row's features before they were scaled.

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.features.take(np.add.outer(rows, np.arange(self.window)), axis=0)
        return x, self.targets.take(self.label_rows(rows), axis=0)

    def label_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.add.outer(rows, self.label_offsets)

    def persistence(self, rows: np.ndarray) -> np.ndarray:
        return self.targets.take(self.label_rows(rows) - self.horizon, axis=0)

    def content(self) -> tuple[np.ndarray, ...]:
        shape = np.array([self.window, self.horizon])
        return self.features, self.targets, self.fingerprinted_times, shape, self.label_offsets
