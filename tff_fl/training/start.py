"""`run`: checks its arguments, claims the output folder and starts the loop."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tff_fl import behaviour, durable
from tff_fl.data import Devices, FederatedData
from tff_fl.data.checks import whole_number
from tff_fl.data.clients.federated_data import source_digest
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.stores.disk import DiskStore
from tff_fl.stores.store import Store
from tff_fl.training import (
    description,
    first_cut,
    folder,
    probe,
    saved_model,
    trainee,
    write_failures,
)
from tff_fl.training.callbacks import AfterRound, Callback, Callbacks
from tff_fl.training.clock.clock import Clock
from tff_fl.training.cohorts import Cohorts, Quotas
from tff_fl.training.garbage import free_models_like
from tff_fl.training.loop import Loop, Schedule
from tff_fl.training.operations import operations_column
from tff_fl.training.parameters import describe_parameters
from tff_fl.training.privacy import LATER_PARAMETERS, later_options, require_accountable
from tff_fl.training.results import Result


def run(
    process: Process,
    data: FederatedData,
    *,
    output_dir: str | os.PathLike[str],
    total_rounds: int,
    clients_per_round: int | None = None,
    clients_per_tier: Sequence[int] | None = None,
    client_batch_size: int = 20,
    client_epochs_per_round: int | None = None,
    client_steps_per_round: int | None = None,
    max_client_epochs: int | None = None,
    rounds_per_eval: int = 10,
    rounds_per_checkpoint: int = 10,
    count_operations: bool = False,
    devices: Devices | None = None,
    deadline: float | None = None,
    clients_invited: int | None = None,
    seed: int | None = None,
    secret_cohorts: bool = False,
    model_fn: ModelFn | None = None,
    initial_weights: ModelWeights | list[np.ndarray] | None = None,
    settings: Mapping[str, object] | None = None,
    callbacks: Sequence[Callback | AfterRound] = (),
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
      process: From one of the builders, or any object with the methods of `rounds.Process`.
      data: From `tff_fl.data`.
      output_dir: New, empty, or that of the same run.
      total_rounds: A larger one extends a finished run.
      clients_per_round: By default the number that the process needs, or else up to 10.
      clients_per_tier: How many of them to draw from each of the process's tiers.
      client_batch_size: The last batch of an epoch may be smaller.
      client_epochs_per_round: By default 1.
      client_steps_per_round: A fixed number of batches, in place of epochs.
      max_client_epochs: Gives each client its own number of epochs, the same in every round. The
        seed draws it evenly from `client_epochs_per_round` up to this.
      rounds_per_eval: The last round is always evaluated.
      rounds_per_checkpoint: The last two checkpoints are kept, and the last healthy one.
      count_operations: Adds the column `operations`, the clients' arithmetic in each round.
      devices: Starts the simulated clock, which adds the column `simulated_seconds`. The next two
        arguments and an asynchronous process also start it, by default with the built-in fleet.
      deadline: The seconds after which a client is left out.
      clients_invited: Invites so many, and keeps the fastest `clients_per_round`.
      seed: Fixes the sampling and the shuffling. By default the builder's.
      secret_cohorts: Samples unpredictably instead, as a process with `privacy` always does.
      model_fn: The model to evaluate and save. By default the builder's.
      initial_weights: To start from, in place of the seeded ones; `get_weights()` serves too.
      settings: Anything else that affects the result. The run is resumed only with the same.
      callbacks: `Callback`s, or functions that take a `RoundEnd` and may return further columns.
      extra_metrics: From a row of `metrics.csv` to further columns for it.
      extra_files: {name: text} to write into `output_dir`, once it is known to be this run's.
      provenance: {name: text} for `run.json`, such as a commit. Resuming does not compare it.
      start_afresh: Removes the files of the run in `output_dir`, whatever its settings were.
      progress: Whether to show progress bars.
    """
    trainee.require_process(process, sets_weights=initial_weights is not None)
    path = Path(output_dir).expanduser()
    info = trainee.info_for(process, model_fn, not start_afresh and folder.names_no_algorithm(path))
    rebuilt = None
    if old_keep := None if start_afresh else first_cut.changed_keep(path, info):
        rebuilt, info = first_cut.as_then(process, info, old_keep)
        process = rebuilt or process
    cohort_size = info.privacy.clients_per_round if info.privacy else info.cohort_size
    quotas = None if clients_per_tier is None else Quotas(clients_per_tier, info, data.train)
    if clients_per_round is None:
        clients_per_round = (
            sum(quotas.counts) if quotas else cohort_size or min(10, len(data.train))
        )
    cohorts = Cohorts(
        clients_per_round,
        client_batch_size,
        1 if client_epochs_per_round is client_steps_per_round is None else client_epochs_per_round,
        client_steps_per_round,
        info.seed if seed is None else seed,
        bool(secret_cohorts or info.privacy) or None,
        bool(info.privacy and info.privacy.sampling == "poisson") or None,
        max_client_epochs,
        quotas,
    )
    cohorts.require_enough(data.train)
    cohorts.require_size(cohort_size)
    cohorts.require_feasible(data.train)
    cohorts.require_defensible(info.settings.get("aggregator"))
    all_callbacks = Callbacks(callbacks, path)
    all_callbacks.check(data)
    schedule = Schedule(
        whole_number("total_rounds", total_rounds, minimum=1),
        whole_number("rounds_per_eval", rounds_per_eval, minimum=1),
        whole_number("rounds_per_checkpoint", rounds_per_checkpoint, minimum=1),
    )
    if info.privacy:
        require_accountable(info.privacy, data, schedule.total_rounds)
    spec = ModelSpec(info.model_fn, info.seed, recheck=False)
    saved_model.require_savable(spec.keras_model)
    if isinstance(initial_weights, list):
        initial_weights = spec.from_keras_order(initial_weights)
    start = None if initial_weights is None else description.digest(initial_weights)
    options: dict[str, object] = {"weights": start, "callbacks": all_callbacks.deciding or None}
    options["count_operations"] = bool(count_operations) or None
    options |= later_options(info.privacy)
    clock = None
    if any(each is not None for each in (devices, deadline, clients_invited, info.buffer_size)):
        clock = Clock(process, info, data, cohorts, devices, deadline, clients_invited)
        options |= clock.described()
    record = {
        "setting": description.describe_options(settings or {}),
        "algorithm": description.describe_algorithm(info),
        "loop": description.describe_options(cohorts.described() | options),
        "data set": description.describe_data(data, {} if start_afresh else folder.data_of(path)),
        "model": description.describe_model(spec),
    }
    store = _store(process, info, path, schedule)
    loop = Loop(
        process,
        data,
        path,
        store,
        spec,
        info,
        cohorts,
        schedule,
        operations_column(info, data) if count_operations else None,
        clock,
        extra_metrics,
        all_callbacks,
        progress,
    )
    later = {  # The sections that a folder of the first release lacks.
        behaviour.SECTION: probe.measure(info, data),
        behaviour.PARAMETERS: _parameters(info, all_callbacks),
        folder.PROVENANCE: _provenance(data) | dict(provenance or {}),
    }
    if old_keep:
        later[behaviour.SECTION].pop(probe.RECENT_RULES, None)
    free_models_like(spec.variables)
    state = process.initialize()
    if initial_weights is not None:
        state = process.set_model_weights(state, initial_weights)  # type: ignore[attr-defined]
    if clock:
        clock.rehearse(state)

    with (
        write_failures.explained(path),
        folder.claimed(path, record | later, start_afresh, store) as stored,
        write_failures.disappearance_explained(path),
    ):
        snapshot = loop.resume(state)
        del state  # Or it would stay in memory for the whole run.
        if behaviour.SECTION not in stored:
            loop.require_same_figures(snapshot)
        if loop.is_finished(snapshot):
            for name, text in (extra_files or {}).items():
                if not (path / name).exists():
                    durable.write_text(path / name, text)
            return loop.recall(snapshot)
        if old_keep and not rebuilt:
            raise first_cut.refusal(path, info, old_keep)

        def begin() -> None:
            if lacking := {name: part for name, part in later.items() if name not in stored}:
                folder.write_record(path, {**stored, **lacking})
            for name, text in (extra_files or {}).items():
                durable.write_text(path / name, text)

        loop.train(snapshot, begin)
        return loop.finish(snapshot)


def _parameters(info: ProcessInfo, callbacks: Callbacks) -> dict[str, object]:
    models = probe.further_models(info)
    settings = {name: value for name, value in info.settings.items() if name not in models}
    if info.privacy:  # Its fields say all that its aggregator would, and more clearly.
        settings = {"privacy": info.privacy} | settings | {"aggregator": None}
    found = describe_parameters(settings | {"callbacks": callbacks.deciding})
    return {name: value for name, value in found.items() if name not in LATER_PARAMETERS}


def _provenance(data: FederatedData) -> dict[str, str]:
    return {behaviour.SOURCE: digest} if (digest := source_digest(data)) else {}


def _store(process: Process, info: ProcessInfo, path: Path, schedule: Schedule) -> Store | None:
    if info.client_states is None:
        return getattr(process, "store", None)
    in_folder = DiskStore(
        path / folder.STORE,
        total_rounds=schedule.total_rounds,
        rounds_per_checkpoint=schedule.rounds_per_checkpoint,
    )
    info.client_states.default_to(in_folder)
    return info.client_states.store
