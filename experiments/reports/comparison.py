"""Says what experiments reached over their seeds, and sets their tiers beside plain models."""

import contextlib
import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tff_fl._internal.choices import is_percentage, keep_name

from ..flags.algorithm_flags import parse_keep
from .baseline import Baseline
from .recorded import MEMORY, SIMULATED, Run, costs_in

_PERSONAL = "test_accuracy_personal"
_OF_THE_TASK = ["model", "data", "task", "only_digits", "test_clients", "validation_fraction"]
_OF_THE_TASK += ["label_column", "label_columns", "feature_columns", "client_column"]
_OF_THE_TASK += ["partition", "num_clients", "dirichlet_alpha", "loss", "scale_targets"]
_OF_THE_TASK += [
    "window",
    "horizon",
    "target",
    "target_columns",
    "item_column",
    "max_items",
    "item_units",
]
TOGETHER = "The plain runs together"
_WHOLE = keep_name(1.0)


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
        metric = facts.get("Metric", _PERSONAL if is_personal else "test_accuracy")
        return cls(baseline.name, runs, metric, int(facts.get("Last rounds", 1)), target)

    def finals(self) -> list[float]:
        return [run.final(self.metric, self.last_rounds) for run in self.runs]

    def rounds_to_target(self) -> list[int]:
        """Lists the round in which each run reached the target, for those that did."""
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
        count = min(len(run.last(self.metric, self.last_rounds)) for run in self.runs)
        is_mean = count > 1 and np.isfinite(self.finals()).all()
        return self.figure() + (f" (mean of {count} evaluations)" if is_mean else "")

    def figure(self) -> str:
        finals = pd.Series(self.finals())
        if lacking := int((~np.isfinite(finals)).sum()):  # A mean over the rest would flatter.
            seeds = f" for {lacking} of {len(finals)} seeds" if len(finals) > 1 else ""
            return f"no finite figure{seeds}"
        scale, style, unit = (100, ".2f", "%") if is_percentage(self.metric) else (1, ".4g", "")
        text = f"{scale * finals.mean(skipna=False):{style}}"
        if len(finals) > 1:
            text += f" ± {scale * finals.std(skipna=False):{style}}"
        return text + unit

    def time_to_target(self) -> str:
        """Shows the rounds to the target, or how many seeds reached it."""
        if self.target is None:
            return ""
        target = f"{100 * self.target:g}%" if is_percentage(self.metric) else f"{self.target:g}"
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
        return self._shown_seconds([run.rounds for run in self.runs])

    def simulated_time_to_target(self) -> str:
        """Shows the simulated time to the target, if every seed reached it."""
        return self._shown_seconds(self.rounds_to_target())

    def seconds_at(self, rounds: Sequence[int]) -> list[float]:
        """Lists each seed's simulated time at its own round, or nothing unless all have one."""
        if not self.has_clock or len(rounds) < len(self.runs):
            return []
        return [r.evaluations[SIMULATED][at] for r, at in zip(self.runs, rounds, strict=True)]

    def _shown_seconds(self, rounds: Sequence[int]) -> str:
        if not (seconds := self.seconds_at(rounds)):
            return ""
        mean = statistics.mean(seconds)
        style = ",.0f" if mean >= 100 else ".3g"
        spread = f" ± {statistics.stdev(seconds):{style}}" if len(seconds) > 1 else ""
        return f"{mean:{style}}{spread} s"

    def costs(self) -> pd.Series:
        """The totals over all rounds, as means over the seeds."""
        totals = (run.evaluations[costs_in(run.evaluations)].iloc[-1] for run in self.runs)
        return pd.DataFrame(totals).mean(skipna=False)


def mean_and_deviation(name: str, values: Sequence[float], deviation: str = "") -> dict[str, float]:
    """Returns them as cells of a CSV file. One value has no deviation, and none has no cell."""
    series = pd.Series(values, dtype=float)
    cells = {name: series.mean(skipna=False)} if len(values) else {}
    if len(values) > 1:
        cells[deviation or f"{name}_deviation"] = series.std(skipna=False)
    return {column: round(value, 9) for column, value in cells.items()}


class ByTier:
    """Sets the tiers of submodel runs beside the plain models of their sizes.

    Attributes:
      names: The tiers of all runs that have several, from the narrowest.
      is_numbered: Whether those are the tiers' numbers, and not their `keep`. They are if some run
        has exits, which no width names, and all deal their clients by the same `--tier_shares`. A
        plain run then stands in its `--lowest_tier`.
    """

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        self._experiments = experiments
        self._tiered = [each for each in experiments if len(narrow_models(each)) > 1]
        names = dict.fromkeys(name for each in self._tiered for name in narrow_models(each))
        self.names = list(names)
        with contextlib.suppress(ValueError):  # Unless some name layers.
            self.names = sorted(names, key=float)
        flags = [each.runs[0].flags for each in self._tiered]
        shares = {each.get("tier_shares") for each in flags}
        self._shares = shares.pop() if len(shares) == 1 else None
        numbers = list(map(str, range(len(self._shares.split(","))))) if self._shares else []
        self.is_numbered = any("exit_after" in each for each in flags) and all(
            len(narrow_models(each)) == len(numbers) for each in self._tiered
        )
        if self.is_numbered:
            self.names = numbers
        self._plain = [each for each in experiments if self._plain_size(each)]

    def of(self, experiment: Experiment) -> dict[str, Experiment]:
        """The experiment as measured on each tier's model that it has."""
        size = self._plain_size(experiment)
        found = {size: experiment} if size else narrow_models(experiment)
        if self.is_numbered and len(found) > 1:
            return dict(zip(self.names, found.values(), strict=True))
        return {name: found[name] for name in self.names if name in found}

    def plain_together(self) -> dict[str, Experiment]:
        """Returns each tier's plain run, or nothing unless every tier has exactly one."""
        found = {name: each for plain in self._plain for name, each in self.of(plain).items()}
        is_complete = len(self._plain) == len(found) == len(self.names)
        return {name: found[name] for name in self.names} if is_complete else {}

    def plain_costs(self) -> pd.Series:
        """Sums the costs of serving every tier with a plain model of its own."""
        costs = pd.DataFrame(each.costs() for each in self._plain)
        return costs.apply(lambda c: (c.max if c.name == MEMORY else c.sum)(skipna=False))

    def lines(self) -> list[tuple[str, dict[str, Experiment]]]:
        together = self.plain_together()
        others = (each for each in self._experiments if not (together and self._plain_size(each)))
        lines = [(each.label, self.of(each)) for each in others if self.of(each)]
        return [*lines, (TOGETHER, together)] if together else lines

    def _plain_size(self, experiment: Experiment) -> str | None:
        flags = experiment.runs[0].flags
        if not flags or {"keep", "keys"} & flags.keys() or narrow_models(experiment):
            return None
        if not all(_is_same_task(experiment.runs[0], each.runs[0]) for each in self._tiered):
            return None
        if self.is_numbered:
            return flags.get("lowest_tier") if flags.get("tier_shares") == self._shares else None
        if {"shorten_model", "train_layers"} & flags.keys():
            return None
        if any("shrink_model" in each.runs[0].flags for each in self._tiered):
            return None  # Their tiers are shares of another model.
        size = keep_name(parse_keep(flags["shrink_model"])) if "shrink_model" in flags else _WHOLE
        return size if size in self.names else None


def narrow_models(experiment: Experiment) -> dict[str, Experiment]:
    """Returns the experiment as measured on each of its narrow models, by their names."""
    prefix, runs = f"{experiment.metric}_keep_", experiment.runs
    return {
        column.removeprefix(prefix): dataclasses.replace(experiment, metric=column)
        for column in runs[0].evaluations
        if column.startswith(prefix) and all(column in run.evaluations for run in runs)
    }


def _is_same_task(first: Run, second: Run) -> bool:
    """Whether the flags name the same model, data and clients."""
    return all(first.flags.get(name) == second.flags.get(name) for name in _OF_THE_TASK)
