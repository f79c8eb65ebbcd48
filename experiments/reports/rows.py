"""The cells that reports and the results page share, and the same figures as plain numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.ticker import EngFormatter

from .choice import ROUNDS_TO_TARGET, TIME_TO_TARGET
from .comparison import TOGETHER, ByTier, Experiment, mean_and_deviation, narrow_models
from .recorded import BYTES, MEMORY, OPERATIONS, SIMULATED, WITH_FROZEN
from .tables import Verbatim

_UNITS = dict.fromkeys([*BYTES, WITH_FROZEN, MEMORY], EngFormatter("B", 1)) | {
    OPERATIONS: EngFormatter("FLOP", 1)
}


def tier_cells(tiers: ByTier, experiment: Experiment | None) -> dict[str, str]:
    """Returns a cell for each tier, or one for the clients' model if no run has several."""
    if tiers.names:
        return _by_tier(tiers, tiers.of(experiment) if experiment else {})
    narrow = narrow_models(experiment).values() if experiment else ()
    return {"A client's model": "".join(each.figure() for each in narrow)}


def cost_cells(costs: pd.Series) -> dict[str, str]:
    """Returns the cells of bytes, memory and operations, empty for those that were not counted."""
    return {
        name.replace("_", " ").capitalize(): "" if pd.isna(costs.get(name)) else unit(costs[name])
        for name, unit in _UNITS.items()
    }


def plain_rows(tiers: ByTier, first_column: str) -> list[dict[str, str]]:
    """Returns a row for the plain runs together, if every tier has one."""
    if not (together := tiers.plain_together()):
        return []
    return [{first_column: TOGETHER} | _by_tier(tiers, together) | cost_cells(tiers.plain_costs())]


def as_numbers(experiments: Sequence[Experiment]) -> list[dict[str, Any]]:
    """Returns the rows of report.csv: accuracies from 0 to 1, and deviations in own columns."""
    tiers, rows = ByTier(experiments), []

    def of_tiers(found: Mapping[str, Experiment]) -> dict[str, Any]:
        prefix = "tier_" if tiers.is_numbered else "keep_"
        spreads = (mean_and_deviation(prefix + name, each.finals()) for name, each in found.items())
        return {name: value for spread in spreads for name, value in spread.items()}

    for each in experiments:
        row = {"run": each.label, "seeds": len(each.runs), "metric": each.metric}
        row |= {
            "rounds": min(run.rounds for run in each.runs),
            **mean_and_deviation("value", each.finals()),
        }
        row |= {"last_rounds": each.last_rounds} if each.last_rounds > 1 else {}
        row |= {} if each.target is None else {"target": each.target}
        row |= of_tiers(tiers.of(each) if tiers.names else narrow_models(each))
        if len(rounds := each.rounds_to_target()) == len(each.runs):
            row |= mean_and_deviation(ROUNDS_TO_TARGET, rounds)
            row |= mean_and_deviation(TIME_TO_TARGET, each.seconds_at(rounds))
        row |= mean_and_deviation(SIMULATED, each.seconds_at([run.rounds for run in each.runs]))
        rows.append(row | each.costs().dropna().to_dict())
    if together := tiers.plain_together():
        rows.append({"run": TOGETHER} | of_tiers(together) | tiers.plain_costs().dropna().to_dict())
    return rows


def _by_tier(tiers: ByTier, found: Mapping[str, Experiment]) -> dict[str, str]:
    headings = {n: f"Tier {n}" if tiers.is_numbered else Verbatim(f"keep={n}") for n in tiers.names}
    return {text: found[n].figure() if n in found else "" for n, text in headings.items()}
