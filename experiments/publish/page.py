"""Fills the template of the results page with a table for each family of baselines."""

import shlex
import statistics
import string
from collections.abc import Sequence
from pathlib import Path

from tff_fl._internal.choices import RECALL, TOP

from ..reports.baseline import Baseline, all_baselines
from ..reports.choice import ROUNDS_TO_TARGET, TIME_TO_TARGET
from ..reports.comparison import ByTier, Experiment
from ..reports.rows import cost_cells, plain_rows, tier_cells
from ..reports.tables import Verbatim, as_code, markdown_table
from .tables import Results, Row

ROOT = Path(__file__).parents[2]
_OVER_CLIENTS = {"Mean over clients": "mean_accuracy", "Worst tenth": "worst_tenth_accuracy"}


class Outcome:
    """What the results hold for one baseline, as cells of the page."""

    def __init__(self, baseline: Baseline, results: Results) -> None:
        self.baseline = baseline
        self._seeds, self._sweep = results.seeds(baseline), results.sweep(baseline)
        self._variants = (
            [] if baseline.variant else [Outcome(v, results) for v in baseline.variants]
        )
        runs = results.runs(baseline)
        for run in runs:
            if differences := baseline.differences(run):
                raise ValueError(
                    f"{run.folder} no longer fits {baseline.path.name}: {'; '.join(differences)}. "
                    "Delete its rows, and run the baseline again."
                )
        if len({run.rounds for run in runs}) > 1:
            raise ValueError(f"The seeds of {baseline.name} differ in length. Extend the shorter.")
        self.experiment = Experiment.as_published(baseline, runs)
        self.rounds = runs[0].rounds if runs else 0
        self._reached = bool(runs) and len(self.experiment.rounds_to_target()) == len(runs)
        self._counts_rounds = self._reached and "Last rounds" not in baseline.facts

    def status(self) -> str:
        part = f"{self.rounds:,} of {self.baseline.total_rounds:,} rounds"
        if self.rounds == self.baseline.total_rounds:
            return "run to its end"
        if self._reached:
            return f"not run to its end; stopped past its target, after {part}"
        return f"not run to its end; stopped after {part}" if self.rounds else "not run"

    def row(self, tiers: ByTier) -> dict[str, str]:
        experiment, total = self.experiment, self.baseline.total_rounds
        score = f"Recall@{TOP}" if RECALL in experiment.metric else "Accuracy"
        row = {"Flag file": Verbatim(self.baseline.name), "Rounds run": "not run", "Seeds": ""}
        row |= {"Rounds to target": "", "Simulated time to target": "", score: self._result()}
        row |= {each.baseline.variant: each._as_variant() for each in self._variants}
        row |= {title: self._over_clients(name) for title, name in _OVER_CLIENTS.items()}
        row |= tier_cells(tiers, experiment if self.rounds else None)
        row |= {"Paper": self.baseline.facts.get("Published", "")}
        if not self.rounds:
            return row
        return row | {
            "Rounds run": f"{self.rounds:,}" + (f" of {total:,}" if self.rounds < total else ""),
            "Seeds": str(len(experiment.runs)),
            "Rounds to target": experiment.time_to_target(),
            score: self._diverged() if self._counts_rounds else row[score],
            "Simulated time to target": experiment.simulated_time_to_target(),
            **cost_cells(experiment.costs()),
        }

    def _as_variant(self) -> str:
        if self._counts_rounds and not self._diverged():
            return self.experiment.time_to_target()
        is_cut_short = 0 < self.rounds < self.baseline.total_rounds
        return self.status() if is_cut_short else self._result() or self.status()

    def _result(self) -> str:
        figures = self._diverged(), self.experiment.result() if self.rounds else ""
        return "; the rest ".join(filter(None, figures))

    def _diverged(self) -> str:
        lost = len(self._seeds) - len(self.experiment.runs)
        return f"{lost} of {len(self._seeds)} seeds diverged" if lost else ""

    def _over_clients(self, name: str) -> str:
        column = f"by_client_{name}"
        figures = [100 * float(row[column]) for row in self._seeds if column in row]
        spread = f" ± {statistics.stdev(figures):.2f}" if len(figures) > 1 else ""
        return f"{statistics.mean(figures):.2f}{spread}%" if figures else ""

    def tuning_row(self) -> dict[str, str] | None:
        """Returns the settings that the baseline's sweep tried, or None if it had no sweep."""
        if not self._sweep:
            return None
        tried = []
        for row in self._sweep:
            flags = dict(each.split("=", 1) for each in shlex.split(row["setting"]))
            text = " and ".join(map(_short, flags.values())) + f": {_score(row)}"
            tried.append(f"**{text}**" if row["chosen"] == "yes" else text)
        return {
            "Flag file": Verbatim(self.baseline.name),
            "Tuned": " and ".join(map(as_code, flags)),
            "On validation clients": "; ".join(tried),
        }


def _short(value: str) -> str:
    try:
        return f"{float(value):g}"
    except ValueError:
        return value


def _score(row: Row) -> str:
    if row["diverged"] != "0":
        return "diverged"
    if row.get("failed", "0") != "0":
        return "failed"
    if ROUNDS_TO_TARGET in row:
        return f"{float(row[ROUNDS_TO_TARGET]):,.0f} rounds"
    if "reached" in row:
        return f"{float(row[TIME_TO_TARGET]):,.0f} s" if TIME_TO_TARGET in row else "not reached"
    names = "accuracy_personal", "accuracy", RECALL
    return f"{float(next(filter(None, (row.get(f'validation_{name}') for name in names)))):.1%}"


def families(results: Results) -> dict[str, list[Outcome]]:
    """Returns every baseline's outcome, by the table of the page that lists it."""
    found: dict[str, list[Outcome]] = {}
    for baseline in all_baselines():
        found.setdefault(baseline.table, []).append(Outcome(baseline, results))
    return found


def experiments_of(outcomes: Sequence[Outcome]) -> list[Experiment]:
    return [outcome.experiment for outcome in outcomes if outcome.rounds]


def has_curves(outcomes: Sequence[Outcome]) -> bool:
    return any(len(run.evaluations) > 1 for each in outcomes for run in each.experiment.runs)


def page(results: Results) -> str:
    path = results.folder / "template.md"
    template = path.read_text("utf-8")
    parts, tuning = {}, []
    for family, outcomes in families(results).items():
        if f"${family}" not in template:
            raise ValueError(f"{path} needs a ${family} for those baselines.")
        tiers = ByTier(experiments_of(outcomes))
        rows = [outcome.row(tiers) for outcome in outcomes]
        parts[family] = markdown_table(rows + plain_rows(tiers, "Flag file"))
        if has_curves(outcomes):
            parts[family] += f"\n\n![Accuracy against its costs](figures/results_{family}.png)"
        tuning += [row for outcome in outcomes if (row := outcome.tuning_row())]
    return string.Template(template).substitute(
        parts, tuning=markdown_table(tuning) if tuning else "No sweep is recorded."
    )
