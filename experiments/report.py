"""Compares runs in a Markdown table, and plots them against rounds, bytes and simulated time.

Give it the output folders of runs or of sweeps. Runs that differ only in their seed share a row,
with their mean and standard deviation. A baseline's run gets the paper's figure beside it.

Examples:
  tff-fl-report runs/submodel runs/fed_avg
  tff-fl-report runs/sweep --target=0.9 --output_dir=runs/report
"""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

from tff_fl import durable

from .cli.command import run_command
from .cli.options import Flag, Options
from .reports.baseline import baseline_of
from .reports.comparison import (
    Experiment,
    as_code,
    draw,
    group_by_seed,
    markdown_table,
    shown_costs,
)
from .reports.direction import MODE, is_accuracy
from .reports.recorded import Run, default_metric, find_runs

_MEASURE = [
    Flag("metric", str, None, "A column of metrics.csv. By default test_accuracy, or test_loss."),
    Flag("target", float, None, "Gives the rounds and time to this value, such as 0.97."),
    MODE._replace(needs="--target"),
    Flag("last_rounds", int, None, "Averages the evaluations in so many rounds.", minimum=1),
]
GROUPS = {
    "Report": [
        *_MEASURE,
        Flag("output_dir", str, None, "For report.md and report.png. Without it, only prints."),
    ]
}


def report(options: Options) -> None:
    if not options.positional:
        raise ValueError("Name the folders to compare, as in: tff-fl-report runs/a runs/b")
    runs = _evaluated(find_runs(options.positional))
    asked, metric = options.take_given(_MEASURE), default_metric(runs, "test")
    if is_accuracy(asked.get("metric", metric)) and not 0 <= asked.get("target", 0) <= 1:
        raise ValueError(f"--target is {asked['target']:g}; give an accuracy such as 0.97.")
    if "mode" in asked and "target" not in asked:
        raise ValueError("--mode has no effect here: it needs --target.")

    experiments, rows = [], []
    for label, group in group_by_seed(runs):
        experiment, published = Experiment(label, group, metric), ""
        # The paper's figure says nothing about another metric.
        if (baseline := baseline_of(group[0])) and asked.get("metric", metric) == "test_accuracy":
            experiment = Experiment.as_published(baseline, group)
            published = _published(baseline.facts, baseline.total_rounds)
        experiments.append(dataclasses.replace(experiment, **asked))
        rows.append(_row(experiments[-1], asked.get("metric", metric)) | {"Paper": published})
    table = markdown_table(rows)
    print(table)

    if output_dir := options.take("output_dir"):
        folder = Path(output_dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        draw(folder / "report.png", experiments)
        durable.write_text(folder / "report.md", f"{table}\n\n![The runs' curves](report.png)\n")
        print(f"\nThe report is in {folder}.")


def _evaluated(runs: Sequence[Run]) -> list[Run]:
    if not any(run.rounds for run in runs):
        raise ValueError("None of these runs has been evaluated yet. Let them run longer.")
    for run in runs:
        if not run.rounds:
            warnings.warn(f"{run.folder} has no evaluation yet, and is left out.", stacklevel=1)
    return [run for run in runs if run.rounds]


def _published(facts: dict[str, str], rounds: int) -> str:
    if "Published" not in facts:
        return ""
    if "Target" in facts:
        return f"{facts['Published']} to {float(facts['Target']):.0%}"
    data = facts.get("Published on", "TFF's EMNIST")
    return f"{facts['Published']} after {rounds:,} rounds, on {data}"


def _row(experiment: Experiment, heading: str) -> dict[str, str]:
    other_metric = f" ({as_code(experiment.metric)})" if experiment.metric != heading else ""
    return {
        "Run": as_code(experiment.label),
        "Seeds": str(len(experiment.runs)),
        "Rounds": experiment.length(),
        as_code(heading): experiment.result() + other_metric,
        "Rounds to target": experiment.time_to_target(),
        "Simulated time": experiment.simulated_time(),
        "Simulated time to target": experiment.simulated_time_to_target(),
        **shown_costs(experiment.costs()),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(report, __doc__, GROUPS, arguments, takes_paths=True)


if __name__ == "__main__":
    main()
