"""What the classification and the forecasting binaries share: from flags and data to a run."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import tff_fl

from ..cli import aggregation_flags, algorithm_flags, optimizer_flags, run_flags
from ..cli.options import Options
from .derived_files import DerivedFiles

if TYPE_CHECKING:
    from tff_fl.data import FederatedData
    from tff_fl.training import Result

GROUPS = {
    "Algorithm": algorithm_flags.FLAGS,
    "Optimizers": optimizer_flags.FLAGS,
    "Clipping and privacy": aggregation_flags.FLAGS,
    "Rounds": run_flags.ROUNDS,
    "Where": run_flags.WHERE,
}
Row = Mapping[str, float]
Data = TypeVar("Data", bound="FederatedData")


class Trainer:
    """Reads its flags at once, so that a mistake in them shows before TensorFlow starts."""

    def __init__(self, options: Options, binary: str) -> None:
        self._options, self._binary = options, binary
        self._algorithm = algorithm_flags.Algorithm(options)
        self._rounds = run_flags.read_rounds(options, self._algorithm.name != "fed_sgd")
        self.runtime = run_flags.read_runtime(options)

    def train(
        self,
        data: "FederatedData",
        provenance: Mapping[str, str],
        model_fn: Callable[[], Any],
        extra_metrics: Callable[[Row], Row] = lambda row: {},
        derived_files: Sequence[str] = (),
    ) -> tuple["Result", Path]:
        """`derived_files` are those that the binary makes from the result."""
        options, aggregation = self._options, self._algorithm.aggregation
        settle_data(options, data)
        cohort = run_flags.cohort_size(options, len(data.train), self._algorithm.name == "gossip")
        epsilon = aggregation.accountant(data, cohort) if aggregation.noise_multiplier else None

        folder = run_flags.output_dir(options, self._binary)
        derived = DerivedFiles(folder, derived_files)

        def extras(row: Row) -> Row:
            derived.outdate(row)
            spent = {"epsilon": epsilon(int(row["round"]))} if epsilon else {}
            return {**extra_metrics(row), **spent}

        rounds = self._rounds | {"clients_per_round": cohort}
        result = tff_fl.training.run(
            self._algorithm.build(model_fn, len(data.train), rounds, folder),
            data,
            output_dir=folder,
            settings=run_flags.result_settings(options),
            secret_cohorts=epsilon is not None,
            extra_metrics=extras,
            extra_files={"run.flags": options.as_flag_file()},
            provenance=provenance,
            **rounds,
        )
        _print_summary(result.summary)
        if epsilon:
            spent = result.metrics[-1]["epsilon"]
            print(
                f"Privacy: epsilon {spent:.3g} at delta {aggregation.delta:g} per client, "
                "for the model alone."
            )
        return result, folder


def load_data(
    load: Callable[..., "Data"], source: str | None, seed: int, options: Mapping[str, Any]
) -> tuple["Data", dict[str, str]]:
    """The data, and a provenance by which the report knows it under any seed and any path."""
    provenance = {}
    if seed:  # With seed 0, run.json has this digest anyway.
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            digest = load(source, seed=0, **options).fingerprint()
            provenance[run_flags.DIGEST_WITH_SEED_0] = digest[:24]
    return load(source, seed=seed, **options), provenance


def settle_data(options: Options, data: "FederatedData") -> None:
    """Records the reader's resolved options as flags, and shows what it decided."""
    for name, value in data.settings.items():
        options.settle(name, value)
    source = options.applied.get("data")
    if source is not None and source not in ("digits", "emnist"):
        options.settle("data", str(Path(source).expanduser().absolute()))
    held_out = f", {len(data.validation)} validation clients" if data.validation else ""
    sizes = (
        f"Data: {data.train.num_examples:,} training examples on {len(data.train):,} clients"
        f"{held_out}, {data.test.num_examples:,} test examples."
    )
    print(sizes, *data.notes, sep="\n", file=sys.stderr)


def _print_summary(summary: Mapping[str, Any]) -> None:
    last, total = summary["last_round"], summary["total"]
    print(f"After round {last['round']}:")
    for name, value in last.items():
        if name.startswith(("test_", "validation_", "persistence_")):
            print(f"  {name:32} {value:.4f}")
    for split, spread in summary["by_client"].items():
        if spread["clients"] > 1:
            (name, mean), (_, worst) = list(spread.items())[1:]
            print(
                f"  {split} {name.removeprefix('mean_')} over {spread['clients']} clients: "
                f"mean {mean:.4f}, worst tenth {worst:.4f}"
            )
    down, up, seconds = (total[n] / last["round"] for n in ("bytes_down", "bytes_up", "seconds"))
    print(f"Per round: {down:,.0f} bytes down, {up:,.0f} up, {seconds:.3g} s.")
    if total["clients_dropped"]:
        print(f"{total['clients_dropped']} client updates were dropped as empty or not finite.")
