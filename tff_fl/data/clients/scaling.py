"""Each feature's mean and standard deviation, from sums that clients can add up."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tff_fl.data.blocks import block_slices

# Stored runs have the last bits of a federated sum, which adds so many clients at a time.
_FAN_IN = 16


class Scaling(NamedTuple):
    """A model sees `(value - mean) / std`. Both are float64, with one entry per column."""

    mean: np.ndarray
    std: np.ndarray


def with_measured(given: Scaling, measured: Scaling) -> Scaling:
    """Takes the `measured` figures for the columns whose `given` mean is NaN."""
    return Scaling(*np.where(np.isnan(given.mean), measured, given))


def _add_in_tree(sums: list[np.ndarray]) -> np.ndarray:
    while len(sums) > 1:
        sums = [np.sum(sums[at : at + _FAN_IN], axis=0) for at in range(0, len(sums), _FAN_IN)]
    return sums[0]


def measure_scaling(parts: Sequence[np.ndarray], names: Sequence[str]) -> Scaling:
    """Measures all `[rows, columns]` parts together, NaN aside. Only sums leave a part."""
    return _from_sums(lambda centre: _add_in_tree([_sums(part - centre) for part in parts]), names)


def in_order(x: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Takes the columns `order` of `x`, with zeros for -1."""
    return x if order is None else np.where(order < 0, 0, x[..., order])


def measure_rows(
    x: np.ndarray, rows: np.ndarray, names: Sequence[str], order: np.ndarray | None = None
) -> Scaling:
    """Measures `in_order(x[rows], order)` a few rows at a time, with the bits of one NumPy sum."""
    width = x.shape[1] if order is None else len(order)
    # NumPy adds row after row, which can go on from a subtotal. A lone column it adds in pairs.
    blocks = list(block_slices((len(rows), width))) if width > 1 else [slice(None)]

    def sums_around(centre: np.ndarray | float) -> np.ndarray:
        count, total, squares = np.zeros((3, width))
        for at, block in enumerate(blocks):
            values = np.ascontiguousarray(in_order(x[rows[block]], order), np.float64) - centre
            count += np.sum(~np.isnan(values), axis=0)
            total, squares = (
                np.nansum(np.vstack([subtotal, terms]) if at else terms, axis=0)
                for subtotal, terms in ((total, values), (squares, values**2))
            )
        return np.stack([count, total, squares])

    return _from_sums(sums_around, names)


def measure_channels(take: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> Scaling:
    """Measures the colour channels of the images `take(rows)`, a few at a time."""
    shape = take(rows[:1]).shape[1:]

    def sums_around(centre: np.ndarray | float) -> np.ndarray:
        total, squares = np.zeros((2, *shape))
        for block in block_slices((len(rows), *shape)):
            values = take(rows[block]) - np.full(shape, centre)
            total += values.sum(axis=0)
            squares += np.square(values, out=values).sum(axis=0)
        return np.stack([np.full(shape, len(rows)), total, squares]).sum(axis=(1, 2))

    return _from_sums(sums_around, ())


def _from_sums(
    sums_around: Callable[[np.ndarray | float], np.ndarray], names: Sequence[str]
) -> Scaling:
    count, total, _ = sums_around(0.0)
    if not count.all():
        raise ValueError(
            f"Column {names[int(count.argmin())]!r} has no value in the training rows; "
            "fill it in, or leave it out of feature_columns."
        )
    # Squares summed around zero would cancel for a column such as 1e9 ± 1, so sum a second time.
    centre = total / count
    _, offset, squares = sums_around(centre) / count
    std = np.sqrt(np.maximum(squares - offset**2, 0))
    is_constant = std <= 1e-15 * np.abs(centre)
    return Scaling(centre + offset, np.where(is_constant, 1.0, std))


def _sums(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64, copy=False)
    count = np.sum(~np.isnan(values), axis=0)
    return np.stack([count, np.nansum(values, axis=0), np.nansum(values**2, axis=0)])
