"""Draws experiments against rounds, each of their costs and simulated time, and tier by tier."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_fl._internal import figures

from .comparison import ByTier, Experiment
from .recorded import BYTES, MEMORY, OPERATIONS, SIMULATED

Panel = Callable[[Any, Sequence[Experiment]], dict[str, Any]]  # Gives the legend's lines by label.

# By the name of its figure, each cost's column, label and unit.
COSTS = {
    "download": ("bytes_down", "Bytes down, over all clients", "B"),
    "upload": ("bytes_up", "Bytes up, over all clients", "B"),
    "operations": (OPERATIONS, "Operations, over all clients", "FLOP"),
    "memory": (MEMORY, "The most memory that a client needed", "B"),
}


def panels_for(experiments: Sequence[Experiment]) -> dict[str, Panel]:
    """Returns the panels that have something to show, by name."""
    panels: dict[str, Panel] = {"rounds": _by_rounds}
    if any(experiment.costs()[BYTES].sum(skipna=False) > 0 for experiment in experiments):
        panels["bytes"] = _by_bytes
    if any(experiment.has_clock for experiment in experiments):
        panels["time"] = _by_time
    return panels


def cost_panels(experiments: Sequence[Experiment]) -> dict[str, Panel]:
    """Returns a panel for each single cost that some experiment has counted."""
    return {
        name: functools.partial(_by_cost, *cost)
        for name, cost in COSTS.items()
        if any(each.costs().get(cost[0], 0) > 0 for each in experiments)
    }


def draw(paths: Sequence[Path], experiments: Sequence[Experiment], panels: Sequence[Panel]) -> None:
    """Draws the panels side by side: the mean over seeds, with their range shaded."""
    with figures.drawing(paths, len(panels)) as figure:
        lines: dict[str, Any] = {}
        for axes, panel in zip(figure.axes, panels, strict=True):
            lines = lines | panel(axes, experiments)
            figures.name_y(axes, min((each.metric for each in experiments), key=len))
        figures.add_legend(figure, list(lines.values()), list(lines))


def by_tier(axes: Any, experiments: Sequence[Experiment]) -> dict[str, Any]:
    tiers, lines = ByTier(experiments), {}
    rows = tiers.lines()
    for number, (label, of_tier) in enumerate(rows):
        places = list(map(tiers.names.index, of_tier))
        # NumPy's, since a seed that diverged must not be skipped.
        finals = [np.array(each.finals()) for each in of_tier.values()]
        mean, least, most = zip(*((f.mean(), f.min(), f.max()) for f in finals), strict=True)
        style = figures.curve_style(number, len(rows), 1)
        (lines[label],) = axes.plot(places, mean, **style)
        axes.vlines(places, least, most, style["color"], linewidth=0.8)
    axes.set_xticks(range(len(tiers.names)), tiers.names)
    axes.set_xlabel("The tier" if tiers.is_numbered else "The tier's keep")
    return lines


def _by_rounds(axes: Any, experiments: Sequence[Experiment]) -> dict[str, Any]:
    lines = _curves(axes, experiments, lambda table: table.index.to_series())
    figures.count_rounds(axes)
    return lines


def _by_bytes(axes: Any, experiments: Sequence[Experiment]) -> dict[str, Any]:
    def both_ways(table: pd.DataFrame) -> pd.Series | None:
        total = table[BYTES].sum(axis=1, skipna=False).where(lambda x: x > 0)
        return total if total.notna().any() else None

    lines = _curves(axes, experiments, both_ways)
    figures.measure_along_x(axes, "Bytes down and up, over all clients", "B")
    return lines


def _by_cost(
    column: str, label: str, unit: str, axes: Any, experiments: Sequence[Experiment]
) -> dict[str, Any]:
    def counted(table: pd.DataFrame) -> pd.Series | None:
        return table[column] if column in table and table[column].notna().any() else None

    # Memory is no running total, so a curve against it would be a vertical line.
    lines = _curves(axes, experiments, counted, only_last=column == MEMORY)
    figures.measure_along_x(axes, label, unit)
    return lines


def _by_time(axes: Any, experiments: Sequence[Experiment]) -> dict[str, Any]:
    lines = _curves(axes, experiments, lambda table: table.get(SIMULATED))
    figures.measure_along_x(axes, "Simulated seconds", "")
    return lines


def _curves(
    axes: Any,
    experiments: Sequence[Experiment],
    along: Callable[[pd.DataFrame], Any],
    only_last: bool = False,
) -> dict[str, Any]:
    lines = {}
    for number, experiment in enumerate(experiments):
        runs = experiment.runs
        curves = pd.concat([run.curve(experiment.metric) for run in runs], axis=1, join="inner")
        curves = curves.tail(1) if only_last else curves
        places = [along(run.evaluations.loc[curves.index]) for run in runs]
        if all(place is not None for place in places):
            x, style = (
                sum(places) / len(runs),
                figures.curve_style(number, len(experiments), len(curves)),
            )
            (lines[experiment.label],) = axes.plot(x, curves.mean(axis=1, skipna=False), **style)
            shade = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
            axes.fill_between(x, curves.min(axis=1), curves.max(axis=1), **shade)
    return lines
