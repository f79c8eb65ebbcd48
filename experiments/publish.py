"""Makes docs/results.md, its figures and the baselines' Status lines from experiments/results/.

It first copies there what it is given: runs of baselines, and the sweeps that tuned them,
whose folders have the baseline's name. It works in a checkout of the repository.

Examples:
  python -m experiments.publish
  python -m experiments.publish runs/mcmahan_2nn_iid runs/tuning/mcmahan_2nn_iid
"""

import csv
import dataclasses
import json
import re
import statistics
import string
from collections.abc import Sequence
from pathlib import Path

from tff_fl import durable

from .cli.command import run_command
from .cli.options import Options, without
from .reports.baseline import Baseline, all_baselines
from .reports.comparison import Experiment, as_code, draw, markdown_table, shown_costs
from .reports.recorded import Run, costs_in, find_runs

ROOT = Path(__file__).parents[1]
_OF_ONE_MACHINE = ("data", "output_dir", "ray_address", "ray_gpus_per_task")
_DIVERGED = "diverged_"
_BY_CLIENT = "by_client.json"
_OVER_CLIENTS = {"Mean over clients": "mean_accuracy", "Worst tenth": "worst_tenth_accuracy"}


def collect(path: Path, results: Path) -> None:
    if (path / "sweep.csv").exists() and "chosen" in (text := (path / "sweep.csv").read_text()):
        if path.name not in [baseline.name for baseline in all_baselines()]:
            raise ValueError(f"{path} is a sweep. Give its folder the name of the baseline.")
        (results / path.name).mkdir(exist_ok=True)
        durable.write_text(results / path.name / "sweep.csv", text)
        return
    known = [each for baseline in all_baselines() for each in (baseline, *baseline.variants)]
    for run in find_runs([path]):
        baseline = min(known, key=lambda each: len(each.differences(run)))
        if differences := baseline.differences(run):
            raise ValueError(
                f"{run.folder} is not the run of a baseline. The nearest is {baseline.name}, but "
                f"{'; '.join(differences)}."
            )
        folder = results / baseline.folder / f"seed_{run.flags['seed']}"
        if number := _round_of_divergence(run):
            folder.parent.mkdir(parents=True, exist_ok=True)
            durable.write_text(folder.with_name(f"{_DIVERGED}{folder.name}.txt"), f"{number}\n")
            continue
        if not 0 < run.rounds <= baseline.total_rounds:
            raise ValueError(
                f"{run.folder} was evaluated up to round {run.rounds}, and {baseline.name} has "
                f"rounds 1 to {baseline.total_rounds}."
            )
        interval = baseline.flags["rounds_per_eval"]
        if {"Target", "Last rounds"} & baseline.facts.keys() and run.flags[
            "rounds_per_eval"
        ] != interval:
            raise ValueError(
                f"The figure of {baseline.name} depends on how often it is evaluated, and "
                f"{run.folder} has another interval. Run it with --rounds_per_eval={interval}."
            )
        _store(run, folder)
        print(f"{run.folder}: {baseline.name}, {run.rounds} rounds.")


def _round_of_divergence(run: Run) -> int | None:
    """The last round of a run that ended early, with no client able to train."""
    *_, last = csv.DictReader((run.folder / "metrics.csv").read_text("utf-8-sig").splitlines())
    return int(last["round"]) if not run.finished and last.get("train_examples") == "0" else None


def _store(run: Run, folder: Path) -> None:
    """As a run's folder, with only the evaluations: a row's bytes are those since the last row."""
    if folder.exists() and find_runs([folder])[0].rounds > run.rounds:
        raise ValueError(f"{folder} holds a longer run than {run.folder}. Delete it to replace it.")
    folder.mkdir(parents=True, exist_ok=True)
    table = run.evaluations.filter(regex="^test_").copy()
    totals = run.evaluations[costs_in(run.evaluations)]
    table[totals.columns] = (totals - totals.shift(fill_value=0)).astype(int)
    durable.write_text(folder / "metrics.csv", table.to_csv(float_format="%.6g", na_rep="nan"))
    flags = without((run.folder / "run.flags").read_text("utf-8"), *_OF_ONE_MACHINE)
    durable.write_text(folder / "run.flags", flags)
    record = json.loads((run.folder / "run.json").read_bytes())
    record = {name: record[name] for name in ("tff_fl_format", "data set")}
    durable.write_text(folder / "run.json", json.dumps(record, indent=1) + "\n")
    if "test_by_client" in run.flags:
        spreads = json.loads((run.folder / "summary.json").read_bytes())["by_client"]
        spread = spreads.get("test_personal", spreads["test"])
        durable.write_text(folder / _BY_CLIENT, json.dumps(spread, indent=1) + "\n")


class Outcome:
    """What the results folder holds for one baseline."""

    def __init__(self, baseline: Baseline, results: Path) -> None:
        self.baseline, self._folder = baseline, results / baseline.folder
        self._variants = (
            [] if baseline.variant else [Outcome(v, results) for v in baseline.variants]
        )
        seeds = sorted(self._folder.glob("seed_*"))
        runs = find_runs(seeds)
        for run in runs:
            if differences := baseline.differences(run):
                raise ValueError(
                    f"{run.folder} no longer fits {baseline.path.name}: {'; '.join(differences)}. "
                    "Delete it, and run the baseline again."
                )
        if len({run.rounds for run in runs}) > 1:
            raise ValueError(f"The seeds in {self._folder} differ in length. Extend the shorter.")
        self.experiment = Experiment.as_published(baseline, runs)
        self.rounds = runs[0].rounds if runs else 0
        self._reached = bool(runs) and len(self.experiment.rounds_to_target()) == len(runs)

    def status(self) -> str:
        part = f"{self.rounds:,} of {self.baseline.total_rounds:,} rounds"
        if self.rounds == self.baseline.total_rounds:
            return "run to its end"
        if self._reached:
            return f"not run to its end; stopped past its target, after {part}"
        return f"not run to its end; stopped after {part}" if self.rounds else "not run"

    def row(self) -> dict[str, str]:
        experiment, total = self.experiment, self.baseline.total_rounds
        counts_rounds = experiment.target is not None and "Last rounds" not in self.baseline.facts
        row = {"Flag file": as_code(self.baseline.name), "Rounds run": "not run", "Seeds": ""}
        row |= {"Rounds to target": "", "Accuracy": self._result()}
        row |= {each.baseline.variant: each._result_or_status() for each in self._variants}
        row |= {title: self._over_clients(name) for title, name in _OVER_CLIENTS.items()}
        row |= {"A client's model": ""}
        row |= {"Paper": self.baseline.facts.get("Published", ""), "Goal": self._verdict()}
        if not self.rounds:
            return row | {"Bytes down": "", "Bytes up": "", "Operations": ""}
        return row | {
            "Rounds run": f"{self.rounds:,}" + (f" of {total:,}" if self.rounds < total else ""),
            "Seeds": str(len(experiment.runs)),
            "Rounds to target": experiment.time_to_target(),
            "Accuracy": "" if counts_rounds and self._reached else row["Accuracy"],
            "A client's model": ", ".join(
                dataclasses.replace(experiment, metric=column).result()
                for column in experiment.runs[0].evaluations.filter(regex="^test_accuracy_keep_")
            ),
            **shown_costs(experiment.costs()),
        }

    def _result_or_status(self) -> str:
        is_cut_short = 0 < self.rounds < self.baseline.total_rounds
        return self.status() if is_cut_short else self._result() or self.status()

    def _result(self) -> str:
        figures = [self.experiment.result()] if self.rounds else []
        if lost := len(list(self._folder.glob(f"{_DIVERGED}*"))):
            figures.insert(0, f"{lost} of {lost + len(self.experiment.runs)} seeds diverged")
        return "; the rest ".join(figures)

    def _over_clients(self, name: str) -> str:
        files = sorted(self._folder.glob(f"seed_*/{_BY_CLIENT}"))
        figures = [100 * json.loads(file.read_bytes())[name] for file in files]
        spread = f" ± {statistics.stdev(figures):.2f}" if len(figures) > 1 else ""
        return f"{statistics.mean(figures):.2f}{spread}%" if figures else ""

    def _verdict(self) -> str:
        if not (goal := self.baseline.facts.get("Goal", "")):
            return ""
        margin, published = (_first_number(x) for x in (goal, self.baseline.facts["Published"]))
        if self._reached:
            excess = statistics.mean(self.experiment.rounds_to_target()) / published
            outside, better = not 1 / margin <= excess <= margin, excess < 1
        elif self.rounds < self.baseline.total_rounds:
            return f"{goal}: open"
        elif self.experiment.target is not None:
            outside, better = True, False
        else:
            lead = 100 * statistics.mean(self.experiment.finals()) - published
            outside, better = not abs(lead) <= margin, lead > 0
        if not outside:
            return f"{goal}: met"
        return f"{goal}: **{'no, ours is better' if better else 'missed'}**"

    def tuning_row(self) -> dict[str, str] | None:
        if not (self._folder / "sweep.csv").exists():
            return None
        tried = []
        for row in csv.DictReader((self._folder / "sweep.csv").read_text().splitlines()):
            flags = list(row)[: list(row).index("seeds")]
            score = row.get("validation_accuracy_personal", row.get("validation_accuracy"))
            text = " and ".join(f"{float(row[flag]):g}" for flag in flags)
            text += f": {float(score):.1%}" if score else ": diverged"
            tried.append(f"**{text}**" if row["chosen"] == "yes" else text)
        return {
            "Flag file": as_code(self.baseline.name),
            "Tuned": " and ".join(map(as_code, flags)),
            "Validation accuracy": "; ".join(tried),
        }


def _first_number(text: str) -> float:
    return float(re.findall(r"[\d.]+", text)[0])


def families(results: Path) -> dict[str, list[Outcome]]:
    """By their table."""
    found: dict[str, list[Outcome]] = {}
    for baseline in all_baselines():
        found.setdefault(baseline.table, []).append(Outcome(baseline, results))
    return found


def _plain_runs_together(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """What it costs to serve every tier without submodels, if each has its plain run."""
    plain = [outcome for outcome in outcomes if "lowest_tier" in outcome.baseline.flags]
    lowest = [int(outcome.baseline.flags["lowest_tier"]) for outcome in plain]
    if not plain or not all(outcome.rounds for outcome in plain):
        return {}
    if sorted(lowest) != list(range(len(plain[0].baseline.flags["tier_shares"].split(",")))):
        return {}
    costs = sum(outcome.experiment.costs() for outcome in plain)
    return {"Flag file": "The plain runs together", **shown_costs(costs)}


def page(results: Path) -> str:
    template = (results / "template.md").read_text("utf-8")
    parts, tuning = {}, []
    for family, outcomes in families(results).items():
        if f"${family}" not in template:
            raise ValueError(f"{results / 'template.md'} needs a ${family} for those baselines.")
        rows = [outcome.row() for outcome in outcomes]
        if together := _plain_runs_together(outcomes):
            rows.append(dict.fromkeys(rows[0], "") | together)
        parts[family] = markdown_table(rows)
        if any(outcome.rounds for outcome in outcomes):
            parts[family] += f"\n\n![Accuracy by rounds and by bytes](figures/results_{family}.png)"
        tuning += [row for outcome in outcomes if (row := outcome.tuning_row())]
    return string.Template(template).substitute(
        parts, tuning=markdown_table(tuning) if tuning else "No sweep is recorded."
    )


def publish(options: Options) -> None:
    results, figures = ROOT / "experiments" / "results", ROOT / "docs" / "figures"
    if not (results / "template.md").exists():
        raise FileNotFoundError(f"{results} is missing. Run this in a checkout of the repository.")
    for path in options.positional:
        collect(Path(path).expanduser().resolve(), results)
    durable.write_text(ROOT / "docs" / "results.md", page(results))
    figures.mkdir(exist_ok=True)
    for family, outcomes in families(results).items():
        if experiments := [outcome.experiment for outcome in outcomes if outcome.rounds]:
            draw(figures / f"results_{family}.png", experiments)
        for outcome in outcomes:
            path, status = outcome.baseline.path, f"# Status: {outcome.status()}"
            durable.write_text(path, re.sub("# Status: .*", status, path.read_text("utf-8")))
    print("docs/results.md is current.")


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(publish, __doc__, {}, arguments, takes_paths=True)


if __name__ == "__main__":
    main()
