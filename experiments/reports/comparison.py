"""Groups runs over their seeds, and sets the groups side by side in a table and a figure."""

import dataclasses
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from tff_fl import durable

from .baseline import Baseline
from .direction import is_accuracy
from .labels import labels_of
from .recorded import BYTES, OPERATIONS, SIMULATED, Run, costs_in
from .repeats import is_repeat

_bytes = EngFormatter(unit="B", places=1)
_operations = EngFormatter(unit="FLOP", places=1)
_PERSONAL = "test_accuracy_personal"
_LINES = ("-", "--", ":", "-.")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Runs that differ only in their seed, and how they are measured."""

    label: str
    runs: Sequence[Run]
    metric: str
    last_rounds: int = 1
    target: float | None = None
    mode: str | None = None

    @classmethod
    def as_published(cls, baseline: Baseline, runs: Sequence[Run]) -> "Experiment":
        facts = baseline.facts
        target = float(facts["Target"]) if "Target" in facts else None
        is_personal = any(_PERSONAL in run.evaluations for run in runs)
        metric = _PERSONAL if is_personal else "test_accuracy"
        return cls(baseline.name, runs, metric, int(facts.get("Last rounds", 1)), target)

    def finals(self) -> list[float]:
        return [run.final(self.metric, self.last_rounds) for run in self.runs]

    def rounds_to_target(self) -> list[int]:
        """Of the runs that reached it."""
        if self.target is None:
            return []
        rounds = (run.rounds_to(self.metric, self.target, self.mode) for run in self.runs)
        return [number for number in rounds if number is not None]

    def length(self) -> str:
        fewest, most = (pick(run.rounds for run in self.runs) for pick in (min, max))
        text = f"{fewest:,}" + (f" to {most:,}" if most > fewest else "")
        if stopped := sum(run.stopped for run in self.runs):
            some = f"{stopped} of {len(self.runs)} " if stopped < len(self.runs) else ""
            return f"{text} ({some}stopped early)"
        return text if self.runs[0].finished else f"{text} (unfinished)"

    def result(self) -> str:
        finals = pd.Series(self.finals())
        if lacking := int((~np.isfinite(finals)).sum()):  # A mean over the rest would flatter.
            seeds = f" for {lacking} of {len(finals)} seeds" if len(finals) > 1 else ""
            return f"no finite figure{seeds}"
        scale, style, unit = (100, ".2f", "%") if is_accuracy(self.metric) else (1, ".4g", "")
        text = f"{scale * finals.mean(skipna=False):{style}}"
        if len(finals) > 1:
            text += f" ± {scale * finals.std(skipna=False):{style}}"
        count = min(len(run.last(self.metric, self.last_rounds)) for run in self.runs)
        return text + unit + (f" (mean of {count} evaluations)" if count > 1 else "")

    def time_to_target(self) -> str:
        if self.target is None:
            return ""
        target = f"{100 * self.target:g}%" if is_accuracy(self.metric) else f"{self.target:g}"
        rounds = self.rounds_to_target()
        if not rounds:
            return f"{target} not reached"
        if len(rounds) < len(self.runs):  # A mean over the lucky seeds would flatter.
            return f"{target} reached by {len(rounds)} of {len(self.runs)} seeds"
        if len(rounds) == 1:
            return f"{rounds[0]:,} to {target}"
        return f"{statistics.mean(rounds):,.1f} ± {statistics.stdev(rounds):,.1f} to {target}"

    @property
    def has_clock(self) -> bool:
        return all(SIMULATED in run.evaluations for run in self.runs)

    def simulated_time(self) -> str:
        return self._seconds_at([run.rounds for run in self.runs])

    def simulated_time_to_target(self) -> str:
        """Empty unless every seed reached it, which `time_to_target` says."""
        return self._seconds_at(self.rounds_to_target())

    def _seconds_at(self, rounds: Sequence[int]) -> str:
        if not self.has_clock or len(rounds) < len(self.runs):
            return ""
        seconds = [r.evaluations[SIMULATED][at] for r, at in zip(self.runs, rounds, strict=True)]
        mean = statistics.mean(seconds)
        style = ",.0f" if mean >= 100 else ".3g"
        spread = f" ± {statistics.stdev(seconds):{style}}" if len(seconds) > 1 else ""
        return f"{mean:{style}}{spread} s"

    def costs(self) -> pd.Series:
        """The totals over all rounds, as means over the seeds."""
        totals = (run.evaluations[costs_in(run.evaluations)].iloc[-1] for run in self.runs)
        return pd.DataFrame(totals).mean(skipna=False)


def shown_costs(costs: pd.Series) -> dict[str, str]:
    """As cells. A process may count no bytes, and a run no operations."""
    units = dict.fromkeys(BYTES, _bytes) | {OPERATIONS: _operations}
    return {
        name.replace("_", " ").capitalize(): "" if pd.isna(costs.get(name)) else unit(costs[name])
        for name, unit in units.items()
    }


def group_by_seed(runs: Sequence[Run]) -> list[tuple[str, list[Run]]]:
    """Each group is labelled by the settings that set it apart, or else by its folder."""
    groups: list[list[Run]] = []
    for run in runs:
        own = next((g for g in groups if all(is_repeat(run, other) for other in g)), None)
        if own is None:
            groups.append(own := [])
        own.append(run)
    labels = labels_of([group[0] for group in groups])
    return [
        (label if label and labels.count(label) == 1 else _folders(group), group)
        for label, group in zip(labels, groups, strict=True)
    ]


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns with no entry are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_code(text: str) -> str:
    """For a table's cell, in which the user's text must not turn into markup."""
    text = " ".join(text.splitlines()).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"


def draw(path: Path, experiments: Sequence[Experiment]) -> None:
    """The mean over seeds against rounds, bytes and any simulated time, with the range shaded."""
    panels = 2 + any(experiment.has_clock for experiment in experiments)
    figure = Figure(figsize=(5 * panels, 4 + 0.22 * len(experiments)), layout="constrained")
    by_round, by_bytes, *by_time = figure.subplots(1, panels, sharey=True)
    lines = []
    for number, experiment in enumerate(experiments):
        runs, color = experiment.runs, f"C{number % 10}"
        curves = pd.concat([run.curve(experiment.metric) for run in runs], axis=1, join="inner")
        moved = sum(run.evaluations.loc[curves.index, BYTES].sum(axis=1) for run in runs)
        places = [(by_round, curves.index), (by_bytes, moved / len(runs))]
        if experiment.has_clock:
            seconds = sum(run.evaluations.loc[curves.index, SIMULATED] for run in runs)
            places.append((by_time[0], seconds / len(runs)))
        for axes, x in places:
            (line,) = axes.plot(
                x,
                curves.mean(axis=1, skipna=False),
                color=color,
                linestyle=_LINES[number // 10 % len(_LINES)],
                marker="." if len(curves) < 30 else "",
            )
            axes.fill_between(x, curves.min(axis=1), curves.max(axis=1), color=color, alpha=0.15)
        lines.append(line)
    metric = min((each.metric for each in experiments), key=len)
    by_round.set(xlabel="round", ylabel=metric.replace("_", " "))
    by_round.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    titles = "bytes down and up, over all clients", "simulated seconds"
    for axes, title in zip([by_bytes, *by_time], titles, strict=False):
        low, high = axes.dataLim.intervalx
        axes.set(xlabel=title, xscale="log" if high > 20 * low else "linear")
    by_bytes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    if is_accuracy(metric):
        by_round.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in by_round, by_bytes, *by_time:
        axes.grid(alpha=0.3)
    legend = figure.legend(lines, [""] * len(lines), loc="outside lower left", frameon=False)
    for text, experiment in zip(legend.get_texts(), experiments, strict=True):
        text.set(text=experiment.label, parse_math=False)
    with durable.replacing(path) as draft:
        figure.savefig(draft, dpi=90)


def _folders(runs: Sequence[Run]) -> str:
    return str(runs[0].folder) + (f" and {len(runs) - 1} more" if len(runs) > 1 else "")
