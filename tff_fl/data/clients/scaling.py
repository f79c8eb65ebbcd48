"""Each feature's mean and standard deviation, from sums that clients can add up."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Scaling(NamedTuple):
    """A model sees `(value - mean) / std`. Both are float64, with one entry per column."""

    mean: np.ndarray
    std: np.ndarray


def measure_scaling(
    parts: Sequence[np.ndarray],
    names: Sequence[str],
    add_up: Callable[[list[np.ndarray]], np.ndarray] = lambda sums: np.sum(sums, axis=0),
) -> Scaling:
    """The scaling of the pooled `[rows, columns]` parts, NaN aside. Only sums leave a part."""
    count, total, _ = add_up([_sums(part) for part in parts])
    if not count.all():
        raise ValueError(
            f"Column {names[int(count.argmin())]!r} has no value in the training rows; "
            "fill it in, or leave it out of feature_columns."
        )
    # Squares summed around zero would cancel for a column such as 1e9 ± 1, so sum a second time.
    centre = total / count
    _, offset, squares = add_up([_sums(part - centre) for part in parts]) / count
    std = np.sqrt(np.maximum(squares - offset**2, 0))
    is_constant = std <= 1e-15 * np.abs(centre)
    return Scaling(centre + offset, np.where(is_constant, 1.0, std))


def federated_adder(shape: tuple[int, ...]) -> Callable[[list[np.ndarray]], np.ndarray]:
    """Adds one float64 array per client by `tff.federated_sum`, in the current TFF context."""
    import tensorflow_federated as tff

    @tff.federated_computation(tff.FederatedType(tff.TensorType(np.float64, shape), tff.CLIENTS))
    def add_up(sums: tff.Value) -> tff.Value:
        return tff.federated_sum(sums)

    return lambda sums: np.asarray(add_up(sums))


def _sums(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64, copy=False)
    count = np.sum(~np.isnan(values), axis=0)
    return np.stack([count, np.nansum(values, axis=0), np.nansum(values**2, axis=0)])
