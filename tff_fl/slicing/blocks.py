"""Disjoint blocks of units, each a narrow model of its own, which add up as an ensemble.

Block b holds units b * kept to (b + 1) * kept - 1 of every cut group. With the weights between
blocks at zero, the full model runs all blocks side by side. A layer that sums a cut axis into uncut
units, as the output layer does, then adds them up, so its kernel is divided by their number.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tff_fl.slicing import axes, rescaling
from tff_fl.slicing.indexing import Cut
from tff_fl.slicing.inner import Stretches
from tff_fl.slicing.layout import Layout


def block_count(layout: Layout, kept: Mapping[str, int]) -> int:
    """How many blocks fit into every cut group.

    It refuses the cuts whose full model would be far from the mean of its blocks.
    """
    cut = _cut_groups(layout, kept)
    widths = {group: axes.length(layout.groups[group]) for group in cut}
    room = {group: widths[group] // units for group, units in cut.items()}
    if (count := min(room.values(), default=1)) < 2:
        tight = " and ".join(f"'{group}'" for group in room if room[group] < 2)
        raise ValueError(
            "The selection 'blocks' needs room for two blocks. Keep at most half of "
            f"{tight or 'the hidden layers'}."
        )
    _require_joined_at_an_output(layout, set(layout.counts(cut)))
    for group, units in cut.items():
        if layout.groups[group] in layout.pooled and count * units < widths[group]:
            raise ValueError(
                f"With the selection 'blocks', {count} blocks use {count * units} of the "
                f"{widths[group]} units of '{group}', and a norm would count the rest too. Keep "
                "the same share of every cut layer, one that divides their widths."
            )
    return count


def _require_joined_at_an_output(layout: Layout, cut: set[axes.Units]) -> None:
    for total in layout.sums:
        outputs = list(layout.weights[total.mixing_kernel])
        summed = outputs.pop(total.kernel_axis)
        made = {run for axis in outputs for run in axes.cuttable_runs(axis)}
        if cut.isdisjoint(axes.runs(summed)) or not cut.isdisjoint(made):
            continue
        if made:
            whole = " and ".join(f"'{name}'" for name, run in layout.groups.items() if run in made)
            raise ValueError(
                f"With the selection 'blocks', the blocks would be mixed in {whole}, which stays "
                "whole. Cut every hidden layer after the first cut one: name it in keep too."
            )
        if total.mixing_kernel in layout.hidden:
            raise ValueError(
                "With the selection 'blocks', the blocks would be mixed by "
                f"'{layout.weight_names[total.mixing_kernel]}', in a hidden layer that cannot be "
                "cut (print(plan) says why). Name only the layers after it in keep."
            )


def equal_blocks(layout: Layout, kept: Mapping[str, int]) -> list[Stretches]:
    cut = _cut_groups(layout, kept)
    return [
        {group: range(block * n, (block + 1) * n) for group, n in cut.items()}
        for block in range(block_count(layout, kept))
    ]


def ensemble_factors(layout: Layout, blocks: Sequence[Stretches], rescale: str) -> list[np.ndarray]:
    """Per weight, what turns these equal blocks as they were trained into their ensemble."""
    cuts = [Cut({layout.groups[g]: tf.constant(list(r)) for g, r in b.items()}) for b in blocks]
    counts = layout.counts({group: len(units) for group, units in blocks[0].items()})

    def holders(weight: axes.Axes) -> np.ndarray:
        return functools.reduce(np.add, (cut.held(weight).numpy().astype(int) for cut in cuts))

    factors = [np.minimum(holders(weight), 1.0) for weight in layout.weights]
    for total, ratios in rescaling.full_size_factors(layout, counts, rescale):
        factors[total.kernel] = factors[total.kernel] * ratios
        kernel = layout.weights[total.mixing_kernel]
        summed = [a if n == total.kernel_axis else axes.fixed(1) for n, a in enumerate(kernel)]
        made = [axes.fixed(1) if n == total.kernel_axis else a for n, a in enumerate(kernel)]
        joins = (holders(tuple(summed)) == 1) & (holders(tuple(made)) == len(cuts))
        factors[total.mixing_kernel] = factors[total.mixing_kernel] / np.where(joins, len(cuts), 1)
    return factors


def _cut_groups(layout: Layout, kept: Mapping[str, int]) -> dict[str, int]:
    """A group that `keep` names with all its units is shared by the blocks."""
    return {group: n for group, n in kept.items() if n < axes.length(layout.groups[group])}
