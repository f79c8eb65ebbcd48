"""The entries of a kernel that lead into a narrow model's units from units that it lacks.

With those at zero, a unit computes the same in every model that holds it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_fl.slicing import axes
from tff_fl.slicing.axes import Axes
from tff_fl.slicing.indexing import Cut
from tff_fl.slicing.layout import Layout


class Barred(NamedTuple):
    """Sets of narrow models, a bit for each. The arrays broadcast to the kernel, and stay small."""

    lack_the_input: np.ndarray
    hold_the_output: np.ndarray

    def allowed(self) -> tf.Tensor:
        return tf.equal(tf.bitwise.bitwise_and(*self), 0)

    def count(self, shape: Sequence[int]) -> int:
        return int(np.count_nonzero(np.broadcast_to(np.bitwise_and(*self), shape)))


def barred_entries(
    layout: Layout, narrow: Sequence[Mapping[str, int]], within: Mapping[str, int]
) -> list[Barred | None]:
    """For each weight of the model that keeps `within`, in Keras's order; None if it has none.

    Every model has the first units of each group. A frozen kernel has none, and neither has one
    whose outputs are not cut, such as the last.
    """
    cuts, own = [_first_units(layout, kept) for kept in narrow], _first_units(layout, within)
    found: list[Barred | None] = [None] * len(layout.weights)
    for position, summed in _input_axes(layout).items():
        weight = layout.weights[position]
        inputs = _only(weight, summed)
        outputs = _only(weight, set(range(len(weight))) - summed)
        lack, hold = (np.zeros(list(map(axes.length, x)), np.int64) for x in (inputs, outputs))
        for bit, cut in enumerate(cuts):
            if not (held := cut.held(outputs).numpy()).all():
                lack |= (~cut.held(inputs).numpy()).astype(np.int64) << bit
                hold |= held.astype(np.int64) << bit
        lack, hold = np.asarray(own.gather(lack, inputs)), np.asarray(own.gather(hold, outputs))
        is_met = np.bitwise_or.reduce(lack, None) & np.bitwise_or.reduce(hold, None)
        if is_met and layout.trainable[position]:
            found[position] = Barred(lack, hold)
    return found


def _input_axes(layout: Layout) -> dict[int, set[int]]:
    """By a weight's position. A recurrent kernel is in no sum, but has an axis of own units."""
    others = {at: set(range(len(layout.shapes[at]))) - {n} for at, n in layout.unit_axes.items()}
    return others | {total.mixing_kernel: {total.kernel_axis} for total in layout.sums}


def _only(weight: Axes, numbers: set[int]) -> Axes:
    return tuple(axis if n in numbers else axes.fixed(1) for n, axis in enumerate(weight))


def _first_units(layout: Layout, kept: Mapping[str, int]) -> Cut:
    return Cut({run: tf.range(count) for run, count in layout.counts(kept).items()})
