"""What the classification and the forecasting binaries share: from flags and data to a run."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tff_fl
from tff_fl.choices import is_built_in_data
from tff_fl.csv_files import Row

from ..cli import (
    aggregation_flags,
    algorithm_flags,
    clock_flags,
    optimizer_flags,
    run_flags,
    tier_flags,
)
from ..cli.builders import ALGORITHMS, Builder, read_builder
from ..cli.options import Options
from ..cli.specs import Part
from . import measures, personal_models
from .derived_files import DerivedFiles

if TYPE_CHECKING:
    from tff_fl.data import FederatedData
    from tff_fl.training import Result

GROUPS = {
    "Loss and metrics": measures.FLAGS,
    "Algorithm": algorithm_flags.FLAGS,
    "Tiers": tier_flags.FLAGS,
    "Simulated clock": clock_flags.FLAGS,
    "Optimizers": optimizer_flags.FLAGS,
    "Aggregation and privacy": aggregation_flags.FLAGS,
    "Rounds": run_flags.ROUNDS,
    "Where": [*run_flags.WHERE, personal_models.FLAG],
}


class Trainer:
    """Reads its flags at once, so that a mistake in them shows before TensorFlow starts."""

    def __init__(self, options: Options, binary: str) -> None:
        self._options, self._binary = options, binary
        builder = read_builder(options, ALGORITHMS)
        self._algorithm = algorithm_flags.Algorithm(options, builder)
        self._clocking = clock_flags.Clocking(options, self._algorithm.finds_tiers)
        self._tiering = tier_flags.Tiering(options, self._algorithm.tier_count)
        self._rounds = run_flags.read_rounds(options, builder != Builder("fed_sgd"))
        self._callbacks = run_flags.read_callbacks(options)
        self.measures = measures.Measures(options)
        self._exported = personal_models.read(options)
        self.runtime = run_flags.read_runtime(options)

    def train(
        self,
        data: "FederatedData",
        model_fn: Callable[[], Any],
        extra_metrics: Callable[[Row], Row] = lambda row: {},
        derived_files: Sequence[str] = (),
    ) -> tuple["Result", Path]:
        """`derived_files` are those that the binary makes from the result."""
        from tff_fl.training.cohorts import require_feasible_work

        tiers, data = self._tiering.deal(data)
        options, population = self._options, len(data.train)
        epochs, steps = map(self._rounds.get, ("client_epochs_per_round", "client_steps_per_round"))
        epochs = self._rounds.get("max_client_epochs") or epochs
        require_feasible_work(data.train, self._rounds["client_batch_size"], epochs, steps)
        settle_data(options, data)
        quotas, everyone = self._tiering.clients_per_tier, self._algorithm.topology is not None
        cohort = run_flags.cohort_size(options, population, everyone, sum(quotas or [10]))
        folder = run_flags.output_dir(options, self._binary)
        derived = DerivedFiles(folder, derived_files)
        devices = self._clocking.devices(data)
        if self._algorithm.finds_tiers:
            keep, tiers = self._clocking.find_tiers(model_fn, data, devices, self._rounds)
            self._algorithm.use_keep(keep)
        process = self._algorithm.build(model_fn, population, cohort, tiers)
        exported = personal_models.chosen(self._exported, process, data)
        result = run(
            process,
            data,
            model_fn,
            self._callbacks,
            output_dir=folder,
            settings=run_flags.result_settings(options),
            extra_metrics=lambda row: derived.outdate(row) | extra_metrics(row),
            extra_files={"run.flags": options.as_flag_file()},
            **self._clocking.arguments(devices),
            **self._rounds | {"clients_per_round": cohort, "clients_per_tier": quotas},
        )
        _print_summary(result.summary)
        clock_flags.print_clock(result.summary)
        personal_models.export(exported, result, folder)
        if delta := options.applied.get("delta"):
            spent = result.metrics[-1]["epsilon"]
            print(
                f"Privacy: epsilon {spent:.3g} at delta {delta:g} per client, for the model alone."
            )
        return result, folder


def run(
    process: Any,
    data: "FederatedData",
    model_fn: Callable[[], Any],
    callbacks: Sequence[Part],
    **arguments: Any,
) -> "Result":
    """`training.run`, for any builder's process."""
    from tff_fl.rounds.info import info_of

    if info_of(process) is None:
        arguments["model_fn"] = model_fn
    made = [part.make() for part in callbacks]
    return tff_fl.training.run(process, data, callbacks=made, **arguments)


def settle_data(options: Options, data: "FederatedData") -> None:
    """Records the reader's resolved options as flags, and shows what it decided."""
    for name, value in data.settings.items():
        options.settle(name, value)
    source = options.applied.get("data")
    if source is not None and not is_built_in_data(source):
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
    if best := summary.get("best_round"):
        shown = [f"{n} {best[n]:.4f}" for n in ("test_loss", "test_accuracy") if n in best]
        print(f"The best model is that of round {best['round']}. {', '.join(shown)}")
    down, up, seconds = (total[n] / last["round"] for n in ("bytes_down", "bytes_up", "seconds"))
    counted = f"{down:,.0f} bytes down, {up:,.0f} up, " if "bytes_down" in last else ""
    print(f"Per round: {counted}{seconds:.3g} s.")
    if total["clients_dropped"]:
        print(f"{total['clients_dropped']} client updates were dropped as empty or not finite.")
