"""Times a round of 10 clients x 200 images, and prints Markdown tables. Run it on an idle machine.

Suites:
  runtimes   TFF's FedAvg on the stock runtime, against ours and against bare TensorFlow
  submodel   a submodel round, against FedAvg on a model of the narrow size
  cohorts    time and memory as the cohort grows
  binary     tff-fl-emnist on real data against this workload, per example

Examples:
  tff-fl-benchmark --models=2nn
  tff-fl-benchmark --suite=binary --data=femnist.npz
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .cli.command import run_command
from .cli.options import Flag, Options
from .timing import suites
from .timing.contender import MODELS

_ROUNDS = {"2nn": 30, "cnn": 7}
GROUPS = {
    "Benchmark": [
        Flag("suite", ("runtimes", "submodel", "cohorts", "binary"), "runtimes", ""),
        Flag("models", list, ",".join(MODELS), "The models to time."),
        Flag("rounds", int, None, "After the first. By default 30 for 2nn, 7 for cnn.", minimum=1),
        Flag("keep", list, "0.8,0.5", "The submodels' widths.", needs="--suite=submodel"),
        Flag("cohorts", list, "10,100,1000", "Clients a round.", needs="--suite=cohorts"),
        Flag("data", str, None, "28 x 28 images, as for tff-fl-emnist.", needs="--suite=binary"),
    ]
}


def benchmark(options: Options) -> None:
    models = _listed(options, "models", str, MODELS.__contains__, " or ".join(MODELS))
    rounds, suite = options.take("rounds"), _suite(options)
    options.refuse_unused()
    for model in models:
        print(f"{model}\n\n{_markdown(suite(model, rounds or _ROUNDS[model]))}\n", flush=True)


def _suite(options: Options) -> Callable[[str, int], suites.Table]:
    match options.take("suite"):
        case "submodel":
            keeps = _listed(options, "keep", float, lambda k: 0 < k <= 1, "fractions in (0, 1]")
            return functools.partial(suites.submodel, keeps=keeps)
        case "cohorts":
            sizes = _listed(options, "cohorts", int, lambda n: n > 0, "whole numbers above 0")
            return functools.partial(suites.cohorts, sizes=sizes)
        case "binary":
            if not (data := options.take("data")):
                raise ValueError("--suite=binary needs data to train on. Add --data=femnist.npz.")
            return functools.partial(suites.binary, data=data)
    return suites.runtimes


def _listed(
    options: Options, name: str, kind: type, is_valid: Callable[[Any], bool], wanted: str
) -> list[Any]:
    given = options.take(name)
    try:
        values = [kind(text) for text in given]
    except ValueError:
        values = []
    if not values or not all(map(is_valid, values)):
        raise ValueError(f"--{name} is {','.join(given)!r}; list {wanted}, with commas between.")
    return values


def _markdown(table: suites.Table) -> str:
    rows = [list(table[0]), ["---"] * len(table[0]), *(row.values() for row in table)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(benchmark, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
