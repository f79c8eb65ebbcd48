"""What the four training binaries share: from flags and data to a run."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tff_fl
from tff_fl._internal.csv_files import Row

from ..flags import (
    aggregation_flags,
    algorithm_flags,
    clock_flags,
    data_flags,
    optimizer_flags,
    run_flags,
    tier_flags,
)
from ..flags.builders import ALGORITHMS, read_builder
from ..flags.options import Flag, Options
from ..flags.specs import Part
from . import measures, models, outputs
from .models import Factory
from .reading import Reading, is_of_earlier_release

if TYPE_CHECKING:
    from tff_fl.data import FederatedData
    from tff_fl.data.clients.federated_data import Data
    from tff_fl.training import Result

GROUPS = {
    "Loss and metrics": measures.FLAGS,
    "Algorithm": algorithm_flags.FLAGS,
    "Tiers": tier_flags.FLAGS,
    "Simulated clock": clock_flags.FLAGS,
    "Optimizers": optimizer_flags.FLAGS,
    "Aggregation and privacy": aggregation_flags.FLAGS,
    "Rounds": run_flags.ROUNDS,
    "Where": [*run_flags.WHERE, outputs.EXPORT_PERSONAL],
}


class Trainer:
    """Trains the run that a binary's flags describe.

    It reads them at once, so that a mistake in them shows before TensorFlow starts.
    """

    def __init__(self, options: Options, binary: str, built_in_models: Mapping[str, str]) -> None:
        self._options, self._binary = options, binary
        self.model = models.ModelFlags(options, built_in_models)
        builder = read_builder(options, ALGORITHMS)
        self._algorithm = algorithm_flags.Algorithm(options, builder)
        self._clocking = clock_flags.Clocking(options, self._algorithm.finds_tiers)
        self._tiering = tier_flags.Tiering(options, self._algorithm.tier_count)
        self._rounds = run_flags.read_rounds(options, builder.trains_locally)
        self._callbacks = run_flags.read_callbacks(options)
        self.measures = measures.Measures(options)
        self._exported = outputs.read_exports(options)
        self.runtime = run_flags.read_runtime(options)
        self._earlier: os.PathLike[str] | None = None
        self._given: dict[str, Any] = {}  # The reader's flags that the user gave.

    def check_flags(self, reader_flags: Sequence[Flag]) -> None:
        """Reads the data's flags, finds the model's files, and refuses any flag left unread."""
        self._given = self._options.take_given(reader_flags)
        self._options.take("data")
        self._options.take("write_schema")
        self.model.find_files()
        self._options.refuse_unused()

    def write_draft(self, load: Callable[..., "Data"]) -> None:
        """Reads the data with `load`, and drafts its schema in the file of `--write_schema`."""
        source, seed, draft = map(self._options.take, ("data", "seed", "write_schema"))
        outputs.write_draft(load(source, seed=seed, **self._given), draft)

    def read(
        self, load: Callable[..., "Data"], factory_for: Callable[["Data"], Factory]
    ) -> tuple["Data", Factory]:
        """Reads the data with `load`, and returns it with the factory of its Keras model."""
        from tff_fl.training.checks import reader_of_standardised_ids

        self.model.require_kept_by(self._algorithm)
        reading = Reading(self._options, self._binary, load, self._given)
        self._earlier, applied = reading.earlier, dict(self._options.applied)
        data: Any = reading.as_earlier_release()
        if data is not None:
            # The default folder's name depends on what the reader and the model's flags settle.
            build = factory_for(data)
            if is_of_earlier_release(self._settle(self._tiering.deal(data)[1])[1]):
                return data, build
            self._options.applied = applied
        data = reading.today()
        build = factory_for(data)
        is_open = "scale_features" in self._options.flags and not (
            reading.earlier or {"scale_features", "schema"} & self._given.keys()
        )
        if is_open and (layer := reader_of_standardised_ids(build(), data)):
            print(f"Layer {layer!r} reads ids, so no feature is standardised.", file=sys.stderr)
            data = reading.today(scale_features=False)
        return data, build

    def train(
        self,
        data: "FederatedData",
        model_fn: Callable[[], Any],
        extra_metrics: Callable[[Row], Row] = lambda row: {},
        derived_files: Sequence[str] = (),
        extra_files: Mapping[str, str] | None = None,
    ) -> tuple["Result", Path]:
        """Trains, prints the summary, and returns the result and its folder.

        `derived_files` are those that the binary makes from the result. `extra_files` are texts, by
        name, that the run writes beside its model.
        """
        from tff_fl.training.cohorts import require_feasible_work
        from tff_fl.training.privacy import Inheritance

        tiers, data = self._tiering.deal(data)
        options = self._options
        epochs, steps = map(self._rounds.get, ("client_epochs_per_round", "client_steps_per_round"))
        epochs = self._rounds.get("max_client_epochs") or epochs
        require_feasible_work(data.train, self._rounds["client_batch_size"], epochs, steps)
        (cohort, folder), quotas = self._settle(data), self._tiering.clients_per_tier
        outputs.show_data(data)
        derived = outputs.DerivedFiles(folder, derived_files)
        devices = self._clocking.devices(data)
        resumed = None if self._rounds["start_afresh"] else folder

        def spent() -> Any:
            return Inheritance.of(resumed, self._earlier, data).costs()

        def build(keep: list[float] | None, tiers: Any) -> Any:
            if keep is not None:
                self._algorithm.use_keep(keep)
            return self._algorithm.build(model_fn, data.train.ids, cohort, tiers, spent)

        keep = None
        with tff_fl.training.resuming(resumed):
            if self._algorithm.finds_tiers:
                found = model_fn, data, devices, self._rounds, build, resumed
                keep, tiers = self._clocking.find_tiers(*found)
            process = build(keep, tiers)
        exported = outputs.clients_to_export(self._exported, process, data)
        result = run(
            process,
            data,
            model_fn,
            self._callbacks,
            derived,
            output_dir=folder,
            settings=run_flags.result_settings(options),
            extra_metrics=extra_metrics,
            continues=self._earlier,
            test_is_unseen=bool(options.applied.get("test_is_unseen")),
            weights_are_public=bool(options.applied.get("weights_are_public")),
            extra_files={"run.flags": options.as_flag_file(), **(extra_files or {})},
            **self._clocking.arguments(devices),
            **self._rounds | {"clients_per_round": cohort, "clients_per_tier": quotas},
        )
        outputs.print_summary(result.summary)
        outputs.export_personal(exported, result, folder)
        if delta := options.applied.get("delta"):
            epsilon = result.metrics[-1]["epsilon"]
            print(
                f"Privacy: epsilon {epsilon:.3g} at delta {delta:g} per client, for the model "
                "alone."
            )
        return result, folder

    def _settle(self, data: "FederatedData") -> tuple[int, Path]:
        """Resolves the flags that depend on the data. Gives the cohort's size and the folder."""
        settle_data(self._options, data)
        everyone, quotas = self._algorithm.topology is not None, self._tiering.clients_per_tier
        usual = sum(quotas or [10])
        cohort = run_flags.cohort_size(self._options, len(data.train), everyone, usual)
        return cohort, run_flags.output_dir(self._options, self._binary)


def run(
    process: Any,
    data: "FederatedData",
    model_fn: Callable[[], Any],
    callbacks: Sequence[Part],
    derived: outputs.DerivedFiles,
    **arguments: Any,
) -> "Result":
    """Calls `training.run` on any builder's process, with the flags' callbacks."""
    from tff_fl.rounds.info import info_of

    if info_of(process) is None:
        arguments["model_fn"] = model_fn
    made = [derived.callback(), *(part.make() for part in callbacks)]
    return tff_fl.training.run(process, data, callbacks=made, **arguments)


def settle_data(options: Options, data: "FederatedData") -> None:
    """Records the reader's resolved options as flags."""
    for name, value in data.settings.items():
        if name != "seed":  # The data may have that of the run that this one starts from.
            options.settle(name, value)
    if (source := options.applied.get("data")) is not None:
        options.settle("data", data_flags.absolute_source(source))
