"""Runs a grid over any flags and seeds, and chooses the best setting on validation clients.

Every other flag goes to each run. The same command resumes, and one with more values, seeds or
rounds trains only what is new. With --runtime=ray the runs go in parallel, and on a cluster every
node must see the same files. The output folder gets a folder per run, sweep.csv and best.flags.

Examples:
  tff-fl-sweep --grid=client_learning_rate=0.03,0.1,0.3 --seeds=0,1 --validation_fraction=0.2 \\
      --output_dir=runs/rates
  tff-fl-sweep --grid=selection=random,rolling --grid=keep=0.5,0.25+1.0 --nochoose \\
      --output_dir=runs/selections
  tff-fl-sweep --rule=proximal --grid=proximal.strength=0.01,0.1 --validation_fraction=0.2 \\
      --output_dir=runs/proximal
"""

import contextlib
import itertools
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tff_fl._internal import durable
from tff_fl._internal.csv_files import write_table

from .flags import grid
from .flags.command import run_command
from .flags.options import Flag, Groups, Options, name_of, peek
from .reports import choice
from .reports.recorded import Run, higher_is_better, read_run
from .tasks import sweep_runs
from .tasks.sweep_runs import Failure

_BEST = "best.flags"
_BINARY = Flag(
    "binary",
    ("emnist", "timeseries", "text", "recommend"),
    "emnist",
    "Whose flags and runs these are.",
)
FLAGS = [
    Flag(
        "grid",
        "repeated",
        None,
        "FLAG=A,B,C, once for each flag; FLAG may be flagfile, or a spec's field such as "
        "proximal.strength. Put ; between values that hold commas, and + between tiers or rules.",
    ),
    Flag("seeds", list, None, "Such as 0,1,2. By default --seed."),
    _BINARY,
    Flag("choose", bool, True, "--nochoose only runs, and needs no validation clients."),
    Flag(
        "metric",
        "repeated",
        None,
        "The column to choose on: by default the validation recall, accuracy or loss. Repeat it "
        "with a spec to give every run a further metric.",
    ),
    *choice.FLAGS,
    Flag("cpus_per_run", int, 1, "What a run reserves on Ray.", "--runtime=ray", minimum=1),
]


class Sweep:
    """A grid of runs. It checks all their flags at once, so a mistake shows before any starts."""

    def __init__(self, options: Options, binary: str) -> None:
        self._binary, self._groups = binary, sweep_runs.binary_named(binary).GROUPS
        flags = {flag.name: flag for group in self._groups.values() for flag in group}
        own = ("seed", "output_dir", "ray_address", "ray_gpus_per_task", "metric")
        options.take_given(flag for flag in flags.values() if flag.name not in own)
        self._ray = None
        if options.take("runtime") == "ray":
            options.settle("runtime", "local")
            of_ray = "ray_address", "cpus_per_run", "ray_gpus_per_task"
            self._ray = [options.take(name) for name in of_ray]
            for name in of_ray:
                options.settle(name, None)
        column, metrics = _column_and_specs(options)
        options.settle("metric", metrics or None)
        common = options.as_arguments(options.applied)

        options.take("binary")
        if not (output_dir := options.take("output_dir")):
            raise ValueError("A sweep needs --output_dir. Each run gets a folder inside it.")
        self._folder = Path(output_dir).expanduser()
        if (self._folder / "run.json").exists():
            raise ValueError(f"{self._folder} holds a single run. Choose another --output_dir.")
        self._seeds = _seeds(options)
        self._settings = grid.settings_of(options.take("grid") or [], flags, len(self._seeds))
        self._arguments = [grid.arguments_of(each, common, flags) for each in self._settings]
        chooses = options.take("choose") and len(self._settings) > 1
        self._choice = choice.Choice(options, column) if chooses else None
        if column and not chooses:
            raise ValueError(f"--metric={column} has no effect here: it needs {choice.CHOOSING}.")
        options.refuse_unused()
        runs = [Options(self._groups, arguments) for arguments in self._arguments]
        for run in runs:
            self._check(run)
        if self._choice:
            self._require_comparable(runs, self._choice.metric, self._choice.mode)

    def _require_comparable(self, runs: Sequence[Options], metric: str, mode: str | None) -> None:
        tasks = {run.applied.get("task") for run in runs}
        if not metric and (self._binary == "timeseries" or "regression" in tasks):
            metric = "validation_loss"
        losses = {str(run.applied.get("loss")) for run in runs}
        if metric.startswith("validation_loss") and len(losses) > 1:
            raise ValueError(
                f"The runs differ in their loss, so {metric} cannot compare them. Choose on a "
                "metric, as in --metric=mean_absolute_error "
                "--metric=validation_mean_absolute_error."
            )
        has_own_columns = any({"metric", "callback"} & run.applied.keys() for run in runs)
        if metric and has_own_columns:
            higher_is_better(metric, mode)
        rules = (part for run in runs for part in run.applied.get("rule", ()))
        if len({str(part) for part in rules if _is_ditto(part.target)}) > 1:
            raise ValueError(
                "A sweep cannot choose Ditto's strength: validation clients never train, so they "
                "have no personal model for it to act on. Pass --nochoose, and report every "
                "strength."
            )

    def _check(self, options: Options) -> None:
        binary = sweep_runs.binary_named(self._binary)
        sweep_runs.trainer_of(self._binary, options).check_flags(binary.READER_FLAGS)
        if self._choice and not options.take("validation_fraction"):
            raise ValueError(
                "A sweep chooses on validation clients, never on the test set. Hold some out with "
                "--validation_fraction=0.1, or pass --nochoose."
            )

    def run(self) -> None:
        scouts, first_seed = grid.scouts(self._settings), self._seeds[0]
        points = [(at, first_seed) for at in scouts]
        everything = itertools.product(range(len(self._settings)), self._seeds)
        points = list(dict.fromkeys([*points, *everything]))
        folders = [self._folder / grid.folder_name(self._settings[at], seed) for at, seed in points]
        commands = [
            [*self._arguments[at], f"--seed={seed}", f"--output_dir={folder}"]
            for (at, seed), folder in zip(points, folders, strict=True)
        ]
        runs: list[list[Run]] = [[] for _ in self._settings]
        failures: list[list[Failure]] = [[] for _ in self._settings]
        with (
            sweep_runs.on_ray(self._binary, commands, *self._ray)
            if self._ray
            else contextlib.nullcontext(sweep_runs.in_turn(self._binary, commands))
        ) as outcomes:
            for done, (position, failure) in enumerate(outcomes, start=1):
                (at, _), folder = points[position], folders[position]
                outcome = failure.cause if failure else "done."
                print(f"Run {done} of {len(points)}, {folder.name}: {outcome}", flush=True)
                if failure:
                    failures[at].append(failure)
                    is_common = not any(runs) and all(
                        any(each.cause == failure.cause for each in failures[n]) for n in scouts
                    )
                    _end_if_mistake(failure, folder, is_common)
                else:
                    runs[at].append(run := read_run(folder))
                    if self._choice:
                        self._choice.check(run)
        self._conclude(runs, failures)

    def _conclude(
        self, runs: Sequence[Sequence[Run]], failures: Sequence[Sequence[Failure]]
    ) -> None:
        failed = [sum(not each.has_diverged for each in own) for own in failures]
        rows: list[dict[str, Any]] = [
            {name: _number_or_text(value) for name, value in setting.items()}
            | {"seeds": len(self._seeds), "diverged": len(own) - count}
            | ({"failed": count} if any(failed) else {})
            for setting, own, count in zip(self._settings, failures, failed, strict=True)
        ]
        best = self._choice.best(runs, rows) if self._choice and any(runs) else []
        print(f"\n{pd.DataFrame(rows).to_string(index=False, na_rep='')}\n")
        for at, own in enumerate(failures):
            if causes := " ".join(dict.fromkeys(each.cause for each in own)):
                print(f"{self._name(at)} did not finish: {causes}")
                rows[at] |= {"cause": causes} if failed[at] else {}
        self._folder.mkdir(parents=True, exist_ok=True)
        write_table(self._folder / "sweep.csv", rows)
        (self._folder / _BEST).unlink(missing_ok=True)  # That of an earlier grid.
        if len(best) == 1:
            self._announce(best[0], min(runs[best[0]], key=lambda run: run.folder))
        elif best:
            print(
                f"These settings have the same score, so none is chosen and there is no {_BEST}: "
                f"{'; '.join(map(self._name, best))}. More seeds or validation clients, or another "
                "--metric, may tell them apart."
            )
        elif self._choice and not all(row["diverged"] or row.get("failed") for row in rows):
            raise ValueError(self._choice.why_none())
        elif self._choice or not any(runs):
            if any(failed):
                raise ValueError("No setting finished with every seed. The causes are above.")
            raise FloatingPointError("Every setting diverged. Try lower learning rates.")
        print(f"To compare the runs: tff-fl-report {shlex.quote(str(self._folder))}")

    def _announce(self, best: int, run: Run) -> None:
        flag_file, best_file = (run.folder / "run.flags").read_text("utf-8"), self._folder / _BEST
        lines = flag_file.splitlines(keepends=True)
        shared = (line for line in lines if name_of(line) not in ("seed", "output_dir"))
        durable.write_text(best_file, "".join(shared))
        print(f"{self._choice}: {self._name(best)}. {best_file} repeats it.")
        for axis, way in grid.edges(self._settings[best], self._settings).items():
            print(
                f"{axis}={self._settings[best][axis]} lies at the edge of its grid, so a {way} "
                "value may be better still. Add one, and repeat the command."
            )

    def _name(self, at: int) -> str:
        return " ".join(f"{name}={value}" for name, value in self._settings[at].items()) or "A run"


def _end_if_mistake(failure: Failure, folder: Path, is_common: bool) -> None:
    """Ends the sweep on a failure that all settings share, or that concerns the folder."""
    is_of_folder = "".join(str(folder).split()) in "".join(failure.cause.split())
    if not failure.has_diverged and (is_common or is_of_folder):
        error = ValueError(failure.cause)
        error.__context__ = RuntimeError(failure.stack)  # For --traceback.
        raise error


def _column_and_specs(options: Options) -> tuple[str | None, list[str]]:
    """Splits `--metric` into the column to choose on, and the runs' specs.

    Typing one of them leaves a flag file's other in place.
    """

    def is_column(text: str) -> bool:
        return text.startswith(("validation_", "test_", "train_")) and ":" not in text

    sources = options.take("metric") or [], options.replaced.get("metric", [])
    columns, specs = (
        next(filter(None, ([x for x in texts if is_column(x) == wanted] for texts in sources)), [])
        for wanted in (True, False)
    )
    if columns and not columns[-1].startswith("validation_"):
        raise ValueError(
            f"--metric={columns[-1]} is not measured on validation clients, and a sweep chooses "
            "on nothing else. Give one such as validation_loss."
        )
    return columns[-1] if columns else None, specs


def _is_ditto(target: Any) -> bool:
    from tff_fl.rules import Ditto

    return isinstance(target, type) and issubclass(target, Ditto)


def _seeds(options: Options) -> list[int]:
    seed, seeds = options.take("seed"), options.take("seeds")
    if seeds is None:
        return [seed]
    numbers = [int(text) for text in seeds if text.isdecimal()]
    if not seeds or len(set(numbers)) < len(seeds):
        raise ValueError(f"--seeds={','.join(seeds)} needs whole numbers that differ, as in 0,1,2.")
    return numbers


def _number_or_text(value: str) -> float | str:
    with contextlib.suppress(ValueError):
        if value.isdecimal():
            return int(value) if value == str(int(value)) else value
        if math.isfinite(number := float(value)) and "_" not in value:
            return number
    return value


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    binary = peek(_BINARY, arguments)
    groups: Groups = {"Sweep": FLAGS} | {
        title: [flag for flag in group if flag.name != "metric"]
        for title, group in sweep_runs.binary_named(binary).GROUPS.items()
    }
    run_command(lambda options: Sweep(options, binary).run(), __doc__, groups, arguments)


if __name__ == "__main__":
    main()
