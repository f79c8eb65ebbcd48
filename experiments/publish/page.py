"""Fills the template of the results page with the baselines' tables."""

import string
from collections.abc import Sequence
from pathlib import Path

from ..reports.baseline import all_baselines
from ..reports.by_tier import ByTier
from ..reports.comparison import Experiment
from ..reports.rows import plain_rows
from ..reports.tables import markdown_table
from .outcome import Outcome

ROOT = Path(__file__).parents[2]


def families(results: Path) -> dict[str, list[Outcome]]:
    """By their table."""
    found: dict[str, list[Outcome]] = {}
    for baseline in all_baselines():
        found.setdefault(baseline.table, []).append(Outcome(baseline, results))
    return found


def experiments_of(outcomes: Sequence[Outcome]) -> list[Experiment]:
    return [outcome.experiment for outcome in outcomes if outcome.rounds]


def has_curves(outcomes: Sequence[Outcome]) -> bool:
    return any(len(run.evaluations) > 1 for each in outcomes for run in each.experiment.runs)


def page(results: Path) -> str:
    template = (results / "template.md").read_text("utf-8")
    parts, tuning = {}, []
    for family, outcomes in families(results).items():
        if f"${family}" not in template:
            raise ValueError(f"{results / 'template.md'} needs a ${family} for those baselines.")
        tiers = ByTier(experiments_of(outcomes))
        rows = [outcome.row(tiers) for outcome in outcomes]
        parts[family] = markdown_table(rows + plain_rows(tiers, "Flag file"))
        if has_curves(outcomes):
            parts[family] += f"\n\n![Accuracy by rounds and by bytes](figures/results_{family}.png)"
        tuning += [row for outcome in outcomes if (row := outcome.tuning_row())]
    return string.Template(template).substitute(
        parts, tuning=markdown_table(tuning) if tuning else "No sweep is recorded."
    )
