"""Measures time and memory, and prints Markdown tables. Run it on an idle machine.

Contenders have a process each and take turns. A figure is the median of the turns, and a ratio is
the median of the turns' ratios, with its quartiles. The workload is 10 clients x 200 images.

Suites, with the meaning and the default of --size:
  runtimes    the workload: our FedAvg, TFF's, and the floor, which is a bare TensorFlow loop
  clients     a client's CPU time on small models, beside the floor's (64 clients)
  binary      FedAvg in tff-fl-emnist on real data (10 clients a round)
  baseline    a round of some flag files, and its time under Python's lock
  keys        500 keys from 32,000 rows and from more, beside a plain table (1000000 rows)
  timeseries  a round of tff-fl-timeseries, over 24 steps and over more (90 steps)
  evaluation  an evaluation, of a shared model and of personal ones (1000 clients)
  epochs      peak memory of one large client, by its epochs (60000 images)

A peer is another simulator. Its command gets 2nn or cnn as a last argument. It prints a line when
it is ready. Then, for each line that it reads, it runs a round and prints a line. That round is one
epoch of SGD in batches of 20: on random 28 x 28 images of 62 classes, or for --suite=binary on
your data. Any other output must go to stderr.

Examples:
  tff-fl-benchmark --models=2nn --peer="Mine=python my_rounds.py"
  tff-fl-benchmark --suite=baseline --data=emnist --flags=--runtime=ray --against=../released
"""

import inspect
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import timeseries
from .flags.command import run_command
from .flags.data_flags import absolute_source
from .flags.options import Flag, Options, find_flag_file
from .reports.tables import markdown_table
from .timing import suites, workload
from .timing.contender import Peer, Release

SUITES = ("runtimes", "clients", "binary", "baseline", "keys", "timeseries", "evaluation", "epochs")
_WITH_MODELS = "--suite=runtimes, binary or timeseries"
_WITH_DATA = "--suite=binary, baseline or timeseries"
_WITH_PEERS = "--suite=runtimes or binary"
GROUPS = {
    "Benchmark": [
        Flag("suite", SUITES, "runtimes", "What to measure."),
        Flag("against", str, None, "A checkout of another release, to measure beside this one."),
        Flag("models", list, ",".join(workload.MODELS), "For timeseries, gru,lstm.", _WITH_MODELS),
        Flag("rounds", int, None, "The number of turns.", "a suite other than epochs", minimum=1),
        Flag("size", int, None, "See the suites.", "a suite that has a size", minimum=1),
        Flag("data", str, None, "As for the binary.", _WITH_DATA),
        Flag("baseline", list, "best_2nn_10.flags", "Flag files.", needs="--suite=baseline"),
        Flag("flags", str, None, "Further flags of the binary.", "--suite=binary or baseline"),
        Flag("peer", "repeated", None, "NAME=COMMAND. Repeat it for several.", _WITH_PEERS),
    ]
}


def benchmark(options: Options) -> None:
    if sys.platform != "linux":
        raise RuntimeError("The benchmark measures through /proc, so run it on Linux.")
    name = options.take("suite")
    suite = getattr(suites, name)
    parameters = inspect.signature(suite).parameters
    read = {key: reader(options) for key, reader in _READERS.items() if key in parameters}
    arguments = {key: value for key, value in read.items() if value is not None}
    if "data" in parameters and "data" not in arguments and name != "timeseries":
        raise ValueError(f"--suite={name} needs data. Add --data=emnist.")
    cases: dict[str, dict[str, str]] = {name: {}}
    if "model" in parameters:
        cases = {model: {"model": model} for model in _models(options, name)}
    options.refuse_unused()
    for title, case in cases.items():
        print(f"{title}\n\n{markdown_table(suite(**arguments, **case))}\n", flush=True)


def _models(options: Options, suite: str) -> list[str]:
    known = timeseries.MODELS if suite == "timeseries" else workload.MODELS
    if not options.given("models"):
        return list(known)
    given = options.take("models")
    if not given or not set(given) <= set(known):
        raise ValueError(
            f"--models is {','.join(given)!r}; list {' or '.join(known)}, with commas between."
        )
    return given


def _releases(options: Options) -> list[Release]:
    folder = options.take("against")
    return [Release.ours(), *([] if folder is None else [Release.checked_out_in(folder)])]


def _data(options: Options) -> str | None:
    """Jobs have a working folder of their own."""
    source = options.take("data")
    return absolute_source(source) if source else None


def _peer(text: str) -> Peer:
    name, _, command = text.partition("=")
    words = shlex.split(command)
    if not name or not words or not shutil.which(words[0]):
        raise ValueError(f"--peer is {text!r}; give NAME=COMMAND, with a program that exists.")
    return Peer(name, words)


def _flag_files(options: Options) -> list[Path]:
    return [find_flag_file(name).absolute() for name in options.take("baseline") or [""]]


# A suite takes the flags that its parameters name.
_READERS: dict[str, Callable[[Options], Any]] = {
    "releases": _releases,
    "turns": lambda options: options.take("rounds"),
    "size": lambda options: options.take("size"),
    "data": _data,
    "flag_files": _flag_files,
    "flags": lambda options: shlex.split(options.take("flags") or ""),
    "peers": lambda options: list(map(_peer, options.take("peer") or [])),
}


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(benchmark, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
