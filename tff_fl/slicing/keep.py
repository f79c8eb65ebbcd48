"""Turns `keep`, or a budget of parameters, bytes or operations, into each group's unit count."""

import bisect
import functools
import math
import numbers
from collections.abc import Mapping, Set
from typing import Any

from tff_fl._internal import keras_state
from tff_fl._internal.checks import is_integer
from tff_fl._internal.tensors import eagerly
from tff_fl.slicing import axes
from tff_fl.slicing.axes import Counts, Units
from tff_fl.slicing.layout import Layout, Maker
from tff_fl.slicing.operations import Cost, training_cost

Keep = float | Mapping[str, int | float]

_STEPS = 1000  # A fraction is found to three decimals.


def kept_counts(layout: Layout, keep: Keep, spared: Set[Units] = frozenset()) -> dict[str, int]:
    """The counts of the groups that `keep` cuts or names, in the model's order.

    A layer's name leaves out the `spared` groups if the layer has others, as in some stored runs.
    """
    if isinstance(keep, Mapping) and keep:
        counts = _by_layer(layout, keep, spared)
        asks_to_cut = any(_is_fraction(value) and value < 1 for value in keep.values())
    elif not isinstance(keep, Mapping) and _is_fraction(keep):
        rounded = {run: _rounded(keep, run) for run in layout.groups.values()}
        counts = {run: count for run, count in rounded.items() if count != run.size}
        asks_to_cut = keep < 1
    else:
        raise ValueError(
            "keep must be a float in (0, 1], such as 0.8, or a mapping from layer names to counts "
            f"or fractions, and is {keep!r}. {_choices(layout)}"
        )
    if asks_to_cut and all(count == run.size for run, count in counts.items()):
        raise ValueError(f"keep={keep!r} cuts nothing: {_why_nothing(layout)}")
    return {name: counts[run] for name, run in layout.groups.items() if run in counts}


def _by_layer(
    layout: Layout, keep: Mapping[str, int | float], spared: Set[Units]
) -> dict[Units, int]:
    counts: dict[Units, int] = {}
    asked_by: dict[Units, str] = {}
    for name, value in keep.items():
        for run, count in _for_layer(layout, name, value, spared):
            if counts.setdefault(run, count) != count:
                raise ValueError(
                    f"'{asked_by[run]}' and '{name}' are tied and must keep the same units, but "
                    f"keep gives them {counts[run]} and {count}. Name only one of them."
                )
            asked_by[run] = name
    return counts


def _for_layer(
    layout: Layout, name: str, value: Any, spared: Set[Units]
) -> list[tuple[Units, int]]:
    maker = _cuttable_maker(layout, name)
    meant = [run for run in maker.runs if run not in spared] or maker.runs
    if _is_fraction(value):
        return [(run, _rounded(value, run)) for run in meant]
    width = min(map(axes.length, maker.axes))
    if not is_integer(value) or not 1 <= value <= width:
        raise ValueError(
            f"keep['{name}'] must be a count from 1 to {width} or a float in (0, 1], and is "
            f"{value!r}. {_choices(layout)}"
        )
    counts = []
    for axis in maker.axes:
        runs = [run for run in axes.cuttable_runs(axis) if run in meant]
        if len(runs) != 1:
            raise ValueError(
                f"The units of '{name}' do not form one group, so a count cannot be shared out "
                "among them. Give it a fraction, such as 0.5."
            )
        count = axes.count_for_size(axis, runs[0], value, {})
        possible = axes.narrow_size(axis, {runs[0]: count})
        if possible != value:
            raise ValueError(
                f"'{name}' cannot keep exactly {value} units, as several are cut at once. "
                f"Keep {possible}, or give a fraction."
            )
        counts.append((runs[0], count))
    return counts


def _cuttable_maker(layout: Layout, name: str) -> Maker:
    for maker in layout.makers:
        if name in (maker.name, *maker.aliases):
            if maker.runs:
                return maker
            problem = f"which stays whole: {maker.why_whole}"
            break
    else:
        if name in layout.unfollowed:
            problem = f"which stays whole: {layout.unfollowed[name]}"
        elif name in layout.names.values():
            problem = "which has no units of its own"
        else:
            problem = "which is no layer of the model"
    raise ValueError(f"keep names {name!r}, {problem}. {_choices(layout)}")


def _choices(layout: Layout) -> str:
    names = [f"{maker.name} ({maker.axes[0].size})" for maker in layout.makers if maker.runs]
    return f"Layers that keep can name, with their widths: {', '.join(names) or 'none'}."


def _why_nothing(layout: Layout) -> str:
    if layout.groups:
        return f"it rounds to the full width. Lower it, or use 1.0. {_choices(layout)}"
    reasons = [f"'{maker.name}' stays whole, as {maker.why_whole}" for maker in layout.makers]
    reasons[:0] = [why for why in layout.unfollowed_learners if why not in "".join(reasons[:5])][:3]
    reasons = reasons or list(layout.unfollowed.values()) or ["the model has no layer with units"]
    return f"{'; '.join(reasons[:5])}. Give the model a hidden layer that can be cut, or use 1.0."


def _rounded(fraction: float, run: Units) -> int:
    # Halves go up, also where the product falls a rounding error short of one.
    return max(1, math.floor(round(float(fraction) * axes.length(run), 9) + 0.5))


def _is_fraction(value: Any) -> bool:
    is_float = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return is_float and 0 < value <= 1


def cost_of(layout: Layout, counts: Counts) -> Cost:
    """Counts what training a narrow model costs. The seeds of later models stay as they were."""
    with keras_state.initializers_seeded(0), eagerly():
        model = layout.build(counts)
    return training_cost([model], model.input)


def counts_at(layout: Layout, fraction: float) -> Counts:
    """Counts the units that a fraction keeps. Unlike `keep`, it may round to the whole model."""
    try:
        return layout.counts(kept_counts(layout, fraction))
    except ValueError:
        return {}


def widest_fraction(
    layout: Layout, entry_bytes: list[int], budget: Mapping[str, float | None]
) -> float:
    """Finds the largest `keep` within `plan_submodel`'s budget. `entry_bytes` are by weight."""
    limits = {name: limit for name, limit in budget.items() if limit is not None}
    for name, limit in limits.items():
        if not isinstance(limit, numbers.Real) or not limit > 0:
            raise ValueError(f"{name} is {limit!r}; give a number above 0.")

    @functools.cache
    def need(name: str, items: tuple) -> float:
        sizes = list(map(math.prod, layout.narrow_shapes(dict(items))))
        if name == "max_parameters":
            return sum(sizes)
        if name == "max_bytes":
            return sum(size * each for size, each in zip(sizes, entry_bytes, strict=True))
        return cost_of(layout, dict(items)).operations

    def excess(step: int) -> str:
        items = tuple(counts_at(layout, step / _STEPS).items())
        over = (name for name, limit in limits.items() if need(name, items) > limit)
        return next((f"{name} of {need(name, items):,.0f}" for name in over), "")

    step = bisect.bisect_left(range(1, _STEPS + 1), True, key=lambda step: bool(excess(step)))
    if not step:
        raise ValueError(f"Even the narrowest submodel needs a {excess(1)}. Raise the budget.")
    return step / _STEPS
