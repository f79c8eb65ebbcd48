"""`run`: checks its arguments, claims the output folder and starts the loop."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow_federated as tff

from tff_fl import behaviour, durable
from tff_fl.data import FederatedData
from tff_fl.data.checks import whole_number
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.rounds.info import ProcessInfo
from tff_fl.training import description, folder, probe, saved_model, write_failures
from tff_fl.training.cohorts import Cohorts
from tff_fl.training.loop import Loop, Schedule
from tff_fl.training.results import Result


def run(
    process: Any,
    data: FederatedData,
    *,
    output_dir: str | os.PathLike[str],
    total_rounds: int,
    clients_per_round: int | None = None,
    client_batch_size: int = 20,
    client_epochs_per_round: int | None = None,
    client_steps_per_round: int | None = None,
    rounds_per_eval: int = 10,
    rounds_per_checkpoint: int = 10,
    seed: int | None = None,
    secret_cohorts: bool = False,
    model_fn: ModelFn | None = None,
    initial_weights: ModelWeights | list[Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    extra_metrics: Callable[[Mapping[str, float]], Mapping[str, float]] | None = None,
    extra_files: Mapping[str, str] | None = None,
    provenance: Mapping[str, str] | None = None,
    start_afresh: bool = False,
    progress: bool = True,
) -> Result:
    """Trains, evaluates and saves, in the current runtime. The same call again resumes.

        with tff_fl.runtime.local():
            result = tff_fl.training.run(process, data, output_dir="runs/a", total_rounds=100)

    For a finished run it returns the recorded result, and writes only what the folder has lost.
    SIGINT and SIGTERM save a checkpoint, and then raise KeyboardInterrupt and SystemExit.

    Args:
      process: From one of the builders, or any process whose `next` takes `Client`s.
      data: From `tff_fl.data`.
      output_dir: New, empty, or that of the same run.
      total_rounds: A larger one extends a finished run.
      clients_per_round: By default 10, or all if there are fewer or the process is gossip.
      client_batch_size: The last batch of an epoch may be smaller.
      client_epochs_per_round: By default 1.
      client_steps_per_round: A fixed number of batches, in place of epochs.
      rounds_per_eval: The last round is always evaluated.
      rounds_per_checkpoint: The last two checkpoints are kept, and the last healthy one.
      seed: Fixes the sampling and the shuffling. By default the builder's.
      secret_cohorts: Samples unpredictably instead, as differential privacy's accounting assumes.
      model_fn: The model to evaluate and save. By default the builder's.
      initial_weights: To start from, in place of the seeded ones; `get_weights()` serves too.
      settings: Anything else that affects the result, such as the parameters of an aggregator.
        The run is resumed only with the same.
      extra_metrics: From a row of `metrics.csv` to further columns for it.
      extra_files: {name: text} to write into `output_dir`, once it is known to be this run's.
      provenance: {name: text} for `run.json`, such as a commit. Resuming does not compare it.
      start_afresh: Removes the files of the run in `output_dir`, whatever its settings were.
      progress: Whether to show a progress bar.
    """
    _require_takes_clients(process)
    carried = getattr(process, "info", None)
    model_fn = model_fn or (carried and carried.model_fn)
    if model_fn is None:
        raise ValueError("This process is not from a tff_fl builder. Pass model_fn= as well.")
    info = carried or ProcessInfo("", model_fn)
    info = dataclasses.replace(info, model_fn=model_fn)
    if clients_per_round is None:
        clients_per_round = info.cohort_size or min(10, len(data.train))
    cohorts = Cohorts(
        clients_per_round,
        client_batch_size,
        1 if client_epochs_per_round is client_steps_per_round is None else client_epochs_per_round,
        client_steps_per_round,
        info.seed if seed is None else seed,
        secret_cohorts or None,
    )
    cohorts.require_enough(data.train)
    schedule = Schedule(
        whole_number("total_rounds", total_rounds, minimum=1),
        whole_number("rounds_per_eval", rounds_per_eval, minimum=1),
        whole_number("rounds_per_checkpoint", rounds_per_checkpoint, minimum=1),
    )
    spec = ModelSpec(model_fn, info.seed)
    saved_model.require_savable(spec.keras_model)
    if isinstance(initial_weights, list):
        initial_weights = spec.from_keras_order(initial_weights)
    start = None if initial_weights is None else description.digest(initial_weights)
    record = {
        "setting": description.describe_options(settings or {}),
        "algorithm": description.describe_algorithm(carried),
        "loop": description.describe_options(dataclasses.asdict(cohorts) | {"weights": start}),
        "data set": description.describe_data(data),
        "model": description.describe_model(spec),
    }
    path = Path(output_dir).expanduser()
    loop = Loop(process, data, path, spec, info, cohorts, schedule, extra_metrics)
    later = {  # The sections that a folder of the first release lacks.
        behaviour.SECTION: probe.measure(info, data),
        folder.PROVENANCE: dict(provenance or {}),
    }
    state = process.initialize()
    if initial_weights is not None:
        state = process.set_model_weights(state, initial_weights)

    with (
        write_failures.explained(path),
        folder.claimed(
            path, record | later, start_afresh, getattr(process, "store", None)
        ) as stored,
        write_failures.disappearance_explained(path),
    ):
        snapshot = loop.resume(state)
        if behaviour.SECTION not in stored:
            loop.require_same_figures(snapshot)
        if loop.is_finished(snapshot):
            for name, text in (extra_files or {}).items():
                if not (path / name).exists():
                    durable.write_text(path / name, text)
            return loop.recall(snapshot)

        def begin() -> None:
            if lacking := {name: part for name, part in later.items() if name not in stored}:
                folder.write_record(path, {**stored, **lacking})
            for name, text in (extra_files or {}).items():
                durable.write_text(path / name, text)

        return loop.finish(loop.train(snapshot, progress, begin))


def _require_takes_clients(process: Any) -> None:
    if isinstance(process.next, tff.Computation) and isinstance(
        process.next.type_signature.parameter[1].member, tff.SequenceType
    ):
        raise TypeError(
            "This process takes bare datasets, as TFF's own do, and run() gives it Client(id, "
            "data). Build it with tff_fl.build_fed_avg or another of our builders."
        )
